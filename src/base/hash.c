#include "base/hash.h"

#include <nettle/version.h>

static hasher start(const struct nettle_hash *algorithm) {
    hasher hash = {.algorithm = algorithm};
    algorithm->init(&hash.state);
    return hash;
}

hasher hash_sha1(void) {
    return start(&nettle_sha1);
}

hasher hash_sha256(void) {
    return start(&nettle_sha256);
}

void hash_add(hasher *hash, const void *data, size_t bytes) {
    hash->algorithm->update(&hash->state, bytes, data);
}

hash_digest hash_finish(hasher *hash) {
    hash_digest digest = {{0}};
#if NETTLE_VERSION_MAJOR >= 4
    hash->algorithm->digest(&hash->state, digest.bytes);
#else
    hash->algorithm->digest(&hash->state, hash->algorithm->digest_size, digest.bytes);
#endif
    return digest;
}
