#include "format/checkpoint.h"

#include "base/json.h"
#include "base/text_view.h"
#include "format/diagnosis.h"
#include "format/directory.h"
#include "format/packed/packed.h"

#include <string.h>

/* AutoGPTQ writes quantize_config.json, and early AutoAWQ wrote quant_config.json. */
static snug_status read_packing_file(Checkpoint *checkpoint, const Value **packing,
                                     snug_error *error) {
    Arena *arena = &checkpoint->arena;
    TRY(json_read_named(arena, checkpoint->folder, "quantize_config.json", NULL, packing, error));
    return *packing ? SNUG_OK
                    : json_read_named(arena, checkpoint->folder, "quant_config.json", NULL, packing,
                                      error);
}

static snug_status read_settings(Checkpoint *checkpoint, bool required, snug_error *error) {
    Arena *arena = &checkpoint->arena;
    TRY(json_read_named(arena, checkpoint->folder, "config.json", NULL, &checkpoint->settings,
                        error));
    if (!checkpoint->settings && required) {
        return FAIL(error, SNUG_BAD_MODEL,
                    "%s has no config.json, which says how to run the weights; download it and "
                    "the tokenizer from the model's repository into that folder",
                    checkpoint->folder->path);
    }
    TRY(json_read_named(arena, checkpoint->folder, "generation_config.json", NULL,
                        &checkpoint->generation, error));
    const Value *in_config = value_get(checkpoint->settings, "quantization_config"), *own_file;
    TRY(read_packing_file(checkpoint, &own_file, error));
    checkpoint->packing = in_config ? in_config : own_file;
    return gptq_detect_version(checkpoint, own_file, error);
}

/* transformers applies a LoRA adapter beside the weights, so ignoring one would change outputs. */
static snug_status refuse_adapter(const Checkpoint *checkpoint, snug_error *error) {
    File *config;
    TRY(checkpoint->folder->open(checkpoint->folder, "adapter_config.json", &config, error));
    if (!config) {
        return SNUG_OK;
    }
    file_close(config);
    return FAIL(error, SNUG_BAD_MODEL,
                "%s has a LoRA adapter (adapter_config.json) beside its weights, and Snug cannot "
                "apply adapters; merge it into them (merge_and_unload in PEFT), or move "
                "adapter_config.json away to run the weights without it",
                checkpoint->folder->path);
}

static snug_status check_is_model(const Checkpoint *checkpoint, snug_error *error) {
    if (checkpoint->tensor_count == 0) {
        return FAIL(error, SNUG_BAD_MODEL, "%s holds no weights%s; give a whole model",
                    checkpoint->path,
                    checkpoint->format == FORMAT_GGUF ? ", so it can only tokenize" : "");
    }
    for (uint32_t i = 0; i < checkpoint->tensor_count; i++) {
        if (!strstr(checkpoint->tensors[i].name, "lora_")) {
            return SNUG_OK;
        }
    }
    return FAIL(error, SNUG_BAD_MODEL, "%s " ADAPTER_REFUSAL, checkpoint->path);
}

/* False for an empty name, a .model file, and a .json file other than a shard index. */
static bool names_weights(const char *name) {
    return name[0] && !ends_caseless(name, ".model") &&
           (!ends_caseless(name, ".json") || strstr(name, ".index."));
}

static snug_status read_checkpoint(Directory *directory, const char *name, snug_error *error) {
    Checkpoint *checkpoint = directory->checkpoint;
    char found[FILE_NAME_BYTES] = "";
    if (names_weights(name)) {
        TRY(diagnose_name(directory->weights, name, error));
        TRY(discover_config_folder(directory, name, error));
    } else {
        const Value *packing;
        TRY(read_packing_file(checkpoint, &packing, error));
        const char *base_name = value_as_string(value_get(packing, "model_file_base_name"));
        TRY(discover_weights(directory, base_name, found, error));
        name = found;
    }
    if (name[0] && !(directory->settings_only && ends_caseless(name, ".json"))) {
        TRY(shards_read(directory, name, error));
    }
    if (!directory->settings_only) {
        TRY(check_is_model(checkpoint, error));
    }
    if (checkpoint->format == FORMAT_GGUF) {
        return SNUG_OK;
    }
    TRY(read_settings(checkpoint, !directory->settings_only, error));
    return directory->settings_only ? SNUG_OK : refuse_adapter(checkpoint, error);
}

snug_status checkpoint_open(Ledger *ledger, const Location *location, bool settings_only,
                            Checkpoint **opened, snug_error *error) {
    *opened = NULL;
    Checkpoint *checkpoint = ledger_alloc(ledger, sizeof *checkpoint);
    if (!checkpoint) {
        folder_close(location->folder);
        return FAIL_MEMORY(ledger, "a checkpoint", error);
    }
    *checkpoint = (Checkpoint){
        .arena = {.ledger = ledger}, .format = FORMAT_SAFETENSORS, .folder = location->folder};
    const char *name = location->file_name;
    checkpoint->path = arena_format(&checkpoint->arena, "%s%s%s", location->folder->path,
                                    name[0] ? "/" : "", name);
    Directory directory = {.ledger = ledger,
                           .checkpoint = checkpoint,
                           .weights = location->folder,
                           .settings_only = settings_only,
                           .files = {.ledger = ledger},
                           .tensors = {.ledger = ledger}};
    const snug_status status = checkpoint->path ? read_checkpoint(&directory, name, error)
                                                : FAIL_MEMORY(ledger, "a checkpoint", error);
    if (directory.weights != checkpoint->folder) {
        folder_close(directory.weights);
    }
    if (status != SNUG_OK) {
        checkpoint_close(checkpoint);
        return status;
    }
    *opened = checkpoint;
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

bool checkpoint_is_local(const Checkpoint *checkpoint) {
    for (uint32_t i = 0; i < checkpoint->file_count; i++) {
        if (!file_is_local(checkpoint->files[i])) {
            return false;
        }
    }
    return true;
}
