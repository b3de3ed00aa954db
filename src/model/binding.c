/* Finds the checkpoint's tensors for the weights that a builder asks for. */
#include "model/builder.h"

#include "base/size.h"
#include "base/text_view.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

/* Tensors with these endings may go unused. They are buffers that follow from the settings, or a
 * quantiser's records that no weight's value depends on. */
static const char *const ignorable_endings[] = {
    ".inv_freq",    ".cos_cached",     ".sin_cached", ".attn.bias",    ".attn.masked_bias",
    ".future_mask", "decoder.version", ".g_idx",      ".weight_g_idx", ".weight_shape",
    ".input_scale", ".k_scale",        ".v_scale",    ".kv_scale",
};

/* A module is stored as a bare tensor, as parts such as ".weight", or as MXFP4's "_blocks". */
static bool is_stored(const Builder *builder, NameChoice choice) {
    const Checkpoint *checkpoint = builder->checkpoint;
    return checkpoint_has_prefix(checkpoint, names_spell(&builder->names, choice, ".").text) ||
           checkpoint_find(checkpoint, names_spell(&builder->names, choice, "").text) ||
           checkpoint_find(checkpoint, names_spell(&builder->names, choice, "_blocks").text);
}

NameChoice binding_choose(const Builder *builder, WeightRole role) {
    const uint32_t spellings = names_spellings(&builder->names, role);
    NameChoice choice = {.role = role, .layer = builder->layer - builder->first_named_layer};
    while (spellings > 1 && choice.spelling < spellings && !is_stored(builder, choice)) {
        choice.spelling++;
    }
    choice.spelling = choice.spelling < spellings ? choice.spelling : 0;
    return choice;
}

static TensorName spell(const Builder *builder, WeightRole role, const char *suffix) {
    return names_spell(&builder->names, binding_choose(builder, role), suffix);
}

const Tensor *binding_find(const Builder *builder, WeightRole role, const char *suffix) {
    return checkpoint_find(builder->checkpoint, spell(builder, role, suffix).text);
}

void binding_mark_tensor(const Builder *builder, const Tensor *part) {
    if (part && builder->used) {
        builder->used[part - builder->checkpoint->tensors] = true;
    }
}

void binding_mark_used(const Builder *builder, const Weight *weight) {
    for (int part = 0; part < WEIGHT_MAX_PARTS; part++) {
        binding_mark_tensor(builder, weight->parts[part]);
    }
}

static void ignore_prefix(const Builder *builder, const char *prefix) {
    for (uint32_t i = 0; i < builder->checkpoint->tensor_count; i++) {
        if (starts_with(builder->checkpoint->tensors[i].name, prefix)) {
            binding_mark_tensor(builder, &builder->checkpoint->tensors[i]);
        }
    }
}

void binding_ignore(const Builder *builder, WeightRole role) {
    ignore_prefix(builder, spell(builder, role, ".").text);
}

/* A checkpoint saved from the bare model, as GPT-2's was, lacks the prefix such as "model.". A
 * multimodal checkpoint nests the text model under one of several prefixes. */
static void choose_model_prefix(Builder *builder) {
    static const char *const inner[] = {"model.language_model.", "language_model.model.",
                                        "language_model."};
    for (size_t i = 0; builder->architecture->multimodal && i < COUNT_OF(inner); i++) {
        if (checkpoint_has_prefix(builder->checkpoint, inner[i])) {
            builder->names.prefix = inner[i];
            builder->names.modules[ROLE_HEAD] = "lm_head language_model.lm_head";
            return;
        }
    }
    if (!checkpoint_has_prefix(builder->checkpoint, builder->names.prefix)) {
        builder->names.prefix = "";
    }
}

