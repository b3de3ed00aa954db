/* Prints a plan as text: in full for `snug plan`, and as a summary before a model loads. */
#include "base/size.h"
#include "cli/output/report.h"
#include "cli/terminal/terminal.h"

#include <string.h>

enum { PART_COUNT = 7, WIDEST_BAR = 72, NARROWEST_BAR = 2 * PART_COUNT };

/* One use of memory: a segment of the bar, and a row of the legend below it. */
typedef struct Part {
    const char *name;
    char glyph;
    const char *colour; /* ANSI codes for text and background; equal colours draw a solid cell */
    uint64_t bytes;
    char detail[128];
} Part;

static void print_cells(const Part *part, int cells) {
    const bool coloured = terminal_has_colour(stdout);
    if (coloured) {
        printf("\033[%sm", part->colour);
    }
    for (int i = 0; i < cells; i++) {
        putchar(part->glyph);
    }
    if (coloured) {
        fputs("\033[0m", stdout);
    }
}

/* Each part that is not empty gets at least one cell, and the largest part absorbs the rounding. */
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

static void print_host(const snug_plan_info *plan) {
    Part parts[PART_COUNT] = {
        {"weights", '#', "34;44", plan->weight_bytes, ""},
        {"stream buffer", '>', "36;46", plan->stream_buffer_bytes, ""},
        {"cache", '=', "32;42", plan->cache_bytes, ""},
        {"scratch", '+', "33;43", plan->scratch_bytes, ""},
        {"overhead", '*', "35;45", plan->overhead_bytes - plan->device_host_bytes, ""},
        {"devices", '%', "31;41", plan->device_host_bytes,
         "drivers, and devices that work in host memory"},
        {"free", '.', "2", plan->fits ? plan->budget_bytes - plan->peak_bytes : 0, ""}};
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
    putchar('\n');
    print_parts(parts);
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
    Part parts[PART_COUNT] = {
        {"weights", '#', "34;44", device->weight_bytes - device->neuron_bytes, ""},
        {"hot neurons", '%', "31;41", device->neuron_bytes, ""},
        {"cache", '=', "32;42", device->cache_bytes, ""},
        {"scratch", '+', "33;43", device->scratch_bytes, ""},
        {"masks", '/', "36;46", device->mask_bytes, ""},
        {"headroom", '*', "35;45", device->headroom_bytes, "left to the driver"},
        {"free", '.', "2", size_sub(device->budget_bytes, device->planned_bytes), ""}};
    snprintf(parts[1].detail, sizeof parts[1].detail, "%llu of them",
             (unsigned long long)device->neurons);
    print_parts(parts);
}

static void print_speed(const snug_speed *speed) {
    char disk[96] = "";
    if (speed->disk_bytes_per_second > 0) {
        snprintf(disk, sizeof disk, "; the disk %s %s/s",
                 speed->disk_assumed ? "is assumed to read" : "reads",
                 figure_bytes((uint64_t)speed->disk_bytes_per_second).text);
    }
    terminal_row("Speed", "about %s at first%s", figure_speed(speed->tokens_per_second).text, disk);
}

static void print_neurons(const snug_plan_info *plan) {
    if (plan->neuron_count == 0) {
        return;
    }
    const unsigned long long hot = plan->neurons_on_devices, warm = plan->neurons_in_memory;
    terminal_row("Neurons", "%llu on devices, %llu in memory, %llu read when a token needs them",
                 hot, warm, plan->neuron_count - hot - warm);
    if (plan->neuron_note) {
        terminal_row("", "%s", plan->neuron_note);
    }
}

static void print_drafter(const snug_plan_info *plan) {
    static const struct {
        const char *name, *source;
    } drafters[] = {{"suffix", "matches in earlier text"},
                    {"copy", "a 4-bit copy of the model"},
                    {"head", "the drafting head"},
                    {"model", "the draft model"}};
    const char *source = NULL;
    for (size_t i = 0; i < COUNT_OF(drafters); i++) {
        source = strcmp(drafters[i].name, plan->drafter) == 0 ? drafters[i].source : source;
    }
    if (source == NULL) {
        terminal_row("Drafter", "none");
    } else {
        terminal_row("Drafter", "%s%s%s, up to %u guesses a pass", source,
                     plan->draft_bytes > 0 ? " in " : "",
                     plan->draft_bytes > 0 ? figure_bytes(plan->draft_bytes).text : "",
                     plan->draft_tokens);
    }
    if (plan->draft_note) {
        terminal_row("", "%s", plan->draft_note);
    }
}

