#include "chat/probe.h"

#include "base/json.h"
#include "chat/adapt.h"

#include <string.h>

#define PROBE_BYTES MIB
#define SOUGHT "PROBE-4711"
#define OTHER "PROBE-4712"
#define SAYS(role, text) "{\"role\": \"" role "\", \"content\": \"" text "\"}"
#define CALLS(text)                                                                                \
    "{\"role\": \"assistant\", \"content\": \"" text                                               \
    "\", \"tool_calls\": [{\"id\": \"123456789\", "                                                \
    "\"type\": \"function\", \"function\": {\"name\": \"" OTHER "\", \"arguments\": {}}}]}, "      \
    "{\"role\": \"tool\", \"tool_call_id\": \"123456789\", \"name\": \"f\", \"content\": \"b\"}"
#define REQUEST(messages) "{\"messages\": [" messages "]}"
#define AFTER_QUESTION(messages) REQUEST(SAYS("user", "a") "," messages)

static const char with_string[] = REQUEST(SAYS("user", SOUGHT));
static const char with_parts[] =
    REQUEST("{\"role\": \"user\", \"content\": [{\"type\": \"text\", \"text\": \"" SOUGHT "\"}]}");
static const char with_system[] = REQUEST(SAYS("system", SOUGHT) "," SAYS("user", "a") "," SAYS(
    "assistant", OTHER) "," SAYS("user", "b"));
static const char with_text_and_call[] = AFTER_QUESTION(CALLS(SOUGHT));
static const char with_finished_turn[] =
    AFTER_QUESTION(CALLS(SOUGHT) "," SAYS("assistant", "c") "," SAYS("user", "d"));

typedef struct Prober {
    const snug_chat *chat;
    const ChatVariant *variant;
    RepairSet repairs;
    Ledger ledger;
    bool hit_limit; /* so another probe would only take as long */
} Prober;

static const char *find(const JinjaOutput *output, const char *text) {
    return output->text.size > 0 ? memmem(output->text.data, output->text.size, text, strlen(text))
                                 : NULL;
}

/* Empty if the template fails. */
static JinjaOutput render_probe(Prober *prober, const char *json) {
    Arena arena = {.ledger = &prober->ledger};
    const Value *body;
    ChatRequest request;
    JinjaOutput output = {0};
    if (!prober->hit_limit &&
        json_parse(&arena, "a probe", json, strlen(json), &body, NULL) == SNUG_OK &&
        request_check(prober->chat, body, &request, NULL) == SNUG_OK) {
        request.variant = prober->variant;
        request.repairs = prober->repairs;
        (void)adapt_render_again(&request, &prober->ledger, &output);
        prober->hit_limit = output.hit_limit;
    }
    arena_release(&arena);
    return output;
}

/* A template that knows only strings prints a list of parts as Python would, and one that knows
 * only parts prints nothing of a string. */
static void probe_content(Prober *prober, ChatVariant *variant) {
    variant->takes_strings = variant->takes_parts = true;
    JinjaOutput of_string = render_probe(prober, with_string);
    JinjaOutput of_parts = render_probe(prober, with_parts);
    variant->takes_strings = find(&of_string, SOUGHT) != NULL;
    variant->takes_parts = find(&of_parts, SOUGHT) != NULL &&
                           (!variant->takes_strings ||
                            text_equals(buffer_text(&of_string.text), buffer_text(&of_parts.text)));
    jinja_output_release(&of_string);
    jinja_output_release(&of_parts);
}

static void probe_system(Prober *prober, ChatVariant *variant) {
    JinjaOutput output = render_probe(prober, with_system);
    const char *system = find(&output, SOUGHT), *answer = find(&output, OTHER);
    variant->moves_system = system != NULL && answer != NULL && system > answer;
    jinja_output_release(&output);
}

static bool shows(Prober *prober, const char *json, const char *text) {
    JinjaOutput output = render_probe(prober, json);
    const bool is_found = find(&output, text) != NULL;
    jinja_output_release(&output);
    return is_found;
}

static void probe_calls(Prober *prober, ChatVariant *variant) {
    variant->reasons_beside_calls = shows(prober, with_text_and_call, SOUGHT) &&
                                    shows(prober, with_finished_turn, OTHER) &&
                                    !shows(prober, with_finished_turn, SOUGHT);
}

void probe_template(const snug_chat *chat, ChatVariant *variant) {
    Prober prober = {.chat = chat, .variant = variant};
    ledger_init(&prober.ledger, PROBE_BYTES);
    probe_content(&prober, variant);
    prober.repairs = REPAIR_BIT(REPAIR_EMPTY_TOOLS); /* for a template that is only for tools */
    probe_system(&prober, variant);
    probe_calls(&prober, variant);
}
