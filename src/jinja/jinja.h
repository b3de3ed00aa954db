/* Renders Jinja chat templates as transformers does. A compiled template is read-only, so threads
 * may share it. */
#ifndef SNUG_JINJA_JINJA_H
#define SNUG_JINJA_JINJA_H

#include "base/buffer.h"
#include "base/size.h"
#include "base/utf8.h"
#include "base/value.h"

#define JINJA_MAX_SOURCE_BYTES MIB
#define JINJA_MAX_NESTING 200 /* the deepest nesting of brackets and blocks in the source */
#define JINJA_MAX_DEPTH 1000  /* the deepest nesting of blocks, calls and data in a render */
#ifndef JINJA_MAX_STEPS
#define JINJA_MAX_STEPS 50000000
#endif
#define JINJA_MAX_TEXT_BYTES (64 * MIB) /* the limit on the output, and on any string */

typedef struct JinjaTemplate JinjaTemplate;

/* A syntax error is SNUG_BAD_MODEL, and its message starts with the line number. */
snug_status jinja_compile(Ledger *ledger, TextView source, JinjaTemplate **compiled,
                          snug_error *error);
/* Accepts NULL. */
void jinja_free(JinjaTemplate *compiled);

/* A variable for a template. Every byte of a string has a mark, which follows it into the output
 * and so tells who wrote it. The template's own text has mark 0. */
typedef struct JinjaInput JinjaInput;
struct JinjaInput {
    Value data;
    uint8_t mark; /* the mark of all strings and keys in `data` */
    /* If not NULL, `data.count` inputs with their own marks, which replace the contents of `data`.
     * If `data` is a string, they are concatenated, with non-strings written as JSON. */
    const JinjaInput *parts;
};

typedef struct JinjaOutput {
    Buffer text, marks; /* `marks` has a byte for each byte of `text` */
    bool hit_limit;     /* rendering failed on one of the limits above, or on memory */
    uint64_t steps;
} JinjaOutput;

/* `variables->data` is an object with a member for each of the template's variables. An error in
 * running the template is SNUG_BAD_USAGE. */
snug_status jinja_render(const JinjaTemplate *compiled, Ledger *ledger, const JinjaInput *variables,
                         JinjaOutput *output, snug_error *error);
void jinja_output_release(JinjaOutput *output);

#endif
