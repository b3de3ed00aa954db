/* The memory that all requests share: bodies, scratch for parsing, prompts and answers. A small
 * part is the server's own. The rest is borrowed from the session while requests need it, so the
 * weights have it otherwise.
 *
 * Only the worker may call the session. The HTTP thread therefore asks for room and gets a ticket,
 * which the worker settles between two passes. It settles with a refusal rather than waiting for
 * other requests to free memory, so requests that each hold some cannot deadlock. */
#ifndef SNUG_SERVER_REQUEST_MEMORY_H
#define SNUG_SERVER_REQUEST_MEMORY_H

#include "base/ledger.h"
#include "server/sizing.h"

/* Tickets count up from 1, so a zeroed one is settled and not refused. */
typedef uint64_t LoanTicket;

typedef struct RequestMemory {
    /* Its limit never changes, since both threads allocate. What the server has not borrowed is
     * charged to it instead. */
    Ledger ledger;
    const ServerSizes *sizes;
    _Atomic uint64_t loan_bytes;
    _Atomic uint64_t withheld_bytes; /* that charge */

    _Atomic uint64_t wanted_room;                /* the most that an open ticket asks for */
    _Atomic LoanTicket issued, settled, refused; /* the latest ticket of each kind */
    double needed_at; /* when the worker last saw a need for the whole loan */
} RequestMemory;

void request_memory_init(RequestMemory *memory, const ServerSizes *sizes);
/* Starts over with a new session and new sizes, before the worker starts. Bodies may be held. */
void request_memory_attach(RequestMemory *memory, snug_session *session);

/* Returns how many bytes can be allocated from `ledger` now. */
uint64_t request_memory_room(const RequestMemory *memory);
uint64_t request_memory_used(const RequestMemory *memory);

/* ---- For the HTTP thread ---- */

/* Asks for `room` free bytes. Others may take them first, so a settled ticket promises nothing. */
LoanTicket request_memory_ask(RequestMemory *memory, uint64_t room);

static inline bool request_memory_is_settled(const RequestMemory *memory, LoanTicket ticket) {
    return atomic_load(&memory->settled) >= ticket;
}

/* Whether the session has lent all that it can, and that was less than was asked for. */
static inline bool request_memory_was_refused(const RequestMemory *memory, LoanTicket ticket) {
    return ticket != 0 && atomic_load(&memory->refused) >= ticket;
}

static inline bool request_memory_is_asked(const RequestMemory *memory) {
    return !request_memory_is_settled(memory, atomic_load(&memory->issued));
}

/* ---- For the worker, between passes ---- */

/* Borrows until `room` bytes are free, or else as much as it can. Returns whether they are. */
bool request_memory_borrow(RequestMemory *memory, snug_session *session, uint64_t room);
/* Settles the open tickets, and returns whether there were any. If there were none, it gives back
 * what requests have not needed for a while. */
bool request_memory_settle(RequestMemory *memory, snug_session *session);

#endif
