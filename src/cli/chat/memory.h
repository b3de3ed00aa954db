/* The memory of `snug chat`. The plan holds what a short conversation needs. A long one borrows the
 * rest from the session, so that weights have that memory until then. */
#ifndef SNUG_CLI_CHAT_MEMORY_H
#define SNUG_CLI_CHAT_MEMORY_H

#include "snug.h"

/* A conversation whose text has at most this many bytes needs no loan. */
#define CHAT_SHORT_TEXT_BYTES (32 << 10)

/* Amounts of text are in bytes of a JSON request. */
typedef struct ChatMemory {
    snug_session *session;
    uint64_t opening_text; /* what a first prompt of very long tokens adds to the usual limit */
    uint64_t assured_text; /* the plan's least loan covers this much */
    uint64_t text_limit;   /* the most in the context, or in one answer */
    uint64_t text_room;    /* what the present loan covers */
    uint64_t input_bytes; /* the part of the present loan that holds a long message as it arrives */
} ChatMemory;

/* The most text that a context of `context` tokens is expected to hold. */
uint64_t chat_text_limit(uint64_t context);

/* Declares the chat's memory in `options`, whose `prompt_tokens` are those of a first prompt of
 * `opening_bytes`. The plan will offer at most `longest_context` tokens. */
void chat_memory_declare(ChatMemory *memory, uint32_t longest_context, uint64_t opening_bytes,
                         snug_plan_options *options);
void chat_memory_start(ChatMemory *memory, snug_session *session);

/* Changes the loan to cover a prompt of `text` bytes, or of `text_limit` if that is less. */
snug_status chat_memory_borrow_for_text(ChatMemory *memory, uint64_t text, snug_error *error);
/* The memory that the present loan leaves for rendering and tokenizing one prompt. */
uint64_t chat_memory_working_bytes(const ChatMemory *memory);

/* These two are the LineInputHooks, for the ChatMemory `user`. */
bool chat_memory_borrow_for_input(void *user, uint64_t bytes);
void chat_memory_tend(void *user);

#endif
