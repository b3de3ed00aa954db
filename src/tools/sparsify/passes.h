/* The steps of sparsifying that run a model over the text. */
#ifndef SNUG_TOOLS_SPARSIFY_PASSES_H
#define SNUG_TOOLS_SPARSIFY_PASSES_H

#include "tools/sparsify/corpus.h"
#include "tools/sparsify/recorder.h"

typedef struct Passes {
    const Corpus *corpus;
    const snug_progress *progress;
    uint64_t memory_bytes;
    uint32_t threads;
} Passes;

/* `host_bytes` is what the process holds beside the model, and took after the model was opened. */
snug_status passes_minimum_bytes(const Passes *run, const snug_model *model, uint64_t host_bytes,
                                 uint64_t *bytes, snug_error *error);
snug_status passes_file_minimum_bytes(const Passes *run, const char *path, uint64_t *bytes,
                                      snug_error *error);

/* Records every chunk, unless the model turns out not to be sparse enough. Then writes the loss of
 * each held-out token, as passes_score_file does. */
snug_status passes_profile(const Passes *run, const snug_model *model, uint64_t host_bytes,
                           Recorder *recorder, double *losses, snug_error *error);

/* How many losses a part has: one for each token but the first of a chunk. */
uint32_t passes_loss_count(const Corpus *corpus, CorpusPart part);
/* Runs the file at `path`, and writes −ln P for each. `step` names this in the progress. */
snug_status passes_score_file(const Passes *run, const char *path, CorpusPart part,
                              const char *step, double *losses, snug_error *error);

#endif
