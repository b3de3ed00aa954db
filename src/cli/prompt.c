#include "cli/prompt.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/size.h"
#include "cli/terminal/figure.h"
#include "cli/terminal/interrupt.h"
#include "os/pages.h"
#include "cli/terminal/terminal.h"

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

bool prompt_is_given(const cli_options *options) {
    return options->prompt || options->prompt_file || options->token_list;
}

static snug_status check_argument(const char *text, const char *source, snug_error *error) {
    return text ? encoding_require_utf8(text_of(text), source, error) : SNUG_OK;
}

snug_status prompt_check_arguments(const cli_options *options, snug_error *error) {
    for (size_t i = 0; i < options->stops.count; i++)
        TRY(check_argument(options->stops.items[i], "the text of --stop", error));
    TRY(check_argument(options->system_prompt, "the text of -sys", error));
    return check_argument(options->prompt, "the text of -p", error);
}

static snug_status out_of_memory(cli *app) {
    return CLI_FAIL(&app->error, SNUG_NO_FIT, "out of memory while reading the prompt");
}

static snug_status parse_token_list(cli *app) {
    static const char blanks[] = " \t\r\n";
    const char *list = app->options.token_list;
    app->tokens = malloc((strlen(list) / 2 + 1) * sizeof *app->tokens);
    if (!app->tokens)
        return out_of_memory(app);
    const char *cursor = list + strspn(list, blanks);
    bool bracketed = *cursor == '['; /* as JSON has it */
    cursor += bracketed;
    for (;;) {
        cursor += strspn(cursor, blanks);
        size_t digits = strspn(cursor, "0123456789");
        long long id = strtoll(cursor, NULL, 10);
        if (digits == 0 || id > INT32_MAX)
            break;
        app->tokens[app->token_count++] = (int32_t)id;
        cursor += digits + strspn(cursor + digits, blanks);
        cursor += *cursor == ',';
    }
    if (bracketed && *cursor == ']')
        cursor += 1 + strspn(cursor + 1, blanks);
    if (*cursor || app->token_count == 0)
        return CLI_FAIL(&app->error, SNUG_BAD_USAGE,
                        "--tokens takes ids such as 1,2,3, not '%.40s'", *cursor ? cursor : list);
    return SNUG_OK;
}

static uint64_t memory_budget(uint64_t asked_bytes) {
    snug_machine machine = SNUG_MACHINE_INIT;
    snug_machine_read(&machine);
    return size_min(asked_bytes ? asked_bytes : SIZE_HUGE, machine.budget_bytes);
}

uint64_t prompt_working_bytes(const cli *app) {
    /* The --mem of `plan` is for the command that it describes, and it has to say what that needs.
     */
    bool is_planning = app->options.command->bit == FOR_PLAN;
    uint64_t budget = memory_budget(is_planning ? 0 : app->options.memory_bytes);
    return size_max(size_sub(budget, os_resident_bytes() + UNCOUNTED_BYTES), UNCOUNTED_BYTES);
}

static size_t text_limit(const cli_options *options) {
    uint64_t limit = memory_budget(options->memory_bytes) / BUDGET_PER_TEXT_BYTE;
    if (limit < SMALLEST_TEXT_LIMIT)
        return SMALLEST_TEXT_LIMIT;
    return limit < LARGEST_TEXT_LIMIT ? limit : LARGEST_TEXT_LIMIT;
}

static snug_status read_to_end(cli *app, int descriptor, const char *source, owned_text *text) {
    size_t capacity = 0, limit = SMALLEST_TEXT_LIMIT;
    while (!interrupt_signal()) {
        if (text->length > limit && limit == SMALLEST_TEXT_LIMIT)
            limit = text_limit(&app->options);
        if (text->length > limit)
            return CLI_FAIL(&app->error, SNUG_NO_FIT,
                            "%s holds more than %s of text; the limit is 1/%d of the memory "
                            "budget, up to %s",
                            source, figure_bytes(limit).text, BUDGET_PER_TEXT_BYTE,
                            figure_bytes(LARGEST_TEXT_LIMIT).text);
        if (text->length == capacity) {
            capacity = capacity ? size_min(2 * capacity, limit + 1) : FIRST_CAPACITY;
            char *grown = realloc(text->bytes, capacity);
            if (!grown)
                return out_of_memory(app);
            text->bytes = grown;
        }
        ssize_t got =
            interrupt_read(descriptor, text->bytes + text->length, capacity - text->length);
        if (got == 0)
            return encoding_to_utf8(text, source, &app->error);
        if (got > 0)
            text->length += (size_t)got;
        else if (errno != EINTR)
            return CLI_FAIL(&app->error, errno == EISDIR ? SNUG_BAD_USAGE : SNUG_FAILED,
                            "cannot read %s: %s", source, strerror(errno));
    }
    return CLI_FAIL(&app->error, SNUG_FAILED, "interrupted");
}

