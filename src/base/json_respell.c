#include "base/json_respell.h"

#include <string.h>

#define ESCAPE_BYTES (JSON_PAIR_BYTES / 2)

typedef enum Surrogate { NO_SURROGATE, HIGH_SURROGATE, LOW_SURROGATE } Surrogate;

static bool is_one_of(uint8_t byte, const char *choices) {
    return byte != '\0' && strchr(choices, byte) != NULL;
}

static Surrogate surrogate_at(const uint8_t *text, size_t left) {
    static const char digits[] = "0123456789abcdefABCDEF";
    if (left < ESCAPE_BYTES || memcmp(text, "\\u", 2) != 0 || !is_one_of(text[2], "dD") ||
        !is_one_of(text[4], digits) || !is_one_of(text[5], digits)) {
        return NO_SURROGATE;
    }
    return is_one_of(text[3], "89abAB")     ? HIGH_SURROGATE
           : is_one_of(text[3], "cdefCDEF") ? LOW_SURROGATE
                                            : NO_SURROGATE;
}

/* Returns how many bytes from the backslash on are done. */
static size_t respell_escape(JsonRespelling *at, uint8_t *text, size_t left) {
    static const uint8_t replacement[ESCAPE_BYTES] = {'\\', 'u', 'F', 'F', 'F', 'D'};
    const Surrogate first = surrogate_at(text, left);
    if (first == NO_SURROGATE) {
        at->escaped = true;
        return 1;
    }
    if (first == HIGH_SURROGATE &&
        surrogate_at(text + ESCAPE_BYTES, left - ESCAPE_BYTES) == LOW_SURROGATE) {
        return JSON_PAIR_BYTES;
    }
    memcpy(text, replacement, sizeof replacement);
    return ESCAPE_BYTES;
}

static void respell_outside_strings(JsonRespelling *at, uint8_t *byte) {
    if (at->expected != NULL && *at->expected != '\0') {
        *byte = (char)*byte == *at->expected++ ? *at->replacement : '?';
        at->replacement++;
    } else if (*byte == 'N' || *byte == 'I') {
        at->expected = *byte == 'N' ? "aN" : "nfinity";
        at->replacement = *byte == 'N' ? "E0" : "e999999";
        *byte = '1';
    } else {
        at->in_string = *byte == '"';
        *byte = *byte == 'E' ? 'e' : *byte;
    }
}

size_t json_respell(JsonRespelling *at, uint8_t *piece, size_t length, bool is_last) {
    size_t done = 0;
    while (done < length) {
        if (!at->in_string) {
            respell_outside_strings(at, &piece[done++]);
        } else if (at->escaped || piece[done] != '\\') {
            at->in_string = at->escaped || piece[done] != '"';
            at->escaped = false;
            done++;
        } else if (is_last || length - done >= JSON_PAIR_BYTES) {
            done += respell_escape(at, piece + done, length - done);
        } else {
            break;
        }
    }
    return done;
}
