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

typedef struct prober {
    const snug_chat *chat;
    const chat_variant *variant;
    repair_set repairs;
    ledger book;
    bool hit_limit; /* so another probe would only take as long */
} prober;

static const char *find(const jinja_output *output, const char *text) {
    return output->text.size > 0 ? memmem(output->text.data, output->text.size, text, strlen(text))
                                 : NULL;
}

/* Empty if the template fails. */
static jinja_output render_probe(prober *probe, const char *json) {
    arena memory = {.book = &probe->book};
    const value *body;
    chat_request request;
    jinja_output output = {0};
    if (!probe->hit_limit &&
        json_parse(&memory, "a probe", json, strlen(json), &body, NULL) == SNUG_OK &&
        request_check(probe->chat, body, &request, NULL) == SNUG_OK) {
        request.variant = probe->variant;
        request.repairs = probe->repairs;
        (void)adapt_render_again(&request, &probe->book, &output);
        probe->hit_limit = output.hit_limit;
    }
    arena_release(&memory);
    return output;
}

/* A template that knows only strings prints a list of parts as Python would, and one that knows
 * only parts prints nothing of a string. */
static void probe_content(prober *probe, chat_variant *variant) {
    variant->takes_strings = variant->takes_parts = true;
    jinja_output of_string = render_probe(probe, with_string);
    jinja_output of_parts = render_probe(probe, with_parts);
    variant->takes_strings = find(&of_string, SOUGHT) != NULL;
    variant->takes_parts = find(&of_parts, SOUGHT) != NULL &&
                           (!variant->takes_strings ||
                            text_equals(buffer_text(&of_string.text), buffer_text(&of_parts.text)));
    jinja_output_release(&of_string);
    jinja_output_release(&of_parts);
}

static void probe_system(prober *probe, chat_variant *variant) {
    jinja_output output = render_probe(probe, with_system);
    const char *system = find(&output, SOUGHT), *answer = find(&output, OTHER);
    variant->moves_system = system != NULL && answer != NULL && system > answer;
    jinja_output_release(&output);
}

static bool shows(prober *probe, const char *json, const char *text) {
    jinja_output output = render_probe(probe, json);
    const bool is_found = find(&output, text) != NULL;
    jinja_output_release(&output);
    return is_found;
}

static void probe_calls(prober *probe, chat_variant *variant) {
    variant->reasons_beside_calls = shows(probe, with_text_and_call, SOUGHT) &&
                                    shows(probe, with_finished_turn, OTHER) &&
                                    !shows(probe, with_finished_turn, SOUGHT);
}

void probe_template(const snug_chat *chat, chat_variant *variant) {
    prober probe = {.chat = chat, .variant = variant};
    ledger_init(&probe.book, PROBE_BYTES);
    probe_content(&probe, variant);
    probe.repairs = REPAIR_BIT(REPAIR_EMPTY_TOOLS); /* for a template that is only for tools */
    probe_system(&probe, variant);
    probe_calls(&probe, variant);
}
