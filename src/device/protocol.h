/* What Snug and its device module say to each other. The module runs in a process of its own,
 * because ggml and the drivers below it abort on errors. It greets, then answers each request with
 * one reply. Bulk data goes through memory that the two share. */
#ifndef SNUG_DEVICE_PROTOCOL_H
#define SNUG_DEVICE_PROTOCOL_H

#include "device/facts.h"

/* Raise this with any change to the meaning of what follows, or of an op. */
#define PROTOCOL_VERSION 1

#define WIRE_MAX_BACKENDS 8
#define WIRE_MAX_MASKS 4
#define WIRE_MAX_HELD 4
#define WIRE_MAX_STREAMS 256
/* A cache has a multiple of this many cells, and attention reads a multiple of it. */
#define WIRE_CELL_STEP 256

/* What the module takes of host memory, apart from ggml and the drivers. */
#define MODULE_COPY_BYTES (UINT64_C(4) << 20) /* it copies at most this much at once */
#define MODULE_GRAPHS 4                       /* kept for each segment */
#define MODULE_TENSORS_PER_OP 8               /* on average, views included */
#define MODULE_TENSORS_PER_GRAPH 48           /* besides those */
#define MODULE_TENSOR_BYTES 512

typedef enum request_kind {
    REQUEST_PROBE,   /* a back end's name; gives a device_facts for each of its devices */
    REQUEST_OPEN,    /* wire_device and its wire_tensors */
    REQUEST_UPLOAD,  /* wire_upload */
    REQUEST_SEGMENT, /* wire_segment and its wire_ops */
    REQUEST_RUN,     /* wire_pass */
    REQUEST_USAGE    /* gives wire_usage */
} request_kind;

typedef struct wire_request {
    request_kind kind;
    uint32_t target; /* a device or a segment; each counts from 0 in the order of their requests */
    uint64_t bytes;  /* that follow */
} wire_request;

/* SNUG_NO_FIT means that the device was short of memory. A failure's bytes are its message. */
typedef struct wire_reply {
    snug_status status;
    uint32_t bytes;
} wire_reply;

/* The first thing said. Its layout never changes. */
typedef struct wire_version {
    uint32_t protocol, op_bytes;
} wire_version;

/* The reply that follows it. */
typedef struct wire_greeting {
    uint32_t backend_count;
    char backends[WIRE_MAX_BACKENDS][16];
} wire_greeting;

/* Attention ops with the same window share a mask. Position p of a sequence is in cell p % cells.
 */
typedef struct wire_mask {
    uint32_t window, cells;
    float alibi; /* each entry is this times the key's position less the query's */
    uint64_t offset, cell_ids_offset;
} wire_mask;

/* Offsets into the one scratch buffer of a device. */
typedef struct wire_scratch {
    uint64_t bytes;
    uint64_t positions_offset, output_ids_offset;
    uint64_t temporary_offset, temporary_bytes; /* for whichever op is running */
    wire_mask masks[WIRE_MAX_MASKS];
} wire_scratch;

typedef struct wire_device {
    char backend[16], name[32];
    uint32_t threads;
    wire_scratch scratch;
} wire_device;

typedef struct wire_tensor {
    weight_type type;
    bool is_cache;
    uint64_t columns, rows;
} wire_tensor;

typedef struct wire_upload {
    uint32_t tensor;
    uint64_t offset, bytes, shared_offset;
} wire_upload;

typedef struct wire_value {
    graph_value shape;
    uint64_t offset;
} wire_value;

/* The places in `held`, for each kind of op. */
enum { HELD_MATRIX, HELD_SCALE, HELD_BIAS, HELD_ORDER }; /* a norm has the middle two */
enum { HELD_USUAL, HELD_EXTENDED };                      /* RoPE: positions for each radian */
enum { HELD_KEYS, HELD_VALUES };

typedef struct wire_op {
    op step; /* without pointers. Input 0 is the segment's, and i + 1 is the result of op i */
    wire_value out;
    int32_t held[WIRE_MAX_HELD]; /* the device's tensors, or NO_ID */
    bool repeats;                /* an earlier op needs the same of the driver */
    uint32_t rotated_width;
    float magnitudes[2];
    bool flash;
    uint32_t mask;
    float max_bias; /* ALiBi, as ggml takes it */
} wire_op;

/* A run of ops with one value going in and one coming out. */
typedef struct wire_segment {
    uint32_t device, first_output_op;
    wire_value in;
} wire_segment;

/* All that decides a graph, but for how far attention reads. A stream is one sequence's part. */
typedef struct pass_shape {
    uint32_t first_sequence, streams;
    uint32_t tokens, outputs; /* of each stream */
    uint32_t extended;
    uint32_t rehearsal; /* no data goes in or out, attention reads all, and repeats are left out */
} pass_shape;

typedef struct wire_pass {
    pass_shape shape;
    uint64_t in_offset, out_offset; /* in the shared memory */
    uint32_t positions[WIRE_MAX_STREAMS];
} wire_pass;

typedef struct wire_usage {
    uint64_t allocated_bytes; /* the sizes of the device's buffers, as ggml gives them */
    uint64_t taken_bytes;     /* how far its free memory has fallen since it was opened */
    uint64_t graphs_built, graphs_run;
    uint64_t host_peak_bytes; /* of the whole module, less the shared memory */
} wire_usage;

#endif
