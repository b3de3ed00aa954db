#include "server/dialects/parameters.h"

#include "base/utf8.h"
#include "os/socket.h"
#include "server/answer.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>

#define MAX_STOPS 64
#define MAX_STOP_BYTES 1024
#define MAX_BIASES 1024
#define MAX_BIAS 100
#define DEFAULT_COMPLETION_TOKENS 16

enum { CHAT = 1, TEXT = 2, BOTH = CHAT | TEXT };

typedef struct Parameter Parameter;

typedef struct Reading {
    Request *request;
    const ServedModel *served;
    Rejection *rejection;
    const Parameter *row;
} Reading;

struct Parameter {
    const char *name;
    unsigned routes;
    bool (*read)(const Reading *, const Value *given); /* NULL if there is nothing to do here */
    size_t offset;                                     /* into a request */
    double low, high;
    const char *only;   /* the one value that can be honoured, as JSON; NULL if there is none */
    const char *advice; /* on any other */
};

#define REJECT_VALUE(at, format, ...)                                                              \
    REJECT((at)->rejection, 400, "invalid_value", (at)->row->name, "'%s' must be " format,         \
           (at)->row->name, __VA_ARGS__)

static void *field(const Reading *at) {
    return (char *)at->request + at->row->offset;
}

static bool read_switch(const Reading *at, const Value *given) {
    *(bool *)field(at) = value_is_true(given);
    return given->kind == VALUE_BOOL || REJECT_VALUE(at, "%s", "true or false");
}

static bool read_real(const Reading *at, const Value *given) {
    double number;
    if (!value_as_real(given, &number) || !(number >= at->row->low && number <= at->row->high)) {
        return REJECT_VALUE(at, "a number from %g to %g", at->row->low, at->row->high);
    }
    *(float *)field(at) = (float)number;
    return true;
}

static bool read_whole(const Reading *at, const Value *given, int64_t *number) {
    return (value_as_integer(given, number) && (double)*number >= at->row->low &&
            (double)*number <= at->row->high) ||
           REJECT_VALUE(at, "an integer from %.0f to %.0f", at->row->low, at->row->high);
}

static bool read_integer(const Reading *at, const Value *given) {
    int64_t number;
    if (!read_whole(at, given, &number)) {
        return false;
    }
    *(int32_t *)field(at) = (int32_t)number;
    return true;
}

static bool read_max_tokens(const Reading *at, const Value *given) {
    int64_t *most = &at->request->options.max_tokens;
    return read_whole(at, given, most) &&
           (*most != 0 || !at->request->is_chat || REJECT_VALUE(at, "%s", "at least 1"));
}

static bool read_seed(const Reading *at, const Value *given) {
    int64_t seed;
    if (!value_as_integer(given, &seed)) {
        return REJECT_VALUE(at, "%s", "a signed 64-bit integer");
    }
    at->request->options.seed = (uint64_t)seed;
    at->request->has_seed = seed != -1; /* llama.cpp's clients mean "any" by -1 */
    return true;
}

static bool read_model(const Reading *at, const Value *given) {
    if (given->kind != VALUE_STRING) {
        return REJECT_VALUE(at, "%s", "a string");
    }
    return !at->served->name_required || value_is_string(given, at->served->name) ||
           REJECT(at->rejection, 404, "model_not_found", "model",
                  "there is no model '%.200s'; this server has '%s'", given->string,
                  at->served->name);
}

static bool read_tier(const Reading *at, const Value *given) {
    return value_is_string(given, "auto") || value_is_string(given, "default") ||
           REJECT_VALUE(at, "%s", "auto or default: there is one tier");
}

static bool read_logprobs(const Reading *at, const Value *given) {
    at->request->alternatives = value_is_true(given) ? 0 : -1;
    return given->kind == VALUE_BOOL || REJECT_VALUE(at, "%s", "true or false");
}

static bool read_top_logprobs(const Reading *at, const Value *given) {
    if (at->request->alternatives >= 0) {
        return read_integer(at, given);
    }
    int64_t count;
    return read_whole(at, given, &count) &&
           (count == 0 || REJECT_VALUE(at, "%s", "left out unless 'logprobs' is true"));
}

