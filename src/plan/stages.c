#include "plan/stages.h"

#include "base/size.h"

/* Back ends fuse neighbouring ops only if the last one does not write over the first one's input,
 * so a slot stays taken for this many ops after its last use. */
#define LINGERING_OPS 2

uint32_t outline_mask(const outline *cut, const attention_op *attention) {
    uint32_t index = 0;
    while (index < cut->mask_count && (cut->masks[index]->window != attention->window ||
                                       cut->masks[index]->slopes != attention->slopes)) {
        index++;
    }
    return index;
}

static void find_uses(outline *cut, uint32_t *last_use) {
    const graph *model = cut->model;
    for (uint32_t i = 0; i < model->op_count; i++) {
        const op *step = &model->ops[i];
        cut->writers[step->out] = last_use[step->out] = i;
        for (size_t k = 0; k < OP_MAX_INPUTS; k++) {
            if (outline_is_data(cut, step->in[k])) {
                last_use[step->in[k]] = i;
            }
        }
        if (step->kind == OP_ATTENTION && cut->mask_count < WIRE_MAX_MASKS &&
            outline_mask(cut, &step->attention) == cut->mask_count) {
            cut->masks[cut->mask_count++] = &step->attention;
        }
    }
}

/* A stage starts at the last cut before its attention op, or before the last op. */
static void find_stages(outline *cut, const uint32_t *last_use) {
    const graph *model = cut->model;
    uint32_t count = 0;
    uint32_t latest_cut = 0;
    uint32_t reach = 0; /* the last op that reads anything but the newest value */
    for (uint32_t i = 1; i < model->op_count; i++) {
        const value_id newest = model->ops[i - 1].out;
        if (reach < i && outline_is_data(cut, newest)) {
            latest_cut = i;
        }
        reach = (uint32_t)size_max(reach, last_use[newest]);
        const bool is_new_cut = latest_cut > (count > 0 ? cut->stages[count - 1].first_op : 0);
        if (is_new_cut && (model->ops[i].kind == OP_ATTENTION || i + 1 == model->op_count)) {
            cut->stages[count++] =
                (stage){.first_op = latest_cut, .in = model->ops[latest_cut - 1].out};
        }
    }
    for (uint32_t i = 0; i < count; i++) {
        stage *part = &cut->stages[i];
        part->end_op = i + 1 < count ? part[1].first_op : model->op_count;
        part->out = model->ops[part->end_op - 1].out;
    }
    cut->layers = count > 0 ? count - 1 : 0;
}

static uint32_t choose_slot(outline *cut, const uint32_t *free_from, uint32_t now,
                            graph_value shape) {
    uint32_t oldest = 0;
    for (uint32_t i = 0; i < cut->slot_count; i++) {
        if (free_from[i] <= now && cut->slots[i].width == shape.width) {
            return i;
        }
        oldest = free_from[i] < free_from[oldest] ? i : oldest;
    }
    if (cut->slot_count < MAX_SLOTS) {
        cut->slots[cut->slot_count] = shape;
        return cut->slot_count++;
    }
    cut->slots[oldest].width = (uint32_t)size_max(cut->slots[oldest].width, shape.width);
    return oldest;
}

/* Values with a row for each output come last, so they never make a slot taller. */
static void find_slots(outline *cut, const uint32_t *last_use) {
    uint32_t free_from[MAX_SLOTS] = {0};
    for (uint32_t i = 0; i < cut->model->op_count; i++) {
        const value_id id = cut->model->ops[i].out;
        if (outline_is_data(cut, id)) {
            cut->slot_of[id] = (uint8_t)choose_slot(cut, free_from, i, cut->model->values[id]);
            free_from[cut->slot_of[id]] = last_use[id] + 1 + LINGERING_OPS;
        }
    }
}

bool outline_make(arena *memory, const graph *model, outline *made) {
    const uint64_t values = model->value_count;
    *made = (outline){.model = model,
                      .stages = arena_alloc(memory, (model->state_count + 1) * sizeof(stage)),
                      .writers = arena_alloc(memory, values * sizeof *made->writers),
                      .slot_of = arena_alloc(memory, values)};
    uint32_t *last_use = arena_alloc(memory, values * sizeof *last_use);
    if (made->stages == NULL || made->writers == NULL || made->slot_of == NULL ||
        last_use == NULL) {
        return false;
    }
    find_uses(made, last_use);
    find_stages(made, last_use);
    find_slots(made, last_use);
    return true;
}
