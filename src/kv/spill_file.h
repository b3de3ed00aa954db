/* The file that takes the pages of one kind when memory is short. A page fills one block of it. The
 * file has no name, is created for the first page, and is as long as its blocks need.
 *
 * In memory a page has its layers one after another. Attention reads one layer of many pages, so
 * the file is made of extents of several blocks, each laid out as [layer][block]. A function that
 * returns an int gives 0 or an errno value. */
#ifndef SNUG_KV_SPILL_FILE_H
#define SNUG_KV_SPILL_FILE_H

#include "weights/reader.h"

/* Where one layer lies in a page. Both figures are multiples of OS_DIRECT_ALIGNMENT. */
typedef struct PagePart {
    uint64_t offset, bytes;
} PagePart;

typedef struct SpillFile {
    const char *folder;
    Reader *reader;
    const PagePart *parts;
    uint32_t part_count;
    uint64_t page_bytes;
    uint32_t extent_blocks;
    bool *is_used; /* for each block; there are as many as pages */
    uint32_t most_blocks;

    OsFile handle; /* OS_NO_FILE until the first page */
    bool is_direct;
    uint32_t extents;
    uint32_t first_free; /* no earlier block is free */
} SpillFile;

/* The most of the disk of `file` that a user of `held_bytes` can take in all, and leave a margin.
 */
uint64_t disk_usable_bytes(OsFile file, uint64_t held_bytes);

void spill_file_close(SpillFile *file);

/* Takes the first free block, or returns false if the file has to grow. */
bool spill_file_take_block(SpillFile *file, uint32_t *block);
void spill_file_free_block(SpillFile *file, uint32_t block);
/* Adds an extent, but leaves the disk a margin. Fails with ENOSPC if there is no room. Cached
 * prefixes are not worth a full disk, so with `is_optional` the file may take only a part of it. */
int spill_file_grow(SpillFile *file, bool is_optional);
/* Gives free extents at the end back to the file system. */
void spill_file_trim(SpillFile *file);

/* These move a whole page, on the reader's threads, and wait for that. */
int spill_file_write(SpillFile *file, uint32_t block, uint8_t *page);
int spill_file_read(SpillFile *file, uint32_t block, uint8_t *page);

/* Whether one layer of `next` follows that of `block` in the file. */
bool spill_file_are_adjacent(const SpillFile *file, uint32_t block, uint32_t next);
/* Reads one layer of `count` adjacent blocks. Any thread may call it. */
int spill_file_read_part(const SpillFile *file, PagePart part, uint32_t block, uint32_t count,
                         uint8_t *out);

#endif
