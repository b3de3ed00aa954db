#include "chat/parser/syntax.h"

#include <string.h>

#include "base/size.h"

#define FROM(phase) (1U << PHASE_##phase)
#define FROM_OPENING (FROM(START) | FROM(ANSWER))
#define FROM_PROSE (FROM(REASONING) | FROM(CONTENT))
#define FROM_TEXT (FROM_OPENING | FROM_PROSE | FROM(CLOSING_TAG) | FROM(AFTER_CALL))

#define ALONE (PLACE_OPENING | PLACE_APART)
#define USED (ALONE | PLACE_AFTER_WORD)
#define MENTIONED (PLACE_IN_SENTENCE | PLACE_IN_CODE)

#define MARKER_IF(need, from, to, sure, pattern)                                                   \
    { (from), PHASE_##to, NEEDS_##need, (sure), 0, (pattern) }
#define MARKER(from, to, pattern) MARKER_IF(NOTHING, from, to, USED, pattern)
#define END_OF_PROSE(from, to, ambiguous, pattern)                                                 \
    { (from), PHASE_##to, NEEDS_NOTHING, USED, (ambiguous), (pattern) }
#define CALL_AT(from, sure, ambiguous, pattern)                                                    \
    { (from), PHASE_ARGUMENTS, NEEDS_CALL, (sure), (ambiguous), (pattern) }
#define CALL(from, pattern) CALL_AT(from, USED, MENTIONED, pattern)
/* A call whose opening tag is missing. */
#define BARE_CALL(ambiguous, pattern) CALL_AT(FROM_TEXT, 0, ambiguous, pattern)

#define NAME_AND_ARGUMENTS "~\"name\"~:~\"@\"~,~\"arguments\"~:"
#define LLAMA_OBJECT(key) "{~(\"type\"~:~\"function\"~,~)\"name\"~:~\"@\"~,~\"" key "\"!~:"
#define MISTRAL_ID "#########"
#define MISTRAL_NAME "@([CALL_ID]" MISTRAL_ID ")[ARGS]"
#define HARMONY_TYPE "( )(<|constrain|>)(json)(JSON)<|message|>"
#define DEEPSEEK_NAME "function<｜tool▁sep｜>@\n```json"
#define LIST_START "^~[~{!" NAME_AND_ARGUMENTS
#define LIST_MARKERS                                                                               \
    BARE_CALL(ALONE, "[~{" NAME_AND_ARGUMENTS),                                                    \
        MARKER(FROM(CALL_END), CALL_LIST, "(,~\"id\"~:~\"" MISTRAL_ID "\"~)}"),                    \
        CALL(FROM(CALL_LIST), ",~{" NAME_AND_ARGUMENTS), MARKER(FROM(CALL_LIST), AFTER_CALL, "]")

typedef struct ReasoningMarkers {
    const char *open, *close;
    const char *line;    /* `open` plus a line break, which is syntax even mid-sentence; or NULL */
    const char *unnamed; /* opens a channel whose name is missing; NULL if there are no channels */
} ReasoningMarkers;

/* A template that contains one of these `close` markers is taken to use that row's markers. */
static const ReasoningMarkers reasonings[] = {
    {"<think>", "</think>", NULL, NULL},
    {"<|channel>thought", "<channel|>", "<|channel>thought\n", "<|channel>\n"},
    {"[THINK]", "[/THINK]", NULL, NULL},
    {"<seed:think>", "</seed:think>", NULL, NULL},
};

typedef struct CallFamily {
    const char *required[3]; /* strings that the family's templates all contain */
    const char *excluded[3]; /* strings that rule the family out */
    ArgumentSyntax arguments;
    ReplyPhase after_arguments;
    Transition transitions[14];
} CallFamily;

/* gpt-oss's format. The transitions out of PHASE_START constrain a message's header when the
 * request allows no free text. Otherwise a HeaderReader parses the header. */
static const CallFamily harmony = {
    .required = {"<|channel|>", "<|message|>"},
    .after_arguments = PHASE_COMPLETE,
    .transitions = {
        MARKER(FROM(START), REASONING, "<|channel|>analysis<|message|>"),
        MARKER_IF(ANSWER, FROM(START) | FROM(REASONING), ANSWER, USED,
                  "<|channel|>final" HARMONY_TYPE),
        CALL(FROM(START), "to=functions.@<|channel|>commentary" HARMONY_TYPE),
        CALL(FROM(START) | FROM(REASONING), "<|channel|>commentary to=functions.@" HARMONY_TYPE),
        CALL(FROM(START), "<|channel|>analysis to=functions.@" HARMONY_TYPE),
        END_OF_PROSE(FROM_PROSE, BETWEEN_MESSAGES, PLACE_IN_CODE, "<|end|>"),
        MARKER_IF(NOTHING, FROM_PROSE, START, PLACE_IN_SENTENCE, "<|end|><|start|>assistant"),
        MARKER(FROM(BETWEEN_MESSAGES) | FROM_PROSE, START, "<|start|>assistant"),
        MARKER_IF(TEXT, FROM_PROSE, START, USED, "<|channel|>"),
        MARKER(FROM(COMPLETE), ENDED, "<|call|>"),
        END_OF_PROSE(FROM(CONTENT) | FROM(COMPLETE), ENDED, MENTIONED, "<|return|>"),
    }};

static const CallFamily *const families[] = {
    &harmony,
    &(const CallFamily){
        .required = {"<|tool_call>call:"},
        .arguments = ARGUMENTS_GEMMA,
        .after_arguments = PHASE_CLOSING_TAG,
        .transitions = {CALL(FROM_TEXT, "<|tool_call>^call:!@{"),
                        CALL(FROM_TEXT, "<|tool_call>^(:)@{"), BARE_CALL(ALONE, "call:@{"),
                        MARKER(FROM(CLOSING_TAG), AFTER_CALL, "<tool_call|>"),
                        MARKER(FROM(CLOSING_TAG) | FROM(AFTER_CALL), ENDED, "<|tool_response>")}},
    &(const CallFamily){.required = {"<tool_call>", "<function=", "<parameter="},
                        .arguments = ARGUMENTS_XML,
                        .after_arguments = PHASE_CLOSING_TAG,
                        .transitions = {CALL(FROM_TEXT, "<tool_call>^~<function!=@>"),
                                        CALL(FROM_TEXT, "<function=^@>"),
                                        MARKER(FROM(CLOSING_TAG), AFTER_CALL, "</tool_call>")}},
    &(const CallFamily){
        .required = {"<tool_call>", "</tool_call>", "arguments"},
        .excluded = {"<arg_key>", "<tool_calls>", "<use_mcp_tool>"},
        .after_arguments = PHASE_CALL_END,
        .transitions =
            {CALL(FROM_TEXT, "<tool_call>^~{!" NAME_AND_ARGUMENTS),
             /* Refuses "arguments" before "name": the name selects the arguments' schema. */
             MARKER_IF(TEXT, FROM(CONTENT), REFUSED, PLACE_APART | PLACE_AFTER_WORD,
                       "<tool_call>~{~\"arguments"),
             BARE_CALL(USED | PLACE_IN_SENTENCE, "{" NAME_AND_ARGUMENTS),
             MARKER(FROM(CALL_END), CLOSING_TAG, "}"),
             MARKER(FROM(CLOSING_TAG), AFTER_CALL, "</tool_call>")}},
    &(const CallFamily){.required = {"[TOOL_CALLS]", "[ARGS]"},
                        .after_arguments = PHASE_AFTER_CALL,
                        .transitions = {CALL(FROM_TEXT, "[TOOL_CALLS]^~" MISTRAL_NAME),
                                        BARE_CALL(ALONE, MISTRAL_NAME)}},
    &(const CallFamily){.required = {"[TOOL_CALLS]"},
                        .after_arguments = PHASE_CALL_END,
                        .transitions = {CALL(FROM_TEXT, "[TOOL_CALLS]" LIST_START), LIST_MARKERS}},
    /* Granite 3.1 writes <tool_call>, though its template has <|tool_call|>. */
    &(const CallFamily){.required = {"<|tool_call|>", "<|start_of_role|>"},
                        .after_arguments = PHASE_CALL_END,
                        .transitions = {CALL(FROM_TEXT, "<|tool_call|>" LIST_START),
                                        CALL(FROM_TEXT, "<tool_call>" LIST_START), LIST_MARKERS}},
    &(const CallFamily){
        .required = {"<|start_header_id|>", "ipython", "\"parameters\": "},
        .after_arguments = PHASE_CALL_END,
        .transitions = {CALL_AT(FROM_TEXT, PLACE_OPENING, PLACE_APART, LLAMA_OBJECT("parameters")),
                        CALL_AT(FROM_TEXT, PLACE_OPENING, PLACE_APART, LLAMA_OBJECT("arguments")),
                        CALL(FROM_TEXT, "<|python_tag|>^!~" LLAMA_OBJECT("parameters")),
                        CALL(FROM_TEXT, "<|python_tag|>^!~" LLAMA_OBJECT("arguments")),
                        MARKER(FROM(CALL_END), COMPLETE, "}")}},
    &(const CallFamily){
        .required = {"<｜tool▁sep｜>", "```json"},
        .after_arguments = PHASE_CALL_END,
        .transitions = {CALL(FROM_TEXT,
                             "<｜tool▁calls▁begin｜>^~<｜tool▁call▁begin｜>!" DEEPSEEK_NAME),
                        CALL(FROM_TEXT | FROM(CALL_LIST), "<｜tool▁call▁begin｜>^" DEEPSEEK_NAME),
                        MARKER(FROM(CALL_END), CALL_LIST, "```<｜tool▁call▁end｜>"),
                        MARKER(FROM(CALL_LIST), COMPLETE, "<｜tool▁calls▁end｜>")}},
};

static bool is_of_family(const char *text, const CallFamily *family) {
    for (size_t i = 0; i < COUNT_OF(family->required); i++) {
        if ((family->required[i] != NULL && strstr(text, family->required[i]) == NULL) ||
            (family->excluded[i] != NULL && strstr(text, family->excluded[i]) != NULL)) {
            return false;
        }
    }
    return true;
}

static void add_transitions(ReplySyntax *syntax, const Transition *rows, size_t count) {
    for (size_t i = 0; i < count; i++) {
        if (rows[i].pattern != NULL) {
            syntax->transitions[syntax->transition_count++] = rows[i];
        }
    }
}

static void add_calls(ReplySyntax *syntax, const CallFamily *family) {
    syntax->has_calls = true;
    syntax->arguments = family->arguments;
    syntax->after_arguments = family->after_arguments;
    add_transitions(syntax, family->transitions, COUNT_OF(family->transitions));
    syntax->has_tag_lines = reply_syntax_uses(syntax, TEXT_LITERAL("</tool_call>"));
    if (family == &harmony) {
        syntax->has_headers = true;
        syntax->reasoning_opened = "<|channel|>analysis<|message|>";
        syntax->reasoning_closed = "<|channel|>final<|message|>";
        syntax->strays = "<|message|><|constrain|><|call|>";
    }
}

static void add_reasoning(ReplySyntax *syntax, ReasoningMarkers markers) {
    const uint16_t between = FROM(ANSWER) | FROM(AFTER_CALL);
    const char *channel = markers.unnamed != NULL ? markers.open : NULL;
    const Transition transitions[] = {
        MARKER_IF(NOTHING, FROM(START) | FROM(REASONING), REASONING, PLACE_OPENING, markers.open),
        MARKER_IF(TEXT, between, REASONING, PLACE_OPENING, markers.open),
        END_OF_PROSE(FROM(REASONING), ANSWER, MENTIONED, markers.close),
        MARKER_IF(TEXT, FROM(START) | between, ANSWER, PLACE_OPENING, markers.close),
        /* Gemma opens its reasoning channel even after the prompt closed it, and in mid-answer. */
        MARKER_IF(NO_REASONING_YET, FROM_OPENING, REASONING, USED, channel),
        MARKER_IF(TEXT, FROM_TEXT & ~FROM(REASONING), REASONING, USED, channel),
        MARKER_IF(NO_REASONING_YET, FROM_OPENING, REASONING, USED, markers.unnamed),
        MARKER_IF(TEXT, FROM_TEXT & ~FROM(REASONING), REASONING, USED, markers.unnamed),
        MARKER_IF(TEXT, FROM(CONTENT), REASONING, PLACE_IN_SENTENCE, markers.line),
    };
    syntax->reasoning_opened = markers.open;
    syntax->reasoning_closed = syntax->strays = markers.close;
    add_transitions(syntax, transitions, COUNT_OF(transitions));
}

ReplySyntax reply_syntax_detect(const char *template_text) {
    const char *text = template_text != NULL ? template_text : "";
    ReplySyntax syntax = {0};
    for (size_t i = 0; i < COUNT_OF(families) && !syntax.has_calls; i++) {
        if (is_of_family(text, families[i])) {
            add_calls(&syntax, families[i]);
        }
    }
    for (size_t i = 0; i < COUNT_OF(reasonings) && syntax.reasoning_opened == NULL; i++) {
        if (strstr(text, reasonings[i].close) != NULL) {
            add_reasoning(&syntax, reasonings[i]);
        }
    }
    return syntax;
}

static bool ends_with(TextView text, const char *end) {
    return end != NULL && text.length >= strlen(end) &&
           memcmp(text.data + text.length - strlen(end), end, strlen(end)) == 0;
}

static bool contains(TextView text, const char *part) {
    return part != NULL && memmem(text.data, text.length, part, strlen(part)) != NULL;
}

ReplyPhase reply_syntax_first_phase(const ReplySyntax *syntax, TextView prompt, TextView prefix) {
    if (prefix.length > 0) {
        const bool is_reasoning = contains(prefix, syntax->reasoning_opened) &&
                                  !contains(prefix, syntax->reasoning_closed);
        return is_reasoning ? PHASE_REASONING : PHASE_CONTENT;
    }
    while (prompt.length > 0 && is_blank(prompt.data[prompt.length - 1])) {
        prompt.length--;
    }
    if (ends_with(prompt, syntax->reasoning_opened)) {
        return PHASE_REASONING;
    }
    return ends_with(prompt, syntax->reasoning_closed) ? PHASE_ANSWER : PHASE_START;
}

bool reply_syntax_uses(const ReplySyntax *syntax, TextView spelling) {
    bool found =
        syntax->arguments == ARGUMENTS_GEMMA && text_equals(spelling, text_of(GEMMA_QUOTE));
    for (uint32_t i = 0; i < syntax->transition_count && spelling.length > 1; i++) {
        const char *pattern = syntax->transitions[i].pattern;
        found = found || memmem(pattern, strlen(pattern), spelling.data, spelling.length) != NULL;
    }
    return found;
}

bool reply_syntax_is_stray(const ReplySyntax *syntax, TextView spelling, MarkerPlace place) {
    return (place & USED) != 0 && syntax->strays != NULL &&
           memmem(syntax->strays, strlen(syntax->strays), spelling.data, spelling.length) != NULL;
}
