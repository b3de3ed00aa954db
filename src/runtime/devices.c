#include "runtime/devices.h"

#include "base/size.h"
#include "plan/device/uploads.h"
#include "runtime/upload.h"

#include <string.h>

_Static_assert(PLAN_MAX_SEQUENCES <= WIRE_MAX_STREAMS, "a pass has a position for each sequence");
_Static_assert(CPU_MAX_EXPERTS_USED <= WIRE_MAX_EXPERTS_USED, "the module has room for a route");
_Static_assert(PLAN_MAX_BATCH * sizeof(int64_t) <= MODULE_COPY_BYTES, "a list is staged whole");

/* After a shortage of unknown size, a device is asked for this much of what it was asked for
 * before. */
#define RETRY_PERCENT 70

static snug_status call(devices *running, uint32_t device, const link_request *request,
                        snug_error *error) {
    running->blamed = device;
    link_send(&running->link, request);
    return link_receive(&running->link, NULL, NULL, error);
}

static bool is_used(const devices *running, uint32_t device) {
    return running->split->layers.loads[device].op_count > 0;
}

static snug_status read_usage(devices *running, snug_error *error) {
    for (uint32_t i = 0; i < running->split->choice.count; i++) {
        size_t bytes = sizeof(wire_usage);
        if (is_used(running, i)) {
            running->blamed = i;
            link_send(&running->link, &(link_request){.kind = REQUEST_USAGE, .target = i});
            TRY(link_receive(&running->link, &running->usage[i], &bytes, error));
        }
    }
    return SNUG_OK;
}

void devices_refresh_usage(devices *running) {
    (void)read_usage(running, NULL);
}

static snug_status open_device(runtime *machine, uint32_t device, snug_error *error) {
    devices *running = machine->accelerators;
    const device_facts *facts = &running->split->choice.devices[device].facts;
    device_use use;
    placement_use(&running->split->layers, device, &use);
    wire_device wanted = {.threads = machine->chosen->request.threads, .scratch = use.layout};
    memcpy(wanted.backend, facts->backend, sizeof wanted.backend);
    memcpy(wanted.name, facts->name, sizeof wanted.name);
    const uint64_t most = (uint64_t)running->split->layers.loads[device].op_count * WIRE_MAX_HELD;
    wire_tensor *tensors = ledger_alloc(&running->book, most * sizeof *tensors);
    if (tensors == NULL) {
        return FAIL_MEMORY(&running->book, "the device's tensors", error);
    }
    uint32_t count = 0;
    for (op_walk walk = op_walk_start(running->split, device); op_walk_next(&walk);) {
        for (size_t i = 0; i < WIRE_MAX_HELD; i++) {
            if (walk.ids[i] != NO_ID) {
                tensors[count++] = walk.held[i];
            }
        }
    }
    const link_request request = {REQUEST_OPEN, device,        &wanted,
                                  tensors,      sizeof wanted, count * sizeof *tensors};
    const snug_status status = call(running, device, &request, error);
    ledger_free(tensors);
    return status;
}

static snug_status send_pass(devices *running, uint32_t index, const wire_pass *pass,
                             snug_error *error) {
    const link_request request = {
        .kind = REQUEST_RUN, .target = index, .head = pass, .head_bytes = sizeof *pass};
    return call(running, running->split->segments[index].device, &request, error);
}

/* Back ends grow their pools and compile their kernels on first use. */
static snug_status rehearse(devices *running, snug_error *error) {
    const workload *work = &running->split->layers.work;
    const uint32_t tokens = (uint32_t)size_min(work->batch, work->context);
    const pass_shape shapes[] = {
        {.streams = 1, .tokens = tokens, .outputs = (uint32_t)size_min(work->output_rows, tokens)},
        {.streams = work->sequences, .tokens = 1, .outputs = 1}};
    for (size_t i = 0; i < COUNT_OF(shapes); i++) {
        wire_pass pass = {.shape = shapes[i]};
        pass.shape.rehearsal = true;
        for (uint32_t k = 0; k < running->split->segment_count; k++) {
            TRY(send_pass(running, k, &pass, error));
        }
    }
    return SNUG_OK;
}

