#include "format/quota.h"

#include "base/size.h"
#include "format/diagnosis.h"

#define QUOTA_BYTES (40 * MIB)

void quota_open(quota *share, ledger *parent) {
    ledger_init(&share->book, size_min(QUOTA_BYTES, size_sub(parent->limit, parent->used)));
    share->parent = parent;
}

snug_status quota_settle(quota *share, const file *source, snug_status status, snug_error *error) {
    if (status == SNUG_NO_FIT && share->book.limit == QUOTA_BYTES) {
        return FAIL_DAMAGED(source, error, "parsing it takes more than the limit of %s",
                            size_format(QUOTA_BYTES).text);
    }
    if (status == SNUG_NO_FIT || !ledger_charge(share->parent, share->book.peak)) {
        return FAIL_MEMORY(share->parent, source->path, error);
    }
    /* The charge was for the parent's record of its peak. */
    ledger_refund(share->parent, share->book.peak);
    return status;
}

typedef struct relay {
    const json_visitor *visitor;
    snug_status status;
} relay;

static int relay_claim(void *user, const char *const *keys, size_t depth) {
    const json_visitor *visitor = ((relay *)user)->visitor;
    return visitor->claim(visitor->user, keys, depth);
}

static snug_status relay_visit(void *user, int tag, const value *child, size_t key_length,
                               snug_error *error) {
    relay *link = user;
    link->status = link->visitor->visit(link->visitor->user, tag, child, key_length, error);
    return link->status;
}

snug_status quota_visit_json(ledger *book, file *source, uint64_t offset, uint64_t bytes,
                             const json_visitor *visitor, snug_error *error) {
    quota share;
    quota_open(&share, book);
    relay link = {.visitor = visitor};
    const json_visitor relayed = {.claim = relay_claim, .visit = relay_visit, .user = &link};
    arena tree = {.book = &share.book};
    const value *root;
    const snug_status status = json_read(&tree, source, offset, bytes, &relayed, &root, error);
    arena_release(&tree);
    return link.status != SNUG_OK ? link.status : quota_settle(&share, source, status, error);
}
