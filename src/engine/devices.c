#include "engine/devices.h"

#include "backend/device/link.h"
#include "backend/device/probe.h"
#include "backend/device/recode.h"
#include "backend/device/record.h"
#include "base/size.h"
#include "base/sized_struct.h"
#include "engine/session.h"
#include "os/limits.h"
#include "os/pages.h"
#include "runtime/devices.h"

#include <stdio.h>
#include <string.h>

/* Merely asking a driver about its devices can take hundreds of MiB. */
#define LEAST_PROBING_BYTES (512 * MIB)
#define RECORD_BYTES MIB

struct snug_devices {
    Ledger ledger;
    DeviceList found;
    snug_device_info items[DEVICE_MAX_COUNT];
    Buffer record;
    snug_error note;
};

static snug_status list_devices(snug_devices *list, snug_error *error) {
    DeviceList *found = &list->found;
    if (!link_is_possible()) {
        error_set(&list->note, SNUG_OK, "there is no device module. " MODULE_ADVICE);
    } else {
        TRY(devices_probe(true, found, error));
        error_set(&list->note, SNUG_OK, "%s", found->trouble);
    }
    for (uint32_t i = 0; i < found->count; i++) {
        const DeviceFacts *facts = &found->items[i];
        list->items[i] = (snug_device_info){.name = facts->name,
                                            .description = facts->description,
                                            .backend = facts->backend,
                                            .kind = device_kind_name(facts->kind),
                                            .total_bytes = facts->total_bytes,
                                            .free_bytes = facts->free_bytes,
                                            .by_default = device_is_default(found, i)};
    }
    return record_write(found, &list->record) ? SNUG_OK
                                              : FAIL_MEMORY(&list->ledger, "the devices", error);
}

snug_status snug_devices_find(snug_devices **found, snug_error *error) {
    /* Like a model, it holds its own ledger. */
    snug_devices *list = *found = os_pages_alloc(sizeof *list);
    if (list == NULL) {
        return FAIL(error, SNUG_NO_FIT, "there is no memory left to list devices. Free some");
    }
    ledger_init(&list->ledger, RECORD_BYTES);
    list->record.ledger = &list->ledger;
    const snug_status status = list_devices(list, error);
    if (status != SNUG_OK) {
        snug_devices_free(list);
        *found = NULL;
    }
    return status;
}

void snug_devices_free(snug_devices *list) {
    if (list != NULL) {
        buffer_release(&list->record);
        os_pages_free(list, sizeof *list);
    }
}

const snug_device_info *snug_devices_describe(const snug_devices *list, uint32_t index) {
    return index < list->found.count ? &list->items[index] : NULL;
}

const char *snug_devices_note(const snug_devices *list) {
    return list->note.message[0] != '\0' ? list->note.message : NULL;
}

const char *snug_devices_record(const snug_devices *list) {
    return list->record.data;
}

static snug_status gather_answers(snug_plan *plan, const snug_plan_options *options,
                                  DeviceList *found, snug_error *error) {
    if (options->device_record != NULL) {
        return record_read(plan->model->ledger, options->device_record, found, error);
    }
    if (device_options_ask(options)) {
        return link_is_possible()
                   ? devices_probe(options->devices != NULL, found, error)
                   : FAIL(error, SNUG_BAD_USAGE,
                          "a device was asked for, but there is no device module. " MODULE_ADVICE);
    }
    snug_error *note = &plan->device_note;
    if (size_min(plan->info.budget_bytes, plan->machine.budget_bytes) < LEAST_PROBING_BYTES) {
        error_set(note, SNUG_OK, "with a budget under %s, devices are tried only if asked for",
                  size_format(LEAST_PROBING_BYTES).text);
    } else if (devices_probe(false, found, note) == SNUG_OK) {
        error_set(note, SNUG_OK, "%s", found->trouble);
    }
    return SNUG_OK;
}

/* PowerInfer's command lines carry --vram-budget on any machine, so for its files that flag alone
 * is a ceiling and not a demand. */
