#include "plan/device/choice.h"

#include "base/size.h"

#include <math.h>
#include <stdio.h>
#include <string.h>
#include <strings.h>

bool device_options_forbid(const snug_plan_options *options) {
    bool no_budget = options->device_budget_count > 0;
    for (uint32_t i = 0; i < options->device_budget_count; i++) {
        no_budget &= options->device_budgets[i].bytes == 0 && options->device_budgets[i].share == 0;
    }
    return no_budget || (options->devices != NULL && strcasecmp(options->devices, "none") == 0);
}

bool device_options_ask(const snug_plan_options *options) {
    return options->devices != NULL || options->device_budget_count > 0 ||
           options->device_layers > 0 || options->device_split_count > 0;
}

static bool is_same_card(const DeviceFacts *one, const DeviceFacts *other) {
    return one->bus_id[0] != '\0' && strcasecmp(one->bus_id, other->bus_id) == 0;
}

/* Whether a device is of the best DeviceKind found, and is not a card already listed under another
 * back end. ggml's CPU back end never qualifies, as it is slower than Snug's own kernels. */
static bool is_of_best_kind(const DeviceList *found, uint32_t index) {
    const DeviceFacts *device = &found->items[index];
    bool best = strcmp(device->backend, "cpu") != 0;
    for (const DeviceFacts *other = found->items; other < found->items + found->count; other++) {
        const bool is_second_name = other < device && is_same_card(other, device) &&
                                    strcmp(other->backend, device->backend) != 0;
        best &= other->kind >= device->kind && !is_second_name;
    }
    return best;
}

bool device_is_default(const DeviceList *found, uint32_t index) {
    return found->items[index].kind != DEVICE_SOFTWARE && is_of_best_kind(found, index);
}

bool device_list_offers_any(const DeviceList *found) {
    bool any = false;
    for (uint32_t i = 0; i < found->count; i++) {
        any |= is_of_best_kind(found, i);
    }
    return any;
}

static snug_status refuse(const DeviceList *found, const char *problem, snug_error *error) {
    char names[240] = "";
    for (uint32_t i = 0; i < found->count; i++) {
        const size_t used = strlen(names);
        (void)snprintf(names + used, sizeof names - used, "%s, ", found->items[i].name);
    }
    const bool troubled = found->failures[0] != '\0';
    return FAIL(error, troubled ? SNUG_FAILED : SNUG_BAD_USAGE,
                "%s%s%.600s. --device takes: %snone", problem, troubled ? "; " : "",
                found->failures, names);
}

static snug_status add_named(const DeviceList *found, const char *name, int length,
                             DeviceChoice *choice, snug_error *error) {
    const DeviceFacts *device = found->items;
    while (device < found->items + found->count &&
           (strncasecmp(device->name, name, (size_t)length) != 0 ||
            strlen(device->name) != (size_t)length)) {
        device++;
    }
    if (device == found->items + found->count) {
        char problem[96];
        (void)snprintf(problem, sizeof problem, "there is no device '%.*s'",
                       length < 48 ? length : 48, name);
        return refuse(found, problem, error);
    }
    for (uint32_t i = 0; i < choice->count; i++) {
        const DeviceFacts *earlier = &choice->devices[i].facts;
        const bool same_card = device->kind != DEVICE_SOFTWARE && is_same_card(earlier, device);
        if (same_card || strcmp(earlier->name, device->name) == 0) {
            return FAIL(error, SNUG_BAD_USAGE, "%s and %s are one device. Name it once",
                        earlier->name, device->name);
        }
    }
    choice->devices[choice->count++].facts = *device;
    return SNUG_OK;
}

