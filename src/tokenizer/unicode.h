/* Character classes and normalisation that match Hugging Face's `tokenizers`, whose components each
 * use a different version of Unicode. */
#ifndef SNUG_TOKENIZER_UNICODE_H
#define SNUG_TOKENIZER_UNICODE_H

#include "base/buffer.h"
#include "base/utf8.h"

/* U+2581, which SentencePiece writes for a space. */
#define SPACE_MARK "\xe2\x96\x81"

bool unicode_is_space(int32_t code);
bool unicode_is_word(int32_t code);
bool unicode_is_digit(int32_t code);
bool unicode_is_punctuation(int32_t code);

/* For a character that PCRE2 would misclassify, returns another of the right category and the same
 * UTF-8 length. Otherwise returns 0. */
int32_t unicode_stand_in(int32_t code);

/* These count the bytes at the start or the end of valid UTF-8 that `is_member` accepts. */
size_t unicode_leading(TextView text, bool (*is_member)(int32_t code));
size_t unicode_trailing(TextView text, bool (*is_member)(int32_t code));

/* GPT-2's byte alphabet spells each byte as a printable character below BYTE_ALPHABET_END.
 * byte_alphabet_decode returns a character's byte, or -1 if it is not in the alphabet. */
#define BYTE_ALPHABET_END 0x144
int byte_alphabet_decode(int32_t code);

enum { NORMAL_FORM_COMPOSED = 1, NORMAL_FORM_COMPATIBLE = 2 };

/* These append to `out`, and return false if memory runs out. Only unicode_repair accepts invalid
 * UTF-8, whose broken bytes it turns into U+FFFD. */
bool unicode_repair(TextView text, Buffer *out);
bool unicode_lowercase(TextView text, Buffer *out);
bool unicode_normalize(TextView text, unsigned form, Buffer *out);
bool byte_alphabet_spell(TextView text, Buffer *out);

#endif
