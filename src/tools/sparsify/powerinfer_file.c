#include "tools/sparsify/powerinfer_file.h"

#include "base/error.h"
#include "base/size.h"
#include "format/diagnosis.h"
#include "quant/types.h"
#include "tools/convert/convert.h"

#include <stdio.h>
#include <string.h>

#define AMPLE_READING_BYTES (4 * MIB)
/* This covers the ledger's bookkeeping, and the sorting of a weight's columns. */
#define SPARE_BYTES (512 * KIB)
/* A down matrix is transposed in at most this many slabs, and is read once for each slab. */
#define MAX_PASSES 16
/* PowerInfer itself assumes this shape of OPT's position table, and this least FFN size. */
#define OPT_CONTEXT 2048
#define OPT_EXTRA_POSITIONS 2
#define POWERINFER_MIN_NEURONS 1001

/* ---- The file's tensors ---- */

typedef struct FileTensor {
    char name[96];
    ExportTensor from;
    bool transposed;
    uint32_t rows; /* 0 for a vector */
    RowFormat format;
} FileTensor;

/* PowerInfer ties the output matrix to the embedding table only in OPT. Other models get a copy. */
static bool repeats_table(const DenseModel *model) {
    return model->contents->tied && !export_is_architecture(model->contents, "opt");
}

static uint32_t tensor_count(const DenseModel *model) {
    return model->contents->tensor_count + repeats_table(model);
}

static FileTensor tensor_at(const DenseModel *model, uint32_t index) {
    const ModelExport *contents = model->contents;
    const bool is_repeat = index == contents->tensor_count;
    FileTensor tensor = {.from = is_repeat ? *dense_model_tensor(model, ROLE_TOKEN_TABLE, 0, false)
                                           : contents->tensors[index]};
    ExportTensor stored = tensor.from;
    if (stored.role == ROLE_DOWN) {
        snprintf(tensor.name, sizeof tensor.name, "blk.%u.ffn_down_t.%s", stored.layer,
                 stored.is_vector ? "bias" : "weight");
        tensor.transposed = !stored.is_vector;
    } else {
        snprintf(tensor.name, sizeof tensor.name, "%s", is_repeat ? "output.weight" : stored.name);
    }
    tensor.rows = tensor.transposed ? stored.columns : stored.is_vector ? 0 : stored.rows;
    stored.columns = tensor.transposed ? stored.rows : stored.columns;
    tensor.format = mix_format(model->mix, contents, &stored);
    return tensor;
}

