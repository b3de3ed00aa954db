/* Small files, read into memory at once. */
#ifndef SNUG_BASE_WHOLE_FILE_H
#define SNUG_BASE_WHOLE_FILE_H

#include "base/file.h"

/* Opens a file that the user named, which may also be a pipe: that is read into memory now. More
 * than `most_bytes` is SNUG_BAD_USAGE. Close `*opened` whether or not this succeeds. */
snug_status whole_file_open(Ledger *ledger, const char *path, uint64_t most_bytes, File **opened,
                            snug_error *error);

/* Appends a whole file to a buffer. Text becomes UTF-8. */
snug_status whole_file_read(File *file, bool is_text, Buffer *contents, snug_error *error);
/* Fills an empty buffer, whose `data` stays NULL if the file is absent. Text becomes UTF-8. */
snug_status whole_file_read_named(Folder *folder, const char *name, bool is_text, Buffer *contents,
                                  snug_error *error);

#endif
