#include "grammar/match.h"

#include "base/size.h"
#include "grammar/frames.h"

#include <string.h>

#define INDENT_A_LEVEL 4
#define OPEN_LEVELS (GRAMMAR_MAX_DEPTH + 2) /* with the root's and that of a string */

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

/* A draft is a level at `top`, which counts only once it is kept. */
static bool draft_begin(const JsonMatch *match, uint32_t above) {
    if (match->top + 1 + match->space->grammar.width > match->space->slot_count) {
        return false;
    }
    slot_at(match, match->top)->head.count = 0;
    slot_at(match, match->top)->head.above = above;
    return true;
}

/* Leaving a frame out only narrows what is taken. */
static void draft_add(const JsonMatch *match, const MatchFrame *frame) {
    MatchSlot *head = slot_at(match, match->top);
    if (head->head.count < match->space->grammar.width) {
        head[++head->head.count].frame = *frame;
    }
}

static bool draft_keep(JsonMatch *match) {
    match->level = match->top;
    match->top += 1 + frame_count(match, match->level);
    return frame_count(match, match->level) > 0;
}

bool match_start(JsonMatch *match, const MatchSpace *space, uint32_t node) {
    *match = (JsonMatch){.space = space, .top = match->top, .phase = MATCH_VALUE};
    if (!draft_begin(match, 0)) {
        return false;
    }
    draft_add(match, &(MatchFrame){.child = node});
    return draft_keep(match);
}

static bool advance(JsonMatch *match, FrameStep *step, const void *argument) {
    if (!draft_begin(match, level_above(match, match->level))) {
        return false;
    }
    bool changed = false;
    for (uint32_t i = 0; i < frame_count(match, match->level); i++) {
        const MatchFrame *old = level_frame(match, match->level, i);
        MatchFrame frame = *old;
        const bool lives = step(match, &frame, argument);
        if (lives) {
            draft_add(match, &frame);
        }
        changed = changed || !lives || frame.seen != old->seen || frame.child != old->child;
    }
    return !changed || draft_keep(match);
}

static void draft_shape(const JsonMatch *match, uint32_t index, uint64_t parent) {
    const Grammar *grammar = &match->space->grammar;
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
    draft_add(match, &frame);
}

static void draft_node(const JsonMatch *match, uint32_t node, ValueClass class, uint32_t parent) {
    const Grammar *grammar = &match->space->grammar;
    const TableSpan shapes = grammar_node_at(grammar, node)->shapes;
    for (uint32_t i = shapes.first; i < shapes.first + shapes.count; i++) {
        const GrammarShape *shape = grammar_shape_at(grammar, grammar_listed(grammar, i));
        if (shape_class(shape) == class && frame_has_room_for(match, shape->height)) {
            draft_shape(match, grammar_listed(grammar, i), UINT64_C(1) << parent);
        }
    }
}

static void enter(JsonMatch *match, MatchPhase phase) {
    match->phase = phase;
    match->characters = match->bytes = 0;
    if (phase == MATCH_STRING) {
        match->reader = (StringReader){0};
    } else {
        match->number = (NumberPrefix){0};
    }
}

static bool open_value(JsonMatch *match, ValueClass class) {
    static const MatchPhase phases[] = {MATCH_FIRST_KEY, MATCH_FIRST_ITEM, MATCH_STRING,
                                        MATCH_BARE};
    if (!draft_begin(match, match->level)) {
        return false;
    }
    for (uint32_t i = 0; i < frame_count(match, match->level); i++) {
        draft_node(match, level_frame(match, match->level, i)->child, class, i);
    }
    enter(match, phases[class]);
    match->depth += class == CLASS_OBJECT || class == CLASS_ARRAY;
    return draft_keep(match);
}

static bool close_value(JsonMatch *match) {
    const uint32_t above = level_above(match, match->level);
    uint64_t parents = 0;
    for (uint32_t i = 0; i < frame_count(match, match->level); i++) {
        MatchFrame frame = *level_frame(match, match->level, i);
        parents |= frame_end_value(match, &frame, NULL) ? frame.parents : 0;
    }
    if (!draft_begin(match, level_above(match, above))) {
        return false;
    }
    for (; parents != 0; parents &= parents - 1) {
        MatchFrame parent = *level_frame(match, above, __builtin_ctzll(parents));
        parent.count++;
        draft_add(match, &parent);
    }
    match->depth -= match->phase != MATCH_STRING && match->phase != MATCH_BARE;
    match->phase = match->depth == 0 ? MATCH_DONE : MATCH_AFTER_VALUE;
    return draft_keep(match);
}

static bool open_key(JsonMatch *match) {
    if (!draft_begin(match, match->level)) {
        return false;
    }
    for (uint32_t i = 0; i < frame_count(match, match->level); i++) {
        const MatchFrame *object = level_frame(match, match->level, i);
        const GrammarShape *shape = frame_shape(match, object);
        if (shape->words.count == 0 && frame_takes_others(match, object)) {
            draft_node(match, shape->object.other_names, CLASS_STRING, i);
        } else if (frame_takes_keys(match, object)) {
            draft_add(match, &(MatchFrame){.parents = UINT64_C(1) << i,
                                           .words = shape->words,
                                           .shape = object->shape});
        }
    }
    enter(match, MATCH_STRING);
    match->in_key = true;
    return draft_keep(match);
}

static bool close_key(JsonMatch *match) {
    const uint32_t above = level_above(match, match->level);
    if (!draft_begin(match, level_above(match, above))) {
        return false;
    }
    for (uint32_t parent = 0; parent < frame_count(match, above); parent++) {
        for (uint32_t i = 0; i < frame_count(match, match->level); i++) {
            const MatchFrame *key = level_frame(match, match->level, i);
            MatchFrame object = *level_frame(match, above, parent);
            if ((key->parents >> parent & 1) != 0 && frame_take_key(match, &object, key)) {
                draft_add(match, &object);
                break;
            }
        }
    }
    match->phase = MATCH_COLON;
    match->in_key = false;
    return draft_keep(match);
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
    const bool lives = advance(match, frame_take_character, &choice);
    match->characters++;
    match->bytes += 1 + (code >= 0x80) + (code >= 0x800) + (code >= 0x10000);
    return lives;
}

static bool is_bare(uint8_t byte) {
    return (byte >= 'a' && byte <= 'z') || (byte >= '0' && byte <= '9') || byte == '-' ||
           byte == '+' || byte == '.' || byte == 'E';
}

static bool push_bare(JsonMatch *match, uint8_t byte) {
    number_prefix_push(&match->number, byte);
    const bool lives = advance(match, frame_take_bare_byte, &byte);
    match->bytes++;
    return lives;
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

/* A gap is one space, or a new line and its indentation, so a model cannot get lost in it. */
static bool push_space(JsonMatch *match, uint8_t byte) {
    if (match->gap++ == 0) {
        match->gap_limit = byte == '\n' ? 1 + INDENT_A_LEVEL * match->depth : 1;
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

/* Returns where the level has moved to. A level always lies after the one above it. */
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
        best = run.sorts > best.sorts ? run : best;
    }
    return best;
}
