#include "model/export.h"

#include "model/blocks/blocks.h"

#include <string.h>

/* These bound the tensors to write: a fused QKV becomes up to three, and RoPE adds up to two. */
#define MAX_QKV_PARTS 3
#define MAX_COMPUTED_TENSORS 2

typedef struct Exporter {
    Builder *builder;
    const Architecture *architecture;
    const ModelConfig *config;
    SettingsReader *reader;
    ModelExport *out;
    TensorNames names;
    ExportTensor *tensors;
    Weight *zero_vectors;
    Value *keys;
    uint32_t key_count;
} Exporter;

/* ---- Metadata: the inverse of reading a ModelConfig from GGUF ---- */

static void put(Exporter *exporter, GgufKey key, Value item) {
    SettingsReader *reader = exporter->reader;
    item.key = arena_format(reader->arena, "%s.%s", exporter->architecture->gguf.name,
                            gguf_key_names[key]);
    if (!item.key) {
        settings_out_of_memory(reader);
    }
    exporter->keys[exporter->key_count++] = item;
}

static void put_count(Exporter *exporter, GgufKey key, uint32_t count) {
    put(exporter, key, (Value){.kind = VALUE_INTEGER, .integer = count});
}

static void put_real(Exporter *exporter, GgufKey key, double real) {
    put(exporter, key, (Value){.kind = VALUE_REAL, .real = real});
}

static Value text_value(const char *key, const char *text) {
    return (Value){
        .key = key, .kind = VALUE_STRING, .count = (uint32_t)strlen(text), .string = text};
}

/* Writes a list with `special` for the layers that pass the test, and `usual` for the others. */
static void put_by_layer(Exporter *exporter, GgufKey key, LayerTest *test, Value usual,
                         Value special) {
    const ModelConfig *config = exporter->config;
    const uint32_t count = config->layers + config->mtp_layers;
    Value *items = settings_alloc(exporter->reader, count * sizeof *items);
    for (uint32_t layer = 0; items && layer < count; layer++) {
        items[layer] = layer < config->layers && test(config, layer) ? special : usual;
    }
    put(exporter, key, (Value){.kind = VALUE_ARRAY, .count = count, .items = items});
}

static void put_flags(Exporter *exporter, GgufKey key, LayerTest *test) {
    put_by_layer(exporter, key, test, (Value){.kind = VALUE_BOOL},
                 (Value){.kind = VALUE_BOOL, .boolean = true});
}

static void put_two_counts(Exporter *exporter, GgufKey key, LayerTest *test, uint32_t usual,
                           uint32_t special) {
    if (special == 0 || special == usual) {
        put_count(exporter, key, usual);
    } else {
        put_by_layer(exporter, key, test, (Value){.kind = VALUE_INTEGER, .integer = usual},
                     (Value){.kind = VALUE_INTEGER, .integer = special});
    }
}

/* Returns n if exactly every nth layer fails the test, or else 0. If no layer fails, n is one more
 * than the number of layers. */
static uint32_t find_period(const ModelConfig *config, LayerTest *test) {
    uint32_t period = 1;
    while (period <= config->layers && test(config, period - 1)) {
        period++;
    }
    for (uint32_t layer = 0; layer < config->layers; layer++) {
        if (test(config, layer) != ((layer + 1) % period != 0)) {
            return 0;
        }
    }
    return period;
}

static void put_window(Exporter *exporter) {
    const ModelConfig *config = exporter->config;
    const Architecture *architecture = exporter->architecture;
    const uint32_t period = find_period(config, config_has_window);
    if (architecture->gguf.windows) {
        put_count(exporter, KEY_WINDOW, config->window);
        if (architecture->keys->listed_sizes || period == 0) {
            put_flags(exporter, KEY_WINDOW_PATTERN, config_has_window);
        } else {
            put_count(exporter, KEY_WINDOW_PATTERN, period);
        }
        if (!architecture->keys->listed_sizes && period == 0) {
            exporter->out->caveat =
                "llama.cpp ignores which of this model's layers have the window";
        }
    } else if (period != 1) {
        put_count(exporter, KEY_WINDOW, config->window);
        if (period <= config->layers) {
            put_flags(exporter, KEY_WINDOW_PATTERN, config_has_window);
        }
        if (config->window < config->context) {
            exporter->out->caveat =
                "llama.cpp ignores this model's sliding window, so its answers will "
                "differ on texts that are longer than the window";
        }
    }
}

