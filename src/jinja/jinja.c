/* The entry points: compiles a template, and renders it by importing its variables and executing
 * its tree. */
#include "jinja/jinja.h"

#include <locale.h>

#include "jinja/runtime.h"

/* Switches this thread to the C locale, so that numbers and dates are read and written as in
 * Python. Returns the locale to restore, or 0 if nothing changed. */
static locale_t plain_locale_enter(void) {
    const locale_t plain = newlocale(LC_ALL_MASK, "C", (locale_t)0);
    return plain != (locale_t)0 ? uselocale(plain) : plain;
}

static void plain_locale_leave(locale_t earlier) {
    if (earlier != (locale_t)0) {
        freelocale(uselocale(earlier));
    }
}

static void compile(Parser *parser, TextView source, JinjaTemplate *compiled) {
    if (setjmp(parser->failure) == 0) {
        compiled->body = parse_template(parser, source);
    }
}

snug_status jinja_compile(Ledger *ledger, TextView source, JinjaTemplate **compiled,
                          snug_error *error) {
    *compiled = NULL;
    if (source.length > JINJA_MAX_SOURCE_BYTES) {
        return FAIL(error, SNUG_BAD_MODEL, "it has %s, and the limit is %s",
                    size_format(source.length).text, size_format(JINJA_MAX_SOURCE_BYTES).text);
    }
    JinjaTemplate *created = ledger_alloc(ledger, sizeof *created);
    if (created == NULL) {
        return FAIL_MEMORY(ledger, "the template", error);
    }
    created->arena.ledger = ledger;
    Parser parser = {.arena = &created->arena, .lexemes = {.ledger = ledger}, .error = error};
    const locale_t host_locale = plain_locale_enter();
    compile(&parser, source, created);
    plain_locale_leave(host_locale);
    buffer_release(&parser.lexemes);
    if (parser.status == SNUG_OK) {
        *compiled = created;
    } else {
        jinja_free(created);
    }
    return parser.status;
}

void jinja_free(JinjaTemplate *compiled) {
    if (compiled != NULL) {
        arena_release(&compiled->arena);
        ledger_free(compiled);
    }
}

/* Borrows the text if it is valid UTF-8. Otherwise copies it, with U+FFFD for the broken bytes. */
static Datum import_text(Renderer *renderer, TextView text, uint8_t mark) {
    Datum repaired = EMPTY_STRING;
    for (size_t valid; (valid = utf8_valid_length(text)) < text.length;) {
        const size_t broken = utf8_read(text.data + valid, text.length - valid).length;
        str_append(renderer, &repaired, str_borrow(text_slice(text, 0, valid), mark));
        str_append(renderer, &repaired, str_borrow(TEXT_LITERAL(UTF8_REPLACEMENT), mark));
        text = text_slice(text, valid + broken, text.length);
    }
    if (repaired.length == 0) {
        return str_borrow(text, mark);
    }
    str_append(renderer, &repaired, str_borrow(text, mark));
    return repaired;
}

static Datum import(Renderer *renderer, const JinjaInput *input);

static Datum import_container(Renderer *renderer, const JinjaInput *input) {
    const size_t height = heap_height(renderer);
    Datum container = input->data.kind == VALUE_OBJECT ? dict_new(renderer) : EMPTY_LIST;
    render_enter(renderer);
    for (uint32_t i = 0; i < input->data.count; i++) {
        const JinjaInput part = input->parts != NULL
                                    ? input->parts[i]
                                    : (JinjaInput){input->data.items[i], input->mark, NULL};
        const Datum item = import(renderer, &part);
        if (container.kind == DATUM_DICT) {
            dict_set(renderer, container,
                     import_text(renderer, text_of(part.data.key), input->mark), item);
        } else {
            list_append(renderer, &container, item);
        }
    }
    render_leave(renderer);
    container = list_box(renderer, container);
    heap_unpin(renderer, height);
    return heap_pin(renderer, container);
}

/* Appends `input->parts` to `text`, whose heap cell must already exist and be safe from the GC. */
static void append_parts(Renderer *renderer, Datum *text, const JinjaInput *input) {
    const JsonStyle style = {.indent = NO_DATUM, .comma = str_of(", "), .colon = str_of(": ")};
    const size_t height = heap_height(renderer);
    render_enter(renderer);
    for (const JinjaInput *part = input->parts; part < input->parts + input->data.count; part++) {
        if (part->data.kind != VALUE_STRING) {
            datum_append_json(renderer, text, import(renderer, part), &style, 0);
        } else if (part->parts != NULL) {
            append_parts(renderer, text, part);
        } else {
            str_append(renderer, text, import(renderer, part));
        }
        heap_unpin(renderer, height);
    }
    render_leave(renderer);
}

static Datum import_string(Renderer *renderer, const JinjaInput *input) {
    if (input->parts == NULL) {
        return import_text(renderer, (TextView){input->data.string, input->data.count},
                           input->mark);
    }
    Datum text = EMPTY_STRING;
    str_append_text(renderer, &text, "");
    append_parts(renderer, &text, input);
    return text;
}

static Datum import(Renderer *renderer, const JinjaInput *input) {
    const Value *data = &input->data;
    switch (data->kind) {
    case VALUE_BOOL:
        return datum_bool(data->boolean);
    case VALUE_INTEGER:
        return datum_integer(data->integer);
    case VALUE_REAL:
        return datum_real(data->real);
    case VALUE_STRING:
        return import_string(renderer, input);
    case VALUE_ARRAY:
    case VALUE_OBJECT:
        return import_container(renderer, input);
    default:
        return NONE_DATUM;
    }
}

/* Gives `output` the bytes of `text`, without copying, and a mark (who wrote it) for each byte. */
static void hand_over(Renderer *renderer, Datum text, JinjaOutput *output) {
    Cell *owner = text.owner;
    if (owner->marks.size == 0) {
        const Datum unmixed = str_borrow(str_view(text), owner->mark);
        str_copy_marks(unmixed, heap_extend(renderer, &owner->marks, text.length));
    }
    /* Extending by 0 bytes allocates the buffer, so even an empty output has non-NULL data. */
    (void)heap_extend(renderer, &owner->contents, 0);
    output->text = owner->contents;
    output->marks = owner->marks;
    owner->contents = owner->marks = (Buffer){.ledger = renderer->ledger};
}

static void render(Renderer *renderer, const JinjaTemplate *compiled, const JinjaInput *variables,
                   JinjaOutput *output) {
    if (setjmp(renderer->failure) == 0) {
        renderer->scope = import(renderer, variables).owner;
        hand_over(renderer, execute_captured(renderer, compiled->body), output);
    }
}

snug_status jinja_render(const JinjaTemplate *compiled, Ledger *ledger, const JinjaInput *variables,
                         JinjaOutput *output, snug_error *error) {
    *output = (JinjaOutput){.text.ledger = ledger, .marks.ledger = ledger};
    Renderer renderer = {.ledger = ledger, .pins = {.ledger = ledger}, .error = error};
    const locale_t host_locale = plain_locale_enter();
    render(&renderer, compiled, variables, output);
    plain_locale_leave(host_locale);
    heap_release(&renderer);
    output->hit_limit = renderer.hit_limit;
    output->steps = renderer.steps;
    return renderer.status;
}

void jinja_output_release(JinjaOutput *output) {
    buffer_release(&output->text);
    buffer_release(&output->marks);
}
