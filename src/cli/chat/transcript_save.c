/* Writes a transcript to a saved chat's file, unless that would destroy something else. */
#include "base/size.h"
#include "cli/chat/transcript.h"
#include "cli/error.h"
#include "os/output_file.h"

#include <string.h>

typedef struct Saver {
    const char *path;
    OsOutputFile draft;
    uint64_t written;
    snug_error *error;
} Saver;

static snug_status check_write(const Saver *saver, int code) {
    return code == 0 ? SNUG_OK
                     : FAIL_VERBATIM(saver->error, SNUG_FAILED, "cannot write %.800s: %s",
                                     saver->path, strerror(code));
}

static snug_status put_text(Saver *saver, TextView text) {
    const uint64_t offset = saver->written;
    saver->written += text.length;
    return check_write(saver, os_file_write(saver->draft.handle, offset, text.data, text.length));
}

/* Writes `before`, and then a span of `buffer`. */
static snug_status put_span(Saver *saver, const char *before, const SpillBuffer *buffer,
                            JsonSpan span) {
    TRY(put_text(saver, text_of(before)));
    char chunk[16 << 10];
    for (uint64_t done = 0; done < span.length; done += sizeof chunk) {
        const size_t length = size_min(span.length - done, sizeof chunk);
        TRY(spill_buffer_read(buffer, span.offset + done, chunk, length, saver->error));
        TRY(put_text(saver, (TextView){chunk, length}));
    }
    return SNUG_OK;
}

static snug_status write_draft(Saver *saver, const Transcript *transcript) {
    static const char first[] = "\n        ", later[] = ",\n        ";
    TRY(put_span(saver,
                 "{\n    \"format\": \"" TRANSCRIPT_FORMAT
                 "\",\n    \"version\": " TRANSCRIPT_VERSION,
                 &transcript->members, (JsonSpan){0, transcript->members.size}));
    TRY(put_text(saver, text_of(",\n    \"messages\": [")));
    const bool has_system = transcript->system.object.length > 0;
    if (has_system) {
        TRY(put_span(saver, first, &transcript->json, transcript->system.object));
    }
    for (size_t i = 0; i < transcript_count(transcript); i++) {
        Exchange turn;
        TRY(transcript_get(transcript, i, &turn, saver->error));
        TRY(put_span(saver, i > 0 || has_system ? later : first, &transcript->json,
                     turn.question.object));
        TRY(put_span(saver, later, &transcript->json, turn.answer.object));
    }
    TRY(put_text(saver, text_of("\n    ]\n}\n")));
    return check_write(saver, os_output_replace(&saver->draft));
}

static bool is_same_version(const OsFileInfo *a, const OsFileInfo *b) {
    return os_file_id_equals(a->id, b->id) && a->size == b->size &&
           a->modified_ns == b->modified_ns;
}

/* A mistyped name must not destroy a model, a document or a chat that failed to load. Nor must
 * /save in place of /load, or after /clear, destroy another chat without a confirmation. */
static snug_status check_overwrite(Transcript *transcript, const char *path, const char *resolved,
                                   bool confirms, snug_error *error) {
    OsFileInfo existing;
    if (os_path_describe(resolved, false, &existing) != 0 ||
        (existing.is_regular && existing.size == 0)) {
        return SNUG_OK;
    }
    if (!existing.is_regular || !transcript_is_saved_at(transcript->json.ledger, resolved)) {
        return FAIL_VERBATIM(
            error, SNUG_BAD_USAGE,
            "%.800s is not a saved conversation that this Snug can load, so it stays; "
            "choose another name",
            path);
    }
    if (!confirms || is_same_version(&existing, &transcript->file) ||
        is_same_version(&existing, &transcript->refused_file)) {
        return SNUG_OK;
    }
    transcript->refused_file = existing;
    return FAIL_VERBATIM(
        error, SNUG_BAD_USAGE,
        "%.800s holds another conversation, so nothing was saved; choose another name, "
        "or repeat the command to replace it",
        path);
}

snug_status transcript_save(Transcript *transcript, const char *path, bool confirms,
                            snug_error *error) {
    Saver saver = {.path = path, .error = error};
    char resolved[OS_PATH_BYTES];
    TRY(check_write(&saver, os_output_follow_links(path, resolved)));
    TRY(check_overwrite(transcript, path, resolved, confirms, error));
    TRY(check_write(&saver, os_output_create_replacement(resolved, 0600, &saver.draft)));
    const snug_status status = write_draft(&saver, transcript);
    os_output_close(&saver.draft);
    if (status == SNUG_OK) {
        (void)os_path_describe(path, true, &transcript->file);
    }
    return status;
}