static void put_sections(Exporter *exporter) {
    const uint32_t axes = COUNT_OF(exporter->config->rope.sections);
    Value *items = settings_alloc(exporter->reader, (axes + 1) * sizeof *items);
    for (uint32_t i = 0; items && i <= axes; i++) {
        items[i] = (Value){.kind = VALUE_INTEGER,
                           .integer = i < axes ? exporter->config->rope.sections[i] : 0};
    }
    put(exporter, KEY_ROPE_SECTIONS,
        (Value){.kind = VALUE_ARRAY, .count = axes + 1, .items = items});
}

static void put_rope(Exporter *exporter) {
    const RopeSettings *rope = &exporter->config->rope;
    const bool yarn = rope->scaling == ROPE_YARN;
    put_count(exporter, KEY_ROPE_COLUMNS, 2 * rope->pairs);
    put_real(exporter, KEY_ROPE_BASE, rope->base);
    if (yarn || rope->scaling == ROPE_LINEAR) {
        put(exporter, KEY_ROPE_SCALING, text_value(NULL, yarn ? "yarn" : "linear"));
        put_real(exporter, KEY_ROPE_FACTOR, rope->factor);
    }
    if (yarn || exporter->builder->graph->extended_after) {
        put_count(exporter, KEY_ROPE_ORIGINAL_CONTEXT, rope->original_context);
    }
    /* Programs that read GGUF apply YaRN's usual magnitude themselves, so it is divided out. */
    const double magnitude = rope->magnitude / (yarn ? yarn_magnitude(rope->factor, 1) : 1);
    if (magnitude != 1) {
        put_real(exporter, KEY_ROPE_MAGNITUDE, magnitude);
    }
    if (yarn && (rope->beta_fast != YARN_BETA_FAST || rope->beta_slow != YARN_BETA_SLOW)) {
        put_real(exporter, KEY_YARN_BETA_FAST, rope->beta_fast);
        put_real(exporter, KEY_YARN_BETA_SLOW, rope->beta_slow);
        exporter->out->caveat = "llama.cpp ignores this model's YaRN betas unless it is given "
                                "--yarn-beta-fast and --yarn-beta-slow";
    }
    if (rope->fractional_ramp) {
        put(exporter, KEY_YARN_TRUNCATE, (Value){.kind = VALUE_BOOL, .boolean = false});
        exporter->out->caveat =
            "llama.cpp rounds the ends of this model's YaRN ramp, so its answers will "
            "differ a little";
    }
    if (rope->sectioned) {
        put_sections(exporter);
    }
}

static void put_local(Exporter *exporter) {
    const ModelConfig *config = exporter->config;
    const RopeSettings *rope = &config->local.rope;
    if (rope->scaling != ROPE_UNSCALED || rope->divisors) {
        exporter->reader->beyond_gguf = "RoPE scaling in the layers with a window";
    }
    put_real(exporter, KEY_LOCAL_ROPE_BASE, rope->base);
    if (exporter->architecture->keys->listed_sizes) {
        put_count(exporter, KEY_LOCAL_ROPE_COLUMNS, 2 * rope->pairs);
        put_count(exporter, KEY_LOCAL_KEY_SIZE, config->local.head_size);
        put_count(exporter, KEY_LOCAL_VALUE_SIZE, config->local.head_size);
        put_count(exporter, KEY_KV_SHARED_LAYERS, config->kv_shared_layers);
        put_count(exporter, KEY_LAYER_INPUT_WIDTH, config->layer_input_width);
    }
}

