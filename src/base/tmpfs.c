#include "base/tmpfs.h"

#include "base/size.h"
#include "os/limits.h"

/* The buffers of a conversion or a download, and the kernel's index of the pages. */
#define WORKING_BYTES (24 * MIB)
#define INDEX_DIVISOR 256

snug_status tmpfs_check_room(const char *folder, uint64_t bytes, snug_error *error) {
    if (!os_folder_is_in_memory(folder)) {
        return SNUG_OK;
    }
    const OsMemoryLimits limits = os_read_memory_limits("");
    const uint64_t room = size_sub(limits.tmpfs_room_bytes, WORKING_BYTES + bytes / INDEX_DIVISOR);
    return bytes <= room
               ? SNUG_OK
               : FAIL(error, SNUG_NO_FIT,
                      "%.600s is on tmpfs, so the %s to be written there are memory, of which only "
                      "%s can be spared. Choose a folder on a disk, or raise the memory limit",
                      folder, size_format(bytes).text, size_format(room).text);
}
