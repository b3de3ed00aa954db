#include "runtime/devices.h"

#include "base/size.h"
#include "plan/device/device_plan.h"

#include <string.h>

_Static_assert(PLAN_MAX_SEQUENCES <= WIRE_MAX_STREAMS, "a pass has a position for each sequence");
_Static_assert(CPU_MAX_EXPERTS_USED <= WIRE_MAX_EXPERTS_USED, "the module has room for a route");
_Static_assert(PLAN_MAX_BATCH * sizeof(int64_t) <= MODULE_COPY_BYTES, "a list is staged whole");

/* If a device runs out of memory by an unknown amount, the retry allocates this percentage. */
#define RETRY_PERCENT 70

static snug_status call_device(Devices *devices, uint32_t device, const LinkRequest *request,
                               snug_error *error) {
    devices->current = device;
    link_send(&devices->link, request);
    return link_receive(&devices->link, NULL, NULL, error);
}

static bool is_used(const Devices *devices, uint32_t device) {
    return devices->plan->placement.loads[device].op_count > 0;
}

snug_status devices_read_usage(Devices *devices, snug_error *error) {
    for (uint32_t i = 0; i < devices->plan->choice.count; i++) {
        size_t bytes = sizeof(WireUsage);
        if (is_used(devices, i)) {
            devices->current = i;
            link_send(&devices->link, &(LinkRequest){.kind = REQUEST_USAGE, .target = i});
            TRY(link_receive(&devices->link, &devices->usage[i], &bytes, error));
        }
    }
    return SNUG_OK;
}

static snug_status open_device(Runtime *runtime, uint32_t device, snug_error *error) {
    Devices *devices = runtime->devices;
    const DeviceFacts *facts = &devices->plan->choice.devices[device].facts;
    DeviceUse use;
    placement_use(&devices->plan->placement, device, &use);
    WireDevice config = {.threads = runtime->plan->request.threads, .scratch = use.layout};
    memcpy(config.backend, facts->backend, sizeof config.backend);
    memcpy(config.name, facts->name, sizeof config.name);
    const uint64_t most = (uint64_t)devices->plan->placement.loads[device].op_count * WIRE_MAX_HELD;
    WireTensor *tensors = ledger_alloc(&devices->ledger, most * sizeof *tensors);
    if (tensors == NULL) {
        return FAIL_MEMORY(&devices->ledger, "the device's tensors", error);
    }
    uint32_t count = 0;
    for (OpWalk walk = op_walk_start(devices->plan, device); op_walk_next(&walk);) {
        for (size_t i = 0; i < WIRE_MAX_HELD; i++) {
            if (walk.ids[i] != NO_ID) {
                tensors[count++] = walk.held[i];
            }
        }
    }
    const LinkRequest request = {REQUEST_OPEN, device,        &config,
                                 tensors,      sizeof config, count * sizeof *tensors};
    const snug_status status = call_device(devices, device, &request, error);
    ledger_free(tensors);
    return status;
}

static snug_status send_pass(Devices *devices, uint32_t index, const WirePass *pass,
                             snug_error *error) {
    const LinkRequest request = {
        .kind = REQUEST_RUN, .target = index, .head = pass, .head_bytes = sizeof *pass};
    return call_device(devices, devices->plan->subgraphs[index].device, &request, error);
}

/* Runs the largest prefill and decode passes once, because back ends grow their memory pools and
 * compile their kernels on first use. */
static snug_status warm_up(Devices *devices, snug_error *error) {
    const Workload *workload = &devices->plan->placement.workload;
    const uint32_t tokens = (uint32_t)size_min(workload->batch, workload->context);
    const PassShape shapes[] = {{.streams = 1,
                                 .tokens = tokens,
                                 .outputs = (uint32_t)size_min(workload->output_rows, tokens)},
                                {.streams = workload->sequences, .tokens = 1, .outputs = 1}};
    for (size_t i = 0; i < COUNT_OF(shapes); i++) {
        WirePass pass = {.shape = shapes[i]};
        pass.shape.warm_up = true;
        for (uint32_t k = 0; k < devices->plan->subgraph_count; k++) {
            TRY(send_pass(devices, k, &pass, error));
        }
    }
    return SNUG_OK;
}

