#include "grammar/regex.h"

#include "base/size.h"

#include <string.h>
#include <utf8proc.h>

#define MAX_GROUP_DEPTH 32
#define MAX_SOURCE_BYTES 8192
#define MAX_RANGES 16384
#define LAST_DIGIT 0x1ffff

typedef struct RegexParser {
    RegexProgram *program;
    const char *at, *end;
    uint32_t depth;
    bool is_negative; /* inside a negative lookahead */
    snug_status status;
    const char *reason;
} RegexParser;

static void give_up(RegexParser *parser, snug_status status, const char *reason) {
    if (parser->status == SNUG_OK) {
        parser->status = status;
        parser->reason = reason;
    }
    parser->at = parser->end;
}

static void refuse(RegexParser *parser, const char *reason) {
    give_up(parser, SNUG_BAD_USAGE, reason);
}

static bool take(RegexParser *parser, const char *text) {
    const bool found =
        text_starts_with((TextView){parser->at, parser->end - parser->at}, text_of(text));
    parser->at += found ? strlen(text) : 0;
    return found;
}

static bool next_is_one_of(const RegexParser *parser, const char *bytes) {
    return parser->at < parser->end && *parser->at != '\0' && strchr(bytes, *parser->at) != NULL;
}

static uint32_t op_count(const RegexParser *parser) {
    return parser->program->ops.size / sizeof(RegexOp);
}

static uint32_t range_count(const RegexParser *parser) {
    return parser->program->ranges.size / sizeof(CodeRange);
}

static RegexOp *op_at(const RegexParser *parser, uint32_t index) {
    return (RegexOp *)parser->program->ops.data + index;
}

static void insert(RegexParser *parser, uint32_t index, RegexOp op) {
    const uint32_t count = op_count(parser);
    if (parser->status != SNUG_OK || count >= REGEX_MAX_OPS) {
        refuse(parser, "it repeats too much");
    } else if (buffer_extend(&parser->program->ops, sizeof op) == NULL) {
        give_up(parser, SNUG_NO_FIT, NULL);
    } else {
        op.condition = parser->program->condition_count - 1;
        memmove(op_at(parser, index + 1), op_at(parser, index), (count - index) * sizeof op);
        *op_at(parser, index) = op;
    }
}

static void emit(RegexParser *parser, RegexCode code, int32_t jump) {
    insert(parser, op_count(parser), (RegexOp){.code = code, .jump = jump});
}

/* Emits an op whose ranges are all those added since index `first`. */
static void emit_set(RegexParser *parser, RegexCode code, uint32_t first) {
    insert(parser, op_count(parser),
           (RegexOp){.code = code, .ranges = {first, range_count(parser) - first}});
}

static void add_range(RegexParser *parser, CodeRange range) {
    if (range_count(parser) >= MAX_RANGES) {
        refuse(parser, "it has too many character classes");
    } else if (!buffer_append(&parser->program->ranges, &range, sizeof range)) {
        give_up(parser, SNUG_NO_FIT, NULL);
    }
}

static size_t list_digits(CodeRange *out, size_t room, uint32_t last) {
    size_t count = 0;
    for (uint32_t code = '0'; code <= last && count < room; code += 5) {
        if (utf8proc_category((int32_t)code) == UTF8PROC_CATEGORY_ND) {
            out[count] = (CodeRange){code, code};
            while (utf8proc_category((int32_t)out[count].low - 1) == UTF8PROC_CATEGORY_ND) {
                out[count].low--;
            }
            while (utf8proc_category((int32_t)out[count].high + 1) == UTF8PROC_CATEGORY_ND) {
                out[count].high++;
            }
            code = out[count++].high;
        }
    }
    return count;
}

/* Adds \d, \w, \s or their negations. A class whose characters are forbidden, as in \D or [^\d],
 * takes a wide Unicode meaning. Otherwise it takes its ASCII meaning. */
