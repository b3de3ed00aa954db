/* Parses expressions by recursive descent, from primaries up to the operators that bind loosest. */
#include <string.h>

#include "jinja/runtime.h"

static Node *parse_name(Parser *parser) {
    const Datum name = parser_take_name(parser);
    if (str_is(name, "none") || str_is(name, "None")) {
        return parser_leaf(parser, NODE_CONSTANT, NONE_DATUM);
    }
    const bool is_true = str_is(name, "true") || str_is(name, "True");
    if (is_true || str_is(name, "false") || str_is(name, "False")) {
        return parser_leaf(parser, NODE_CONSTANT, datum_bool(is_true));
    }
    parser->uses |= (str_is(name, "caller") ? USES_CALLER : 0) |
                    (str_is(name, "varargs") ? USES_VARARGS : 0) |
                    (str_is(name, "kwargs") ? USES_KWARGS : 0);
    return parser_leaf(parser, NODE_NAME, name);
}

static bool is_string(const Lexeme *next) {
    return next->kind == LEXEME_LITERAL && next->content.kind == DATUM_STRING;
}

/* Adjacent string literals are joined into one. */
static Node *parse_literal(Parser *parser) {
    const Lexeme *first = parser_peek(parser, 0);
    size_t count = 1, length = first->content.length;
    for (; is_string(first) && is_string(&first[count]); count++) {
        length += first[count].content.length;
    }
    parser->at += count;
    if (count == 1) {
        return parser_leaf(parser, NODE_CONSTANT, first->content);
    }
    char *text = parser_alloc(parser, length);
    for (size_t i = 0, at = 0; i < count; at += first[i++].content.length) {
        memcpy(text + at, first[i].content.bytes, first[i].content.length);
    }
    return parser_leaf(parser, NODE_CONSTANT, str_borrow((TextView){text, length}, 0));
}

Node *parse_list(Parser *parser, Node *(*parse_item)(Parser *), const char *close) {
    Node *first = NULL, **link = &first;
    while (!parser_accept(parser, close)) {
        for (*link = parse_item(parser); *link != NULL;) {
            link = &(*link)->next;
        }
        if (!parser_accept(parser, ",")) {
            parser_expect(parser, close);
            break;
        }
    }
    return first;
}

/* Parses `key: value` in a dict. Returns the key's node, whose `next` is the value's node. */
static Node *parse_entry(Parser *parser) {
    Node *key = parse_expression(parser);
    parser_expect(parser, ":");
    key->next = parse_expression(parser);
    return key;
}

static Node *parse_primary(Parser *parser) {
    const LexemeKind kind = parser_peek(parser, 0)->kind;
    if (kind == LEXEME_NAME) {
        return parse_name(parser);
    }
    if (kind == LEXEME_LITERAL) {
        return parse_literal(parser);
    }
    const bool is_list = parser_accept(parser, "[");
    if (is_list || parser_accept(parser, "{")) {
        Node *node = parser_node(parser, is_list ? NODE_LIST : NODE_DICT, NULL, NULL);
        node->first =
            parse_list(parser, is_list ? parse_expression : parse_entry, is_list ? "]" : "}");
        return node;
    }
    if (!parser_accept(parser, "(")) {
        parser_reject(parser, "an expression");
    }
    Node *inner = parser_sees(parser, 0, ")") ? parser_node(parser, NODE_TUPLE, NULL, NULL)
                                              : parse_tuple(parser, true);
    parser_expect(parser, ")");
    return inner;
}

static Node *parse_argument(Parser *parser) {
    if (parser_accept(parser, "*")) {
        return parser_node(parser, NODE_SPREAD, parse_expression(parser), NULL);
    }
    if (parser_accept(parser, "**")) {
        return parser_node(parser, NODE_SPREAD_KEYWORDS, parse_expression(parser), NULL);
    }
    if (!parser_sees(parser, 1, "=")) {
        return parse_expression(parser);
    }
    Node *keyword = parser_leaf(parser, NODE_KEYWORD, parser_take_name(parser));
    parser_expect(parser, "=");
    keyword->first = parse_expression(parser);
    return keyword;
}

static Node *parse_call(Parser *parser, Node *callee) {
    Node *call = parser_node(parser, NODE_CALL, callee, NULL);
    call->second = parse_list(parser, parse_argument, ")");
    return call;
}

static Node *parse_bound(Parser *parser) {
    return parser_sees(parser, 0, ":") || parser_sees(parser, 0, "]") ? NULL
                                                                      : parse_expression(parser);
}

