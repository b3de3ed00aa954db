#include "grammar/compiler.h"

#include "base/size.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

/* These are costs in steps of the budget. One step takes about as long as comparing two keys. */
#define STEPS_PER_KEYWORD 16
#define STEPS_PER_BYTE 4

typedef struct KnownList {
    TableSpan items;
    uint32_t as, index;
    uint32_t older; /* 1 + the index of the previous list in the same bucket, or 0 */
} KnownList;

bool compiler_ok(const SchemaCompiler *compiler) {
    return compiler->status == SNUG_OK;
}

void compiler_fail(SchemaCompiler *compiler, const char *format, ...) {
    if (compiler_ok(compiler)) {
        char message[sizeof compiler->error->message];
        va_list arguments;
        va_start(arguments, format);
        (void)vsnprintf(message, sizeof message, format, arguments);
        va_end(arguments);
        compiler->status = FAIL(compiler->error, SNUG_BAD_USAGE, "%s", message);
    }
}

bool compiler_has_memory(SchemaCompiler *compiler, bool allocated) {
    if (!allocated && compiler_ok(compiler)) {
        compiler->status = FAIL_MEMORY(compiler->known.ledger, "the schema", compiler->error);
    }
    return compiler_ok(compiler);
}

bool compiler_spend(SchemaCompiler *compiler, uint64_t steps) {
    *compiler->steps_left = size_sub(*compiler->steps_left, steps);
    if (*compiler->steps_left == 0) {
        compiler_fail(compiler, "the schema is too large, or its choices combine in too many ways. "
                                "Simplify it");
    }
    return compiler_ok(compiler);
}

bool compiler_append(SchemaCompiler *compiler, Buffer *array, const void *data, size_t bytes) {
    return compiler_spend(compiler, bytes * STEPS_PER_BYTE) &&
           compiler_has_memory(compiler, buffer_append(array, data, bytes));
}

bool compiler_add_rows(SchemaCompiler *compiler, GrammarTable table, const void *rows,
                       size_t bytes) {
    return compiler_append(compiler, &compiler->grammar->tables[table], rows, bytes);
}

static bool is_same(Constraint a, Constraint b) {
    return a.source == b.source && a.kind == b.kind;
}

/* Follows schemas that are only a $ref, so that all uses of a definition share one node. Returns
 * NULL for a schema that accepts anything. */
static const Value *skip_aliases(SchemaCompiler *compiler, const Value *schema) {
    for (uint32_t hops = 0; schema != NULL && hops < MAX_CONSTRAINTS; hops++) {
        Keywords keywords;
        compiler_read(compiler, schema, &keywords);
        if ((schema->kind == VALUE_BOOL && !schema->boolean) || keywords.own_count > 0 ||
            keywords.applicator_count > (keywords.of[KEY_REF] != NULL)) {
            break;
        }
        schema = compiler_resolve(compiler, keywords.of[KEY_REF]);
    }
    return schema;
}

void compiler_require(SchemaCompiler *compiler, ConstraintList *list, const Value *source,
                      ConstraintKind kind) {
    const Constraint added = {kind == CONSTRAINT_SCHEMA ? skip_aliases(compiler, source) : source,
                              kind};
    for (uint32_t i = 0; i < list->count; i++) {
        if (is_same(list->items[i], added)) {
            return;
        }
    }
    if (added.source != NULL && list->count == MAX_CONSTRAINTS) {
        compiler_fail(compiler, "more than %d schemas apply to one value. Merge some",
                      MAX_CONSTRAINTS);
    } else if (added.source != NULL) {
        list->items[list->count++] = added;
    }
}

uint32_t compiler_intern(SchemaCompiler *compiler, const ConstraintList *list, uint32_t as,
                         uint32_t fresh) {
    const Constraint *items = compiler->known_items.data;
    uint64_t hash = as;
    for (uint32_t i = 0; i < list->count; i++) {
        hash = (hash + (uintptr_t)list->items[i].source) * UINT64_C(0x9e3779b97f4a7c15);
    }
    uint32_t *bucket = &compiler->buckets[(hash >> 32) % KNOWN_BUCKETS];
    for (uint32_t link = *bucket; link != 0;) {
        const KnownList *known = (const KnownList *)compiler->known.data + link - 1;
        bool equal = known->as == as && known->items.count == list->count;
        for (uint32_t i = 0; equal && i < list->count; i++) {
            equal = is_same(items[known->items.first + i], list->items[i]);
        }
        if (equal) {
            return known->index;
        }
        link = known->older;
    }
    const KnownList added = {
        {compiler->known_items.size / sizeof(Constraint), list->count}, as, fresh, *bucket};
    if (compiler_append(compiler, &compiler->known_items, list->items,
                        list->count * sizeof(Constraint)) &&
        compiler_append(compiler, &compiler->known, &added, sizeof added)) {
        *bucket = compiler->known.size / sizeof added;
    }
    return fresh;
}