static void print_depths(const Forecast *forecast) {
    static const char *const names[DEPTH_COUNT] = {"empty", "middling", "full"};
    printf("%-10s%10s%11s%11s%19s%s\n", "Context", "tokens", "weights", "cache",
           "from disk a token", forecast->has_speed ? "   speed" : "");
    for (int i = 0; i < DEPTH_COUNT; i++) {
        const snug_residency *depth = &forecast->depths[i];
        printf(" %-9s%10u%11s%11s%19s", names[i], depth->tokens,
               figure_bytes(depth->weight_bytes).text, figure_bytes(depth->cache_bytes).text,
               figure_bytes(depth->streamed_bytes_per_token + depth->spilled_bytes).text);
        if (forecast->has_speed) {
            printf("   %s", figure_speed(forecast->speed.tokens_per_second_at[i]).text);
        }
        putchar('\n');
    }
    putchar('\n');
}

static bool uses_devices(const snug_plan *plan) {
    for (uint32_t i = 0; snug_plan_device(plan, i); i++) {
        if (snug_plan_device(plan, i)->planned_bytes > 0) {
            return true;
        }
    }
    return false;
}

static void print_spill(const Cli *cli, const Forecast *forecast) {
    const snug_plan_info *plan = snug_plan_describe(cli->plan);
    const uint64_t spilled = forecast->depths[DEPTH_FULL].spilled_bytes;
    if (uses_devices(cli->plan)) {
        terminal_row("Spill", "none: with devices the KV cache is fixed, at a context of %u tokens",
                     plan->context);
    } else if (!plan->spill_folder) {
        terminal_row("Spill", "none: %s",
                     plan->spill_note ? plan->spill_note : "the KV cache stays in memory");
    } else if (spilled == 0) {
        terminal_row("Spill", "to %s, if memory runs short", plan->spill_folder);
    } else {
        terminal_row("Spill", "to %s: %s of KV cache at the full context", plan->spill_folder,
                     figure_bytes(spilled).text);
    }
    uint64_t free_bytes;
    if (spilled > 0 && os_path_free_bytes(plan->spill_folder, &free_bytes) == 0 &&
        free_bytes < spilled) {
        terminal_row("", "that disk has only %s free; --spill names another",
                     figure_bytes(free_bytes).text);
    }
    if (forecast->has_speed && forecast->speed.spill_disk_assumed) {
        terminal_row("", "that disk is assumed to be as fast as the model's");
    }
}

static void print_limits(const snug_plan_info *plan) {
    /* The sizes are rounded up, so that they work when typed after --mem. */
    const unsigned long long minimum = size_div_up(plan->minimum_bytes, MIB);
    const unsigned long long resident = size_div_up(plan->resident_bytes, MIB);
    if (minimum == resident) {
        terminal_row("Least memory", "--mem %lluM", minimum);
    } else {
        terminal_row("Least memory", "--mem %lluM, or --mem %lluM with nothing streamed", minimum,
                     resident);
    }
    const uint32_t largest = plan->largest_context, in_memory = plan->largest_resident_context;
    if (largest > 0 && in_memory >= largest) {
        terminal_row("Most context", "-c %u", largest);
    } else if (in_memory > 0) {
        terminal_row("Most context", "-c %u; up to %u tokens, nothing is read from disk", largest,
                     in_memory);
    } else if (largest > 0) {
        terminal_row("Most context", "-c %u, streaming", largest);
    }
}

typedef struct RankLine {
    uint32_t rank;
    char text[400];
} RankLine;

/* Describes the rank that runs a stage of the pipeline. Rank 0 runs the last stage. */
static RankLine describe_stage(const snug_plan *plan, uint32_t stage) {
    RankLine line = {.rank = (stage + 1) % snug_plan_describe(plan)->rank_count};
    const snug_rank_plan *rank = snug_plan_rank(plan, line.rank);
    char devices[48] = "", streaming[80] = "";
    if (rank->device_layers > 0) {
        snprintf(devices, sizeof devices, " (%u on devices)", rank->device_layers);
    }
    if (rank->streamed_bytes_per_token > 0) {
        snprintf(streaming, sizeof streaming, "; reads %s a token from disk",
                 figure_bytes(rank->streamed_bytes_per_token).text);
    }
    snprintf(line.text, sizeof line.text,
             "%s%slayers %u to %u%s in %s of %s (%s), %u thread%s, %s%s%s",
             rank->host ? rank->host : "", rank->host ? ": " : "", rank->first_layer,
             rank->first_layer + rank->layers - 1, devices, figure_bytes(rank->peak_bytes).text,
             figure_bytes(rank->budget_bytes).text, rank->budget_bound_by, rank->threads,
             rank->threads == 1 ? "" : "s", rank->kernels, streaming,
             rank->fits ? "" : "; does not fit");
    return line;
}

