/* Finds stop strings in streamed text, holding back whatever may be the start of one. */
#ifndef SNUG_SAMPLING_STOP_FILTER_H
#define SNUG_SAMPLING_STOP_FILTER_H

#include "base/error.h"

#define STOP_MAX_COUNT 64
#define STOP_MAX_BYTES 1024

typedef struct StopFilter {
    const char *const *stops;
    size_t stop_count;
    char *held;
    size_t held_length;
    size_t released; /* how many bytes of `held` the last call returned */
} StopFilter;

typedef struct FilteredText {
    const char *text; /* valid until the next call */
    size_t length;
    bool stopped; /* a stop string follows this text */
} FilteredText;

/* `scratch` holds STOP_MAX_BYTES plus the longest text that will be pushed at once. Stop strings
 * that are empty, too long, too many or not UTF-8 are SNUG_BAD_USAGE. */
snug_status stop_filter_init(StopFilter *filter, const char *const *stops, size_t stop_count,
                             char *scratch, snug_error *error);
FilteredText stop_filter_push(StopFilter *filter, const char *text, size_t length);
/* Releases what is still held back. */
FilteredText stop_filter_finish(StopFilter *filter);

#endif
