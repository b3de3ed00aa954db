/* One turn of `snug chat`: making room for it, and showing its answer. */
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "base/size.h"
#include "base/utf8.h"
#include "cli/commands/chat.h"
#include "cli/terminal/figure.h"
#include "cli/terminal/interrupt.h"
#include "cli/terminal/terminal.h"

#define DIM "\033[2m"
#define PLAIN "\033[0m"

/* A buffer that grows holds its old bytes and twice as many new ones. */
enum { ANSWER_COPIES = 3 };
enum { ANSWER_SHARE = 4, MOST_RESERVED_TOKENS = 2048, GAUGE_CELLS = 20, QUOTED_BYTES = 40 };

/* Names the turns from `first` up to `end`, which have left the context. */
static snug_status note_dropped(Chat *chat, size_t first, size_t end) {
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
    TRY(conversation_get(&chat->conversation, end - 1, &last, &chat->cli->error));
    TRY(conversation_quote(&chat->conversation, &last.question, question, sizeof question,
                           &chat->cli->error));
    size_t quoted =
        utf8_valid_length((TextView){question, size_min(strcspn(question, "\n"), QUOTED_BYTES)});
    cli_note(chat->cli,
             "the context is full, so the prompt drops %s: \"%.*s%s\". /save still writes "
             "every turn",
             turns, (int)quoted, question, question[quoted] ? "..." : "");
    return SNUG_OK;
}

/* Moves the window on until its turns cost at most `limit`, or only the question is left. */
static snug_status narrow_window(Chat *chat, size_t earlier_turns, Exchange *exchange,
                                 uint64_t limit, uint64_t *cost) {
    ContextWindow *window = &exchange->window;
    *cost = chat->conversation.system.content.length + exchange_cost(exchange, false);
    size_t first = earlier_turns;
    for (; first > window->first_turn; first--) {
        Exchange turn;
        TRY(conversation_get(&chat->conversation, first - 1, &turn, &chat->cli->error));
        uint64_t added = exchange_cost(&turn, first > window->first_reasoning);
        if (*cost + added > limit) {
            break;
        }
        *cost += added;
    }
    window->first_turn = first;
    return SNUG_OK;
}

/* Most templates leave old reasoning out, so that goes before any turn does. */
static snug_status keep_within_text_limit(Chat *chat, size_t earlier_turns, Exchange *exchange,
                                          uint64_t *cost) {
    size_t first = exchange->window.first_turn;
    TRY(narrow_window(chat, earlier_turns, exchange, chat->text_limit, cost));
    if (exchange->window.first_turn > first) {
        exchange->window = (ContextWindow){first, earlier_turns};
        TRY(narrow_window(chat, earlier_turns, exchange, chat->text_limit, cost));
    }
    return *cost <= chat->text_limit ? SNUG_OK : chat_refuse_length(chat);
}

snug_status chat_create_turn(Chat *chat, size_t earlier_turns, const Exchange *exchange,
                             snug_turn **turn) {
    snug_error *error = &chat->cli->error;
    Ledger ledger;
    ledger_init(&ledger, chat->working_bytes);
    Buffer request = {.ledger = &ledger};
    snug_turn_options options = SNUG_TURN_OPTIONS_INIT;
    options.working_bytes = chat->working_bytes;
    snug_status status = conversation_request(&chat->conversation, earlier_turns, exchange,
                                              chat->effort, &request, error);
    if (status == SNUG_OK) {
        status =
            snug_turn_create(chat->cli->chat, request.data, request.size, &options, turn, error);
    }
    buffer_release(&request);
    return status;
}

static size_t answer_room(const Chat *chat, size_t context) {
    int64_t asked = chat->cli->options.new_tokens;
    size_t wanted = asked > 0 ? (size_t)asked : MOST_RESERVED_TOKENS;
    return wanted < context / ANSWER_SHARE ? wanted : context / ANSWER_SHARE;
}

