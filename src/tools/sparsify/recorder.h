/* Watches forward passes, and keeps what each FFN was given and which of its neurons fired. */
#ifndef SNUG_TOOLS_SPARSIFY_RECORDER_H
#define SNUG_TOOLS_SPARSIFY_RECORDER_H

#include "runtime/runtime.h"
#include "tools/sparsify/spool.h"

/* The most tokens that a watched pass may have. It must want logits for all of them. */
#define RECORDER_MOST_TOKENS 256

typedef struct Recorder {
    const Spool *spool;
    uint8_t *samples; /* room for RECORDER_MOST_TOKENS */
    int32_t *counts;  /* of firings: a row of neurons for each layer */
    uint32_t tokens;  /* of finished passes */
    uint32_t layer;   /* that the pass has reached */
} Recorder;

/* Passes under it stop at the last activations, and give no logits. */
PassWatcher recorder_watcher(Recorder *recorder);

/* The share of neurons that were silent so far. */
double recorder_sparsity(const Recorder *recorder);

#endif
