/* Matches the arguments against the tables, and explains what does not match. */
#include <stdio.h>
#include <string.h>

#include "cli/args/spelling.h"
#include "cli/prompt.h"

enum { LONGEST_NAME = 40 };

/* llama.cpp also takes --top_k for --top-k. */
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
        for (Word spelling = {flag->spellings, 0}; next_spelling(&spelling);) {
            if ((flag->commands & commands) && is_spelled(name, spelling)) {
                return flag;
            }
        }
    }
    return NULL;
}

static int smaller(int a, int b) {
    return a < b ? a : b;
}

/* Insertions, deletions, replacements and swaps of neighbours that turn `a` into `b`. */
static int edit_distance(Word a, Word b) {
    if (a.length > LONGEST_NAME || b.length > LONGEST_NAME) {
        return LONGEST_NAME;
    }
    int cost[LONGEST_NAME + 1][LONGEST_NAME + 1] = {{0}};
    for (int i = 0; i <= a.length; i++) {
        for (int j = 0; j <= b.length; j++) {
            if (i == 0 || j == 0) {
                cost[i][j] = i + j;
                continue;
            }
            cost[i][j] = smaller(smaller(cost[i - 1][j], cost[i][j - 1]) + 1,
                                 cost[i - 1][j - 1] + (a.start[i - 1] != b.start[j - 1]));
            if (i > 1 && j > 1 && a.start[i - 1] == b.start[j - 2] &&
                a.start[i - 2] == b.start[j - 1]) {
                cost[i][j] = smaller(cost[i][j], cost[i - 2][j - 2] + 1);
            }
        }
    }
    return cost[a.length][b.length];
}

typedef struct Suggestion {
    Word typed, best;
    int distance;
} Suggestion;

static void consider(Suggestion *guess, Word candidate) {
    int shorter = smaller(guess->typed.length, candidate.length);
    int distance = edit_distance(guess->typed, candidate);
    if (shorter >= 5 && memcmp(guess->typed.start, candidate.start, (size_t)shorter) == 0) {
        distance = smaller(distance, 2); /* --memory for --mem, --ctx for --ctx-size */
    }
    if (distance <= smaller(2, shorter / 3 + (shorter > 4)) &&
        (!guess->best.start || distance < guess->distance)) {
        guess->best = candidate;
        guess->distance = distance;
    }
}

static snug_status reject_name(const char *kind, const Suggestion *guess, const char *help,
                               snug_error *error) {
    int shown = smaller(guess->typed.length, 100);
    if (guess->best.start) {
        return CLI_FAIL(error, SNUG_BAD_USAGE, "unknown %s '%.*s'; did you mean '%.*s'?", kind,
                        shown, guess->typed.start, guess->best.length, guess->best.start);
    }
    return CLI_FAIL(error, SNUG_BAD_USAGE, "unknown %s '%.*s'; see 'snug %s%s--help'", kind, shown,
                    guess->typed.start, help, *help ? " " : "");
}

static snug_status select_command(const char *name, CliOptions *options, snug_error *error) {
    Suggestion guess = {.typed = {name, (int)strlen(name)}};
    for (const CliCommand *command = cli_commands; command->name; command++) {
        if (strcmp(command->name, name) == 0) {
            options->command = command;
            return SNUG_OK;
        }
        consider(&guess, (Word){command->name, (int)strlen(command->name)});
    }
    return reject_name("command", &guess, "", error);
}

static snug_status reject_flag(Word name, const CliCommand *command, snug_error *error) {
    if (find_flag(name, FOR_ALL)) {
        return CLI_FAIL(error, SNUG_BAD_USAGE, "%.*s does not apply to '%s'; see 'snug %s --help'",
                        name.length, name.start, command->name, command->name);
    }
    Suggestion guess = {.typed = name};
    for (const CliFlag *flag = cli_flags; flag->spellings; flag++) {
        for (Word spelling = {flag->spellings, 0}; next_spelling(&spelling);) {
            if (flag->commands & command->bit) {
                consider(&guess, spelling);
            }
        }
    }
    return reject_name("flag", &guess, command->name, error);
}

static snug_status store_value(const CliFlag *flag, Word name, const char *value,
                               CliOptions *options, snug_error *error) {
    const char *wanted = flag->parse(flag, value, (char *)options + flag->offset);
    if (!wanted) {
        return SNUG_OK;
    }
    char range[64] = "";
    if (flag->high > INT32_MAX) {
        snprintf(range, sizeof range, " from %.10g up, within 63 bits", flag->low);
    } else if (flag->high > flag->low) {
        snprintf(range, sizeof range, " from %.10g to %.10g", flag->low, flag->high);
    }
    return CLI_FAIL(error, SNUG_BAD_USAGE, "%.*s takes %s%s, not '%.100s'", name.length, name.start,
                    wanted, range, value);
}

