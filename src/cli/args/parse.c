/* Matches the arguments against the commands and flags of tables.c, and explains any mistake. */
#include "base/size.h"
#include "cli/args/args.h"
#include "cli/cli.h"

#include <stdio.h>
#include <string.h>

enum { LONGEST_NAME = 40 };

/* An underscore in `name` matches a dash, because llama.cpp takes --top_k for --top-k. */
static bool is_spelled(Word name, Word spelling) {
    if (name.length != spelling.length) {
        return false;
    }
    for (int i = 0; i < name.length; i++) {
        if ((name.start[i] == '_' ? '-' : name.start[i]) != spelling.start[i]) {
            return false;
        }
    }
    return true;
}

static const CliFlag *find_flag(Word name, unsigned commands) {
    for (const CliFlag *flag = cli_flags; flag->spellings; flag++) {
        for (Word spelling = {flag->spellings, 0}; word_next(&spelling);) {
            if ((flag->commands & commands) && is_spelled(name, spelling)) {
                return flag;
            }
        }
    }
    return NULL;
}

/* Counts the insertions, deletions, replacements and swaps of neighbours that turn `a` into `b`. */
static size_t edit_distance(Word a, Word b) {
    if (a.length > LONGEST_NAME || b.length > LONGEST_NAME) {
        return LONGEST_NAME;
    }
    size_t cost[LONGEST_NAME + 1][LONGEST_NAME + 1] = {{0}};
    for (int i = 0; i <= a.length; i++) {
        for (int j = 0; j <= b.length; j++) {
            if (i == 0 || j == 0) {
                cost[i][j] = i + j;
                continue;
            }
            cost[i][j] = size_min(size_min(cost[i - 1][j], cost[i][j - 1]) + 1,
                                  cost[i - 1][j - 1] + (a.start[i - 1] != b.start[j - 1]));
            if (i > 1 && j > 1 && a.start[i - 1] == b.start[j - 2] &&
                a.start[i - 2] == b.start[j - 1]) {
                cost[i][j] = size_min(cost[i][j], cost[i - 2][j - 2] + 1);
            }
        }
    }
    return cost[a.length][b.length];
}

/* The known name that is closest to a mistyped one. */
typedef struct Suggestion {
    Word typed, best;
    size_t distance;
} Suggestion;

static void suggestion_consider(Suggestion *suggestion, Word candidate) {
    const size_t shorter = size_min(suggestion->typed.length, candidate.length);
    size_t distance = edit_distance(suggestion->typed, candidate);
    if (shorter >= 5 && memcmp(suggestion->typed.start, candidate.start, shorter) == 0) {
        distance = size_min(distance, 2); /* a prefix is close: --ctx for --ctx-size */
    }
    if (distance <= size_min(2, shorter / 3 + (shorter > 4)) &&
        (!suggestion->best.start || distance < suggestion->distance)) {
        suggestion->best = candidate;
        suggestion->distance = distance;
    }
}

static snug_status reject_name(const char *kind, const Suggestion *suggestion, const char *help,
                               snug_error *error) {
    const int shown = (int)size_min(suggestion->typed.length, 100);
    if (suggestion->best.start) {
        return FAIL_VERBATIM(error, SNUG_BAD_USAGE, "unknown %s '%.*s'; did you mean '%.*s'?", kind,
                             shown, suggestion->typed.start, suggestion->best.length,
                             suggestion->best.start);
    }
    return FAIL_VERBATIM(error, SNUG_BAD_USAGE, "unknown %s '%.*s'; see 'snug %s%s--help'", kind,
                         shown, suggestion->typed.start, help, *help ? " " : "");
}

static snug_status select_command(const char *name, CliOptions *options, snug_error *error) {
    Suggestion suggestion = {.typed = {name, (int)strlen(name)}};
    for (const CliCommand *command = cli_commands; command->name; command++) {
        if (strcmp(command->name, name) == 0) {
            options->command = command;
            return SNUG_OK;
        }
        suggestion_consider(&suggestion, (Word){command->name, (int)strlen(command->name)});
    }
    return reject_name("command", &suggestion, "", error);
}