static void put_delta_net(Exporter *exporter, const DeltaNetConfig *delta) {
    put_count(exporter, KEY_DELTA_TAPS, delta->taps);
    put_count(exporter, KEY_DELTA_KEY_SIZE, delta->key_size);
    put_count(exporter, KEY_DELTA_KEY_HEADS, delta->key_heads);
    put_count(exporter, KEY_DELTA_VALUE_HEADS, delta->value_heads);
    put_count(exporter, KEY_DELTA_VALUE_WIDTH, delta->value_heads * delta->value_size);
    const uint32_t period = find_period(exporter->config, config_is_recurrent);
    if (period != 0) {
        put_count(exporter, KEY_ATTENTION_PERIOD, period);
    } else {
        put_flags(exporter, KEY_RECURRENT_LAYERS, config_is_recurrent);
    }
    if (period == 0 || delta->key_size != delta->value_size) {
        exporter->out->caveat =
            "llama.cpp may not load delta nets that are unevenly spread, or whose keys "
            "and values differ in size";
    }
}

static void put_extras(Exporter *exporter) {
    const ModelConfig *config = exporter->config;
    if (config->attention_cap != 0) {
        put_real(exporter, KEY_ATTENTION_CAP, config->attention_cap);
    }
    if (config->logit_cap != 0) {
        put_real(exporter, KEY_LOGIT_CAP, config->logit_cap);
    }
    if (exporter->architecture->gguf.factors) {
        put_real(exporter, KEY_EMBEDDING_SCALE, config->embedding_scale);
        put_real(exporter, KEY_RESIDUAL_SCALE, config->residual_scale);
        put_real(exporter, KEY_ATTENTION_SCALE, config->attention_scale);
        put_real(exporter, KEY_LOGIT_DIVISOR, config->logit_divisor);
    }
    if (config->local.rope.layer_type) {
        put_local(exporter);
    }
    if (config->experts.count) {
        put_count(exporter, KEY_EXPERTS, config->experts.count);
        put_count(exporter, KEY_EXPERTS_USED, config->experts.used);
        put_count(exporter, KEY_EXPERT_WIDTH, config->experts.width);
    }
    if (config->experts.shared_width) {
        put_count(exporter, KEY_SHARED_EXPERT_WIDTH, config->experts.shared_width);
    }
    if (config->delta.recurrent_layer) {
        put_delta_net(exporter, &config->delta);
    }
}

static void put_metadata(Exporter *exporter) {
    const ModelConfig *config = exporter->config;
    Value *object = settings_alloc(exporter->reader, sizeof *object);
    exporter->keys = settings_alloc(exporter->reader, (KEY_COUNT + 1) * sizeof(Value));
    if (!exporter->keys) {
        return;
    }
    exporter->keys[exporter->key_count++] =
        text_value("general.architecture", exporter->architecture->gguf.name);
    put_count(exporter, KEY_LAYERS, config->layers + config->mtp_layers);
    if (config->mtp_layers) {
        put_count(exporter, KEY_MTP_LAYERS, config->mtp_layers);
    }
    put_count(exporter, KEY_CONTEXT, config->context);
    put_count(exporter, KEY_WIDTH, config->width);
    put_two_counts(exporter, KEY_FFN_WIDTH, config_shares_kv, config->ffn_width,
                   config->kv_shared_ffn_width);
    put_count(exporter, KEY_VOCABULARY, config->vocabulary);
    put_count(exporter, KEY_HEADS, config->heads);
    put_two_counts(exporter, KEY_KV_HEADS, config_has_window, config->kv_heads,
                   config->local.kv_heads);
    put_count(exporter, KEY_KEY_SIZE, config->head_size);
    put_count(exporter, KEY_VALUE_SIZE, config->head_size);
    put_real(exporter, config->centered_norms ? KEY_EPSILON : KEY_RMS_EPSILON, config->epsilon);
    put_window(exporter);
    if (config->positions == POSITIONS_ROTARY) {
        put_rope(exporter);
    }
    /* The ALiBi bias is written even if 0, as no other key tells Baichuan's RoPE from its ALiBi. */
    put_real(exporter, KEY_ALIBI_BIAS, config->alibi_bias);
    put_extras(exporter);
    *object = (Value){.kind = VALUE_OBJECT, .count = exporter->key_count, .items = exporter->keys};
    exporter->out->metadata = object;
}

