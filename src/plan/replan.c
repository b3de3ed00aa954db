#include "plan/replan.h"

#include "plan/host/state.h"
#include "plan/lease.h"

#include <inttypes.h>

/* Unless its size is given, a shared KV cache that cannot spill grows to at most this many tokens a
 * sequence. */
#define AMPLE_SEQUENCE_TOKENS 8192
/* The most that a plan with devices leaves to the sessions and models that join an engine later. */
#define LATER_SESSIONS_BYTES (64 * MIB)
/* After this many plans that map less of the files on tmpfs than assumed, assume none is mapped. */
#define TMPFS_TRIES 3

bool budget_is_within_reach(uint64_t budget_bytes, const snug_machine *machine) {
    const uint64_t available = machine->available_bytes;
    return budget_bytes <= size_add(available, size_max(available / 32, 32 * MIB));
}

/* The planner has sized a shared KV cache for one context. This widens it for as long as that fits,
 * and costs no resident weights if the cache is fixed. */
static snug_status widen_kv_cache(Ledger *ledger, const PlanInputs *inputs, PlanRequest request,
                                  Plan **plan, snug_error *error) {
    Plan *narrow = *plan;
    request.context = narrow->context;
    request.batch = narrow->batch;
    request.budget_bytes = size_min(
        request.budget_bytes, size_max(inputs->machine.budget_bytes, narrow->memory.peak_bytes));
    uint64_t tokens = size_min(narrow->context, AMPLE_SEQUENCE_TOKENS) * request.sequences;
    for (; tokens > narrow->context; tokens = tokens * 3 / 4) {
        request.shared_tokens = (uint32_t)tokens;
        Plan *wide;
        TRY(plan_make_with_devices(ledger, &request, inputs->devices, &wide, error));
        const bool keeps_weights =
            wide->memory.use.weights == narrow->memory.use.weights &&
            wide->memory.use.stream_buffer >= narrow->memory.use.stream_buffer;
        if (wide->fits &&
            (keeps_weights || !(plan_uses_devices(wide) || plan_uses_devices(narrow)))) {
            /* The wider cache is optional, so the reported limits stay the narrow plan's. */
            wide->minimum_bytes = narrow->minimum_bytes;
            wide->resident_bytes = narrow->resident_bytes;
            wide->largest_context = narrow->largest_context;
            wide->largest_resident_context = narrow->largest_resident_context;
            plan_free(narrow);
            *plan = wide;
            break;
        }
        plan_free(wide);
    }
    return SNUG_OK;
}

/* What the machine can give to a plan like this one. Owned weights leave it a cushion. */
static uint64_t safe_peak_bytes(const snug_machine *machine, const Plan *plan) {
    const Footprint *memory = &plan->memory;
    const uint64_t cushioned =
        size_add(machine->available_bytes - lease_cushion_bytes(machine->available_bytes),
                 memory->mapped_bytes);
    const bool eats_cushion =
        plan_owned_weight_bytes(plan) > LEASE_LEAST_SHED_BYTES && !plan_uses_devices(plan) &&
        plan->minimum_bytes <= cushioned &&
        memory->peak_bytes - memory->spare_cache_bytes - memory->loan_bytes > cushioned;
    return size_min(machine->budget_bytes, eats_cushion ? cushioned : SIZE_HUGE);
}

