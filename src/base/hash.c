#include "base/hash.h"

#include <nettle/version.h>
#include <string.h>

static Hasher start(const struct nettle_hash *algorithm) {
    Hasher hash = {.algorithm = algorithm};
    algorithm->init(&hash.state);
    return hash;
}

Hasher hash_sha1(void) {
    return start(&nettle_sha1);
}

Hasher hash_sha256(void) {
    return start(&nettle_sha256);
}

void hash_add(Hasher *hash, const void *data, size_t bytes) {
    hash->algorithm->update(&hash->state, bytes, data);
}

void hash_add_text(Hasher *hash, const char *text) {
    hash_add(hash, text, strlen(text) + 1);
}

HashDigest hash_finish(Hasher *hash) {
    HashDigest digest = {{0}};
#if NETTLE_VERSION_MAJOR >= 4
    hash->algorithm->digest(&hash->state, digest.bytes);
#else
    hash->algorithm->digest(&hash->state, hash->algorithm->digest_size, digest.bytes);
#endif
    return digest;
}
