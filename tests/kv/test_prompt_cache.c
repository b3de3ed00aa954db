/* The prompt cache's files: damage, the size limit, crashes, and processes that share a folder. */
#include "../support/unit.h"
#include "kv/prompt_cache.h"

#include <fcntl.h>
#include <ftw.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

enum { PAGE_BYTES = 4096, HEADER_BYTES = 72, COST = 8192, MOST_PAGES = 40 };

static Ledger ledger;
static PromptCache cache;
static char root[64], folder[128];
static uint8_t pages[MOST_PAGES][PAGE_BYTES];
static unsigned notices;
static int64_t clock_ns;

static void count_notice(void *user, const char *message) {
    (void)user;
    notices += strstr(message, "not saved") != NULL;
}

static void reopen(uint64_t limit_pages) {
    Pool *pool = cache.pool;
    assert_int_equal(prompt_cache_open(&cache, folder, limit_pages * COST,
                                       (snug_notices){count_notice, NULL}, NULL),
                     SNUG_OK);
    cache.pool = pool;
}

static int set_up(void **state) {
    (void)state;
    strcpy(root, "/tmp/snug-prompts-XXXXXX");
    assert_non_null(mkdtemp(root));
    (void)snprintf(folder, sizeof folder, "%s/above/cache/", root);
    ledger_init(&ledger, 16 * MIB);
    notices = 0;
    clock_ns = prompt_folder_now() - INT64_C(1000000000000);
    /* One thread, since some tests fork. */
    assert_int_equal(pool_create(&ledger, 1, &cache.pool, NULL), SNUG_OK);
    reopen(MOST_PAGES);
    return 0;
}

static int remove_path(const char *path, const struct stat *facts, int kind, struct FTW *walk) {
    (void)facts, (void)kind, (void)walk;
    return remove(path);
}

static int tear_down(void **state) {
    (void)state;
    pool_destroy(cache.pool);
    return nftw(root, remove_path, 4, FTW_DEPTH | FTW_PHYS);
}

static PromptEntry entry_of(uint64_t prompt, uint32_t page) {
    return (PromptEntry){.name = prompt_cache_name(&cache, 0, (PageKey){{prompt, page}}),
                         .bytes = PAGE_BYTES,
                         .memory = pages[page],
                         .used_ns = clock_ns - (int64_t)page * 1000};
}

static const char *path_of(uint64_t prompt, uint32_t page) {
    static char path[OS_PATH_BYTES];
    prompt_folder_entry_path(&cache.folder, entry_of(prompt, page).name, path);
    return path;
}

static uint8_t byte_of(uint64_t prompt, uint32_t page, uint32_t index) {
    return (uint8_t)unit_mix(prompt << 32 | page << 16 | index);
}

/* Stores a prompt's pages a few at a time, as a prefill does. */
static bool store(uint64_t prompt, uint32_t count) {
    clock_ns += 1000000000;
    PromptEntry entries[MOST_PAGES];
    for (uint32_t page = 0; page < count; page++) {
        entries[page] = entry_of(prompt, page);
        for (uint32_t i = 0; i < PAGE_BYTES; i++) {
            pages[page][i] = byte_of(prompt, page, i);
        }
    }
    bool stored = true;
    for (uint32_t first = 0; first < count; first += 3) {
        stored &= prompt_cache_store(&cache, entries + first, (uint32_t)size_min(3, count - first));
    }
    return stored;
}

static bool loads(uint64_t prompt, uint32_t page) {
    PromptEntry entry = entry_of(prompt, page);
    memset(entry.memory, 0, PAGE_BYTES);
    prompt_cache_load(&cache, &entry, 1);
    for (uint32_t i = 0; entry.failure == 0 && i < PAGE_BYTES; i++) {
        assert_int_equal(entry.memory[i], byte_of(prompt, page, i));
    }
    return entry.failure == 0;
}

/* How many pages of a prompt are kept. They must be its first. */
static uint32_t kept(uint64_t prompt) {
    uint32_t count = 0;
    for (uint32_t page = 0; page < MOST_PAGES; page++) {
        if (loads(prompt, page)) {
            assert_int_equal(page, count++);
        }
    }
    return count;
}

static bool count_name(void *user, const char *name) {
    *(unsigned *)user += strcmp(name, "snugkv.lock") != 0;
    return true;
}

static unsigned files(void) {
    unsigned count = 0;
    assert_int_equal(os_folder_list(folder, count_name, &count), 0);
    return count;
}

