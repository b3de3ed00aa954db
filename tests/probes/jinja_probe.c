/* Renders many templates in one process: jinja_probe LIMIT_BYTES < cases.json
 *
 * The input is {"variables": {...}, "templates": ["...", ...]}, and the variables have the mark 1.
 * Each template gives a line "STATUS PEAK_BYTES LENGTH", then that many bytes of its output or its
 * error, and then as many marks. */
#include "base/json.h"
#include "jinja/jinja.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static void print_result(snug_status status, const Ledger *ledger, TextView text,
                         const uint8_t *marks) {
    printf("%d %" PRIu64 " %zu\n", status, atomic_load(&ledger->peak), text.length);
    fwrite(text.data, 1, text.length, stdout);
    for (size_t i = 0; i < text.length; i++) {
        putchar(marks != NULL ? marks[i] : 0);
    }
}

/* Returns whether it gave all of its memory back. */
static bool render(const Value *source, const Value *variables, uint64_t limit) {
    Ledger ledger;
    ledger_init(&ledger, limit);
    snug_error error;
    JinjaTemplate *compiled;
    JinjaOutput output = {0};
    snug_status status =
        jinja_compile(&ledger, (TextView){source->string, source->count}, &compiled, &error);
    if (status == SNUG_OK) {
        status =
            jinja_render(compiled, &ledger, &(JinjaInput){*variables, 1, NULL}, &output, &error);
    }
    print_result(status, &ledger,
                 status == SNUG_OK ? (TextView){output.text.data, output.text.size}
                                   : text_of(error.message),
                 output.marks.data);
    jinja_output_release(&output);
    jinja_free(compiled);
    return atomic_load(&ledger.used) == 0;
}

int main(int argc, char **argv) {
    Ledger ledger;
    ledger_init(&ledger, GIB);
    Buffer input = {.ledger = &ledger};
    char piece[4096];
    for (size_t length; (length = fread(piece, 1, sizeof piece, stdin)) > 0;) {
        (void)buffer_append(&input, piece, length);
    }
    Arena arena = {.ledger = &ledger};
    const Value *cases = NULL;
    bool passed =
        argc == 2 && json_parse(&arena, "input", input.data, input.size, &cases, NULL) == SNUG_OK;
    const Value *templates = value_get(cases, "templates");
    for (uint32_t i = 0; passed && templates != NULL && i < templates->count; i++) {
        passed = render(&templates->items[i], value_get(cases, "variables"),
                        strtoull(argv[1], NULL, 10));
    }
    arena_release(&arena);
    buffer_release(&input);
    return !passed;
}
