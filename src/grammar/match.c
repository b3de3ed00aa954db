#include "grammar/match.h"

#include <string.h>

#include "base/size.h"
#include "grammar/automaton.h"

/* Updates `frame` for the next part of the value, and returns whether its shape still matches. */
typedef bool FrameStep(const JsonMatch *match, MatchFrame *frame, const void *argument);

static const Grammar *grammar_of(const JsonMatch *match) {
    return &match->space->grammar;
}

static const GrammarShape *frame_shape(const JsonMatch *match, const MatchFrame *frame) {
    return grammar_shape_at(grammar_of(match), frame->shape);
}

static const MatchFrame *level_frame(const JsonMatch *match, uint32_t level, uint32_t index) {
    return &match->space->slots[level + 1 + index].frame;
}

static bool height_fits(const JsonMatch *match, uint32_t height) {
    return (uint64_t)match->depth + height <= GRAMMAR_MAX_DEPTH;
}

static bool node_fits(const JsonMatch *match, uint32_t node) {
    return height_fits(match, grammar_node_at(grammar_of(match), node)->height);
}

static uint32_t missing_count(const JsonMatch *match, const MatchFrame *object) {
    const GrammarShape *shape = frame_shape(match, object);
    const Grammar *grammar = grammar_of(match);
    uint32_t missing = shape->object.required;
    if (shape->object.is_ordered) {
        return object->seen == shape->words.count
                   ? 0
                   : missing - grammar_property_of(grammar, shape, object->seen)->required_before;
    }
    for (uint64_t seen = object->seen; seen != 0; seen &= seen - 1) {
        missing -= grammar_property_of(grammar, shape, __builtin_ctzll(seen))->is_required;
    }
    return missing;
}

static bool has_room_for_optional(const JsonMatch *match, const MatchFrame *object) {
    const uint32_t max = frame_shape(match, object)->max;
    return max == GRAMMAR_ENDLESS || object->count + missing_count(match, object) < max;
}

static bool takes_property(const JsonMatch *match, const MatchFrame *object, uint32_t position) {
    const GrammarShape *shape = frame_shape(match, object);
    const GrammarProperty *property = grammar_property_of(grammar_of(match), shape, position);
    const bool is_open =
        shape->object.is_ordered
            ? position >= object->seen &&
                  shape->object.required - property->required_before == missing_count(match, object)
            : (object->seen >> position & 1) == 0;
    return is_open && node_fits(match, property->node) &&
           (property->is_required || has_room_for_optional(match, object));
}

/* Whether the object may continue with a property that its schema does not name. */
static bool frame_takes_others(const JsonMatch *match, const MatchFrame *object) {
    const GrammarShape *shape = frame_shape(match, object);
    const uint32_t max_others = shape->object.max_others;
    const bool waits = shape->object.is_ordered || max_others > 0;
    return !match->wants_listed_key && node_fits(match, shape->object.other_values) &&
           node_fits(match, shape->object.other_names) && has_room_for_optional(match, object) &&
           (!waits || missing_count(match, object) == 0) &&
           (max_others == 0 || object->count < max_others + __builtin_popcountll(object->seen));
}

static bool takes_some_name(const JsonMatch *match, const MatchFrame *object, TableSpan names) {
    for (uint32_t i = names.first; i < names.first + names.count; i++) {
        if (takes_property(match, object, grammar_word_at(grammar_of(match), i)->value)) {
            return true;
        }
    }
    return false;
}

static bool frame_takes_keys(const JsonMatch *match, const MatchFrame *object) {
    return frame_takes_others(match, object) ||
           takes_some_name(match, object, frame_shape(match, object)->words);
}

static const MatchFrame *object_of_key(const JsonMatch *match, const MatchFrame *key) {
    return level_frame(match, match->space->slots[match->level].head.above,
                       __builtin_ctzll(key->parents));
}

