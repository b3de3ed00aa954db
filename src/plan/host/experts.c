#include "plan/host/experts.h"

#include "os/file.h"
#include "plan/host/pieces.h"
#include "plan/sizes.h"

/* Mapping may take along this share of bytes that lie between the experts. */
#define STRAY_BYTES_DIVISOR 256

static uint64_t range_end(const file_range *range) {
    return range->offset + range->bytes;
}

static void range_widen(file_range *range, const file_range *other) {
    const uint64_t end = size_max(range_end(range), range_end(other));
    range->offset = size_min(range->offset, other->offset);
    range->bytes = end - range->offset;
}

/* Where one of the three matrices lies, for all experts. False if that takes several files. */
static bool find_hull(const graph_expert *experts, uint32_t count, size_t matrix,
                      file_range *hull) {
    for (uint32_t i = 0; i < count; i++) {
        const extent stored = plain_extent(&experts[i].matrices[matrix]);
        const file_range own = {stored.file, stored.offset, stored.run_bytes};
        if (i == 0) {
            *hull = own;
        }
        if (own.file != hull->file) {
            return false;
        }
        range_widen(hull, &own);
    }
    return true;
}

/* A mapping for each matrix would pass the kernel's limit on their number. */
static uint32_t find_ranges(const graph_expert *experts, uint32_t count, file_range *ranges) {
    uint32_t found = 0;
    uint64_t own_bytes = 0;
    for (size_t matrix = 0; matrix < EXPERT_MATRICES; matrix++) {
        const weight *view = &experts->matrices[matrix];
        own_bytes = size_add(own_bytes, size_mul(view->rows * view->format.bytes, count));
        file_range hull = {0};
        if (!find_hull(experts, count, matrix, &hull)) {
            return 0;
        }
        file_range *last = &ranges[size_sub(found, 1)];
        if (found > 0 && hull.file == last->file && hull.offset < range_end(last) &&
            last->offset < range_end(&hull)) {
            range_widen(last, &hull);
        } else {
            ranges[found++] = hull;
        }
    }
    uint64_t bytes = 0;
    for (uint32_t i = 0; i < found; i++) {
        bytes = size_add(bytes, ranges[i].bytes);
    }
    return size_sub(bytes, own_bytes) <= own_bytes / STRAY_BYTES_DIVISOR ? found : 0;
}

expert_layer_size expert_layer_measure(const graph *model, const experts_op *layer) {
    const graph_expert *experts = model->experts + layer->first;
    expert_layer_size size = {0};
    uint64_t most_stored = 0;
    uint64_t most_repacked = 0;
    for (uint32_t i = 0; i < layer->count; i++) {
        uint64_t stored = 0;
        uint64_t repacked = 0;
        for (size_t matrix = 0; matrix < EXPERT_MATRICES; matrix++) {
            const weight *view = &experts[i].matrices[matrix];
            const piece_size whole = piece_measure(view, 0, view->rows);
            stored = size_add(stored, whole.slot);
            repacked = size_add(repacked, owned_row_bytes(view, view->rows));
            size.read_bytes = size_add(size.read_bytes, whole.read);
            size.repacks |= view->layout != NULL;
        }
        most_stored = size_max(most_stored, stored);
        most_repacked = size_max(most_repacked, size_round_up(repacked, OS_DIRECT_ALIGNMENT));
    }
    size.read_bytes /= size_max(layer->count, 1);
    size.slot_bytes = size.repacks ? most_repacked : most_stored;
    size.transit_bytes = size_add(most_stored, size.repacks ? most_repacked : 0);
    size.range_count = size.repacks ? 0 : find_ranges(experts, layer->count, size.ranges);
    return size;
}

experts_shape experts_shape_of(const graph *model, const op *step) {
    experts_shape shape = {.count = step->experts.count,
                           .used = model->values[step->in[1]].width / 2,
                           .function = step->experts.function};
    for (size_t matrix = 0; matrix < EXPERT_MATRICES; matrix++) {
        shape.formats[matrix] = model->experts[step->experts.first].matrices[matrix].format;
    }
    return shape;
}

