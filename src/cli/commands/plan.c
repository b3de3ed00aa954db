/* snug plan: shows the plan that `run`, `chat` or `serve` would make, without loading weights. */
#include "base/text_view.h"
#include "cli/commands/commands.h"
#include "cli/output/report.h"

/* A middling context is this part of the whole, which is nearer to real use than a half is. */
enum { MIDDLING_SHARE = 4 };

static snug_status make_forecast(Cli *cli, Forecast *forecast, snug_error *error) {
    const snug_plan_info *plan = cli_plan_info(cli);
    *forecast = (Forecast){.has_depths = plan->fits, .speed = SNUG_SPEED_INIT};
    forecast->speed.depths[DEPTH_MIDDLING] = plan->context / MIDDLING_SHARE;
    forecast->speed.depths[DEPTH_FULL] = plan->context;
    for (int i = 0; plan->fits && i < DEPTH_COUNT; i++) {
        forecast->depths[i] = (snug_residency)SNUG_RESIDENCY_INIT;
        TRY(snug_plan_residency(cli->plan, forecast->speed.depths[i], &forecast->depths[i], error));
    }
    if (plan->fits && plan->device_host_bytes == 0 && plan->rank_count == 0) {
        snug_error cause;
        forecast->has_speed = snug_plan_estimate(cli->plan, &forecast->speed, &cause) == SNUG_OK;
        if (!forecast->has_speed) {
            cli_note(cli, "cannot estimate the speed: %s", error_for_user(&cause).text);
        }
    }
    return SNUG_OK;
}

static void report_forecast(JsonWriter *json, const Forecast *forecast) {
    const snug_speed *speed = &forecast->speed;
    if (forecast->has_speed) {
        report_real(json, "expected_tokens_per_second", speed->tokens_per_second);
        report_real(json, "memory_bytes_per_second", speed->memory_bytes_per_second);
        report_real(json, "disk_bytes_per_second", speed->disk_bytes_per_second);
        json_write_bool(json, "disk_assumed", speed->disk_assumed);
        json_write_bool(json, "spill_disk_assumed", speed->spill_disk_assumed);
    }
    json_open_array(json, "depths");
    for (int i = 0; forecast->has_depths && i < DEPTH_COUNT; i++) {
        const snug_residency *depth = &forecast->depths[i];
        json_open_object(json, NULL);
        json_write_count(json, "tokens", depth->tokens);
        json_write_count(json, "weight_bytes", depth->weight_bytes);
        json_write_count(json, "cache_bytes", depth->cache_bytes);
        json_write_count(json, "streamed_bytes_per_token", depth->streamed_bytes_per_token);
        json_write_count(json, "spilled_bytes", depth->spilled_bytes);
        if (forecast->has_speed) {
            report_real(json, "expected_tokens_per_second", speed->tokens_per_second_at[i]);
        }
        json_close_object(json);
    }
    json_close_array(json);
}

snug_status command_plan(Cli *cli, snug_error *error) {
    const char *command = cli->options.planned_command;
    TRY(same_caseless(command, "chat")    ? command_chat(cli, error)
        : same_caseless(command, "serve") ? command_serve(cli, error)
                                          : command_run(cli, error));
    Forecast forecast;
    TRY(make_forecast(cli, &forecast, error));
    if (cli->json) {
        plan_json_write(cli->json, cli->plan, PLAN_JSON_FULL);
        report_forecast(cli->json, &forecast);
    } else {
        plan_print(cli, &forecast);
    }
    return setup_require_fit(cli, error);
}
