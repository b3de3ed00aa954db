#include "model/export.h"

#include "model/binding.h"
#include "model/blocks/blocks.h"
#include "model/export_keys.h"

#include <string.h>

/* A fused QKV becomes at most three tensors, and RoPE adds at most two. */
#define MOST_PARTS 3
#define MOST_COMPUTED 2

typedef struct Exporter {
    Builder *builder;
    ModelExport *out;
    TensorNames names;
    ExportTensor *tensors;
    Weight *zero_vectors;
} Exporter;

static ExportTensor *add_tensor(Exporter *exporter, WeightRole role, uint32_t layer, bool is_bias) {
    SettingsReader *reader = &exporter->builder->settings;
    const TensorName name =
        names_spell(&exporter->names, (NameChoice){.role = role, .layer = layer},
                    is_bias ? ".bias" : ".weight");
    ExportTensor *added = &exporter->tensors[exporter->out->tensor_count++];
    *added = (ExportTensor){.name = arena_copy_text(reader->arena, name.text, strlen(name.text)),
                            .role = role,
                            .layer = role >= ROLE_FIRST_IN_LAYER ? layer : 0};
    if (!added->name) {
        settings_out_of_memory(reader);
    }
    return added;
}

static void add_divisors(Exporter *exporter, WeightRole role, const float *divisors) {
    if (!divisors) {
        return;
    }
    ExportTensor *added = add_tensor(exporter, role, 0, false);
    added->is_vector = true;
    added->rows = 1;
    added->columns = exporter->builder->config.rope.pairs;
    added->values = divisors;
    if (!exporter->builder->architecture->gguf.rope_divisors) {
        exporter->out->caveat = "llama.cpp does not load this architecture with this RoPE scaling";
    }
}

/* One-dimensional, where `binding` also has vectors of several rows. */
static bool is_one_row(const Binding *use) {
    return (use->kind == BOUND_VECTOR || use->kind == BOUND_BIAS ||
            use->role == ROLE_SHARED_ROUTER) &&
           use->source.rows == 1;
}

static uint32_t output_count(const Binding *use) {
    return is_one_row(use) ? use->source.format.columns : use->source.rows;
}

/* Takes `outputs` rows of a matrix, or as many values of a vector. */
static ExportTensor *add_outputs(Exporter *exporter, const Binding *use, WeightRole role,
                                 uint32_t outputs, const uint32_t *order) {
    ExportTensor *added = add_tensor(exporter, role, use->layer, use->kind == BOUND_BIAS);
    added->is_vector = is_one_row(use);
    added->is_small = use->kind == BOUND_VECTOR || use->kind == BOUND_BIAS;
    added->rows = added->is_vector ? 1 : outputs;
    added->columns = added->is_vector ? outputs : use->source.format.columns;
    added->source = use->source;
    *(added->is_vector ? &added->column_order : &added->order) = order;
    added->unit_rows =
        role == ROLE_HEAD && !added->is_vector && exporter->builder->config.unit_head_rows;
    added->plus_one = use->plus_one;
    added->negative_exp = use->negative_exp;
    if (use->kind == BOUND_EXPERTS) {
        added->experts = exporter->builder->experts + use->first_expert;
    }
    return added;
}

/* For `count` lines that end with the value heads' own: llama.cpp wants those of the first value
 * head of each key head, then those of the second. */
static const uint32_t *order_value_heads(Exporter *exporter, uint32_t count, uint32_t head_lines) {
    const DeltaNetConfig *delta = &exporter->builder->config.delta;
    const uint32_t first = count - delta->value_heads * head_lines;
    uint32_t *order = settings_alloc(&exporter->builder->settings, count * sizeof *order);
    for (uint32_t i = 0; order && i < first; i++) {
        order[i] = i;
    }
    for (uint32_t i = 0; order && first + i < count; i++) {
        const uint32_t head = i / head_lines;
        const uint32_t stored = head % delta->key_heads * (delta->value_heads / delta->key_heads) +
                                head / delta->key_heads;
        order[first + i] = first + stored * head_lines + i % head_lines;
    }
    return order;
}

