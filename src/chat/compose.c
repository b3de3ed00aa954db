#include "chat/compose.h"

#include "tokenizer/unicode.h"

jinja_input compose_value(uint8_t writer, const value *data) {
    return (jinja_input){*data, writer, NULL};
}

jinja_input compose_text(uint8_t writer, text_view text) {
    const value data = {.kind = VALUE_STRING, .count = (uint32_t)text.length, .string = text.data};
    return compose_value(writer, &data);
}

jinja_input compose_word(const char *text) {
    return compose_text(WRITER_TEMPLATE, text_of(text));
}

jinja_input compose_flag(bool truth) {
    return compose_value(WRITER_TEMPLATE, &(value){.kind = VALUE_BOOL, .boolean = truth});
}

jinja_input compose_tag(composer *work) {
    const char *tag = arena_format(work->memory, SKELETON_TAG "%u#", work->tag_count++);
    work->out_of_memory |= tag == NULL;
    return compose_word(tag != NULL ? tag : "");
}

jinja_input compose_container(composer *work, value_kind kind, size_t capacity) {
    const jinja_input *parts = arena_alloc(work->memory, capacity * sizeof *parts);
    work->out_of_memory |= parts == NULL;
    return (jinja_input){{.kind = kind}, WRITER_FOREIGN, parts};
}

void compose_add(jinja_input *container, const char *key, jinja_input item) {
    if (container->parts != NULL) {
        item.data.key = key;
        ((jinja_input *)container->parts)[container->data.count++] = item;
    }
}

jinja_input compose_single(composer *work, const char *key, jinja_input item) {
    jinja_input made = compose_container(work, key != NULL ? VALUE_OBJECT : VALUE_ARRAY, 1);
    compose_add(&made, key, item);
    return made;
}

/* A text's capacity is the power of two that holds its pieces. */
void compose_append(composer *work, jinja_input *text, jinja_input piece) {
    if (work->out_of_memory) {
        return;
    }
    if (text->data.count == 0 && piece.data.kind == VALUE_STRING) {
        *text = piece;
        return;
    }
    const jinja_input old = *text;
    const uint32_t count = old.parts != NULL ? old.data.count : old.data.count > 0;
    if ((count & (count - 1)) == 0) {
        *text = compose_container(work, VALUE_STRING, size_max(2 * (uint64_t)count, 1));
        for (uint32_t i = 0; i < count; i++) {
            compose_add(text, NULL, old.parts != NULL ? old.parts[i] : old);
        }
    }
    compose_add(text, NULL, piece);
}

jinja_input compose_json(composer *work, jinja_input data) {
    jinja_input text = compose_word("");
    compose_append(work, &text, data);
    return text;
}

void compose_paragraph(composer *work, jinja_input *text, jinja_input more) {
    if (more.data.count > 0) {
        compose_append(work, text, compose_word(text->data.count > 0 ? "\n\n" : ""));
        compose_append(work, text, more);
    }
}

bool compose_flatten(const jinja_input *text, buffer *bytes) {
    if (text->parts == NULL) {
        return unicode_repair(value_text(&text->data), bytes);
    }
    bool fits = true;
    for (uint32_t i = 0; fits && i < text->data.count; i++) {
        fits = compose_flatten(&text->parts[i], bytes);
    }
    return fits;
}
