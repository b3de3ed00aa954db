#include "plan/device/placement.h"

#include "base/size.h"
#include "plan/host/neurons.h"

#include <math.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

typedef enum SplitRule {
    SPLIT_GREEDILY, /* each device takes what it can hold */
    SPLIT_BY_BYTES, /* bytes go to devices in proportion to their budgets */
    SPLIT_BY_LAYERS /* layers go to devices in the user's proportions */
} SplitRule;

typedef struct Assignment {
    DevicePlacement *placement;
    uint32_t first, end; /* the range of layers to assign */
    bool with_experts;   /* a layer goes to a device with its experts, or not at all */
    double totals[SPLIT_BY_LAYERS + 1];
} Assignment;

void placement_use(const DevicePlacement *placement, uint32_t device, DeviceUse *use) {
    needs_lay_out_memory(&placement->workload, &placement->choice->devices[device].facts,
                         &placement->loads[device], use);
}

static bool exceeds_budget(const DevicePlacement *placement, uint32_t device,
                           const DeviceLoad *load) {
    const ChosenDevice *chosen = &placement->choice->devices[device];
    DeviceUse use;
    needs_lay_out_memory(&placement->workload, &chosen->facts, load, &use);
    return use.total > chosen->budget_bytes;
}

/* Layers that share a KV cache go to one device, as a group. Returns the group's first layer. */
static uint32_t group_first(const DeviceView *view, uint32_t index) {
    while (view->layer_ops[index].tied) {
        index--;
    }
    return index;
}

static uint32_t group_end(const DeviceView *view, uint32_t index) {
    while (index < view->layers && view->layer_ops[index + 1].tied) {
        index++;
    }
    return index + 1;
}

/* Adds a layer's experts to `*load`, or returns false and leaves it unchanged. `*obstacle` is
 * filled only if the device cannot run them. */
static bool add_experts(const DevicePlacement *placement, uint32_t device, uint32_t index,
                        DeviceLoad *load, Obstacle *obstacle) {
    const DeviceFacts *facts = &placement->choice->devices[device].facts;
    return placement->workload.view->layer_ops[index].has_experts &&
           index >= placement->choice->host_expert_layers &&
           needs_count_layer(&placement->workload, facts, index, true, load, obstacle);
}

static bool add_group(const DevicePlacement *placement, uint32_t device, uint32_t index,
                      bool with_experts, DeviceLoad *load, Obstacle *obstacle) {
    const DeviceView *view = placement->workload.view;
    const DeviceFacts *facts = &placement->choice->devices[device].facts;
    for (uint32_t i = group_first(view, index), end = group_end(view, index); i < end; i++) {
        if (!needs_count_layer(&placement->workload, facts, i, false, load, obstacle)) {
            return false;
        }
        if (with_experts) {
            (void)add_experts(placement, device, i, load, obstacle);
        }
    }
    return true;
}

/* Whether any device can run layer `index` and the layers tied to it by a KV cache. `*load` gets
 * their needs on the first device that can. If none can, `*obstacle` says why device 0 cannot. */
static bool is_runnable(const DevicePlacement *placement, uint32_t index, bool with_experts,
                        DeviceLoad *load, Obstacle *obstacle) {
    Obstacle other;
    bool runs = false;
    for (uint32_t device = 0; !runs && device < placement->choice->count; device++) {
        *load = (DeviceLoad){0};
        runs = add_group(placement, device, index, with_experts, load, device ? &other : obstacle);
    }
    return runs;
}

static double amount_of(const DeviceLoad *load, SplitRule rule) {
    return rule == SPLIT_BY_LAYERS ? load->layers
                                   : (double)load->weight_bytes + (double)load->cache_bytes;
}

static double proportion_of(const ChosenDevice *device, SplitRule rule) {
    const uint64_t room = size_sub(device->budget_bytes, device->facts.headroom_bytes);
    return rule == SPLIT_BY_LAYERS ? device->share : (double)room + (device->budget_bytes > 0);
}

/* Gives a device unplaced layers, last first, up to about `quota` or, if `limited`, its budget. */
static void assign_to_device(const Assignment *assignment, uint32_t device, SplitRule rule,
                             double quota, bool limited) {
    DevicePlacement *placement = assignment->placement;
    DeviceLoad *load = &placement->loads[device];
    for (uint32_t end = assignment->end, index; end > assignment->first; end = index) {
        index = group_first(placement->workload.view, end - 1);
        DeviceLoad larger = *load;
        Obstacle obstacle;
        if (placement->layer_devices[index] != ON_CPU ||
            !add_group(placement, device, index, assignment->with_experts, &larger, &obstacle)) {
            continue;
        }
        const bool is_output = index == placement->workload.view->layers;
        const bool full = limited && exceeds_budget(placement, device, &larger);
        if (full && is_output) {
            continue;
        }
        /* Stop when the device is full, or when half or more of this layer is past the quota. */
        if (full || (amount_of(load, rule) + amount_of(&larger, rule)) / 2 >= quota) {
            return;
        }
        *load = larger;
        memset(placement->layer_devices + index, (int)device, end - index);
        placement->placed += end - index;
    }
}

