#include "chat/parser/markers.h"

#include <string.h>

static bool is_alphanumeric(uint8_t byte) {
    return (byte >= '0' && byte <= '9') || ((byte | 0x20) >= 'a' && (byte | 0x20) <= 'z');
}

typedef struct CandidateStep {
    const ReplyRules *rules;
    const MarkerCandidates *current;
    MarkerCandidates next;
    uint8_t byte;
    bool has_name; /* a candidate in `next` has read some of a tool's name */
} CandidateStep;

static void keep(CandidateStep *step, uint8_t transition, size_t position) {
    const char *pattern = step->rules->syntax->transitions[transition].pattern;
    MarkerCandidates *next = &step->next;
    const bool is_sure = candidates_are_sure(next, transition);
    for (; pattern[position] != '\0' && strchr(")^!", pattern[position]) != NULL; position++) {
        next->has_tag |= pattern[position] == '^' && is_sure;
        next->is_committed |= pattern[position] == '!' && is_sure && next->place == PLACE_OPENING;
    }
    if (next->count < MAX_CANDIDATES) {
        next->items[next->count].transition = transition;
        next->items[next->count++].position = position;
        step->has_name |= next->tool.length > 0 && memchr(pattern, '@', position) != NULL;
        if (pattern[position] == '\0' && next->complete == 0) {
            next->complete = 1 + transition;
        }
    }
}

static void follow(CandidateStep *step, uint8_t transition, size_t position);

static void follow_name(CandidateStep *step, uint8_t transition, size_t position) {
    MarkerCandidates *next = &step->next;
    ToolName tool = step->current->tool;
    if (tool_name_push(&tool, step->rules, step->byte)) {
        next->tool = tool;
        step->has_name = true;
        keep(step, transition, position);
    } else if (tool_name_is_whole(&tool, step->rules)) {
        const uint8_t before = next->count;
        follow(step, transition, position + 1);
        next->is_committed |= next->count > before && next->has_tag;
    }
}

/* Matches `step->byte` at `position` in a pattern, and adds each way forward to `step->next`. */
static void follow(CandidateStep *step, uint8_t transition, size_t position) {
    const char *pattern = step->rules->syntax->transitions[transition].pattern;
    const uint8_t expected = pattern[position], byte = step->byte;
    if (expected == '(') {
        follow(step, transition, position + 1);
        follow(step, transition, strchr(pattern + position, ')') - pattern);
    } else if (expected == ')' || (expected == '~' && !is_blank(byte))) {
        follow(step, transition, position + 1);
    } else if (expected == '~') {
        if (step->current->blanks < MAX_MARKER_BLANKS) {
            keep(step, transition, position);
        }
    } else if (expected == '@') {
        follow_name(step, transition, position);
    } else if (expected == '#' ? is_alphanumeric(byte) : byte == expected) {
        keep(step, transition, position + 1);
    }
}

MarkerCandidates candidates_advance(const MarkerCandidates *candidates, const ReplyRules *rules,
                                    uint8_t byte) {
    CandidateStep step = {rules, candidates, *candidates, byte, false};
    step.next.count = step.next.complete = 0;
    step.next.is_long = candidates->last != '\0';
    step.next.last = byte;
    step.next.blanks = is_blank(byte) ? candidates->blanks + 1 : 0;
    for (uint8_t i = 0; i < candidates->count; i++) {
        follow(&step, candidates->items[i].transition, candidates->items[i].position);
    }
    if (!step.has_name) { /* another candidate may now start a name */
        step.next.tool = (ToolName){0};
    }
    return step.next;
}

#define SHORTEST_FENCE 3

static bool is_one_of(uint8_t byte, const char *bytes) {
    return byte != '\0' && strchr(bytes, byte) != NULL;
}

static void close_code(PlaceTracker *tracker) {
    tracker->code = 0;
    tracker->is_block = false;
    tracker->codes_closed++;
}

/* Models nest code blocks without lengthening the outer fence, so a fence that names a language
 * opens an inner block. */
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
    } else if (byte == '\n') { /* ends a code span, but turns an open fence into a block */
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