/* Consumes the flag at `*cursor` and its value. */
static snug_status take_flag(char ***cursor, CliOptions *options, snug_error *error) {
    const char *argument = *(*cursor)++;
    Word name = {argument, (int)strcspn(argument, "=")};
    const char *value = argument[name.length] ? argument + name.length + 1 : NULL;
    const CliFlag *flag = find_flag(name, options->command ? options->command->bit : FOR_ALL);
    if (!options->command && (!flag || flag->commands != FOR_ALL)) {
        return CLI_FAIL(error, SNUG_BAD_USAGE,
                        "a command comes first, as in 'snug run MODEL -p TEXT'; see 'snug --help'");
    }
    if (!flag) {
        return reject_flag(name, options->command, error);
    }
    if (!flag->value && value) {
        return CLI_FAIL(error, SNUG_BAD_USAGE, "%.*s takes no value", name.length, name.start);
    }
    if (flag->value && !value) {
        if (!**cursor) {
            return CLI_FAIL(error, SNUG_BAD_USAGE, "%s needs a value: %s %s", argument, argument,
                            flag->value);
        }
        value = *(*cursor)++;
    }
    if (flag->offset == offsetof(CliOptions, model) && options->model) {
        return CLI_FAIL(error, SNUG_BAD_USAGE, "two models are given, '%.200s' and '%.200s'",
                        options->model, value);
    }
    if (flag->offset == offsetof(CliOptions, output_path) && options->output_path) {
        return CLI_FAIL(error, SNUG_BAD_USAGE, "two outputs are given, '%.200s' and '%.200s'",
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
        return CLI_FAIL(error, SNUG_BAD_USAGE, "unexpected argument '%.200s'%s", operand,
                        hint_for_stray_operand(options->command));
    }
    return SNUG_OK;
}

/* In place: argv's strings may be written to. */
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

static snug_status check_together(CliOptions *options, snug_error *error) {
    if (!options->command) {
        return CLI_FAIL(error, SNUG_BAD_USAGE,
                        "give a command, as in 'snug run MODEL -p TEXT'; see 'snug --help'");
    }
    if (*options->command->operands && (!options->model || !*options->model)) {
        return CLI_FAIL(error, SNUG_BAD_USAGE,
                        "'%s' needs a model: a file, a checkpoint folder or org/repo",
                        options->command->name);
    }
    if (!!options->prompt + !!options->prompt_file + !!options->token_list > 1) {
        return CLI_FAIL(error, SNUG_BAD_USAGE, "give only one of -p, -f and --tokens");
    }
    if (options->token_list && (options->no_bos || options->no_parse_special)) {
        return CLI_FAIL(
            error, SNUG_BAD_USAGE,
            "--no-bos and --no-parse-special apply to text; --tokens are used as given");
    }
    if (options->chat_request && (prompt_is_given(options) || options->no_bos ||
                                  options->no_parse_special || options->escape)) {
        return CLI_FAIL(error, SNUG_BAD_USAGE,
                        "--chat takes the whole prompt from its request and the template, so no "
                        "other flag of a prompt applies");
    }
    if (options->command->bit == FOR_TOKENIZE && options->template_file && !options->chat_request) {
        return CLI_FAIL(error, SNUG_BAD_USAGE, "--chat-template-file needs a request: --chat FILE");
    }
    if (options->system_prompt && options->system_file) {
        return CLI_FAIL(error, SNUG_BAD_USAGE, "give only one of -sys and -sysf");
    }
    if (options->draft_model && options->draft_tokens == 0) {
        return CLI_FAIL(error, SNUG_BAD_USAGE, "--draft 0 leaves the model of -md unused");
    }
    if (options->micro_batch && (!options->batch || options->micro_batch < options->batch)) {
        options->batch = options->micro_batch;
    }
    if (options->draft_tokens < 0) {
        options->draft_tokens = 0; /* with a draft model, the library then takes its default */
    }
    if (options->escape && options->prompt) {
        unescape((char *)options->prompt);
    }
    for (size_t i = 0; options->escape && i < options->stops.count; i++) {
        unescape((char *)options->stops.items[i]);
    }
    return SNUG_OK;
}

snug_status options_parse(int argc, char **argv, CliOptions *options, snug_error *error) {
    *options = options_defaults();
    snug_status status = SNUG_OK;
    bool flags_ended = false;
    /* Reading goes on after a mistake, to find --json and --help; the first mistake is reported. */
    for (char **cursor = argv + 1; cursor < argv + argc;) {
        snug_error later;
        snug_error *sink = status == SNUG_OK ? error : &later;
        snug_status outcome = SNUG_OK;
        if (!flags_ended && strcmp(*cursor, "--") == 0) {
            flags_ended = true, cursor++;
        } else if (!flags_ended && (*cursor)[0] == '-' && (*cursor)[1]) {
            outcome = take_flag(&cursor, options, sink);
        } else {
            outcome = take_operand(*cursor++, options, sink);
        }
        if (status == SNUG_OK) {
            status = outcome;
        }
    }
    if (options->help && options->command) {
        return SNUG_OK;
    }
    if (status != SNUG_OK || options->help || options->version || options->emitted) {
        return status;
    }
    return check_together(options, error);
}
