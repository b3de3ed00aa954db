/* Runs the drafting head of a runtime's graph (see GraphHead). The model's passes leave each
 * sequence a trail of its last hidden states, and a draft goes on from the trail's end. */
#ifndef SNUG_RUNTIME_HEAD_H
#define SNUG_RUNTIME_HEAD_H

#include "runtime/trail.h"

#define HEAD_MOST_QUERIES 32

/* Asks for the logits of the token that follows a sequence and some further tokens. */
typedef struct HeadQuery {
    uint32_t sequence;
    const int32_t *tokens; /* those that the KV cache lacks: the newest token, then the guesses */
    uint32_t count;
} HeadQuery;

/* The output matrix is most of a draft's cost, so a draft reads only some of its 64 blocks of rows.
 * Returns the mask of those for a text: the first blocks, since a tokenizer numbers common tokens
 * first, and those that the text's last tokens lie in, which follow its language and its markers.
 */
uint64_t head_choose_blocks(uint32_t vocabulary, const int32_t *text, uint32_t length);

/* Whether the head's matrices are resident. They give way last, but do when memory is very short.
 */
bool head_is_resident(const Runtime *runtime);
/* False if the query is too long, or if the hidden state of the sequence's last token is gone, as
 * after a hit in the prefix cache. The sequence's next pass brings it back. */
bool head_can_answer(Runtime *runtime, const HeadQuery *query);

/* Answers queries that head_can_answer accepts, each for another sequence. That takes one step if
 * each query adds one token to its sequence's last. `*logits` has a row for each, with −infinity
 * outside `blocks`, and overwrites the logits of the last pass. It is NULL if there is no memory
 * for the draft, which is no failure. No sequence is changed. */
snug_status head_guess(Runtime *runtime, const HeadQuery *queries, uint32_t count, uint64_t blocks,
                       const float **logits, snug_error *error);

#endif
