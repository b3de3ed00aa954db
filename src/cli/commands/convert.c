/* snug convert: writes a checkpoint as a GGUF file. */
#include "cli/commands/commands.h"
#include "cli/terminal/terminal.h"

#include <string.h>

static void report_conversion(JsonWriter *json, const char *path, const snug_conversion *result) {
    json_write_string(json, "path", path);
    json_write_string(json, "type", result->type);
    json_write_count(json, "file_bytes", result->file_bytes);
    json_write_count(json, "tensor_count", result->tensor_count);
    json_write_bool(json, "quantized_twice", result->quantized_twice);
    json_write_string(json, "model_caveat", result->model_caveat);
    json_write_string(json, "tokenizer_caveat", result->tokenizer_caveat);
    json_write_count(json, "measured_peak_bytes", snug_peak_resident_bytes());
}

snug_status command_convert(Cli *cli, snug_error *error) {
    const CliOptions *flags = &cli->options;
    if (!flags->output_path || !*flags->output_path) {
        return FAIL(error, SNUG_BAD_USAGE,
                    "name the file to write, as in 'snug convert MODEL -o new.gguf'");
    }
    if (strcmp(flags->output_path, "-") == 0) {
        return FAIL(error, SNUG_BAD_USAGE,
                    "convert does not write to standard output; name a file");
    }
    snug_convert_options options = SNUG_CONVERT_OPTIONS_INIT;
    options.type = flags->output_type;
    options.memory_bytes = flags->memory_bytes;
    options.threads = options_threads(flags);
    options.progress = cli->progress;
    snug_conversion result = SNUG_CONVERSION_INIT;
    TRY(snug_convert(flags->model, flags->output_path, &options, &result, error));

    if (result.quantized_twice) {
        cli_note(cli, "warning: the source was already quantised, so the two losses add up; "
                      "convert the original weights if you have them");
    }
    if (result.model_caveat) {
        cli_note(cli, "warning: %s", result.model_caveat);
    }
    if (result.tokenizer_caveat) {
        cli_note(cli, "warning: %s", result.tokenizer_caveat);
    }
    cli_note(cli, "wrote %.800s: %s, %s, peak memory %s", flags->output_path, result.type,
             figure_bytes(result.file_bytes).text, figure_bytes(snug_peak_resident_bytes()).text);
    if (cli->json) {
        report_conversion(cli->json, flags->output_path, &result);
    }
    return SNUG_OK;
}
