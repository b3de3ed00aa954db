/* Tells checkpoints apart without reading all of their weights. */
#ifndef SNUG_FORMAT_FINGERPRINT_H
#define SNUG_FORMAT_FINGERPRINT_H

#include "base/hash.h"
#include "format/checkpoint.h"

/* Three hashes of a checkpoint, kept separate so that a message can say which part differs. */
typedef struct Fingerprint {
    uint64_t settings, tensors, samples;
} Fingerprint;

/* Hashes a checkpoint's contents: only samples of its weights, unless `reads_all`. */
snug_status fingerprint_take(const Checkpoint *checkpoint, bool reads_all, Fingerprint *taken,
                             snug_error *error);

/* Hashes which files the checkpoint is in, and when they last changed. That shows an edit between
 * the samples, even one that set the time of modification back, but it also differs for a copy. */
void fingerprint_add_files(Hasher *hash, const Checkpoint *checkpoint);

/* Says in words how two checkpoints differ, or returns NULL if they do not. */
const char *fingerprint_difference(const Fingerprint *first, const Fingerprint *second);

#endif
