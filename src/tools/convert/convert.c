#include "tools/convert/convert.h"

#include "base/size.h"
#include "base/sized_struct.h"
#include "base/text_view.h"
#include "engine/model.h"
#include "format/gguf/gguf.h"
#include "hub/hub.h"
#include "os/limits.h"
#include "os/pages.h"
#include "sampling/sampling_settings.h"
#include "tokenizer/gguf/export.h"

#include <inttypes.h>

/* ---- The metadata ---- */

#define FILE_TYPE_KEY "general.file_type"
#define QUANTIZATION_KEY "general.quantization_version"
#define QUANTIZATION_VERSION 2

/* Whether a key describes how the source file was stored, rather than the model. */
static bool describes_storage(const char *key) {
    static const char *const prefixes[] = {FILE_TYPE_KEY, QUANTIZATION_KEY, "general.alignment",
                                           "split.", "quantize."};
    for (size_t i = 0; i < COUNT_OF(prefixes); i++) {
        if (starts_with(key, prefixes[i])) {
            return true;
        }
    }
    return false;
}

static bool is_replaced(const Value *pair, const Value *replacement) {
    return replacement && replacement->key && strcmp(pair->key, replacement->key) == 0;
}

static snug_status copy_metadata(Arena *scratch, File *file, const Value *replacement,
                                 GgufWriter *writer, snug_error *error) {
    GgufMetadata header;
    Cursor cursor = cursor_open(scratch->ledger, file, 0, GGUF_MAX_HEADER_BYTES, error);
    const snug_status status = gguf_metadata_read(scratch, &cursor, &header);
    cursor_close(&cursor);
    TRY(status);
    Value pre;
    TRY(split_infer(scratch->ledger, header.pairs, &pre, error));
    for (uint32_t i = 0; i < header.pairs->count; i++) {
        const Value *pair = &header.pairs->items[i];
        if (!describes_storage(pair->key) && !is_replaced(pair, replacement) &&
            !is_replaced(pair, &pre)) {
            gguf_writer_copy_pair(writer, file, header.starts[i],
                                  header.starts[i + 1] - header.starts[i]);
        }
    }
    if (pre.key) {
        gguf_writer_pair(writer, &pre);
    }
    return SNUG_OK;
}

/* Writes the metadata pairs that have a value, skipping any with `replacement`'s key. */
static void put_pairs(GgufWriter *writer, const Value *pairs, size_t count,
                      const Value *replacement) {
    for (const Value *pair = pairs; pair < pairs + count; pair++) {
        if (pair->kind != VALUE_NULL && !is_replaced(pair, replacement)) {
            gguf_writer_pair(writer, pair);
        }
    }
}

static snug_status translate_metadata(Arena *scratch, const Checkpoint *checkpoint,
                                      const ModelExport *model, const Value *replacement,
                                      GgufWriter *writer, const char **caveat, snug_error *error) {
    const SamplingSettings sampling = sampling_settings_read(checkpoint);
    put_pairs(writer, model->metadata->items, model->metadata->count, replacement);
    put_pairs(writer, sampling.pairs, COUNT_OF(sampling.pairs), NULL);
    Tokenizer *tokenizer;
    TRY(tokenizer_load(scratch->ledger, checkpoint, &tokenizer, error));
    const Value *keys;
    const snug_status status =
        tokenizer_export(scratch, checkpoint, tokenizer, model->vocabulary, &keys, caveat, error);
    tokenizer_free(tokenizer);
    if (status == SNUG_OK) {
        put_pairs(writer, keys->items, keys->count, replacement);
    }
    return status;
}

static void put_count(GgufWriter *writer, const char *key, uint32_t count) {
    gguf_writer_pair(writer, &(Value){.key = key, .kind = VALUE_INTEGER, .integer = count});
}

