/* The commands of `snug chat` that start with a slash. */
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "base/size.h"
#include "cli/commands/chat.h"
#include "cli/conversation_file.h"

snug_status chat_set_thinking(Chat *chat, const char *setting) {
    static const struct {
        const char *setting, *effort;
    } choices[] = {{"auto", NULL}, {"on", "medium"},     {"off", "none"},
                   {"low", "low"}, {"medium", "medium"}, {"high", "high"}};
    for (size_t i = 0; i < COUNT_OF(choices); i++) {
        if (strcasecmp(setting, choices[i].setting) == 0) {
            chat->effort = choices[i].effort;
            return SNUG_OK;
        }
    }
    return CLI_FAIL(&chat->cli->error, SNUG_BAD_USAGE,
                    "thinking is on, off, auto, low, medium or high, not '%.40s'", setting);
}

static snug_status set_system(Chat *chat, const char *text) {
    TRY(chat_check_text(chat, text_of(text)));
    if (*text) {
        TRY(conversation_store(&chat->conversation, "system", text_of(text), (TextView){0},
                               &chat->conversation.system, &chat->cli->error));
    } else {
        chat->conversation.system = (ChatMessage){0};
    }
    cli_note(chat->cli, "the system prompt is %s", *text ? "set" : "removed");
    return SNUG_OK;
}

static snug_status set_thinking(Chat *chat, const char *setting) {
    TRY(chat_set_thinking(chat, setting));
    cli_note(chat->cli, "thinking is %s, where the model's template has such a switch", setting);
    return SNUG_OK;
}

static snug_status clear(Chat *chat, const char *unused) {
    (void)unused;
    conversation_clear(&chat->conversation);
    cli_note(chat->cli, "a new conversation starts");
    return SNUG_OK;
}

static snug_status need_turn(Chat *chat) {
    return conversation_count(&chat->conversation) > 0
               ? SNUG_OK
               : CLI_FAIL(&chat->cli->error, SNUG_BAD_USAGE, "nothing has been asked yet");
}

static snug_status undo(Chat *chat, const char *unused) {
    (void)unused;
    TRY(need_turn(chat));
    conversation_undo(&chat->conversation);
    cli_note(chat->cli, "the last question and its answer are gone");
    return SNUG_OK;
}

static snug_status retry(Chat *chat, const char *unused) {
    (void)unused;
    TRY(need_turn(chat));
    Conversation *conversation = &chat->conversation;
    size_t earlier_turns = conversation_count(conversation) - 1;
    Exchange last;
    TRY(conversation_get(conversation, earlier_turns, &last, &chat->cli->error));
    TRY(chat_answer(chat, earlier_turns, &last));
    conversation_undo(conversation);
    return conversation_add(conversation, &last, &chat->cli->error);
}

/* No shell has seen it, so quotes around it and a leading ~/ are still there. */
static snug_status expand_path(Chat *chat, const char *typed, char path[PATH_MAX]) {
    int length = (int)strnlen(typed, 2UL * PATH_MAX);
    if (length >= 2 && (*typed == '"' || *typed == '\'') && typed[length - 1] == *typed) {
        typed++;
        length -= 2;
    }
    const char *home = strncmp(typed, "~/", 2) == 0 ? getenv("HOME") : NULL;
    if (length > 0 && snprintf(path, PATH_MAX, "%s%.*s", home ? home : "", length - !!home,
                               typed + !!home) < PATH_MAX) {
        return SNUG_OK;
    }
    return CLI_FAIL(&chat->cli->error, SNUG_BAD_USAGE, "name a file, such as chat.json");
}

static void note_turns(Chat *chat, const char *verb, const char *preposition, const char *path) {
    size_t count = conversation_count(&chat->conversation);
    cli_note(chat->cli, "%s %zu turn%s %s %s", verb, count, count == 1 ? "" : "s", preposition,
             path);
}

static snug_status save(Chat *chat, const char *typed) {
    char path[PATH_MAX];
    TRY(expand_path(chat, typed, path));
    TRY(conversation_save(&chat->conversation, path, chat->is_interactive, &chat->cli->error));
    note_turns(chat, "saved", "to", path);
    return SNUG_OK;
}

static snug_status load(Chat *chat, const char *typed) {
    char path[PATH_MAX];
    TRY(expand_path(chat, typed, path));
    TRY(conversation_load(&chat->conversation, path, &chat->cli->error));
    note_turns(chat, "loaded", "from", path);
    return SNUG_OK;
}

static snug_status leave(Chat *chat, const char *unused) {
    (void)unused;
    chat->has_ended = true;
    return SNUG_OK;
}

static snug_status help(Chat *chat, const char *unused);

static const struct {
    const char *name, *argument;
    snug_status (*obey)(Chat *chat, const char *argument);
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

static snug_status help(Chat *chat, const char *unused) {
    (void)chat, (void)unused;
    for (size_t i = 0; i < COMMAND_COUNT; i++) {
        if (commands[i].help) {
            fprintf(stderr, "  %-8s%-8s%s\n", commands[i].name, commands[i].argument,
                    commands[i].help);
        }
    }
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

snug_status chat_obey(Chat *chat, char *line) {
    static const char blanks[] = " \t\n";
    for (size_t end = strlen(line); strchr(blanks, line[end - 1]);) {
        line[--end] = '\0';
    }
    size_t length = strcspn(line, blanks);
    const char *argument = line + length + strspn(line + length, blanks);
    line[length] = '\0';
    for (size_t i = 0; i < COMMAND_COUNT; i++) {
        if (strcmp(commands[i].name, line) != 0) {
            continue;
        }
        if (*argument && !*commands[i].argument) {
            return CLI_FAIL(&chat->cli->error, SNUG_BAD_USAGE, "%s takes nothing after it", line);
        }
        return commands[i].obey(chat, argument);
    }
    return CLI_FAIL(&chat->cli->error, SNUG_BAD_USAGE,
                    "there is no command %.40s; see /help, or start a message with a space", line);
}