/* ---- Tensors ---- */

static ExportTensor *add_tensor(Exporter *exporter, WeightRole role, uint32_t layer, bool is_bias) {
    SettingsReader *reader = exporter->reader;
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
    added->columns = exporter->config->rope.pairs;
    added->values = divisors;
    if (!exporter->architecture->gguf.rope_divisors) {
        exporter->out->caveat = "llama.cpp does not load this architecture with this RoPE scaling";
    }
}

/* Whether GGUF stores the tensor with one dimension. Some bound vectors have several rows. */
static bool is_one_row(const Binding *binding) {
    return (binding->kind == BOUND_VECTOR || binding->kind == BOUND_BIAS ||
            binding->role == ROLE_SHARED_ROUTER) &&
           binding->source.rows == 1;
}

static uint32_t output_count(const Binding *binding) {
    return is_one_row(binding) ? binding->source.format.columns : binding->source.rows;
}

/* Adds a tensor made of `outputs` rows of a bound matrix, or as many values of a bound vector. */
static ExportTensor *add_outputs(Exporter *exporter, const Binding *binding, WeightRole role,
                                 uint32_t outputs, const uint32_t *order) {
    ExportTensor *added = add_tensor(exporter, role, binding->layer, binding->kind == BOUND_BIAS);
    added->is_vector = is_one_row(binding);
    added->is_small = binding->kind == BOUND_VECTOR || binding->kind == BOUND_BIAS;
    added->rows = added->is_vector ? 1 : outputs;
    added->columns = added->is_vector ? outputs : binding->source.format.columns;
    added->source = binding->source;
    *(added->is_vector ? &added->column_order : &added->order) = order;
    added->unit_rows = role == ROLE_HEAD && !added->is_vector && exporter->config->unit_head_rows;
    added->plus_one = binding->plus_one;
    added->negative_exp = binding->negative_exp;
    if (binding->kind == BOUND_EXPERTS) {
        added->experts = exporter->builder->experts + binding->first_expert;
    }
    return added;
}

/* Returns llama.cpp's order for `count` rows or columns that end with the value heads, `head_lines`
 * for each: the first value head of every key head, then all the second ones, and so on. */
