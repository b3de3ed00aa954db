#include "cli/chat/chat.h"

#include "base/size.h"
#include "base/utf8.h"
#include "cli/output/report.h"
#include "cli/setup/setup.h"
#include "cli/terminal/terminal.h"
#include "os/interrupt.h"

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
    if (transcript_text_cost(text) > chat->memory.text_limit / 2) {
        return chat_refuse_length(cli_plan_info(chat->cli)->context, error);
    }
    return transcript_store(&chat->transcript, role, text, stored, error);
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

/* Drops the oldest turns from `exchange->window` until the request takes at most `limit` bytes, or
 * no earlier turn is left. Sets `*cost` to an upper bound on the bytes that remain. */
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

/* Shrinks `exchange->window` until its text fits the text limit. The reasoning of earlier turns
 * is dropped before any turn is, since most templates leave that reasoning out anyway. */
static snug_status keep_within_text_limit(Chat *chat, size_t earlier_turns, Exchange *exchange,
                                          uint64_t *cost, snug_error *error) {
    const size_t first = exchange->window.first_turn;
    TRY(narrow_window(chat, earlier_turns, exchange, chat->memory.text_limit, cost, error));
    if (exchange->window.first_turn > first) {
        exchange->window = (ContextWindow){first, earlier_turns};
        TRY(narrow_window(chat, earlier_turns, exchange, chat->memory.text_limit, cost, error));
    }
    return *cost <= chat->memory.text_limit
               ? SNUG_OK
               : chat_refuse_length(cli_plan_info(chat->cli)->context, error);
}

snug_status chat_create_turn(const Chat *chat, size_t earlier_turns, const Exchange *exchange,
                             uint64_t working_bytes, snug_turn **turn, snug_error *error) {
    Ledger ledger;
    ledger_init(&ledger, working_bytes);
    Buffer request = {.ledger = &ledger};
    snug_turn_options options = SNUG_TURN_OPTIONS_INIT;
    options.working_bytes = working_bytes;
    snug_status status = transcript_write_request(&chat->transcript, earlier_turns, exchange,
                                                  chat->effort, &request, error);
    if (status == SNUG_OK) {
        status =
            snug_turn_create(chat->cli->chat, request.data, request.size, &options, turn, error);
    }
    buffer_release(&request);
    return status;
}

/* Like chat_create_turn, within a loan for a request of `cost` bytes. Some texts and templates need
 * more memory for each byte than most, so the loan grows until the prompt fits. */
static snug_status create_turn_on_loan(Chat *chat, size_t earlier_turns, const Exchange *exchange,
                                       uint64_t cost, snug_turn **turn, snug_error *error) {
    ChatMemory *memory = &chat->memory;
    for (uint64_t text = cost;; text = memory->text_room + 1) {
        TRY(chat_memory_borrow_for_text(memory, text, error));
        const snug_status status = chat_create_turn(chat, earlier_turns, exchange,
                                                    chat_memory_working_bytes(memory), turn, error);
        if (status != SNUG_NO_FIT || memory->text_room == memory->text_limit) {
            return status;
        }
    }
}

/* Like create_turn_on_loan, but first drops old turns from the exchange's window until the prompt
 * and an answer fit the context, and tells the user so. Free `*turn` even after a failure. */
static snug_status create_fitting_turn(Chat *chat, size_t earlier_turns, Exchange *exchange,
                                       snug_turn **turn, snug_error *error) {
    const size_t context = cli_plan_info(chat->cli)->context;
    const size_t first = exchange->window.first_turn;
    const int64_t new_tokens = chat->cli->options.new_tokens;
    const size_t answer_tokens =
        size_min(new_tokens > 0 ? new_tokens : MAX_ANSWER_TOKENS, context / ANSWER_SHARE);
    uint64_t cost;
    TRY(keep_within_text_limit(chat, earlier_turns, exchange, &cost, error));
    for (;;) {
        TRY(create_turn_on_loan(chat, earlier_turns, exchange, cost, turn, error));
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
        /* Any drop forces a new prefill, so the prompt is cut to about half the context. */
        TRY(narrow_window(chat, earlier_turns, exchange, cost * (context / 2) / count, &cost,
                          error));
    }
    return note_dropped(chat, first, exchange->window.first_turn, error);
}

/* ---- Generating an answer, and showing it as it is decoded ---- */

#define DIM "\033[2m"
#define PLAIN "\033[0m"

enum { GAUGE_CELLS = 20 };

typedef struct Answer {
    Chat *chat;
    SpillBuffer content, reasoning;
    snug_error failure; /* of a write to those buffers */
    size_t cost;        /* an upper bound on the bytes of both buffers as JSON strings */
    bool was_reasoning, hit_text_limit;
} Answer;

static void end_line(Cli *cli) {
    if (cli->open_line) {
        fputc('\n', cli->open_line);
        fflush(cli->open_line);
    }
    cli->open_line = NULL;
}

/* Prints reasoning to standard error, so that a pipe on standard output gets only the content. */
static void print_part(Answer *answer, const snug_part *part) {
    Cli *cli = answer->chat->cli;
    const bool is_reasoning = part->kind == SNUG_PART_REASONING;
    FILE *stream = is_reasoning ? stderr : stdout;
    if (answer->was_reasoning && !is_reasoning) {
        end_line(cli);
        fputc('\n', stderr);
    }
    answer->was_reasoning = is_reasoning;
    const bool is_dim = is_reasoning && terminal_has_colour(stream);
    fputs(is_dim ? DIM : "", stream);
    const TextView text = {part->text, part->text_length};
    (is_reasoning ? terminal_print_prose : terminal_print_output)(stream, text);
    fputs(is_dim ? PLAIN : "", stream);
    fflush(stream);
    cli->open_line = part->text[part->text_length - 1] != '\n' ? stream : NULL;
}

