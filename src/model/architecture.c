#include "model/architecture.h"

#include "base/size.h"

#include <stdio.h>
#include <string.h>

/* The registry. Where two share a GGUF name, the first one reads such files. */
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
    const bool listed = classes && classes->kind == VALUE_ARRAY && classes->count > 0;
    const char *class_name = listed ? value_as_string(&classes->items[0]) : NULL;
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

const Architecture *architecture_find(SettingsReader *reader, bool gguf) {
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
    const Value *text = settings_config(reader, "text_config");
    if (architecture && architecture->multimodal && text) {
        if (text->kind != VALUE_OBJECT) {
            settings_reject(reader, text, "but must be an object");
            return NULL;
        }
        reader->outer = reader->root;
        reader->root = text;
    }
    return architecture;
}
