/* Names of models and of their files. Those that a server sends are untrusted. */
#ifndef SNUG_HUB_NAME_H
#define SNUG_HUB_NAME_H

#include "base/buffer.h"
#include "format/file_name.h"

#define WORD_CHARACTERS "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_.-"
#define NAME_MAX_BYTES 400
#define COMMIT_DIGITS 40
#define SHA1_DIGITS 40
#define SHA256_DIGITS 64

typedef struct HubName {
    char owner[97], repository[97];
    char revision[NAME_MAX_BYTES + 1]; /* "main" unless one is given */
    char tag[NAME_MAX_BYTES + 1];      /* picks a GGUF file; may be empty */
    bool has_host;                     /* so it cannot be a mistyped path */
} HubName;

/* Reads [hf.co/]owner/repository[:tag][@revision], or the address of a page on the hub. */
bool name_parse(const char *text, HubName *name);

/* Whether `path` stays inside the folder that it is joined to, and is fit to print. */
bool name_is_safe(const char *path);
/* Exactly `digits` lower-case hexadecimal digits. */
bool name_is_hex(const char *text, size_t digits);
/* A SHA-1 or a SHA-256 in such digits. */
bool name_is_hash(const char *text);

/* Appends the entries of a local folder to `names`. */
snug_status names_in_folder(const char *path, Buffer *names, snug_error *error);
/* The first of them if `name` is NULL, else the next; NULL after the last. */
const char *names_next(const Buffer *names, const char *name);

/* A path, address or list. Like size_text, it lives to the end of the statement that made it. */
typedef struct LongText {
    char text[4096];
} LongText;

/* Text that does not fit comes out empty, so that it never names the wrong file. */
LongText text_format(const char *format, ...) PRINTF_LIKE(1);
/* Adds to a list for a message, with commas between; a long one ends in "...". */
void text_list_add(LongText *list, const char *item, size_t length);

#endif
