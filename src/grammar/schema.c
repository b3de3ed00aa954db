#include "grammar/compiler.h"

#include "base/size.h"

#define MAX_EXPANSION_DEPTH 160

typedef enum TaskKind { TASK_CONSTRAINT, TASK_ALL, TASK_ANY, TASK_ENUM } TaskKind;

/* A list of what remains to be expanded in an alternative. Its links live on the stack. */
typedef struct Task {
    TaskKind kind;
    Constraint constraint; /* unless the kind is TASK_CONSTRAINT, its source is an array */
    uint32_t index;        /* the next item of a TASK_ALL */
    const struct Task *next;
} Task;

static SchemaCompiler *compiler_create(Grammar *grammar, const Value *root, SchemaOptions options,
                                       uint64_t *steps_left, snug_error *error) {
    const Buffer empty = {.ledger = grammar->tables[0].ledger};
    SchemaCompiler *compiler = ledger_alloc(empty.ledger, sizeof *compiler);
    if (compiler == NULL) {
        return NULL;
    }
    compiler->grammar = grammar;
    compiler->root = root;
    compiler->options = options;
    compiler->steps_left = steps_left;
    compiler->error = error;
    compiler->known = compiler->known_items = compiler->automata = empty;
    compiler->shapes = compiler->strings = compiler->words = empty;
    if (grammar->tables[TABLE_NODES].size == 0) { /* the first node is GRAMMAR_NEVER */
        const GrammarNode never = {.height = GRAMMAR_ENDLESS};
        (void)compiler_add_rows(compiler, TABLE_NODES, &never, sizeof never);
    }
    return compiler;
}

static snug_status compiler_free(SchemaCompiler *compiler) {
    const snug_status status = compiler->status;
    Buffer *owned[] = {&compiler->known,  &compiler->known_items, &compiler->automata,
                       &compiler->shapes, &compiler->strings,     &compiler->words};
    for (size_t i = 0; i < COUNT_OF(owned); i++) {
        buffer_release(owned[i]);
    }
    ledger_free(compiler);
    return status;
}

static void expand(SchemaCompiler *compiler, const Task *pending, uint32_t depth);
static bool compile_list(SchemaCompiler *compiler, const ConstraintList *constraints,
                         uint32_t *root);

/* The property that tells the choices of a oneOf apart, in OpenAPI's and pydantic's schemas. */
static const Value *discriminator_of(const Value *schema) {
    const Value *name = value_get(value_get(schema, "discriminator"), "propertyName");
    return value_as_string(name) != NULL ? name : NULL;
}

/* Whether a value may meet both `a` and `b`, found by compiling them into a scratch grammar. */
static bool may_overlap(SchemaCompiler *compiler, const Value *schema, const Value *a,
                        const Value *b) {
    const Value *left = value_get(a, "const"), *right = value_get(b, "const");
    if (left != NULL && right != NULL && !schema_may_equal(left, right)) {
        return false;
    }
    Grammar common;
    grammar_init(&common, compiler->known.ledger);
    SchemaCompiler *trial = compiler_create(&common, compiler->root, (SchemaOptions){0},
                                            compiler->steps_left, compiler->error);
    if (trial == NULL) {
        return compiler_has_memory(compiler, false);
    }
    ConstraintList both = {0};
    trial->seeks_overlap = true;
    compiler_require(trial, &both, schema, CONSTRAINT_KEYWORDS);
    compiler_require(trial, &both, discriminator_of(schema), CONSTRAINT_PROPERTY);
    compiler_require(trial, &both, a, CONSTRAINT_SCHEMA);
    compiler_require(trial, &both, b, CONSTRAINT_SCHEMA);
    uint32_t node;
    const bool overlap = compile_list(trial, &both, &node);
    compiler->status = compiler_free(trial);
    grammar_release(&common);
    return overlap;
}

/* A oneOf is compiled as an anyOf, so this fails if some value meets two of its choices. */
static void check_one_of(SchemaCompiler *compiler, const Value *schema, const Value *choices) {
    const ConstraintList list = {{{schema, CONSTRAINT_SCHEMA}}, 1};
    const uint32_t fresh = compiler->known.size; /* differs from every index interned so far */
    if (compiler_intern(compiler, &list, KNOWN_AS_ONE_OF, fresh) != fresh) {
        return;
    }
    for (uint32_t i = 0; i < choices->count; i++) {
        const Value *b = &choices->items[i];
        for (uint32_t k = 0; k < i && compiler_spend(compiler, 1 + b->count); k++) {
            const Value *a = &choices->items[k];
            if (may_overlap(compiler, schema, a, b)) {
                compiler_fail(
                    compiler,
                    "\"oneOf\" cannot be enforced, as one value may meet both its choices "
                    "%u and %u. Use anyOf, or require a property that tells them apart",
                    k + 1, i + 1);
            }
        }
    }
}