static void add_delta_part(Exporter *exporter, const Binding *use) {
    const uint32_t size = exporter->builder->config.delta.value_size, outputs = output_count(use);
    if (use->role == ROLE_DELTA_OUTPUT) {
        add_outputs(exporter, use, use->role, outputs, NULL)->column_order =
            order_value_heads(exporter, use->source.format.columns, size);
        return;
    }
    const bool whole_heads = use->role == ROLE_DELTA_QKV || use->role == ROLE_DELTA_GATE ||
                             use->role == ROLE_DELTA_KERNEL;
    add_outputs(exporter, use, use->role, outputs,
                order_value_heads(exporter, outputs, whole_heads ? size : 1));
}

/* Writes which outputs of `use` become the queries, keys or values, and returns how many. */
static uint32_t order_part(const Builder *builder, const Binding *use, WeightRole part,
                           uint32_t *order) {
    const uint32_t size = builder->config.head_size;
    const bool to_adjacent = builder->architecture->gguf.adjacent_pairs && part != ROLE_VALUE &&
                             builder->config.positions == POSITIONS_ROTARY;
    uint32_t width;
    const SplitOp columns = block_qkv_columns(builder, part, &width);
    for (uint32_t i = 0; i < width; i++) {
        const uint32_t in_head = i % size;
        const uint32_t c = to_adjacent ? i - in_head + in_head / 2 + in_head % 2 * (size / 2) : i;
        order[i] = use->role == ROLE_QKV
                       ? columns.first + c / columns.run * columns.stride + c % columns.run
                       : c;
    }
    return width;
}

static void add_attention_input(Exporter *exporter, const Binding *use) {
    uint32_t *order =
        settings_alloc(&exporter->builder->settings, output_count(use) * sizeof *order);
    if (!order) {
        return;
    }
    exporter->builder->layer = use->layer; /* the sizes of heads may depend on it */
    const bool was_fused = use->role == ROLE_QKV;
    const bool stays_fused = was_fused && exporter->builder->architecture->gguf.fused_qkv;
    uint32_t done = 0;
    for (WeightRole part = ROLE_QUERY; part <= ROLE_VALUE; part++) {
        if (was_fused || part == use->role) {
            const uint32_t width = order_part(exporter->builder, use, part, order + done);
            if (!stays_fused) {
                add_outputs(exporter, use, part, width, order + done);
            }
            done += width;
        }
    }
    if (stays_fused) {
        add_outputs(exporter, use, ROLE_QKV, done, order);
    }
}

static void add_binding(Exporter *exporter, const Binding *use) {
    const bool is_raw = !builder_reads_gguf(exporter->builder);
    const bool is_turned = exporter->builder->architecture->gguf.adjacent_pairs &&
                           (use->role == ROLE_QUERY || use->role == ROLE_KEY);
    if (use->kind == BOUND_PACKER_BIAS) {
        exporter->zero_vectors[exporter->out->zero_vector_count++] = use->source;
    } else if (is_raw && (use->role == ROLE_QKV || is_turned)) {
        add_attention_input(exporter, use);
    } else if (is_raw && use->role >= ROLE_DELTA_QKV && use->role != ROLE_DELTA_NORM) {
        add_delta_part(exporter, use);
    } else {
        add_outputs(exporter, use, use->role, output_count(use), NULL);
    }
    if (use->role == ROLE_HEAD && use->kind == BOUND_MATRIX) {
        exporter->out->tied = false;
    }
}

static bool holds_divisors(const Binding *use) {
    return use->role == ROLE_ROPE_DIVISORS || use->role == ROLE_ROPE_SHORT_DIVISORS ||
           use->role == ROLE_ROPE_LONG_DIVISORS;
}

