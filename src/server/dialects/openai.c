/* Writes answers, errors and models in OpenAI's shapes. */
#include "server/dialects/openai.h"

#include "base/size.h"
#include "base/utf8.h"

/* Nine significant digits are enough for a client to read back the exact float. */
#define LOGPROB_DIGITS 9
#define EVENT_STREAM_TYPE "text/event-stream; charset=utf-8"
#define KEEP_ALIVE_COMMENT ": keep-alive\n\n"

static void write_error(JsonWriter *out, const Rejection *rejection) {
    const char *type = rejection->http_status >= 500      ? "server_error"
                       : rejection->kind == REJECTED_BUSY ? "rate_limit_error"
                                                          : "invalid_request_error";
    json_open_object(out, NULL);
    json_open_object(out, "error");
    json_write_string(out, "message", rejection->message);
    json_write_string(out, "type", type);
    json_write_string(out, "param", rejection->parameter[0] != '\0' ? rejection->parameter : NULL);
    json_write_string(out, "code", rejection->code);
    if (rejection->kind == REJECTED_CONTEXT_EXCEEDED) {
        json_write_count(out, "prompt_tokens", rejection->prompt_tokens);
        json_write_count(out, "context_tokens", rejection->context_tokens);
    }
    json_close_object(out);
    json_close_object(out);
}

void openai_write_model(JsonWriter *out, const ServedModel *served) {
    json_open_object(out, NULL);
    json_write_string(out, "object", "model");
    json_write_string(out, "owned_by", "snug");
    json_write_string(out, "id", served->name);
    json_write_integer(out, "created", served->loaded_at);
    json_write_count(out, "max_model_len", snug_plan_describe(served->plan)->context);
    json_close_object(out);
}

void openai_write_models(JsonWriter *out, const ModelRegistry *registry) {
    json_open_object(out, NULL);
    json_write_string(out, "object", "list");
    json_open_array(out, "data");
    openai_write_model(out, registry->served);
    json_close_array(out);
    json_close_object(out);
}

/* ---- The envelope around the choices, shared by chat and legacy completions ---- */

/* The prefix of an API's response ids, and its "object" in whole and in streamed responses. */
typedef struct Labels {
    const char *id_prefix, *whole_object, *stream_object;
} Labels;

static const Labels chat_labels = {"chatcmpl", "chat.completion", "chat.completion.chunk"};
static const Labels completion_labels = {"cmpl", "text_completion", "text_completion"};

static bool has_part(const StepContext *context, snug_part_kind kind) {
    return (context->choice->answer.part_kinds >> kind & 1) != 0;
}

/* Opens a whole response or one event of a stream, up to the start of its array of choices. */
static void open_envelope(const StepContext *context, const Labels *labels) {
    const Request *request = context->request;
    JsonWriter *out = context->out;
    write_raw(out, request->stream ? "data: " : "");
    json_open_object(out, NULL);
    json_write_formatted(out, "id", "\"%s-%s\"", labels->id_prefix, request->choices->id);
    json_write_string(out, "object",
                      request->stream ? labels->stream_object : labels->whole_object);
    json_write_integer(out, "created", request->created);
    json_write_string(out, "system_fingerprint", "snug-" SNUG_VERSION);
    json_write_string(out, "model", request->served->name);
    json_open_array(out, "choices");
}

static void open_choice(const StepContext *context, const Labels *labels) {
    if (context->request->stream || choice_index(context->choice) == 0) {
        open_envelope(context, labels);
    }
    json_open_object(context->out, NULL);
    json_write_count(context->out, "index", choice_index(context->choice));
}

static void close_finished_choice(const StepContext *context) {
    const snug_finish finish = context->choice->result.finish;
    const bool stopped = finish == SNUG_FINISH_END_TOKEN || finish == SNUG_FINISH_STOP_STRING;
    const char *stop_reason = has_part(context, SNUG_PART_CALL) ? "tool_calls" : "stop";
    json_write_string(context->out, "finish_reason", stopped ? stop_reason : "length");
    json_close_object(context->out);
}

static void write_usage(const StepContext *context) {
    const TokenUsage usage = request_usage(context->request);
    JsonWriter *out = context->out;
    json_open_object(out, "usage");
    json_write_count(out, "prompt_tokens", usage.prompt_tokens);
    json_write_count(out, "completion_tokens", usage.new_tokens);
    json_write_count(out, "total_tokens", usage.prompt_tokens + usage.new_tokens);
    json_open_object(out, "prompt_tokens_details");
    json_write_count(out, "cached_tokens", usage.cached_tokens);
    json_close_object(out);
    json_open_object(out, "completion_tokens_details");
    json_write_count(out, "accepted_prediction_tokens", usage.accepted_prediction_tokens);
    json_write_count(out, "rejected_prediction_tokens", usage.rejected_prediction_tokens);
    json_close_object(out);
    json_close_object(out);
}

