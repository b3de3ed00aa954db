/* Listening sockets, and waiting for several descriptors. An int result is an errno value. */
#ifndef SNUG_OS_SOCKET_H
#define SNUG_OS_SOCKET_H

#include <poll.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <sys/socket.h>

typedef struct OsListener {
    int descriptor;
    char address[64]; /* numeric */
    uint16_t port;
    bool is_loopback;
} OsListener;

/* `host` is a name or an address, and port 0 is any. Returns NULL, or why it could not. */
const char *os_listen(const char *host, uint16_t port, OsListener *listener);

typedef struct OsPeer {
    int descriptor;
    struct sockaddr_storage address;
    socklen_t address_length;
} OsPeer;

/* EAGAIN if nobody is waiting. */
int os_accept(const OsListener *listener, OsPeer *peer);
/* Whether bytes have arrived that nobody has read yet. */
bool os_socket_has_unread(int descriptor);
/* Since data last went either way, also while the connection waited to be accepted. */
double os_socket_silent_seconds(int descriptor);
/* Ends both directions, which whoever owns the descriptor then sees as a closed connection. */
void os_socket_cut(int descriptor);
void os_socket_close(int descriptor);

/* Raises the limit on open descriptors as far as this process may. */
void os_descriptors_raise_limit(void);
/* How many more can be opened, counted up to `enough`. */
uint32_t os_descriptors_free(uint32_t enough);

/* A descriptor that any thread can make readable, until it is silenced. */
int os_bell_create(int *bell);
void os_bell_ring(int bell);
void os_bell_silence(int bell);

/* Waits for an event, a signal, or `seconds`, which may be infinite. It does not wait if `alerted`
 * says so, and no signal can slip in between that question and the wait. `alerted` may be NULL. */
void os_wait(struct pollfd *watched, size_t count, double seconds, int (*alerted)(void));

/* Fills up to 256 bytes that nobody can predict. */
int os_random(void *bytes, size_t count);
/* Likewise `length` letters and digits, and a NUL. */
int os_random_name(char *name, size_t length);

#endif
