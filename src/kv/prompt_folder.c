#include "kv/prompt_folder.h"

#include "base/size.h"
#include "kv/spill_file.h"
#include "os/limits.h"
#include "os/output_file.h"
#include "os/thread.h"

#include <errno.h>
#include <nettle/base16.h>
#include <stdio.h>
#include <string.h>
#include <time.h>

#define ENTRY_SUFFIX ".snugkv"
#define LOCK_NAME "snugkv.lock"
#define NAME_DIGITS (2 * sizeof(EntryName))

#define BLOCK_BYTES (4 * KIB)
/* The folder takes only this part of what its disk could give, since requests may need to spill. */
#define DISK_DIVISOR 2
/* Files on tmpfs are memory that nobody can reclaim, so they get only this part of what is free. */
#define MEMORY_DIVISOR 4
/* Eviction frees this part of the folder more than it must, to pay for listing the folder. */
#define SLACK_DIVISOR 32
#define AGE_BUCKETS 1024
/* A file that claims to be newer than this was written before the clock was set back. */
#define FUTURE_NS INT64_C(60000000000)
#define LOCK_WAIT_SECONDS 3.0
#define LOCK_POLL_SECONDS 0.002

void prompt_folder_entry_path(const PromptFolder *folder, EntryName name,
                              char path[OS_PATH_BYTES]) {
    char digits[NAME_DIGITS + 1] = "";
    base16_encode_update(digits, sizeof name.bytes, name.bytes);
    (void)snprintf(path, OS_PATH_BYTES, "%s/%s" ENTRY_SUFFIX, folder->path, digits);
}

uint64_t prompt_folder_cost(uint64_t file_bytes) {
    return size_round_up(size_max(file_bytes, 1), BLOCK_BYTES);
}

int64_t prompt_folder_now(void) {
    struct timespec now = {0};
    (void)timespec_get(&now, TIME_UTC);
    return (int64_t)now.tv_sec * 1000000000 + now.tv_nsec;
}

/* ---- Listing and eviction ---- */

/* One listing of the folder. It needs no memory for each file, however many there are. */
typedef struct Sweep {
    const PromptFolder *folder;
    uint64_t future;
    uint64_t evict_before; /* files last used before this time are removed */
    uint64_t total;        /* the cost of the others */
    /* The cost of the files last used from `first` to `end`, in buckets of `step` nanoseconds. */
    uint64_t first, end, step, buckets[AGE_BUCKETS];
} Sweep;

/* Returns what follows the name of an entry, or NULL if `name` does not start with one. */
static const char *after_entry_name(const char *name) {
    const bool matches = strspn(name, "0123456789abcdef") == NAME_DIGITS &&
                         strncmp(name + NAME_DIGITS, ENTRY_SUFFIX, strlen(ENTRY_SUFFIX)) == 0;
    return matches ? name + NAME_DIGITS + strlen(ENTRY_SUFFIX) : NULL;
}

static bool visit_file(void *user, const char *name) {
    Sweep *sweep = user;
    const char *rest = after_entry_name(name);
    /* Drafts exist only under the lock, so one that is seen here was left by a crash. */
    const bool is_draft = rest != NULL && os_output_is_draft_suffix(rest);
    char path[OS_PATH_BYTES];
    OsFileInfo facts;
    if (rest == NULL || (*rest != '\0' && !is_draft) ||
        snprintf(path, sizeof path, "%s/%s", sweep->folder->path, name) >= (int)sizeof path ||
        os_path_describe(path, false, &facts) != 0 || !facts.is_regular) {
        return true;
    }
    const uint64_t stamp = (uint64_t)facts.modified_ns, used = stamp > sweep->future ? 0 : stamp;
    if ((is_draft || used < sweep->evict_before) && os_path_remove(path) == 0) {
        return true;
    }
    const uint64_t cost = prompt_folder_cost(facts.size);
    sweep->total = size_add(sweep->total, cost);
    if (used >= sweep->first && used < sweep->end) {
        uint64_t *bucket = &sweep->buckets[(used - sweep->first) / sweep->step];
        *bucket = size_add(*bucket, cost);
    }
    return true;
}

static int sweep_folder(PromptFolder *folder, Sweep *sweep) {
    sweep->folder = folder;
    sweep->future = (uint64_t)(prompt_folder_now() + FUTURE_NS);
    sweep->step = size_div_up(sweep->end - sweep->first, AGE_BUCKETS);
    const int code = os_folder_list(folder->path, visit_file, sweep);
    folder->used_bytes = code == 0 ? sweep->total : SIZE_HUGE;
    return code;
}

/* Finds the earliest time, up to `end`, such that the files used before it cost at least `excess`.
 * Each listing narrows the range that holds it, until that range costs at most `slack`. */
static uint64_t find_cutoff(PromptFolder *folder, uint64_t excess, uint64_t slack, uint64_t end) {
    for (uint64_t first = 0; end - first > 1;) {
        Sweep sweep = {.first = first, .end = end};
        (void)sweep_folder(folder, &sweep);
        uint32_t bucket = 0;
        for (; bucket < AGE_BUCKETS && sweep.buckets[bucket] < excess; bucket++) {
            excess -= sweep.buckets[bucket];
        }
        if (bucket == AGE_BUCKETS) {
            break;
        }
        first += bucket * sweep.step;
        end = size_min(end, first + sweep.step);
        if (sweep.buckets[bucket] - excess <= slack) {
            break;
        }
    }
    return end;
}

