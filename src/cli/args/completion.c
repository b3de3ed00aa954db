/* The completion scripts for bash, zsh and fish. */
#include "base/text_view.h"
#include "cli/args/args.h"

#include <ctype.h>
#include <stdio.h>
#include <string.h>
#include <strings.h>

static bool is_offered(const CliFlag *flag, const CliCommand *command) {
    return flag->help && (flag->commands & command->bit);
}

static bool takes_path(const CliFlag *flag) {
    return flag->value && (strcmp(flag->value, "FILE") == 0 || strcmp(flag->value, "MODEL") == 0 ||
                           starts_with(flag->value, "DIR"));
}

/* Prints the flag's lower-case choices. Any other, such as N in "N|all|auto", is a placeholder. */
static void print_choices(const CliFlag *flag) {
    const char *separator = "";
    for (Word choice = {flag->value, 0}; word_next(&choice);) {
        if (islower((unsigned char)*choice.start)) {
            printf("%s%.*s", separator, choice.length, choice.start);
            separator = " ";
        }
    }
}

static void print_escaped(const char *text, const char *special) {
    for (; *text; text++) {
        printf("%s%c", strchr(special, *text) ? "\\" : "", *text);
    }
}

static void print_bash_command(const CliCommand *command) {
    printf("        %s) flags='", command->name);
    for (const CliFlag *flag = cli_flags; flag->spellings; flag++) {
        if (is_offered(flag, command)) {
            printf("%s ", flag->spellings);
        }
    }
    puts("'\n            case $previous in");
    for (const CliFlag *flag = cli_flags; flag->spellings; flag++) {
        if (!is_offered(flag, command) || !flag->value || takes_path(flag)) {
            continue;
        }
        const char *separator = "                ";
        for (Word spelling = {flag->spellings, 0}; word_next(&spelling); separator = "|") {
            printf("%s%.*s", separator, spelling.length, spelling.start);
        }
        fputs(") words='", stdout);
        print_choices(flag);
        puts("' ;;");
    }
    puts("            esac ;;");
}

static void print_bash(void) {
    puts("_snug() {\n"
         "    local typed=$2 previous=$3 flags= words=PATHS\n"
         "    [[ $previous == = ]] && previous=${COMP_WORDS[COMP_CWORD - 2]}\n"
         "    case ${COMP_WORDS[1]} in");
    for (const CliCommand *command = cli_commands; command->name; command++) {
        print_bash_command(command);
    }
    fputs("    esac\n    if ((COMP_CWORD == 1)); then\n        words='", stdout);
    for (const CliCommand *command = cli_commands; command->name; command++) {
        printf("%s ", command->name);
    }
    puts("--help --version'\n"
         "    elif [[ $words == PATHS && $typed == -* ]]; then\n"
         "        words=$flags\n"
         "    fi\n"
         "    if [[ $words == PATHS ]]; then\n"
         "        compopt -o default\n"
         "    else\n"
         "        mapfile -t COMPREPLY < <(compgen -W \"$words\" -- \"$typed\")\n"
         "    fi\n"
         "}\n"
         "complete -F _snug snug");
}

/* The help text is escaped twice: for the shell's double quotes, and for zsh's _arguments. */
static void print_zsh_flag(const CliFlag *flag, Word spelling) {
    const bool joins = flag->value && spelling.start[1] == '-';
    printf(" \\\n            \"*%.*s%s[", spelling.length, spelling.start, joins ? "=" : "");
    for (const char *c = flag->help; *c; c++) {
        printf("%s%c", *c == '\\' ? "\\\\\\" : strchr("[]$`\"", *c) ? "\\" : "", *c);
    }
    putchar(']');
    if (takes_path(flag)) {
        printf(":%s:_files", flag->value);
    } else if (flag->value) {
        printf(":%s:(", flag->value);
        print_choices(flag);
        putchar(')');
    }
    putchar('"');
}

static void print_zsh(void) {
    puts("#compdef snug\n\nif ((CURRENT == 2)); then\n    local -a names=(");
    for (const CliCommand *command = cli_commands; command->name; command++) {
        printf("        \"%s:", command->name);
        print_escaped(command->summary, "\\$`\"");
        puts("\"");
    }
    puts("    )\n    _describe command names\n    return\nfi\n"
         "shift words\n((CURRENT--))\ncase $words[1] in");
    for (const CliCommand *command = cli_commands; command->name; command++) {
        printf("    %s)\n        _arguments%s", command->name,
               *command->operands ? " '*:path:_files'" : "");
        for (const CliFlag *flag = cli_flags; flag->spellings; flag++) {
            for (Word spelling = {flag->spellings, 0}; word_next(&spelling);) {
                if (is_offered(flag, command)) {
                    print_zsh_flag(flag, spelling);
                }
            }
        }
        puts(" ;;");
    }
    puts("esac");
}

static void print_fish_description(const char *text) {
    fputs(" -d '", stdout);
    print_escaped(text, "\\'");
    puts("'");
}

static void print_fish_flag(const CliFlag *flag) {
    fputs("complete -c snug -n '__fish_seen_subcommand_from", stdout);
    for (const CliCommand *command = cli_commands; command->name; command++) {
        if (is_offered(flag, command)) {
            printf(" %s", command->name);
        }
    }
    putchar('\'');
    for (Word spelling = {flag->spellings, 0}; word_next(&spelling);) {
        const int dashes = spelling.start[1] == '-' ? 2 : 1;
        printf(" -%c %.*s", dashes == 2 ? 'l' : 'o', spelling.length - dashes,
               spelling.start + dashes);
    }
    if (takes_path(flag)) {
        fputs(" -r", stdout);
    } else if (flag->value) {
        fputs(" -x -a '", stdout);
        print_choices(flag);
        putchar('\'');
    }
    print_fish_description(flag->help);
}

static void print_fish(void) {
    for (const CliCommand *command = cli_commands; command->name; command++) {
        printf("complete -c snug -n __fish_use_subcommand -f -a %s", command->name);
        print_fish_description(command->summary);
    }
    for (const CliFlag *flag = cli_flags; flag->spellings; flag++) {
        if (flag->help) {
            print_fish_flag(flag);
        }
    }
}

void help_print_completion(const char *shell) {
    if (strcasecmp(shell, "bash") == 0) {
        print_bash();
    } else if (strcasecmp(shell, "zsh") == 0) {
        print_zsh();
    } else {
        print_fish();
    }
}
