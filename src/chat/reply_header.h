/* Reads the header of a Harmony message by the words in it. gpt-oss often doubles them, leaves some
 * out, or puts other text between them. */
#ifndef SNUG_CHAT_REPLY_HEADER_H
#define SNUG_CHAT_REPLY_HEADER_H

#include "chat/reply_rules.h"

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
    TO_UNDECIDED, /* after to= */
    TO_ASSISTANT,
    TO_FUNCTION, /* whose name is not whole yet */
    TO_TOOL,
    TO_STRANGER /* nothing that the request offers */
} HeaderRecipient;

/* Start one zeroed. */
typedef struct HeaderReader {
    ToolName tool;
    char tail[HEADER_TAIL_BYTES]; /* the latest bytes */
    uint8_t loose;                /* bytes since the last word that was known */
    uint8_t spelled;              /* bytes of the recipient */
    uint8_t channel, recipient;
    bool has_words;
} HeaderReader;

typedef enum HeaderEvent {
    HEADER_REFUSED,
    HEADER_LOOSE, /* the byte is, so far, of no known word */
    HEADER_WORD,  /* it is of one, and so are the loose bytes before it, or else they are noise */
    HEADER_COMPLETE,  /* it ends <|message|> */
    HEADER_ABANDONED, /* it ends <|end|> */
    HEADER_OVERRUN    /* the loose bytes and this one are the message, which had no <|message|> */
} HeaderEvent;

HeaderEvent header_push(HeaderReader *header, const ReplyRules *rules, uint8_t byte);
FreeRun header_free_run(const HeaderReader *header, const ReplyRules *rules);
/* Where the message belongs. Loose bytes are content only if the header surely says so. */
ReplyPhase header_phase(const HeaderReader *header, bool is_loose);

/* Whether the loose bytes may be the start of one of its words. */
bool header_may_be_cut(const HeaderReader *header);

static inline bool header_starts_call(const HeaderReader *header) {
    return header->recipient == TO_FUNCTION || header->recipient == TO_TOOL;
}

#endif
