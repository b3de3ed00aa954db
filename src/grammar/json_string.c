#include "grammar/json_string.h"

#include "base/size.h"

#include <string.h>

#define HIGH_SURROGATES ((CodeRange){0xd800, 0xdbff})
#define LOW_SURROGATES ((CodeRange){0xdc00, 0xdfff})
#define NO_CODES ((CodeRange){1, 0})
#define FIRST_ASTRAL 0x10000
#define SURROGATE_BITS 10

enum { IDLE, IN_UTF8, AFTER_BACKSLASH, IN_HEX, BEFORE_SECOND, BEFORE_SECOND_U, IN_SECOND_HEX };

static CodeRange overlap(CodeRange a, CodeRange b) {
    return (CodeRange){size_max(a.low, b.low), size_min(a.high, b.high)};
}

static bool is_empty(CodeRange range) {
    return range.low > range.high;
}

static CodeRange completions(uint32_t bits, unsigned missing_bits) {
    return (CodeRange){bits << missing_bits, ((bits + 1) << missing_bits) - 1};
}

/* Trims surrogates from the top of a range. Any inside may stay, as only its ends are encoded. */
static CodeRange without_surrogates(CodeRange range) {
    if (range.high >= HIGH_SURROGATES.low && range.high <= LOW_SURROGATES.high) {
        range.high = HIGH_SURROGATES.low - 1;
    }
    return range;
}

static StringEvent conclude(StringReader *reader, CharacterChoice *choice, CodeRange codes) {
    choice->ranges[0] = codes;
    if (is_empty(codes) && is_empty(choice->ranges[1])) {
        return STRING_BROKEN;
    }
    if (reader->left > 0) {
        return STRING_PART;
    }
    reader->stage = IDLE;
    return STRING_CHARACTER;
}

static StringEvent conclude_utf8(StringReader *reader, CharacterChoice *choice) {
    const CodeRange codes = overlap(completions(reader->bits, 6 * reader->left),
                                    (CodeRange){reader->base, LAST_CODE_POINT});
    return conclude(reader, choice, without_surrogates(codes));
}

static StringEvent start_character(StringReader *reader, uint8_t byte, CharacterChoice *choice) {
    static const uint32_t least[] = {0, 0x80, 0x800, FIRST_ASTRAL};
    if (byte == '"') {
        return STRING_END;
    }
    if (byte < ' ' || (byte >= 0x80 && byte < 0xc0) || byte >= 0xf8) {
        return STRING_BROKEN;
    }
    if (byte == '\\') {
        *reader = (StringReader){.stage = AFTER_BACKSLASH, .left = 4};
        return conclude(reader, choice, (CodeRange){0, LAST_CODE_POINT});
    }
    const uint8_t left = (byte >= 0xc0) + (byte >= 0xe0) + (byte >= 0xf0);
    *reader = (StringReader){left == 0 ? byte : byte & (0x3f >> left), least[left], IN_UTF8, left};
    return conclude_utf8(reader, choice);
}

static StringEvent conclude_first_unit(StringReader *reader, CharacterChoice *choice) {
    const CodeRange units = completions(reader->bits, 4 * reader->left);
    const CodeRange highs = overlap(units, HIGH_SURROGATES);
    if (!is_empty(highs)) {
        choice->ranges[1] = (CodeRange){
            FIRST_ASTRAL + ((highs.low - HIGH_SURROGATES.low) << SURROGATE_BITS),
            FIRST_ASTRAL + ((highs.high - HIGH_SURROGATES.low + 1) << SURROGATE_BITS) - 1};
        if (reader->left == 0) {
            *reader = (StringReader){0, choice->ranges[1].low, BEFORE_SECOND, 4};
        }
    }
    return conclude(reader, choice, without_surrogates(units));
}

static StringEvent conclude_second_unit(StringReader *reader, CharacterChoice *choice) {
    const CodeRange lows = overlap(completions(reader->bits, 4 * reader->left), LOW_SURROGATES);
    const uint32_t shift = reader->base - LOW_SURROGATES.low;
    return conclude(reader, choice,
                    is_empty(lows) ? NO_CODES : (CodeRange){lows.low + shift, lows.high + shift});
}

static StringEvent push_escape(StringReader *reader, uint8_t byte, CharacterChoice *choice) {
    static const char letters[] = "\"\\/bfnrt", meanings[] = "\"\\/\b\f\n\r\t";
    if (byte == 'u') {
        reader->stage = IN_HEX;
        return conclude_first_unit(reader, choice);
    }
    const char *letter = memchr(letters, byte, sizeof letters - 1);
    const uint32_t code = letter != NULL ? (uint8_t)meanings[letter - letters] : 0;
    reader->left = 0;
    return conclude(reader, choice, letter != NULL ? (CodeRange){code, code} : NO_CODES);
}

static StringEvent push_hex(StringReader *reader, uint8_t byte, CharacterChoice *choice) {
    const uint8_t small = byte | 0x20;
    const bool is_digit = byte >= '0' && byte <= '9';
    if (!is_digit && (small < 'a' || small > 'f')) {
        return STRING_BROKEN;
    }
    reader->bits = reader->bits * 16 + (is_digit ? byte - '0' : small - 'a' + 10);
    reader->left--;
    return reader->stage == IN_HEX ? conclude_first_unit(reader, choice)
                                   : conclude_second_unit(reader, choice);
}

StringEvent string_reader_push(StringReader *reader, uint8_t byte, CharacterChoice *choice) {
    choice->ranges[1] = NO_CODES;
    switch (reader->stage) {
    case IDLE:
        return start_character(reader, byte, choice);
    case IN_UTF8:
        reader->bits = reader->bits << 6 | (byte & 0x3f);
        reader->left--;
        return (byte & 0xc0) == 0x80 ? conclude_utf8(reader, choice) : STRING_BROKEN;
    case AFTER_BACKSLASH:
        return push_escape(reader, byte, choice);
    case BEFORE_SECOND:
    case BEFORE_SECOND_U:
        return byte == (reader->stage++ == BEFORE_SECOND ? '\\' : 'u')
                   ? conclude_second_unit(reader, choice)
                   : STRING_BROKEN;
    default:
        return push_hex(reader, byte, choice);
    }
}
