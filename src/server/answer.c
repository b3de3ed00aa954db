#include "server/answer.h"

#include "base/size.h"

#include <math.h>
#include <string.h>

/* What OpenAI reports for a token that is all but impossible. JSON has no infinity. */
#define LEAST_LOG_PROBABILITY (-9999.0)

/* Its scores and its text follow. */
typedef struct Record {
    uint32_t kind : 3;
    uint32_t score_count : 5;
    uint32_t text_length : 24;
} Record;

uint64_t answer_score_bytes(uint32_t alternatives) {
    return (1 + alternatives) * sizeof(Score);
}

bool answer_reserve(Answer *answer, Ledger *ledger, uint64_t bytes) {
    answer->records = ledger_alloc(ledger, bytes);
    answer->capacity = answer->records != NULL ? bytes : 0;
    return answer->records != NULL;
}

bool answer_settle(Answer *answer, Ledger *ledger) {
    const size_t size = atomic_load(&answer->size);
    uint8_t *copy = answer->records != NULL ? ledger_alloc(ledger, size) : NULL;
    if (copy != NULL) {
        memcpy(copy, answer->records, size);
        ledger_free(answer->records);
        answer->records = copy;
        answer->capacity = size;
    }
    return copy != NULL;
}

void answer_release(Answer *answer) {
    ledger_free(answer->records);
    answer->records = NULL;
}

void answer_restart(Answer *answer, bool may_have_been_read) {
    answer->end = 0;
    if (!may_have_been_read) {
        atomic_store(&answer->size, 0);
        answer->kinds = 0;
    }
}

bool answer_has_diverged(const Answer *answer) {
    return answer->end < atomic_load(&answer->size);
}

/* Leaves the best `wanted` logits in `top`, in order, and returns how many there are. */
static uint32_t find_likeliest(const float *logits, uint32_t vocabulary, uint32_t wanted,
                               Score *top) {
    uint32_t count = 0;
    for (uint32_t id = 0; id < vocabulary; id++) {
        if (count == wanted && !(logits[id] > top[count - 1].log_probability)) {
            continue;
        }
        uint32_t at = count < wanted ? count++ : count - 1;
        for (; at > 0 && logits[id] > top[at - 1].log_probability; at--) {
            top[at] = top[at - 1];
        }
        top[at] = (Score){(int32_t)id, logits[id]};
    }
    return count;
}

static uint32_t score_token(const snug_token *token, uint32_t vocabulary, uint32_t alternatives,
                            Score *scores) {
    const float *logits = token->logits;
    const uint32_t found =
        find_likeliest(logits, vocabulary, (uint32_t)size_max(alternatives, 1), scores + 1);
    const float best = scores[1].log_probability;
    double total = 0;
    for (uint32_t id = 0; id < vocabulary; id++) {
        total += expf(logits[id] - best);
    }
    scores[0] = (Score){token->id, logits[token->id]};
    const uint32_t count = 1 + (uint32_t)size_min(found, alternatives);
    for (Score *each = scores; each < scores + count; each++) {
        const double normalised = (double)each->log_probability - best - log(total);
        each->log_probability = (float)fmax(normalised, LEAST_LOG_PROBABILITY);
    }
    return count;
}

static bool repeats(const uint8_t *at, const Record *head, const Score *scores, const char *text) {
    const size_t score_bytes = head->score_count * sizeof *scores;
    return memcmp(at, head, sizeof *head) == 0 &&
           memcmp(at + sizeof *head, (const uint8_t *)scores, score_bytes) == 0 &&
           (head->text_length == 0 ||
            memcmp(at + sizeof *head + score_bytes, text, head->text_length) == 0);
}

static bool append(Answer *answer, const snug_part *part, const Score *scores,
                   uint32_t score_count) {
    if (part->text_length == 0 && score_count == 0) {
        return true;
    }
    const Record head = {part->kind, score_count, part->text_length};
    const size_t score_bytes = score_count * sizeof *scores;
    const size_t bytes = sizeof head + score_bytes + part->text_length;
    if (head.text_length != part->text_length || bytes > answer->capacity - answer->end) {
        return false;
    }
    uint8_t *at = answer->records + answer->end;
    if (answer->end < atomic_load(&answer->size)) {
        const bool same = repeats(at, &head, scores, part->text);
        answer->end += same ? bytes : 0;
        return same;
    }
    memcpy(at, &head, sizeof head);
    memcpy(at + sizeof head, scores, score_bytes);
    if (part->text_length > 0) {
        memcpy(at + sizeof head + score_bytes, part->text, part->text_length);
        answer->kinds |= 1U << part->kind;
    }
    answer->end += bytes;
    return true;
}

bool answer_add(Answer *answer, const snug_token *token, uint32_t vocabulary,
                int32_t alternatives) {
    Score scores[1 + MAX_ALTERNATIVES] = {0};
    const uint32_t score_count =
        alternatives >= 0 ? score_token(token, vocabulary, (uint32_t)alternatives, scores) : 0;
    const snug_part plain = {SNUG_PART_CONTENT, token->text, token->text_length};
    const snug_part *parts = token->part_count > 0 ? token->parts : &plain;
    bool fits = true;
    for (size_t i = 0; fits && i < size_max(token->part_count, 1); i++) {
        fits = append(answer, &parts[i], scores, i == 0 ? score_count : 0);
    }
    atomic_store(&answer->size, size_max(answer->end, atomic_load(&answer->size)));
    return fits;
}

bool answer_read(const Answer *answer, size_t *offset, Piece *found) {
    if (*offset == atomic_load(&answer->size)) {
        return false;
    }
    const uint8_t *at = answer->records + *offset;
    Record head;
    memcpy(&head, at, sizeof head);
    const size_t score_bytes = head.score_count * sizeof(Score);
    memcpy(found->scores, at + sizeof head, score_bytes);
    found->score_count = head.score_count;
    found->part = (snug_part){(snug_part_kind)head.kind,
                              (const char *)at + sizeof head + score_bytes, head.text_length};
    *offset += sizeof head + score_bytes + head.text_length;
    return true;
}
