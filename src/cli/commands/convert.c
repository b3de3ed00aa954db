/* snug convert: writes a checkpoint as a GGUF file. */
#include "cli/commands/commands.h"
#include "cli/output/report.h"

#include <string.h>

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
    report_written(cli, flags->output_path, result.type, result.file_bytes);
    if (cli->json) {
        json_write_count(cli->json, "tensor_count", result.tensor_count);
        json_write_bool(cli->json, "quantized_twice", result.quantized_twice);
        json_write_string(cli->json, "model_caveat", result.model_caveat);
        json_write_string(cli->json, "tokenizer_caveat", result.tokenizer_caveat);
        json_write_count(cli->json, "measured_peak_bytes", snug_peak_resident_bytes());
    }
    return SNUG_OK;
}
