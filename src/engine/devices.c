#include "engine/devices.h"

#include "base/size.h"
#include "base/sized_struct.h"
#include "backend/device/link.h"
#include "backend/device/probe.h"
#include "backend/device/recode.h"
#include "backend/device/record.h"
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
    ledger book;
    device_list found;
    snug_device_info items[DEVICE_MAX_COUNT];
    buffer record;
    snug_error note;
};

static snug_status list_devices(snug_devices *list, snug_error *error) {
    device_list *found = &list->found;
    if (!link_is_possible()) {
        error_set(&list->note, SNUG_OK, "there is no device module. " MODULE_ADVICE);
    } else {
        TRY(devices_probe(true, found, error));
        error_set(&list->note, SNUG_OK, "%s", found->trouble);
    }
    for (uint32_t i = 0; i < found->count; i++) {
        const device_facts *facts = &found->items[i];
        list->items[i] = (snug_device_info){.name = facts->name,
                                            .description = facts->description,
                                            .backend = facts->backend,
                                            .kind = device_kind_name(facts->kind),
                                            .total_bytes = facts->total_bytes,
                                            .free_bytes = facts->free_bytes,
                                            .by_default = device_is_default(found, i)};
    }
    return record_write(found, &list->record) ? SNUG_OK
                                              : FAIL_MEMORY(&list->book, "the devices", error);
}

snug_status snug_devices_find(snug_devices **found, snug_error *error) {
    /* Like a model, it holds its own ledger. */
    snug_devices *list = *found = os_pages_alloc(sizeof *list);
    if (list == NULL) {
        return FAIL(error, SNUG_NO_FIT, "there is no memory left to list devices. Free some");
    }
    ledger_init(&list->book, RECORD_BYTES);
    list->record.book = &list->book;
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

static snug_status gather_answers(snug_plan *planned, const snug_plan_options *options,
                                  device_list *found, snug_error *error) {
    if (options->device_record != NULL) {
        return record_read(planned->model->book, options->device_record, found, error);
    }
    if (device_options_ask(options)) {
        return link_is_possible()
                   ? devices_probe(options->devices != NULL, found, error)
                   : FAIL(error, SNUG_BAD_USAGE,
                          "a device was asked for, but there is no device module. " MODULE_ADVICE);
    }
    snug_error *note = &planned->device_note;
    if (size_min(planned->info.budget_bytes, planned->machine.budget_bytes) < LEAST_PROBING_BYTES) {
        error_set(note, SNUG_OK, "with a budget under %s, devices are tried only if asked for",
                  size_format(LEAST_PROBING_BYTES).text);
    } else if (devices_probe(false, found, note) == SNUG_OK) {
        error_set(note, SNUG_OK, "%s", found->trouble);
    }
    return SNUG_OK;
}

/* PowerInfer's command lines carry --vram-budget on any machine, so for its files that flag alone
 * is a ceiling and not a demand. */
static bool may_do_without(const snug_plan *planned, const snug_plan_options *options) {
    snug_plan_options others = *options;
    others.device_budget_count = 0;
    return planned->model->source->has_predictors && options->device_budget_count > 0 &&
           !device_options_ask(&others);
}

static void note_no_accelerator(snug_plan *planned, const char *detail) {
    error_set(&planned->device_note, SNUG_OK,
              "no accelerator was found, so --vram-budget is unused and the CPU runs the model%s%s",
              detail[0] != '\0' ? ": " : "", detail);
}

snug_status plan_find_devices(snug_plan *planned, const snug_plan_options *options,
                              snug_error *error) {
    planned->replayed = options->device_record != NULL;
    if (device_options_forbid(options) ||
        (!device_options_ask(options) && !planned->replayed && !link_is_possible())) {
        return SNUG_OK;
    }
    if (may_do_without(planned, options) && !planned->replayed && !link_is_possible()) {
        note_no_accelerator(planned, "there is no device module. " MODULE_ADVICE);
        return SNUG_OK;
    }
    ledger *book = planned->model->book;
    device_list *found = ledger_alloc(book, sizeof *found);
    planned->devices = ledger_alloc(book, sizeof *planned->devices);
    snug_status status = found != NULL && planned->devices != NULL
                             ? gather_answers(planned, options, found, error)
                             : FAIL_MEMORY(book, "the devices", error);
    if (status == SNUG_OK && may_do_without(planned, options) && !device_list_offers_any(found)) {
        note_no_accelerator(planned, found->trouble);
    } else if (status == SNUG_OK) {
        status = device_choose(found, options, planned->devices, error);
        planned->devices->symmetric = recode_is_symmetric(planned->model->source);
    }
    ledger_free(found);
    return status;
}

static snug_device_plan describe_device(const placement *stages, uint32_t index) {
    const chosen_device *device = &stages->choice->devices[index];
    const uint8_t *first = memchr(stages->owners, (int)index, stages->work.cut->layers);
    device_use use;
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

void plan_describe_devices(snug_plan *planned) {
    const offload *split = planned->chosen->split;
    snug_error *note = &planned->device_note;
    if (split != NULL && split->note[0] != '\0') {
        const snug_error earlier = *note;
        error_set(note, SNUG_OK, "%s%s%s", earlier.message, earlier.message[0] != '\0' ? "; " : "",
                  split->note);
    }
    planned->info.device_note = note->message[0] != '\0' ? note->message : NULL;
    planned->info.device_count = split != NULL ? split->choice.count : 0;
    planned->info.device_host_bytes =
        plan_uses_devices(planned->chosen)
            ? size_min(offload_host_bytes(split), planned->chosen->memory.use.overhead)
            : 0;
    for (uint32_t i = 0; i < planned->info.device_count; i++) {
        planned->device_plans[i] = describe_device(&split->layers, i);
    }
}

const snug_device_plan *snug_plan_device(const snug_plan *planned, uint32_t index) {
    return index < planned->info.device_count ? &planned->device_plans[index] : NULL;
}

/* A session whose reload failed has no runtime. */
static devices *devices_of(const snug_session *session) {
    return session->machine != NULL ? session->machine->accelerators : NULL;
}

bool snug_session_device(snug_session *session, uint32_t index, snug_device_use *use) {
    devices *running = devices_of(session);
    snug_device_use found = {.struct_size = sizeof found};
    if (running != NULL && index < session->planned->info.device_count) {
        devices_refresh_usage(running);
        found.allocated_bytes = running->usage[index].allocated_bytes;
        found.graphs_built = running->usage[index].graphs_built;
        found.graphs_run = running->usage[index].graphs_run;
    }
    copy_shared_fields(use, &found);
    return index < session->planned->info.device_count;
}

uint64_t snug_session_peak_bytes(snug_session *session) {
    devices *running = devices_of(session);
    uint64_t module_bytes = 0;
    if (running != NULL) {
        devices_refresh_usage(running);
        for (uint32_t i = 0; i < running->split->choice.count; i++) {
            module_bytes = size_max(module_bytes, running->usage[i].host_peak_bytes);
        }
    }
    return os_peak_resident_bytes() + module_bytes;
}
