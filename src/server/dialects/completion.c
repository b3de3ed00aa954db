/* A choice is a script of steps. Each writes one unit of text, or one for every piece of the log.
 * A unit depends only on the cursor, so one that the client takes in parts is written again. */
#include "server/dialects/completion.h"

#include "server/dialects/logprobs.h"

#include <inttypes.h>

typedef struct pen {
    window *out;
    const served *offer;
    const exchange *task;
    const choice_cursor *at;
    int variant; /* the step's */
} pen;

typedef struct step {
    void (*once)(const pen *);
    void (*each)(const pen *, const piece *);
    int variant;
} step;

static bool has(const pen *with, snug_part_kind kind) {
    return (with->task->log.kinds >> kind & 1) != 0;
}

static bool is_scored(const pen *with) {
    return with->task->asked.alternatives >= 0;
}

static void put_head(const pen *with) {
    const exchange *task = with->task->first_choice;
    const request *asked = &task->asked;
    const char *chat_object = asked->stream ? "chat.completion.chunk" : "chat.completion";
    put_format(with->out,
               "%s{\"id\":\"%s-%s\",\"object\":\"%s\",\"created\":%" PRId64
               ",\"system_fingerprint\":\"snug-%s\",\"model\":",
               asked->stream ? "data: " : "", asked->is_chat ? "chatcmpl" : "cmpl", task->id,
               asked->is_chat ? chat_object : "text_completion", task->created, snug_version());
    put_string(with->out, with->offer->name);
}

static void open_choice(const pen *with) {
    const request *asked = &with->task->asked;
    if (asked->stream || asked->index == 0) {
        put_head(with);
        put(with->out, ",\"choices\":[");
    } else {
        put(with->out, ",");
    }
    put_format(with->out, "{\"index\":%u,", asked->index);
}

static void put_usage(const pen *with) {
    const usage used = completion_usage(with->task->first_choice);
    put_format(with->out,
               ",\"usage\":{\"prompt_tokens\":%zu,\"completion_tokens\":%zu,\"total_tokens\":%zu,"
               "\"prompt_tokens_details\":{\"cached_tokens\":%zu}}",
               used.prompt_tokens, used.new_tokens, used.prompt_tokens + used.new_tokens,
               used.cached_tokens);
}

static void put_timing(window *out, const char *name, size_t tokens, size_t timed, double seconds) {
    put_format(out, ",\"%s_n\":%zu,\"%s_ms\":%.3f,\"%s_per_second\":%.3f", name, tokens, name,
               seconds * 1e3, name, seconds > 0 ? (double)timed / seconds : 0);
}

static void close_choice(const pen *with) {
    const snug_result *result = &with->task->result;
    const bool stopped =
        result->finish == SNUG_FINISH_END_TOKEN || result->finish == SNUG_FINISH_STOP_STRING;
    const char *stop_reason = has(with, SNUG_PART_CALL) ? "tool_calls" : "stop";
    put_format(with->out, ",\"finish_reason\":\"%s\"}", stopped ? stop_reason : "length");
}

/* The timings are under llama.cpp's names, which its clients show. */
static void close_choices(window *out, const exchange *timed) {
    const snug_result *result = &timed->result;
    const size_t evaluated = timed->asked.prompt_tokens - result->reused_tokens;
    put_format(out, "],\"timings\":{\"cache_n\":%u", result->reused_tokens);
    put_timing(out, "prompt", evaluated, evaluated, result->prompt_seconds);
    put_timing(out, "predicted", result->new_tokens, size_sub(result->new_tokens, 1),
               result->decode_seconds);
    put(out, "}");
}

static void put_text(const pen *with, const piece *next) {
    put_escaped(with->out, next->part.text, next->part.text_length);
}

/* Leaves the arguments' string open. Mistral's templates take only ids of nine alphanumerics. */
static void open_call(const pen *with, const piece *next) {
    put_format(with->out, "\"id\":\"%.6s%03x\",\"type\":\"function\",\"function\":{\"name\":\"",
               with->task->id, with->at->calls & 0xfff);
    put_text(with, next);
    put(with->out, "\",\"arguments\":\"");
}

static void put_column_item(const pen *with, logprobs_column column, const piece *next) {
    logprobs_put_legacy(with->out, with->offer->model, column, next,
                        with->task->asked.prompt_characters + with->at->characters);
}

/* ---- Streams ---- */

