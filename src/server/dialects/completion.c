/* A choice is a script of steps. Each writes one unit of text, or one for every piece of the log.
 * A unit depends only on the cursor, so one that the client takes in parts is written again. */
#include "server/dialects/completion.h"

#include "server/dialects/logprobs.h"

#include <inttypes.h>

typedef struct Pen {
    Window *out;
    const ServedModel *served;
    const Exchange *exchange;
    const ChoiceCursor *at;
    int variant; /* the step's */
} Pen;

typedef struct Step {
    void (*once)(const Pen *);
    void (*each)(const Pen *, const Piece *);
    int variant;
} Step;

static bool has(const Pen *with, snug_part_kind kind) {
    return (with->exchange->answer.kinds >> kind & 1) != 0;
}

static bool is_scored(const Pen *with) {
    return with->exchange->request.alternatives >= 0;
}

static void put_head(const Pen *with) {
    const Exchange *exchange = with->exchange->first_choice;
    const Request *request = &exchange->request;
    const char *chat_object = request->stream ? "chat.completion.chunk" : "chat.completion";
    put_format(with->out,
               "%s{\"id\":\"%s-%s\",\"object\":\"%s\",\"created\":%" PRId64
               ",\"system_fingerprint\":\"snug-%s\",\"model\":",
               request->stream ? "data: " : "", request->is_chat ? "chatcmpl" : "cmpl",
               exchange->id, request->is_chat ? chat_object : "text_completion", exchange->created,
               snug_version());
    put_string(with->out, with->served->name);
}

static void open_choice(const Pen *with) {
    const Request *request = &with->exchange->request;
    if (request->stream || request->index == 0) {
        put_head(with);
        put(with->out, ",\"choices\":[");
    } else {
        put(with->out, ",");
    }
    put_format(with->out, "{\"index\":%u,", request->index);
}

static void put_usage(const Pen *with) {
    const Usage used = completion_usage(with->exchange->first_choice);
    put_format(with->out,
               ",\"usage\":{\"prompt_tokens\":%zu,\"completion_tokens\":%zu,\"total_tokens\":%zu,"
               "\"prompt_tokens_details\":{\"cached_tokens\":%zu}}",
               used.prompt_tokens, used.new_tokens, used.prompt_tokens + used.new_tokens,
               used.cached_tokens);
}

static void put_timing(Window *out, const char *name, size_t tokens, size_t timed, double seconds) {
    put_format(out, ",\"%s_n\":%zu,\"%s_ms\":%.3f,\"%s_per_second\":%.3f", name, tokens, name,
               seconds * 1e3, name, seconds > 0 ? (double)timed / seconds : 0);
}

static void close_choice(const Pen *with) {
    const snug_result *result = &with->exchange->result;
    const bool stopped =
        result->finish == SNUG_FINISH_END_TOKEN || result->finish == SNUG_FINISH_STOP_STRING;
    const char *stop_reason = has(with, SNUG_PART_CALL) ? "tool_calls" : "stop";
    put_format(with->out, ",\"finish_reason\":\"%s\"}", stopped ? stop_reason : "length");
}

/* The timings are under llama.cpp's names, which its clients show. */
static void close_choices(Window *out, const Exchange *timed) {
    const snug_result *result = &timed->result;
    const size_t evaluated = timed->request.prompt_tokens - result->reused_tokens;
    put_format(out, "],\"timings\":{\"cache_n\":%u", result->reused_tokens);
    put_timing(out, "prompt", evaluated, evaluated, result->prompt_seconds);
    put_timing(out, "predicted", result->new_tokens, size_sub(result->new_tokens, 1),
               result->decode_seconds);
    put(out, "}");
}

static void put_text(const Pen *with, const Piece *next) {
    put_escaped(with->out, next->part.text, next->part.text_length);
}

