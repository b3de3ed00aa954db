#include "model/model.h"

#include "base/size.h"
#include "model/blocks/blocks.h"

#include <stdio.h>
#include <string.h>

/* The registry of architectures. Where two share a GGUF name, the first one reads such files. */
#define EACH_ARCHITECTURE(X)                                                                       \
    X(llama)                                                                                       \
    X(mistral)                                                                                     \
    X(mixtral)                                                                                     \
    X(bamboo)                                                                                      \
    X(qwen2)                                                                                       \
    X(qwen3)                                                                                       \
    X(qwen3_moe)                                                                                   \
    X(qwen3_5)                                                                                     \
    X(qwen3_5_moe)                                                                                 \
    X(gemma2)                                                                                      \
    X(gemma3)                                                                                      \
    X(gemma4)                                                                                      \
    X(gemma4_unified)                                                                              \
    X(gpt_oss)                                                                                     \
    X(granite)                                                                                     \
    X(granitemoe)                                                                                  \
    X(phi3)                                                                                        \
    X(baichuan)                                                                                    \
    X(gpt2)                                                                                        \
    X(bloom)                                                                                       \
    X(falcon)                                                                                      \
    X(opt)

#define DECLARE(name) extern const Architecture name##_architecture;
#define ADDRESS(name) &name##_architecture,
#define SPELL(name) ", " #name

EACH_ARCHITECTURE(DECLARE)
static const Architecture *const registry[] = {EACH_ARCHITECTURE(ADDRESS)};
static const char listing[] = EACH_ARCHITECTURE(SPELL);

static const Architecture *find_named(SettingsReader *reader, const char *name, bool gguf) {
    for (size_t i = 0; i < COUNT_OF(registry); i++) {
        const Architecture *entry = registry[i];
        if (gguf ? strcmp(entry->gguf.name, name) == 0
                 : word_listed(entry->name, name) || word_listed(entry->aliases, name)) {
            reader->gguf_name = gguf ? entry->gguf.name : NULL;
            return entry;
        }
    }
    settings_refuse(reader, "the architecture \"%.80s\" is not supported; the supported ones are%s",
                    name, &listing[1]);
    return NULL;
}

/* Old checkpoints name only their class: LLaMAForCausalLM, GPT2LMHeadModel, BloomModel. */
static const Architecture *find_by_class(SettingsReader *reader) {
    static const char *const endings[] = {"ForCausalLM", "ForConditionalGeneration", "LMHeadModel",
                                          "Model"};
    const Value *classes = settings_config(reader, "architectures");
    const char *class_name = value_array_length(classes) ? value_as_string(classes->items) : NULL;
    if (!class_name) {
        settings_refuse(reader, "config.json names no architecture: it lacks model_type");
        return NULL;
    }
    char name[96];
    snprintf(name, sizeof name, "%s", class_name);
    for (size_t i = 0; i < COUNT_OF(endings); i++) {
        char *ending = strstr(name, endings[i]);
        if (ending) {
            *ending = '\0';
        }
    }
    return find_named(reader, name, false);
}

/* Returns the architecture that the settings name, or NULL after refusing it. For GGUF and for
 * multimodal models, this also points `reader` at the text model's keys. */
static const Architecture *find_architecture(SettingsReader *reader, bool gguf) {
    if (gguf) {
        const char *name = value_as_string(value_get(reader->root, "general.architecture"));
        if (!name) {
            settings_refuse(reader, "the GGUF metadata lacks the string general.architecture");
        }
        return name ? find_named(reader, name, true) : NULL;
    }
    const char *name = settings_text(reader, settings_config(reader, "model_type"), "");
    const Architecture *architecture =
        *name ? find_named(reader, name, false) : find_by_class(reader);
    return architecture && (!architecture->multimodal || builder_enter_text_config(reader))
               ? architecture
               : NULL;
}

