#include "cli/terminal/figure.h"

#include <stdio.h>

/* Formats three significant digits, in the largest unit that leaves a figure of at least one. */
static Figure scaled(uint64_t amount, double step, const char *const *units) {
    Figure result;
    double value = (double)amount;
    const char *const *unit = units;
    for (; value >= step && unit[1]; unit++) {
        value /= step;
    }
    const int decimals = unit == units || value >= 99.95 ? 0 : value >= 9.995 ? 1 : 2;
    snprintf(result.text, sizeof result.text, "%.*f%s", decimals, value, *unit);
    return result;
}

Figure figure_bytes(uint64_t bytes) {
    static const char *const units[] = {" B", " KiB", " MiB", " GiB", " TiB", NULL};
    return scaled(bytes, 1024, units);
}

Figure figure_count(uint64_t count) {
    static const char *const units[] = {"", "K", "M", "B", "T", NULL};
    return scaled(count, 1000, units);
}

Figure figure_speed(double tokens_per_second) {
    Figure result;
    if (tokens_per_second > 0 && tokens_per_second < 1) {
        snprintf(result.text, sizeof result.text, "%.1f s a token", 1 / tokens_per_second);
    } else {
        snprintf(result.text, sizeof result.text, "%.1f tokens/s", tokens_per_second);
    }
    return result;
}