/* Leaves the arguments' string open. Mistral's templates take only ids of nine alphanumerics. */
static void open_call(const Pen *with, const Piece *next) {
    put_format(with->out, "\"id\":\"%.6s%03x\",\"type\":\"function\",\"function\":{\"name\":\"",
               with->exchange->id, with->at->calls & 0xfff);
    put_text(with, next);
    put(with->out, "\",\"arguments\":\"");
}

static void put_column_item(const Pen *with, LogprobsColumn column, const Piece *next) {
    logprobs_put_legacy(with->out, with->served->model, column, next,
                        with->exchange->request.prompt_characters + with->at->characters);
}

/* ---- Streams ---- */

static void close_event(const Pen *with) {
    put(with->out, with->exchange->request.include_usage ? ",\"usage\":null}\n\n" : "}\n\n");
}

static void close_chunk(const Pen *with) {
    put(with->out, ",\"finish_reason\":null}]");
    close_event(with);
}

static void stream_role(const Pen *with) {
    open_choice(with);
    put(with->out, "\"delta\":{\"role\":\"assistant\",\"content\":\"\",\"refusal\":null},"
                   "\"logprobs\":null");
    close_chunk(with);
}

static void put_delta(const Pen *with, const Piece *next) {
    Window *out = with->out;
    const snug_part_kind kind = next->part.kind;
    if (kind == SNUG_PART_CALL) {
        put_format(out, "\"tool_calls\":[{\"index\":%u,", with->at->calls);
        open_call(with, next);
        put(out, "\"}}]");
    } else if (kind == SNUG_PART_ARGUMENTS) {
        put_format(out, "\"tool_calls\":[{\"index\":%u,\"function\":{\"arguments\":\"",
                   with->at->calls - 1);
        put_text(with, next);
        put(out, "\"}}]");
    } else {
        put(out, kind == SNUG_PART_REASONING ? "\"reasoning_content\":\"" : "\"content\":\"");
        put_text(with, next);
        put(out, "\"");
    }
}

static void stream_delta(const Pen *with, const Piece *next) {
    open_choice(with);
    put(with->out, "\"delta\":{");
    put_delta(with, next);
    put(with->out, "},\"logprobs\":");
    if (next->score_count > 0) {
        put(with->out, "{\"content\":[");
        logprobs_put(with->out, with->served->model, next);
        put(with->out, "],\"refusal\":null}");
    } else {
        put(with->out, "null");
    }
    close_chunk(with);
}

static void stream_text(const Pen *with, const Piece *next) {
    open_choice(with);
    put(with->out, "\"text\":\"");
    put_text(with, next);
    put(with->out, "\",\"logprobs\":");
    for (int column = 0; next->score_count > 0 && column < COLUMN_COUNT; column++) {
        logprobs_open_column(with->out, column);
        put_column_item(with, column, next);
    }
    put(with->out, next->score_count > 0 ? "]}" : "null");
    close_chunk(with);
}

static void stream_end(const Pen *with) {
    const Exchange *exchange = with->exchange;
    if (exchange->failure.status != 0) {
        put(with->out, "data: ");
        rejection_write(&exchange->failure, with->out);
        put(with->out, "\n\n");
        return;
    }
    open_choice(with);
    put(with->out, exchange->request.is_chat ? "\"delta\":{}" : "\"text\":\"\"");
    put(with->out, ",\"logprobs\":null");
    close_choice(with);
    close_choices(with->out, exchange);
    close_event(with);
    EACH_CHOICE(exchange, other) {
        if (other != exchange && !other->written.ended) {
            return;
        }
    }
    if (exchange->request.include_usage) {
        put_head(with);
        put(with->out, ",\"choices\":[]");
        put_usage(with);
        put(with->out, "}\n\n");
    }
    put(with->out, "data: [DONE]\n\n");
}

/* ---- Whole responses ---- */

static bool content_is_null(const Pen *with) {
    return has(with, SNUG_PART_CALL) && !has(with, SNUG_PART_CONTENT);
}

static void open_message(const Pen *with) {
    open_choice(with);
    put(with->out, "\"message\":{\"role\":\"assistant\",\"refusal\":null,\"content\":");
    put(with->out, content_is_null(with) ? "null" : "\"");
}