/* Dropping a turn has the rest evaluated again, so it goes down to half of the context at once. */
static snug_status create_fitting_turn(Chat *chat, size_t earlier_turns, Exchange *exchange,
                                       snug_turn **turn) {
    size_t context = snug_plan_describe(cli_plan(chat->cli))->context;
    size_t first = exchange->window.first_turn;
    uint64_t cost;
    TRY(keep_within_text_limit(chat, earlier_turns, exchange, &cost));
    for (;;) {
        TRY(chat_create_turn(chat, earlier_turns, exchange, turn));
        size_t count = snug_turn_describe(*turn)->token_count;
        bool is_last = exchange->window.first_turn == earlier_turns;
        if (count < context && (is_last || count + answer_room(chat, context) <= context)) {
            break;
        }
        snug_turn_free(*turn);
        *turn = NULL;
        if (is_last) {
            return CLI_FAIL(&chat->cli->error, SNUG_NO_FIT,
                            "the prompt of this message alone has %zu tokens, and the context is "
                            "%zu; shorten it, or raise -c",
                            count, context);
        }
        TRY(narrow_window(chat, earlier_turns, exchange, cost * (context / 2) / count, &cost));
    }
    return note_dropped(chat, first, exchange->window.first_turn);
}

typedef struct Answering {
    Chat *chat;
    Buffer answer, reasoning;
    size_t cost;
    FILE *open_line; /* the stream whose last line has not ended */
    bool was_reasoning, ran_out;
} Answering;

static void end_line(Answering *work) {
    if (work->open_line) {
        fputc('\n', work->open_line);
        fflush(work->open_line);
    }
    work->open_line = NULL;
}

/* A pipe gets the answer alone, as it is. */
static void show(Answering *work, const snug_part *part) {
    bool is_reasoning = part->kind == SNUG_PART_REASONING;
    FILE *stream = is_reasoning ? stderr : stdout;
    if (work->was_reasoning && !is_reasoning) {
        end_line(work);
        fputc('\n', stderr);
    }
    work->was_reasoning = is_reasoning;
    bool dims = is_reasoning && terminal_has_colour(stream);
    fputs(dims ? DIM : "", stream);
    if (is_reasoning || terminal_is_attached(stdout)) {
        terminal_print_prose(stream, part->text, part->text_length);
    } else {
        fwrite(part->text, 1, part->text_length, stream);
    }
    fputs(dims ? PLAIN : "", stream);
    fflush(stream);
    work->open_line = part->text[part->text_length - 1] != '\n' ? stream : NULL;
}

static bool on_token(void *user, const snug_token *token) {
    Answering *work = user;
    Cli *cli = work->chat->cli;
    progress_clear(&cli->bar);
    for (size_t i = 0; i < token->part_count && !work->ran_out; i++) {
        const snug_part *part = &token->parts[i];
        Buffer *text = part->kind == SNUG_PART_REASONING ? &work->reasoning : &work->answer;
        work->cost += text_cost((TextView){part->text, part->text_length});
        work->ran_out = work->cost > work->chat->text_limit ||
                        !buffer_append(text, part->text, part->text_length);
        if (!work->ran_out && !cli->report && part->text_length > 0) {
            show(work, part);
        }
    }
    return !work->ran_out && cli_flush(cli) && !interrupt_signal();
}

static void print_gauge(const Chat *chat, size_t prompt_tokens, const snug_result *result) {
    size_t context = snug_plan_describe(cli_plan(chat->cli))->context;
    size_t used = prompt_tokens + result->new_tokens;
    used = used < context ? used : context;
    bool dims = terminal_has_colour(stderr);
    fputs(dims ? DIM "[" : "[", stderr);
    for (size_t cell = 0; cell < GAUGE_CELLS; cell++) {
        fputc(cell * context < used * GAUGE_CELLS ? '#' : '.', stderr);
    }
    fprintf(stderr, "] %zu of %zu tokens; read %zu, wrote %u", used, context,
            prompt_tokens - result->reused_tokens, result->new_tokens);
    if (result->new_tokens > 1 && result->decode_seconds > 0) {
        fprintf(stderr, " at %s",
                figure_speed((result->new_tokens - 1) / result->decode_seconds).text);
    }
    fputs(dims ? PLAIN "\n\n" : "\n\n", stderr);
}

