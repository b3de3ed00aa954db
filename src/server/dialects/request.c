#include "server/dialects/request.h"

#include "base/json.h"
#include "base/utf8.h"
#include "server/dialects/parameters.h"

#include <string.h>

static const char *const no_room = "waiting requests fill the memory planned for them";

void *request_alloc(Request *request, uint64_t bytes, Rejection *rejection) {
    void *memory = ledger_alloc(request->ledger, bytes);
    if (memory == NULL) {
        rejection_set_busy(rejection, no_room);
    }
    return memory;
}

static bool parse_body(Arena *tree, const char *text, size_t length, const Value **body,
                       Rejection *rejection) {
    snug_error error;
    const snug_status status = json_parse(tree, "the body", text, length, body, &error);
    if (status == SNUG_NO_FIT) {
        rejection_set_from(rejection, &error);
        return false;
    }
    if (status != SNUG_OK) {
        char *advice_for_files = strstr(error.message, ". Mend it");
        if (advice_for_files != NULL) {
            *advice_for_files = '\0';
        }
        return REJECT(rejection, 400, "invalid_json", NULL, "%s", error.message);
    }
    return (*body)->kind == VALUE_OBJECT ||
           REJECT(rejection, 400, "invalid_json", NULL, "the body must be a JSON object");
}

static bool check_length(const Request *request, const ServedModel *served, Rejection *rejection) {
    const char *name = request->is_chat ? "messages" : "prompt";
    const uint32_t context = snug_plan_describe(served->plan)->context;
    if (request->prompt_tokens > context) {
        rejection_set(rejection, 400, "context_length_exceeded", name,
                      "the prompt has %zu tokens, but this model's maximum context length is %u "
                      "tokens. Shorten it, or start the server with a larger -c",
                      request->prompt_tokens, context);
        rejection->prompt_tokens = request->prompt_tokens;
        rejection->context_tokens = context;
        return false;
    }
    return request->prompt_tokens > 0 ||
           REJECT(rejection, 400, "invalid_value", name, "the prompt has no tokens");
}

static bool keep_prompt(Request *request, const ServedModel *served, Rejection *rejection) {
    if (check_length(request, served, rejection)) {
        request->own_prompt =
            request_alloc(request, request->prompt_tokens * sizeof(int32_t), rejection);
    }
    request->prompt = request->own_prompt;
    return request->prompt != NULL;
}

static bool read_ids(Request *request, const ServedModel *served, const Value *list,
                     Rejection *rejection) {
    const uint32_t vocabulary = snug_model_describe(served->model)->vocabulary;
    request->prompt_tokens = list->count;
    if (!keep_prompt(request, served, rejection)) {
        return false;
    }
    for (uint32_t i = 0; i < list->count; i++) {
        int64_t id;
        if (!value_as_integer(&list->items[i], &id) || id < 0 || id >= vocabulary) {
            return REJECT(rejection, 400, "invalid_value", "prompt",
                          "item %u of 'prompt' is not a token id from 0 to %u", i, vocabulary - 1);
        }
        request->own_prompt[i] = (int32_t)id;
    }
    return true;
}

static bool read_text(Request *request, const ServedModel *served, Arena *tree, const Value *text,
                      Rejection *rejection) {
    if (!utf8_is_valid((TextView){text->string, text->count})) {
        return REJECT(rejection, 400, "invalid_value", "prompt", "'prompt' is not valid Unicode");
    }
    const uint32_t context = snug_plan_describe(served->plan)->context;
    int32_t *ids = arena_alloc(tree, context * sizeof *ids);
    const uint64_t left = size_max(tree->ledger->limit - atomic_load(&tree->ledger->used), 1);
    snug_error error;
    const snug_status status =
        ids == NULL ? FAIL_MEMORY(tree->ledger, "the prompt", &error)
                    : snug_tokenize_within(served->model, text->string, text->count, 0, left, ids,
                                           context, &request->prompt_tokens, &error);
    if (status != SNUG_OK) {
        rejection_set_from(rejection, &error);
        return false;
    }
    if (!keep_prompt(request, served, rejection)) {
        return false;
    }
    memcpy(request->own_prompt, ids, request->prompt_tokens * sizeof *ids);
    request->prompt_characters = utf8_count((TextView){text->string, text->count});
    return true;
}

