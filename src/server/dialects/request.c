#include "server/dialects/request.h"

#include "base/json.h"
#include "base/utf8.h"
#include "server/dialects/parameters.h"

#include <string.h>

static const char *const no_room = "waiting requests fill the memory planned for them";

void *request_alloc(request *asked, uint64_t bytes, rejection *why) {
    void *memory = ledger_alloc(asked->book, bytes);
    if (memory == NULL) {
        rejection_set_busy(why, no_room);
    }
    return memory;
}

static bool parse_body(arena *tree, const char *text, size_t length, const value **body,
                       rejection *why) {
    snug_error error;
    const snug_status status = json_parse(tree, "the body", text, length, body, &error);
    if (status == SNUG_NO_FIT) {
        rejection_set_from(why, &error);
        return false;
    }
    if (status != SNUG_OK) {
        char *advice_for_files = strstr(error.message, ". Mend it");
        if (advice_for_files != NULL) {
            *advice_for_files = '\0';
        }
        return REJECT(why, 400, "invalid_json", NULL, "%s", error.message);
    }
    return (*body)->kind == VALUE_OBJECT ||
           REJECT(why, 400, "invalid_json", NULL, "the body must be a JSON object");
}

static bool check_length(const request *asked, const served *offer, rejection *why) {
    const char *name = asked->is_chat ? "messages" : "prompt";
    const uint32_t context = snug_plan_describe(offer->plan)->context;
    if (asked->prompt_tokens > context) {
        rejection_set(why, 400, "context_length_exceeded", name,
                      "the prompt has %zu tokens, but this model's maximum context length is %u "
                      "tokens. Shorten it, or start the server with a larger -c",
                      asked->prompt_tokens, context);
        why->prompt_tokens = asked->prompt_tokens;
        why->context_tokens = context;
        return false;
    }
    return asked->prompt_tokens > 0 ||
           REJECT(why, 400, "invalid_value", name, "the prompt has no tokens");
}

static bool keep_prompt(request *asked, const served *offer, rejection *why) {
    if (check_length(asked, offer, why)) {
        asked->own_prompt = request_alloc(asked, asked->prompt_tokens * sizeof(int32_t), why);
    }
    asked->prompt = asked->own_prompt;
    return asked->prompt != NULL;
}

static bool read_ids(request *asked, const served *offer, const value *list, rejection *why) {
    const uint32_t vocabulary = snug_model_describe(offer->model)->vocabulary;
    asked->prompt_tokens = list->count;
    if (!keep_prompt(asked, offer, why)) {
        return false;
    }
    for (uint32_t i = 0; i < list->count; i++) {
        int64_t id;
        if (!value_as_integer(&list->items[i], &id) || id < 0 || id >= vocabulary) {
            return REJECT(why, 400, "invalid_value", "prompt",
                          "item %u of 'prompt' is not a token id from 0 to %u", i, vocabulary - 1);
        }
        asked->own_prompt[i] = (int32_t)id;
    }
    return true;
}

static bool read_text(request *asked, const served *offer, arena *tree, const value *text,
                      rejection *why) {
    if (!utf8_is_valid((text_view){text->string, text->count})) {
        return REJECT(why, 400, "invalid_value", "prompt", "'prompt' is not valid Unicode");
    }
    const uint32_t context = snug_plan_describe(offer->plan)->context;
    int32_t *ids = arena_alloc(tree, context * sizeof *ids);
    const uint64_t left = size_max(tree->book->limit - atomic_load(&tree->book->used), 1);
    snug_error error;
    const snug_status status =
        ids == NULL ? FAIL_MEMORY(tree->book, "the prompt", &error)
                    : snug_tokenize_within(offer->model, text->string, text->count, 0, left, ids,
                                           context, &asked->prompt_tokens, &error);
    if (status != SNUG_OK) {
        rejection_set_from(why, &error);
        return false;
    }
    if (!keep_prompt(asked, offer, why)) {
        return false;
    }
    memcpy(asked->own_prompt, ids, asked->prompt_tokens * sizeof *ids);
    asked->prompt_characters = utf8_count((text_view){text->string, text->count});
    return true;
}

static bool is_prompt(const value *given) {
    return given->kind == VALUE_STRING || given->kind == VALUE_ARRAY;
}

static bool read_prompt(request *asked, const served *offer, arena *tree, const value *given,
                        rejection *why) {
    if (given == NULL || !is_prompt(given)) {
        return REJECT(why, 400, "invalid_value", "prompt",
                      "'prompt' must be a string or an array of token ids");
    }
    if (given->kind == VALUE_ARRAY && given->count > 0 && is_prompt(given->items)) {
        asked->choices = (uint32_t)size_min((uint64_t)asked->choices * given->count, UINT32_MAX);
        given = &given->items[asked->index / (uint32_t)asked->answers_per_prompt];
    }
    if (!is_prompt(given)) {
        return REJECT(why, 400, "invalid_value", "prompt",
                      "each of several prompts must be a string or an array of token ids");
    }
    return given->kind == VALUE_STRING ? read_text(asked, offer, tree, given, why)
                                       : read_ids(asked, offer, given, why);
}

static bool read_turn(request *asked, const served *offer, const char *body, size_t length,
                      rejection *why) {
    if (offer->chat == NULL) {
        return REJECT(why, 400, "no_chat_template", NULL, "%s", offer->no_chat);
    }
    snug_turn_options options = SNUG_TURN_OPTIONS_INIT;
    options.working_bytes = offer->sizes.working_bytes;
    snug_error error;
    if (snug_turn_create(offer->chat, body, length, &options, &asked->options.turn, &error) !=
        SNUG_OK) {
        rejection_set_from(why, &error);
        return false;
    }
    const snug_turn_info *turn = snug_turn_describe(asked->options.turn);
    asked->prompt = turn->tokens;
    asked->prompt_tokens = turn->token_count;
    if (!check_length(asked, offer, why)) {
        return false;
    }
    if (turn->held_bytes > offer->sizes.request_bytes) {
        return REJECT(why, 413, "request_too_large", NULL,
                      "the request's tools and schema take %s, and the limit is %s. Send fewer",
                      size_format(turn->held_bytes).text,
                      size_format(offer->sizes.request_bytes).text);
    }
    if (!ledger_charge(asked->book, turn->held_bytes)) {
        rejection_set_busy(why, no_room);
        return false;
    }
    asked->turn_bytes = turn->held_bytes;
    return true;
}

bool request_read(request *asked, const served *offer, const char *text, size_t length,
                  rejection *why) {
    ledger working;
    ledger_init(&working, offer->sizes.working_bytes);
    arena tree = {.book = &working};
    const value *body;
    const bool valid =
        parse_body(&tree, text, length, &body, why) && parameters_read(asked, offer, body, why) &&
        (asked->is_chat || read_prompt(asked, offer, &tree, value_get(body, "prompt"), why));
    arena_release(&tree); /* first, because a turn works in the same room */
    return valid && (!asked->is_chat || read_turn(asked, offer, text, length, why));
}

void request_release(request *asked) {
    if (asked->options.turn != NULL) {
        snug_turn_free(asked->options.turn);
    }
    ledger_refund(asked->book, asked->turn_bytes);
    ledger_free(asked->own_prompt);
    ledger_free((void *)asked->options.stops);
    ledger_free((void *)asked->options.biases);
    asked->options = (snug_generate_options)SNUG_GENERATE_OPTIONS_INIT;
    asked->prompt = asked->own_prompt = NULL;
    asked->turn_bytes = 0;
}
