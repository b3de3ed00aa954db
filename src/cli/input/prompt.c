#include "cli/input/prompt.h"

#include "base/size.h"
#include "cli/input/text.h"
#include "cli/terminal/terminal.h"
#include "os/interrupt.h"
#include "os/pages.h"
#include "os/terminal.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

enum {
    SMALLEST_TEXT_LIMIT = 256 << 10,
    LARGEST_TEXT_LIMIT = 256 << 20,
    BUDGET_PER_TEXT_BYTE = 16,     /* the budget must hold a text, its UTF-8, its ids and scratch */
    ROOM_PER_SHORT_TEXT_BYTE = 32, /* free memory per text byte that skips the counting pass */
    READ_BYTES = 64 << 10,
    /* An allowance for code and stack that are not resident yet. A text also gets this much room in
     * any budget, so that a short prompt reaches the planner, which says what the model needs. */
    UNCOUNTED_BYTES = 1 << 20,
    FRAME_TOKENS = 16 /* the most special tokens expected around a text, such as BOS */
};

static snug_status check_argument(const char *text, const char *source, snug_error *error) {
    return text ? text_require_utf8(text_of(text), source, error) : SNUG_OK;
}

snug_status prompt_check_arguments(const CliOptions *options, snug_error *error) {
    for (size_t i = 0; i < options->stops.count; i++) {
        TRY(check_argument(options->stops.items[i], "the text of --stop", error));
    }
    TRY(check_argument(options->system_prompt, "the text of -sys", error));
    return check_argument(options->prompt, "the text of -p", error);
}

static snug_status out_of_memory(snug_error *error) {
    return FAIL(error, SNUG_NO_FIT, "out of memory while reading the prompt");
}

static snug_status parse_token_list(Cli *cli, const char *list, snug_error *error) {
    static const char blanks[] = " \t\r\n";
    cli->tokens = ledger_alloc(&cli->ledger, (strlen(list) / 2 + 1) * sizeof *cli->tokens);
    if (!cli->tokens) {
        return out_of_memory(error);
    }
    const char *cursor = list + strspn(list, blanks);
    const bool bracketed = *cursor == '['; /* a JSON array is accepted too */
    cursor += bracketed;
    for (;;) {
        cursor += strspn(cursor, blanks);
        const size_t digits = strspn(cursor, "0123456789");
        const long long id = strtoll(cursor, NULL, 10);
        if (digits == 0 || id > INT32_MAX) {
            break;
        }
        cli->tokens[cli->token_count++] = (int32_t)id;
        cursor += digits + strspn(cursor + digits, blanks);
        cursor += *cursor == ',';
    }
    if (bracketed && *cursor == ']') {
        cursor += 1 + strspn(cursor + 1, blanks);
    }
    if (*cursor || cli->token_count == 0) {
        return FAIL_VERBATIM(error, SNUG_BAD_USAGE, "--tokens takes ids such as 1,2,3, not '%.40s'",
                             *cursor ? cursor : list);
    }
    return SNUG_OK;
}

static uint64_t memory_budget(uint64_t mem_flag_bytes) {
    snug_machine machine = SNUG_MACHINE_INIT;
    snug_machine_read(&machine);
    return size_min(mem_flag_bytes ? mem_flag_bytes : SIZE_HUGE, machine.budget_bytes);
}

uint64_t prompt_working_bytes(const Cli *cli) {
    /* For `snug plan`, --mem limits the command that is being planned, and not this process. */
    const uint64_t budget = memory_budget(cli_only_plans(cli) ? 0 : cli->options.memory_bytes);
    return size_max(size_sub(budget, os_resident_bytes() + UNCOUNTED_BYTES), UNCOUNTED_BYTES);
}

