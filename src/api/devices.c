/* The public list of this machine's devices. */
#include "backend/device/facts.h"
#include "backend/device/link.h"
#include "base/size.h"
#include "os/pages.h"
#include "plan/device/choice.h"

#define RECORD_BYTES MIB

struct snug_devices {
    Ledger ledger;
    DeviceList found;
    snug_device_info items[DEVICE_MAX_COUNT];
    Buffer record;
    snug_error note;
};

static snug_status list_devices(snug_devices *list, snug_error *error) {
    DeviceList *found = &list->found;
    if (!link_is_possible()) {
        error_set(&list->note, SNUG_OK, "there is no device module. " MODULE_ADVICE);
    } else {
        TRY(devices_probe(true, found, error));
        error_set(&list->note, SNUG_OK, "%s", found->failures);
    }
    for (uint32_t i = 0; i < found->count; i++) {
        const DeviceFacts *facts = &found->items[i];
        list->items[i] = (snug_device_info){.name = facts->name,
                                            .description = facts->description,
                                            .backend = facts->backend,
                                            .kind = device_kind_name(facts->kind),
                                            .total_bytes = facts->total_bytes,
                                            .free_bytes = facts->free_bytes,
                                            .by_default = device_is_default(found, i)};
    }
    return device_record_write(found, &list->record)
               ? SNUG_OK
               : FAIL_MEMORY(&list->ledger, "the devices", error);
}

snug_status snug_devices_find(snug_devices **found, snug_error *error) {
    /* The list contains its ledger, so the list itself cannot be allocated on one. */
    snug_devices *list = *found = os_pages_alloc(sizeof *list);
    if (list == NULL) {
        return FAIL(error, SNUG_NO_FIT, "there is no memory left to list devices. Free some");
    }
    ledger_init(&list->ledger, RECORD_BYTES);
    list->record.ledger = &list->ledger;
    const snug_status status = list_devices(list, error);
    if (status != SNUG_OK) {
        snug_devices_free(list);
        *found = NULL;
    }
    return status;
}

void snug_devices_free(snug_devices *list) {
    if (list != NULL) {
        buffer_release(&list->record);
        os_pages_free(list, sizeof *list);
    }
}

const snug_device_info *snug_devices_describe(const snug_devices *list, uint32_t index) {
    return index < list->found.count ? &list->items[index] : NULL;
}

const char *snug_devices_note(const snug_devices *list) {
    return list->note.message[0] != '\0' ? list->note.message : NULL;
}

const char *snug_devices_record(const snug_devices *list) {
    return list->record.data;
}
