#include "tools/sparsify/powerinfer_file.h"

#include "base/progress.h"
#include "base/size.h"
#include "os/pages.h"
#include "quant/quantize.h"
#include "tools/convert/convert.h"
#include "tools/convert/header.h"
#include "tools/convert/recoder.h"

#include <stdio.h>
#include <string.h>

#define AMPLE_READING_BYTES (4 * MIB)
/* For sorting a weight's columns, and for the ledger's bookkeeping. */
#define SPARE_BYTES (512 * KIB)
/* The most times that a matrix is read to be turned. */
#define MOST_PASSES 16
/* PowerInfer assumes these. */
#define OPT_CONTEXT 2048
#define OPT_EXTRA_POSITIONS 2
#define POWERINFER_LEAST_NEURONS 1001

/* ---- The file's tensors ---- */

typedef struct FileTensor {
    char name[96];
    ExportTensor from;
    bool turned;
    uint32_t rows; /* 0 for a vector */
    RowFormat format;
} FileTensor;

/* Only in OPT does PowerInfer take the token table for the head. */
static bool repeats_table(const DenseModel *model) {
    return model->contents->tied && !subject_is(model, "opt");
}

static uint32_t tensor_count(const DenseModel *model) {
    return model->contents->tensor_count + repeats_table(model);
}

static FileTensor tensor_at(const DenseModel *model, uint32_t index) {
    const ModelExport *contents = model->contents;
    const bool is_repeat = index == contents->tensor_count;
    FileTensor made = {.from = is_repeat ? *subject_tensor(model, ROLE_TOKEN_TABLE, 0, false)
                                         : contents->tensors[index]};
    ExportTensor stored = made.from;
    if (stored.role == ROLE_DOWN) {
        snprintf(made.name, sizeof made.name, "blk.%u.ffn_down_t.%s", stored.layer,
                 stored.is_vector ? "bias" : "weight");
        made.turned = !stored.is_vector;
    } else {
        snprintf(made.name, sizeof made.name, "%s", is_repeat ? "output.weight" : stored.name);
    }
    made.rows = made.turned ? stored.columns : stored.is_vector ? 0 : stored.rows;
    stored.columns = made.turned ? stored.rows : stored.columns;
    made.format = mix_format(model->mix, contents, &stored);
    return made;
}

static const char *find_caveat(const DenseModel *model) {
    const bool is_opt = subject_is(model, "opt");
    if (model->neurons < POWERINFER_LEAST_NEURONS) {
        return "PowerInfer itself gives wrong answers for an FFN of 1000 neurons or fewer";
    }
    if (is_opt && (model->context != OPT_CONTEXT || !model->contents->tied)) {
        return "PowerInfer itself loads an OPT only with 2048 positions and a tied head";
    }
    if (subject_tensor(model, ROLE_ROPE_DIVISORS, 0, false) ||
        subject_tensor(model, ROLE_ROPE_LONG_DIVISORS, 0, false)) {
        return "PowerInfer itself does not load a model with this RoPE scaling";
    }
    const ExportTensor *mixing = subject_tensor(model, ROLE_ATTENTION_OUTPUT, 0, false);
    if (mixing && mixing->columns != model->width) {
        return "PowerInfer itself does not load a model whose heads do not add up to its width";
    }
    if (!is_opt &&
        (model->layers[0].deciding_bias || subject_tensor(model, ROLE_ATTENTION_OUTPUT, 0, true))) {
        return "PowerInfer itself does not load a Llama with biases";
    }
    if (value_get(model->contents->metadata, "llama.attention.sliding_window")) {
        return "PowerInfer itself ignores this model's sliding window";
    }
    return NULL;
}