uint32_t compiler_node(SchemaCompiler *compiler, const ConstraintList *list) {
    for (uint32_t i = 0; i < list->count; i++) {
        if (list->items[i].kind == CONSTRAINT_SCHEMA && list->items[i].source->kind == VALUE_BOOL) {
            return GRAMMAR_NEVER;
        }
    }
    const uint32_t fresh = GRAMMAR_ROWS(compiler->grammar, TABLE_NODES, GrammarNode);
    const uint32_t node = compiler_intern(compiler, list, KNOWN_AS_NODE, fresh);
    if (node == fresh) {
        const GrammarNode empty = {.height = GRAMMAR_ENDLESS};
        (void)compiler_add_rows(compiler, TABLE_NODES, &empty, sizeof empty);
    }
    return compiler_ok(compiler) ? node : GRAMMAR_NEVER;
}

bool compiler_next_node(const SchemaCompiler *compiler, uint32_t *cursor, ConstraintList *list,
                        uint32_t *node) {
    const Constraint *items = compiler->known_items.data;
    while (compiler_ok(compiler) && *cursor < compiler->known.size / sizeof(KnownList)) {
        const KnownList *known = (const KnownList *)compiler->known.data + (*cursor)++;
        if (known->as == KNOWN_AS_NODE) {
            list->count = known->items.count;
            memcpy(list->items, items + known->items.first, list->count * sizeof(Constraint));
            *node = known->index;
            return true;
        }
    }
    return false;
}

void compiler_add_word(SchemaCompiler *compiler, Buffer *words, TextView text, uint32_t value) {
    Buffer *texts = &compiler->grammar->tables[TABLE_TEXT];
    const GrammarWord word = {{texts->size, text.length}, value};
    if (!utf8_is_valid(text)) {
        compiler_fail(compiler, "the schema has a string that is not valid Unicode");
    }
    if (compiler_append(compiler, texts, text.data, text.length)) {
        (void)compiler_append(compiler, words, &word, sizeof word);
    }
}

void compiler_read(SchemaCompiler *compiler, const Value *schema, Keywords *keywords) {
    keywords_read(schema, keywords);
    const Value *required = keywords->of[KEY_REQUIRED], *type = keywords->of[KEY_TYPE];
    (void)compiler_spend(
        compiler, (1 + (uint64_t)schema->count) * STEPS_PER_KEYWORD +
                      (required != NULL ? required->count : 0) + (type != NULL ? type->count : 0) +
                      (keywords->malformed != NULL ? keywords->malformed->count : 0));
    if (schema->kind != VALUE_OBJECT && schema->kind != VALUE_BOOL) {
        COMPILER_REFUSE(compiler, "a schema must be an object, true or false");
    }
    if (keywords->malformed != NULL) {
        COMPILER_REFUSE(compiler, "the value of \"%s\" is not one that JSON Schema allows there",
                        keywords->malformed->key);
    }
    if (keywords->unsupported != NULL) {
        COMPILER_REFUSE(compiler, "\"%s\" cannot be enforced while decoding. Leave it out",
                        keywords->unsupported->key);
    }
    compiler->has_inner_id |=
        schema != compiler->root && value_as_string(value_get(schema, "$id")) != NULL;
}

const Value *compiler_resolve(SchemaCompiler *compiler, const Value *reference) {
    if (reference == NULL) {
        return NULL;
    }
    uint64_t steps = reference->count;
    const Value *found = schema_follow(compiler->root, value_text(reference), &steps);
    if (found == NULL) {
        COMPILER_REFUSE(compiler,
                        "\"$ref\" points to %.200s, which is not in the schema. Use a pointer such "
                        "as #/$defs/name",
                        reference->string);
    }
    compiler->has_reference = true;
    return compiler_spend(compiler, steps) ? found : NULL;
}
