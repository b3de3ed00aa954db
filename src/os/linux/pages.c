#include "os/pages.h"

#include "os/linux/proc.h"

#include <errno.h>
#include <linux/mempolicy.h>
#include <malloc.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#ifndef MADV_COLD
#define MADV_COLD 20
#endif
#ifndef MADV_POPULATE_READ
#define MADV_POPULATE_READ 22
#endif

#define PAGES_PER_MOVE 512

uint64_t os_page_bytes(void) {
    return (uint64_t)sysconf(_SC_PAGESIZE);
}

void *os_pages_alloc(uint64_t bytes) {
    void *pages = mmap(NULL, bytes, PROT_READ | PROT_WRITE,
                       MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (pages == MAP_FAILED) {
        return NULL;
    }
    /* Where transparent huge pages are always on, one touched byte would cost 2 MiB. */
    (void)madvise(pages, bytes, MADV_NOHUGEPAGE);
    return pages;
}

static void advise_unaligned(void *memory, uint64_t bytes, int advice) {
    const uint64_t into_page = (uintptr_t)memory % os_page_bytes();
    (void)madvise((char *)memory - into_page, bytes + into_page, advice);
}

void os_pages_prefer_huge(void *memory, uint64_t bytes) {
    advise_unaligned(memory, bytes, MADV_HUGEPAGE);
}

void os_pages_avoid_huge(void *memory, uint64_t bytes) {
    advise_unaligned(memory, bytes, MADV_NOHUGEPAGE);
}

void os_pages_allow_read_ahead(void *memory, uint64_t bytes, bool allowed) {
    advise_unaligned(memory, bytes, allowed ? MADV_NORMAL : MADV_RANDOM);
}

void *os_pages_resize(void *pages, uint64_t old_bytes, uint64_t new_bytes) {
    void *moved = mremap(pages, old_bytes, new_bytes, MREMAP_MAYMOVE);
    return moved == MAP_FAILED ? NULL : moved;
}

void *os_pages_map(OsFile file, uint64_t offset, uint64_t bytes) {
    void *pages = mmap(NULL, bytes, PROT_READ, MAP_PRIVATE, file.native, (off_t)offset);
    return pages == MAP_FAILED ? NULL : pages;
}

int os_pages_load(void *pages, uint64_t bytes) {
    while (madvise(pages, bytes, MADV_POPULATE_READ) != 0) {
        if (errno == EFAULT || errno == EHWPOISON) {
            return EIO;
        }
        if (errno != EINTR) {
            /* Kernels before 5.14 can only start the reads; first use then waits for them. */
            (void)madvise(pages, bytes, MADV_WILLNEED);
            break;
        }
    }
    return 0;
}

void os_pages_touch(void *memory, uint64_t bytes) {
    for (uint64_t at = 0, step = os_page_bytes(); at < bytes; at += step) {
        ((volatile uint8_t *)memory)[at] = 0;
    }
}

void os_pages_mark_cold(void *pages, uint64_t bytes) {
    (void)madvise(pages, bytes, MADV_COLD);
}

/* This uses move_pages, since mbind would split the mapping, which mremap could then not resize. */
bool os_pages_move(void *memory, uint64_t bytes, uint32_t node) {
    char *const end = (char *)memory + bytes;
    void *pages[PAGES_PER_MOVE] = {memory, end - 1};
    int nodes[PAGES_PER_MOVE], found[PAGES_PER_MOVE] = {0}, policy = MPOL_DEFAULT;
    if (syscall(SYS_get_mempolicy, &policy, NULL, 0UL, NULL, 0UL) != 0 || policy != MPOL_DEFAULT ||
        syscall(SYS_move_pages, 0, 2UL, pages, NULL, found, 0) != 0) {
        return false;
    }
    if (found[0] == (int)node && found[1] == (int)node) {
        return true;
    }
    const uint64_t step = os_page_bytes();
    for (char *page = (char *)memory - (uintptr_t)memory % step; page < end;) {
        size_t count = 0;
        for (; count < PAGES_PER_MOVE && page < end; count++, page += step) {
            pages[count] = page;
            nodes[count] = (int)node;
        }
        if (syscall(SYS_move_pages, 0, count, pages, nodes, found, MPOL_MF_MOVE) < 0) {
            return false;
        }
    }
    return true;
}

void os_pages_discard(void *pages, uint64_t bytes) {
    (void)madvise(pages, bytes, MADV_DONTNEED);
}

void os_pages_free(void *pages, uint64_t bytes) {
    (void)munmap(pages, bytes);
}

void os_trim_heap(void) {
#ifdef __GLIBC__
    (void)malloc_trim(0);
#endif
}

uint64_t os_resident_bytes(void) {
    /* The second number of statm is the resident size, in pages. */
    char line[128] = "", *second;
    (void)proc_line("", "proc/self/statm", line, sizeof line);
    (void)strtoull(line, &second, 10);
    return strtoull(second, NULL, 10) * os_page_bytes();
}
