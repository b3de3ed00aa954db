#include "plan/device/placement.h"

#include "base/size.h"
#include "plan/device/hot_neurons.h"

#include <math.h>
#include <stdio.h>
#include <string.h>

typedef enum sharing {
    SHARE_GREEDILY, /* each device takes what it can hold */
    SHARE_BYTES,    /* in proportion to their budgets */
    SHARE_LAYERS    /* in the user's proportions */
} sharing;

typedef struct dealer {
    placement *made;
    uint32_t first, end; /* the stages on offer */
    bool whole;          /* layers go with their experts, or not at all */
    double amounts[SHARE_LAYERS + 1];
} dealer;

void placement_use(const placement *made, uint32_t device, device_use *use) {
    load_measure(&made->work, &made->choice->devices[device].facts, &made->loads[device], use);
}

static bool exceeds(const placement *made, uint32_t device, const device_load *load) {
    const chosen_device *chosen = &made->choice->devices[device];
    device_use use;
    load_measure(&made->work, &chosen->facts, load, &use);
    return use.total > chosen->budget_bytes;
}

/* Stages that are tied together go to one device. These give the bounds of a stage's unit. */
static uint32_t unit_first(const outline *cut, uint32_t index) {
    while (cut->stages[index].tied) {
        index--;
    }
    return index;
}

static uint32_t unit_end(const outline *cut, uint32_t index) {
    while (index < cut->layers && cut->stages[index + 1].tied) {
        index++;
    }
    return index + 1;
}

/* False, with `*why` if the device is the reason, and then `*load` is unchanged. */
static bool add_experts(const placement *made, uint32_t device, uint32_t index, device_load *load,
                        obstacle *why) {
    device_load larger = *load;
    if (!made->work.cut->stages[index].has_experts || index < made->choice->host_expert_layers ||
        !load_add_stage(&made->work, &made->choice->devices[device].facts, index, true, &larger,
                        why)) {
        return false;
    }
    *load = larger;
    return true;
}

static bool add_unit(const placement *made, uint32_t device, uint32_t index, bool whole,
                     device_load *load, obstacle *why) {
    const outline *cut = made->work.cut;
    for (uint32_t i = unit_first(cut, index), end = unit_end(cut, index); i < end; i++) {
        if (!load_add_stage(&made->work, &made->choice->devices[device].facts, i, false, load,
                            why)) {
            return false;
        }
        if (whole) {
            (void)add_experts(made, device, i, load, why);
        }
    }
    return true;
}

/* The first device that can run a unit; or `count`, and then `*why` is the first device's. */
static uint32_t first_able(const placement *made, uint32_t index, bool whole, device_load *load,
                           obstacle *why) {
    uint32_t device = 0;
    for (obstacle other; device < made->choice->count; device++) {
        *load = (device_load){0};
        if (add_unit(made, device, index, whole, load, device == 0 ? why : &other)) {
            break;
        }
    }
    return device;
}

static double amount_of(const device_load *load, sharing rule) {
    return rule == SHARE_LAYERS ? load->layers
                                : (double)load->weight_bytes + (double)load->cache_bytes;
}

static double weight_of(const chosen_device *device, sharing rule) {
    const uint64_t room = size_sub(device->budget_bytes, device->facts.headroom_bytes);
    return rule == SHARE_LAYERS ? device->share : (double)room + (device->budget_bytes > 0);
}

/* From the last stage back, until the device has about `quota` or is full. */
static void deal_to(const dealer *deck, uint32_t device, sharing rule, double quota, bool limited) {
    placement *made = deck->made;
    device_load *load = &made->loads[device];
    for (uint32_t end = deck->end, index; end > deck->first; end = index) {
        index = unit_first(made->work.cut, end - 1);
        device_load larger = *load;
        obstacle why;
        if (made->owners[index] != ON_CPU ||
            !add_unit(made, device, index, deck->whole, &larger, &why)) {
            continue;
        }
        const bool is_output = index == made->work.cut->layers;
        const bool full = limited && exceeds(made, device, &larger);
        if (full && is_output) {
            continue;
        }
        /* A stage goes to the device whose share holds most of it, and a tie to the earlier. */
        if (full || (amount_of(load, rule) + amount_of(&larger, rule)) / 2 >= quota) {
            return;
        }
        *load = larger;
        memset(made->owners + index, (int)device, end - index);
        made->placed += end - index;
    }
}

static void deal(const dealer *deck, sharing rule, bool limited) {
    placement *made = deck->made;
    const device_choice *choice = made->choice;
    memset(made->owners, ON_CPU, made->work.cut->layers + 1);
    memset(made->loads, 0, sizeof made->loads);
    made->placed = 0;
    made->overfull = false;
    double left = deck->amounts[rule];
    for (uint32_t device = choice->count; device-- > 0;) {
        const double own = weight_of(&choice->devices[device], rule);
        double others = 0;
        for (uint32_t i = 0; i < device; i++) {
            others += weight_of(&choice->devices[i], rule);
        }
        if (own > 0) {
            const bool takes_all = rule == SHARE_GREEDILY || others == 0;
            deal_to(deck, device, rule, takes_all ? INFINITY : left * own / (own + others),
                    limited);
        }
        left -= amount_of(&made->loads[device], rule);
        made->overfull |= exceeds(made, device, &made->loads[device]);
    }
}

