/* Lowers each kind of op to ggml nodes. To give an op a lowering, add its case to lower_op, set
 * `ggml_tensors` in its traits, and add what it needs of a device to plan/device/needs.c. */
#include "backend/device/ggml/module.h"

#include "base/size.h"

#include <math.h>
#include <string.h>

typedef struct Lowering {
    const LoadedSubgraph *subgraph;
    LoweredGraph *result;
    struct ggml_context *context;
    const WireScratch *layout;
    const PassShape *shape;
    const WireOp *current;
    uint64_t temporary_used;
    const Node *misplaced; /* the first tensor that did not fit its slot, or NULL */
} Lowering;

/* ---- Placing nodes. Each gets the address that the plan gave it, so ggml's scheduler and
 * allocator are not used. plan/device/needs.c must agree on each op's temporaries. ---- */

/* Returns the bytes that the back end wants for a node, which may be more than the node's data. */
static uint64_t node_bytes(const Lowering *lowering, const Node *node) {
    ggml_backend_buffer_t scratch = lowering->subgraph->device->scratch;
    return size_round_up(ggml_backend_buffer_get_alloc_size(scratch, node),
                         ggml_backend_buffer_get_alignment(scratch));
}

/* Gives the node its address and returns it. A node that does not fit sets `misplaced`. */
static Node *in_slot(Lowering *lowering, Node *node, WireSlot slot) {
    if (lowering->misplaced == NULL &&
        !device_place(lowering->subgraph->device, node, slot.offset, slot.offset + slot.bytes)) {
        lowering->misplaced = node;
    }
    return node;
}

static Node *in_temporary(Lowering *lowering, Node *node) {
    const WireSlot all = lowering->layout->temporary;
    const WireSlot rest = {all.offset + lowering->temporary_used,
                           size_sub(all.bytes, lowering->temporary_used)};
    lowering->temporary_used += node_bytes(lowering, node);
    return in_slot(lowering, node, rest);
}

/* Places the node in the current op's result slot, which the op's earlier nodes may share. */
static Node *in_result(Lowering *lowering, Node *node) {
    const WireSlot slot = lowering->current->out.slot;
    if (node_bytes(lowering, node) > slot.bytes) {
        node = ggml_cont(lowering->context, in_temporary(lowering, node));
    }
    return in_slot(lowering, node, slot);
}

/* Places the node over its first operand, which must be a temporary. */
static Node *in_place(Lowering *lowering, Node *node) {
    const char *base = ggml_backend_buffer_get_base(lowering->subgraph->device->scratch);
    const char *over = node->src[0]->data;
    return over != NULL
               ? in_slot(lowering, node,
                         (WireSlot){(uint64_t)(over - base), node_bytes(lowering, node->src[0])})
               : node;
}

/* Adds a node to the graph at this point, although no later node depends on it yet. */
static Node *run_now(const Lowering *lowering, Node *node) {
    ggml_build_forward_expand(lowering->result->nodes, node);
    return node;
}

static int64_t value_rows(const Lowering *lowering, GraphValue value) {
    return (int64_t)lowering->shape->streams * rows_in_stream(lowering->shape, value.outputs_only);
}

/* Makes a node for a value that the graph does not compute. */
static Node *input_value(Lowering *lowering, WireValue value) {
    Node *node = ggml_new_tensor_2d(lowering->context, GGML_TYPE_F32, value.shape.width,
                                    value_rows(lowering, value.shape));
    return in_slot(lowering, node, value.slot);
}

/* Returns the integer input `which`, with `each` entries per sequence. Makes it on first use. */
static Node *list_input(Lowering *lowering, PassInput which, uint32_t each, WireSlot slot) {
    Node **input = &lowering->result->inputs[which];
    if (*input == NULL) {
        *input = ggml_new_tensor_1d(lowering->context,
                                    which >= INPUT_CELL_IDS ? GGML_TYPE_I64 : GGML_TYPE_I32,
                                    (int64_t)lowering->shape->streams * each);
        ggml_set_input(in_slot(lowering, *input, slot));
    }
    return *input;
}

