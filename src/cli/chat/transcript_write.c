/* Writes a transcript's JSON: new messages, the request for an answer, and saved chats. */
#include "base/json_writer.h"
#include "base/size.h"
#include "cli/chat/transcript.h"
#include "cli/cli.h"
#include "os/output_file.h"

#include <string.h>

/* A message is stored with the indentation that it has in a saved file, two levels deep. */
#define LIST_BREAK "\n        "
#define MEMBER_BREAK "\n            "

/* A destination for JSON: a spill buffer, a request in memory, or else the file at `path`. */
typedef struct Output {
    SpillBuffer *spill;
    Buffer *request;
    const char *path;
    OsOutputFile draft;
    uint64_t written;   /* the bytes in `draft` so far */
    snug_status status; /* after a failure, nothing more is written */
    snug_error *error;
} Output;

static snug_status check_write(const Output *out, int code) {
    return code == 0 ? SNUG_OK
                     : FAIL_VERBATIM(out->error, SNUG_FAILED, "cannot write %.800s: %s", out->path,
                                     strerror(code));
}

static void put_bytes(void *user, const char *bytes, size_t length) {
    Output *out = user;
    if (out->status != SNUG_OK) {
        return;
    }
    if (out->spill) {
        out->status = spill_buffer_append(out->spill, bytes, length, out->error);
    } else if (out->path) {
        out->status =
            check_write(out, os_file_write(out->draft.handle, out->written, bytes, length));
        out->written += length;
    } else if (!buffer_append(out->request, bytes, length)) {
        out->status = FAIL_MEMORY(out->request->ledger, "the request", out->error);
    }
}

static void put_text(Output *out, const char *text) {
    put_bytes(out, text, strlen(text));
}

static void put_span(Output *out, const char *before, const SpillBuffer *source, JsonSpan span) {
    put_text(out, before);
    char chunk[16 << 10];
    for (uint64_t done = 0; done < span.length && out->status == SNUG_OK; done += sizeof chunk) {
        const size_t length = size_min(span.length - done, sizeof chunk);
        out->status = spill_buffer_read(source, span.offset + done, chunk, length, out->error);
        put_bytes(out, chunk, length);
    }
}

/* Writes `before`, and then `text` as a JSON string. Returns the string's span in `out->spill`. */
static JsonSpan put_string(Output *out, const char *before, TextView text) {
    put_text(out, before);
    const uint64_t start = out->spill->size;
    json_write_text(&(JsonWriter){.write = put_bytes, .sink = out}, NULL, text);
    return (JsonSpan){start, out->spill->size - start};
}

/* Like put_string, for the text in a spill buffer. */
static JsonSpan put_spilled_string(Output *out, const char *before, const SpillBuffer *text) {
    put_text(out, before);
    const uint64_t start = out->spill->size;
    JsonWriter writer = {.write = put_bytes, .sink = out};
    if (spill_buffer_write_json(text, &writer, NULL, out->error) != SNUG_OK) {
        out->status = SNUG_FAILED;
    }
    return (JsonSpan){start, out->spill->size - start};
}

#define NEXT_MEMBER(name) "," MEMBER_BREAK "\"" name "\": "

static StoredMessage open_message(Output *out, const char *role) {
    const StoredMessage message = {.object.offset = out->spill->size};
    put_string(out, "{" MEMBER_BREAK "\"role\": ", text_of(role));
    return message;
}

static snug_status close_message(Output *out, StoredMessage message, StoredMessage *stored) {
    put_text(out, LIST_BREAK "}");
    message.object.length = out->spill->size - message.object.offset;
    if (out->status == SNUG_OK) {
        *stored = message;
    }
    return out->status;
}

snug_status transcript_store(Transcript *transcript, const char *role, TextView content,
                             StoredMessage *stored, snug_error *error) {
    Output out = {.spill = &transcript->json, .error = error};
    StoredMessage message = open_message(&out, role);
    message.content = put_string(&out, NEXT_MEMBER("content"), content);
    return close_message(&out, message, stored);
}

snug_status transcript_store_answer(Transcript *transcript, const SpillBuffer *content,
                                    const SpillBuffer *reasoning, StoredMessage *stored,
                                    snug_error *error) {
    Output out = {.spill = &transcript->json, .error = error};
    StoredMessage message = open_message(&out, "assistant");
    message.content = put_spilled_string(&out, NEXT_MEMBER("content"), content);
    if (reasoning->size > 0) {
        message.reasoning = put_spilled_string(&out, NEXT_MEMBER("reasoning_content"), reasoning);
    }
    return close_message(&out, message, stored);
}

