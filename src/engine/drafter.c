#include "engine/drafter.h"

#include "base/size.h"

#define FIRST_LENGTH 3
#define LEAST_MATCH 2
#define MOST_MATCH 32
/* Pauses double with each miss, up to 2 to this power of passes. */
#define MOST_PAUSE_BITS 6

Drafter drafter_start(Sequence *model, uint32_t vocabulary) {
    return (Drafter){.model = model, .vocabulary = vocabulary, .length = FIRST_LENGTH};
}

/* Finds the latest, longest earlier copy of the text's end, and guesses what followed it. */
static uint32_t guess_from_text(int32_t *text, uint32_t length, uint32_t most) {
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
    /* A longer match is better evidence, and earns a longer guess. */
    const uint32_t count = best_end == 0 ? 0 : (uint32_t)size_min(most, 2 * best_match - 2);
    for (uint32_t i = 0; i < count; i++) {
        text[length + i] = text[best_end + i];
    }
    return count;
}

static snug_status guess_from_model(const Drafter *drafter, int32_t *text, uint32_t length,
                                    uint32_t most, uint32_t *guessed, snug_error *error) {
    const Graph *graph = drafter->model->runtime->plan->request.graph;
    if (check_token_ids(graph, text, length, NULL) != SNUG_OK) {
        return SNUG_OK; /* the text has a token that only the larger vocabulary knows */
    }
    const uint32_t shared_vocabulary = (uint32_t)size_min(graph->vocabulary, drafter->vocabulary);
    for (; *guessed < most; ++*guessed) {
        const SequenceGoal goal = {.tokens = text, .count = length + *guessed, .outputs = 1};
        const float *logits;
        TRY(sequence_reach(drafter->model, &goal, &logits, error));
        if (*guessed == 0) {
            sequence_save_for_guesses(drafter->model);
        }
        uint32_t best = 0;
        for (uint32_t i = 1; i < shared_vocabulary; i++) {
            best = logits[i] > logits[best] ? i : best;
        }
        text[goal.count] = (int32_t)best;
    }
    return SNUG_OK;
}

snug_status drafter_guess(Drafter *drafter, int32_t *text, uint32_t length, uint32_t most,
                          uint32_t *guessed, snug_error *error) {
    *guessed = 0;
    most = (uint32_t)size_min(most, drafter->length);
    if (drafter->pause > 0) {
        drafter->pause--;
    } else if (most > 0 && drafter->model != NULL) {
        return guess_from_model(drafter, text, length, most, guessed, error);
    } else if (most > 0) {
        *guessed = guess_from_text(text, length, most);
    }
    return SNUG_OK;
}

void drafter_learn(Drafter *drafter, uint32_t guessed, uint32_t accepted) {
    if (guessed == 0) {
        return;
    }
    drafter->length = accepted == guessed ? (uint32_t)size_max(drafter->length, 2 * guessed + 1)
                                          : (drafter->length + 1) / 2;
    if (accepted > 0) {
        drafter->misses = 0;
        return;
    }
    drafter->pause = (1U << size_min(drafter->misses++, MOST_PAUSE_BITS)) - 1;
}