static snug_status read_to_end(const Cli *cli, OsFile file, const char *source, Buffer *text,
                               snug_error *error) {
    const uint64_t share = memory_budget(cli->options.memory_bytes) / BUDGET_PER_TEXT_BYTE;
    const size_t limit = size_min(size_max(share, SMALLEST_TEXT_LIMIT), LARGEST_TEXT_LIMIT);
    while (!os_interrupt_signal()) {
        if (text->size > limit) {
            return FAIL_VERBATIM(error, SNUG_NO_FIT,
                                 "%s holds more than %s of text; the limit is 1/%d of the memory "
                                 "budget, up to %s",
                                 source, figure_bytes(limit).text, BUDGET_PER_TEXT_BYTE,
                                 figure_bytes(LARGEST_TEXT_LIMIT).text);
        }
        char *room = buffer_extend(text, READ_BYTES);
        if (!room) {
            return out_of_memory(error);
        }
        size_t got = 0;
        const int code = os_interrupt_read(file, room, READ_BYTES, &got);
        text->size -= READ_BYTES - got;
        if (code == 0 && got == 0) {
            return text_convert_to_utf8(text, source, error);
        }
        if (code != 0 && code != EINTR) {
            return FAIL_VERBATIM(error, code == EISDIR ? SNUG_BAD_USAGE : SNUG_FAILED,
                                 "cannot read %s: %s", source, strerror(code));
        }
    }
    return FAIL(error, SNUG_FAILED, "interrupted");
}

snug_status prompt_read_file(const Cli *cli, const char *path, Buffer *text, snug_error *error) {
    if (strcmp(path, "-") == 0) {
        return read_to_end(cli, os_stdio_file(stdin), "standard input", text, error);
    }
    OsFile file;
    const int code = os_stream_open(path, &file);
    if (code != 0) {
        return FAIL_VERBATIM(error, SNUG_BAD_USAGE, "cannot open %.800s: %s", path, strerror(code));
    }
    const snug_status status = read_to_end(cli, file, path, text, error);
    (void)os_file_close(file);
    return status;
}

/* The system limits an argument to 128 KiB, so a long list of ids has to come on standard input. */
static snug_status read_token_list(Cli *cli, snug_error *error) {
    if (strcmp(cli->options.token_list, "-") != 0) {
        return parse_token_list(cli, cli->options.token_list, error);
    }
    Buffer list = {.ledger = &cli->ledger};
    snug_status status = prompt_read_file(cli, "-", &list, error);
    if (status == SNUG_OK && memchr(list.data, '\0', list.size)) {
        status = FAIL(error, SNUG_BAD_USAGE, "--tokens takes ids such as 1,2,3, not binary data");
    }
    if (status == SNUG_OK) {
        status = buffer_append(&list, "", 1) ? parse_token_list(cli, list.data, error)
                                             : out_of_memory(error);
    }
    buffer_release(&list);
    return status;
}

snug_status prompt_read(Cli *cli, Buffer *text, snug_error *error) {
    const char *prompt = cli->options.prompt, *path = cli->options.prompt_file;
    if (cli->options.token_list) {
        return read_token_list(cli, error);
    }
    if (prompt) {
        return buffer_append(text, prompt, strlen(prompt)) ? SNUG_OK : out_of_memory(error);
    }
    if (!path && terminal_is_attached(stdin)) {
        return FAIL(error, SNUG_BAD_USAGE,
                    "give the text with -p TEXT, with -f FILE or on standard input");
    }
    return prompt_read_file(cli, path ? path : "-", text, error);
}

static snug_status check_ids(const Cli *cli, snug_error *error) {
    const uint32_t vocabulary = snug_model_describe(cli->model)->vocabulary;
    for (size_t i = 0; i < cli->token_count; i++) {
        if ((uint32_t)cli->tokens[i] >= vocabulary) {
            return FAIL(error, SNUG_BAD_USAGE,
                        "token id %d is outside this model's vocabulary of %u", cli->tokens[i],
                        vocabulary);
        }
    }
    return SNUG_OK;
}

snug_status prompt_refuse_size(size_t text_bytes, uint64_t working_bytes, snug_error *error) {
    return FAIL(error, SNUG_NO_FIT,
                "a text of %s needs more memory than the %s that the budget leaves for it. "
                "Shorten the text, or raise --mem",
                figure_bytes(text_bytes).text, figure_bytes(working_bytes).text);
}

