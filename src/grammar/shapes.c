/* Merges the plain constraints of one alternative into a shape for each type that they allow. */
#include <math.h>

#include "base/size.h"
#include "grammar/automaton.h"
#include "grammar/compiler.h"

/* Narrows the shape's `min` and `max` by a pair of keywords, such as minLength and maxLength. */
static void merge_lengths(SchemaCompiler *compiler, Keyword min_key, Keyword max_key,
                          GrammarShape *shape) {
    shape->max = GRAMMAR_ENDLESS;
    for (uint32_t i = 0; i < compiler->plain.count; i++) {
        double count;
        if (value_as_real(compiler->keywords[i].of[min_key], &count)) {
            shape->min = size_max(shape->min, (uint64_t)fmin(count, GRAMMAR_ENDLESS));
        }
        if (value_as_real(compiler->keywords[i].of[max_key], &count)) {
            shape->max = size_min(shape->max, (uint64_t)fmin(count, GRAMMAR_ENDLESS));
        }
    }
}

#define MAX_PATTERNS 8

typedef struct PatternSet {
    TextView sources[MAX_PATTERNS];
    uint32_t count, min;
    TextAutomaton built;
} PatternSet;

static void add_pattern(SchemaCompiler *compiler, PatternSet *set, TextView source) {
    if (set->count == MAX_PATTERNS) {
        compiler_fail(compiler, "more than %d patterns apply to one string", MAX_PATTERNS);
    } else {
        set->sources[set->count++] = source;
    }
}

static const PatternSet *find_built(SchemaCompiler *compiler, const PatternSet *set) {
    const PatternSet *sets = compiler->automata.data;
    (void)compiler_spend(compiler, compiler->automata.size / sizeof *sets);
    for (size_t i = 0; i < compiler->automata.size / sizeof *sets; i++) {
        bool equal = sets[i].count == set->count && sets[i].min == set->min;
        for (uint32_t k = 0; equal && k < set->count; k++) {
            equal = compiler_spend(compiler, 1 + set->sources[k].length / 64) &&
                    text_equals(sets[i].sources[k], set->sources[k]);
        }
        if (equal) {
            return &sets[i];
        }
    }
    return NULL;
}

/* Gives `shape` the automaton for `set`, and returns whether any string can match. */
static bool attach_automaton(SchemaCompiler *compiler, PatternSet *set, GrammarShape *shape) {
    const PatternSet *known = find_built(compiler, set);
    shape->text = known != NULL ? known->built : (TextAutomaton){0};
    if (known == NULL && set->count > 0 && compiler_ok(compiler)) {
        const char *reason = NULL;
        const snug_status status = automaton_build(compiler->grammar, set->sources, set->count,
                                                   shape, compiler->steps_left, &reason);
        if (compiler_has_memory(compiler, status != SNUG_NO_FIT) && status != SNUG_OK) {
            COMPILER_REFUSE(compiler, "the \"pattern\" %.200s cannot be enforced: %s",
                            set->sources[0].data, reason);
        }
        set->built = shape->text;
        (void)compiler_append(compiler, &compiler->automata, set, sizeof *set);
    }
    return compiler_ok(compiler) && automaton_may_finish(compiler->grammar, shape, 0, 0);
}

static bool merge_text(SchemaCompiler *compiler, bool with_formats, GrammarShape *shape) {
    merge_lengths(compiler, KEY_MIN_LENGTH, KEY_MAX_LENGTH, shape);
    PatternSet set = {.min = shape->min};
    for (uint32_t i = 0; i < compiler->plain.count; i++) {
        const Value *pattern = compiler->keywords[i].of[KEY_PATTERN];
        if (pattern != NULL) {
            add_pattern(compiler, &set, value_text(pattern));
        } else if (compiler->plain.items[i].kind == CONSTRAINT_KEY_PATTERN) {
            add_pattern(compiler, &set, text_of(compiler->plain.items[i].source->key));
        }
    }
    const uint32_t patterns = set.count;
    for (uint32_t i = 0; with_formats && i < compiler->plain.count; i++) {
        const Value *name = compiler->keywords[i].of[KEY_FORMAT];
        const char *pattern = format_pattern(name);
        if (pattern != NULL && *pattern == '\0') {
            COMPILER_REFUSE(compiler,
                            "the \"format\" %s cannot be enforced while decoding. Leave it out",
                            name->string);
        } else if (pattern != NULL) {
            add_pattern(compiler, &set, text_of(pattern));
        }
    }
    if (attach_automaton(compiler, &set, shape)) {
        return true;
    }
    /* If no string meets both the pattern and the format, the format is dropped: the zod library
     * states its own meaning of a format as a pattern, such as a time without a zone. */
    const bool has_both = patterns > 0 && set.count > patterns;
    set.count = patterns;
    return has_both && attach_automaton(compiler, &set, shape);
}

