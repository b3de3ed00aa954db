#include "plan/device/placement.h"

#include "base/size.h"
#include "plan/device/hot_neurons.h"

#include <math.h>
#include <stdio.h>
#include <string.h>

typedef enum Sharing {
    SHARE_GREEDILY, /* each device takes what it can hold */
    SHARE_BYTES,    /* in proportion to their budgets */
    SHARE_LAYERS    /* in the user's proportions */
} Sharing;

typedef struct Dealer {
    DevicePlacement *placement;
    uint32_t first, end; /* the stages on offer */
    bool whole;          /* layers go with their experts, or not at all */
    double amounts[SHARE_LAYERS + 1];
} Dealer;

void placement_use(const DevicePlacement *placement, uint32_t device, DeviceUse *use) {
    load_measure(&placement->workload, &placement->choice->devices[device].facts,
                 &placement->loads[device], use);
}

static bool exceeds(const DevicePlacement *placement, uint32_t device, const DeviceLoad *load) {
    const ChosenDevice *chosen = &placement->choice->devices[device];
    DeviceUse use;
    load_measure(&placement->workload, &chosen->facts, load, &use);
    return use.total > chosen->budget_bytes;
}

/* Stages that are tied together go to one device. These give the bounds of a stage's unit. */
static uint32_t unit_first(const Outline *cut, uint32_t index) {
    while (cut->stages[index].tied) {
        index--;
    }
    return index;
}

static uint32_t unit_end(const Outline *cut, uint32_t index) {
    while (index < cut->layers && cut->stages[index + 1].tied) {
        index++;
    }
    return index + 1;
}

/* False, with `*why` if the device is the reason, and then `*load` is unchanged. */
static bool add_experts(const DevicePlacement *placement, uint32_t device, uint32_t index,
                        DeviceLoad *load, Obstacle *obstacle) {
    DeviceLoad larger = *load;
    if (!placement->workload.cut->stages[index].has_experts ||
        index < placement->choice->host_expert_layers ||
        !load_add_stage(&placement->workload, &placement->choice->devices[device].facts, index,
                        true, &larger, obstacle)) {
        return false;
    }
    *load = larger;
    return true;
}

static bool add_unit(const DevicePlacement *placement, uint32_t device, uint32_t index, bool whole,
                     DeviceLoad *load, Obstacle *obstacle) {
    const Outline *cut = placement->workload.cut;
    for (uint32_t i = unit_first(cut, index), end = unit_end(cut, index); i < end; i++) {
        if (!load_add_stage(&placement->workload, &placement->choice->devices[device].facts, i,
                            false, load, obstacle)) {
            return false;
        }
        if (whole) {
            (void)add_experts(placement, device, i, load, obstacle);
        }
    }
    return true;
}

/* The first device that can run a unit; or `count`, and then `*why` is the first device's. */
static uint32_t first_able(const DevicePlacement *placement, uint32_t index, bool whole,
                           DeviceLoad *load, Obstacle *obstacle) {
    uint32_t device = 0;
    for (Obstacle other; device < placement->choice->count; device++) {
        *load = (DeviceLoad){0};
        if (add_unit(placement, device, index, whole, load, device == 0 ? obstacle : &other)) {
            break;
        }
    }
    return device;
}

static double amount_of(const DeviceLoad *load, Sharing rule) {
    return rule == SHARE_LAYERS ? load->layers
                                : (double)load->weight_bytes + (double)load->cache_bytes;
}

static double weight_of(const ChosenDevice *device, Sharing rule) {
    const uint64_t room = size_sub(device->budget_bytes, device->facts.headroom_bytes);
    return rule == SHARE_LAYERS ? device->share : (double)room + (device->budget_bytes > 0);
}

/* From the last stage back, until the device has about `quota` or is full. */
static void deal_to(const Dealer *dealer, uint32_t device, Sharing rule, double quota,
                    bool limited) {
    DevicePlacement *placement = dealer->placement;
    DeviceLoad *load = &placement->loads[device];
    for (uint32_t end = dealer->end, index; end > dealer->first; end = index) {
        index = unit_first(placement->workload.cut, end - 1);
        DeviceLoad larger = *load;
        Obstacle obstacle;
        if (placement->owners[index] != ON_CPU ||
            !add_unit(placement, device, index, dealer->whole, &larger, &obstacle)) {
            continue;
        }
        const bool is_output = index == placement->workload.cut->layers;
        const bool full = limited && exceeds(placement, device, &larger);
        if (full && is_output) {
            continue;
        }
        /* A stage goes to the device whose share holds most of it, and a tie to the earlier. */
        if (full || (amount_of(load, rule) + amount_of(&larger, rule)) / 2 >= quota) {
            return;
        }
        *load = larger;
        memset(placement->owners + index, (int)device, end - index);
        placement->placed += end - index;
    }
}

