/* Reads JSON into a tree of Values in an arena. The text may be UTF-8 or UTF-16. */
#ifndef SNUG_BASE_JSON_H
#define SNUG_BASE_JSON_H

#include "base/arena.h"
#include "base/file.h"
#include "base/value.h"

#define JSON_MAX_DEPTH 64
#define JSON_MAX_BYTES (UINT64_C(256) << 20)

/* Receives a container's children one at a time, so that a huge container is never held whole. */
typedef struct JsonVisitor {
    /* Called as a container opens, with the keys that lead to it (NULL for an array's item; depth
     * 0 is the root). Return 0 to keep it in the tree, or a tag to have its children visited. */
    int (*claim)(void *user, const char *const *keys, size_t depth);
    /* `child` lives only during the call. An object's key may hold NULs, so its length is given. */
    snug_status (*visit)(void *user, int tag, const Value *child, size_t key_length,
                         snug_error *error);
    void *user;
} JsonVisitor;

/* Parses a range of a file. Bad JSON is SNUG_BAD_MODEL. A container that `visitor` claims stays in
 * the tree with its kind and no items. `visitor` may be NULL. */
snug_status json_read(Arena *arena, File *file, uint64_t offset, uint64_t bytes,
                      const JsonVisitor *visitor, const Value **root, snug_error *error);

/* Parses a file of a folder, which must hold an object; `*root` is NULL if the file is absent. */
snug_status json_read_named(Arena *arena, Folder *folder, const char *name,
                            const JsonVisitor *visitor, const Value **root, snug_error *error);

/* Parses text in memory. Messages call the text `name`. */
snug_status json_parse(Arena *arena, const char *name, const char *text, size_t length,
                       const Value **root, snug_error *error);

#endif
