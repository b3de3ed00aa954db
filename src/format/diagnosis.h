/* Identifies a file's format from its first bytes, and explains why a file cannot be used. */
#ifndef SNUG_FORMAT_DIAGNOSIS_H
#define SNUG_FORMAT_DIAGNOSIS_H

#include "format/checkpoint.h"

/* Sets `*format`, or fails with a message that says what kind of file this is instead. */
snug_status diagnose_format(File *file, CheckpointFormat *format, snug_error *error);

/* Fails if `name` marks weights that cannot be run as they are, such as a LoRA adapter's. */
snug_status diagnose_name(const Folder *folder, const char *name, snug_error *error);

/* Fails if `name` is that of an unfinished or misnamed download. */
snug_status diagnose_leftover(const Folder *folder, const char *name, snug_error *error);

void diagnose_damage(const File *file, snug_error *error, const char *format, ...) PRINTF_LIKE(3);
#define FAIL_DAMAGED(file, error, ...)                                                             \
    (diagnose_damage((file), (error), __VA_ARGS__), SNUG_BAD_MODEL)

/* Reports that `file` is too short: its part called `what` ends at byte `needed`. */
void diagnose_cut_off(const File *file, const char *what, uint64_t needed, snug_error *error);
#define FAIL_CUT_OFF(file, what, needed, error)                                                    \
    (diagnose_cut_off((file), (what), (needed), (error)), SNUG_BAD_MODEL)

#define POWERINFER_MAGIC "PWRI"

#define ADAPTER_REFUSAL                                                                            \
    "is a LoRA adapter, not a whole model; merge it into its base model (merge_and_unload in "     \
    "PEFT, or llama-export-lora) and run the result"

#endif
