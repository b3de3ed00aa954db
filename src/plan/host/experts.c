#include "plan/host/experts.h"

#include "os/file.h"
#include "plan/sizes.h"

/* A layer's experts are mapped only if that maps at most 1/256 more bytes than their own. */
#define STRAY_BYTES_DIVISOR 256

static uint64_t range_end(const FileRange *range) {
    return range->offset + range->bytes;
}

static void range_widen(FileRange *range, const FileRange *other) {
    const uint64_t end = size_max(range_end(range), range_end(other));
    range->offset = size_min(range->offset, other->offset);
    range->bytes = end - range->offset;
}

/* Finds a few file ranges to map that cover a layer's experts, as a mapping for each matrix would
 * exceed the OS's limit. Returns their number, or 0 if the experts are too scattered. */
static uint32_t find_ranges(const GraphExpert *experts, uint32_t count, FileRange *ranges) {
    uint32_t found = 0;
    uint64_t own_bytes = 0;
    for (size_t matrix = 0; matrix < EXPERT_MATRICES; matrix++) {
        const Weight *weight = &experts->matrices[matrix];
        own_bytes = size_add(own_bytes, size_mul(weight->rows * weight->format.bytes, count));
        FileRange hull = plain_file_range(weight); /* covers this matrix of every expert */
        for (uint32_t i = 1; i < count; i++) {
            const FileRange own = plain_file_range(&experts[i].matrices[matrix]);
            if (own.file != hull.file) {
                return 0;
            }
            range_widen(&hull, &own);
        }
        FileRange *last = &ranges[size_sub(found, 1)];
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

ExpertLayerSize expert_layer_measure(const Graph *graph, const ExpertsOp *layer) {
    const GraphExpert *experts = graph->experts + layer->first;
    ExpertLayerSize size = {0};
    uint64_t max_stored = 0;
    uint64_t max_repacked = 0;
    for (uint32_t i = 0; i < layer->count; i++) {
        uint64_t stored = 0;
        uint64_t repacked = 0;
        for (size_t matrix = 0; matrix < EXPERT_MATRICES; matrix++) {
            const Weight *weight = &experts[i].matrices[matrix];
            const RowGroupSize whole = row_group_measure(weight, 0, weight->rows);
            stored = size_add(stored, whole.slot);
            repacked = size_add(repacked, repacked_matrix_bytes(weight));
            size.read_bytes = size_add(size.read_bytes, whole.read);
            size.repacks |= weight->layout != NULL;
        }
        max_stored = size_max(max_stored, stored);
        max_repacked = size_max(max_repacked, size_round_up(repacked, OS_DIRECT_ALIGNMENT));
    }
    size.read_bytes /= size_max(layer->count, 1);
    size.slot_bytes = size.repacks ? max_repacked : max_stored;
    size.transit_bytes = size_add(max_stored, size.repacks ? max_repacked : 0);
    size.range_count = size.repacks ? 0 : find_ranges(experts, layer->count, size.ranges);
    return size;
}

void expert_sizes_add(ExpertSizes *sizes, const Graph *graph, const ExpertsOp *layer) {
    const ExpertLayerSize size = expert_layer_measure(graph, layer);
    const uint64_t slots = size_mul(size.slot_bytes, layer->count);
    for (const FileRange *range = size.ranges; range < size.ranges + size.range_count; range++) {
        sizes->mapped_bytes =
            size_add(sizes->mapped_bytes, mapped_bytes(range->offset, range->bytes));
    }
    sizes->owned_bytes =
        size_add(sizes->owned_bytes, size.range_count == 0 ? mapped_bytes(0, slots) : 0);
    sizes->loading_bytes = size_max(sizes->loading_bytes, size.repacks ? size.transit_bytes : 0);
    sizes->all_slot_bytes = size_add(sizes->all_slot_bytes, slots);
    sizes->transit_bytes = size_max(sizes->transit_bytes, size.transit_bytes);
    sizes->layers++;
    sizes->most_in_layer = (uint32_t)size_max(sizes->most_in_layer, layer->count);
}

Ring transit_choose(const ExpertSizes *sizes, uint64_t room) {
    if (sizes->transit_bytes == 0) {
        return (Ring){0};
    }
    const uint64_t ample = size_max(AMPLE_RING_BYTES / sizes->transit_bytes, 2);
    const uint64_t fitting = size_max(room / sizes->transit_bytes, 1);
    const uint64_t most = size_min(sizes->most_in_layer, RING_MAX_SLOTS);
    return (Ring){(uint32_t)size_min(size_min(ample, fitting), most), sizes->transit_bytes};
}

uint64_t experts_keep_share(Plan *plan, const ExpertSizes *sizes, uint64_t room) {
    const Graph *graph = plan->request.graph;
    SlotPlan *experts = &plan->experts;
    uint64_t kept = 0;
    uint64_t passed = 0;
    for (uint32_t i = 0; i < graph->op_count; i++) {
        const Op *op = &graph->ops[i];
        if (op_experts(op) == NULL) {
            continue;
        }
        const uint32_t count = op->experts.count;
        const ExpertLayerSize size = expert_layer_measure(graph, &op->experts);
        passed = size_add(passed, size_mul(size.slot_bytes, count));
        const double share = (double)passed / (double)sizes->all_slot_bytes;
        const uint64_t due = share < 1 ? (uint64_t)(share * (double)room) : room;
        const uint64_t pages =
            size_round_down(size_sub(size_min(due, room), kept), os_page_bytes());
        const uint32_t slots = (uint32_t)size_min(pages / size.slot_bytes, count);
        kept += mapped_bytes(0, slots * size.slot_bytes);
        experts->on_demand = room != SIZE_HUGE;
        experts->slots[i] = slots;
        experts->layers++;
        experts->count += count;
        experts->slot_count += slots;
        const uint64_t uses = (uint64_t)op_experts_used(graph, op) * (count - slots);
        experts->bytes_per_token =
            size_add(experts->bytes_per_token, size_mul(size.read_bytes, uses) / count);
    }
    return kept;
}
