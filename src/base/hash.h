/* SHA-1 and SHA-256, over Nettle 3 or 4. */
#ifndef SNUG_BASE_HASH_H
#define SNUG_BASE_HASH_H

#include <nettle/nettle-meta.h>
#include <nettle/sha1.h>
#include <nettle/sha2.h>

typedef struct hasher {
    const struct nettle_hash *algorithm;
    union {
        struct sha1_ctx sha1;
        struct sha256_ctx sha256;
    } state;
} hasher;

/* A shorter digest is followed by zeros. */
typedef struct hash_digest {
    uint8_t bytes[SHA256_DIGEST_SIZE];
} hash_digest;

hasher hash_sha1(void);
hasher hash_sha256(void);
void hash_add(hasher *hash, const void *data, size_t bytes);
/* Also starts the hash afresh. */
hash_digest hash_finish(hasher *hash);

#endif
