#include "graph/op.h"

#include "base/size.h"

#define FIELD(parameter) offsetof(Op, parameter)

static uint64_t convolve_state_floats(const Op *op) {
    return (uint64_t)op->convolve.columns * (op->convolve.taps - 1);
}

static uint64_t delta_net_state_floats(const Op *op) {
    return (uint64_t)op->delta_net.value_heads * op->delta_net.key_size * op->delta_net.value_size;
}

/* Each row starts with the op's name, the most inputs that it reads, and its kind of scratch. */
static const OpTraits traits[] = {
    [OP_EMBED] = {"embed", 0, OP_SCRATCH_NONE, .weights = OP_WEIGHTS_TABLE,
                  .matrix_field = FIELD(embed.table)},
    [OP_NORM] = {"norm", 1, OP_SCRATCH_NONE, .in_place = true,
                 .vector_fields = {FIELD(norm.weight), FIELD(norm.bias)}, .ggml_tensors = 8},
    [OP_MATMUL] = {"matmul", 2, OP_SCRATCH_MATMUL, .weights = OP_WEIGHTS_MATRIX,
                   .matrix_field = FIELD(matmul.matrix),
                   .vector_fields = {FIELD(matmul.scale), FIELD(matmul.bias)}, .ggml_tensors = 8},
    [OP_SPLIT] = {"split", 1, OP_SCRATCH_NONE, .ggml_tensors = 8},
    [OP_ANGLES] = {"angles", 0, OP_SCRATCH_NONE,
                   .vector_fields = {FIELD(angles.usual.divisors), FIELD(angles.extended.divisors)},
                   .fused_on_device = true},
    [OP_ROPE] = {"rope", 2, OP_SCRATCH_NONE, .in_place = true, .ggml_tensors = 8},
    [OP_ATTENTION] = {"attention", 3, OP_SCRATCH_ATTENTION,
                      .vector_fields = {FIELD(attention.sinks)}, .state = OP_STATE_KV_CACHE,
                      .state_field = FIELD(attention.state), .ggml_tensors = 32},
    [OP_ACTIVATE] = {"activate", 2, OP_SCRATCH_NONE, .in_place = true, .ggml_tensors = 8},
    [OP_ADD] = {"add", 2, OP_SCRATCH_NONE, .in_place = true, .ggml_tensors = 8},
    [OP_SCALE] = {"scale", 1, OP_SCRATCH_NONE, .in_place = true,
                  .vector_fields = {FIELD(scale.vector)}, .ggml_tensors = 8},
    [OP_ROUTE] = {"route", 1, OP_SCRATCH_NONE, .vector_fields = {FIELD(route.scales)},
                  .fused_on_device = true},
    [OP_EXPERTS] = {"experts", 2, OP_SCRATCH_EXPERTS, .weights = OP_WEIGHTS_EXPERTS,
                    .vector_fields = {FIELD(experts.biases[EXPERT_GATE]),
                                      FIELD(experts.biases[EXPERT_UP]),
                                      FIELD(experts.biases[EXPERT_DOWN]),
                                      FIELD(experts.scales[EXPERT_GATE]),
                                      FIELD(experts.scales[EXPERT_UP])},
                    .ggml_tensors = 40},
    [OP_NEURONS] = {"neurons", 3, OP_SCRATCH_NEURONS, .weights = OP_WEIGHTS_NEURONS,
                    .vector_fields = {FIELD(neurons.gate_bias), FIELD(neurons.down_bias)},
                    .ggml_tensors = 32},
    [OP_CONVOLVE] = {"convolve", 1, OP_SCRATCH_NONE, .vector_fields = {FIELD(convolve.kernel)},
                     .state = OP_STATE_RECURRENT, .state_field = FIELD(convolve.state),
                     .recurrent_floats = convolve_state_floats, .ggml_tensors = 16},
    [OP_DELTA_NET] = {"delta", 3, OP_SCRATCH_DELTA_NET,
                      .vector_fields = {FIELD(delta_net.decay_rate), FIELD(delta_net.decay_bias)},
                      .state = OP_STATE_RECURRENT, .state_field = FIELD(delta_net.state),
                      .recurrent_floats = delta_net_state_floats, .ggml_tensors = 32},
    [OP_KEEP_OUTPUTS] = {"keep", 1, OP_SCRATCH_NONE, .ggml_tensors = 8},
    [OP_DEVICE] = {"device", 3, .scratch = OP_SCRATCH_NONE},
    [OP_RECEIVE] = {"receive", 0, .scratch = OP_SCRATCH_NONE},
    [OP_SEND] = {"send", 1, .scratch = OP_SCRATCH_NONE},
    [OP_CONCAT] = {"concat", 2, .scratch = OP_SCRATCH_NONE},
    [OP_RECALL] = {"recall", 1, .scratch = OP_SCRATCH_NONE},
};
_Static_assert(COUNT_OF(traits) == OP_KIND_COUNT, "every kind of op needs a row of traits");

const OpTraits *op_traits(OpKind kind) {
    return &traits[kind];
}

static int32_t read_field(const Op *op, uint8_t field) {
    return field == 0 ? NO_ID : *(const int32_t *)((const char *)op + field);
}

MatrixId op_matrix(const Op *op) {
    const OpTraits *row = &traits[op->kind];
    return row->weights == OP_WEIGHTS_MATRIX ? read_field(op, row->matrix_field) : NO_ID;
}

MatrixId op_table(const Op *op) {
    const OpTraits *row = &traits[op->kind];
    return row->weights == OP_WEIGHTS_TABLE ? read_field(op, row->matrix_field) : NO_ID;
}

VectorId op_vector(const Op *op, uint32_t index) {
    return read_field(op, traits[op->kind].vector_fields[index]);
}

uint64_t op_recurrent_floats(const Op *op) {
    return traits[op->kind].state == OP_STATE_RECURRENT ? traits[op->kind].recurrent_floats(op) : 0;
}

uint32_t op_state(const Op *op) {
    return (uint32_t)read_field(op, traits[op->kind].state_field);
}
