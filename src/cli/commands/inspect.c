/* snug inspect: describes a checkpoint from its headers. */
#include "cli/commands/commands.h"
#include "cli/output/report.h"
#include "cli/terminal/terminal.h"
#include "os/interrupt.h"

#include <inttypes.h>
#include <string.h>

enum { MAX_TYPES = 64 };

typedef struct TypeTotal {
    const char *name;
    uint32_t tensors;
    uint64_t bytes;
} TypeTotal;

/* Fills `totals` in the order in which the types first appear, and returns their number. */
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

static void report_tensors(JsonWriter *json, const snug_model *model) {
    snug_tensor_info tensor = SNUG_TENSOR_INFO_INIT;
    json_open_array(json, "tensors");
    for (uint32_t index = 0; snug_model_tensor(model, index, &tensor); index++) {
        json_open_object(json, NULL);
        json_write_string(json, "name", tensor.name);
        json_write_string(json, "type", tensor.type);
        json_open_array(json, "shape");
        for (uint32_t axis = 0; axis < tensor.rank; axis++) {
            json_write_count(json, NULL, tensor.shape[axis]);
        }
        json_close_array(json);
        json_write_count(json, "bytes", tensor.bytes);
        json_close_object(json);
    }
    json_close_array(json);
}

static void report_model(JsonWriter *json, const snug_model_info *info, const TypeTotal *types,
                         size_t type_count) {
    json_write_string(json, "path", info->path);
    json_write_string(json, "format", info->format);
    json_write_bool(json, "has_predictors", info->has_predictors);
    json_write_string(json, "architecture", info->architecture);
    json_write_count(json, "parameters", info->parameters);
    json_write_count(json, "file_bytes", info->file_bytes);
    json_write_count(json, "file_count", info->file_count);
    json_write_count(json, "tensor_count", info->tensor_count);
    json_write_count(json, "layers", info->layers);
    json_write_count(json, "width", info->width);
    json_write_count(json, "heads", info->heads);
    json_write_count(json, "kv_heads", info->kv_heads);
    json_write_count(json, "head_size", info->head_size);
    json_write_count(json, "trained_context", info->trained_context);
    json_write_count(json, "vocabulary", info->vocabulary);
    json_write_string(json, "tokenizer", info->tokenizer);
    if (info->bos_token >= 0) {
        json_write_count(json, "bos_token", (uint64_t)info->bos_token);
    } else {
        json_write_null(json, "bos_token");
    }
    report_tokens(json, "end_tokens", info->end_tokens, info->end_token_count);
    json_open_array(json, "types");
    for (const TypeTotal *type = types; type < types + type_count; type++) {
        json_open_object(json, NULL);
        json_write_string(json, "type", type->name);
        json_write_count(json, "tensors", type->tensors);
        json_write_count(json, "bytes", type->bytes);
        json_close_object(json);
    }
    json_close_array(json);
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

snug_status command_inspect(Cli *cli, snug_error *error) {
    TRY(setup_open_model(cli, error));
    os_interrupt_enforce(); /* lets a signal end the process even if printing blocks */
    const snug_model_info *info = snug_model_describe(cli->model);
    TypeTotal types[MAX_TYPES];
    const size_t type_count = total_by_type(cli->model, types);
    if (cli->json) {
        report_model(cli->json, info, types, type_count);
        if (cli->options.tensors) {
            report_tensors(cli->json, cli->model);
        }
    } else {
        print_model(info, types, type_count);
        if (cli->options.tensors) {
            print_tensors(cli->model);
        }
    }
    return SNUG_OK;
}
