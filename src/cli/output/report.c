#include "cli/output/report.h"

void report_tokens(JsonWriter *json, const char *key, const int32_t *tokens, size_t count) {
    json_open_array(json, key);
    for (size_t i = 0; i < count; i++) {
        json_write_integer(json, NULL, tokens[i]);
    }
    json_close_array(json);
}

static void report_ranks(const Cli *cli) {
    JsonWriter *json = cli->json;
    if (!snug_plan_rank(cli_plan(cli), 0)) {
        return;
    }
    json_open_array(json, "ranks");
    const snug_rank_plan *rank;
    for (uint32_t i = 0; (rank = snug_plan_rank(cli_plan(cli), i)); i++) {
        json_open_object(json, NULL);
        json_write_string(json, "host", rank->host);
        json_write_bool(json, "fits", rank->fits);
        json_write_count(json, "first_layer", rank->first_layer);
        json_write_count(json, "layers", rank->layers);
        json_write_count(json, "device_layers", rank->device_layers);
        json_write_count(json, "threads", rank->threads);
        json_write_string(json, "kernels", rank->kernels);
        json_write_count(json, "budget_bytes", rank->budget_bytes);
        json_write_string(json, "budget_bound_by", rank->budget_bound_by);
        json_write_count(json, "peak_bytes", rank->peak_bytes);
        json_write_count(json, "minimum_bytes", rank->minimum_bytes);
        json_write_count(json, "resident_bytes", rank->resident_bytes);
        json_write_count(json, "weight_bytes", rank->weight_bytes);
        json_write_count(json, "cache_bytes", rank->cache_bytes);
        json_write_count(json, "streamed_bytes_per_token", rank->streamed_bytes_per_token);
        if (cli->session) {
            json_write_count(json, "measured_peak_bytes",
                             snug_session_rank_peak_bytes(cli->session, i));
        }
        json_close_object(json);
    }
    json_close_array(json);
}

static void report_devices(const Cli *cli) {
    JsonWriter *json = cli->json;
    const snug_plan_info *plan = cli_plan_info(cli);
    json_write_count(json, "device_host_bytes", plan->device_host_bytes);
    json_write_string(json, "device_note", plan->device_note);
    json_open_array(json, "devices");
    const snug_device_plan *device;
    for (uint32_t i = 0; (device = snug_plan_device(cli_plan(cli), i)); i++) {
        json_open_object(json, NULL);
        json_write_string(json, "name", device->name);
        json_write_string(json, "description", device->description);
        json_write_bool(json, "in_host_memory", device->in_host_memory);
        json_write_count(json, "budget_bytes", device->budget_bytes);
        json_write_string(json, "budget_bound_by", device->budget_bound_by);
        json_write_count(json, "planned_bytes", device->planned_bytes);
        json_write_count(json, "layers", device->layers);
        json_write_count(json, "first_layer", device->first_layer);
        json_write_bool(json, "has_output", device->has_output);
        json_write_count(json, "weight_bytes", device->weight_bytes);
        json_write_count(json, "neurons", device->neurons);
        json_write_count(json, "neuron_bytes", device->neuron_bytes);
        json_write_count(json, "cache_bytes", device->cache_bytes);
        json_write_count(json, "scratch_bytes", device->scratch_bytes);
        json_write_count(json, "mask_bytes", device->mask_bytes);
        json_write_count(json, "headroom_bytes", device->headroom_bytes);
        snug_device_use use = SNUG_DEVICE_USE_INIT;
        if (cli->session && snug_session_device(cli->session, i, &use)) {
            json_write_count(json, "allocated_bytes", use.allocated_bytes);
            json_write_count(json, "graphs_built", use.graphs_built);
            json_write_count(json, "graphs_run", use.graphs_run);
        }
        json_close_object(json);
    }
    json_close_array(json);
}

