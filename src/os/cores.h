/* Which cores a pool's threads should run on, where cores differ in speed or in NUMA node. */
#ifndef SNUG_OS_CORES_H
#define SNUG_OS_CORES_H

#include <stdint.h>

/* The largest slowdown, which every other one divides. */
#define OS_MOST_SLOWDOWN 6

/* The place of one thread: any core of this node and this speed. */
typedef struct OsSeat {
    uint16_t node;     /* the system's number for it */
    uint16_t slowdown; /* a cautious guess of its time for work that takes the fastest seat 1 */
} OsSeat;

/* The physical cores in the affinity mask, less any that are too slow to be worth a thread. */
uint32_t os_count_cores(void);

/* Seats threads within the affinity mask: fast cores, slower ones, and then the cores' other
 * hardware threads, each spread evenly over the nodes. The first seat has a slowdown of 1. */
void os_choose_seats(OsSeat *seats, uint32_t count);

/* Confines this thread to a seat's part of its affinity mask, if the system allows that. */
void os_take_seat(OsSeat seat);

/* The CPU that this thread is on at the moment, or -1. This makes no system call. */
int os_current_cpu(void);

/* Takes `cpu` out of this thread's affinity mask, and puts back `before`, which an earlier call
 * took out, unless that is -1. The mask keeps at least `least` CPUs. Returns the CPU that is out,
 * or -1. */
int os_avoid_cpu(int cpu, int before, uint32_t least);

/* The node that this thread is on at the moment. This makes no system call. */
uint32_t os_current_node(void);

/* Calls `body` on a CPU of the node if the system allows that, and here otherwise. Pages that it
 * touches first, in the page cache too, then come from that node's memory. */
void os_run_on_node(uint32_t node, void (*body)(void *), void *argument);

#endif
