/* What a file is, from its first bytes, and the words for one that cannot be used. */
#ifndef SNUG_FORMAT_DIAGNOSIS_H
#define SNUG_FORMAT_DIAGNOSIS_H

#include "format/checkpoint.h"

/* Fails, saying what the file is instead, unless it is in a format that can be read. */
snug_status diagnose_format(File *file, CheckpointFormat *format, snug_error *error);

/* Fails if the name is that of weights which cannot be run as they are, such as an adapter's. */
snug_status diagnose_name(const Folder *folder, const char *name, snug_error *error);

/* Fails if the name shows why a download did not leave the file that was wanted. */
snug_status diagnose_leftover(const Folder *folder, const char *name, snug_error *error);

void diagnose_damage(const File *file, snug_error *error, const char *format, ...) PRINTF_LIKE(3);
#define FAIL_DAMAGED(source, error, ...)                                                           \
    (diagnose_damage((source), (error), __VA_ARGS__), SNUG_BAD_MODEL)

/* `what` needs the file to be `needed` bytes long. */
void diagnose_cut_off(const File *file, const char *what, uint64_t needed, snug_error *error);
#define FAIL_CUT_OFF(source, what, needed, error)                                                  \
    (diagnose_cut_off((source), (what), (needed), (error)), SNUG_BAD_MODEL)

/* Whether a refusal blames this copy of a file, rather than the model. */
bool diagnose_blames_download(const snug_error *refusal);

#define POWERINFER_MAGIC "PWRI"

#define ADAPTER_REFUSAL                                                                            \
    "is a LoRA adapter, not a whole model; merge it into its base model (merge_and_unload in "     \
    "PEFT, or llama-export-lora) and run the result"

#endif
