#include "sampling/stop_filter.h"

#include "base/size.h"
#include "base/utf8.h"

#include <string.h>

snug_status stop_filter_init(StopFilter *filter, const char *const *stops, size_t stop_count,
                             char *scratch, snug_error *error) {
    if (stop_count > STOP_MAX_COUNT) {
        return FAIL(error, SNUG_BAD_USAGE, "there are %zu stop strings; give at most %d",
                    stop_count, STOP_MAX_COUNT);
    }
    for (size_t i = 0; i < stop_count; i++) {
        const TextView stop = text_of(stops != NULL && stops[i] != NULL ? stops[i] : "");
        if (stop.length == 0 || stop.length > STOP_MAX_BYTES) {
            return FAIL(error, SNUG_BAD_USAGE, "stop string %zu has %zu bytes; give it 1 to %d",
                        i + 1, stop.length, STOP_MAX_BYTES);
        }
        if (!utf8_is_valid(stop)) {
            return FAIL(error, SNUG_BAD_USAGE,
                        "stop string %zu is not UTF-8, so the output can never hold it", i + 1);
        }
    }
    *filter = (StopFilter){.stops = stops, .stop_count = stop_count};
    filter->held = scratch;
    return SNUG_OK;
}

static void drop_released(StopFilter *filter) {
    filter->held_length -= filter->released;
    memmove(filter->held, filter->held + filter->released, filter->held_length);
    filter->released = 0;
}

/* The offset of the longest suffix of `text` that is a prefix of `stop`. */
static size_t find_unfinished(TextView text, TextView stop) {
    size_t at = size_sub(text.length, stop.length);
    while (!text_starts_with(stop, text_slice(text, at, text.length))) {
        at++;
    }
    return at;
}

/* Of several stop strings, the one that ends first wins, so token boundaries do not matter. */
FilteredText stop_filter_push(StopFilter *filter, const char *text, size_t length) {
    drop_released(filter);
    if (length > 0) {
        memcpy(filter->held + filter->held_length, text, length);
        filter->held_length += length;
    }
    const TextView held = {filter->held, filter->held_length};
    size_t unfinished = held.length, stop_start = 0, stop_end = SIZE_MAX;
    for (size_t i = 0; i < filter->stop_count; i++) {
        const TextView stop = text_of(filter->stops[i]);
        const char *found = memmem(held.data, held.length, stop.data, stop.length);
        if (found == NULL) {
            unfinished = size_min(unfinished, find_unfinished(held, stop));
            continue;
        }
        const size_t start = (size_t)(found - held.data), end = start + stop.length;
        if (end < stop_end || (end == stop_end && start < stop_start)) {
            stop_start = start;
            stop_end = end;
        }
    }
    const bool stopped = stop_end != SIZE_MAX;
    filter->released = stopped ? held.length : unfinished;
    return (FilteredText){held.data, stopped ? stop_start : unfinished, stopped};
}

FilteredText stop_filter_finish(StopFilter *filter) {
    drop_released(filter);
    filter->released = filter->held_length;
    return (FilteredText){filter->held, filter->held_length, false};
}
