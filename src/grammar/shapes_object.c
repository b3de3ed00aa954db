/* Merges the demands on an object. */
#include "base/size.h"
#include "grammar/compiler.h"

#define MAX_PROPERTIES 2048

static const Value string_type = {
    .key = "type", .kind = VALUE_STRING, .count = 6, .string = "string"};
static const Value any_string = {.kind = VALUE_OBJECT, .count = 1, .items = &string_type};

/* The members that a demand lists, as schemas or as constants. */
static const Value *listed_by(const SchemaCompiler *compiler, uint32_t index) {
    const Demand wanted = compiler->plain.items[index];
    return wanted.kind == DEMAND_CONSTANT ? wanted.source
                                          : compiler->said[index].of[KEY_PROPERTIES];
}

static const Value *patterns_of(const SchemaCompiler *compiler, uint32_t index) {
    const Value *patterns = compiler->said[index].of[KEY_PATTERN_PROPERTIES];
    return patterns != NULL && patterns->count > 0 ? patterns : NULL;
}

/* For the property `*name`, or for those without a name of their own if it is NULL. */
static uint32_t member_node(SchemaCompiler *compiler, const TextView *name) {
    DemandList list = {0};
    for (uint32_t i = 0; i < compiler->plain.count; i++) {
        const Value *listed = listed_by(compiler, i), *patterns = patterns_of(compiler, i);
        const Value *member = name != NULL ? schema_member(listed, *name) : NULL;
        const bool is_constant = compiler->plain.items[i].kind == DEMAND_CONSTANT;
        (void)compiler_spend(compiler, listed != NULL ? listed->count : 0);
        if (member != NULL) {
            compiler_demand(compiler, &list, member, is_constant ? DEMAND_CONSTANT : DEMAND_SCHEMA);
        } else if (is_constant) {
            return GRAMMAR_NEVER;
        } else if (patterns == NULL) {
            compiler_demand(compiler, &list, compiler->said[i].of[KEY_ADDITIONAL_PROPERTIES],
                            DEMAND_SCHEMA);
        } else if (name == NULL && patterns->count == 1) {
            compiler_demand(compiler, &list, &patterns->items[0], DEMAND_SCHEMA);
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
            GRAMMAR_ROW(grammar, TABLE_PROPERTIES, GrammarProperty, shape->object.properties + i)
                ->is_required |= is_required;
            return;
        }
    }
    if (shape->words.count == MAX_PROPERTIES) {
        compiler_fail(compiler, "an object has more than %d properties", MAX_PROPERTIES);
    }
    const GrammarProperty added = {.node = member_node(compiler, &name),
                                   .is_required = is_required};
    compiler_add_word(compiler, &grammar->tables[TABLE_WORDS], name, shape->words.count);
    shape->words.count +=
        compiler_append(compiler, &grammar->tables[TABLE_PROPERTIES], &added, sizeof added);
}

static void add_properties(SchemaCompiler *compiler, GrammarShape *shape) {
    for (uint32_t i = 0; i < compiler->plain.count; i++) {
        const Value *listed = listed_by(compiler, i);
        for (uint32_t k = 0; listed != NULL && k < listed->count; k++) {
            add_property(compiler, shape, text_of(listed->items[k].key),
                         compiler->plain.items[i].kind == DEMAND_CONSTANT);
        }
    }
    for (uint32_t i = 0; i < compiler->plain.count; i++) {
        const Value *required = compiler->said[i].of[KEY_REQUIRED];
        for (uint32_t k = 0; required != NULL && k < required->count; k++) {
            add_property(compiler, shape, schema_text(&required->items[k]), true);
        }
        if (compiler->plain.items[i].kind == DEMAND_PROPERTY) {
            add_property(compiler, shape, schema_text(compiler->plain.items[i].source), true);
        }
    }
}

