/* locate NEED NAME [FILE OFFSET:BYTES...]: prints where a model is, or those ranges of one of its
 * files. With SNUG_CANCEL_AFTER set, it cancels a download once that many bytes are done. */
#include "base/size.h"
#include "hub/hub.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static bool should_continue(void *user, const char *step, uint64_t done, uint64_t total) {
    (void)step, (void)total;
    return !user || done < strtoull(user, NULL, 10);
}

static snug_status print_range(Ledger *ledger, File *file, const char *range, snug_error *error) {
    char *rest;
    const uint64_t offset = strtoull(range, &rest, 10), bytes = strtoull(rest + 1, NULL, 10);
    void *data = ledger_alloc(ledger, bytes);
    const snug_status status =
        data ? file_read(file, offset, data, bytes, error) : FAIL_MEMORY(ledger, "a range", error);
    if (status == SNUG_OK) {
        (void)fwrite(data, 1, bytes, stdout);
    }
    ledger_free(data);
    return status;
}

static snug_status run(Ledger *ledger, int count, char **arguments, snug_error *error) {
    static const char *const needs[] = {"weights", "headers", "tokenizer", "latest"};
    HubNeed need = HUB_NEED_WEIGHTS;
    while (need < HUB_NEED_LATEST && strcmp(needs[need], arguments[1]) != 0) {
        need++;
    }
    const snug_progress progress = {should_continue, getenv("SNUG_CANCEL_AFTER")};
    Location found;
    TRY(hub_locate(ledger, arguments[2], &(HubRequest){need, .progress = &progress}, &found,
                   error));
    File *file = NULL;
    snug_status status = SNUG_OK;
    if (count == 3) {
        printf("%s/%s", found.folder->path, found.file_name);
    } else {
        status = found.folder->open(found.folder, arguments[3], &file, error);
    }
    folder_close(found.folder);
    for (int i = 4; file && status == SNUG_OK && i < count; i++) {
        status = print_range(ledger, file, arguments[i], error);
    }
    file_close(file);
    return status;
}

int main(int count, char **arguments) {
    if (count < 3) {
        return SNUG_BAD_USAGE;
    }
    Ledger ledger;
    ledger_init(&ledger, 32 * MIB);
    snug_error error;
    const snug_status status = run(&ledger, count, arguments, &error);
    if (status != SNUG_OK) {
        (void)fprintf(stderr, "%s\n", error.message);
    }
    if (ledger.used != 0) {
        abort();
    }
    return (int)status;
}
