#include "format/torch/firing_counts.h"

#include "base/size.h"
#include "format/diagnosis.h"
#include "format/directory.h"
#include "os/host.h"
#include "quant/half.h"

#include <errno.h>
#include <float.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#define FOLDER "activation"
#define COUNTS_AT_ONCE 1024

/* Decodes one stored count. Returns -1 for a type that cannot hold counts. */
static double count_at(WeightType type, const uint8_t *bytes) {
    union {
        int64_t whole;
        double real;
    } wide;
    switch (type) {
    case TYPE_I16:
        return (int16_t)load_u16(bytes);
    case TYPE_I32:
        return (int32_t)load_u32(bytes);
    case TYPE_F16:
        return load_f16(bytes);
    case TYPE_BF16:
        return bf16_to_float(load_u16(bytes));
    case TYPE_F32:
        return load_f32(bytes);
    case TYPE_I64:
    case TYPE_F64:
        memcpy(&wide, bytes, sizeof wide);
        return type == TYPE_I64 ? (double)wide.whole : wide.real;
    default:
        return -1;
    }
}

static snug_status read_counts(File *file, const Tensor *saved, uint32_t neurons, float *counts,
                               snug_error *error) {
    const uint64_t size = type_find(saved->type)->block_bytes;
    if (!tensor_is_dense(saved) || saved->bytes != neurons * size) {
        return FAIL(error, SNUG_BAD_MODEL, "%s has shape %s, but the layer has %" PRIu32 " neurons",
                    file->path, tensor_shape_format(saved).text, neurons);
    }
    uint8_t stored[COUNTS_AT_ONCE * sizeof(double)];
    for (uint32_t i = 0; i < neurons; i++) {
        if (i % COUNTS_AT_ONCE == 0) {
            TRY(file_read(file, saved->offset + i * size, stored,
                          size_min(neurons - i, COUNTS_AT_ONCE) * size, error));
        }
        const double count = count_at(saved->type, stored + i % COUNTS_AT_ONCE * size);
        if (!(count >= 0 && count <= FLT_MAX)) {
            return FAIL(error, SNUG_BAD_MODEL, "value %" PRIu32 " of %s is not a count", i,
                        file->path);
        }
        counts[i] = (float)count;
    }
    return SNUG_OK;
}

/* `saved` is a checkpoint of one file, and has no tensors yet. */
static snug_status read_file(Checkpoint *saved, uint32_t neurons, float *counts,
                             snug_error *error) {
    Ledger *ledger = saved->arena.ledger;
    TRY(file_open(ledger, saved->path, &saved->files[0], error));
    File *file = saved->files[0];
    Directory directory = {ledger, saved, .bare_tensor = true, .tensors = {.ledger = ledger}};
    if (diagnose_format(file, &saved->format, NULL) != SNUG_OK || saved->format != FORMAT_PYTORCH) {
        return FAIL(error, SNUG_BAD_MODEL, "%s is not a PyTorch file", file->path);
    }
    TRY(pytorch_read(&directory, file, error));
    return read_counts(file, saved->tensors, neurons, counts, error);
}

snug_status firing_counts_read(Ledger *ledger, const Checkpoint *model, uint32_t layer,
                               uint32_t neurons, float *counts, bool *found, snug_error *error) {
    const char *weights = model->files[0]->path;
    const char *slash = strrchr(weights, '/');
    char path[OS_PATH_BYTES + 64];
    snprintf(path, sizeof path, "%.*s" FOLDER "/activation_%" PRIu32 ".pt",
             slash ? (int)(slash + 1 - weights) : 0, weights, layer);
    *found = file_is_local(model->files[0]) && os_path_kind_of(path) != OS_PATH_ABSENT;
    File *file = NULL;
    Checkpoint saved = {.arena = {.ledger = ledger}, .path = path, .files = &file, .file_count = 1};
    const snug_status status = *found ? read_file(&saved, neurons, counts, error) : SNUG_OK;
    file_close(file);
    ledger_free(saved.tensors);
    arena_release(&saved.arena);
    return status;
}

#define ZIP_VERSION 20
#define ZIP_FIRST_DATE 0x21 /* 1 January 1980 */

/* Collects the bytes of a pickle or of zip records. Numbers are little-endian. */
typedef struct Fields {
    uint8_t bytes[512];
    size_t size;
} Fields;

static void put_bytes(Fields *out, const void *data, size_t size) {
    memcpy(out->bytes + out->size, data, size);
    out->size += size;
}

static void put_number(Fields *out, uint64_t number, size_t size) {
    put_bytes(out, &number, size);
}

#define PUT_LITERAL(out, text) put_bytes(out, text, sizeof(text) - 1)

/* Pickles _rebuild_tensor_v2(storage "0" of `count`, 0, (count,), (1,), False, OrderedDict()). */
static Fields pickle_tensor(uint32_t count) {
    Fields out = {0};
    PUT_LITERAL(&out, "\200\2ctorch._utils\n_rebuild_tensor_v2\n((X\7\0\0\0storage"
                      "ctorch\nIntStorage\nX\1\0\0\0"
                      "0X\3\0\0\0cpuJ");
    put_number(&out, count, 4);
    PUT_LITERAL(&out, "tQK\0J");
    put_number(&out, count, 4);
    PUT_LITERAL(&out, "\205K\1\205\211ccollections\nOrderedDict\n)RtR.");
    return out;
}

typedef struct ZipMember {
    const char *name;
    const void *data;
    size_t size;
} ZipMember;

