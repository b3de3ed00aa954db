/* Files that are read from start to end: in chunks of UTF-8, or into memory at once. */
#ifndef SNUG_BASE_WHOLE_FILE_H
#define SNUG_BASE_WHOLE_FILE_H

#include "base/encoding.h"
#include "base/file.h"

/* Gives SNUG_BAD_MODEL, with the cause and the fix, for what a failed download or clone leaves in
 * place of a file: a Git LFS pointer, a web page or a server's error message. */
snug_status file_check_not_placeholder(File *file, snug_error *error);

#define PLACEHOLDER_WEB_PAGE                                                                       \
    "is an HTML page; download the file itself (on Hugging Face, /resolve/ in the address "        \
    "instead of /blob/), logged in if the model is gated"

#define TEXT_CHUNK_BYTES 65536

/* Reads a range of a file as UTF-8, whether it was saved as UTF-8 or UTF-16, with or without a byte
 * order mark. UTF-32 and invalid UTF-8 are refused. Half a surrogate pair becomes U+FFFD. */
typedef struct TextReader {
    File *file;
    uint64_t offset, end;
    TextEncoding encoding;
    TextPosition position;
    ByteExplanation bad_byte; /* empty unless a read has failed on invalid UTF-8 */
} TextReader;

snug_status text_reader_open(TextReader *reader, File *file, uint64_t offset, uint64_t bytes,
                             snug_error *error);
/* Reads a chunk of whole characters. `*length` is 0 at the end. */
snug_status text_reader_next(TextReader *reader, uint8_t chunk[TEXT_CHUNK_BYTES], size_t *length,
                             snug_error *error);

/* A File over bytes that the caller owns. It must not be closed. */
typedef struct MemoryFile {
    File base;
    const char *data;
} MemoryFile;

MemoryFile memory_file(const char *name, TextView contents);

/* Opens a file that the user named. If that is a pipe, it is read into memory now. A size above
 * `max_bytes` gives SNUG_BAD_USAGE. Close `*opened` whether or not this succeeds. */
snug_status whole_file_open(Ledger *ledger, const char *path, uint64_t max_bytes, File **opened,
                            snug_error *error);

/* Reads all of `file` into the empty buffer `contents`, converting to UTF-8 if `is_text`. */
snug_status whole_file_read(File *file, bool is_text, Buffer *contents, snug_error *error);
/* Like whole_file_read, for the file `name` in `folder`. If absent, `contents->data` stays NULL. */
snug_status whole_file_read_named(Folder *folder, const char *name, bool is_text, Buffer *contents,
                                  snug_error *error);

#endif
