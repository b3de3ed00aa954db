#include "cli/terminal/line_input.h"

#include <histedit.h>
#include <langinfo.h>
#include <locale.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/size.h"
#include "base/utf8.h"
#include "cli/terminal/interrupt.h"
#include "cli/terminal/terminal.h"
#include "os/library.h"

#define FENCE "\"\"\""
#define BYTE_ORDER_MARK "\xef\xbb\xbf"

enum { HISTORY_LINES = 100, LONGEST_REMEMBERED_LINE = 2048 };

/* Loaded only here, so that no other command holds it. */
typedef struct Libedit {
    __typeof__(el_init) *el_init;
    __typeof__(el_end) *el_end;
    __typeof__(el_set) *el_set;
    __typeof__(el_gets) *el_gets;
    __typeof__(el_resize) *el_resize;
    __typeof__(el_source) *el_source;
    __typeof__(history_init) *history_init;
    __typeof__(history_end) *history_end;
    __typeof__(history) *history;
} Libedit;

struct LineInput {
    Libedit library;
    EditLine *editor; /* NULL where lines are only read */
    History *lines;
    uint64_t edited_lines;
    TextStream source;
    size_t length, limit; /* the length counts on past the limit */
    char text[];
};

/* libedit's callbacks have no argument that could carry these. */
static bool is_pasting, is_continuing;
static TextStream *keys;

/* libedit's own reader drops bytes that are not UTF-8, and misses a signal between two reads. */
static int read_key(EditLine *editor, wchar_t *key) {
    (void)editor;
    int32_t code = text_stream_read(keys);
    *key = code == TEXT_STREAM_END ? 0 : code == TEXT_STREAM_BROKEN ? 0xfffd : code;
    return code == TEXT_STREAM_END ? -1 : 1;
}

static char *prompt_text(EditLine *editor) {
    (void)editor;
    return is_continuing ? ". " : "> ";
}

static unsigned char start_paste(EditLine *editor, int key) {
    (void)editor, (void)key;
    is_pasting = true;
    return CC_NORM;
}

static unsigned char end_paste(EditLine *editor, int key) {
    (void)editor, (void)key;
    is_pasting = false;
    return CC_NORM;
}