static void add_named_class(RegexParser *parser, char letter, bool is_ruled_out) {
    static const CodeRange word[] = {
        {'0', '9'}, {'A', 'Z'}, {'_', '_'}, {'a', 'z'}, {0x80, LAST_CODE_POINT}};
    static const CodeRange space[] = {{'\t', '\r'}, {' ', ' '}};
    static const CodeRange any_space[] = {{'\t', '\r'},     {0x1c, ' '},      {0x85, 0x85},
                                          {0xa0, 0xa0},     {0x1680, 0x1680}, {0x2000, 0x200a},
                                          {0x2028, 0x2029}, {0x202f, 0x202f}, {0x205f, 0x205f},
                                          {0x3000, 0x3000}, {0xfeff, 0xfeff}};
    const bool is_capital = letter < 'a', is_wide = is_capital != is_ruled_out;
    CodeRange digits[128];
    const CodeRange *ranges = word;
    size_t count = COUNT_OF(word) - !is_wide;
    if (letter == 'd' || letter == 'D') {
        ranges = digits;
        count = list_digits(digits, COUNT_OF(digits), is_wide ? LAST_DIGIT : '9');
    } else if (letter == 's' || letter == 'S') {
        ranges = is_wide ? any_space : space;
        count = is_wide ? COUNT_OF(any_space) : COUNT_OF(space);
    }
    uint32_t gap = 0; /* a negated class consists of the gaps around the sorted ranges */
    for (size_t i = 0; i < count; i++) {
        add_range(parser, is_capital ? (CodeRange){gap, ranges[i].low - 1} : ranges[i]);
        gap = ranges[i].high + 1;
    }
    if (is_capital && gap <= LAST_CODE_POINT) {
        add_range(parser, (CodeRange){gap, LAST_CODE_POINT});
    }
}

static uint32_t read_hex(RegexParser *parser, int digits) {
    uint32_t code = 0;
    for (; digits > 0 && next_is_one_of(parser, "0123456789abcdefABCDEF"); digits--, parser->at++) {
        const char digit = *parser->at;
        code = code * 16 + (digit <= '9' ? digit - '0' : (digit | 0x20) - 'a' + 10);
    }
    if (digits > 0) {
        refuse(parser, "it has a broken \\x or \\u escape");
    }
    return code;
}

/* Returns one character's code point, or -1 after an error or after adding a named class. */
static int32_t read_character(RegexParser *parser, bool is_ruled_out) {
    const bool is_escaped = take(parser, "\\");
    const Utf8Char next = parser->at < parser->end ? utf8_read(parser->at, parser->end - parser->at)
                                                   : (Utf8Char){UTF8_CUT_OFF, 0};
    const bool is_class = is_escaped && next_is_one_of(parser, "dDwWsS");
    const bool is_control = is_escaped && next_is_one_of(parser, "tnvfr");
    parser->at += next.length;
    if (next.code < 0) {
        refuse(parser, "it ends too soon or is not UTF-8");
    } else if (is_class) {
        add_named_class(parser, (char)next.code, is_ruled_out);
    } else if (is_control) {
        static const char letters[] = "tnvfr";
        return '\t' + (int32_t)(strchr(letters, next.code) - letters);
    } else if (is_escaped && (next.code == 'x' || next.code == 'u')) {
        return (int32_t)read_hex(parser, next.code == 'x' ? 2 : 4);
    } else if (is_escaped && ((next.code >= '0' && next.code <= '9') ||
                              ((next.code | 0x20) >= 'a' && (next.code | 0x20) <= 'z'))) {
        refuse(parser, "backreferences and escapes such as \\b and \\p are not supported");
    } else {
        return next.code;
    }
    return -1;
}

static void parse_class(RegexParser *parser) {
    const uint32_t first = range_count(parser);
    const bool is_negated = take(parser, "^"), is_ruled_out = is_negated != parser->is_negative;
    if (next_is_one_of(parser, "]")) {
        refuse(parser, "it has an empty character class");
    }
    while (parser->status == SNUG_OK && !take(parser, "]")) {
        const int32_t low = read_character(parser, is_ruled_out);
        int32_t high = low;
        if (low >= 0 && parser->end - parser->at > 1 && parser->at[1] != ']' && take(parser, "-")) {
            high = read_character(parser, is_ruled_out);
        }
        if (high < low) {
            refuse(parser, "it has a broken range");
        } else if (low >= 0) {
            add_range(parser, (CodeRange){low, high});
        }
    }
    emit_set(parser, is_negated ? REGEX_NOT_IN : REGEX_IN, first);
}

