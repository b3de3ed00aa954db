/* Lets callers that still hold a plain descriptor use the calls that take a handle. */
#if !defined(SNUG_OS_TRANSITION_H) && !defined(OS_IMPLEMENTATION)
#define SNUG_OS_TRANSITION_H

static inline OsFile os_as_file(OsFile file) {
    return file;
}

static inline OsFile os_int_as_file(int descriptor) {
    return (OsFile){descriptor};
}

#define OS_AS_FILE(f) _Generic((f), OsFile : os_as_file, default : os_int_as_file)(f)
#define os_file_open(p, f) os_file_open(p, (OsFile *)(f))
#define os_file_open_writable(p, f) os_file_open_writable(p, (OsFile *)(f))
#define os_stream_open(p, f) os_stream_open(p, (OsFile *)(f))
#define os_file_reopen_direct(f, d) os_file_reopen_direct(OS_AS_FILE(f), (OsFile *)(d))
#define os_file_close(f) os_file_close(OS_AS_FILE(f))
#define os_file_sync(f) os_file_sync(OS_AS_FILE(f))
#define os_file_describe(f, ...) os_file_describe(OS_AS_FILE(f), __VA_ARGS__)
#define os_file_read(f, ...) os_file_read(OS_AS_FILE(f), __VA_ARGS__)
#define os_file_write(f, ...) os_file_write(OS_AS_FILE(f), __VA_ARGS__)
#define os_file_advise(f, ...) os_file_advise(OS_AS_FILE(f), __VA_ARGS__)
#define os_file_next_hole(f, ...) os_file_next_hole(OS_AS_FILE(f), __VA_ARGS__)

#endif
