/* The protocol between Snug and its device module. The module runs in a process of its own, because
 * ggml and the drivers abort on errors. It sends a greeting, and then one reply to each request.
 * Bulk data goes through shared memory. */
#ifndef SNUG_BACKEND_DEVICE_PROTOCOL_H
#define SNUG_BACKEND_DEVICE_PROTOCOL_H

#include "backend/device/facts.h"

/* Raise the version with any change to the meaning of the structs below, or of an op. */
#define PROTOCOL_VERSION 8

#define WIRE_MAX_BACKENDS 8
#define WIRE_MAX_MASKS 4
#define WIRE_MAX_HELD 9
#define WIRE_MAX_STREAMS 256
#define WIRE_MAX_EXPERTS_USED 64
/* A KV cache has a cell for each token. It is allocated and read in multiples of this many. */
#define WIRE_CELL_STEP 256

/* The MODULE_ constants bound the module's own host memory, apart from ggml's and the drivers'. */
#define MODULE_COPY_BYTES (UINT64_C(4) << 20) /* the largest single copy to or from a device */
#define MODULE_GRAPHS 4                       /* ggml graphs cached for each subgraph */
#define MODULE_TENSORS_PER_GRAPH 48           /* tensors that a graph has besides its ops' */
#define MODULE_TENSOR_BYTES 512 /* the host memory of one ggml tensor, without its data */

/* Returns the most ggml tensors that lowering one op creates. */
static inline uint32_t module_op_tensors(OpKind kind, uint32_t experts_used) {
    return op_traits(kind)->ggml_tensors + 2 * experts_used;
}

typedef enum RequestKind {
    REQUEST_PROBE,    /* sends a back end's name, and gets a DeviceFacts for each of its devices */
    REQUEST_OPEN,     /* sends a WireDevice and its WireTensors */
    REQUEST_UPLOAD,   /* sends a WireUpload */
    REQUEST_SUBGRAPH, /* sends a WireSubgraph and its WireOps */
    REQUEST_RUN,      /* sends a WirePass */
    REQUEST_COPY,     /* sends a WireCopy */
    REQUEST_USAGE     /* gets a WireUsage */
} RequestKind;

typedef struct WireRequest {
    RequestKind kind;
    /* The index of a device or, for REQUEST_RUN, of a subgraph in the order that they were sent. */
    uint32_t target;
    uint64_t bytes; /* the size of the body that follows */
} WireRequest;

/* SNUG_NO_FIT means that the device was short of memory. The body of a failure is its message. */
typedef struct WireReply {
    snug_status status;
    uint32_t bytes;
} WireReply;

/* The module sends this first. Its layout must never change, so that any release can read it. */
typedef struct WireVersion {
    uint32_t protocol, op_bytes;
} WireVersion;

/* The body of the module's first reply, which follows WireVersion: the installed back ends. */
typedef struct WireGreeting {
    uint32_t backend_count;
    char backends[WIRE_MAX_BACKENDS][16];
} WireGreeting;

/* A range of a device's single scratch buffer. */
typedef struct WireSlot {
    uint64_t offset, bytes;
} WireSlot;

/* Attention ops with the same window share a mask. Position p is stored in KV cell p % cells. */
typedef struct WireMask {
    uint32_t window, cells;
    bool outputs_only; /* the mask has rows only for the tokens whose logits are wanted */
    float alibi;       /* a visible entry is this × (key position − query position) */
    WireSlot entries, cell_ids;
} WireMask;

typedef struct WireScratch {
    uint64_t bytes;
    WireSlot positions[2]; /* the positions of all tokens, and of those that get logits */
    WireSlot output_ids;
    WireSlot temporary; /* the intermediate results of whichever op is running */
    WireMask masks[WIRE_MAX_MASKS];
} WireScratch;

typedef struct WireDevice {
    char backend[16], name[32];
    uint32_t threads;
    WireScratch scratch;
} WireDevice;

typedef enum TensorRole {
    TENSOR_WEIGHT,
    TENSOR_CELLS, /* keys or values for a whole context, with a slot for each sequence */
    TENSOR_FIXED  /* a sliding window's ring or a recurrent state, with slots for snapshots too */
} TensorRole;

