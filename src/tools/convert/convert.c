#include "tools/convert/convert.h"

#include "base/size.h"
#include "os/pages.h"
#include "tools/convert/header.h"

#include <inttypes.h>

/* Larger batches are no faster. */
#define AMPLE_SPACE (16 * MIB)
/* For the ledger's bookkeeping, and for sorting a weight's columns. */
#define SPARE_BYTES (256 * KIB)

typedef struct Conversion {
    const ModelExport *model;
    const Mix *mix;
    const ConvertRequest *request;
    Recoder recoder;
    GgufWriter *writer;
    uint64_t done_bytes, total_bytes;
} Conversion;

static ExportTensor zero_vector_entry(const Weight *bias, RowFormat *format) {
    row_format_make(TYPE_F32, bias->format.columns, 0, format);
    return (ExportTensor){
        .is_vector = true, .rows = 1, .columns = bias->format.columns, .source = *bias};
}

static uint64_t least_space(const Conversion *conversion) {
    const ModelExport *model = conversion->model;
    uint64_t need = 0;
    for (uint32_t i = 0; i < model->tensor_count; i++) {
        const RowFormat format = mix_format(conversion->mix, model, &model->tensors[i]);
        for (uint32_t index = 0; index < export_matrix_count(model, &model->tensors[i]); index++) {
            const ExportTensor matrix = export_matrix(&model->tensors[i], index);
            need = size_max(need, recoder_need(&matrix, &format, conversion->request->threads));
        }
    }
    for (uint32_t i = 0; i < model->zero_vector_count; i++) {
        RowFormat format;
        const ExportTensor entry = zero_vector_entry(&model->zero_vectors[i], &format);
        need = size_max(need, recoder_need(&entry, &format, conversion->request->threads));
    }
    return need;
}

static snug_status prepare(Conversion *conversion, snug_error *error) {
    Recoder *recoder = &conversion->recoder;
    Ledger *ledger = recoder->ledger;
    const uint64_t overhead = conversion->request->overhead_bytes;
    const uint64_t held = ledger->used + SPARE_BYTES, least = least_space(conversion);
    if (size_add(held, least) > ledger->limit) {
        const uint64_t need = size_add(overhead + held, least);
        return FAIL(error, SNUG_NO_FIT,
                    "converting needs %s, but the budget is %s; use --mem %" PRIu64 "M or more",
                    size_format(need).text, size_format(overhead + ledger->limit).text,
                    size_div_up(need, MIB) + 1);
    }
    TRY(pool_create(ledger, conversion->request->threads, &recoder->pool, error));
    recoder->space_bytes = size_max(least, size_min(AMPLE_SPACE, ledger->limit - held));
    recoder->space = ledger_alloc(ledger, recoder->space_bytes);
    return recoder->space ? SNUG_OK : FAIL_MEMORY(ledger, "the rows being converted", error);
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

snug_status convert_check_dropped_biases(const Recoder *recoder, const ModelExport *model,
                                         snug_error *error) {
    for (uint32_t i = 0; i < model->zero_vector_count; i++) {
        RowFormat format;
        ExportTensor entry = zero_vector_entry(&model->zero_vectors[i], &format);
        TRY(recoder_run(recoder, &entry, &format, require_zeros, &entry, error));
    }
    return SNUG_OK;
}

static snug_status write_rows(void *user, const void *rows, size_t bytes, snug_error *error) {
    Conversion *conversion = user;
    const snug_progress *progress = &conversion->request->progress;
    gguf_writer_bytes(conversion->writer, rows, bytes);
    TRY(conversion->writer->status);
    conversion->done_bytes += bytes;
    if (progress->report && !progress->report(progress->user, "converting", conversion->done_bytes,
                                              conversion->total_bytes)) {
        return FAIL(error, SNUG_FAILED, "cancelled; nothing was written");
    }
    return SNUG_OK;
}

static snug_status write_tensors(Conversion *conversion, snug_error *error) {
    const ModelExport *model = conversion->model;
    for (uint32_t i = 0; i < model->tensor_count; i++) {
        const ExportTensor *entry = &model->tensors[i];
        conversion->total_bytes += mix_format(conversion->mix, model, entry).bytes * entry->rows *
                                   export_matrix_count(model, entry);
    }
    TRY(prepare(conversion, error));
    TRY(convert_check_dropped_biases(&conversion->recoder, model, error));
    for (uint32_t i = 0; i < model->tensor_count; i++) {
        const RowFormat format = mix_format(conversion->mix, model, &model->tensors[i]);
        for (uint32_t index = 0; index < export_matrix_count(model, &model->tensors[i]); index++) {
            const ExportTensor matrix = export_matrix(&model->tensors[i], index);
            TRY(recoder_run(&conversion->recoder, &matrix, &format, write_rows, conversion, error));
        }
        gguf_writer_align(conversion->writer);
    }
    const Checkpoint *checkpoint = conversion->recoder.checkpoint;
    for (uint32_t i = 0; i < checkpoint->file_count; i++) {
        TRY(file_check_unchanged(checkpoint->files[i], error));
    }
    return gguf_writer_finish(conversion->writer);
}

static bool quantizes_twice(const Conversion *conversion) {
    for (uint32_t i = 0; i < conversion->model->tensor_count; i++) {
        const ExportTensor *entry = &conversion->model->tensors[i];
        const RowFormat *from = &entry->source.format;
        const WeightType to = mix_format(conversion->mix, conversion->model, entry).type;
        const bool was_quantized = from->bytes < 2 * (uint64_t)from->columns;
        if (was_quantized && to != from->type && type_find(to)->block_values > 1) {
            return true;
        }
    }
    return false;
}

snug_status convert_checkpoint(Ledger *ledger, const Checkpoint *checkpoint,
                               const ConvertRequest *request, GgufWriter *writer,
                               snug_conversion *result, snug_error *error) {
    ModelExport *model;
    TRY(model_export_create(ledger, checkpoint, &model, error));
    Conversion conversion = {.model = model,
                             .mix = request->mix ? request->mix : mix_closest(model),
                             .request = request,
                             .recoder = {.ledger = ledger, .checkpoint = checkpoint},
                             .writer = writer};
    const char *tokenizer_caveat;
    snug_status status =
        header_write(ledger, checkpoint, model, conversion.mix, writer, &tokenizer_caveat, error);
    os_trim_heap(); /* the tokenizer has come and gone */
    if (status == SNUG_OK) {
        status = write_tensors(&conversion, error);
    }
    *result = (snug_conversion){.type = conversion.mix->name,
                                .file_bytes = writer->written,
                                .tensor_count = model->tensor_count,
                                .quantized_twice = quantizes_twice(&conversion),
                                .model_caveat = model->caveat,
                                .tokenizer_caveat = tokenizer_caveat};
    ledger_free(conversion.recoder.space);
    pool_destroy(conversion.recoder.pool);
    model_export_free(model);
    return status;
}