static uint64_t with_margin(uint64_t bytes) {
    return size_add(bytes, bytes / 4);
}

/* Holds the drivers to the plan, now that they have shown what they take. */
static snug_status audit(const runtime *machine, shortage *lack, snug_error *error) {
    devices *running = machine->accelerators;
    const offload *split = running->split;
    TRY(read_usage(running, error));
    const uint64_t peak = running->usage[running->blamed].host_peak_bytes;
    const uint64_t excess = size_sub(peak, size_add(split->module_bytes, split->in_host_bytes));
    const plan *chosen = machine->chosen;
    if (excess > size_sub(chosen->request.budget_bytes, chosen->memory.peak_bytes)) {
        lack->extra_host_bytes = with_margin(excess);
        lack->budget_bytes = split->choice.devices[running->blamed].budget_bytes;
        return FAIL(error, SNUG_NO_FIT,
                    "its driver takes %s of host memory, which is %s more than planned and more "
                    "than --mem leaves",
                    size_format(peak).text, size_format(excess).text);
    }
    for (uint32_t i = 0; i < split->choice.count; i++) {
        const chosen_device *device = &split->choice.devices[i];
        const wire_usage *usage = &running->usage[i];
        const uint64_t taken = size_max(
            usage->allocated_bytes, device->facts.kind == DEVICE_DISCRETE ? usage->taken_bytes : 0);
        if (taken > device->ceiling_bytes) {
            device_use use;
            placement_use(&split->layers, i, &use);
            lack->budget_bytes = size_sub(device->ceiling_bytes, with_margin(taken - use.total));
            running->blamed = i;
            return FAIL(error, SNUG_NO_FIT, "with its driver it takes %s, but its budget is %s",
                        size_format(taken).text, size_format(device->ceiling_bytes).text);
        }
    }
    return SNUG_OK;
}

/* Everything is allocated before a weight is read. The rehearsal comes last, because some back ends
 * rearrange a matrix the first time that they multiply by it. */
static snug_status load(runtime *machine, const snug_progress *progress, shortage *lack,
                        bool *blameless, snug_error *error) {
    devices *running = machine->accelerators;
    for (uint32_t i = 0; i < running->split->choice.count; i++) {
        if (is_used(running, i)) {
            TRY(open_device(machine, i, error));
        }
    }
    TRY(upload_all(machine, progress, blameless, error));
    TRY(rehearse(running, error));
    return audit(machine, lack, error);
}

static snug_status blame(const devices *running, const char *when, const snug_error *cause,
                         snug_error *error) {
    const char *advice =
        cause->status == SNUG_NO_FIT
            ? "Lower --vram-budget, -ngl or -c, or close other programs that use it"
            : "SNUG_GGML_LOG=1 shows ggml's log, and --device none runs on the CPU";
    return FAIL(error, SNUG_FAILED, "%s failed while %s: %.800s. %s",
                running->split->choice.devices[running->blamed].facts.name, when, cause->message,
                advice);
}

/* A device has cells for each sequence, so it copies the pages that the host shares. Cutting a
 * sequence back changes nothing there, since the masks hide what lies ahead. */
static void follow_edit(void *user, const cache_edit *edit) {
    runtime *machine = user;
    devices *running = machine->accelerators;
    const wire_copy copy = {edit->kind == EDIT_SHARE ? TENSOR_CELLS : TENSOR_FIXED, edit->to,
                            edit->from, edit->position};
    for (uint32_t i = 0; edit->kind != EDIT_CUT && i < running->split->choice.count; i++) {
        const link_request request = {
            .kind = REQUEST_COPY, .target = i, .head = &copy, .head_bytes = sizeof copy};
        snug_error cause;
        if (is_used(running, i) && machine->fault.status == SNUG_OK &&
            call(running, i, &request, &cause) != SNUG_OK) {
            (void)blame(running, "copying a sequence", &cause, &machine->fault);
        }
    }
}

