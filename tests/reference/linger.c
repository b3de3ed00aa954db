/* Preloaded into llama.cpp's programs, which exit without waiting for their logging thread. */
#include <unistd.h>

#define LINGER_MICROSECONDS 200000

__attribute__((destructor)) static void linger(void) {
    (void)usleep(LINGER_MICROSECONDS);
}
