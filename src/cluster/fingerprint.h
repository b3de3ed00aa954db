/* Hashes a checkpoint, so that ranks can check that they all have the same one. */
#ifndef SNUG_CLUSTER_FINGERPRINT_H
#define SNUG_CLUSTER_FINGERPRINT_H

#include "cluster/protocol.h"
#include "format/checkpoint.h"

/* Hashes only samples of the weights, unless `reads_all` is set. */
snug_status fingerprint_take(const Checkpoint *checkpoint, bool reads_all, Fingerprint *taken,
                             snug_error *error);

/* What differs, in words; NULL if nothing does. */
const char *fingerprint_difference(const Fingerprint *first, const Fingerprint *second);

#endif