snug_status prompt_read_file(cli *app, const char *path, owned_text *text) {
    if (strcmp(path, "-") == 0)
        return read_to_end(app, STDIN_FILENO, "standard input", text);
    int descriptor = open(path, O_RDONLY | O_CLOEXEC);
    if (descriptor < 0)
        return CLI_FAIL(&app->error, SNUG_BAD_USAGE, "cannot open %.800s: %s", path,
                        strerror(errno));
    snug_status status = read_to_end(app, descriptor, path, text);
    close(descriptor);
    return status;
}

static snug_status read_text(cli *app, owned_text *text) {
    const char *path = app->options.prompt_file;
    if (app->options.prompt) {
        *text = (owned_text){strdup(app->options.prompt), strlen(app->options.prompt)};
        return text->bytes ? SNUG_OK : out_of_memory(app);
    }
    if (!path && terminal_is_attached(stdin))
        return CLI_FAIL(&app->error, SNUG_BAD_USAGE,
                        "give the text with -p TEXT, with -f FILE or on standard input");
    return prompt_read_file(app, path ? path : "-", text);
}

snug_status prompt_read(cli *app, owned_text *text) {
    if (app->options.token_list)
        return parse_token_list(app);
    return read_text(app, text);
}

static snug_status check_ids(cli *app) {
    uint32_t vocabulary = snug_model_describe(app->model)->vocabulary;
    for (size_t i = 0; i < app->token_count; i++)
        if ((uint32_t)app->tokens[i] >= vocabulary)
            return CLI_FAIL(&app->error, SNUG_BAD_USAGE,
                            "token id %d is outside this model's vocabulary of %u", app->tokens[i],
                            vocabulary);
    return SNUG_OK;
}

snug_status prompt_refuse_size(cli *app, size_t text_bytes, uint64_t working_bytes) {
    return CLI_FAIL(&app->error, SNUG_NO_FIT,
                    "a text of %s needs more memory than the %s that the budget leaves for it. "
                    "Shorten the text, or raise --mem",
                    figure_bytes(text_bytes).text, figure_bytes(working_bytes).text);
}

/* Counts all ids, but keeps them only if `capacity` holds them. */
static snug_status tokenize_into(cli *app, const owned_text *text, unsigned flags,
                                 size_t capacity) {
    free(app->tokens);
    app->tokens = NULL;
    uint64_t room = prompt_working_bytes(app);
    /* The tokenizer still has its own ids while it copies them here. */
    size_t most = room / (2 * sizeof *app->tokens);
    app->tokens = malloc((capacity + 1) * sizeof *app->tokens);
    if (!app->tokens)
        return out_of_memory(app);
    snug_status status =
        snug_tokenize_within(app->model, text->bytes, text->length, flags, room, app->tokens,
                             capacity, &app->token_count, &app->error);
    if (status == SNUG_NO_FIT || app->token_count > most)
        return prompt_refuse_size(app, text->length, room);
    int32_t *fitted =
        realloc(app->tokens, (size_min(app->token_count, capacity) + 1) * sizeof *fitted);
    app->tokens = fitted ? fitted : app->tokens;
    return status;
}

snug_status prompt_tokenize(cli *app, const owned_text *text, unsigned flags) {
    if (app->options.token_list)
        return check_ids(app);
    if (app->options.no_bos)
        flags |= SNUG_TOKENIZE_NO_BOS;
    if (app->options.no_parse_special)
        flags |= SNUG_TOKENIZE_NO_SPECIAL;
    /* A long text is counted first, lest a copy of too many ids overrun the budget. A short one
     * takes a second pass only if normalising gives it more ids than bytes. */
    bool is_short = text->length <= prompt_working_bytes(app) / ROOM_PER_SHORT_TEXT_BYTE;
    size_t capacity = is_short ? text->length + FRAME_TOKENS : 0;
    TRY(tokenize_into(app, text, flags, capacity));
    return app->token_count <= capacity ? SNUG_OK
                                        : tokenize_into(app, text, flags, app->token_count);
}

void prompt_drop_last_line_end(owned_text *text) {
    if (text->length == 0 || text->bytes[text->length - 1] != '\n')
        return;
    text->length--;
    if (text->length > 0 && text->bytes[text->length - 1] == '\r')
        text->length--;
}

snug_status prompt_load(cli *app, model_use use, unsigned flags) {
    owned_text text = {0};
    snug_status status = prompt_read(app, &text);
    if (status == SNUG_OK)
        status = cli_open_model(app, use);
    if (status == SNUG_OK) {
        if (!app->options.prompt)
            prompt_drop_last_line_end(&text);
        status = prompt_tokenize(app, &text, flags);
    }
    free(text.bytes);
    return status;
}
