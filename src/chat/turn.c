#include "chat/turn.h"

#include "base/json.h"
#include "base/sized_struct.h"
#include "chat/prompt/prompt.h"
#include "os/pages.h"

#include <string.h>

/* The default ceiling on working memory, which stops a runaway template. */
#define DEFAULT_WORKING_BYTES (256 * MIB)
#define DEFAULT_BYTES_PER_REQUEST_BYTE 32

struct snug_turn {
    Ledger ledger; /* counts everything that the turn holds, and this struct */
    snug_turn_info info;
    size_t opening_count;
    Reply *reply;
};

typedef struct TurnBuilder {
    Ledger ledger;
    snug_turn_options options;
    Buffer prefix; /* the text of a message that the model continues */
    ChatRequest request;
    ChatPrompt prompt;
} TurnBuilder;

/* Copies data onto the turn's ledger. The copy counts towards the working ceiling too. */
static void *keep_copy(snug_turn *turn, TurnBuilder *build, const void *data, size_t bytes,
                       snug_error *error) {
    if (!ledger_charge(&build->ledger, ledger_cost(bytes + 1))) {
        ledger_explain(&build->ledger, "the prompt", error);
        return NULL;
    }
    void *copy = ledger_alloc(&turn->ledger, bytes + 1);
    if (copy == NULL) {
        error_set(error, SNUG_NO_FIT,
                  "the prompt has %zu tokens, and a request may keep only %s. Shorten it",
                  turn->info.token_count, size_format(turn->ledger.limit).text);
    } else if (bytes > 0) {
        memcpy(copy, data, bytes);
    }
    return copy;
}

static snug_status keep_prompt(snug_turn *turn, TurnBuilder *build, snug_error *error) {
    snug_turn_info *info = &turn->info;
    const ChatPrompt *prompt = &build->prompt;
    info->token_count = prompt->ids.size / sizeof *info->tokens;
    info->tokens = keep_copy(turn, build, prompt->ids.data, prompt->ids.size, error);
    buffer_release(&build->prompt.ids);
    if (info->tokens != NULL && build->options.keep_text) {
        info->text = keep_copy(turn, build, prompt->text.data, prompt->text.size, error);
        info->text_length = prompt->text.size;
    }
    return info->tokens != NULL && (info->text != NULL || !build->options.keep_text) ? SNUG_OK
                                                                                     : SNUG_NO_FIT;
}

/* The reply allocates on both ledgers at once, so it may keep half of the working memory left. */
static snug_status prepare_reply(snug_turn *turn, TurnBuilder *build, snug_error *error) {
    const uint64_t held = atomic_load(&turn->ledger.used);
    const uint64_t room = size_min((build->ledger.limit - atomic_load(&build->ledger.used)) / 2,
                                   size_sub(turn->ledger.limit, held));
    turn->ledger.limit = held + room;
    build->ledger.limit -= room;
    const Buffer *text = &build->prompt.text;
    if (build->request.leaves_answer_open &&
        !request_append_text(request_last_message(&build->request), &build->prefix)) {
        return FAIL_MEMORY(&build->ledger, "the request", error);
    }
    const ReplyRequest request = {build->request.body, text->data, text->size,
                                  buffer_text(&build->prefix)};
    TRY(reply_create(&turn->ledger, &build->ledger, build->request.variant->replies, &request,
                     &turn->reply, error));
    build->ledger.limit += room - (atomic_load(&turn->ledger.used) - held);
    return SNUG_OK;
}

static snug_status fill_turn(const snug_chat *chat, const Value *body, snug_turn *turn,
                             TurnBuilder *build, snug_error *error) {
    TRY(request_check(chat, body, &build->request, error));
    TRY(prompt_build(&build->request, &build->prompt, error));
    TRY(keep_prompt(turn, build, error));
    if (!build->options.prompt_only) {
        TRY(prepare_reply(turn, build, error));
    }
    buffer_release(&build->prompt.text);
    snug_turn_info *info = &turn->info;
    info->stable_count =
        prompt_stable_count(&build->request, info->tokens, info->token_count, &build->ledger);
    turn->opening_count = prompt_opening_count(&build->request, info->tokens, info->stable_count);
    info->held_bytes = atomic_load(&turn->ledger.used);
    return SNUG_OK;
}

