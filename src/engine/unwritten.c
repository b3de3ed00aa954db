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

typedef struct survey {
    const checkpoint *source;
    uint32_t holes_left;
    bool saw_zeros;
    snug_status status; /* the first failure, after which nothing is read */
    snug_error *error;
} survey;

/* False also for a range that leaves the file, as one does whose offset has wrapped below 0. */
static bool read_range(survey *job, uint32_t index, uint64_t offset, void *out, size_t bytes) {
    file *holder = job->source->files[index];
    if (job->status != SNUG_OK || size_add(offset, bytes) > holder->size) {
        return false;
    }
    job->status = file_read(holder, offset, out, bytes, job->error);
    return job->status == SNUG_OK;
}

static bool is_zeros(survey *job, uint32_t index, uint64_t offset, uint64_t bytes) {
    static const uint8_t zeros[LEAST_GAP_BYTES];
    uint8_t piece[LEAST_GAP_BYTES];
    for (uint64_t most = SAMPLE_BYTES; bytes > 0; most = sizeof piece) {
        const size_t count = size_min(bytes, most);
        bytes -= count;
        if (!read_range(job, index, size_add(offset, bytes), piece, count) ||
            memcmp(piece, zeros, count) != 0) {
            return false;
        }
    }
    return true;
}

/* Whether up to DENSE_BYTES, from `start` in the tensor, have as few zeros as trained weights. */
static bool is_dense(survey *job, const tensor *entry, uint64_t start, size_t bytes) {
    uint32_t words[DENSE_BYTES / sizeof(uint32_t)];
    if (size_add(start, bytes) > entry->bytes ||
        !read_range(job, entry->file, entry->offset + start, words, bytes)) {
        return false;
    }
    const size_t count = bytes / sizeof *words;
    size_t zeros = 0;
    for (size_t i = 0; i < count; i++) {
        zeros += words[i] == 0;
    }
    return zeros <= count / 256;
}

static void refuse(survey *job, const tensor *entry) {
    if (job->status != SNUG_OK) {
        return;
    }
    job->status = FAIL(job->error, SNUG_BAD_MODEL,
                       "%s has zeros in place of the weights of %s, as an unfinished download "
                       "does; let it finish, or download it again",
                       job->source->files[entry->file]->path, entry->name);
    hub_suggest_repair(job->source->memory.book, job->source->path, job->error);
}

static uint64_t least_gap(const survey *job, uint32_t index) {
    return size_min(LEAST_GAP_BYTES, size_max(job->source->files[index]->size / 8, SAMPLE_BYTES));
}

/* ---- Zeros that start or end in the middle of a row ---- */

static const tensor *matrix_at(const checkpoint *source, uint32_t index, uint64_t offset) {
    for (const tensor *at = source->tensors; at < source->tensors + source->tensor_count; at++) {
        if (at->file == index && at->rank >= 2 && offset - at->offset < at->bytes) {
            return at;
        }
    }
    return NULL;
}

static uint64_t row_bytes(const tensor *matrix) {
    const bool transposed = matrix->rank == 2 && matrix->strides[0] < matrix->strides[1];
    const uint64_t rows =
        matrix->rank > 2 ? matrix->shape[0] * matrix->shape[1] : matrix->shape[transposed];
    return size_max(matrix->bytes / rows, 1);
}

/* The neighbouring row must have weights in the same columns, or else those are padding. */
static bool cuts_row(survey *job, const tensor *matrix, uint64_t edge, bool zeros_follow) {
    const uint64_t row = row_bytes(matrix), column = edge % row;
    const size_t cut = size_min(zeros_follow ? (row - column) % row : column, SAMPLE_BYTES);
    const size_t beside = size_min(zeros_follow ? edge : matrix->bytes - edge, DENSE_BYTES);
    return cut >= LEAST_CUT_BYTES &&
           is_dense(job, matrix, zeros_follow ? edge - beside : edge, beside) &&
           is_dense(job, matrix, zeros_follow ? edge - row : edge + row - cut, cut);
}

/* The sample at `blank` is zeros, and the one at `filled` is not. */
static void check_edge(survey *job, uint32_t index, uint64_t blank, uint64_t filled) {
    const bool zeros_follow = filled < blank;
    while ((zeros_follow ? blank - filled : filled - blank) > 1) {
        const uint64_t middle = (blank + filled) / 2;
        *(is_zeros(job, index, middle, SAMPLE_BYTES) ? &blank : &filled) = middle;
    }
    const uint64_t gap = least_gap(job, index), edge = zeros_follow ? blank : blank + SAMPLE_BYTES;
    const tensor *matrix = is_zeros(job, index, zeros_follow ? edge : edge - gap, gap)
                               ? matrix_at(job->source, index, edge)
                               : NULL;
    if (matrix != NULL && cuts_row(job, matrix, edge - matrix->offset, zeros_follow)) {
        refuse(job, matrix);
    }
}

/* Samples evenly from `first` to `last`, and follows up each change between zeros and data. */
static void sample(survey *job, uint32_t index, uint64_t first, uint64_t last, uint64_t step) {
    bool was_blank = is_zeros(job, index, first, SAMPLE_BYTES);
    for (uint64_t before = first, at; before < last; before = at) {
        at = size_min(before + step, last);
        const bool blank = is_zeros(job, index, at, SAMPLE_BYTES);
        if (blank != was_blank) {
            check_edge(job, index, blank ? at : before, blank ? before : at);
        }
        job->saw_zeros |= blank;
        was_blank = blank;
    }
}

