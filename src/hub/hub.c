#include "hub/hub.h"

snug_status hub_locate(ledger *book, const char *name, hub_need need, const snug_progress *progress,
                       location *found, snug_error *error) {
    (void)need;
    (void)progress;
    return location_open(book, name, found, error);
}