void plan_print(const Cli *cli, const Forecast *forecast) {
    const snug_speed *speed = forecast->has_speed ? &forecast->speed : NULL;
    const snug_model_info *model = snug_model_describe(cli->model);
    const snug_plan_info *plan = snug_plan_describe(cli->plan);
    terminal_row("Model", "%s (%s, %s parameters, %s)", model->path, model->architecture,
                 figure_count(model->parameters).text, figure_bytes(model->file_bytes).text);
    if (plan->rank_count > 0) {
        for (uint32_t stage = 0; stage < plan->rank_count; stage++) {
            const RankLine line = describe_stage(cli->plan, stage);
            char name[24];
            snprintf(name, sizeof name, "Rank %u", line.rank);
            terminal_row(name, "%s", line.text);
        }
        puts("\nOn rank 0:");
    }
    const bool fits = plan->rank_count > 0 ? snug_plan_rank(cli->plan, 0)->fits : plan->fits;
    terminal_row("Budget", "%s (%s)", figure_bytes(plan->budget_bytes).text, plan->budget_bound_by);
    terminal_row("Peak", "%s: %s", figure_bytes(plan->peak_bytes).text,
                 fits ? "fits" : "does not fit");
    if (speed) {
        print_speed(speed);
    }
    print_host(plan);
    for (uint32_t i = 0; snug_plan_device(cli->plan, i); i++) {
        print_device(snug_plan_device(cli->plan, i));
    }
    if (forecast->has_depths) {
        print_depths(forecast);
    }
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
    print_drafter(plan);
    print_spill(cli, forecast);
    print_limits(plan);
    if (plan->fits && !plan->fits_this_machine) {
        terminal_row("Note", "for another machine: this one cannot carry it out now.%s",
                     speed ? " The speed is this one's." : "");
    }
}

static void list_devices(const snug_plan *plan, char *text, size_t capacity) {
    const snug_device_plan *device;
    for (uint32_t i = 0; (device = snug_plan_device(plan, i)); i++) {
        size_t used = strlen(text);
        if (device->planned_bytes > 0) {
            snprintf(text + used, capacity - used, "; %s: %u layer%s%s in %s of %s", device->name,
                     device->layers, device->layers == 1 ? "" : "s",
                     device->has_output ? " and the output" : "",
                     figure_bytes(device->planned_bytes).text,
                     figure_bytes(device->budget_bytes).text);
        }
        used = strlen(text);
        if (device->neurons > 0) {
            snprintf(text + used, capacity - used, ", with %llu hot neurons",
                     (unsigned long long)device->neurons);
        }
    }
}

/* Says what a token reads from disk at first and at the full context, unless that is nothing. */
static void describe_reads(const snug_plan *plan, char *text, size_t capacity) {
    const snug_plan_info *info = snug_plan_describe(plan);
    const uint64_t at_first = info->streamed_bytes_per_token;
    if (at_first > 0) {
        snug_speed speed = SNUG_SPEED_INIT;
        const bool has_speed = snug_plan_estimate(plan, &speed, NULL) == SNUG_OK;
        snprintf(text, capacity, "; reads %s a token from disk%s%s", figure_bytes(at_first).text,
                 has_speed ? ", expect " : "",
                 has_speed ? figure_speed(speed.tokens_per_second).text : "");
    }
    snug_residency full = SNUG_RESIDENCY_INIT;
    if (info->rank_count > 0 || snug_plan_residency(plan, info->context, &full, NULL) != SNUG_OK) {
        return;
    }
    const uint64_t at_last = full.streamed_bytes_per_token + full.spilled_bytes;
    if (at_last > at_first) {
        const size_t used = strlen(text);
        snprintf(text + used, capacity - used, "; a full context reads %s%s",
                 figure_bytes(at_last).text, at_first > 0 ? "" : " a token from disk");
    }
}

void plan_announce(Cli *cli) {
    const snug_plan_info *plan = cli_plan_info(cli);
    char devices[1600] = "";
    list_devices(cli_plan(cli), devices, sizeof devices);
    if (plan->device_note) {
        cli_note(cli, "%s", plan->device_note);
    }
    if (plan->neuron_note) {
        cli_note(cli, "%s", plan->neuron_note);
    }
    if (plan->spill_note && !uses_devices(cli_plan(cli)) && cli->options.plan.context == 0 &&
        plan->context < snug_model_describe(cli->model)->trained_context) {
        cli_note(cli, "%s", plan->spill_note);
    }
    char streaming[256] = "";
    describe_reads(cli_plan(cli), streaming, sizeof streaming);
    cli_note(cli, "plan: %s of %s (%s), context %u, batch %u, %u thread%s, %s%s%s",
             figure_bytes(plan->peak_bytes).text, figure_bytes(plan->budget_bytes).text,
             plan->budget_bound_by, plan->context, plan->batch, plan->threads,
             plan->threads == 1 ? "" : "s", plan->kernels, streaming, devices);
    for (uint32_t stage = 0; stage < plan->rank_count; stage++) {
        const RankLine line = describe_stage(cli_plan(cli), stage);
        cli_note(cli, "rank %u, %s", line.rank, line.text);
    }
}