/* Returns a weight or state of the current op, or NULL if the op lacks it. */
static Node *held(const Lowering *lowering, int which) {
    const int32_t index = lowering->current->held[which];
    return index == NO_ID ? NULL : lowering->subgraph->device->tensors[index];
}

/* Returns an input of the current op, or NULL. Unless `runs` is 0, each row is cut into that many
 * parts along a new axis. Back ends fuse only neighbouring nodes, so a value that already has the
 * shape gets no view. */
static Node *cut_operand(const Lowering *lowering, int which, int64_t runs) {
    const LoadedSubgraph *subgraph = lowering->subgraph;
    const ValueId id = lowering->current->op.in[which];
    if (id == NO_ID) {
        return NULL;
    }
    const GraphValue value =
        (id < OP_MAX_INPUTS ? subgraph->head.in[id] : subgraph->ops[id - OP_MAX_INPUTS].out).shape;
    const int64_t rows = value_rows(lowering, value);
    const int64_t length = runs == 0 ? value.width : value.width / runs;
    const int64_t middle = runs == 0 ? rows : runs;
    Node *node = lowering->result->values[id];
    return node->ne[0] == length && node->ne[1] == middle
               ? node
               : ggml_reshape_3d(lowering->context, node, length, middle, runs == 0 ? 1 : rows);
}

static Node *operand(const Lowering *lowering, int which) {
    return cut_operand(lowering, which, 0);
}

/* Column i of the result is column order[i] of `x`, and a NULL `order` keeps `x`. ggml gathers only
 * rows, so `x` is transposed before the gather and back after it, which takes three temporaries. */
static Node *reorder_columns(Lowering *lowering, Node *x, Node *order) {
    struct ggml_context *context = lowering->context;
    if (order == NULL) {
        return x;
    }
    if (x->ne[1] == 1) {
        Node *column = ggml_reshape_2d(context, x, 1, x->ne[0]);
        column = in_temporary(lowering, ggml_get_rows(context, column, order));
        return ggml_reshape_2d(context, column, order->ne[0], 1);
    }
    x = in_temporary(lowering, ggml_cont(context, ggml_transpose(context, x)));
    x = in_temporary(lowering, ggml_get_rows(context, x, order));
    return in_temporary(lowering, ggml_cont(context, ggml_transpose(context, x)));
}

/* ---- Ops without state ---- */

/* Adds one of the op's vectors to `x` in the result's slot, unless the op lacks that vector. */
static Node *add_bias(Lowering *lowering, Node *x, int which) {
    Node *bias = held(lowering, which);
    return bias != NULL ? in_result(lowering, ggml_add(lowering->context, x, bias)) : x;
}

static Node *scale_and_bias(Lowering *lowering, Node *x) {
    Node *scale = held(lowering, HELD_SCALE);
    x = scale != NULL ? in_result(lowering, ggml_mul(lowering->context, x, scale)) : x;
    return add_bias(lowering, x, HELD_BIAS);
}

static Node *lower_norm(Lowering *lowering, const NormOp *norm) {
    const int64_t runs = lowering->current->out.shape.width / norm->width;
    Node *x = cut_operand(lowering, 0, runs > 1 ? runs : 0);
    x = norm->centered ? ggml_norm(lowering->context, x, norm->epsilon)
                       : ggml_rms_norm(lowering->context, x, norm->epsilon);
    return scale_and_bias(lowering, in_result(lowering, x));
}

static Node *lower_matmul(Lowering *lowering) {
    Node *x = reorder_columns(lowering, operand(lowering, 0), held(lowering, HELD_ORDER));
    x = ggml_mul_mat(lowering->context, held(lowering, HELD_MATRIX), x);
    return scale_and_bias(lowering, in_result(lowering, x));
}