static void describe_file(Builder *builder, ModelExport *out) {
    const Binding *uses = builder->bindings.data;
    const size_t use_count = builder->bindings.size / sizeof *uses;
    SettingsReader *reader = &builder->settings;
    Exporter exporter = {
        .builder = builder, .out = out, .names = binding_gguf_names(builder->architecture)};
    exporter.tensors =
        settings_alloc(reader, (use_count * MOST_PARTS + MOST_COMPUTED) * sizeof *exporter.tensors);
    exporter.zero_vectors = settings_alloc(reader, use_count * sizeof *exporter.zero_vectors);
    /* A model that GGUF cannot hold may have tensors that it has no names for. */
    if (!exporter.tensors || !exporter.zero_vectors || reader->beyond_gguf) {
        return;
    }
    const ModelConfig *config = &builder->config;
    *out = (ModelExport){.experts = config->experts.count,
                         .tensors = exporter.tensors,
                         .zero_vectors = exporter.zero_vectors,
                         .layers = config->layers,
                         .heads = config->heads,
                         .kv_heads = config->kv_heads,
                         .vocabulary = config->vocabulary,
                         .tied = true};
    out->metadata = export_keys(builder, &out->caveat);

    const RopeSettings *rope = &config->rope;
    add_divisors(&exporter, rope->extended_divisors ? ROLE_ROPE_SHORT_DIVISORS : ROLE_ROPE_DIVISORS,
                 rope->divisors);
    if (builder->architecture->gguf.needs_divisors && !builder_reads_gguf(builder) &&
        !rope->divisors) {
        reader->beyond_gguf = "rope_type";
    }
    add_divisors(&exporter, ROLE_ROPE_LONG_DIVISORS, rope->extended_divisors);
    /* Stored divisors go where computed ones do, so that converting again changes no byte. */
    for (size_t i = 0; i < use_count; i++) {
        if (holds_divisors(&uses[i])) {
            add_binding(&exporter, &uses[i]);
        }
    }
    for (size_t i = 0; i < use_count; i++) {
        if (!holds_divisors(&uses[i])) {
            add_binding(&exporter, &uses[i]);
        }
    }
    const char *caveat = builder->architecture->llama_cpp_caveat
                             ? builder->architecture->llama_cpp_caveat(config)
                             : NULL;
    out->caveat = caveat ? caveat : out->caveat;
}

static snug_status create(Ledger *ledger, const Checkpoint *checkpoint, bool holds_relu,
                          ModelExport **created, snug_error *error) {
    *created = NULL;
    ModelExport *out = ledger_alloc(ledger, sizeof *out);
    if (!out) {
        return FAIL_MEMORY(ledger, "the list of GGUF tensors", error);
    }
    Builder builder;
    snug_status status = builder_run(&builder, ledger, checkpoint, error);
    if (status == SNUG_OK) {
        /* The activation is read first, so any other obstacle has taken its place. */
        if (holds_relu && builder.config.activation == ACTIVATION_RELU &&
            builder.settings.beyond_gguf == builder.architecture->keys->activation) {
            builder.settings.beyond_gguf = NULL;
        }
        describe_file(&builder, out);
        if (checkpoint->has_predictors) {
            settings_refuse(&builder.settings,
                            "a PowerInfer file cannot be converted: run it as it is, "
                            "or give the original checkpoint");
        }
        if (builder.config.draft_layers) {
            settings_refuse(&builder.settings,
                            "this file's layers for multi-token prediction cannot be "
                            "converted: run it as it is, or convert the original folder");
        }
        if (builder.settings.beyond_gguf) {
            settings_refuse(&builder.settings,
                            "GGUF cannot hold this model's %s, so the file would give other "
                            "answers: run the checkpoint as it is",
                            builder.settings.beyond_gguf);
        }
        status = builder.settings.status;
    }
    if (status == SNUG_OK) {
        out->arena = builder.graph->arena;
        builder.graph->arena = (Arena){.ledger = ledger};
        *created = out;
    } else {
        ledger_free(out);
    }
    builder_release(&builder);
    return status;
}

snug_status model_export_create(Ledger *ledger, const Checkpoint *checkpoint, ModelExport **created,
                                snug_error *error) {
    return create(ledger, checkpoint, false, created, error);
}

snug_status model_export_create_relu(Ledger *ledger, const Checkpoint *checkpoint,
                                     ModelExport **created, snug_error *error) {
    return create(ledger, checkpoint, true, created, error);
}

void model_export_free(ModelExport *contents) {
    if (contents) {
        arena_release(&contents->arena);
        ledger_free(contents);
    }
}
