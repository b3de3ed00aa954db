/* Valid models have zeros too, in biases, padding, pruned neurons and whole matrices. But those
 * fill whole rows, and they spare the norms, most of the vocabulary and the second half of a file.
 * A download does not. */
#include "engine/unwritten.h"

#include "base/size.h"
#include "hub/hub.h"
#include "os/fs.h"

#include <string.h>

#define SAMPLE_BYTES 256
#define MOST_SAMPLES 512
#define MOST_HOLES 512
/* BitTorrent's block, the least that a downloader leaves out. */
#define LEAST_GAP_BYTES (16 * KIB)
/* A row may start or end with fewer zero bytes by chance. */
#define LEAST_CUT_BYTES 8
/* Enough of a matrix to show whether pruning has left zeros within its rows. */
#define DENSE_BYTES (4 * KIB)

typedef struct Survey {
    const Checkpoint *checkpoint;
    uint32_t holes_left;
    bool saw_zeros;
    snug_status status; /* the first failure, after which nothing is read */
    snug_error *error;
} Survey;

/* False also for a range that leaves the file, as one does whose offset has wrapped below 0. */
static bool read_range(Survey *survey, uint32_t index, uint64_t offset, void *out, size_t bytes) {
    File *holder = survey->checkpoint->files[index];
    if (survey->status != SNUG_OK || size_add(offset, bytes) > holder->size) {
        return false;
    }
    survey->status = file_read(holder, offset, out, bytes, survey->error);
    return survey->status == SNUG_OK;
}

static bool is_zeros(Survey *survey, uint32_t index, uint64_t offset, uint64_t bytes) {
    static const uint8_t zeros[LEAST_GAP_BYTES];
    uint8_t piece[LEAST_GAP_BYTES];
    for (uint64_t most = SAMPLE_BYTES; bytes > 0; most = sizeof piece) {
        const size_t count = size_min(bytes, most);
        bytes -= count;
        if (!read_range(survey, index, size_add(offset, bytes), piece, count) ||
            memcmp(piece, zeros, count) != 0) {
            return false;
        }
    }
    return true;
}

/* Whether up to DENSE_BYTES, from `start` in the tensor, have as few zeros as trained weights. */
static bool is_dense(Survey *survey, const Tensor *tensor, uint64_t start, size_t bytes) {
    uint32_t words[DENSE_BYTES / sizeof(uint32_t)];
    if (size_add(start, bytes) > tensor->bytes ||
        !read_range(survey, tensor->file, tensor->offset + start, words, bytes)) {
        return false;
    }
    const size_t count = bytes / sizeof *words;
    size_t zeros = 0;
    for (size_t i = 0; i < count; i++) {
        zeros += words[i] == 0;
    }
    return zeros <= count / 256;
}

static void refuse(Survey *survey, const Tensor *tensor) {
    if (survey->status != SNUG_OK) {
        return;
    }
    survey->status = FAIL(survey->error, SNUG_BAD_MODEL,
                          "%s has zeros in place of the weights of %s, as an unfinished download "
                          "does; let it finish, or download it again",
                          survey->checkpoint->files[tensor->file]->path, tensor->name);
    hub_suggest_repair(survey->checkpoint->arena.ledger, survey->checkpoint->path, survey->error);
}

static uint64_t least_gap(const Survey *survey, uint32_t index) {
    return size_min(LEAST_GAP_BYTES,
                    size_max(survey->checkpoint->files[index]->size / 8, SAMPLE_BYTES));
}

/* ---- Zeros that start or end in the middle of a row ---- */

static const Tensor *matrix_at(const Checkpoint *checkpoint, uint32_t index, uint64_t offset) {
    for (const Tensor *at = checkpoint->tensors;
         at < checkpoint->tensors + checkpoint->tensor_count; at++) {
        if (at->file == index && at->rank >= 2 && offset - at->offset < at->bytes) {
            return at;
        }
    }
    return NULL;
}

