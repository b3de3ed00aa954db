/* Opens checkpoints for pytest.
 *
 *   checkpoint_probe list|settings|remote PATH                  describes it as JSON
 *   checkpoint_probe rows PATH MODULE ROWS COLUMNS FLAGS STEP   writes a weight's repacked rows
 *   checkpoint_probe mutate PATH SEED ROUNDS                    opens damaged copies of it
 */
#include "base/size.h"
#include "format/gguf/gguf.h"
#include "format/weight.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define MAX_FLIPS 4

static Ledger ledger;

/* ---- A folder that can pose as remote, counts reads, and corrupts some bytes read ---- */

static struct {
    bool remote;
    uint64_t reads, bytes;
    unsigned flip_count;
    uint64_t flip_places[MAX_FLIPS]; /* offsets into all the bytes read so far */
    uint8_t flip_values[MAX_FLIPS];
} spy;

typedef struct WatchedFile {
    File base;
    File *real;
} WatchedFile;

typedef struct WatchedFolder {
    Folder base;
    Folder *real;
} WatchedFolder;

static snug_status watched_read(File *file, uint64_t offset, void *out, size_t bytes,
                                snug_error *error) {
    TRY(file_read(((WatchedFile *)file)->real, offset, out, bytes, error));
    for (unsigned i = 0; i < spy.flip_count; i++) {
        if (spy.flip_places[i] - spy.bytes < bytes) {
            ((uint8_t *)out)[spy.flip_places[i] - spy.bytes] = spy.flip_values[i];
        }
    }
    spy.reads++;
    spy.bytes += bytes;
    return SNUG_OK;
}

static void watched_close(File *file) {
    file_close(((WatchedFile *)file)->real);
    ledger_free(file);
}

static snug_status watched_open(Folder *folder, const char *name, File **opened,
                                snug_error *error) {
    Folder *real = ((WatchedFolder *)folder)->real;
    TRY(real->open(real, name, opened, error));
    if (*opened) {
        WatchedFile *wrapper = ledger_alloc(&ledger, sizeof *wrapper);
        *wrapper = (WatchedFile){**opened, *opened};
        wrapper->base.read = watched_read;
        wrapper->base.close = watched_close;
        wrapper->base.handle = spy.remote ? OS_NO_FILE : wrapper->base.handle;
        *opened = &wrapper->base;
    }
    return SNUG_OK;
}

static snug_status watched_list(Folder *folder, Buffer *names, snug_error *error) {
    Folder *real = ((WatchedFolder *)folder)->real;
    return real->list(real, names, error);
}

static void watched_close_folder(Folder *folder) {
    folder_close(((WatchedFolder *)folder)->real);
    ledger_free(folder);
}

static snug_status open_watched(const char *path, bool settings_only, Checkpoint **opened,
                                snug_error *error) {
    Location where;
    TRY(location_open(&ledger, path, &where, error));
    WatchedFolder *wrapper = ledger_alloc(&ledger, sizeof *wrapper);
    *wrapper = (WatchedFolder){
        {where.folder->path, watched_open, watched_list, watched_close_folder}, where.folder};
    where.folder = &wrapper->base;
    spy.reads = spy.bytes = 0;
    return checkpoint_open(&ledger, &where, settings_only, opened, error);
}

/* ---- Describing ---- */

static void print_text(const char *text) {
    putchar('"');
    for (const unsigned char *at = (const unsigned char *)text; *at; at++) {
        printf(*at < ' ' || *at == '"' || *at == '\\' ? "\\u%04x" : "%c", *at);
    }
    putchar('"');
}

static snug_status print_value(void *user, uint32_t index, const Value *item, snug_error *error) {
    const bool is_member = user != NULL;
    fputs(index > 0 ? "," : "", stdout);
    if (is_member) {
        print_text(item->key);
        putchar(':');
    }
    switch (item ? item->kind : VALUE_NULL) {
    case VALUE_NULL:
        fputs("null", stdout);
        break;
    case VALUE_BOOL:
        fputs(item->boolean ? "true" : "false", stdout);
        break;
    case VALUE_INTEGER:
        printf("%" PRId64, item->integer);
        break;
    case VALUE_REAL:
        printf("%.17g", item->real);
        break;
    case VALUE_STRING:
        print_text(item->string);
        break;
    case VALUE_OBJECT:
        putchar('{');
        for (uint32_t i = 0; i < item->count; i++) {
            TRY(print_value(&ledger, i, &item->items[i], error));
        }
        putchar('}');
        break;
    default:
        putchar('[');
        TRY(gguf_visit_array(&ledger, item, print_value, NULL, error));
        putchar(']');
    }
    return SNUG_OK;
}

static void print_sizes(const char *key, const uint64_t *sizes, uint32_t count) {
    printf(",\"%s\":[", key);
    for (uint32_t i = 0; i < count; i++) {
        printf("%s%" PRIu64, i > 0 ? "," : "", sizes[i]);
    }
    putchar(']');
}

static snug_status describe(const Checkpoint *checkpoint, snug_error *error) {
    printf("{\"reads\":%" PRIu64 ",\"files\":%u,\"home\":", spy.reads, checkpoint->file_count);
    print_text(checkpoint->folder->path);
    fputs(",\"settings\":", stdout);
    TRY(print_value(NULL, 0, checkpoint->settings, error));
    fputs(",\"packing\":", stdout);
    TRY(print_value(NULL, 0, checkpoint->packing, error));
    fputs(",\"tensors\":{", stdout);
    for (uint32_t i = 0; i < checkpoint->tensor_count; i++) {
        const Tensor *tensor = &checkpoint->tensors[i];
        fputs(i > 0 ? "," : "", stdout);
        print_text(tensor->name);
        printf(":{\"type\":\"%s\",\"offset\":%" PRIu64 ",\"bytes\":%" PRIu64 ",\"file\":",
               type_find(tensor->type)->name, tensor->offset, tensor->bytes);
        print_text(checkpoint->files[tensor->file]->path);
        print_sizes("shape", tensor->shape, tensor->rank);
        print_sizes("strides", tensor->strides, tensor->rank);
        putchar('}');
    }
    puts("}}");
    return SNUG_OK;
}

