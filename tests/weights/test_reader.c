#include "weights/reader.h"

#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include <cmocka.h>

#define ROWS 8
#define COLUMNS 100
#define MATRIX_VALUES ((uint64_t)ROWS * COLUMNS)
#define RINGS 4

/* A file of f32 that count up from 0, seen as RING_MAX_SLOTS experts. */
typedef struct Fixture {
    Ledger ledger;
    char path[32];
    File *file;
    Checkpoint checkpoint;
    Tensor tensor;
    GraphExpert experts[RING_MAX_SLOTS];
    Reader *reader;
    ReadSource sources[RINGS];
    ReadRing rings[RINGS];
    uint64_t read_bytes;
} Fixture;

static void write_file(char *path) {
    FILE *out = fdopen(mkstemp(path), "wb");
    for (uint32_t i = 0; i < MATRIX_VALUES * EXPERT_MATRICES * RING_MAX_SLOTS; i++) {
        assert_int_equal(fwrite(&(float){(float)i}, sizeof(float), 1, out), 1);
    }
    assert_int_equal(fclose(out), 0);
}

static int set_up(void **state) {
    Fixture *fixture = *state = test_calloc(1, sizeof *fixture);
    Ledger *ledger = &fixture->ledger;
    ledger_init(ledger, GIB);
    (void)snprintf(fixture->path, sizeof fixture->path, "/tmp/snug-reader-XXXXXX");
    write_file(fixture->path);
    assert_int_equal(file_open(ledger, fixture->path, &fixture->file, NULL), SNUG_OK);
    fixture->checkpoint = (Checkpoint){.files = &fixture->file, .file_count = 1};
    for (uint64_t i = 0; i < (uint64_t)RING_MAX_SLOTS * EXPERT_MATRICES; i++) {
        fixture->experts[i / EXPERT_MATRICES].matrices[i % EXPERT_MATRICES] = (Weight){
            .rows = ROWS,
            .format = {.type = TYPE_F32, .columns = COLUMNS, .bytes = COLUMNS * sizeof(float)},
            .parts = {&fixture->tensor},
            .skip = i * MATRIX_VALUES * sizeof(float)};
    }
    assert_int_equal(reader_create(ledger, &fixture->reader, NULL), SNUG_OK);
    const Ring shape = {RING_MAX_SLOTS,
                        EXPERT_MATRICES *
                            row_group_measure(fixture->experts->matrices, 0, ROWS).slot};
    for (size_t i = 0; i < RINGS; i++) {
        fixture->sources[i] =
            (ReadSource){ledger, fixture->reader, &fixture->checkpoint, &fixture->read_bytes, NULL};
        assert_int_equal(ring_open(&fixture->rings[i], &fixture->sources[i], shape, true, NULL),
                         SNUG_OK);
    }
    return 0;
}

static int tear_down(void **state) {
    Fixture *fixture = *state;
    for (size_t i = 0; i < RINGS; i++) {
        ring_close(&fixture->rings[i]);
        read_source_close(&fixture->sources[i]);
    }
    reader_destroy(fixture->reader);
    file_close(fixture->file);
    assert_int_equal(unlink(fixture->path), 0);
    assert_int_equal(atomic_load(&fixture->ledger.used), 0);
    test_free(fixture);
    return 0;
}

static void fill_all_rings(Fixture *fixture) {
    for (ReadRing *ring = fixture->rings; ring < fixture->rings + RINGS; ring++) {
        for (uint32_t id = 0; ring_has_room(ring); id++) {
            ring_push_expert(ring, id, &fixture->experts[id], NULL);
        }
    }
}

static void assert_delivers_all_experts(ReadRing *ring) {
    for (uint64_t id = 0; id < RING_MAX_SLOTS; id++, ring_pop(ring)) {
        RingEntry *entry = ring_at(ring, 0);
        assert_int_equal(ring_entry_wait(entry, NULL), SNUG_OK);
        for (uint64_t i = 0; i < EXPERT_MATRICES * MATRIX_VALUES; i++) {
            const float expected = (float)(id * EXPERT_MATRICES * MATRIX_VALUES + i);
            const uint8_t *rows = entry->reads[i / MATRIX_VALUES].rows.parts[0];
            assert_memory_equal(rows + i % MATRIX_VALUES * sizeof(float), &expected, sizeof(float));
        }
    }
}

/* Together the rings submit three times as many reads as the reader's queue holds. */
static void idle_rings_block_no_other(void **state) {
    Fixture *fixture = *state;
    fill_all_rings(fixture);
    for (size_t i = RINGS; i-- > 0;) {
        assert_delivers_all_experts(&fixture->rings[i]);
    }
    assert_true(fixture->read_bytes >= RINGS * fixture->file->size);
}

static void closing_a_ring_leaves_the_others_reading(void **state) {
    Fixture *fixture = *state;
    fill_all_rings(fixture);
    ring_close(&fixture->rings[RINGS - 2]);
    assert_delivers_all_experts(&fixture->rings[RINGS - 1]);
}

static void a_file_that_shrank_is_an_error(void **state) {
    Fixture *fixture = *state;
    assert_int_equal(truncate(fixture->path, MATRIX_VALUES * sizeof(float) * EXPERT_MATRICES), 0);
    fill_all_rings(fixture);
    snug_error error;
    assert_int_equal(ring_entry_wait(ring_at(fixture->rings, 0), &error), SNUG_OK);
    assert_int_equal(ring_entry_wait(ring_at(fixture->rings, 1), &error), SNUG_FAILED);
    assert_non_null(strstr(error.message, "shrank"));
}

#define TEST(name) cmocka_unit_test_setup_teardown(name, set_up, tear_down)

int main(void) {
    const struct CMUnitTest tests[] = {TEST(idle_rings_block_no_other),
                                       TEST(closing_a_ring_leaves_the_others_reading),
                                       TEST(a_file_that_shrank_is_an_error)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