static Node *lower_split(Lowering *lowering, const SplitOp *split) {
    Node *x = operand(lowering, 0);
    const int64_t width = lowering->current->out.shape.width;
    Node *runs =
        ggml_view_3d(lowering->context, x, split->run, width / split->run, x->ne[1],
                     split->stride * sizeof(float), x->nb[1], split->first * sizeof(float));
    return in_result(lowering, ggml_cont_2d(lowering->context, runs, width, x->ne[1]));
}

static Node *lower_rope(Lowering *lowering, const RopeOp *rope) {
    const WireOp *current = lowering->current;
    const int which = lowering->shape->extended ? HELD_EXTENDED : HELD_USUAL;
    const bool outputs_only = current->out.shape.outputs_only;
    Node *positions = list_input(lowering, INPUT_POSITIONS + outputs_only,
                                 rows_in_stream(lowering->shape, outputs_only),
                                 lowering->layout->positions[outputs_only]);
    Node *heads = cut_operand(lowering, 0, current->out.shape.width / rope->head_size);
    heads = lower_rotation(lowering->context, heads, positions, held(lowering, which),
                           (int)current->rotated_width, rope->adjacent, current->magnitudes[which]);
    return in_result(lowering, heads);
}

static Node *lower_activate(Lowering *lowering, Activation function) {
    Node *x = operand(lowering, 0);
    Node *gate = operand(lowering, 1);
    if (gate == NULL || (gate->ne[0] == x->ne[0] && function != ACTIVATION_SIGMOID)) {
        return in_result(lowering, lower_activation(lowering->context, function, x, gate));
    }
    x = in_temporary(lowering, lower_activation(lowering->context, function, x, NULL));
    return in_result(lowering, ggml_mul(lowering->context, gate, x));
}

static Node *lower_scale(Lowering *lowering, const ScaleOp *scale) {
    struct ggml_context *context = lowering->context;
    Node *x = scale_and_bias(lowering, operand(lowering, 0));
    if (scale->cap != 0) {
        x = in_result(lowering, ggml_scale(context, x, scale->factor / scale->cap));
        return in_result(
            lowering, ggml_scale(context, in_result(lowering, ggml_tanh(context, x)), scale->cap));
    }
    return scale->factor == 1 && held(lowering, HELD_SCALE) != NULL
               ? x
               : in_result(lowering, ggml_scale(context, x, scale->factor));
}

/* ---- Attention ---- */

/* Stores the pass's keys or values, unless the op shares an earlier KV cache. Returns a view of the
 * cache, shaped [head size, cells, heads, streams]. */
static Node *store_and_view(Lowering *lowering, const AttentionOp *attention, int which) {
    const uint32_t mask = lowering->current->mask;
    const WireMask *mask_layout = &lowering->layout->masks[mask];
    const ValueId incoming = lowering->current->op.in[1 + which];
    Node *cache = held(lowering, which);
    if (incoming != NO_ID) {
        Node *ids = list_input(lowering, INPUT_CELL_IDS + mask, lowering->shape->tokens,
                               mask_layout->cell_ids);
        Node *rows =
            ggml_view_2d(lowering->context, lowering->result->values[incoming], cache->ne[0],
                         ids->ne[0], (size_t)cache->ne[0] * sizeof(float), 0);
        run_now(lowering, ggml_set_rows(lowering->context, cache, rows, ids));
    }
    const size_t sequence_bytes = cache->nb[1] * mask_layout->cells;
    Node *cells = ggml_view_4d(lowering->context, cache, attention->head_size, attention->kv_heads,
                               lowering->result->key.cells[mask], lowering->shape->streams,
                               ggml_row_size(cache->type, attention->head_size), cache->nb[1],
                               sequence_bytes, lowering->shape->first_sequence * sequence_bytes);
    return ggml_permute(lowering->context, cells, 0, 2, 1, 3);
}

