/* Which of a repository's GGUF files a tag such as Q4_K_M means. */
#ifndef SNUG_HUB_GGUF_CHOICE_H
#define SNUG_HUB_GGUF_CHOICE_H

#include "hub/listing.h"

bool gguf_choice_exists(const Listing *listing);

/* Chooses one file, with all its parts. An empty tag means the only file, or else Q4_K_M. */
snug_status gguf_choose(Listing *listing, const char *tag, snug_error *error);

#endif
