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
static snug_status note_dropped(chat *state, size_t first, size_t end) {
    if (end == first)
        return SNUG_OK;
    char turns[96], question[2 * QUOTED_BYTES];
    if (end == first + 1)
        snprintf(turns, sizeof turns, "turn %zu", end);
    else
        snprintf(turns, sizeof turns, "turns %zu to %zu, the last of them", first + 1, end);
    exchange last;
    TRY(conversation_get(&state->talk, end - 1, &last, &state->app->error));
    TRY(conversation_quote(&state->talk, &last.question, question, sizeof question,
                           &state->app->error));
    size_t quoted =
        utf8_valid_length((text_view){question, size_min(strcspn(question, "\n"), QUOTED_BYTES)});
    cli_note(state->app,
             "the context is full, so the prompt drops %s: \"%.*s%s\". /save still writes "
             "every turn",
             turns, (int)quoted, question, question[quoted] ? "..." : "");
    return SNUG_OK;
}

/* Moves the window on until its turns cost at most `limit`, or only the question is left. */
static snug_status narrow_window(chat *state, size_t earlier_turns, exchange *asked, uint64_t limit,
                                 uint64_t *cost) {
    context_window *window = &asked->window;
    *cost = state->talk.system.content.length + exchange_cost(asked, false);
    size_t first = earlier_turns;
    for (; first > window->first_turn; first--) {
        exchange turn;
        TRY(conversation_get(&state->talk, first - 1, &turn, &state->app->error));
        uint64_t added = exchange_cost(&turn, first > window->first_reasoning);
        if (*cost + added > limit)
            break;
        *cost += added;
    }
    window->first_turn = first;
    return SNUG_OK;
}

/* Most templates leave old reasoning out, so that goes before any turn does. */
static snug_status keep_within_text_limit(chat *state, size_t earlier_turns, exchange *asked,
                                          uint64_t *cost) {
    size_t first = asked->window.first_turn;
    TRY(narrow_window(state, earlier_turns, asked, state->text_limit, cost));
    if (asked->window.first_turn > first) {
        asked->window = (context_window){first, earlier_turns};
        TRY(narrow_window(state, earlier_turns, asked, state->text_limit, cost));
    }
    return *cost <= state->text_limit ? SNUG_OK : chat_refuse_length(state);
}

snug_status chat_create_turn(chat *state, size_t earlier_turns, const exchange *asked,
                             snug_turn **turn) {
    snug_error *error = &state->app->error;
    ledger book;
    ledger_init(&book, state->working_bytes);
    buffer request = {.book = &book};
    snug_turn_options options = SNUG_TURN_OPTIONS_INIT;
    options.working_bytes = state->working_bytes;
    snug_status status =
        conversation_request(&state->talk, earlier_turns, asked, state->effort, &request, error);
    if (status == SNUG_OK)
        status =
            snug_turn_create(state->app->chat, request.data, request.size, &options, turn, error);
    buffer_release(&request);
    return status;
}

static size_t answer_room(const chat *state, size_t context) {
    int64_t asked = state->app->options.new_tokens;
    size_t wanted = asked > 0 ? (size_t)asked : MOST_RESERVED_TOKENS;
    return wanted < context / ANSWER_SHARE ? wanted : context / ANSWER_SHARE;
}

/* Dropping a turn has the rest evaluated again, so it goes down to half of the context at once. */
static snug_status create_fitting_turn(chat *state, size_t earlier_turns, exchange *asked,
                                       snug_turn **turn) {
    size_t context = snug_plan_describe(cli_plan(state->app))->context;
    size_t first = asked->window.first_turn;
    uint64_t cost;
    TRY(keep_within_text_limit(state, earlier_turns, asked, &cost));
    for (;;) {
        TRY(chat_create_turn(state, earlier_turns, asked, turn));
        size_t count = snug_turn_describe(*turn)->token_count;
        bool is_last = asked->window.first_turn == earlier_turns;
        if (count < context && (is_last || count + answer_room(state, context) <= context))
            break;
        snug_turn_free(*turn);
        *turn = NULL;
        if (is_last)
            return CLI_FAIL(&state->app->error, SNUG_NO_FIT,
                            "the prompt of this message alone has %zu tokens, and the context is "
                            "%zu; shorten it, or raise -c",
                            count, context);
        TRY(narrow_window(state, earlier_turns, asked, cost * (context / 2) / count, &cost));
    }
    return note_dropped(state, first, asked->window.first_turn);
}

typedef struct answering {
    chat *state;
    buffer answer, reasoning;
    size_t cost;
    FILE *open_line; /* the stream whose last line has not ended */
    bool was_reasoning, ran_out;
} answering;

static void end_line(answering *work) {
    if (work->open_line) {
        fputc('\n', work->open_line);
        fflush(work->open_line);
    }
    work->open_line = NULL;
}

/* A pipe gets the answer alone, as it is. */
static void show(answering *work, const snug_part *part) {
    bool is_reasoning = part->kind == SNUG_PART_REASONING;
    FILE *stream = is_reasoning ? stderr : stdout;
    if (work->was_reasoning && !is_reasoning) {
        end_line(work);
        fputc('\n', stderr);
    }
    work->was_reasoning = is_reasoning;
    bool dims = is_reasoning && terminal_has_colour(stream);
    fputs(dims ? DIM : "", stream);
    if (is_reasoning || terminal_is_attached(stdout))
        terminal_print_prose(stream, part->text, part->text_length);
    else
        fwrite(part->text, 1, part->text_length, stream);
    fputs(dims ? PLAIN : "", stream);
    fflush(stream);
    work->open_line = part->text[part->text_length - 1] != '\n' ? stream : NULL;
}

