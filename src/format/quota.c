#include "format/quota.h"

#include "base/size.h"
#include "format/diagnosis.h"

#define QUOTA_BYTES (40 * MIB)

void quota_open(Quota *quota, Ledger *parent) {
    ledger_init(&quota->ledger, size_min(QUOTA_BYTES, size_sub(parent->limit, parent->used)));
    quota->parent = parent;
}

snug_status quota_settle(Quota *quota, const File *file, snug_status status, snug_error *error) {
    if (status == SNUG_NO_FIT && quota->ledger.limit == QUOTA_BYTES) {
        return FAIL_DAMAGED(file, error, "parsing it takes more than the limit of %s",
                            size_format(QUOTA_BYTES).text);
    }
    if (status == SNUG_NO_FIT || !ledger_charge(quota->parent, quota->ledger.peak)) {
        return FAIL_MEMORY(quota->parent, file->path, error);
    }
    /* The charge was for the parent's record of its peak. */
    ledger_refund(quota->parent, quota->ledger.peak);
    return status;
}

typedef struct Relay {
    const JsonVisitor *visitor;
    snug_status status;
} Relay;

static int relay_claim(void *user, const char *const *keys, size_t depth) {
    const JsonVisitor *visitor = ((Relay *)user)->visitor;
    return visitor->claim(visitor->user, keys, depth);
}

static snug_status relay_visit(void *user, int tag, const Value *child, size_t key_length,
                               snug_error *error) {
    Relay *relay = user;
    relay->status = relay->visitor->visit(relay->visitor->user, tag, child, key_length, error);
    return relay->status;
}

snug_status quota_visit_json(Ledger *ledger, File *file, uint64_t offset, uint64_t bytes,
                             const JsonVisitor *visitor, snug_error *error) {
    Quota quota;
    quota_open(&quota, ledger);
    Relay relay = {.visitor = visitor};
    const JsonVisitor relayed = {.claim = relay_claim, .visit = relay_visit, .user = &relay};
    Arena tree = {.ledger = &quota.ledger};
    const Value *root;
    const snug_status status = json_read(&tree, file, offset, bytes, &relayed, &root, error);
    arena_release(&tree);
    return relay.status != SNUG_OK ? relay.status : quota_settle(&quota, file, status, error);
}
