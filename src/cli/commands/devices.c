/* snug devices: describes this machine's memory and accelerators. */
#include "cli/commands/commands.h"
#include "cli/terminal/terminal.h"

static void report_machine(JsonWriter *json, const snug_machine *machine,
                           const snug_devices *devices) {
    json_write_count(json, "total_bytes", machine->total_bytes);
    json_write_count(json, "available_bytes", machine->available_bytes);
    json_write_string(json, "bound_by", machine->bound_by);
    json_write_count(json, "budget_bytes", machine->budget_bytes);
    json_write_count(json, "threads", machine->threads);
    json_write_string(json, "kernels", machine->kernels);
    json_write_string(json, "device_note", snug_devices_note(devices));
    json_open_array(json, "devices");
    const snug_device_info *device;
    for (uint32_t i = 0; (device = snug_devices_describe(devices, i)); i++) {
        json_open_object(json, NULL);
        json_write_string(json, "name", device->name);
        json_write_string(json, "description", device->description);
        json_write_string(json, "backend", device->backend);
        json_write_string(json, "kind", device->kind);
        json_write_count(json, "total_bytes", device->total_bytes);
        json_write_count(json, "free_bytes", device->free_bytes);
        json_write_bool(json, "by_default", device->by_default);
        json_close_object(json);
    }
    json_close_array(json);
}

static void print_machine(const snug_machine *machine, const snug_devices *devices) {
    terminal_row("Memory", "%s installed", figure_bytes(machine->total_bytes).text);
    terminal_row("Available", "%s (%s)", figure_bytes(machine->available_bytes).text,
                 machine->bound_by);
    terminal_row("Budget", "%s by default, which leaves a margin of %s",
                 figure_bytes(machine->budget_bytes).text,
                 figure_bytes(machine->available_bytes - machine->budget_bytes).text);
    terminal_row("Threads", "%u", machine->threads);
    terminal_row("Kernels", "%s", machine->kernels);
    const snug_device_info *device;
    for (uint32_t i = 0; (device = snug_devices_describe(devices, i)); i++) {
        terminal_row(device->name, "%s: %s, %s free of %s, %s", device->description, device->kind,
                     figure_bytes(device->free_bytes).text, figure_bytes(device->total_bytes).text,
                     device->by_default ? "used by default" : "used if asked for");
    }
    if (snug_devices_note(devices)) {
        terminal_row("Accelerators", "%s", snug_devices_note(devices));
    }
}

snug_status command_devices(Cli *cli, snug_error *error) {
    if (cli->options.record && cli->json) {
        return FAIL(error, SNUG_BAD_USAGE, "--record is JSON already; drop --json");
    }
    snug_machine machine = SNUG_MACHINE_INIT;
    snug_machine_read(&machine);
    snug_devices *devices;
    TRY(snug_devices_find(&devices, error));
    if (cli->json) {
        report_machine(cli->json, &machine, devices);
    } else if (cli->options.record) {
        fputs(snug_devices_record(devices), stdout);
    } else {
        print_machine(&machine, devices);
    }
    if (cli->options.record && snug_devices_note(devices)) {
        cli_note(cli, "%s", snug_devices_note(devices));
    }
    snug_devices_free(devices);
    return SNUG_OK;
}
