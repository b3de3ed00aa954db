/* snug plan */
#include <strings.h>

#include "cli/cli.h"
#include "cli/cluster.h"
#include "cli/terminal/figure.h"
#include "cli/terminal/terminal.h"

enum { PART_COUNT = 7, WIDEST_BAR = 72, NARROWEST_BAR = 2 * PART_COUNT };

typedef struct Part {
    const char *name;
    char glyph;
    const char *colour; /* the glyph hides in its background, and shows when the bar is copied */
    uint64_t bytes;
    char detail[128];
} Part;

static void list_parts(const snug_plan_info *plan, Part parts[PART_COUNT]) {
    uint64_t spare = plan->fits ? plan->budget_bytes - plan->peak_bytes : 0;
    parts[0] = (Part){"weights", '#', "34;44", plan->weight_bytes, ""};
    parts[1] = (Part){"stream buffer", '>', "36;46", plan->stream_buffer_bytes, ""};
    parts[2] = (Part){"cache", '=', "32;42", plan->cache_bytes, ""};
    parts[3] = (Part){"scratch", '+', "33;43", plan->scratch_bytes, ""};
    parts[4] = (Part){"overhead", '*', "35;45", plan->overhead_bytes - plan->device_host_bytes, ""};
    parts[5] = (Part){"devices", '%', "31;41", plan->device_host_bytes,
                      "drivers, and devices that work in host memory"};
    parts[6] = (Part){"free", '.', "2", spare, ""};
    char sharing[64] = "";
    if (plan->sequences > 1 && plan->cache_tokens < (uint64_t)plan->sequences * plan->context) {
        snprintf(sharing, sizeof sharing, "%u tokens shared by %u, each up to ", plan->cache_tokens,
                 plan->sequences);
    } else if (plan->sequences > 1) {
        snprintf(sharing, sizeof sharing, "%u x ", plan->sequences);
    }
    snprintf(parts[2].detail, sizeof parts[2].detail, "%s%u tokens, %s keys, %s values", sharing,
             plan->context, plan->cache_type_k, plan->cache_type_v);
    snprintf(parts[3].detail, sizeof parts[3].detail, "batch %u, %u thread%s, %s kernels",
             plan->batch, plan->threads, plan->threads == 1 ? "" : "s", plan->kernels);
}

static void print_cells(const Part *of, int cells) {
    bool coloured = terminal_has_colour(stdout);
    if (coloured) {
        printf("\033[%sm", of->colour);
    }
    for (int i = 0; i < cells; i++) {
        putchar(of->glyph);
    }
    if (coloured) {
        fputs("\033[0m", stdout);
    }
}

/* Every part that is not empty gets a cell, and the largest absorbs the rounding. */
static void print_bar(const Part parts[PART_COUNT]) {
    int width = terminal_columns(stdout) - 3;
    width = width > WIDEST_BAR ? WIDEST_BAR : width < NARROWEST_BAR ? NARROWEST_BAR : width;
    double total = 0;
    for (int i = 0; i < PART_COUNT; i++) {
        total += (double)parts[i].bytes;
    }
    int cells[PART_COUNT], used = 0, largest = 0;
    for (int i = 0; i < PART_COUNT; i++) {
        cells[i] = parts[i].bytes ? (int)((double)parts[i].bytes / total * width) : 0;
        cells[i] += parts[i].bytes && !cells[i];
        used += cells[i];
        largest = parts[i].bytes > parts[largest].bytes ? i : largest;
    }
    cells[largest] += width - used;
    putchar('[');
    for (int i = 0; i < PART_COUNT; i++) {
        print_cells(&parts[i], cells[i]);
    }
    puts("]");
}

static void print_parts(const Part parts[PART_COUNT]) {
    print_bar(parts);
    for (const Part *row = parts; row < parts + PART_COUNT; row++) {
        if (row->bytes == 0) {
            continue;
        }
        putchar(' ');
        print_cells(row, 1);
        printf(" %-14s%9s%s%s\n", row->name, figure_bytes(row->bytes).text,
               *row->detail ? "   " : "", row->detail);
    }
    putchar('\n');
}

static void print_device(const snug_device_plan *device) {
    terminal_row(device->name, "%s%s", device->description,
                 device->in_host_memory ? ", in host memory" : "");
    if (device->planned_bytes == 0) {
        terminal_row("", "unused");
        putchar('\n');
        return;
    }
    terminal_row("", "%s of %s (%s): %u layer%s%s", figure_bytes(device->planned_bytes).text,
                 figure_bytes(device->budget_bytes).text, device->budget_bound_by, device->layers,
                 device->layers == 1 ? "" : "s",
                 device->has_output ? " and the output matrix" : "");
    bool fits = device->planned_bytes <= device->budget_bytes;
    Part parts[PART_COUNT] = {
        {"weights", '#', "34;44", device->weight_bytes - device->neuron_bytes, ""},
        {"hot neurons", '%', "31;41", device->neuron_bytes, ""},
        {"cache", '=', "32;42", device->cache_bytes, ""},
        {"scratch", '+', "33;43", device->scratch_bytes, ""},
        {"masks", '/', "36;46", device->mask_bytes, ""},
        {"headroom", '*', "35;45", device->headroom_bytes, "left to the driver"},
        {"free", '.', "2", fits ? device->budget_bytes - device->planned_bytes : 0, ""}};
    snprintf(parts[1].detail, sizeof parts[1].detail, "%llu of them",
             (unsigned long long)device->neurons);
    print_parts(parts);
}

