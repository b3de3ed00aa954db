#include "tools/convert/convert.h"

#include "base/size.h"
#include "tools/convert/header.h"
#include "os/pages.h"

#include <inttypes.h>

/* Larger batches are no faster. */
#define AMPLE_SPACE (16 * MIB)
/* For the ledger's bookkeeping, and for sorting a weight's columns. */
#define SPARE_BYTES (256 * KIB)

typedef struct conversion {
    const model_export *model;
    const mix *recipe;
    const convert_request *request;
    recoder tools;
    gguf_writer *out;
    uint64_t done_bytes, total_bytes;
} conversion;

static export_tensor zero_vector_entry(const weight *bias, row_format *format) {
    row_format_make(TYPE_F32, bias->format.columns, 0, format);
    return (export_tensor){
        .is_vector = true, .rows = 1, .columns = bias->format.columns, .source = *bias};
}

static uint64_t least_space(const conversion *job) {
    const model_export *model = job->model;
    uint64_t need = 0;
    for (uint32_t i = 0; i < model->tensor_count; i++) {
        const row_format format = mix_format(job->recipe, model, &model->tensors[i]);
        for (uint32_t index = 0; index < export_matrix_count(model, &model->tensors[i]); index++) {
            const export_tensor matrix = export_matrix(&model->tensors[i], index);
            need = size_max(need, recoder_need(&matrix, &format, job->request->threads));
        }
    }
    for (uint32_t i = 0; i < model->zero_vector_count; i++) {
        row_format format;
        const export_tensor entry = zero_vector_entry(&model->zero_vectors[i], &format);
        need = size_max(need, recoder_need(&entry, &format, job->request->threads));
    }
    return need;
}

static snug_status prepare(conversion *job, snug_error *error) {
    recoder *tools = &job->tools;
    ledger *book = tools->book;
    const uint64_t overhead = job->request->overhead_bytes;
    const uint64_t held = book->used + SPARE_BYTES, least = least_space(job);
    if (size_add(held, least) > book->limit) {
        const uint64_t need = size_add(overhead + held, least);
        return FAIL(error, SNUG_NO_FIT,
                    "converting needs %s, but the budget is %s; use --mem %" PRIu64 "M or more",
                    size_format(need).text, size_format(overhead + book->limit).text,
                    size_div_up(need, MIB) + 1);
    }
    TRY(pool_create(book, job->request->threads, &tools->workers, error));
    tools->space_bytes = size_max(least, size_min(AMPLE_SPACE, book->limit - held));
    tools->space = ledger_alloc(book, tools->space_bytes);
    return tools->space ? SNUG_OK : FAIL_MEMORY(book, "the rows being converted", error);
}

static snug_status require_zeros(void *user, const void *rows, size_t bytes, snug_error *error) {
    const export_tensor *entry = user;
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

snug_status convert_check_dropped_biases(const recoder *tools, const model_export *model,
                                         snug_error *error) {
    for (uint32_t i = 0; i < model->zero_vector_count; i++) {
        row_format format;
        export_tensor entry = zero_vector_entry(&model->zero_vectors[i], &format);
        TRY(recoder_run(tools, &entry, &format, require_zeros, &entry, error));
    }
    return SNUG_OK;
}

static snug_status write_rows(void *user, const void *rows, size_t bytes, snug_error *error) {
    conversion *job = user;
    const snug_progress *progress = &job->request->progress;
    gguf_writer_bytes(job->out, rows, bytes);
    TRY(job->out->status);
    job->done_bytes += bytes;
    if (progress->report &&
        !progress->report(progress->user, "converting", job->done_bytes, job->total_bytes)) {
        return FAIL(error, SNUG_FAILED, "cancelled; nothing was written");
    }
    return SNUG_OK;
}

static snug_status write_tensors(conversion *job, snug_error *error) {
    const model_export *model = job->model;
    for (uint32_t i = 0; i < model->tensor_count; i++) {
        const export_tensor *entry = &model->tensors[i];
        job->total_bytes += mix_format(job->recipe, model, entry).bytes * entry->rows *
                            export_matrix_count(model, entry);
    }
    TRY(prepare(job, error));
    TRY(convert_check_dropped_biases(&job->tools, model, error));
    for (uint32_t i = 0; i < model->tensor_count; i++) {
        const row_format format = mix_format(job->recipe, model, &model->tensors[i]);
        for (uint32_t index = 0; index < export_matrix_count(model, &model->tensors[i]); index++) {
            const export_tensor matrix = export_matrix(&model->tensors[i], index);
            TRY(recoder_run(&job->tools, &matrix, &format, write_rows, job, error));
        }
        gguf_writer_align(job->out);
    }
    const checkpoint *source = job->tools.source;
    for (uint32_t i = 0; i < source->file_count; i++) {
        TRY(file_check_unchanged(source->files[i], error));
    }
    return gguf_writer_finish(job->out);
}

static bool quantizes_twice(const conversion *job) {
    for (uint32_t i = 0; i < job->model->tensor_count; i++) {
        const export_tensor *entry = &job->model->tensors[i];
        const row_format *from = &entry->source.format;
        const weight_type to = mix_format(job->recipe, job->model, entry).type;
        const bool was_quantized = from->bytes < 2 * (uint64_t)from->columns;
        if (was_quantized && to != from->type && type_find(to)->block_values > 1) {
            return true;
        }
    }
    return false;
}

snug_status convert_checkpoint(ledger *book, const checkpoint *source,
                               const convert_request *request, gguf_writer *out,
                               snug_conversion *result, snug_error *error) {
    model_export *model;
    TRY(model_export_create(book, source, &model, error));
    conversion job = {.model = model,
                      .recipe = request->recipe ? request->recipe : mix_closest(model),
                      .request = request,
                      .tools = {.book = book, .source = source},
                      .out = out};
    const char *tokenizer_caveat;
    snug_status status =
        header_write(book, source, model, job.recipe, out, &tokenizer_caveat, error);
    os_trim_heap(); /* the tokenizer has come and gone */
    if (status == SNUG_OK) {
        status = write_tensors(&job, error);
    }
    *result = (snug_conversion){.type = job.recipe->name,
                                .file_bytes = out->written,
                                .tensor_count = model->tensor_count,
                                .quantized_twice = quantizes_twice(&job),
                                .model_caveat = model->caveat,
                                .tokenizer_caveat = tokenizer_caveat};
    ledger_free(job.tools.space);
    pool_destroy(job.tools.workers);
    model_export_free(model);
    return status;
}
