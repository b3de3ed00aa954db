/* Merges the plain demands of one alternative into a shape for each type that they allow. */
#include "base/size.h"
#include "grammar/automaton.h"
#include "grammar/compiler.h"

#include <math.h>

#define STEPS_A_NUMBER 1500 /* for finding its shortest spelling */
#define MEASURING_PASSES 4  /* about as many as grammar_measure takes */

void shapes_merge_lengths(SchemaCompiler *compiler, Keyword least, Keyword most,
                          GrammarShape *shape) {
    shape->max = GRAMMAR_ENDLESS;
    for (uint32_t i = 0; i < compiler->plain.count; i++) {
        double count;
        if (value_as_real(compiler->said[i].of[least], &count)) {
            shape->min = size_max(shape->min, (uint64_t)fmin(count, GRAMMAR_ENDLESS));
        }
        if (value_as_real(compiler->said[i].of[most], &count)) {
            shape->max = size_min(shape->max, (uint64_t)fmin(count, GRAMMAR_ENDLESS));
        }
    }
}

static void merge_bound(NumberRange *range, const Value *bound, const Value *exclusive,
                        bool is_upper) {
    if (bound != NULL) {
        number_range_bound(range, bound, is_upper, value_is_true(exclusive));
    }
    if (exclusive != NULL && exclusive->kind != VALUE_BOOL) {
        number_range_bound(range, exclusive, is_upper, true);
    }
}

static NumberRange merge_range(SchemaCompiler *compiler, unsigned types) {
    NumberRange range = number_range_all((types & TYPE_FRACTION) == 0);
    for (uint32_t i = 0; i < compiler->plain.count; i++) {
        const Value *const *of = compiler->said[i].of;
        merge_bound(&range, of[KEY_MINIMUM], of[KEY_EXCLUSIVE_MINIMUM], false);
        merge_bound(&range, of[KEY_MAXIMUM], of[KEY_EXCLUSIVE_MAXIMUM], true);
        if (of[KEY_MULTIPLE_OF] != NULL && !number_range_step(&range, of[KEY_MULTIPLE_OF])) {
            COMPILER_REFUSE(compiler,
                            "\"multipleOf\" can be enforced only for positive integers below "
                            "2^43 and binary fractions such as 0.25");
        }
        (void)compiler_spend(compiler, range.is_bounded ? STEPS_A_NUMBER : 0);
    }
    return range;
}

/* Older drafts write a tuple as a list in "items". */
static const Value *tuple_of(const SchemaCompiler *compiler, uint32_t index) {
    const Demand wanted = compiler->plain.items[index];
    const Value *items = compiler->said[index].of[KEY_ITEMS];
    if (wanted.kind == DEMAND_CONSTANT) {
        return wanted.source;
    }
    return items != NULL && items->kind == VALUE_ARRAY ? items
                                                       : compiler->said[index].of[KEY_PREFIX_ITEMS];
}

static uint32_t item_node(SchemaCompiler *compiler, uint32_t position) {
    DemandList list = {0};
    for (uint32_t i = 0; i < compiler->plain.count; i++) {
        const Value *tuple = tuple_of(compiler, i), *rest = compiler->said[i].of[KEY_ITEMS];
        const bool is_constant = compiler->plain.items[i].kind == DEMAND_CONSTANT;
        if (tuple != NULL && position < tuple->count) {
            compiler_demand(compiler, &list, &tuple->items[position],
                            is_constant ? DEMAND_CONSTANT : DEMAND_SCHEMA);
        } else if (is_constant) {
            return GRAMMAR_NEVER;
        } else {
            rest =
                rest != NULL && rest == tuple ? compiler->said[i].of[KEY_ADDITIONAL_ITEMS] : rest;
            compiler_demand(compiler, &list, rest, DEMAND_SCHEMA);
        }
    }
    return compiler_node(compiler, &list);
}