static void print_memory(const snug_plan *plan) {
    Part parts[PART_COUNT];
    list_parts(snug_plan_describe(plan), parts);
    putchar('\n');
    print_parts(parts);
    for (uint32_t i = 0; snug_plan_device(plan, i); i++) {
        print_device(snug_plan_device(plan, i));
    }
}

/* Rounded up, so that it works when typed after --mem. */
static unsigned long long mebibytes(uint64_t bytes) {
    return (bytes >> 20) + (bytes % (1 << 20) != 0);
}

static void print_speed(const snug_speed *speed) {
    char disk[96] = "";
    if (speed->disk_bytes_per_second > 0) {
        snprintf(disk, sizeof disk, ", with the disk %s %s/s",
                 speed->disk_assumed ? "assumed to read" : "reading",
                 figure_bytes((uint64_t)speed->disk_bytes_per_second).text);
    }
    terminal_row("Speed", "about %s%s", figure_speed(speed->tokens_per_second).text, disk);
}

static void print_neurons(const snug_plan_info *plan) {
    if (plan->neuron_count == 0) {
        return;
    }
    unsigned long long hot = plan->neurons_on_devices, warm = plan->neurons_in_memory;
    terminal_row("Neurons", "%llu on devices, %llu in memory, %llu read when a token needs them",
                 hot, warm, plan->neuron_count - hot - warm);
    if (plan->neuron_note) {
        terminal_row("", "%s", plan->neuron_note);
    }
}

static void print_plan(const snug_model_info *model, const snug_plan *planned,
                       const snug_speed *speed) {
    const snug_plan_info *plan = snug_plan_describe(planned);
    terminal_row("Model", "%s (%s, %s parameters, %s)", model->path, model->architecture,
                 figure_count(model->parameters).text, figure_bytes(model->file_bytes).text);
    if (plan->rank_count > 0) {
        cluster_print(planned);
        puts("\nOn rank 0:");
    }
    bool fits = plan->rank_count > 0 ? snug_plan_rank(planned, 0)->fits : plan->fits;
    terminal_row("Budget", "%s (%s)", figure_bytes(plan->budget_bytes).text, plan->budget_bound_by);
    terminal_row("Peak", "%s: %s", figure_bytes(plan->peak_bytes).text,
                 fits ? "fits" : "does not fit");
    if (speed) {
        print_speed(speed);
    }
    print_memory(planned);
    if (plan->device_note) {
        terminal_row("Devices", "%s", plan->device_note);
    }
    if (plan->expert_slots < plan->expert_count) {
        terminal_row("Experts", "%u of %u in memory; the rest are read when a token needs them",
                     plan->expert_slots, plan->expert_count);
    }
    print_neurons(plan);
    if (plan->streamed_bytes_per_token > 0) {
        terminal_row("Streamed", "%s from disk for every token%s",
                     figure_bytes(plan->streamed_bytes_per_token).text,
                     plan->expert_bytes_per_token > 0 ? ", if routing is even" : "");
    } else {
        terminal_row("Streamed", "nothing");
    }
    if (mebibytes(plan->minimum_bytes) == mebibytes(plan->resident_bytes)) {
        terminal_row("Least memory", "--mem %lluM", mebibytes(plan->minimum_bytes));
    } else {
        terminal_row("Least memory", "--mem %lluM, or --mem %lluM with nothing streamed",
                     mebibytes(plan->minimum_bytes), mebibytes(plan->resident_bytes));
    }
    if (plan->largest_resident_context == plan->largest_context && plan->largest_context > 0) {
        terminal_row("Most context", "-c %u", plan->largest_context);
    } else if (plan->largest_resident_context > 0) {
        terminal_row("Most context", "-c %u, or -c %u with nothing streamed", plan->largest_context,
                     plan->largest_resident_context);
    } else if (plan->largest_context > 0) {
        terminal_row("Most context", "-c %u, streaming", plan->largest_context);
    }
    if (plan->fits && !plan->fits_this_machine) {
        terminal_row("Note", "for another machine: this one cannot carry it out now.%s",
                     speed ? " The speed is this one's." : "");
    }
}

static void report_speed(Report *report, const snug_speed *speed) {
    report_real(report, "expected_tokens_per_second", speed->tokens_per_second);
    report_real(report, "memory_bytes_per_second", speed->memory_bytes_per_second);
    report_real(report, "disk_bytes_per_second", speed->disk_bytes_per_second);
    report_bool(report, "disk_assumed", speed->disk_assumed);
}

static snug_status make_plan(Cli *cli) {
    const char *command = cli->options.planned_command ? cli->options.planned_command : "run";
    return strcasecmp(command, "chat") == 0    ? chat_plan(cli, USE_HEADERS)
           : strcasecmp(command, "serve") == 0 ? serve_plan(cli, USE_HEADERS)
                                               : cli_plan_generation(cli, USE_HEADERS);
}

snug_status command_plan(Cli *cli) {
    TRY(make_plan(cli));
    const snug_plan_info *plan = snug_plan_describe(cli->plan);
    snug_speed speed = SNUG_SPEED_INIT;
    snug_error cause;
    bool can_time = plan->fits && plan->device_host_bytes == 0 && plan->rank_count == 0;
    bool timed = can_time && snug_plan_estimate(cli->plan, &speed, &cause) == SNUG_OK;
    if (can_time && !timed) {
        cli_note(cli, "cannot estimate the speed: %s", cause.message);
    }
    if (cli->report) {
        cli_report_plan(cli);
        if (timed) {
            report_speed(cli->report, &speed);
        }
    } else {
        print_plan(snug_model_describe(cli->model), cli->plan, timed ? &speed : NULL);
    }
    return cli_require_fit(cli);
}
