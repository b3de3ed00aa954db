/* Parses a template's text and tags into a tree of statements. */
#include "jinja/parse/syntax.h"

static Node *parse_statements(Parser *parser);

static void end_tag(Parser *parser) {
    if (parser_peek(parser, 0)->kind != LEXEME_TAG_END) {
        parser_reject(parser, "the end of the tag");
    }
    parser->at++;
}

/* Parses a block's body, from the opening tag's "%}" to just before `end...`, `else` or `elif`. */
static Node *parse_body(Parser *parser, const char *last_tag) {
    const uint32_t line = parser_peek(parser, 0)->line;
    (void)parser_accept(parser, ":");
    end_tag(parser);
    parser_enter(parser);
    Node *body = parse_statements(parser);
    parser_leave(parser);
    if (parser_peek(parser, 0)->kind == LEXEME_END) {
        parser_fail(parser, line, "this block has no '%s'", last_tag);
    }
    return body;
}

static Node *parse_closed_body(Parser *parser, const char *last_tag) {
    Node *body = parse_body(parser, last_tag);
    parser_expect(parser, last_tag);
    return body;
}

/* Parses a block's body that `break` and `continue` cannot leave, such as a macro's. */
static Node *parse_sealed_body(Parser *parser, const char *last_tag) {
    const uint32_t loops = parser->loops;
    parser->loops = 0;
    Node *body = parse_closed_body(parser, last_tag);
    parser->loops = loops;
    return body;
}

static Node *parse_if(Parser *parser) {
    Node *first = NULL, *last = NULL;
    do {
        Node *branch = parser_node(parser, NODE_IF, parse_tuple(parser, false), NULL);
        branch->second = parse_body(parser, "endif");
        *(last != NULL ? &last->next_branch : &first) = branch;
        last = branch;
    } while (parser_accept(parser, "elif"));
    last->third = parser_accept(parser, "else") ? parse_body(parser, "endif") : NULL;
    parser_expect(parser, "endif");
    return first;
}

static Node *parse_for(Parser *parser) {
    Node *loop = parser_node(parser, NODE_FOR, parse_target(parser), NULL);
    parser_expect(parser, "in");
    loop->second = parse_tuple(parser, false);
    loop->fourth = parser_accept(parser, "if") ? parse_expression(parser) : NULL;
    loop->is_recursive = parser_accept(parser, "recursive");
    parser->loops++;
    loop->third = parser_node(parser, NODE_BODIES, parse_body(parser, "endfor"), NULL);
    parser->loops--;
    loop->third->second = parser_accept(parser, "else") ? parse_body(parser, "endfor") : NULL;
    parser_expect(parser, "endfor");
    return loop;
}

static Node *parse_capture(Parser *parser, bool has_filters, const char *last_tag) {
    Node *capture = parser_node(parser, NODE_CAPTURE, NULL, NULL);
    Node *filtered = has_filters ? parse_filters(parser, capture) : capture;
    capture->second = parse_sealed_body(parser, last_tag);
    return filtered;
}

static Node *parse_set(Parser *parser) {
    Node *set = parser_node(parser, NODE_SET, parse_target(parser), NULL);
    set->second = parser_accept(parser, "=")
                      ? parse_tuple(parser, true)
                      : parse_capture(parser, parser_accept(parser, "|"), "endset");
    return set;
}

static Node *parse_filter_block(Parser *parser) {
    return parser_node(parser, NODE_PRINT, parse_capture(parser, true, "endfilter"), NULL);
}

/* {% generation %} marks an assistant's text for training. Here it only renders its body. */
static Node *parse_generation(Parser *parser) {
    return parser_node(parser, NODE_WITH, NULL, parse_sealed_body(parser, "endgeneration"));
}

/* A chat template cannot inherit, so a named block only renders its body. */
static Node *parse_named_block(Parser *parser) {
    (void)parser_take_name(parser);
    (void)parser_accept(parser, "scoped");
    Node *block = parser_node(parser, NODE_WITH, NULL, parse_sealed_body(parser, "endblock"));
    parser->at += parser_peek(parser, 0)->kind == LEXEME_NAME;
    return block;
}

static Node *parse_autoescape(Parser *parser) {
    if (!parser_accept(parser, "false") && !parser_accept(parser, "False")) {
        parser_reject(parser, "'false', since escaping for HTML is not supported");
    }
    return parser_node(parser, NODE_WITH, NULL, parse_closed_body(parser, "endautoescape"));
}

static Node *parse_with(Parser *parser) {
    Node *with = parser_node(parser, NODE_WITH, NULL, NULL);
    for (Node **link = &with->first; parser_peek(parser, 0)->kind != LEXEME_TAG_END;
         link = &(*link)->next) {
        if (with->first != NULL) {
            parser_expect(parser, ",");
        }
        *link = parser_node(parser, NODE_SET, parse_target(parser), NULL);
        parser_expect(parser, "=");
        (*link)->second = parse_expression(parser);
    }
    with->second = parse_closed_body(parser, "endwith");
    return with;
}

static Node *parse_parameter(Parser *parser) {
    Node *parameter = parser_leaf(parser, NODE_KEYWORD, parser_take_name(parser));
    parameter->first = parser_accept(parser, "=") ? parse_expression(parser) : NULL;
    return parameter;
}