static snug_status list_devices(const DeviceList *found, const snug_plan_options *options,
                                DeviceChoice *choice, snug_error *error) {
    for (const char *name = options->devices; name != NULL;) {
        name += strspn(name, " ");
        size_t length = strcspn(name, ",");
        while (length > 0 && name[length - 1] == ' ') {
            length--;
        }
        TRY(add_named(found, name, (int)size_min(length, 256), choice, error));
        name = strchr(name, ',') != NULL ? strchr(name, ',') + 1 : NULL;
    }
    const bool asked = device_options_ask(options);
    for (uint32_t i = 0; options->devices == NULL && i < found->count; i++) {
        if (asked ? is_of_best_kind(found, i) : device_is_default(found, i)) {
            choice->devices[choice->count++].facts = found->items[i];
        }
    }
    return asked && choice->count == 0
               ? refuse(found, "no accelerator was found (is its driver installed?)", error)
               : SNUG_OK;
}

static snug_status set_budgets(const snug_plan_options *options, DeviceChoice *choice,
                               snug_error *error) {
    const uint32_t count = options->device_budget_count;
    if (count > 1 && count != choice->count) {
        return FAIL(error, SNUG_BAD_USAGE,
                    "--vram-budget has %u sizes for %u device%s. Give one for all, or one for each",
                    count, choice->count, choice->count == 1 ? "" : "s");
    }
    for (uint32_t i = 0; i < choice->count; i++) {
        ChosenDevice *device = &choice->devices[i];
        uint64_t bytes = SIZE_HUGE;
        if (count > 0) {
            const snug_device_budget *budget = &options->device_budgets[count > 1 ? i : 0];
            if (!(budget->share >= 0 && budget->share <= 1)) {
                return FAIL(error, SNUG_BAD_USAGE, "a share of a device must be from 0 to 100%%");
            }
            bytes = budget->bytes != 0
                        ? budget->bytes
                        : (uint64_t)(budget->share * (double)device->facts.total_bytes);
        }
        device->bound_by = bytes <= device->facts.free_bytes ? "--vram-budget" : "its free memory";
        device->budget_bytes = device->ceiling_bytes = size_min(bytes, device->facts.free_bytes);
    }
    return SNUG_OK;
}

static snug_status set_shares(const snug_plan_options *options, DeviceChoice *choice,
                              snug_error *error) {
    const uint32_t count = options->device_split_count;
    choice->split_given = count > 0;
    if (count > choice->count) {
        return FAIL(error, SNUG_BAD_USAGE, "-ts has %u proportions for %u device%s", count,
                    choice->count, choice->count == 1 ? "" : "s");
    }
    if (count > 0 && options->single_device) {
        return FAIL(error, SNUG_BAD_USAGE, "-ts splits the layers, which -sm none forbids");
    }
    double sum = 0;
    for (uint32_t i = 0; i < count; i++) {
        choice->devices[i].share = options->device_split[i];
        sum += options->device_split[i] >= 0 ? options->device_split[i] : NAN;
    }
    if (count > 0 && !(sum > 0 && isfinite(sum))) {
        return FAIL(error, SNUG_BAD_USAGE, "-ts needs a proportion above 0, and none below");
    }
    return SNUG_OK;
}

snug_status device_choose(const DeviceList *found, const snug_plan_options *options,
                          DeviceChoice *choice, snug_error *error) {
    const uint32_t layers = (uint32_t)size_min(options->device_layers, LAYERS_AUTOMATIC - 1);
    const bool required = options->devices != NULL || layers > 0 || options->device_split_count > 0;
    *choice = (DeviceChoice){.layers = layers > 0 ? layers : LAYERS_AUTOMATIC,
                             .host_expert_layers = options->host_expert_layers,
                             .required = required};
    TRY(list_devices(found, options, choice, error));
    TRY(set_budgets(options, choice, error));
    TRY(set_shares(options, choice, error));
    for (; options->single_device && choice->count > 1; choice->count--) {
        const ChosenDevice *last = &choice->devices[choice->count - 1];
        if (options->devices == NULL && last->budget_bytes > choice->devices[0].budget_bytes) {
            choice->devices[0] = *last;
        }
    }
    return SNUG_OK;
}