static bool parse_choice(RegexParser *parser);

static void parse_to_parenthesis(RegexParser *parser) {
    if (++parser->depth > MAX_GROUP_DEPTH) {
        refuse(parser, "its groups nest too deeply");
        return;
    }
    (void)parse_choice(parser);
    parser->depth--;
    if (!take(parser, ")")) {
        refuse(parser, "a group is not closed");
    }
}

static void parse_group(RegexParser *parser) {
    if ((take(parser, "?P<") || take(parser, "?<")) && !take(parser, "?")) {
        const char *close = memchr(parser->at, '>', parser->end - parser->at);
        if (close == NULL || next_is_one_of(parser, "=!")) {
            refuse(parser, "lookbehind is not supported");
        } else {
            parser->at = close + 1;
        }
    } else if (!take(parser, "?:") && take(parser, "?")) {
        refuse(parser, "flags are not supported, and lookahead only straight after the first ^");
    }
    parse_to_parenthesis(parser);
}

static void parse_atom(RegexParser *parser) {
    const uint32_t first = range_count(parser);
    if (take(parser, "(")) {
        parse_group(parser);
    } else if (take(parser, "[")) {
        parse_class(parser);
    } else if (take(parser, "^") || take(parser, "\\A")) {
        emit(parser, REGEX_BEGIN, 0);
    } else if (take(parser, "$") || take(parser, "\\Z") || take(parser, "\\z")) {
        if (parser->is_negative) { /* in some validators, $ also matches before a final newline */
            emit(parser, REGEX_FORK, 2);
            add_range(parser, (CodeRange){'\n', '\n'});
            emit_set(parser, REGEX_IN, first);
        }
        emit(parser, REGEX_END, 0);
    } else if (take(parser, ".")) {
        add_range(parser, (CodeRange){'\n', '\n'});
        if (!parser->is_negative) {
            add_range(parser, (CodeRange){'\r', '\r'});
            add_range(parser, (CodeRange){0x2028, 0x2029});
        }
        emit_set(parser, REGEX_NOT_IN, first);
    } else if (next_is_one_of(parser, "*+?")) {
        refuse(parser, "it has a quantifier with nothing to repeat");
    } else {
        const int32_t code = read_character(parser, parser->is_negative);
        if (code >= 0) {
            add_range(parser, (CodeRange){code, code});
        }
        emit_set(parser, REGEX_IN, first);
    }
}

static uint32_t read_count(RegexParser *parser, uint32_t if_absent) {
    uint32_t count = next_is_one_of(parser, "0123456789") ? 0 : if_absent;
    for (; next_is_one_of(parser, "0123456789"); parser->at++) {
        count = size_min(count * 10 + (*parser->at - '0'), REGEX_MAX_OPS);
    }
    return count;
}

static bool read_quantifier(RegexParser *parser, uint32_t *min, uint32_t *max) {
    const char *start = parser->at;
    if (next_is_one_of(parser, "*+?")) {
        *min = *parser->at == '+';
        *max = *parser->at++ == '?' ? 1 : GRAMMAR_ENDLESS;
        return true;
    }
    if (take(parser, "{") && next_is_one_of(parser, "0123456789,")) {
        *min = read_count(parser, 0);
        *max = take(parser, ",") ? read_count(parser, GRAMMAR_ENDLESS) : *min;
        if (take(parser, "}")) {
            return true;
        }
    }
    parser->at = start;
    return false;
}

