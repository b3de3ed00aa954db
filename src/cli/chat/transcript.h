/* The transcript of `snug chat`: every message, even those that have left the context, in a fixed
 * amount of memory. Messages are stored as JSON, so a loaded one is saved with all its members. */
#ifndef SNUG_CLI_CHAT_TRANSCRIPT_H
#define SNUG_CLI_CHAT_TRANSCRIPT_H

#include "base/buffer.h"
#include "cli/chat/spill_buffer.h"

#define TRANSCRIPT_BYTES (3 * SPILL_BUFFER_BYTES)

/* A range of bytes in the JSON text that a Transcript stores. */
typedef struct JsonSpan {
    uint64_t offset, length;
} JsonSpan;

/* A message's JSON object, and two of its strings with their quotes. Absent parts are empty. */
typedef struct StoredMessage {
    JsonSpan object, content, reasoning;
} StoredMessage;

/* The turns that the model sees: those from index `first_turn` on. Of these, only the turns from
 * `first_reasoning` on keep their reasoning. */
typedef struct ContextWindow {
    size_t first_turn, first_reasoning;
} ContextWindow;

/* One turn of the chat. */
typedef struct Exchange {
    StoredMessage question, answer;
    ContextWindow window; /* what the model saw when it answered; the next turn starts from it */
} Exchange;

typedef struct Transcript {
    SpillBuffer json;
    SpillBuffer turns;   /* an array of Exchange */
    SpillBuffer members; /* a loaded file's other top-level members, as text to save */
    StoredMessage system;
    OsFileInfo file;         /* the file last loaded or saved, as it was at that time */
    OsFileInfo refused_file; /* another chat's file, which /save has refused once to replace */
} Transcript;

Transcript transcript_create(Ledger *ledger);
void transcript_release(Transcript *transcript);
/* Removes everything but the system prompt. */
void transcript_clear(Transcript *transcript);

size_t transcript_count(const Transcript *transcript);
snug_status transcript_get(const Transcript *transcript, size_t index, Exchange *exchange,
                           snug_error *error);
snug_status transcript_add(Transcript *transcript, const Exchange *exchange, snug_error *error);
void transcript_undo(Transcript *transcript);

/* These two store a message, which the caller then makes part of a turn or the system prompt. */
snug_status transcript_store(Transcript *transcript, const char *role, TextView content,
                             StoredMessage *stored, snug_error *error);
snug_status transcript_store_answer(Transcript *transcript, const SpillBuffer *content,
                                    const SpillBuffer *reasoning, StoredMessage *stored,
                                    snug_error *error);
/* Copies the start of a message's content to `text`: at most `capacity` bytes, with the NUL. */
snug_status transcript_quote(const Transcript *transcript, const StoredMessage *message, char *text,
                             size_t capacity, snug_error *error);

/* The cost of a text or a turn is an upper bound on the bytes that it takes in a JSON request. */
size_t transcript_text_cost(TextView text);
uint64_t transcript_turn_cost(const Exchange *exchange, bool with_reasoning);

/* Writes the OpenAI request that asks for the answer to `exchange`, which follows the first
 * `earlier_turns` turns. `effort` is the request's reasoning_effort, or NULL. */
snug_status transcript_write_request(const Transcript *transcript, size_t earlier_turns,
                                     const Exchange *exchange, const char *effort, Buffer *request,
                                     snug_error *error);

/* ---- Saved chats: OpenAI requests with the extra members "format" and "version" ---- */

#define TRANSCRIPT_FORMAT "snug-chat"
#define TRANSCRIPT_VERSION "1"

/* Saves the chat; a failure leaves the file at `path` as it was. With `confirms`, the first attempt
 * to replace another saved chat fails, and a repeated attempt succeeds. */
snug_status transcript_save(Transcript *transcript, const char *path, bool confirms,
                            snug_error *error);
/* Replaces `transcript` with the chat saved at `path`. A failure leaves `transcript` as it was. */
snug_status transcript_load(Transcript *transcript, const char *path, snug_error *error);
/* Whether the file's "format" says that it is a saved chat, and the file would load. */
bool transcript_is_saved_at(Ledger *ledger, const char *path);

#endif