/* `argument` is the CodeRange of the next character. A key's frame may have its object's shape. */
static bool frame_take_character(const JsonMatch *match, MatchFrame *frame, const void *argument) {
    const CodeRange codes = *(const CodeRange *)argument;
    const GrammarShape *shape = frame_shape(match, frame);
    if (shape->kind == SHAPE_TEXT) {
        return automaton_step(grammar_of(match), shape, &frame->state, match->characters, codes);
    }
    char low[4], high[4];
    frame->words = grammar_narrow_words(grammar_of(match), frame->words, match->bytes,
                                        (TextView){low, utf8_write((int32_t)codes.low, low)},
                                        (TextView){high, utf8_write((int32_t)codes.high, high)});
    if (shape->kind == SHAPE_STRINGS) {
        return frame->words.count > 0;
    }
    const MatchFrame *object = object_of_key(match, frame);
    return frame_takes_others(match, object) || takes_some_name(match, object, frame->words);
}

/* A listed string may not escape plain ASCII. A model that does not expect the string finds the
 * backslash likelier than the next letter, and would spell it all as \u0061. */
static bool frame_awaits_codes(const JsonMatch *match, const MatchFrame *frame, CodeRange codes) {
    static const CodeRange all[] = {{0, LAST_CODE_POINT}};
    static const CodeRange escapable[] = {
        {0, ' ' - 1}, {'"', '"'}, {'\\', '\\'}, {'~' + 1, LAST_CODE_POINT}};
    const ShapeKind kind = frame_shape(match, frame)->kind;
    const bool is_listed =
        kind == SHAPE_STRINGS ||
        (kind == SHAPE_OBJECT && !frame_takes_others(match, object_of_key(match, frame)));
    const CodeRange *limits = is_listed ? escapable : all;
    for (size_t i = 0; i < (is_listed ? COUNT_OF(escapable) : COUNT_OF(all)); i++) {
        const CodeRange part = {size_max(codes.low, limits[i].low),
                                size_min(codes.high, limits[i].high)};
        MatchFrame trial = *frame;
        if (part.low <= part.high && frame_take_character(match, &trial, &part)) {
            return true;
        }
    }
    return false;
}

/* Whether the incomplete character in `argument`, a CharacterChoice, can still match. */
static bool frame_await_character(const JsonMatch *match, MatchFrame *frame, const void *argument) {
    const CodeRange *ranges = ((const CharacterChoice *)argument)->ranges;
    return frame_awaits_codes(match, frame, ranges[0]) ||
           frame_awaits_codes(match, frame, ranges[1]);
}

static const NumberRange *range_of(const JsonMatch *match, const GrammarShape *shape) {
    return GRAMMAR_ROW(grammar_of(match), TABLE_RANGES, NumberRange, shape->range);
}

static bool frame_take_bare_byte(const JsonMatch *match, MatchFrame *frame, const void *argument) {
    const GrammarShape *shape = frame_shape(match, frame);
    if (shape->kind == SHAPE_NUMBER) {
        return number_prefix_may_reach(&match->number, range_of(match, shape));
    }
    const TextView byte = {argument, 1};
    frame->words = grammar_narrow_words(grammar_of(match), frame->words, match->bytes, byte, byte);
    return frame->words.count > 0;
}

static bool frame_may_end(const JsonMatch *match, const MatchFrame *frame) {
    const GrammarShape *shape = frame_shape(match, frame);
    switch (shape->kind) {
    case SHAPE_OBJECT:
        return frame->count >= shape->min && missing_count(match, frame) == 0;
    case SHAPE_ARRAY:
        return frame->count >= shape->min;
    case SHAPE_TEXT:
        return automaton_accepts(grammar_of(match), shape, frame->state, match->characters);
    case SHAPE_NUMBER:
        return number_prefix_is_in(&match->number, range_of(match, shape));
    default:
        return grammar_whole_word(grammar_of(match), frame->words, match->bytes) != NULL;
    }
}

