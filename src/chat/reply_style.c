#include "chat/reply_style.h"

#include "base/size.h"

#include <string.h>

#define FROM(phase) (1U << PHASE_##phase)
#define FROM_OPENING (FROM(START) | FROM(ANSWER))
#define FROM_PROSE (FROM(REASONING) | FROM(CONTENT))
#define FROM_TEXT (FROM_OPENING | FROM_PROSE | FROM(CLOSING_TAG) | FROM(AFTER_CALL))

#define ALONE (PLACE_OPENING | PLACE_APART)
#define USED (ALONE | PLACE_AFTER_WORD)
#define MENTIONED (PLACE_IN_SENTENCE | PLACE_IN_CODE)

#define ROUTE_IF(need, from, to, sure, pattern)                                                    \
    { (from), PHASE_##to, NEEDS_##need, (sure), 0, (pattern) }
#define ROUTE(from, to, pattern) ROUTE_IF(NOTHING, from, to, USED, pattern)
#define END_OF_PROSE(from, to, doubtful, pattern)                                                  \
    { (from), PHASE_##to, NEEDS_NOTHING, USED, (doubtful), (pattern) }
#define CALL_AT(from, sure, doubtful, pattern)                                                     \
    { (from), PHASE_ARGUMENTS, NEEDS_CALL, (sure), (doubtful), (pattern) }
#define CALL(from, pattern) CALL_AT(from, USED, MENTIONED, pattern)
/* One whose opening tag is missing. */
#define BARE_CALL(doubtful, pattern) CALL_AT(FROM_TEXT, 0, doubtful, pattern)

#define NAME_AND_ARGUMENTS "~\"name\"~:~\"@\"~,~\"arguments\"~:"
#define LLAMA_OBJECT(key) "{~(\"type\"~:~\"function\"~,~)\"name\"~:~\"@\"~,~\"" key "\"!~:"
#define MISTRAL_ID "#########"
#define MISTRAL_NAME "@([CALL_ID]" MISTRAL_ID ")[ARGS]"
#define HARMONY_TYPE "( )(<|constrain|>)(json)(JSON)<|message|>"
#define DEEPSEEK_NAME "function<｜tool▁sep｜>@\n```json"
#define LIST_START "^~[~{!" NAME_AND_ARGUMENTS
#define LIST_ROUTES                                                                                \
    BARE_CALL(ALONE, "[~{" NAME_AND_ARGUMENTS),                                                    \
        ROUTE(FROM(CALL_END), CALL_LIST, "(,~\"id\"~:~\"" MISTRAL_ID "\"~)}"),                     \
        CALL(FROM(CALL_LIST), ",~{" NAME_AND_ARGUMENTS), ROUTE(FROM(CALL_LIST), AFTER_CALL, "]")

typedef struct ReasoningMarkers {
    const char *open, *close;
    const char *line;    /* `open` and its line break, which nobody writes in a mere mention */
    const char *unnamed; /* opens a channel whose name is missing; NULL if there are no channels */
} ReasoningMarkers;

/* A template that has `close` in it reasons like this. */
static const ReasoningMarkers reasonings[] = {
    {"<think>", "</think>", NULL, NULL},
    {"<|channel>thought", "<channel|>", "<|channel>thought\n", "<|channel>\n"},
    {"[THINK]", "[/THINK]", NULL, NULL},
    {"<seed:think>", "</seed:think>", NULL, NULL},
};

typedef struct CallFamily {
    const char *signs[3];          /* the template has all of these, */
    const char *contradictions[3]; /* and none of these */
    ArgumentSyntax arguments;
    ReplyPhase after_arguments;
    ReplyRoute routes[14];
} CallFamily;

/* The routes out of a header lead the model where it may not write text. Where it may, a
 * header_reader takes their place. */
static const CallFamily harmony = {
    .signs = {"<|channel|>", "<|message|>"},
    .after_arguments = PHASE_COMPLETE,
    .routes = {
        ROUTE(FROM(START), REASONING, "<|channel|>analysis<|message|>"),
        ROUTE_IF(ANSWER, FROM(START) | FROM(REASONING), ANSWER, USED,
                 "<|channel|>final" HARMONY_TYPE),
        CALL(FROM(START), "to=functions.@<|channel|>commentary" HARMONY_TYPE),
        CALL(FROM(START) | FROM(REASONING), "<|channel|>commentary to=functions.@" HARMONY_TYPE),
        CALL(FROM(START), "<|channel|>analysis to=functions.@" HARMONY_TYPE),
        END_OF_PROSE(FROM_PROSE, BETWEEN_MESSAGES, PLACE_IN_CODE, "<|end|>"),
        ROUTE_IF(NOTHING, FROM_PROSE, START, PLACE_IN_SENTENCE, "<|end|><|start|>assistant"),
        ROUTE(FROM(BETWEEN_MESSAGES) | FROM_PROSE, START, "<|start|>assistant"),
        ROUTE_IF(TEXT, FROM_PROSE, START, USED, "<|channel|>"),
        ROUTE(FROM(COMPLETE), ENDED, "<|call|>"),
        END_OF_PROSE(FROM(CONTENT) | FROM(COMPLETE), ENDED, MENTIONED, "<|return|>"),
    }};

static const CallFamily *const families[] = {
    &harmony,
    &(const CallFamily){
        .signs = {"<|tool_call>call:"},
        .arguments = ARGUMENTS_GEMMA,
        .after_arguments = PHASE_CLOSING_TAG,
        .routes = {CALL(FROM_TEXT, "<|tool_call>^call:!@{"), CALL(FROM_TEXT, "<|tool_call>^(:)@{"),
                   BARE_CALL(ALONE, "call:@{"),
                   ROUTE(FROM(CLOSING_TAG), AFTER_CALL, "<tool_call|>"),
                   ROUTE(FROM(CLOSING_TAG) | FROM(AFTER_CALL), ENDED, "<|tool_response>")}},
    &(const CallFamily){.signs = {"<tool_call>", "<function=", "<parameter="},
                        .arguments = ARGUMENTS_XML,
                        .after_arguments = PHASE_CLOSING_TAG,
                        .routes = {CALL(FROM_TEXT, "<tool_call>^~<function!=@>"),
                                   CALL(FROM_TEXT, "<function=^@>"),
                                   ROUTE(FROM(CLOSING_TAG), AFTER_CALL, "</tool_call>")}},
    &(const CallFamily){
        .signs = {"<tool_call>", "</tool_call>", "arguments"},
        .contradictions = {"<arg_key>", "<tool_calls>", "<use_mcp_tool>"},
        .after_arguments = PHASE_CALL_END,
        .routes = {CALL(FROM_TEXT, "<tool_call>^~{!" NAME_AND_ARGUMENTS),
                   /* The name must come first, so that the arguments can be held to a schema. */
                   ROUTE_IF(TEXT, FROM(CONTENT), REFUSED, PLACE_APART | PLACE_AFTER_WORD,
                            "<tool_call>~{~\"arguments"),
                   BARE_CALL(USED | PLACE_IN_SENTENCE, "{" NAME_AND_ARGUMENTS),
                   ROUTE(FROM(CALL_END), CLOSING_TAG, "}"),
                   ROUTE(FROM(CLOSING_TAG), AFTER_CALL, "</tool_call>")}},
    &(const CallFamily){
        .signs = {"[TOOL_CALLS]", "[ARGS]"},
        .after_arguments = PHASE_AFTER_CALL,
        .routes = {CALL(FROM_TEXT, "[TOOL_CALLS]^~" MISTRAL_NAME), BARE_CALL(ALONE, MISTRAL_NAME)}},
    &(const CallFamily){.signs = {"[TOOL_CALLS]"},
                        .after_arguments = PHASE_CALL_END,
                        .routes = {CALL(FROM_TEXT, "[TOOL_CALLS]" LIST_START), LIST_ROUTES}},
    /* Granite 3.1 spells out another marker than its template has. */
    &(const CallFamily){.signs = {"<|tool_call|>", "<|start_of_role|>"},
                        .after_arguments = PHASE_CALL_END,
                        .routes = {CALL(FROM_TEXT, "<|tool_call|>" LIST_START),
                                   CALL(FROM_TEXT, "<tool_call>" LIST_START), LIST_ROUTES}},
    &(const CallFamily){
        .signs = {"<|start_header_id|>", "ipython", "\"parameters\": "},
        .after_arguments = PHASE_CALL_END,
        .routes = {CALL_AT(FROM_TEXT, PLACE_OPENING, PLACE_APART, LLAMA_OBJECT("parameters")),
                   CALL_AT(FROM_TEXT, PLACE_OPENING, PLACE_APART, LLAMA_OBJECT("arguments")),
                   CALL(FROM_TEXT, "<|python_tag|>^!~" LLAMA_OBJECT("parameters")),
                   CALL(FROM_TEXT, "<|python_tag|>^!~" LLAMA_OBJECT("arguments")),
                   ROUTE(FROM(CALL_END), COMPLETE, "}")}},
    &(const CallFamily){
        .signs = {"<｜tool▁sep｜>", "```json"},
        .after_arguments = PHASE_CALL_END,
        .routes = {CALL(FROM_TEXT, "<｜tool▁calls▁begin｜>^~<｜tool▁call▁begin｜>!" DEEPSEEK_NAME),
                   CALL(FROM_TEXT | FROM(CALL_LIST), "<｜tool▁call▁begin｜>^" DEEPSEEK_NAME),
                   ROUTE(FROM(CALL_END), CALL_LIST, "```<｜tool▁call▁end｜>"),
                   ROUTE(FROM(CALL_LIST), COMPLETE, "<｜tool▁calls▁end｜>")}},
};

static bool is_of_family(const char *text, const CallFamily *family) {
    for (size_t i = 0; i < COUNT_OF(family->signs); i++) {
        if ((family->signs[i] != NULL && strstr(text, family->signs[i]) == NULL) ||
            (family->contradictions[i] != NULL &&
             strstr(text, family->contradictions[i]) != NULL)) {
            return false;
        }
    }
    return true;
}

static void add_calls(ReplyStyle *style, const CallFamily *family) {
    style->has_calls = true;
    style->arguments = family->arguments;
    style->after_arguments = family->after_arguments;
    for (const ReplyRoute *route = family->routes; route->pattern != NULL; route++) {
        style->routes[style->route_count++] = *route;
    }
    if (family == &harmony) {
        style->has_headers = true;
        style->reasoning_opened = "<|channel|>analysis<|message|>";
        style->reasoning_closed = "<|channel|>final<|message|>";
        style->strays = "<|message|><|constrain|><|call|>";
    }
}

static void add_routes(ReplyStyle *style, const ReplyRoute *routes, size_t count) {
    memcpy(style->routes + style->route_count, routes, count * sizeof *routes);
    style->route_count += count;
}

/* Gemma opens its channel even when the prompt has closed it, and in the midst of an answer. */
static void add_channel(ReplyStyle *style, const char *open) {
    const ReplyRoute routes[] = {
        ROUTE_IF(NO_REASONING_YET, FROM_OPENING, REASONING, USED, open),
        ROUTE_IF(TEXT, FROM_TEXT & ~FROM(REASONING), REASONING, USED, open),
    };
    add_routes(style, routes, COUNT_OF(routes));
}

static void add_reasoning(ReplyStyle *style, ReasoningMarkers markers) {
    const uint16_t between = FROM(ANSWER) | FROM(AFTER_CALL);
    const ReplyRoute routes[] = {
        ROUTE_IF(NOTHING, FROM(START) | FROM(REASONING), REASONING, PLACE_OPENING, markers.open),
        ROUTE_IF(TEXT, between, REASONING, PLACE_OPENING, markers.open),
        END_OF_PROSE(FROM(REASONING), ANSWER, MENTIONED, markers.close),
        ROUTE_IF(TEXT, FROM(START) | between, ANSWER, PLACE_OPENING, markers.close),
    };
    style->reasoning_opened = markers.open;
    style->reasoning_closed = style->strays = markers.close;
    add_routes(style, routes, COUNT_OF(routes));
    if (markers.unnamed != NULL) {
        add_channel(style, markers.open);
        add_channel(style, markers.unnamed);
        const ReplyRoute in_sentence =
            ROUTE_IF(TEXT, FROM(CONTENT), REASONING, PLACE_IN_SENTENCE, markers.line);
        add_routes(style, &in_sentence, 1);
    }
}

ReplyStyle reply_style_detect(const char *template_text) {
    const char *text = template_text != NULL ? template_text : "";
    ReplyStyle style = {0};
    for (size_t i = 0; i < COUNT_OF(families) && !style.has_calls; i++) {
        if (is_of_family(text, families[i])) {
            add_calls(&style, families[i]);
        }
    }
    for (size_t i = 0; i < COUNT_OF(reasonings) && style.reasoning_opened == NULL; i++) {
        if (strstr(text, reasonings[i].close) != NULL) {
            add_reasoning(&style, reasonings[i]);
        }
    }
    return style;
}

static bool ends_with(TextView text, const char *end) {
    return end != NULL && text.length >= strlen(end) &&
           memcmp(text.data + text.length - strlen(end), end, strlen(end)) == 0;
}

ReplyPhase reply_style_first_phase(const ReplyStyle *style, TextView prompt) {
    while (prompt.length > 0 && is_blank(prompt.data[prompt.length - 1])) {
        prompt.length--;
    }
    if (ends_with(prompt, style->reasoning_opened)) {
        return PHASE_REASONING;
    }
    return ends_with(prompt, style->reasoning_closed) ? PHASE_ANSWER : PHASE_START;
}

static bool contains(TextView text, const char *part) {
    return part != NULL && memmem(text.data, text.length, part, strlen(part)) != NULL;
}

ReplyPhase reply_style_phase_after(const ReplyStyle *style, TextView begun) {
    return contains(begun, style->reasoning_opened) && !contains(begun, style->reasoning_closed)
               ? PHASE_REASONING
               : PHASE_CONTENT;
}

bool reply_style_uses(const ReplyStyle *style, TextView spelling) {
    bool found = style->arguments == ARGUMENTS_GEMMA && text_equals(spelling, text_of(GEMMA_QUOTE));
    for (uint32_t i = 0; i < style->route_count && spelling.length > 1; i++) {
        const char *pattern = style->routes[i].pattern;
        found = found || memmem(pattern, strlen(pattern), spelling.data, spelling.length) != NULL;
    }
    return found;
}

bool reply_style_is_stray(const ReplyStyle *style, TextView spelling, MarkerPlace place) {
    return (place & USED) != 0 && style->strays != NULL &&
           memmem(style->strays, strlen(style->strays), spelling.data, spelling.length) != NULL;
}