static uint64_t row_bytes(const Tensor *matrix) {
    const bool transposed = matrix->rank == 2 && matrix->strides[0] < matrix->strides[1];
    const uint64_t rows =
        matrix->rank > 2 ? matrix->shape[0] * matrix->shape[1] : matrix->shape[transposed];
    return size_max(matrix->bytes / rows, 1);
}

/* The neighbouring row must have weights in the same columns, or else those are padding. */
static bool cuts_row(Survey *survey, const Tensor *matrix, uint64_t edge, bool zeros_follow) {
    const uint64_t row = row_bytes(matrix), column = edge % row;
    const size_t cut = size_min(zeros_follow ? (row - column) % row : column, SAMPLE_BYTES);
    const size_t beside = size_min(zeros_follow ? edge : matrix->bytes - edge, DENSE_BYTES);
    return cut >= LEAST_CUT_BYTES &&
           is_dense(survey, matrix, zeros_follow ? edge - beside : edge, beside) &&
           is_dense(survey, matrix, zeros_follow ? edge - row : edge + row - cut, cut);
}

/* The sample at `blank` is zeros, and the one at `filled` is not. */
static void check_edge(Survey *survey, uint32_t index, uint64_t blank, uint64_t filled) {
    const bool zeros_follow = filled < blank;
    while ((zeros_follow ? blank - filled : filled - blank) > 1) {
        const uint64_t middle = (blank + filled) / 2;
        *(is_zeros(survey, index, middle, SAMPLE_BYTES) ? &blank : &filled) = middle;
    }
    const uint64_t gap = least_gap(survey, index),
                   edge = zeros_follow ? blank : blank + SAMPLE_BYTES;
    const Tensor *matrix = is_zeros(survey, index, zeros_follow ? edge : edge - gap, gap)
                               ? matrix_at(survey->checkpoint, index, edge)
                               : NULL;
    if (matrix != NULL && cuts_row(survey, matrix, edge - matrix->offset, zeros_follow)) {
        refuse(survey, matrix);
    }
}

/* Samples evenly from `first` to `last`, and follows up each change between zeros and data. */
static void sample(Survey *survey, uint32_t index, uint64_t first, uint64_t last, uint64_t step) {
    bool was_blank = is_zeros(survey, index, first, SAMPLE_BYTES);
    for (uint64_t before = first, at; before < last; before = at) {
        at = size_min(before + step, last);
        const bool blank = is_zeros(survey, index, at, SAMPLE_BYTES);
        if (blank != was_blank) {
            check_edge(survey, index, blank ? at : before, blank ? before : at);
        }
        survey->saw_zeros |= blank;
        was_blank = blank;
    }
}

/* The file system knows what was never written, however little of the file that is. */
static void sample_holes(Survey *survey, uint32_t index) {
    const File *holder = survey->checkpoint->files[index];
    const uint64_t gap = least_gap(survey, index), last = holder->size - SAMPLE_BYTES;
    uint64_t start, end = 0;
    for (; survey->holes_left > 0 && fs_next_hole(holder->descriptor, end, &start, &end);
         survey->holes_left--) {
        if (end - start >= gap) {
            sample(survey, index, size_sub(start, gap), size_min(start, last), gap);
            sample(survey, index, size_min(end - SAMPLE_BYTES, last), size_min(end + gap, last),
                   gap);
        }
    }
}

/* ---- Zeros in what no model does without ---- */

/* A layer may be switched off by the scale of a norm or by its matrices, but hardly by both. */
static void check_norm(Survey *survey, const GraphVector *scale, bool is_last) {
    const Tensor *tensor = scale->source.parts[0];
    const uint64_t gap = least_gap(survey, tensor->file);
    if (!scale->plus_one && is_zeros(survey, tensor->file, tensor->offset, tensor->bytes) &&
        (is_last || is_zeros(survey, tensor->file, tensor->offset - gap, gap) ||
         is_zeros(survey, tensor->file, tensor->offset + tensor->bytes, gap))) {
        refuse(survey, tensor);
    }
}