snug_status convert_write_metadata(Ledger *ledger, const Checkpoint *checkpoint,
                                   const ModelExport *model, const Mix *mix,
                                   const Value *replacement, GgufWriter *writer,
                                   const char **caveat, snug_error *error) {
    *caveat = NULL;
    Arena scratch = {.ledger = ledger};
    const snug_status status =
        checkpoint->format == FORMAT_GGUF &&
                value_get(checkpoint->settings, TRANSLATED_FROM_KEY) == NULL
            ? copy_metadata(&scratch, checkpoint->files[0], replacement, writer, error)
            : translate_metadata(&scratch, checkpoint, model, replacement, writer, caveat, error);
    arena_release(&scratch);
    os_trim_heap(); /* returns the memory that the tokenizer used */
    TRY(status);
    if (replacement) {
        gguf_writer_pair(writer, replacement);
    }
    put_count(writer, FILE_TYPE_KEY, mix->file_type);
    put_count(writer, QUANTIZATION_KEY, QUANTIZATION_VERSION);
    return SNUG_OK;
}

/* ---- The tensors ---- */

/* More scratch than this does not make converting faster. */
#define AMPLE_SCRATCH_BYTES (16 * MIB)
/* This covers the ledger's bookkeeping, and the sorting of a weight's columns. */
#define SPARE_BYTES (256 * KIB)

typedef struct Conversion {
    Ledger ledger;
    uint64_t budget; /* the process's memory budget, which includes the ledger's limit */
    uint32_t threads;
    snug_progress progress;
    const Mix *mix; /* NULL until the model is open, if the caller named no type */
    Checkpoint *checkpoint;
    ModelExport *model;
    RowConverter converter;
    GgufWriter *writer;
    uint64_t done_bytes, total_bytes;
    bool quantizes_twice; /* some quantised tensor becomes another quantised type */
} Conversion;

static ExportTensor bias_entry(const Weight *bias) {
    return (ExportTensor){
        .is_vector = true, .rows = 1, .columns = bias->format.columns, .source = *bias};
}

static uint64_t min_scratch_bytes(const Conversion *conversion) {
    const ModelExport *model = conversion->model;
    uint64_t need = 0;
    for (uint32_t i = 0; i < model->tensor_count; i++) {
        const WeightType type = mix_format(conversion->mix, model, &model->tensors[i]).type;
        for (uint32_t index = 0; index < export_matrix_count(model, &model->tensors[i]); index++) {
            const ExportTensor matrix = export_matrix(&model->tensors[i], index);
            need = size_max(need, row_converter_min_scratch(&matrix, type, conversion->threads));
        }
    }
    for (uint32_t i = 0; i < model->zero_vector_count; i++) {
        const ExportTensor entry = bias_entry(&model->zero_vectors[i]);
        need = size_max(need, row_converter_min_scratch(&entry, TYPE_F32, conversion->threads));
    }
    return need;
}

static snug_status allocate_scratch(Conversion *conversion, snug_error *error) {
    RowConverter *converter = &conversion->converter;
    Ledger *ledger = &conversion->ledger;
    *converter = (RowConverter){.ledger = ledger, .checkpoint = conversion->checkpoint};
    const uint64_t held = ledger->used + SPARE_BYTES, minimum = min_scratch_bytes(conversion);
    if (size_add(held, minimum) > ledger->limit) {
        const uint64_t need = size_add(conversion->budget - ledger->limit + held, minimum);
        return FAIL(error, SNUG_NO_FIT,
                    "converting needs %s, but the budget is %s; use --mem %" PRIu64 "M or more",
                    size_format(need).text, size_format(conversion->budget).text,
                    size_div_up(need, MIB) + 1);
    }
    TRY(pool_create(ledger, conversion->threads, &converter->pool, error));
    converter->scratch_bytes =
        size_max(minimum, size_min(AMPLE_SCRATCH_BYTES, ledger->limit - held));
    converter->scratch = ledger_alloc(ledger, converter->scratch_bytes);
    return converter->scratch ? SNUG_OK : FAIL_MEMORY(ledger, "the rows being converted", error);
}

static snug_status require_zeros(void *user, const void *rows, size_t bytes, snug_error *error) {
    const ExportTensor *entry = user;
    const float *values = rows;
    for (size_t i = 0; i < bytes / sizeof *values; i++) {
        if (values[i] != 0) {
            return FAIL(error, SNUG_BAD_MODEL,
                        "tensor %s is not all zeros, and GGUF has no such bias for this "
                        "architecture; run the checkpoint as it is",
                        entry->source.name);
        }
    }
    return SNUG_OK;
}