static bool read_legacy_logprobs(const Reading *at, const Value *given) {
    return (given->kind == VALUE_BOOL && !given->boolean) || read_integer(at, given);
}

static bool read_stream_options(const Reading *at, const Value *given) {
    if (given->kind != VALUE_OBJECT) {
        return REJECT_VALUE(at, "%s", "an object");
    }
    for (uint32_t i = 0; i < given->count; i++) {
        const Value *item = &given->items[i];
        const bool is_off =
            item->kind == VALUE_NULL || (item->kind == VALUE_BOOL && !item->boolean);
        if (strcmp(item->key, "include_usage") == 0 && (is_off || item->kind == VALUE_BOOL)) {
            at->request->include_usage = !is_off;
        } else if (!is_off) {
            return REJECT_VALUE(at, "without '%.100s': it takes a boolean 'include_usage'",
                                item->key);
        }
    }
    return true;
}

static bool read_stops(const Reading *at, const Value *given) {
    const Value *items = given->kind == VALUE_ARRAY ? given->items : given;
    const size_t count = given->kind == VALUE_ARRAY ? given->count : 1;
    size_t bytes = count * sizeof(char *);
    for (size_t i = 0; i < count; i++) {
        const Value *stop = &items[i];
        if (count > MAX_STOPS || stop->kind != VALUE_STRING || stop->count > MAX_STOP_BYTES ||
            strlen(stop->string) != stop->count ||
            !utf8_is_valid((TextView){stop->string, stop->count})) {
            return REJECT_VALUE(at, "a string or up to %d of them, each text of at most %d bytes",
                                MAX_STOPS, MAX_STOP_BYTES);
        }
        bytes += stop->count + 1;
    }
    const char **stops = request_alloc(at->request, bytes, at->rejection);
    if (stops == NULL) {
        return false;
    }
    snug_generate_options *options = &at->request->options;
    options->stops = stops;
    char *text = (char *)(stops + count);
    for (size_t i = 0; i < count; i++) {
        if (items[i].count > 0) {
            stops[options->stop_count++] = memcpy(text, items[i].string, items[i].count);
            text += items[i].count + 1;
        }
    }
    return true;
}

static bool read_bias(const Value *item, uint32_t vocabulary, snug_logit_bias *bias) {
    char *end;
    const unsigned long long token = strtoull(item->key, &end, 10);
    double amount;
    if (!isdigit((unsigned char)item->key[0]) || *end != '\0' || token >= vocabulary ||
        !value_as_real(item, &amount) || !(amount >= -MAX_BIAS && amount <= MAX_BIAS)) {
        return false;
    }
    *bias = (snug_logit_bias){(int32_t)token, (float)amount};
    return true;
}

static bool read_biases(const Reading *at, const Value *given) {
    const uint32_t vocabulary = snug_model_describe(at->served->model)->vocabulary;
    bool valid = given->kind == VALUE_OBJECT && given->count <= MAX_BIASES;
    if (valid) {
        snug_logit_bias *biases =
            request_alloc(at->request, given->count * sizeof *biases, at->rejection);
        if (biases == NULL) {
            return false;
        }
        at->request->options.biases = biases;
        at->request->options.bias_count = given->count;
        for (uint32_t i = 0; valid && i < given->count; i++) {
            valid = read_bias(&given->items[i], vocabulary, &biases[i]);
        }
    }
    return valid ||
           REJECT_VALUE(at, "an object from up to %d token ids below %u to numbers from -%d to %d",
                        MAX_BIASES, vocabulary, MAX_BIAS, MAX_BIAS);
}

/* Spells a value as compact JSON, as far as a default can reach. */
static void spell(const Value *given, Window *out) {
    double number;
    if (given->kind == VALUE_BOOL) {
        put(out, given->boolean ? "true" : "false");
    } else if (value_as_real(given, &number)) {
        put_format(out, "%.17g", number);
    } else if (given->kind == VALUE_STRING) {
        put_string(out, given->string);
    } else if (given->kind == VALUE_ARRAY && given->count <= 1) {
        put(out, "[");
        if (given->count == 1) {
            spell(given->items, out);
        }
        put(out, "]");
    } else {
        put(out, "?");
    }
}