static bool on_token(void *user, const snug_token *token) {
    Answer *answer = user;
    Cli *cli = answer->chat->cli;
    progress_clear(&cli->bar);
    for (size_t i = 0; i < token->part_count; i++) {
        const snug_part *part = &token->parts[i];
        SpillBuffer *text =
            part->kind == SNUG_PART_REASONING ? &answer->reasoning : &answer->content;
        answer->cost += transcript_text_cost((TextView){part->text, part->text_length});
        answer->hit_text_limit = answer->cost > answer->chat->memory.text_limit;
        if (answer->hit_text_limit || answer->failure.status != SNUG_OK ||
            spill_buffer_append(text, part->text, part->text_length, &answer->failure) != SNUG_OK) {
            return false;
        }
        if (!cli->json && part->text_length > 0) {
            print_part(answer, part);
        }
    }
    return cli_flush(cli) && !os_interrupt_signal();
}

static void print_gauge(const Chat *chat, size_t prompt_tokens, const snug_result *result) {
    const size_t context = cli_plan_info(chat->cli)->context;
    const size_t used = size_min(prompt_tokens + result->new_tokens, context);
    const bool is_dim = terminal_has_colour(stderr);
    fputs(is_dim ? DIM "[" : "[", stderr);
    for (size_t cell = 0; cell < GAUGE_CELLS; cell++) {
        fputc(cell * context < used * GAUGE_CELLS ? '#' : '.', stderr);
    }
    fprintf(stderr, "] %zu of %zu tokens; read %zu, wrote %u", used, context,
            prompt_tokens - result->reused_tokens, result->new_tokens);
    if (report_decode_rate(result) > 0) {
        fprintf(stderr, " at %s", figure_speed(report_decode_rate(result)).text);
    }
    fputs(is_dim ? PLAIN "\n\n" : "\n\n", stderr);
}

static snug_status print_summary(const Answer *answer, size_t prompt_tokens,
                                 const snug_result *result, snug_error *error) {
    Cli *cli = answer->chat->cli;
    if (result->finish == SNUG_FINISH_CONTEXT_FULL || answer->hit_text_limit) {
        cli_note(cli, "the answer stopped because the context is full");
    }
    if (!cli->json) {
        print_gauge(answer->chat, prompt_tokens, result);
        return SNUG_OK;
    }
    json_open_object(cli->json, NULL);
    snug_status status = spill_buffer_write_json(&answer->content, cli->json, "text", error);
    if (status == SNUG_OK) {
        status = spill_buffer_write_json(&answer->reasoning, cli->json, "reasoning", error);
    }
    report_finish_reason(cli->json, result->finish);
    json_write_count(cli->json, "prompt_tokens", prompt_tokens);
    json_write_count(cli->json, "reused_tokens", result->reused_tokens);
    json_write_count(cli->json, "new_tokens", result->new_tokens);
    json_close_object(cli->json);
    return status;
}

/* Reloads a session that is unusable, or fails if its files are in flux or hold another model. */
static snug_status reload_if_needed(Cli *cli, snug_error *error) {
    snug_session_health health = SNUG_SESSION_HEALTH_INIT;
    const snug_session_state state = snug_session_check(cli->session, &health);
    if (state == SNUG_SESSION_USABLE) {
        return SNUG_OK;
    }
    if (state == SNUG_SESSION_WRITING || state == SNUG_SESSION_REPLACED) {
        return FAIL(error, SNUG_FAILED, "%s. %s", error_for_user(&health.cause).text,
                    state == SNUG_SESSION_WRITING
                        ? "Ask again once it is written"
                        : "/save the conversation, and /load it in a new chat");
    }
    cli_note(cli, "loading the model again: %s", error_for_user(&health.cause).text);
    return snug_session_reload(cli->session, &cli->progress, error);
}

static snug_status generate(Answer *answer, snug_turn *turn, snug_error *error) {
    Chat *chat = answer->chat;
    Cli *cli = chat->cli;
    TRY(reload_if_needed(cli, error));
    snug_generate_options options = setup_generate_options(cli);
    options.seed += chat->answer_count++;
    options.turn = turn;
    options.on_token = on_token;
    options.user = answer;
    options.progress = cli->progress;
    const snug_turn_info *prompt = snug_turn_describe(turn);
    snug_result result = SNUG_RESULT_INIT;
    const snug_status status =
        snug_generate(cli->session, prompt->tokens, prompt->token_count, &options, &result, error);
    progress_clear(&cli->bar);
    end_line(cli);
    if (os_interrupt_signal() && result.new_tokens == 0) {
        return FAIL(error, SNUG_FAILED, "stopped before the answer began");
    }
    TRY(status);
    if (answer->failure.status != SNUG_OK) {
        *error = answer->failure;
        return error->status;
    }
    return print_summary(answer, prompt->token_count, &result, error);
}

snug_status chat_answer(Chat *chat, size_t earlier_turns, Exchange *exchange, snug_error *error) {
    Ledger *ledger = &chat->cli->ledger;
    Answer answer = {.chat = chat, .content.ledger = ledger, .reasoning.ledger = ledger};
    snug_turn *turn = NULL;
    exchange->answer = (StoredMessage){0};
    snug_status status = create_fitting_turn(chat, earlier_turns, exchange, &turn, error);
    if (status == SNUG_OK) {
        status = generate(&answer, turn, error);
    }
    snug_turn_free(turn);
    if (status == SNUG_OK) {
        status = transcript_store_answer(&chat->transcript, &answer.content, &answer.reasoning,
                                         &exchange->answer, error);
    }
    spill_buffer_release(&answer.content);
    spill_buffer_release(&answer.reasoning);
    return status;
}