static uint64_t with_margin(uint64_t bytes) {
    return size_add(bytes, bytes / 4);
}

/* Checks that the drivers' real use of host and device memory stays within the budgets. */
static snug_status check_memory_use(const Runtime *runtime, Shortage *shortage, snug_error *error) {
    Devices *devices = runtime->devices;
    const DevicePlan *device_plan = devices->plan;
    TRY(devices_read_usage(devices, error));
    const uint64_t peak = devices->usage[devices->current].host_peak_bytes;
    const uint64_t excess =
        size_sub(peak, size_add(device_plan->module_bytes, device_plan->in_host_bytes));
    const Plan *plan = runtime->plan;
    if (excess > size_sub(plan->request.budget_bytes, plan->memory.peak_bytes)) {
        shortage->extra_host_bytes = with_margin(excess);
        shortage->budget_bytes = device_plan->choice.devices[devices->current].budget_bytes;
        return FAIL(error, SNUG_NO_FIT,
                    "its driver takes %s of host memory, which is %s more than planned and more "
                    "than --mem leaves",
                    size_format(peak).text, size_format(excess).text);
    }
    for (uint32_t i = 0; i < device_plan->choice.count; i++) {
        const ChosenDevice *device = &device_plan->choice.devices[i];
        const WireUsage *usage = &devices->usage[i];
        const uint64_t taken = size_max(
            usage->allocated_bytes, device->facts.kind == DEVICE_DISCRETE ? usage->taken_bytes : 0);
        if (taken > device->ceiling_bytes) {
            DeviceUse use;
            placement_use(&device_plan->placement, i, &use);
            shortage->budget_bytes =
                size_sub(device->ceiling_bytes, with_margin(taken - use.total));
            devices->current = i;
            return FAIL(error, SNUG_NO_FIT, "with its driver it takes %s, but its budget is %s",
                        size_format(taken).text, size_format(device->ceiling_bytes).text);
        }
    }
    return SNUG_OK;
}

/* Everything is allocated before a weight is read. The warm-up comes after the upload, because some
 * back ends rearrange a matrix the first time that they multiply by it. */
static snug_status load(Runtime *runtime, const snug_progress *progress, Shortage *shortage,
                        bool *not_device_fault, snug_error *error) {
    Devices *devices = runtime->devices;
    for (uint32_t i = 0; i < devices->plan->choice.count; i++) {
        if (is_used(devices, i)) {
            TRY(open_device(runtime, i, error));
        }
    }
    TRY(devices_upload(runtime, progress, not_device_fault, error));
    TRY(warm_up(devices, error));
    return check_memory_use(runtime, shortage, error);
}

static snug_status report_failure(const Devices *devices, const char *when, const snug_error *cause,
                                  snug_error *error) {
    const char *advice =
        cause->status == SNUG_NO_FIT
            ? "Lower --vram-budget, -ngl or -c, or close other programs that use it"
            : "SNUG_GGML_LOG=1 shows ggml's log, and --device none runs on the CPU";
    return FAIL(error, SNUG_FAILED, "%s failed while %s: %.800s. %s",
                devices->plan->choice.devices[devices->current].facts.name, when, cause->message,
                advice);
}

/* Repeats an edit of the host's KV cache on the devices. They keep each sequence apart, so they
 * copy what the host shares. Truncating needs no work there, as masks hide later positions. */
static void follow_edit(void *user, const CacheEdit *edit) {
    Runtime *runtime = user;
    Devices *devices = runtime->devices;
    const WireCopy copy = {edit->kind == EDIT_SHARE ? TENSOR_CELLS : TENSOR_FIXED, edit->to,
                           edit->from, edit->position};
    for (uint32_t i = 0; edit->kind != EDIT_CUT && i < devices->plan->choice.count; i++) {
        const LinkRequest request = {
            .kind = REQUEST_COPY, .target = i, .head = &copy, .head_bytes = sizeof copy};
        snug_error cause;
        if (is_used(devices, i) && runtime->fault.status == SNUG_OK &&
            call_device(devices, i, &request, &cause) != SNUG_OK) {
            (void)report_failure(devices, "copying a sequence", &cause, &runtime->fault);
        }
    }
}

