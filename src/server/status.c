#include "server/status.h"

#include "os/pages.h"

#include <inttypes.h>
#include <string.h>

/* A member that follows another. */
static void put_number(Window *out, const char *key, double number) {
    put_format(out, ",\"%s\":%.15g", key, number);
}

static void put_member(Window *out, const char *key, const char *text) {
    put_format(out, ",\"%s\":", key);
    put_string(out, text);
}

#define PUT_FIELD(out, from, name) put_number(out, #name, (double)(from)->name)
#define PUT_TEXT_FIELD(out, from, name) put_member(out, #name, (from)->name)

void status_write_health(Server *server, Window *out) {
    (void)server;
    put(out, "{\"status\":\"ok\"}");
}

void status_write_model(Server *server, Window *out) {
    const ServedModel *served = &server->setup->served;
    put(out, "{\"object\":\"model\",\"owned_by\":\"snug\"");
    put_member(out, "id", served->name);
    put_number(out, "created", (double)served->started);
    put_number(out, "max_model_len", snug_plan_describe(served->plan)->context);
    put(out, "}");
}

void status_write_models(Server *server, Window *out) {
    put(out, "{\"object\":\"list\",\"data\":[");
    status_write_model(server, out);
    put(out, "]}");
}

typedef struct Measure {
    const char *name; /* a counter's ends in _total */
    const char *help;
    double value;
} Measure;

static void write_use(Server *server, Window *out, void (*write)(Window *, const Measure *)) {
    Queue *queue = &server->queue;
    const QueueTotals *totals = &queue->totals;
    const snug_session_use use = worker_read_use(&queue->engine);
    const snug_plan_info *plan = snug_plan_describe(server->setup->served.plan);
    const uint32_t running = queue_running(queue);
    const uint64_t held = atomic_load(&server->bodies.used) + atomic_load(&queue->requests.used) +
                          atomic_load(&queue->answers.used) +
                          server->client_count * CONNECTION_POOL_BYTES;
    const uint64_t resident = os_resident_bytes();
    const Measure measures[] = {
        {"budget_bytes", "The ceiling on resident memory", plan->budget_bytes},
        {"planned_peak_bytes", "The most that the plan allows", plan->peak_bytes},
        {"resident_bytes", "Resident memory", resident},
        {"peak_resident_bytes", "Its highest so far",
         size_max(snug_peak_resident_bytes(), resident)},
        {"server_bytes", "Held for connections, requests and answers", held},
        {"connections", "Open connections", server->client_count},
        {"slots", "Requests that can run at once", plan->sequences},
        {"requests_running", "Requests being answered", running},
        {"requests_waiting", "Requests in the queue", queue->length - running},
        {"cache_tokens", "Tokens that the cache can hold", plan->cache_tokens},
        {"cache_reserved_tokens", "Of those, held for running requests", use.reserved_tokens},
        {"cache_reusable_tokens", "Of those, kept for later prompts", use.cached_tokens},
        {"requests_answered_total", "Answers generated to their end", totals->answered},
        {"requests_abandoned_total", "Requests whose client left first", totals->abandoned},
        {"requests_failed_total", "Requests that failed in the model", totals->failed},
        {"requests_refused_total", "Error responses other than 429", server->refused},
        {"requests_turned_away_total", "Responses with status 429", server->turned_away},
        {"requests_timed_out_total", "Clients cut off for sending or reading too slowly",
         server->timed_out},
        {"prompt_tokens_total", "Prompt tokens of answered requests", totals->prompt_tokens},
        {"cached_tokens_total", "Of those, found in the cache", totals->cached_tokens},
        {"generated_tokens_total", "New tokens", atomic_load(&queue->engine.generated_tokens)},
        {"draft_tokens_total", "Tokens guessed for answered requests", totals->drafted_tokens},
        {"accepted_draft_tokens_total", "Of those, right", totals->accepted_tokens},
        {"prompt_seconds_total", "Time that answered requests spent on their prompts",
         totals->prompt_seconds},
        {"decode_seconds_total", "And on their new tokens", totals->decode_seconds},
        {"disk_read_bytes_total", "Weights streamed from disk", use.disk_read_bytes},
        {"expert_hits_total", "Experts found in memory", use.expert_hits},
        {"expert_misses_total", "Experts read from disk", use.expert_misses},
    };
    for (size_t i = 0; i < COUNT_OF(measures); i++) {
        write(out, &measures[i]);
    }
}

static void put_metric(Window *out, const Measure *one) {
    put_format(out, "# HELP snug_%s %s\n", one->name, one->help);
    put_format(out, "# TYPE snug_%s %s\n", one->name,
               strstr(one->name, "_total") != NULL ? "counter" : "gauge");
    put_format(out, "snug_%s %.15g\n", one->name, one->value);
}