static void report_neurons(JsonWriter *json, const snug_plan_info *plan) {
    json_write_count(json, "neuron_count", plan->neuron_count);
    json_write_count(json, "neurons_on_devices", plan->neurons_on_devices);
    json_write_count(json, "neurons_in_memory", plan->neurons_in_memory);
    json_write_count(json, "neuron_bytes_per_token", plan->neuron_bytes_per_token);
    json_write_string(json, "neuron_note", plan->neuron_note);
}

void report_plan(const Cli *cli) {
    const snug_plan_info *plan = snug_plan_describe(cli->plan);
    JsonWriter *json = cli->json;
    json_write_bool(json, "fits", plan->fits);
    json_write_bool(json, "fits_this_machine", plan->fits_this_machine);
    json_write_count(json, "budget_bytes", plan->budget_bytes);
    json_write_string(json, "budget_bound_by", plan->budget_bound_by);
    json_write_count(json, "peak_bytes", plan->peak_bytes);
    json_write_count(json, "minimum_bytes", plan->minimum_bytes);
    json_write_count(json, "resident_bytes", plan->resident_bytes);
    json_write_count(json, "weight_bytes", plan->weight_bytes);
    json_write_count(json, "stream_buffer_bytes", plan->stream_buffer_bytes);
    json_write_count(json, "cache_bytes", plan->cache_bytes);
    json_write_count(json, "scratch_bytes", plan->scratch_bytes);
    json_write_count(json, "overhead_bytes", plan->overhead_bytes);
    json_write_count(json, "streamed_bytes_per_token", plan->streamed_bytes_per_token);
    json_write_count(json, "expert_count", plan->expert_count);
    json_write_count(json, "expert_slots", plan->expert_slots);
    json_write_count(json, "expert_bytes_per_token", plan->expert_bytes_per_token);
    report_neurons(json, plan);
    json_write_count(json, "context", plan->context);
    json_write_count(json, "batch", plan->batch);
    json_write_count(json, "threads", plan->threads);
    json_write_count(json, "sequences", plan->sequences);
    json_write_count(json, "largest_context", plan->largest_context);
    json_write_count(json, "largest_resident_context", plan->largest_resident_context);
    json_write_string(json, "cache_type_k", plan->cache_type_k);
    json_write_string(json, "cache_type_v", plan->cache_type_v);
    json_write_string(json, "kernels", plan->kernels);
    report_devices(cli);
    report_ranks(cli);
}

void report_finish_reason(JsonWriter *json, snug_finish finish) {
    static const char *const details[] = {[SNUG_FINISH_END_TOKEN] = "end_token",
                                          [SNUG_FINISH_STOP_STRING] = "stop_string",
                                          [SNUG_FINISH_MAX_TOKENS] = "max_tokens",
                                          [SNUG_FINISH_CONTEXT_FULL] = "context_full",
                                          [SNUG_FINISH_CANCELLED] = "cancelled"};
    const bool hit_limit = finish == SNUG_FINISH_MAX_TOKENS || finish == SNUG_FINISH_CONTEXT_FULL;
    json_write_string(json, "finish_reason", hit_limit ? "length" : "stop");
    json_write_string(json, "finish_detail", details[finish]);
}

void report_session(const Cli *cli) {
    const snug_plan_info *plan = cli_plan_info(cli);
    JsonWriter *json = cli->json;
    json_write_count(json, "context", plan->context);
    json_write_count(json, "batch", plan->batch);
    json_write_count(json, "threads", plan->threads);
    json_write_string(json, "kernels", plan->kernels);
    json_write_count(json, "budget_bytes", plan->budget_bytes);
    json_write_count(json, "planned_peak_bytes", plan->peak_bytes);
    json_write_count(json, "measured_peak_bytes", snug_session_peak_bytes(cli->session));
    json_write_count(json, "streamed_bytes_per_token", plan->streamed_bytes_per_token);
    snug_session_use use = SNUG_SESSION_USE_INIT;
    snug_session_read_use(cli->session, &use);
    json_write_count(json, "expert_hits", use.expert_hits);
    json_write_count(json, "expert_misses", use.expert_misses);
    report_neurons(json, plan);
    report_devices(cli);
    report_ranks(cli);
}
