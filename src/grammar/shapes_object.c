/* Merges the demands on an object. */
#include "base/size.h"
#include "grammar/compiler.h"

#define MAX_PROPERTIES 2048

static const value string_type = {
    .key = "type", .kind = VALUE_STRING, .count = 6, .string = "string"};
static const value any_string = {.kind = VALUE_OBJECT, .count = 1, .items = &string_type};

/* The members that a demand lists, as schemas or as constants. */
static const value *listed_by(const compiler *work, uint32_t index) {
    const demand wanted = work->plain.items[index];
    return wanted.kind == DEMAND_CONSTANT ? wanted.source : work->said[index].of[KEY_PROPERTIES];
}

static const value *patterns_of(const compiler *work, uint32_t index) {
    const value *patterns = work->said[index].of[KEY_PATTERN_PROPERTIES];
    return patterns != NULL && patterns->count > 0 ? patterns : NULL;
}

/* For the property `*name`, or for those without a name of their own if it is NULL. */
static uint32_t member_node(compiler *work, const text_view *name) {
    demand_list list = {0};
    for (uint32_t i = 0; i < work->plain.count; i++) {
        const value *listed = listed_by(work, i), *patterns = patterns_of(work, i);
        const value *member = name != NULL ? schema_member(listed, *name) : NULL;
        const bool is_constant = work->plain.items[i].kind == DEMAND_CONSTANT;
        (void)compiler_spend(work, listed != NULL ? listed->count : 0);
        if (member != NULL) {
            compiler_demand(work, &list, member, is_constant ? DEMAND_CONSTANT : DEMAND_SCHEMA);
        } else if (is_constant) {
            return GRAMMAR_NEVER;
        } else if (patterns == NULL) {
            compiler_demand(work, &list, work->said[i].of[KEY_ADDITIONAL_PROPERTIES],
                            DEMAND_SCHEMA);
        } else if (name == NULL && patterns->count == 1) {
            compiler_demand(work, &list, &patterns->items[0], DEMAND_SCHEMA);
        }
    }
    return compiler_node(work, &list);
}

static void add_property(compiler *work, grammar_shape *shape, text_view name, bool is_required) {
    grammar *rules = work->rules;
    if (!compiler_spend(work, shape->words.count)) {
        return;
    }
    for (uint32_t i = 0; i < shape->words.count; i++) {
        if (text_equals(grammar_word_text(rules, shape->words.first + i), name)) {
            GRAMMAR_ROW(rules, TABLE_PROPERTIES, grammar_property, shape->object.properties + i)
                ->is_required |= is_required;
            return;
        }
    }
    if (shape->words.count == MAX_PROPERTIES) {
        compiler_fail(work, "an object has more than %d properties", MAX_PROPERTIES);
    }
    const grammar_property added = {.node = member_node(work, &name), .is_required = is_required};
    compiler_add_word(work, &rules->tables[TABLE_WORDS], name, shape->words.count);
    shape->words.count +=
        compiler_append(work, &rules->tables[TABLE_PROPERTIES], &added, sizeof added);
}

static void add_properties(compiler *work, grammar_shape *shape) {
    for (uint32_t i = 0; i < work->plain.count; i++) {
        const value *listed = listed_by(work, i);
        for (uint32_t k = 0; listed != NULL && k < listed->count; k++) {
            add_property(work, shape, text_of(listed->items[k].key),
                         work->plain.items[i].kind == DEMAND_CONSTANT);
        }
    }
    for (uint32_t i = 0; i < work->plain.count; i++) {
        const value *required = work->said[i].of[KEY_REQUIRED];
        for (uint32_t k = 0; required != NULL && k < required->count; k++) {
            add_property(work, shape, schema_text(&required->items[k]), true);
        }
        if (work->plain.items[i].kind == DEMAND_PROPERTY) {
            add_property(work, shape, schema_text(work->plain.items[i].source), true);
        }
    }
}