void status_write_metrics(Server *server, Window *out) {
    write_use(server, out, put_metric);
}

static void put_measure(Window *out, const Measure *one) {
    put_number(out, one->name, one->value);
}

static void put_model(const ServedModel *served, Window *out) {
    const snug_model_info *model = snug_model_describe(served->model);
    put_format(out, "\"model\":{\"chat\":%s", served->chat != NULL ? "true" : "false");
    PUT_TEXT_FIELD(out, served, name);
    PUT_TEXT_FIELD(out, model, architecture);
    PUT_FIELD(out, model, parameters);
    PUT_FIELD(out, model, file_bytes);
    PUT_FIELD(out, model, trained_context);
    put(out, "}");
}

static void put_devices(const snug_plan *plan, Window *out) {
    const snug_device_plan *device;
    put(out, "\"devices\":[");
    for (uint32_t i = 0; (device = snug_plan_device(plan, i)) != NULL; i++) {
        put_format(out, "%s{\"layers\":%u", i > 0 ? "," : "", device->layers);
        PUT_TEXT_FIELD(out, device, name);
        PUT_TEXT_FIELD(out, device, description);
        PUT_FIELD(out, device, budget_bytes);
        PUT_FIELD(out, device, planned_bytes);
        put(out, "}");
    }
    put(out, "]");
}

static void put_ranks(const snug_plan *plan, Window *out) {
    const snug_rank_plan *rank;
    put(out, ",\"ranks\":[");
    for (uint32_t i = 0; (rank = snug_plan_rank(plan, i)) != NULL; i++) {
        put_format(out, "%s{\"layers\":%u", i > 0 ? "," : "", rank->layers);
        PUT_FIELD(out, rank, first_layer);
        PUT_TEXT_FIELD(out, rank, host);
        PUT_FIELD(out, rank, budget_bytes);
        PUT_FIELD(out, rank, peak_bytes);
        PUT_FIELD(out, rank, streamed_bytes_per_token);
        put(out, "}");
    }
    put(out, "]");
}

static void put_plan(const ServedModel *served, Window *out) {
    const snug_plan_info *plan = snug_plan_describe(served->plan);
    put(out, ",\"plan\":{");
    put_devices(served->plan, out);
    put_ranks(served->plan, out);
    PUT_FIELD(out, plan, budget_bytes);
    PUT_TEXT_FIELD(out, plan, budget_bound_by);
    PUT_FIELD(out, plan, peak_bytes);
    PUT_FIELD(out, plan, weight_bytes);
    PUT_FIELD(out, plan, stream_buffer_bytes);
    PUT_FIELD(out, plan, cache_bytes);
    PUT_FIELD(out, plan, scratch_bytes);
    PUT_FIELD(out, plan, overhead_bytes);
    put_number(out, "server_bytes", (double)served->sizes.total_bytes);
    PUT_FIELD(out, plan, streamed_bytes_per_token);
    PUT_FIELD(out, plan, context);
    PUT_FIELD(out, plan, batch);
    PUT_FIELD(out, plan, threads);
    PUT_FIELD(out, plan, sequences);
    PUT_FIELD(out, plan, cache_tokens);
    PUT_TEXT_FIELD(out, plan, cache_type_k);
    PUT_TEXT_FIELD(out, plan, cache_type_v);
    PUT_TEXT_FIELD(out, plan, kernels);
    put(out, "}");
}

void status_write_plan(Server *server, Window *out) {
    const ServedModel *served = &server->setup->served;
    const snug_generate_options *defaults = &served->defaults;
    put(out, "{");
    put_model(served, out);
    put_plan(served, out);
    put_format(out, ",\"use\":{\"uptime_seconds\":%" PRId64, (int64_t)time(NULL) - served->started);
    write_use(server, out, put_measure);
    put_format(out, "},\"limits\":{\"timeout_seconds\":%u", server->setup->timeout_seconds);
    PUT_FIELD(out, &served->sizes, body_bytes);
    PUT_FIELD(out, &served->sizes, queue);
    PUT_FIELD(out, &served->sizes, connections);
    put_format(out,
               "},\"defaults\":{\"temperature\":%g,\"top_k\":%d,\"top_p\":%g,\"min_p\":%g,"
               "\"repeat_penalty\":%g,\"max_tokens\":%" PRId64 "}}",
               defaults->temperature, defaults->top_k, defaults->top_p, defaults->min_p,
               defaults->repeat_penalty, defaults->max_tokens);
}