/* Sets `cli->token_count`, and fills `cli->tokens` if `text` has at most `capacity` tokens. */
static snug_status tokenize_into(Cli *cli, TextView text, unsigned flags, size_t capacity,
                                 snug_error *error) {
    ledger_free(cli->tokens);
    const uint64_t room = prompt_working_bytes(cli);
    /* Each id needs room twice, since the tokenizer holds its own ids while it copies them. */
    const size_t max_tokens = room / (2 * sizeof *cli->tokens);
    cli->tokens = ledger_alloc(&cli->ledger, (capacity + 1) * sizeof *cli->tokens);
    if (!cli->tokens) {
        return out_of_memory(error);
    }
    const snug_status status =
        snug_tokenize_within(cli->model, text.data, text.length, flags, room, cli->tokens, capacity,
                             &cli->token_count, error);
    if (status == SNUG_NO_FIT || cli->token_count > max_tokens) {
        return prompt_refuse_size(text.length, room, error);
    }
    int32_t *trimmed = ledger_resize(&cli->ledger, cli->tokens,
                                     (size_min(cli->token_count, capacity) + 1) * sizeof *trimmed);
    cli->tokens = trimmed ? trimmed : cli->tokens;
    return status;
}

snug_status prompt_tokenize(Cli *cli, TextView text, snug_error *error) {
    if (cli->options.token_list) {
        return check_ids(cli, error);
    }
    /* For perplexity and sparsify, the spelling of a special token is tokenized as plain text. */
    const bool is_plain = cli->options.no_parse_special ||
                          (cli->options.command->bit & (FOR_PERPLEXITY | FOR_SPARSIFY));
    const unsigned flags = (cli->options.no_bos ? SNUG_TOKENIZE_NO_BOS : 0) |
                           (is_plain ? SNUG_TOKENIZE_NO_SPECIAL : 0);
    /* A long text is counted first, so that a copy of too many ids cannot overrun the budget. A
     * short text needs a second pass only if normalisation gives it more ids than bytes. */
    const bool is_short = text.length <= prompt_working_bytes(cli) / ROOM_PER_SHORT_TEXT_BYTE;
    const size_t capacity = is_short ? text.length + FRAME_TOKENS : 0;
    TRY(tokenize_into(cli, text, flags, capacity, error));
    return cli->token_count <= capacity ? SNUG_OK
                                        : tokenize_into(cli, text, flags, cli->token_count, error);
}

void prompt_drop_last_line_end(Buffer *text) {
    const char *bytes = text->data;
    if (text->size > 0 && bytes[text->size - 1] == '\n') {
        text->size -= text->size > 1 && bytes[text->size - 2] == '\r' ? 2 : 1;
    }
}

/* Turns CR and CRLF into LF, so that the result does not depend on which system saved the text. */
static void unify_line_ends(Buffer *text) {
    char *bytes = text->data;
    size_t kept = 0;
    for (size_t i = 0; i < text->size; i++) {
        if (bytes[i] != '\r') {
            bytes[kept++] = bytes[i];
        } else if (i + 1 == text->size || bytes[i + 1] != '\n') {
            bytes[kept++] = '\n';
        }
    }
    text->size = kept;
}

snug_status prompt_load(Cli *cli, snug_error *error) {
    Buffer text = {.ledger = &cli->ledger};
    const unsigned command = cli->options.command->bit;
    snug_status status = prompt_read(cli, &text, error);
    if (status == SNUG_OK) {
        status = setup_open_model(cli, error);
    }
    if (status == SNUG_OK) {
        if (command == FOR_SPARSIFY) {
            unify_line_ends(&text);
        } else if (!cli->options.prompt) {
            prompt_drop_last_line_end(&text);
        }
        status = prompt_tokenize(cli, buffer_text(&text), error);
    }
    buffer_release(&text);
    return status;
}
