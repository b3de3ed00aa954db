#include "chat/turn.h"

#include "base/json.h"
#include "base/sized_struct.h"
#include "chat/prompt.h"
#include "os/pages.h"

#include <string.h>

/* Where the caller sets no ceiling, a template still may not take the machine. */
#define DEFAULT_WORKING_BYTES (256 * MIB)
#define DEFAULT_BYTES_PER_REQUEST_BYTE 32

struct snug_turn {
    Ledger ledger; /* of all that it holds, itself included */
    snug_turn_info info;
    size_t opening_count;
    Reply *answer;
};

typedef struct TurnWork {
    Ledger ledger;
    snug_turn_options options;
    Arena arena; /* holds the joined text of a message that the model continues */
    ChatRequest request;
    ChatPrompt prompt;
} TurnWork;

/* What the turn keeps counts towards the working ceiling too. */
static void *keep(snug_turn *turn, TurnWork *work, const void *data, size_t bytes,
                  snug_error *error) {
    if (!ledger_charge(&work->ledger, ledger_cost(bytes + 1))) {
        ledger_explain(&work->ledger, "the prompt", error);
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

static snug_status keep_prompt(snug_turn *turn, TurnWork *work, snug_error *error) {
    snug_turn_info *info = &turn->info;
    const ChatPrompt *prompt = &work->prompt;
    info->token_count = prompt->ids.size / sizeof *info->tokens;
    info->tokens = keep(turn, work, prompt->ids.data, prompt->ids.size, error);
    buffer_release(&work->prompt.ids);
    if (info->tokens != NULL && work->options.keep_text) {
        info->text = keep(turn, work, prompt->text.data, prompt->text.size, error);
        info->text_length = prompt->text.size;
    }
    return info->tokens != NULL && (info->text != NULL || !work->options.keep_text) ? SNUG_OK
                                                                                    : SNUG_NO_FIT;
}

/* The answer grows on both ledgers at once, so it may keep half of the room that is left. */
static snug_status prepare_answer(snug_turn *turn, TurnWork *work, snug_error *error) {
    const uint64_t held = atomic_load(&turn->ledger.used);
    const uint64_t room = size_min((work->ledger.limit - atomic_load(&work->ledger.used)) / 2,
                                   size_sub(turn->ledger.limit, held));
    turn->ledger.limit = held + room;
    work->ledger.limit -= room;
    const Buffer *text = &work->prompt.text;
    ReplyRequest request = {work->request.body, text->data, text->size, {0}};
    if (work->request.leaves_answer_open) {
        const Value *begun = request_text(&work->arena, request_last_message(&work->request));
        if (begun == NULL) {
            return FAIL_MEMORY(&work->ledger, "the request", error);
        }
        request.begun = (TextView){begun->string, begun->count};
    }
    TRY(reply_create(&turn->ledger, &work->ledger, work->request.variant->replies, &request,
                     &turn->answer, error));
    work->ledger.limit += room - (atomic_load(&turn->ledger.used) - held);
    return SNUG_OK;
}

static snug_status fill_turn(const snug_chat *chat, const Value *body, snug_turn *turn,
                             TurnWork *work, snug_error *error) {
    TRY(request_check(chat, body, &work->request, error));
    TRY(prompt_build(&work->request, &work->prompt, error));
    TRY(keep_prompt(turn, work, error));
    if (!work->options.prompt_only) {
        TRY(prepare_answer(turn, work, error));
    }
    buffer_release(&work->prompt.text);
    snug_turn_info *info = &turn->info;
    info->stable_count =
        prompt_stable_count(&work->request, info->tokens, info->token_count, &work->ledger);
    turn->opening_count = prompt_opening_count(&work->request, info->tokens, info->stable_count);
    info->held_bytes = atomic_load(&turn->ledger.used);
    return SNUG_OK;
}

snug_status snug_turn_create_from_value(const snug_chat *chat, const snug_value *request,
                                        const snug_turn_options *options, snug_turn **turn,
                                        snug_error *error) {
    *turn = NULL;
    TurnWork work = {.options = SNUG_TURN_OPTIONS_INIT};
    copy_shared_fields(&work.options, options);
    ledger_init(&work.ledger, work.options.working_bytes != 0 ? work.options.working_bytes
                                                              : DEFAULT_WORKING_BYTES);
    work.arena.ledger = work.prompt.text.ledger = work.prompt.ids.ledger = &work.ledger;
    /* It holds its own ledger, so it takes a page that is charged by hand. */
    snug_turn *made =
        ledger_charge(&work.ledger, os_page_bytes()) ? os_pages_alloc(sizeof *made) : NULL;
    if (made == NULL) {
        return FAIL_MEMORY(&work.ledger, "the request", error);
    }
    ledger_init(&made->ledger,
                work.options.kept_bytes != 0 ? work.options.kept_bytes : SIZE_HUGE - 1);
    const snug_status status = ledger_charge(&made->ledger, os_page_bytes())
                                   ? fill_turn(chat, request, made, &work, error)
                                   : FAIL_MEMORY(&made->ledger, "the request", error);
    buffer_release(&work.prompt.text);
    buffer_release(&work.prompt.ids);
    arena_release(&work.arena);
    if (status == SNUG_OK) {
        *turn = made;
    } else {
        snug_turn_free(made);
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
    /* The reader's advice is for a file of a checkpoint. */
    const char *advice = strstr(cause.message, ". Mend it");
    return FAIL(error, status == SNUG_BAD_MODEL ? SNUG_BAD_USAGE : status, "%.*s",
                advice != NULL ? (int)(advice - cause.message) : (int)sizeof cause.message,
                cause.message);
}

snug_status snug_turn_create(const snug_chat *chat, const char *request, size_t length,
                             const snug_turn_options *options, snug_turn **turn,
                             snug_error *error) {
    *turn = NULL;
    snug_turn_options rest = SNUG_TURN_OPTIONS_INIT;
    copy_shared_fields(&rest, options);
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
        reply_free(turn->answer);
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
    return turn->answer;
}