snug_status convert_check_dropped_biases(const RowConverter *converter, const ModelExport *model,
                                         snug_error *error) {
    for (uint32_t i = 0; i < model->zero_vector_count; i++) {
        ExportTensor entry = bias_entry(&model->zero_vectors[i]);
        TRY(row_converter_run(converter, &entry, TYPE_F32, require_zeros, &entry, error));
    }
    return SNUG_OK;
}

snug_status convert_check_source_unchanged(const Checkpoint *checkpoint, snug_error *error) {
    for (uint32_t i = 0; i < checkpoint->file_count; i++) {
        TRY(file_check_unchanged(checkpoint->files[i], error));
    }
    return SNUG_OK;
}

static snug_status write_rows(void *user, const void *rows, size_t bytes, snug_error *error) {
    Conversion *conversion = user;
    gguf_writer_bytes(conversion->writer, rows, bytes);
    TRY(conversion->writer->status);
    conversion->done_bytes += bytes;
    if (progress_report(&conversion->progress, "converting", conversion->done_bytes,
                        conversion->total_bytes, NULL) != SNUG_OK) {
        return FAIL(error, SNUG_FAILED, "cancelled; nothing was written");
    }
    return SNUG_OK;
}

static snug_status write_tensors(Conversion *conversion, snug_error *error) {
    const ModelExport *model = conversion->model;
    for (uint32_t i = 0; i < model->tensor_count; i++) {
        const ExportTensor *entry = &model->tensors[i];
        const RowFormat format = mix_format(conversion->mix, model, entry);
        gguf_writer_declare(conversion->writer, entry->name, entry->experts ? model->experts : 0,
                            entry->is_vector ? 0 : entry->rows, &format);
        conversion->total_bytes += format.bytes * entry->rows * export_matrix_count(model, entry);
        const RowFormat *from = &entry->source.format;
        const bool was_quantized = from->bytes < 2 * (uint64_t)from->columns;
        conversion->quantizes_twice |=
            was_quantized && format.type != from->type && type_find(format.type)->block_values > 1;
    }
    gguf_writer_end_header(conversion->writer);
    TRY(conversion->writer->status);
    TRY(allocate_scratch(conversion, error));
    TRY(convert_check_dropped_biases(&conversion->converter, model, error));
    for (uint32_t i = 0; i < model->tensor_count; i++) {
        const RowFormat format = mix_format(conversion->mix, model, &model->tensors[i]);
        for (uint32_t index = 0; index < export_matrix_count(model, &model->tensors[i]); index++) {
            const ExportTensor matrix = export_matrix(&model->tensors[i], index);
            TRY(row_converter_run(&conversion->converter, &matrix, format.type, write_rows,
                                  conversion, error));
        }
        gguf_writer_align(conversion->writer);
    }
    TRY(convert_check_source_unchanged(conversion->checkpoint, error));
    return gguf_writer_finish(conversion->writer);
}

/* ---- The command ---- */

/* This covers the pages of code and of the C library's heap, which no ledger counts. */
#define UNCOUNTED_BYTES (3 * MIB)
/* With more threads than this, the disk is the bottleneck. */
#define MAX_DEFAULT_THREADS 64

/* Limits the ledger to the part of the budget that the rest of the process does not hold. */
static snug_status set_limit(Conversion *conversion, snug_error *error) {
    const uint64_t overhead =
        os_resident_bytes() + UNCOUNTED_BYTES + (uint64_t)conversion->threads * POOL_STACK_BYTES;
    if (conversion->budget < overhead + MIB) {
        return FAIL(error, SNUG_NO_FIT,
                    "a budget of %s is too small to convert anything; --mem 128M suits most models",
                    size_format(conversion->budget).text);
    }
    conversion->ledger.limit = conversion->budget - overhead;
    return SNUG_OK;
}

