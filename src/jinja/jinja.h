/* The Jinja of chat templates, as transformers renders it. A compiled template is read-only, so
 * threads may share it. */
#ifndef SNUG_JINJA_JINJA_H
#define SNUG_JINJA_JINJA_H

#include "base/buffer.h"
#include "base/size.h"
#include "base/utf8.h"
#include "base/value.h"

#define JINJA_MAX_SOURCE_BYTES MIB
#define JINJA_MAX_NESTING 200 /* of the source's brackets and blocks */
#define JINJA_MAX_DEPTH 1000  /* of blocks, expressions, calls and data, while rendering */
#ifndef JINJA_MAX_STEPS
#define JINJA_MAX_STEPS 50000000
#endif
#define JINJA_MAX_TEXT_BYTES (64 * MIB) /* of the output, and of any string */

typedef struct JinjaTemplate JinjaTemplate;

/* Wrong syntax is SNUG_BAD_MODEL. Messages start with the line. */
snug_status jinja_compile(Ledger *ledger, TextView source, JinjaTemplate **compiled,
                          snug_error *error);
/* Accepts NULL. */
void jinja_free(JinjaTemplate *compiled);

/* Every byte of a string has a mark, which follows it through whatever the template does to it. The
 * template's own text has 0. */
typedef struct JinjaInput JinjaInput;
struct JinjaInput {
    Value data;
    uint8_t mark; /* of all its strings and keys */
    /* If not NULL, these stand for the items of `data`. A string's are joined, and those of them
     * that are no strings are written as JSON. */
    const JinjaInput *parts;
};

typedef struct JinjaOutput {
    Buffer text, marks; /* of one length */
    bool hit_limit;     /* it failed for one of the limits above, or for memory */
    uint64_t steps;
} JinjaOutput;

/* `variables` is an object. A template that fails is SNUG_BAD_USAGE. Memory that the template no
 * longer reaches is reused. */
snug_status jinja_render(const JinjaTemplate *compiled, Ledger *ledger, const JinjaInput *variables,
                         JinjaOutput *output, snug_error *error);
void jinja_output_release(JinjaOutput *output);

#endif