static void declare_tensors(const DenseModel *model, GgufWriter *writer) {
    for (uint32_t i = 0; i < tensor_count(model); i++) {
        const FileTensor entry = tensor_at(model, i);
        gguf_writer_declare(writer, entry.name, 0, entry.rows, &entry.format);
    }
    for (uint32_t layer = 0; layer < model->layer_count; layer++) {
        char name[64];
        snprintf(name, sizeof name, "blk.%u.fc1.weight", layer);
        gguf_writer_declare(writer, name, 0, model->rank, &model->reduce);
        snprintf(name, sizeof name, "blk.%u.fc2.weight", layer);
        gguf_writer_declare(writer, name, 0, model->neurons, &model->expand);
    }
}

snug_status powerinfer_file_start(Ledger *ledger, PowerinferFile *target, snug_error *error) {
    const DenseModel *model = target->model;
    GgufWriter *writer = target->writer;
    const Value positions = {.key = "opt.context_length",
                             .kind = VALUE_INTEGER,
                             .integer = model->context + OPT_EXTRA_POSITIONS};
    const char *tokenizer_caveat;
    TRY(header_write_metadata(ledger, model->checkpoint, model->contents, model->mix,
                              subject_is(model, "opt") ? &positions : NULL, writer,
                              &tokenizer_caveat, error));
    os_trim_heap(); /* the tokenizer has come and gone */
    gguf_writer_pair(writer, &(Value){.key = "powerinfer.sparse_threshold", .kind = VALUE_REAL});
    target->threshold_offset = writer->written + writer->waiting - sizeof(float);
    declare_tensors(model, writer);
    gguf_writer_end_header(writer);
    target->file_bytes = writer->written + writer->data_bytes;
    gguf_writer_overwrite(writer, 0, "PWRI", 4);
    gguf_writer_overwrite(writer, target->file_bytes - 1, "", 1);
    const char *caveat = find_caveat(model);
    target->caveat = caveat ? caveat : tokenizer_caveat;
    return writer->status;
}

snug_status powerinfer_file_set_threshold(const PowerinferFile *target, float threshold) {
    gguf_writer_overwrite(target->writer, target->threshold_offset, &threshold, sizeof threshold);
    return target->writer->status;
}

/* ---- Their bytes ---- */

typedef struct Filling {
    const PowerinferFile *target;
    const snug_progress *progress;
    Recoder recoder;
    uint8_t *stored; /* a predictor, or one turned row */
    Matrix slab;     /* some neurons of a matrix that is being turned */
    uint32_t first_neuron, next_column;
} Filling;

static RowFormat read_format(const FileTensor *entry) {
    RowFormat format = entry->format;
    if (entry->turned) {
        row_format_make(TYPE_F32, entry->from.columns, 0, &format);
    }
    return format;
}

static Filling lay_out(Carving *block, const DenseModel *model, uint32_t threads,
                       uint32_t slab_rows) {
    Filling job = {
        .recoder = {.checkpoint = model->checkpoint, .space_bytes = AMPLE_READING_BYTES}};
    for (uint32_t i = 0; i < tensor_count(model); i++) {
        const FileTensor entry = tensor_at(model, i);
        const RowFormat format = read_format(&entry);
        job.recoder.space_bytes =
            size_max(job.recoder.space_bytes, recoder_need(&entry.from, &format, threads));
    }
    job.recoder.space = carve(block, job.recoder.space_bytes);
    job.stored = carve(block, subject_predictor_bytes(model));
    job.slab = carve_matrix(block, slab_rows, model->width);
    return job;
}

static uint64_t block_bytes(const DenseModel *model, uint32_t threads, uint32_t passes) {
    Carving block = {0};
    lay_out(&block, model, threads, (uint32_t)size_div_up(model->neurons, passes));
    return block.bytes;
}

uint64_t powerinfer_file_least_bytes(const DenseModel *model, uint32_t threads) {
    return block_bytes(model, threads, MOST_PASSES) + SPARE_BYTES;
}

static snug_status write_rows(void *user, const void *rows, size_t bytes, snug_error *error) {
    const Filling *job = user;
    GgufWriter *writer = job->target->writer;
    gguf_writer_bytes(writer, rows, bytes);
    TRY(writer->status);
    return progress_report(job->progress, "writing", writer->written, job->target->file_bytes,
                           error);
}