void expert_sizes_add(expert_sizes *sizes, const graph *model, const experts_op *layer) {
    const expert_layer_size size = expert_layer_measure(model, layer);
    const uint64_t slots = size_mul(size.slot_bytes, layer->count);
    for (const file_range *range = size.ranges; range < size.ranges + size.range_count; range++) {
        sizes->mapped_bytes =
            size_add(sizes->mapped_bytes, mapped_bytes(range->offset, range->bytes));
    }
    sizes->owned_bytes = size_add(sizes->owned_bytes, size.range_count == 0 ? slots : 0);
    sizes->loading_bytes = size_max(sizes->loading_bytes, size.repacks ? size.transit_bytes : 0);
    sizes->all_slot_bytes = size_add(sizes->all_slot_bytes, slots);
    sizes->transit_bytes = size_max(sizes->transit_bytes, size.transit_bytes);
    sizes->layers++;
    sizes->most_in_layer = (uint32_t)size_max(sizes->most_in_layer, layer->count);
}

ring transit_choose(const expert_sizes *sizes, uint64_t room) {
    if (sizes->transit_bytes == 0) {
        return (ring){0};
    }
    const uint64_t ample = size_max(AMPLE_RING_BYTES / sizes->transit_bytes, 2);
    const uint64_t fitting = size_max(room / sizes->transit_bytes, 1);
    const uint64_t most = size_min(sizes->most_in_layer, MOST_TRANSIT_SLOTS);
    return (ring){(uint32_t)size_min(size_min(ample, fitting), most), sizes->transit_bytes};
}

ring transit_for_loading(const expert_sizes *sizes) {
    /* Experts that are not repacked are read straight into their slots. */
    return sizes->owned_bytes == 0     ? (ring){0}
           : sizes->loading_bytes == 0 ? (ring){MOST_TRANSIT_SLOTS, 0}
                                       : (ring){2, sizes->loading_bytes};
}

void experts_keep_all(plan *made) {
    const graph *model = made->request.model;
    expert_plan *experts = &made->experts;
    for (uint32_t i = 0; i < model->op_count; i++) {
        if (model->ops[i].kind == OP_EXPERTS) {
            experts->slots[i] = model->ops[i].experts.count;
            experts->layers++;
            experts->count += experts->slots[i];
        }
    }
    experts->slot_count = experts->count;
}

uint64_t experts_keep_share(plan *made, const expert_sizes *sizes, uint64_t room) {
    const graph *model = made->request.model;
    expert_plan *experts = &made->experts;
    uint64_t kept = 0;
    uint64_t passed = 0;
    for (uint32_t i = 0; i < model->op_count; i++) {
        const op *step = &model->ops[i];
        if (step->kind != OP_EXPERTS || step->experts.count == 0) {
            continue;
        }
        const uint32_t count = step->experts.count;
        const expert_layer_size size = expert_layer_measure(model, &step->experts);
        passed = size_add(passed, size_mul(size.slot_bytes, count));
        const double share = (double)passed / (double)sizes->all_slot_bytes;
        const uint64_t due = share < 1 ? (uint64_t)(share * (double)room) : room;
        const uint32_t slots =
            (uint32_t)size_min(size_sub(size_min(due, room), kept) / size.slot_bytes, count);
        kept += slots * size.slot_bytes;
        experts->on_demand = true;
        experts->slots[i] = slots;
        experts->layers++;
        experts->count += count;
        experts->slot_count += slots;
        const uint64_t uses = (uint64_t)experts_shape_of(model, step).used * (count - slots);
        experts->bytes_per_token =
            size_add(experts->bytes_per_token, size_mul(size.read_bytes, uses) / count);
    }
    return kept;
}