/* Replaces the ops from `start` on with `min` to `max` repeats of them. */
static void repeat(RegexParser *parser, uint32_t start, uint32_t min, uint32_t max) {
    const int32_t length = (int32_t)(op_count(parser) - start);
    const bool loops = max == GRAMMAR_ENDLESS;
    const uint32_t copies = loops ? min + 1 : max;
    for (uint32_t copy = 0; copy < copies && length > 0 && parser->status == SNUG_OK; copy++) {
        if (copy >= min) {
            emit(parser, REGEX_FORK, loops ? length + 2 : (int32_t)(copies - copy) * (length + 1));
        }
        for (int32_t i = 0; i < length; i++) {
            insert(parser, op_count(parser), *op_at(parser, start + i));
        }
        if (copy >= min && loops) {
            emit(parser, REGEX_JUMP, -length - 1);
        }
    }
    if (length > 0) {
        parser->program->ops.size -= length * sizeof(RegexOp);
        memmove(op_at(parser, start), op_at(parser, start + length),
                (op_count(parser) - start) * sizeof(RegexOp));
    }
}

static void parse_sequence(RegexParser *parser) {
    while (parser->at < parser->end && !next_is_one_of(parser, "|)")) {
        const uint32_t start = op_count(parser);
        uint32_t min, max;
        parse_atom(parser);
        if (read_quantifier(parser, &min, &max)) {
            (void)take(parser, "?");
            if (min > max) {
                refuse(parser, "it has a broken count");
            }
            repeat(parser, start, min, max);
        }
    }
}

/* Returns whether there was more than one alternative. */
static bool parse_choice(RegexParser *parser) {
    uint32_t start = op_count(parser);
    int32_t open_jump = -1; /* heads a chain of jumps, which are patched once the end is known */
    for (parse_sequence(parser); take(parser, "|"); parse_sequence(parser)) {
        insert(parser, start, (RegexOp){.code = REGEX_FORK, .jump = op_count(parser) - start + 2});
        emit(parser, REGEX_JUMP, open_jump);
        start = op_count(parser);
        open_jump = (int32_t)start - 1;
    }
    const bool has_several = open_jump >= 0;
    while (open_jump >= 0 && parser->status == SNUG_OK) {
        const int32_t earlier = op_at(parser, open_jump)->jump;
        op_at(parser, open_jump)->jump = (int32_t)op_count(parser) - open_jump;
        open_jump = earlier;
    }
    return has_several;
}

static void start_condition(RegexParser *parser, bool is_positive) {
    RegexProgram *program = parser->program;
    if (program->condition_count == REGEX_MAX_CONDITIONS) {
        refuse(parser, "it has too many lookaheads");
        return;
    }
    parser->is_negative = !is_positive;
    program->positive |= (uint32_t)is_positive << program->condition_count;
    program->entries[program->condition_count++] = op_count(parser);
}

snug_status regex_add(RegexProgram *program, TextView source, const char **reason) {
    RegexParser parser = {
        .program = program, .at = source.data, .end = source.data + source.length};
    if (source.length > MAX_SOURCE_BYTES) {
        refuse(&parser, "it is longer than 8192 bytes");
    }
    bool looks_ahead = false; /* lookaheads are supported only in a row after a leading ^ */
    while (take(&parser, looks_ahead ? "(?=" : "^(?=") ||
           take(&parser, looks_ahead ? "(?!" : "^(?!")) {
        start_condition(&parser, parser.at[-1] == '=');
        parse_to_parenthesis(&parser);
        emit(&parser, REGEX_MATCH, 0);
        looks_ahead = true;
    }
    start_condition(&parser, true);
    const uint32_t start = op_count(&parser);
    if (parse_choice(&parser) && looks_ahead) {
        refuse(&parser, "a lookahead must apply to all alternatives");
    }
    if (parser.at < parser.end) {
        refuse(&parser, "it closes a group that is not open");
    }
    emit(&parser, REGEX_MATCH, 0);
    if (parser.status == SNUG_OK && !looks_ahead && op_at(&parser, start)->code != REGEX_BEGIN) {
        insert(&parser, start, (RegexOp){.code = REGEX_JUMP, .jump = -2});
        insert(&parser, start, (RegexOp){.code = REGEX_NOT_IN});
        insert(&parser, start, (RegexOp){.code = REGEX_FORK, .jump = 3});
    }
    *reason = parser.reason;
    return parser.status;
}