static void assign(const Assignment *assignment, SplitRule rule, bool limited) {
    DevicePlacement *placement = assignment->placement;
    const DeviceChoice *choice = placement->choice;
    memset(placement->layer_devices, ON_CPU, placement->workload.view->layers + 1);
    memset(placement->loads, 0, sizeof placement->loads);
    placement->placed = 0;
    placement->overfull = false;
    double left = assignment->totals[rule];
    for (uint32_t device = choice->count; device-- > 0;) {
        const double own = proportion_of(&choice->devices[device], rule);
        double others = 0;
        for (uint32_t i = 0; i < device; i++) {
            others += proportion_of(&choice->devices[i], rule);
        }
        if (own > 0) {
            const bool takes_all = rule == SPLIT_GREEDILY || others == 0;
            assign_to_device(assignment, device, rule,
                             takes_all ? INFINITY : left * own / (own + others), limited);
        }
        left -= amount_of(&placement->loads[device], rule);
        placement->overfull |= exceeds_budget(placement, device, &placement->loads[device]);
    }
}

static void count_runnable(Assignment *assignment) {
    DevicePlacement *placement = assignment->placement;
    memset(assignment->totals, 0, sizeof assignment->totals);
    placement->runnable = 0;
    for (uint32_t index = assignment->first, end; index < assignment->end; index = end) {
        end = group_end(placement->workload.view, index);
        DeviceLoad load = {0};
        Obstacle obstacle;
        if (is_runnable(placement, index, assignment->with_experts, &load, &obstacle)) {
            placement->runnable += end - index;
            assignment->totals[SPLIT_BY_BYTES] += amount_of(&load, SPLIT_BY_BYTES);
            assignment->totals[SPLIT_BY_LAYERS] += amount_of(&load, SPLIT_BY_LAYERS);
        }
    }
}

static void assign_within_budgets(Assignment *assignment) {
    const DevicePlacement *placement = assignment->placement;
    count_runnable(assignment);
    assign(assignment, SPLIT_BY_BYTES, true);
    if (placement->placed < placement->runnable && placement->choice->count > 1) {
        assign(assignment, SPLIT_GREEDILY, true);
    }
}

/* From the last layer back, experts join their layers while there is room. */
static void place_experts(const Assignment *assignment) {
    DevicePlacement *placement = assignment->placement;
    placement->experts_placed = placement->experts_without_room = 0;
    for (uint32_t index = placement->workload.view->layers + 1; index-- > 0;) {
        const uint32_t device = placement->layer_devices[index];
        placement->with_experts[index] = false;
        DeviceLoad larger = device != ON_CPU ? placement->loads[device] : (DeviceLoad){0};
        Obstacle obstacle;
        if (device == ON_CPU || !add_experts(placement, device, index, &larger, &obstacle)) {
            continue;
        }
        /* If layers were assigned with their experts, the loads count those already. */
        if (!assignment->with_experts &&
            (placement->host_keeps_experts || exceeds_budget(placement, device, &larger))) {
            placement->experts_without_room++;
            continue;
        }
        placement->loads[device] = assignment->with_experts ? placement->loads[device] : larger;
        placement->with_experts[index] = true;
        placement->experts_placed++;
    }
}

/* ---- Hot (most often firing) neurons, which get the room that layers leave on a device ---- */

#define BISECTION_STEPS 24

/* Selects all neurons firing at a rate above `sure`, and a `share` of those from `least` to it. */
typedef struct Selection {
    double sure, least, share;
} Selection;

static uint32_t count_selected(const DeviceView *view, uint32_t index, Selection selection) {
    const GraphNeurons *layer = op_neurons(view->graph, view->layer_ops[index].neurons);
    const uint32_t sure = neurons_hotter_than(layer, selection.sure);
    const uint32_t most = neurons_hotter_than(layer, selection.least);
    /* The offset by layer staggers the rounding, so a rising share adds one block at a time. */
    const double blocks = selection.share * (double)size_div_up(most - sure, NEURON_BLOCK) +
                          (double)index / (view->layers + 1);
    return (uint32_t)size_min(sure + (uint64_t)blocks * NEURON_BLOCK, most);
}

