#include "os/terminal.h"

#include <fcntl.h>
#include <langinfo.h>
#include <locale.h>
#include <string.h>
#include <sys/ioctl.h>
#include <unistd.h>

OsFile os_stdio_file(FILE *stream) {
    return (OsFile){fileno(stream)};
}

void os_stdio_reserve(void) {
    for (int descriptor = STDIN_FILENO; descriptor <= STDERR_FILENO; descriptor++) {
        if (fcntl(descriptor, F_GETFD) < 0) {
            /* Reads and writes of an O_PATH descriptor fail with EBADF, as on a closed one. */
            (void)open("/", O_PATH);
        }
    }
}

void os_stdio_lock(FILE *stream) {
    flockfile(stream);
}

void os_stdio_unlock(FILE *stream) {
    funlockfile(stream);
}

bool os_file_is_terminal(OsFile file) {
    return isatty(file.native);
}

unsigned os_terminal_columns(OsFile file) {
    struct winsize size;
    return ioctl(file.native, TIOCGWINSZ, &size) == 0 ? size.ws_col : 0;
}

void os_use_utf8_locale(void) {
    if (setlocale(LC_CTYPE, "") == NULL || strcmp(nl_langinfo(CODESET), "UTF-8") != 0) {
        (void)setlocale(LC_CTYPE, "C.UTF-8");
    }
}