snug_status devices_start(Runtime *runtime, const snug_progress *progress, Shortage *shortage,
                          snug_error *error) {
    const Plan *plan = runtime->plan;
    const DevicePlan *device_plan = plan->device_plan;
    Devices *devices = runtime->devices = ledger_alloc(runtime->weights.ledger, sizeof *devices);
    if (devices == NULL) {
        return FAIL_MEMORY(runtime->weights.ledger, "the devices", error);
    }
    ledger_init(&devices->ledger, device_plan->table_bytes);
    devices->plan = device_plan;
    devices->staging_offset = size_round_up(plan->memory.regions[REGION_ACTIVATIONS], 64);
    TRY(link_open(&devices->link, devices->staging_offset + device_plan->staging_bytes, error));
    runtime->activations = devices->link.module.shared;
    /* A pass may take any time on a slow device. */
    devices->link.timeout_seconds = 0;
    runtime->cache.can_copy = true;
    runtime->cache.on_edit = follow_edit;
    runtime->cache.user = runtime;

    snug_error cause;
    bool not_device_fault = false;
    shortage->budget_bytes = SIZE_HUGE;
    const snug_status status = load(runtime, progress, shortage, &not_device_fault, &cause);
    if (status == SNUG_OK || not_device_fault) {
        return status == SNUG_OK ? status : FAIL(error, status, "%s", cause.message);
    }
    DeviceUse use;
    placement_use(&device_plan->placement, devices->current, &use);
    shortage->happened = status == SNUG_NO_FIT;
    shortage->device = devices->current;
    error_set(&shortage->cause, status, "%s fell short: %.300s",
              device_plan->choice.devices[devices->current].facts.name, cause.message);
    if (shortage->budget_bytes == SIZE_HUGE) {
        shortage->budget_bytes = use.headroom + use.allocated / 100 * RETRY_PERCENT;
    }
    return report_failure(devices, "loading", &cause, error);
}

void devices_stop(Devices *devices) {
    if (devices != NULL) {
        os_child_release(&devices->link.module);
        ledger_free(devices);
    }
}

/* Fills `pass` with the first spans, and returns how many. ggml attends for several sequences at
 * once only if their slots are consecutive and their spans have the same shape. */
static uint32_t group_spans(const Span *spans, uint32_t count, WirePass *pass) {
    pass->shape = (PassShape){.first_sequence = spans->sequence,
                              .tokens = spans->count,
                              .outputs = spans->outputs,
                              .extended = spans->extended};
    uint32_t taken = 0;
    for (const Span *span = spans; taken < count && span->sequence == spans->sequence + taken &&
                                   span->count == spans->count && span->outputs == spans->outputs &&
                                   span->extended == spans->extended;
         span++) {
        pass->positions[taken++] = span->position;
    }
    return pass->shape.streams = taken;
}

snug_status devices_run(Runtime *runtime, const Op *op, const TokenBatch *batch,
                        snug_error *error) {
    if (op->subgraph == NO_SUBGRAPH) {
        return SNUG_OK;
    }
    const DevicePlan *device_plan = runtime->devices->plan;
    const bool outputs_only =
        device_plan->subgraphs[op->subgraph].first_op >= device_plan->view.graph->first_output_op;
    WirePass pass = {0};
    for (uint32_t done = 0; done < batch->span_count;) {
        done += group_spans(batch->spans + done, batch->span_count - done, &pass);
        snug_error cause;
        if ((outputs_only ? pass.shape.outputs : pass.shape.tokens) > 0 &&
            send_pass(runtime->devices, op->subgraph, &pass, &cause) != SNUG_OK) {
            return report_failure(runtime->devices, "running", &cause, error);
        }
        pass.earlier_tokens += pass.shape.streams * pass.shape.tokens;
        pass.earlier_outputs += pass.shape.streams * pass.shape.outputs;
    }
    return SNUG_OK;
}
