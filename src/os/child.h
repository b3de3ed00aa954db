/* A helper program in a child process, which talks to its parent over a byte channel and through
 * shared memory. A function that returns an int gives 0 or an errno value. */
#ifndef SNUG_OS_CHILD_H
#define SNUG_OS_CHILD_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef struct OsChild {
    uint8_t *shared;
    uint64_t shared_bytes;
    char output_tail[600]; /* the end of what the child has printed; the caller may empty it */
    int process, channel, output; /* private to os/ */
} OsChild;

/* With `verbose`, the child prints to our standard error instead of into `child->output_tail`. Call
 * os_child_release whether or not this succeeds. */
int os_child_start(OsChild *child, const char *program, uint64_t shared_bytes, bool verbose);
int os_child_send(OsChild *child, const void *data, size_t bytes);
/* Gives EPIPE once the child has ended or been stopped, and ETIMEDOUT after `timeout_seconds` of
 * silence. A timeout of 0 waits for ever. */
int os_child_receive(OsChild *child, void *out, size_t bytes, uint32_t timeout_seconds);

/* Ends the child. Returns the number of the signal that killed it, or minus its exit status. */
int os_child_stop(OsChild *child);
/* Turns the result of os_child_stop into words, such as "ended with status 1". */
void os_child_describe_exit(int result, char *text, size_t capacity);
/* Stops the child and frees the shared memory. Accepts a zeroed struct. */
void os_child_release(OsChild *child);

/* ---- In the child ---- */

/* Leaves Ctrl-C and SIGTERM to the parent, and writes no core file unless `verbose`. */
void os_child_init(bool verbose);
/* Maps the shared memory. Returns NULL if the parent shared none. */
uint8_t *os_parent_memory(uint64_t *bytes);
int os_parent_send(const void *data, size_t bytes);
/* Gives EPIPE once the parent has ended. */
int os_parent_receive(void *out, size_t bytes);

#endif