/* Padding is far less than half of a matrix that has a row for each token. */
static void check_vocabulary(Survey *survey, const Weight *table) {
    const Tensor *tensor = table->parts[0];
    const uint64_t half = tensor->bytes / 2;
    if (is_zeros(survey, tensor->file, tensor->offset + half, tensor->bytes - half) &&
        (is_dense(survey, tensor, 0, SAMPLE_BYTES) ||
         is_zeros(survey, tensor->file, tensor->offset, half))) {
        refuse(survey, tensor);
    }
}

static void check_essentials(Survey *survey, const Graph *ops) {
    bool seen_norm = false, seen_matmul = false;
    for (uint32_t i = ops->op_count; i-- > 0;) {
        const Op *op = &ops->ops[i];
        if (op->kind == OP_NORM && op->norm.weight != NO_ID) {
            check_norm(survey, &ops->vectors[op->norm.weight], !seen_norm);
        } else if (op->kind == OP_MATMUL && !seen_matmul) {
            check_vocabulary(survey, &ops->matrices[op->matmul.matrix]);
        } else if (op->kind == OP_EMBED && !op->embed.by_position) {
            check_vocabulary(survey, &ops->matrices[op->embed.table]);
        }
        seen_norm |= op->kind == OP_NORM;
        seen_matmul |= op->kind == OP_MATMUL;
    }
}

/* ---- Zeros for the second half of a file ---- */

/* The experts' matrices follow the others. */
static const Weight *used_matrix(const Graph *ops, size_t index) {
    if (index < ops->matrix_count) {
        return &ops->matrices[index];
    }
    index -= ops->matrix_count;
    return &ops->experts[index / EXPERT_MATRICES].matrices[index % EXPERT_MATRICES];
}

static uint64_t start_of_data(const Checkpoint *checkpoint, uint32_t index) {
    uint64_t start = checkpoint->files[index]->size;
    for (const Tensor *at = checkpoint->tensors;
         at < checkpoint->tensors + checkpoint->tensor_count; at++) {
        start = at->file == index ? size_min(start, at->offset) : start;
    }
    return start;
}

/* A shard may have no norm that would tell. An added layer starts with zeros for the matrices that
 * write to the residual stream, so one of those passes where it has the shard to itself. */
static void check_second_half(Survey *survey, const Graph *ops, uint32_t index) {
    const uint64_t start = start_of_data(survey->checkpoint, index),
                   end = survey->checkpoint->files[index]->size;
    const uint64_t middle = start + (end - start) / 2;
    if (!is_zeros(survey, index, middle, end - middle)) {
        return;
    }
    const size_t count = ops->matrix_count + (size_t)ops->expert_count * EXPERT_MATRICES;
    const Tensor *passed = NULL;
    for (size_t i = 0; i < count; i++) {
        const Weight *matrix = used_matrix(ops, i);
        const Tensor *tensor = matrix->parts[0];
        if (tensor == passed || tensor->file != index || tensor->offset + tensor->bytes <= middle) {
            continue;
        }
        if (passed != NULL || matrix->rows != ops->width || tensor->offset >= middle ||
            !is_zeros(survey, index, start, middle - start)) {
            refuse(survey, tensor);
            return;
        }
        passed = tensor;
    }
}

snug_status unwritten_check(const Checkpoint *checkpoint, const Graph *ops, snug_error *error) {
    Survey survey = {checkpoint, MOST_HOLES, .error = error};
    uint64_t total = 0;
    for (uint32_t i = 0; i < checkpoint->file_count; i++) {
        total += checkpoint->files[i]->size;
    }
    for (uint32_t i = 0; i < checkpoint->file_count; i++) {
        const uint64_t size = checkpoint->files[i]->size;
        if (size >= SAMPLE_BYTES) {
            sample(&survey, i, 0, size - SAMPLE_BYTES,
                   size_max(total / MOST_SAMPLES, least_gap(&survey, i) / 2));
            sample_holes(&survey, i);
        }
    }
    if (survey.saw_zeros) {
        check_essentials(&survey, ops);
        for (uint32_t i = 0; i < checkpoint->file_count; i++) {
            check_second_half(&survey, ops, i);
        }
    }
    return survey.status;
}