#define MAX_PROPERTIES 2048

static const Value string_type = {
    .key = "type", .kind = VALUE_STRING, .count = 6, .string = "string"};
static const Value any_string = {.kind = VALUE_OBJECT, .count = 1, .items = &string_type};

/* The object of properties that a constraint lists, as schemas or as constants. */
static const Value *listed_by(const SchemaCompiler *compiler, uint32_t index) {
    const Constraint constraint = compiler->plain.items[index];
    return constraint.kind == CONSTRAINT_CONST ? constraint.source
                                               : compiler->keywords[index].of[KEY_PROPERTIES];
}

static const Value *patterns_of(const SchemaCompiler *compiler, uint32_t index) {
    const Value *patterns = compiler->keywords[index].of[KEY_PATTERN_PROPERTIES];
    return patterns != NULL && patterns->count > 0 ? patterns : NULL;
}

/* The node for the value of property `*name`, or for unlisted properties if `name` is NULL. */
static uint32_t member_node(SchemaCompiler *compiler, const TextView *name) {
    ConstraintList list = {0};
    for (uint32_t i = 0; i < compiler->plain.count; i++) {
        const Value *listed = listed_by(compiler, i), *patterns = patterns_of(compiler, i);
        const Value *member = name != NULL ? schema_member(listed, *name) : NULL;
        const bool is_constant = compiler->plain.items[i].kind == CONSTRAINT_CONST;
        (void)compiler_spend(compiler, listed != NULL ? listed->count : 0);
        if (member != NULL) {
            compiler_require(compiler, &list, member,
                             is_constant ? CONSTRAINT_CONST : CONSTRAINT_SCHEMA);
        } else if (is_constant) {
            return GRAMMAR_NEVER;
        } else if (patterns == NULL) {
            compiler_require(compiler, &list, compiler->keywords[i].of[KEY_ADDITIONAL_PROPERTIES],
                             CONSTRAINT_SCHEMA);
        } else if (name == NULL && patterns->count == 1) {
            compiler_require(compiler, &list, &patterns->items[0], CONSTRAINT_SCHEMA);
        }
    }
    return compiler_node(compiler, &list);
}

static void add_property(SchemaCompiler *compiler, GrammarShape *shape, TextView name,
                         bool is_required) {
    Grammar *grammar = compiler->grammar;
    if (!compiler_spend(compiler, shape->words.count)) {
        return;
    }
    for (uint32_t i = 0; i < shape->words.count; i++) {
        if (text_equals(grammar_word_text(grammar, shape->words.first + i), name)) {
            grammar_property_of(grammar, shape, i)->is_required |= is_required;
            return;
        }
    }
    if (shape->words.count == MAX_PROPERTIES) {
        compiler_fail(compiler, "an object has more than %d properties", MAX_PROPERTIES);
    }
    const GrammarProperty added = {member_node(compiler, &name), 0, is_required};
    compiler_add_word(compiler, &grammar->tables[TABLE_WORDS], name, shape->words.count);
    shape->words.count += compiler_add_rows(compiler, TABLE_PROPERTIES, &added, sizeof added);
}

