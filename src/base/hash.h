/* SHA-1 and SHA-256, over Nettle 3 or 4. */
#ifndef SNUG_BASE_HASH_H
#define SNUG_BASE_HASH_H

#include <nettle/nettle-meta.h>
#include <nettle/sha1.h>
#include <nettle/sha2.h>

typedef struct Hasher {
    const struct nettle_hash *algorithm;
    union {
        struct sha1_ctx sha1;
        struct sha256_ctx sha256;
    } state;
} Hasher;

/* A SHA-1 digest is padded with zeros. */
typedef struct HashDigest {
    uint8_t bytes[SHA256_DIGEST_SIZE];
} HashDigest;

Hasher hash_sha1(void);
Hasher hash_sha256(void);
void hash_add(Hasher *hash, const void *data, size_t bytes);
/* Adds a string with its NUL, so that it cannot run into what follows. */
void hash_add_text(Hasher *hash, const char *text);
/* Returns the digest, and resets the hasher for new data. */
HashDigest hash_finish(Hasher *hash);

#endif
