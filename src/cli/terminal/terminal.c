#include "cli/terminal/terminal.h"

#include "base/utf8.h"
#include "os/launcher.h"
#include "os/terminal.h"

#include <stdarg.h>
#include <stdlib.h>
#include <string.h>

bool terminal_is_attached(FILE *stream) {
    return os_stream_reaches_terminal(os_stdio_file(stream));
}

bool terminal_is_interactive(FILE *stream) {
    const char *kind = getenv("TERM");
    return terminal_is_attached(stream) && !(kind && strcmp(kind, "dumb") == 0);
}

bool terminal_has_colour(FILE *stream) {
    const char *no_color = getenv("NO_COLOR");
    return terminal_is_interactive(stream) && !(no_color && *no_color);
}

int terminal_columns(FILE *stream) {
    const unsigned columns = os_terminal_columns(os_stdio_file(stream));
    return columns > 0 ? (int)columns : 80;
}

static void print_escaped(FILE *stream, TextView text, bool is_prose) {
    for (size_t i = 0; i < text.length;) {
        const Utf8Char next = utf8_read(text.data + i, text.length - i);
        const bool is_control = next.code < ' ' || (next.code >= 0x7f && next.code < 0xa0);
        if (!is_control || (is_prose && (next.code == '\n' || next.code == '\t'))) {
            fwrite(text.data + i, 1, next.length, stream);
        } else if (!is_prose || next.code != '\r') {
            fprintf(stream, "\\x%02x", next.code < 0 ? (uint8_t)text.data[i] : (unsigned)next.code);
        }
        i += next.code < 0 ? 1 : next.length;
    }
}

void terminal_print(FILE *stream, const char *text) {
    print_escaped(stream, text_of(text), false);
}

void terminal_print_prose(FILE *stream, TextView text) {
    print_escaped(stream, text, true);
}

void terminal_row(const char *label, const char *format, ...) {
    char value[4200];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(value, sizeof value, format, arguments);
    va_end(arguments);
    printf("%-14s", label);
    terminal_print(stdout, value);
    putchar('\n');
}
