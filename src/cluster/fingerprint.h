/* Tells checkpoints apart. */
#ifndef SNUG_CLUSTER_FINGERPRINT_H
#define SNUG_CLUSTER_FINGERPRINT_H

#include "cluster/protocol.h"
#include "format/checkpoint.h"

/* Of samples of the weights, unless it `reads_all`. */
snug_status fingerprint_take(const Checkpoint *checkpoint, bool reads_all, Fingerprint *taken,
                             snug_error *error);

/* What differs, in words; NULL if nothing does. */
const char *fingerprint_difference(const Fingerprint *first, const Fingerprint *second);

#endif
