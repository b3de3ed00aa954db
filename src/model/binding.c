#include "model/binding.h"

#include "base/size.h"

#include <inttypes.h>
#include <string.h>

/* Buffers that follow from the settings, and packers' records that no weight's value needs. */
static const char *const harmless_endings[] = {
    ".inv_freq",    ".cos_cached",     ".sin_cached", ".attn.bias",    ".attn.masked_bias",
    ".future_mask", "decoder.version", ".g_idx",      ".weight_g_idx", ".weight_shape",
    ".input_scale", ".k_scale",        ".v_scale",    ".kv_scale",
};

static bool starts_with(const char *text, const char *start) {
    return strncmp(text, start, strlen(start)) == 0;
}

static bool is_gguf(const builder *b) {
    return b->source->format == FORMAT_GGUF;
}

static tensor_name spell(const builder *b, weight_role role, const char *suffix) {
    return names_spell(&b->names, role, b->layer, suffix);
}

static const tensor *find(const builder *b, weight_role role, const char *suffix) {
    return checkpoint_find(b->source, spell(b, role, suffix).text);
}

/* A checkpoint saved from the bare model, as GPT-2's was, lacks the trunk's prefix. */
static bool has_trunk_prefix(const builder *b) {
    for (uint32_t i = 0; i < b->source->tensor_count; i++) {
        if (starts_with(b->source->tensors[i].name, b->names.trunk)) {
            return true;
        }
    }
    return false;
}

static void take_gguf_vocabulary(builder *b) {
    const tensor *table = find(b, ROLE_TOKEN_TABLE, ".weight");
    if (!table || table->rank == 0) {
        return;
    }
    if (table->shape[0] == 0 || table->shape[0] > MAX_VOCABULARY) {
        settings_refuse(&b->settings, "%s has %" PRIu64 " rows, but a vocabulary has from 1 to %u",
                        table->name, table->shape[0], MAX_VOCABULARY);
        return;
    }
    b->design.vocabulary = (uint32_t)table->shape[0];
}

void binding_start(builder *b) {
    if (is_gguf(b)) {
        b->names = gguf_names;
        take_gguf_vocabulary(b);
        return;
    }
    b->names = (tensor_names){.modules[ROLE_HEAD] = "lm_head"};
    if (b->kind->family_names) {
        names_merge(&b->names, b->kind->family_names);
    }
    names_merge(&b->names, b->kind->names);
    if (!has_trunk_prefix(b)) {
        b->names.trunk = "";
    }
}

bool binding_exists(const builder *b, weight_role role) {
    return b->names.modules[role] && weight_exists(b->source, spell(b, role, "").text);
}

static matrix_id bind_module(builder *b, weight_role role, weight_role stored_as, uint32_t rows,
                             uint32_t columns, unsigned flags) {
    binding use = {.kind = BOUND_MATRIX, .role = role, .layer = b->layer};
    if (builder_ok(b)) {
        b->settings.status = weight_bind(b->source, spell(b, stored_as, "").text, rows, columns,
                                         flags, &use.source, b->settings.error);
    }
    builder_append(b, &b->bindings, &use, sizeof use);
    return builder_append(b, &b->matrices, &use.source, sizeof use.source);
}

matrix_id bind_matrix(builder *b, weight_role role, uint32_t rows, uint32_t columns) {
    const bool transposed = b->kind->transposed && !is_gguf(b) && role >= ROLE_FIRST_IN_LAYER;
    return bind_module(b, role, role, rows, columns, transposed ? BIND_TRANSPOSED : 0);
}

matrix_id bind_table(builder *b, weight_role role, uint32_t rows, uint32_t columns) {
    /* Of two names for one tensor, safetensors' save_model keeps only the head's. */
    const bool kept_as_head = role == ROLE_TOKEN_TABLE && b->design.tied && !is_gguf(b) &&
                              !binding_exists(b, role) && binding_exists(b, ROLE_HEAD);
    return bind_module(b, role, kept_as_head ? ROLE_HEAD : role, rows, columns, BIND_PLAIN);
}

static const weight *matrix_at(const builder *b, matrix_id matrix) {
    return (const weight *)b->matrices.data + matrix;
}

/* torch.save writes a tied head as a second name for the table's storage. */
static bool same_storage(const tensor *one, const tensor *other) {
    return one && one->file == other->file && one->offset == other->offset &&
           one->type == other->type && one->rank == other->rank &&
           memcmp(one->shape, other->shape, one->rank * sizeof *one->shape) == 0 &&
           memcmp(one->strides, other->strides, one->rank * sizeof *one->strides) == 0;
}

