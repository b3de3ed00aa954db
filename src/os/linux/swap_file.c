#include "os/swap_file.h"

#include "os/output_file.h"
#include "os/posix/handle.h"

#include <fcntl.h>
#include <sys/resource.h>
#include <sys/statvfs.h>
#include <unistd.h>

int os_swap_check_folder(const char *folder) {
    return os_path_kind_of(folder) == OS_PATH_FILE ? ENOTDIR
                                                   : errno_of(access(folder, W_OK | X_OK));
}

int os_swap_open(const char *folder, OsFile *file) {
    const int flags = O_TMPFILE | O_EXCL | O_RDWR | O_CLOEXEC;
    return file_adopt(file, open(folder, flags, 0600)) == 0
               ? 0
               : os_output_open_temporary(folder, file);
}

int os_swap_set_direct(OsFile file, bool is_direct) {
    return errno_of(fcntl(file.native, F_SETFL, is_direct ? O_DIRECT : 0));
}

int os_swap_resize(OsFile file, uint64_t old_bytes, uint64_t new_bytes) {
    /* Past this limit the kernel would end the process with SIGXFSZ. */
    struct rlimit limit;
    if (new_bytes > old_bytes && getrlimit(RLIMIT_FSIZE, &limit) == 0 &&
        new_bytes > limit.rlim_cur) {
        return EFBIG;
    }
    int code = new_bytes > old_bytes ? EINTR : EOPNOTSUPP;
    while (code == EINTR) {
        code =
            errno_of(fallocate(file.native, 0, (off_t)old_bytes, (off_t)(new_bytes - old_bytes)));
    }
    return code == EOPNOTSUPP || code == ENOSYS ? errno_of(ftruncate(file.native, (off_t)new_bytes))
                                                : code;
}

bool os_swap_disk_space(OsFile file, OsDiskSpace *space) {
    struct statvfs disk = {0};
    const bool is_known = fstatvfs(file.native, &disk) == 0 && disk.f_blocks > 0;
    *space = (OsDiskSpace){(uint64_t)disk.f_blocks * disk.f_frsize,
                           (uint64_t)disk.f_bavail * disk.f_frsize};
    return is_known;
}
