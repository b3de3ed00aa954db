#include "model/export.h"

#include "model/binding.h"
#include "model/blocks/blocks.h"
#include "model/export_keys.h"

#include <string.h>

/* A fused QKV becomes at most three tensors, and RoPE adds at most two. */
#define MOST_PARTS 3
#define MOST_COMPUTED 2

typedef struct exporter {
    builder *b;
    model_export *out;
    tensor_names names;
    export_tensor *tensors;
    weight *zero_vectors;
} exporter;

static export_tensor *add_tensor(exporter *e, weight_role role, uint32_t layer, bool is_bias) {
    settings *reader = &e->b->settings;
    const tensor_name name = names_spell(&e->names, (name_choice){.role = role, .layer = layer},
                                         is_bias ? ".bias" : ".weight");
    export_tensor *added = &e->tensors[e->out->tensor_count++];
    *added = (export_tensor){.name = arena_copy_text(reader->memory, name.text, strlen(name.text)),
                             .role = role,
                             .layer = role >= ROLE_FIRST_IN_LAYER ? layer : 0};
    if (!added->name) {
        settings_out_of_memory(reader);
    }
    return added;
}

static void add_divisors(exporter *e, weight_role role, const float *divisors) {
    if (!divisors) {
        return;
    }
    export_tensor *added = add_tensor(e, role, 0, false);
    added->is_vector = true;
    added->rows = 1;
    added->columns = e->b->design.rope.pairs;
    added->values = divisors;
    if (!e->b->kind->gguf.rope_divisors) {
        e->out->caveat = "llama.cpp does not load this architecture with this RoPE scaling";
    }
}

/* One-dimensional, where `binding` also has vectors of several rows. */
static bool is_one_row(const binding *use) {
    return (use->kind == BOUND_VECTOR || use->kind == BOUND_BIAS ||
            use->role == ROLE_SHARED_ROUTER) &&
           use->source.rows == 1;
}

static uint32_t output_count(const binding *use) {
    return is_one_row(use) ? use->source.format.columns : use->source.rows;
}

/* Takes `outputs` rows of a matrix, or as many values of a vector. */
static export_tensor *add_outputs(exporter *e, const binding *use, weight_role role,
                                  uint32_t outputs, const uint32_t *order) {
    export_tensor *added = add_tensor(e, role, use->layer, use->kind == BOUND_BIAS);
    added->is_vector = is_one_row(use);
    added->is_small = use->kind == BOUND_VECTOR || use->kind == BOUND_BIAS;
    added->rows = added->is_vector ? 1 : outputs;
    added->columns = added->is_vector ? outputs : use->source.format.columns;
    added->source = use->source;
    *(added->is_vector ? &added->column_order : &added->order) = order;
    added->unit_rows = role == ROLE_HEAD && !added->is_vector && e->b->design.unit_head_rows;
    added->plus_one = use->plus_one;
    added->negative_exp = use->negative_exp;
    if (use->kind == BOUND_EXPERTS) {
        added->experts = e->b->experts + use->first_expert;
    }
    return added;
}

/* For `count` lines that end with the value heads' own: llama.cpp wants those of the first value
 * head of each key head, then those of the second. */