static unsigned permissions(const char *path) {
    OsFileInfo facts;
    assert_int_equal(os_path_describe(path, false, &facts), 0);
    return facts.permissions;
}

static void flip(const char *path, off_t offset) {
    const int file = open(path, O_RDWR);
    uint8_t byte;
    assert_int_equal(pread(file, &byte, 1, offset), 1);
    byte ^= 1;
    assert_int_equal(pwrite(file, &byte, 1, offset), 1);
    close(file);
}

static void pages_come_back_from_files_that_only_their_owner_reads(void **state) {
    (void)state;
    assert_true(store(1, 5));
    reopen(MOST_PAGES);
    assert_int_equal(kept(1), 5);
    assert_int_equal(permissions(folder), 0700);
    assert_int_equal(permissions(path_of(1, 0)), 0600);
    const PageKey key = {{1, 0}};
    PromptEntry entry = {.name = prompt_cache_name(&cache, 1, key), .bytes = PAGE_BYTES};
    assert_false(prompt_cache_find(&cache, &entry));
    cache.identity.bytes[31] = 1;
    assert_int_equal(kept(1), 0);
}

static void any_damaged_byte_is_noticed_and_the_file_is_removed(void **state) {
    (void)state;
    for (off_t at = 0; at < HEADER_BYTES + PAGE_BYTES; at += at <= HEADER_BYTES ? 1 : 2047) {
        assert_true(store(1, 1));
        flip(path_of(1, 0), at);
        assert_false(loads(1, 0));
        assert_int_equal(files(), 0);
    }
}

static void anything_else_in_an_entrys_place_is_replaced(void **state) {
    (void)state;
    char other[OS_PATH_BYTES];
    (void)snprintf(other, sizeof other, "%s/other", root);
    assert_true(store(1, 8));
    assert_int_equal(truncate(path_of(1, 0), 0), 0);
    assert_int_equal(truncate(path_of(1, 1), HEADER_BYTES + PAGE_BYTES - 1), 0);
    assert_int_equal(truncate(path_of(1, 2), GIB), 0);
    assert_int_equal(unlink(path_of(1, 3)) || mkfifo(path_of(1, 3), 0600), 0);
    assert_int_equal(unlink(path_of(1, 4)) || mkdir(path_of(1, 4), 0700), 0);
    assert_int_equal(rename(path_of(1, 6), other), 0);
    assert_int_equal(rename(other, path_of(1, 5)), 0);
    assert_int_equal(rename(path_of(1, 7), other) || symlink(other, path_of(1, 7)), 0);
    for (uint32_t page = 0; page < 8; page++) {
        PromptEntry entry = entry_of(1, page);
        assert_false(prompt_cache_find(&cache, &entry));
    }
    assert_true(store(1, 8));
    assert_int_equal(kept(1), 8);
    assert_int_equal(os_path_file_bytes(other), HEADER_BYTES + PAGE_BYTES);
}

static void the_ends_of_the_least_recently_used_prompts_go_first(void **state) {
    (void)state;
    reopen(20);
    assert_true(store(1, 8) && store(2, 8));
    clock_ns += 1000000000;
    for (uint32_t page = 0; page < 8; page++) {
        const PromptEntry entry = entry_of(1, page);
        prompt_cache_touch(&cache, &entry);
    }
    assert_true(store(3, 8));
    assert_int_equal(kept(1), 8);
    assert_in_range(kept(2), 2, 4);
    assert_int_equal(kept(3), 8);
    assert_int_equal(notices, 0);
}

static void a_prompt_larger_than_the_limit_keeps_its_beginning(void **state) {
    (void)state;
    reopen(10);
    assert_true(store(1, 4));
    assert_false(store(2, 30));
    assert_int_equal(kept(2), 10);
    assert_int_equal(files(), 10);
    assert_int_equal(notices, 1);
}

static void a_lower_limit_evicts_entries_and_drafts_but_no_other_file(void **state) {
    (void)state;
    assert_true(store(1, 30));
    /* This file would otherwise never be the oldest. */
    assert_int_equal(os_path_set_modified(path_of(1, 29), INT64_MAX / 2), 0);
    const char *endings[] = {".123.partial", ".bak", ".partial"};
    char path[OS_PATH_BYTES + 16];
    for (size_t i = 0; i < COUNT_OF(endings); i++) {
        (void)snprintf(path, sizeof path, "%s%s", path_of(1, 0), endings[i]);
        assert_int_equal(os_path_write_file(path, "x", 1) || os_path_set_modified(path, 0), 0);
    }
    reopen(10);
    const uint32_t left = kept(1);
    assert_in_range(left, 9, 10);
    assert_int_equal(files(), left + 2);
    assert_int_equal(os_path_file_bytes(path), 1);
}