typedef struct WireTensor {
    WeightType type;
    TensorRole role;
    uint64_t columns, rows;
    uint64_t slot_rows; /* the rows of one sequence's slot; 0 for a weight */
} WireTensor;

static inline uint64_t wire_row_bytes(const WireTensor *tensor) {
    const TypeTraits *traits = type_find(tensor->type);
    return tensor->columns / traits->block_values * traits->block_bytes;
}

/* In each tensor with `role`, copies up to `tokens` leading rows of slot `from` to slot `to`. */
typedef struct WireCopy {
    TensorRole role;
    uint32_t to, from, tokens;
} WireCopy;

typedef struct WireUpload {
    uint32_t tensor;
    uint64_t offset, bytes, shared_offset;
} WireUpload;

typedef struct WireValue {
    GraphValue shape;
    WireSlot slot;
    /* The value's place in shared memory, if it enters or leaves the device. */
    uint64_t shared_offset;
} WireValue;

/* The indices of an op's tensors in WireOp.held. The op's vectors come last, from HELD_VECTORS on,
 * in the order of its traits' vector_fields. The matrices of experts and neurons come first. */
enum { HELD_VECTORS = WIRE_MAX_HELD - OP_MAX_VECTORS };

enum { HELD_MATRIX, HELD_ORDER, HELD_SCALE = HELD_VECTORS, HELD_BIAS }; /* matmul, norm, scale */
enum { HELD_USUAL, HELD_EXTENDED }; /* RoPE's periods, in positions per radian */
enum { HELD_KEYS, HELD_VALUES, HELD_SINKS = HELD_VECTORS };
enum { HELD_STATE, HELD_KERNEL = HELD_VECTORS };
enum { HELD_DECAY_RATE = HELD_VECTORS, HELD_DECAY_BIAS };
enum { HELD_EXPERT_SCALES = EXPERT_MATRICES, HELD_EXPERT_BIASES = HELD_VECTORS };
enum { HELD_NEURON_IDS = NEURON_MATRICES, HELD_GATE_BIAS = HELD_VECTORS, HELD_DOWN_BIAS };

typedef struct WireOp {
    /* The op's pointers are invalid here. In `op.in`, ids below OP_MAX_INPUTS are subgraph inputs,
     * and OP_MAX_INPUTS + i is op i's result. OP_EXPERTS gets the router's scores as in[1]. */
    Op op;
    WireValue out;
    bool is_exported;            /* the result is copied back to the host */
    int32_t held[WIRE_MAX_HELD]; /* indices of the device's tensors, or NO_ID */
    bool repeats;           /* an earlier op has the same shapes, so a warm-up may skip this one */
    uint32_t rotated_width; /* the columns of a head that RoPE rotates */
    float magnitudes[2];    /* RoPE's output scales, for HELD_USUAL and HELD_EXTENDED */
    bool flash;
    uint32_t mask;  /* an index into WireScratch.masks */
    float max_bias; /* ALiBi's parameter, as ggml takes it */
    uint32_t experts_used;
    bool renormalised;
} WireOp;

/* A subgraph is a run of ops that one device computes without the host. */
typedef struct WireSubgraph {
    uint32_t device, input_count;
    WireValue in[OP_MAX_INPUTS];
} WireSubgraph;

/* A PassShape and the KV length determine a ggml graph. A stream is one sequence's tokens. */
typedef struct PassShape {
    uint32_t first_sequence, streams;
    uint32_t tokens, outputs; /* per stream: tokens, and how many of the last get logits */
    uint32_t extended;        /* RoPE uses the periods of HELD_EXTENDED */
    uint32_t warm_up; /* a trial on zeros, over all KV cells, without ops marked WireOp.repeats */
} PassShape;

typedef struct WirePass {
    PassShape shape;
    uint32_t earlier_tokens, earlier_outputs; /* totals over the batch's earlier passes */
    uint32_t positions[WIRE_MAX_STREAMS];
} WirePass;

typedef struct WireUsage {
    uint64_t allocated_bytes; /* the sizes of the device's buffers, as ggml gives them */
    uint64_t taken_bytes;     /* how far the device's free memory has fallen since it was opened */
    uint64_t graphs_built, graphs_run;
    uint64_t host_peak_bytes; /* the module's peak resident memory, less the shared memory */
} WireUsage;

#endif
