#include "cli/prompt.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/size.h"
#include "cli/terminal/figure.h"
#include "cli/terminal/interrupt.h"
#include "cli/terminal/terminal.h"
#include "os/pages.h"

enum {
    SMALLEST_TEXT_LIMIT = 256 << 10,
    LARGEST_TEXT_LIMIT = 256 << 20,
    BUDGET_PER_TEXT_BYTE = 16, /* room for the text, its conversion, its ids and the tokenizer */
    ROOM_PER_SHORT_TEXT_BYTE = 32,
    FIRST_CAPACITY = 16 << 10,
    /* Code and stack that are yet to be touched. A short text gets as much in any budget, so that
     * the planner is reached and can say what the model needs. */
    UNCOUNTED_BYTES = 1 << 20,
    FRAME_TOKENS = 16 /* around a text */
};

bool prompt_is_given(const CliOptions *options) {
    return options->prompt || options->prompt_file || options->token_list;
}

static snug_status check_argument(const char *text, const char *source, snug_error *error) {
    return text ? encoding_require_utf8(text_of(text), source, error) : SNUG_OK;
}

snug_status prompt_check_arguments(const CliOptions *options, snug_error *error) {
    for (size_t i = 0; i < options->stops.count; i++) {
        TRY(check_argument(options->stops.items[i], "the text of --stop", error));
    }
    TRY(check_argument(options->system_prompt, "the text of -sys", error));
    return check_argument(options->prompt, "the text of -p", error);
}

static snug_status out_of_memory(Cli *cli) {
    return CLI_FAIL(&cli->error, SNUG_NO_FIT, "out of memory while reading the prompt");
}

static snug_status parse_token_list(Cli *cli) {
    static const char blanks[] = " \t\r\n";
    const char *list = cli->options.token_list;
    cli->tokens = malloc((strlen(list) / 2 + 1) * sizeof *cli->tokens);
    if (!cli->tokens) {
        return out_of_memory(cli);
    }
    const char *cursor = list + strspn(list, blanks);
    bool bracketed = *cursor == '['; /* as JSON has it */
    cursor += bracketed;
    for (;;) {
        cursor += strspn(cursor, blanks);
        size_t digits = strspn(cursor, "0123456789");
        long long id = strtoll(cursor, NULL, 10);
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
        return CLI_FAIL(&cli->error, SNUG_BAD_USAGE,
                        "--tokens takes ids such as 1,2,3, not '%.40s'", *cursor ? cursor : list);
    }
    return SNUG_OK;
}

static uint64_t memory_budget(uint64_t asked_bytes) {
    snug_machine machine = SNUG_MACHINE_INIT;
    snug_machine_read(&machine);
    return size_min(asked_bytes ? asked_bytes : SIZE_HUGE, machine.budget_bytes);
}

uint64_t prompt_working_bytes(const Cli *cli) {
    /* The --mem of `plan` is for the command that it describes, and it has to say what that needs.
     */
    bool is_planning = cli->options.command->bit == FOR_PLAN;
    uint64_t budget = memory_budget(is_planning ? 0 : cli->options.memory_bytes);
    return size_max(size_sub(budget, os_resident_bytes() + UNCOUNTED_BYTES), UNCOUNTED_BYTES);
}

static size_t text_limit(const CliOptions *options) {
    uint64_t limit = memory_budget(options->memory_bytes) / BUDGET_PER_TEXT_BYTE;
    if (limit < SMALLEST_TEXT_LIMIT) {
        return SMALLEST_TEXT_LIMIT;
    }
    return limit < LARGEST_TEXT_LIMIT ? limit : LARGEST_TEXT_LIMIT;
}

static snug_status read_to_end(Cli *cli, int descriptor, const char *source, OwnedText *text) {
    size_t capacity = 0, limit = SMALLEST_TEXT_LIMIT;
    while (!interrupt_signal()) {
        if (text->length > limit && limit == SMALLEST_TEXT_LIMIT) {
            limit = text_limit(&cli->options);
        }
        if (text->length > limit) {
            return CLI_FAIL(&cli->error, SNUG_NO_FIT,
                            "%s holds more than %s of text; the limit is 1/%d of the memory "
                            "budget, up to %s",
                            source, figure_bytes(limit).text, BUDGET_PER_TEXT_BYTE,
                            figure_bytes(LARGEST_TEXT_LIMIT).text);
        }
        if (text->length == capacity) {
            capacity = capacity ? size_min(2 * capacity, limit + 1) : FIRST_CAPACITY;
            char *grown = realloc(text->bytes, capacity);
            if (!grown) {
                return out_of_memory(cli);
            }
            text->bytes = grown;
        }
        ssize_t got =
            interrupt_read(descriptor, text->bytes + text->length, capacity - text->length);
        if (got == 0) {
            return encoding_to_utf8(text, source, &cli->error);
        }
        if (got > 0) {
            text->length += (size_t)got;
        } else if (errno != EINTR) {
            return CLI_FAIL(&cli->error, errno == EISDIR ? SNUG_BAD_USAGE : SNUG_FAILED,
                            "cannot read %s: %s", source, strerror(errno));
        }
    }
    return CLI_FAIL(&cli->error, SNUG_FAILED, "interrupted");
}