static Node *parse_subscript(Parser *parser, Node *subject) {
    Node *node = parser_node(parser, NODE_ITEM, subject, NULL);
    node->second = parser_sees(parser, 0, ":") ? NULL : parse_tuple(parser, true);
    if (parser_accept(parser, ":")) {
        node->kind = NODE_SLICE;
        node->third = parse_bound(parser);
        node->fourth = parser_accept(parser, ":") ? parse_bound(parser) : NULL;
    }
    parser_expect(parser, "]");
    return node;
}

static Node *parse_attribute(Parser *parser, Node *subject) {
    const Lexeme *next = parser_peek(parser, 0);
    if (next->kind == LEXEME_LITERAL && next->content.kind == DATUM_INTEGER) {
        return parser_node(parser, NODE_ITEM, subject, parse_literal(parser));
    }
    Node *node = parser_leaf(parser, NODE_ATTRIBUTE, parser_take_name(parser));
    node->first = subject;
    return node;
}

static Node *parse_postfix(Parser *parser, Node *subject) {
    for (;;) {
        if (parser_accept(parser, ".")) {
            subject = parse_attribute(parser, subject);
        } else if (parser_accept(parser, "[")) {
            subject = parse_subscript(parser, subject);
        } else if (parser_accept(parser, "(")) {
            subject = parse_call(parser, subject);
        } else {
            return subject;
        }
    }
}

/* An unknown filter fails only when evaluated, as templates have branches for other engines. */
Node *parse_filters(Parser *parser, Node *subject) {
    do {
        Node *filter = parser_leaf(parser, NODE_FILTER, parser_take_name(parser));
        filter->function = builtin_find_filter(str_view(filter->constant));
        filter->first = subject;
        filter->second =
            parser_accept(parser, "(") ? parse_list(parser, parse_argument, ")") : NULL;
        subject = filter;
    } while (parser_accept(parser, "|"));
    return subject;
}

static bool sees_bare_argument(const Parser *parser) {
    const LexemeKind kind = parser_peek(parser, 0)->kind;
    if (kind == LEXEME_NAME) {
        return !parser_sees(parser, 0, "else") && !parser_sees(parser, 0, "or") &&
               !parser_sees(parser, 0, "and");
    }
    return kind == LEXEME_LITERAL || parser_sees(parser, 0, "[") || parser_sees(parser, 0, "{");
}

static Node *parse_test(Parser *parser, Node *subject) {
    const bool is_negated = parser_accept(parser, "not");
    Node *test = parser_leaf(parser, NODE_FILTER, parser_take_name(parser));
    test->function = builtin_find(builtin_tests, str_view(test->constant));
    test->first = subject;
    if (parser_accept(parser, "(")) {
        test->second = parse_list(parser, parse_argument, ")");
    } else if (sees_bare_argument(parser)) {
        test->second = parse_postfix(parser, parse_primary(parser));
    }
    return is_negated ? parser_node(parser, NODE_NOT, test, NULL) : test;
}

static Node *parse_signed(Parser *parser) {
    const bool is_negative = parser_accept(parser, "-");
    if (!is_negative && !parser_accept(parser, "+")) {
        return parse_postfix(parser, parse_primary(parser));
    }
    parser_enter(parser);
    Node *operand = parse_signed(parser);
    parser_leave(parser);
    return parser_node(parser, is_negative ? NODE_NEGATIVE : NODE_POSITIVE, operand, NULL);
}

static Node *parse_filtered(Parser *parser) {
    for (Node *subject = parse_signed(parser);;) {
        if (parser_accept(parser, "|")) {
            subject = parse_filters(parser, subject);
        } else if (parser_accept(parser, "is")) {
            subject = parse_test(parser, subject);
        } else if (parser_accept(parser, "(")) {
            subject = parse_call(parser, subject);
        } else {
            return subject;
        }
    }
}

enum { LEVEL_COMPARISON, LEVEL_SUM, LEVEL_JOIN, LEVEL_PRODUCT, LEVEL_POWER, LEVEL_OPERAND };

