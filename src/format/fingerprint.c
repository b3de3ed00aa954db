#include "format/fingerprint.h"

#include "base/size.h"

#include <string.h>

/* A tensor is sampled at its start, middle and end. A fine-tune or another quantisation changes
 * nearly every block, and added tokens or a copy that broke off change the end. */
#define SAMPLES 3
#define SAMPLE_BYTES KIB
#define CHUNK_BYTES (64 * KIB)
#define MOST_SAMPLED_TENSORS 2048

/* Returns the first 64 bits of the hash, and resets the hasher. */
static uint64_t digest(Hasher *hash) {
    uint64_t sum;
    const HashDigest whole = hash_finish(hash);
    memcpy(&sum, whole.bytes, sizeof sum);
    return sum;
}

static void add_value(Hasher *hash, const Value *item) {
    if (item == NULL) {
        return;
    }
    hash_add_text(hash, item->key != NULL ? item->key : "");
    hash_add(hash, &item->kind, sizeof item->kind);
    if (item->kind == VALUE_BOOL) {
        hash_add(hash, &item->boolean, sizeof item->boolean);
    } else if (item->kind == VALUE_INTEGER || item->kind == VALUE_REAL) {
        hash_add(hash, &item->integer, sizeof item->integer);
    } else if (item->kind == VALUE_STRING) {
        hash_add_text(hash, item->string);
    } else if (item->kind == VALUE_STORED_ARRAY) {
        hash_add(hash, &item->count, sizeof item->count);
    } else if (item->kind == VALUE_ARRAY || item->kind == VALUE_OBJECT) {
        for (uint32_t i = 0; i < item->count; i++) {
            add_value(hash, &item->items[i]);
        }
    }
}

static snug_status add_range(Hasher *hash, File *file, uint64_t offset, uint64_t bytes,
                             snug_error *error) {
    uint8_t chunk[CHUNK_BYTES];
    for (uint64_t done = 0, count; done < bytes; done += count) {
        count = size_min(bytes - done, sizeof chunk);
        TRY(file_read(file, offset + done, chunk, count, error));
        hash_add(hash, chunk, count);
    }
    return SNUG_OK;
}

/* Leaves `*samples` as it is for a model on a hub, where each sample would cost a request. */
static snug_status hash_weights(const Checkpoint *checkpoint, bool reads_all, uint64_t *samples,
                                snug_error *error) {
    Hasher hash = hash_sha256();
    const uint64_t stride =
        reads_all ? 1 : size_div_up(checkpoint->tensor_count, MOST_SAMPLED_TENSORS);
    for (uint64_t i = 0; i < checkpoint->tensor_count; i += stride) {
        const Tensor *tensor = &checkpoint->tensors[i];
        File *file = checkpoint->files[tensor->file];
        if (!file_is_local(file)) {
            return SNUG_OK;
        }
        if (reads_all || tensor->bytes <= SAMPLES * SAMPLE_BYTES) {
            TRY(add_range(&hash, file, tensor->offset, tensor->bytes, error));
            continue;
        }
        for (uint64_t k = 0; k < SAMPLES; k++) {
            const uint64_t start = (tensor->bytes - SAMPLE_BYTES) * k / (SAMPLES - 1);
            TRY(add_range(&hash, file, tensor->offset + start, SAMPLE_BYTES, error));
        }
    }
    *samples = digest(&hash);
    return SNUG_OK;
}

snug_status fingerprint_take(const Checkpoint *checkpoint, bool reads_all, Fingerprint *taken,
                             snug_error *error) {
    Hasher hash = hash_sha256();
    add_value(&hash, checkpoint->settings);
    add_value(&hash, checkpoint->packing);
    taken->settings = digest(&hash);
    for (const Tensor *at = checkpoint->tensors;
         at < checkpoint->tensors + checkpoint->tensor_count; at++) {
        hash_add_text(&hash, at->name);
        hash_add(&hash, &at->type, sizeof at->type);
        hash_add(&hash, at->shape, at->rank * sizeof *at->shape);
    }
    taken->tensors = digest(&hash);
    taken->samples = 0;
    return hash_weights(checkpoint, reads_all, &taken->samples, error);
}

void fingerprint_add_files(Hasher *hash, const Checkpoint *checkpoint) {
    for (uint32_t i = 0; i < checkpoint->file_count; i++) {
        OsFileInfo facts = {0};
        (void)os_file_describe(checkpoint->files[i]->handle, &facts);
        /* The device's number is left out, because it may change when the machine restarts. */
        const uint64_t words[] = {facts.id.inode, facts.size, (uint64_t)facts.modified_ns,
                                  (uint64_t)facts.changed_ns};
        hash_add(hash, words, sizeof words);
    }
}

const char *fingerprint_difference(const Fingerprint *first, const Fingerprint *second) {
    if (first->tensors != second->tensors) {
        return "its tensors have other names, shapes or types";
    }
    if (first->settings != second->settings) {
        return "its settings differ";
    }
    const bool sampled = first->samples != 0 && second->samples != 0;
    return sampled && first->samples != second->samples ? "its weights differ" : NULL;
}
