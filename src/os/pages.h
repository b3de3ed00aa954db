/* Memory straight from the system. A page becomes resident only when it is touched. */
#ifndef SNUG_OS_PAGES_H
#define SNUG_OS_PAGES_H

#include <stdint.h>

uint64_t os_page_bytes(void);

/* Zeroed pages, or NULL. */
void *os_pages_alloc(uint64_t bytes);
/* Only for memory that will all be touched. */
void os_pages_prefer_huge(void *memory, uint64_t bytes);
/* Keeps the contents, maybe at a new address; NULL on failure. */
void *os_pages_resize(void *pages, uint64_t old_bytes, uint64_t new_bytes);
/* Maps a page-aligned range of a file for reading; NULL on failure. */
void *os_pages_map(int descriptor, uint64_t offset, uint64_t bytes);
/* Reads mapped pages in. Returns an errno value. */
int os_pages_load(void *pages, uint64_t bytes);
void os_pages_free(void *pages, uint64_t bytes);

/* Gives the C library's freed heap back to the system. */
void os_trim_heap(void);
/* What this process holds now; 0 if that is unknown. */
uint64_t os_resident_bytes(void);

#endif