static Node *mask_input(Lowering *lowering, uint32_t which, uint32_t rows) {
    Node **mask = &lowering->result->inputs[INPUT_MASKS + which];
    if (*mask == NULL) {
        *mask =
            ggml_new_tensor_4d(lowering->context, GGML_TYPE_F16, lowering->result->key.cells[which],
                               rows, 1, lowering->shape->streams);
        ggml_set_input(in_slot(lowering, *mask, lowering->layout->masks[which].entries));
    }
    return *mask;
}

static Node *lower_attention(Lowering *lowering, const AttentionOp *attention) {
    struct ggml_context *context = lowering->context;
    const float max_bias = lowering->current->max_bias;
    Node *keys = store_and_view(lowering, attention, HELD_KEYS);
    Node *values = store_and_view(lowering, attention, HELD_VALUES);
    const uint32_t rows =
        rows_in_stream(lowering->shape, lowering->current->out.shape.outputs_only);
    Node *mask = mask_input(lowering, lowering->current->mask, rows);
    Node *queries =
        ggml_reshape_4d(context, lowering->result->values[lowering->current->op.in[0]],
                        attention->head_size, attention->heads, rows, lowering->shape->streams);
    queries = ggml_permute(context, queries, 0, 2, 1, 3);
    if (lowering->current->flash) {
        Node *mixed = ggml_flash_attn_ext(context, queries, keys, values, mask, attention->scale,
                                          max_bias, attention->cap);
        ggml_flash_attn_ext_add_sinks(mixed, held(lowering, HELD_SINKS));
        ggml_flash_attn_ext_set_prec(mixed, GGML_PREC_F32);
        return in_result(lowering, mixed);
    }
    Node *scores = in_temporary(lowering, ggml_mul_mat(context, keys, queries));
    ggml_mul_mat_set_prec(scores, GGML_PREC_F32);
    float scale = attention->scale;
    if (attention->cap != 0) {
        scores = in_place(lowering, ggml_scale(context, scores, scale / attention->cap));
        scores = in_place(lowering, ggml_tanh(context, scores));
        scale = attention->cap;
    }
    Node *weights = in_place(lowering, ggml_soft_max_ext(context, scores, mask, scale, max_bias));
    ggml_soft_max_add_sinks(weights, held(lowering, HELD_SINKS));
    values = in_temporary(lowering, ggml_cont(context, ggml_transpose(context, values)));
    Node *mixed = in_temporary(lowering, ggml_mul_mat(context, values, weights));
    return in_result(lowering, ggml_cont(context, ggml_permute(context, mixed, 0, 2, 1, 3)));
}

/* ---- Experts. Back ends fuse runs of nodes that they know, so the order of steps matters ---- */

typedef struct Route {
    Node *ids;     /* the chosen experts, shaped [used, tokens] */
    Node *weights; /* their routing weights, shaped [1, used, tokens] */
} Route;

static Route lower_route(Lowering *lowering) {
    struct ggml_context *context = lowering->context;
    const bool renormalised = lowering->current->renormalised;
    Node *scores = operand(lowering, 1);
    const int64_t count = scores->ne[0];
    const int64_t used = lowering->current->experts_used;
    const int64_t tokens = scores->ne[1];
    if (!renormalised) {
        scores = in_temporary(lowering, ggml_soft_max(context, scores));
    }
    Node *ranking = in_temporary(lowering, ggml_argsort(context, scores, GGML_SORT_ORDER_DESC));
    Node *ids = ggml_view_2d(context, ranking, used, tokens, ranking->nb[1], 0);
    Node *weights = in_temporary(
        lowering, ggml_get_rows(context, ggml_reshape_3d(context, scores, 1, count, tokens), ids));
    if (renormalised) {
        weights = ggml_soft_max(context, ggml_reshape_2d(context, weights, used, tokens));
        weights = ggml_reshape_3d(context, in_temporary(lowering, weights), 1, used, tokens);
    }
    if (held(lowering, HELD_EXPERT_SCALES) != NULL) {
        Node *scales = ggml_reshape_2d(context, held(lowering, HELD_EXPERT_SCALES), 1, count);
        scales = in_temporary(lowering, ggml_repeat_4d(context, scales, 1, count, tokens, 1));
        scales = in_temporary(lowering, ggml_get_rows(context, scales, ids));
        weights = in_place(lowering, ggml_mul(context, scales, weights));
    }
    return (Route){ids, run_now(lowering, weights)};
}