static const uint32_t *order_value_heads(exporter *e, uint32_t count, uint32_t head_lines) {
    const delta_design *delta = &e->b->design.delta;
    const uint32_t first = count - delta->value_heads * head_lines;
    uint32_t *order = settings_alloc(&e->b->settings, count * sizeof *order);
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

static void add_delta_part(exporter *e, const binding *use) {
    const uint32_t size = e->b->design.delta.value_size, outputs = output_count(use);
    if (use->role == ROLE_DELTA_OUTPUT) {
        add_outputs(e, use, use->role, outputs, NULL)->column_order =
            order_value_heads(e, use->source.format.columns, size);
        return;
    }
    const bool whole_heads = use->role == ROLE_DELTA_QKV || use->role == ROLE_DELTA_GATE ||
                             use->role == ROLE_DELTA_KERNEL;
    add_outputs(e, use, use->role, outputs, order_value_heads(e, outputs, whole_heads ? size : 1));
}

/* Writes which outputs of `use` become the queries, keys or values, and returns how many. */
static uint32_t order_part(const builder *b, const binding *use, weight_role part,
                           uint32_t *order) {
    const uint32_t size = b->design.head_size;
    const bool to_adjacent = b->kind->gguf.adjacent_pairs && part != ROLE_VALUE &&
                             b->design.positions == POSITIONS_ROTARY;
    uint32_t width;
    const split_op columns = block_qkv_columns(b, part, &width);
    for (uint32_t i = 0; i < width; i++) {
        const uint32_t in_head = i % size;
        const uint32_t c = to_adjacent ? i - in_head + in_head / 2 + in_head % 2 * (size / 2) : i;
        order[i] = use->role == ROLE_QKV
                       ? columns.first + c / columns.run * columns.stride + c % columns.run
                       : c;
    }
    return width;
}

static void add_attention_input(exporter *e, const binding *use) {
    uint32_t *order = settings_alloc(&e->b->settings, output_count(use) * sizeof *order);
    if (!order) {
        return;
    }
    e->b->layer = use->layer; /* the sizes of heads may depend on it */
    const bool was_fused = use->role == ROLE_QKV;
    const bool stays_fused = was_fused && e->b->kind->gguf.fused_qkv;
    uint32_t done = 0;
    for (weight_role part = ROLE_QUERY; part <= ROLE_VALUE; part++) {
        if (was_fused || part == use->role) {
            const uint32_t width = order_part(e->b, use, part, order + done);
            if (!stays_fused) {
                add_outputs(e, use, part, width, order + done);
            }
            done += width;
        }
    }
    if (stays_fused) {
        add_outputs(e, use, ROLE_QKV, done, order);
    }
}

static void add_binding(exporter *e, const binding *use) {
    const bool is_raw = !builder_reads_gguf(e->b);
    const bool is_turned =
        e->b->kind->gguf.adjacent_pairs && (use->role == ROLE_QUERY || use->role == ROLE_KEY);
    if (use->kind == BOUND_PACKER_BIAS) {
        e->zero_vectors[e->out->zero_vector_count++] = use->source;
    } else if (is_raw && (use->role == ROLE_QKV || is_turned)) {
        add_attention_input(e, use);
    } else if (is_raw && use->role >= ROLE_DELTA_QKV && use->role != ROLE_DELTA_NORM) {
        add_delta_part(e, use);
    } else {
        add_outputs(e, use, use->role, output_count(use), NULL);
    }
    if (use->role == ROLE_HEAD && use->kind == BOUND_MATRIX) {
        e->out->tied = false;
    }
}

static bool holds_divisors(const binding *use) {
    return use->role == ROLE_ROPE_DIVISORS || use->role == ROLE_ROPE_SHORT_DIVISORS ||
           use->role == ROLE_ROPE_LONG_DIVISORS;
}

static void describe_file(builder *b, model_export *out) {
    const binding *uses = b->bindings.data;
    const size_t use_count = b->bindings.size / sizeof *uses;
    settings *reader = &b->settings;
    exporter e = {.b = b, .out = out, .names = binding_gguf_names(b->kind)};
    e.tensors =
        settings_alloc(reader, (use_count * MOST_PARTS + MOST_COMPUTED) * sizeof *e.tensors);
    e.zero_vectors = settings_alloc(reader, use_count * sizeof *e.zero_vectors);
    /* A model that GGUF cannot hold may have tensors that it has no names for. */
    if (!e.tensors || !e.zero_vectors || reader->beyond_gguf) {
        return;
    }
    const design *shape = &b->design;
    *out = (model_export){.experts = shape->experts.count,
                          .tensors = e.tensors,
                          .zero_vectors = e.zero_vectors,
                          .layers = shape->layers,
                          .heads = shape->heads,
                          .kv_heads = shape->kv_heads,
                          .vocabulary = shape->vocabulary,
                          .tied = true};
    out->metadata = export_keys(b, &out->caveat);

    const rope_settings *rope = &shape->rope;
    add_divisors(&e, rope->extended_divisors ? ROLE_ROPE_SHORT_DIVISORS : ROLE_ROPE_DIVISORS,
                 rope->divisors);
    if (b->kind->gguf.needs_divisors && !builder_reads_gguf(b) && !rope->divisors) {
        reader->beyond_gguf = "rope_type";
    }
    add_divisors(&e, ROLE_ROPE_LONG_DIVISORS, rope->extended_divisors);
    /* Stored divisors go where computed ones do, so that converting again changes no byte. */
    for (size_t i = 0; i < use_count; i++) {
        if (holds_divisors(&uses[i])) {
            add_binding(&e, &uses[i]);
        }
    }
    for (size_t i = 0; i < use_count; i++) {
        if (!holds_divisors(&uses[i])) {
            add_binding(&e, &uses[i]);
        }
    }
    const char *caveat = b->kind->llama_cpp_caveat ? b->kind->llama_cpp_caveat(shape) : NULL;
    out->caveat = caveat ? caveat : out->caveat;
}

static snug_status create(ledger *book, const checkpoint *source, bool holds_relu,
                          model_export **created, snug_error *error) {
    *created = NULL;
    model_export *out = ledger_alloc(book, sizeof *out);
    if (!out) {
        return FAIL_MEMORY(book, "the list of GGUF tensors", error);
    }
    builder b;
    snug_status status = builder_run(&b, book, source, error);
    if (status == SNUG_OK) {
        /* The activation is read first, so any other obstacle has taken its place. */
        if (holds_relu && b.design.activation == ACTIVATION_RELU &&
            b.settings.beyond_gguf == b.kind->keys->activation) {
            b.settings.beyond_gguf = NULL;
        }
        describe_file(&b, out);
        if (source->has_predictors) {
            settings_refuse(&b.settings, "a PowerInfer file cannot be converted: run it as it is, "
                                         "or give the original checkpoint");
        }
        if (b.design.draft_layers) {
            settings_refuse(&b.settings,
                            "this file's layers for multi-token prediction cannot be "
                            "converted: run it as it is, or convert the original folder");
        }
        if (b.settings.beyond_gguf) {
            settings_refuse(&b.settings,
                            "GGUF cannot hold this model's %s, so the file would give other "
                            "answers: run the checkpoint as it is",
                            b.settings.beyond_gguf);
        }
        status = b.settings.status;
    }
    if (status == SNUG_OK) {
        out->memory = b.model->memory;
        b.model->memory = (arena){.book = book};
        *created = out;
    } else {
        ledger_free(out);
    }
    builder_release(&b);
    return status;
}

snug_status model_export_create(ledger *book, const checkpoint *source, model_export **created,
                                snug_error *error) {
    return create(book, source, false, created, error);
}

snug_status model_export_create_relu(ledger *book, const checkpoint *source, model_export **created,
                                     snug_error *error) {
    return create(book, source, true, created, error);
}

void model_export_free(model_export *contents) {
    if (contents) {
        arena_release(&contents->memory);
        ledger_free(contents);
    }
}
