/* snug devices */
#include "cli/cli.h"
#include "cli/terminal/figure.h"
#include "cli/terminal/terminal.h"

static void report_machine(Report *report, const snug_machine *machine, const snug_devices *found) {
    report_count(report, "total_bytes", machine->total_bytes);
    report_count(report, "available_bytes", machine->available_bytes);
    report_string(report, "bound_by", machine->bound_by);
    report_count(report, "budget_bytes", machine->budget_bytes);
    report_count(report, "threads", machine->threads);
    report_string(report, "kernels", machine->kernels);
    report_string(report, "device_note", snug_devices_note(found));
    report_open_array(report, "devices");
    const snug_device_info *device;
    for (uint32_t i = 0; (device = snug_devices_describe(found, i)); i++) {
        report_open_object(report, NULL);
        report_string(report, "name", device->name);
        report_string(report, "description", device->description);
        report_string(report, "backend", device->backend);
        report_string(report, "kind", device->kind);
        report_count(report, "total_bytes", device->total_bytes);
        report_count(report, "free_bytes", device->free_bytes);
        report_bool(report, "by_default", device->by_default);
        report_close_object(report);
    }
    report_close_array(report);
}

static void print_machine(const snug_machine *machine, const snug_devices *found) {
    terminal_row("Memory", "%s installed", figure_bytes(machine->total_bytes).text);
    terminal_row("Available", "%s (%s)", figure_bytes(machine->available_bytes).text,
                 machine->bound_by);
    terminal_row("Budget", "%s by default, which leaves a margin of %s",
                 figure_bytes(machine->budget_bytes).text,
                 figure_bytes(machine->available_bytes - machine->budget_bytes).text);
    terminal_row("Threads", "%u", machine->threads);
    terminal_row("Kernels", "%s", machine->kernels);
    const snug_device_info *device;
    for (uint32_t i = 0; (device = snug_devices_describe(found, i)); i++) {
        terminal_row(device->name, "%s: %s, %s free of %s, %s", device->description, device->kind,
                     figure_bytes(device->free_bytes).text, figure_bytes(device->total_bytes).text,
                     device->by_default ? "used by default" : "used if asked for");
    }
    if (snug_devices_note(found)) {
        terminal_row("Accelerators", "%s", snug_devices_note(found));
    }
}

snug_status command_devices(Cli *cli) {
    if (cli->options.record && cli->report) {
        return CLI_FAIL(&cli->error, SNUG_BAD_USAGE, "--record is JSON already; drop --json");
    }
    snug_machine machine = SNUG_MACHINE_INIT;
    snug_machine_read(&machine);
    snug_devices *found;
    TRY(snug_devices_find(&found, &cli->error));
    if (cli->report) {
        report_machine(cli->report, &machine, found);
    } else if (cli->options.record) {
        fputs(snug_devices_record(found), stdout);
    } else {
        print_machine(&machine, found);
    }
    if (cli->options.record && snug_devices_note(found)) {
        cli_note(cli, "%s", snug_devices_note(found));
    }
    snug_devices_free(found);
    return SNUG_OK;
}
