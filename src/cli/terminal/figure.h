/* Sizes, counts and speeds for people to read. */
#ifndef SNUG_CLI_TERMINAL_FIGURE_H
#define SNUG_CLI_TERMINAL_FIGURE_H

#include <stdint.h>

/* A figure is returned by value, so that `figure_bytes(n).text` can be an argument of printf. */
typedef struct Figure {
    char text[40];
} Figure;

Figure figure_bytes(uint64_t bytes);
Figure figure_count(uint64_t count);
/* Below one token a second, this gives the seconds per token instead. */
Figure figure_speed(double tokens_per_second);

#endif