/* Whether a "propertyNames" plainly takes all the properties that have names. */
static bool takes_names(SchemaCompiler *compiler, const Value *schema, const GrammarShape *shape) {
    Keywords keywords;
    compiler_read(compiler, schema, &keywords);
    const Value *choices = keywords.of[KEY_ENUM], *type = keywords.of[KEY_TYPE];
    bool takes = schema->kind == VALUE_OBJECT && keywords.own_count == (type != NULL) &&
                 (type == NULL || (keywords_types(type) & TYPE_STRING) != 0) &&
                 keywords.leading_count == (choices != NULL);
    /* Then they must also be all of its choices, as no others will be written. */
    takes = takes && (choices == NULL || choices->count == shape->words.count);
    for (uint32_t i = 0; takes && choices != NULL && i < shape->words.count; i++) {
        const TextView name = grammar_word_text(compiler->grammar, shape->words.first + i);
        takes = false;
        for (uint32_t k = 0; !takes && k < choices->count && compiler_spend(compiler, 1); k++) {
            takes = choices->items[k].kind == VALUE_STRING &&
                    text_equals(schema_text(&choices->items[k]), name);
        }
    }
    return takes;
}

static void add_others(SchemaCompiler *compiler, GrammarShape *shape) {
    const bool has_names = shape->words.count > 0;
    bool lists = false, invites = false, is_closed = false;
    DemandList names = {0};
    compiler_demand(compiler, &names, &any_string, DEMAND_SCHEMA);
    for (uint32_t i = 0; i < compiler->plain.count; i++) {
        const Value *const *of = compiler->said[i].of;
        const Value *patterns = patterns_of(compiler, i), *naming = of[KEY_PROPERTY_NAMES];
        lists = lists || (of[KEY_PROPERTIES] != NULL && of[KEY_PROPERTIES]->count > 0);
        invites = invites || of[KEY_ADDITIONAL_PROPERTIES] != NULL || patterns != NULL;
        if (patterns != NULL && (has_names || patterns->count > 1)) {
            COMPILER_REFUSE(compiler,
                            "\"patternProperties\" can be enforced only for one pattern, in "
                            "an object without named properties");
        } else if (patterns != NULL) {
            compiler_demand(compiler, &names, &patterns->items[0], DEMAND_KEY_PATTERN);
        }
        if (naming == NULL || !has_names) {
            compiler_demand(compiler, &names, naming, DEMAND_SCHEMA);
        } else if (takes_names(compiler, naming, shape)) {
            is_closed = is_closed || value_get(naming, "enum") != NULL;
        } else {
            COMPILER_REFUSE(compiler, "\"propertyNames\" can be enforced only in an object without "
                                      "named properties");
        }
    }
    if (lists && !invites) {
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

void shapes_merge_object(SchemaCompiler *compiler, GrammarShape *shape) {
    Grammar *grammar = compiler->grammar;
    shapes_merge_lengths(compiler, KEY_MIN_PROPERTIES, KEY_MAX_PROPERTIES, shape);
    shape->words.first = GRAMMAR_ROWS(grammar, TABLE_WORDS, GrammarWord);
    shape->object.properties = GRAMMAR_ROWS(grammar, TABLE_PROPERTIES, GrammarProperty);
    add_properties(compiler, shape);
    if (!compiler_is_well(compiler)) {
        return;
    }
    shape->object.is_ordered =
        compiler->options.is_ordered || shape->words.count > GRAMMAR_MAX_UNORDERED;
    add_others(compiler, shape);
    for (uint32_t i = 0; i < shape->words.count; i++) {
        GrammarProperty *property =
            GRAMMAR_ROW(grammar, TABLE_PROPERTIES, GrammarProperty, shape->object.properties + i);
        property->required_before = shape->object.required;
        shape->object.required += property->is_required;
    }
    /* Past one, two equal keys could pass for two properties. */
    const bool is_too_demanding = shape->min > size_max(shape->object.required, 1);
    if (is_too_demanding) {
        COMPILER_REFUSE(compiler, "\"minProperties\" above 1 cannot be enforced. Use \"required\"");
    }
    shape->min = compiler->seeks_overlap ? 0 : size_min(shape->min, 1);
    grammar_sort_words(grammar, shape->words);
}