/* Whether a "not" rejects every value. Only a "not" of all values or of none can be enforced. */
static bool negates_all(SchemaCompiler *compiler, const Value *negated) {
    ConstraintList list = {0};
    compiler_require(compiler, &list, negated, CONSTRAINT_SCHEMA);
    if (list.count > 0 && list.items[0].source->kind != VALUE_BOOL) {
        COMPILER_REFUSE(compiler, "\"not\" cannot be enforced while decoding. Leave it out");
    }
    return value_is_true(negated) || (negated->kind == VALUE_OBJECT && negated->count == 0);
}

static void expand_schema(SchemaCompiler *compiler, const Value *schema, const Task *next,
                          uint32_t depth) {
    static const Value null = {.kind = VALUE_NULL};
    Keywords keywords;
    compiler_read(compiler, schema, &keywords);
    /* OpenAPI's "nullable" also allows null. It is ignored in the test for overlap, since two
     * nullable choices of a oneOf are not meant to clash. */
    if (value_is_true(keywords.of[KEY_NULLABLE]) && !compiler->seeks_overlap) {
        expand(compiler, &(Task){.constraint = {&null, CONSTRAINT_CONST}, .next = next}, depth + 1);
    }
    const Value *negated = keywords.of[KEY_NOT], *one_of = keywords.of[KEY_ONE_OF];
    if ((schema->kind == VALUE_BOOL && !schema->boolean) ||
        (negated != NULL && negates_all(compiler, negated))) {
        return;
    }
    if (one_of != NULL && compiler->options.is_strict) {
        check_one_of(compiler, schema, one_of);
    } else if (one_of != NULL) {
        compiler->options.max_unlisted = 0; /* an extra property could match two choices */
    }
    /* A oneOf's discriminator property is made required, except when testing for overlap. */
    const bool is_tagged = one_of != NULL && !compiler->seeks_overlap;
    Task parts[] = {
        {.constraint = {keywords.own_count > 0 ? schema : NULL, CONSTRAINT_KEYWORDS}},
        {.constraint = {compiler_resolve(compiler, keywords.of[KEY_REF]), CONSTRAINT_SCHEMA}},
        {.kind = TASK_ALL, .constraint.source = keywords.of[KEY_ALL_OF]},
        {.constraint = {keywords.of[KEY_CONST], CONSTRAINT_CONST}},
        {.kind = TASK_ENUM, .constraint.source = keywords.of[KEY_ENUM]},
        {.kind = TASK_ANY, .constraint.source = keywords.of[KEY_ANY_OF]},
        {.kind = TASK_ANY, .constraint.source = one_of},
        {.constraint = {is_tagged ? discriminator_of(schema) : NULL, CONSTRAINT_PROPERTY}},
    };
    for (size_t i = COUNT_OF(parts); i-- > 0;) {
        if (parts[i].constraint.source != NULL) {
            parts[i].next = next;
            next = &parts[i];
        }
    }
    expand(compiler, next, depth + 1);
}

static void expand_plain(SchemaCompiler *compiler, const Task *pending, uint32_t depth) {
    const uint32_t before = compiler->plain.count;
    compiler_require(compiler, &compiler->plain, pending->constraint.source,
                     pending->constraint.kind);
    if (compiler->plain.count > before) {
        compiler->keywords[before] = (Keywords){0};
        if (pending->constraint.kind == CONSTRAINT_KEYWORDS) {
            compiler_read(compiler, pending->constraint.source, &compiler->keywords[before]);
        }
    }
    expand(compiler, pending->next, depth + 1);
    compiler->plain.count = before;
}

static void expand(SchemaCompiler *compiler, const Task *pending, uint32_t depth) {
    if (depth > MAX_EXPANSION_DEPTH) {
        compiler_fail(compiler,
                      "a \"$ref\" leads back to itself for the same value, or allOf, anyOf "
                      "and $ref nest too deeply");
    }
    if (!compiler_spend(compiler, MAX_CONSTRAINTS)) {
        return;
    }
    const Value *source = pending != NULL ? pending->constraint.source : NULL;
    if (pending == NULL) {
        shapes_add_alternative(compiler);
    } else if (pending->kind == TASK_CONSTRAINT && pending->constraint.kind == CONSTRAINT_SCHEMA) {
        expand_schema(compiler, source, pending->next, depth);
    } else if (pending->kind == TASK_CONSTRAINT) {
        expand_plain(compiler, pending, depth);
    } else if (pending->kind == TASK_ALL && pending->index == source->count) {
        expand(compiler, pending->next, depth + 1);
    } else if (pending->kind == TASK_ALL) {
        const Task rest = {TASK_ALL, pending->constraint, pending->index + 1, pending->next};
        expand_schema(compiler, &source->items[pending->index], &rest, depth);
    } else {
        for (uint32_t i = 0; i < source->count && compiler_ok(compiler); i++) {
            const ConstraintKind kind =
                pending->kind == TASK_ANY ? CONSTRAINT_SCHEMA : CONSTRAINT_CONST;
            const Task choice = {.constraint = {&source->items[i], kind}, .next = pending->next};
            expand(compiler, &choice, depth + 1);
        }
    }
}

