/* Compiles the input as a template, and renders it. */
#include "harness.h"

#include "base/json.h"
#include "jinja/jinja.h"

/* Small, so that running out is tested too. */
#define WORKING_BYTES (2 * MIB)

static const Value *variables(void) {
    static Ledger ledger = {.limit = SIZE_HUGE};
    static Arena arena = {.ledger = &ledger};
    static const Value *root;
    if (root == NULL) {
        const TextView text = read_fixture("variables.json");
        EXPECT(json_parse(&arena, "variables", text.data, text.length, &root, NULL) == SNUG_OK);
    }
    return root;
}

void fuzz_jinja(TextView input) {
    Ledger ledger;
    ledger_init(&ledger, WORKING_BYTES);
    JinjaTemplate *compiled;
    JinjaOutput output = {0};
    snug_error error;
    if (succeeded(jinja_compile(&ledger, input, &compiled, &error),
                  ALLOW(SNUG_BAD_MODEL) | ALLOW(SNUG_NO_FIT), &error) &&
        succeeded(
            jinja_render(compiled, &ledger, &(JinjaInput){*variables(), 1, NULL}, &output, &error),
            ALLOW(SNUG_BAD_USAGE) | ALLOW(SNUG_NO_FIT), &error)) {
        EXPECT(output.text.size == output.marks.size);
        EXPECT(is_valid_text(output.text.data, output.text.size));
    }
    jinja_output_release(&output);
    jinja_free(compiled);
    EXPECT(ledger.used == 0);
}
