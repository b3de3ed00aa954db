#include "chat/reply_place.h"

#include <string.h>

#define SHORTEST_FENCE 3

static bool is_one_of(uint8_t byte, const char *bytes) {
    return byte != '\0' && strchr(bytes, byte) != NULL;
}

static void close_code(PlaceTracker *tracker) {
    tracker->code = 0;
    tracker->is_block = false;
    tracker->codes_closed++;
}

/* Models nest blocks without lengthening the outer fence, so a fence that names a language opens
 * another. */
static void end_fence_in_block(PlaceTracker *tracker, uint8_t next) {
    if (tracker->run_starts_line && is_alphanumeric(next)) {
        tracker->inner_blocks += tracker->inner_blocks < UINT8_MAX;
    } else if (tracker->run_starts_line || is_blank(next)) {
        tracker->inner_blocks > 0 ? (void)tracker->inner_blocks-- : close_code(tracker);
    }
}

static void end_run(PlaceTracker *tracker, uint8_t next) {
    const uint8_t run = tracker->run;
    if (tracker->last == '~' && (run < SHORTEST_FENCE || !tracker->run_starts_line)) {
        return;
    }
    if (tracker->is_block && run >= tracker->code) {
        end_fence_in_block(tracker, next);
    } else if (run == tracker->code) {
        close_code(tracker);
    } else if (tracker->code == 0 && (run > 1 || !is_blank(next))) {
        tracker->code = run;
    }
}

void place_push(PlaceTracker *tracker, uint8_t byte) {
    if (tracker->run > 0 && byte != tracker->last) {
        end_run(tracker, byte);
        tracker->run = 0;
    }
    if (byte == '`' || byte == '~') {
        if (tracker->run == 0) {
            tracker->run_starts_line = !tracker->has_text || tracker->last_visible == '\n';
        }
        tracker->run += tracker->run < UINT8_MAX;
    } else if (byte == '\n') { /* A span ends with its line, and a fence starts a block. */
        tracker->is_block = tracker->code >= SHORTEST_FENCE;
        tracker->code *= tracker->is_block;
    }
    tracker->after_opening_quote = (byte == '"' || byte == '\'') &&
                                   (!tracker->has_text || is_one_of(tracker->last, " \t\n([{="));
    tracker->has_text = tracker->has_text || !is_blank(byte);
    tracker->last_visible = byte == ' ' || byte == '\t' ? tracker->last_visible : byte;
    tracker->last = byte;
}

MarkerPlace place_of_next(const PlaceTracker *tracker) {
    PlaceTracker ahead = *tracker;
    if (ahead.run > 0) {
        end_run(&ahead, '<');
    }
    if (!ahead.has_text || ahead.after_opening_quote) {
        return ahead.has_text ? PLACE_IN_QUOTES : PLACE_OPENING;
    }
    if (ahead.code > 0) {
        return PLACE_IN_CODE;
    }
    if (ahead.last == ' ' || ahead.last == '\t' || ahead.last == '(') {
        return is_one_of(ahead.last_visible, ".!?") ? PLACE_APART : PLACE_IN_SENTENCE;
    }
    return is_alphanumeric(ahead.last) ? PLACE_AFTER_WORD : PLACE_APART;
}