static void add_word_shape(SchemaCompiler *compiler, ShapeKind kind, Buffer *words) {
    Grammar *grammar = compiler->grammar;
    const uint32_t index = GRAMMAR_ROWS(grammar, TABLE_SHAPES, GrammarShape);
    const GrammarShape shape = {.kind = kind,
                                .words = {GRAMMAR_ROWS(grammar, TABLE_WORDS, GrammarWord),
                                          words->size / sizeof(GrammarWord)}};
    if (words->size > 0 && compiler_add_rows(compiler, TABLE_WORDS, words->data, words->size) &&
        compiler_add_rows(compiler, TABLE_SHAPES, &shape, sizeof shape) &&
        compiler_append(compiler, &compiler->shapes, &index, sizeof index)) {
        grammar_sort_words(grammar, shape.words);
    }
    words->size = 0;
}

/* Counts the shapes of the current node that a matcher may have to track at once. */
static void count_width(SchemaCompiler *compiler) {
    const uint32_t *shapes = compiler->shapes.data;
    uint32_t counts[CLASS_BARE + 1] = {0}, widest = 1;
    for (size_t i = 0; i < compiler->shapes.size / sizeof *shapes; i++) {
        const ValueClass class = shape_class(grammar_shape_at(compiler->grammar, shapes[i]));
        widest = size_max(widest, ++counts[class]);
    }
    compiler->extra_width += widest - 1;
    if (widest > GRAMMAR_MAX_WIDTH && !compiler->seeks_overlap) {
        compiler_fail(compiler,
                      "a value has %u choices of one type, not counting enums; the limit is %d",
                      widest, GRAMMAR_MAX_WIDTH);
    }
}

static void fill_node(SchemaCompiler *compiler, const ConstraintList *list, uint32_t node) {
    Task tasks[MAX_CONSTRAINTS];
    const Task *first = NULL;
    for (uint32_t i = list->count; i-- > 0;) {
        tasks[i] = (Task){.constraint = list->items[i], .next = first};
        first = &tasks[i];
    }
    compiler->shapes.size = 0;
    expand(compiler, first, 0);
    add_word_shape(compiler, SHAPE_STRINGS, &compiler->strings);
    add_word_shape(compiler, SHAPE_WORDS, &compiler->words);
    const TableSpan shapes = {GRAMMAR_ROWS(compiler->grammar, TABLE_LISTS, uint32_t),
                              compiler->shapes.size / sizeof(uint32_t)};
    if (compiler_add_rows(compiler, TABLE_LISTS, compiler->shapes.data, compiler->shapes.size)) {
        grammar_node_at(compiler->grammar, node)->shapes = shapes;
        count_width(compiler);
    }
}

/* Compiles the node for `constraints` and its descendants. Returns whether any value meets it. */
static bool compile_list(SchemaCompiler *compiler, const ConstraintList *constraints,
                         uint32_t *root) {
    *root = compiler_node(compiler, constraints);
    ConstraintList list;
    for (uint32_t cursor = 0, node; compiler_next_node(compiler, &cursor, &list, &node);) {
        fill_node(compiler, &list, node);
    }
    if (!compiler_ok(compiler) || *root == GRAMMAR_NEVER) {
        return false;
    }
    grammar_measure(compiler->grammar, *root);
    return grammar_node_at(compiler->grammar, *root)->height != GRAMMAR_ENDLESS;
}

snug_status schema_compile(Grammar *grammar, const Value *schema, SchemaOptions options,
                           uint64_t *steps_left, uint32_t *node, snug_error *error) {
    static const Value type = {.key = "type", .kind = VALUE_STRING, .count = 6, .string = "object"};
    static const Value object = {.kind = VALUE_OBJECT, .count = 1, .items = &type};
    const Grammar before = *grammar;
    SchemaCompiler *compiler = compiler_create(grammar, schema, options, steps_left, error);
    if (compiler == NULL) {
        return FAIL_MEMORY(grammar->tables[0].ledger, "the schema", error);
    }
    ConstraintList list = {0};
    compiler_require(compiler, &list, schema, CONSTRAINT_SCHEMA);
    compiler_require(compiler, &list, options.is_object ? &object : NULL, CONSTRAINT_SCHEMA);
    const bool is_satisfiable = compile_list(compiler, &list, node);
    if (compiler->has_reference && compiler->has_inner_id) {
        COMPILER_REFUSE(compiler, "\"$id\" below the root changes what $ref means. Leave it out");
    }
    if (!is_satisfiable) {
        compiler_fail(compiler,
                      "no %s meets the schema within %d levels of nesting and %d digits. Look for "
                      "bounds that cross, or a required property that cannot be given",
                      options.is_object ? "object" : "value", GRAMMAR_MAX_DEPTH,
                      DECIMAL_WHOLE_DIGITS);
    }
    /* The extra width is doubled: a recursive schema may reach a choice that is still open. */
    const uint64_t width = size_min(1 + 2 * (uint64_t)compiler->extra_width, GRAMMAR_MAX_WIDTH);
    grammar->width = size_max(grammar->width, width);
    if (!compiler_ok(compiler)) {
        grammar_truncate(grammar, &before);
    }
    return compiler_free(compiler);
}
