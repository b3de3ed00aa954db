#include "cli/chat/chat.h"

#include "base/size.h"
#include "base/utf8.h"

#include <stdio.h>
#include <string.h>
#include <strings.h>

/* A prompt leaves room for an answer: -n tokens, or MAX_ANSWER_TOKENS without -n, but never more
 * than 1 / ANSWER_SHARE of the context. */
enum { ANSWER_SHARE = 4, MAX_ANSWER_TOKENS = 2048 };
enum { QUOTED_BYTES = 40 };

snug_status chat_set_thinking(Chat *chat, const char *setting, snug_error *error) {
    static const struct {
        const char *setting, *effort;
    } choices[] = {{"auto", NULL}, {"on", "medium"},     {"off", "none"},
                   {"low", "low"}, {"medium", "medium"}, {"high", "high"}};
    for (size_t i = 0; i < COUNT_OF(choices); i++) {
        if (strcasecmp(setting, choices[i].setting) == 0) {
            chat->effort = choices[i].effort;
            return SNUG_OK;
        }
    }
    return FAIL_VERBATIM(error, SNUG_BAD_USAGE,
                         "thinking is on, off, auto, low, medium or high, not '%.40s'", setting);
}

snug_status chat_refuse_length(uint32_t context, snug_error *error) {
    return FAIL(error, SNUG_NO_FIT,
                "the text is far too long for the context of %u tokens; raise it with -c", context);
}

snug_status chat_store(Chat *chat, const char *role, TextView text, StoredMessage *stored,
                       snug_error *error) {
    if (transcript_text_cost(text) > chat->text_limit / 2) {
        return chat_refuse_length(cli_plan_info(chat->cli)->context, error);
    }
    return transcript_store(&chat->transcript, role, text, (TextView){0}, stored, error);
}

/* Tells the user that the turns from index `first` to just before `end` have left the context. */
static snug_status note_dropped(Chat *chat, size_t first, size_t end, snug_error *error) {
    if (end == first) {
        return SNUG_OK;
    }
    char turns[96], question[2 * QUOTED_BYTES];
    if (end == first + 1) {
        snprintf(turns, sizeof turns, "turn %zu", end);
    } else {
        snprintf(turns, sizeof turns, "turns %zu to %zu, the last of them", first + 1, end);
    }
    Exchange last;
    TRY(transcript_get(&chat->transcript, end - 1, &last, error));
    TRY(transcript_quote(&chat->transcript, &last.question, question, sizeof question, error));
    const size_t quoted =
        utf8_valid_length((TextView){question, size_min(strcspn(question, "\n"), QUOTED_BYTES)});
    cli_note(chat->cli,
             "the context is full, so the prompt drops %s: \"%.*s%s\". /save still writes "
             "every turn",
             turns, (int)quoted, question, question[quoted] ? "..." : "");
    return SNUG_OK;
}

/* Drops the window's oldest turns until the rest cost at most `limit` bytes, or only the question
 * is left. Sets `*cost` to the cost of what is left. */
static snug_status narrow_window(Chat *chat, size_t earlier_turns, Exchange *exchange,
                                 uint64_t limit, uint64_t *cost, snug_error *error) {
    ContextWindow *window = &exchange->window;
    *cost = chat->transcript.system.content.length + transcript_turn_cost(exchange, false);
    size_t first = earlier_turns;
    for (; first > window->first_turn; first--) {
        Exchange turn;
        TRY(transcript_get(&chat->transcript, first - 1, &turn, error));
        const uint64_t added = transcript_turn_cost(&turn, first > window->first_reasoning);
        if (*cost + added > limit) {
            break;
        }
        *cost += added;
    }
    window->first_turn = first;
    return SNUG_OK;
}

/* Old reasoning is dropped before any turn is, since most templates leave it out anyway. */
static snug_status keep_within_text_limit(Chat *chat, size_t earlier_turns, Exchange *exchange,
                                          uint64_t *cost, snug_error *error) {
    const size_t first = exchange->window.first_turn;
    TRY(narrow_window(chat, earlier_turns, exchange, chat->text_limit, cost, error));
    if (exchange->window.first_turn > first) {
        exchange->window = (ContextWindow){first, earlier_turns};
        TRY(narrow_window(chat, earlier_turns, exchange, chat->text_limit, cost, error));
    }
    return *cost <= chat->text_limit ? SNUG_OK
                                     : chat_refuse_length(cli_plan_info(chat->cli)->context, error);
}

snug_status chat_create_turn(const Chat *chat, size_t earlier_turns, const Exchange *exchange,
                             snug_turn **turn, snug_error *error) {
    Ledger ledger;
    ledger_init(&ledger, chat->working_bytes);
    Buffer request = {.ledger = &ledger};
    snug_turn_options options = SNUG_TURN_OPTIONS_INIT;
    options.working_bytes = chat->working_bytes;
    snug_status status = transcript_write_request(&chat->transcript, earlier_turns, exchange,
                                                  chat->effort, &request, error);
    if (status == SNUG_OK) {
        status =
            snug_turn_create(chat->cli->chat, request.data, request.size, &options, turn, error);
    }
    buffer_release(&request);
    return status;
}

snug_status chat_create_fitting_turn(Chat *chat, size_t earlier_turns, Exchange *exchange,
                                     snug_turn **turn, snug_error *error) {
    const size_t context = cli_plan_info(chat->cli)->context;
    const size_t first = exchange->window.first_turn;
    const int64_t new_tokens = chat->cli->options.new_tokens;
    const size_t answer_tokens =
        size_min(new_tokens > 0 ? new_tokens : MAX_ANSWER_TOKENS, context / ANSWER_SHARE);
    uint64_t cost;
    TRY(keep_within_text_limit(chat, earlier_turns, exchange, &cost, error));
    for (;;) {
        TRY(chat_create_turn(chat, earlier_turns, exchange, turn, error));
        const size_t count = snug_turn_describe(*turn)->token_count;
        const bool is_last = exchange->window.first_turn == earlier_turns;
        if (count < context && (is_last || count + answer_tokens <= context)) {
            break;
        }
        snug_turn_free(*turn);
        *turn = NULL;
        if (is_last) {
            return FAIL(error, SNUG_NO_FIT,
                        "the prompt of this message alone has %zu tokens, and the context is "
                        "%zu; shorten it, or raise -c",
                        count, context);
        }
        /* Any drop invalidates the cached prefix, so the prompt is cut to half the context. */
        TRY(narrow_window(chat, earlier_turns, exchange, cost * (context / 2) / count, &cost,
                          error));
    }
    return note_dropped(chat, first, exchange->window.first_turn, error);
}
