#include "chat/prompt/compose.h"

#include "tokenizer/unicode.h"

JinjaInput compose_foreign(const Value *data) {
    return (JinjaInput){*data, WRITER_FOREIGN, NULL};
}

JinjaInput compose_text(uint8_t writer, TextView text) {
    const Value data = {.kind = VALUE_STRING, .count = (uint32_t)text.length, .string = text.data};
    return (JinjaInput){data, writer, NULL};
}

JinjaInput compose_literal(const char *text) {
    return compose_text(WRITER_TEMPLATE, text_of(text));
}

JinjaInput compose_flag(bool truth) {
    return (JinjaInput){{.kind = VALUE_BOOL, .boolean = truth}, WRITER_TEMPLATE, NULL};
}

JinjaInput compose_container(Composer *composer, ValueKind kind, size_t capacity) {
    const JinjaInput *parts = arena_alloc(composer->arena, capacity * sizeof *parts);
    composer->out_of_memory |= parts == NULL;
    return (JinjaInput){{.kind = kind}, WRITER_FOREIGN, parts};
}

void compose_add(JinjaInput *container, const char *key, JinjaInput item) {
    if (container->parts != NULL) {
        item.data.key = key;
        ((JinjaInput *)container->parts)[container->data.count++] = item;
    }
}

JinjaInput compose_single(Composer *composer, const char *key, JinjaInput item) {
    JinjaInput container = compose_container(composer, key != NULL ? VALUE_OBJECT : VALUE_ARRAY, 1);
    compose_add(&container, key, item);
    return container;
}

/* A text's capacity is not stored: it is the least power of two that holds its parts. */
void compose_append(Composer *composer, JinjaInput *text, JinjaInput item) {
    if (composer->out_of_memory) {
        return;
    }
    if (text->data.count == 0 && item.data.kind == VALUE_STRING) {
        *text = item;
        return;
    }
    const JinjaInput old = *text;
    const uint32_t count = old.parts != NULL ? old.data.count : old.data.count > 0;
    if ((count & (count - 1)) == 0) {
        *text = compose_container(composer, VALUE_STRING, size_max(2 * (uint64_t)count, 1));
        for (uint32_t i = 0; i < count; i++) {
            compose_add(text, NULL, old.parts != NULL ? old.parts[i] : old);
        }
    }
    compose_add(text, NULL, item);
}

JinjaInput compose_json(Composer *composer, JinjaInput data) {
    JinjaInput text = compose_literal("");
    compose_append(composer, &text, data);
    return text;
}

void compose_paragraph(Composer *composer, JinjaInput *text, JinjaInput more) {
    if (more.data.count > 0) {
        compose_append(composer, text, compose_literal(text->data.count > 0 ? "\n\n" : ""));
        compose_append(composer, text, more);
    }
}

bool compose_flatten(const JinjaInput *text, Buffer *bytes) {
    if (text->parts == NULL) {
        return unicode_repair(value_text(&text->data), bytes);
    }
    bool fits = true;
    for (uint32_t i = 0; fits && i < text->data.count; i++) {
        fits = compose_flatten(&text->parts[i], bytes);
    }
    return fits;
}