static void report_text(Report *report, const char *key, const Buffer *text) {
    report_open_string(report, key);
    report_piece(report, text->data, text->size);
    report_close_string();
}

static void sum_up(const Answering *work, size_t prompt_tokens, const snug_result *result) {
    Cli *cli = work->chat->cli;
    if (result->finish == SNUG_FINISH_CONTEXT_FULL || work->ran_out) {
        cli_note(cli, "the answer stopped because the context is full");
    }
    if (!cli->report) {
        print_gauge(work->chat, prompt_tokens, result);
        return;
    }
    report_open_object(cli->report, NULL);
    report_text(cli->report, "text", &work->answer);
    report_text(cli->report, "reasoning", &work->reasoning);
    cli_report_finish(cli, result->finish);
    report_count(cli->report, "prompt_tokens", prompt_tokens);
    report_count(cli->report, "reused_tokens", result->reused_tokens);
    report_count(cli->report, "new_tokens", result->new_tokens);
    report_close_object(cli->report);
}

static snug_status reload_if_needed(Cli *cli) {
    snug_session_health health = SNUG_SESSION_HEALTH_INIT;
    snug_session_state found = snug_session_check(cli->session, &health);
    if (found == SNUG_SESSION_USABLE) {
        return SNUG_OK;
    }
    if (found == SNUG_SESSION_WRITING || found == SNUG_SESSION_REPLACED) {
        return CLI_FAIL(&cli->error, SNUG_FAILED, "%s. %s", health.cause.message,
                        found == SNUG_SESSION_WRITING
                            ? "Ask again once it is written"
                            : "/save the conversation, and /load it in a new chat");
    }
    cli_note(cli, "loading the model again: %s", health.cause.message);
    snug_progress progress = progress_hook(&cli->bar);
    return snug_session_reload(cli->session, &progress, &cli->error);
}

static snug_status generate(Answering *work, snug_turn *turn) {
    Chat *chat = work->chat;
    Cli *cli = chat->cli;
    TRY(reload_if_needed(cli));
    snug_generate_options options = cli_generate_options(cli);
    options.seed += chat->answers++;
    options.turn = turn;
    options.on_token = on_token;
    options.user = work;
    options.progress = progress_hook(&cli->bar);
    const snug_turn_info *prompt = snug_turn_describe(turn);
    snug_result result = SNUG_RESULT_INIT;
    snug_status status = snug_generate(cli->session, prompt->tokens, prompt->token_count, &options,
                                       &result, &cli->error);
    progress_clear(&cli->bar);
    end_line(work);
    if (interrupt_signal() && result.new_tokens == 0) {
        return CLI_FAIL(&cli->error, SNUG_FAILED, "stopped before the answer began");
    }
    TRY(status);
    sum_up(work, prompt->token_count, &result);
    return SNUG_OK;
}

snug_status chat_answer(Chat *chat, size_t earlier_turns, Exchange *exchange) {
    Ledger ledger;
    ledger_init(&ledger, ANSWER_COPIES * chat->text_limit);
    Answering work = {.chat = chat, .answer.ledger = &ledger, .reasoning.ledger = &ledger};
    snug_turn *turn = NULL;
    exchange->answer = (ChatMessage){0};
    snug_status status = create_fitting_turn(chat, earlier_turns, exchange, &turn);
    if (status == SNUG_OK) {
        status = generate(&work, turn);
    }
    snug_turn_free(turn);
    if (status == SNUG_OK) {
        status =
            conversation_store(&chat->conversation, "assistant", buffer_text(&work.answer),
                               buffer_text(&work.reasoning), &exchange->answer, &chat->cli->error);
    }
    buffer_release(&work.answer);
    buffer_release(&work.reasoning);
    return status;
}