static void add_properties(SchemaCompiler *compiler, GrammarShape *shape) {
    for (uint32_t i = 0; i < compiler->plain.count; i++) {
        const Value *listed = listed_by(compiler, i);
        for (uint32_t k = 0; listed != NULL && k < listed->count; k++) {
            add_property(compiler, shape, text_of(listed->items[k].key),
                         compiler->plain.items[i].kind == CONSTRAINT_CONST);
        }
    }
    for (uint32_t i = 0; i < compiler->plain.count; i++) {
        const Value *required = compiler->keywords[i].of[KEY_REQUIRED];
        for (uint32_t k = 0; required != NULL && k < required->count; k++) {
            add_property(compiler, shape, value_text(&required->items[k]), true);
        }
        if (compiler->plain.items[i].kind == CONSTRAINT_PROPERTY) {
            add_property(compiler, shape, value_text(compiler->plain.items[i].source), true);
        }
    }
}

/* Whether a "propertyNames" schema is simple, and surely accepts every listed property. */
static bool takes_names(SchemaCompiler *compiler, const Value *schema, const GrammarShape *shape) {
    Keywords keywords;
    compiler_read(compiler, schema, &keywords);
    const Value *choices = keywords.of[KEY_ENUM], *type = keywords.of[KEY_TYPE];
    bool takes = schema->kind == VALUE_OBJECT && keywords.own_count == (type != NULL) &&
                 (type == NULL || (keywords_types(type) & TYPE_STRING) != 0) &&
                 keywords.applicator_count == (choices != NULL);
    /* An enum must consist of exactly the listed names, since no other name will be generated. */
    takes = takes && (choices == NULL || choices->count == shape->words.count);
    for (uint32_t i = 0; takes && choices != NULL && i < shape->words.count; i++) {
        const TextView name = grammar_word_text(compiler->grammar, shape->words.first + i);
        takes = false;
        for (uint32_t k = 0; !takes && k < choices->count && compiler_spend(compiler, 1); k++) {
            takes = choices->items[k].kind == VALUE_STRING &&
                    text_equals(value_text(&choices->items[k]), name);
        }
    }
    return takes;
}

static void add_others(SchemaCompiler *compiler, GrammarShape *shape) {
    const bool has_names = shape->words.count > 0;
    bool lists = false, allows_others = false, is_closed = false;
    ConstraintList names = {0};
    compiler_require(compiler, &names, &any_string, CONSTRAINT_SCHEMA);
    for (uint32_t i = 0; i < compiler->plain.count; i++) {
        const Value *const *of = compiler->keywords[i].of;
        const Value *patterns = patterns_of(compiler, i), *naming = of[KEY_PROPERTY_NAMES];
        lists = lists || (of[KEY_PROPERTIES] != NULL && of[KEY_PROPERTIES]->count > 0);
        allows_others = allows_others || of[KEY_ADDITIONAL_PROPERTIES] != NULL || patterns != NULL;
        if (patterns != NULL && (has_names || patterns->count > 1)) {
            COMPILER_REFUSE(compiler,
                            "\"patternProperties\" can be enforced only for one pattern, in "
                            "an object without named properties");
        } else if (patterns != NULL) {
            compiler_require(compiler, &names, &patterns->items[0], CONSTRAINT_KEY_PATTERN);
        }
        if (naming == NULL || !has_names) {
            compiler_require(compiler, &names, naming, CONSTRAINT_SCHEMA);
        } else if (takes_names(compiler, naming, shape)) {
            is_closed = is_closed || value_get(naming, "enum") != NULL;
        } else {
            COMPILER_REFUSE(compiler, "\"propertyNames\" can be enforced only in an object without "
                                      "named properties");
        }
    }
    if (lists && !allows_others) {
        shape->object.max_others = shape->object.is_ordered ? 0 : compiler->options.max_unlisted;
        is_closed = is_closed || shape->object.max_others == 0;
    }
    if (!is_closed) {
        shape->object.other_values = member_node(compiler, NULL);
    }
    if (shape->object.other_values != GRAMMAR_NEVER) {
        shape->object.other_names = compiler_node(compiler, &names);
    }
}