static bool frame_take_comma(const JsonMatch *match, MatchFrame *frame, const void *argument) {
    const GrammarShape *shape = frame_shape(match, frame);
    (void)argument;
    if (shape->kind == SHAPE_OBJECT) {
        return frame_takes_keys(match, frame);
    }
    frame->child = grammar_item(grammar_of(match), shape, frame->count);
    return node_fits(match, frame->child);
}

/* Ends `key`, and prepares `object` for the key's value. */
static bool frame_take_key(const JsonMatch *match, MatchFrame *object, const MatchFrame *key) {
    const GrammarShape *shape = frame_shape(match, object);
    object->child = shape->object.other_values;
    if (key->shape != object->shape) {
        return frame_may_end(match, key);
    }
    const GrammarWord *name = grammar_whole_word(grammar_of(match), key->words, match->bytes);
    if (name == NULL) {
        return frame_takes_others(match, object);
    }
    if (!takes_property(match, object, name->value)) {
        return false;
    }
    object->child = grammar_property_of(grammar_of(match), shape, name->value)->node;
    object->seen =
        shape->object.is_ordered ? name->value + 1 : object->seen | UINT64_C(1) << name->value;
    return true;
}

static FreeRun frame_free_run(const JsonMatch *match, const MatchFrame *frame) {
    const GrammarShape *shape = frame_shape(match, frame);
    if (shape->kind == SHAPE_TEXT) {
        return automaton_free_run(grammar_of(match), shape, frame->state, match->characters);
    }
    const bool is_free =
        shape->kind == SHAPE_OBJECT && frame_takes_others(match, object_of_key(match, frame));
    return is_free ? (FreeRun){GRAMMAR_ENDLESS, ALL_CLASSES} : (FreeRun){0};
}

#define INDENT_PER_LEVEL 4
#define OPEN_LEVELS (GRAMMAR_MAX_DEPTH + 2) /* one for each depth, plus the root and a string */

uint32_t match_slot_count(const Grammar *grammar) {
    return (OPEN_LEVELS + MATCH_MAX_RUN + 2) * (grammar->width + 1);
}

static MatchSlot *slot_at(const JsonMatch *match, uint32_t index) {
    return &match->space->slots[index];
}

static uint32_t frame_count(const JsonMatch *match, uint32_t level) {
    return slot_at(match, level)->head.count;
}

static uint32_t level_above(const JsonMatch *match, uint32_t level) {
    return slot_at(match, level)->head.above;
}

/* Starts a new level (one value's frames) at slot `match->top`. level_commit makes it current. */
static bool level_begin(const JsonMatch *match, uint32_t above) {
    if (match->top + 1 + match->space->grammar.width > match->space->slot_count) {
        return false;
    }
    slot_at(match, match->top)->head.count = 0;
    slot_at(match, match->top)->head.above = above;
    return true;
}

/* Adds `frame` to the new level. A full level drops it, which only narrows what is accepted. */
static void level_add(const JsonMatch *match, const MatchFrame *frame) {
    MatchSlot *head = slot_at(match, match->top);
    if (head->head.count < match->space->grammar.width) {
        head[++head->head.count].frame = *frame;
    }
}

static bool level_commit(JsonMatch *match) {
    match->level = match->top;
    match->top += 1 + frame_count(match, match->level);
    return frame_count(match, match->level) > 0;
}

bool match_start(JsonMatch *match, uint32_t node) {
    *match = (JsonMatch){.space = match->space, .top = match->top, .phase = MATCH_VALUE};
    if (!level_begin(match, 0)) {
        return false;
    }
    level_add(match, &(MatchFrame){.child = node});
    return level_commit(match);
}

static bool advance(JsonMatch *match, FrameStep *step, const void *argument) {
    if (!level_begin(match, level_above(match, match->level))) {
        return false;
    }
    bool changed = false;
    for (uint32_t i = 0; i < frame_count(match, match->level); i++) {
        const MatchFrame *old = level_frame(match, match->level, i);
        MatchFrame frame = *old;
        const bool matches = step(match, &frame, argument);
        if (matches) {
            level_add(match, &frame);
        }
        changed = changed || !matches || frame.seen != old->seen || frame.child != old->child;
    }
    return !changed || level_commit(match);
}