snug_status prompt_read_file(Cli *cli, const char *path, OwnedText *text) {
    if (strcmp(path, "-") == 0) {
        return read_to_end(cli, STDIN_FILENO, "standard input", text);
    }
    int descriptor = open(path, O_RDONLY | O_CLOEXEC);
    if (descriptor < 0) {
        return CLI_FAIL(&cli->error, SNUG_BAD_USAGE, "cannot open %.800s: %s", path,
                        strerror(errno));
    }
    snug_status status = read_to_end(cli, descriptor, path, text);
    close(descriptor);
    return status;
}

static snug_status read_text(Cli *cli, OwnedText *text) {
    const char *path = cli->options.prompt_file;
    if (cli->options.prompt) {
        *text = (OwnedText){strdup(cli->options.prompt), strlen(cli->options.prompt)};
        return text->bytes ? SNUG_OK : out_of_memory(cli);
    }
    if (!path && terminal_is_attached(stdin)) {
        return CLI_FAIL(&cli->error, SNUG_BAD_USAGE,
                        "give the text with -p TEXT, with -f FILE or on standard input");
    }
    return prompt_read_file(cli, path ? path : "-", text);
}

snug_status prompt_read(Cli *cli, OwnedText *text) {
    if (cli->options.token_list) {
        return parse_token_list(cli);
    }
    return read_text(cli, text);
}

static snug_status check_ids(Cli *cli) {
    uint32_t vocabulary = snug_model_describe(cli->model)->vocabulary;
    for (size_t i = 0; i < cli->token_count; i++) {
        if ((uint32_t)cli->tokens[i] >= vocabulary) {
            return CLI_FAIL(&cli->error, SNUG_BAD_USAGE,
                            "token id %d is outside this model's vocabulary of %u", cli->tokens[i],
                            vocabulary);
        }
    }
    return SNUG_OK;
}

snug_status prompt_refuse_size(Cli *cli, size_t text_bytes, uint64_t working_bytes) {
    return CLI_FAIL(&cli->error, SNUG_NO_FIT,
                    "a text of %s needs more memory than the %s that the budget leaves for it. "
                    "Shorten the text, or raise --mem",
                    figure_bytes(text_bytes).text, figure_bytes(working_bytes).text);
}

/* Counts all ids, but keeps them only if `capacity` holds them. */
static snug_status tokenize_into(Cli *cli, const OwnedText *text, unsigned flags, size_t capacity) {
    free(cli->tokens);
    cli->tokens = NULL;
    uint64_t room = prompt_working_bytes(cli);
    /* The tokenizer still has its own ids while it copies them here. */
    size_t most = room / (2 * sizeof *cli->tokens);
    cli->tokens = malloc((capacity + 1) * sizeof *cli->tokens);
    if (!cli->tokens) {
        return out_of_memory(cli);
    }
    snug_status status =
        snug_tokenize_within(cli->model, text->bytes, text->length, flags, room, cli->tokens,
                             capacity, &cli->token_count, &cli->error);
    if (status == SNUG_NO_FIT || cli->token_count > most) {
        return prompt_refuse_size(cli, text->length, room);
    }
    int32_t *fitted =
        realloc(cli->tokens, (size_min(cli->token_count, capacity) + 1) * sizeof *fitted);
    cli->tokens = fitted ? fitted : cli->tokens;
    return status;
}

snug_status prompt_tokenize(Cli *cli, const OwnedText *text, unsigned flags) {
    if (cli->options.token_list) {
        return check_ids(cli);
    }
    if (cli->options.no_bos) {
        flags |= SNUG_TOKENIZE_NO_BOS;
    }
    if (cli->options.no_parse_special) {
        flags |= SNUG_TOKENIZE_NO_SPECIAL;
    }
    /* A long text is counted first, lest a copy of too many ids overrun the budget. A short one
     * takes a second pass only if normalising gives it more ids than bytes. */
    bool is_short = text->length <= prompt_working_bytes(cli) / ROOM_PER_SHORT_TEXT_BYTE;
    size_t capacity = is_short ? text->length + FRAME_TOKENS : 0;
    TRY(tokenize_into(cli, text, flags, capacity));
    return cli->token_count <= capacity ? SNUG_OK
                                        : tokenize_into(cli, text, flags, cli->token_count);
}

void prompt_drop_last_line_end(OwnedText *text) {
    if (text->length == 0 || text->bytes[text->length - 1] != '\n') {
        return;
    }
    text->length--;
    if (text->length > 0 && text->bytes[text->length - 1] == '\r') {
        text->length--;
    }
}

snug_status prompt_load(Cli *cli, ModelUse use, unsigned flags) {
    OwnedText text = {0};
    snug_status status = prompt_read(cli, &text);
    if (status == SNUG_OK) {
        status = cli_open_model(cli, use);
    }
    if (status == SNUG_OK) {
        if (!cli->options.prompt) {
            prompt_drop_last_line_end(&text);
        }
        status = prompt_tokenize(cli, &text, flags);
    }
    free(text.bytes);
    return status;
}
