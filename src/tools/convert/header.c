#include "tools/convert/header.h"

#include "base/affix.h"
#include "format/gguf/gguf_metadata.h"
#include "format/gguf/ollama_dialect.h"
#include "sampling/sampling_settings.h"
#include "tokenizer/split_inference.h"
#include "tokenizer/tokenizer_export.h"

#define FILE_TYPE_KEY "general.file_type"
#define QUANTIZATION_KEY "general.quantization_version"
#define QUANTIZATION_VERSION 2

/* These describe how the source was stored, not the model. */
static bool describes_storage(const char *key) {
    static const char *const prefixes[] = {FILE_TYPE_KEY, QUANTIZATION_KEY, "general.alignment",
                                           "split.", "quantize."};
    for (size_t i = 0; i < COUNT_OF(prefixes); i++) {
        if (starts_with(key, prefixes[i])) {
            return true;
        }
    }
    return false;
}

static bool is_changed(const value *pair, const value *changed) {
    return changed && changed->key && strcmp(pair->key, changed->key) == 0;
}

static snug_status copy_metadata(arena *scratch, file *source, const value *changed,
                                 gguf_writer *out, snug_error *error) {
    gguf_metadata header;
    cursor input;
    snug_status status =
        cursor_open(scratch->book, source, 0, GGUF_MAX_HEADER_BYTES, &input, error);
    if (status == SNUG_OK) {
        status = gguf_metadata_read(scratch, &input, &header);
    }
    cursor_close(&input);
    TRY(status);
    value pre;
    TRY(split_infer(scratch->book, header.pairs, &pre, error));
    for (uint32_t i = 0; i < header.pairs->count; i++) {
        const value *pair = &header.pairs->items[i];
        if (!describes_storage(pair->key) && !is_changed(pair, changed) &&
            !is_changed(pair, &pre)) {
            gguf_writer_copy_pair(out, source, header.starts[i],
                                  header.starts[i + 1] - header.starts[i]);
        }
    }
    if (pre.key) {
        gguf_writer_pair(out, &pre);
    }
    return SNUG_OK;
}

static void put_members(gguf_writer *out, const value *object, const value *changed) {
    for (uint32_t i = 0; i < object->count; i++) {
        if (!is_changed(&object->items[i], changed)) {
            gguf_writer_pair(out, &object->items[i]);
        }
    }
}

static void put_sampling(gguf_writer *out, const checkpoint *source) {
    const sampling_settings settings = sampling_settings_read(source);
    for (size_t i = 0; i < COUNT_OF(settings.pairs); i++) {
        if (settings.pairs[i].kind != VALUE_NULL) {
            gguf_writer_pair(out, &settings.pairs[i]);
        }
    }
}

static snug_status translate_metadata(arena *scratch, const checkpoint *source,
                                      const model_export *model, const value *changed,
                                      gguf_writer *out, const char **caveat, snug_error *error) {
    put_members(out, model->metadata, changed);
    put_sampling(out, source);
    tokenizer *vocabulary;
    TRY(tokenizer_load(scratch->book, source, &vocabulary, error));
    const value *keys;
    const snug_status status =
        tokenizer_export(scratch, source, vocabulary, model->vocabulary, &keys, caveat, error);
    tokenizer_free(vocabulary);
    if (status == SNUG_OK) {
        put_members(out, keys, changed);
    }
    return status;
}

static void put_count(gguf_writer *out, const char *key, uint32_t count) {
    gguf_writer_pair(out, &(value){.key = key, .kind = VALUE_INTEGER, .integer = count});
}

snug_status header_write_metadata(ledger *book, const checkpoint *source, const model_export *model,
                                  const mix *recipe, const value *changed, gguf_writer *out,
                                  const char **caveat, snug_error *error) {
    *caveat = NULL;
    arena scratch = {.book = book};
    const snug_status status =
        source->format == FORMAT_GGUF && value_get(source->settings, DIALECT_KEY) == NULL
            ? copy_metadata(&scratch, source->files[0], changed, out, error)
            : translate_metadata(&scratch, source, model, changed, out, caveat, error);
    arena_release(&scratch);
    TRY(status);
    if (changed) {
        gguf_writer_pair(out, changed);
    }
    put_count(out, FILE_TYPE_KEY, recipe->file_type);
    put_count(out, QUANTIZATION_KEY, QUANTIZATION_VERSION);
    return SNUG_OK;
}

snug_status header_write(ledger *book, const checkpoint *source, const model_export *model,
                         const mix *recipe, gguf_writer *out, const char **caveat,
                         snug_error *error) {
    TRY(header_write_metadata(book, source, model, recipe, NULL, out, caveat, error));
    for (uint32_t i = 0; i < model->tensor_count; i++) {
        const export_tensor *entry = &model->tensors[i];
        const row_format format = mix_format(recipe, model, entry);
        gguf_writer_declare(out, entry->name, entry->experts ? model->experts : 0,
                            entry->is_vector ? 0 : entry->rows, &format);
    }
    gguf_writer_end_header(out);
    return out->status;
}