static void take_gguf_vocabulary(Builder *builder) {
    const Tensor *table = binding_find(builder, ROLE_TOKEN_TABLE, ".weight");
    if (!table || table->rank == 0) {
        return;
    }
    if (table->shape[0] == 0 || table->shape[0] > MAX_VOCABULARY) {
        settings_refuse(&builder->settings,
                        "%s has %" PRIu64 " rows, but a vocabulary has from 1 to %u", table->name,
                        table->shape[0], MAX_VOCABULARY);
        return;
    }
    builder->config.vocabulary = (uint32_t)table->shape[0];
}

TensorNames binding_gguf_names(const Architecture *architecture) {
    return names_resolve(architecture->gguf.names ? architecture->gguf.names : &gguf_names);
}

void binding_start(Builder *builder) {
    ledger_free(builder->used);
    builder->used = ledger_alloc(builder->graph->arena.ledger,
                                 builder->checkpoint->tensor_count * sizeof *builder->used);
    if (!builder->used) {
        settings_out_of_memory(&builder->settings);
    }
    if (builder_reads_gguf(builder)) {
        builder->names = binding_gguf_names(builder->architecture);
        take_gguf_vocabulary(builder);
        return;
    }
    builder->names = names_resolve(builder->architecture->names);
    const char **head = &builder->names.modules[ROLE_HEAD];
    *head = *head ? *head : "lm_head";
    choose_model_prefix(builder);
}

bool binding_exists(const Builder *builder, WeightRole role) {
    return builder->names.modules[role] && is_stored(builder, binding_choose(builder, role));
}

void binding_record(Builder *builder, const Binding *binding) {
    binding_mark_used(builder, &binding->source);
    builder_append(builder, &builder->bindings, binding, sizeof *binding);
}

static Weight view_module(Builder *builder, WeightRole role, WeightRole stored_as, uint32_t rows,
                          uint32_t columns, unsigned flags) {
    Binding binding = {.kind = BOUND_MATRIX, .role = role, .layer = builder->layer};
    if (builder_ok(builder)) {
        builder->settings.status =
            weight_bind(builder->checkpoint, spell(builder, stored_as, "").text, rows, columns,
                        flags, &binding.source, builder->settings.error);
    }
    binding_record(builder, &binding);
    return binding.source;
}

uint32_t binding_count_rows(const Builder *builder, WeightRole role, uint32_t min, uint32_t max) {
    const Tensor *found = binding_find(builder, role, ".weight");
    const uint64_t rows = found && found->rank == 2 ? found->shape[0] : 0;
    return (uint32_t)size_min(size_max(rows, min), max);
}

Weight bind_view(Builder *builder, WeightRole role, uint32_t rows, uint32_t columns) {
    return view_module(builder, role, role, rows, columns, 0);
}

MatrixId bind_matrix(Builder *builder, WeightRole role, uint32_t rows, uint32_t columns) {
    const bool transposed = builder->architecture->transposed && !builder_reads_gguf(builder) &&
                            role >= ROLE_FIRST_IN_LAYER;
    const Weight weight =
        view_module(builder, role, role, rows, columns, transposed ? BIND_TRANSPOSED : 0);
    return builder_append(builder, &builder->matrices, &weight, sizeof weight);
}

MatrixId bind_table(Builder *builder, WeightRole role, uint32_t rows, uint32_t columns) {
    /* When the token table and the head are tied, safetensors' save_model keeps only the head. */
    const bool kept_as_head = role == ROLE_TOKEN_TABLE && builder->config.tied &&
                              !builder_reads_gguf(builder) && !binding_exists(builder, role) &&
                              binding_exists(builder, ROLE_HEAD);
    const Weight weight =
        view_module(builder, role, kept_as_head ? ROLE_HEAD : role, rows, columns, BIND_PLAIN);
    return builder_append(builder, &builder->matrices, &weight, sizeof weight);
}

static Weight *matrix_at(const Builder *builder, MatrixId matrix) {
    return (Weight *)builder->matrices.data + matrix;
}

void bind_sparse_input(const Builder *builder, MatrixId matrix) {
    if (builder_ok(builder)) {
        RowFormat *format = &matrix_at(builder, matrix)->format;
        format->float_input = format->type == TYPE_F16 || format->type == TYPE_BF16;
    }
}