static Node *multiply_experts(Lowering *lowering, Node *const stacks[], int which, Node *x,
                              Node *ids) {
    Node *biases = held(lowering, HELD_EXPERT_BIASES + which);
    x = in_temporary(lowering, ggml_mul_mat_id(lowering->context, stacks[which], x, ids));
    return biases != NULL ? in_place(lowering, ggml_add_id(lowering->context, x, biases, ids)) : x;
}

/* All views are added to the graph first, so that the additions are adjacent and can be fused. */
static Node *sum_experts(Lowering *lowering, Node *results) {
    struct ggml_context *context = lowering->context;
    Node *parts[WIRE_MAX_EXPERTS_USED] = {0};
    for (int64_t i = 0; i < results->ne[1]; i++) {
        parts[i] = run_now(lowering, ggml_view_2d(context, results, results->ne[0], results->ne[2],
                                                  results->nb[2], (size_t)i * results->nb[1]));
    }
    Node *sum = parts[0];
    for (int64_t i = 1; i < results->ne[1]; i++) {
        sum = in_result(lowering, ggml_add(context, sum, parts[i]));
    }
    return results->ne[1] > 1 ? sum : in_result(lowering, ggml_cont(context, sum));
}

static Node *lower_experts(Lowering *lowering, const ExpertsOp *experts) {
    struct ggml_context *context = lowering->context;
    const Route route = lower_route(lowering);
    Node *stacks[EXPERT_MATRICES];
    for (int i = 0; i < EXPERT_MATRICES; i++) {
        Node *rows = held(lowering, i);
        rows = ggml_reshape_3d(context, rows, rows->ne[0], rows->ne[1] / experts->count,
                               experts->count);
        stacks[i] = run_now(lowering, rows);
    }
    Node *x = operand(lowering, 0);
    x = run_now(lowering, ggml_reshape_3d(context, x, x->ne[0], 1, x->ne[1]));
    Node *gate = multiply_experts(lowering, stacks, EXPERT_GATE, x, route.ids);
    Node *up = multiply_experts(lowering, stacks, EXPERT_UP, x, route.ids);
    Node *hidden = in_temporary(lowering, lower_activation(context, experts->function, gate, up));
    Node *results = multiply_experts(lowering, stacks, EXPERT_DOWN, hidden, route.ids);
    return sum_experts(lowering, in_place(lowering, ggml_mul(context, results, route.weights)));
}

/* ---- A layer's hot neurons, as a dense FFN ---- */

#define STEP_SLOPE 1e30F

static Node *rectify(Lowering *lowering, Node *x) {
    return in_place(lowering, ggml_relu(lowering->context, x));
}

/* Returns 0 for scores below the threshold and 1 for the rest, using only ops that every back end
 * has. A device computes all hot neurons and multiplies by this mask, to match the CPU's choice. */
static Node *threshold_mask(Lowering *lowering, Node *scores, float threshold) {
    Node *shortfall = ggml_scale_bias(lowering->context, scores, -1, threshold);
    shortfall = rectify(lowering, in_temporary(lowering, shortfall));
    Node *step = ggml_scale_bias(lowering->context, shortfall, -STEP_SLOPE, 1);
    return rectify(lowering, in_place(lowering, step));
}

static Node *multiply_neurons(Lowering *lowering, int matrix) {
    return in_temporary(
        lowering, ggml_mul_mat(lowering->context, held(lowering, matrix), operand(lowering, 0)));
}

