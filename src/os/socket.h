/* Listening sockets, and what an event loop waits on. A function that returns an int gives 0 or an
 * errno value. */
#ifndef SNUG_OS_SOCKET_H
#define SNUG_OS_SOCKET_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef struct OsSocket {
    int native;
} OsSocket;

#define OS_NO_SOCKET ((OsSocket){-1})

/* These two conversions are only for a library whose interface takes or gives a descriptor. */
static inline int os_socket_to_native(OsSocket socket) {
    return socket.native;
}

static inline OsSocket os_socket_from_native(int native) {
    return (OsSocket){native};
}

typedef struct OsListener {
    OsSocket socket;
    char address[64]; /* numeric, such as "127.0.0.1" */
    uint16_t port;
    bool is_loopback;
} OsListener;

/* `host` is a name or an address, and port 0 takes any free port. Returns NULL on success, or else
 * the reason for the failure. */
const char *os_listen(const char *host, uint16_t port, OsListener *listener);

/* An accepted connection. */
typedef struct OsPeer {
    OsSocket socket;
    uint64_t address[16]; /* holds a struct sockaddr */
    uint32_t address_length;
} OsPeer;

/* Never blocks: EAGAIN means that no client is waiting. */
int os_accept(const OsListener *listener, OsPeer *peer);
bool os_socket_has_unread(OsSocket socket);
/* The time since data last went either way, including time spent waiting to be accepted. */
double os_socket_silent_seconds(OsSocket socket);
/* Shuts both directions down, so that the socket's owner sees a closed connection. */
void os_socket_shut_down(OsSocket socket);
/* Accepts OS_NO_SOCKET. */
void os_socket_close(OsSocket socket);

/* Raises the limit on open files and sockets as far as this process may. */
void os_descriptors_raise_limit(void);
/* How many more files and sockets can be opened. Counting stops at `enough`. */
uint32_t os_descriptors_free(uint32_t enough);

/* A flag by which any thread can wake os_poll. It stays set until it is reset. */
typedef struct OsEvent {
    int native;
} OsEvent;

int os_event_create(OsEvent *event);
void os_event_set(OsEvent event);
void os_event_reset(OsEvent event);
void os_event_close(OsEvent event);

/* One condition that os_poll waits for. Only os/ looks inside. */
typedef struct OsWatch {
    int native;
    short requested, reported;
} OsWatch;

OsWatch os_watch_event(OsEvent event);
/* Fires when data or a new connection has arrived. A watch on OS_NO_SOCKET never fires. */
OsWatch os_watch_readable(OsSocket socket);
/* Fires when the peer has closed its side of the connection. */
OsWatch os_watch_hangup(OsSocket socket);

static inline bool os_watch_fired(OsWatch watch) {
    return watch.reported != 0;
}

/* Waits until a watch fires, a signal arrives or `seconds` pass, which may be infinite. It does not
 * wait if `is_interrupted` returns nonzero, and no signal can slip in between that call and the
 * wait. `is_interrupted` may be NULL. */
void os_poll(OsWatch *watches, size_t count, double seconds, int (*is_interrupted)(void));

#endif