static void merge_array(SchemaCompiler *compiler, GrammarShape *shape) {
    shapes_merge_lengths(compiler, KEY_MIN_ITEMS, KEY_MAX_ITEMS, shape);
    TableSpan *prefix = &shape->array.prefix;
    for (uint32_t i = 0; i < compiler->plain.count; i++) {
        const Value *tuple = tuple_of(compiler, i);
        const uint32_t count = tuple != NULL ? tuple->count : 0;
        prefix->count = size_max(prefix->count, count);
        if (compiler->plain.items[i].kind == DEMAND_CONSTANT) {
            shape->min = size_max(shape->min, count);
        }
        if (value_is_true(compiler->said[i].of[KEY_UNIQUE_ITEMS]) && shape->max > 1) {
            COMPILER_REFUSE(compiler,
                            "\"uniqueItems\" cannot be enforced while decoding. Leave it out");
        }
    }
    prefix->first = GRAMMAR_ROWS(compiler->grammar, TABLE_LISTS, uint32_t);
    for (uint32_t i = 0; i < prefix->count && compiler_is_well(compiler); i++) {
        const uint32_t node = item_node(compiler, i);
        (void)compiler_append(compiler, &compiler->grammar->tables[TABLE_LISTS], &node,
                              sizeof node);
    }
    shape->array.rest = item_node(compiler, prefix->count);
}

/* Returns false if no value is left. */
static bool merge(SchemaCompiler *compiler, unsigned types, GrammarShape *shape) {
    if (shape->kind == SHAPE_OBJECT) {
        shapes_merge_object(compiler, shape);
    } else if (shape->kind == SHAPE_ARRAY) {
        merge_array(compiler, shape);
    } else if (shape->kind == SHAPE_TEXT) {
        return shapes_merge_text(compiler, !compiler->seeks_overlap, shape);
    } else {
        const NumberRange range = merge_range(compiler, types);
        shape->range = GRAMMAR_ROWS(compiler->grammar, TABLE_RANGES, NumberRange);
        return !number_range_is_empty(&range) &&
               compiler_append(compiler, &compiler->grammar->tables[TABLE_RANGES], &range,
                               sizeof range);
    }
    return true;
}

static void add_shape(SchemaCompiler *compiler, ShapeKind kind, unsigned types) {
    Grammar *grammar = compiler->grammar;
    const uint32_t fresh = GRAMMAR_ROWS(grammar, TABLE_SHAPES, GrammarShape);
    const uint32_t index = compiler_intern(compiler, &compiler->plain, kind, fresh);
    if (index == fresh) {
        GrammarShape shape = {.kind = kind, .height = GRAMMAR_ENDLESS};
        if (!merge(compiler, types, &shape)) {
            shape = (GrammarShape){.kind = SHAPE_WORDS};
        }
        (void)compiler_append(compiler, &grammar->tables[TABLE_SHAPES], &shape, sizeof shape);
    }
    const uint32_t *listed = compiler->shapes.data, count = compiler->shapes.size / sizeof *listed;
    if (!compiler_spend(compiler, count) || grammar_shape_at(grammar, index)->kind != kind) {
        return;
    }
    for (uint32_t i = 0; i < count; i++) {
        if (listed[i] == index) {
            return;
        }
    }
    const GrammarShape *shape = grammar_shape_at(grammar, index);
    const uint64_t children = kind == SHAPE_ARRAY ? shape->array.prefix.count : shape->words.count;
    (void)compiler_spend(compiler, children * MEASURING_PASSES);
    (void)compiler_append(compiler, &compiler->shapes, &index, sizeof index);
}

