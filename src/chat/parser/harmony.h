/* Reads a message header of gpt-oss's Harmony format by looking for known words, since the model
 * often repeats, omits or adds words. The bytes since the last known word are called loose. */
#ifndef SNUG_CHAT_PARSER_HARMONY_H
#define SNUG_CHAT_PARSER_HARMONY_H

#include "chat/parser/rules.h"

#define HEADER_TAIL_BYTES 13

typedef enum HeaderChannel {
    CHANNEL_ABSENT,
    CHANNEL_UNKNOWN,
    CHANNEL_ANALYSIS,
    CHANNEL_COMMENTARY,
    CHANNEL_FINAL
} HeaderChannel;

typedef enum HeaderRecipient {
    TO_USER,
    TO_UNDECIDED, /* just after "to=", before the recipient's first byte */
    TO_ASSISTANT,
    TO_FUNCTION, /* inside a function's name */
    TO_TOOL,
    TO_UNKNOWN /* a recipient is named, but the request offers no tools */
} HeaderRecipient;

/* The state of reading one header. Start one zeroed. */
typedef struct HeaderReader {
    ToolName tool;
    char tail[HEADER_TAIL_BYTES]; /* the latest bytes */
    uint8_t loose;                /* the number of bytes since the last known word */
    uint8_t spelled;              /* bytes of "assistant" or "functions." matched after "to=" */
    uint8_t channel, recipient;
    bool has_words;
} HeaderReader;

typedef enum HeaderEvent {
    HEADER_REFUSED,
    HEADER_LOOSE,     /* the byte is not part of a known word so far */
    HEADER_WORD,      /* the byte ends a known word, or is in a recipient; drop held bytes */
    HEADER_COMPLETE,  /* the byte completes <|message|> */
    HEADER_ABANDONED, /* the byte completes <|end|> */
    HEADER_OVERRUN    /* <|message|> is missing: the bytes since the last known word are the body */
} HeaderEvent;

HeaderEvent header_push(HeaderReader *header, const ReplyRules *rules, uint8_t byte);
FreeRun header_free_run(const HeaderReader *header, const ReplyRules *rules);
/* The phase that the message's body belongs to. `is_loose` means that the body is the bytes since
 * the header's last known word, which are content only if the channel is final or absent. */
ReplyPhase header_phase(const HeaderReader *header, bool is_loose);

/* Whether the bytes since the last known word may be a header word that was cut short. */
bool header_may_be_cut(const HeaderReader *header);

static inline bool header_starts_call(const HeaderReader *header) {
    return header->recipient == TO_FUNCTION || header->recipient == TO_TOOL;
}

#endif