/* The file system knows what was never written, however little of the file that is. */
static void sample_holes(survey *job, uint32_t index) {
    const file *holder = job->source->files[index];
    const uint64_t gap = least_gap(job, index), last = holder->size - SAMPLE_BYTES;
    uint64_t start, end = 0;
    for (; job->holes_left > 0 && fs_next_hole(holder->descriptor, end, &start, &end);
         job->holes_left--) {
        if (end - start >= gap) {
            sample(job, index, size_sub(start, gap), size_min(start, last), gap);
            sample(job, index, size_min(end - SAMPLE_BYTES, last), size_min(end + gap, last), gap);
        }
    }
}

/* ---- Zeros in what no model does without ---- */

/* A layer may be switched off by the scale of a norm or by its matrices, but hardly by both. */
static void check_norm(survey *job, const graph_vector *scale, bool is_last) {
    const tensor *entry = scale->source.parts[0];
    const uint64_t gap = least_gap(job, entry->file);
    if (!scale->plus_one && is_zeros(job, entry->file, entry->offset, entry->bytes) &&
        (is_last || is_zeros(job, entry->file, entry->offset - gap, gap) ||
         is_zeros(job, entry->file, entry->offset + entry->bytes, gap))) {
        refuse(job, entry);
    }
}

/* Padding is far less than half of a matrix that has a row for each token. */
static void check_vocabulary(survey *job, const weight *table) {
    const tensor *entry = table->parts[0];
    const uint64_t half = entry->bytes / 2;
    if (is_zeros(job, entry->file, entry->offset + half, entry->bytes - half) &&
        (is_dense(job, entry, 0, SAMPLE_BYTES) ||
         is_zeros(job, entry->file, entry->offset, half))) {
        refuse(job, entry);
    }
}

static void check_essentials(survey *job, const graph *ops) {
    bool seen_norm = false, seen_matmul = false;
    for (uint32_t i = ops->op_count; i-- > 0;) {
        const op *step = &ops->ops[i];
        if (step->kind == OP_NORM && step->norm.weight != NO_ID) {
            check_norm(job, &ops->vectors[step->norm.weight], !seen_norm);
        } else if (step->kind == OP_MATMUL && !seen_matmul) {
            check_vocabulary(job, &ops->matrices[step->matmul.matrix]);
        } else if (step->kind == OP_EMBED && !step->embed.by_position) {
            check_vocabulary(job, &ops->matrices[step->embed.table]);
        }
        seen_norm |= step->kind == OP_NORM;
        seen_matmul |= step->kind == OP_MATMUL;
    }
}

/* ---- Zeros for the second half of a file ---- */

/* The experts' matrices follow the others. */
static const weight *used_matrix(const graph *ops, size_t index) {
    if (index < ops->matrix_count) {
        return &ops->matrices[index];
    }
    index -= ops->matrix_count;
    return &ops->experts[index / EXPERT_MATRICES].matrices[index % EXPERT_MATRICES];
}

static uint64_t start_of_data(const checkpoint *source, uint32_t index) {
    uint64_t start = source->files[index]->size;
    for (const tensor *at = source->tensors; at < source->tensors + source->tensor_count; at++) {
        start = at->file == index ? size_min(start, at->offset) : start;
    }
    return start;
}

/* A shard may have no norm that would tell. An added layer starts with zeros for the matrices that
 * write to the residual stream, so one of those passes where it has the shard to itself. */
static void check_second_half(survey *job, const graph *ops, uint32_t index) {
    const uint64_t start = start_of_data(job->source, index), end = job->source->files[index]->size;
    const uint64_t middle = start + (end - start) / 2;
    if (!is_zeros(job, index, middle, end - middle)) {
        return;
    }
    const size_t count = ops->matrix_count + (size_t)ops->expert_count * EXPERT_MATRICES;
    const tensor *passed = NULL;
    for (size_t i = 0; i < count; i++) {
        const weight *matrix = used_matrix(ops, i);
        const tensor *entry = matrix->parts[0];
        if (entry == passed || entry->file != index || entry->offset + entry->bytes <= middle) {
            continue;
        }
        if (passed != NULL || matrix->rows != ops->width || entry->offset >= middle ||
            !is_zeros(job, index, start, middle - start)) {
            refuse(job, entry);
            return;
        }
        passed = entry;
    }
}

snug_status unwritten_check(const checkpoint *source, const graph *ops, snug_error *error) {
    survey job = {source, MOST_HOLES, .error = error};
    uint64_t total = 0;
    for (uint32_t i = 0; i < source->file_count; i++) {
        total += source->files[i]->size;
    }
    for (uint32_t i = 0; i < source->file_count; i++) {
        const uint64_t size = source->files[i]->size;
        if (size >= SAMPLE_BYTES) {
            sample(&job, i, 0, size - SAMPLE_BYTES,
                   size_max(total / MOST_SAMPLES, least_gap(&job, i) / 2));
            sample_holes(&job, i);
        }
    }
    if (job.saw_zeros) {
        check_essentials(&job, ops);
        for (uint32_t i = 0; i < source->file_count; i++) {
            check_second_half(&job, ops, i);
        }
    }
    return job.status;
}
