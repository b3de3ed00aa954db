#include "chat/parser/harmony.h"

#include <string.h>

#include "base/size.h"

#define MAX_LOOSE_BYTES 160
/* A word such as "final" is plain text if more than this many unrecognised bytes precede it. */
#define MAX_NOISE_BYTES 8

static bool ends_with(const HeaderReader *header, const char *word) {
    const size_t length = strlen(word);
    return memcmp(header->tail + HEADER_TAIL_BYTES - length, word, length) == 0;
}

static bool ends_with_word(const HeaderReader *header, const char *word) {
    return ends_with(header, word) && header->loose <= strlen(word) + MAX_NOISE_BYTES;
}

static bool is_in_recipient(const HeaderReader *header) {
    return header->recipient >= TO_UNDECIDED && header->recipient <= TO_FUNCTION;
}

static bool bars_calls(const ReplyRules *rules) {
    return rules->tools.count > 0 && !rules->allows_calls;
}

/* When tools are offered, the recipient is constrained to "assistant" or to one of their names. */
static bool take_recipient(HeaderReader *header, const ReplyRules *rules, uint8_t byte) {
    if (header->recipient == TO_UNDECIDED) {
        header->recipient = byte == 'a' ? TO_ASSISTANT : TO_FUNCTION;
    }
    const char *word = header->recipient == TO_ASSISTANT ? "assistant" : "functions.";
    if (header->spelled < strlen(word)) {
        const bool fits = byte == (uint8_t)word[header->spelled++];
        if (header->recipient == TO_ASSISTANT && word[header->spelled] == '\0') {
            header->recipient = TO_USER;
        }
        return fits;
    }
    if (tool_name_push(&header->tool, rules, byte)) {
        return true;
    }
    header->recipient = TO_TOOL;
    return tool_name_is_whole(&header->tool, rules) && (is_blank(byte) || byte == '<');
}

static bool take_word(HeaderReader *header, const ReplyRules *rules) {
    static const char *const channels[] = {[CHANNEL_ANALYSIS] = "analysis",
                                           [CHANNEL_COMMENTARY] = "commentary",
                                           [CHANNEL_FINAL] = "final"};
    for (size_t i = CHANNEL_ANALYSIS; i < COUNT_OF(channels); i++) {
        /* After <|start|>, the channel's name may stand where the role should. */
        if (header->has_words && header->channel <= CHANNEL_UNKNOWN &&
            ends_with_word(header, channels[i])) {
            header->channel = i;
            return true;
        }
    }
    if (ends_with(header, "<|channel|>")) {
        header->channel = CHANNEL_UNKNOWN;
        return true;
    }
    if (header->recipient != TO_TOOL && ends_with_word(header, "to=")) {
        header->recipient = rules->tools.count > 0 ? TO_UNDECIDED : TO_UNKNOWN;
        header->spelled = 0;
        return true;
    }
    if (header->has_words && header->loose == strlen("assistant") &&
        ends_with(header, "assistant")) {
        header->recipient = header->recipient == TO_UNKNOWN ? TO_USER : header->recipient;
        return true;
    }
    return ends_with(header, "<|start|>") || ends_with(header, "<|constrain|>");
}

HeaderEvent header_push(HeaderReader *header, const ReplyRules *rules, uint8_t byte) {
    memmove(header->tail, header->tail + 1, HEADER_TAIL_BYTES - 1);
    header->tail[HEADER_TAIL_BYTES - 1] = (char)byte;
    if (is_in_recipient(header)) {
        return take_recipient(header, rules, byte) ? HEADER_WORD : HEADER_REFUSED;
    }
    header->loose++;
    if (bars_calls(rules) &&
        (ends_with_word(header, "to=") || (header->loose == 3 && ends_with(header, " to")))) {
        return HEADER_REFUSED;
    }
    if (ends_with(header, "<|message|>")) {
        return HEADER_COMPLETE;
    }
    if (ends_with(header, "<|end|>")) {
        return HEADER_ABANDONED;
    }
    if (take_word(header, rules)) {
        header->has_words = true;
        header->loose = 0;
        return HEADER_WORD;
    }
    const bool starts_arguments = header->recipient == TO_TOOL && byte == '{';
    return starts_arguments || header->loose > MAX_LOOSE_BYTES ? HEADER_OVERRUN : HEADER_LOOSE;
}

FreeRun header_free_run(const HeaderReader *header, const ReplyRules *rules) {
    const FreeRun run = {MAX_LOOSE_BYTES - header->loose, ALL_CLASSES & ~PUNCTUATION_CLASS};
    return is_in_recipient(header) || bars_calls(rules) ? (FreeRun){0} : run;
}

ReplyPhase header_phase(const HeaderReader *header, bool is_loose) {
    if (header_starts_call(header)) {
        return PHASE_ARGUMENTS;
    }
    if (header->channel == CHANNEL_FINAL) {
        return PHASE_ANSWER;
    }
    const bool is_private = header->channel == CHANNEL_ANALYSIS ||
                            header->recipient == TO_UNKNOWN ||
                            (is_loose && header->channel != CHANNEL_ABSENT);
    return is_private ? PHASE_REASONING : PHASE_CONTENT;
}

bool header_may_be_cut(const HeaderReader *header) {
    const size_t count = size_min(header->loose, HEADER_TAIL_BYTES);
    const bool has_bracket = memchr(header->tail + HEADER_TAIL_BYTES - count, '<', count) != NULL;
    return has_bracket || header->recipient != TO_USER ||
           (header->has_words && header->loose <= strlen("commentary"));
}
