/* What one shape makes of the next piece of a value. Those that take a frame to change return
 * whether it is still possible. */
#ifndef SNUG_GRAMMAR_FRAMES_H
#define SNUG_GRAMMAR_FRAMES_H

#include "grammar/match.h"

typedef bool FrameStep(const JsonMatch *match, MatchFrame *frame, const void *argument);

/* The argument is a character_choice. A key's frame has the object's shape. */
FrameStep frame_take_character;
/* The same for part of a character. */
FrameStep frame_await_character;
/* The argument is the byte. */
FrameStep frame_take_bare_byte;
/* These have no argument. */
FrameStep frame_end_value;
FrameStep frame_take_comma;

bool frame_has_room_for(const JsonMatch *match, uint32_t height);
/* Whether an object may go on with a property that has no name in the schema. */
bool frame_takes_others(const JsonMatch *match, const MatchFrame *object);
bool frame_takes_keys(const JsonMatch *match, const MatchFrame *object);
/* Ends `key`, and readies `object` for its value. */
bool frame_take_key(const JsonMatch *match, MatchFrame *object, const MatchFrame *key);
FreeRun frame_free_run(const JsonMatch *match, const MatchFrame *frame);

static inline const GrammarShape *frame_shape(const JsonMatch *match, const MatchFrame *frame) {
    return grammar_shape_at(&match->space->grammar, frame->shape);
}

static inline const MatchFrame *level_frame(const JsonMatch *match, uint32_t level,
                                            uint32_t index) {
    return &match->space->slots[level + 1 + index].frame;
}

#endif
