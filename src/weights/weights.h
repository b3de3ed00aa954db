/* The executor's calls on a weight store. */
#ifndef SNUG_WEIGHTS_WEIGHTS_H
#define SNUG_WEIGHTS_WEIGHTS_H

#include "weights/store.h"
#include "weights/streamer.h"

typedef WeightStore Weights, ExpertCache, NeuronStore;
typedef struct ExpertUse {
    uint64_t hits, misses, read_bytes;
} ExpertUse;

#define neuron_store_read_bytes(store) ((store)->use.read_bytes)
#define expert_cache_use(store)                                                                    \
    ((ExpertUse){(store)->use.expert_hits, (store)->use.expert_misses, 0})
#define weights_version checkpoint_version
#define weights_check_files weight_store_check_files
#define weights_begin_pass weight_store_begin_pass
#define expert_cache_guess weight_store_prefetch_experts

snug_status weights_load(WeightStore *store, Ledger *ledger, const Checkpoint *checkpoint,
                         const Plan *plan, Pool *pool, const snug_progress *progress,
                         snug_error *error);
void weights_release(WeightStore *store);

snug_status weights_multiply(WeightStore *store, const CpuBackend *cpu, MatrixId id,
                             const MatmulInput *input, const float *gates, float *out,
                             snug_error *error);
snug_status expert_cache_run(WeightStore *store, const Op *op, ExpertsRun *run, snug_error *error);
snug_status neuron_store_run(WeightStore *store, const Op *op, NeuronsRun *run, snug_error *error);

#endif
