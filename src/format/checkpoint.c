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
static snug_status read_packing_file(Checkpoint *target, const Value **packing, snug_error *error) {
    static const char *const names[] = {"quantize_config.json", "quant_config.json"};
    *packing = NULL;
    for (size_t i = 0; i < COUNT_OF(names) && !*packing; i++) {
        TRY(json_read_named(&target->arena, target->folder, names[i], NULL, packing, error));
    }
    return SNUG_OK;
}

static snug_status read_packing(Checkpoint *target, snug_error *error) {
    const Value *in_config = value_get(target->settings, "quantization_config"), *own_file;
    TRY(read_packing_file(target, &own_file, error));
    target->packing = in_config ? in_config : own_file;
    target->gptq_v2 = packing_is_gptq_v2(target->packing, own_file);
    return gptq_zeros_detect(target, &target->gptq_v2, error);
}

static snug_status read_settings(Checkpoint *target, bool required, snug_error *error) {
    Arena *arena = &target->arena;
    TRY(json_read_named(arena, target->folder, "config.json", NULL, &target->settings, error));
    if (!target->settings && required) {
        return FAIL(error, SNUG_BAD_MODEL,
                    "%s has no config.json, which says how to run the weights; download it and "
                    "the tokenizer from the model's repository into that folder",
                    target->folder->path);
    }
    TRY(json_read_named(arena, target->folder, "generation_config.json", NULL, &target->generation,
                        error));
    return read_packing(target, error);
}

/* transformers would apply the adapter, so the weights alone are another model. */
static snug_status refuse_adapter(const Checkpoint *target, snug_error *error) {
    File *config;
    TRY(target->folder->open(target->folder, "adapter_config.json", &config, error));
    if (!config) {
        return SNUG_OK;
    }
    file_close(config);
    return FAIL(error, SNUG_BAD_MODEL,
                "%s has a LoRA adapter (adapter_config.json) beside its weights, and Snug cannot "
                "apply adapters; merge it into them (merge_and_unload in PEFT), or move "
                "adapter_config.json away to run the weights without it",
                target->folder->path);
}

static snug_status check_is_model(const Checkpoint *target, snug_error *error) {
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
static snug_status search_folder(Directory *directory, Discovery *discovery, snug_error *error) {
    Checkpoint *target = directory->target;
    const Value *packing;
    TRY(read_packing_file(target, &packing, error));
    const char *base_name = value_as_string(value_get(packing, "model_file_base_name"));
    const snug_status status =
        discover_weights(directory->ledger, target->folder, base_name, discovery, error);
    if (discovery->outer) {
        directory->weights = discovery->outer;
    }
    if (directory->settings_only && !discovery->is_gguf &&
        (status == SNUG_OK || status == SNUG_BAD_MODEL)) {
        discovery->name[0] = '\0';
        return SNUG_OK;
    }
    return status;
}

static snug_status read_checkpoint(Directory *directory, const char *name, snug_error *error) {
    Checkpoint *target = directory->target;
    Discovery discovery;
    if (names_weights(name)) {
        Folder *settings_home;
        TRY(diagnose_name(directory->weights, name, error));
        TRY(discover_config_folder(directory->ledger, directory->weights, name, &settings_home,
                                   error));
        target->folder = settings_home ? settings_home : target->folder;
    } else {
        TRY(search_folder(directory, &discovery, error));
        name = discovery.name;
    }
    if (name[0] && !(directory->settings_only && ends_caseless(name, ".json"))) {
        TRY(shards_read(directory, name, error));
    }
    if (!directory->settings_only) {
        TRY(check_is_model(target, error));
    }
    if (target->format == FORMAT_GGUF) {
        return SNUG_OK;
    }
    TRY(read_settings(target, !directory->settings_only, error));
    return directory->settings_only ? SNUG_OK : refuse_adapter(target, error);
}

snug_status checkpoint_open(Ledger *ledger, const Location *where, bool settings_only,
                            Checkpoint **opened, snug_error *error) {
    *opened = NULL;
    Checkpoint *target = ledger_alloc(ledger, sizeof *target);
    if (!target) {
        folder_close(where->folder);
        return FAIL_MEMORY(ledger, "a checkpoint", error);
    }
    *target = (Checkpoint){
        .arena = {.ledger = ledger}, .format = FORMAT_SAFETENSORS, .folder = where->folder};
    const char *name = where->file_name;
    target->path =
        arena_format(&target->arena, "%s%s%s", where->folder->path, name[0] ? "/" : "", name);
    Directory directory = {.ledger = ledger,
                           .target = target,
                           .weights = where->folder,
                           .settings_only = settings_only,
                           .files = {.ledger = ledger},
                           .tensors = {.ledger = ledger}};
    const snug_status status = target->path ? read_checkpoint(&directory, name, error)
                                            : FAIL_MEMORY(ledger, "a checkpoint", error);
    if (directory.weights != target->folder) {
        folder_close(directory.weights);
    }
    if (status != SNUG_OK) {
        checkpoint_close(target);
        return status;
    }
    *opened = target;
    return SNUG_OK;
}

void checkpoint_close(Checkpoint *checkpoint) {
    if (!checkpoint) {
        return;
    }
    for (uint32_t i = 0; i < checkpoint->file_count; i++) {
        file_close(checkpoint->files[i]);
    }
    ledger_free(checkpoint->files);
    ledger_free(checkpoint->tensors);
    folder_close(checkpoint->folder);
    arena_release(&checkpoint->arena);
    ledger_free(checkpoint);
}