static void merge_object(SchemaCompiler *compiler, GrammarShape *shape) {
    Grammar *grammar = compiler->grammar;
    merge_lengths(compiler, KEY_MIN_PROPERTIES, KEY_MAX_PROPERTIES, shape);
    shape->words.first = GRAMMAR_ROWS(grammar, TABLE_WORDS, GrammarWord);
    shape->object.properties = GRAMMAR_ROWS(grammar, TABLE_PROPERTIES, GrammarProperty);
    add_properties(compiler, shape);
    if (!compiler_ok(compiler)) {
        return;
    }
    shape->object.is_ordered =
        compiler->options.is_ordered || shape->words.count > GRAMMAR_MAX_UNORDERED;
    add_others(compiler, shape);
    for (uint32_t i = 0; i < shape->words.count; i++) {
        GrammarProperty *property = grammar_property_of(grammar, shape, i);
        property->required_before = shape->object.required;
        shape->object.required += property->is_required;
    }
    /* Duplicate keys are not detected, so one key written twice could meet a minimum above 1. */
    if (shape->min > size_max(shape->object.required, 1)) {
        COMPILER_REFUSE(compiler, "\"minProperties\" above 1 cannot be enforced. Use \"required\"");
    }
    shape->min = compiler->seeks_overlap ? 0 : size_min(shape->min, 1);
    grammar_sort_words(grammar, shape->words);
}

#define STEPS_PER_NUMBER 1500 /* the cost of finding a number's shortest spelling */
#define MEASURING_PASSES 4    /* roughly how many passes grammar_measure makes */

static void merge_bound(NumberRange *range, const Value *bound, const Value *exclusive,
                        bool is_upper) {
    if (bound != NULL) { /* in draft 4, exclusiveMinimum and exclusiveMaximum are booleans */
        number_range_bound(range, bound, is_upper, value_is_true(exclusive));
    }
    if (exclusive != NULL && exclusive->kind != VALUE_BOOL) {
        number_range_bound(range, exclusive, is_upper, true);
    }
}

static NumberRange merge_range(SchemaCompiler *compiler, unsigned types) {
    NumberRange range = number_range_all((types & TYPE_FRACTION) == 0);
    for (uint32_t i = 0; i < compiler->plain.count; i++) {
        const Value *const *of = compiler->keywords[i].of;
        merge_bound(&range, of[KEY_MINIMUM], of[KEY_EXCLUSIVE_MINIMUM], false);
        merge_bound(&range, of[KEY_MAXIMUM], of[KEY_EXCLUSIVE_MAXIMUM], true);
        if (of[KEY_MULTIPLE_OF] != NULL && !number_range_step(&range, of[KEY_MULTIPLE_OF])) {
            COMPILER_REFUSE(compiler,
                            "\"multipleOf\" can be enforced only for positive integers below "
                            "2^43 and binary fractions such as 0.25");
        }
        (void)compiler_spend(compiler, range.is_bounded ? STEPS_PER_NUMBER : 0);
    }
    return range;
}

/* A tuple's schemas, or a constant array. Old JSON Schema writes a tuple as a list in "items". */
static const Value *tuple_of(const SchemaCompiler *compiler, uint32_t index) {
    const Constraint constraint = compiler->plain.items[index];
    const Value *items = compiler->keywords[index].of[KEY_ITEMS];
    if (constraint.kind == CONSTRAINT_CONST) {
        return constraint.source;
    }
    return items != NULL && items->kind == VALUE_ARRAY
               ? items
               : compiler->keywords[index].of[KEY_PREFIX_ITEMS];
}

static uint32_t item_node(SchemaCompiler *compiler, uint32_t position) {
    ConstraintList list = {0};
    for (uint32_t i = 0; i < compiler->plain.count; i++) {
        const Value *tuple = tuple_of(compiler, i), *rest = compiler->keywords[i].of[KEY_ITEMS];
        const bool is_constant = compiler->plain.items[i].kind == CONSTRAINT_CONST;
        if (tuple != NULL && position < tuple->count) {
            compiler_require(compiler, &list, &tuple->items[position],
                             is_constant ? CONSTRAINT_CONST : CONSTRAINT_SCHEMA);
        } else if (is_constant) {
            return GRAMMAR_NEVER;
        } else {
            rest = rest != NULL && rest == tuple ? compiler->keywords[i].of[KEY_ADDITIONAL_ITEMS]
                                                 : rest;
            compiler_require(compiler, &list, rest, CONSTRAINT_SCHEMA);
        }
    }
    return compiler_node(compiler, &list);
}