/* torch.save writes a tied head as a second name for the table's storage. */
static bool same_storage(const Tensor *one, const Tensor *other) {
    return one && one->file == other->file && one->offset == other->offset &&
           one->type == other->type && one->rank == other->rank &&
           memcmp(one->shape, other->shape, one->rank * sizeof *one->shape) == 0 &&
           memcmp(one->strides, other->strides, one->rank * sizeof *one->strides) == 0;
}

static bool head_is_token_table(const Builder *builder) {
    const Tensor *head = binding_find(builder, ROLE_HEAD, ".weight");
    return builder->token_table != NO_ID &&
           same_storage(head, matrix_at(builder, builder->token_table)->parts[0]);
}

MatrixId bind_head(Builder *builder, uint32_t columns) {
    const bool stored = binding_exists(builder, ROLE_HEAD);
    if (!stored && !builder->config.tied) {
        settings_refuse(&builder->settings,
                        "the checkpoint lacks %s, and tie_word_embeddings is not true, so it is "
                        "incomplete or was saved without its head: get the whole model",
                        spell(builder, ROLE_HEAD, ".weight").text);
    }
    MatrixId head = builder->token_table;
    if (stored && !head_is_token_table(builder)) {
        head = bind_matrix(builder, ROLE_HEAD, builder->config.vocabulary, columns);
    }
    if (builder_ok(builder)) {
        matrix_at(builder, head)->format.float_input = builder->config.head_outliers;
    }
    return head;
}

static bool is_offset_norm(WeightRole role) {
    return role == ROLE_FINAL_NORM || role == ROLE_ATTENTION_NORM || role == ROLE_QUERY_NORM ||
           role == ROLE_KEY_NORM || role == ROLE_AFTER_ATTENTION_NORM || role == ROLE_FFN_NORM ||
           role == ROLE_AFTER_FFN_NORM || role == ROLE_MTP_EMBEDDING_NORM ||
           role == ROLE_MTP_HIDDEN_NORM || role == ROLE_MTP_FINAL_NORM;
}

VectorId bind_rows(Builder *builder, BindingKind kind, WeightRole role, WeightRole stored_as,
                   uint32_t rows, uint32_t columns, const TensorCut *cut) {
    Binding binding = {.kind = kind, .role = role, .layer = builder->layer};
    if (builder_ok(builder)) {
        const TensorName name =
            spell(builder, stored_as, kind == BOUND_VECTOR ? ".weight" : ".bias");
        snug_error *error = builder->settings.error;
        builder->settings.status = cut ? weight_bind_cut(builder->checkpoint, name.text, rows,
                                                         columns, cut, &binding.source, error)
                                       : weight_bind_vector(builder->checkpoint, name.text, columns,
                                                            &binding.source, error);
    }
    /* Adding 1 to a norm's weight, and −exp() of a decay rate, are already done in a GGUF file. */
    const bool is_raw = kind == BOUND_VECTOR && !builder_reads_gguf(builder);
    binding.plus_one = is_raw && builder->config.offset_norms && is_offset_norm(role);
    binding.negative_exp = is_raw && role == ROLE_DELTA_DECAY_RATE;
    binding_record(builder, &binding);
    const GraphVector vector = {binding.source, .plus_one = binding.plus_one,
                                .negative_exp = binding.negative_exp};
    return builder_append(builder, &builder->vectors, &vector, sizeof vector);
}

VectorId bind_vector(Builder *builder, WeightRole role, uint32_t length) {
    return bind_rows(builder, BOUND_VECTOR, role, role, 1, length, NULL);
}

