#include "os/socket.h"

#include "os/posix/handle.h"

#include <arpa/inet.h>
#include <fcntl.h>
#include <math.h>
#include <netdb.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/ioctl.h>
#include <sys/resource.h>
#include <unistd.h>

/* By default the kernel buffers megabytes for each slow client, and a cgroup counts them. */
#define SEND_BUFFER_BYTES 32768

_Static_assert(sizeof((OsPeer){0}.address) >= sizeof(struct sockaddr_storage), "any address fits");
_Static_assert(sizeof(OsWatch) == sizeof(struct pollfd) &&
                   offsetof(OsWatch, requested) == offsetof(struct pollfd, events) &&
                   offsetof(OsWatch, reported) == offsetof(struct pollfd, revents),
               "ppoll takes an array of OsWatch as it is");

static void read_bound_address(OsListener *listener) {
    union {
        struct sockaddr any;
        struct sockaddr_in four;
        struct sockaddr_in6 six;
    } bound = {.six = {0}};
    socklen_t length = sizeof bound;
    (void)getsockname(listener->socket.native, &bound.any, &length);
    if (bound.any.sa_family == AF_INET6) {
        inet_ntop(AF_INET6, &bound.six.sin6_addr, listener->address, sizeof listener->address);
        listener->port = ntohs(bound.six.sin6_port);
        listener->is_loopback = IN6_IS_ADDR_LOOPBACK(&bound.six.sin6_addr);
    } else {
        inet_ntop(AF_INET, &bound.four.sin_addr, listener->address, sizeof listener->address);
        listener->port = ntohs(bound.four.sin_port);
        listener->is_loopback = ntohl(bound.four.sin_addr.s_addr) >> 24 == IN_LOOPBACKNET;
    }
}

static int listen_at(const struct addrinfo *address, OsListener *listener) {
    const int descriptor =
        socket(address->ai_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    if (descriptor < 0) {
        return errno;
    }
    (void)setsockopt(descriptor, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int));
    (void)setsockopt(descriptor, SOL_SOCKET, SO_SNDBUF, &(int){SEND_BUFFER_BYTES}, sizeof(int));
    if (bind(descriptor, address->ai_addr, address->ai_addrlen) != 0 ||
        listen(descriptor, SOMAXCONN) != 0) {
        const int code = errno;
        (void)close(descriptor);
        return code;
    }
    listener->socket.native = descriptor;
    read_bound_address(listener);
    return 0;
}

const char *os_listen(const char *host, uint16_t port, OsListener *listener) {
    char service[8];
    (void)snprintf(service, sizeof service, "%u", port);
    const struct addrinfo hints = {.ai_socktype = SOCK_STREAM, .ai_flags = AI_NUMERICSERV};
    struct addrinfo *addresses;
    const int lookup = getaddrinfo(host, service, &hints, &addresses);
    if (lookup != 0) {
        return gai_strerror(lookup);
    }
    /* If a name has several addresses, clients are most likely to try the IPv4 one. */
    const struct addrinfo *chosen = addresses;
    while (chosen != NULL && chosen->ai_family != AF_INET) {
        chosen = chosen->ai_next;
    }
    chosen = chosen != NULL ? chosen : addresses;
    const int code = chosen != NULL ? listen_at(chosen, listener) : EADDRNOTAVAIL;
    freeaddrinfo(addresses);
    return code == 0 ? NULL : strerror(code);
}

int os_accept(const OsListener *listener, OsPeer *peer) {
    peer->address_length = sizeof peer->address;
    peer->socket.native = accept4(listener->socket.native, (struct sockaddr *)&peer->address,
                                  &peer->address_length, SOCK_NONBLOCK | SOCK_CLOEXEC);
    return errno_of(peer->socket.native);
}

bool os_socket_has_unread(OsSocket socket) {
    int bytes = 0;
    return ioctl(socket.native, FIONREAD, &bytes) == 0 && bytes > 0;
}

double os_socket_silent_seconds(OsSocket socket) {
    struct tcp_info info = {0};
    (void)getsockopt(socket.native, IPPROTO_TCP, TCP_INFO, &info, &(socklen_t){sizeof info});
    return fmin(info.tcpi_last_data_recv, info.tcpi_last_data_sent) / 1e3;
}

void os_socket_shut_down(OsSocket socket) {
    (void)shutdown(socket.native, SHUT_RDWR);
}

void os_socket_close(OsSocket socket) {
    (void)os_file_close((OsFile){socket.native});
}

void os_descriptors_raise_limit(void) {
    struct rlimit limit;
    if (getrlimit(RLIMIT_NOFILE, &limit) == 0) {
        limit.rlim_cur = limit.rlim_max;
        (void)setrlimit(RLIMIT_NOFILE, &limit);
    }
}

uint32_t os_descriptors_free(uint32_t enough) {
    const long limit = sysconf(_SC_OPEN_MAX);
    uint32_t found = 0;
    for (int descriptor = 0; descriptor < limit && found < enough; descriptor++) {
        found += fcntl(descriptor, F_GETFD) < 0;
    }
    return found;
}

int os_event_create(OsEvent *event) {
    event->native = eventfd(0, EFD_NONBLOCK | EFD_CLOEXEC);
    return errno_of(event->native);
}

void os_event_set(OsEvent event) {
    (void)eventfd_write(event.native, 1);
}

void os_event_reset(OsEvent event) {
    (void)eventfd_read(event.native, &(eventfd_t){0});
}

void os_event_close(OsEvent event) {
    (void)close(event.native);
}

OsWatch os_watch_event(OsEvent event) {
    return (OsWatch){event.native, POLLIN, 0};
}

OsWatch os_watch_readable(OsSocket socket) {
    return (OsWatch){socket.native, POLLIN, 0};
}

OsWatch os_watch_hangup(OsSocket socket) {
    return (OsWatch){socket.native, POLLRDHUP, 0};
}

void os_poll(OsWatch *watches, size_t count, double seconds, int (*is_interrupted)(void)) {
    sigset_t all;
    sigset_t before;
    (void)sigfillset(&all);
    (void)pthread_sigmask(SIG_SETMASK, &all, &before);
    if (seconds < 0 || (is_interrupted != NULL && is_interrupted() != 0)) {
        seconds = 0;
    }
    struct timespec limit = {0};
    if (isfinite(seconds)) {
        limit = (struct timespec){(time_t)seconds, (long)(fmod(seconds, 1) * 1e9)};
    }
    (void)ppoll((struct pollfd *)watches, count, isfinite(seconds) ? &limit : NULL, &before);
    (void)pthread_sigmask(SIG_SETMASK, &before, NULL);
}
