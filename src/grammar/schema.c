#include "grammar/compiler.h"

#include "base/size.h"

#include <string.h>

#define MAX_EXPANSION_DEPTH 160

typedef enum task_kind { TASK_DEMAND, TASK_ALL, TASK_ANY, TASK_ENUM } task_kind;

/* What is left to spell out of an alternative. These live on the stack. */
typedef struct task {
    task_kind kind;
    demand wanted;  /* for the kinds with a list, its source is that list */
    uint32_t index; /* of the next item in a TASK_ALL */
    const struct task *next;
} task;

static compiler *compiler_create(grammar *rules, const value *root, schema_options options,
                                 uint64_t *steps_left, snug_error *error) {
    const buffer empty = {.book = rules->tables[0].book};
    compiler *work = ledger_alloc(empty.book, sizeof *work);
    if (work == NULL) {
        return NULL;
    }
    work->rules = rules;
    work->root = root;
    work->options = options;
    work->steps_left = steps_left;
    work->error = error;
    work->known = work->known_demands = work->automata = work->checked = empty;
    work->shapes = work->strings = work->words = empty;
    if (GRAMMAR_ROWS(rules, TABLE_NODES, grammar_node) == GRAMMAR_NEVER) {
        const grammar_node never = {.height = GRAMMAR_ENDLESS};
        (void)compiler_append(work, &rules->tables[TABLE_NODES], &never, sizeof never);
    }
    return work;
}

static snug_status compiler_free(compiler *work) {
    const snug_status status = work->status;
    buffer *owned[] = {&work->known,  &work->known_demands, &work->automata, &work->checked,
                       &work->shapes, &work->strings,       &work->words};
    for (size_t i = 0; i < COUNT_OF(owned); i++) {
        buffer_release(owned[i]);
    }
    ledger_free(work);
    return status;
}

static void expand(compiler *work, const task *pending, uint32_t depth);
static void fill_nodes(compiler *work, uint32_t first_node);

/* The property that tells the choices of a oneOf apart, in OpenAPI's and pydantic's schemas. */
static const value *discriminator_of(const value *schema) {
    const value *name = value_get(value_get(schema, "discriminator"), "propertyName");
    return value_as_string(name) != NULL ? name : NULL;
}

static bool are_distinct_constants(const value *a, const value *b) {
    const value *left = value_get(a, "const"), *right = value_get(b, "const");
    return left != NULL && right != NULL && !schema_may_equal(left, right);
}

/* Compiles what two choices have in common, apart from the real grammar. */
static bool may_overlap(compiler *work, const value *schema, const value *a, const value *b) {
    grammar common;
    grammar_init(&common, work->known.book);
    compiler *trial =
        compiler_create(&common, work->root, (schema_options){0}, work->steps_left, work->error);
    bool overlap = false;
    if (compiler_has_memory(work, trial != NULL) && trial != NULL) {
        demand_list both = {0};
        trial->seeks_overlap = true;
        compiler_demand(trial, &both, schema, DEMAND_OWN_KEYWORDS);
        compiler_demand(trial, &both, discriminator_of(schema), DEMAND_PROPERTY);
        compiler_demand(trial, &both, a, DEMAND_SCHEMA);
        compiler_demand(trial, &both, b, DEMAND_SCHEMA);
        const uint32_t node = compiler_node(trial, &both);
        fill_nodes(trial, node);
        overlap =
            compiler_is_well(trial) && grammar_node_at(&common, node)->height != GRAMMAR_ENDLESS;
        work->status = trial->status;
    }
    if (trial != NULL) {
        (void)compiler_free(trial);
    }
    grammar_release(&common);
    return overlap;
}

/* Where no value meets two of its choices, a oneOf is an anyOf. */
static void check_one_of(compiler *work, const value *schema, const value *choices) {
    const uintptr_t address = (uintptr_t)schema, *checked = work->checked.data;
    (void)compiler_spend(work, work->checked.size / sizeof address);
    for (size_t i = 0; i < work->checked.size / sizeof address; i++) {
        if (checked[i] == address) {
            return;
        }
    }
    (void)compiler_append(work, &work->checked, &address, sizeof address);
    for (uint32_t i = 0; i < choices->count; i++) {
        const value *b = &choices->items[i];
        for (uint32_t k = 0; k < i && compiler_spend(work, 1 + b->count); k++) {
            const value *a = &choices->items[k];
            if (!are_distinct_constants(a, b) && may_overlap(work, schema, a, b)) {
                compiler_fail(
                    work,
                    "\"oneOf\" cannot be enforced, as one value may meet both its choices "
                    "%u and %u. Use anyOf, or require a property that tells them apart",
                    k + 1, i + 1);
            }
        }
    }
}

