/* Text encodings and the JSON writer. */
#include "base/encoding.h"
#include "base/json_writer.h"

#include <math.h>
#include <setjmp.h>
#include <stdarg.h>
#include <string.h>

#include <cmocka.h>

static void encodings_are_told_apart(void **state) {
    (void)state;
    const struct {
        TextView text;
        bool is_whole;
        const char *name;
        size_t mark_bytes;
    } cases[] = {
        {TEXT_LITERAL(""), true, "UTF-8", 0},
        {TEXT_LITERAL("\xef\xbb\xbfx"), false, "UTF-8", 3},
        {TEXT_LITERAL("\xff\xfex\0"), false, "UTF-16LE", 2},
        {TEXT_LITERAL("\xfe\xff"), false, "UTF-16BE", 2},
        {TEXT_LITERAL("\xff\xfe\0\0"), false, "UTF-32LE", 4},
        {TEXT_LITERAL("\0\0\xfe\xff"), false, "UTF-32BE", 4},
        {TEXT_LITERAL("\0x"), false, "UTF-16BE", 0},
        {TEXT_LITERAL("x\0yzyzyz"), false, "UTF-16LE", 0},
        {TEXT_LITERAL("x\0yzyzyz"), true, "UTF-8", 0},
        {TEXT_LITERAL("\x2d\x4ex\0y\0z\0"), true, "UTF-16LE", 0},
        {TEXT_LITERAL("x\0y\0z"), true, "UTF-8", 0},
        {TEXT_LITERAL("\0\0\0\0"), true, "UTF-8", 0},
    };
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) {
        const TextEncoding found = encoding_detect(cases[i].text, cases[i].is_whole);
        assert_string_equal(found.name, cases[i].name);
        assert_int_equal(found.mark_bytes, cases[i].mark_bytes);
    }
}

/* `text` starts with its byte order mark. The output has room for 5 bytes. */
static void check_decode(TextView text, const char *expected, size_t invalid_bytes,
                         bool is_cut_off) {
    const TextEncoding encoding = encoding_detect(text, true);
    char out[6] = "";
    Decoded decoded;
    assert_int_equal(encoding_decode(encoding, text_slice(text, encoding.mark_bytes, text.length),
                                     out, sizeof out - 1, &decoded, NULL),
                     SNUG_OK);
    assert_int_equal(decoded.written, strlen(expected));
    assert_memory_equal(out, expected, decoded.written);
    assert_int_equal(decoded.invalid_bytes, invalid_bytes);
    assert_int_equal(decoded.is_cut_off, is_cut_off);
}

static void decoding_says_why_it_stopped(void **state) {
    (void)state;
    check_decode(TEXT_LITERAL("\xff\xfex\0\x3d\xd8\0\xde"), "x\U0001F600", 0, false);
    check_decode(TEXT_LITERAL("\xff\xfex\0y\0\x3d\xd8\0\xde"), "xy", 0, false);
    check_decode(TEXT_LITERAL("\xff\xfex\0\x3d\xd8"), "x", 2, true);
    check_decode(TEXT_LITERAL("\xff\xfex\0\x3d\xd8y\0"), "x", 2, false);
    check_decode(TEXT_LITERAL("\xfe\xff\xde\0\0x"), "", 2, false);
    check_decode(TEXT_LITERAL("\0\0\xfe\xff\0\0\0x\0\x11\0\0"), "x", 4, false);
    check_decode(TEXT_LITERAL("\0\0\xfe\xff\0\0\0x\0\0\xd8\0"), "x", 4, false);
    check_decode(TEXT_LITERAL("xy\U0001F600"), "xy", 0, false);
    check_decode(TEXT_LITERAL("x\xf0\x9f"), "x", 2, true);
    check_decode(TEXT_LITERAL("x\xf4\x90\x80\x80"), "x", 1, false);
}

static void a_missing_converter_is_an_error(void **state) {
    (void)state;
    char out[8];
    snug_error error;
    assert_int_equal(encoding_decode((TextEncoding){"UNHEARD-OF", 2, 0}, TEXT_LITERAL("x\0"), out,
                                     sizeof out, &(Decoded){0}, &error),
                     SNUG_FAILED);
    assert_non_null(strstr(error.message, "Save the text as UTF-8"));
}

static void collect(void *text, const char *bytes, size_t length) {
    strncat(text, bytes, length);
}

static void values_get_their_commas_and_keys(void **state) {
    (void)state;
    char text[256] = "";
    JsonWriter writer = {.write = collect, .sink = text};
    json_open_object(&writer, NULL);
    json_open_array(&writer, "a\"");
    json_write_integer(&writer, NULL, INT64_MIN);
    json_write_count(&writer, NULL, UINT64_MAX);
    json_write_real(&writer, NULL, 1.0 / 3, 3);
    json_write_real(&writer, NULL, NAN, 3);
    json_open_object(&writer, NULL);
    json_close_object(&writer);
    json_close_array(&writer);
    json_write_bool(&writer, "b", true);
    json_write_string(&writer, "c", NULL);
    json_open_string(&writer, "d");
    json_append_string(&writer, TEXT_LITERAL("x"));
    json_append_string(&writer, TEXT_LITERAL("y"));
    json_close_string(&writer);
    json_close_object(&writer);
    assert_string_equal(text,
                        "{\"a\\\"\":[-9223372036854775808,18446744073709551615,0.333,null,{}],"
                        "\"b\":true,\"c\":null,\"d\":\"xy\"}");
}

static void strings_are_escaped(void **state) {
    (void)state;
    const TextView value = TEXT_LITERAL("\0\x1b\t\n\\/\x7f\u00e9\u2028\xe2\x80");
    char plain[128] = "", strict[128] = "";
    json_write_text(&(JsonWriter){.write = collect, .sink = plain}, NULL, value);
    assert_string_equal(plain, "\"\\u0000\\u001B\\t\\n\\\\/\x7f\u00e9\u2028\\ufffd\\ufffd\"");
    json_write_text(
        &(JsonWriter){collect, strict, .spells_invalid_bytes = true, .escapes_line_breaks = true},
        NULL, value);
    assert_string_equal(strict, "\"\\u0000\\u001B\\t\\n\\\\/\x7f\u00e9\\u2028\\\\xe2\\\\x80\"");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(encodings_are_told_apart), cmocka_unit_test(decoding_says_why_it_stopped),
        cmocka_unit_test(a_missing_converter_is_an_error),
        cmocka_unit_test(values_get_their_commas_and_keys), cmocka_unit_test(strings_are_escaped)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