static bool load_libedit(Libedit *library) {
#define FUNCTION(name)                                                                             \
    { #name, offsetof(Libedit, name) }
    static const char *const names[] = {"libedit.so.2", "libedit.so.0", NULL};
    static const OsSymbol functions[] = {
        FUNCTION(el_init),      FUNCTION(el_end),      FUNCTION(el_set),
        FUNCTION(el_gets),      FUNCTION(el_resize),   FUNCTION(el_source),
        FUNCTION(history_init), FUNCTION(history_end), FUNCTION(history)};
    return !os_library_load(names, functions, COUNT_OF(functions), library);
}

static void start_editor(LineInput *input) {
    const Libedit *library = &input->library;
    /* In any other encoding, libedit would drop what is not ASCII. */
    if (!setlocale(LC_CTYPE, "") || strcmp(nl_langinfo(CODESET), "UTF-8") != 0) {
        setlocale(LC_CTYPE, "C.UTF-8");
    }
    input->lines = library->history_init();
    EditLine *editor = input->lines ? library->el_init("snug", stdin, stderr, stderr) : NULL;
    if (!editor) {
        return;
    }
    HistEvent event;
    library->history(input->lines, &event, H_SETSIZE, HISTORY_LINES);
    library->history(input->lines, &event, H_SETUNIQUE, 1);
    library->el_set(editor, EL_EDITOR, "emacs");
    keys = &input->source;
    library->el_set(editor, EL_GETCFN, read_key);
    library->el_set(editor, EL_PROMPT, prompt_text);
    library->el_set(editor, EL_HIST, library->history, input->lines);
    library->el_set(editor, EL_ADDFN, "start-paste", "A paste starts", start_paste);
    library->el_set(editor, EL_ADDFN, "end-paste", "A paste ends", end_paste);
    static const char *const bindings[][2] = {
        {"\033[200~", "start-paste"},       {"\033[201~", "end-paste"},
        {"\033[3~", "ed-delete-next-char"}, {"\033[1;5C", "em-next-word"},
        {"\033[1;5D", "ed-prev-word"},      {"^I", "ed-insert"},
        {"^R", "em-inc-search-prev"},       {"^W", "ed-delete-prev-word"}};
    for (size_t i = 0; i < COUNT_OF(bindings); i++) {
        library->el_set(editor, EL_BIND, bindings[i][0], bindings[i][1], NULL);
    }
    library->el_source(editor, NULL);
    input->editor = editor;
}

LineInput *line_input_open(size_t limit) {
    LineInput *input = calloc(1, sizeof *input + limit + 1);
    if (!input) {
        return NULL;
    }
    input->limit = limit;
    text_stream_start(&input->source, STDIN_FILENO, "standard input");
    if (isatty(STDIN_FILENO) && terminal_is_interactive(stderr) && load_libedit(&input->library)) {
        start_editor(input);
    }
    return input;
}

void line_input_close(LineInput *input) {
    if (input && input->editor) {
        input->library.el_end(input->editor);
    }
    if (input && input->lines) {
        input->library.history_end(input->lines);
    }
    free(input);
}

static void append(LineInput *input, char byte) {
    if (input->length < input->limit) {
        input->text[input->length] = byte;
    }
    input->length++;
}

static bool read_edited_line(LineInput *input) {
    const Libedit *library = &input->library;
    snug_error *fault = &input->source.fault;
    bool was_faultless = fault->status == SNUG_OK;
    int count;
    library->el_resize(input->editor);
    fputs("\033[?2004h", stderr); /* the terminal marks pastes */
    const char *line = library->el_gets(input->editor, &count);
    fputs("\033[?2004l", stderr);
    fflush(stderr);
    bool has_broken_key = line && strstr(line, UTF8_REPLACEMENT);
    if (was_faultless && fault->status == SNUG_BAD_USAGE && !has_broken_key) { /* it was deleted */
        fault->status = SNUG_OK;
    }
    if (!line || count <= 0) {
        return false;
    }
    input->source.position = (TextPosition){++input->edited_lines, 0};
    size_t start = input->length;
    for (; *line && *line != '\n'; line++) {
        append(input, *line);
    }
    size_t length = input->length - start;
    if (length > 0 && length <= LONGEST_REMEMBERED_LINE && input->length <= input->limit &&
        fault->status == SNUG_OK) {
        HistEvent event;
        input->text[input->length] = '\0';
        library->history(input->lines, &event, H_ENTER, input->text + start);
    }
    return true;
}

static bool read_plain_line(LineInput *input) {
    if (terminal_is_attached(stdin)) {
        fputs(prompt_text(NULL), stderr);
        fflush(stderr);
    }
    size_t start = input->length;
    for (int32_t code; (code = text_stream_read(&input->source)) != TEXT_STREAM_END;) {
        if (code == '\n') {
            return true;
        }
        char character[4];
        for (size_t i = 0, length = code < 0 ? 0 : utf8_write(code, character); i < length; i++) {
            append(input, character[i]);
        }
    }
    return input->length > start;
}

/* Removes `ending` if the text from `start` has it. */
static bool drop_ending(LineInput *input, size_t start, const char *ending) {
    size_t length = strlen(ending);
    bool has_it = input->length <= input->limit && input->length >= start + length &&
                  memcmp(input->text + input->length - length, ending, length) == 0;
    input->length -= has_it ? length : 0;
    return has_it;
}

static bool drop_opening(LineInput *input, const char *opening) {
    size_t length = strlen(opening);
    if (input->length > input->limit || input->length < length ||
        memcmp(input->text, opening, length) != 0) {
        return false;
    }
    input->length -= length;
    memmove(input->text, input->text + length, input->length);
    return true;
}

/* Takes the marks off the line from `start`, and returns whether the message goes on. */
static bool goes_on(LineInput *input, size_t start, bool *is_fenced) {
    drop_ending(input, start, "\r");
    if (!is_continuing) {
        drop_opening(input, BYTE_ORDER_MARK);
        *is_fenced = !is_pasting && drop_opening(input, FENCE);
    }
    if (is_pasting) {
        return true;
    }
    return *is_fenced ? !drop_ending(input, start, FENCE) : drop_ending(input, start, "\\");
}

InputResult line_input_read(LineInput *input, OwnedText *message, snug_error *error) {
    bool is_fenced = false, is_too_long = false, has_line;
    input->length = 0;
    input->source.fault.status = SNUG_OK;
    for (is_continuing = false;; is_continuing = true) {
        size_t start = input->length;
        has_line = input->editor ? read_edited_line(input) : read_plain_line(input);
        bool is_last = !has_line || !goes_on(input, start, &is_fenced);
        is_too_long |= input->length >= input->limit;
        if (is_too_long) { /* the rest is read only for its end */
            input->length = 0;
        }
        if (is_last || interrupt_signal()) {
            break;
        }
        if (input->length > 0) {
            append(input, '\n');
        }
    }
    while (drop_ending(input, 0, "\n")) {
    }
    is_pasting = false;
    input->text[input->length] = '\0';
    *message = (OwnedText){input->text, input->length};
    bool is_unreadable = input->source.fault.status != SNUG_OK;
    if (is_unreadable) {
        *error = input->source.fault;
    }
    return interrupt_signal()              ? INPUT_INTERRUPTED
           : is_unreadable                 ? INPUT_UNREADABLE
           : is_too_long                   ? INPUT_TOO_LONG
           : has_line || input->length > 0 ? INPUT_MESSAGE
                                           : INPUT_END;
}
