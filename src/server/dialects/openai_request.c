/* Parses the bodies of OpenAI's chat completions and legacy completions. */
#include "base/utf8.h"
#include "server/dialects/openai.h"
#include "server/dialects/parameters.h"

#include <string.h>

#define DEFAULT_COMPLETION_TOKENS 16

static bool read_chat_max_tokens(const Argument *arg) {
    return parameter_read_int64(arg) &&
           (arg->request->options.max_tokens != 0 || REJECT_ARGUMENT(arg, "%s", "at least 1"));
}

/* vLLM's clients switch top_k off with -1, which becomes the 0 that Snug uses for that. */
static bool read_top_k(const Argument *arg) {
    const bool valid = parameter_read_int32(arg);
    int32_t *top_k = &arg->request->options.top_k;
    *top_k = *top_k < 0 ? 0 : *top_k;
    return valid;
}

static bool read_service_tier(const Argument *arg) {
    return value_is_string(arg->value, "auto") || value_is_string(arg->value, "default") ||
           REJECT_ARGUMENT(arg, "%s", "auto or default: there is one tier");
}

static bool read_chat_logprobs(const Argument *arg) {
    arg->request->top_logprobs = value_is_true(arg->value) ? 0 : -1;
    return arg->value->kind == VALUE_BOOL || REJECT_ARGUMENT(arg, "%s", "true or false");
}

static bool read_top_logprobs(const Argument *arg) {
    int32_t *top_logprobs = &arg->request->top_logprobs;
    const bool has_logprobs = *top_logprobs >= 0;
    const bool valid = parameter_read_int32(arg) &&
                       (has_logprobs || *top_logprobs == 0 ||
                        REJECT_ARGUMENT(arg, "%s", "left out unless 'logprobs' is true"));
    *top_logprobs = has_logprobs ? *top_logprobs : -1;
    return valid;
}

static bool is_off(const Value *value) {
    return value->kind == VALUE_NULL || (value->kind == VALUE_BOOL && !value->boolean);
}

static bool read_legacy_logprobs(const Argument *arg) {
    return is_off(arg->value) || parameter_read_int32(arg);
}

static bool read_stream_options(const Argument *arg) {
    if (arg->value->kind != VALUE_OBJECT) {
        return REJECT_ARGUMENT(arg, "%s", "an object");
    }
    for (uint32_t i = 0; i < arg->value->count; i++) {
        const Value *member = &arg->value->items[i];
        if (strcmp(member->key, "include_usage") == 0 &&
            (is_off(member) || member->kind == VALUE_BOOL)) {
            arg->request->stream_usage = !is_off(member);
        } else if (!is_off(member)) {
            return REJECT_ARGUMENT(arg, "without '%.100s': it takes a boolean 'include_usage'",
                                   member->key);
        }
    }
    return true;
}

#define SWITCH(name, field) PARAMETER_FIELD(name, parameter_read_bool, field, 0, 0)
#define FLOAT(name, option, low, high)                                                             \
    PARAMETER_FIELD(name, parameter_read_float, options.option, low, high)
#define MAX_TOKENS(name, reader) PARAMETER_FIELD(name, reader, options.max_tokens, -1, 0x1p53)
#define SAMPLER_OFF(name, json) ONLY_DEFAULT(name, json, "there is no such sampler")

static const Parameter shared_parameters[] = {
    {.name = "model"},
    SWITCH("stream", stream),
    {"stream_options", .read = read_stream_options},
    PARAMETER_FIELD("n", parameter_read_int32, answers_per_prompt, 1, MAX_CHOICES),
    FLOAT("temperature", temperature, 0, 2),
    PARAMETER_FIELD("top_k", read_top_k, options.top_k, -1, INT32_MAX),
    FLOAT("top_p", top_p, 0, 1),
    FLOAT("min_p", min_p, 0, 1),
    FLOAT("presence_penalty", presence_penalty, -2, 2),
    FLOAT("frequency_penalty", frequency_penalty, -2, 2),
    FLOAT("repetition_penalty", repeat_penalty, 1e-3, 1e6),
    FLOAT("repeat_penalty", repeat_penalty, 1e-3, 1e6),
    PARAMETER_FIELD("repeat_last_n", parameter_read_int32, options.repeat_window, -1, INT32_MAX),
    SWITCH("ignore_eos", options.ignore_end_tokens),
    SWITCH("cache_prompt", cache_prompt),
    {"seed", .read = parameter_read_seed},
    {"service_tier", .read = read_service_tier},
    {"stop", .read = parameter_read_stops},
    {"logit_bias", .read = parameter_read_logit_bias},
    {.name = "prediction"},
    ONLY_DEFAULT("store", "false", "nothing is stored"),

    /* These parameters only label a request, so the server accepts and ignores them. */
    {.name = "user"},
    {.name = "metadata"},
    {.name = "safety_identifier"},
    {.name = "prompt_cache_key"},

    /* Snug lacks these settings of other servers, and accepts only the value shown for each. */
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
    ONLY_DEFAULT("n_probs", "0", "use 'logprobs'"),
    ONLY_DEFAULT("min_tokens", "0", "'ignore_eos' goes on to 'max_tokens'"),
    ONLY_DEFAULT("grammar", "\"\"", "use a chat's 'response_format'"),
    ONLY_DEFAULT("stop_token_ids", "[]", "use 'stop'"),
    ONLY_DEFAULT("include_stop_str_in_output", "false", "an answer ends before its stop string"),
    ONLY_DEFAULT("skip_special_tokens", "true", "'logprobs' spells them"),
    {0}};

