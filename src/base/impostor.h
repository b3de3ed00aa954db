/* What a download or a clone leaves in the place of a file that it did not get. */
#ifndef SNUG_BASE_IMPOSTOR_H
#define SNUG_BASE_IMPOSTOR_H

#include "base/file.h"

/* SNUG_BAD_MODEL, with the cause and the fix, for a pointer, a web page or a server's refusal. */
snug_status impostor_check(File *file, snug_error *error);

#define IMPOSTOR_WEB_PAGE                                                                          \
    "is an HTML page; download the file itself (on Hugging Face, /resolve/ in the address "        \
    "instead of /blob/), logged in if the model is gated"

#endif