/* ---- Rows ---- */

/* Buffers have their exact sizes, so that a sanitizer sees a stray access. */
static snug_status write_range(const Checkpoint *checkpoint, const Weight *weight, uint32_t first,
                               uint32_t count, snug_error *error) {
    Extent where[WEIGHT_MAX_PARTS];
    weight_extents(weight, first, count, where);
    uint8_t *bytes = malloc(where->runs * where->run_bytes);
    uint8_t *rows = malloc(count * weight->format.bytes);
    snug_status status = bytes && rows ? SNUG_OK : SNUG_NO_FIT;
    for (uint64_t run = 0; run < where->runs && status == SNUG_OK; run++) {
        status = file_read(checkpoint->files[where->file], where->offset + run * where->pitch,
                           bytes + run * where->run_bytes, where->run_bytes, error);
    }
    const StoredRows stored = {first, count, {bytes}};
    for (uint32_t done = 0; done < count && status == SNUG_OK; done += WEIGHT_ROW_STEP) {
        const uint32_t some = (uint32_t)size_min(WEIGHT_ROW_STEP, count - done);
        weight_repack(weight, &stored, NULL, first + done, some, rows);
        fwrite(rows, weight->format.bytes, some, stdout);
    }
    free(bytes);
    free(rows);
    return status;
}

static uint32_t number(const char *text) {
    return (uint32_t)strtoul(text, NULL, 10);
}

static snug_status write_rows(const Checkpoint *checkpoint, char **argv, snug_error *error) {
    const uint32_t rows = number(argv[1]), columns = number(argv[2]), step = number(argv[4]);
    Weight weight;
    TRY(rows > 0 ? weight_bind(checkpoint, argv[0], rows, columns, number(argv[3]), &weight, error)
                 : weight_bind_vector(checkpoint, argv[0], columns, &weight, error));
    for (uint32_t first = 0; first < weight.rows; first += step) {
        TRY(write_range(checkpoint, &weight, first, (uint32_t)size_min(step, weight.rows - first),
                        error));
    }
    return SNUG_OK;
}

/* ---- Mutation ---- */

static uint64_t next_random(uint64_t *state) {
    *state = *state * UINT64_C(6364136223846793005) + UINT64_C(1442695040888963407);
    return *state >> 33;
}

static bool lies_in_its_files(const Checkpoint *checkpoint) {
    for (uint32_t i = 0; i < checkpoint->tensor_count; i++) {
        const Tensor *tensor = &checkpoint->tensors[i];
        if (size_add(tensor->offset, tensor->bytes) > checkpoint->files[tensor->file]->size) {
            return false;
        }
    }
    return true;
}

static snug_status mutate(const char *path, uint64_t seed, uint32_t rounds, snug_error *error) {
    static const uint8_t edges[] = {0, 1, 0x7f, 0x80, 0xff, '9', '('};
    const uint64_t header_bytes = spy.bytes, held = ledger.used;
    uint32_t refused = 0;
    for (uint32_t round = 0; round < rounds; round++) {
        spy.flip_count = 1 + (unsigned)(next_random(&seed) % MAX_FLIPS);
        for (unsigned i = 0; i < spy.flip_count; i++) {
            spy.flip_places[i] = next_random(&seed) % size_max(header_bytes, 1);
            spy.flip_values[i] = next_random(&seed) % 2
                                     ? edges[next_random(&seed) % COUNT_OF(edges)]
                                     : (uint8_t)next_random(&seed);
        }
        Checkpoint *checkpoint = NULL;
        const snug_status status = open_watched(path, false, &checkpoint, error);
        const bool sound =
            status == SNUG_OK ? lies_in_its_files(checkpoint) : status == SNUG_BAD_MODEL;
        checkpoint_close(checkpoint);
        if (!sound || ledger.used != held) {
            return FAIL(error, SNUG_FAILED, "round %u gave status %d, a leak or a stray tensor",
                        round, status);
        }
        refused += status != SNUG_OK;
    }
    printf("{\"refused\":%u}\n", refused);
    return SNUG_OK;
}

int main(int count, char **argv) {
    if (count < 3) {
        return SNUG_BAD_USAGE;
    }
    ledger_init(&ledger, 64 * MIB);
    spy.remote = strcmp(argv[1], "remote") == 0;
    snug_error error = {0};
    Checkpoint *checkpoint = NULL;
    snug_status status =
        open_watched(argv[2], strcmp(argv[1], "settings") == 0, &checkpoint, &error);
    if (status == SNUG_OK && count == 8) {
        status = write_rows(checkpoint, argv + 3, &error);
    } else if (status == SNUG_OK && count == 5) {
        status = mutate(argv[2], number(argv[3]), number(argv[4]), &error);
    } else if (status == SNUG_OK) {
        status = describe(checkpoint, &error);
    }
    checkpoint_close(checkpoint);
    fprintf(stderr, "%s%s", status != SNUG_OK ? error.message : "", ledger.used ? " LEAK" : "");
    return ledger.used ? SNUG_FAILED : (int)status;
}
