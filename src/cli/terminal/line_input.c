#include "cli/terminal/line_input.h"

#include "base/size.h"
#include "base/utf8.h"
#include "cli/input/text.h"
#include "cli/terminal/terminal.h"
#include "os/interrupt.h"
#include "os/library.h"
#include "os/terminal.h"

#include <histedit.h>
#include <string.h>

#define FENCE "\"\"\""
#define BYTE_ORDER_MARK "\xef\xbb\xbf"

enum {
    HISTORY_LINES = 100,
    LONGEST_REMEMBERED_LINE = 2048,
    /* LINE_INPUT_BYTES covers a message of this many bytes, and an edited line of this many keys.
     */
    SHORT_MESSAGE_BYTES = 32 << 10,
    SHORT_LINE_KEYS = 4096,
    EDITOR_BYTES_PER_KEY = 32 /* libedit doubles four buffers of wchar_t, and never shrinks them */
};

/* libedit is loaded at run time, so that other commands do not pay for its memory. */
static struct Libedit {
    __typeof__(el_init) *el_init;
    __typeof__(el_end) *el_end;
    __typeof__(el_set) *el_set;
    __typeof__(el_gets) *el_gets;
    __typeof__(el_resize) *el_resize;
    __typeof__(el_source) *el_source;
    __typeof__(history_init) *history_init;
    __typeof__(history_end) *history_end;
    __typeof__(history) *history;
} libedit;

struct LineInput {
    EditLine *editor; /* NULL if lines are read without editing */
    History *recent_lines;
    uint64_t edited_lines;
    TextStream source;
    Ledger *ledger;
    LineInputHooks hooks;
    size_t line_keys, key_capacity; /* the keys in the line being edited, and the most paid for */
    char *text;
    size_t length, capacity; /* `length` counts every byte, but `text` stores at most `capacity` */
    size_t limit;            /* the most that `capacity` may grow to */
};

/* This state is global because libedit's callbacks take no argument for it. */
static bool is_pasting, is_continuing;
static LineInput *edited_input;

static bool reserve(const LineInput *input, size_t capacity) {
    const uint64_t editor_bytes = (input->key_capacity - SHORT_LINE_KEYS) * EDITOR_BYTES_PER_KEY;
    return input->hooks.reserve(input->hooks.user,
                                size_sub(capacity, SHORT_MESSAGE_BYTES) + editor_bytes);
}

/* Leaves the capacity as it is if the memory is refused. */
static void resize_text(LineInput *input, size_t capacity) {
    capacity = size_min(capacity, input->limit);
    if (capacity == input->capacity || !reserve(input, size_max(capacity, input->capacity))) {
        return;
    }
    char *text = ledger_resize(input->ledger, input->text, capacity + 1);
    if (text) {
        input->text = text;
        input->capacity = capacity;
    }
    (void)reserve(input, input->capacity);
}

