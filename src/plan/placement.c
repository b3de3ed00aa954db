#include "plan/placement.h"

#include "base/size.h"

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

/* The first device that can run a stage; or `count`, and then `*why` is the first device's. */
static uint32_t first_able(const placement *made, uint32_t index, device_load *load,
                           obstacle *why) {
    uint32_t device = 0;
    for (obstacle other; device < made->choice->count; device++) {
        *load = (device_load){0};
        if (load_add_stage(&made->work, &made->choice->devices[device].facts, index, load,
                           device == 0 ? why : &other)) {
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
    for (uint32_t index = deck->end; index-- > deck->first;) {
        device_load larger = *load;
        obstacle why;
        if (made->owners[index] != ON_CPU ||
            !load_add_stage(&made->work, &made->choice->devices[device].facts, index, &larger,
                            &why)) {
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
        made->owners[index] = (uint8_t)device;
        made->placed++;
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

void placement_fill(placement *made, uint32_t layers, bool forced) {
    const uint32_t all = made->work.cut->layers;
    dealer deck = {made, (uint32_t)size_sub(all, layers), all + (layers > all), {0}};
    made->runnable = 0;
    for (uint32_t index = deck.first; index < deck.end; index++) {
        device_load load = {0};
        obstacle why;
        if (first_able(made, index, &load, &why) < made->choice->count) {
            made->runnable++;
            deck.amounts[SHARE_BYTES] += amount_of(&load, SHARE_BYTES);
            deck.amounts[SHARE_LAYERS] += amount_of(&load, SHARE_LAYERS);
        }
    }
    if (made->choice->split_given) {
        deal(&deck, SHARE_LAYERS, false);
        return;
    }
    deal(&deck, SHARE_BYTES, true);
    if (made->placed < made->runnable && made->choice->count > 1) {
        deal(&deck, SHARE_GREEDILY, true);
    }
    if (made->placed < made->runnable && forced) {
        deal(&deck, SHARE_BYTES, false);
    }
}

typedef struct leftover {
    uint32_t layers;
    bool output;
} leftover;

static void say_leftover(leftover left, const char *subject, const char *reason, char *text,
                         size_t capacity) {
    if (left.layers == 0 && !left.output) {
        return;
    }
    char layers[48] = "";
    if (left.layers > 0) {
        (void)snprintf(layers, sizeof layers, "%u layer%s%s", left.layers,
                       left.layers == 1 ? "" : "s", left.output ? " and " : "");
    }
    const size_t used = strlen(text);
    (void)snprintf(text + used, capacity - used, "%s%s%s stay%s on the CPU: %s%s%s",
                   used > 0 ? "; " : "", layers, left.output ? "the output matrix" : "",
                   left.layers + left.output == 1 ? "s" : "", subject, *subject != '\0' ? " " : "",
                   reason);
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
        const bool able = first_able(made, index, &load, &own) < made->choice->count;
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
    say_leftover((leftover){blocked.layers, false}, name, why[0].text, text, capacity);
    say_leftover((leftover){0, blocked.output}, name, why[1].text, text, capacity);
}
