/* The fields that several commands have in their --json. */
#include "cli/cli.h"
#include "cli/cluster.h"

static void report_devices(const Cli *cli) {
    Report *report = cli->report;
    const snug_plan_info *plan = snug_plan_describe(cli_plan(cli));
    report_count(report, "device_host_bytes", plan->device_host_bytes);
    report_string(report, "device_note", plan->device_note);
    report_open_array(report, "devices");
    const snug_device_plan *device;
    for (uint32_t i = 0; (device = snug_plan_device(cli_plan(cli), i)); i++) {
        report_open_object(report, NULL);
        report_string(report, "name", device->name);
        report_string(report, "description", device->description);
        report_bool(report, "in_host_memory", device->in_host_memory);
        report_count(report, "budget_bytes", device->budget_bytes);
        report_string(report, "budget_bound_by", device->budget_bound_by);
        report_count(report, "planned_bytes", device->planned_bytes);
        report_count(report, "layers", device->layers);
        report_count(report, "first_layer", device->first_layer);
        report_bool(report, "has_output", device->has_output);
        report_count(report, "weight_bytes", device->weight_bytes);
        report_count(report, "neurons", device->neurons);
        report_count(report, "neuron_bytes", device->neuron_bytes);
        report_count(report, "cache_bytes", device->cache_bytes);
        report_count(report, "scratch_bytes", device->scratch_bytes);
        report_count(report, "mask_bytes", device->mask_bytes);
        report_count(report, "headroom_bytes", device->headroom_bytes);
        snug_device_use use = SNUG_DEVICE_USE_INIT;
        if (cli->session && snug_session_device(cli->session, i, &use)) {
            report_count(report, "allocated_bytes", use.allocated_bytes);
            report_count(report, "graphs_built", use.graphs_built);
            report_count(report, "graphs_run", use.graphs_run);
        }
        report_close_object(report);
    }
    report_close_array(report);
}

static void report_neurons(Report *report, const snug_plan_info *plan) {
    report_count(report, "neuron_count", plan->neuron_count);
    report_count(report, "neurons_on_devices", plan->neurons_on_devices);
    report_count(report, "neurons_in_memory", plan->neurons_in_memory);
    report_count(report, "neuron_bytes_per_token", plan->neuron_bytes_per_token);
    report_string(report, "neuron_note", plan->neuron_note);
}

void cli_report_plan(const Cli *cli) {
    const snug_plan_info *plan = snug_plan_describe(cli->plan);
    Report *report = cli->report;
    report_bool(report, "fits", plan->fits);
    report_bool(report, "fits_this_machine", plan->fits_this_machine);
    report_count(report, "budget_bytes", plan->budget_bytes);
    report_string(report, "budget_bound_by", plan->budget_bound_by);
    report_count(report, "peak_bytes", plan->peak_bytes);
    report_count(report, "minimum_bytes", plan->minimum_bytes);
    report_count(report, "resident_bytes", plan->resident_bytes);
    report_count(report, "weight_bytes", plan->weight_bytes);
    report_count(report, "stream_buffer_bytes", plan->stream_buffer_bytes);
    report_count(report, "cache_bytes", plan->cache_bytes);
    report_count(report, "scratch_bytes", plan->scratch_bytes);
    report_count(report, "overhead_bytes", plan->overhead_bytes);
    report_count(report, "streamed_bytes_per_token", plan->streamed_bytes_per_token);
    report_count(report, "expert_count", plan->expert_count);
    report_count(report, "expert_slots", plan->expert_slots);
    report_count(report, "expert_bytes_per_token", plan->expert_bytes_per_token);
    report_neurons(report, plan);
    report_count(report, "context", plan->context);
    report_count(report, "batch", plan->batch);
    report_count(report, "threads", plan->threads);
    report_count(report, "sequences", plan->sequences);
    report_count(report, "largest_context", plan->largest_context);
    report_count(report, "largest_resident_context", plan->largest_resident_context);
    report_string(report, "cache_type_k", plan->cache_type_k);
    report_string(report, "cache_type_v", plan->cache_type_v);
    report_string(report, "kernels", plan->kernels);
    report_devices(cli);
    cluster_report(cli);
}

void cli_report_finish(const Cli *cli, snug_finish finish) {
    static const char *const details[] = {[SNUG_FINISH_END_TOKEN] = "end_token",
                                          [SNUG_FINISH_STOP_STRING] = "stop_string",
                                          [SNUG_FINISH_MAX_TOKENS] = "max_tokens",
                                          [SNUG_FINISH_CONTEXT_FULL] = "context_full",
                                          [SNUG_FINISH_CANCELLED] = "cancelled"};
    bool cut_short = finish == SNUG_FINISH_MAX_TOKENS || finish == SNUG_FINISH_CONTEXT_FULL;
    report_string(cli->report, "finish_reason", cut_short ? "length" : "stop");
    report_string(cli->report, "finish_detail", details[finish]);
}

void cli_report_session(const Cli *cli) {
    const snug_plan_info *plan = snug_plan_describe(cli_plan(cli));
    Report *report = cli->report;
    report_count(report, "context", plan->context);
    report_count(report, "batch", plan->batch);
    report_count(report, "threads", plan->threads);
    report_string(report, "kernels", plan->kernels);
    report_count(report, "budget_bytes", plan->budget_bytes);
    report_count(report, "planned_peak_bytes", plan->peak_bytes);
    report_count(report, "measured_peak_bytes", snug_session_peak_bytes(cli->session));
    report_count(report, "streamed_bytes_per_token", plan->streamed_bytes_per_token);
    snug_session_use use = SNUG_SESSION_USE_INIT;
    snug_session_read_use(cli->session, &use);
    report_count(report, "expert_hits", use.expert_hits);
    report_count(report, "expert_misses", use.expert_misses);
    report_neurons(report, plan);
    report_devices(cli);
    cluster_report(cli);
}
