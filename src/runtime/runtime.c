#include "runtime/runtime.h"

#include "runtime/devices.h"
#include "weights/region.h"

static snug_status make_working_memory(Runtime *runtime, Ledger *ledger, snug_error *error) {
    const Plan *plan = runtime->plan;
    CpuBackend *cpu = &runtime->cpu;
    TRY(kv_cache_init(&runtime->cache, ledger, plan, error));
    if (!plan_uses_devices(plan)) {
        TRY(region_alloc(ledger, plan, REGION_ACTIVATIONS, &runtime->activations, error));
    }
    TRY(region_alloc(ledger, plan, REGION_SHARED_SCRATCH, &cpu->shared_scratch, error));
    return region_alloc(ledger, plan, REGION_THREAD_SCRATCH, &cpu->thread_scratch, error);
}

snug_status runtime_create(Ledger *ledger, const Checkpoint *checkpoint, const Plan *plan,
                           Pool *pool, const snug_progress *progress, Runtime **created,
                           snug_error *error) {
    *created = NULL;
    Runtime *runtime = ledger_alloc(ledger, sizeof *runtime);
    if (runtime == NULL) {
        return FAIL_MEMORY(ledger, "the runtime", error);
    }
    runtime->plan = plan;
    runtime->cpu = (CpuBackend){.kernels = plan->request.kernels,
                                .pool = pool,
                                .thread_bytes = plan->memory.regions[REGION_THREAD_SCRATCH] /
                                                plan->request.threads};
    /* Weights first: loading may borrow the room of what follows. */
    snug_status status =
        weights_load(&runtime->weights, ledger, checkpoint, plan, pool, progress, error);
    if (status == SNUG_OK) {
        status = make_working_memory(runtime, ledger, error);
    }
    if (status != SNUG_OK) {
        runtime_destroy(runtime);
        return status;
    }
    *created = runtime;
    return SNUG_OK;
}

void runtime_destroy(Runtime *runtime) {
    if (runtime == NULL) {
        return;
    }
    weights_release(&runtime->weights);
    kv_cache_release(&runtime->cache);
    ledger_free(runtime->devices == NULL ? runtime->activations : NULL);
    devices_stop(runtime->devices);
    ledger_free(runtime->cpu.shared_scratch);
    ledger_free(runtime->cpu.thread_scratch);
    ledger_free(runtime);
}

uint64_t runtime_read_bytes(const Runtime *runtime) {
    const Streamer *streamer = runtime->weights.streamer;
    const NeuronStore *neurons = runtime->weights.neurons;
    return (streamer != NULL ? streamer_read_bytes(streamer) : 0) +
           (neurons != NULL ? neuron_store_read_bytes(neurons) : 0) +
           runtime_expert_use(runtime).read_bytes;
}

ExpertUse runtime_expert_use(const Runtime *runtime) {
    const ExpertCache *experts = runtime->weights.experts;
    return experts != NULL ? expert_cache_use(experts) : (ExpertUse){0};
}