static bool read_default(const Reading *at, const Value *given) {
    const Parameter *row = at->row;
    char text[32] = "";
    spell(given, &(Window){.data = text, .capacity = sizeof text - 1});
    return strcmp(text, row->only) == 0 ||
           REJECT(at->rejection, 400, "unsupported_value", row->name,
                  "'%s' can only be %s here: %s", row->name, row->only, row->advice);
}

#define READ(name, routes, reader)                                                                 \
    { name, routes, reader, 0, 0, 0, NULL, NULL }
#define FIELD(name, routes, reader, member, low, high)                                             \
    { name, routes, reader, offsetof(Request, member), low, high, NULL, NULL }
#define ONLY(name, routes, json, advice)                                                           \
    { name, routes, read_default, 0, 0, 0, json, advice }
#define SAMPLER_OFF(name, json) ONLY(name, BOTH, json, "there is no such sampler")
#define MAX_TOKENS(name) FIELD(name, BOTH, read_max_tokens, options, -1, 0x1p53)

/* They are read in this order, so a later spelling of a setting wins. */
static const Parameter parameters[] = {
    READ("model", BOTH, read_model),
    FIELD("stream", BOTH, read_switch, stream, 0, 0),
    READ("stream_options", BOTH, read_stream_options),
    FIELD("n", BOTH, read_integer, answers_per_prompt, 1, MAX_CHOICES),
    MAX_TOKENS("n_predict"),
    MAX_TOKENS("max_tokens"),
    MAX_TOKENS("max_completion_tokens"),
    FIELD("temperature", BOTH, read_real, options.temperature, 0, 2),
    FIELD("top_k", BOTH, read_integer, options.top_k, -1, INT32_MAX),
    FIELD("top_p", BOTH, read_real, options.top_p, 0, 1),
    FIELD("min_p", BOTH, read_real, options.min_p, 0, 1),
    FIELD("presence_penalty", BOTH, read_real, options.presence_penalty, -2, 2),
    FIELD("frequency_penalty", BOTH, read_real, options.frequency_penalty, -2, 2),
    FIELD("repetition_penalty", BOTH, read_real, options.repeat_penalty, 1e-3, 1e6),
    FIELD("repeat_penalty", BOTH, read_real, options.repeat_penalty, 1e-3, 1e6),
    FIELD("repeat_last_n", BOTH, read_integer, options.repeat_window, -1, INT32_MAX),
    FIELD("ignore_eos", BOTH, read_switch, options.ignore_end_tokens, 0, 0),
    FIELD("cache_prompt", BOTH, read_switch, cache_prompt, 0, 0),
    READ("seed", BOTH, read_seed),
    READ("service_tier", BOTH, read_tier),
    READ("stop", BOTH, read_stops),
    READ("logit_bias", BOTH, read_biases),
    READ("logprobs", CHAT, read_logprobs),
    FIELD("top_logprobs", CHAT, read_top_logprobs, alternatives, 0, MAX_ALTERNATIVES),
    FIELD("logprobs", TEXT, read_legacy_logprobs, alternatives, 0, MAX_ALTERNATIVES),

    /* These make the prompt. */
    READ("prompt", TEXT, NULL),
    READ("messages", CHAT, NULL),
    READ("tools", CHAT, NULL),
    READ("tool_choice", CHAT, NULL),
    READ("parallel_tool_calls", CHAT, NULL),
    READ("response_format", CHAT, NULL),
    READ("reasoning_effort", CHAT, NULL),
    READ("chat_template_kwargs", CHAT, NULL),
    READ("add_generation_prompt", CHAT, NULL),
    READ("continue_final_message", CHAT, NULL),

    /* These label a request, and ask for nothing. */
    READ("user", BOTH, NULL),
    READ("metadata", BOTH, NULL),
    READ("safety_identifier", BOTH, NULL),
    READ("prompt_cache_key", BOTH, NULL),

    ONLY("best_of", TEXT, "1", "ask for 'n' answers, and compare their logprobs"),
    ONLY("echo", TEXT, "false", "the prompt is not scored or returned"),
    ONLY("suffix", TEXT, "\"\"", "spell the model's fill-in-the-middle tokens in the prompt"),
    ONLY("store", BOTH, "false", "nothing is stored"),
    ONLY("modalities", CHAT, "[\"text\"]", "the model writes only text"),
    ONLY("verbosity", CHAT, "\"medium\"", "ask in a system message instead"),
    ONLY("functions", CHAT, "[]", "use 'tools'"),
    ONLY("function_call", CHAT, "\"none\"", "use 'tool_choice'"),

    /* Clients of llama.cpp and vLLM send these whether or not they are switched on. */
    SAMPLER_OFF("typical_p", "1"),
    SAMPLER_OFF("tfs_z", "1"),
    SAMPLER_OFF("top_a", "0"),
    SAMPLER_OFF("top_n_sigma", "-1"),
    SAMPLER_OFF("mirostat", "0"),
    SAMPLER_OFF("dynatemp_range", "0"),
    SAMPLER_OFF("dry_multiplier", "0"),
    SAMPLER_OFF("xtc_probability", "0"),
    SAMPLER_OFF("length_penalty", "1"),
    SAMPLER_OFF("use_beam_search", "false"),
    ONLY("n_probs", BOTH, "0", "use 'logprobs'"),
    ONLY("min_tokens", BOTH, "0", "'ignore_eos' goes on to 'max_tokens'"),
    ONLY("grammar", BOTH, "\"\"", "use a chat's 'response_format'"),
    ONLY("stop_token_ids", BOTH, "[]", "use 'stop'"),
    ONLY("include_stop_str_in_output", BOTH, "false", "an answer ends before its stop string"),
    ONLY("skip_special_tokens", BOTH, "true", "'logprobs' spells them"),
};