/* Only a "not" of everything or of nothing can be enforced. */
static bool negates_all(compiler *work, const value *negated) {
    demand_list list = {0};
    compiler_demand(work, &list, negated, DEMAND_SCHEMA);
    if (list.count > 0 && list.items[0].source->kind != VALUE_BOOL) {
        COMPILER_REFUSE(work, "\"not\" cannot be enforced while decoding. Leave it out");
    }
    return negated != NULL &&
           (value_is_true(negated) || (negated->kind == VALUE_OBJECT && negated->count == 0));
}

static void expand_schema(compiler *work, const value *schema, const task *next, uint32_t depth) {
    static const value null = {.kind = VALUE_NULL};
    keywords found;
    compiler_read(work, schema, &found);
    /* OpenAPI's "nullable" adds null to whatever else the schema says. Two choices of a oneOf that
     * both have it are not meant to clash. */
    if (value_is_true(found.of[KEY_NULLABLE]) && !work->seeks_overlap) {
        expand(work, &(task){.wanted = {&null, DEMAND_CONSTANT}, .next = next}, depth + 1);
    }
    const value *negated = found.of[KEY_NOT], *one_of = found.of[KEY_ONE_OF];
    if ((schema->kind == VALUE_BOOL && !schema->boolean) ||
        (negated != NULL && negates_all(work, negated))) {
        return;
    }
    if (one_of != NULL && work->options.is_strict) {
        check_one_of(work, schema, one_of);
    } else if (one_of != NULL) {
        work->options.max_unlisted = 0; /* since one could make a value meet two choices */
    }
    /* A trial must not demand a discriminator that the schema itself leaves optional. */
    const bool is_tagged = one_of != NULL && !work->seeks_overlap;
    task parts[] = {
        {.wanted = {found.own_count > 0 ? schema : NULL, DEMAND_OWN_KEYWORDS}},
        {.wanted = {compiler_resolve(work, found.of[KEY_REF]), DEMAND_SCHEMA}},
        {.kind = TASK_ALL, .wanted.source = found.of[KEY_ALL_OF]},
        {.wanted = {found.of[KEY_CONST], DEMAND_CONSTANT}},
        {.kind = TASK_ENUM, .wanted.source = found.of[KEY_ENUM]},
        {.kind = TASK_ANY, .wanted.source = found.of[KEY_ANY_OF]},
        {.kind = TASK_ANY, .wanted.source = one_of},
        {.wanted = {is_tagged ? discriminator_of(schema) : NULL, DEMAND_PROPERTY}},
    };
    for (size_t i = COUNT_OF(parts); i-- > 0;) {
        if (parts[i].wanted.source != NULL) {
            parts[i].next = next;
            next = &parts[i];
        }
    }
    expand(work, next, depth + 1);
}

static void expand_plain(compiler *work, const task *pending, uint32_t depth) {
    const uint32_t before = work->plain.count;
    compiler_demand(work, &work->plain, pending->wanted.source, pending->wanted.kind);
    if (work->plain.count > before) {
        work->said[before] = (keywords){0};
        if (pending->wanted.kind == DEMAND_OWN_KEYWORDS) {
            compiler_read(work, pending->wanted.source, &work->said[before]);
        }
    }
    expand(work, pending->next, depth + 1);
    work->plain.count = before;
}

static void expand(compiler *work, const task *pending, uint32_t depth) {
    if (depth > MAX_EXPANSION_DEPTH) {
        compiler_fail(work, "a \"$ref\" leads back to itself for the same value, or allOf, anyOf "
                            "and $ref nest too deeply");
    }
    if (!compiler_spend(work, MAX_DEMANDS)) {
        return;
    }
    const value *source = pending != NULL ? pending->wanted.source : NULL;
    if (pending == NULL) {
        shapes_add_alternative(work);
    } else if (pending->kind == TASK_DEMAND && pending->wanted.kind == DEMAND_SCHEMA) {
        expand_schema(work, source, pending->next, depth);
    } else if (pending->kind == TASK_DEMAND) {
        expand_plain(work, pending, depth);
    } else if (pending->kind == TASK_ALL && pending->index == source->count) {
        expand(work, pending->next, depth + 1);
    } else if (pending->kind == TASK_ALL) {
        const task rest = {TASK_ALL, pending->wanted, pending->index + 1, pending->next};
        expand_schema(work, &source->items[pending->index], &rest, depth);
    } else {
        for (uint32_t i = 0; i < source->count && compiler_is_well(work); i++) {
            const demand_kind kind = pending->kind == TASK_ANY ? DEMAND_SCHEMA : DEMAND_CONSTANT;
            const task choice = {.wanted = {&source->items[i], kind}, .next = pending->next};
            expand(work, &choice, depth + 1);
        }
    }
}