static void each_text(const Pen *with, const Piece *next) {
    if ((int)next->part.kind == with->variant) {
        put_text(with, next);
    }
}

static void open_reasoning(const Pen *with) {
    put(with->out, content_is_null(with) ? "" : "\"");
    put(with->out, has(with, SNUG_PART_REASONING) ? ",\"reasoning_content\":\"" : "");
}

static void open_calls(const Pen *with) {
    put(with->out, has(with, SNUG_PART_REASONING) ? "\"" : "");
    put(with->out, has(with, SNUG_PART_CALL) ? ",\"tool_calls\":[" : "");
}

static void each_call(const Pen *with, const Piece *next) {
    if (next->part.kind == SNUG_PART_CALL) {
        put(with->out, with->at->calls > 0 ? "\"}},{" : "{");
        open_call(with, next);
    } else if (next->part.kind == SNUG_PART_ARGUMENTS) {
        put_text(with, next);
    }
}

static void close_message(const Pen *with) {
    put(with->out, has(with, SNUG_PART_CALL) ? "\"}}]},\"logprobs\":" : "},\"logprobs\":");
    put(with->out, is_scored(with) ? "{\"refusal\":null,\"content\":[" : "");
}

static void each_score(const Pen *with, const Piece *next) {
    if (next->score_count > 0) {
        put(with->out, with->at->items > 0 ? "," : "");
        logprobs_put(with->out, with->served->model, next);
    }
}

static void open_text(const Pen *with) {
    open_choice(with);
    put(with->out, "\"text\":\"");
}

static void open_column(const Pen *with) {
    put(with->out, with->variant == 0 ? "\",\"logprobs\":" : "");
    if (is_scored(with)) {
        logprobs_open_column(with->out, with->variant);
    }
}

static void each_in_column(const Pen *with, const Piece *next) {
    if (next->score_count > 0) {
        put(with->out, with->at->items > 0 ? "," : "");
        put_column_item(with, with->variant, next);
    }
}

static void close_whole(const Pen *with) {
    put(with->out, is_scored(with) ? "]}" : "null");
    close_choice(with);
    if (with->exchange->next_choice == NULL) {
        close_choices(with->out, with->exchange->first_choice);
        put_usage(with);
        put(with->out, "}");
    }
}

/* ---- Scripts ---- */

static const Step streamed_chat[] = {
    {.once = stream_role}, {.each = stream_delta}, {.once = stream_end}, {0}};

static const Step streamed_text[] = {{.each = stream_text}, {.once = stream_end}, {0}};

static const Step whole_chat[] = {
    {.once = open_message},   {.each = each_text, .variant = SNUG_PART_CONTENT},
    {.once = open_reasoning}, {.each = each_text, .variant = SNUG_PART_REASONING},
    {.once = open_calls},     {.each = each_call},
    {.once = close_message},  {.each = each_score},
    {.once = close_whole},    {0}};

static const Step whole_text[] = {{.once = open_text},
                                  {.each = each_text, .variant = SNUG_PART_CONTENT},
                                  {.once = open_column, .variant = COLUMN_TOKENS},
                                  {.each = each_in_column, .variant = COLUMN_TOKENS},
                                  {.once = open_column, .variant = COLUMN_SCORES},
                                  {.each = each_in_column, .variant = COLUMN_SCORES},
                                  {.once = open_column, .variant = COLUMN_ALTERNATIVES},
                                  {.each = each_in_column, .variant = COLUMN_ALTERNATIVES},
                                  {.once = open_column, .variant = COLUMN_OFFSETS},
                                  {.each = each_in_column, .variant = COLUMN_OFFSETS},
                                  {.once = close_whole},
                                  {0}};

static const Step *script_of(const Request *request) {
    if (request->is_chat) {
        return request->stream ? streamed_chat : whole_chat;
    }
    return request->stream ? streamed_text : whole_text;
}

