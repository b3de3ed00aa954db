/* The running mean and standard deviation of a series, by Welford's method. */
#ifndef SNUG_CLI_COMMANDS_TALLY_H
#define SNUG_CLI_COMMANDS_TALLY_H

#include <math.h>
#include <stdint.h>

typedef struct Tally {
    uint64_t count;
    double mean;
    double squares; /* the sum of the squared distances from the mean */
} Tally;

static inline void tally_add(Tally *tally, double value) {
    double distance = value - tally->mean;
    tally->mean += distance / (double)++tally->count;
    tally->squares += distance * (value - tally->mean);
}

/* The sample standard deviation. */
static inline double tally_deviation(const Tally *tally) {
    return tally->count > 1 ? sqrt(tally->squares / (double)(tally->count - 1)) : 0;
}

#endif