static uint32_t crc32_of(const ZipMember *entry) {
    uint32_t sum = UINT32_MAX;
    for (size_t i = 0; i < entry->size; i++) {
        sum ^= ((const uint8_t *)entry->data)[i];
        for (int bit = 0; bit < 8; bit++) {
            sum = sum >> 1 ^ (sum & 1 ? 0xEDB88320U : 0);
        }
    }
    return ~sum;
}

/* Appends the fields that an entry's local header and its central directory record share. */
static void put_entry_fields(Fields *out, const ZipMember *entry) {
    put_number(out, ZIP_VERSION, 2);
    put_number(out, 0, 6); /* flags, method and time */
    put_number(out, ZIP_FIRST_DATE, 2);
    put_number(out, crc32_of(entry), 4);
    put_number(out, entry->size, 4);
    put_number(out, entry->size, 4);
    put_number(out, strlen(entry->name), 2);
    put_number(out, 0, 2); /* the length of the extra field */
}

static int write_zip(OsFile file, const ZipMember *members, size_t count) {
    Fields directory = {0};
    uint64_t offset = 0;
    for (const ZipMember *entry = members; entry < members + count; entry++) {
        PUT_LITERAL(&directory, "PK\1\2");
        put_number(&directory, ZIP_VERSION, 2);
        put_entry_fields(&directory, entry);
        put_number(&directory, 0, 6); /* comment length, disk and internal attributes */
        put_number(&directory, 0, 4); /* external attributes */
        put_number(&directory, offset, 4);
        put_bytes(&directory, entry->name, strlen(entry->name));

        Fields header = {0};
        PUT_LITERAL(&header, "PK\3\4");
        put_entry_fields(&header, entry);
        put_bytes(&header, entry->name, strlen(entry->name));
        int code = os_file_write(file, offset, header.bytes, header.size);
        code = code ? code : os_file_write(file, offset + header.size, entry->data, entry->size);
        if (code != 0) {
            return code;
        }
        offset += header.size + entry->size;
    }
    const size_t directory_size = directory.size;
    PUT_LITERAL(&directory, "PK\5\6\0\0\0\0");
    put_number(&directory, count, 2);
    put_number(&directory, count, 2);
    put_number(&directory, directory_size, 4);
    put_number(&directory, offset, 4);
    put_number(&directory, 0, 2); /* the length of the archive's comment */
    return os_file_write(file, offset, directory.bytes, directory.size);
}

static int write_counts(const char *path, const int32_t *counts, uint32_t neurons) {
    const Fields pickle = pickle_tensor(neurons);
    const ZipMember members[] = {{"archive/data.pkl", pickle.bytes, pickle.size},
                                 {"archive/byteorder", "little", 6},
                                 {"archive/data/0", counts, neurons * sizeof *counts},
                                 {"archive/version", "3\n", 2}};
    OsFile file = OS_NO_FILE;
    int code = os_path_make_parents(path);
    code = code ? code : os_file_open_writable(path, &file);
    if (code == 0) {
        code = write_zip(file, members, COUNT_OF(members));
        code = code ? code : os_file_sync(file);
        os_file_close(file);
    }
    return code;
}

static bool name_file(const PendingFiringCounts *draft, uint32_t layer, char path[OS_PATH_BYTES]) {
    return snprintf(path, OS_PATH_BYTES, "%s/activation_%u.pt", draft->folder, layer) <
           OS_PATH_BYTES;
}

bool firing_counts_exist(const char *model_folder) {
    char path[OS_PATH_BYTES];
    snprintf(path, sizeof path, "%s/" FOLDER "/activation_0.pt", model_folder);
    return os_path_kind_of(path) != OS_PATH_ABSENT;
}

snug_status firing_counts_write(const char *model_folder, const int32_t *counts, uint32_t layers,
                                uint32_t neurons, PendingFiringCounts *draft, snug_error *error) {
    char unique[9] = "";
    int code = os_random_name(unique, sizeof unique - 1);
    snprintf(draft->folder, sizeof draft->folder, "%s/" FOLDER ".%s.partial", model_folder, unique);
    draft->layers = code == 0 ? layers : 0;
    for (uint32_t layer = 0; layer < layers && code == 0; layer++) {
        char path[OS_PATH_BYTES];
        code = name_file(draft, layer, path)
                   ? write_counts(path, counts + (uint64_t)layer * neurons, neurons)
                   : ENAMETOOLONG;
    }
    if (code != 0) {
        return FAIL(
            error, SNUG_FAILED,
            "cannot write the statistics in %s: %s; free some space or choose another place",
            model_folder, strerror(code));
    }
    return SNUG_OK;
}

bool firing_counts_publish(const char *model_folder, PendingFiringCounts *draft) {
    char path[OS_PATH_BYTES];
    snprintf(path, sizeof path, "%s/" FOLDER, model_folder);
    /* Renaming onto a folder that has files in it fails, so nothing is overwritten. */
    const bool renamed = os_path_rename(draft->folder, path) == 0;
    draft->layers = renamed ? 0 : draft->layers;
    return renamed;
}

void firing_counts_discard(const PendingFiringCounts *draft) {
    for (uint32_t layer = 0; layer < draft->layers; layer++) {
        char path[OS_PATH_BYTES];
        if (name_file(draft, layer, path)) {
            (void)os_path_remove(path);
        }
    }
    if (draft->layers > 0) {
        (void)os_path_remove(draft->folder);
    }
}
