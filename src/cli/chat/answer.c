#include "cli/chat/answer.h"

#include "base/size.h"
#include "cli/output/report.h"
#include "cli/setup/setup.h"
#include "cli/terminal/terminal.h"
#include "os/interrupt.h"

#define DIM "\033[2m"
#define PLAIN "\033[0m"

/* While a buffer grows, it holds its old bytes and a new block of twice their size. */
enum { ANSWER_COPIES = 3 };
enum { GAUGE_CELLS = 20 };

typedef struct Answer {
    Chat *chat;
    Buffer content, reasoning;
    size_t cost;     /* the transcript_text_cost of both buffers */
    FILE *open_line; /* the stream whose last line lacks its newline, or NULL */
    bool was_reasoning, hit_text_limit;
} Answer;

static void end_line(Answer *answer) {
    if (answer->open_line) {
        fputc('\n', answer->open_line);
        fflush(answer->open_line);
    }
    answer->open_line = NULL;
}

/* Reasoning goes to standard error, so that a pipe gets only the content, and gets it unescaped. */
static void print_part(Answer *answer, const snug_part *part) {
    const bool is_reasoning = part->kind == SNUG_PART_REASONING;
    FILE *stream = is_reasoning ? stderr : stdout;
    if (answer->was_reasoning && !is_reasoning) {
        end_line(answer);
        fputc('\n', stderr);
    }
    answer->was_reasoning = is_reasoning;
    const bool is_dim = is_reasoning && terminal_has_colour(stream);
    fputs(is_dim ? DIM : "", stream);
    const TextView text = {part->text, part->text_length};
    (is_reasoning ? terminal_print_prose : terminal_print_output)(stream, text);
    fputs(is_dim ? PLAIN : "", stream);
    fflush(stream);
    answer->open_line = part->text[part->text_length - 1] != '\n' ? stream : NULL;
}

static bool on_token(void *user, const snug_token *token) {
    Answer *answer = user;
    Cli *cli = answer->chat->cli;
    progress_clear(&cli->bar);
    for (size_t i = 0; i < token->part_count && !answer->hit_text_limit; i++) {
        const snug_part *part = &token->parts[i];
        Buffer *text = part->kind == SNUG_PART_REASONING ? &answer->reasoning : &answer->content;
        answer->cost += transcript_text_cost((TextView){part->text, part->text_length});
        answer->hit_text_limit = answer->cost > answer->chat->text_limit ||
                                 !buffer_append(text, part->text, part->text_length);
        if (!answer->hit_text_limit && !cli->json && part->text_length > 0) {
            print_part(answer, part);
        }
    }
    return !answer->hit_text_limit && cli_flush(cli) && !os_interrupt_signal();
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
    if (result->new_tokens > 1 && result->decode_seconds > 0) {
        fprintf(stderr, " at %s",
                figure_speed((result->new_tokens - 1) / result->decode_seconds).text);
    }
    fputs(is_dim ? PLAIN "\n\n" : "\n\n", stderr);
}

static void print_summary(const Answer *answer, size_t prompt_tokens, const snug_result *result) {
    Cli *cli = answer->chat->cli;
    if (result->finish == SNUG_FINISH_CONTEXT_FULL || answer->hit_text_limit) {
        cli_note(cli, "the answer stopped because the context is full");
    }
    if (!cli->json) {
        print_gauge(answer->chat, prompt_tokens, result);
        return;
    }
    json_open_object(cli->json, NULL);
    json_write_text(cli->json, "text", buffer_text(&answer->content));
    json_write_text(cli->json, "reasoning", buffer_text(&answer->reasoning));
    report_finish_reason(cli->json, result->finish);
    json_write_count(cli->json, "prompt_tokens", prompt_tokens);
    json_write_count(cli->json, "reused_tokens", result->reused_tokens);
    json_write_count(cli->json, "new_tokens", result->new_tokens);
    json_close_object(cli->json);
}

/* Reloads the model if its files were rewritten in the same layout since the last answer. */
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
    end_line(answer);
    if (os_interrupt_signal() && result.new_tokens == 0) {
        return FAIL(error, SNUG_FAILED, "stopped before the answer began");
    }
    TRY(status);
    print_summary(answer, prompt->token_count, &result);
    return SNUG_OK;
}

snug_status answer_generate(Chat *chat, size_t earlier_turns, Exchange *exchange,
                            snug_error *error) {
    Ledger ledger;
    ledger_init(&ledger, ANSWER_COPIES * chat->text_limit);
    Answer answer = {.chat = chat, .content.ledger = &ledger, .reasoning.ledger = &ledger};
    snug_turn *turn = NULL;
    exchange->answer = (StoredMessage){0};
    snug_status status = chat_create_fitting_turn(chat, earlier_turns, exchange, &turn, error);
    if (status == SNUG_OK) {
        status = generate(&answer, turn, error);
    }
    snug_turn_free(turn);
    if (status == SNUG_OK) {
        status = transcript_store(&chat->transcript, "assistant", buffer_text(&answer.content),
                                  buffer_text(&answer.reasoning), &exchange->answer, error);
    }
    buffer_release(&answer.content);
    buffer_release(&answer.reasoning);
    return status;
}
