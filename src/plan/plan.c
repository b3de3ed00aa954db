#include "plan/plan.h"

#include "base/size.h"
#include "plan/host/homes.h"
#include "plan/host/ladder.h"
#include "plan/host/refusal.h"

/* While streaming, a larger ring may take this share of the memory that is left for weights, */
#define RING_SHARE_DIVISOR 3
/* and, past an ample size, add this share to what each token reads. */
#define RING_READS_DIVISOR 4
/* Before that, more transit slots for experts may take this share. */
#define TRANSIT_SHARE_DIVISOR 3
#define NEURON_READS_SHARE_DIVISOR 8
/* Covers rounding a region up to whole pages. */
#define ROUNDING_BYTES (2 * ledger_cost(LEDGER_PAGED_BYTES))

static snug_status check_model(const plan_request *request, const graph *model, snug_error *error) {
    if (model->context_is_hard_limit && request->context > model->trained_context) {
        return FAIL(error, SNUG_BAD_USAGE,
                    "a context of %u is too long: this %s model has only %u positions. Use -c %u",
                    request->context, model->architecture, model->trained_context,
                    model->trained_context);
    }
    if (!cache_type_works(model, request->cache.key) ||
        !cache_type_works(model, request->cache.value)) {
        return FAIL(error, SNUG_BAD_USAGE,
                    "a quantised cache needs a head size that divides by 32, but this model's is "
                    "%u. Use -ctk f16 -ctv f16",
                    model->head_size);
    }
    return SNUG_OK;
}

static snug_status check_limit(const char *what, uint32_t given, uint32_t most, snug_error *error) {
    return given <= most
               ? SNUG_OK
               : FAIL(error, SNUG_BAD_USAGE, "the %s is %u; the limit is %u", what, given, most);
}

static snug_status check_request(const plan_request *request, snug_error *error) {
    TRY(check_limit("context", request->context, PLAN_MAX_CONTEXT, error));
    TRY(check_limit("batch", request->batch, PLAN_MAX_BATCH, error));
    TRY(check_limit("number of threads", request->threads, POOL_MAX_THREADS, error));
    TRY(check_limit("number of sequences", request->sequences, PLAN_MAX_SEQUENCES, error));
    TRY(check_model(request, request->model, error));
    return request->draft != NULL ? check_model(request, request->draft, error) : SNUG_OK;
}

/* An earlier peak is over by now, so it must not hide room that weights can use. */
static plan_request request_for_room(const plan *made) {
    plan_request request = made->request;
    request.earlier_peak = 0;
    return request;
}

static uint64_t spare_bytes(const sizer *sizes, shape_choice shape, const plan *made,
                            stream_choice streams) {
    const plan_request request = request_for_room(made);
    return size_sub(request.budget_bytes,
                    footprint_streamed(sizes, &request, shape, streams).peak_bytes);
}

/* Small reads are slow, so the hottest neurons come before the matrices. */
static void keep_hot_neurons(const sizer *sizes, shape_choice shape, plan *made,
                             stream_choice *streams) {
    const neuron_sizes *neurons = &sizes->neurons;
    const uint64_t share = spare_bytes(sizes, shape, made, *streams) / NEURON_READS_SHARE_DIVISOR;
    streams->neuron_read_bytes =
        size_min(neurons->best_read_bytes, neurons->least_read_bytes + share);
    const uint64_t spare = size_sub(spare_bytes(sizes, shape, made, *streams), 2 * ROUNDING_BYTES);
    const uint64_t for_ring = size_min(spare / RING_SHARE_DIVISOR, AMPLE_RING_BYTES);
    const uint64_t unwanted = size_sub(spare, size_add(sizes->mapped_bytes, sizes->owned_bytes));
    streams->neuron_bytes = neurons_keep_hottest(
        made, size_min(size_max(neurons->hot_bytes, unwanted), spare - for_ring));
}

/* A byte of a matrix is read for every token and a byte of an expert for few, so none is kept. */
static footprint place_streamed(const sizer *sizes, shape_choice shape, plan *made) {
    stream_choice streams = streams_least(sizes);
    streams.transit =
        transit_choose(&sizes->experts,
                       size_add(sizes->experts.transit_bytes,
                                spare_bytes(sizes, shape, made, streams) / TRANSIT_SHARE_DIVISOR));
    (void)experts_keep_share(made, &sizes->experts, 0);
    if (sizes->neurons.layers > 0) {
        keep_hot_neurons(sizes, shape, made, &streams);
    }
    const uint64_t least = ring_cost(streams.reader);
    const uint64_t spare = spare_bytes(sizes, shape, made, streams);
    const uint64_t missing = size_sub(size_add(sizes->mapped_bytes, sizes->owned_bytes), spare);
    /* The disk is kept busy with neurons too, so a longer ring would only take their room. */
    const uint64_t wanted = sizes->neurons.layers > 0 ? 0 : missing / RING_READS_DIVISOR;
    streams.reader = ring_choose(sizes->slots, size_min(least + spare / RING_SHARE_DIVISOR,
                                                        size_max(wanted, AMPLE_RING_BYTES)));
    const uint64_t room = size_sub(spare, ring_cost(streams.reader) - least + ROUNDING_BYTES);
    streams.owned_bytes = homes_keep_share(made->request.model, streams.reader, room, made->homes);
    return footprint_streamed(sizes, &made->request, shape, streams);
}

