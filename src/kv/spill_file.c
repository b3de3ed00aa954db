#include "kv/spill_file.h"

#include "os/swap_file.h"

#include <errno.h>
#include <stdio.h>

/* The file leaves 1/20 of the disk free, or this much if that is less. */
#define MARGIN_DIVISOR 20
#define MOST_MARGIN_BYTES GIB
/* For cached prefixes alone, the file takes at most 1/4 of the space that it could. */
#define OPTIONAL_SHARE_DIVISOR 4

static uint64_t extents_bytes(const SpillFile *file, uint64_t extents) {
    return extents * file->extent_blocks * file->page_bytes;
}

static uint32_t block_count(const SpillFile *file) {
    return (uint32_t)size_min((uint64_t)file->extents * file->extent_blocks, file->most_blocks);
}

static int open_file(SpillFile *file) {
    char inside[OS_PATH_BYTES];
    (void)snprintf(inside, sizeof inside, "%s/", file->folder);
    int code = os_path_make_parents(inside);
    code = code != 0 ? code : reader_start(file->reader, NULL) != SNUG_OK ? EAGAIN : 0;
    code = code != 0 ? code : os_swap_open(file->folder, &file->handle);
    file->is_direct = code == 0 && os_swap_set_direct(file->handle, true) == 0;
    return code;
}

void spill_file_close(SpillFile *file) {
    (void)os_file_close(file->handle);
}

bool spill_file_take_block(SpillFile *file, uint32_t *block) {
    while (file->first_free < block_count(file) && file->is_used[file->first_free]) {
        file->first_free++;
    }
    if (file->first_free >= block_count(file)) {
        return false;
    }
    file->is_used[ *block = file->first_free] = true;
    return true;
}

void spill_file_free_block(SpillFile *file, uint32_t block) {
    file->is_used[block] = false;
    file->first_free = (uint32_t)size_min(file->first_free, block);
}

uint64_t disk_usable_bytes(OsFile file, uint64_t held_bytes) {
    OsDiskSpace disk;
    if (!os_swap_disk_space(file, &disk)) {
        return SIZE_HUGE;
    }
    const uint64_t margin = size_min(disk.total_bytes / MARGIN_DIVISOR, MOST_MARGIN_BYTES);
    return size_sub(size_add(held_bytes, disk.free_bytes), margin);
}

int spill_file_grow(SpillFile *file, bool is_optional) {
    int code = os_file_is_open(file->handle) ? 0 : open_file(file);
    const uint64_t before = extents_bytes(file, file->extents);
    const uint64_t after = extents_bytes(file, file->extents + 1);
    if (code == 0) {
        const uint64_t most = disk_usable_bytes(file->handle, before);
        code = after > most / (is_optional ? OPTIONAL_SHARE_DIVISOR : 1) ? ENOSPC : 0;
    }
    code = code != 0 ? code : os_swap_resize(file->handle, before, after);
    file->extents += code == 0;
    return code;
}

void spill_file_trim(SpillFile *file) {
    uint32_t end = block_count(file);
    while (end > 0 && !file->is_used[end - 1]) {
        end--;
    }
    const uint32_t extents = (uint32_t)size_div_up(end, file->extent_blocks);
    if (extents < file->extents && os_swap_resize(file->handle, extents_bytes(file, file->extents),
                                                  extents_bytes(file, extents)) == 0) {
        file->extents = extents;
    }
}

/* ---- Reading and writing ---- */

static uint64_t part_offset(const SpillFile *file, PagePart part, uint32_t block) {
    return extents_bytes(file, block / file->extent_blocks) + part.offset * file->extent_blocks +
           block % file->extent_blocks * part.bytes;
}

bool spill_file_are_adjacent(const SpillFile *file, uint32_t block, uint32_t next) {
    return next == block + 1 && next % file->extent_blocks != 0;
}

int spill_file_read_part(const SpillFile *file, PagePart part, uint32_t block, uint32_t count,
                         uint8_t *out) {
    const uint64_t offset = part_offset(file, part, block), bytes = count * part.bytes;
    size_t got = 0;
    const int code = os_file_read(file->handle, offset, out, bytes, bytes, &got);
    if (!file->is_direct) {
        os_file_advise(file->handle, offset, bytes, OS_ADVICE_DROP_CACHE);
    }
    return code == 0 && got < bytes ? EIO : code;
}

/* One thread's share of a page: every READER_THREADS-th layer. */
typedef struct Transfer {
    ReaderTask task;
    const SpillFile *file;
    uint8_t *page;
    uint32_t block, first_part;
    bool writes;
    int code;
} Transfer;

static void run_transfer(ReaderTask *task) {
    Transfer *transfer = (Transfer *)task;
    const SpillFile *file = transfer->file;
    for (uint32_t i = transfer->first_part; i < file->part_count && transfer->code == 0;
         i += READER_THREADS) {
        const PagePart part = file->parts[i];
        uint8_t *memory = transfer->page + part.offset;
        transfer->code = transfer->writes
                             ? os_file_write(file->handle, part_offset(file, part, transfer->block),
                                             memory, part.bytes)
                             : spill_file_read_part(file, part, transfer->block, 1, memory);
    }
}

static int transfer_page(const SpillFile *file, uint32_t block, uint8_t *page, bool writes) {
    Transfer transfers[READER_THREADS];
    const uint32_t count = (uint32_t)size_min(file->part_count, READER_THREADS);
    for (uint32_t i = 0; i < count; i++) {
        transfers[i] = (Transfer){{.run = run_transfer}, file, NULL, block, i, writes, 0};
        transfers[i].page = page;
        reader_submit(file->reader, &transfers[i].task, true);
    }
    int code = 0;
    for (uint32_t i = 0; i < count; i++) {
        reader_await(&transfers[i].task);
        code = code != 0 ? code : transfers[i].code;
    }
    return code;
}

int spill_file_read(SpillFile *file, uint32_t block, uint8_t *page) {
    return transfer_page(file, block, page, false);
}

int spill_file_write(SpillFile *file, uint32_t block, uint8_t *page) {
    int code = transfer_page(file, block, page, true);
    /* Some file systems accept direct I/O for a file, and then refuse the writes. */
    if (code == EINVAL && file->is_direct && os_swap_set_direct(file->handle, false) == 0) {
        file->is_direct = false;
        code = transfer_page(file, block, page, true);
    }
    if (code == 0 && !file->is_direct) {
        /* Until it is on the disk, the page would only have moved to the page cache. */
        code = os_file_sync(file->handle);
        os_file_advise(file->handle, 0, 0, OS_ADVICE_DROP_CACHE);
    }
    return code;
}