static snug_status open_within_budget(Conversion *conversion, const Location *location,
                                      Checkpoint **checkpoint, snug_error *error) {
    /* The limit is set again because a download leaves its libraries resident. */
    const snug_status status = set_limit(conversion, error);
    if (status != SNUG_OK) {
        folder_close(location->folder);
        return status;
    }
    return model_open_checkpoint(&conversion->ledger, location, false, checkpoint, error);
}

/* Reads a remote model's headers, so that one that cannot be converted is not downloaded. */
static snug_status check_before_download(void *user, const Location *remote, snug_error *error) {
    Conversion *conversion = user;
    Checkpoint *checkpoint;
    TRY(open_within_budget(conversion, remote, &checkpoint, error));
    ModelExport *contents = NULL;
    const snug_status status =
        model_export_create(&conversion->ledger, checkpoint, &contents, error);
    model_export_free(contents);
    checkpoint_close(checkpoint);
    os_trim_heap();
    return status;
}

static snug_status open_source(Conversion *conversion, const char *name, snug_error *error) {
    Ledger *ledger = &conversion->ledger;
    const HubRequest request = {HUB_NEED_WEIGHTS, &conversion->progress, check_before_download,
                                conversion};
    Location location;
    TRY(hub_locate(ledger, name, &request, &location, error));
    TRY(open_within_budget(conversion, &location, &conversion->checkpoint, error));
    Graph *graph;
    TRY(model_describe(ledger, conversion->checkpoint, (PredictionChoice){0}, &graph, error));
    const snug_status status = unfinished_download_check(conversion->checkpoint, graph, error);
    graph_free(graph);
    TRY(status);
    return model_export_create(ledger, conversion->checkpoint, &conversion->model, error);
}

static snug_status convert(Conversion *conversion, const char *name, const char *output,
                           snug_conversion *result, snug_error *error) {
    /* The output is created first, so that a taken name is refused before any download. */
    TRY(gguf_writer_open(&conversion->ledger, output, &conversion->writer, error));
    TRY(open_source(conversion, name, error));
    const ModelExport *model = conversion->model;
    conversion->mix = conversion->mix ? conversion->mix : mix_closest(model);
    const char *tokenizer_caveat;
    TRY(convert_write_metadata(&conversion->ledger, conversion->checkpoint, model, conversion->mix,
                               NULL, conversion->writer, &tokenizer_caveat, error));
    TRY(write_tensors(conversion, error));
    sized_struct_copy(result, &(snug_conversion){.struct_size = sizeof *result,
                                                 .type = conversion->mix->name,
                                                 .file_bytes = conversion->writer->written,
                                                 .tensor_count = model->tensor_count,
                                                 .quantized_twice = conversion->quantizes_twice,
                                                 .model_caveat = model->caveat,
                                                 .tokenizer_caveat = tokenizer_caveat});
    return SNUG_OK;
}

snug_status snug_convert(const char *name, const char *output, const snug_convert_options *options,
                         snug_conversion *result, snug_error *error) {
    snug_convert_options chosen = SNUG_CONVERT_OPTIONS_INIT;
    sized_struct_copy(&chosen, options);
    if (!name || !output || !output[0]) {
        return FAIL(error, SNUG_BAD_USAGE, "converting needs a model and the path of a new file");
    }
    Conversion conversion = {.progress = chosen.progress};
    TRY(mix_find(chosen.type, &conversion.mix, error));
    conversion.threads =
        (uint32_t)(chosen.threads ? size_min(chosen.threads, POOL_MAX_THREADS)
                                  : size_min(os_usable_threads(""), MAX_DEFAULT_THREADS));
    conversion.budget = size_min(chosen.memory_bytes ? chosen.memory_bytes : SIZE_HUGE,
                                 os_read_memory_limits("").available_bytes);
    ledger_init(&conversion.ledger, 0);
    TRY(set_limit(&conversion, error));
    const snug_status status = convert(&conversion, name, output, result, error);
    ledger_free(conversion.converter.scratch);
    pool_destroy(conversion.converter.pool);
    model_export_free(conversion.model);
    checkpoint_close(conversion.checkpoint);
    gguf_writer_close(conversion.writer);
    return status;
}
