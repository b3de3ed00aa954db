/* The fields that several commands have in their --json. */
#include "cli/cli.h"
#include "cli/cluster.h"

static void report_devices(const cli *app) {
    report *json = app->json;
    const snug_plan_info *plan = snug_plan_describe(cli_plan(app));
    report_count(json, "device_host_bytes", plan->device_host_bytes);
    report_string(json, "device_note", plan->device_note);
    report_open_array(json, "devices");
    const snug_device_plan *device;
    for (uint32_t i = 0; (device = snug_plan_device(cli_plan(app), i)); i++) {
        report_open_object(json, NULL);
        report_string(json, "name", device->name);
        report_string(json, "description", device->description);
        report_bool(json, "in_host_memory", device->in_host_memory);
        report_count(json, "budget_bytes", device->budget_bytes);
        report_string(json, "budget_bound_by", device->budget_bound_by);
        report_count(json, "planned_bytes", device->planned_bytes);
        report_count(json, "layers", device->layers);
        report_count(json, "first_layer", device->first_layer);
        report_bool(json, "has_output", device->has_output);
        report_count(json, "weight_bytes", device->weight_bytes);
        report_count(json, "neurons", device->neurons);
        report_count(json, "neuron_bytes", device->neuron_bytes);
        report_count(json, "cache_bytes", device->cache_bytes);
        report_count(json, "scratch_bytes", device->scratch_bytes);
        report_count(json, "mask_bytes", device->mask_bytes);
        report_count(json, "headroom_bytes", device->headroom_bytes);
        snug_device_use use = SNUG_DEVICE_USE_INIT;
        if (app->session && snug_session_device(app->session, i, &use)) {
            report_count(json, "allocated_bytes", use.allocated_bytes);
            report_count(json, "graphs_built", use.graphs_built);
            report_count(json, "graphs_run", use.graphs_run);
        }
        report_close_object(json);
    }
    report_close_array(json);
}

static void report_neurons(report *json, const snug_plan_info *plan) {
    report_count(json, "neuron_count", plan->neuron_count);
    report_count(json, "neurons_on_devices", plan->neurons_on_devices);
    report_count(json, "neurons_in_memory", plan->neurons_in_memory);
    report_count(json, "neuron_bytes_per_token", plan->neuron_bytes_per_token);
    report_string(json, "neuron_note", plan->neuron_note);
}

void cli_report_plan(const cli *app) {
    const snug_plan_info *plan = snug_plan_describe(app->plan);
    report *json = app->json;
    report_bool(json, "fits", plan->fits);
    report_bool(json, "fits_this_machine", plan->fits_this_machine);
    report_count(json, "budget_bytes", plan->budget_bytes);
    report_string(json, "budget_bound_by", plan->budget_bound_by);
    report_count(json, "peak_bytes", plan->peak_bytes);
    report_count(json, "minimum_bytes", plan->minimum_bytes);
    report_count(json, "resident_bytes", plan->resident_bytes);
    report_count(json, "weight_bytes", plan->weight_bytes);
    report_count(json, "stream_buffer_bytes", plan->stream_buffer_bytes);
    report_count(json, "cache_bytes", plan->cache_bytes);
    report_count(json, "scratch_bytes", plan->scratch_bytes);
    report_count(json, "overhead_bytes", plan->overhead_bytes);
    report_count(json, "streamed_bytes_per_token", plan->streamed_bytes_per_token);
    report_count(json, "expert_count", plan->expert_count);
    report_count(json, "expert_slots", plan->expert_slots);
    report_count(json, "expert_bytes_per_token", plan->expert_bytes_per_token);
    report_neurons(json, plan);
    report_count(json, "context", plan->context);
    report_count(json, "batch", plan->batch);
    report_count(json, "threads", plan->threads);
    report_count(json, "sequences", plan->sequences);
    report_count(json, "largest_context", plan->largest_context);
    report_count(json, "largest_resident_context", plan->largest_resident_context);
    report_string(json, "cache_type_k", plan->cache_type_k);
    report_string(json, "cache_type_v", plan->cache_type_v);
    report_string(json, "kernels", plan->kernels);
    report_devices(app);
    cluster_report(app);
}

void cli_report_finish(const cli *app, snug_finish finish) {
    static const char *const details[] = {[SNUG_FINISH_END_TOKEN] = "end_token",
                                          [SNUG_FINISH_STOP_STRING] = "stop_string",
                                          [SNUG_FINISH_MAX_TOKENS] = "max_tokens",
                                          [SNUG_FINISH_CONTEXT_FULL] = "context_full",
                                          [SNUG_FINISH_CANCELLED] = "cancelled"};
    bool cut_short = finish == SNUG_FINISH_MAX_TOKENS || finish == SNUG_FINISH_CONTEXT_FULL;
    report_string(app->json, "finish_reason", cut_short ? "length" : "stop");
    report_string(app->json, "finish_detail", details[finish]);
}

void cli_report_session(const cli *app) {
    const snug_plan_info *plan = snug_plan_describe(cli_plan(app));
    report *json = app->json;
    report_count(json, "context", plan->context);
    report_count(json, "batch", plan->batch);
    report_count(json, "threads", plan->threads);
    report_string(json, "kernels", plan->kernels);
    report_count(json, "budget_bytes", plan->budget_bytes);
    report_count(json, "planned_peak_bytes", plan->peak_bytes);
    report_count(json, "measured_peak_bytes", snug_session_peak_bytes(app->session));
    report_count(json, "streamed_bytes_per_token", plan->streamed_bytes_per_token);
    snug_session_use use = SNUG_SESSION_USE_INIT;
    snug_session_read_use(app->session, &use);
    report_count(json, "expert_hits", use.expert_hits);
    report_count(json, "expert_misses", use.expert_misses);
    report_neurons(json, plan);
    report_devices(app);
    cluster_report(app);
}