/* Writes the unit at the cursor and moves past it. False if it has not been generated yet. */
static bool write_unit(const ServedModel *served, const Exchange *exchange, ChoiceCursor *at,
                       Window *out) {
    const Step *now = script_of(&exchange->request) + at->step;
    const Pen with = {out, served, exchange, at, now->variant};
    Piece next;
    if (now->once != NULL) {
        now->once(&with);
    } else if (answer_read(&exchange->answer, &at->offset, &next)) {
        now->each(&with, &next);
        at->calls += next.part.kind == SNUG_PART_CALL;
        if (next.score_count > 0) {
            at->items++;
            at->characters += logprobs_characters(served->model, &next);
        }
        return true;
    } else if (!exchange->finished) {
        return false;
    }
    *at = (ChoiceCursor){.step = at->step + 1, .ended = !now[1].once && !now[1].each};
    return true;
}

static size_t write_choice(const ServedModel *served, Exchange *exchange, char *out,
                           size_t capacity) {
    ChoiceCursor *at = &exchange->written;
    size_t written = 0;
    while (!at->ended && written < capacity) {
        Window rest = {.data = out + written, .capacity = capacity - written, .start = at->sent};
        ChoiceCursor after = *at;
        if (!write_unit(served, exchange, &after, &rest)) {
            break;
        }
        if (rest.length > rest.start + rest.capacity) {
            at->sent += rest.capacity;
            return capacity;
        }
        written += rest.length - rest.start;
        *at = after;
        at->sent = 0;
    }
    return written;
}

/* The choices of a stream take turns, but a unit that has begun is ended first. */
size_t completion_write(const ServedModel *served, Exchange *first, char *out, size_t capacity) {
    size_t written = 0;
    EACH_CHOICE(first, exchange) {
        if (exchange->written.sent > 0) {
            written = write_choice(served, exchange, out, capacity);
        }
    }
    EACH_CHOICE(first, exchange) {
        if (!completion_has_ended(first)) {
            written += write_choice(served, exchange, out + written, capacity - written);
        }
    }
    return written;
}

uint64_t completion_length(const ServedModel *served, const Exchange *first) {
    Window nowhere = {0};
    EACH_CHOICE(first, exchange) {
        ChoiceCursor at = {0};
        while (!at.ended && write_unit(served, exchange, &at, &nowhere)) {
        }
    }
    return nowhere.length;
}

const Rejection *completion_failure(const Exchange *first) {
    EACH_CHOICE(first, exchange) {
        if (exchange->finished && exchange->failure.status != 0) {
            return &exchange->failure;
        }
    }
    return NULL;
}

bool completion_is_ready(const Exchange *first) {
    bool finished = true, has_text = false;
    EACH_CHOICE(first, exchange) {
        finished = finished && exchange->finished;
        has_text = has_text || atomic_load(&exchange->answer.size) > 0;
    }
    return finished || completion_failure(first) != NULL || (first->request.stream && has_text);
}

bool completion_has_news(const Exchange *first) {
    EACH_CHOICE(first, exchange) {
        if (!exchange->written.ended &&
            (exchange->finished ||
             atomic_load(&exchange->answer.size) != exchange->written.offset)) {
            return true;
        }
    }
    return false;
}

bool completion_has_ended(const Exchange *first) {
    bool ended = true;
    EACH_CHOICE(first, exchange) {
        if (exchange->written.ended && exchange->failure.status != 0) {
            return true;
        }
        ended = ended && exchange->written.ended;
    }
    return ended;
}

Usage completion_usage(const Exchange *first) {
    Usage total = {0};
    EACH_CHOICE(first, exchange) {
        if (!exchange->finished) {
            continue;
        }
        total.new_tokens += exchange->result.new_tokens;
        if (exchange->request.index % (uint32_t)exchange->request.answers_per_prompt == 0) {
            total.prompt_tokens += exchange->request.prompt_tokens;
            total.cached_tokens += exchange->result.reused_tokens;
        }
    }
    return total;
}