static snug_status reject_flag(Word name, const CliCommand *command, snug_error *error) {
    if (find_flag(name, FOR_ALL)) {
        return FAIL_VERBATIM(error, SNUG_BAD_USAGE,
                             "%.*s does not apply to '%s'; see 'snug %s --help'", name.length,
                             name.start, command->name, command->name);
    }
    Suggestion suggestion = {.typed = name};
    for (const CliFlag *flag = cli_flags; flag->spellings; flag++) {
        for (Word spelling = {flag->spellings, 0}; word_next(&spelling);) {
            if (flag->commands & command->bit) {
                suggestion_consider(&suggestion, spelling);
            }
        }
    }
    return reject_name("flag", &suggestion, command->name, error);
}

static snug_status store_value(const CliFlag *flag, Word name, const char *value,
                               CliOptions *options, snug_error *error) {
    const char *expected = flag->parse(flag, value, (char *)options + flag->offset);
    if (!expected) {
        return SNUG_OK;
    }
    char range[64] = "";
    if (flag->high > INT32_MAX) {
        snprintf(range, sizeof range, " from %.10g up, within 63 bits", flag->low);
    } else if (flag->high > flag->low) {
        snprintf(range, sizeof range, " from %.10g to %.10g", flag->low, flag->high);
    }
    return FAIL_VERBATIM(error, SNUG_BAD_USAGE, "%.*s takes %s%s, not '%.100s'", name.length,
                         name.start, expected, range, value);
}

static snug_status take_flag(char ***cursor, CliOptions *options, snug_error *error) {
    const char *argument = *(*cursor)++;
    const Word name = {argument, (int)strcspn(argument, "=")};
    const char *value = argument[name.length] ? argument + name.length + 1 : NULL;
    const CliFlag *flag = find_flag(name, options->command ? options->command->bit : FOR_ALL);
    if (!options->command && (!flag || flag->commands != FOR_ALL)) {
        return FAIL(error, SNUG_BAD_USAGE,
                    "a command comes first, as in 'snug run MODEL -p TEXT'; see 'snug --help'");
    }
    if (!flag) {
        return reject_flag(name, options->command, error);
    }
    if (!flag->value && value) {
        return FAIL_VERBATIM(error, SNUG_BAD_USAGE, "%.*s takes no value", name.length, name.start);
    }
    if (flag->value && !value) {
        if (!**cursor) {
            return FAIL(error, SNUG_BAD_USAGE, "%s needs a value: %s %s", argument, argument,
                        flag->value);
        }
        value = *(*cursor)++;
    }
    if (flag->offset == offsetof(CliOptions, model) && options->model) {
        return FAIL_VERBATIM(error, SNUG_BAD_USAGE, "two models are given, '%.200s' and '%.200s'",
                             options->model, value);
    }
    if (flag->offset == offsetof(CliOptions, output_path) && options->output_path) {
        return FAIL_VERBATIM(error, SNUG_BAD_USAGE, "two outputs are given, '%.200s' and '%.200s'",
                             options->output_path, value);
    }
    return store_value(flag, name, value, options, error);
}

static const char *hint_for_stray_operand(const CliCommand *command) {
    if (command->bit & (FOR_RUN | FOR_TOKENIZE | FOR_CHAT)) {
        return "; text goes in quotes after -p";
    }
    return command->bit & (FOR_CONVERT | FOR_SPARSIFY) ? "; the type goes after --type" : "";
}

static snug_status take_operand(const char *operand, CliOptions *options, snug_error *error) {
    if (!options->command && strcmp(operand, "help") == 0) {
        options->help = true;
    } else if (!options->command) {
        return select_command(operand, options, error);
    } else if (*options->command->operands && !options->model) {
        options->model = operand;
    } else if ((options->command->bit & (FOR_CONVERT | FOR_SPARSIFY)) && !options->output_path) {
        options->output_path = operand;
    } else {
        return FAIL_VERBATIM(error, SNUG_BAD_USAGE, "unexpected argument '%.200s'%s", operand,
                             hint_for_stray_operand(options->command));
    }
    return SNUG_OK;
}

