/* What the server reports about itself: /plan as JSON, and /metrics in Prometheus's text format. */
#include "server/routes.h"

#include "os/pages.h"
#include "server/plan_json.h"

#include <string.h>
#include <time.h>

/* Fifteen digits show every count of bytes or tokens exactly. */
#define METRIC_DIGITS 15
/* Six digits show a float setting as it was typed: 0.8, not 0.800000012. */
#define SETTING_DIGITS 6

typedef struct Metric {
    const char *name; /* a name that ends in _total is a counter, and any other a gauge */
    const char *help;
    double value;
} Metric;

static void write_use(Server *server, JsonWriter *out,
                      void (*write)(JsonWriter *, const Metric *)) {
    Queue *queue = &server->queue;
    const QueueTotals *totals = &queue->totals;
    const snug_session_use use = worker_read_use(&queue->worker);
    const snug_plan_info *plan = snug_plan_describe(server->registry.served->plan);
    const uint32_t running = queue_running(queue);
    const uint64_t held = request_memory_used(&server->memory) +
                          atomic_load(&queue->first_logs.used) +
                          server->http.connection_count * CONNECTION_POOL_BYTES;
    const uint64_t resident = os_resident_bytes();
    const Metric metrics[] = {
        {"budget_bytes", "The ceiling on resident memory", use.budget_bytes},
        {"allowed_bytes", "What other programs leave of the budget", use.allowed_bytes},
        {"planned_peak_bytes", "The most that the plan allows", plan->peak_bytes},
        {"resident_bytes", "Resident memory", resident},
        {"peak_resident_bytes", "The highest resident memory so far",
         size_max(snug_peak_resident_bytes(), resident)},
        {"weight_bytes", "Weights in memory", use.weight_bytes},
        {"stream_buffer_bytes", "The buffer for streamed weights", use.stream_buffer_bytes},
        {"cache_bytes", "KV cache in memory", use.cache_bytes},
        {"spilled_bytes", "KV cache that is on disk alone", use.spilled_bytes},
        {"streamed_bytes_per_token", "Weights that each token reads from disk",
         use.streamed_bytes_per_token},
        {"loan_bytes", "Borrowed for long requests and answers", use.loan_bytes},
        {"server_bytes", "Held for connections, requests and answers", held},
        {"connections", "Open connections", server->http.connection_count},
        {"slots", "Requests that can run at once", plan->sequences},
        {"requests_running", "Requests being answered", running},
        {"requests_paused", "Of those, the ones that wait for memory", use.paused_jobs},
        {"requests_waiting", "Requests in the queue", queue->length - running},
        {"cache_tokens", "Tokens that the cache can hold", plan->cache_tokens},
        {"cache_reserved_tokens", "Tokens of the cache that are held for running requests",
         use.reserved_tokens},
        {"cache_reusable_tokens", "Tokens of the cache that are kept for later prompts",
         use.cached_tokens},
        {"requests_answered_total", "Answers generated to their end", totals->answered},
        {"requests_abandoned_total", "Requests whose client left first", totals->abandoned},
        {"requests_failed_total", "Requests that failed in the model", totals->failed},
        {"requests_refused_total", "Error responses other than 429", server->refused},
        {"requests_turned_away_total", "Responses with status 429", server->turned_away},
        {"requests_timed_out_total", "Clients cut off for sending or reading too slowly",
         server->http.timed_out},
        {"prompt_tokens_total", "Prompt tokens of answered requests", totals->prompt_tokens},
        {"cached_tokens_total", "Prompt tokens of answered requests found in the cache",
         totals->cached_tokens},
        {"generated_tokens_total", "New tokens", atomic_load(&queue->worker.generated_tokens)},
        {"steps_total", "Batches that the model has run", atomic_load(&queue->worker.steps)},
        {"draft_tokens_total", "Tokens guessed for answered requests", totals->drafted_tokens},
        {"accepted_draft_tokens_total", "Guessed tokens that were right", totals->accepted_tokens},
        {"prompt_seconds_total", "Time that answered requests spent on their prompts",
         totals->prompt_seconds},
        {"decode_seconds_total", "Time that answered requests spent on their new tokens",
         totals->decode_seconds},
        {"disk_read_bytes_total", "Weights streamed from disk", use.disk_read_bytes},
        {"spill_written_bytes_total", "KV cache written to disk", use.spill_written_bytes},
        {"spill_read_bytes_total", "KV cache read from disk", use.spill_read_bytes},
        {"shrinks_total", "Times that memory was given back to the machine", use.shrinks},
        {"regrowths_total", "Times that such memory was taken again", use.regrowths},
        {"expert_hits_total", "Experts found in memory", use.expert_hits},
        {"expert_misses_total", "Experts read from disk", use.expert_misses},
    };
    for (size_t i = 0; i < COUNT_OF(metrics); i++) {
        write(out, &metrics[i]);
    }
}