void prompt_folder_evict(PromptFolder *folder, uint64_t most_bytes, int64_t before_ns) {
    /* The total is counted anew first, since a damaged file may have changed its size. */
    if (folder->used_bytes > most_bytes && sweep_folder(folder, &(Sweep){0}) == 0 &&
        folder->used_bytes > most_bytes) {
        const uint64_t slack = most_bytes / SLACK_DIVISOR;
        const uint64_t excess = folder->used_bytes - most_bytes + slack;
        Sweep sweep = {.evict_before = find_cutoff(folder, excess, slack, (uint64_t)before_ns)};
        (void)sweep_folder(folder, &sweep);
    }
}

void prompt_folder_remove(PromptFolder *folder, EntryName name, uint64_t cost) {
    char path[OS_PATH_BYTES];
    prompt_folder_entry_path(folder, name, path);
    OsFileInfo facts;
    /* A file of another size may have been counted as either, and too high a total is safe. */
    if (os_path_describe(path, false, &facts) == 0 && os_path_remove(path) == 0 &&
        facts.is_regular) {
        folder->used_bytes =
            size_sub(folder->used_bytes, size_min(cost, prompt_folder_cost(facts.size)));
    }
}

uint64_t prompt_folder_capacity(const PromptFolder *folder) {
    uint64_t most = size_min(folder->limit_bytes,
                             disk_usable_bytes(folder->lock, folder->used_bytes) / DISK_DIVISOR);
    if (folder->is_in_memory) {
        const uint64_t spare = os_read_memory_limits("").tmpfs_room_bytes;
        most = size_min(most, size_add(folder->used_bytes, spare) / MEMORY_DIVISOR);
    }
    return most;
}

/* ---- The lock ---- */

/* The contents of the lock file. They hold while nobody has changed the folder without the lock. */
typedef struct Tally {
    uint64_t used_bytes, complement;
    int64_t folder_changed_ns;
} Tally;

static Tally make_tally(const PromptFolder *folder, uint64_t used_bytes) {
    OsFileInfo facts = {0};
    (void)os_path_describe(folder->path, true, &facts);
    return (Tally){used_bytes, ~used_bytes, facts.changed_ns};
}

static int learn_total(PromptFolder *folder) {
    Tally stored = {0};
    size_t got;
    (void)os_file_read(folder->lock, 0, &stored, sizeof stored, sizeof stored, &got);
    const Tally expected = make_tally(folder, stored.used_bytes);
    /* If this process dies with the lock, the next one must count again. */
    const bool is_voided = os_file_write(folder->lock, 0, &(Tally){0}, sizeof stored) == 0;
    folder->used_bytes = stored.used_bytes;
    return is_voided && memcmp(&stored, &expected, sizeof stored) == 0
               ? 0
               : sweep_folder(folder, &(Sweep){0});
}

/* The wait is bounded, because the holder may have been stopped. */
static int wait_for_lock(PromptFolder *folder) {
    const double deadline = os_seconds() + (folder->is_contended ? 0 : LOCK_WAIT_SECONDS);
    int code;
    while ((code = os_file_try_lock(folder->lock)) == EWOULDBLOCK && os_seconds() < deadline) {
        os_sleep(LOCK_POLL_SECONDS);
    }
    folder->is_contended = code == EWOULDBLOCK;
    return code;
}

int prompt_folder_lock(PromptFolder *folder) {
    char path[OS_PATH_BYTES];
    (void)snprintf(path, sizeof path, "%s/" LOCK_NAME, folder->path);
    /* The user may have removed the folder, to empty the cache. */
    int code = os_path_make_private_folder(folder->path);
    code = code != 0 ? code : os_file_open_private(path, &folder->lock);
    code = code != 0 ? code : wait_for_lock(folder);
    code = code != 0 ? code : learn_total(folder);
    if (code != 0) {
        (void)os_file_close(folder->lock);
        folder->lock = OS_NO_FILE;
    }
    return code;
}

void prompt_folder_unlock(PromptFolder *folder) {
    const Tally tally = make_tally(folder, folder->used_bytes);
    (void)os_file_write(folder->lock, 0, &tally, sizeof tally);
    (void)os_file_close(folder->lock);
    folder->lock = OS_NO_FILE;
}

/* ---- Opening ---- */

static int check_writable(const PromptFolder *folder) {
    char path[OS_PATH_BYTES];
    prompt_folder_entry_path(folder, (EntryName){{0}}, path);
    OsOutputFile probe;
    const int code = os_output_create_replacement(path, 0600, &probe);
    if (code == 0) {
        os_output_close(&probe);
    }
    return code;
}

snug_status prompt_folder_open(PromptFolder *folder, const char *path, uint64_t limit_bytes,
                               snug_error *error) {
    *folder = (PromptFolder){.limit_bytes = limit_bytes, .lock = OS_NO_FILE};
    size_t length = strlen(path);
    while (length > 1 && path[length - 1] == '/') {
        length--;
    }
    int code = ENAMETOOLONG;
    if (length < sizeof folder->path) {
        memcpy(folder->path, path, length);
        code = prompt_folder_lock(folder);
    }
    folder->is_in_memory = os_folder_is_in_memory(folder->path);
    if (code == 0) {
        code = check_writable(folder);
        prompt_folder_evict(folder, limit_bytes, INT64_MAX);
        prompt_folder_unlock(folder);
    }
    /* A busy or full disk can still be read, and may take files later. */
    return code == 0 || code == EWOULDBLOCK || code == ENOSPC || code == EDQUOT
               ? SNUG_OK
               : FAIL(error, SNUG_BAD_USAGE,
                      "cannot keep the prompt cache in %.600s: %s. Choose a folder that you can "
                      "write to",
                      path, strerror(code));
}
