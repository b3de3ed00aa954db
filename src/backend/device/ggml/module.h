/* The parts of the device module, which runs subgraphs on ggml's back ends. */
#ifndef SNUG_BACKEND_DEVICE_GGML_MODULE_H
#define SNUG_BACKEND_DEVICE_GGML_MODULE_H

#include "backend/device/protocol.h"

#include <ggml-backend.h>

#ifdef GGML_KQ_MASK_PAD
#error "This ggml is too old: Snug needs 0.9.5 or later."
#endif

typedef struct ggml_tensor Node;

/* ---- Back ends. Only libggml-base is linked and the back ends are loaded at run time, so one
 * whose driver is missing costs nothing but its own devices. ---- */

/* A back end's name, and estimates of its driver's memory, which ggml cannot report. */
typedef struct BackendTraits {
    const char *name;
    const char *entry; /* the function that registers it, in a build without GGML_BACKEND_DL */
    uint64_t headroom_bytes, host_headroom_bytes;
    uint64_t least_driver_bytes; /* host memory to count for the driver, even if it takes less */
} BackendTraits;

/* Lists the installed back ends. Fails if the loaded ggml is not the one compiled against. */
snug_status backends_greet(WireGreeting *greeting, snug_error *error);

/* Returns ggml's name for a device, but "ggml-cpu" for "CPU", to tell it from Snug's own. */
const char *backend_device_name(ggml_backend_dev_t device);

typedef struct LoadedBackend {
    const BackendTraits *traits;
    ggml_backend_reg_t registry;
    size_t device_count;
} LoadedBackend;

snug_status backend_load(const char *name, LoadedBackend *loaded, snug_error *error);

/* Loads a back end, and fills in `*bytes` bytes of `facts`: an entry for each of its devices. */
snug_status backend_probe(const char *backend, DeviceFacts facts[DEVICE_MAX_COUNT], size_t *bytes,
                          snug_error *error);

/* ---- An open device. Its weights, KV cache and scratch last until the module ends. ---- */

typedef struct OpenDevice {
    ggml_backend_dev_t handle;
    ggml_backend_t backend;
    Node **tensors;
    WireTensor *shapes; /* the type, role and shape of each of `tensors` */
    uint32_t tensor_count;
    struct ggml_context *views; /* holds the views of a copy's source and destination */
    ggml_backend_buffer_t scratch;
    WireScratch layout;
    WirePass latest;
    uint32_t inputs_written; /* a bit for each PassInput that is already written for `latest` */
    uint64_t free_bytes_at_open;
    WireUsage usage;
    bool wants_whole_matrices;
    uint8_t *gathered; /* with wants_whole_matrices, the chunks of a matrix that have arrived */
} OpenDevice;

/* Allocates everything, and checks that data survives a round trip to the device. */
snug_status device_open(OpenDevice *device, Ledger *ledger, const WireDevice *config,
                        const WireTensor *tensors, uint32_t count, snug_error *error);

/* Places a tensor at `offset` in the scratch. Returns false if the tensor would pass `end`. */
bool device_place(const OpenDevice *device, Node *tensor, uint64_t offset, uint64_t end);

/* Both functions block, and copy in chunks to keep the driver's staging buffer small. */
void device_write(Node *tensor, const void *data, uint64_t offset, uint64_t bytes);
void device_read(const Node *tensor, void *out);

/* A tensor's chunks must come in order, with no other tensor's between them. */
snug_status device_upload(OpenDevice *device, Ledger *ledger, const WireUpload *chunk,
                          const void *data, snug_error *error);

snug_status device_copy(const OpenDevice *device, const WireCopy *copy, snug_error *error);

/* Runs the graph, and waits until the device has finished. */
snug_status device_compute(const OpenDevice *device, struct ggml_cgraph *nodes, snug_error *error);

WireUsage device_usage(const OpenDevice *device);

/* ---- Subgraphs: lower.c builds their ggml graphs, and pass.c runs them ---- */

typedef struct GraphKey {
    PassShape shape;
    uint32_t cells[WIRE_MAX_MASKS]; /* for each mask, the KV cells that attention reads */
} GraphKey;

/* The tensors that are filled before each pass. Each mask has its own cell ids and entries. */
typedef enum PassInput {
    INPUT_POSITIONS,
    INPUT_OUTPUT_POSITIONS,
    INPUT_OUTPUT_IDS,
    INPUT_CELL_IDS,
    INPUT_MASKS = INPUT_CELL_IDS + WIRE_MAX_MASKS,
    INPUT_COUNT = INPUT_MASKS + WIRE_MAX_MASKS
} PassInput;

/* The ggml graph of a subgraph for one GraphKey. */
typedef struct LoweredGraph {
    GraphKey key;
    uint64_t last_used;
    struct ggml_context *context; /* NULL until the graph is first built */
    struct ggml_cgraph *nodes;
    Node **values;             /* the subgraph's inputs; op i's result is at OP_MAX_INPUTS + i */
    Node *inputs[INPUT_COUNT]; /* NULL where the graph does not need the input */
} LoweredGraph;

typedef struct LoadedSubgraph {
    OpenDevice *device;
    WireSubgraph head;
    WireOp *ops;
    uint32_t op_count;
    LoweredGraph graphs[MODULE_GRAPHS]; /* the graphs that the latest passes used */
} LoadedSubgraph;

static inline uint32_t rows_in_stream(const PassShape *shape, bool outputs_only) {
    return outputs_only ? shape->outputs : shape->tokens;
}

/* Runs the subgraph for one pass. `staging` must hold MODULE_COPY_BYTES. */
snug_status pass_run(LoadedSubgraph *subgraph, const WirePass *pass, uint8_t *shared, void *staging,
                     snug_error *error);
/* Builds the ggml graph for `result->key` in `result`, reusing the memory of its earlier graph. */
snug_status lower_subgraph(const LoadedSubgraph *subgraph, LoweredGraph *result, snug_error *error);

/* ---- Nodes that probing and lowering share ---- */

/* `gate` must be NULL for a sigmoid and set for a clamped SwiGLU. Otherwise it is optional. */
Node *lower_activation(struct ggml_context *context, Activation function, Node *x, Node *gate);
Node *lower_rotation(struct ggml_context *context, Node *heads, Node *positions, Node *periods,
                     int rotated, bool adjacent, float magnitude);
/* Calls ggml_gated_delta_net with a row of `states` for each stream. NULL if this ggml lacks it. */
Node *lower_delta_rule(struct ggml_context *context, Node *const heads[3], Node *decay, Node *rate,
                       Node *states);

#endif