static bool check_names(const Value *body, unsigned route, Rejection *rejection) {
    for (uint32_t i = 0; i < body->count; i++) {
        const Value *item = &body->items[i];
        bool known = item->kind == VALUE_NULL;
        for (size_t row = 0; !known && row < COUNT_OF(parameters); row++) {
            known = (parameters[row].routes & route) && !strcmp(parameters[row].name, item->key);
        }
        if (!known) {
            return REJECT(rejection, 400, "unsupported_parameter", item->key,
                          "the parameter '%.200s' is not supported on this route. Leave it out",
                          item->key);
        }
    }
    return true;
}

bool parameters_read(Request *request, const ServedModel *served, const Value *body,
                     Rejection *rejection) {
    const unsigned route = request->is_chat ? CHAT : TEXT;
    snug_generate_options *options = &request->options;
    *options = served->defaults;
    options->stops = NULL; /* a request owns these */
    options->stop_count = 0;
    request->has_seed = served->seeded;
    request->cache_prompt = true;
    if (!request->is_chat && options->max_tokens < 0) {
        options->max_tokens = DEFAULT_COMPLETION_TOKENS;
    }
    request->alternatives = -1;
    request->answers_per_prompt = 1;
    if (!check_names(body, route, rejection)) {
        return false;
    }
    for (const Parameter *row = parameters; row < parameters + COUNT_OF(parameters); row++) {
        const Value *given = (row->routes & route) && row->read ? value_get(body, row->name) : NULL;
        if (given != NULL && !row->read(&(Reading){request, served, rejection, row}, given)) {
            return false;
        }
    }
    options->top_k = options->top_k < 0 ? 0 : options->top_k; /* vLLM's "off" */
    options->seed += request->index % (uint32_t)request->answers_per_prompt;
    request->choices = (uint32_t)request->answers_per_prompt;
    /* Log probabilities show the rounding that a draw would hide. */
    options->exact_reuse = request->has_seed || request->alternatives >= 0;
    options->cache_scope = request->key;
    options->no_prefix_cache = !request->cache_prompt;
    return request->has_seed || os_random(&options->seed, sizeof options->seed) == 0 ||
           REJECT(rejection, 500, "server_error", NULL,
                  "the system gave no random seed; send a 'seed'");
}