static void deal(const Dealer *dealer, Sharing rule, bool limited) {
    DevicePlacement *placement = dealer->placement;
    const DeviceChoice *choice = placement->choice;
    memset(placement->owners, ON_CPU, placement->workload.cut->layers + 1);
    memset(placement->loads, 0, sizeof placement->loads);
    placement->placed = 0;
    placement->overfull = false;
    double left = dealer->amounts[rule];
    for (uint32_t device = choice->count; device-- > 0;) {
        const double own = weight_of(&choice->devices[device], rule);
        double others = 0;
        for (uint32_t i = 0; i < device; i++) {
            others += weight_of(&choice->devices[i], rule);
        }
        if (own > 0) {
            const bool takes_all = rule == SHARE_GREEDILY || others == 0;
            deal_to(dealer, device, rule, takes_all ? INFINITY : left * own / (own + others),
                    limited);
        }
        left -= amount_of(&placement->loads[device], rule);
        placement->overfull |= exceeds(placement, device, &placement->loads[device]);
    }
}

static void count_offer(Dealer *dealer) {
    DevicePlacement *placement = dealer->placement;
    memset(dealer->amounts, 0, sizeof dealer->amounts);
    placement->runnable = 0;
    for (uint32_t index = dealer->first, end; index < dealer->end; index = end) {
        end = unit_end(placement->workload.cut, index);
        DeviceLoad load = {0};
        Obstacle obstacle;
        if (first_able(placement, index, dealer->whole, &load, &obstacle) <
            placement->choice->count) {
            placement->runnable += end - index;
            dealer->amounts[SHARE_BYTES] += amount_of(&load, SHARE_BYTES);
            dealer->amounts[SHARE_LAYERS] += amount_of(&load, SHARE_LAYERS);
        }
    }
}

static void deal_within_budgets(Dealer *dealer) {
    const DevicePlacement *placement = dealer->placement;
    count_offer(dealer);
    deal(dealer, SHARE_BYTES, true);
    if (placement->placed < placement->runnable && placement->choice->count > 1) {
        deal(dealer, SHARE_GREEDILY, true);
    }
}

/* From the last layer back, experts join their layers while there is room. */
static void place_experts(const Dealer *dealer) {
    DevicePlacement *placement = dealer->placement;
    placement->experts_placed = placement->experts_crowded_out = 0;
    for (uint32_t index = placement->workload.cut->layers + 1; index-- > 0;) {
        const uint32_t device = placement->owners[index];
        placement->with_experts[index] = false;
        DeviceLoad larger = device != ON_CPU ? placement->loads[device] : (DeviceLoad){0};
        Obstacle obstacle;
        if (device == ON_CPU || !add_experts(placement, device, index, &larger, &obstacle)) {
            continue;
        }
        /* The loads of whole layers count their experts already. */
        if (!dealer->whole && (placement->spares_experts || exceeds(placement, device, &larger))) {
            placement->experts_crowded_out++;
            continue;
        }
        placement->loads[device] = dealer->whole ? placement->loads[device] : larger;
        placement->with_experts[index] = true;
        placement->experts_placed++;
    }
}

void placement_fill(DevicePlacement *placement, uint32_t layers, bool forced) {
    const Outline *cut = placement->workload.cut;
    Dealer dealer = {.placement = placement,
                     .first = unit_first(cut, (uint32_t)size_sub(cut->layers, layers)),
                     .end = cut->layers + (layers > cut->layers && cut->has_output)};
    if (placement->choice->split_given) {
        count_offer(&dealer);
        deal(&dealer, SHARE_LAYERS, false);
    } else {
        dealer.whole = cut->graph->expert_count > 0 && !placement->spares_experts;
        deal_within_budgets(&dealer);
        if (placement->placed < placement->runnable && dealer.whole) {
            dealer.whole = false;
            deal_within_budgets(&dealer);
        }
        if (placement->placed < placement->runnable && forced) {
            deal(&dealer, SHARE_BYTES, false);
        }
    }
    place_experts(&dealer);
    if (cut->graph->neurons != NULL) {
        hot_neurons_place(placement);
    }
}

