/* Which pages go to which NUMA node, and what the system does with the requests. */
#include "base/size.h"
#include "os/linux/proc.h"
#include "os/pages.h"
#include "weights/nodes.h"

#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdlib.h>
#include <string.h>

#include <cmocka.h>

/* The buffers of these tests are only addresses, in units of a quarter of a huge page. */
#define UNIT (512 * KIB)
#define BASE GIB
#define ABSENT_NODE 1000

static char moved_to[33];
static _Atomic uint32_t requests;

static bool record(void *memory, uint64_t bytes, uint32_t node) {
    memset(moved_to + ((uintptr_t)memory - BASE) / UNIT, (int)('0' + node), bytes / UNIT);
    return true;
}

static bool refuse(void *memory, uint64_t bytes, uint32_t node) {
    (void)memory, (void)bytes, (void)node;
    requests++;
    return false;
}

/* Node 1 has one thread, and node 4 has two. */
static void spread(uint64_t first, uint64_t units, PageMover *move) {
    Ledger ledger;
    ledger_init(&ledger, SIZE_HUGE);
    Pool *pool;
    const OsSeat seats[] = {{4, 1}, {1, 1}, {4, 1}};
    assert_int_equal(pool_create_seated(&ledger, seats, 3, &pool, NULL), SNUG_OK);
    memset(moved_to, '.', sizeof moved_to - 1);
    const RowBuffer buffer = {(uint8_t *)(uintptr_t)(BASE + first * UNIT), units * UNIT, 0, 0};
    nodes_spread(pool, &buffer, move);
    pool_destroy(pool);
}

static void each_block_goes_to_one_node_at_most(void **state) {
    (void)state;
    spread(0, 24, record);
    assert_string_equal(moved_to, "111111114444444444444444........");
    spread(1, 24, record);
    assert_string_equal(moved_to, ".1111111.444444444444444........");
    spread(3, 24, record);
    assert_string_equal(moved_to, "....1111111.444444444444444.....");
    spread(0, 0, record);
    assert_string_equal(moved_to, "................................");
}

static void a_refusal_ends_the_attempts(void **state) {
    (void)state;
    spread(0, 1000, refuse);
    assert_in_range(requests, 1, 3);
}

static void moved_pages_keep_their_bytes_and_can_grow(void **state) {
    (void)state;
    uint8_t *pages = os_pages_alloc(4 * MIB);
    memset(pages, 7, 3 * MIB);
    (void)os_pages_move(pages + 100, 4 * MIB - 100, os_current_node());
    assert_false(os_pages_move(pages, MIB, ABSENT_NODE));
    pages = os_pages_resize(pages, 4 * MIB, 8 * MIB);
    assert_non_null(pages);
    assert_int_equal(pages[0] + pages[3 * MIB - 1] + pages[3 * MIB], 14);
    os_pages_free(pages, 8 * MIB);
}

static void note_node(void *node) {
    *(uint32_t *)node = os_current_node();
}

static void a_visit_to_a_node_restores_the_affinity(void **state) {
    (void)state;
    CpuMask before = {0}, after = {0};
    assert_int_equal(sched_getaffinity(0, sizeof before, before.sets), 0);
    OsSeat seats[2];
    os_choose_seats(seats, 2);
    for (size_t i = 0; i < 2; i++) {
        uint32_t node = ABSENT_NODE;
        os_run_on_node(ABSENT_NODE, note_node, &node);
        assert_int_not_equal(node, ABSENT_NODE);
        os_run_on_node(seats[i].node, note_node, &node);
        assert_int_equal(node, seats[i].node);
    }
    assert_int_equal(sched_getaffinity(0, sizeof after, after.sets), 0);
    assert_memory_equal(&before, &after, sizeof before);
}

int main(void) {
    /* Each of the first real CPUs seems to be a node. */
    (void)setenv("HWLOC_SYNTHETIC", "numa:4 core:1 pu:1", 1);
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(each_block_goes_to_one_node_at_most),
        cmocka_unit_test(a_refusal_ends_the_attempts),
        cmocka_unit_test(moved_pages_keep_their_bytes_and_can_grow),
        cmocka_unit_test(a_visit_to_a_node_restores_the_affinity),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
