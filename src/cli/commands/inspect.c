/* snug inspect */
#include <inttypes.h>
#include <string.h>

#include "cli/cli.h"
#include "cli/terminal/figure.h"
#include "cli/terminal/interrupt.h"
#include "cli/terminal/terminal.h"

enum { MAX_TYPES = 64 };

typedef struct TypeTotal {
    const char *name;
    uint32_t tensors;
    uint64_t bytes;
} TypeTotal;

/* Returns the number of types, which come in order of first use. */
static size_t total_by_type(const snug_model *model, TypeTotal totals[MAX_TYPES]) {
    size_t count = 0;
    snug_tensor_info tensor = SNUG_TENSOR_INFO_INIT;
    for (uint32_t index = 0; snug_model_tensor(model, index, &tensor); index++) {
        size_t type = 0;
        while (type < count && strcmp(totals[type].name, tensor.type) != 0) {
            type++;
        }
        if (type == MAX_TYPES) {
            continue;
        }
        if (type == count) {
            totals[count++] = (TypeTotal){tensor.type, 0, 0};
        }
        totals[type].tensors++;
        totals[type].bytes += tensor.bytes;
    }
    return count;
}

static void report_tensors(Report *report, const snug_model *model) {
    snug_tensor_info tensor = SNUG_TENSOR_INFO_INIT;
    report_open_array(report, "tensors");
    for (uint32_t index = 0; snug_model_tensor(model, index, &tensor); index++) {
        report_open_object(report, NULL);
        report_string(report, "name", tensor.name);
        report_string(report, "type", tensor.type);
        report_open_array(report, "shape");
        for (uint32_t axis = 0; axis < tensor.rank; axis++) {
            report_count(report, NULL, tensor.shape[axis]);
        }
        report_close_array(report);
        report_count(report, "bytes", tensor.bytes);
        report_close_object(report);
    }
    report_close_array(report);
}

static void report_model(Report *report, const snug_model_info *info, const TypeTotal *types,
                         size_t type_count) {
    report_string(report, "path", info->path);
    report_string(report, "format", info->format);
    report_bool(report, "has_predictors", info->has_predictors);
    report_string(report, "architecture", info->architecture);
    report_count(report, "parameters", info->parameters);
    report_count(report, "file_bytes", info->file_bytes);
    report_count(report, "file_count", info->file_count);
    report_count(report, "tensor_count", info->tensor_count);
    report_count(report, "layers", info->layers);
    report_count(report, "width", info->width);
    report_count(report, "heads", info->heads);
    report_count(report, "kv_heads", info->kv_heads);
    report_count(report, "head_size", info->head_size);
    report_count(report, "trained_context", info->trained_context);
    report_count(report, "vocabulary", info->vocabulary);
    report_string(report, "tokenizer", info->tokenizer);
    if (info->bos_token >= 0) {
        report_count(report, "bos_token", (uint64_t)info->bos_token);
    } else {
        report_string(report, "bos_token", NULL);
    }
    report_tokens(report, "end_tokens", info->end_tokens, info->end_token_count);
    report_open_array(report, "types");
    for (const TypeTotal *type = types; type < types + type_count; type++) {
        report_open_object(report, NULL);
        report_string(report, "type", type->name);
        report_count(report, "tensors", type->tensors);
        report_count(report, "bytes", type->bytes);
        report_close_object(report);
    }
    report_close_array(report);
}

static void print_tensors(const snug_model *model) {
    snug_tensor_info tensor = SNUG_TENSOR_INFO_INIT;
    printf("\n%-8s %-20s %9s  %s\n", "Type", "Shape", "Size", "Name");
    for (uint32_t index = 0; snug_model_tensor(model, index, &tensor); index++) {
        char shape[8 * 24] = "";
        for (uint32_t axis = 0; axis < tensor.rank; axis++) {
            snprintf(shape + strlen(shape), sizeof shape - strlen(shape), "%s%" PRIu64,
                     axis ? " x " : "", tensor.shape[axis]);
        }
        char start[sizeof shape + 128];
        snprintf(start, sizeof start, "%-8.32s %-20s %9s  ", tensor.type, shape,
                 figure_bytes(tensor.bytes).text);
        terminal_print(stdout, start);
        terminal_print(stdout, tensor.name);
        putchar('\n');
    }
}

static void print_model(const snug_model_info *info, const TypeTotal *types, size_t type_count) {
    terminal_row("Path", "%s", info->path);
    terminal_row("Format", "%s%s, %s in %u file%s", info->format,
                 info->has_predictors ? " with PowerInfer's predictors" : "",
                 figure_bytes(info->file_bytes).text, info->file_count,
                 info->file_count == 1 ? "" : "s");
    terminal_row("Architecture", "%s, %s parameters", info->architecture,
                 figure_count(info->parameters).text);
    terminal_row("Layers", "%u of width %u", info->layers, info->width);
    terminal_row("Heads", "%u of size %u, %u for keys and values", info->heads, info->head_size,
                 info->kv_heads);
    terminal_row("Context", "%u tokens", info->trained_context);
    terminal_row("Tokenizer", "%s; vocabulary of %u", info->tokenizer ? info->tokenizer : "none",
                 info->vocabulary);
    if (info->bos_token >= 0) {
        terminal_row("Start token", "%d", info->bos_token);
    }
    for (uint32_t i = 0; i < info->end_token_count; i++) {
        terminal_row(i ? "" : "End tokens", "%d", info->end_tokens[i]);
    }
    for (size_t i = 0; i < type_count; i++) {
        terminal_row(i ? "" : "Tensors", "%-8s %9s in %u", types[i].name,
                     figure_bytes(types[i].bytes).text, types[i].tensors);
    }
}

snug_status command_inspect(Cli *cli) {
    TRY(cli_open_model(cli, USE_HEADERS));
    interrupt_enforce(); /* the output may wait for a reader that has stalled */
    const snug_model_info *info = snug_model_describe(cli->model);
    TypeTotal types[MAX_TYPES];
    size_t type_count = total_by_type(cli->model, types);
    if (cli->report) {
        report_model(cli->report, info, types, type_count);
        if (cli->options.tensors) {
            report_tensors(cli->report, cli->model);
        }
    } else {
        print_model(info, types, type_count);
        if (cli->options.tensors) {
            print_tensors(cli->model);
        }
    }
    return SNUG_OK;
}
