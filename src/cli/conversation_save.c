#include <errno.h>
#include <string.h>
#include <sys/stat.h>

#include "base/size.h"
#include "cli/conversation_file.h"
#include "os/fs.h"
#include "os/output_file.h"

typedef struct file_writer {
    const conversation *talk;
    const char *path;
    output_file draft;
    uint64_t written;
    size_t waiting;
    char bytes[16 << 10];
    snug_error *error;
} file_writer;

static snug_status check(const file_writer *out, int code) {
    return code == 0 ? SNUG_OK
                     : CLI_FAIL(out->error, SNUG_FAILED, "cannot write %.800s: %s", out->path,
                                strerror(code));
}

static snug_status flush(file_writer *out) {
    TRY(check(out, fs_write(out->draft.descriptor, out->written, out->bytes, out->waiting)));
    out->written += out->waiting;
    out->waiting = 0;
    return SNUG_OK;
}

/* Writes `before`, which is short, and then a span of `store`. */
static snug_status put(file_writer *out, const char *before, const spill_buffer *store,
                       json_span span) {
    size_t length = strlen(before);
    if (out->waiting + length > sizeof out->bytes)
        TRY(flush(out));
    memcpy(out->bytes + out->waiting, before, length);
    out->waiting += length;
    for (uint64_t done = 0, step; done < span.length; done += step) {
        if (out->waiting == sizeof out->bytes)
            TRY(flush(out));
        step = size_min(span.length - done, sizeof out->bytes - out->waiting);
        TRY(spill_buffer_read(store, span.offset + done, out->bytes + out->waiting, step,
                              out->error));
        out->waiting += step;
    }
    return SNUG_OK;
}

static snug_status put_message(file_writer *out, const chat_message *message, bool is_first) {
    return put(out, is_first ? "\n        " : ",\n        ", &out->talk->json, message->whole);
}

static snug_status write_draft(file_writer *out) {
    const conversation *talk = out->talk;
    TRY(put(out,
            "{\n    \"format\": \"" CONVERSATION_FORMAT
            "\",\n    \"version\": " CONVERSATION_VERSION,
            &talk->members, (json_span){0, talk->members.size}));
    TRY(put(out, ",\n    \"messages\": [", NULL, (json_span){0}));
    bool has_system = talk->system.whole.length > 0;
    if (has_system)
        TRY(put_message(out, &talk->system, true));
    for (size_t i = 0; i < conversation_count(talk); i++) {
        exchange turn;
        TRY(conversation_get(talk, i, &turn, out->error));
        TRY(put_message(out, &turn.question, i == 0 && !has_system));
        TRY(put_message(out, &turn.answer, false));
    }
    TRY(put(out, "\n    ]\n}\n", NULL, (json_span){0}));
    return flush(out);
}

/* So that a slip of the hand does not cost a model, a document, or a chat that did not load. */
static bool may_replace(const char *path) {
    struct stat existing;
    return lstat(path, &existing) != 0 ||
           (S_ISREG(existing.st_mode) && (existing.st_size == 0 || conversation_is_saved_at(path)));
}

static bool is_same_version(const struct stat *a, const struct stat *b) {
    return a->st_dev == b->st_dev && a->st_ino == b->st_ino && a->st_size == b->st_size &&
           memcmp(&a->st_mtim, &b->st_mtim, sizeof a->st_mtim) == 0;
}

/* /save for /load, or after /clear, would cost a whole chat. */
static snug_status refuse_other_chat_once(conversation *talk, const char *path, snug_error *error) {
    struct stat existing;
    if (stat(path, &existing) != 0 || existing.st_size == 0 ||
        is_same_version(&existing, &talk->file) || is_same_version(&existing, &talk->spared))
        return SNUG_OK;
    talk->spared = existing;
    return CLI_FAIL(error, SNUG_BAD_USAGE,
                    "%.800s holds another conversation, so nothing was saved; choose another name, "
                    "or repeat the command to replace it",
                    path);
}

snug_status conversation_save(conversation *talk, const char *path, bool asks_twice,
                              snug_error *error) {
    file_writer out = {.talk = talk, .path = path, .error = error};
    char resolved[PATH_MAX];
    TRY(check(&out, output_file_follow_links(path, resolved)));
    if (!may_replace(resolved))
        return CLI_FAIL(error, SNUG_BAD_USAGE,
                        "%.800s is not a saved conversation that this Snug can load, so it stays; "
                        "choose another name",
                        path);
    if (asks_twice)
        TRY(refuse_other_chat_once(talk, path, error));
    TRY(check(&out, output_file_create_replacement(resolved, 0600, &out.draft)));
    snug_status status = write_draft(&out);
    if (status == SNUG_OK)
        status = check(&out, output_file_replace(&out.draft));
    output_file_close(&out.draft);
    if (status == SNUG_OK)
        (void)stat(path, &talk->file);
    return status;
}
