#include "grammar/frames.h"

#include "grammar/automaton.h"

static const Grammar *rules_of(const JsonMatch *match) {
    return &match->space->grammar;
}

bool frame_has_room_for(const JsonMatch *match, uint32_t height) {
    return (uint64_t)match->depth + height <= GRAMMAR_MAX_DEPTH;
}

static bool node_fits(const JsonMatch *match, uint32_t node) {
    return frame_has_room_for(match, grammar_node_at(rules_of(match), node)->height);
}

static uint32_t missing_count(const JsonMatch *match, const MatchFrame *object) {
    const GrammarShape *shape = frame_shape(match, object);
    if (shape->object.is_ordered) {
        return object->seen == shape->words.count
                   ? 0
                   : shape->object.required -
                         grammar_property_of(rules_of(match), shape, object->seen)->required_before;
    }
    uint32_t missing = shape->object.required;
    for (uint64_t seen = object->seen; seen != 0; seen &= seen - 1) {
        missing -= grammar_property_of(rules_of(match), shape, __builtin_ctzll(seen))->is_required;
    }
    return missing;
}

static bool has_spare_place(const JsonMatch *match, const MatchFrame *object) {
    const uint32_t max = frame_shape(match, object)->max;
    return max == GRAMMAR_ENDLESS || object->count + missing_count(match, object) < max;
}

static bool takes_property(const JsonMatch *match, const MatchFrame *object, uint32_t position) {
    const GrammarShape *shape = frame_shape(match, object);
    const GrammarProperty *property = grammar_property_of(rules_of(match), shape, position);
    const bool is_open =
        shape->object.is_ordered
            ? position >= object->seen &&
                  shape->object.required - property->required_before == missing_count(match, object)
            : (object->seen >> position & 1) == 0;
    return is_open && node_fits(match, property->node) &&
           (property->is_required || has_spare_place(match, object));
}

bool frame_takes_others(const JsonMatch *match, const MatchFrame *object) {
    const GrammarShape *shape = frame_shape(match, object);
    const uint32_t max_others = shape->object.max_others;
    const bool waits = shape->object.is_ordered || max_others > 0;
    return !match->wants_listed_key && node_fits(match, shape->object.other_values) &&
           node_fits(match, shape->object.other_names) && has_spare_place(match, object) &&
           (!waits || missing_count(match, object) == 0) &&
           (max_others == 0 || object->count < max_others + __builtin_popcountll(object->seen));
}

static bool takes_some_name(const JsonMatch *match, const MatchFrame *object, TableSpan names) {
    for (uint32_t i = names.first; i < names.first + names.count; i++) {
        if (takes_property(match, object, grammar_word_at(rules_of(match), i)->meaning)) {
            return true;
        }
    }
    return false;
}

bool frame_takes_keys(const JsonMatch *match, const MatchFrame *object) {
    return frame_takes_others(match, object) ||
           takes_some_name(match, object, frame_shape(match, object)->words);
}

static const MatchFrame *object_of_key(const JsonMatch *match, const MatchFrame *key) {
    return level_frame(match, match->space->slots[match->level].head.above,
                       __builtin_ctzll(key->parents));
}

static bool take_one_of(const JsonMatch *match, MatchFrame *frame, CodeRange codes) {
    const GrammarShape *shape = frame_shape(match, frame);
    if (shape->kind == SHAPE_TEXT) {
        return automaton_step(rules_of(match), shape, &frame->state, match->characters, codes);
    }
    char low[4], high[4];
    frame->words = grammar_narrow_words(rules_of(match), frame->words, match->bytes,
                                        (TextView){low, utf8_write((int32_t)codes.low, low)},
                                        (TextView){high, utf8_write((int32_t)codes.high, high)});
    if (shape->kind == SHAPE_STRINGS) {
        return frame->words.count > 0;
    }
    const MatchFrame *object = object_of_key(match, frame);
    return frame_takes_others(match, object) || takes_some_name(match, object, frame->words);
}

bool frame_take_character(const JsonMatch *match, MatchFrame *frame, const void *argument) {
    return take_one_of(match, frame, ((const CharacterChoice *)argument)->ranges[0]);
}

bool frame_await_character(const JsonMatch *match, MatchFrame *frame, const void *argument) {
    const CodeRange *ranges = ((const CharacterChoice *)argument)->ranges;
    for (size_t i = 0; i < 2; i++) {
        MatchFrame trial = *frame;
        if (ranges[i].low <= ranges[i].high && take_one_of(match, &trial, ranges[i])) {
            return true;
        }
    }
    return false;
}

static const NumberRange *range_of(const JsonMatch *match, const GrammarShape *shape) {
    return GRAMMAR_ROW(rules_of(match), TABLE_RANGES, NumberRange, shape->range);
}

bool frame_take_bare_byte(const JsonMatch *match, MatchFrame *frame, const void *argument) {
    const GrammarShape *shape = frame_shape(match, frame);
    if (shape->kind == SHAPE_NUMBER) {
        return number_prefix_may_reach(&match->number, range_of(match, shape));
    }
    const TextView byte = {argument, 1};
    frame->words = grammar_narrow_words(rules_of(match), frame->words, match->bytes, byte, byte);
    return frame->words.count > 0;
}

bool frame_end_value(const JsonMatch *match, MatchFrame *frame, const void *argument) {
    const GrammarShape *shape = frame_shape(match, frame);
    (void)argument;
    switch (shape->kind) {
    case SHAPE_OBJECT:
        return frame->count >= shape->min && missing_count(match, frame) == 0;
    case SHAPE_ARRAY:
        return frame->count >= shape->min;
    case SHAPE_TEXT:
        return automaton_accepts(rules_of(match), shape, frame->state, match->characters);
    case SHAPE_NUMBER:
        return number_prefix_is_in(&match->number, range_of(match, shape));
    default:
        return grammar_whole_word(rules_of(match), frame->words, match->bytes) != NULL;
    }
}

bool frame_take_comma(const JsonMatch *match, MatchFrame *frame, const void *argument) {
    const GrammarShape *shape = frame_shape(match, frame);
    (void)argument;
    if (shape->kind == SHAPE_OBJECT) {
        return frame_takes_keys(match, frame);
    }
    frame->child = grammar_item(rules_of(match), shape, frame->count);
    return node_fits(match, frame->child);
}

bool frame_take_key(const JsonMatch *match, MatchFrame *object, const MatchFrame *key) {
    const GrammarShape *shape = frame_shape(match, object);
    object->child = shape->object.other_values;
    if (key->shape != object->shape) {
        MatchFrame name = *key;
        return frame_end_value(match, &name, NULL);
    }
    const GrammarWord *name = grammar_whole_word(rules_of(match), key->words, match->bytes);
    if (name == NULL) {
        return frame_takes_others(match, object);
    }
    if (!takes_property(match, object, name->meaning)) {
        return false;
    }
    object->child = grammar_property_of(rules_of(match), shape, name->meaning)->node;
    object->seen =
        shape->object.is_ordered ? name->meaning + 1 : object->seen | UINT64_C(1) << name->meaning;
    return true;
}

FreeRun frame_free_run(const JsonMatch *match, const MatchFrame *frame) {
    const GrammarShape *shape = frame_shape(match, frame);
    if (shape->kind == SHAPE_TEXT) {
        return automaton_free_run(rules_of(match), shape, frame->state, match->characters);
    }
    const bool is_free =
        shape->kind == SHAPE_OBJECT && frame_takes_others(match, object_of_key(match, frame));
    return is_free ? (FreeRun){GRAMMAR_ENDLESS, EVERY_SORT} : (FreeRun){0};
}
