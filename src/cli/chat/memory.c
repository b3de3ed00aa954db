#include "cli/chat/memory.h"

#include "base/size.h"
#include "cli/chat/transcript.h"
#include "cli/terminal/line_input.h"

enum {
    TEXT_BYTES_PER_TOKEN = 16,       /* a few times more than ordinary text takes */
    TEXT_BYTES_PER_OPENING_BYTE = 3, /* sizes the text limit for tokenizing the first prompt */
    /* The floor includes the loan for at most this much text, which ordinarily has 131,072 tokens.
     * A longer conversation needs a few megabytes more than the floor. */
    MOST_ASSURED_TEXT_BYTES = 512 << 10,
    MIN_WORKING_BYTES = 2 << 20,
    WORKING_BYTES_PER_TEXT_BYTE = 12,
    REQUEST_COPIES = 2, /* the request's buffer doubles as it grows */
    PROMPT_BYTES_PER_TEXT_BYTE = WORKING_BYTES_PER_TEXT_BYTE + REQUEST_COPIES,
    ANSWER_BYTES = 2 * SPILL_BUFFER_BYTES /* the content and the reasoning */
};

uint64_t chat_text_limit(uint64_t context) {
    return CHAT_SHORT_TEXT_BYTES + context * TEXT_BYTES_PER_TOKEN;
}

static uint64_t loan_for(uint64_t text, uint64_t input_bytes) {
    return size_sub(text, CHAT_SHORT_TEXT_BYTES) * PROMPT_BYTES_PER_TEXT_BYTE + input_bytes;
}

void chat_memory_declare(ChatMemory *memory, uint32_t longest_context, uint64_t opening_bytes,
                         snug_plan_options *options) {
    const uint64_t opening = opening_bytes * TEXT_BYTES_PER_OPENING_BYTE;
    const uint64_t least_context = size_max(options->prompt_tokens, options->context);
    memory->opening_text = size_sub(opening, chat_text_limit(least_context));
    const uint64_t most_text = chat_text_limit(longest_context) + memory->opening_text;
    memory->assured_text = size_min(size_max(MOST_ASSURED_TEXT_BYTES, opening), most_text);
    options->host_bytes = LINE_INPUT_BYTES + TRANSCRIPT_BYTES + ANSWER_BYTES + MIN_WORKING_BYTES +
                          (uint64_t)CHAT_SHORT_TEXT_BYTES * PROMPT_BYTES_PER_TEXT_BYTE;
    options->least_loan_bytes = loan_for(memory->assured_text, memory->assured_text);
    options->most_loan_bytes = loan_for(most_text, most_text);
}

void chat_memory_start(ChatMemory *memory, snug_session *session) {
    const uint32_t context = snug_plan_describe(snug_session_plan(session))->context;
    memory->session = session;
    memory->text_limit = chat_text_limit(context) + memory->opening_text;
    memory->text_room = CHAT_SHORT_TEXT_BYTES;
}

static snug_status borrow(ChatMemory *memory, uint64_t text, uint64_t input_bytes,
                          snug_error *error) {
    const uint64_t loan = loan_for(text, input_bytes);
    if (loan != loan_for(memory->text_room, memory->input_bytes)) {
        TRY(snug_session_borrow(memory->session, loan, error));
    }
    memory->text_room = text;
    memory->input_bytes = input_bytes;
    return SNUG_OK;
}

/* The loan changes in a few large steps, since each one makes the session move weights. */
snug_status chat_memory_borrow_for_text(ChatMemory *memory, uint64_t text, snug_error *error) {
    uint64_t room = text <= CHAT_SHORT_TEXT_BYTES ? CHAT_SHORT_TEXT_BYTES : memory->assured_text;
    while (room < text) {
        room += room / 2;
    }
    const snug_status status =
        borrow(memory, size_min(room, memory->text_limit), memory->input_bytes, error);
    return status != SNUG_NO_FIT
               ? status
               : FAIL(error, status,
                      "the conversation is too long for the memory that there is now. Try again "
                      "later, /clear it, or /save it and /load it with a larger --mem");
}

uint64_t chat_memory_working_bytes(const ChatMemory *memory) {
    return MIN_WORKING_BYTES + memory->text_room * WORKING_BYTES_PER_TEXT_BYTE;
}

bool chat_memory_borrow_for_input(void *user, uint64_t bytes) {
    ChatMemory *memory = user;
    return borrow(memory, memory->text_room, bytes, NULL) == SNUG_OK;
}

void chat_memory_tend(void *user) {
    snug_session_tend(((ChatMemory *)user)->session);
}
