#include "runtime/runtime.h"

#include "runtime/devices.h"
#include "runtime/trail.h"
#include "weights/memory.h"

snug_status runtime_create(Ledger *ledger, const Checkpoint *checkpoint, const Plan *plan,
                           Pool *pool, Reader *reader, Runtime **created, snug_error *error) {
    Runtime *runtime = *created = ledger_alloc(ledger, sizeof *runtime);
    if (runtime == NULL) {
        return FAIL_MEMORY(ledger, "the runtime", error);
    }
    CpuBackend *cpu = &runtime->cpu;
    *cpu = (CpuBackend){.kernels = plan->request.kernels,
                        .pool = pool,
                        .thread_bytes =
                            plan->memory.regions[REGION_THREAD_SCRATCH] / plan->request.threads};
    weight_store_init(&runtime->weights, ledger, reader, pool, checkpoint);
    runtime->plan = plan;
    TRY(trails_init(runtime, ledger, error));
    return kv_cache_init(&runtime->cache, ledger, plan, reader, error);
}

void runtime_release_scratch(Runtime *runtime) {
    CpuBackend *cpu = &runtime->cpu;
    ledger_free(runtime->devices == NULL ? runtime->activations : NULL);
    ledger_free(cpu->shared_scratch);
    ledger_free(cpu->thread_scratch);
    ledger_free(runtime->rewind.memory);
    runtime->rewind = (Rewind){0};
    runtime->activations = cpu->shared_scratch = cpu->thread_scratch = NULL;
    runtime->has_scratch = false;
}

static snug_status allocate_scratch(Runtime *runtime, const Plan *plan, snug_error *error) {
    Ledger *ledger = runtime->cache.store.ledger;
    CpuBackend *cpu = &runtime->cpu;
    runtime_release_scratch(runtime); /* an earlier try may have got a part of it */
    if (!plan_uses_devices(plan)) {
        TRY(region_alloc(ledger, plan, REGION_ACTIVATIONS, &runtime->activations, error));
    }
    TRY(region_alloc(ledger, plan, REGION_SHARED_SCRATCH, &cpu->shared_scratch, error));
    TRY(region_alloc(ledger, plan, REGION_THREAD_SCRATCH, &cpu->thread_scratch, error));
    TRY(region_alloc(ledger, plan, REGION_REWIND, &runtime->rewind.memory, error));
    runtime->has_scratch = true;
    return SNUG_OK;
}

snug_status runtime_resize(Runtime *runtime, const Plan *plan, const snug_progress *progress,
                           snug_error *error) {
    TRY(runtime->has_scratch ? SNUG_OK : allocate_scratch(runtime, plan, error));
    TRY(weight_store_resize(&runtime->weights, plan, progress, error));
    runtime->plan = plan;
    return SNUG_OK;
}

void runtime_destroy(Runtime *runtime) {
    if (runtime == NULL) {
        return;
    }
    weight_store_unload(&runtime->weights);
    kv_cache_release(&runtime->cache);
    runtime_release_scratch(runtime);
    devices_stop(runtime->devices);
    ledger_free(runtime->head_trails);
    ledger_free(runtime);
}

void runtime_submit(Runtime *runtime, const TokenBatch *batch) {
    runtime->in_flight++;
    if (runtime->ranks != NULL) {
        runtime->ranks->submit(runtime->ranks, batch);
    } else {
        runtime->submitted = *batch;
    }
}

snug_status runtime_complete(Runtime *runtime, TokenBatch *batch, const float **logits,
                             snug_error *error) {
    runtime->in_flight--;
    if (runtime->ranks != NULL) {
        return runtime->ranks->complete(runtime->ranks, batch, logits, error);
    }
    *batch = runtime->submitted;
    return runtime_forward(runtime, batch, logits, error);
}
