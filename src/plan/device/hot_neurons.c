#include "plan/device/hot_neurons.h"

#include "base/size.h"
#include "plan/host/neurons.h"

#include <stdio.h>
#include <string.h>

#define HALVINGS 24

/* All neurons hotter than `sure`, and a share of the further ones that are hotter than `least`. */
typedef struct selection {
    double sure, least, share;
} selection;

static uint32_t count_selected(const outline *cut, uint32_t index, selection chosen) {
    const graph_neurons *layer = neurons_of(cut->model, cut->stages[index].neurons);
    const uint32_t sure = neurons_hotter_than(layer, chosen.sure);
    const uint32_t most = neurons_hotter_than(layer, chosen.least);
    /* The layers round up at different shares, so that a block at a time is added. */
    const double blocks = chosen.share * (double)size_div_up(most - sure, NEURON_BLOCK) +
                          (double)index / (cut->layers + 1);
    return (uint32_t)size_min(sure + (uint64_t)blocks * NEURON_BLOCK, most);
}

/* Leaves the hot counts set. False if the device's budget does not hold them. */
static bool try_selection(placement *made, uint32_t device, selection chosen, device_load *load) {
    const outline *cut = made->work.cut;
    const chosen_device *card = &made->choice->devices[device];
    *load = made->loads[device];
    for (uint32_t index = made->choice->host_expert_layers; index < cut->layers; index++) {
        const op *step = cut->stages[index].neurons;
        if (step == NULL || made->owners[index] != device) {
            continue;
        }
        uint32_t *hot = &made->work.hot_counts[step->neurons.layer];
        device_load larger = *load;
        obstacle why;
        *hot = count_selected(cut, index, chosen);
        if (*hot > 0 && load_add_neurons(&made->work, &card->facts, step, &larger, &why)) {
            *load = larger;
        } else {
            *hot = 0;
        }
    }
    device_use use;
    load_measure(&made->work, &card->facts, load, &use);
    return use.total <= card->budget_bytes;
}

static void fill_device(placement *made, uint32_t device) {
    device_load load;
    selection fitting = {-1, -1, 0};
    if (!try_selection(made, device, fitting, &load)) {
        fitting.sure = 1;
        for (int i = 0; i < HALVINGS; i++) {
            const double rate = (fitting.sure + fitting.least) / 2;
            const bool fits = try_selection(made, device, (selection){rate, rate, 0}, &load);
            *(fits ? &fitting.sure : &fitting.least) = rate;
        }
        double too_much = 1;
        for (int i = 0; i < HALVINGS / 2; i++) {
            const selection more = {fitting.sure, fitting.least, (fitting.share + too_much) / 2};
            *(try_selection(made, device, more, &load) ? &fitting.share : &too_much) = more.share;
        }
        (void)try_selection(made, device, fitting, &load);
    }
    made->loads[device] = load;
}

void hot_neurons_place(placement *made) {
    const outline *cut = made->work.cut;
    memset(made->work.hot_counts, 0, cut->model->layers * sizeof *made->work.hot_counts);
    for (uint32_t device = 0; !made->spares_experts && device < made->choice->count; device++) {
        fill_device(made, device);
    }
    for (uint32_t index = 0; index < cut->layers; index++) {
        const op *step = cut->stages[index].neurons;
        if (step != NULL && made->owners[index] != ON_CPU) {
            const uint32_t hot = workload_hot_count(&made->work, step);
            made->experts_placed += hot;
            made->experts_crowded_out += neurons_count(neurons_of(cut->model, step)) - hot;
        }
    }
}

/* Asks again about the first layer that has no hot neuron. */
static const char *name_obstacle(const placement *made, obstacle *why) {
    const outline *cut = made->work.cut;
    for (uint32_t index = 0; index < cut->layers; index++) {
        const op *step = cut->stages[index].neurons;
        if (step == NULL || made->owners[index] == ON_CPU ||
            workload_hot_count(&made->work, step) > 0) {
            continue;
        }
        const device_facts *device = &made->choice->devices[made->owners[index]].facts;
        uint32_t *hot = &made->work.hot_counts[step->neurons.layer];
        *hot = 1;
        const bool able = load_add_neurons(&made->work, device, step, &(device_load){0}, why);
        *hot = 0;
        return able ? NULL : device->name;
    }
    return NULL;
}

void hot_neurons_explain(const placement *made, char *text, size_t capacity) {
    if (made->experts_crowded_out == 0 || made->choice == NULL) {
        return;
    }
    obstacle why = {""};
    const char *name = name_obstacle(made, &why);
    const char *reason = name != NULL                           ? why.text
                         : made->choice->host_expert_layers > 0 ? "--cpu-moe or --n-cpu-moe says so"
                         : made->spares_experts
                             ? "the host's budget, which the devices share, is full"
                             : "the devices' budgets are full";
    const size_t used = strlen(text);
    (void)snprintf(text + used, capacity - used,
                   "%s%u neurons of layers on devices stay on the CPU: %s%s%s",
                   used > 0 ? "; " : "", made->experts_crowded_out, name != NULL ? name : "",
                   name != NULL ? " " : "", reason);
}