static void merge_array(SchemaCompiler *compiler, GrammarShape *shape) {
    merge_lengths(compiler, KEY_MIN_ITEMS, KEY_MAX_ITEMS, shape);
    TableSpan *prefix = &shape->array.prefix;
    for (uint32_t i = 0; i < compiler->plain.count; i++) {
        const Value *tuple = tuple_of(compiler, i);
        const uint32_t count = tuple != NULL ? tuple->count : 0;
        prefix->count = size_max(prefix->count, count);
        if (compiler->plain.items[i].kind == CONSTRAINT_CONST) {
            shape->min = size_max(shape->min, count);
        }
        if (value_is_true(compiler->keywords[i].of[KEY_UNIQUE_ITEMS]) && shape->max > 1) {
            COMPILER_REFUSE(compiler,
                            "\"uniqueItems\" cannot be enforced while decoding. Leave it out");
        }
    }
    prefix->first = GRAMMAR_ROWS(compiler->grammar, TABLE_LISTS, uint32_t);
    for (uint32_t i = 0; i < prefix->count && compiler_ok(compiler); i++) {
        const uint32_t node = item_node(compiler, i);
        (void)compiler_add_rows(compiler, TABLE_LISTS, &node, sizeof node);
    }
    shape->array.rest = item_node(compiler, prefix->count);
}

/* Fills in `shape`, and returns false if no value can meet it. */
static bool merge(SchemaCompiler *compiler, unsigned types, GrammarShape *shape) {
    if (shape->kind == SHAPE_OBJECT) {
        merge_object(compiler, shape);
    } else if (shape->kind == SHAPE_ARRAY) {
        merge_array(compiler, shape);
    } else if (shape->kind == SHAPE_TEXT) {
        return merge_text(compiler, !compiler->seeks_overlap, shape);
    } else {
        const NumberRange range = merge_range(compiler, types);
        shape->range = GRAMMAR_ROWS(compiler->grammar, TABLE_RANGES, NumberRange);
        return !number_range_is_empty(&range) &&
               compiler_add_rows(compiler, TABLE_RANGES, &range, sizeof range);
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
            shape = (GrammarShape){.kind = SHAPE_WORDS}; /* a placeholder, which no node lists */
        }
        (void)compiler_add_rows(compiler, TABLE_SHAPES, &shape, sizeof shape);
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
    bool fits = merge_text(compiler, false, &shape) && compiler_spend(compiler, text.length);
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
    } else if (compiler_spend(compiler, number->kind == VALUE_REAL ? STEPS_PER_NUMBER : 0) &&
               number_range_holds(&range, number)) {
        compiler_add_word(compiler, &compiler->words, number_spell(number, text), 0);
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
        const Constraint constraint = compiler->plain.items[i];
        const Value *type = compiler->keywords[i].of[KEY_TYPE];
        types &= type != NULL ? keywords_types(type) : TYPE_ANY;
        has_properties = has_properties || compiler->keywords[i].of[KEY_PROPERTIES] != NULL;
        if (constraint.kind == CONSTRAINT_CONST) {
            const bool agrees = *constant == NULL || schema_may_equal(*constant, constraint.source);
            types &= agrees ? type_of(constraint.source) : 0;
            *constant = constraint.source;
        }
    }
    /* A schema that lists properties but no type is taken to mean an object. */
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
        constant != NULL ? add_string(compiler, value_text(constant))
                         : add_shape(compiler, SHAPE_TEXT, types);
    }
    if ((types & TYPE_ARRAY) != 0) {
        add_shape(compiler, SHAPE_ARRAY, types);
    }
    if ((types & TYPE_OBJECT) != 0) {
        add_shape(compiler, SHAPE_OBJECT, types);
    }
}
