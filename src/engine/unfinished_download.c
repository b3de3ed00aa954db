/* Detects the runs of zeros that an unfinished download leaves. Valid models have zeros too, in
 * biases, padding, pruned neurons and whole matrices. But those fill whole rows, and never cover
 * the norms, most of the vocabulary or the second half of a file. */
#include "engine/model.h"

#include "base/size.h"
#include "hub/hub.h"
#include "os/file.h"

#include <string.h>

#define SAMPLE_BYTES 256
#define MOST_SAMPLES 512
#define MOST_HOLES 512
/* The smallest gap that a downloader leaves, which is one block of BitTorrent. */
#define LEAST_GAP_BYTES (16 * KIB)
/* A row may start or end with fewer zero bytes than this by chance. */
#define LEAST_CUT_BYTES 8
/* Reading this much of a matrix shows whether pruning has left zeros within its rows. */
#define DENSE_BYTES (4 * KIB)

typedef struct Scan {
    const Checkpoint *checkpoint;
    uint32_t holes_left;
    bool saw_zeros;
    snug_status status; /* the first failure, after which nothing is read */
    snug_error *error;
} Scan;

/* Returns false if a read has failed, or if the range is not inside the file. */
static bool read_range(Scan *scan, uint32_t index, uint64_t offset, void *out, size_t bytes) {
    File *file = scan->checkpoint->files[index];
    if (scan->status != SNUG_OK || size_add(offset, bytes) > file->size) {
        return false;
    }
    scan->status = file_read(file, offset, out, bytes, scan->error);
    return scan->status == SNUG_OK;
}

static bool is_zeros(Scan *scan, uint32_t index, uint64_t offset, uint64_t bytes) {
    static const uint8_t zeros[LEAST_GAP_BYTES];
    uint8_t buffer[LEAST_GAP_BYTES];
    for (uint64_t most = SAMPLE_BYTES; bytes > 0; most = sizeof buffer) {
        const size_t count = size_min(bytes, most);
        bytes -= count;
        if (!read_range(scan, index, size_add(offset, bytes), buffer, count) ||
            memcmp(buffer, zeros, count) != 0) {
            return false;
        }
    }
    return true;
}

/* Whether a range of a tensor, at most DENSE_BYTES long, has as few zeros as trained weights. */
static bool is_dense(Scan *scan, const Tensor *tensor, uint64_t start, size_t bytes) {
    uint32_t words[DENSE_BYTES / sizeof(uint32_t)];
    if (size_add(start, bytes) > tensor->bytes ||
        !read_range(scan, tensor->file, tensor->offset + start, words, bytes)) {
        return false;
    }
    const size_t count = bytes / sizeof *words;
    size_t zeros = 0;
    for (size_t i = 0; i < count; i++) {
        zeros += words[i] == 0;
    }
    return zeros <= count / 256;
}

static void refuse(Scan *scan, const Tensor *tensor) {
    if (scan->status != SNUG_OK) {
        return;
    }
    scan->status = FAIL(scan->error, SNUG_BAD_MODEL,
                        "%s has zeros in place of the weights of %s, as an unfinished download "
                        "does; let it finish, or download it again",
                        scan->checkpoint->files[tensor->file]->path, tensor->name);
    hub_suggest_repair(scan->checkpoint->arena.ledger, scan->checkpoint->path, scan->error);
}