/* Sets how many neurons each layer puts on the device. Returns false if they do not fit. */
static bool try_selection(DevicePlacement *placement, uint32_t device, Selection selection,
                          DeviceLoad *load) {
    const DeviceView *view = placement->workload.view;
    const DeviceFacts *facts = &placement->choice->devices[device].facts;
    *load = placement->loads[device];
    for (uint32_t index = placement->choice->host_expert_layers; index < view->layers; index++) {
        const Op *op = view->layer_ops[index].neurons;
        if (op == NULL || placement->layer_devices[index] != device) {
            continue;
        }
        uint32_t *hot = &placement->workload.hot_counts[op->layer];
        Obstacle obstacle;
        *hot = count_selected(view, index, selection);
        if (*hot > 0 && !needs_count_neurons(&placement->workload, facts, op, load, &obstacle)) {
            *hot = 0;
        }
    }
    return !exceeds_budget(placement, device, load);
}

static void fill_with_neurons(DevicePlacement *placement, uint32_t device) {
    DeviceLoad load;
    Selection fitting = {-1, -1, 0};
    if (!try_selection(placement, device, fitting, &load)) {
        fitting.sure = 1;
        for (int i = 0; i < BISECTION_STEPS; i++) {
            const double rate = (fitting.sure + fitting.least) / 2;
            const bool fits = try_selection(placement, device, (Selection){rate, rate, 0}, &load);
            *(fits ? &fitting.sure : &fitting.least) = rate;
        }
        double too_much = 1;
        for (int i = 0; i < BISECTION_STEPS / 2; i++) {
            const double share = (fitting.share + too_much) / 2;
            const Selection more = {fitting.sure, fitting.least, share};
            *(try_selection(placement, device, more, &load) ? &fitting.share : &too_much) = share;
        }
        (void)try_selection(placement, device, fitting, &load);
    }
    placement->loads[device] = load;
}

static void place_hot_neurons(DevicePlacement *placement) {
    const DeviceView *view = placement->workload.view;
    memset(placement->workload.hot_counts, 0, view->graph->layers * sizeof(uint32_t));
    const uint32_t devices = placement->host_keeps_experts ? 0 : placement->choice->count;
    for (uint32_t device = 0; device < devices; device++) {
        fill_with_neurons(placement, device);
    }
    for (uint32_t index = 0; index < view->layers; index++) {
        const Op *op = view->layer_ops[index].neurons;
        if (op != NULL && placement->layer_devices[index] != ON_CPU) {
            const uint32_t hot = workload_hot_count(&placement->workload, op);
            placement->experts_placed += hot;
            placement->experts_without_room += neurons_count(op_neurons(view->graph, op)) - hot;
        }
    }
}

void placement_fill(DevicePlacement *placement, uint32_t layers, bool forced) {
    const DeviceView *view = placement->workload.view;
    Assignment assignment = {.placement = placement,
                             .first = group_first(view, (uint32_t)size_sub(view->layers, layers)),
                             .end = view->layers + (layers > view->layers && view->has_output)};
    if (placement->choice->split_given) {
        count_runnable(&assignment);
        assign(&assignment, SPLIT_BY_LAYERS, false);
    } else {
        assignment.with_experts = view->graph->expert_count > 0 && !placement->host_keeps_experts;
        assign_within_budgets(&assignment);
        if (placement->placed < placement->runnable && assignment.with_experts) {
            assignment.with_experts = false;
            assign_within_budgets(&assignment);
        }
        if (placement->placed < placement->runnable && forced) {
            assign(&assignment, SPLIT_BY_BYTES, false);
        }
    }
    place_experts(&assignment);
    if (view->graph->neurons != NULL) {
        place_hot_neurons(placement);
    }
}

/* ---- The plan's note: what stays on the CPU, and why ---- */

#define ASKED_REASON "--cpu-moe or --n-cpu-moe says so"

static PRINTF_LIKE(2) void note_add(char *note, const char *format, ...) {
    size_t used = strlen(note);
    if (used > 0 && used + 2 < NOTE_BYTES) {
        used += (size_t)snprintf(note + used, NOTE_BYTES - used, "; ");
    }
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(note + used, NOTE_BYTES - used, format, arguments);
    va_end(arguments);
}

static const char *full_budget_reason(const DevicePlacement *placement) {
    return placement->host_keeps_experts ? "the host's budget, which the devices share, is full"
                                         : "the devices' budgets are full";
}