VectorId bind_bias(Builder *builder, WeightRole role, uint32_t length, bool expected) {
    const bool stored = binding_find(builder, role, ".bias") != NULL;
    if (expected || (stored && builder_reads_gguf(builder))) {
        return bind_rows(builder, BOUND_BIAS, role, role, 1, length, NULL);
    }
    const bool packed = !binding_find(builder, role, ".weight") && binding_exists(builder, role);
    return stored && packed ? bind_rows(builder, BOUND_PACKER_BIAS, role, role, 1, length, NULL)
                            : NO_ID;
}

static VectorId bind_scales(Builder *builder, WeightRole role, uint32_t count, uint32_t copies) {
    if (!builder_ok(builder) || !builder_reads_gguf(builder) ||
        !binding_find(builder, role, ".scale")) {
        return NO_ID;
    }
    GraphVector vector = {.copies = copies};
    builder->settings.status =
        weight_bind_vector(builder->checkpoint, spell(builder, role, ".scale").text, count,
                           &vector.source, builder->settings.error);
    binding_mark_used(builder, &vector.source);
    builder->has_matrix_scales = true;
    return builder_append(builder, &builder->vectors, &vector, sizeof vector);
}

VectorId bind_matrix_scale(Builder *builder, WeightRole role, uint32_t rows) {
    return bind_scales(builder, role, 1, rows);
}

VectorId bind_stack_scales(Builder *builder, WeightRole role) {
    return bind_scales(builder, role, builder->config.experts.count, 0);
}

VectorId bind_inverse_row_norms(Builder *builder, MatrixId matrix) {
    if (matrix == NO_ID) {
        return NO_ID;
    }
    const GraphVector vector = {.source = *matrix_at(builder, matrix), .inverse_row_norms = true};
    return builder_append(builder, &builder->vectors, &vector, sizeof vector);
}

static bool has_ending(const char *name, const char *ending) {
    const size_t length = strlen(name);
    return length >= strlen(ending) && strcmp(name + length - strlen(ending), ending) == 0;
}

static bool may_be_unused(const Builder *builder, const char *name) {
    for (size_t i = 0; i < COUNT_OF(ignorable_endings); i++) {
        if (has_ending(name, ignorable_endings[i])) {
            return true;
        }
    }
    /* GGUF may also hold vision and audio encoders, projectors, and multi-token prediction. */
    if (builder_reads_gguf(builder) && builder->architecture->multimodal) {
        return matches_any(name, starts_with,
                           STRING_LIST("v.", "a.", "mm.", "model.vision_tower.", "mtp."));
    }
    if (builder->architecture->head && starts_with(name, "model.mtp.")) {
        return true;
    }
    /* Tensors outside the model's prefix, such as a reward head, do not affect the logits. */
    return !starts_with(name, builder->names.prefix) &&
           !starts_with(name, spell(builder, ROLE_HEAD, ".").text);
}

void binding_refuse_unused(Builder *builder) {
    if (builder_ok(builder) && head_is_token_table(builder)) {
        binding_mark_tensor(builder, binding_find(builder, ROLE_HEAD, ".weight"));
    }
    for (uint32_t i = 0; i < builder->config.mtp_layers; i++) {
        char prefix[32];
        snprintf(prefix, sizeof prefix, "%s.%" PRIu32 ".", builder->names.layer,
                 builder->config.layers + i);
        ignore_prefix(builder, prefix);
    }
    for (uint32_t i = 0; i < builder->checkpoint->tensor_count && builder_ok(builder); i++) {
        const char *name = builder->checkpoint->tensors[i].name;
        if (builder->used[i] || may_be_unused(builder, name)) {
            continue;
        }
        if (builder_reads_gguf(builder) && has_ending(name, ".scale")) {
            settings_refuse(&builder->settings,
                            "the tensor %.200s is a scale that Snug cannot apply in this place: "
                            "use another quantisation of this model",
                            name);
        } else {
            settings_refuse(&builder->settings,
                            "the tensor %.200s has no place in a %s model with these settings "
                            "(%" PRIu32 " layers): the settings belong to another model, or this "
                            "variant is not supported",
                            name, builder->architecture->name, builder->config.layers);
        }
    }
}
