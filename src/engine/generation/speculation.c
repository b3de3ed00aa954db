#include "engine/generation/speculation.h"

#include "engine/generation/prefill.h"

#define FIRST_DRAFT_LENGTH 3
/* The shortest and the longest n-gram that is matched. */
#define LEAST_MATCH 2
#define MOST_MATCH 32
/* Drafting pauses for twice as long after each miss, up to 2^MOST_PAUSE_BITS - 1 decode steps. */
#define MOST_PAUSE_BITS 6
/* It pauses this long if the draft model's cache is lost, as that must then be computed again. */
#define TROUBLE_PAUSE 1024

Drafter drafter_start(Tenant *model, uint32_t vocabulary) {
    return (Drafter){.model = model, .vocabulary = vocabulary, .length = FIRST_DRAFT_LENGTH};
}

/* A recurrent state cannot be trimmed, so the last snapshot slot saves it for undoing a draft. */
static void save_before_draft(const Sequence *sequence) {
    if (sequence->cache->is_recurrent) {
        kv_cache_save(sequence->cache, sequence->index, sequence->cache->snapshots - 1);
    }
}

/* Finds the longest suffix of `text` that also occurs earlier, taking the latest occurrence.
 * Appends up to `most` of the tokens that followed it there, and returns their number. */
static uint32_t draft_from_ngrams(int32_t *text, uint32_t length, uint32_t most) {
    uint32_t best_match = LEAST_MATCH - 1;
    uint32_t best_end = 0;
    for (uint32_t end = length - 1; end > 0 && best_match < MOST_MATCH; end--) {
        uint32_t match = 0;
        while (match < end && match < MOST_MATCH &&
               text[end - 1 - match] == text[length - 1 - match]) {
            match++;
        }
        if (match > best_match) {
            best_match = match;
            best_end = end;
        }
    }
    /* A longer match is better evidence, and earns a longer draft. */
    const uint32_t count = best_end == 0 ? 0 : (uint32_t)size_min(most, 2 * best_match - 2);
    for (uint32_t i = 0; i < count; i++) {
        text[length + i] = text[best_end + i];
    }
    return count;
}

static snug_status draft_from_model(Drafter *drafter, const Sequence *target, uint32_t length,
                                    uint32_t most, uint32_t *drafted, snug_error *error) {
    const Graph *graph = drafter->model->model->graph;
    if (check_token_ids(graph, target->tokens, length, NULL) != SNUG_OK) {
        return SNUG_OK; /* the text has a token that only the target's larger vocabulary knows */
    }
    Sequence *sequence = drafter->model->prefixes.sequences;
    sequence_set_owner(sequence, target->owner);
    const uint32_t shared_vocabulary = (uint32_t)size_min(graph->vocabulary, drafter->vocabulary);
    for (; *drafted < most; ++*drafted) {
        const PrefillRequest request = {
            .tokens = target->tokens, .count = length + *drafted, .outputs = 1};
        const float *logits;
        Runtime *runtime = drafter->model->runtime;
        const snug_status status = prefill_sequence(runtime, sequence, &request, &logits, error);
        if (status != SNUG_OK) {
            /* If only the draft's cache is in trouble, the job can do without this draft. */
            sequence_trim(sequence, 0);
            drafter->pause = TROUBLE_PAUSE;
            return runtime->fault.status;
        }
        if (*drafted == 0) {
            save_before_draft(sequence);
        }
        uint32_t best = 0;
        for (uint32_t i = 1; i < shared_vocabulary; i++) {
            best = logits[i] > logits[best] ? i : best;
        }
        target->tokens[request.count] = (int32_t)best;
    }
    return SNUG_OK;
}

snug_status drafter_draft(Drafter *drafter, const Sequence *target, uint32_t length, uint32_t most,
                          uint32_t *drafted, snug_error *error) {
    *drafted = 0;
    most = (uint32_t)size_min(most, drafter->length);
    if (drafter->pause > 0) {
        drafter->pause--;
    } else if (most > 0 && drafter->model != NULL) {
        TRY(draft_from_model(drafter, target, length, most, drafted, error));
    } else if (most > 0) {
        *drafted = draft_from_ngrams(target->tokens, length, most);
    }
    if (*drafted > 0) {
        save_before_draft(target);
    }
    return SNUG_OK;
}

void drafter_learn(Drafter *drafter, uint32_t drafted, uint32_t accepted) {
    if (drafted == 0) {
        return;
    }
    drafter->length = accepted == drafted ? (uint32_t)size_max(drafter->length, 2 * drafted + 1)
                                          : (drafter->length + 1) / 2;
    if (accepted > 0) {
        drafter->misses = 0;
        return;
    }
    drafter->pause = (1U << size_min(drafter->misses++, MOST_PAUSE_BITS)) - 1;
}