static void build_head(Builder *builder, const Checkpoint *head) {
    const HeadKind *kind = builder->architecture->head;
    if (!kind || !kind->is_in(head)) {
        settings_refuse(&builder->settings,
                        "%s is a drafting head for another family than %s: use the head that was "
                        "published with this model",
                        head->path, builder->architecture->name);
        return;
    }
    block_name_output(builder, builder->hidden, GRAPH_OUTPUT_HIDDEN);
    builder->first_head_op = (uint32_t)(builder->ops.size / sizeof(Op));
    builder->angles[0] = builder->angles[1] = NO_ID;
    kind->build(builder, head);
}

snug_status model_build(Builder *builder, Ledger *ledger, const Checkpoint *checkpoint,
                        const Checkpoint *head, PredictionChoice choice, snug_error *error) {
    const Buffer empty = {.ledger = ledger};
    *builder = (Builder){.checkpoint = checkpoint,
                         .graph = ledger_alloc(ledger, sizeof *builder->graph),
                         .prediction = choice,
                         .layer = NO_LAYER,
                         .token_table = NO_ID,
                         .angles = {NO_ID, NO_ID}};
    builder->ops = builder->values = builder->matrices = builder->vectors = builder->bindings =
        empty;
    if (!builder->graph) {
        return FAIL_MEMORY(ledger, "the model's description", error);
    }
    builder->graph->arena.ledger = ledger;
    SettingsReader *reader = &builder->settings;
    *reader =
        (SettingsReader){checkpoint->settings, .arena = &builder->graph->arena, .error = error};
    if (model_lone_head(checkpoint)) {
        return model_refuse_lone_head(checkpoint, error);
    }
    builder->architecture = find_architecture(reader, builder_reads_gguf(builder));
    if (builder->architecture) {
        builder_read_config(builder);
    }
    if (builder->architecture && builder_ok(builder)) {
        const HeadKind *kind = builder->architecture->head;
        builder->graph->draft_head.name = head && kind ? kind->name : NULL;
        builder->architecture->build(builder);
        binding_refuse_unused(builder);
        builder_describe_model(builder);
        if (head && builder_ok(builder)) {
            build_head(builder, head);
        }
        builder_finish(builder);
    }
    return reader->status;
}

static snug_status describe(Ledger *ledger, const Checkpoint *checkpoint, const Checkpoint *head,
                            PredictionChoice choice, Graph **described, snug_error *error) {
    Builder builder;
    const snug_status status = model_build(&builder, ledger, checkpoint, head, choice, error);
    *described = NULL;
    if (status == SNUG_OK) {
        *described = builder.graph;
        builder.graph = NULL;
    }
    builder_release(&builder);
    return status;
}

snug_status model_describe(Ledger *ledger, const Checkpoint *checkpoint, PredictionChoice choice,
                           Graph **described, snug_error *error) {
    return describe(ledger, checkpoint, NULL, choice, described, error);
}

snug_status model_describe_with_head(Ledger *ledger, const Checkpoint *checkpoint,
                                     const Checkpoint *head, Graph **described, snug_error *error) {
    return describe(ledger, checkpoint, head, (PredictionChoice){0}, described, error);
}

static const HeadKind *head_kind(const Graph *graph) {
    for (size_t i = 0; i < COUNT_OF(registry); i++) {
        if (strcmp(registry[i]->name, graph->architecture) == 0) {
            return registry[i]->head;
        }
    }
    return NULL;
}

bool model_takes_head(const Graph *graph) {
    return head_kind(graph) != NULL;
}

bool model_holds_head(const Graph *graph, const Checkpoint *checkpoint) {
    return model_takes_head(graph) && head_kind(graph)->is_in(checkpoint);
}

const char *model_lone_head(const Checkpoint *checkpoint) {
    for (size_t i = 0; i < COUNT_OF(registry); i++) {
        if (registry[i]->head && registry[i]->head->is_alone_in(checkpoint)) {
            return registry[i]->head->name;
        }
    }
    return NULL;
}

snug_status model_refuse_lone_head(const Checkpoint *checkpoint, snug_error *error) {
    return FAIL(error, SNUG_BAD_MODEL,
                "%s is no model, but the %s of one, which guesses tokens for it. Name that model, "
                "and this with -md",
                checkpoint->path, model_lone_head(checkpoint));
}
