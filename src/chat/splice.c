#include "chat/splice.h"

#include "chat/format.h"

#include <string.h>

/* Of a composed object that has parts. */
static jinja_input *find_member(const jinja_input *object, const char *key) {
    for (uint32_t i = object->data.count; i-- > 0;) {
        if (strcmp(object->parts[i].data.key, key) == 0) {
            return (jinja_input *)&object->parts[i];
        }
    }
    return NULL;
}

void splice_before_calls(composer *work, jinja_input calls, jinja_input text, uint32_t most) {
    if (work->splices.parts == NULL) {
        work->splices = compose_container(work, VALUE_ARRAY, most);
    }
    const char *number = arena_format(work->memory, "%u", work->splices.data.count);
    work->out_of_memory |= number == NULL;
    if (work->out_of_memory) {
        return;
    }
    const jinja_input *function = find_member(calls.parts, "function");
    jinja_input *name =
        find_member(function != NULL && function->parts != NULL ? function : calls.parts, "name");
    jinja_input anchored = compose_text(WRITER_ANCHOR, text_of(number));
    compose_append(work, &anchored, *name);
    anchored.data.key = name->data.key;
    *name = anchored;
    compose_append(work, &text, compose_word("\n"));
    compose_add(&work->splices, NULL, text);
}

/* Each byte of the opening keeps its writer. */
static bool insert_before(text_view opening, jinja_input *text, jinja_output *out) {
    const size_t size = out->text.size, start = size - opening.length;
    if (text->data.count == 0 || size < opening.length ||
        !text_equals(text_slice(buffer_text(&out->text), start, size), opening)) {
        return true;
    }
    uint8_t writers[MAX_CALL_OPENING_BYTES];
    memcpy(writers, (const uint8_t *)out->marks.data + start, opening.length);
    out->text.size = out->marks.size = start;
    const bool fits = compose_flatten(text, &out->text, &out->marks) &&
                      buffer_append(&out->text, opening.data, opening.length) &&
                      buffer_append(&out->marks, writers, opening.length);
    *text = COMPOSE_NONE; /* since a template may write the name again */
    return fits;
}

bool splice_output(const composer *work, text_view opening, jinja_output *output) {
    ledger *book = output->text.book;
    jinja_output out = {.text.book = book, .marks.book = book, .steps = output->steps};
    const char *text = output->text.data;
    const uint8_t *marks = output->marks.data;
    bool fits = buffer_append(&out.text, "", 0) && buffer_append(&out.marks, "", 0);
    for (size_t start = 0, end = 0; fits && start < output->text.size; start = end) {
        uint64_t number = 0;
        for (; end < output->text.size && marks[end] == marks[start]; end++) {
            number = 10 * number + (uint8_t)(text[end] - '0');
        }
        if (marks[start] == WRITER_ANCHOR && number < work->splices.data.count) {
            fits = insert_before(opening, (jinja_input *)&work->splices.parts[number], &out);
        } else if (marks[start] <= WRITER_FOREIGN) {
            fits = buffer_append(&out.text, text + start, end - start) &&
                   buffer_append(&out.marks, marks + start, end - start);
        }
    }
    jinja_output_release(output);
    *output = out;
    if (!fits) {
        jinja_output_release(output);
    }
    return fits;
}
