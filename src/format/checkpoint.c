#include "format/checkpoint.h"

#include "base/affix.h"
#include "base/json.h"
#include "base/size.h"
#include "format/diagnosis.h"
#include "format/discovery.h"
#include "format/packed/gptq_zeros.h"
#include "format/packed/packed_settings.h"
#include "format/shards.h"

#include <string.h>

/* AutoGPTQ's file, and early AutoAWQ's. */
static snug_status read_packing_file(checkpoint *target, const value **packing, snug_error *error) {
    static const char *const names[] = {"quantize_config.json", "quant_config.json"};
    *packing = NULL;
    for (size_t i = 0; i < COUNT_OF(names) && !*packing; i++) {
        TRY(json_read_named(&target->memory, target->home, names[i], NULL, packing, error));
    }
    return SNUG_OK;
}

static snug_status read_packing(checkpoint *target, snug_error *error) {
    const value *in_config = value_get(target->settings, "quantization_config"), *own_file;
    TRY(read_packing_file(target, &own_file, error));
    target->packing = in_config ? in_config : own_file;
    target->gptq_v2 = packing_is_gptq_v2(target->packing, own_file);
    return gptq_zeros_detect(target, &target->gptq_v2, error);
}

static snug_status read_settings(checkpoint *target, bool required, snug_error *error) {
    arena *memory = &target->memory;
    TRY(json_read_named(memory, target->home, "config.json", NULL, &target->settings, error));
    if (!target->settings && required) {
        return FAIL(error, SNUG_BAD_MODEL,
                    "%s has no config.json, which says how to run the weights; download it and "
                    "the tokenizer from the model's repository into that folder",
                    target->home->path);
    }
    TRY(json_read_named(memory, target->home, "generation_config.json", NULL, &target->generation,
                        error));
    return read_packing(target, error);
}

/* transformers would apply the adapter, so the weights alone are another model. */
static snug_status refuse_adapter(const checkpoint *target, snug_error *error) {
    file *config;
    TRY(target->home->open(target->home, "adapter_config.json", &config, error));
    if (!config) {
        return SNUG_OK;
    }
    file_close(config);
    return FAIL(error, SNUG_BAD_MODEL,
                "%s has a LoRA adapter (adapter_config.json) beside its weights, and Snug cannot "
                "apply adapters; merge it into them (merge_and_unload in PEFT), or move "
                "adapter_config.json away to run the weights without it",
                target->home->path);
}

static snug_status check_is_model(const checkpoint *target, snug_error *error) {
    if (target->tensor_count == 0) {
        return FAIL(error, SNUG_BAD_MODEL, "%s holds no weights%s; give a whole model",
                    target->path, target->format == FORMAT_GGUF ? ", so it can only tokenize" : "");
    }
    for (uint32_t i = 0; i < target->tensor_count; i++) {
        if (!strstr(target->tensors[i].name, "lora_")) {
            return SNUG_OK;
        }
    }
    return FAIL(error, SNUG_BAD_MODEL, "%s " ADAPTER_REFUSAL, target->path);
}

/* Naming config.json or a tokenizer's file stands for its folder. */
static bool names_weights(const char *name) {
    return name[0] && !ends_caseless(name, ".model") &&
           (!ends_caseless(name, ".json") || strstr(name, ".index."));
}

/* Sets the folder of the weights and `name`, which stays empty if none are to be read. */
static snug_status search_folder(directory *list, discovery *found, snug_error *error) {
    checkpoint *target = list->target;
    const value *packing;
    TRY(read_packing_file(target, &packing, error));
    const char *base_name = value_as_string(value_get(packing, "model_file_base_name"));
    const snug_status status = discover_weights(list->book, target->home, base_name, found, error);
    if (found->outer) {
        list->weights = found->outer;
    }
    if (list->settings_only && !found->is_gguf && (status == SNUG_OK || status == SNUG_BAD_MODEL)) {
        found->name[0] = '\0';
        return SNUG_OK;
    }
    return status;
}

static snug_status read_checkpoint(directory *list, const char *name, snug_error *error) {
    checkpoint *target = list->target;
    discovery found;
    if (names_weights(name)) {
        folder *settings_home;
        TRY(diagnose_name(list->weights, name, error));
        TRY(discover_config_folder(list->book, list->weights, name, &settings_home, error));
        target->home = settings_home ? settings_home : target->home;
    } else {
        TRY(search_folder(list, &found, error));
        name = found.name;
    }
    if (name[0] && !(list->settings_only && ends_caseless(name, ".json"))) {
        TRY(shards_read(list, name, error));
    }
    if (!list->settings_only) {
        TRY(check_is_model(target, error));
    }
    if (target->format == FORMAT_GGUF) {
        return SNUG_OK;
    }
    TRY(read_settings(target, !list->settings_only, error));
    return list->settings_only ? SNUG_OK : refuse_adapter(target, error);
}

snug_status checkpoint_open(ledger *book, const location *where, bool settings_only,
                            checkpoint **opened, snug_error *error) {
    *opened = NULL;
    checkpoint *target = ledger_alloc(book, sizeof *target);
    if (!target) {
        folder_close(where->home);
        return FAIL_MEMORY(book, "a checkpoint", error);
    }
    *target =
        (checkpoint){.memory = {.book = book}, .format = FORMAT_SAFETENSORS, .home = where->home};
    const char *name = where->file_name;
    target->path =
        arena_format(&target->memory, "%s%s%s", where->home->path, name[0] ? "/" : "", name);
    directory list = {.book = book,
                      .target = target,
                      .weights = where->home,
                      .settings_only = settings_only,
                      .files = {.book = book},
                      .tensors = {.book = book}};
    const snug_status status = target->path ? read_checkpoint(&list, name, error)
                                            : FAIL_MEMORY(book, "a checkpoint", error);
    if (list.weights != target->home) {
        folder_close(list.weights);
    }
    if (status != SNUG_OK) {
        checkpoint_close(target);
        return status;
    }
    *opened = target;
    return SNUG_OK;
}

void checkpoint_close(checkpoint *source) {
    if (!source) {
        return;
    }
    for (uint32_t i = 0; i < source->file_count; i++) {
        file_close(source->files[i]);
    }
    ledger_free(source->files);
    ledger_free(source->tensors);
    folder_close(source->home);
    arena_release(&source->memory);
    ledger_free(source);
}