static void count_offer(dealer *deck) {
    placement *made = deck->made;
    memset(deck->amounts, 0, sizeof deck->amounts);
    made->runnable = 0;
    for (uint32_t index = deck->first, end; index < deck->end; index = end) {
        end = unit_end(made->work.cut, index);
        device_load load = {0};
        obstacle why;
        if (first_able(made, index, deck->whole, &load, &why) < made->choice->count) {
            made->runnable += end - index;
            deck->amounts[SHARE_BYTES] += amount_of(&load, SHARE_BYTES);
            deck->amounts[SHARE_LAYERS] += amount_of(&load, SHARE_LAYERS);
        }
    }
}

static void deal_within_budgets(dealer *deck) {
    const placement *made = deck->made;
    count_offer(deck);
    deal(deck, SHARE_BYTES, true);
    if (made->placed < made->runnable && made->choice->count > 1) {
        deal(deck, SHARE_GREEDILY, true);
    }
}

/* From the last layer back, experts join their layers while there is room. */
static void place_experts(const dealer *deck) {
    placement *made = deck->made;
    made->experts_placed = made->experts_crowded_out = 0;
    for (uint32_t index = made->work.cut->layers + 1; index-- > 0;) {
        const uint32_t device = made->owners[index];
        made->with_experts[index] = false;
        device_load larger = device != ON_CPU ? made->loads[device] : (device_load){0};
        obstacle why;
        if (device == ON_CPU || !add_experts(made, device, index, &larger, &why)) {
            continue;
        }
        /* The loads of whole layers count their experts already. */
        if (!deck->whole && (made->spares_experts || exceeds(made, device, &larger))) {
            made->experts_crowded_out++;
            continue;
        }
        made->loads[device] = deck->whole ? made->loads[device] : larger;
        made->with_experts[index] = true;
        made->experts_placed++;
    }
}

void placement_fill(placement *made, uint32_t layers, bool forced) {
    const outline *cut = made->work.cut;
    dealer deck = {.made = made,
                   .first = unit_first(cut, (uint32_t)size_sub(cut->layers, layers)),
                   .end = cut->layers + (layers > cut->layers)};
    if (made->choice->split_given) {
        count_offer(&deck);
        deal(&deck, SHARE_LAYERS, false);
    } else {
        deck.whole = cut->model->expert_count > 0 && !made->spares_experts;
        deal_within_budgets(&deck);
        if (made->placed < made->runnable && deck.whole) {
            deck.whole = false;
            deal_within_budgets(&deck);
        }
        if (made->placed < made->runnable && forced) {
            deal(&deck, SHARE_BYTES, false);
        }
    }
    place_experts(&deck);
    if (cut->model->neurons != NULL) {
        hot_neurons_place(made);
    }
}

typedef struct leftover {
    uint32_t layers;
    bool output;
    bool experts; /* only the layers' experts stay */
} leftover;

static void say_leftover(leftover left, const char *subject, const char *reason, char *text,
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

static void explain_experts(const placement *made, char *text, size_t capacity) {
    leftover asked = {.experts = true};
    leftover blocked = {.experts = true};
    obstacle why = {""};
    const char *name = "";
    for (uint32_t index = 0; index < made->work.cut->layers; index++) {
        const uint32_t device = made->owners[index];
        device_load load = {0};
        obstacle own = {""};
        if (device == ON_CPU || !made->work.cut->stages[index].has_experts ||
            add_experts(made, device, index, &load, &own)) {
            continue;
        }
        if (own.text[0] == '\0') {
            asked.layers++;
        } else if (blocked.layers++ == 0) {
            why = own;
            name = made->choice->devices[device].facts.name;
        }
    }
    say_leftover(asked, "", "--cpu-moe or --n-cpu-moe says so", text, capacity);
    say_leftover((leftover){made->experts_crowded_out, false, true}, "",
                 made->spares_experts ? "the host's budget, which the devices share, is full"
                                      : "the devices' budgets are full",
                 text, capacity);
    say_leftover(blocked, name, why.text, text, capacity);
}

void placement_explain(const placement *made, const char *crowding, char *text, size_t capacity) {
    const uint32_t all = made->work.cut->layers;
    leftover crowded = {0};
    leftover blocked = {0};
    obstacle why[2] = {{""}, {""}}; /* for the first blocked layer, and for the output matrix */
    for (uint32_t index = 0; index <= all; index++) {
        device_load load;
        obstacle own;
        if (made->owners[index] != ON_CPU) {
            continue;
        }
        const bool able = first_able(made, index, false, &load, &own) < made->choice->count;
        leftover *left = able ? &crowded : &blocked;
        if (!able && (index == all || blocked.layers == 0)) {
            why[index == all] = own;
        }
        left->layers += index < all;
        left->output = index == all;
    }
    const char *name = made->choice->devices[0].facts.name;
    text[0] = '\0';
    say_leftover(crowded, "", crowding, text, capacity);
    say_leftover((leftover){.layers = blocked.layers}, name, why[0].text, text, capacity);
    say_leftover((leftover){.output = blocked.output}, name, why[1].text, text, capacity);
    (made->work.cut->model->neurons != NULL ? hot_neurons_explain : explain_experts)(made, text,
                                                                                     capacity);
}
