#include "tools/sparsify/statistics.h"

#include "base/size.h"
#include "os/fs.h"

#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#define FOLDER "activation"
#define ZIP_VERSION 20
#define ZIP_FIRST_DATE 0x21 /* 1 January 1980 */

/* A few small fields, little-endian. */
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

/* _rebuild_tensor_v2(storage "0" of `count` on the CPU, 0, (count,), (1,), False, OrderedDict()) */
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

typedef struct Member {
    const char *name;
    const void *data;
    size_t size;
} Member;

static uint32_t checksum(const Member *entry) {
    uint32_t sum = UINT32_MAX;
    for (size_t i = 0; i < entry->size; i++) {
        sum ^= ((const uint8_t *)entry->data)[i];
        for (int bit = 0; bit < 8; bit++) {
            sum = sum >> 1 ^ (sum & 1 ? 0xEDB88320U : 0);
        }
    }
    return ~sum;
}

/* The part that a zip's local header and its directory have in common. */
static void describe(Fields *out, const Member *entry) {
    put_number(out, ZIP_VERSION, 2);
    put_number(out, 0, 6); /* flags, method and time */
    put_number(out, ZIP_FIRST_DATE, 2);
    put_number(out, checksum(entry), 4);
    put_number(out, entry->size, 4);
    put_number(out, entry->size, 4);
    put_number(out, strlen(entry->name), 2);
    put_number(out, 0, 2); /* extra field */
}

static int write_zip(int descriptor, const Member *members, size_t count) {
    Fields directory = {0};
    uint64_t offset = 0;
    for (const Member *entry = members; entry < members + count; entry++) {
        PUT_LITERAL(&directory, "PK\1\2");
        put_number(&directory, ZIP_VERSION, 2);
        describe(&directory, entry);
        put_number(&directory, 0, 6); /* comment, disk and internal attributes */
        put_number(&directory, 0, 4); /* external attributes */
        put_number(&directory, offset, 4);
        put_bytes(&directory, entry->name, strlen(entry->name));

        Fields header = {0};
        PUT_LITERAL(&header, "PK\3\4");
        describe(&header, entry);
        put_bytes(&header, entry->name, strlen(entry->name));
        int code = fs_write(descriptor, offset, header.bytes, header.size);
        code = code ? code : fs_write(descriptor, offset + header.size, entry->data, entry->size);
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
    put_number(&directory, 0, 2); /* comment */
    return fs_write(descriptor, offset, directory.bytes, directory.size);
}

static int write_counts(const char *path, const int32_t *counts, uint32_t neurons) {
    const Fields pickle = pickle_tensor(neurons);
    const Member members[] = {{"archive/data.pkl", pickle.bytes, pickle.size},
                              {"archive/byteorder", "little", 6},
                              {"archive/data/0", counts, neurons * sizeof *counts},
                              {"archive/version", "3\n", 2}};
    int descriptor = -1;
    int code = fs_make_parents(path);
    code = code ? code : fs_open(path, &descriptor);
    if (code == 0) {
        code = write_zip(descriptor, members, COUNT_OF(members));
        code = code ? code : fs_sync(descriptor);
        os_file_close(descriptor);
    }
    return code;
}

static bool name_file(const StatisticsDraft *draft, uint32_t layer, char path[PATH_MAX]) {
    return snprintf(path, PATH_MAX, "%s/activation_%u.pt", draft->folder, layer) < PATH_MAX;
}

bool statistics_exist(const char *model_folder) {
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/" FOLDER "/activation_0.pt", model_folder);
    return os_path_kind_of(path) != OS_PATH_ABSENT;
}

snug_status statistics_write(const char *model_folder, const int32_t *counts, uint32_t layers,
                             uint32_t neurons, StatisticsDraft *draft, snug_error *error) {
    snprintf(draft->folder, sizeof draft->folder, "%s/" FOLDER ".%d.partial", model_folder,
             (int)gettid());
    draft->layers = layers;
    for (uint32_t layer = 0; layer < layers; layer++) {
        char path[PATH_MAX];
        const int code = name_file(draft, layer, path)
                             ? write_counts(path, counts + (uint64_t)layer * neurons, neurons)
                             : ENAMETOOLONG;
        if (code != 0) {
            return FAIL(error, SNUG_FAILED,
                        "cannot write the statistics in %s: %s; free some space or choose another "
                        "place",
                        model_folder, strerror(code));
        }
    }
    return SNUG_OK;
}

bool statistics_publish(const char *model_folder, StatisticsDraft *draft) {
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/" FOLDER, model_folder);
    /* A folder can only replace an empty one. */
    const bool renamed = fs_rename(draft->folder, path) == 0;
    draft->layers = renamed ? 0 : draft->layers;
    return renamed;
}

void statistics_discard(const StatisticsDraft *draft) {
    for (uint32_t layer = 0; layer < draft->layers; layer++) {
        char path[PATH_MAX];
        if (name_file(draft, layer, path)) {
            (void)fs_remove(path);
        }
    }
    if (draft->layers > 0) {
        (void)rmdir(draft->folder);
    }
}
