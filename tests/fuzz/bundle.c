/* A checkpoint's folder in memory, made from one input. */
#include "harness.h"

#include <string.h>

#define MAX_MEMBERS 8
#define MAX_ZEROS (16 * MIB)
/* A file with this many looks remote. That is rare, since it is then read in huge pieces. */
#define REMOTE_ZEROS 321
#define LENGTH_MARK TEXT_LITERAL("########")

typedef struct Member {
    char name[64];
    TextView bytes;
    uint64_t zeros;
} Member;

typedef struct Bundle {
    Folder base;
    Ledger *ledger;
    Member members[MAX_MEMBERS];
    size_t count;
} Bundle;

typedef struct BundledFile {
    File base;
    Member contents;
} BundledFile;

static void copy_overlap(TextView bytes, uint64_t offset, void *out, size_t count) {
    if (offset < bytes.length) {
        memcpy(out, bytes.data + offset, size_min(count, bytes.length - offset));
    }
}

static snug_status read_member(File *file, uint64_t offset, void *out, size_t count,
                               snug_error *error) {
    (void)error;
    EXPECT(size_add(offset, count) <= file->size);
    const TextView bytes = ((BundledFile *)file)->contents.bytes;
    memset(out, 0, count);
    copy_overlap(bytes, offset, out, count);
    if (text_starts_with(bytes, LENGTH_MARK)) {
        const uint64_t length = bytes.length - sizeof length;
        copy_overlap((TextView){(const char *)&length, sizeof length}, offset, out, count);
    }
    return SNUG_OK;
}

static void close_member(File *file) {
    ledger_free(file);
}

static snug_status open_member(Folder *folder, const char *name, File **opened, snug_error *error) {
    const Bundle *all = (Bundle *)folder;
    *opened = NULL;
    for (const Member *at = all->members; at < all->members + all->count; at++) {
        if (strcmp(at->name, name) != 0) {
            continue;
        }
        BundledFile *made = ledger_alloc(all->ledger, sizeof *made);
        if (made == NULL) {
            return FAIL_MEMORY(all->ledger, name, error);
        }
        made->contents = *at;
        /* The handle only tells whether it is remote, and is never valid. */
        made->base = (File){.path = made->contents.name,
                            .size = at->bytes.length + at->zeros,
                            .handle = at->zeros == REMOTE_ZEROS ? OS_NO_FILE : (OsFile){INT32_MAX},
                            .read = read_member,
                            .close = close_member};
        *opened = &made->base;
        break;
    }
    return SNUG_OK;
}

static snug_status list_members(Folder *folder, Buffer *names, snug_error *error) {
    const Bundle *all = (Bundle *)folder;
    for (const Member *at = all->members; at < all->members + all->count; at++) {
        if (!buffer_append(names, at->name, strlen(at->name) + 1)) {
            return FAIL_MEMORY(names->ledger, "a listing", error);
        }
    }
    return SNUG_OK;
}

static void close_bundle(Folder *folder) {
    ledger_free(folder);
}

static Member read_heading(TextView text) {
    TextView heading = cut_at(&text, TEXT_LITERAL("\n"));
    const TextView name = cut_at(&heading, TEXT_LITERAL(" "));
    Member found = {.bytes = text};
    memcpy(found.name, name.data, size_min(name.length, sizeof found.name - 1));
    for (size_t i = 0; i < heading.length; i++) {
        found.zeros = (found.zeros * 10 + (heading.data[i] & 15)) % MAX_ZEROS;
    }
    return found;
}

Folder *bundle_open(Ledger *ledger, TextView input) {
    Bundle *all = ledger_alloc(ledger, sizeof *all);
    EXPECT(all != NULL);
    all->base = (Folder){"/no/such/bundle", open_member, list_members, close_bundle};
    all->ledger = ledger;
    while (input.length > 0 && all->count < MAX_MEMBERS) {
        const Member found = read_heading(cut_at(&input, TEXT_LITERAL("\n@@ ")));
        /* No real folder has such names. */
        if (found.name[0] != '\0' && strchr(found.name, '/') == NULL) {
            all->members[all->count++] = found;
        }
    }
    return &all->base;
}