typedef struct Leftover {
    uint32_t layers;
    bool output;
    bool experts; /* only the layers' experts stay */
} Leftover;

static void say_leftover(Leftover left, const char *subject, const char *reason, char *text,
                         size_t capacity) {
    if (left.layers == 0 && !left.output) {
        return;
    }
    char layers[64] = "";
    if (left.layers > 0) {
        (void)snprintf(layers, sizeof layers, "%s%u layer%s%s",
                       left.experts ? "the experts of " : "", left.layers,
                       left.layers == 1 ? "" : "s", left.output ? " and " : "");
    }
    const size_t used = strlen(text);
    (void)snprintf(text + used, capacity - used, "%s%s%s stay%s on the CPU: %s%s%s",
                   used > 0 ? "; " : "", layers, left.output ? "the output matrix" : "",
                   left.layers + left.output == 1 && !left.experts ? "s" : "", subject,
                   *subject != '\0' ? " " : "", reason);
}

static void explain_experts(const DevicePlacement *placement, char *text, size_t capacity) {
    Leftover asked = {.experts = true};
    Leftover blocked = {.experts = true};
    Obstacle obstacle = {""};
    const char *name = "";
    for (uint32_t index = 0; index < placement->workload.cut->layers; index++) {
        const uint32_t device = placement->owners[index];
        DeviceLoad load = {0};
        Obstacle own = {""};
        if (device == ON_CPU || !placement->workload.cut->stages[index].has_experts ||
            add_experts(placement, device, index, &load, &own)) {
            continue;
        }
        if (own.text[0] == '\0') {
            asked.layers++;
        } else if (blocked.layers++ == 0) {
            obstacle = own;
            name = placement->choice->devices[device].facts.name;
        }
    }
    say_leftover(asked, "", "--cpu-moe or --n-cpu-moe says so", text, capacity);
    say_leftover((Leftover){placement->experts_crowded_out, false, true}, "",
                 placement->spares_experts ? "the host's budget, which the devices share, is full"
                                           : "the devices' budgets are full",
                 text, capacity);
    say_leftover(blocked, name, obstacle.text, text, capacity);
}

/* Names each kind of op that stays on the CPU although its layer is on a device. */
static void explain_unlowered(const DevicePlacement *placement, char *text, size_t capacity) {
    const Outline *cut = placement->workload.cut;
    bool named[OP_KIND_COUNT] = {0};
    for (uint32_t index = 0; index <= cut->layers; index++) {
        for (uint32_t i = cut->stages[index].first_op; i < cut->stages[index].end_op; i++) {
            const Op *op = &cut->graph->ops[i];
            if (placement->owners[index] != ON_CPU && outline_lacks_lowering(cut, op) &&
                !named[op->kind]) {
                named[op->kind] = true;
                const size_t used = strlen(text);
                (void)snprintf(text + used, capacity - used,
                               "%sthe op %s stays on the CPU: it has no lowering to ggml",
                               used > 0 ? "; " : "", op_traits(op->kind)->name);
            }
        }
    }
}

void placement_explain(const DevicePlacement *placement, const char *crowding, char *text,
                       size_t capacity) {
    const uint32_t all = placement->workload.cut->layers;
    Leftover crowded = {0};
    Leftover blocked = {0};
    Obstacle obstacle[2] = {{""},
                            {""}}; /* for the first blocked layer, and for the output matrix */
    for (uint32_t index = 0; index < all + placement->workload.cut->has_output; index++) {
        DeviceLoad load;
        Obstacle own;
        if (placement->owners[index] != ON_CPU) {
            continue;
        }
        const bool able =
            first_able(placement, index, false, &load, &own) < placement->choice->count;
        Leftover *left = able ? &crowded : &blocked;
        if (!able && (index == all || blocked.layers == 0)) {
            obstacle[index == all] = own;
        }
        left->layers += index < all;
        left->output = index == all;
    }
    const char *name = placement->choice->devices[0].facts.name;
    text[0] = '\0';
    say_leftover(crowded, "", crowding, text, capacity);
    say_leftover((Leftover){.layers = blocked.layers}, name, obstacle[0].text, text, capacity);
    say_leftover((Leftover){.output = blocked.output}, name, obstacle[1].text, text, capacity);
    explain_unlowered(placement, text, capacity);
    (placement->workload.cut->graph->neurons != NULL ? hot_neurons_explain
                                                     : explain_experts)(placement, text, capacity);
}
