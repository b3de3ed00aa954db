/* A weight is a view of one or more tensors as a matrix with a row for each output. Kernels only
 * see whole, contiguous rows, which is how most files store them. Any other layout (transposed,
 * strided, GPTQ, AWQ) is repacked at about its stored width, a range of rows at a time. This module
 * does no I/O. */
#ifndef SNUG_FORMAT_WEIGHT_H
#define SNUG_FORMAT_WEIGHT_H

#include "format/checkpoint.h"

#define WEIGHT_MAX_PARTS 3
/* A range of rows passed to weight_extents or weight_repack starts at a multiple of this, and ends
 * at a multiple or at the last row. A weight that is not packed accepts any range. */
#define WEIGHT_ROW_STEP 32

typedef struct Weight {
    const char *name; /* the name of parts[0] */
    uint32_t rows;
    RowFormat format;
    const struct WeightLayout *layout;     /* NULL if parts[0] needs no repacking */
    const Tensor *parts[WEIGHT_MAX_PARTS]; /* values or codes, then scales and zeros, or NULL */
    const Tensor *column_groups;           /* each column's group (g_idx), or NULL */
    uint32_t detail[4];                    /* parameters that only the layout reads */
    uint64_t skip;                         /* bytes of parts[0] before the first row */
} Weight;

/* Returns the offset of the first row in its file. */
static inline uint64_t weight_offset(const Weight *weight) {
    return weight->parts[0]->offset + weight->skip;
}

/* Selects matrix `part` of `parts` that are fused along an axis. Zeroed, it is the whole axis. */
typedef struct AxisCut {
    uint32_t parts, part;
    bool interleaved; /* the matrices alternate index by index instead of following each other */
} AxisCut;

static inline uint32_t axis_cut_length(AxisCut cut, uint64_t whole) {
    return (uint32_t)(cut.parts > 1 ? whole / cut.parts : whole);
}

/* Returns the index along the axis at which the cut's part starts. The part is `length` long. */
static inline uint64_t axis_cut_first(AxisCut cut, uint32_t length) {
    return cut.interleaved ? cut.part : (uint64_t)cut.part * length;
}

static inline uint32_t axis_cut_step(AxisCut cut) {
    return cut.interleaved && cut.parts > 1 ? cut.parts : 1;
}

/* Where a matrix lies in a tensor that holds several. */
typedef struct TensorCut {
    uint32_t count, index; /* the size of a third, outermost axis (0 if none), and a place on it */
    AxisCut rows, columns;
    bool transposed; /* the columns' axis comes before the rows' */
} TensorCut;

/* A region of a file: `runs` runs of `run_bytes` each, whose starts are `pitch` bytes apart. */
typedef struct Extent {
    uint32_t file;
    uint64_t offset, run_bytes, runs, pitch;
} Extent;

static inline Extent extent_contiguous(uint32_t file, uint64_t offset, uint64_t bytes) {
    return (Extent){file, offset, bytes, 1, bytes};
}

/* The stored bytes of rows [first, first + count), read into memory. Each part holds the runs of
 * one extent back to back, at any alignment. */
typedef struct StoredRows {
    uint32_t first, count;
    const uint8_t *parts[WEIGHT_MAX_PARTS];
} StoredRows;

/* Implements weight_extents and weight_repack for rows that are not stored one after another. */
struct WeightLayout {
    uint32_t (*extents)(const Weight *weight, uint32_t first, uint32_t count,
                        Extent out[WEIGHT_MAX_PARTS]);
    void (*repack)(const Weight *weight, const StoredRows *stored, const uint32_t *column_order,
                   uint32_t first, uint32_t count, void *out);
};

enum {
    BIND_TRANSPOSED = 1, /* a plain tensor is stored [columns, rows], as GPT-2's are */
    BIND_PLAIN = 2       /* a packed layout is refused: single rows will be looked up */
};

/* Binds `module`.weight or its packed parts, checking type and shape. Errors name the tensor. */
snug_status weight_bind(const Checkpoint *checkpoint, const char *module, uint32_t rows,
                        uint32_t columns, unsigned flags, Weight *bound, snug_error *error);

/* Binds the tensor with this full name as one row of `length` floating-point values. */
snug_status weight_bind_vector(const Checkpoint *checkpoint, const char *name, uint32_t length,
                               Weight *bound, snug_error *error);

/* Binds the matrix that `cut` selects in tensor `name`, or in MXFP4's `name`_blocks and _scales. */
snug_status weight_bind_cut(const Checkpoint *checkpoint, const char *name, uint32_t rows,
                            uint32_t columns, const TensorCut *cut, Weight *bound,
                            snug_error *error);

/* Makes a plain weight of 16 bits or more arrive as Q8_0, and leaves any other as it is. This
 * changes its values, so it is only for a draft. */
void weight_narrow(Weight *weight);

/* Finds where a range of rows is stored. Returns the number of extents. */
uint32_t weight_extents(const Weight *weight, uint32_t first, uint32_t count,
                        Extent out[WEIGHT_MAX_PARTS]);

/* Writes rows [first, first + count), which lie within `stored`, to `out`. Thread-safe. */
void weight_repack(const Weight *weight, const StoredRows *stored, const uint32_t *column_order,
                   uint32_t first, uint32_t count, void *out);

/* Sorts the columns of an act-order weight by group. `column_groups` holds the bytes of the tensor
 * `weight->column_groups`. Column i of a repacked row is then the model's column order[i]. If
 * `*reordered` is false, pass NULL to weight_repack as the order. */
snug_status weight_order_columns(Ledger *ledger, const Weight *weight, const void *column_groups,
                                 uint32_t *order, bool *reordered, snug_error *error);

#endif
