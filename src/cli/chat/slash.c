/* The commands of `snug chat` that start with a slash. */
#include "base/size.h"
#include "base/text_view.h"
#include "cli/chat/chat.h"

#include <stdio.h>
#include <string.h>

static snug_status set_system(Chat *chat, const char *text, snug_error *error) {
    if (*text) {
        TRY(chat_store(chat, "system", text_of(text), &chat->transcript.system, error));
    } else {
        chat->transcript.system = (StoredMessage){0};
    }
    cli_note(chat->cli, "the system prompt is %s", *text ? "set" : "removed");
    return SNUG_OK;
}

static snug_status set_thinking(Chat *chat, const char *setting, snug_error *error) {
    TRY(chat_set_thinking(chat, setting, error));
    cli_note(chat->cli, "thinking is %s, where the model's template has such a switch", setting);
    return SNUG_OK;
}

static snug_status clear(Chat *chat, const char *unused, snug_error *error) {
    (void)unused, (void)error;
    transcript_clear(&chat->transcript);
    cli_note(chat->cli, "a new conversation starts");
    return SNUG_OK;
}

static snug_status require_turn(const Chat *chat, snug_error *error) {
    return transcript_count(&chat->transcript) > 0
               ? SNUG_OK
               : FAIL(error, SNUG_BAD_USAGE, "nothing has been asked yet");
}

static snug_status undo(Chat *chat, const char *unused, snug_error *error) {
    (void)unused;
    TRY(require_turn(chat, error));
    transcript_undo(&chat->transcript);
    cli_note(chat->cli, "the last question and its answer are gone");
    return SNUG_OK;
}

static snug_status retry(Chat *chat, const char *unused, snug_error *error) {
    (void)unused;
    TRY(require_turn(chat, error));
    Transcript *transcript = &chat->transcript;
    const size_t earlier_turns = transcript_count(transcript) - 1;
    Exchange last;
    TRY(transcript_get(transcript, earlier_turns, &last, error));
    TRY(chat_answer(chat, earlier_turns, &last, error));
    transcript_undo(transcript);
    return transcript_add(transcript, &last, error);
}

/* Does what a shell would: removes quotes around the path, and expands a leading ~/. */
static snug_status expand_path(const char *typed, char path[OS_PATH_BYTES], snug_error *error) {
    TextView name = text_of(typed);
    if (name.length >= 2 && (*typed == '"' || *typed == '\'') && typed[name.length - 1] == *typed) {
        name = text_slice(name, 1, name.length - 1);
    }
    char unquoted[OS_PATH_BYTES];
    snprintf(unquoted, sizeof unquoted, "%.*s", (int)size_min(name.length, sizeof unquoted),
             name.data);
    return name.length > 0 && name.length < sizeof unquoted && os_path_expand_home(unquoted, path)
               ? SNUG_OK
               : FAIL(error, SNUG_BAD_USAGE, "name a file, such as chat.json");
}

static void note_turns(Chat *chat, const char *verb, const char *preposition, const char *path) {
    const size_t count = transcript_count(&chat->transcript);
    cli_note(chat->cli, "%s %zu turn%s %s %s", verb, count, count == 1 ? "" : "s", preposition,
             path);
}

static snug_status save(Chat *chat, const char *typed, snug_error *error) {
    char path[OS_PATH_BYTES];
    TRY(expand_path(typed, path, error));
    TRY(transcript_save(&chat->transcript, path, chat->is_interactive, error));
    note_turns(chat, "saved", "to", path);
    return SNUG_OK;
}

static snug_status load(Chat *chat, const char *typed, snug_error *error) {
    char path[OS_PATH_BYTES];
    TRY(expand_path(typed, path, error));
    TRY(transcript_load(&chat->transcript, path, error));
    note_turns(chat, "loaded", "from", path);
    return SNUG_OK;
}

static snug_status leave(Chat *chat, const char *unused, snug_error *error) {
    (void)unused, (void)error;
    chat->has_ended = true;
    return SNUG_OK;
}

static snug_status help(Chat *chat, const char *unused, snug_error *error);

static const struct {
    const char *name, *argument;
    snug_status (*execute)(Chat *chat, const char *argument, snug_error *error);
    const char *help; /* NULL hides the command */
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

static snug_status help(Chat *chat, const char *unused, snug_error *error) {
    (void)chat, (void)unused, (void)error;
    for (size_t i = 0; i < COUNT_OF(commands); i++) {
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

bool slash_is_command(const char *line) {
    const size_t letters = line[0] == '/' ? strspn(line + 1, "abcdefghijklmnopqrstuvwxyz?") : 0;
    return letters > 0 && (line[1 + letters] == '\0' || strchr(" \t\n", line[1 + letters]));
}

snug_status slash_execute(Chat *chat, char *line, snug_error *error) {
    static const char blanks[] = " \t\n";
    for (size_t end = strlen(line); strchr(blanks, line[end - 1]);) {
        line[--end] = '\0';
    }
    const size_t length = strcspn(line, blanks);
    const char *argument = line + length + strspn(line + length, blanks);
    line[length] = '\0';
    for (size_t i = 0; i < COUNT_OF(commands); i++) {
        if (strcmp(commands[i].name, line) != 0) {
            continue;
        }
        if (*argument && !*commands[i].argument) {
            return FAIL(error, SNUG_BAD_USAGE, "%s takes nothing after it", line);
        }
        return commands[i].execute(chat, argument, error);
    }
    return FAIL(error, SNUG_BAD_USAGE,
                "there is no command %.40s; see /help, or start a message with a space", line);
}