/* Whether a "propertyNames" plainly takes all the properties that have names. */
static bool takes_names(compiler *work, const value *schema, const grammar_shape *shape) {
    keywords found;
    compiler_read(work, schema, &found);
    const value *choices = found.of[KEY_ENUM], *type = found.of[KEY_TYPE];
    bool takes = schema->kind == VALUE_OBJECT && found.own_count == (type != NULL) &&
                 (type == NULL || (keywords_types(type) & TYPE_STRING) != 0) &&
                 found.leading_count == (choices != NULL);
    /* Then they must also be all of its choices, as no others will be written. */
    takes = takes && (choices == NULL || choices->count == shape->words.count);
    for (uint32_t i = 0; takes && choices != NULL && i < shape->words.count; i++) {
        const text_view name = grammar_word_text(work->rules, shape->words.first + i);
        takes = false;
        for (uint32_t k = 0; !takes && k < choices->count && compiler_spend(work, 1); k++) {
            takes = choices->items[k].kind == VALUE_STRING &&
                    text_equals(schema_text(&choices->items[k]), name);
        }
    }
    return takes;
}

static void add_others(compiler *work, grammar_shape *shape) {
    const bool has_names = shape->words.count > 0;
    bool lists = false, invites = false, is_closed = false;
    demand_list names = {0};
    compiler_demand(work, &names, &any_string, DEMAND_SCHEMA);
    for (uint32_t i = 0; i < work->plain.count; i++) {
        const value *const *of = work->said[i].of;
        const value *patterns = patterns_of(work, i), *naming = of[KEY_PROPERTY_NAMES];
        lists = lists || (of[KEY_PROPERTIES] != NULL && of[KEY_PROPERTIES]->count > 0);
        invites = invites || of[KEY_ADDITIONAL_PROPERTIES] != NULL || patterns != NULL;
        if (patterns != NULL && (has_names || patterns->count > 1)) {
            COMPILER_REFUSE(work, "\"patternProperties\" can be enforced only for one pattern, in "
                                  "an object without named properties");
        } else if (patterns != NULL) {
            compiler_demand(work, &names, &patterns->items[0], DEMAND_KEY_PATTERN);
        }
        if (naming == NULL || !has_names) {
            compiler_demand(work, &names, naming, DEMAND_SCHEMA);
        } else if (takes_names(work, naming, shape)) {
            is_closed = is_closed || value_get(naming, "enum") != NULL;
        } else {
            COMPILER_REFUSE(work, "\"propertyNames\" can be enforced only in an object without "
                                  "named properties");
        }
    }
    if (lists && !invites) {
        shape->object.max_others = shape->object.is_ordered ? 0 : work->options.max_unlisted;
        is_closed = is_closed || shape->object.max_others == 0;
    }
    if (!is_closed) {
        shape->object.other_values = member_node(work, NULL);
    }
    if (shape->object.other_values != GRAMMAR_NEVER) {
        shape->object.other_names = compiler_node(work, &names);
    }
}

void shapes_merge_object(compiler *work, grammar_shape *shape) {
    grammar *rules = work->rules;
    shapes_merge_lengths(work, KEY_MIN_PROPERTIES, KEY_MAX_PROPERTIES, shape);
    shape->words.first = GRAMMAR_ROWS(rules, TABLE_WORDS, grammar_word);
    shape->object.properties = GRAMMAR_ROWS(rules, TABLE_PROPERTIES, grammar_property);
    add_properties(work, shape);
    if (!compiler_is_well(work)) {
        return;
    }
    shape->object.is_ordered =
        work->options.is_ordered || shape->words.count > GRAMMAR_MAX_UNORDERED;
    add_others(work, shape);
    for (uint32_t i = 0; i < shape->words.count; i++) {
        grammar_property *property =
            GRAMMAR_ROW(rules, TABLE_PROPERTIES, grammar_property, shape->object.properties + i);
        property->required_before = shape->object.required;
        shape->object.required += property->is_required;
    }
    /* Past one, two equal keys could pass for two properties. */
    const bool is_too_demanding = shape->min > size_max(shape->object.required, 1);
    if (is_too_demanding) {
        COMPILER_REFUSE(work, "\"minProperties\" above 1 cannot be enforced. Use \"required\"");
    }
    shape->min = work->seeks_overlap ? 0 : size_min(shape->min, 1);
    grammar_sort_words(rules, shape->words);
}