static Node *lower_gates(Lowering *lowering, const NeuronsOp *neurons) {
    struct ggml_context *context = lowering->context;
    Node *scores = reorder_columns(lowering, operand(lowering, 1), held(lowering, HELD_NEURON_IDS));
    if (held(lowering, NEURON_GATE) == NULL) {
        return in_temporary(lowering, ggml_relu(context, scores));
    }
    Node *gates = multiply_neurons(lowering, NEURON_GATE), *bias = held(lowering, HELD_GATE_BIAS);
    gates = rectify(lowering, bias ? in_place(lowering, ggml_add(context, gates, bias)) : gates);
    Node *mask = threshold_mask(lowering, scores, neurons->threshold);
    return in_place(lowering, ggml_mul(context, gates, mask));
}

static Node *lower_neurons(Lowering *lowering, const NeuronsOp *neurons) {
    Node *activity = lower_gates(lowering, neurons);
    if (held(lowering, NEURON_UP) != NULL) {
        Node *ups = multiply_neurons(lowering, NEURON_UP);
        ups = neurons->rectified_up ? rectify(lowering, ups) : ups;
        activity = in_place(lowering, ggml_mul(lowering->context, activity, ups));
    }
    Node *sum = ggml_mul_mat(lowering->context, held(lowering, NEURON_DOWN), activity);
    return add_bias(lowering, in_result(lowering, sum), HELD_DOWN_BIAS);
}

/* ---- Recurrent ops ---- */

/* LENGTH_EPSILON is added to the squared length of a query or a key before it is normalised. */
#define LENGTH_EPSILON 1e-6F

/* Returns a view of the op's recurrent states, with a row for each sequence of the pass. */
static Node *states_of(const Lowering *lowering) {
    Node *all = held(lowering, HELD_STATE);
    return ggml_view_2d(lowering->context, all, all->ne[0], lowering->shape->streams, all->nb[1],
                        lowering->shape->first_sequence * all->nb[1]);
}

static Node *lower_convolve(Lowering *lowering, const ConvolveOp *convolve) {
    struct ggml_context *context = lowering->context;
    const int64_t history = convolve->taps - 1;
    const uint32_t tokens = lowering->shape->tokens;
    const uint32_t streams = lowering->shape->streams;
    Node *past = ggml_reshape_3d(context, states_of(lowering), history, convolve->columns, streams);
    Node *x = ggml_reshape_3d(context, operand(lowering, 0), convolve->columns, tokens, streams);
    Node *joined =
        in_temporary(lowering, ggml_concat(context, past, ggml_transpose(context, x), 0));
    Node *latest = ggml_view_3d(context, joined, history, convolve->columns, streams, joined->nb[1],
                                joined->nb[2], tokens * sizeof(float));
    run_now(lowering, ggml_cpy(context, latest, past));
    Node *sums = ggml_ssm_conv(context, joined, held(lowering, HELD_KERNEL));
    return in_result(lowering, ggml_silu(context, in_result(lowering, sums)));
}

/* Views `count` heads of the contiguous `rows`, from `first`, as [size, count, tokens, streams]. */
static Node *view_heads(const Lowering *lowering, Node *rows, int64_t size, int64_t first,
                        int64_t count) {
    const PassShape *shape = lowering->shape;
    const size_t head_bytes = (size_t)size * sizeof(float);
    const size_t row_bytes = ggml_nbytes(rows) / shape->tokens / shape->streams;
    return ggml_view_4d(lowering->context, rows, size, count, shape->tokens, shape->streams,
                        head_bytes, row_bytes, row_bytes * shape->tokens,
                        (size_t)first * head_bytes);
}

/* Returns the queries and then the keys, scaled to length 1. ggml's l2_norm is not used, as it
 * applies epsilon differently. */