static void kill_self(int number) {
    (void)number;
    (void)raise(SIGKILL);
}

/* Makes every write fail halfway through its page. */
static void limit_file_size(void (*handler)(int)) {
    (void)signal(SIGXFSZ, handler);
    (void)setrlimit(RLIMIT_FSIZE, &(struct rlimit){PAGE_BYTES / 2, PAGE_BYTES / 2});
}

static int outcome_of(pid_t child) {
    int status;
    assert_int_equal(waitpid(child, &status, 0), child);
    return WIFSIGNALED(status) ? -WTERMSIG(status) : WEXITSTATUS(status);
}

static void a_kill_during_a_write_loses_only_that_entry(void **state) {
    (void)state;
    reopen(10);
    const pid_t child = fork();
    if (child == 0) {
        (void)store(1, 6);
        limit_file_size(kill_self);
        _exit(store(2, 1));
    }
    assert_int_equal(outcome_of(child), -SIGKILL);
    assert_int_equal(kept(1), 6);
    assert_int_equal(kept(2), 0);
    clock_ns += 2000000000;
    assert_true(store(2, 8));
    assert_in_range(files(), 9, 10);
}

static void failed_writes_give_one_notice_and_leave_nothing(void **state) {
    (void)state;
    const pid_t child = fork();
    if (child == 0) {
        limit_file_size(SIG_IGN);
        _exit(store(1, 9) ? 0 : (int)notices);
    }
    assert_int_equal(outcome_of(child), 1);
    assert_int_equal(files(), 0);
}

static void processes_that_share_a_folder_keep_one_limit(void **state) {
    (void)state;
    reopen(12);
    pid_t children[3];
    for (uint64_t i = 0; i < COUNT_OF(children); i++) {
        if ((children[i] = fork()) == 0) {
            unsigned most = 0;
            for (uint64_t prompt = 0; prompt < 6; prompt++) {
                (void)store(10 * i + prompt, 5);
                if (prompt_folder_lock(&cache.folder) == 0) {
                    most = (unsigned)size_max(most, files());
                    prompt_folder_unlock(&cache.folder);
                }
            }
            _exit((int)most);
        }
    }
    for (size_t i = 0; i < COUNT_OF(children); i++) {
        assert_in_range(outcome_of(children[i]), 0, 12);
    }
    assert_in_range(files(), 5, 12);
}

static void a_holder_of_the_lock_stops_writes_but_not_reads(void **state) {
    (void)state;
    assert_true(store(1, 2));
    PromptFolder other = cache.folder;
    assert_int_equal(prompt_folder_lock(&other), 0);
    cache.folder.is_contended = true; /* spares the test the first wait */
    assert_false(store(2, 2));
    assert_int_equal(kept(1), 2);
    prompt_folder_unlock(&other);
    assert_true(store(2, 2));
}

static void a_removed_folder_is_made_again(void **state) {
    (void)state;
    assert_true(store(1, 2));
    assert_int_equal(nftw(root, remove_path, 4, FTW_DEPTH | FTW_PHYS), 0);
    assert_true(store(2, 2));
    assert_int_equal(kept(2), 2);
}

#define CACHE_TEST(name) cmocka_unit_test_setup_teardown(name, set_up, tear_down)

int main(void) {
    const struct CMUnitTest tests[] = {
        CACHE_TEST(pages_come_back_from_files_that_only_their_owner_reads),
        CACHE_TEST(any_damaged_byte_is_noticed_and_the_file_is_removed),
        CACHE_TEST(anything_else_in_an_entrys_place_is_replaced),
        CACHE_TEST(the_ends_of_the_least_recently_used_prompts_go_first),
        CACHE_TEST(a_prompt_larger_than_the_limit_keeps_its_beginning),
        CACHE_TEST(a_lower_limit_evicts_entries_and_drafts_but_no_other_file),
        CACHE_TEST(a_kill_during_a_write_loses_only_that_entry),
        CACHE_TEST(failed_writes_give_one_notice_and_leave_nothing),
        CACHE_TEST(processes_that_share_a_folder_keep_one_limit),
        CACHE_TEST(a_holder_of_the_lock_stops_writes_but_not_reads),
        CACHE_TEST(a_removed_folder_is_made_again),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
