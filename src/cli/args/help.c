/* The help and the man page. */
#include "cli/args/args.h"

#include <stdio.h>
#include <string.h>

enum { HELP_COLUMN = 30 };

static void print_examples(const char *lines) {
    for (const char *line = lines; *line; line = strchr(line, '\n') + 1) {
        printf("  %.*s\n", (int)strcspn(line, "\n"), line);
    }
}

static void print_flag(const CliFlag *flag) {
    int column = printf("  ");
    for (const char *c = flag->spellings; *c; c++) {
        column += *c == ' ' ? printf(", ") : printf("%c", *c);
    }
    if (flag->value) {
        column += printf(" %s", flag->value);
    }
    if (column > HELP_COLUMN - 2) {
        putchar('\n');
        column = 0;
    }
    printf("%*s%s\n", HELP_COLUMN - column, "", flag->help);
}

static void print_overview(void) {
    puts("Snug runs a language model inside the memory you have.\n\n"
         "Usage: snug COMMAND [MODEL] [FLAGS]\n\nCommands:");
    for (const CliCommand *command = cli_commands; command->name; command++) {
        printf("  %-12s%s\n", command->name, command->summary);
    }
    puts("\nMODEL is a file, a checkpoint folder or a Hugging Face name.\n\nExamples:");
    print_examples(cli_commands[0].examples);
    puts("\nExit status: 0 done, 1 failed, 2 wrong usage, 3 does not fit, 4 bad checkpoint.\n"
         "'snug COMMAND --help' lists a command's flags; 'snug --version' gives the version.");
}

void help_print(const CliCommand *command) {
    if (!command) {
        print_overview();
        return;
    }
    printf("%s.\n\nUsage: snug %s %s%s[FLAGS]\n\nFlags:\n", command->summary, command->name,
           command->operands, *command->operands ? " " : "");
    for (const CliFlag *flag = cli_flags; flag->spellings; flag++) {
        if (flag->help && (flag->commands & command->bit)) {
            print_flag(flag);
        }
    }
    puts("\nExamples:");
    print_examples(command->examples);
}

/* Escapes what troff would typeset, so that a command can be pasted from the man page. */
static void man_print_literal(Word text) {
    fputs("\\&", stdout);
    for (const char *c = text.start; c < text.start + text.length; c++) {
        if (*c == '-') {
            fputs("\\-", stdout);
        } else if (*c == '\\') {
            fputs("\\e", stdout);
        } else if (*c == '\'') {
            fputs("\\(aq", stdout);
        } else {
            putchar(*c);
        }
    }
}

static void man_print_line(const char *line) {
    man_print_literal((Word){line, (int)strcspn(line, "\n")});
    putchar('\n');
}

static void man_print_command(const CliCommand *command) {
    printf(".TP\n\\fB%s\\fR \\fI%s\\fR\n", command->name, command->operands);
    man_print_line(command->summary);
    puts(".IP\n.EX");
    for (const char *line = command->examples; *line; line = strchr(line, '\n') + 1) {
        man_print_line(line);
    }
    puts(".EE");
}

static void man_print_flag(const CliFlag *flag) {
    const char *separator = ".TP\n";
    for (Word spelling = {flag->spellings, 0}; word_next(&spelling); separator = ", ") {
        printf("%s\\fB", separator);
        man_print_literal(spelling);
        fputs("\\fR", stdout);
    }
    printf(" \\fI%s\\fR\n", flag->value ? flag->value : "");
    man_print_line(flag->help);
    if (flag->commands == FOR_ALL) {
        return;
    }
    separator = ".br\nFor ";
    for (const CliCommand *command = cli_commands; command->name; command++) {
        if (flag->commands & command->bit) {
            printf("%s%s", separator, command->name);
            separator = ", ";
        }
    }
    puts(".");
}

static void man_print_section(const char *heading, const char *const (*entries)[2]) {
    printf(".SH %s\n", heading);
    for (; (*entries)[0]; entries++) {
        printf(".TP\n.B %s\n", (*entries)[0]);
        man_print_line((*entries)[1]);
    }
}

static const char *const variables[][2] = {
    {"HF_TOKEN", "The token for gated and private models on Hugging Face."},
    {"HF_HOME", "Where downloads are kept (default ~/.cache/huggingface)."},
    {"HF_HUB_OFFLINE", "If 1, only models that are already downloaded are used."},
    {"SNUG_API_KEY", "The keys that the server requires."},
    {"SNUG_GGML", "The path of the device module. Empty turns it off."},
    {"NO_COLOR", "If set, nothing is coloured."},
    {0},
};

static const char *const statuses[][2] = {
    {"0", "Done, or the reader closed the pipe."},
    {"1", "Failed while running."},
    {"2", "Wrong usage."},
    {"3", "Does not fit: the model in the memory, or the prompt in the context."},
    {"4", "The checkpoint is damaged, incomplete or unsupported."},
    {"130", "Ctrl-C."},
    {0},
};

void help_print_man_page(void) {
    printf(".TH SNUG 1 \"\" \"Snug %s\" \"User Commands\"\n", snug_version());
    puts(".nh\n.ad l\n"
         ".SH NAME\nsnug \\- run a language model inside the memory you have\n"
         ".SH SYNOPSIS\n\\fBsnug\\fR \\fICOMMAND\\fR [\\fIMODEL\\fR] [\\fIFLAGS\\fR]\n"
         ".SH DESCRIPTION\n"
         "Snug plans every byte before it reads a weight. A model then runs inside the budget,\n"
         "with what does not fit streamed from disk, or Snug says why not and what would work.\n"
         ".PP\n\\fIMODEL\\fR is a file, a checkpoint folder or a Hugging Face name.\n"
         "Results go to standard output. Progress and messages go to standard error.\n"
         ".SH COMMANDS");
    for (const CliCommand *command = cli_commands; command->name; command++) {
        man_print_command(command);
    }
    puts(".SH OPTIONS");
    for (const CliFlag *flag = cli_flags; flag->spellings; flag++) {
        if (flag->help) {
            man_print_flag(flag);
        }
    }
    man_print_section("ENVIRONMENT", variables);
    man_print_section("EXIT STATUS", statuses);
    puts(".SH SEE ALSO\nThe full manual is in \\fIshare/doc/snug\\fR, under Snug's prefix.");
}