snug_status devices_start(runtime *machine, const snug_progress *progress, shortage *lack,
                          snug_error *error) {
    const plan *chosen = machine->chosen;
    const offload *split = chosen->split;
    devices *running = machine->accelerators = ledger_alloc(machine->loaded.book, sizeof *running);
    if (running == NULL) {
        return FAIL_MEMORY(machine->loaded.book, "the devices", error);
    }
    ledger_init(&running->book, split->table_bytes);
    running->split = split;
    running->staging_offset = size_round_up(chosen->memory.regions[REGION_ACTIVATIONS], 64);
    TRY(link_open(&running->link, running->staging_offset + split->staging_bytes, error));
    machine->activations = running->link.module.shared;
    /* A pass may take any time on a slow device. */
    running->link.patience = 0;
    machine->cache.can_copy = true;
    machine->cache.on_edit = follow_edit;
    machine->cache.user = machine;

    snug_error cause;
    bool blameless = false;
    lack->budget_bytes = SIZE_HUGE;
    const snug_status status = load(machine, progress, lack, &blameless, &cause);
    if (status == SNUG_OK || blameless) {
        return status == SNUG_OK ? status : FAIL(error, status, "%s", cause.message);
    }
    device_use use;
    placement_use(&split->layers, running->blamed, &use);
    lack->happened = status == SNUG_NO_FIT;
    lack->device = running->blamed;
    error_set(&lack->cause, status, "%s fell short: %.300s",
              split->choice.devices[running->blamed].facts.name, cause.message);
    if (lack->budget_bytes == SIZE_HUGE) {
        lack->budget_bytes = use.headroom + use.allocated / 100 * RETRY_PERCENT;
    }
    return blame(running, "loading", &cause, error);
}

void devices_stop(devices *running) {
    if (running != NULL) {
        link_close(&running->link);
        ledger_free(running);
    }
}

/* ggml attends for several sequences at once only if they are neighbours and alike. */
static uint32_t group_spans(const span *spans, uint32_t count, wire_pass *pass) {
    pass->shape = (pass_shape){.first_sequence = spans->sequence,
                               .tokens = spans->count,
                               .outputs = spans->outputs,
                               .extended = spans->extended};
    uint32_t taken = 0;
    for (const span *part = spans; taken < count && part->sequence == spans->sequence + taken &&
                                   part->count == spans->count && part->outputs == spans->outputs &&
                                   part->extended == spans->extended;
         part++) {
        pass->positions[taken++] = part->position;
    }
    return pass->shape.streams = taken;
}

snug_status devices_run(runtime *machine, const op *step, const token_batch *work,
                        snug_error *error) {
    if (step->segment == NO_SEGMENT) {
        return SNUG_OK;
    }
    const offload *split = machine->accelerators->split;
    const bool outputs_only =
        split->segments[step->segment].first_op >= split->cut.model->first_output_op;
    for (const span *part = work->spans; part < work->spans + work->span_count; part++) {
        kv_cache_note(&machine->cache, part->sequence, part->position + part->count);
    }
    wire_pass pass = {0};
    for (uint32_t done = 0; done < work->span_count;) {
        done += group_spans(work->spans + done, work->span_count - done, &pass);
        snug_error cause;
        if ((outputs_only ? pass.shape.outputs : pass.shape.tokens) > 0 &&
            send_pass(machine->accelerators, step->segment, &pass, &cause) != SNUG_OK) {
            return blame(machine->accelerators, "running", &cause, error);
        }
        pass.earlier_tokens += pass.shape.streams * pass.shape.tokens;
        pass.earlier_outputs += pass.shape.streams * pass.shape.outputs;
    }
    return SNUG_OK;
}
