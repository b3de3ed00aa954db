/* Names of models and of their files. The names that a server sends are untrusted. */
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
    bool has_host; /* the name began with the hub's host, so it is not a mistyped path */
} HubName;

/* Reads [hf.co/]owner/repository[:tag][@revision], or the address of a page on the hub. */
bool hub_name_parse(const char *text, HubName *name);

/* Whether `path` stays inside the folder that it is joined to, and is fit to print. */
bool hub_path_is_safe(const char *path);
/* Whether `text` is exactly `digits` lower-case hexadecimal digits. */
bool text_is_hex(const char *text, size_t digits);
/* Whether `text` is a SHA-1 or a SHA-256 in lower-case hexadecimal. */
bool text_is_hash(const char *text);

/* Appends the entries of a local folder to `names`. False if the folder cannot be read. */
bool names_in_folder(const char *path, Buffer *names);
/* Returns the entry of `names` after `name` (the first if that is NULL), or NULL at the end. */
const char *names_next(const Buffer *names, const char *name);

/* A path, address or list. A returned LongText lives to the end of the caller's statement. */
typedef struct LongText {
    char text[4096];
} LongText;

/* Formats like printf. A result that is too long is empty, so it never names the wrong file. */
LongText text_format(const char *format, ...) PRINTF_LIKE(1);
/* Adds to a list for a message, with commas between; a long one ends in "...". */
void text_list_add(LongText *list, const char *item, size_t length);

#endif
