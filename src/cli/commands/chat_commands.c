/* The commands of `snug chat` that start with a slash. */
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "base/size.h"
#include "cli/commands/chat.h"
#include "cli/conversation_file.h"

snug_status chat_set_thinking(chat *state, const char *setting) {
    static const struct {
        const char *setting, *effort;
    } choices[] = {{"auto", NULL}, {"on", "medium"},     {"off", "none"},
                   {"low", "low"}, {"medium", "medium"}, {"high", "high"}};
    for (size_t i = 0; i < COUNT_OF(choices); i++) {
        if (strcasecmp(setting, choices[i].setting) == 0) {
            state->effort = choices[i].effort;
            return SNUG_OK;
        }
    }
    return CLI_FAIL(&state->app->error, SNUG_BAD_USAGE,
                    "thinking is on, off, auto, low, medium or high, not '%.40s'", setting);
}

static snug_status set_system(chat *state, const char *text) {
    TRY(chat_check_text(state, text_of(text)));
    if (*text)
        TRY(conversation_store(&state->talk, "system", text_of(text), (text_view){0},
                               &state->talk.system, &state->app->error));
    else
        state->talk.system = (chat_message){0};
    cli_note(state->app, "the system prompt is %s", *text ? "set" : "removed");
    return SNUG_OK;
}

static snug_status set_thinking(chat *state, const char *setting) {
    TRY(chat_set_thinking(state, setting));
    cli_note(state->app, "thinking is %s, where the model's template has such a switch", setting);
    return SNUG_OK;
}

static snug_status clear(chat *state, const char *unused) {
    (void)unused;
    conversation_clear(&state->talk);
    cli_note(state->app, "a new conversation starts");
    return SNUG_OK;
}

static snug_status need_turn(chat *state) {
    return conversation_count(&state->talk) > 0
               ? SNUG_OK
               : CLI_FAIL(&state->app->error, SNUG_BAD_USAGE, "nothing has been asked yet");
}

static snug_status undo(chat *state, const char *unused) {
    (void)unused;
    TRY(need_turn(state));
    conversation_undo(&state->talk);
    cli_note(state->app, "the last question and its answer are gone");
    return SNUG_OK;
}

static snug_status retry(chat *state, const char *unused) {
    (void)unused;
    TRY(need_turn(state));
    conversation *talk = &state->talk;
    size_t earlier_turns = conversation_count(talk) - 1;
    exchange last;
    TRY(conversation_get(talk, earlier_turns, &last, &state->app->error));
    TRY(chat_answer(state, earlier_turns, &last));
    conversation_undo(talk);
    return conversation_add(talk, &last, &state->app->error);
}

/* No shell has seen it, so quotes around it and a leading ~/ are still there. */
static snug_status expand_path(chat *state, const char *typed, char path[PATH_MAX]) {
    int length = (int)strnlen(typed, 2UL * PATH_MAX);
    if (length >= 2 && (*typed == '"' || *typed == '\'') && typed[length - 1] == *typed) {
        typed++;
        length -= 2;
    }
    const char *home = strncmp(typed, "~/", 2) == 0 ? getenv("HOME") : NULL;
    if (length > 0 && snprintf(path, PATH_MAX, "%s%.*s", home ? home : "", length - !!home,
                               typed + !!home) < PATH_MAX)
        return SNUG_OK;
    return CLI_FAIL(&state->app->error, SNUG_BAD_USAGE, "name a file, such as chat.json");
}

static void note_turns(chat *state, const char *verb, const char *preposition, const char *path) {
    size_t count = conversation_count(&state->talk);
    cli_note(state->app, "%s %zu turn%s %s %s", verb, count, count == 1 ? "" : "s", preposition,
             path);
}

static snug_status save(chat *state, const char *typed) {
    char path[PATH_MAX];
    TRY(expand_path(state, typed, path));
    TRY(conversation_save(&state->talk, path, state->is_interactive, &state->app->error));
    note_turns(state, "saved", "to", path);
    return SNUG_OK;
}

static snug_status load(chat *state, const char *typed) {
    char path[PATH_MAX];
    TRY(expand_path(state, typed, path));
    TRY(conversation_load(&state->talk, path, &state->app->error));
    note_turns(state, "loaded", "from", path);
    return SNUG_OK;
}

static snug_status leave(chat *state, const char *unused) {
    (void)unused;
    state->has_ended = true;
    return SNUG_OK;
}

static snug_status help(chat *state, const char *unused);

static const struct {
    const char *name, *argument;
    snug_status (*obey)(chat *state, const char *argument);
    const char *help; /* NULL hides it */
} commands[] = {
    {"/system", "TEXT", set_system, "Set the system prompt; without a text, remove it"},
    {"/think", "on|off", set_thinking, "Switch reasoning; also auto, low, medium or high"},
    {"/retry", "", retry, "Answer the last question again"},
    {"/undo", "", undo, "Take the last question back"},
    {"/clear", "", clear, "Start anew, with the same system prompt"},
    {"/save", "FILE", save, "Write the conversation as JSON"},
    {"/load", "FILE", load, "Go on with a saved conversation"},
    {"/exit", "", leave, "End the chat, as Ctrl-D does"},
    {"/quit", "", leave, NULL},
    {"/bye", "", leave, NULL},
    {"/help", "", help, NULL},
    {"/?", "", help, NULL},
};
enum { COMMAND_COUNT = COUNT_OF(commands) };

static snug_status help(chat *state, const char *unused) {
    (void)state, (void)unused;
    for (size_t i = 0; i < COMMAND_COUNT; i++)
        if (commands[i].help)
            fprintf(stderr, "  %-8s%-8s%s\n", commands[i].name, commands[i].argument,
                    commands[i].help);
    fputs(
        "For several lines, end each with \\, put them between \"\"\" and \"\"\", or paste them.\n"
        "To send what looks like a command, start it with a space.\n\n",
        stderr);
    return SNUG_OK;
}

/* A path such as /usr/bin is a message. */
bool chat_is_command(const char *line) {
    size_t letters = line[0] == '/' ? strspn(line + 1, "abcdefghijklmnopqrstuvwxyz?") : 0;
    return letters > 0 && (line[1 + letters] == '\0' || strchr(" \t\n", line[1 + letters]));
}

snug_status chat_obey(chat *state, char *line) {
    static const char blanks[] = " \t\n";
    for (size_t end = strlen(line); strchr(blanks, line[end - 1]);)
        line[--end] = '\0';
    size_t length = strcspn(line, blanks);
    const char *argument = line + length + strspn(line + length, blanks);
    line[length] = '\0';
    for (size_t i = 0; i < COMMAND_COUNT; i++) {
        if (strcmp(commands[i].name, line) != 0)
            continue;
        if (*argument && !*commands[i].argument)
            return CLI_FAIL(&state->app->error, SNUG_BAD_USAGE, "%s takes nothing after it", line);
        return commands[i].obey(state, argument);
    }
    return CLI_FAIL(&state->app->error, SNUG_BAD_USAGE,
                    "there is no command %.40s; see /help, or start a message with a space", line);
}
