#include "os/host.h"

#include "os/library.h"
#include "os/linux/proc.h"
#include "os/posix/handle.h"

#include <stdio.h>
#include <string.h>
#include <sys/auxv.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

static uint64_t hash_fnv1a(const void *data, size_t bytes) {
    uint64_t id = UINT64_C(0xcbf29ce484222325);
    for (size_t i = 0; i < bytes; i++) {
        id = (id ^ ((const uint8_t *)data)[i]) * UINT64_C(0x100000001b3);
    }
    return id;
}

OsHost os_host_read(void) {
    OsHost host = {0};
    (void)gethostname(host.name, sizeof host.name - 1);
    /* The boot id identifies a machine better than the name, which differs between containers. */
    char boot[64];
    const bool has_boot_id = proc_line("", "proc/sys/kernel/random/boot_id", boot, sizeof boot);
    host.machine =
        has_boot_id ? hash_fnv1a(boot, strlen(boot)) : hash_fnv1a(host.name, sizeof host.name);
    Cgroup cgroup;
    struct stat folder;
    if (cgroup_find("", "memory", &cgroup) && stat(cgroup.folder, &folder) == 0) {
        host.memory_group = folder.st_ino;
    }
    CpuMask mask = {0};
    (void)sched_getaffinity(0, sizeof mask, mask.sets);
    host.cpus = hash_fnv1a(&mask, sizeof mask);
    return host;
}

void os_use_all_cpus(void) {
    CpuMask mask;
    memset(&mask, 0xff, sizeof mask);
    (void)sched_setaffinity(0, sizeof mask, mask.sets);
}

#if defined(__aarch64__)
bool os_cpu_has_dot_product(void) {
    return (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0;
}

bool os_cpu_has_int8_matrices(void) {
    return os_cpu_has_dot_product() && (getauxval(AT_HWCAP2) & HWCAP2_I8MM) != 0;
}
#elif defined(__x86_64__)
bool os_cpu_permit_tiles(void) {
    enum { REQUEST_PERMISSION = 0x1023, TILE_DATA = 18 }; /* older kernel headers lack them */
    return syscall(SYS_arch_prctl, REQUEST_PERMISSION, TILE_DATA) == 0;
}
#endif

int os_random(void *bytes, size_t count) {
    return errno_of(getentropy(bytes, count));
}

int os_random_name(char *name, size_t length) {
    static const char digits[] = "0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz";
    const int code = os_random(name, length);
    for (size_t i = 0; i < length; i++) {
        name[i] = digits[(uint8_t)name[i] % (sizeof digits - 1)];
    }
    name[length] = '\0';
    return code;
}

/* Finds where PREFIX ends in PREFIX/bin for the program, or in PREFIX/lib, PREFIX/lib64 or
 * PREFIX/lib/ARCH for the library. Returns NULL for any other folder. */
static char *end_of_prefix(char *folder, bool is_library) {
    char *last = NULL;
    for (char *at = folder; (at = strstr(at, is_library ? "/lib" : "/bin")) != NULL; at++) {
        last = at;
    }
    return last != NULL && (is_library || strcmp(last, "/bin") == 0) ? last : NULL;
}

bool os_module_path(const char *name, char *path, size_t capacity) {
    static const char anchor = 0;
    const char *code = os_library_path_of(&anchor);
    const bool is_library = code != NULL && strstr(code, "libsnug.so") != NULL;
    char own[OS_PATH_BYTES];
    if (os_path_resolve(is_library ? code : "/proc/self/exe", own) != 0) {
        return false;
    }
    *strrchr(own, '/') = '\0';
    const bool fits = (size_t)snprintf(path, capacity, "%s/%s", own, name) < capacity;
    char *const installed = end_of_prefix(own, is_library);
    if (!fits || installed == NULL || access(path, F_OK) == 0) {
        return fits;
    }
    *installed = '\0';
    return (size_t)snprintf(path, capacity, "%s/lib/snug/%s", own, name) < capacity;
}