static double per_second(uint64_t tokens, double seconds) {
    return seconds > 0 ? (double)tokens / seconds : 0;
}

/* Writes the speeds of prefill and decode under llama.cpp's names, which its clients display. */
static void write_timings(JsonWriter *out, const Choice *choice) {
    const snug_result *result = &choice->result;
    const size_t prefilled = choice->prompt_tokens - result->reused_tokens;
    json_open_object(out, "timings");
    json_write_count(out, "cache_n", result->reused_tokens);
    json_write_count(out, "prompt_n", prefilled);
    json_write_formatted(out, "prompt_ms", "%.3f", result->prompt_seconds * 1e3);
    json_write_formatted(out, "prompt_per_second", "%.3f",
                         per_second(prefilled, result->prompt_seconds));
    json_write_count(out, "predicted_n", result->new_tokens);
    json_write_formatted(out, "predicted_ms", "%.3f", result->decode_seconds * 1e3);
    json_write_formatted(out, "predicted_per_second", "%.3f",
                         per_second(size_sub(result->new_tokens, 1), result->decode_seconds));
    json_close_object(out);
}

/* Closes the "logprobs" object after its last array, or writes null if it was not opened. */
static void close_logprobs(JsonWriter *out, bool is_open) {
    if (is_open) {
        json_close_array(out);
        json_close_object(out);
    } else {
        json_write_null(out, "logprobs");
    }
}

static void close_whole_choice(const StepContext *context) {
    JsonWriter *out = context->out;
    close_logprobs(out, context->request->top_logprobs >= 0);
    close_finished_choice(context);
    if (choice_index(context->choice) + 1 == context->request->choice_count) {
        json_close_array(out);
        write_timings(out, context->request->choices);
        write_usage(context);
        json_close_object(out);
    }
}

static void close_event(const StepContext *context) {
    if (context->request->stream_usage) {
        json_write_null(context->out, "usage");
    }
    json_close_object(context->out);
    write_raw(context->out, "\n\n");
}

/* Ends a streamed event whose choice has not finished yet. */
static void close_chunk(const StepContext *context, bool has_logprobs) {
    close_logprobs(context->out, has_logprobs);
    json_write_null(context->out, "finish_reason");
    json_close_object(context->out);
    json_close_array(context->out);
    close_event(context);
}

/* Writes a choice's last event: its error, or else its finish reason and a member `key` whose JSON
 * value is `empty`. If all choices have now ended without an error, it also writes [DONE]. */
static void end_streamed_choice(const StepContext *context, const Labels *labels, const char *key,
                                const char *empty) {
    JsonWriter *out = context->out;
    if (context->choice->failure.kind != NOT_REJECTED) {
        write_raw(out, "data: ");
        write_error(out, &context->choice->failure);
        write_raw(out, "\n\n");
        return;
    }
    open_choice(context, labels);
    json_write_formatted(out, key, "%s", empty);
    json_write_null(out, "logprobs");
    close_finished_choice(context);
    json_close_array(out);
    write_timings(out, context->choice);
    close_event(context);
    EACH_CHOICE(context->request, other) {
        if (other != context->choice && !other->cursor.ended) {
            return;
        }
    }
    if (context->request->stream_usage) {
        open_envelope(context, labels);
        json_close_array(out);
        write_usage(context);
        json_close_object(out);
        write_raw(out, "\n\n");
    }
    write_raw(out, "data: [DONE]\n\n");
}

/* Appends the delta's text to the open JSON string, if the delta's kind is `context->variant`. */
static void append_text(const StepContext *context, const AnswerDelta *delta) {
    if ((int)delta->kind == context->variant) {
        json_append_string(context->out, delta->text);
    }
}

/* ---- Chat completions ---- */

static void open_logprob(const StepContext *context, TokenLogprob entry) {
    TokenSpelling spelling;
    const TextView token = request_spell_token(context->request, entry.token, &spelling);
    json_open_object(context->out, NULL);
    json_write_text(context->out, "token", token);
    json_write_real(context->out, "logprob", entry.logprob, LOGPROB_DIGITS);
    json_open_array(context->out, "bytes");
    for (size_t i = 0; i < token.length; i++) {
        json_write_count(context->out, NULL, (uint8_t)token.data[i]);
    }
    json_close_array(context->out);
}

static void open_chat_logprobs(JsonWriter *out) {
    json_open_object(out, "logprobs");
    json_write_null(out, "refusal");
    json_open_array(out, "content");
}

static void write_chat_logprob(const StepContext *context, const AnswerDelta *delta) {
    if (delta->logprob_count == 0) {
        return;
    }
    open_logprob(context, delta->logprobs[0]);
    json_open_array(context->out, "top_logprobs");
    for (uint32_t i = 1; i < delta->logprob_count; i++) {
        open_logprob(context, delta->logprobs[i]);
        json_close_object(context->out);
    }
    json_close_array(context->out);
    json_close_object(context->out);
}