static const uint32_t *order_value_heads(Exporter *exporter, uint32_t count, uint32_t head_lines) {
    const DeltaNetConfig *delta = &exporter->config->delta;
    const uint32_t first = count - delta->value_heads * head_lines;
    uint32_t *order = settings_alloc(exporter->reader, count * sizeof *order);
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

static void add_delta_part(Exporter *exporter, const Binding *binding) {
    const uint32_t size = exporter->config->delta.value_size, outputs = output_count(binding);
    if (binding->role == ROLE_DELTA_OUTPUT) {
        add_outputs(exporter, binding, binding->role, outputs, NULL)->column_order =
            order_value_heads(exporter, binding->source.format.columns, size);
        return;
    }
    const bool whole_heads = binding->role == ROLE_DELTA_QKV || binding->role == ROLE_DELTA_GATE ||
                             binding->role == ROLE_DELTA_KERNEL;
    add_outputs(exporter, binding, binding->role, outputs,
                order_value_heads(exporter, outputs, whole_heads ? size : 1));
}

/* Lists in `order` the outputs that form `part` (queries, keys or values). Returns how many. */
static uint32_t order_part(const Builder *builder, const Binding *binding, WeightRole part,
                           uint32_t *order) {
    const LayerConfig *layer = &builder->config.layer[binding->layer];
    const uint32_t size = layer->head_size;
    const bool to_adjacent =
        builder->architecture->gguf.adjacent_pairs && part != ROLE_VALUE && layer->rope;
    uint32_t width;
    const SplitOp columns = block_qkv_columns(builder, layer, part, &width);
    for (uint32_t i = 0; i < width; i++) {
        const uint32_t in_head = i % size;
        const uint32_t c = to_adjacent ? i - in_head + in_head / 2 + in_head % 2 * (size / 2) : i;
        order[i] = binding->role == ROLE_QKV
                       ? columns.first + c / columns.run * columns.stride + c % columns.run
                       : c;
    }
    return width;
}

static void add_attention_input(Exporter *exporter, const Binding *binding) {
    uint32_t *order = settings_alloc(exporter->reader, output_count(binding) * sizeof *order);
    if (!order) {
        return;
    }
    const bool was_fused = binding->role == ROLE_QKV;
    const bool stays_fused = was_fused && exporter->architecture->gguf.fused_qkv;
    uint32_t done = 0;
    for (WeightRole part = ROLE_QUERY; part <= ROLE_VALUE; part++) {
        if (was_fused || part == binding->role) {
            const uint32_t width = order_part(exporter->builder, binding, part, order + done);
            if (!stays_fused) {
                add_outputs(exporter, binding, part, width, order + done);
            }
            done += width;
        }
    }
    if (stays_fused) {
        add_outputs(exporter, binding, ROLE_QKV, done, order);
    }
}

static void add_binding(Exporter *exporter, const Binding *binding) {
    const bool is_raw = !builder_reads_gguf(exporter->builder);
    const bool is_permuted = exporter->architecture->gguf.adjacent_pairs &&
                             (binding->role == ROLE_QUERY || binding->role == ROLE_KEY);
    if (binding->kind == BOUND_PACKER_BIAS) {
        exporter->zero_vectors[exporter->out->zero_vector_count++] = binding->source;
    } else if (is_raw && (binding->role == ROLE_QKV || is_permuted)) {
        add_attention_input(exporter, binding);
    } else if (is_raw && binding->role >= ROLE_DELTA_QKV && binding->role != ROLE_DELTA_NORM) {
        add_delta_part(exporter, binding);
    } else {
        add_outputs(exporter, binding, binding->role, output_count(binding), NULL);
    }
    if (binding->role == ROLE_HEAD && binding->kind == BOUND_MATRIX) {
        exporter->out->tied = false;
    }
}

static void describe_file(Builder *builder, ModelExport *out) {
    const Binding *bindings = builder->bindings.data;
    const size_t binding_count = builder->bindings.size / sizeof *bindings;
    SettingsReader *reader = &builder->settings;
    Exporter exporter = {.builder = builder,
                         .architecture = builder->architecture,
                         .config = &builder->config,
                         .reader = reader,
                         .out = out,
                         .names = binding_gguf_names(builder->architecture)};
    exporter.tensors = settings_alloc(
        reader, (binding_count * MAX_QKV_PARTS + MAX_COMPUTED_TENSORS) * sizeof *exporter.tensors);
    exporter.zero_vectors = settings_alloc(reader, binding_count * sizeof *exporter.zero_vectors);
    /* Stop if GGUF cannot store a setting, as the model's tensors may then lack GGUF names. */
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
    put_metadata(&exporter);

    const RopeSettings *rope = &config->rope;
    add_divisors(&exporter, rope->extended_divisors ? ROLE_ROPE_SHORT_DIVISORS : ROLE_ROPE_DIVISORS,
                 rope->divisors);
    if (builder->architecture->gguf.needs_divisors && !builder_reads_gguf(builder) &&
        !rope->divisors) {
        reader->beyond_gguf = "rope_type";
    }
    add_divisors(&exporter, ROLE_ROPE_LONG_DIVISORS, rope->extended_divisors);
    /* Stored RoPE divisors come first, as computed ones do, so converting again changes no byte. */
    for (int pass = 0; pass < 2; pass++) {
        for (size_t i = 0; i < binding_count; i++) {
            const WeightRole role = bindings[i].role;
            const bool holds_divisors = role == ROLE_ROPE_DIVISORS ||
                                        role == ROLE_ROPE_SHORT_DIVISORS ||
                                        role == ROLE_ROPE_LONG_DIVISORS;
            if (holds_divisors == (pass == 0)) {
                add_binding(&exporter, &bindings[i]);
            }
        }
    }
    out->caveat = config->llama_cpp_caveat ? config->llama_cpp_caveat : out->caveat;
}

static void refuse_unconvertible(Builder *builder) {
    SettingsReader *reader = &builder->settings;
    if (builder->checkpoint->has_predictors) {
        settings_refuse(reader,
                        "a PowerInfer file cannot be converted: run it as it is, or give the "
                        "original checkpoint");
    } else if (builder->has_matrix_scales) {
        settings_refuse(
            reader, "this file's scales for whole matrices cannot be converted: run it as it is");
    } else if (reader->beyond_gguf) {
        settings_refuse(reader,
                        "GGUF cannot hold this model's %s, so the file would give other "
                        "answers: run the checkpoint as it is",
                        reader->beyond_gguf);
    }
}

/* Builds the model with its own drafting head. A head that cannot be bound is left out. */
static snug_status build_whole(Builder *builder, Ledger *ledger, const Checkpoint *checkpoint,
                               bool *drops_head, snug_error *error) {
    const PredictionChoice choice = {0};
    TRY(model_build(builder, ledger, checkpoint, NULL, choice, error));
    if (model_holds_head(builder->graph, checkpoint)) {
        builder_release(builder);
        *drops_head =
            model_build(builder, ledger, checkpoint, checkpoint, choice, error) != SNUG_OK;
    }
    if (*drops_head) {
        builder_release(builder);
        TRY(model_build(builder, ledger, checkpoint, NULL, choice, error));
    }
    const uint32_t bound = graph_has_draft_head(builder->graph);
    /* A GGUF file's metadata is copied, so it must be true of the new file. */
    if (builder_reads_gguf(builder) && builder->config.mtp_layers != bound) {
        return FAIL(error, SNUG_BAD_MODEL,
                    "this file's layers for multi-token prediction are not one whole MTP head, and "
                    "cannot be converted: run it as it is, or convert the original folder");
    }
    builder->config.mtp_layers = bound;
    return SNUG_OK;
}

static snug_status create(Ledger *ledger, const Checkpoint *checkpoint, bool holds_relu,
                          ModelExport **created, snug_error *error) {
    *created = NULL;
    ModelExport *out = ledger_alloc(ledger, sizeof *out);
    if (!out) {
        return FAIL_MEMORY(ledger, "the list of GGUF tensors", error);
    }
    Builder builder;
    bool drops_head = false;
    snug_status status = build_whole(&builder, ledger, checkpoint, &drops_head, error);
    if (status == SNUG_OK) {
        /* GGUF cannot record ReLU, but PowerInfer's format implies it. The activation is read
         * first, so if beyond_gguf still names it, no other setting is beyond GGUF. */
        if (holds_relu && builder.config.activation == ACTIVATION_RELU &&
            builder.settings.beyond_gguf == builder.architecture->keys->activation) {
            builder.settings.beyond_gguf = NULL;
        }
        describe_file(&builder, out);
        if (drops_head && !out->caveat) {
            out->caveat = "the model's MTP head is incomplete or damaged, and was left out";
        }
        refuse_unconvertible(&builder);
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