#define OPEN_MESSAGE(role) "{\"role\":\"" role "\",\"content\":"

snug_status transcript_write_request(const Transcript *transcript, size_t earlier_turns,
                                     const Exchange *exchange, const char *effort, Buffer *request,
                                     snug_error *error) {
    Output out = {.request = request, .error = error};
    const SpillBuffer *json = &transcript->json;
    JsonWriter writer = {.write = put_bytes, .sink = &out};
    json_open_object(&writer, NULL);
    if (effort) {
        json_write_string(&writer, "reasoning_effort", effort);
    }
    json_open_array(&writer, "messages");
    if (transcript->system.content.length > 0) {
        put_span(&out, OPEN_MESSAGE("system"), json, transcript->system.content);
        put_text(&out, "},");
    }
    for (size_t i = exchange->window.first_turn; i < earlier_turns; i++) {
        Exchange turn;
        TRY(transcript_get(transcript, i, &turn, error));
        put_span(&out, OPEN_MESSAGE("user"), json, turn.question.content);
        put_span(&out, "}," OPEN_MESSAGE("assistant"), json, turn.answer.content);
        if (i >= exchange->window.first_reasoning &&
            turn.answer.reasoning.length > strlen("\"\"")) {
            put_span(&out, ",\"reasoning_content\":", json, turn.answer.reasoning);
        }
        put_text(&out, "},");
    }
    put_span(&out, OPEN_MESSAGE("user"), json, exchange->question.content);
    put_text(&out, "}]}");
    return out.status;
}

static snug_status write_draft(Output *out, const Transcript *transcript) {
    const SpillBuffer *json = &transcript->json;
    put_text(out,
             "{\n    \"format\": \"" TRANSCRIPT_FORMAT "\",\n    \"version\": " TRANSCRIPT_VERSION);
    put_span(out, "", &transcript->members, (JsonSpan){0, transcript->members.size});
    put_text(out, ",\n    \"messages\": [");
    const bool has_system = transcript->system.object.length > 0;
    put_span(out, has_system ? LIST_BREAK : "", json, transcript->system.object);
    for (size_t i = 0; i < transcript_count(transcript); i++) {
        Exchange turn;
        TRY(transcript_get(transcript, i, &turn, out->error));
        put_span(out, i > 0 || has_system ? "," LIST_BREAK : LIST_BREAK, json,
                 turn.question.object);
        put_span(out, "," LIST_BREAK, json, turn.answer.object);
    }
    put_text(out, "\n    ]\n}\n");
    TRY(out->status);
    return check_write(out, os_output_replace(&out->draft));
}

static bool is_same_version(const OsFileInfo *a, const OsFileInfo *b) {
    return os_file_id_equals(a->id, b->id) && a->size == b->size &&
           a->modified_ns == b->modified_ns;
}

/* Refuses to overwrite anything but an empty file or a saved chat that loads. With `confirms`, it
 * also refuses, once, to overwrite a chat other than the one last loaded or saved. */
static snug_status check_overwrite(Transcript *transcript, const char *path, const char *resolved,
                                   bool confirms, snug_error *error) {
    OsFileInfo existing;
    if (os_path_describe(resolved, false, &existing) != 0 ||
        (existing.is_regular && existing.size == 0)) {
        return SNUG_OK;
    }
    if (!existing.is_regular || !transcript_is_saved_at(transcript->json.ledger, resolved)) {
        return FAIL_VERBATIM(error, SNUG_BAD_USAGE,
                             "%.800s is not a saved conversation that this Snug can load, so it "
                             "stays; choose another name",
                             path);
    }
    if (!confirms || is_same_version(&existing, &transcript->file) ||
        is_same_version(&existing, &transcript->refused_file)) {
        return SNUG_OK;
    }
    transcript->refused_file = existing;
    return FAIL_VERBATIM(error, SNUG_BAD_USAGE,
                         "%.800s holds another conversation, so nothing was saved; choose "
                         "another name, or repeat the command to replace it",
                         path);
}

snug_status transcript_save(Transcript *transcript, const char *path, bool confirms,
                            snug_error *error) {
    Output out = {.path = path, .error = error};
    char resolved[OS_PATH_BYTES];
    TRY(check_write(&out, os_output_follow_links(path, resolved)));
    TRY(check_overwrite(transcript, path, resolved, confirms, error));
    TRY(check_write(&out, os_output_create_replacement(resolved, 0600, &out.draft)));
    const snug_status status = write_draft(&out, transcript);
    os_output_close(&out.draft);
    if (status == SNUG_OK) {
        (void)os_path_describe(path, true, &transcript->file);
    }
    return status;
}
