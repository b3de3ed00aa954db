/* A template's global functions: Jinja's, and transformers' raise_exception and strftime_now. */
#include <time.h>

#include "jinja/runtime.h"

#define MAX_DATE_BYTES 1024

static Datum make_range(Renderer *renderer, const Invocation *call) {
    const bool has_start = call->args[1].kind != DATUM_ABSENT;
    const int64_t start = has_start ? datum_need_integer(renderer, call->args[0]) : 0;
    const int64_t stop = datum_need_integer(renderer, call->args[has_start]);
    return range_new(renderer, start, stop, datum_integer_or(renderer, call->args[2], 1));
}

static Datum make_dict(Renderer *renderer, const Invocation *call) {
    const Datum dict = dict_new(renderer);
    dict_update_from(renderer, dict, call->rest);
    return datum_as(dict, call->variant);
}

static Datum make_cycler(Renderer *renderer, const Invocation *call) {
    if (call->rest.positional.length == 0) {
        render_fail(renderer, "a cycler needs items");
    }
    Datum cycler = {.kind = DATUM_CYCLER};
    list_extend(renderer, &cycler, call->rest.positional);
    return cycler;
}

static Datum cycler_next(Renderer *renderer, const Invocation *call) {
    (void)renderer;
    uint32_t *cursor = &call->self.owner->cursor;
    const Datum item = list_at(call->self, *cursor);
    *cursor = (*cursor + 1) % call->self.length;
    return item;
}

static Datum cycler_reset(Renderer *renderer, const Invocation *call) {
    (void)renderer;
    call->self.owner->cursor = 0;
    return NONE_DATUM;
}

static Datum joiner_call(Renderer *renderer, const Invocation *call) {
    (void)renderer;
    const Datum item = list_at(call->self, call->self.owner->cursor);
    call->self.owner->cursor = 1;
    return item;
}

static Datum make_joiner(Renderer *renderer, const Invocation *call) {
    static const Builtin joiner = {"joiner", joiner_call, "", 0};
    const Datum separator = datum_or(call->args[0], str_of(", "));
    return builtin_bind(renderer, &joiner, list_pair(renderer, EMPTY_STRING, separator));
}

static Datum raise_exception(Renderer *renderer, const Invocation *call) {
    const Datum message = datum_str(renderer, call->args[0]);
    render_fail(renderer, "%.*s", SHOWN(message));
}

/* Prepares a format for strftime as Python does: fills in %f (microseconds), drops %z and %Z. */
static Datum prepare_date_format(Renderer *renderer, Datum format, long nanoseconds) {
    Datum out = EMPTY_STRING;
    for (size_t at = 0; at < format.length;) {
        const char *next = str_view(format).data + at;
        const size_t length = next[0] == '%' && at + 1 < format.length ? 2 : 1;
        if (length == 2 && next[1] == 'f') {
            str_append_format(renderer, &out, 0, "%06ld", nanoseconds / 1000);
        } else if (length == 1 || (next[1] != 'z' && next[1] != 'Z')) {
            str_append(renderer, &out, str_slice(format, at, at + length));
        }
        at += length;
    }
    str_append_char(renderer, &out, 0, 0);
    return out;
}

static Datum strftime_now(Renderer *renderer, const Invocation *call) {
    const Datum format = datum_need_string(renderer, call->args[0]);
    struct timespec now;
    struct tm local;
    if (timespec_get(&now, TIME_UTC) == 0 || localtime_r(&now.tv_sec, &local) == NULL) {
        render_fail(renderer, "the time cannot be read");
    }
    char text[MAX_DATE_BYTES];
    render_spend(renderer, 100);
    const size_t length =
        strftime(text, sizeof text,
                 str_view(prepare_date_format(renderer, format, now.tv_nsec)).data, &local);
    uint8_t mark = 0;
    for (size_t i = 0; i < format.length; i++) {
        mark = (uint8_t)size_max(mark, str_mark_at(format, i));
    }
    Datum date = EMPTY_STRING;
    const TextView valid = {text, utf8_valid_length((TextView){text, length})};
    str_append(renderer, &date, str_borrow(valid, mark));
    return date;
}

const Builtin cycler_methods[] = {
    {"next", cycler_next, "", 0},
    {"reset", cycler_reset, "", 0},
    {0},
};

const Builtin builtin_globals[] = {
    {"range", make_range, "start stop? step?", 0},
    {"dict", make_dict, "*", DATUM_DICT},
    {"namespace", make_dict, "*", DATUM_NAMESPACE},
    {"cycler", make_cycler, "*", 0},
    {"joiner", make_joiner, "sep?", 0},
    {"raise_exception", raise_exception, "message", 0},
    {"strftime_now", strftime_now, "format", 0},
    {0},
};