static Node *unit_heads(Lowering *lowering, const DeltaNetOp *net) {
    struct ggml_context *context = lowering->context;
    const int64_t count = 2 * (int64_t)net->key_heads;
    const float size = (float)net->key_size;
    Node *heads = view_heads(lowering, operand(lowering, 0), net->key_size, 0, count);
    heads = in_temporary(lowering, ggml_rms_norm(context, heads, LENGTH_EPSILON / size));
    heads = in_place(lowering, ggml_scale(context, heads, 1 / sqrtf(size)));
    if (net->tiled) {
        return heads;
    }
    /* ggml pairs value head h with key head h % key_heads, but this model pairs consecutive value
     * heads with one key head. Each value head therefore gets a copy of its query and key. */
    heads = ggml_reshape_3d(context, heads, net->key_size, 1, ggml_nrows(heads));
    return in_temporary(lowering,
                        ggml_repeat_4d(context, heads, net->key_size,
                                       net->value_heads / net->key_heads, heads->ne[2], 1));
}

static Node *lower_delta_net(Lowering *lowering, const DeltaNetOp *net) {
    struct ggml_context *context = lowering->context;
    const int64_t size = net->value_size;
    const int64_t count = net->tiled ? net->key_heads : net->value_heads;
    Node *unit = unit_heads(lowering, net);
    Node *const heads[] = {view_heads(lowering, unit, size, 0, count),
                           view_heads(lowering, unit, size, count, count),
                           view_heads(lowering, operand(lowering, 0), size,
                                      2 * (int64_t)net->key_heads, net->value_heads)};
    Node *decay = ggml_add(context, operand(lowering, 1), held(lowering, HELD_DECAY_BIAS));
    decay = in_place(lowering, ggml_softplus(context, in_temporary(lowering, decay)));
    decay = in_place(lowering, ggml_mul(context, decay, held(lowering, HELD_DECAY_RATE)));
    Node *rate = in_temporary(lowering, ggml_sigmoid(context, operand(lowering, 2)));
    Node *states = states_of(lowering);
    Node *both =
        lower_delta_rule(context, heads, view_heads(lowering, decay, 1, 0, net->value_heads),
                         view_heads(lowering, rate, 1, 0, net->value_heads), states);
    if (both == NULL) {
        return NULL;
    }
    /* ggml returns one tensor: the rows of the result, followed by the new states. */
    const int64_t rows = (int64_t)lowering->shape->tokens * lowering->shape->streams;
    Node *result =
        ggml_view_2d(context, in_temporary(lowering, both), both->ne[0], rows, both->nb[1], 0);
    Node *latest = ggml_view_2d(context, both, states->ne[0], states->ne[1], states->nb[1],
                                ggml_nbytes(result));
    run_now(lowering, ggml_cpy(context, latest, states));
    return in_result(lowering, ggml_cont(context, result));
}

/* ---- The graph ---- */

/* Returns NULL for an op that has no lowering. */
static Node *lower_op(Lowering *lowering) {
    const Op *op = &lowering->current->op;
    switch (op->kind) {
    case OP_NORM:
        return lower_norm(lowering, &op->norm);
    case OP_MATMUL:
        return lower_matmul(lowering);
    case OP_SPLIT:
        return lower_split(lowering, &op->split);
    case OP_ROPE:
        return lower_rope(lowering, &op->rope);
    case OP_ATTENTION:
        return lower_attention(lowering, &op->attention);
    case OP_ACTIVATE:
        return lower_activate(lowering, op->activate);
    case OP_SCALE:
        return lower_scale(lowering, &op->scale);
    case OP_EXPERTS:
        return lower_experts(lowering, &op->experts);
    case OP_NEURONS:
        return lower_neurons(lowering, &op->neurons);
    case OP_CONVOLVE:
        return lower_convolve(lowering, &op->convolve);
    case OP_DELTA_NET:
        return lower_delta_net(lowering, &op->delta_net);
    case OP_ADD:
        return in_result(lowering,
                         ggml_add(lowering->context, operand(lowering, 0), operand(lowering, 1)));
    case OP_KEEP_OUTPUTS: {
        Node *ids = list_input(lowering, INPUT_OUTPUT_IDS, lowering->shape->outputs,
                               lowering->layout->output_ids);
        return in_result(lowering, ggml_get_rows(lowering->context, operand(lowering, 0), ids));
    }
    default:
        return NULL;
    }
}

