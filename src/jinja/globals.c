/* The functions that every template has: Jinja's, and the two that transformers adds. */
#include "jinja/runtime.h"

#include <time.h>

#define MAX_DATE_BYTES 1024

static datum make_range(rendering *run, const invocation *call) {
    const bool has_start = call->given[1].kind != DATUM_ABSENT;
    const int64_t start = has_start ? datum_need_integer(run, call->given[0]) : 0;
    const int64_t stop = datum_need_integer(run, call->given[has_start]);
    return range_new(run, start, stop, datum_integer_or(run, call->given[2], 1));
}

static datum make_dict(rendering *run, const invocation *call) {
    const datum dict = dict_new(run);
    dict_update_from(run, dict, call->rest);
    return datum_as(dict, call->variant);
}

static datum make_cycler(rendering *run, const invocation *call) {
    if (call->rest.positional.length == 0) {
        render_fail(run, "a cycler needs items");
    }
    datum cycler = {.kind = DATUM_CYCLER};
    list_extend(run, &cycler, call->rest.positional);
    return cycler;
}

static datum cycler_next(rendering *run, const invocation *call) {
    (void)run;
    uint32_t *cursor = &call->self.owner->cursor;
    const datum item = list_at(call->self, *cursor);
    *cursor = (*cursor + 1) % call->self.length;
    return item;
}

static datum cycler_reset(rendering *run, const invocation *call) {
    (void)run;
    call->self.owner->cursor = 0;
    return NONE_DATUM;
}

static datum joiner_call(rendering *run, const invocation *call) {
    (void)run;
    const datum item = list_at(call->self, call->self.owner->cursor);
    call->self.owner->cursor = 1;
    return item;
}

static datum make_joiner(rendering *run, const invocation *call) {
    static const builtin joiner = {"joiner", joiner_call, "", 0};
    const datum separator = call->given[0].kind != DATUM_ABSENT ? call->given[0] : str_of(", ");
    return builtin_bind(run, &joiner, list_pair(run, EMPTY_STRING, separator));
}

static datum raise_exception(rendering *run, const invocation *call) {
    const datum message = datum_str(run, call->given[0]);
    render_fail(run, "%.*s", SHOWN(message));
}

/* Python fills in microseconds itself, and its local time has no zone. */
static datum prepare_date_format(rendering *run, datum format, long nanoseconds) {
    datum out = EMPTY_STRING;
    for (size_t at = 0; at < format.length;) {
        const char *next = str_view(format).data + at;
        const size_t length = next[0] == '%' && at + 1 < format.length ? 2 : 1;
        if (length == 2 && next[1] == 'f') {
            str_append_format(run, &out, 0, "%06ld", nanoseconds / 1000);
        } else if (length == 1 || (next[1] != 'z' && next[1] != 'Z')) {
            str_append(run, &out, str_slice(format, at, at + length));
        }
        at += length;
    }
    str_append_char(run, &out, 0, 0);
    return out;
}

static datum strftime_now(rendering *run, const invocation *call) {
    const datum format = datum_need_string(run, call->given[0]);
    struct timespec now;
    struct tm local;
    if (timespec_get(&now, TIME_UTC) == 0 || localtime_r(&now.tv_sec, &local) == NULL) {
        render_fail(run, "the time cannot be read");
    }
    char text[MAX_DATE_BYTES];
    render_spend(run, 100);
    const size_t length = strftime(
        text, sizeof text, str_view(prepare_date_format(run, format, now.tv_nsec)).data, &local);
    uint8_t mark = 0;
    for (size_t i = 0; i < format.length; i++) {
        mark = (uint8_t)size_max(mark, str_mark_at(format, i));
    }
    datum date = EMPTY_STRING;
    const text_view valid = {text, utf8_valid_length((text_view){text, length})};
    str_append(run, &date, str_borrow(valid, mark));
    return date;
}

const builtin cycler_methods[] = {
    {"next", cycler_next, "", 0},
    {"reset", cycler_reset, "", 0},
    {0},
};

const builtin builtin_globals[] = {
    {"range", make_range, "start stop? step?", 0},
    {"dict", make_dict, "*", DATUM_DICT},
    {"namespace", make_dict, "*", DATUM_NAMESPACE},
    {"cycler", make_cycler, "*", 0},
    {"joiner", make_joiner, "sep?", 0},
    {"raise_exception", raise_exception, "message", 0},
    {"strftime_now", strftime_now, "format", 0},
    {0},
};