snug_status plan_for_machine(Ledger *ledger, const PlanInputs *inputs, Plan **plan,
                             snug_error *error) {
    PlanRequest request = inputs->request;
    const bool within_reach = budget_is_within_reach(request.budget_bytes, &inputs->machine);
    if (within_reach) {
        request.machine_bytes = inputs->machine.budget_bytes;
        request.machine_bound_by = inputs->machine.bound_by;
    }
    TRY(plan_make_with_devices(ledger, &request, inputs->devices, plan, error));
    const uint64_t safe_bytes = safe_peak_bytes(&inputs->machine, *plan);
    if (within_reach && (*plan)->fits && (*plan)->memory.peak_bytes > safe_bytes &&
        (*plan)->minimum_bytes <= safe_bytes) {
        plan_free(*plan);
        request.budget_bytes = safe_bytes;
        TRY(plan_make_with_devices(ledger, &request, inputs->devices, plan, error));
    }
    if (request.shares_engine && (*plan)->fits && plan_uses_devices(*plan)) {
        /* A model on a device cannot give memory back later, so leave some for other models. */
        request.budget_bytes -= size_min(size_sub(request.budget_bytes, (*plan)->minimum_bytes) / 2,
                                         LATER_SESSIONS_BYTES);
        if ((*plan)->memory.peak_bytes > request.budget_bytes) {
            plan_free(*plan);
            TRY(plan_make_with_devices(ledger, &request, inputs->devices, plan, error));
        }
    }
    const bool size_is_open = request.shared_tokens == 1 && (*plan)->request.spill_folder == NULL;
    return (*plan)->fits && size_is_open && !request.shares_engine
               ? widen_kv_cache(ledger, inputs, request, plan, error)
               : SNUG_OK;
}

snug_status plan_for_tmpfs(Ledger *ledger, PlanInputs *inputs, const TmpfsFiles *files, Plan **plan,
                           snug_error *error) {
    for (uint64_t credit = files->bytes_in_memory, tries = 1;; tries++) {
        inputs->machine = files->read_machine(credit);
        if (files->budget_follows_machine) {
            inputs->request.budget_bytes = inputs->machine.budget_bytes;
        }
        TRY(plan_for_machine(ledger, inputs, plan, error));
        const uint64_t mapped = size_sub((*plan)->memory.mapped_bytes, files->bytes_on_disk);
        if (mapped >= credit) {
            return SNUG_OK;
        }
        credit = tries < TMPFS_TRIES ? mapped : 0;
        plan_free(*plan);
        *plan = NULL;
    }
}

snug_status plan_refuse_budget(Ledger *ledger, const PlanInputs *inputs, snug_error *error) {
    const snug_machine *machine = &inputs->machine;
    PlanRequest request = inputs->request;
    request.budget_bytes = request.machine_bytes = machine->budget_bytes;
    request.machine_bound_by = machine->bound_by;
    Plan *here;
    TRY(plan_make_with_devices(ledger, &request, inputs->devices, &here, error));
    snug_error advice;
    if (here->fits) {
        error_set(&advice, SNUG_NO_FIT, "This would work: --mem %" PRIu64 "M; or no --mem at all",
                  machine->budget_bytes / MIB);
    } else {
        error_set(&advice, SNUG_NO_FIT, "Without --mem, %s", here->refusal);
    }
    plan_free(here);
    return FAIL(error, SNUG_NO_FIT,
                "the budget is %s, but this process can have only %s, bound by %s. %s",
                size_format(inputs->request.budget_bytes).text,
                size_format(machine->available_bytes).text, machine->bound_by, advice.message);
}

static void keep_shape(PlanRequest *request, const Plan *shape) {
    request->context = shape->context;
    request->batch = shape->batch;
    if (request->shared_tokens != 0) {
        request->shared_tokens = state_pool_tokens(&shape->request, shape->context);
    }
}

snug_status plan_after_shortage(Ledger *ledger, const PlanInputs *inputs, const Plan *first,
                                uint32_t device, uint64_t budget_bytes, uint64_t extra_host_bytes,
                                Plan **plan, snug_error *error) {
    PlanInputs smaller = *inputs;
    smaller.devices = ledger_alloc(ledger, sizeof *smaller.devices);
    if (smaller.devices == NULL) {
        return FAIL_MEMORY(ledger, "the plan", error);
    }
    *smaller.devices = *inputs->devices;
    ChosenDevice *short_device = &smaller.devices->devices[device];
    short_device->facts.host_bytes += extra_host_bytes;
    if (budget_bytes < short_device->budget_bytes) {
        short_device->budget_bytes = budget_bytes;
        short_device->bound_by = "a shortage at the first try";
    }
    if (inputs->request.whole != NULL) {
        keep_shape(&smaller.request, first);
    }
    const snug_status status = plan_for_machine(ledger, &smaller, plan, error);
    ledger_free(smaller.devices);
    return status;
}