static snug_status take_columns(void *user, const void *rows, size_t bytes, snug_error *error) {
    (void)error;
    Filling *job = user;
    const uint64_t neurons = job->target->model->neurons;
    const uint32_t count = (uint32_t)(bytes / sizeof(float) / neurons);
    const uint64_t end = size_min(job->slab.rows, neurons - job->first_neuron);
    for (uint32_t i = 0; i < end; i++) {
        const float *from = (const float *)rows + job->first_neuron + i;
        float *to = matrix_row(job->slab, i) + job->next_column;
        for (uint32_t row = 0; row < count; row++) {
            to[row] = from[row * neurons];
        }
    }
    job->next_column += count;
    return SNUG_OK;
}

static bool store_row(const RowFormat *format, const float *values, uint8_t *out) {
    return fits_f16(values, format->columns) && row_quantize(format, values, out);
}

static snug_status write_turned(Filling *job, const FileTensor *entry, snug_error *error) {
    const RowFormat format = read_format(entry);
    for (uint32_t neuron = 0; neuron < entry->rows; neuron++) {
        if (neuron % job->slab.rows == 0) {
            job->first_neuron = neuron;
            job->next_column = 0;
            TRY(recoder_run(&job->recoder, &entry->from, &format, take_columns, job, error));
        }
        if (!store_row(&entry->format, matrix_row(job->slab, neuron - job->first_neuron),
                       job->stored)) {
            return FAIL(error, SNUG_BAD_MODEL,
                        "tensor %s has a value that is not finite or is too large for a PowerInfer "
                        "file; if the checkpoint is damaged, download it again",
                        entry->from.source.name);
        }
        TRY(write_rows(job, job->stored, entry->format.bytes, error));
    }
    return SNUG_OK;
}

static snug_status write_tensors(Filling *job, const Spool *spool, snug_error *error) {
    const DenseModel *model = job->target->model;
    GgufWriter *writer = job->target->writer;
    TRY(convert_check_dropped_biases(&job->recoder, model->contents, error));
    for (uint32_t i = 0; i < tensor_count(model); i++) {
        const FileTensor entry = tensor_at(model, i);
        TRY(entry.turned
                ? write_turned(job, &entry, error)
                : recoder_run(&job->recoder, &entry.from, &entry.format, write_rows, job, error));
        gguf_writer_align(writer);
    }
    const uint64_t reduce_bytes = model->rank * model->reduce.bytes;
    for (uint32_t layer = 0; layer < model->layer_count; layer++) {
        TRY(spool_get_predictor(spool, layer, job->stored, error));
        TRY(write_rows(job, job->stored, reduce_bytes, error));
        gguf_writer_align(writer);
        TRY(write_rows(job, job->stored + reduce_bytes, model->neurons * model->expand.bytes,
                       error));
        gguf_writer_align(writer);
    }
    for (uint32_t i = 0; i < model->checkpoint->file_count; i++) {
        TRY(file_check_unchanged(model->checkpoint->files[i], error));
    }
    return SNUG_OK;
}

snug_status powerinfer_file_fill(Ledger *ledger, Pool *pool, const PowerinferFile *target,
                                 const Spool *spool, const snug_progress *progress,
                                 snug_error *error) {
    const DenseModel *model = target->model;
    const uint32_t threads = pool_threads(pool);
    uint32_t passes = 1;
    while (passes < MOST_PASSES &&
           ledger->used + block_bytes(model, threads, passes) + SPARE_BYTES > ledger->limit) {
        passes++;
    }
    Carving block = {.base = ledger_alloc(ledger, block_bytes(model, threads, passes))};
    if (!block.base) {
        return FAIL_MEMORY(ledger, "the rows being written", error);
    }
    Filling job = lay_out(&block, model, threads, (uint32_t)size_div_up(model->neurons, passes));
    job.target = target;
    job.progress = progress;
    job.recoder.ledger = ledger;
    job.recoder.pool = pool;
    const snug_status status = write_tensors(&job, spool, error);
    ledger_free(block.base);
    return status;
}