/* Opens an item of "tool_calls", and leaves its "arguments" string open. In a stream, a `delta` of
 * arguments gives an item without id or name, which continues the previous call. */
static void open_tool_call(const StepContext *context, const AnswerDelta *delta) {
    JsonWriter *out = context->out;
    const bool is_new = delta->kind == SNUG_PART_CALL;
    json_open_object(out, NULL);
    if (context->request->stream) {
        json_write_count(out, "index", context->cursor->calls - !is_new);
    }
    if (is_new) {
        /* Mistral's templates accept only ids of nine letters and digits. */
        json_write_formatted(out, "id", "\"%.6s%03x\"", context->choice->id,
                             context->cursor->calls & 0xfff);
        json_write_string(out, "type", "function");
    }
    json_open_object(out, "function");
    if (is_new) {
        json_write_text(out, "name", delta->text);
    }
    json_open_string(out, "arguments");
    json_append_string(out, is_new ? TEXT_LITERAL("") : delta->text);
}

static void close_tool_call(JsonWriter *out) {
    json_close_string(out);
    json_close_object(out);
    json_close_object(out);
}

static void stream_role(const StepContext *context) {
    open_choice(context, &chat_labels);
    json_write_formatted(context->out, "delta",
                         "{\"role\":\"assistant\",\"content\":\"\",\"refusal\":null}");
    close_chunk(context, false);
}

static void stream_chat_delta(const StepContext *context, const AnswerDelta *delta) {
    JsonWriter *out = context->out;
    open_choice(context, &chat_labels);
    json_open_object(out, "delta");
    if (delta->kind == SNUG_PART_CALL || delta->kind == SNUG_PART_ARGUMENTS) {
        json_open_array(out, "tool_calls");
        open_tool_call(context, delta);
        close_tool_call(out);
        json_close_array(out);
    } else {
        json_write_text(out, delta->kind == SNUG_PART_REASONING ? "reasoning_content" : "content",
                        delta->text);
    }
    json_close_object(out);
    if (delta->logprob_count > 0) {
        open_chat_logprobs(out);
        write_chat_logprob(context, delta);
    }
    close_chunk(context, delta->logprob_count > 0);
}

static void end_chat_stream(const StepContext *context) {
    end_streamed_choice(context, &chat_labels, "delta", "{}");
}

/* A message that has only tool calls has null for its content, not an empty string. */
static bool has_content(const StepContext *context) {
    return has_part(context, SNUG_PART_CONTENT) || !has_part(context, SNUG_PART_CALL);
}

static void open_message(const StepContext *context) {
    open_choice(context, &chat_labels);
    json_open_object(context->out, "message");
    json_write_string(context->out, "role", "assistant");
    json_write_null(context->out, "refusal");
    if (has_content(context)) {
        json_open_string(context->out, "content");
    } else {
        json_write_null(context->out, "content");
    }
}

static void open_reasoning(const StepContext *context) {
    if (has_content(context)) {
        json_close_string(context->out);
    }
    if (has_part(context, SNUG_PART_REASONING)) {
        json_open_string(context->out, "reasoning_content");
    }
}

static void open_tool_calls(const StepContext *context) {
    if (has_part(context, SNUG_PART_REASONING)) {
        json_close_string(context->out);
    }
    if (has_part(context, SNUG_PART_CALL)) {
        json_open_array(context->out, "tool_calls");
    }
}

static void append_tool_call(const StepContext *context, const AnswerDelta *delta) {
    if (delta->kind == SNUG_PART_CALL) {
        if (context->cursor->calls > 0) {
            close_tool_call(context->out);
        }
        open_tool_call(context, delta);
    } else if (delta->kind == SNUG_PART_ARGUMENTS) {
        json_append_string(context->out, delta->text);
    }
}

static void close_message(const StepContext *context) {
    if (has_part(context, SNUG_PART_CALL)) {
        close_tool_call(context->out);
        json_close_array(context->out);
    }
    json_close_object(context->out);
    if (context->request->top_logprobs >= 0) {
        open_chat_logprobs(context->out);
    }
}

static const Step whole_chat[] = {
    {.once = open_message},       {.each = append_text, .variant = SNUG_PART_CONTENT},
    {.once = open_reasoning},     {.each = append_text, .variant = SNUG_PART_REASONING},
    {.once = open_tool_calls},    {.each = append_tool_call},
    {.once = close_message},      {.each = write_chat_logprob},
    {.once = close_whole_choice}, {0}};
static const Step streamed_chat[] = {
    {.once = stream_role}, {.each = stream_chat_delta}, {.once = end_chat_stream}, {0}};