static bool head_is_token_table(const builder *b) {
    return b->token_table != NO_ID &&
           same_storage(find(b, ROLE_HEAD, ".weight"), matrix_at(b, b->token_table)->parts[0]);
}

static matrix_id bind_head_or_table(builder *b, uint32_t columns) {
    if (binding_exists(b, ROLE_HEAD) && !head_is_token_table(b)) {
        return bind_matrix(b, ROLE_HEAD, b->design.vocabulary, columns);
    }
    if (!binding_exists(b, ROLE_HEAD) && !b->design.tied) {
        settings_refuse(&b->settings,
                        "the checkpoint lacks %s, and tie_word_embeddings is not true, so it is "
                        "incomplete or was saved without its head: get the whole model",
                        spell(b, ROLE_HEAD, ".weight").text);
    }
    return b->token_table;
}

matrix_id bind_head(builder *b, uint32_t columns) {
    const matrix_id head = bind_head_or_table(b, columns);
    if (builder_ok(b)) {
        ((weight *)b->matrices.data)[head].format.float_input = b->design.head_outliers;
    }
    return head;
}

static vector_id bind_row(builder *b, binding_kind kind, weight_role role, uint32_t length) {
    binding use = {.kind = kind, .role = role, .layer = b->layer};
    if (builder_ok(b)) {
        const tensor_name name = spell(b, role, kind == BOUND_VECTOR ? ".weight" : ".bias");
        b->settings.status =
            weight_bind_vector(b->source, name.text, length, &use.source, b->settings.error);
    }
    builder_append(b, &b->bindings, &use, sizeof use);
    const graph_vector vector = {.source = use.source};
    return builder_append(b, &b->vectors, &vector, sizeof vector);
}

vector_id bind_vector(builder *b, weight_role role, uint32_t length) {
    return bind_row(b, BOUND_VECTOR, role, length);
}

vector_id bind_bias(builder *b, weight_role role, uint32_t length, bool expected) {
    const bool stored = find(b, role, ".bias") != NULL;
    if (expected || (stored && is_gguf(b))) {
        return bind_row(b, BOUND_BIAS, role, length);
    }
    const bool packed = !find(b, role, ".weight") && binding_exists(b, role);
    return stored && packed ? bind_row(b, BOUND_PACKER_BIAS, role, length) : NO_ID;
}

vector_id bind_inverse_row_norms(builder *b, matrix_id matrix) {
    if (matrix == NO_ID) {
        return NO_ID;
    }
    const graph_vector vector = {.source = *matrix_at(b, matrix), .inverse_row_norms = true};
    return builder_append(b, &b->vectors, &vector, sizeof vector);
}

static bool is_harmless(const builder *b, const char *name) {
    const size_t length = strlen(name);
    for (size_t i = 0; i < COUNT_OF(harmless_endings); i++) {
        const size_t ending = strlen(harmless_endings[i]);
        if (length >= ending && strcmp(name + length - ending, harmless_endings[i]) == 0) {
            return true;
        }
    }
    /* Beside the trunk lie other heads, such as a reward model's, which the logits do not pass. */
    return !starts_with(name, b->names.trunk) && !starts_with(name, spell(b, ROLE_HEAD, ".").text);
}

static void mark_used(const builder *b, const tensor *part, bool *used) {
    if (part) {
        used[part - b->source->tensors] = true;
    }
}

void binding_refuse_unused(builder *b) {
    bool *used = settings_alloc(&b->settings, b->source->tensor_count * sizeof *used);
    if (!used) {
        return;
    }
    const binding *uses = b->bindings.data;
    for (size_t i = 0; i < b->bindings.size / sizeof *uses; i++) {
        for (int part = 0; part < WEIGHT_MAX_PARTS; part++) {
            mark_used(b, uses[i].source.parts[part], used);
        }
    }
    if (head_is_token_table(b)) {
        mark_used(b, find(b, ROLE_HEAD, ".weight"), used);
    }
    for (uint32_t i = 0; i < b->source->tensor_count && builder_ok(b); i++) {
        const char *name = b->source->tensors[i].name;
        if (!used[i] && !is_harmless(b, name)) {
            settings_refuse(&b->settings,
                            "the tensor %.200s has no place in a %s model with these settings "
                            "(%" PRIu32 " layers): the settings belong to another model, or this "
                            "variant is not supported",
                            name, b->kind->name, b->design.layers);
        }
    }
}
