#include "cli/terminal/terminal.h"

#include <stdarg.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include "base/utf8.h"
#include "os/launcher.h"

bool terminal_is_attached(FILE *stream) {
    return os_stream_reaches_terminal(fileno(stream));
}

bool terminal_is_interactive(FILE *stream) {
    const char *kind = getenv("TERM");
    return terminal_is_attached(stream) && !(kind && strcmp(kind, "dumb") == 0);
}

bool terminal_has_colour(FILE *stream) {
    const char *refused = getenv("NO_COLOR");
    return terminal_is_interactive(stream) && !(refused && *refused);
}

int terminal_columns(FILE *stream) {
    struct winsize size;
    return ioctl(fileno(stream), TIOCGWINSZ, &size) == 0 && size.ws_col > 0 ? size.ws_col : 80;
}

static void print_escaped(FILE *stream, const char *text, size_t length, bool prose) {
    const unsigned char *bytes = (const unsigned char *)text;
    for (size_t i = 0, valid_end = 0; i < length; i++) {
        if (i >= valid_end) {
            valid_end = i + utf8_valid_length((TextView){text + i, length - i});
        }
        bool layout = prose && (bytes[i] == '\n' || bytes[i] == '\t');
        if (prose && bytes[i] == '\r') {
            continue;
        }
        if (i >= valid_end || (bytes[i] < ' ' && !layout) || bytes[i] == 0x7f) {
            fprintf(stream, "\\x%02x", bytes[i]);
        } else if (bytes[i] == 0xc2 &&
                   bytes[i + 1] < 0xa0) { /* U+0080 to U+009F are controls too */
            fprintf(stream, "\\x%02x", bytes[++i]);
        } else {
            fputc(bytes[i], stream);
        }
    }
}

void terminal_print(FILE *stream, const char *text) {
    print_escaped(stream, text, strlen(text), false);
}

void terminal_print_prose(FILE *stream, const char *text, size_t length) {
    print_escaped(stream, text, length, true);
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