/* Adds a frame for shape `index` to the new level. Parents that allow one shape share a frame. */
static void level_add_shape(const JsonMatch *match, uint32_t index, uint64_t parent) {
    const Grammar *grammar = grammar_of(match);
    const GrammarShape *shape = grammar_shape_at(grammar, index);
    for (uint32_t i = 1; i <= frame_count(match, match->top); i++) {
        MatchFrame *known = &slot_at(match, match->top + i)->frame;
        if (known->shape == index) {
            known->parents |= parent;
            return;
        }
    }
    MatchFrame frame = {.parents = parent, .shape = index};
    if (shape->kind == SHAPE_STRINGS || shape->kind == SHAPE_WORDS) {
        frame.words = shape->words;
    } else if (shape->kind == SHAPE_ARRAY) {
        frame.child = grammar_item(grammar, shape, 0);
    }
    level_add(match, &frame);
}

static void level_add_node(const JsonMatch *match, uint32_t node, ValueClass class,
                           uint32_t parent) {
    const Grammar *grammar = grammar_of(match);
    const TableSpan shapes = grammar_node_at(grammar, node)->shapes;
    for (uint32_t i = shapes.first; i < shapes.first + shapes.count; i++) {
        const GrammarShape *shape = grammar_shape_at(grammar, grammar_listed(grammar, i));
        if (shape_class(shape) == class && height_fits(match, shape->height)) {
            level_add_shape(match, grammar_listed(grammar, i), UINT64_C(1) << parent);
        }
    }
}

static void enter(JsonMatch *match, MatchPhase phase) {
    match->phase = phase;
    match->characters = match->bytes = 0;
    match->number = (NumberPrefix){0}; /* this also zeroes `reader`, which shares its memory */
}

static bool open_value(JsonMatch *match, ValueClass class) {
    static const MatchPhase phases[] = {MATCH_FIRST_KEY, MATCH_FIRST_ITEM, MATCH_STRING,
                                        MATCH_BARE};
    if (!level_begin(match, match->level)) {
        return false;
    }
    for (uint32_t i = 0; i < frame_count(match, match->level); i++) {
        level_add_node(match, level_frame(match, match->level, i)->child, class, i);
    }
    enter(match, phases[class]);
    match->depth += class == CLASS_OBJECT || class == CLASS_ARRAY;
    return level_commit(match);
}

static bool close_value(JsonMatch *match) {
    const uint32_t above = level_above(match, match->level);
    uint64_t parents = 0;
    for (uint32_t i = 0; i < frame_count(match, match->level); i++) {
        const MatchFrame *frame = level_frame(match, match->level, i);
        parents |= frame_may_end(match, frame) ? frame->parents : 0;
    }
    if (!level_begin(match, level_above(match, above))) {
        return false;
    }
    for (; parents != 0; parents &= parents - 1) {
        MatchFrame parent = *level_frame(match, above, __builtin_ctzll(parents));
        parent.count++;
        level_add(match, &parent);
    }
    match->depth -= match->phase != MATCH_STRING && match->phase != MATCH_BARE;
    match->phase = match->depth == 0 ? MATCH_DONE : MATCH_AFTER_VALUE;
    return level_commit(match);
}

static bool open_key(JsonMatch *match) {
    if (!level_begin(match, match->level)) {
        return false;
    }
    for (uint32_t i = 0; i < frame_count(match, match->level); i++) {
        const MatchFrame *object = level_frame(match, match->level, i);
        const GrammarShape *shape = frame_shape(match, object);
        if (shape->words.count == 0 && frame_takes_others(match, object)) {
            level_add_node(match, shape->object.other_names, CLASS_STRING, i);
        } else if (frame_takes_keys(match, object)) {
            level_add(match, &(MatchFrame){.parents = UINT64_C(1) << i,
                                           .words = shape->words,
                                           .shape = object->shape});
        }
    }
    enter(match, MATCH_STRING);
    match->in_key = true;
    return level_commit(match);
}

