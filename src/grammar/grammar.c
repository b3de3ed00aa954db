#include "grammar/grammar.h"

#include "base/size.h"

#include <stdlib.h>
#include <string.h>

void grammar_init(Grammar *grammar, Ledger *ledger) {
    *grammar = (Grammar){.width = 1};
    for (size_t i = 0; i < TABLE_COUNT; i++) {
        grammar->tables[i].ledger = ledger;
    }
}

void grammar_release(Grammar *grammar) {
    for (size_t i = 0; i < TABLE_COUNT; i++) {
        buffer_release(&grammar->tables[i]);
    }
}

bool grammar_copy(const Grammar *from, Grammar *to) {
    to->width = from->width;
    for (size_t i = 0; i < TABLE_COUNT; i++) {
        const Buffer *table = &from->tables[i];
        if (table->data != NULL && !buffer_append(&to->tables[i], table->data, table->size)) {
            return false;
        }
    }
    return true;
}

void grammar_truncate(Grammar *grammar, const Grammar *before) {
    grammar->width = before->width;
    for (size_t i = 0; i < TABLE_COUNT; i++) {
        grammar->tables[i].size = before->tables[i].size;
    }
}

uint32_t grammar_item(const Grammar *grammar, const GrammarShape *array, uint32_t position) {
    if (position >= array->max) {
        return GRAMMAR_NEVER;
    }
    const TableSpan prefix = array->array.prefix;
    return position < prefix.count ? grammar_listed(grammar, prefix.first + position)
                                   : array->array.rest;
}

static uint64_t node_height(const Grammar *grammar, uint32_t node) {
    return grammar_node_at(grammar, node)->height;
}

static uint64_t members_height(const Grammar *grammar, const GrammarShape *shape) {
    uint64_t required = 0;
    uint64_t lowest = size_max(node_height(grammar, shape->object.other_names),
                               node_height(grammar, shape->object.other_values));
    for (uint32_t i = 0; i < shape->words.count; i++) {
        const GrammarProperty *property = grammar_property_of(grammar, shape, i);
        const uint64_t height = node_height(grammar, property->node);
        required = property->is_required ? size_max(required, height) : required;
        lowest = size_min(lowest, height);
    }
    if (shape->object.required > shape->max) {
        return GRAMMAR_ENDLESS;
    }
    return shape->min > shape->object.required ? lowest : required;
}

static uint32_t shape_height(const Grammar *grammar, const GrammarShape *shape) {
    if (shape->kind != SHAPE_OBJECT && shape->kind != SHAPE_ARRAY) {
        return 0;
    }
    uint64_t inner = shape->min > shape->max ? GRAMMAR_ENDLESS : 0;
    if (shape->kind == SHAPE_OBJECT) {
        inner = size_max(inner, members_height(grammar, shape));
    } else {
        for (uint32_t i = 0; i < shape->min && i <= shape->array.prefix.count; i++) {
            inner = size_max(inner, node_height(grammar, grammar_item(grammar, shape, i)));
        }
    }
    return inner < GRAMMAR_MAX_DEPTH ? (uint32_t)inner + 1 : GRAMMAR_ENDLESS;
}

void grammar_measure(Grammar *grammar, uint32_t first_node) {
    for (bool changed = true; changed;) {
        changed = false;
        for (uint32_t i = GRAMMAR_ROWS(grammar, TABLE_NODES, GrammarNode); i-- > first_node;) {
            GrammarNode *node = grammar_node_at(grammar, i);
            for (uint32_t k = 0; k < node->shapes.count; k++) {
                GrammarShape *shape =
                    grammar_shape_at(grammar, grammar_listed(grammar, node->shapes.first + k));
                shape->height = shape_height(grammar, shape);
                changed = changed || shape->height < node->height;
                node->height = size_min(node->height, shape->height);
            }
        }
    }
}

static TextView text_of_word(const Grammar *grammar, const GrammarWord *word) {
    return (TextView){GRAMMAR_ROW(grammar, TABLE_TEXT, char, word->text.first), word->text.count};
}

TextView grammar_word_text(const Grammar *grammar, uint32_t word) {
    return text_of_word(grammar, grammar_word_at(grammar, word));
}

static int compare_texts(TextView a, TextView b) {
    const int order = memcmp(a.data, b.data, size_min(a.length, b.length));
    return order != 0 ? order : (a.length > b.length) - (a.length < b.length);
}

static int compare_words(const void *a, const void *b, void *grammar) {
    return compare_texts(text_of_word(grammar, a), text_of_word(grammar, b));
}

void grammar_sort_words(Grammar *grammar, TableSpan words) {
    if (words.count > 1) {
        qsort_r(grammar_word_at(grammar, words.first), words.count, sizeof(GrammarWord),
                compare_words, grammar);
    }
}

/* Counts the words whose bytes from `offset` sort before `key`, or also equal it if `inclusive`. */
static uint32_t count_before(const Grammar *grammar, TableSpan words, uint32_t offset, TextView key,
                             bool inclusive) {
    uint32_t low = 0, high = words.count;
    while (low < high) {
        const uint32_t middle = low + (high - low) / 2;
        const TextView word = grammar_word_text(grammar, words.first + middle);
        const TextView next = text_slice(word, offset, size_min(word.length, offset + key.length));
        if (compare_texts(next, key) < (int)inclusive) {
            low = middle + 1;
        } else {
            high = middle;
        }
    }
    return low;
}

TableSpan grammar_narrow_words(const Grammar *grammar, TableSpan words, uint32_t offset,
                               TextView low, TextView high) {
    const uint32_t start = count_before(grammar, words, offset, low, false);
    return (TableSpan){words.first + start,
                       count_before(grammar, words, offset, high, true) - start};
}

const GrammarWord *grammar_whole_word(const Grammar *grammar, TableSpan words, uint32_t offset) {
    const GrammarWord *shortest = words.count > 0 ? grammar_word_at(grammar, words.first) : NULL;
    return shortest != NULL && shortest->text.count == offset ? shortest : NULL;
}