static const char *find_caveat(const DenseModel *model) {
    const bool is_opt = export_is_architecture(model->contents, "opt");
    if (model->neurons < POWERINFER_MIN_NEURONS) {
        return "PowerInfer itself gives wrong answers for an FFN of 1000 neurons or fewer";
    }
    if (is_opt && (model->context != OPT_CONTEXT || !model->contents->tied)) {
        return "PowerInfer itself loads an OPT only with 2048 positions and a tied head";
    }
    if (dense_model_tensor(model, ROLE_ROPE_DIVISORS, 0, false) ||
        dense_model_tensor(model, ROLE_ROPE_LONG_DIVISORS, 0, false)) {
        return "PowerInfer itself does not load a model with this RoPE scaling";
    }
    const ExportTensor *attention_output =
        dense_model_tensor(model, ROLE_ATTENTION_OUTPUT, 0, false);
    if (attention_output && attention_output->columns != model->width) {
        return "PowerInfer itself does not load a model whose heads do not add up to its width";
    }
    if (!is_opt &&
        (model->layers[0].gate_bias || dense_model_tensor(model, ROLE_ATTENTION_OUTPUT, 0, true))) {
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

snug_status powerinfer_file_start(Ledger *ledger, PowerinferFile *file, snug_error *error) {
    const DenseModel *model = file->model;
    GgufWriter *writer = file->writer;
    const Value positions = {.key = "opt.context_length",
                             .kind = VALUE_INTEGER,
                             .integer = model->context + OPT_EXTRA_POSITIONS};
    const char *tokenizer_caveat;
    TRY(convert_write_metadata(ledger, model->checkpoint, model->contents, model->mix,
                               export_is_architecture(model->contents, "opt") ? &positions : NULL,
                               writer, &tokenizer_caveat, error));
    gguf_writer_pair(writer, &(Value){.key = "powerinfer.sparse_threshold", .kind = VALUE_REAL});
    file->threshold_offset = writer->written + writer->buffered - sizeof(float);
    declare_tensors(model, writer);
    gguf_writer_end_header(writer);
    file->file_bytes = writer->written + writer->data_bytes;
    gguf_writer_overwrite(writer, 0, POWERINFER_MAGIC, 4);
    gguf_writer_overwrite(writer, file->file_bytes - 1, "", 1);
    const char *caveat = find_caveat(model);
    file->caveat = caveat ? caveat : tokenizer_caveat;
    return writer->status;
}

/* ---- The tensors' data ---- */

typedef struct TensorOutput {
    const PowerinferFile *file;
    const snug_progress *progress;
    RowConverter converter;
    uint8_t *stored; /* a predictor, or one row of a transposed matrix */
    Matrix slab;     /* some rows of the transposed matrix */
    uint32_t first_neuron, next_column;
} TensorOutput;

static TensorOutput lay_out(Bump *bump, const DenseModel *model, uint32_t threads,
                            uint32_t passes) {
    TensorOutput output = {
        .converter = {.checkpoint = model->checkpoint, .scratch_bytes = AMPLE_READING_BYTES}};
    for (uint32_t i = 0; i < tensor_count(model); i++) {
        const FileTensor entry = tensor_at(model, i);
        const WeightType type = entry.transposed ? TYPE_F32 : entry.format.type;
        const uint64_t need = row_converter_min_scratch(&entry.from, type, threads);
        output.converter.scratch_bytes = size_max(output.converter.scratch_bytes, need);
    }
    output.converter.scratch = bump_alloc(bump, output.converter.scratch_bytes);
    output.stored = bump_alloc(bump, predictor_bytes(model));
    output.slab = bump_matrix(bump, (uint32_t)size_div_up(model->neurons, passes), model->width);
    return output;
}

static uint64_t block_bytes(const DenseModel *model, uint32_t threads, uint32_t passes) {
    Bump bump = {0};
    lay_out(&bump, model, threads, passes);
    return bump.bytes;
}

uint64_t powerinfer_file_min_bytes(const DenseModel *model, uint32_t threads) {
    return block_bytes(model, threads, MAX_PASSES) + SPARE_BYTES;
}

static snug_status write_rows(void *user, const void *rows, size_t bytes, snug_error *error) {
    const TensorOutput *output = user;
    GgufWriter *writer = output->file->writer;
    gguf_writer_bytes(writer, rows, bytes);
    TRY(writer->status);
    return progress_report(output->progress, "writing", writer->written, output->file->file_bytes,
                           error);
}

static snug_status take_columns(void *user, const void *rows, size_t bytes, snug_error *error) {
    (void)error;
    TensorOutput *output = user;
    const uint64_t neurons = output->file->model->neurons;
    const uint32_t count = (uint32_t)(bytes / sizeof(float) / neurons);
    const uint64_t end = size_min(output->slab.rows, neurons - output->first_neuron);
    for (uint32_t i = 0; i < end; i++) {
        const float *from = (const float *)rows + output->first_neuron + i;
        float *to = matrix_row(output->slab, i) + output->next_column;
        for (uint32_t row = 0; row < count; row++) {
            to[row] = from[row * neurons];
        }
    }
    output->next_column += count;
    return SNUG_OK;
}

static snug_status write_transposed(TensorOutput *output, const FileTensor *entry,
                                    snug_error *error) {
    for (uint32_t neuron = 0; neuron < entry->rows; neuron++) {
        if (neuron % output->slab.rows == 0) {
            output->first_neuron = neuron;
            output->next_column = 0;
            TRY(row_converter_run(&output->converter, &entry->from, TYPE_F32, take_columns, output,
                                  error));
        }
        const float *row = matrix_row(output->slab, neuron - output->first_neuron);
        if (!fits_f16(row, entry->format.columns) ||
            !row_quantize(&entry->format, row, output->stored)) {
            return FAIL(error, SNUG_BAD_MODEL,
                        "tensor %s has a value that is not finite or is too large for a PowerInfer "
                        "file; if the checkpoint is damaged, download it again",
                        entry->from.source.name);
        }
        TRY(write_rows(output, output->stored, entry->format.bytes, error));
    }
    return SNUG_OK;
}

static snug_status write_tensors(TensorOutput *output, const SampleStore *store,
                                 snug_error *error) {
    const DenseModel *model = output->file->model;
    GgufWriter *writer = output->file->writer;
    TRY(convert_check_dropped_biases(&output->converter, model->contents, error));
    for (uint32_t i = 0; i < tensor_count(model); i++) {
        const FileTensor entry = tensor_at(model, i);
        TRY(entry.transposed ? write_transposed(output, &entry, error)
                             : row_converter_run(&output->converter, &entry.from, entry.format.type,
                                                 write_rows, output, error));
        gguf_writer_align(writer);
    }
    const uint64_t reduce_bytes = model->rank * model->reduce.bytes;
    for (uint32_t layer = 0; layer < model->layer_count; layer++) {
        TRY(sample_store_read_predictor(store, layer, output->stored, error));
        TRY(write_rows(output, output->stored, reduce_bytes, error));
        gguf_writer_align(writer);
        TRY(write_rows(output, output->stored + reduce_bytes, model->neurons * model->expand.bytes,
                       error));
        gguf_writer_align(writer);
    }
    return convert_check_source_unchanged(model->checkpoint, error);
}

snug_status powerinfer_file_fill(Ledger *ledger, Pool *pool, const PowerinferFile *file,
                                 const SampleStore *store, const snug_progress *progress,
                                 snug_error *error) {
    const DenseModel *model = file->model;
    const uint32_t threads = pool_threads(pool);
    uint32_t passes = 1;
    while (passes < MAX_PASSES &&
           ledger->used + block_bytes(model, threads, passes) + SPARE_BYTES > ledger->limit) {
        passes++;
    }
    Bump bump = {.base = ledger_alloc(ledger, block_bytes(model, threads, passes))};
    if (!bump.base) {
        return FAIL_MEMORY(ledger, "the rows being written", error);
    }
    TensorOutput output = lay_out(&bump, model, threads, passes);
    output.file = file;
    output.progress = progress;
    output.converter.ledger = ledger;
    output.converter.pool = pool;
    const snug_status status = write_tensors(&output, store, error);
    ledger_free(bump.base);
    return status;
}
