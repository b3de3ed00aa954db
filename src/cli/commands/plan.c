/* snug plan: shows the plan that `run`, `chat` or `serve` would make, without loading weights. */
#include "base/text_view.h"
#include "cli/commands/commands.h"
#include "cli/output/report.h"

static void report_speed(JsonWriter *json, const snug_speed *speed) {
    report_real(json, "expected_tokens_per_second", speed->tokens_per_second);
    report_real(json, "memory_bytes_per_second", speed->memory_bytes_per_second);
    report_real(json, "disk_bytes_per_second", speed->disk_bytes_per_second);
    json_write_bool(json, "disk_assumed", speed->disk_assumed);
}

snug_status command_plan(Cli *cli, snug_error *error) {
    const char *command = cli->options.planned_command;
    TRY(same_caseless(command, "chat")    ? command_chat(cli, error)
        : same_caseless(command, "serve") ? command_serve(cli, error)
                                          : command_run(cli, error));
    const snug_plan_info *plan = cli_plan_info(cli);
    snug_speed speed = SNUG_SPEED_INIT;
    snug_error cause;
    const bool can_estimate = plan->fits && plan->device_host_bytes == 0 && plan->rank_count == 0;
    const bool has_speed = can_estimate && snug_plan_estimate(cli->plan, &speed, &cause) == SNUG_OK;
    if (can_estimate && !has_speed) {
        cli_note(cli, "cannot estimate the speed: %s", error_for_user(&cause).text);
    }
    if (cli->json) {
        plan_json_write(cli->json, cli->plan, PLAN_JSON_FULL);
        if (has_speed) {
            report_speed(cli->json, &speed);
        }
    } else {
        plan_print(cli, has_speed ? &speed : NULL);
    }
    return setup_require_fit(cli, error);
}