static uint64_t room_for_slots(const sizer *sizes, shape_choice shape, const plan *made) {
    const plan_request request = request_for_room(made);
    const uint64_t taken = footprint_cached(sizes, &request, shape, 0).peak_bytes;
    return size_sub(request.budget_bytes, size_add(taken, ROUNDING_BYTES));
}

static footprint place_cached(const sizer *sizes, shape_choice shape, plan *made) {
    const uint64_t room = room_for_slots(sizes, shape, made);
    return footprint_cached(sizes, &made->request, shape,
                            sizes->neurons.layers > 0
                                ? neurons_keep_hottest(made, room)
                                : experts_keep_share(made, &sizes->experts, room));
}

/* Whether matrices that would fit should give way to hot neurons, which must also win back the room
 * of the ring. */
static bool neurons_push_out_matrices(const sizer *sizes, rung chosen, const plan *made) {
    if (chosen.streams != STREAMS_EXPERTS || sizes->neurons.layers == 0) {
        return false;
    }
    const uint64_t possible = size_min(
        sizes->neurons.hot_bytes, spare_bytes(sizes, chosen.shape, made, streams_least(sizes)));
    return possible > size_add(room_for_slots(sizes, chosen.shape, made), 2 * AMPLE_RING_BYTES);
}

static void place(const sizer *sizes, rung chosen, plan *made) {
    if (chosen.streams == STREAMS_MATRICES || neurons_push_out_matrices(sizes, chosen, made)) {
        made->memory = place_streamed(sizes, chosen.shape, made);
        return;
    }
    if (chosen.streams == STREAMS_EXPERTS) {
        made->memory = place_cached(sizes, chosen.shape, made);
    } else {
        made->memory = footprint_resident(sizes, &made->request, chosen.shape);
        experts_keep_all(made);
        neurons_keep_all(made);
    }
    homes_keep_all(made->request.model, made->memory.reader, made->homes);
}

static void decide(const sizer *sizes, plan *made) {
    const plan_request *request = &made->request;
    made->minimum_bytes = ladder_minimum_bytes(sizes, request);
    made->resident_bytes = ladder_resident_bytes(sizes, request);
    made->largest_context = ladder_largest_context(sizes, request, true);
    made->largest_resident_context = ladder_largest_context(sizes, request, false);

    const rung chosen = ladder_climb(sizes, request);
    place(sizes, chosen, made);
    made->fits = chosen.fits && request->prompt_tokens <= chosen.shape.context;
    made->context = chosen.shape.context;
    made->batch = chosen.shape.batch;
    made->output_rows = (uint32_t)size_min(request->output_rows, made->batch);
    made->streamed_bytes_per_token =
        size_add(homes_streamed_bytes(request->model, made->homes),
                 size_add(made->experts.bytes_per_token, made->neurons.bytes_per_token));
    if (!made->fits) {
        refusal_write(sizes, made);
    }
}

static snug_status fill(ledger *book, plan *made, snug_error *error) {
    const plan_request *request = &made->request;
    sizer sizes = {0};
    sizer draft_sizes = {0};
    made->homes = ledger_alloc(book, request->model->matrix_count * sizeof *made->homes);
    made->experts.slots =
        ledger_alloc(book, request->model->op_count * sizeof *made->experts.slots);
    made->neurons.slots =
        ledger_alloc(book, request->model->op_count * sizeof *made->neurons.slots);
    const bool ready = made->homes != NULL && made->experts.slots != NULL &&
                       made->neurons.slots != NULL && sizer_init(&sizes, book, request->model) &&
                       (request->draft == NULL || sizer_init(&draft_sizes, book, request->draft));
    if (ready) {
        sizes.draft = request->draft != NULL ? &draft_sizes : NULL;
        decide(&sizes, made);
        (void)activations_place(&sizes.placer, made->batch, made->output_rows);
        made->value_offsets = sizes.placer.offsets;
        sizes.placer.offsets = NULL;
    }
    activation_placer_release(&sizes.placer);
    activation_placer_release(&draft_sizes.placer);
    if (!ready) {
        return FAIL_MEMORY(book, "the plan", error);
    }
    if (request->draft == NULL) {
        return SNUG_OK;
    }
    const plan_request beside = draft_request(request, (shape_choice){made->context, made->batch});
    return plan_make(book, &beside, &made->draft, error);
}

snug_status plan_make(ledger *book, const plan_request *request, plan **made, snug_error *error) {
    *made = NULL;
    TRY(check_request(request, error));
    plan *fresh = ledger_alloc(book, sizeof *fresh);
    if (fresh == NULL) {
        return FAIL_MEMORY(book, "the plan", error);
    }
    fresh->request = *request;
    const snug_status status = fill(book, fresh, error);
    if (status != SNUG_OK) {
        plan_free(fresh);
        return status;
    }
    *made = fresh;
    return SNUG_OK;
}

void plan_free(plan *chosen) {
    if (chosen != NULL) {
        plan_free(chosen->draft);
        offload_free(chosen->split);
        ledger_free(chosen->homes);
        ledger_free(chosen->experts.slots);
        ledger_free(chosen->neurons.slots);
        ledger_free(chosen->value_offsets);
        ledger_free(chosen);
    }
}
