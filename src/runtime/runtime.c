#include "runtime/runtime.h"

#include "runtime/devices.h"
#include "weights/region.h"

static snug_status make_working_memory(runtime *machine, ledger *book, snug_error *error) {
    const plan *chosen = machine->chosen;
    cpu *backend = &machine->backend;
    TRY(kv_cache_init(&machine->cache, book, chosen, error));
    if (!plan_uses_devices(chosen)) {
        TRY(region_alloc(book, chosen, REGION_ACTIVATIONS, &machine->activations, error));
    }
    TRY(region_alloc(book, chosen, REGION_SHARED_SCRATCH, &backend->shared_scratch, error));
    return region_alloc(book, chosen, REGION_THREAD_SCRATCH, &backend->thread_scratch, error);
}

snug_status runtime_create(ledger *book, const checkpoint *source, const plan *chosen,
                           pool *workers, const snug_progress *progress, runtime **created,
                           snug_error *error) {
    *created = NULL;
    runtime *machine = ledger_alloc(book, sizeof *machine);
    if (machine == NULL) {
        return FAIL_MEMORY(book, "the runtime", error);
    }
    machine->chosen = chosen;
    machine->backend = (cpu){.kernels = chosen->request.kernels,
                             .workers = workers,
                             .thread_bytes = chosen->memory.regions[REGION_THREAD_SCRATCH] /
                                             chosen->request.threads};
    /* Weights first: loading may borrow the room of what follows. */
    snug_status status =
        weights_load(&machine->loaded, book, source, chosen, workers, progress, error);
    if (status == SNUG_OK) {
        status = make_working_memory(machine, book, error);
    }
    if (status != SNUG_OK) {
        runtime_destroy(machine);
        return status;
    }
    *created = machine;
    return SNUG_OK;
}

void runtime_destroy(runtime *machine) {
    if (machine == NULL) {
        return;
    }
    weights_release(&machine->loaded);
    kv_cache_release(&machine->cache);
    ledger_free(machine->accelerators == NULL ? machine->activations : NULL);
    devices_stop(machine->accelerators);
    ledger_free(machine->backend.shared_scratch);
    ledger_free(machine->backend.thread_scratch);
    ledger_free(machine);
}

uint64_t runtime_read_bytes(const runtime *machine) {
    const streamer *reader = machine->loaded.reader;
    const neuron_store *neurons = machine->loaded.neurons;
    return (reader != NULL ? streamer_read_bytes(reader) : 0) +
           (neurons != NULL ? neuron_store_read_bytes(neurons) : 0) +
           runtime_expert_use(machine).read_bytes;
}

expert_use runtime_expert_use(const runtime *machine) {
    const expert_cache *experts = machine->loaded.experts;
    return experts != NULL ? expert_cache_use(experts) : (expert_use){0};
}
