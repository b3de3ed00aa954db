/* A template's strings. Each byte carries a mark, a number that tells who wrote that byte. */
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <utf8proc.h>

#include "jinja/value/datum.h"
#include "tokenizer/unicode.h"

Datum str_borrow(TextView text, uint8_t mark) {
    return (Datum){
        .kind = DATUM_STRING, .mark = mark, .length = (uint32_t)text.length, .bytes = text.data};
}

Datum str_of(const char *text) {
    return str_borrow(text_of(text), 0);
}

bool str_is(Datum item, const char *text) {
    return item.kind == DATUM_STRING && text_equals(str_view(item), text_of(text));
}

Datum str_slice(Datum string, size_t start, size_t end) {
    if (string.owner != NULL) {
        string.start += start;
    } else {
        string.bytes += start;
    }
    string.length = (uint32_t)(end - start);
    return string;
}

static bool has_mixed_marks(Datum string) {
    return string.owner != NULL && string.owner->marks.size > 0;
}

uint8_t str_mark_at(Datum string, size_t offset) {
    if (has_mixed_marks(string)) {
        return ((const uint8_t *)string.owner->marks.data)[string.start + offset];
    }
    return string.owner != NULL ? string.owner->mark : string.mark;
}

Utf8Char str_char_at(Datum string, size_t offset) {
    return utf8_read(str_view(string).data + offset, string.length - offset);
}

void str_copy_marks(Datum string, uint8_t *marks) {
    if (has_mixed_marks(string)) {
        memcpy(marks, (const uint8_t *)string.owner->marks.data + string.start, string.length);
    } else {
        memset(marks, str_mark_at(string, 0), string.length);
    }
}

/* `more` may be a slice of `owner`, whose buffers may move, so it is read after they have grown. */
static void append_to_cell(Renderer *renderer, Cell *owner, Datum more) {
    if (more.length == 0) {
        return;
    }
    render_spend_bytes(renderer, more.length);
    const size_t size = owner->contents.size;
    if (size == 0) {
        owner->mark = str_mark_at(more, 0);
    }
    if (owner->marks.size > 0) {
        str_copy_marks(more, heap_extend(renderer, &owner->marks, more.length));
    } else if (has_mixed_marks(more) || str_mark_at(more, 0) != owner->mark) {
        uint8_t *marks = heap_extend(renderer, &owner->marks, size + more.length);
        memset(marks, owner->mark, size);
        str_copy_marks(more, marks + size);
    }
    char *added = heap_extend(renderer, &owner->contents, more.length);
    memcpy(added, str_view(more).data, more.length);
}

static void check_length(Renderer *renderer, uint64_t bytes) {
    if (bytes > JINJA_MAX_TEXT_BYTES) {
        render_exceed(renderer, "%s of text", size_format(JINJA_MAX_TEXT_BYTES).text);
    }
}

void str_append(Renderer *renderer, Datum *string, Datum more) {
    check_length(renderer, (uint64_t)string->length + more.length);
    if (string->owner == NULL || string->start + string->length != string->owner->contents.size) {
        Cell *owner = heap_new(renderer);
        owner->is_text = true;
        append_to_cell(renderer, owner, *string);
        string->owner = owner;
        string->start = 0;
    }
    append_to_cell(renderer, string->owner, more);
    string->length += more.length;
}

void str_append_text(Renderer *renderer, Datum *string, const char *text) {
    str_append(renderer, string, str_of(text));
}

void str_append_char(Renderer *renderer, Datum *string, int32_t code, uint8_t mark) {
    char bytes[4];
    str_append(renderer, string, str_borrow((TextView){bytes, utf8_write(code, bytes)}, mark));
}

void str_append_times(Renderer *renderer, Datum *string, Datum more, int64_t times) {
    if (more.length == 0 || times <= 0) {
        return;
    }
    const uint64_t bytes = size_mul(more.length, (uint64_t)times);
    check_length(renderer, bytes);
    const size_t start = string->length;
    str_append(renderer, string, more);
    for (size_t done = more.length; done < bytes; done = string->length - start) {
        str_append(renderer, string,
                   str_slice(*string, start, start + size_min(done, bytes - done)));
    }
}

void str_append_format(Renderer *renderer, Datum *string, uint8_t mark, const char *format, ...) {
    char text[401];
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    render_spend(renderer, 4);
    str_append(renderer, string, str_borrow(text_of(text), mark));
}

size_t str_char_offset(Renderer *renderer, Datum string, uint64_t index) {
    const TextView text = str_view(string);
    size_t at = 0;
    for (; at < text.length; at++) {
        if (!utf8_continues(text.data[at]) && index-- == 0) {
            break;
        }
    }
    render_spend_bytes(renderer, at);
    return at;
}

int64_t str_find(Renderer *renderer, Datum string, Datum part, size_t from) {
    const TextView text = str_view(string);
    const char *found =
        memmem(text.data + from, text.length - from, str_view(part).data, part.length);
    const size_t end = found != NULL ? (size_t)(found - text.data) + part.length : text.length;
    render_spend_bytes(renderer, end - from);
    return found != NULL ? found - text.data : -1;
}

int64_t str_find_last(Renderer *renderer, Datum string, Datum part) {
    const TextView text = str_view(string), needle = str_view(part);
    int64_t at = (int64_t)text.length - (int64_t)needle.length;
    for (; at >= 0 && needle.length > 0; at--) {
        if (text.data[at] == needle.data[0]) {
            render_spend_bytes(renderer, needle.length);
            if (memcmp(text.data + at, needle.data, needle.length) == 0) {
                break;
            }
        }
    }
    at = at < 0 ? -1 : at;
    render_spend_bytes(renderer, (uint64_t)((int64_t)text.length - at));
    return at;
}

bool char_is_space(int32_t code) {
    return (code >= 0x1c && code <= 0x1f) || unicode_is_space(code);
}

bool char_is_printable(int32_t code) {
    const utf8proc_category_t category = utf8proc_category(code);
    return code == ' ' || (category != UTF8PROC_CATEGORY_CN && category < UTF8PROC_CATEGORY_ZS);
}