static bool on_token(void *user, const snug_token *token) {
    answering *work = user;
    cli *app = work->state->app;
    progress_clear(&app->bar);
    for (size_t i = 0; i < token->part_count && !work->ran_out; i++) {
        const snug_part *part = &token->parts[i];
        buffer *text = part->kind == SNUG_PART_REASONING ? &work->reasoning : &work->answer;
        work->cost += text_cost((text_view){part->text, part->text_length});
        work->ran_out = work->cost > work->state->text_limit ||
                        !buffer_append(text, part->text, part->text_length);
        if (!work->ran_out && !app->json && part->text_length > 0)
            show(work, part);
    }
    return !work->ran_out && cli_flush(app) && !interrupt_signal();
}

static void print_gauge(const chat *state, size_t prompt_tokens, const snug_result *result) {
    size_t context = snug_plan_describe(cli_plan(state->app))->context;
    size_t used = prompt_tokens + result->new_tokens;
    used = used < context ? used : context;
    bool dims = terminal_has_colour(stderr);
    fputs(dims ? DIM "[" : "[", stderr);
    for (size_t cell = 0; cell < GAUGE_CELLS; cell++)
        fputc(cell * context < used * GAUGE_CELLS ? '#' : '.', stderr);
    fprintf(stderr, "] %zu of %zu tokens; read %zu, wrote %u", used, context,
            prompt_tokens - result->reused_tokens, result->new_tokens);
    if (result->new_tokens > 1 && result->decode_seconds > 0)
        fprintf(stderr, " at %s",
                figure_speed((result->new_tokens - 1) / result->decode_seconds).text);
    fputs(dims ? PLAIN "\n\n" : "\n\n", stderr);
}

static void report_text(report *json, const char *key, const buffer *text) {
    report_open_string(json, key);
    report_piece(json, text->data, text->size);
    report_close_string();
}

static void sum_up(const answering *work, size_t prompt_tokens, const snug_result *result) {
    cli *app = work->state->app;
    if (result->finish == SNUG_FINISH_CONTEXT_FULL || work->ran_out)
        cli_note(app, "the answer stopped because the context is full");
    if (!app->json) {
        print_gauge(work->state, prompt_tokens, result);
        return;
    }
    report_open_object(app->json, NULL);
    report_text(app->json, "text", &work->answer);
    report_text(app->json, "reasoning", &work->reasoning);
    cli_report_finish(app, result->finish);
    report_count(app->json, "prompt_tokens", prompt_tokens);
    report_count(app->json, "reused_tokens", result->reused_tokens);
    report_count(app->json, "new_tokens", result->new_tokens);
    report_close_object(app->json);
}

static snug_status reload_if_needed(cli *app) {
    snug_session_health health = SNUG_SESSION_HEALTH_INIT;
    snug_session_state found = snug_session_check(app->session, &health);
    if (found == SNUG_SESSION_USABLE)
        return SNUG_OK;
    if (found == SNUG_SESSION_WRITING || found == SNUG_SESSION_REPLACED)
        return CLI_FAIL(&app->error, SNUG_FAILED, "%s. %s", health.cause.message,
                        found == SNUG_SESSION_WRITING
                            ? "Ask again once it is written"
                            : "/save the conversation, and /load it in a new chat");
    cli_note(app, "loading the model again: %s", health.cause.message);
    snug_progress progress = progress_hook(&app->bar);
    return snug_session_reload(app->session, &progress, &app->error);
}

static snug_status generate(answering *work, snug_turn *turn) {
    chat *state = work->state;
    cli *app = state->app;
    TRY(reload_if_needed(app));
    snug_generate_options options = cli_generate_options(app);
    options.seed += state->answers++;
    options.turn = turn;
    options.on_token = on_token;
    options.user = work;
    options.progress = progress_hook(&app->bar);
    const snug_turn_info *prompt = snug_turn_describe(turn);
    snug_result result = SNUG_RESULT_INIT;
    snug_status status = snug_generate(app->session, prompt->tokens, prompt->token_count, &options,
                                       &result, &app->error);
    progress_clear(&app->bar);
    end_line(work);
    if (interrupt_signal() && result.new_tokens == 0)
        return CLI_FAIL(&app->error, SNUG_FAILED, "stopped before the answer began");
    TRY(status);
    sum_up(work, prompt->token_count, &result);
    return SNUG_OK;
}

snug_status chat_answer(chat *state, size_t earlier_turns, exchange *asked) {
    ledger book;
    ledger_init(&book, ANSWER_COPIES * state->text_limit);
    answering work = {.state = state, .answer.book = &book, .reasoning.book = &book};
    snug_turn *turn = NULL;
    asked->answer = (chat_message){0};
    snug_status status = create_fitting_turn(state, earlier_turns, asked, &turn);
    if (status == SNUG_OK)
        status = generate(&work, turn);
    snug_turn_free(turn);
    if (status == SNUG_OK)
        status =
            conversation_store(&state->talk, "assistant", buffer_text(&work.answer),
                               buffer_text(&work.reasoning), &asked->answer, &state->app->error);
    buffer_release(&work.answer);
    buffer_release(&work.reasoning);
    return status;
}
