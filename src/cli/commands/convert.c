/* snug convert */
#include <string.h>

#include "cli/cli.h"
#include "cli/terminal/figure.h"

static void report_conversion(Report *report, const char *path, const snug_conversion *made) {
    report_string(report, "path", path);
    report_string(report, "type", made->type);
    report_count(report, "file_bytes", made->file_bytes);
    report_count(report, "tensor_count", made->tensor_count);
    report_bool(report, "quantized_twice", made->quantized_twice);
    report_string(report, "model_caveat", made->model_caveat);
    report_string(report, "tokenizer_caveat", made->tokenizer_caveat);
    report_count(report, "measured_peak_bytes", snug_peak_resident_bytes());
}

snug_status command_convert(Cli *cli) {
    const CliOptions *flags = &cli->options;
    if (!flags->output_path || !*flags->output_path) {
        return CLI_FAIL(&cli->error, SNUG_BAD_USAGE,
                        "name the file to write, as in 'snug convert MODEL -o new.gguf'");
    }
    if (strcmp(flags->output_path, "-") == 0) {
        return CLI_FAIL(&cli->error, SNUG_BAD_USAGE,
                        "convert does not write to standard output; name a file");
    }
    snug_convert_options options = SNUG_CONVERT_OPTIONS_INIT;
    options.type = flags->output_type;
    options.memory_bytes = flags->memory_bytes;
    options.threads = flags->threads > 0 ? (uint32_t)flags->threads : 0;
    options.progress = progress_hook(&cli->bar);
    snug_conversion made = SNUG_CONVERSION_INIT;
    TRY(snug_convert(flags->model, flags->output_path, &options, &made, &cli->error));

    if (made.quantized_twice) {
        cli_note(cli, "warning: the source was already quantised, so the two losses add up; "
                      "convert the original weights if you have them");
    }
    if (made.model_caveat) {
        cli_note(cli, "warning: %s", made.model_caveat);
    }
    if (made.tokenizer_caveat) {
        cli_note(cli, "warning: %s", made.tokenizer_caveat);
    }
    cli_note(cli, "wrote %.800s: %s, %s, peak memory %s", flags->output_path, made.type,
             figure_bytes(made.file_bytes).text, figure_bytes(snug_peak_resident_bytes()).text);
    if (cli->report) {
        report_conversion(cli->report, flags->output_path, &made);
    }
    return SNUG_OK;
}
