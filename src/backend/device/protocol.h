/* What Snug and its device module say to each other. The module runs in a process of its own,
 * because ggml and the drivers below it abort on errors. It greets, then answers each request with
 * one reply. Bulk data goes through memory that the two share. */
#ifndef SNUG_BACKEND_DEVICE_PROTOCOL_H
#define SNUG_BACKEND_DEVICE_PROTOCOL_H

#include "backend/device/facts.h"

/* Raise this with any change to the meaning of what follows, or of an op. */
#define PROTOCOL_VERSION 5

#define WIRE_MAX_BACKENDS 8
#define WIRE_MAX_MASKS 4
#define WIRE_MAX_HELD 7
#define WIRE_MAX_STREAMS 256
#define WIRE_MAX_EXPERTS_USED 64
/* A cache has a multiple of this many cells, and attention reads a multiple of it. */
#define WIRE_CELL_STEP 256

/* What the module takes of host memory, apart from ggml and the drivers. */
#define MODULE_COPY_BYTES (UINT64_C(4) << 20) /* it copies at most this much at once */
#define MODULE_GRAPHS 4                       /* kept for each segment */
#define MODULE_TENSORS_PER_GRAPH 48           /* besides those of its ops */
#define MODULE_TENSOR_BYTES 512

/* The number of ggml tensors to make room for, for one op. */
static inline uint32_t module_op_tensors(OpKind kind, uint32_t experts_used) {
    return op_traits(kind)->ggml_tensors + 2 * experts_used;
}

typedef enum RequestKind {
    REQUEST_PROBE,    /* a back end's name; gives a device_facts for each of its devices */
    REQUEST_OPEN,     /* wire_device and its wire_tensors */
    REQUEST_UPLOAD,   /* wire_upload */
    REQUEST_SUBGRAPH, /* wire_segment and its wire_ops */
    REQUEST_RUN,      /* wire_pass */
    REQUEST_COPY,     /* wire_copy */
    REQUEST_USAGE     /* gives wire_usage */
} RequestKind;

typedef struct WireRequest {
    RequestKind kind;
    uint32_t target; /* a device or a segment; each counts from 0 in the order of their requests */
    uint64_t bytes;  /* that follow */
} WireRequest;

/* SNUG_NO_FIT means that the device was short of memory. A failure's bytes are its message. */
typedef struct WireReply {
    snug_status status;
    uint32_t bytes;
} WireReply;

/* The first thing said. Its layout never changes. */
typedef struct WireVersion {
    uint32_t protocol, op_bytes;
} WireVersion;

/* The reply that follows it. */
typedef struct WireGreeting {
    uint32_t backend_count;
    char backends[WIRE_MAX_BACKENDS][16];
} WireGreeting;

/* A part of the one scratch buffer of a device. */
typedef struct WireSlot {
    uint64_t offset, bytes;
} WireSlot;

/* Attention ops with the same window share a mask. Position p of a sequence is in cell p % cells.
 */
typedef struct WireMask {
    uint32_t window, cells;
    bool outputs_only; /* it has a row for each output, as borrowed attention may */
    float alibi;       /* each entry is this times the key's position less the query's */
    WireSlot entries, cell_ids;
} WireMask;

typedef struct WireScratch {
    uint64_t bytes;
    WireSlot positions[2]; /* of the tokens, and of the outputs */
    WireSlot output_ids;
    WireSlot temporary; /* for whichever op is running */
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
    TENSOR_FIXED  /* a window's ring or a recurrent state, with slots for the snapshots too */
} TensorRole;

typedef struct WireTensor {
    WeightType type;
    TensorRole role;
    uint64_t columns, rows;
    uint64_t slot_rows; /* unless it is a weight */
} WireTensor;

/* In every tensor of a role, slot `to` becomes what slot `from` is for its first tokens. */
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
    uint64_t shared_offset; /* if it crosses, its place in the shared memory */
} WireValue;

/* The indices of an op's tensors in WireOp.held. The op's vectors come last, from HELD_VECTORS on,
 * in the order of its traits' vector_fields. The matrices of experts and neurons come first. */
enum { HELD_VECTORS = WIRE_MAX_HELD - OP_MAX_VECTORS };
enum { HELD_MATRIX, HELD_ORDER, HELD_SCALE = HELD_VECTORS, HELD_BIAS }; /* norms' and scales' too */
enum { HELD_USUAL, HELD_EXTENDED }; /* RoPE's periods, in positions per radian */
enum { HELD_KEYS, HELD_VALUES, HELD_SINKS = HELD_VECTORS };
enum { HELD_STATE, HELD_KERNEL = HELD_VECTORS };
enum { HELD_DECAY_RATE = HELD_VECTORS, HELD_DECAY_BIAS };
enum { HELD_EXPERT_SCALES = EXPERT_MATRICES, HELD_EXPERT_BIASES = HELD_VECTORS };
enum { HELD_NEURON_IDS = NEURON_MATRICES, HELD_GATE_BIAS = HELD_VECTORS, HELD_DOWN_BIAS };

typedef struct WireOp {
    /* Without pointers. The segment's inputs come first, so op i writes value OP_MAX_INPUTS + i.
     * Experts take a router's scores as in[1], and route for themselves. */
    Op op;
    WireValue out;
    bool is_exported;            /* the host wants its result */
    int32_t held[WIRE_MAX_HELD]; /* the device's tensors, or NO_ID */
    bool repeats;                /* an earlier op needs the same of the driver */
    uint32_t rotated_width;
    float magnitudes[2];
    bool flash;
    uint32_t mask;
    float max_bias; /* ALiBi, as ggml takes it */
    uint32_t experts_used;
    bool renormalised;
} WireOp;

/* A run of ops that the host does not interrupt. */
typedef struct WireSubgraph {
    uint32_t device, input_count;
    WireValue in[OP_MAX_INPUTS];
} WireSubgraph;

/* All that decides a graph, but for how far attention reads. A stream is one sequence's part. */
typedef struct PassShape {
    uint32_t first_sequence, streams;
    uint32_t tokens, outputs; /* of each stream */
    uint32_t extended;
    uint32_t warm_up; /* no data goes in or out, attention reads all, and repeats are left out */
} PassShape;

typedef struct WirePass {
    PassShape shape;
    uint32_t earlier_tokens, earlier_outputs; /* rows before its own in the shared memory */
    uint32_t positions[WIRE_MAX_STREAMS];
} WirePass;

typedef struct WireUsage {
    uint64_t allocated_bytes; /* the sizes of the device's buffers, as ggml gives them */
    uint64_t taken_bytes;     /* how far its free memory has fallen since it was opened */
    uint64_t graphs_built, graphs_run;
    uint64_t host_peak_bytes; /* of the whole module, less the shared memory */
} WireUsage;

#endif
