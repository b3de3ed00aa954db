#include "cli/terminal/terminal.h"

#include "base/utf8.h"
#include "os/interrupt.h"
#include "os/launcher.h"
#include "os/terminal.h"
#include "os/thread.h"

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

void terminal_print_output(FILE *stream, TextView text) {
    if (terminal_is_attached(stream)) {
        terminal_print_prose(stream, text);
    } else {
        fwrite(text.data, 1, text.length, stream);
    }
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

/* Formats `amount` to about three digits, in the largest unit that leaves at least 1. */
static Figure scaled(uint64_t amount, double step, const char *const *units) {
    Figure result;
    double value = (double)amount;
    const char *const *unit = units;
    for (; value >= step && unit[1]; unit++) {
        value /= step;
    }
    const int decimals = unit == units || value >= 99.95 ? 0 : value >= 9.995 ? 1 : 2;
    snprintf(result.text, sizeof result.text, "%.*f%s", decimals, value, *unit);
    return result;
}

Figure figure_bytes(uint64_t bytes) {
    static const char *const units[] = {" B", " KiB", " MiB", " GiB", " TiB", NULL};
    return scaled(bytes, 1024, units);
}

Figure figure_count(uint64_t count) {
    static const char *const units[] = {"", "K", "M", "B", "T", NULL};
    return scaled(count, 1000, units);
}

Figure figure_speed(double tokens_per_second) {
    Figure result;
    if (tokens_per_second > 0 && tokens_per_second < 1) {
        snprintf(result.text, sizeof result.text, "%.1f s a token", 1 / tokens_per_second);
    } else {
        snprintf(result.text, sizeof result.text, "%.1f tokens/s", tokens_per_second);
    }
    return result;
}

/* ---- The progress bar ---- */

#define REDRAW_SECONDS 0.1

enum { BAR_CELLS = 24 };

static void draw(const char *step, uint64_t done, uint64_t total) {
    fputs("\r\033[?7l", stderr); /* turns wrapping off, so a narrow window shows one line */
    if (total > 0) {
        const double share = done < total ? (double)done / (double)total : 1;
        fputc('[', stderr);
        for (int cell = 0; cell < BAR_CELLS; cell++) {
            fputc(cell < (int)(share * BAR_CELLS) ? '#' : '.', stderr);
        }
        fprintf(stderr, "] %3d%% ", (int)(100 * share));
    }
    terminal_print(stderr, step);
    fputs("\033[K\033[?7h", stderr);
    fflush(stderr);
}

bool progress_update(void *user, const char *step, uint64_t done, uint64_t total) {
    ProgressBar *bar = user;
    const double now = os_seconds();
    if (bar && now >= bar->next_draw) {
        if (bar->next_draw > 0 && terminal_is_interactive(stderr)) {
            draw(step, done, total);
            bar->visible = true;
        }
        bar->next_draw = now + REDRAW_SECONDS;
    }
    return !os_interrupt_signal();
}

const snug_progress progress_silent = {progress_update, NULL};

void progress_clear(ProgressBar *bar) {
    if (bar->visible) {
        fputs("\r\033[K", stderr);
        fflush(stderr);
    }
    *bar = (ProgressBar){0};
}