const Dialect openai_chat = {openai_parse_chat, whole_chat,         streamed_chat,
                             EVENT_STREAM_TYPE, KEEP_ALIVE_COMMENT, write_error};

/* ---- Legacy completions ---- */

/* A completion's logprobs are four parallel arrays, with an item in each for every token. */
enum { COLUMN_TOKENS, COLUMN_LOGPROBS, COLUMN_TOP_LOGPROBS, COLUMN_OFFSETS, COLUMN_COUNT };

static void open_column(JsonWriter *out, int column) {
    static const char *const names[COLUMN_COUNT] = {"tokens", "token_logprobs", "top_logprobs",
                                                    "text_offset"};
    if (column == 0) {
        json_open_object(out, "logprobs");
    } else {
        json_close_array(out);
    }
    json_open_array(out, names[column]);
}

static void write_legacy_token(const StepContext *context, int32_t id) {
    TokenSpelling spelling;
    const TextView token = request_spell_token(context->request, id, &spelling);
    json_open_string(context->out, NULL);
    json_append_string(context->out, text_of(utf8_is_valid(token) ? "" : "bytes:"));
    json_append_string(context->out, token);
    json_close_string(context->out);
}

/* Writes a member whose key is a token. A token may hold a NUL, so it cannot be passed as a key. */
static void write_legacy_member(const StepContext *context, TokenLogprob entry) {
    write_legacy_token(context, entry.token);
    write_raw(context->out, ":");
    json_write_real(context->out, NULL, entry.logprob, LOGPROB_DIGITS);
}

/* Writes a token's item in the logprobs array whose COLUMN_* value is `context->variant`. */
static void append_to_column(const StepContext *context, const AnswerDelta *delta) {
    if (delta->logprob_count == 0) {
        return;
    }
    const TokenLogprob sampled = delta->logprobs[0];
    JsonWriter *out = context->out;
    if (context->variant == COLUMN_TOKENS) {
        write_legacy_token(context, sampled.token);
    } else if (context->variant == COLUMN_LOGPROBS) {
        json_write_real(out, NULL, sampled.logprob, LOGPROB_DIGITS);
    } else if (context->variant == COLUMN_OFFSETS) {
        json_write_count(out, NULL,
                         context->choice->prompt_characters + context->cursor->characters);
    } else {
        bool has_sampled = false;
        json_open_object(out, NULL);
        for (uint32_t i = 1; i < delta->logprob_count; i++) {
            write_legacy_member(context, delta->logprobs[i]);
            has_sampled |= delta->logprobs[i].token == sampled.token;
        }
        if (!has_sampled) { /* the legacy API lists the sampled token even if it is unlikely */
            write_legacy_member(context, sampled);
        }
        json_close_object(out);
    }
}

static void stream_completion_delta(const StepContext *context, const AnswerDelta *delta) {
    open_choice(context, &completion_labels);
    json_write_text(context->out, "text", delta->text);
    StepContext column = *context;
    for (; delta->logprob_count > 0 && column.variant < COLUMN_COUNT; column.variant++) {
        open_column(context->out, column.variant);
        append_to_column(&column, delta);
    }
    close_chunk(context, delta->logprob_count > 0);
}

static void end_completion_stream(const StepContext *context) {
    end_streamed_choice(context, &completion_labels, "text", "\"\"");
}

static void open_text(const StepContext *context) {
    open_choice(context, &completion_labels);
    json_open_string(context->out, "text");
}

static void begin_column(const StepContext *context) {
    if (context->variant == 0) {
        json_close_string(context->out);
    }
    if (context->request->top_logprobs >= 0) {
        open_column(context->out, context->variant);
    }
}

static const Step whole_completion[] = {{.once = open_text},
                                        {.each = append_text, .variant = SNUG_PART_CONTENT},
                                        {.once = begin_column, .variant = COLUMN_TOKENS},
                                        {.each = append_to_column, .variant = COLUMN_TOKENS},
                                        {.once = begin_column, .variant = COLUMN_LOGPROBS},
                                        {.each = append_to_column, .variant = COLUMN_LOGPROBS},
                                        {.once = begin_column, .variant = COLUMN_TOP_LOGPROBS},
                                        {.each = append_to_column, .variant = COLUMN_TOP_LOGPROBS},
                                        {.once = begin_column, .variant = COLUMN_OFFSETS},
                                        {.each = append_to_column, .variant = COLUMN_OFFSETS},
                                        {.once = close_whole_choice},
                                        {0}};
static const Step streamed_completion[] = {
    {.each = stream_completion_delta}, {.once = end_completion_stream}, {0}};

const Dialect openai_completions = {openai_parse_completion, whole_completion,
                                    streamed_completion,     EVENT_STREAM_TYPE,
                                    KEEP_ALIVE_COMMENT,      write_error};
