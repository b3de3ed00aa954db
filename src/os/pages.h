/* Memory straight from the system. A page becomes resident only when it is touched. */
#ifndef SNUG_OS_PAGES_H
#define SNUG_OS_PAGES_H

#include "os/file.h"

uint64_t os_page_bytes(void);

/* Returns zeroed pages, or NULL. */
void *os_pages_alloc(uint64_t bytes);
/* Asks for huge pages. Use it only if all will be touched: one byte makes a huge page resident. */
void os_pages_prefer_huge(void *memory, uint64_t bytes);
/* Makes later faults use small pages again. The huge pages that are there stay. */
void os_pages_avoid_huge(void *memory, uint64_t bytes);
/* Resizes an allocation or a mapping and keeps its pages, perhaps elsewhere. NULL on failure. */
void *os_pages_resize(void *pages, uint64_t old_bytes, uint64_t new_bytes);
/* Maps a page-aligned range of a file for reading. Returns NULL on failure. */
void *os_pages_map(OsFile file, uint64_t offset, uint64_t bytes);
/* Whether a fault in a mapping may read ahead, as it does by default. */
void os_pages_allow_read_ahead(void *memory, uint64_t bytes, bool allowed);
/* Reads mapped pages from the disk now. Returns 0 or an errno value. */
int os_pages_load(void *pages, uint64_t bytes);
/* Makes allocated pages resident, and overwrites some of their bytes. */
void os_pages_touch(void *memory, uint64_t bytes);
/* Makes mapped pages the first that the kernel reclaims, unless another process maps them too. */
void os_pages_mark_cold(void *pages, uint64_t bytes);
/* Moves resident pages to a NUMA node, unless the first and the last are there already. Pages that
 * another process maps stay. Returns false if the system refuses, or if the user chose a policy. */
bool os_pages_move(void *memory, uint64_t bytes, uint32_t node);
/* Gives allocated pages back to the system. Their addresses stay valid, and read as zeros. */
void os_pages_discard(void *pages, uint64_t bytes);
/* Frees a whole allocation or mapping, or its page-aligned tail. */
void os_pages_free(void *pages, uint64_t bytes);

/* Gives the C library's freed heap back to the system. */
void os_trim_heap(void);
/* This process's resident memory, or 0 if that is unknown. */
uint64_t os_resident_bytes(void);

#endif
