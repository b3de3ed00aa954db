/* Reads the inside of a JSON string a byte at a time. Only valid UTF-8, valid escapes and whole
 * surrogate pairs pass. */
#ifndef SNUG_GRAMMAR_JSON_STRING_H
#define SNUG_GRAMMAR_JSON_STRING_H

#include "grammar/grammar.h"

/* The state inside one string. Start one zeroed. */
typedef struct StringReader {
    uint32_t bits, base; /* `base` is the lowest code point that the character may have */
    uint8_t stage, left;
} StringReader;

typedef enum StringEvent { STRING_BROKEN, STRING_PART, STRING_CHARACTER, STRING_END } StringEvent;

/* The code points that the current character may turn out to be. `low` > `high` is empty. */
typedef struct CharacterChoice {
    CodeRange ranges[2];
} CharacterChoice;

StringEvent string_reader_push(StringReader *reader, uint8_t byte, CharacterChoice *choice);

static inline bool string_reader_is_idle(const StringReader *reader) {
    return reader->stage == 0;
}

#endif
