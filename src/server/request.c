#include "server/request.h"

#include "base/size.h"

void *request_alloc(Ledger *ledger, uint64_t bytes, Rejection *rejection) {
    void *memory = ledger_alloc(ledger, bytes);
    if (memory == NULL) {
        (void)REJECT_NO_MEMORY(rejection);
    }
    return memory;
}

static void release_options(Request *request) {
    ledger_free((void *)request->options.stops);
    ledger_free((void *)request->options.biases);
    ledger_free((void *)request->options.prediction);
    request->options.prediction = NULL;
    request->options.stops = NULL;
    request->options.biases = NULL;
}

void request_release_inputs(Choice *choice) {
    if (choice->options.turn == NULL) {
        ledger_free((void *)choice->prompt);
    }
    snug_turn_free(choice->options.turn);
    ledger_refund(choice->request->ledger, choice->turn_bytes);
    choice->options.turn = NULL;
    choice->prompt = NULL;
    choice->turn_bytes = 0;
    if (request_is_finished(choice->request)) {
        release_options(choice->request);
    }
}

void request_free(Request *request) {
    for (uint32_t i = 0; i < request->choice_count; i++) {
        request_release_inputs(&request->choices[i]);
        answer_release(&request->choices[i].answer);
    }
    release_options(request);
    ledger_free(request->choices);
    ledger_free(request);
}

void request_reject_choices(const Request *request, Rejection *rejection) {
    rejection_set(rejection, REJECTED_TOO_LARGE, request->answers_parameter,
                  "the request's answers need more memory together than the server can have. "
                  "Ask for fewer at once");
}

bool request_is_finished(const Request *request) {
    EACH_CHOICE(request, choice) {
        if (!choice->finished) {
            return false;
        }
    }
    return true;
}

const Rejection *request_failure(const Request *request) {
    EACH_CHOICE(request, choice) {
        if (choice->finished && choice->failure.kind != NOT_REJECTED) {
            return &choice->failure;
        }
    }
    return NULL;
}

TokenUsage request_usage(const Request *request) {
    TokenUsage usage = {0};
    EACH_CHOICE(request, choice) {
        if (!choice->finished) {
            continue;
        }
        usage.new_tokens += choice->result.new_tokens;
        usage.accepted_prediction_tokens += choice->result.accepted_prediction_tokens;
        usage.rejected_prediction_tokens += choice->result.rejected_prediction_tokens;
        if (choice_index(choice) % (uint32_t)request->answers_per_prompt == 0) {
            usage.prompt_tokens += choice->prompt_tokens;
            usage.cached_tokens += choice->result.reused_tokens;
        }
    }
    return usage;
}

TextView request_spell_token(const Request *request, int32_t token, TokenSpelling *spelling) {
    const size_t length =
        snug_token_spelling(request->served->model, token, spelling->bytes, sizeof spelling->bytes);
    return (TextView){spelling->bytes, size_min(length, sizeof spelling->bytes)};
}
