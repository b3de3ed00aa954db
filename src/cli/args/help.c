#include <stdio.h>
#include <string.h>

#include "cli/args/options.h"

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