snug_status snug_turn_create_from_value(const snug_chat *chat, const snug_value *request,
                                        const snug_turn_options *options, snug_turn **turn,
                                        snug_error *error) {
    *turn = NULL;
    TurnBuilder build = {.options = SNUG_TURN_OPTIONS_INIT};
    sized_struct_copy(&build.options, options);
    ledger_init(&build.ledger, build.options.working_bytes != 0 ? build.options.working_bytes
                                                                : DEFAULT_WORKING_BYTES);
    build.prefix.ledger = build.prompt.text.ledger = build.prompt.ids.ledger = &build.ledger;
    /* The turn contains its own ledger, so its page is allocated and charged separately. */
    snug_turn *created =
        ledger_charge(&build.ledger, os_page_bytes()) ? os_pages_alloc(sizeof *created) : NULL;
    if (created == NULL) {
        return FAIL_MEMORY(&build.ledger, "the request", error);
    }
    ledger_init(&created->ledger,
                build.options.kept_bytes != 0 ? build.options.kept_bytes : SIZE_HUGE - 1);
    const snug_status status = ledger_charge(&created->ledger, os_page_bytes())
                                   ? fill_turn(chat, request, created, &build, error)
                                   : FAIL_MEMORY(&created->ledger, "the request", error);
    buffer_release(&build.prompt.text);
    buffer_release(&build.prompt.ids);
    buffer_release(&build.prefix);
    if (status == SNUG_OK) {
        *turn = created;
    } else {
        snug_turn_free(created);
    }
    return status;
}

static snug_status parse_request(Arena *arena, TextView json, const Value **body,
                                 snug_error *error) {
    snug_error cause;
    const snug_status status =
        json_parse(arena, "the request", json.data, json.length, body, &cause);
    if (status == SNUG_OK) {
        return SNUG_OK;
    }
    return FAIL(error, status == SNUG_BAD_MODEL ? SNUG_BAD_USAGE : status, "%s", cause.message);
}

snug_status snug_turn_create(const snug_chat *chat, const char *request, size_t length,
                             const snug_turn_options *options, snug_turn **turn,
                             snug_error *error) {
    *turn = NULL;
    snug_turn_options rest = SNUG_TURN_OPTIONS_INIT;
    sized_struct_copy(&rest, options);
    Ledger ledger;
    ledger_init(&ledger, rest.working_bytes != 0
                             ? rest.working_bytes
                             : size_add(DEFAULT_WORKING_BYTES,
                                        size_mul(length, DEFAULT_BYTES_PER_REQUEST_BYTE)));
    Arena tree = {.ledger = &ledger};
    const Value *body;
    snug_status status = parse_request(&tree, (TextView){request, length}, &body, error);
    if (status == SNUG_OK) {
        /* The turn works in what the tree leaves. A ceiling of 0 would mean none. */
        rest.working_bytes = size_max(ledger.limit - atomic_load(&ledger.used), 1);
        status = snug_turn_create_from_value(chat, body, &rest, turn, error);
    }
    arena_release(&tree);
    return status;
}

void snug_turn_free(snug_turn *turn) {
    if (turn != NULL) {
        reply_free(turn->reply);
        ledger_free((void *)turn->info.tokens);
        ledger_free((void *)turn->info.text);
        os_pages_free(turn, sizeof *turn);
    }
}

const snug_turn_info *snug_turn_describe(const snug_turn *turn) {
    return &turn->info;
}

size_t turn_opening_count(const snug_turn *turn) {
    return turn->opening_count;
}

Reply *turn_reply(snug_turn *turn) {
    return turn->reply;
}