static void add_word_shape(compiler *work, shape_kind kind, buffer *words) {
    grammar *rules = work->rules;
    const uint32_t index = GRAMMAR_ROWS(rules, TABLE_SHAPES, grammar_shape);
    const grammar_shape shape = {.kind = kind,
                                 .words = {GRAMMAR_ROWS(rules, TABLE_WORDS, grammar_word),
                                           words->size / sizeof(grammar_word)}};
    if (words->size > 0 &&
        compiler_append(work, &rules->tables[TABLE_WORDS], words->data, words->size) &&
        compiler_append(work, &rules->tables[TABLE_SHAPES], &shape, sizeof shape) &&
        compiler_append(work, &work->shapes, &index, sizeof index)) {
        grammar_sort_words(rules, shape.words);
    }
    words->size = 0;
}

static void count_width(compiler *work, table_span shapes) {
    uint32_t counts[CLASS_BARE + 1] = {0}, widest = 1;
    for (uint32_t i = shapes.first; i < shapes.first + shapes.count; i++) {
        const grammar_shape *shape = grammar_shape_at(work->rules, grammar_listed(work->rules, i));
        widest = size_max(widest, ++counts[shape_class(shape)]);
    }
    work->extra_width += widest - 1;
    if (widest > GRAMMAR_MAX_WIDTH && !work->seeks_overlap) {
        compiler_fail(work,
                      "a value has %u choices of one type, not counting enums; the limit is %d",
                      widest, GRAMMAR_MAX_WIDTH);
    }
}

static void fill_node(compiler *work, const demand_list *list, uint32_t node) {
    task tasks[MAX_DEMANDS];
    const task *first = NULL;
    for (uint32_t i = list->count; i-- > 0;) {
        tasks[i] = (task){.wanted = list->items[i], .next = first};
        first = &tasks[i];
    }
    work->shapes.size = 0;
    expand(work, first, 0);
    add_word_shape(work, SHAPE_STRINGS, &work->strings);
    add_word_shape(work, SHAPE_WORDS, &work->words);
    const table_span shapes = {GRAMMAR_ROWS(work->rules, TABLE_LISTS, uint32_t),
                               work->shapes.size / sizeof(uint32_t)};
    if (compiler_append(work, &work->rules->tables[TABLE_LISTS], work->shapes.data,
                        work->shapes.size)) {
        grammar_node_at(work->rules, node)->shapes = shapes;
        count_width(work, shapes);
    }
}

static void fill_nodes(compiler *work, uint32_t first_node) {
    demand_list list;
    for (uint32_t cursor = 0, node; compiler_next_node(work, &cursor, &list, &node);) {
        fill_node(work, &list, node);
    }
    if (compiler_is_well(work) && first_node != GRAMMAR_NEVER) {
        grammar_measure(work->rules, first_node);
    }
}

snug_status schema_compile(grammar *rules, const value *schema, schema_options options,
                           uint64_t *steps_left, uint32_t *node, snug_error *error) {
    static const value type = {.key = "type", .kind = VALUE_STRING, .count = 6, .string = "object"};
    static const value object = {.kind = VALUE_OBJECT, .count = 1, .items = &type};
    const grammar before = *rules;
    compiler *work = compiler_create(rules, schema, options, steps_left, error);
    if (work == NULL) {
        return FAIL_MEMORY(rules->tables[0].book, "the schema", error);
    }
    demand_list list = {0};
    compiler_demand(work, &list, schema, DEMAND_SCHEMA);
    compiler_demand(work, &list, options.is_object ? &object : NULL, DEMAND_SCHEMA);
    *node = compiler_node(work, &list);
    fill_nodes(work, *node);
    if (work->has_reference && work->has_inner_id) {
        COMPILER_REFUSE(work, "\"$id\" below the root changes what $ref means. Leave it out");
    }
    if (compiler_is_well(work) && grammar_node_at(rules, *node)->height == GRAMMAR_ENDLESS) {
        compiler_fail(work,
                      "no %s meets the schema within %d levels of nesting and %d digits. Look for "
                      "bounds that cross, or a required property that cannot be given",
                      options.is_object ? "object" : "value", GRAMMAR_MAX_DEPTH,
                      DECIMAL_WHOLE_DIGITS);
    }
    /* Twice, as recursion may come to a choice again while it is still open. */
    const uint64_t width = size_min(1 + 2 * (uint64_t)work->extra_width, GRAMMAR_MAX_WIDTH);
    rules->width = size_max(rules->width, width);
    if (!compiler_is_well(work)) {
        grammar_truncate(rules, &before);
    }
    return compiler_free(work);
}