static bool close_key(JsonMatch *match) {
    const uint32_t above = level_above(match, match->level);
    if (!level_begin(match, level_above(match, above))) {
        return false;
    }
    for (uint32_t parent = 0; parent < frame_count(match, above); parent++) {
        for (uint32_t i = 0; i < frame_count(match, match->level); i++) {
            const MatchFrame *key = level_frame(match, match->level, i);
            MatchFrame object = *level_frame(match, above, parent);
            if ((key->parents >> parent & 1) != 0 && frame_take_key(match, &object, key)) {
                level_add(match, &object);
                break;
            }
        }
    }
    match->phase = MATCH_COLON;
    match->in_key = false;
    return level_commit(match);
}

static bool push_in_string(JsonMatch *match, uint8_t byte) {
    CharacterChoice choice;
    const StringEvent event = string_reader_push(&match->reader, byte, &choice);
    if (event == STRING_END) {
        return match->in_key ? close_key(match) : close_value(match);
    }
    if (event != STRING_CHARACTER) {
        return event == STRING_PART && advance(match, frame_await_character, &choice);
    }
    const uint32_t code = choice.ranges[0].low;
    const bool matches = advance(match, frame_take_character, choice.ranges);
    match->characters++;
    match->bytes += 1 + (code >= 0x80) + (code >= 0x800) + (code >= 0x10000);
    return matches;
}

static bool is_bare(uint8_t byte) {
    return (byte >= 'a' && byte <= 'z') || (byte >= '0' && byte <= '9') || byte == '-' ||
           byte == '+' || byte == '.' || byte == 'E';
}

static bool push_bare(JsonMatch *match, uint8_t byte) {
    number_prefix_push(&match->number, byte);
    const bool matches = advance(match, frame_take_bare_byte, &byte);
    match->bytes++;
    return matches;
}

static bool push_value(JsonMatch *match, uint8_t byte) {
    if (is_bare(byte)) {
        return open_value(match, CLASS_BARE) && push_bare(match, byte);
    }
    return (byte == '{' && open_value(match, CLASS_OBJECT)) ||
           (byte == '[' && open_value(match, CLASS_ARRAY)) ||
           (byte == '"' && open_value(match, CLASS_STRING));
}

static bool push_after_value(JsonMatch *match, uint8_t byte) {
    const bool in_object =
        frame_shape(match, level_frame(match, match->level, 0))->kind == SHAPE_OBJECT;
    if (byte == ',') {
        match->phase = in_object ? MATCH_KEY : MATCH_VALUE;
        return advance(match, frame_take_comma, NULL);
    }
    return byte == (in_object ? '}' : ']') && close_value(match);
}

/* Allows only one space, or a new line and its indentation, so that a model cannot loop here. */
static bool push_space(JsonMatch *match, uint8_t byte) {
    if (match->gap++ == 0) {
        match->gap_limit = byte == '\n' ? 1 + INDENT_PER_LEVEL * match->depth : 1;
        return match->depth > 0;
    }
    return byte != '\n' && match->gap <= match->gap_limit;
}

bool match_push(JsonMatch *match, uint8_t byte) {
    if (match->phase == MATCH_STRING) {
        return push_in_string(match, byte);
    }
    if (match->phase == MATCH_BARE) {
        return is_bare(byte) ? push_bare(match, byte)
                             : close_value(match) && match_push(match, byte);
    }
    if (byte == ' ' || byte == '\n' || byte == '\t') {
        return push_space(match, byte);
    }
    match->gap = 0;
    switch (match->phase) {
    case MATCH_VALUE:
        return push_value(match, byte);
    case MATCH_FIRST_ITEM:
        return byte == ']' ? close_value(match) : push_value(match, byte);
    case MATCH_FIRST_KEY:
        return byte == '}' ? close_value(match) : byte == '"' && open_key(match);
    case MATCH_KEY:
        return byte == '"' && open_key(match);
    case MATCH_COLON:
        match->phase = MATCH_VALUE;
        return byte == ':';
    case MATCH_AFTER_VALUE:
        return push_after_value(match, byte);
    default:
        return false;
    }
}

