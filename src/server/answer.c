#include "server/answer.h"

#include <math.h>
#include <string.h>

/* Logprobs never go below this, as in OpenAI's API, because JSON cannot spell minus infinity. */
#define MIN_LOGPROB (-9999.0)
/* A pass adds a few hundred bytes. A log grows much earlier, so a refused loan can be tried again.
 */
#define LOG_HEADROOM_BYTES (FIRST_LOG_BYTES / 2)

/* Starts a record in Answer's `records`. The record's logprobs follow, and then its text. */
typedef struct RecordHeader {
    uint32_t kind : 3;
    uint32_t logprob_count : 5;
    uint32_t text_length : 24;
} RecordHeader;

bool answer_reserve(Answer *answer, Ledger *first_logs) {
    answer->records = ledger_alloc(first_logs, FIRST_LOG_BYTES);
    answer->capacity = answer->records != NULL ? FIRST_LOG_BYTES : 0;
    return answer->records != NULL;
}

static bool has_grown(const Answer *answer) {
    return answer->capacity > FIRST_LOG_BYTES;
}

static bool move_log(Answer *answer, Ledger *ledger, size_t capacity) {
    uint8_t *copy = answer->records != NULL ? ledger_alloc(ledger, capacity) : NULL;
    if (copy != NULL) {
        memcpy(copy, answer->records, atomic_load(&answer->size));
        ledger_free(answer->records);
        answer->records = copy;
        answer->capacity = capacity;
    }
    return copy != NULL;
}

static size_t next_capacity(const Answer *answer) {
    return answer->capacity + size_min(answer->capacity, MIB);
}

uint64_t answer_growth_bytes(const Answer *answer) {
    if (answer->capacity - atomic_load(&answer->size) >= LOG_HEADROOM_BYTES) {
        return 0;
    }
    return ledger_cost(next_capacity(answer)) - (has_grown(answer) ? answer->capacity : 0);
}

void answer_grow(Answer *answer, Ledger *ledger) {
    const size_t capacity = next_capacity(answer);
    if (!has_grown(answer)) {
        (void)move_log(answer, ledger, capacity);
        return;
    }
    uint8_t *records = ledger_resize(ledger, answer->records, capacity);
    if (records != NULL) {
        answer->records = records;
        answer->capacity = capacity;
    }
}

bool answer_compact(Answer *answer, Ledger *ledger) {
    return has_grown(answer) || move_log(answer, ledger, atomic_load(&answer->size));
}

void answer_release(Answer *answer) {
    ledger_free(answer->records);
    answer->records = NULL;
}

void answer_restart(Answer *answer, bool may_have_been_read) {
    answer->write_offset = 0;
    answer->has_overflowed = false;
    if (!may_have_been_read) {
        atomic_store(&answer->size, 0);
        answer->part_kinds = 0;
    }
}

bool answer_is_replaying(const Answer *answer) {
    return answer->write_offset < atomic_load(&answer->size);
}

/* Writes the `k` largest logits to `top` in descending order, and returns how many it wrote. */
static uint32_t find_top_logits(const float *logits, uint32_t vocabulary, uint32_t k,
                                TokenLogprob *top) {
    uint32_t count = 0;
    for (uint32_t id = 0; id < vocabulary; id++) {
        if (count == k && !(logits[id] > top[count - 1].logprob)) {
            continue;
        }
        uint32_t at = count < k ? count++ : count - 1;
        for (; at > 0 && logits[id] > top[at - 1].logprob; at--) {
            top[at] = top[at - 1];
        }
        top[at] = (TokenLogprob){(int32_t)id, logits[id]};
    }
    return count;
}

static uint32_t compute_logprobs(const snug_token *token, uint32_t vocabulary,
                                 uint32_t top_logprobs, TokenLogprob *logprobs) {
    const float *logits = token->logits;
    const uint32_t found =
        find_top_logits(logits, vocabulary, (uint32_t)size_max(top_logprobs, 1), logprobs + 1);
    const float best = logprobs[1].logprob;
    double total = 0;
    for (uint32_t id = 0; id < vocabulary; id++) {
        total += expf(logits[id] - best);
    }
    logprobs[0] = (TokenLogprob){token->id, logits[token->id]};
    const uint32_t count = 1 + (uint32_t)size_min(found, top_logprobs);
    for (TokenLogprob *entry = logprobs; entry < logprobs + count; entry++) {
        const double normalised = (double)entry->logprob - best - log(total);
        entry->logprob = (float)fmax(normalised, MIN_LOGPROB);
    }
    return count;
}

static bool append(Answer *answer, const snug_part *part, const TokenLogprob *logprobs,
                   uint32_t logprob_count) {
    if (part->text_length == 0 && logprob_count == 0) {
        return true;
    }
    const RecordHeader header = {part->kind, logprob_count, part->text_length};
    const size_t logprob_bytes = logprob_count * sizeof *logprobs;
    const size_t bytes = sizeof header + logprob_bytes + part->text_length;
    if (header.text_length != part->text_length ||
        bytes > answer->capacity - answer->write_offset) {
        answer->has_overflowed = true;
        return false;
    }
    const TextView fields[] = {{(const char *)&header, sizeof header},
                               {(const char *)logprobs, logprob_bytes},
                               {part->text, part->text_length}};
    const bool is_replay = answer_is_replaying(answer);
    uint8_t *at = answer->records + answer->write_offset;
    for (size_t i = 0; i < COUNT_OF(fields); at += fields[i++].length) {
        if (fields[i].length > 0 && !is_replay) {
            memcpy(at, fields[i].data, fields[i].length);
        } else if (fields[i].length > 0 && memcmp(at, fields[i].data, fields[i].length) != 0) {
            return false;
        }
    }
    answer->part_kinds |= part->text_length > 0 ? 1U << part->kind : 0;
    answer->write_offset += bytes;
    return true;
}

bool answer_add(Answer *answer, const snug_token *token, uint32_t vocabulary,
                int32_t top_logprobs) {
    TokenLogprob logprobs[1 + MAX_TOP_LOGPROBS] = {0};
    const uint32_t logprob_count =
        top_logprobs >= 0 ? compute_logprobs(token, vocabulary, (uint32_t)top_logprobs, logprobs)
                          : 0;
    const snug_part plain = {SNUG_PART_CONTENT, token->text, token->text_length};
    const snug_part *parts = token->part_count > 0 ? token->parts : &plain;
    bool fits = true;
    for (size_t i = 0; fits && i < size_max(token->part_count, 1); i++) {
        fits = append(answer, &parts[i], logprobs, i == 0 ? logprob_count : 0);
    }
    atomic_store(&answer->size, size_max(answer->write_offset, atomic_load(&answer->size)));
    return fits;
}

bool answer_read(const Answer *answer, size_t *offset, AnswerDelta *delta) {
    if (*offset == atomic_load(&answer->size)) {
        return false;
    }
    const uint8_t *record = answer->records + *offset;
    RecordHeader header;
    memcpy(&header, record, sizeof header);
    const size_t logprob_bytes = header.logprob_count * sizeof(TokenLogprob);
    memcpy(delta->logprobs, record + sizeof header, logprob_bytes);
    delta->logprob_count = header.logprob_count;
    delta->kind = (snug_part_kind)header.kind;
    delta->text =
        (TextView){(const char *)record + sizeof header + logprob_bytes, header.text_length};
    *offset += sizeof header + logprob_bytes + header.text_length;
    return true;
}
