#include "plan/plan.h"

#include "base/size.h"
#include "plan/homes.h"
#include "plan/ladder.h"
#include "plan/refusal.h"

/* While streaming, a larger ring may take this share of the memory that is left for weights, */
#define RING_SHARE_DIVISOR 3
/* and, past an ample size, add this share to what each token reads. */
#define RING_READS_DIVISOR 4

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

static footprint place_streamed(const sizer *sizes, shape_choice shape, plan *made) {
    plan_request request = made->request;
    /* An earlier peak is over by now, so it must not hide room that weights can use. */
    request.earlier_peak = 0;
    const ring least = ring_choose(sizes->slots, 0);
    const uint64_t spare = size_sub(
        request.budget_bytes, footprint_streamed(sizes, &request, shape, least, 0).peak_bytes);
    const uint64_t missing = size_sub(size_add(sizes->mapped_bytes, sizes->owned_bytes), spare);
    const ring reader = ring_choose(
        sizes->slots, size_min(ring_cost(least) + spare / RING_SHARE_DIVISOR,
                               size_max(missing / RING_READS_DIVISOR, AMPLE_RING_BYTES)));
    const uint64_t rounding = 2 * ledger_cost(LEDGER_PAGED_BYTES);
    const uint64_t room = size_sub(spare, ring_cost(reader) - ring_cost(least) + rounding);
    const uint64_t kept = homes_keep_share(request.model, reader, room, made->homes);
    return footprint_streamed(sizes, &made->request, shape, reader, kept);
}

static void decide(const sizer *sizes, plan *made) {
    const plan_request *request = &made->request;
    made->minimum_bytes = ladder_minimum_bytes(sizes, request);
    made->resident_bytes = ladder_resident_bytes(sizes, request);
    made->largest_context = ladder_largest_context(sizes, request, true);
    made->largest_resident_context = ladder_largest_context(sizes, request, false);

    const rung chosen = ladder_climb(sizes, request);
    if (chosen.streams) {
        made->memory = place_streamed(sizes, chosen.shape, made);
    } else {
        made->memory = footprint_resident(sizes, request, chosen.shape);
        homes_keep_all(request->model, made->memory.reader, made->homes);
    }
    made->fits = chosen.fits && request->prompt_tokens <= chosen.shape.context;
    made->context = chosen.shape.context;
    made->batch = chosen.shape.batch;
    made->output_rows = (uint32_t)size_min(request->output_rows, made->batch);
    made->streamed_bytes_per_token = homes_streamed_bytes(request->model, made->homes);
    if (!made->fits) {
        refusal_write(sizes, made);
    }
}

static snug_status fill(ledger *book, plan *made, snug_error *error) {
    const plan_request *request = &made->request;
    sizer sizes = {0};
    sizer draft_sizes = {0};
    made->homes = ledger_alloc(book, request->model->matrix_count * sizeof *made->homes);
    const bool ready = made->homes != NULL && sizer_init(&sizes, book, request->model) &&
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
        ledger_free(chosen->value_offsets);
        ledger_free(chosen);
    }
}
