/* Reads a checkpoint's settings into a builder, for a model or for a head that has its own. */
#include "model/builder.h"

bool builder_enter_text_config(SettingsReader *reader) {
    const Value *text = settings_config(reader, "text_config");
    if (text && text->kind != VALUE_OBJECT) {
        settings_reject(reader, text, "but must be an object");
        return false;
    }
    if (text) {
        reader->outer = reader->root;
        reader->root = text;
    }
    return true;
}

void builder_read_config(Builder *builder) {
    const Architecture *architecture = builder->architecture;
    SettingsReader *reader = &builder->settings;
    ModelConfig *config = &builder->config;
    *config = architecture->defaults;
    config->has_predictors = builder->checkpoint->has_predictors;
    config_read(reader, architecture->keys, config);
    binding_start(builder);
    if (architecture->read) {
        architecture->read(reader, config);
    }
    config_complete(reader, config);
    if (config->has_predictors && (!architecture->gguf.predictors || config->experts.count > 0)) {
        settings_refuse(reader,
                        "this PowerInfer file holds a %s model%s, but only llama, bamboo, falcon "
                        "and opt without experts are supported: use an ordinary GGUF of it",
                        architecture->name, config->experts.count > 0 ? " with experts" : "");
    }
    settings_refuse_unsupported(reader, architecture->own_keys, architecture->keys->experts);
}

void builder_turn_to(Builder *builder, const Checkpoint *checkpoint,
                     const Architecture *architecture) {
    SettingsReader *reader = &builder->settings;
    builder->checkpoint = checkpoint;
    builder->architecture = architecture;
    builder->next_layer = 0;
    *reader =
        (SettingsReader){checkpoint->settings,
                         .gguf_name = builder_reads_gguf(builder) ? architecture->gguf.name : NULL,
                         .arena = reader->arena, .error = reader->error};
    if (builder_enter_text_config(reader)) {
        builder_read_config(builder);
    }
}