static uint64_t least_gap(const Scan *scan, uint32_t index) {
    return size_min(LEAST_GAP_BYTES,
                    size_max(scan->checkpoint->files[index]->size / 8, SAMPLE_BYTES));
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

/* Whether a run of zeros starts or ends inside a row, at byte `edge` of a matrix. The neighbouring
 * row must have weights in the same columns, since otherwise the zeros are padding. */
static bool cuts_row(Scan *scan, const Tensor *matrix, uint64_t edge, bool zeros_follow) {
    const uint64_t row = row_bytes(matrix), column = edge % row;
    const size_t cut = size_min(zeros_follow ? (row - column) % row : column, SAMPLE_BYTES);
    const size_t beside = size_min(zeros_follow ? edge : matrix->bytes - edge, DENSE_BYTES);
    return cut >= LEAST_CUT_BYTES &&
           is_dense(scan, matrix, zeros_follow ? edge - beside : edge, beside) &&
           is_dense(scan, matrix, zeros_follow ? edge - row : edge + row - cut, cut);
}

/* Bisects to the edge of the zeros, between a `blank` sample and a `filled` one, and checks it. */
static void check_edge(Scan *scan, uint32_t index, uint64_t blank, uint64_t filled) {
    const bool zeros_follow = filled < blank;
    while ((zeros_follow ? blank - filled : filled - blank) > 1) {
        const uint64_t middle = (blank + filled) / 2;
        *(is_zeros(scan, index, middle, SAMPLE_BYTES) ? &blank : &filled) = middle;
    }
    const uint64_t gap = least_gap(scan, index), edge = zeros_follow ? blank : blank + SAMPLE_BYTES;
    const Tensor *matrix = is_zeros(scan, index, zeros_follow ? edge : edge - gap, gap)
                               ? matrix_at(scan->checkpoint, index, edge)
                               : NULL;
    if (matrix != NULL && cuts_row(scan, matrix, edge - matrix->offset, zeros_follow)) {
        refuse(scan, matrix);
    }
}

/* Samples evenly from `first` to `last`, and follows up each change between zeros and data. */
static void sample(Scan *scan, uint32_t index, uint64_t first, uint64_t last, uint64_t step) {
    bool was_blank = is_zeros(scan, index, first, SAMPLE_BYTES);
    for (uint64_t before = first, at; before < last; before = at) {
        at = size_min(before + step, last);
        const bool blank = is_zeros(scan, index, at, SAMPLE_BYTES);
        if (blank != was_blank) {
            check_edge(scan, index, blank ? at : before, blank ? before : at);
        }
        scan->saw_zeros |= blank;
        was_blank = blank;
    }
}

/* Samples around the holes of a sparse file, which even sampling could miss if they are small. */
static void sample_holes(Scan *scan, uint32_t index) {
    const File *file = scan->checkpoint->files[index];
    const uint64_t gap = least_gap(scan, index), last = file->size - SAMPLE_BYTES;
    uint64_t start, end = 0;
    for (; scan->holes_left > 0 && os_file_next_hole(file->handle, end, &start, &end);
         scan->holes_left--) {
        if (end - start >= gap) {
            sample(scan, index, size_sub(start, gap), size_min(start, last), gap);
            sample(scan, index, size_min(end - SAMPLE_BYTES, last), size_min(end + gap, last), gap);
        }
    }
}

/* ---- Zeros in the norms and the vocabulary ---- */

/* A valid model may switch a layer off by a norm of zeros, or by matrices of zeros, but hardly by
 * both. So a zero norm is refused if the bytes beside it are zeros too, or it is the final norm. */
static void check_norm(Scan *scan, const GraphVector *scale, bool is_last) {
    const Tensor *tensor = scale->source.parts[0];
    const uint64_t gap = least_gap(scan, tensor->file);
    if (!scale->plus_one && is_zeros(scan, tensor->file, tensor->offset, tensor->bytes) &&
        (is_last || is_zeros(scan, tensor->file, tensor->offset - gap, gap) ||
         is_zeros(scan, tensor->file, tensor->offset + tensor->bytes, gap))) {
        refuse(scan, tensor);
    }
}

/* Refuses an embedding or output matrix whose second half is zeros: padding is never that large. */
static void check_vocabulary(Scan *scan, const Weight *table) {
    const Tensor *tensor = table->parts[0];
    const uint64_t half = tensor->bytes / 2;
    if (is_zeros(scan, tensor->file, tensor->offset + half, tensor->bytes - half) &&
        (is_dense(scan, tensor, 0, SAMPLE_BYTES) ||
         is_zeros(scan, tensor->file, tensor->offset, half))) {
        refuse(scan, tensor);
    }
}

static void check_essentials(Scan *scan, const Graph *graph) {
    const Op *head = graph_head(graph);
    bool seen_norm = false;
    for (uint32_t i = graph->op_count; i-- > 0;) {
        const Op *op = &graph->ops[i];
        if (op->kind == OP_NORM && op->norm.weight != NO_ID) {
            check_norm(scan, &graph->vectors[op->norm.weight], !seen_norm);
        } else if (op == head) {
            check_vocabulary(scan, &graph->matrices[op_matrix(op)]);
        } else if (op_table(op) != NO_ID && op->input == GRAPH_INPUT_TOKENS) {
            check_vocabulary(scan, &graph->matrices[op_table(op)]);
        }
        seen_norm |= op->kind == OP_NORM;
    }
}

/* ---- Zeros for the second half of a file ---- */

/* Numbers all matrices of a graph: the dense ones, and then those of the experts. */
static const Weight *used_matrix(const Graph *graph, size_t index) {
    if (index < graph->matrix_count) {
        return &graph->matrices[index];
    }
    index -= graph->matrix_count;
    return &graph->experts[index / EXPERT_MATRICES].matrices[index % EXPERT_MATRICES];
}

static uint64_t start_of_data(const Checkpoint *checkpoint, uint32_t index) {
    uint64_t start = checkpoint->files[index]->size;
    for (const Tensor *at = checkpoint->tensors;
         at < checkpoint->tensors + checkpoint->tensor_count; at++) {
        start = at->file == index ? size_min(start, at->offset) : start;
    }
    return start;
}

/* Refuses a file whose tensor data is all zeros in its second half. The exception is a shard with a
 * single zero matrix that writes to the residual stream, as an untrained added layer has. */
static void check_second_half(Scan *scan, const Graph *graph, uint32_t index) {
    const uint64_t start = start_of_data(scan->checkpoint, index),
                   end = scan->checkpoint->files[index]->size;
    const uint64_t middle = start + (end - start) / 2;
    if (!is_zeros(scan, index, middle, end - middle)) {
        return;
    }
    const size_t count = graph->matrix_count + (size_t)graph->expert_count * EXPERT_MATRICES;
    const Tensor *passed = NULL;
    for (size_t i = 0; i < count; i++) {
        const Weight *matrix = used_matrix(graph, i);
        const Tensor *tensor = matrix->parts[0];
        if (tensor == passed || tensor->file != index || tensor->offset + tensor->bytes <= middle) {
            continue;
        }
        if (passed != NULL || matrix->rows != graph->width || tensor->offset >= middle ||
            !is_zeros(scan, index, start, middle - start)) {
            refuse(scan, tensor);
            return;
        }
        passed = tensor;
    }
}

snug_status unfinished_download_check(const Checkpoint *checkpoint, const Graph *graph,
                                      snug_error *error) {
    Scan scan = {checkpoint, MOST_HOLES, .error = error};
    uint64_t total = 0;
    for (uint32_t i = 0; i < checkpoint->file_count; i++) {
        total += checkpoint->files[i]->size;
    }
    for (uint32_t i = 0; i < checkpoint->file_count; i++) {
        const uint64_t size = checkpoint->files[i]->size;
        if (size >= SAMPLE_BYTES) {
            sample(&scan, i, 0, size - SAMPLE_BYTES,
                   size_max(total / MOST_SAMPLES, least_gap(&scan, i) / 2));
            sample_holes(&scan, i);
        }
    }
    if (scan.saw_zeros) {
        check_essentials(&scan, graph);
        for (uint32_t i = 0; i < checkpoint->file_count; i++) {
            check_second_half(&scan, graph, i);
        }
    }
    return scan.status;
}
