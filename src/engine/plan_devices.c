#include "engine/plan_devices.h"

#include "backend/device/facts.h"
#include "backend/device/link.h"
#include "backend/device/weights.h"
#include "engine/engine.h"

#include <string.h>

/* Merely asking a driver about its devices can take hundreds of MiB. */
#define LEAST_PROBING_BYTES (512 * MIB)

static snug_status list_devices(snug_plan *plan, const snug_plan_options *options,
                                DeviceList *found, snug_error *error) {
    if (options->device_record != NULL) {
        return device_record_read(plan->model->ledger, options->device_record, found, error);
    }
    /* The processes that ask the drivers count against an engine's budget too. */
    snug_engine *engine = plan->model->engine;
    const bool is_ample =
        size_min(plan->info.budget_bytes, plan->inputs.machine.budget_bytes) >= LEAST_PROBING_BYTES;
    const bool has_room =
        is_ample && (engine == NULL || engine_make_room(engine, LEAST_PROBING_BYTES / 2));
    if (device_options_ask(options)) {
        return link_is_possible()
                   ? devices_probe(options->devices != NULL, found, error)
                   : FAIL(error, SNUG_BAD_USAGE,
                          "a device was asked for, but there is no device module. " MODULE_ADVICE);
    }
    snug_error *note = &plan->device_note;
    if (!is_ample) {
        error_set(note, SNUG_OK, "with a budget under %s, devices are tried only if asked for",
                  size_format(LEAST_PROBING_BYTES).text);
    } else if (!has_room) {
        error_set(note, SNUG_OK,
                  "running jobs and open models leave the engine under %s, so devices are tried "
                  "only if asked for",
                  size_format(LEAST_PROBING_BYTES / 2).text);
    } else if (devices_probe(false, found, note) == SNUG_OK) {
        error_set(note, SNUG_OK, "%s", found->failures);
    }
    return SNUG_OK;
}

/* PowerInfer's command lines carry --vram-budget on any machine. So for its files, that flag alone
 * limits a device that is there, and does not demand one. */
static bool device_is_optional(const snug_plan *plan, const snug_plan_options *options) {
    snug_plan_options others = *options;
    others.device_budget_count = 0;
    return plan->model->checkpoint->has_predictors && options->device_budget_count > 0 &&
           !device_options_ask(&others);
}

static void note_no_accelerator(snug_plan *plan, const char *detail) {
    error_set(&plan->device_note, SNUG_OK,
              "no accelerator was found, so --vram-budget is unused and the CPU runs the model%s%s",
              detail[0] != '\0' ? ": " : "", detail);
}

snug_status plan_find_devices(snug_plan *plan, const snug_plan_options *options,
                              snug_error *error) {
    plan->is_replayed = options->device_record != NULL;
    if (device_options_forbid(options) ||
        (!device_options_ask(options) && !plan->is_replayed && !link_is_possible())) {
        return SNUG_OK;
    }
    if (device_is_optional(plan, options) && !plan->is_replayed && !link_is_possible()) {
        note_no_accelerator(plan, "there is no device module. " MODULE_ADVICE);
        return SNUG_OK;
    }
    Ledger *ledger = plan->model->ledger;
    DeviceList *found = ledger_alloc(ledger, sizeof *found);
    plan->inputs.devices = ledger_alloc(ledger, sizeof *plan->inputs.devices);
    snug_status status = found != NULL && plan->inputs.devices != NULL
                             ? list_devices(plan, options, found, error)
                             : FAIL_MEMORY(ledger, "the devices", error);
    if (status == SNUG_OK && device_is_optional(plan, options) && !device_list_offers_any(found)) {
        note_no_accelerator(plan, found->failures);
    } else if (status == SNUG_OK) {
        status = device_choose(found, options, plan->inputs.devices, error);
        plan->inputs.devices->symmetric = recode_is_symmetric(plan->model->checkpoint);
    }
    ledger_free(found);
    return status;
}

static snug_device_plan describe_device(const DevicePlacement *stages, uint32_t index) {
    const ChosenDevice *device = &stages->choice->devices[index];
    const uint8_t *first = memchr(stages->layer_devices, (int)index, stages->workload.view->layers);
    DeviceUse use;
    placement_use(stages, index, &use);
    return (snug_device_plan){.name = device->facts.name,
                              .description = device->facts.description,
                              .budget_bound_by = device->bound_by,
                              .in_host_memory = device->facts.kind != DEVICE_DISCRETE,
                              .has_output = stages->loads[index].has_output,
                              .layers = stages->loads[index].layers,
                              .first_layer =
                                  first != NULL ? (uint32_t)(first - stages->layer_devices) : 0,
                              .budget_bytes = device->budget_bytes,
                              .planned_bytes = use.total,
                              .weight_bytes = use.weights,
                              .cache_bytes = use.cache,
                              .scratch_bytes = use.scratch,
                              .mask_bytes = use.masks,
                              .headroom_bytes = use.headroom,
                              .neurons = stages->loads[index].neurons,
                              .neuron_bytes = stages->loads[index].neuron_bytes};
}

void plan_describe_devices(snug_plan *plan) {
    const DevicePlan *device_plan = plan->plan->device_plan;
    snug_error *note = &plan->device_note;
    if (device_plan != NULL && device_plan->note[0] != '\0') {
        const snug_error earlier = *note;
        error_set(note, SNUG_OK, "%s%s%s", earlier.message, earlier.message[0] != '\0' ? "; " : "",
                  device_plan->note);
    }
    plan->info.device_note = note->message[0] != '\0' ? note->message : NULL;
    plan->info.device_count = device_plan != NULL ? device_plan->choice.count : 0;
    plan->info.device_host_bytes =
        plan_uses_devices(plan->plan)
            ? size_min(device_plan_host_bytes(device_plan), plan->plan->memory.use.overhead)
            : 0;
    for (uint32_t i = 0; i < plan->info.device_count; i++) {
        plan->device_plans[i] = describe_device(&device_plan->placement, i);
    }
}