static void explain_neurons(const DevicePlacement *placement, char *note) {
    const Workload *workload = &placement->workload;
    Obstacle obstacle = {""};
    /* Trying one neuron in the first layer that got none shows whether its device can run any. */
    for (uint32_t index = 0; index < workload->view->layers; index++) {
        const Op *op = workload->view->layer_ops[index].neurons;
        const uint32_t device = placement->layer_devices[index];
        if (op != NULL && device != ON_CPU && workload_hot_count(workload, op) == 0) {
            const DeviceFacts *facts = &placement->choice->devices[device].facts;
            workload->hot_counts[op->layer] = 1;
            (void)needs_count_neurons(workload, facts, op, &(DeviceLoad){0}, &obstacle);
            workload->hot_counts[op->layer] = 0;
            break;
        }
    }
    const bool asked = placement->choice->host_expert_layers > 0;
    const char *reason = asked ? ASKED_REASON : full_budget_reason(placement);
    note_add(note, "%u neurons of layers on devices stay on the CPU: %s",
             placement->experts_without_room, obstacle.text[0] != '\0' ? obstacle.text : reason);
}

typedef struct CpuRemainder {
    uint32_t layers;
    bool output;
    bool experts; /* only the layers' experts stay on the CPU */
} CpuRemainder;

static void explain_remainder(CpuRemainder left, const char *reason, char *note) {
    if (left.layers == 0 && !left.output) {
        return;
    }
    char layers[64] = "";
    if (left.layers > 0) {
        (void)snprintf(layers, sizeof layers, "%s%u layer%s%s",
                       left.experts ? "the experts of " : "", left.layers,
                       left.layers == 1 ? "" : "s", left.output ? " and " : "");
    }
    note_add(note, "%s%s stay%s on the CPU: %s", layers, left.output ? "the output matrix" : "",
             left.layers + left.output == 1 && !left.experts ? "s" : "", reason);
}

static void explain_experts(const DevicePlacement *placement, char *note) {
    CpuRemainder asked = {.experts = true};
    CpuRemainder blocked = {.experts = true};
    Obstacle obstacle = {""};
    for (uint32_t index = 0; index < placement->workload.view->layers; index++) {
        const uint32_t device = placement->layer_devices[index];
        Obstacle own = {""};
        if (device == ON_CPU || !placement->workload.view->layer_ops[index].has_experts ||
            add_experts(placement, device, index, &(DeviceLoad){0}, &own)) {
            continue;
        }
        if (own.text[0] == '\0') {
            asked.layers++;
        } else if (blocked.layers++ == 0) {
            obstacle = own;
        }
    }
    const CpuRemainder without_room = {placement->experts_without_room, .experts = true};
    explain_remainder(asked, ASKED_REASON, note);
    explain_remainder(without_room, full_budget_reason(placement), note);
    explain_remainder(blocked, obstacle.text, note);
}

/* Names each kind of op that stays on the CPU although its layer is on a device. */
static void explain_unlowered(const DevicePlacement *placement, char *note) {
    const DeviceView *view = placement->workload.view;
    bool named[OP_KIND_COUNT] = {0};
    for (uint32_t index = 0; index <= view->layers; index++) {
        for (uint32_t i = view->layer_ops[index].first_op; i < view->layer_ops[index].end_op; i++) {
            const Op *op = &view->graph->ops[i];
            if (placement->layer_devices[index] != ON_CPU && view_lacks_lowering(view, op) &&
                !named[op->kind]) {
                named[op->kind] = true;
                note_add(note, "the op %s stays on the CPU: it has no lowering to ggml",
                         op_traits(op->kind)->name);
            }
        }
    }
}

void placement_explain(const DevicePlacement *placement, const char *no_room_reason, char *note) {
    const DeviceView *view = placement->workload.view;
    CpuRemainder without_room = {0};
    CpuRemainder blocked = {0};
    /* obstacle[0] is for the first layer that no device can run, and [1] for the output matrix. */
    Obstacle obstacle[2] = {{""}, {""}};
    for (uint32_t index = 0; index < view->layers + view->has_output; index++) {
        if (placement->layer_devices[index] != ON_CPU) {
            continue;
        }
        Obstacle own;
        const bool is_output = index == view->layers;
        const bool runnable = is_runnable(placement, index, false, &(DeviceLoad){0}, &own);
        CpuRemainder *left = runnable ? &without_room : &blocked;
        if (!runnable && (is_output || blocked.layers == 0)) {
            obstacle[is_output] = own;
        }
        left->layers += !is_output;
        left->output = is_output;
    }
    note[0] = '\0';
    explain_remainder(without_room, no_room_reason, note);
    explain_remainder((CpuRemainder){.layers = blocked.layers}, obstacle[0].text, note);
    explain_remainder((CpuRemainder){.output = blocked.output}, obstacle[1].text, note);
    explain_unlowered(placement, note);
    if (view->graph->neurons == NULL) {
        explain_experts(placement, note);
    } else if (placement->experts_without_room > 0) {
        explain_neurons(placement, note);
    }
}
