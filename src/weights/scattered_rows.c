#include "weights/scattered_rows.h"

#include "base/size.h"
#include "os/file.h"
#include "os/read_queue.h"
#include "weights/fetcher.h"

#include <errno.h>

#define SECTOR_BYTES 512
/* A gap shorter than this is quicker to read than to skip. */
#define READ_GAP_BYTES (20 * KIB)
#define LONGEST_READ_BYTES (512 * KIB)

struct ScatteredReader {
    const Checkpoint *checkpoint;
    OsReadQueue queue;
    uint8_t *memory;
    uint64_t capacity, alignment;
    uint64_t used, spare; /* the spare bytes may be spent on gaps */
    uint64_t read_bytes;
    const File *failed; /* or NULL */
    int failure;        /* an errno value, or 0 for a read that came up short */
    uint32_t count;
    OsRead reads[OS_QUEUED_READS];
    uint32_t files[OS_QUEUED_READS];
    int direct[]; /* for each file; -1 if it must be read through the page cache */
};

static bool reads_directly(const ScatteredReader *reader, uint32_t index, uint64_t alignment) {
    size_t got;
    return os_file_read(reader->direct[index], alignment, reader->memory + alignment, alignment,
                        alignment, &got) != EINVAL;
}

/* Some file systems open a file for direct reads and then refuse them. */
static void open_direct(ScatteredReader *reader, uint32_t index) {
    const int descriptor = reader->checkpoint->files[index]->descriptor;
    int *direct = &reader->direct[index];
    *direct = -1;
    (void)os_file_reopen_direct(descriptor, direct);
    os_file_advise(descriptor, 0, 0, OS_ADVICE_NO_READAHEAD);
    if (*direct >= 0 && reads_directly(reader, index, SECTOR_BYTES)) {
        return;
    }
    reader->alignment = OS_DIRECT_ALIGNMENT;
    if (*direct >= 0 && !reads_directly(reader, index, OS_DIRECT_ALIGNMENT)) {
        os_file_close(*direct);
        *direct = -1;
    }
}

snug_status scattered_create(Ledger *ledger, const Checkpoint *checkpoint, uint8_t *memory,
                             uint64_t bytes, ScatteredReader **created, snug_error *error) {
    ScatteredReader *reader = *created =
        ledger_alloc(ledger, sizeof *reader + checkpoint->file_count * sizeof *reader->direct);
    if (reader == NULL) {
        return FAIL_MEMORY(ledger, "reading neurons", error);
    }
    reader->checkpoint = checkpoint;
    reader->queue = os_read_queue_open();
    reader->memory = fetch_align(memory);
    reader->capacity = bytes - OS_DIRECT_ALIGNMENT;
    reader->alignment = SECTOR_BYTES;
    for (uint32_t i = 0; i < checkpoint->file_count; i++) {
        open_direct(reader, i);
    }
    return SNUG_OK;
}

void scattered_destroy(ScatteredReader *reader) {
    if (reader == NULL) {
        return;
    }
    os_read_queue_close(reader->queue);
    for (uint32_t i = 0; i < reader->checkpoint->file_count; i++) {
        if (reader->direct[i] >= 0) {
            os_file_close(reader->direct[i]);
        }
    }
    ledger_free(reader);
}

uint64_t scattered_alignment(const ScatteredReader *reader) {
    return reader->alignment;
}

uint64_t scattered_capacity(const ScatteredReader *reader) {
    return reader->capacity;
}

uint64_t scattered_read_bytes(const ScatteredReader *reader) {
    return reader->read_bytes;
}

void scattered_begin(ScatteredReader *reader, uint64_t bytes) {
    reader->used = 0;
    reader->spare = reader->capacity - bytes;
}

/* Does plainly what the queue did not. */
static void complete(ScatteredReader *reader, const OsRead *read, const File *file) {
    const uint64_t needed = size_min(read->bytes, file->size - read->offset);
    size_t got = read->result > 0 ? (size_t)read->result : 0;
    int code = 0;
    if (got < needed) {
        code = os_file_read(file->descriptor, read->offset, read->out, needed, read->bytes, &got);
        os_file_advise(file->descriptor, read->offset, read->bytes, OS_ADVICE_DROP_CACHE);
    }
    reader->read_bytes += got;
    if (code != 0 || got < needed) {
        reader->failed = file;
        reader->failure = code;
    }
}

static void flush(ScatteredReader *reader) {
    File *const *files = reader->checkpoint->files;
    os_read_queue_run(&reader->queue, reader->reads, reader->count);
    /* Without a queue or direct reads, the page cache keeps them in flight. */
    for (uint32_t i = 0; i < reader->count; i++) {
        const OsRead *read = &reader->reads[i];
        if (read->result <= 0) {
            os_file_advise(files[reader->files[i]]->descriptor, read->offset, read->bytes,
                           OS_ADVICE_NEEDED_SOON);
        }
    }
    for (uint32_t i = 0; i < reader->count && reader->failed == NULL; i++) {
        complete(reader, &reader->reads[i], files[reader->files[i]]);
    }
    reader->count = 0;
}

/* The read so far that a range may join, or NULL. */
static OsRead *read_to_join(ScatteredReader *reader, uint32_t index, uint64_t start, uint64_t end) {
    if (reader->count == 0 || reader->files[reader->count - 1] != index) {
        return NULL;
    }
    OsRead *last = &reader->reads[reader->count - 1];
    const uint64_t gap = size_sub(start, last->offset + last->bytes);
    if (start < last->offset || end - last->offset > LONGEST_READ_BYTES ||
        gap > size_min(reader->spare, READ_GAP_BYTES)) {
        return NULL;
    }
    reader->spare -= gap;
    return last;
}

const uint8_t *scattered_request(ScatteredReader *reader, const Weight *weight, uint32_t row) {
    const uint32_t index = weight->parts[0]->file;
    const uint64_t offset = weight_offset(weight) + row * weight->format.bytes;
    const uint64_t start = size_round_down(offset, reader->alignment);
    const uint64_t end = size_round_up(offset + weight->format.bytes, reader->alignment);
    OsRead *read = read_to_join(reader, index, start, end);
    if (read == NULL) {
        if (reader->count == OS_QUEUED_READS) {
            flush(reader);
        }
        reader->files[reader->count] = index;
        read = &reader->reads[reader->count++];
        *read = (OsRead){.descriptor = reader->direct[index],
                         .offset = start,
                         .out = reader->memory + reader->used};
    }
    const uint64_t growth = size_sub(end - read->offset, read->bytes);
    read->bytes += (uint32_t)growth;
    reader->used += growth;
    return read->out + (offset - read->offset);
}

snug_status scattered_finish(ScatteredReader *reader, snug_error *error) {
    flush(reader);
    return reader->failed == NULL ? SNUG_OK
                                  : file_explain_read(reader->failed, reader->failure, error);
}