/* Consumes the next operator and returns its node if its precedence is `level`; else NULL. */
static Node *accept_operator(Parser *parser, int level) {
    static const struct {
        const char *spelling;
        int level;
    } operators[] = {
        [OPERATOR_ADD] = {"+", LEVEL_SUM},
        [OPERATOR_SUBTRACT] = {"-", LEVEL_SUM},
        [OPERATOR_MULTIPLY] = {"*", LEVEL_PRODUCT},
        [OPERATOR_DIVIDE] = {"/", LEVEL_PRODUCT},
        [OPERATOR_FLOOR_DIVIDE] = {"//", LEVEL_PRODUCT},
        [OPERATOR_REMAINDER] = {"%", LEVEL_PRODUCT},
        [OPERATOR_POWER] = {"**", LEVEL_POWER},
        [OPERATOR_JOIN] = {"~", LEVEL_JOIN},
        [OPERATOR_EQUAL] = {"==", LEVEL_COMPARISON},
        [OPERATOR_UNEQUAL] = {"!=", LEVEL_COMPARISON},
        [OPERATOR_LESS] = {"<", LEVEL_COMPARISON},
        [OPERATOR_AT_MOST] = {"<=", LEVEL_COMPARISON},
        [OPERATOR_GREATER] = {">", LEVEL_COMPARISON},
        [OPERATOR_AT_LEAST] = {">=", LEVEL_COMPARISON},
        [OPERATOR_IN] = {"in", LEVEL_COMPARISON},
        [OPERATOR_NOT_IN] = {"not", LEVEL_COMPARISON},
    };
    for (size_t i = 0; i < COUNT_OF(operators); i++) {
        if (operators[i].level == level && parser_accept(parser, operators[i].spelling)) {
            if (i == OPERATOR_NOT_IN) {
                parser_expect(parser, "in");
            }
            Node *node = parser_node(parser, NODE_BINARY, NULL, NULL);
            node->operation = (uint8_t)i;
            return node;
        }
    }
    return NULL;
}

static Node *parse_arithmetic(Parser *parser, int level) {
    if (level == LEVEL_OPERAND) {
        return parse_filtered(parser);
    }
    Node *left = parse_arithmetic(parser, level + 1);
    for (Node *node; (node = accept_operator(parser, level)) != NULL; left = node) {
        node->first = left;
        node->second = parse_arithmetic(parser, level + 1);
    }
    return left;
}

static Node *parse_comparison(Parser *parser) {
    Node *left = parse_arithmetic(parser, LEVEL_SUM), *rest = NULL;
    for (Node **link = &rest; (*link = accept_operator(parser, LEVEL_COMPARISON)) != NULL;
         link = &(*link)->next) {
        (*link)->second = parse_arithmetic(parser, LEVEL_SUM);
    }
    return rest != NULL ? parser_node(parser, NODE_COMPARE, left, rest) : left;
}

static Node *parse_not(Parser *parser) {
    parser_enter(parser);
    Node *node = parser_accept(parser, "not")
                     ? parser_node(parser, NODE_NOT, parse_not(parser), NULL)
                     : parse_comparison(parser);
    parser_leave(parser);
    return node;
}

static Node *parse_and(Parser *parser) {
    Node *left = parse_not(parser);
    while (parser_accept(parser, "and")) {
        left = parser_node(parser, NODE_AND, left, parse_not(parser));
    }
    return left;
}

static Node *parse_or(Parser *parser) {
    Node *left = parse_and(parser);
    while (parser_accept(parser, "or")) {
        left = parser_node(parser, NODE_OR, left, parse_and(parser));
    }
    return left;
}

Node *parse_expression(Parser *parser) {
    Node *node = parse_or(parser);
    while (parser_accept(parser, "if")) {
        node = parser_node(parser, NODE_CHOICE, parse_or(parser), node);
        parser_enter(parser);
        node->third = parser_accept(parser, "else") ? parse_expression(parser) : NULL;
        parser_leave(parser);
    }
    return node;
}

static bool ends_tuple(const Parser *parser) {
    return parser_peek(parser, 0)->kind == LEXEME_TAG_END || parser_sees(parser, 0, ")") ||
           parser_sees(parser, 0, "in");
}

static Node *parse_sequence(Parser *parser, Node *(*parse_item)(Parser *)) {
    Node *first = parse_item(parser);
    if (!parser_sees(parser, 0, ",")) {
        return first;
    }
    for (Node *last = first; parser_accept(parser, ",") && !ends_tuple(parser); last = last->next) {
        last->next = parse_item(parser);
    }
    return parser_node(parser, NODE_TUPLE, first, NULL);
}

Node *parse_tuple(Parser *parser, bool with_choice) {
    return parse_sequence(parser, with_choice ? parse_expression : parse_or);
}

static Node *parse_single_target(Parser *parser) {
    if (parser_accept(parser, "(")) {
        parser_enter(parser);
        Node *inner = parse_target(parser);
        parser_leave(parser);
        parser_expect(parser, ")");
        return inner;
    }
    Node *target = parser_leaf(parser, NODE_NAME, parser_take_name(parser));
    if (parser_accept(parser, ".")) {
        target = parser_node(parser, NODE_ATTRIBUTE, target, NULL);
        target->constant = parser_take_name(parser);
    }
    return target;
}

Node *parse_target(Parser *parser) {
    return parse_sequence(parser, parse_single_target);
}
