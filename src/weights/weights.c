#include "weights/weights.h"

snug_status weights_load(WeightStore *store, Ledger *ledger, const Checkpoint *checkpoint,
                         const Plan *plan, Pool *pool, const snug_progress *progress,
                         snug_error *error) {
    Reader *reader;
    TRY(reader_create(ledger, &reader, error));
    weight_store_init(store, ledger, reader, pool, checkpoint);
    return weight_store_resize(store, plan, progress, error);
}

void weights_release(WeightStore *store) {
    weight_store_unload(store);
    reader_destroy(store->reader);
}

/* With more tokens than this, most rows are needed by one of them, and skipping rows saves less
 * than sharing the work of unpacking them. */
#define MAX_GATED_TOKENS 2

/* Multiplies the prepared input by a whole matrix. `gates` is the op's in[1], or NULL. */
snug_status weights_multiply(WeightStore *store, const CpuBackend *cpu, MatrixId id,
                             const MatmulInput *input, const float *gates, float *out,
                             snug_error *error) {
    const Weight *weight = &store->graph->matrices[id];
    const bool gated =
        gates != NULL && input->path == MATMUL_FUSED && input->tokens <= MAX_GATED_TOKENS;
    for (MatrixScan scan = {.matrix = id}; scan.done < weight->rows;) {
        TRY(weight_store_acquire_rows(store, &scan, error));
        if (scan.by_columns) {
            cpu_matmul_by_columns(cpu, &weight->format, input, scan.rows, scan.count, out,
                                  weight->rows);
        } else if (gated) {
            cpu_matmul_gated(cpu, &weight->format, input, scan.rows, scan.count, gates + scan.first,
                             out + scan.first, weight->rows);
        } else {
            cpu_matmul(cpu, &weight->format, input, scan.rows, scan.count, out + scan.first,
                       weight->rows);
        }
        weight_store_release_rows(store, &scan);
    }
    return SNUG_OK;
}

snug_status expert_cache_run(WeightStore *store, const Op *op, ExpertsRun *run, snug_error *error) {
    ExpertScan scan;
    cpu_experts_begin(run);
    weight_store_begin_experts(store, op, run, &scan);
    while (cpu_experts_next_wave(run)) {
        for (uint32_t done = run->wave; done < run->wave_end; done += scan.count) {
            TRY(weight_store_acquire_experts(store, &scan, error));
            cpu_experts_compute(run, scan.experts, scan.count);
            weight_store_release_experts(store, &scan);
        }
    }
    return weight_store_end_experts(store, &scan, error);
}

snug_status neuron_store_run(WeightStore *store, const Op *op, NeuronsRun *run, snug_error *error) {
    cpu_neurons_begin(run);
    for (NeuronScan scan = {.op = op, .run = run}; scan.next < neurons_count(run->layer);) {
        TRY(weight_store_acquire_gates(store, &scan, error));
        cpu_neurons_fire(run);
        TRY(weight_store_acquire_firing(store, &scan, error));
        cpu_neurons_add(run);
        weight_store_release_neurons(store, &scan);
    }
    return SNUG_OK;
}
