#include "server/plan_json.h"

/* Each of these macros writes a struct's field as the member of the same name. */
#define WRITE_COUNT(out, from, field) json_write_count(out, #field, (from)->field)
#define WRITE_STRING(out, from, field) json_write_string(out, #field, (from)->field)
#define WRITE_BOOL(out, from, field) json_write_bool(out, #field, (from)->field)

/* With a `session`, each device also shows what it has allocated and run. */
static void write_devices(JsonWriter *out, const snug_plan *plan, PlanDetail detail,
                          snug_session *session) {
    const snug_device_plan *device;
    json_open_array(out, "devices");
    for (uint32_t i = 0; (device = snug_plan_device(plan, i)) != NULL; i++) {
        json_open_object(out, NULL);
        WRITE_STRING(out, device, name);
        WRITE_STRING(out, device, description);
        WRITE_COUNT(out, device, budget_bytes);
        WRITE_COUNT(out, device, planned_bytes);
        WRITE_COUNT(out, device, layers);
        if (detail == PLAN_JSON_FULL) {
            WRITE_COUNT(out, device, first_layer);
            WRITE_BOOL(out, device, has_output);
            WRITE_BOOL(out, device, in_host_memory);
            WRITE_STRING(out, device, budget_bound_by);
            WRITE_COUNT(out, device, weight_bytes);
            WRITE_COUNT(out, device, neurons);
            WRITE_COUNT(out, device, neuron_bytes);
            WRITE_COUNT(out, device, cache_bytes);
            WRITE_COUNT(out, device, scratch_bytes);
            WRITE_COUNT(out, device, mask_bytes);
            WRITE_COUNT(out, device, headroom_bytes);
        }
        snug_device_use use = SNUG_DEVICE_USE_INIT;
        if (session != NULL && snug_session_device(session, i, &use)) {
            WRITE_COUNT(out, &use, allocated_bytes);
            WRITE_COUNT(out, &use, graphs_built);
            WRITE_COUNT(out, &use, graphs_run);
        }
        json_close_object(out);
    }
    json_close_array(out);
}

/* With a `session`, each rank also shows its measured peak. */
static void write_ranks(JsonWriter *out, const snug_plan *plan, PlanDetail detail,
                        snug_session *session) {
    const snug_rank_plan *rank;
    json_open_array(out, "ranks");
    for (uint32_t i = 0; (rank = snug_plan_rank(plan, i)) != NULL; i++) {
        json_open_object(out, NULL);
        WRITE_STRING(out, rank, host);
        WRITE_COUNT(out, rank, first_layer);
        WRITE_COUNT(out, rank, layers);
        WRITE_COUNT(out, rank, budget_bytes);
        WRITE_COUNT(out, rank, peak_bytes);
        WRITE_COUNT(out, rank, streamed_bytes_per_token);
        if (detail == PLAN_JSON_FULL) {
            WRITE_BOOL(out, rank, fits);
            WRITE_COUNT(out, rank, device_layers);
            WRITE_COUNT(out, rank, threads);
            WRITE_STRING(out, rank, kernels);
            WRITE_STRING(out, rank, budget_bound_by);
            WRITE_COUNT(out, rank, minimum_bytes);
            WRITE_COUNT(out, rank, resident_bytes);
            WRITE_COUNT(out, rank, weight_bytes);
            WRITE_COUNT(out, rank, cache_bytes);
        }
        if (session != NULL) {
            json_write_count(out, "measured_peak_bytes", snug_session_rank_peak_bytes(session, i));
        }
        json_close_object(out);
    }
    json_close_array(out);
}

static void write_shared(JsonWriter *out, const snug_plan *plan, PlanDetail detail,
                         snug_session *session) {
    const snug_plan_info *info = snug_plan_describe(plan);
    WRITE_COUNT(out, info, context);
    WRITE_COUNT(out, info, batch);
    WRITE_COUNT(out, info, threads);
    WRITE_STRING(out, info, kernels);
    WRITE_COUNT(out, info, streamed_bytes_per_token);
    WRITE_STRING(out, info, drafter);
    if (detail == PLAN_JSON_FULL) {
        WRITE_COUNT(out, info, draft_tokens);
        WRITE_COUNT(out, info, draft_bytes);
        WRITE_STRING(out, info, draft_note);
        WRITE_COUNT(out, info, neuron_count);
        WRITE_COUNT(out, info, neurons_on_devices);
        WRITE_COUNT(out, info, neurons_in_memory);
        WRITE_COUNT(out, info, neuron_bytes_per_token);
        WRITE_STRING(out, info, neuron_note);
        WRITE_COUNT(out, info, device_host_bytes);
        WRITE_STRING(out, info, device_note);
    }
    write_devices(out, plan, detail, session);
    if (detail == PLAN_JSON_SUMMARY || snug_plan_rank(plan, 0) != NULL) {
        write_ranks(out, plan, detail, session);
    }
}

void plan_json_write(JsonWriter *out, const snug_plan *plan, PlanDetail detail) {
    const snug_plan_info *info = snug_plan_describe(plan);
    if (detail == PLAN_JSON_FULL) {
        WRITE_BOOL(out, info, fits);
        WRITE_BOOL(out, info, fits_this_machine);
        WRITE_COUNT(out, info, minimum_bytes);
        WRITE_COUNT(out, info, resident_bytes);
        WRITE_COUNT(out, info, largest_context);
        WRITE_COUNT(out, info, largest_resident_context);
        WRITE_COUNT(out, info, expert_count);
        WRITE_COUNT(out, info, expert_slots);
        WRITE_COUNT(out, info, expert_bytes_per_token);
        WRITE_STRING(out, info, spill_folder);
        WRITE_STRING(out, info, spill_note);
        WRITE_COUNT(out, info, loan_bytes);
    } else {
        WRITE_COUNT(out, info, cache_tokens);
    }
    WRITE_COUNT(out, info, budget_bytes);
    WRITE_STRING(out, info, budget_bound_by);
    WRITE_COUNT(out, info, peak_bytes);
    WRITE_COUNT(out, info, weight_bytes);
    WRITE_COUNT(out, info, stream_buffer_bytes);
    WRITE_COUNT(out, info, cache_bytes);
    WRITE_COUNT(out, info, scratch_bytes);
    WRITE_COUNT(out, info, overhead_bytes);
    WRITE_COUNT(out, info, loan_bytes);
    WRITE_COUNT(out, info, sequences);
    WRITE_STRING(out, info, cache_type_k);
    WRITE_STRING(out, info, cache_type_v);
    write_shared(out, plan, detail, NULL);
}

void plan_json_write_session(JsonWriter *out, snug_session *session) {
    const snug_plan *plan = snug_session_plan(session);
    snug_session_use use = SNUG_SESSION_USE_INIT;
    snug_session_read_use(session, &use);
    WRITE_COUNT(out, &use, budget_bytes);
    json_write_count(out, "planned_peak_bytes", use.peak_bytes);
    json_write_count(out, "measured_peak_bytes", snug_session_peak_bytes(session));
    WRITE_COUNT(out, &use, spill_written_bytes);
    WRITE_COUNT(out, &use, spill_read_bytes);
    WRITE_COUNT(out, &use, shrinks);
    WRITE_COUNT(out, &use, regrowths);
    WRITE_COUNT(out, &use, expert_hits);
    WRITE_COUNT(out, &use, expert_misses);
    write_shared(out, plan, PLAN_JSON_FULL, session);
}