/* Checks that each node fits its slot and runs on the device, as probes saw only sample shapes. */
static snug_status finish_nodes(const Lowering *lowering, snug_error *error) {
    if (lowering->misplaced != NULL) {
        return FAIL(error, SNUG_FAILED,
                    "it wants %s of scratch for %s, more than its answers promised",
                    size_format(node_bytes(lowering, lowering->misplaced)).text,
                    ggml_op_desc(lowering->misplaced));
    }
    for (Node *node = ggml_get_first_tensor(lowering->context); node != NULL;
         node = ggml_get_next_tensor(lowering->context, node)) {
        if ((node->view_src != NULL && ggml_backend_view_init(node) != GGML_STATUS_SUCCESS) ||
            (node->op != GGML_OP_NONE &&
             !ggml_backend_dev_supports_op(lowering->subgraph->device->handle, node))) {
            return FAIL(error, SNUG_FAILED, "it cannot run %s with a result of %ld x %ld x %ld",
                        ggml_op_desc(node), (long)node->ne[0], (long)node->ne[1],
                        (long)node->ne[2]);
        }
    }
    return SNUG_OK;
}

static void start_graph(const LoadedSubgraph *subgraph, LoweredGraph *result) {
    size_t capacity = MODULE_TENSORS_PER_GRAPH;
    for (uint32_t i = 0; i < subgraph->op_count; i++) {
        capacity += module_op_tensors(subgraph->ops[i].op.kind, subgraph->ops[i].experts_used);
    }
    if (result->context == NULL) {
        const size_t bytes =
            capacity * ggml_tensor_overhead() + ggml_graph_overhead_custom(capacity, false);
        result->context = ggml_init((struct ggml_init_params){.mem_size = bytes, .no_alloc = true});
    }
    ggml_reset(result->context);
    result->nodes = ggml_new_graph_custom(result->context, capacity, false);
    memset(result->inputs, 0, sizeof result->inputs);
}

snug_status lower_subgraph(const LoadedSubgraph *subgraph, LoweredGraph *result,
                           snug_error *error) {
    start_graph(subgraph, result);
    const PassShape *shape = &result->key.shape;
    Lowering lowering = {subgraph, result, result->context, &subgraph->device->layout,
                         .shape = shape};
    Node **values =
        memset(result->values, 0, (OP_MAX_INPUTS + subgraph->op_count) * sizeof(Node *));
    for (uint32_t i = 0; i < subgraph->head.input_count; i++) {
        if (value_rows(&lowering, subgraph->head.in[i].shape) > 0) {
            values[i] = input_value(&lowering, subgraph->head.in[i]);
            ggml_set_input(values[i]);
        }
    }
    for (uint32_t i = 0;
         i < subgraph->op_count && value_rows(&lowering, subgraph->ops[i].out.shape) > 0; i++) {
        lowering.current = &subgraph->ops[i];
        lowering.temporary_used = 0;
        Node *node = shape->warm_up && lowering.current->repeats
                         ? input_value(&lowering, lowering.current->out)
                         : lower_op(&lowering);
        if (node == NULL) {
            return FAIL(error, SNUG_FAILED, "op %d has no lowering", lowering.current->op.kind);
        }
        if (lowering.current->is_exported) {
            ggml_set_output(node);
        }
        /* Ops reuse scratch, so an op's nodes must enter the graph before the next op's. */
        values[OP_MAX_INPUTS + i] = run_now(&lowering, node);
    }
    return finish_nodes(&lowering, error);
}