static bool may_do_without(const snug_plan *plan, const snug_plan_options *options) {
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
    plan->replayed = options->device_record != NULL;
    if (device_options_forbid(options) ||
        (!device_options_ask(options) && !plan->replayed && !link_is_possible())) {
        return SNUG_OK;
    }
    if (may_do_without(plan, options) && !plan->replayed && !link_is_possible()) {
        note_no_accelerator(plan, "there is no device module. " MODULE_ADVICE);
        return SNUG_OK;
    }
    Ledger *ledger = plan->model->ledger;
    DeviceList *found = ledger_alloc(ledger, sizeof *found);
    plan->devices = ledger_alloc(ledger, sizeof *plan->devices);
    snug_status status = found != NULL && plan->devices != NULL
                             ? gather_answers(plan, options, found, error)
                             : FAIL_MEMORY(ledger, "the devices", error);
    if (status == SNUG_OK && may_do_without(plan, options) && !device_list_offers_any(found)) {
        note_no_accelerator(plan, found->trouble);
    } else if (status == SNUG_OK) {
        status = device_choose(found, options, plan->devices, error);
        plan->devices->symmetric = recode_is_symmetric(plan->model->checkpoint);
    }
    ledger_free(found);
    return status;
}

static snug_device_plan describe_device(const DevicePlacement *stages, uint32_t index) {
    const ChosenDevice *device = &stages->choice->devices[index];
    const uint8_t *first = memchr(stages->owners, (int)index, stages->workload.cut->layers);
    DeviceUse use;
    placement_use(stages, index, &use);
    return (snug_device_plan){.name = device->facts.name,
                              .description = device->facts.description,
                              .budget_bound_by = device->bound_by,
                              .in_host_memory = device->facts.kind != DEVICE_DISCRETE,
                              .has_output = stages->loads[index].has_output,
                              .layers = stages->loads[index].layers,
                              .first_layer = first != NULL ? (uint32_t)(first - stages->owners) : 0,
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
    const Offload *offload = plan->plan->offload;
    snug_error *note = &plan->device_note;
    if (offload != NULL && offload->note[0] != '\0') {
        const snug_error earlier = *note;
        error_set(note, SNUG_OK, "%s%s%s", earlier.message, earlier.message[0] != '\0' ? "; " : "",
                  offload->note);
    }
    plan->info.device_note = note->message[0] != '\0' ? note->message : NULL;
    plan->info.device_count = offload != NULL ? offload->choice.count : 0;
    plan->info.device_host_bytes =
        plan_uses_devices(plan->plan)
            ? size_min(offload_host_bytes(offload), plan->plan->memory.use.overhead)
            : 0;
    for (uint32_t i = 0; i < plan->info.device_count; i++) {
        plan->device_plans[i] = describe_device(&offload->layers, i);
    }
}

const snug_device_plan *snug_plan_device(const snug_plan *plan, uint32_t index) {
    return index < plan->info.device_count ? &plan->device_plans[index] : NULL;
}

/* A session whose reload failed has no runtime. */
static Devices *devices_of(const snug_session *session) {
    return session->runtime != NULL ? session->runtime->devices : NULL;
}

bool snug_session_device(snug_session *session, uint32_t index, snug_device_use *use) {
    Devices *devices = devices_of(session);
    snug_device_use found = {.struct_size = sizeof found};
    if (devices != NULL && index < session->plan->info.device_count) {
        devices_refresh_usage(devices);
        found.allocated_bytes = devices->usage[index].allocated_bytes;
        found.graphs_built = devices->usage[index].graphs_built;
        found.graphs_run = devices->usage[index].graphs_run;
    }
    copy_shared_fields(use, &found);
    return index < session->plan->info.device_count;
}

uint64_t snug_session_peak_bytes(snug_session *session) {
    Devices *devices = devices_of(session);
    uint64_t module_bytes = 0;
    if (devices != NULL) {
        devices_refresh_usage(devices);
        for (uint32_t i = 0; i < devices->offload->choice.count; i++) {
            module_bytes = size_max(module_bytes, devices->usage[i].host_peak_bytes);
        }
    }
    return os_peak_resident_bytes() + module_bytes;
}
