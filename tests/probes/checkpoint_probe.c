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

static ledger book;

/* ---- A folder that looks remote, counts reads, and changes some of the bytes that are read ----
 */

static struct {
    bool remote;
    uint64_t reads, bytes;
    unsigned flip_count;
    uint64_t flip_places[MAX_FLIPS]; /* counted over all bytes read */
    uint8_t flip_values[MAX_FLIPS];
} watch;

typedef struct watched_file {
    file base;
    file *real;
} watched_file;

typedef struct watched_folder {
    folder base;
    folder *real;
} watched_folder;

static snug_status watched_read(file *self, uint64_t offset, void *out, size_t bytes,
                                snug_error *error) {
    TRY(file_read(((watched_file *)self)->real, offset, out, bytes, error));
    for (unsigned i = 0; i < watch.flip_count; i++) {
        if (watch.flip_places[i] - watch.bytes < bytes) {
            ((uint8_t *)out)[watch.flip_places[i] - watch.bytes] = watch.flip_values[i];
        }
    }
    watch.reads++;
    watch.bytes += bytes;
    return SNUG_OK;
}

static void watched_close(file *self) {
    file_close(((watched_file *)self)->real);
    ledger_free(self);
}

static snug_status watched_open(folder *self, const char *name, file **opened, snug_error *error) {
    folder *real = ((watched_folder *)self)->real;
    TRY(real->open(real, name, opened, error));
    if (*opened) {
        watched_file *wrapper = ledger_alloc(&book, sizeof *wrapper);
        *wrapper = (watched_file){**opened, *opened};
        wrapper->base.read = watched_read;
        wrapper->base.close = watched_close;
        wrapper->base.descriptor = watch.remote ? -1 : wrapper->base.descriptor;
        *opened = &wrapper->base;
    }
    return SNUG_OK;
}

static snug_status watched_list(folder *self, buffer *names, snug_error *error) {
    folder *real = ((watched_folder *)self)->real;
    return real->list(real, names, error);
}

static void watched_close_folder(folder *self) {
    folder_close(((watched_folder *)self)->real);
    ledger_free(self);
}

static snug_status open_watched(const char *path, bool settings_only, checkpoint **opened,
                                snug_error *error) {
    location where;
    TRY(location_open(&book, path, &where, error));
    watched_folder *wrapper = ledger_alloc(&book, sizeof *wrapper);
    *wrapper = (watched_folder){
        {where.home->path, watched_open, watched_list, watched_close_folder}, where.home};
    where.home = &wrapper->base;
    watch.reads = watch.bytes = 0;
    return checkpoint_open(&book, &where, settings_only, opened, error);
}

/* ---- Describing ---- */

static void print_text(const char *text) {
    putchar('"');
    for (const unsigned char *at = (const unsigned char *)text; *at; at++) {
        printf(*at < ' ' || *at == '"' || *at == '\\' ? "\\u%04x" : "%c", *at);
    }
    putchar('"');
}

static snug_status print_value(void *user, uint32_t index, const value *item, snug_error *error) {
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
            TRY(print_value(&book, i, &item->items[i], error));
        }
        putchar('}');
        break;
    default:
        putchar('[');
        TRY(gguf_visit_array(&book, item, print_value, NULL, error));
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

static snug_status describe(const checkpoint *source, snug_error *error) {
    printf("{\"reads\":%" PRIu64 ",\"files\":%u,\"home\":", watch.reads, source->file_count);
    print_text(source->home->path);
    fputs(",\"settings\":", stdout);
    TRY(print_value(NULL, 0, source->settings, error));
    fputs(",\"packing\":", stdout);
    TRY(print_value(NULL, 0, source->packing, error));
    fputs(",\"tensors\":{", stdout);
    for (uint32_t i = 0; i < source->tensor_count; i++) {
        const tensor *entry = &source->tensors[i];
        fputs(i > 0 ? "," : "", stdout);
        print_text(entry->name);
        printf(":{\"type\":\"%s\",\"offset\":%" PRIu64 ",\"bytes\":%" PRIu64 ",\"file\":",
               type_find(entry->type)->name, entry->offset, entry->bytes);
        print_text(source->files[entry->file]->path);
        print_sizes("shape", entry->shape, entry->rank);
        print_sizes("strides", entry->strides, entry->rank);
        putchar('}');
    }
    puts("}}");
    return SNUG_OK;
}

/* ---- Rows ---- */