/* Replaces backslash escapes in place, which is allowed for the strings of argv. */
static void unescape(char *text) {
    static const char letters[] = "nrt\\'\"", meanings[] = "\n\r\t\\'\"";
    char *out = text;
    for (const char *in = text; *in; in++) {
        const char *letter = in[0] == '\\' && in[1] ? strchr(letters, in[1]) : NULL;
        if (letter) {
            *out++ = meanings[letter - letters];
            in++;
        } else {
            *out++ = *in;
        }
    }
    *out = '\0';
}

static snug_status check_combination(const CliOptions *options, snug_error *error) {
    if (!options->command) {
        return FAIL(error, SNUG_BAD_USAGE,
                    "give a command, as in 'snug run MODEL -p TEXT'; see 'snug --help'");
    }
    if (*options->command->operands && (!options->model || !*options->model)) {
        return FAIL(error, SNUG_BAD_USAGE,
                    "'%s' needs a model: a file, a checkpoint folder or org/repo",
                    options->command->name);
    }
    if (!!options->prompt + !!options->prompt_file + !!options->token_list > 1) {
        return FAIL(error, SNUG_BAD_USAGE, "give only one of -p, -f and --tokens");
    }
    if (options->token_list && (options->no_bos || options->no_parse_special)) {
        return FAIL(error, SNUG_BAD_USAGE,
                    "--no-bos and --no-parse-special apply to text; --tokens are used as given");
    }
    if (options->chat_request && (options_have_prompt(options) || options->no_bos ||
                                  options->no_parse_special || options->escape)) {
        return FAIL(error, SNUG_BAD_USAGE,
                    "--chat takes the whole prompt from its request and the template, so no "
                    "other flag of a prompt applies");
    }
    if (options->command->bit == FOR_TOKENIZE && options->template_file && !options->chat_request) {
        return FAIL(error, SNUG_BAD_USAGE, "--chat-template-file needs a request: --chat FILE");
    }
    if (options->system_prompt && options->system_file) {
        return FAIL(error, SNUG_BAD_USAGE, "give only one of -sys and -sysf");
    }
    if (options->plan.prompt_cache_bytes > 0 && !*options->prompt_cache) {
        return FAIL(error, SNUG_BAD_USAGE,
                    "--prompt-cache-size needs a folder: --prompt-cache DIR");
    }
    if (options->draft_model && options->draft_tokens == 0) {
        return FAIL(error, SNUG_BAD_USAGE, "--draft 0 leaves the model of -md unused");
    }
    return SNUG_OK;
}

/* Caps the batch at -ub, turns --draft 0 into a drafter, and unescapes the texts if -e is set. */
static void normalise(CliOptions *options) {
    if (options->micro_batch &&
        (!options->plan.batch || options->micro_batch < options->plan.batch)) {
        options->plan.batch = options->micro_batch;
    }
    if (options->draft_tokens == 0) {
        options->plan.drafter = "none";
    }
    if (options->escape && options->prompt) {
        unescape((char *)options->prompt);
    }
    for (size_t i = 0; options->escape && i < options->stops.count; i++) {
        unescape((char *)options->stops.items[i]);
    }
}

snug_status args_parse(int argc, char **argv, CliOptions *options, snug_error *error) {
    *options = options_defaults();
    snug_status status = SNUG_OK;
    bool flags_ended = false;
    /* Parsing goes on after a mistake, to find --json and --help. The first mistake is reported. */
    for (char **cursor = argv + 1; cursor < argv + argc;) {
        snug_error ignored;
        snug_error *reported = status == SNUG_OK ? error : &ignored;
        snug_status outcome = SNUG_OK;
        if (!flags_ended && strcmp(*cursor, "--") == 0) {
            flags_ended = true, cursor++;
        } else if (!flags_ended && (*cursor)[0] == '-' && (*cursor)[1]) {
            outcome = take_flag(&cursor, options, reported);
        } else {
            outcome = take_operand(*cursor++, options, reported);
        }
        if (status == SNUG_OK) {
            status = outcome;
        }
    }
    if (options->help && options->command) {
        return SNUG_OK;
    }
    if (status != SNUG_OK || options->help || options->version || options->emit) {
        return status;
    }
    TRY(check_combination(options, error));
    normalise(options);
    return SNUG_OK;
}
