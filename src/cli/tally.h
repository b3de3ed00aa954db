/* The running mean and spread of a series, by Welford's method. */
#ifndef SNUG_CLI_TALLY_H
#define SNUG_CLI_TALLY_H

#include <math.h>
#include <stdint.h>

typedef struct Tally {
    uint64_t count;
    double mean;
    double squares; /* of the distances from the mean */
} Tally;

static inline void tally_add(Tally *series, double value) {
    double distance = value - series->mean;
    series->mean += distance / (double)++series->count;
    series->squares += distance * (value - series->mean);
}

/* The sample standard deviation. */
static inline double tally_deviation(const Tally *series) {
    return series->count > 1 ? sqrt(series->squares / (double)(series->count - 1)) : 0;
}

#endif