/* Buffers have their exact sizes, so that a sanitizer sees a stray access. */
static snug_status write_range(const checkpoint *source, const weight *view, uint32_t first,
                               uint32_t count, snug_error *error) {
    extent where[WEIGHT_MAX_PARTS];
    weight_extents(view, first, count, where);
    uint8_t *bytes = malloc(where->runs * where->run_bytes);
    uint8_t *rows = malloc(count * view->format.bytes);
    snug_status status = bytes && rows ? SNUG_OK : SNUG_NO_FIT;
    for (uint64_t run = 0; run < where->runs && status == SNUG_OK; run++) {
        status = file_read(source->files[where->file], where->offset + run * where->pitch,
                           bytes + run * where->run_bytes, where->run_bytes, error);
    }
    const stored_rows stored = {first, count, {bytes}};
    for (uint32_t done = 0; done < count && status == SNUG_OK; done += WEIGHT_ROW_STEP) {
        const uint32_t some = (uint32_t)size_min(WEIGHT_ROW_STEP, count - done);
        weight_repack(view, &stored, NULL, first + done, some, rows);
        fwrite(rows, view->format.bytes, some, stdout);
    }
    free(bytes);
    free(rows);
    return status;
}

static uint32_t number(const char *text) {
    return (uint32_t)strtoul(text, NULL, 10);
}

static snug_status write_rows(const checkpoint *source, char **words, snug_error *error) {
    const uint32_t rows = number(words[1]), columns = number(words[2]), step = number(words[4]);
    weight view;
    TRY(rows > 0 ? weight_bind(source, words[0], rows, columns, number(words[3]), &view, error)
                 : weight_bind_vector(source, words[0], columns, &view, error));
    for (uint32_t first = 0; first < view.rows; first += step) {
        TRY(write_range(source, &view, first, (uint32_t)size_min(step, view.rows - first), error));
    }
    return SNUG_OK;
}

/* ---- Mutation ---- */

static uint64_t draw(uint64_t *state) {
    *state = *state * UINT64_C(6364136223846793005) + UINT64_C(1442695040888963407);
    return *state >> 33;
}

static bool lies_in_its_files(const checkpoint *source) {
    for (uint32_t i = 0; i < source->tensor_count; i++) {
        const tensor *entry = &source->tensors[i];
        if (size_add(entry->offset, entry->bytes) > source->files[entry->file]->size) {
            return false;
        }
    }
    return true;
}

static snug_status mutate(const char *path, uint64_t seed, uint32_t rounds, snug_error *error) {
    static const uint8_t edges[] = {0, 1, 0x7f, 0x80, 0xff, '9', '('};
    const uint64_t header_bytes = watch.bytes, held = book.used;
    uint32_t refused = 0;
    for (uint32_t round = 0; round < rounds; round++) {
        watch.flip_count = 1 + (unsigned)(draw(&seed) % MAX_FLIPS);
        for (unsigned i = 0; i < watch.flip_count; i++) {
            watch.flip_places[i] = draw(&seed) % size_max(header_bytes, 1);
            watch.flip_values[i] =
                draw(&seed) % 2 ? edges[draw(&seed) % COUNT_OF(edges)] : (uint8_t)draw(&seed);
        }
        checkpoint *source = NULL;
        const snug_status status = open_watched(path, false, &source, error);
        const bool sound = status == SNUG_OK ? lies_in_its_files(source) : status == SNUG_BAD_MODEL;
        checkpoint_close(source);
        if (!sound || book.used != held) {
            return FAIL(error, SNUG_FAILED, "round %u gave status %d, a leak or a stray tensor",
                        round, status);
        }
        refused += status != SNUG_OK;
    }
    printf("{\"refused\":%u}\n", refused);
    return SNUG_OK;
}

int main(int count, char **words) {
    if (count < 3) {
        return SNUG_BAD_USAGE;
    }
    ledger_init(&book, 64 * MIB);
    watch.remote = strcmp(words[1], "remote") == 0;
    snug_error error = {0};
    checkpoint *source = NULL;
    snug_status status = open_watched(words[2], strcmp(words[1], "settings") == 0, &source, &error);
    if (status == SNUG_OK && count == 8) {
        status = write_rows(source, words + 3, &error);
    } else if (status == SNUG_OK && count == 5) {
        status = mutate(words[2], number(words[3]), number(words[4]), &error);
    } else if (status == SNUG_OK) {
        status = describe(source, &error);
    }
    checkpoint_close(source);
    fprintf(stderr, "%s%s", status != SNUG_OK ? error.message : "", book.used ? " LEAK" : "");
    return book.used ? SNUG_FAILED : (int)status;
}
