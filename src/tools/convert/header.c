#include "tools/convert/header.h"

#include "base/affix.h"
#include "format/gguf/gguf.h"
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

static bool is_changed(const Value *pair, const Value *changed) {
    return changed && changed->key && strcmp(pair->key, changed->key) == 0;
}

static snug_status copy_metadata(Arena *scratch, File *file, const Value *changed,
                                 GgufWriter *writer, snug_error *error) {
    GgufMetadata header;
    Cursor cursor = cursor_open(scratch->ledger, file, 0, GGUF_MAX_HEADER_BYTES, error);
    const snug_status status = gguf_metadata_read(scratch, &cursor, &header);
    cursor_close(&cursor);
    TRY(status);
    Value pre;
    TRY(split_infer(scratch->ledger, header.pairs, &pre, error));
    for (uint32_t i = 0; i < header.pairs->count; i++) {
        const Value *pair = &header.pairs->items[i];
        if (!describes_storage(pair->key) && !is_changed(pair, changed) &&
            !is_changed(pair, &pre)) {
            gguf_writer_copy_pair(writer, file, header.starts[i],
                                  header.starts[i + 1] - header.starts[i]);
        }
    }
    if (pre.key) {
        gguf_writer_pair(writer, &pre);
    }
    return SNUG_OK;
}

static void put_members(GgufWriter *writer, const Value *object, const Value *changed) {
    for (uint32_t i = 0; i < object->count; i++) {
        if (!is_changed(&object->items[i], changed)) {
            gguf_writer_pair(writer, &object->items[i]);
        }
    }
}

static void put_sampling(GgufWriter *writer, const Checkpoint *checkpoint) {
    const SamplingSettings settings = sampling_settings_read(checkpoint);
    for (size_t i = 0; i < COUNT_OF(settings.pairs); i++) {
        if (settings.pairs[i].kind != VALUE_NULL) {
            gguf_writer_pair(writer, &settings.pairs[i]);
        }
    }
}

static snug_status translate_metadata(Arena *scratch, const Checkpoint *checkpoint,
                                      const ModelExport *model, const Value *changed,
                                      GgufWriter *writer, const char **caveat, snug_error *error) {
    put_members(writer, model->metadata, changed);
    put_sampling(writer, checkpoint);
    Tokenizer *tokenizer;
    TRY(tokenizer_load(scratch->ledger, checkpoint, &tokenizer, error));
    const Value *keys;
    const snug_status status =
        tokenizer_export(scratch, checkpoint, tokenizer, model->vocabulary, &keys, caveat, error);
    tokenizer_free(tokenizer);
    if (status == SNUG_OK) {
        put_members(writer, keys, changed);
    }
    return status;
}

static void put_count(GgufWriter *writer, const char *key, uint32_t count) {
    gguf_writer_pair(writer, &(Value){.key = key, .kind = VALUE_INTEGER, .integer = count});
}

snug_status header_write_metadata(Ledger *ledger, const Checkpoint *checkpoint,
                                  const ModelExport *model, const Mix *mix, const Value *changed,
                                  GgufWriter *writer, const char **caveat, snug_error *error) {
    *caveat = NULL;
    Arena scratch = {.ledger = ledger};
    const snug_status status =
        checkpoint->format == FORMAT_GGUF && value_get(checkpoint->settings, DIALECT_KEY) == NULL
            ? copy_metadata(&scratch, checkpoint->files[0], changed, writer, error)
            : translate_metadata(&scratch, checkpoint, model, changed, writer, caveat, error);
    arena_release(&scratch);
    TRY(status);
    if (changed) {
        gguf_writer_pair(writer, changed);
    }
    put_count(writer, FILE_TYPE_KEY, mix->file_type);
    put_count(writer, QUANTIZATION_KEY, QUANTIZATION_VERSION);
    return SNUG_OK;
}

snug_status header_write(Ledger *ledger, const Checkpoint *checkpoint, const ModelExport *model,
                         const Mix *mix, GgufWriter *writer, const char **caveat,
                         snug_error *error) {
    TRY(header_write_metadata(ledger, checkpoint, model, mix, NULL, writer, caveat, error));
    for (uint32_t i = 0; i < model->tensor_count; i++) {
        const ExportTensor *entry = &model->tensors[i];
        const RowFormat format = mix_format(mix, model, entry);
        gguf_writer_declare(writer, entry->name, entry->experts ? model->experts : 0,
                            entry->is_vector ? 0 : entry->rows, &format);
    }
    gguf_writer_end_header(writer);
    return writer->status;
}
