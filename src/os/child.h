/* A program of ours in a process of its own, with a channel and some memory in common. Functions
 * that return an int give 0 or an errno value. */
#ifndef SNUG_OS_CHILD_H
#define SNUG_OS_CHILD_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* The descriptor that the child finds its end of the channel at. */
#define OS_PARENT_CHANNEL 3

typedef struct OsChild {
    int process; /* 0 if none is running */
    int channel, output;
    uint8_t *shared;
    uint64_t shared_bytes;
    char said[600]; /* the end of what it has printed; the caller may empty it */
} OsChild;

/* Writes the path of `name` in the folder of this library, or else of this program. Once they are
 * installed, that is in lib/snug under their prefix. */
bool os_path_beside_code(const char *name, char *path, size_t capacity);

/* With `loud`, the child prints to our standard error and `said` stays empty. Release the child
 * whether or not this succeeds. */
int os_child_start(OsChild *child, const char *program, uint64_t shared_bytes, bool loud);

/* EPIPE once the child is gone. ETIMEDOUT after `patience` seconds of silence, unless that is 0. */
int os_child_receive(OsChild *child, void *out, size_t bytes, uint32_t patience);

/* Ends the child. Returns the signal that had killed it, or minus its exit status. */
int os_child_stop(OsChild *child);
/* Stops it too. Accepts one that is all zeros. */
void os_child_release(OsChild *child);

int os_channel_send(int channel, const void *data, size_t bytes);

/* ---- In the child ---- */

/* Leaves Ctrl-C to the parent, and writes no core file unless `loud`. */
void os_child_settle(bool loud);
/* NULL if there is none. */
uint8_t *os_parent_memory(uint64_t *bytes);
/* EPIPE once the parent is gone. */
int os_parent_receive(void *out, size_t bytes);

#endif
