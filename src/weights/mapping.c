/* Reads mapped weights in. They are read as huge pages where the file system has those, since
 * decoding from small pages of the page cache is up to a fifth slower. */
#include "weights/store_parts.h"

#include "base/size.h"
#include "os/file.h"
#include "os/pages.h"
#include "weights/nodes.h"

/* A huge page where pages are SMALL_PAGE_BYTES. With larger pages it is too coarse to use. */
#define BLOCK_BYTES (2 * MIB)
#define SMALL_PAGE_BYTES (4 * KIB)
#define STEP_BYTES (READER_THREADS * BLOCK_BYTES)
/* Linux cuts one piece of advice short at the disk's read-ahead size, 128 KiB by default. A
 * piece of this size stays within that wherever it starts. */
#define ADVICE_BYTES (124 * KIB)

/* The part of a mapped buffer that lies in one aligned block of its file. */
typedef struct BlockLoad {
    ReaderTask task;
    const Pool *pool;
    const RowBuffer *buffer;
    uint64_t file_offset; /* of the buffer */
    uint64_t from, bytes;
    int code;
} BlockLoad;

static void load_block(void *argument) {
    BlockLoad *load = argument;
    /* One fault reads a whole block as a huge page. Where it cannot, or where the block is only
     * partly ours, advice reads exactly what is missing. */
    if (load->bytes == BLOCK_BYTES) {
        (void)row_buffer_load(load->buffer, load->from, 1);
    }
    for (uint64_t at = 0; at < load->bytes; at += ADVICE_BYTES) {
        os_file_advise(load->buffer->mapped_file->handle, load->file_offset + load->from + at,
                       size_min(ADVICE_BYTES, load->bytes - at), OS_ADVICE_NEEDED_SOON);
    }
    load->code = row_buffer_load(load->buffer, load->from, load->bytes);
}

static void load_block_on_its_node(ReaderTask *task) {
    BlockLoad *load = (BlockLoad *)task;
    nodes_run_at(load->pool, load->buffer, load->from + load->bytes / 2, load_block, load);
}

/* Loads bytes [from, end) and none around them, with a block in flight on each reader thread. */
static int load_exactly(const WeightStore *store, const RowBuffer *buffer, uint64_t file_offset,
                        uint64_t from, uint64_t end) {
    BlockLoad loads[STEP_BYTES / BLOCK_BYTES];
    size_t count = 0;
    os_pages_allow_read_ahead(buffer->data, buffer->bytes, false);
    for (; from < end; from += loads[count++].bytes) {
        const uint64_t bytes =
            size_min(end - from, BLOCK_BYTES - (file_offset + from) % BLOCK_BYTES);
        loads[count] = (BlockLoad){
            {.run = load_block_on_its_node}, store->pool, buffer, file_offset, from, bytes, 0};
        reader_submit(store->source.reader, &loads[count].task, true);
    }
    int code = 0;
    for (size_t i = 0; i < count; i++) {
        reader_await(&loads[i].task);
        code = code != 0 ? code : loads[i].code;
    }
    os_pages_allow_read_ahead(buffer->data, buffer->bytes, true);
    return code;
}

snug_status store_map_range(WeightStore *store, RowBuffer *buffer, FileRange range,
                            snug_error *error) {
    const File *file = store->checkpoint->files[range.file];
    /* A page fault also reads the pages around it. If those are streamed, they would take the page
     * cache from resident ones, and if they are another node's, they would land on this one. */
    const bool is_exact = store->plan->streamed_bytes_per_token > 0 || pool_nodes(store->pool) > 1;
    TRY(is_exact ? reader_start(store->source.reader, error) : SNUG_OK);
    uint64_t from = buffer->bytes;
    TRY(row_buffer_map(buffer, store->ledger, file, range.offset, range.bytes, error));
    if (os_page_bytes() == SMALL_PAGE_BYTES) {
        os_pages_prefer_huge(buffer->data, buffer->bytes);
    }
    while (from < range.bytes) {
        const uint64_t end =
            size_min(from + STEP_BYTES - (range.offset + from) % BLOCK_BYTES, range.bytes);
        const int code = is_exact ? load_exactly(store, buffer, range.offset, from, end)
                                  : row_buffer_load(buffer, from, end - from);
        TRY(code != 0 ? file_explain_read(file, code, error) : store_check_shed(store, error));
        from = end;
    }
    /* If the kernel evicts rows, each fault would read megabytes around them, and evict more. */
    os_pages_avoid_huge(buffer->data, buffer->bytes);
    return SNUG_OK;
}
