/* snug devices */
#include "cli.h"
#include "terminal.h"

snug_status command_devices(cli *app) {
    snug_machine machine = SNUG_MACHINE_INIT;
    snug_machine_read(&machine);
    if (app->json) {
        report_count(app->json, "total_bytes", machine.total_bytes);
        report_count(app->json, "available_bytes", machine.available_bytes);
        report_string(app->json, "bound_by", machine.bound_by);
        report_count(app->json, "budget_bytes", machine.budget_bytes);
        report_count(app->json, "threads", machine.threads);
        report_string(app->json, "kernels", machine.kernels);
        report_open_array(app->json, "devices");
        report_close_array(app->json);
        return SNUG_OK;
    }
    terminal_row("Memory", "%s installed", figure_bytes(machine.total_bytes).text);
    terminal_row("Available", "%s (%s)", figure_bytes(machine.available_bytes).text,
                 machine.bound_by);
    terminal_row("Budget", "%s by default, which leaves a margin of %s",
                 figure_bytes(machine.budget_bytes).text,
                 figure_bytes(machine.available_bytes - machine.budget_bytes).text);
    terminal_row("Threads", "%u", machine.threads);
    terminal_row("Kernels", "%s", machine.kernels);
    terminal_row("Accelerators", "none in this build");
    return SNUG_OK;
}
