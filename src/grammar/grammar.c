#include "grammar/grammar.h"

#include "base/size.h"

#include <stdlib.h>
#include <string.h>

void grammar_init(grammar *rules, ledger *book) {
    *rules = (grammar){.width = 1};
    for (size_t i = 0; i < TABLE_COUNT; i++) {
        rules->tables[i].book = book;
    }
}

void grammar_release(grammar *rules) {
    for (size_t i = 0; i < TABLE_COUNT; i++) {
        buffer_release(&rules->tables[i]);
    }
}

bool grammar_copy(const grammar *from, grammar *to) {
    to->width = from->width;
    for (size_t i = 0; i < TABLE_COUNT; i++) {
        const buffer *table = &from->tables[i];
        if (table->data != NULL && !buffer_append(&to->tables[i], table->data, table->size)) {
            return false;
        }
    }
    return true;
}

void grammar_truncate(grammar *rules, const grammar *before) {
    rules->width = before->width;
    for (size_t i = 0; i < TABLE_COUNT; i++) {
        rules->tables[i].size = before->tables[i].size;
    }
}

uint32_t grammar_item(const grammar *rules, const grammar_shape *array, uint32_t position) {
    if (position >= array->max) {
        return GRAMMAR_NEVER;
    }
    const table_span prefix = array->array.prefix;
    return position < prefix.count ? grammar_listed(rules, prefix.first + position)
                                   : array->array.rest;
}

static uint64_t node_height(const grammar *rules, uint32_t node) {
    return grammar_node_at(rules, node)->height;
}

static uint64_t members_height(const grammar *rules, const grammar_shape *shape) {
    uint64_t required = 0;
    uint64_t lowest = size_max(node_height(rules, shape->object.other_names),
                               node_height(rules, shape->object.other_values));
    for (uint32_t i = 0; i < shape->words.count; i++) {
        const grammar_property *property = grammar_property_of(rules, shape, i);
        const uint64_t height = node_height(rules, property->node);
        required = property->is_required ? size_max(required, height) : required;
        lowest = size_min(lowest, height);
    }
    if (shape->object.required > shape->max) {
        return GRAMMAR_ENDLESS;
    }
    return shape->min > shape->object.required ? lowest : required;
}

static uint32_t shape_height(const grammar *rules, const grammar_shape *shape) {
    if (shape->kind != SHAPE_OBJECT && shape->kind != SHAPE_ARRAY) {
        return 0;
    }
    uint64_t inner = shape->min > shape->max ? GRAMMAR_ENDLESS : 0;
    if (shape->kind == SHAPE_OBJECT) {
        inner = size_max(inner, members_height(rules, shape));
    } else {
        for (uint32_t i = 0; i < shape->min && i <= shape->array.prefix.count; i++) {
            inner = size_max(inner, node_height(rules, grammar_item(rules, shape, i)));
        }
    }
    return inner < GRAMMAR_MAX_DEPTH ? (uint32_t)inner + 1 : GRAMMAR_ENDLESS;
}

void grammar_measure(grammar *rules, uint32_t first_node) {
    for (bool changed = true; changed;) {
        changed = false;
        for (uint32_t i = GRAMMAR_ROWS(rules, TABLE_NODES, grammar_node); i-- > first_node;) {
            grammar_node *node = grammar_node_at(rules, i);
            for (uint32_t k = 0; k < node->shapes.count; k++) {
                grammar_shape *shape =
                    grammar_shape_at(rules, grammar_listed(rules, node->shapes.first + k));
                shape->height = shape_height(rules, shape);
                changed = changed || shape->height < node->height;
                node->height = size_min(node->height, shape->height);
            }
        }
    }
}

static text_view text_of_word(const grammar *rules, const grammar_word *word) {
    return (text_view){GRAMMAR_ROW(rules, TABLE_TEXT, char, word->text.first), word->text.count};
}

text_view grammar_word_text(const grammar *rules, uint32_t word) {
    return text_of_word(rules, grammar_word_at(rules, word));
}

static int compare_texts(text_view a, text_view b) {
    const int order = memcmp(a.data, b.data, size_min(a.length, b.length));
    return order != 0 ? order : (a.length > b.length) - (a.length < b.length);
}

static int compare_words(const void *a, const void *b, void *rules) {
    return compare_texts(text_of_word(rules, a), text_of_word(rules, b));
}

void grammar_sort_words(grammar *rules, table_span words) {
    if (words.count > 1) {
        qsort_r(grammar_word_at(rules, words.first), words.count, sizeof(grammar_word),
                compare_words, rules);
    }
}

/* How many of the words go on with something before `key`, or with `key` too. */
static uint32_t count_before(const grammar *rules, table_span words, uint32_t offset, text_view key,
                             bool inclusive) {
    uint32_t low = 0, high = words.count;
    while (low < high) {
        const uint32_t middle = low + (high - low) / 2;
        const text_view word = grammar_word_text(rules, words.first + middle);
        const text_view next = text_slice(word, offset, size_min(word.length, offset + key.length));
        if (compare_texts(next, key) < (int)inclusive) {
            low = middle + 1;
        } else {
            high = middle;
        }
    }
    return low;
}

table_span grammar_narrow_words(const grammar *rules, table_span words, uint32_t offset,
                                text_view low, text_view high) {
    const uint32_t start = count_before(rules, words, offset, low, false);
    return (table_span){words.first + start,
                        count_before(rules, words, offset, high, true) - start};
}

const grammar_word *grammar_whole_word(const grammar *rules, table_span words, uint32_t offset) {
    const grammar_word *shortest = words.count > 0 ? grammar_word_at(rules, words.first) : NULL;
    return shortest != NULL && shortest->text.count == offset ? shortest : NULL;
}
