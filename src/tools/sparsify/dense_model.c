#include "tools/sparsify/dense_model.h"

#include "base/size.h"
#include "base/text_view.h"
#include "quant/blocks.h"

#include <strings.h>

#define RANK_STEP 32
/* By default a predictor has this share of its FFN's weights, as PowerInfer's own have. */
#define DEFAULT_SHARE 0.125

const ExportTensor *dense_model_tensor(const DenseModel *model, WeightRole role, uint32_t layer,
                                       bool bias) {
    for (uint32_t i = 0; i < model->contents->tensor_count; i++) {
        const ExportTensor *entry = &model->contents->tensors[i];
        if (entry->role == role && entry->layer == layer &&
            ends_caseless(entry->name, ".bias") == bias) {
            return entry;
        }
    }
    return NULL;
}

/* Returns the op that computes a value, looking through the op that only selects output rows. */
static const Op *producer(const Graph *graph, ValueId value) {
    for (uint32_t i = 0; i < graph->op_count; i++) {
        if (graph->ops[i].out == value) {
            return graph->ops[i].kind == OP_KEEP_OUTPUTS ? producer(graph, graph->ops[i].in[0])
                                                         : &graph->ops[i];
        }
    }
    return NULL;
}

/* Returns the op that wrote `op`'s first input, or NULL if that op is of another kind. */
static const Op *fed_by(const Graph *graph, const Op *op, OpKind kind) {
    const Op *earlier = op ? producer(graph, op->in[0]) : NULL;
    return earlier && earlier->kind == kind ? earlier : NULL;
}

static snug_status require_relu(const Checkpoint *checkpoint, const Graph *graph,
                                snug_error *error) {
    if (checkpoint->has_predictors) {
        return FAIL(error, SNUG_BAD_MODEL,
                    "%s has predictors already. Run it as it is, or sparsify the original "
                    "checkpoint",
                    checkpoint->path);
    }
    if (graph->expert_count > 0) {
        return FAIL(error, SNUG_BAD_MODEL,
                    "%s is a mixture of experts, not a ReLU model: its routers already skip most "
                    "of its weights. Run it as it is",
                    checkpoint->path);
    }
    for (const Op *op = graph->ops; op < graph->ops + graph->op_count; op++) {
        if (op->kind == OP_ACTIVATE && op->activate != ACTIVATION_RELU) {
            const bool is_gelu =
                op->activate == ACTIVATION_GELU || op->activate == ACTIVATION_GELU_TANH;
            return FAIL(error, SNUG_BAD_MODEL,
                        "%s is not sparse enough: it uses %s, not ReLU, so none of its neurons is "
                        "ever silent. Use a ReLU model, such as OPT, ReluLLaMA or ReluFalcon%s",
                        checkpoint->path, is_gelu ? "GELU" : "SiLU",
                        checkpoint->format == FORMAT_GGUF
                            ? ", from its original folder: GGUF does not record the activation"
                            : "");
        }
    }
    return SNUG_OK;
}

/* An FFN is a chain of a norm, a matmul, a ReLU and another matmul. */
static bool find_values(const Graph *graph, DenseModel *model) {
    uint32_t found = 0;
    for (const Op *op = graph->ops; op < graph->ops + graph->op_count; op++) {
        const Op *relu = op_matrix(op) != NO_ID ? fed_by(graph, op, OP_ACTIVATE) : NULL;
        const Op *norm = fed_by(graph, fed_by(graph, relu, OP_MATMUL), OP_NORM);
        if (norm && op->layer == found) {
            model->layers[found++] =
                (DenseLayer){.input = producer(graph, norm->in[0])->out, .activations = relu->out};
            model->neurons = graph->values[relu->out].width;
            model->norm = norm->norm;
            model->op_count = (uint32_t)(relu - graph->ops) + 1;
        }
    }
    return found == model->layer_count;
}