static void close_event(const pen *with) {
    put(with->out, with->task->asked.include_usage ? ",\"usage\":null}\n\n" : "}\n\n");
}

static void close_chunk(const pen *with) {
    put(with->out, ",\"finish_reason\":null}]");
    close_event(with);
}

static void stream_role(const pen *with) {
    open_choice(with);
    put(with->out, "\"delta\":{\"role\":\"assistant\",\"content\":\"\",\"refusal\":null},"
                   "\"logprobs\":null");
    close_chunk(with);
}

static void put_delta(const pen *with, const piece *next) {
    window *out = with->out;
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

static void stream_delta(const pen *with, const piece *next) {
    open_choice(with);
    put(with->out, "\"delta\":{");
    put_delta(with, next);
    put(with->out, "},\"logprobs\":");
    if (next->score_count > 0) {
        put(with->out, "{\"content\":[");
        logprobs_put(with->out, with->offer->model, next);
        put(with->out, "],\"refusal\":null}");
    } else {
        put(with->out, "null");
    }
    close_chunk(with);
}

static void stream_text(const pen *with, const piece *next) {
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

static void stream_end(const pen *with) {
    const exchange *task = with->task;
    if (task->failure.status != 0) {
        put(with->out, "data: ");
        rejection_write(&task->failure, with->out);
        put(with->out, "\n\n");
        return;
    }
    open_choice(with);
    put(with->out, task->asked.is_chat ? "\"delta\":{}" : "\"text\":\"\"");
    put(with->out, ",\"logprobs\":null");
    close_choice(with);
    close_choices(with->out, task);
    close_event(with);
    EACH_CHOICE(task, other) {
        if (other != task && !other->written.ended) {
            return;
        }
    }
    if (task->asked.include_usage) {
        put_head(with);
        put(with->out, ",\"choices\":[]");
        put_usage(with);
        put(with->out, "}\n\n");
    }
    put(with->out, "data: [DONE]\n\n");
}

/* ---- Whole responses ---- */

static bool content_is_null(const pen *with) {
    return has(with, SNUG_PART_CALL) && !has(with, SNUG_PART_CONTENT);
}

static void open_message(const pen *with) {
    open_choice(with);
    put(with->out, "\"message\":{\"role\":\"assistant\",\"refusal\":null,\"content\":");
    put(with->out, content_is_null(with) ? "null" : "\"");
}

static void each_text(const pen *with, const piece *next) {
    if ((int)next->part.kind == with->variant) {
        put_text(with, next);
    }
}

static void open_reasoning(const pen *with) {
    put(with->out, content_is_null(with) ? "" : "\"");
    put(with->out, has(with, SNUG_PART_REASONING) ? ",\"reasoning_content\":\"" : "");
}

static void open_calls(const pen *with) {
    put(with->out, has(with, SNUG_PART_REASONING) ? "\"" : "");
    put(with->out, has(with, SNUG_PART_CALL) ? ",\"tool_calls\":[" : "");
}

static void each_call(const pen *with, const piece *next) {
    if (next->part.kind == SNUG_PART_CALL) {
        put(with->out, with->at->calls > 0 ? "\"}},{" : "{");
        open_call(with, next);
    } else if (next->part.kind == SNUG_PART_ARGUMENTS) {
        put_text(with, next);
    }
}

static void close_message(const pen *with) {
    put(with->out, has(with, SNUG_PART_CALL) ? "\"}}]},\"logprobs\":" : "},\"logprobs\":");
    put(with->out, is_scored(with) ? "{\"refusal\":null,\"content\":[" : "");
}

static void each_score(const pen *with, const piece *next) {
    if (next->score_count > 0) {
        put(with->out, with->at->items > 0 ? "," : "");
        logprobs_put(with->out, with->offer->model, next);
    }
}

static void open_text(const pen *with) {
    open_choice(with);
    put(with->out, "\"text\":\"");
}

static void open_column(const pen *with) {
    put(with->out, with->variant == 0 ? "\",\"logprobs\":" : "");
    if (is_scored(with)) {
        logprobs_open_column(with->out, with->variant);
    }
}

static void each_in_column(const pen *with, const piece *next) {
    if (next->score_count > 0) {
        put(with->out, with->at->items > 0 ? "," : "");
        put_column_item(with, with->variant, next);
    }
}

static void close_whole(const pen *with) {
    put(with->out, is_scored(with) ? "]}" : "null");
    close_choice(with);
    if (with->task->next_choice == NULL) {
        close_choices(with->out, with->task->first_choice);
        put_usage(with);
        put(with->out, "}");
    }
}

/* ---- Scripts ---- */

static const step streamed_chat[] = {
    {.once = stream_role}, {.each = stream_delta}, {.once = stream_end}, {0}};

static const step streamed_text[] = {{.each = stream_text}, {.once = stream_end}, {0}};

static const step whole_chat[] = {
    {.once = open_message},   {.each = each_text, .variant = SNUG_PART_CONTENT},
    {.once = open_reasoning}, {.each = each_text, .variant = SNUG_PART_REASONING},
    {.once = open_calls},     {.each = each_call},
    {.once = close_message},  {.each = each_score},
    {.once = close_whole},    {0}};

static const step whole_text[] = {{.once = open_text},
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

static const step *script_of(const request *asked) {
    if (asked->is_chat) {
        return asked->stream ? streamed_chat : whole_chat;
    }
    return asked->stream ? streamed_text : whole_text;
}

/* Writes the unit at the cursor and moves past it. False if it has not been generated yet. */
static bool write_unit(const served *offer, const exchange *task, choice_cursor *at, window *out) {
    const step *now = script_of(&task->asked) + at->step;
    const pen with = {out, offer, task, at, now->variant};
    piece next;
    if (now->once != NULL) {
        now->once(&with);
    } else if (answer_read(&task->log, &at->offset, &next)) {
        now->each(&with, &next);
        at->calls += next.part.kind == SNUG_PART_CALL;
        if (next.score_count > 0) {
            at->items++;
            at->characters += logprobs_characters(offer->model, &next);
        }
        return true;
    } else if (!task->finished) {
        return false;
    }
    *at = (choice_cursor){.step = at->step + 1, .ended = !now[1].once && !now[1].each};
    return true;
}

static size_t write_choice(const served *offer, exchange *task, char *out, size_t capacity) {
    choice_cursor *at = &task->written;
    size_t written = 0;
    while (!at->ended && written < capacity) {
        window rest = {.data = out + written, .capacity = capacity - written, .start = at->sent};
        choice_cursor after = *at;
        if (!write_unit(offer, task, &after, &rest)) {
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
size_t completion_write(const served *offer, exchange *first, char *out, size_t capacity) {
    size_t written = 0;
    EACH_CHOICE(first, task) {
        if (task->written.sent > 0) {
            written = write_choice(offer, task, out, capacity);
        }
    }
    EACH_CHOICE(first, task) {
        if (!completion_has_ended(first)) {
            written += write_choice(offer, task, out + written, capacity - written);
        }
    }
    return written;
}

uint64_t completion_length(const served *offer, const exchange *first) {
    window nowhere = {0};
    EACH_CHOICE(first, task) {
        choice_cursor at = {0};
        while (!at.ended && write_unit(offer, task, &at, &nowhere)) {
        }
    }
    return nowhere.length;
}

const rejection *completion_failure(const exchange *first) {
    EACH_CHOICE(first, task) {
        if (task->finished && task->failure.status != 0) {
            return &task->failure;
        }
    }
    return NULL;
}

bool completion_is_ready(const exchange *first) {
    bool finished = true, has_text = false;
    EACH_CHOICE(first, task) {
        finished = finished && task->finished;
        has_text = has_text || atomic_load(&task->log.size) > 0;
    }
    return finished || completion_failure(first) != NULL || (first->asked.stream && has_text);
}

bool completion_has_news(const exchange *first) {
    EACH_CHOICE(first, task) {
        if (!task->written.ended &&
            (task->finished || atomic_load(&task->log.size) != task->written.offset)) {
            return true;
        }
    }
    return false;
}

bool completion_has_ended(const exchange *first) {
    bool ended = true;
    EACH_CHOICE(first, task) {
        if (task->written.ended && task->failure.status != 0) {
            return true;
        }
        ended = ended && task->written.ended;
    }
    return ended;
}

usage completion_usage(const exchange *first) {
    usage total = {0};
    EACH_CHOICE(first, task) {
        if (!task->finished) {
            continue;
        }
        total.new_tokens += task->result.new_tokens;
        if (task->asked.index % (uint32_t)task->asked.answers_per_prompt == 0) {
            total.prompt_tokens += task->asked.prompt_tokens;
            total.cached_tokens += task->result.reused_tokens;
        }
    }
    return total;
}
