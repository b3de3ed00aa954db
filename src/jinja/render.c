/* From variables to a template's output. */
#include "jinja/plain_locale.h"
#include "jinja/runtime.h"

/* Borrows the text, unless it has broken bytes, which become U+FFFD. */
static datum import_text(rendering *run, text_view text, uint8_t mark) {
    datum repaired = EMPTY_STRING;
    for (;;) {
        const size_t valid = utf8_valid_length(text);
        if (valid == text.length && repaired.length == 0) {
            return str_borrow(text, mark);
        }
        str_append(run, &repaired, str_borrow(text_slice(text, 0, valid), mark));
        if (valid == text.length) {
            return repaired;
        }
        str_append(run, &repaired, str_borrow(TEXT_LITERAL(UTF8_REPLACEMENT), mark));
        text = text_slice(text, valid + utf8_read(text.data + valid, text.length - valid).length,
                          text.length);
    }
}

static datum import(rendering *run, const jinja_input *input);

static datum import_container(rendering *run, const jinja_input *input) {
    const size_t height = heap_height(run);
    datum container = input->data.kind == VALUE_OBJECT ? dict_new(run) : EMPTY_LIST;
    render_enter(run);
    for (uint32_t i = 0; i < input->data.count; i++) {
        const jinja_input part = input->parts != NULL
                                     ? input->parts[i]
                                     : (jinja_input){input->data.items[i], input->mark, NULL};
        const datum item = import(run, &part);
        if (container.kind == DATUM_DICT) {
            dict_set(run, container, import_text(run, text_of(part.data.key), input->mark), item);
        } else {
            list_append(run, &container, item);
        }
    }
    render_leave(run);
    container = list_box(run, container);
    heap_unpin(run, height);
    return heap_pin(run, container);
}

/* `text` has a cell that is pinned. */
static void append_parts(rendering *run, datum *text, const jinja_input *input) {
    const json_style style = {.indent = NO_DATUM, .comma = str_of(", "), .colon = str_of(": ")};
    const size_t height = heap_height(run);
    render_enter(run);
    for (const jinja_input *part = input->parts; part < input->parts + input->data.count; part++) {
        if (part->data.kind != VALUE_STRING) {
            datum_append_json(run, text, import(run, part), &style);
        } else if (part->parts != NULL) {
            append_parts(run, text, part);
        } else {
            str_append(run, text, import(run, part));
        }
        heap_unpin(run, height);
    }
    render_leave(run);
}

static datum import_string(rendering *run, const jinja_input *input) {
    if (input->parts == NULL) {
        return import_text(run, (text_view){input->data.string, input->data.count}, input->mark);
    }
    datum text = EMPTY_STRING;
    str_append_text(run, &text, "");
    append_parts(run, &text, input);
    return text;
}

static datum import(rendering *run, const jinja_input *input) {
    const value *data = &input->data;
    switch (data->kind) {
    case VALUE_BOOL:
        return datum_bool(data->boolean);
    case VALUE_INTEGER:
        return datum_integer(data->integer);
    case VALUE_REAL:
        return datum_real(data->real);
    case VALUE_STRING:
        return import_string(run, input);
    case VALUE_ARRAY:
    case VALUE_OBJECT:
        return import_container(run, input);
    default:
        return NONE_DATUM;
    }
}

/* Takes the buffers out of the text's cell. */
static void hand_over(rendering *run, datum text, jinja_output *output) {
    cell *owner = text.owner;
    if (owner->marks.size == 0) {
        const datum unmixed = str_borrow(str_view(text), owner->mark);
        str_copy_marks(unmixed, heap_extend(run, &owner->marks, text.length));
    }
    (void)heap_extend(run, &owner->contents, 0); /* never NULL */
    output->text = owner->contents;
    output->marks = owner->marks;
    owner->contents = owner->marks = (buffer){.book = run->book};
}

static void render(rendering *run, const jinja_template *compiled, const jinja_input *variables,
                   jinja_output *output) {
    if (setjmp(run->failure) == 0) {
        run->scope = import(run, variables).owner;
        hand_over(run, execute_captured(run, compiled->body), output);
    }
}

snug_status jinja_render(const jinja_template *compiled, ledger *book, const jinja_input *variables,
                         jinja_output *output, snug_error *error) {
    *output = (jinja_output){.text.book = book, .marks.book = book};
    rendering run = {.book = book, .pins = {.book = book}, .error = error};
    const locale_t host_locale = plain_locale_enter();
    render(&run, compiled, variables, output);
    plain_locale_leave(host_locale);
    heap_release(&run);
    output->hit_limit = run.hit_limit;
    output->steps = run.steps;
    return run.status;
}

void jinja_output_release(jinja_output *output) {
    buffer_release(&output->text);
    buffer_release(&output->marks);
}