static Node *parse_macro_body(Parser *parser, Datum name, Node *parameters, const char *last_tag) {
    const uint8_t outer_uses = parser->uses;
    Node *macro = parser_node(parser, NODE_MACRO, parameters, NULL);
    parser->uses = 0;
    macro->constant = name;
    macro->second = parse_sealed_body(parser, last_tag);
    macro->uses = parser->uses;
    parser->uses |= outer_uses;
    return macro;
}

static Node *parse_macro(Parser *parser) {
    Node *name = parser_leaf(parser, NODE_NAME, parser_take_name(parser));
    parser_expect(parser, "(");
    return parser_node(parser, NODE_SET, name,
                       parse_macro_body(parser, name->constant,
                                        parse_list(parser, parse_parameter, ")"), "endmacro"));
}

static Node *parse_call_block(Parser *parser) {
    Node *parameters = parser_accept(parser, "(") ? parse_list(parser, parse_parameter, ")") : NULL;
    Node *call = parse_expression(parser);
    if (call->kind != NODE_CALL) {
        parser_fail(parser, call->line, "'call' needs a call of a macro");
    }
    call->third = parse_macro_body(parser, str_of("caller"), parameters, "endcall");
    return parser_node(parser, NODE_PRINT, call, NULL);
}

static Node *parse_print(Parser *parser) {
    return parser_node(parser, NODE_PRINT, parse_tuple(parser, true), NULL);
}

static Node *parse_jump(Parser *parser, NodeKind kind) {
    Node *jump = parser_node(parser, kind, NULL, NULL);
    if (parser->loops == 0) {
        parser_fail(parser, jump->line, "'break' and 'continue' belong directly inside a loop");
    }
    return jump;
}

/* Returns NULL for a tag that continues or ends a block, such as `else` or `endif`. */
static Node *parse_tag(Parser *parser) {
    static const struct {
        const char *name;
        Node *(*parse)(Parser *);
    } tags[] = {
        {"if", parse_if},
        {"for", parse_for},
        {"set", parse_set},
        {"macro", parse_macro},
        {"call", parse_call_block},
        {"filter", parse_filter_block},
        {"with", parse_with},
        {"print", parse_print},

        {"generation", parse_generation},
        {"block", parse_named_block},
        {"autoescape", parse_autoescape},
    };
    for (size_t i = 0; i < COUNT_OF(tags); i++) {
        if (parser_accept(parser, tags[i].name)) {
            return tags[i].parse(parser);
        }
    }
    const Lexeme *name = parser_peek(parser, 0);
    if (parser_accept(parser, "break") || parser_accept(parser, "continue")) {
        return parse_jump(parser, str_is(name->content, "break") ? NODE_BREAK : NODE_CONTINUE);
    }
    if (name->kind != LEXEME_NAME) {
        parser_reject(parser, "the name of a tag");
    }
    if (!text_starts_with(str_view(name->content), text_of("end")) &&
        !str_is(name->content, "else") && !str_is(name->content, "elif")) {
        parser_fail(parser, name->line, "chat templates have no tag '%.*s'", SHOWN(name->content));
    }
    return NULL;
}

static Node *parse_statement(Parser *parser) {
    const Lexeme *next = parser_peek(parser, 0);
    if (next->kind == LEXEME_END) {
        return NULL;
    }
    parser->at++;
    if (next->kind == LEXEME_TEXT) {
        return parser_leaf(parser, NODE_CONSTANT, next->content);
    }
    Node *statement = next->kind == LEXEME_PRINT_START ? parse_print(parser) : parse_tag(parser);
    if (statement != NULL) {
        end_tag(parser);
    }
    return statement;
}

static Node *parse_statements(Parser *parser) {
    Node *first = NULL;
    for (Node **link = &first; (*link = parse_statement(parser)) != NULL; link = &(*link)->next) {
    }
    return first;
}

/* As in Jinja, every line ending becomes "\n", and a final one is dropped. */
static TextView normalize_source(Parser *parser, TextView source) {
    char *text = parser_alloc(parser, source.length + 1);
    const size_t valid = utf8_valid_length(source);
    size_t length = 0;
    uint32_t line = 1;
    for (size_t i = 0; i < valid; i++) {
        if (source.data[i] != '\n' || i == 0 || source.data[i - 1] != '\r') {
            text[length] = source.data[i] == '\r' ? '\n' : source.data[i];
            line += text[length++] == '\n';
        }
    }
    if (valid < source.length) {
        parser_fail(parser, line, "the text is not UTF-8; save it as that");
    }
    if (length > 0 && text[length - 1] == '\n') {
        text[--length] = '\0';
    }
    return (TextView){text, length};
}

Node *parse_template(Parser *parser, TextView source) {
    lexer_run(parser, normalize_source(parser, source));
    Node *body = parse_statements(parser);
    const Lexeme *rest = parser_peek(parser, 0);
    if (rest->kind != LEXEME_END) {
        parser_fail(parser, rest->line, "'%.*s' belongs to no open block", SHOWN(rest->content));
    }
    return body;
}