static bool is_prompt(const Value *given) {
    return given->kind == VALUE_STRING || given->kind == VALUE_ARRAY;
}

static bool read_prompt(Request *request, const ServedModel *served, Arena *tree,
                        const Value *given, Rejection *rejection) {
    if (given == NULL || !is_prompt(given)) {
        return REJECT(rejection, 400, "invalid_value", "prompt",
                      "'prompt' must be a string or an array of token ids");
    }
    if (given->kind == VALUE_ARRAY && given->count > 0 && is_prompt(given->items)) {
        request->choices =
            (uint32_t)size_min((uint64_t)request->choices * given->count, UINT32_MAX);
        given = &given->items[request->index / (uint32_t)request->answers_per_prompt];
    }
    if (!is_prompt(given)) {
        return REJECT(rejection, 400, "invalid_value", "prompt",
                      "each of several prompts must be a string or an array of token ids");
    }
    return given->kind == VALUE_STRING ? read_text(request, served, tree, given, rejection)
                                       : read_ids(request, served, given, rejection);
}

static bool read_turn(Request *request, const ServedModel *served, const char *body, size_t length,
                      Rejection *rejection) {
    if (served->chat == NULL) {
        return REJECT(rejection, 400, "no_chat_template", NULL, "%s", served->no_chat);
    }
    snug_turn_options options = SNUG_TURN_OPTIONS_INIT;
    options.working_bytes = served->sizes.working_bytes;
    snug_error error;
    if (snug_turn_create(served->chat, body, length, &options, &request->options.turn, &error) !=
        SNUG_OK) {
        rejection_set_from(rejection, &error);
        return false;
    }
    const snug_turn_info *turn = snug_turn_describe(request->options.turn);
    request->prompt = turn->tokens;
    request->prompt_tokens = turn->token_count;
    if (!check_length(request, served, rejection)) {
        return false;
    }
    if (turn->held_bytes > served->sizes.request_bytes) {
        return REJECT(rejection, 413, "request_too_large", NULL,
                      "the request's tools and schema take %s, and the limit is %s. Send fewer",
                      size_format(turn->held_bytes).text,
                      size_format(served->sizes.request_bytes).text);
    }
    if (!ledger_charge(request->ledger, turn->held_bytes)) {
        rejection_set_busy(rejection, no_room);
        return false;
    }
    request->turn_bytes = turn->held_bytes;
    return true;
}

bool request_read(Request *request, const ServedModel *served, const char *text, size_t length,
                  Rejection *rejection) {
    Ledger working;
    ledger_init(&working, served->sizes.working_bytes);
    Arena tree = {.ledger = &working};
    const Value *body;
    const bool valid = parse_body(&tree, text, length, &body, rejection) &&
                       parameters_read(request, served, body, rejection) &&
                       (request->is_chat ||
                        read_prompt(request, served, &tree, value_get(body, "prompt"), rejection));
    arena_release(&tree); /* first, because a turn works in the same room */
    return valid && (!request->is_chat || read_turn(request, served, text, length, rejection));
}

void request_release(Request *request) {
    if (request->options.turn != NULL) {
        snug_turn_free(request->options.turn);
    }
    ledger_refund(request->ledger, request->turn_bytes);
    ledger_free(request->own_prompt);
    ledger_free((void *)request->options.stops);
    ledger_free((void *)request->options.biases);
    request->options = (snug_generate_options)SNUG_GENERATE_OPTIONS_INIT;
    request->prompt = request->own_prompt = NULL;
    request->turn_bytes = 0;
}
