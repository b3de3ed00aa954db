#include "plan/device/hot_neurons.h"

#include "base/size.h"
#include "plan/host/neurons.h"

#include <stdio.h>
#include <string.h>

#define HALVINGS 24

/* All neurons hotter than `sure`, and a share of the further ones that are hotter than `least`. */
typedef struct Selection {
    double sure, least, share;
} Selection;

static uint32_t count_selected(const Outline *cut, uint32_t index, Selection chosen) {
    const GraphNeurons *layer = op_neurons(cut->graph, cut->stages[index].neurons);
    const uint32_t sure = neurons_hotter_than(layer, chosen.sure);
    const uint32_t most = neurons_hotter_than(layer, chosen.least);
    /* The layers round up at different shares, so that a block at a time is added. */
    const double blocks = chosen.share * (double)size_div_up(most - sure, NEURON_BLOCK) +
                          (double)index / (cut->layers + 1);
    return (uint32_t)size_min(sure + (uint64_t)blocks * NEURON_BLOCK, most);
}

/* Leaves the hot counts set. False if the device's budget does not hold them. */
static bool try_selection(DevicePlacement *placement, uint32_t device, Selection chosen,
                          DeviceLoad *load) {
    const Outline *cut = placement->workload.cut;
    const ChosenDevice *card = &placement->choice->devices[device];
    *load = placement->loads[device];
    for (uint32_t index = placement->choice->host_expert_layers; index < cut->layers; index++) {
        const Op *op = cut->stages[index].neurons;
        if (op == NULL || placement->owners[index] != device) {
            continue;
        }
        uint32_t *hot = &placement->workload.hot_counts[op->layer];
        DeviceLoad larger = *load;
        Obstacle obstacle;
        *hot = count_selected(cut, index, chosen);
        if (*hot > 0 &&
            load_add_neurons(&placement->workload, &card->facts, op, &larger, &obstacle)) {
            *load = larger;
        } else {
            *hot = 0;
        }
    }
    DeviceUse use;
    load_measure(&placement->workload, &card->facts, load, &use);
    return use.total <= card->budget_bytes;
}

static void fill_device(DevicePlacement *placement, uint32_t device) {
    DeviceLoad load;
    Selection fitting = {-1, -1, 0};
    if (!try_selection(placement, device, fitting, &load)) {
        fitting.sure = 1;
        for (int i = 0; i < HALVINGS; i++) {
            const double rate = (fitting.sure + fitting.least) / 2;
            const bool fits = try_selection(placement, device, (Selection){rate, rate, 0}, &load);
            *(fits ? &fitting.sure : &fitting.least) = rate;
        }
        double too_much = 1;
        for (int i = 0; i < HALVINGS / 2; i++) {
            const Selection more = {fitting.sure, fitting.least, (fitting.share + too_much) / 2};
            *(try_selection(placement, device, more, &load) ? &fitting.share : &too_much) =
                more.share;
        }
        (void)try_selection(placement, device, fitting, &load);
    }
    placement->loads[device] = load;
}

void hot_neurons_place(DevicePlacement *placement) {
    const Outline *cut = placement->workload.cut;
    memset(placement->workload.hot_counts, 0,
           cut->graph->layers * sizeof *placement->workload.hot_counts);
    for (uint32_t device = 0; !placement->spares_experts && device < placement->choice->count;
         device++) {
        fill_device(placement, device);
    }
    for (uint32_t index = 0; index < cut->layers; index++) {
        const Op *op = cut->stages[index].neurons;
        if (op != NULL && placement->owners[index] != ON_CPU) {
            const uint32_t hot = workload_hot_count(&placement->workload, op);
            placement->experts_placed += hot;
            placement->experts_crowded_out += neurons_count(op_neurons(cut->graph, op)) - hot;
        }
    }
}

/* Asks again about the first layer that has no hot neuron. */
static const char *name_obstacle(const DevicePlacement *placement, Obstacle *obstacle) {
    const Outline *cut = placement->workload.cut;
    for (uint32_t index = 0; index < cut->layers; index++) {
        const Op *op = cut->stages[index].neurons;
        if (op == NULL || placement->owners[index] == ON_CPU ||
            workload_hot_count(&placement->workload, op) > 0) {
            continue;
        }
        const DeviceFacts *device = &placement->choice->devices[placement->owners[index]].facts;
        uint32_t *hot = &placement->workload.hot_counts[op->layer];
        *hot = 1;
        const bool able =
            load_add_neurons(&placement->workload, device, op, &(DeviceLoad){0}, obstacle);
        *hot = 0;
        return able ? NULL : device->name;
    }
    return NULL;
}

void hot_neurons_explain(const DevicePlacement *placement, char *text, size_t capacity) {
    if (placement->experts_crowded_out == 0 || placement->choice == NULL) {
        return;
    }
    Obstacle obstacle = {""};
    const char *name = name_obstacle(placement, &obstacle);
    const char *reason =
        name != NULL                                ? obstacle.text
        : placement->choice->host_expert_layers > 0 ? "--cpu-moe or --n-cpu-moe says so"
        : placement->spares_experts ? "the host's budget, which the devices share, is full"
                                    : "the devices' budgets are full";
    const size_t used = strlen(text);
    (void)snprintf(text + used, capacity - used,
                   "%s%u neurons of layers on devices stay on the CPU: %s%s%s",
                   used > 0 ? "; " : "", placement->experts_crowded_out, name != NULL ? name : "",
                   name != NULL ? " " : "", reason);
}