/* libedit's own reader drops bytes that are not UTF-8, and misses a signal between two reads. */
static int read_key(EditLine *editor, wchar_t *key) {
    (void)editor;
    LineInput *input = edited_input;
    if (++input->line_keys > input->key_capacity) {
        input->key_capacity *= 2;
        (void)reserve(input, input->capacity); /* libedit's own allocations cannot be refused */
    }
    const int32_t code = text_stream_read(&input->source);
    *key = code == TEXT_STREAM_END ? 0 : code == TEXT_STREAM_INVALID ? 0xfffd : code;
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

static bool load_libedit(void) {
#define FUNCTION(name)                                                                             \
    { #name, offsetof(struct Libedit, name) }
    static const char *const names[] = {"libedit.so.2", "libedit.so.0", NULL};
    static const OsSymbol functions[] = {
        FUNCTION(el_init),      FUNCTION(el_end),      FUNCTION(el_set),
        FUNCTION(el_gets),      FUNCTION(el_resize),   FUNCTION(el_source),
        FUNCTION(history_init), FUNCTION(history_end), FUNCTION(history)};
    return !os_library_load(names, functions, COUNT_OF(functions), &libedit);
}

static void start_editor(LineInput *input) {
    os_use_utf8_locale(); /* in another locale, libedit would drop all but ASCII */
    input->recent_lines = libedit.history_init();
    EditLine *editor = input->recent_lines ? libedit.el_init("snug", stdin, stderr, stderr) : NULL;
    if (!editor) {
        return;
    }
    HistEvent event;
    libedit.history(input->recent_lines, &event, H_SETSIZE, HISTORY_LINES);
    libedit.history(input->recent_lines, &event, H_SETUNIQUE, 1);
    libedit.el_set(editor, EL_EDITOR, "emacs");
    edited_input = input;
    libedit.el_set(editor, EL_GETCFN, read_key);
    libedit.el_set(editor, EL_PROMPT, prompt_text);
    libedit.el_set(editor, EL_HIST, libedit.history, input->recent_lines);
    libedit.el_set(editor, EL_ADDFN, "start-paste", "A paste starts", start_paste);
    libedit.el_set(editor, EL_ADDFN, "end-paste", "A paste ends", end_paste);
    static const char *const bindings[][2] = {
        {"\033[200~", "start-paste"},       {"\033[201~", "end-paste"},
        {"\033[3~", "ed-delete-next-char"}, {"\033[1;5C", "em-next-word"},
        {"\033[1;5D", "ed-prev-word"},      {"^I", "ed-insert"},
        {"^R", "em-inc-search-prev"},       {"^W", "ed-delete-prev-word"}};
    for (size_t i = 0; i < COUNT_OF(bindings); i++) {
        libedit.el_set(editor, EL_BIND, bindings[i][0], bindings[i][1], NULL);
    }
    libedit.el_source(editor, NULL);
    input->editor = editor;
}

LineInput *line_input_open(Ledger *ledger, size_t limit, LineInputHooks hooks) {
    const size_t capacity = size_min(SHORT_MESSAGE_BYTES, limit);
    LineInput *input = ledger_alloc(ledger, sizeof *input);
    char *text = input ? ledger_alloc(ledger, capacity + 1) : NULL;
    if (!text) {
        ledger_free(input);
        return NULL;
    }
    *input = (LineInput){.ledger = ledger,
                         .hooks = hooks,
                         .key_capacity = SHORT_LINE_KEYS,
                         .text = text,
                         .capacity = capacity,
                         .limit = limit};
    text_stream_start(&input->source, os_stdio_file(stdin), "standard input");
    input->source.on_idle = hooks.on_idle;
    input->source.user = hooks.user;
    if (input->source.is_terminal && terminal_is_interactive(stderr) && load_libedit()) {
        start_editor(input);
    }
    return input;
}

void line_input_close(LineInput *input) {
    if (input->editor) {
        libedit.el_end(input->editor);
    }
    if (input->recent_lines) {
        libedit.history_end(input->recent_lines);
    }
    ledger_free(input->text);
    ledger_free(input);
}

static void append(LineInput *input, char byte) {
    if (input->length + 1 == input->capacity) {
        resize_text(input, 2 * input->capacity);
    }
    if (input->length < input->capacity) {
        input->text[input->length] = byte;
    }
    input->length++;
}

static bool read_edited_line(LineInput *input) {
    snug_error *error = &input->source.error;
    const bool was_valid = error->status == SNUG_OK;
    int count;
    input->line_keys = 0;
    libedit.el_resize(input->editor);
    fputs("\033[?2004h", stderr); /* turns bracketed paste on */
    const char *line = libedit.el_gets(input->editor, &count);
    fputs("\033[?2004l", stderr);
    fflush(stderr);
    const bool erased_invalid_key = !line || !strstr(line, UTF8_REPLACEMENT);
    if (was_valid && error->status == SNUG_BAD_USAGE && erased_invalid_key) {
        error->status = SNUG_OK;
    }
    if (!line || count <= 0) {
        return false;
    }
    input->source.position = (TextPosition){++input->edited_lines, 0};
    const size_t start = input->length;
    for (; *line && *line != '\n'; line++) {
        append(input, *line);
    }
    const size_t length = input->length - start;
    if (length > 0 && length <= LONGEST_REMEMBERED_LINE && input->length <= input->capacity &&
        error->status == SNUG_OK) {
        HistEvent event;
        input->text[input->length] = '\0';
        libedit.history(input->recent_lines, &event, H_ENTER, input->text + start);
    }
    return true;
}

void line_input_hide(const LineInput *input) {
    if (input->editor) {
        fputs("\r\033[J", stderr);
    } else if (terminal_is_attached(stdin)) {
        fputc('\n', stderr);
    }
}

void line_input_show(const LineInput *input) {
    if (input->editor) {
        libedit.el_set(input->editor, EL_REFRESH);
    } else if (terminal_is_attached(stdin)) {
        fputs(prompt_text(NULL), stderr);
    }
    fflush(stderr);
}

static bool read_plain_line(LineInput *input) {
    line_input_show(input);
    const size_t start = input->length;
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

/* Removes `ending` if the text after offset `start` ends with it, and returns whether it did. */
static bool drop_ending(LineInput *input, size_t start, const char *ending) {
    const size_t length = strlen(ending);
    const bool matches = input->length <= input->capacity && input->length >= start + length &&
                         memcmp(input->text + input->length - length, ending, length) == 0;
    input->length -= matches ? length : 0;
    return matches;
}

static bool drop_opening(LineInput *input, const char *opening) {
    const size_t length = strlen(opening);
    if (input->length > input->capacity || input->length < length ||
        memcmp(input->text, opening, length) != 0) {
        return false;
    }
    input->length -= length;
    memmove(input->text, input->text + length, input->length);
    return true;
}

/* Strips the """ that opens or closes a block, or a final backslash, from the line at offset
 * `start`. Returns whether the message continues on the next line. */
static bool finish_line(LineInput *input, size_t start, bool *is_fenced) {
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

snug_status line_input_read(LineInput *input, InputMessage *message, snug_error *error) {
    bool is_fenced = false, is_too_long = false, has_line;
    input->length = 0;
    resize_text(input, SHORT_MESSAGE_BYTES);
    input->source.error.status = SNUG_OK;
    for (is_continuing = false;; is_continuing = true) {
        const size_t start = input->length;
        has_line = input->editor ? read_edited_line(input) : read_plain_line(input);
        const bool is_last = !has_line || !finish_line(input, start, &is_fenced);
        is_too_long |= input->length >= input->capacity;
        if (is_too_long) { /* the rest is read only to find where the message ends */
            input->length = 0;
        }
        if (is_last || os_interrupt_signal()) {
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
    *message = (InputMessage){has_line || input->length > 0 ? INPUT_TEXT : INPUT_END, input->text,
                              input->length};
    if (os_interrupt_signal()) {
        message->kind = INPUT_INTERRUPTED;
    } else if (input->source.error.status != SNUG_OK) {
        *error = input->source.error;
        return error->status;
    } else if (is_too_long) {
        message->kind = input->capacity < input->limit ? INPUT_NO_MEMORY : INPUT_TOO_LONG;
    }
    return SNUG_OK;
}