bool match_end_value(JsonMatch *match) {
    return match->phase == MATCH_BARE
               ? close_value(match)
               : match->phase == MATCH_AFTER_VALUE || match->phase == MATCH_DONE;
}

bool match_may_end(const JsonMatch *match) {
    JsonMatch trial = *match;
    return match_end_value(&trial) && trial.phase == MATCH_DONE;
}

/* Moves a level and those enclosing it down to `match->top`, and returns its new slot. A level
 * always lies after the one that encloses it, so none is overwritten early. */
static uint32_t compact_level(JsonMatch *match, uint32_t level, uint32_t levels_above) {
    const uint32_t above =
        levels_above > 0 ? compact_level(match, level_above(match, level), levels_above - 1) : 0;
    const uint32_t moved = match->top, slots = 1 + frame_count(match, level);
    memmove(slot_at(match, moved), slot_at(match, level), slots * sizeof(MatchSlot));
    slot_at(match, moved)->head.above = above;
    match->top += slots;
    return moved;
}

void match_compact(JsonMatch *match) {
    const bool in_scalar = match->phase == MATCH_STRING || match->phase == MATCH_BARE;
    match->top = 0;
    match->level = compact_level(match, match->level, match->depth + in_scalar);
}

FreeRun match_free_run(const JsonMatch *match) {
    const bool is_idle = match->phase == MATCH_STRING && string_reader_is_idle(&match->reader);
    FreeRun best = {0};
    for (uint32_t i = 0; is_idle && i < frame_count(match, match->level); i++) {
        const FreeRun run = frame_free_run(match, level_frame(match, match->level, i));
        best = run.classes > best.classes ? run : best;
    }
    return best;
}

/* The next byte of the first name that `key` may still be, if that is required or the only one. */
static int expected_in_key(const JsonMatch *match, const MatchFrame *key) {
    const Grammar *grammar = grammar_of(match);
    const MatchFrame *object = object_of_key(match, key);
    const GrammarShape *shape = frame_shape(match, object);
    uint32_t open = 0, best = 0, best_position = UINT32_MAX;
    for (uint32_t i = key->words.first; i < key->words.first + key->words.count; i++) {
        const uint32_t position = grammar_word_at(grammar, i)->value;
        if (!takes_property(match, object, position)) {
            continue;
        }
        if (open++ == 0 || position < best_position) {
            best = i;
            best_position = position;
        }
    }
    if (open == 0 ||
        (open > 1 && !grammar_property_of(grammar, shape, best_position)->is_required)) {
        return -1;
    }
    const TextView name = grammar_word_text(grammar, best);
    if (match->bytes == name.length) {
        return '"';
    }
    const uint8_t byte = name.data[match->bytes];
    return byte >= ' ' && byte < 0x80 && byte != '"' && byte != '\\' ? byte : -1;
}

int match_expected_byte(const JsonMatch *match) {
    const MatchFrame *frame = level_frame(match, match->level, 0);
    if (match->depth == 0 || frame_count(match, match->level) != 1 ||
        frame_shape(match, frame)->kind != SHAPE_OBJECT) {
        return -1;
    }
    if (match->phase == MATCH_STRING) {
        return string_reader_is_idle(&match->reader) ? expected_in_key(match, frame) : -1;
    }
    if (match->phase != MATCH_FIRST_KEY && match->phase != MATCH_AFTER_VALUE) {
        return -1;
    }
    if (missing_count(match, frame) > 0) {
        return match->phase == MATCH_FIRST_KEY ? '"' : ',';
    }
    const TableSpan names = frame_shape(match, frame)->words;
    return names.count > 0 && !takes_some_name(match, frame, names) ? '}' : -1;
}
