#include "chat/digest.h"

#include "chat/request.h"

#include <string.h>

#define END_MESSAGES 16 /* that are kept at either end, where templates have rules of their own */
#define MAX_SUCCESSIONS 256

/* A message, and for one with calls all that follows up to their last result. */
typedef struct Exchange {
    uint32_t start, end;
    uint64_t kind; /* a hash of all in it that a repair depends on */
} Exchange;

typedef struct Successions {
    uint64_t seen[MAX_SUCCESSIONS];
    size_t count;
} Successions;

static uint64_t mix(uint64_t hash, uint64_t number) {
    hash = (hash ^ number) * UINT64_C(0x9e3779b97f4a7c15);
    return hash ^ hash >> 32;
}

static uint64_t mix_member(uint64_t hash, const Value *member) {
    if (member == NULL) {
        return mix(hash, UINT64_MAX);
    }
    const TextView text = value_text(member);
    hash = mix(hash, member->kind);
    hash = mix(hash, (text.length > 0) + (strspn(text.data, " \n\r\t") < text.length));
    return mix(hash, memmem(text.data, text.length, "<|", 2) != NULL);
}

static uint64_t mix_message(uint64_t hash, const Value *message) {
    static const char *const keys[] = {"content", "name", "tool_call_id"};
    const TextView role = value_text(value_get(message, "role"));
    for (size_t i = 0; i < role.length; i++) {
        hash = mix(hash, (uint8_t)role.data[i]);
    }
    for (size_t i = 0; i < COUNT_OF(keys); i++) {
        hash = mix_member(hash, value_get(message, keys[i]));
    }
    return mix_member(hash, request_reasoning(message));
}

static uint64_t mix_call(uint64_t hash, const PastCall *call) {
    const bool repeats_id = call->last_with_id == NULL;
    hash = mix(hash, call->source->count);
    hash = mix_member(hash, value_get(value_get(call->source, "function"), "arguments"));
    return mix(hash, 4U * call->needs_object + 2U * repeats_id + (call->new_id[0] != '\0'));
}

static Exchange read_exchange(const Value *messages, const CallLinks *links, uint32_t start) {
    Exchange read = {start, start + 1, 0};
    for (uint32_t at = start; at < read.end; at++) {
        const Value *message = &messages->items[at];
        read.kind = mix(mix_message(read.kind, message), links[at].answered != NULL);
        for (uint32_t i = 0; i < value_array_length(value_get(message, "tool_calls")); i++) {
            read.kind = mix_call(read.kind, &links[at].calls[i]);
            read.end = (uint32_t)size_max(read.end, links[at].calls[i].last_result + 1);
        }
    }
    return read;
}

/* Once the table is full, all that it lacks stays new. */
static bool note_succession(Successions *known, const Exchange *before, const Exchange *after) {
    const uint64_t pair = mix(mix(1, before->kind), after->kind);
    for (size_t i = 0; i < known->count; i++) {
        if (known->seen[i] == pair) {
            return false;
        }
    }
    if (known->count < MAX_SUCCESSIONS) {
        known->seen[known->count++] = pair;
    }
    return true;
}

/* A stretch that has nothing new and leads back to the kind before it is cut out. So no exchange
 * comes to follow a kind that it does not follow in the conversation. */
static uint32_t keep_exchanges(const Value *messages, const CallLinks *links, Exchange *kept) {
    Successions known = {0};
    uint32_t count = 0, last_needed = 0;
    for (uint32_t start = 0; start < messages->count;) {
        const Exchange next = read_exchange(messages, links, start);
        start = next.end;
        if (count == 0 || note_succession(&known, &kept[count - 1], &next) ||
            next.start < END_MESSAGES || next.end + END_MESSAGES > messages->count) {
            last_needed = count;
        }
        uint32_t same = last_needed;
        while (same < count && kept[same].kind != next.kind) {
            same++;
        }
        if (same == count) {
            kept[count] = next;
        }
        count = same + 1;
    }
    return count;
}

const Value *digest_messages(Arena *arena, const Value *messages, const CallLinks *links) {
    Exchange *kept = ledger_alloc(arena->ledger, messages->count * sizeof *kept);
    if (kept == NULL) {
        return NULL;
    }
    const uint32_t count = keep_exchanges(messages, links, kept);
    uint32_t length = 0;
    for (uint32_t i = 0; i < count; i++) {
        length += kept[i].end - kept[i].start;
    }
    Value *digest =
        length < messages->count ? arena_alloc(arena, ((size_t)length + 1) * sizeof *digest) : NULL;
    if (digest != NULL) {
        *digest = (Value){.kind = VALUE_ARRAY, .count = length, .items = digest + 1};
        void *end = digest + 1;
        for (uint32_t i = 0; i < count; i++) {
            end = mempcpy(end, &messages->items[kept[i].start],
                          (kept[i].end - kept[i].start) * sizeof *digest);
        }
    }
    ledger_free(kept);
    return length < messages->count ? digest : messages;
}
