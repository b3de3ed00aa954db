/* The conventions in the names of weight files. Letter case never matters. */
#ifndef SNUG_FORMAT_FILE_NAME_H
#define SNUG_FORMAT_FILE_NAME_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define FILE_NAME_BYTES 512

/* Whether a GGUF's name, without its folder, marks a draft head for speculative decoding. */
bool file_name_is_draft_head(const char *name);

/* Says how well the file `name` suits the GGUF `model_name` as its MTP head or assistant: 0 if not
 * at all, and more for a better one. Neither name has a folder. `in_mtp_folder` says that the file
 * lies in a folder MTP beside the model. An empty `model_name` stands for the only model there. */
uint32_t file_name_rank_head(const char *model_name, const char *name, bool in_mtp_folder);

/* The parsed name of one shard of a numbered set, such as "model-00002-of-00005.safetensors". */
typedef struct PartName {
    const char *name;
    int prefix_length;  /* the length of "model-" */
    int digits;         /* the width to which the number is padded with zeros */
    const char *suffix; /* the rest of the name: "-of-00005.safetensors" */
    uint32_t number, total;
} PartName;

bool part_name_parse(const char *name, PartName *part);
/* Writes the name of the shard with this number in the same set. */
void part_name_format(const PartName *part, uint32_t number, char out[FILE_NAME_BYTES]);

#endif