static void write_prometheus_metric(JsonWriter *out, const Metric *metric) {
    char lines[512];
    const char *name = metric->name;
    (void)snprintf(lines, sizeof lines, "# HELP snug_%s %s\n# TYPE snug_%s %s\nsnug_%s %.*g\n",
                   name, metric->help, name, strstr(name, "_total") != NULL ? "counter" : "gauge",
                   name, METRIC_DIGITS, metric->value);
    write_raw(out, lines);
}

void status_write_metrics(Client *client, JsonWriter *out) {
    write_use(client->server, out, write_prometheus_metric);
}

static void write_json_metric(JsonWriter *out, const Metric *metric) {
    json_write_real(out, metric->name, metric->value, METRIC_DIGITS);
}

static void write_model(JsonWriter *out, const ServedModel *served) {
    const snug_model_info *model = snug_model_describe(served->model);
    json_open_object(out, "model");
    json_write_bool(out, "chat", served->chat != NULL);
    json_write_string(out, "name", served->name);
    json_write_string(out, "architecture", model->architecture);
    json_write_count(out, "parameters", model->parameters);
    json_write_count(out, "file_bytes", model->file_bytes);
    json_write_count(out, "trained_context", model->trained_context);
    json_close_object(out);
}

static void write_defaults(JsonWriter *out, const snug_generate_options *defaults) {
    json_open_object(out, "defaults");
    json_write_real(out, "temperature", defaults->temperature, SETTING_DIGITS);
    json_write_integer(out, "top_k", defaults->top_k);
    json_write_real(out, "top_p", defaults->top_p, SETTING_DIGITS);
    json_write_real(out, "min_p", defaults->min_p, SETTING_DIGITS);
    json_write_real(out, "repeat_penalty", defaults->repeat_penalty, SETTING_DIGITS);
    json_write_integer(out, "max_tokens", defaults->max_tokens);
    json_close_object(out);
}

void status_write_plan(Client *client, JsonWriter *out) {
    Server *server = client->server;
    const ServedModel *served = server->registry.served;
    json_open_object(out, NULL);
    write_model(out, served);

    json_open_object(out, "plan");
    plan_json_write(out, served->plan, PLAN_JSON_SUMMARY);
    json_write_count(out, "server_bytes", server->sizes.fixed_bytes);
    json_close_object(out);

    json_open_object(out, "use");
    json_write_integer(out, "uptime_seconds", time(NULL) - served->loaded_at);
    write_use(server, out, write_json_metric);
    json_close_object(out);

    json_open_object(out, "limits");
    json_write_count(out, "timeout_seconds", server->http.timeout_seconds);
    json_write_count(out, "body_bytes", server->sizes.body_bytes);
    json_write_count(out, "queue", server->sizes.queue);
    json_write_count(out, "connections", server->sizes.connections);
    json_close_object(out);

    write_defaults(out, &served->defaults);
    json_close_object(out);
}