static const Parameter chat_parameters[] = {
    MAX_TOKENS("n_predict", read_chat_max_tokens),
    MAX_TOKENS("max_tokens", read_chat_max_tokens),
    MAX_TOKENS("max_completion_tokens", read_chat_max_tokens),
    {"logprobs", .read = read_chat_logprobs},
    PARAMETER_FIELD("top_logprobs", read_top_logprobs, top_logprobs, 0, MAX_TOP_LOGPROBS),
    ONLY_DEFAULT("modalities", "[\"text\"]", "the model writes only text"),
    ONLY_DEFAULT("verbosity", "\"medium\"", "ask in a system message instead"),
    ONLY_DEFAULT("functions", "[]", "use 'tools'"),
    ONLY_DEFAULT("function_call", "\"none\"", "use 'tool_choice'"),

    /* snug_turn_create_from_value reads these parameters when it builds the prompt. */
    {.name = "messages"},
    {.name = "tools"},
    {.name = "tool_choice"},
    {.name = "parallel_tool_calls"},
    {.name = "response_format"},
    {.name = "reasoning_effort"},
    {.name = "chat_template_kwargs"},
    {.name = "add_generation_prompt"},
    {.name = "continue_final_message"},
    {0}};

static const Parameter completion_parameters[] = {
    {.name = "prompt"},
    MAX_TOKENS("n_predict", parameter_read_int64),
    MAX_TOKENS("max_tokens", parameter_read_int64),
    MAX_TOKENS("max_completion_tokens", parameter_read_int64),
    PARAMETER_FIELD("logprobs", read_legacy_logprobs, top_logprobs, 0, MAX_TOP_LOGPROBS),
    ONLY_DEFAULT("best_of", "1", "ask for 'n' answers, and compare their logprobs"),
    ONLY_DEFAULT("echo", "false", "the prompt is not scored or returned"),
    ONLY_DEFAULT("suffix", "\"\"", "spell the model's fill-in-the-middle tokens in the prompt"),
    {0}};

#define REJECT_PREDICTION(parser, ...)                                                             \
    REJECT((parser)->rejection, REJECTED_INVALID_VALUE, "prediction", __VA_ARGS__)

static bool join_prediction(RequestParser *parser, const Value *parts) {
    size_t length = 0;
    for (uint32_t i = 0; i < parts->count; i++) {
        const Value *text = value_get(&parts->items[i], "text");
        if (!value_is_string(value_get(&parts->items[i], "type"), "text") ||
            value_as_string(text) == NULL) {
            return REJECT_PREDICTION(
                parser,
                "item %u of 'prediction.content' must be {\"type\": \"text\", \"text\": a string}",
                i);
        }
        length += text->count;
    }
    char *joined = arena_alloc(parser->arena, length + 1);
    if (joined == NULL) {
        snug_error error;
        return parser_check_status(
            parser, FAIL_MEMORY(parser->arena->ledger, "the prediction", &error), &error);
    }
    parser->prediction = (TextView){joined, length};
    for (uint32_t i = 0; i < parts->count; i++) {
        const TextView text = value_text(value_get(&parts->items[i], "text"));
        memcpy(joined, text.data, text.length);
        joined += text.length;
    }
    return true;
}

/* Reads a Predicted Output. */
static bool read_prediction(RequestParser *parser) {
    const Value *prediction = value_get(parser->body, "prediction");
    const Value *content = value_get(prediction, "content");
    if (prediction == NULL) {
        return true;
    }
    if (!value_is_string(value_get(prediction, "type"), "content")) {
        return REJECT_PREDICTION(parser,
                                 "'prediction' must be an object whose 'type' is \"content\"");
    }
    if (content == NULL || (content->kind != VALUE_STRING && content->kind != VALUE_ARRAY)) {
        return REJECT_PREDICTION(parser,
                                 "'prediction.content' must be a string or an array of text parts");
    }
    parser->prediction = value_text(content);
    return (content->kind == VALUE_STRING || join_prediction(parser, content)) &&
           (utf8_is_valid(parser->prediction) ||
            REJECT_PREDICTION(parser, "'prediction.content' is not valid Unicode"));
}

bool openai_parse_chat(RequestParser *parser) {
    static const Parameter *const tables[] = {shared_parameters, chat_parameters, NULL};
    parser->request->prompt_parameter = "messages";
    parser->request->answers_parameter = "n";
    parser->conversation = parser->body; /* Snug's chat API takes OpenAI's shape as it is */
    return parameters_parse(parser, tables, -1) && read_prediction(parser);
}

static bool is_prompt(const Value *value) {
    return value != NULL && (value->kind == VALUE_STRING || value->kind == VALUE_ARRAY);
}

static bool read_prompts(RequestParser *parser) {
    const Value *prompt = value_get(parser->body, "prompt");
    if (!is_prompt(prompt)) {
        return REJECT(parser->rejection, REJECTED_INVALID_VALUE, "prompt",
                      "'prompt' must be a string or an array of token ids");
    }
    const bool is_list = value_array_length(prompt) > 0 && is_prompt(prompt->items);
    parser->prompts = is_list ? prompt->items : prompt;
    parser->prompt_count = is_list ? prompt->count : 1;
    for (uint32_t i = 0; i < parser->prompt_count; i++) {
        if (!is_prompt(&parser->prompts[i])) {
            return REJECT(parser->rejection, REJECTED_INVALID_VALUE, "prompt",
                          "each of several prompts must be a string or an array of token ids");
        }
    }
    return true;
}

bool openai_parse_completion(RequestParser *parser) {
    static const Parameter *const tables[] = {shared_parameters, completion_parameters, NULL};
    parser->request->prompt_parameter = "prompt";
    parser->request->answers_parameter = "n";
    return parameters_parse(parser, tables, DEFAULT_COMPLETION_TOKENS) && read_prompts(parser) &&
           read_prediction(parser);
}
