#include <errno.h>
#include <string.h>
#include <sys/stat.h>

#include "base/size.h"
#include "cli/conversation_file.h"
#include "os/fs.h"
#include "os/output_file.h"

typedef struct FileWriter {
    const Conversation *conversation;
    const char *path;
    OutputFile draft;
    uint64_t written;
    size_t waiting;
    char bytes[16 << 10];
    snug_error *error;
} FileWriter;

static snug_status check(const FileWriter *out, int code) {
    return code == 0 ? SNUG_OK
                     : CLI_FAIL(out->error, SNUG_FAILED, "cannot write %.800s: %s", out->path,
                                strerror(code));
}

static snug_status flush(FileWriter *out) {
    TRY(check(out, fs_write(out->draft.descriptor, out->written, out->bytes, out->waiting)));
    out->written += out->waiting;
    out->waiting = 0;
    return SNUG_OK;
}

/* Writes `before`, which is short, and then a span of `buffer`. */
static snug_status put(FileWriter *out, const char *before, const SpillBuffer *buffer,
                       JsonSpan span) {
    size_t length = strlen(before);
    if (out->waiting + length > sizeof out->bytes) {
        TRY(flush(out));
    }
    memcpy(out->bytes + out->waiting, before, length);
    out->waiting += length;
    for (uint64_t done = 0, step; done < span.length; done += step) {
        if (out->waiting == sizeof out->bytes) {
            TRY(flush(out));
        }
        step = size_min(span.length - done, sizeof out->bytes - out->waiting);
        TRY(spill_buffer_read(buffer, span.offset + done, out->bytes + out->waiting, step,
                              out->error));
        out->waiting += step;
    }
    return SNUG_OK;
}

static snug_status put_message(FileWriter *out, const ChatMessage *message, bool is_first) {
    return put(out, is_first ? "\n        " : ",\n        ", &out->conversation->json,
               message->whole);
}

static snug_status write_draft(FileWriter *out) {
    const Conversation *conversation = out->conversation;
    TRY(put(out,
            "{\n    \"format\": \"" CONVERSATION_FORMAT
            "\",\n    \"version\": " CONVERSATION_VERSION,
            &conversation->members, (JsonSpan){0, conversation->members.size}));
    TRY(put(out, ",\n    \"messages\": [", NULL, (JsonSpan){0}));
    bool has_system = conversation->system.whole.length > 0;
    if (has_system) {
        TRY(put_message(out, &conversation->system, true));
    }
    for (size_t i = 0; i < conversation_count(conversation); i++) {
        Exchange exchange;
        TRY(conversation_get(conversation, i, &exchange, out->error));
        TRY(put_message(out, &exchange.question, i == 0 && !has_system));
        TRY(put_message(out, &exchange.answer, false));
    }
    TRY(put(out, "\n    ]\n}\n", NULL, (JsonSpan){0}));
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
static snug_status refuse_other_chat_once(Conversation *conversation, const char *path,
                                          snug_error *error) {
    struct stat existing;
    if (stat(path, &existing) != 0 || existing.st_size == 0 ||
        is_same_version(&existing, &conversation->file) ||
        is_same_version(&existing, &conversation->spared)) {
        return SNUG_OK;
    }
    conversation->spared = existing;
    return CLI_FAIL(error, SNUG_BAD_USAGE,
                    "%.800s holds another conversation, so nothing was saved; choose another name, "
                    "or repeat the command to replace it",
                    path);
}

snug_status conversation_save(Conversation *conversation, const char *path, bool asks_twice,
                              snug_error *error) {
    FileWriter out = {.conversation = conversation, .path = path, .error = error};
    char resolved[PATH_MAX];
    TRY(check(&out, output_file_follow_links(path, resolved)));
    if (!may_replace(resolved)) {
        return CLI_FAIL(error, SNUG_BAD_USAGE,
                        "%.800s is not a saved conversation that this Snug can load, so it stays; "
                        "choose another name",
                        path);
    }
    if (asks_twice) {
        TRY(refuse_other_chat_once(conversation, path, error));
    }
    TRY(check(&out, output_file_create_replacement(resolved, 0600, &out.draft)));
    snug_status status = write_draft(&out);
    if (status == SNUG_OK) {
        status = check(&out, output_file_replace(&out.draft));
    }
    output_file_close(&out.draft);
    if (status == SNUG_OK) {
        (void)stat(path, &conversation->file);
    }
    return status;
}