static bool find_tensors(DenseModel *model) {
    const WeightRole gate_role =
        dense_model_tensor(model, ROLE_GATE, 0, false) ? ROLE_GATE : ROLE_UP;
    const WeightRole norm = dense_model_tensor(model, ROLE_FFN_NORM, 0, false) ? ROLE_FFN_NORM
                            : dense_model_tensor(model, ROLE_PARALLEL_FFN_NORM, 0, false)
                                ? ROLE_PARALLEL_FFN_NORM
                                : ROLE_ATTENTION_NORM;
    model->matrices = gate_role == ROLE_GATE ? 3 : 2;
    for (uint32_t i = 0; i < model->layer_count; i++) {
        DenseLayer *layer = &model->layers[i];
        layer->gate = dense_model_tensor(model, gate_role, i, false);
        layer->gate_bias = dense_model_tensor(model, gate_role, i, true);
        layer->gain = dense_model_tensor(model, norm, i, false);
        layer->norm_bias = dense_model_tensor(model, norm, i, true);
        if (!layer->gate || !layer->gain) {
            return false;
        }
    }
    return true;
}

static snug_status choose_type(DenseModel *model, const char *type, snug_error *error) {
    if (!type || strcasecmp(type, "auto") == 0) {
        const RowFormat *stored = &model->layers[0].gate->source.format;
        type = stored->bytes < stored->columns ? "Q4_0" : "F16";
    }
    if (strcasecmp(type, "F16") != 0 && strcasecmp(type, "Q4_0") != 0) {
        return FAIL(error, SNUG_BAD_USAGE, "a PowerInfer file is F16 or Q4_0, not '%s'", type);
    }
    return mix_find(type, &model->mix, error);
}

double predictor_share(const DenseModel *model) {
    const double width = model->width, neurons = model->neurons;
    return model->rank * (width + neurons) / (model->matrices * width * neurons);
}

static snug_status choose_rank(DenseModel *model, uint32_t rank, snug_error *error) {
    const uint64_t max_rank = size_round_up(model->width, RANK_STEP);
    if (rank % RANK_STEP != 0 || rank > max_rank) {
        return FAIL(error, SNUG_BAD_USAGE,
                    "--predictor-rank takes a multiple of %d, up to %u for this model, not %u",
                    RANK_STEP, (uint32_t)max_rank, rank);
    }
    model->rank = RANK_STEP;
    const uint64_t steps = (uint64_t)(DEFAULT_SHARE / predictor_share(model) + 0.5);
    model->rank = rank ? rank : (uint32_t)size_max(steps, 1) * RANK_STEP;
    /* Four bits would blur the scores, and sixteen would double what every token reads. */
    model->expand = row_format_of(TYPE_Q8_0, model->rank);
    model->reduce = row_format_of(model->width % BLOCK_VALUES ? TYPE_F16 : TYPE_Q8_0, model->width);
    return SNUG_OK;
}

snug_status dense_model_init(Ledger *ledger, const Checkpoint *checkpoint, const Graph *graph,
                             const char *type, uint32_t rank, DenseModel *model,
                             snug_error *error) {
    *model = (DenseModel){.checkpoint = checkpoint,
                          .layer_count = graph->layers,
                          .width = graph->width,
                          .context = graph->trained_context};
    TRY(require_relu(checkpoint, graph, error));
    TRY(model_export_create_relu(ledger, checkpoint, &model->contents, error));
    model->layers = arena_alloc(&model->contents->arena, graph->layers * sizeof *model->layers);
    if (!model->layers) {
        return FAIL_MEMORY(ledger, "the list of layers", error);
    }
    const bool known = export_is_architecture(model->contents, "llama") ||
                       export_is_architecture(model->contents, "falcon") ||
                       export_is_architecture(model->contents, "opt");
    if (!known || !find_values(graph, model) || !find_tensors(model)) {
        return FAIL(error, SNUG_BAD_MODEL,
                    "a PowerInfer file holds a Llama, Mistral, Falcon or OPT, but %s is a %s. Run "
                    "it as it is",
                    checkpoint->path, graph->architecture);
    }
    TRY(choose_type(model, type, error));
    return choose_rank(model, rank, error);
}
