/* A weight is a view of tensors as `rows` outputs, each a row of `format`. Kernels only ever see
 * whole rows, one after another. Most files store them so; any other layout (transposed, strided,
 * GPTQ, AWQ) is repacked at about its stored width, a range of rows at a time. No I/O here. */
#ifndef SNUG_FORMAT_WEIGHT_H
#define SNUG_FORMAT_WEIGHT_H

#include "format/checkpoint.h"

#define WEIGHT_MAX_PARTS 3
/* A range given to weight_extents or weight_repack starts at a multiple of this, and ends at one or
 * at the last row. A plain weight's range may be any. */
#define WEIGHT_ROW_STEP 32

typedef struct Weight {
    const char *name; /* of its main tensor */
    uint32_t rows;
    RowFormat format;
    const struct WeightLayout *layout;     /* NULL if the rows lie in parts[0] as they are used */
    const Tensor *parts[WEIGHT_MAX_PARTS]; /* values or codes, then scales and zeros, or NULL */
    const Tensor *column_groups;           /* GPTQ's g_idx, or NULL */
    uint32_t detail[4];                    /* the layout's own */
    uint64_t skip;                         /* bytes of parts[0] before the first row */
} Weight;

/* Where in its file the first row starts. */
static inline uint64_t weight_offset(const Weight *weight) {
    return weight->parts[0]->offset + weight->skip;
}

/* Which of the matrices that are fused along an axis. All zeros is the whole axis. */
typedef struct AxisCut {
    uint32_t parts, part;
    bool interleaved; /* they alternate line by line rather than follow one another */
} AxisCut;

/* Where a matrix lies in a tensor that holds several. */
typedef struct TensorCut {
    uint32_t count, index; /* along a third, outermost axis; a count of 0 if there is none */
    AxisCut rows, columns;
    bool transposed; /* the columns' axis comes before the rows' */
} TensorCut;

/* Stored bytes: `runs` runs of `run_bytes`, whose starts are `pitch` apart. */
typedef struct Extent {
    uint32_t file;
    uint64_t offset, run_bytes, runs, pitch;
} Extent;

/* Rows [first, first + count) in memory: the runs of each extent back to back, at any alignment. */
typedef struct StoredRows {
    uint32_t first, count;
    const uint8_t *parts[WEIGHT_MAX_PARTS];
} StoredRows;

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

/* Binds a part of the tensor with this full name, or of the MXFP4 pair `name`_blocks and
 * `name`_scales. */
snug_status weight_bind_cut(const Checkpoint *checkpoint, const char *name, uint32_t rows,
                            uint32_t columns, const TensorCut *cut, Weight *bound,
                            snug_error *error);

/* Where a range of rows is stored. Returns the number of extents. */
uint32_t weight_extents(const Weight *weight, uint32_t first, uint32_t count,
                        Extent out[WEIGHT_MAX_PARTS]);

/* Writes rows [first, first + count), which lie within `stored`, to `out`. Thread-safe. */
void weight_repack(const Weight *weight, const StoredRows *stored, const uint32_t *column_order,
                   uint32_t first, uint32_t count, void *out);

/* For a weight with `column_groups`, from that tensor's bytes: column i of a repacked row is the
 * model's column order[i]. Where `*reordered` is false, pass NULL as the order. */
snug_status weight_order_columns(Ledger *ledger, const Weight *weight, const void *column_groups,
                                 uint32_t *order, bool *reordered, snug_error *error);

#endif
