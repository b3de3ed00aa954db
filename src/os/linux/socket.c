#include "os/socket.h"

#include <arpa/inet.h>
#include <errno.h>
#include <fcntl.h>
#include <math.h>
#include <netdb.h>
#include <netinet/tcp.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/ioctl.h>
#include <sys/resource.h>
#include <unistd.h>

/* Left alone, the kernel holds megabytes for each slow reader, and a cgroup counts them. */
#define SEND_BUFFER_BYTES 32768

static void describe(OsListener *listener) {
    union {
        struct sockaddr any;
        struct sockaddr_in four;
        struct sockaddr_in6 six;
    } bound = {.six = {0}};
    socklen_t length = sizeof bound;
    (void)getsockname(listener->descriptor, &bound.any, &length);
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

static int listen_at(const struct addrinfo *place, OsListener *listener) {
    const int made = socket(place->ai_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    if (made < 0) {
        return errno;
    }
    (void)setsockopt(made, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int));
    (void)setsockopt(made, SOL_SOCKET, SO_SNDBUF, &(int){SEND_BUFFER_BYTES}, sizeof(int));
    if (bind(made, place->ai_addr, place->ai_addrlen) != 0 || listen(made, SOMAXCONN) != 0) {
        const int code = errno;
        (void)close(made);
        return code;
    }
    listener->descriptor = made;
    describe(listener);
    return 0;
}

const char *os_listen(const char *host, uint16_t port, OsListener *listener) {
    char service[8];
    (void)snprintf(service, sizeof service, "%u", port);
    const struct addrinfo wanted = {.ai_socktype = SOCK_STREAM, .ai_flags = AI_NUMERICSERV};
    struct addrinfo *places;
    const int lookup = getaddrinfo(host, service, &wanted, &places);
    if (lookup != 0) {
        return gai_strerror(lookup);
    }
    /* Of a name's addresses, clients are likeliest to try the IPv4 one. */
    const struct addrinfo *chosen = places;
    while (chosen != NULL && chosen->ai_family != AF_INET) {
        chosen = chosen->ai_next;
    }
    chosen = chosen != NULL ? chosen : places;
    const int code = chosen != NULL ? listen_at(chosen, listener) : EADDRNOTAVAIL;
    freeaddrinfo(places);
    return code == 0 ? NULL : strerror(code);
}

int os_accept(const OsListener *listener, OsPeer *peer) {
    peer->address_length = sizeof peer->address;
    peer->descriptor = accept4(listener->descriptor, (struct sockaddr *)&peer->address,
                               &peer->address_length, SOCK_NONBLOCK | SOCK_CLOEXEC);
    return peer->descriptor < 0 ? errno : 0;
}

bool os_socket_has_unread(int descriptor) {
    int bytes = 0;
    return ioctl(descriptor, FIONREAD, &bytes) == 0 && bytes > 0;
}

double os_socket_silent_seconds(int descriptor) {
    struct tcp_info facts = {0};
    (void)getsockopt(descriptor, IPPROTO_TCP, TCP_INFO, &facts, &(socklen_t){sizeof facts});
    return fmin(facts.tcpi_last_data_recv, facts.tcpi_last_data_sent) / 1e3;
}

void os_socket_cut(int descriptor) {
    (void)shutdown(descriptor, SHUT_RDWR);
}

void os_socket_close(int descriptor) {
    if (descriptor >= 0) {
        (void)close(descriptor);
    }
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

int os_bell_create(int *bell) {
    *bell = eventfd(0, EFD_NONBLOCK | EFD_CLOEXEC);
    return *bell < 0 ? errno : 0;
}

void os_bell_ring(int bell) {
    (void)eventfd_write(bell, 1);
}

void os_bell_silence(int bell) {
    eventfd_t rings;
    (void)eventfd_read(bell, &rings);
}

void os_wait(struct pollfd *watched, size_t count, double seconds, int (*alerted)(void)) {
    sigset_t all;
    sigset_t before;
    (void)sigfillset(&all);
    (void)pthread_sigmask(SIG_SETMASK, &all, &before);
    if (seconds < 0 || (alerted != NULL && alerted() != 0)) {
        seconds = 0;
    }
    struct timespec limit = {0};
    if (isfinite(seconds)) {
        limit = (struct timespec){(time_t)seconds, (long)(fmod(seconds, 1) * 1e9)};
    }
    (void)ppoll(watched, count, isfinite(seconds) ? &limit : NULL, &before);
    (void)pthread_sigmask(SIG_SETMASK, &before, NULL);
}

int os_random(void *bytes, size_t count) {
    return getentropy(bytes, count) == 0 ? 0 : errno;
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