static void add_string(SchemaCompiler *compiler, TextView text) {
    GrammarShape shape = {.kind = SHAPE_TEXT};
    bool fits = shapes_merge_text(compiler, false, &shape) && compiler_spend(compiler, text.length);
    uint32_t state = 0, length = 0;
    for (size_t at = 0; fits && at < text.length; length++) {
        const Utf8Char next = utf8_read(text.data + at, text.length - at);
        const uint32_t code = next.code < 0 ? 0xfffd : next.code;
        fits = automaton_step(compiler->grammar, &shape, &state, length, (CodeRange){code, code});
        at += next.length;
    }
    if (fits && automaton_accepts(compiler->grammar, &shape, state, length)) {
        compiler_add_word(compiler, &compiler->strings, text, 0);
    }
}

static void add_number(SchemaCompiler *compiler, const Value *number, unsigned types) {
    const NumberRange range = merge_range(compiler, types);
    char text[DECIMAL_TEXT_BYTES];
    if (number->kind == VALUE_REAL && !isfinite(number->real)) {
        compiler_fail(compiler, "the schema has a number that is not finite");
    } else if (compiler_spend(compiler, number->kind == VALUE_REAL ? STEPS_A_NUMBER : 0) &&
               number_range_holds(&range, number)) {
        compiler_add_word(compiler, &compiler->words, (TextView){text, number_spell(number, text)},
                          0);
    }
}

static unsigned type_of(const Value *constant) {
    static const unsigned types[] = {
        [VALUE_NULL] = TYPE_NULL,       [VALUE_BOOL] = TYPE_BOOLEAN,
        [VALUE_INTEGER] = TYPE_INTEGER, [VALUE_REAL] = TYPE_INTEGER | TYPE_FRACTION,
        [VALUE_STRING] = TYPE_STRING,   [VALUE_ARRAY] = TYPE_ARRAY,
        [VALUE_OBJECT] = TYPE_OBJECT,   [VALUE_STORED_ARRAY] = 0};
    return types[constant->kind];
}

static unsigned merge_types(const SchemaCompiler *compiler, const Value **constant) {
    unsigned types = TYPE_ANY;
    bool has_properties = false;
    for (uint32_t i = 0; i < compiler->plain.count; i++) {
        const Demand wanted = compiler->plain.items[i];
        const Value *type = compiler->said[i].of[KEY_TYPE];
        types &= type != NULL ? keywords_types(type) : TYPE_ANY;
        has_properties = has_properties || compiler->said[i].of[KEY_PROPERTIES] != NULL;
        if (wanted.kind == DEMAND_CONSTANT) {
            const bool agrees = *constant == NULL || schema_may_equal(*constant, wanted.source);
            types &= agrees ? type_of(wanted.source) : 0;
            *constant = wanted.source;
        }
    }
    /* Whoever lists properties and forgets the type means an object. */
    return types == TYPE_ANY && has_properties && !compiler->seeks_overlap ? TYPE_OBJECT : types;
}

void shapes_add_alternative(SchemaCompiler *compiler) {
    const Value *constant = NULL;
    const unsigned types = merge_types(compiler, &constant);
    if ((types & TYPE_NULL) != 0) {
        compiler_add_word(compiler, &compiler->words, TEXT_LITERAL("null"), 0);
    }
    for (int truth = 0; truth <= 1 && (types & TYPE_BOOLEAN) != 0; truth++) {
        if (constant == NULL || constant->boolean == truth) {
            compiler_add_word(compiler, &compiler->words, text_of(truth ? "true" : "false"), 0);
        }
    }
    if ((types & TYPE_INTEGER) != 0) {
        constant != NULL ? add_number(compiler, constant, types)
                         : add_shape(compiler, SHAPE_NUMBER, types);
    }
    if ((types & TYPE_STRING) != 0) {
        constant != NULL ? add_string(compiler, schema_text(constant))
                         : add_shape(compiler, SHAPE_TEXT, types);
    }
    if ((types & TYPE_ARRAY) != 0) {
        add_shape(compiler, SHAPE_ARRAY, types);
    }
    if ((types & TYPE_OBJECT) != 0) {
        add_shape(compiler, SHAPE_OBJECT, types);
    }
}
