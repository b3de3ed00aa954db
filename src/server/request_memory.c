#include "server/request_memory.h"

#include "os/pages.h"
#include "os/thread.h"

#define LEDGER_LIMIT (UINT64_C(1) << 62)
/* Each change of the loan may move weights, so it changes in large steps, and shrinks late. */
#define LOAN_STEP_BYTES (4 * MIB)
#define SECONDS_BEFORE_REPAYING 2.0
/* Where memory is too short for a whole step, the search for a smaller one ends at this size. */
#define LEAST_STEP_BYTES (64 * KIB)

void request_memory_init(RequestMemory *memory, const ServerSizes *sizes) {
    *memory = (RequestMemory){.sizes = sizes};
    ledger_init(&memory->ledger, LEDGER_LIMIT);
}

uint64_t request_memory_room(const RequestMemory *memory) {
    return LEDGER_LIMIT - atomic_load(&memory->ledger.used);
}

uint64_t request_memory_used(const RequestMemory *memory) {
    return size_sub(atomic_load(&memory->ledger.used), atomic_load(&memory->withheld_bytes));
}

/* Makes the ledger hand out the server's own bytes and `loan` more. Fails if more are in use. */
static bool set_loan(RequestMemory *memory, uint64_t loan) {
    const uint64_t before = atomic_load(&memory->withheld_bytes);
    const uint64_t after = LEDGER_LIMIT - memory->sizes->own_bytes - loan;
    if (after > before && !ledger_charge(&memory->ledger, after - before)) {
        return false;
    }
    atomic_store(&memory->withheld_bytes, after);
    ledger_refund(&memory->ledger, size_sub(before, after));
    atomic_store(&memory->loan_bytes, loan);
    return true;
}

void request_memory_attach(RequestMemory *memory, snug_session *session) {
    const uint64_t loan = size_sub(request_memory_used(memory), memory->sizes->own_bytes);
    (void)set_loan(memory, loan);
    /* A refusal is harmless: the new plan has counted these bodies as resident memory. */
    if (loan > 0) {
        (void)snug_session_borrow(session, loan, NULL);
    }
}

LoanTicket request_memory_ask(RequestMemory *memory, uint64_t room) {
    uint64_t wanted = atomic_load(&memory->wanted_room);
    while (wanted < room && !atomic_compare_exchange_weak(&memory->wanted_room, &wanted, room)) {
    }
    return atomic_fetch_add(&memory->issued, 1) + 1;
}

static void raise_loan(RequestMemory *memory, snug_session *session, uint64_t loan) {
    loan = size_min(loan, memory->sizes->most_loan_bytes);
    if (loan > atomic_load(&memory->loan_bytes) &&
        snug_session_borrow(session, loan, NULL) == SNUG_OK) {
        (void)set_loan(memory, loan);
    }
}

bool request_memory_borrow(RequestMemory *memory, snug_session *session, uint64_t room) {
    const uint64_t lacking = size_sub(room, request_memory_room(memory));
    const uint64_t before = atomic_load(&memory->loan_bytes), needed = before + lacking;
    /* Only a loan that is enough is asked for, since a part of one would push weights out in vain.
     */
    for (uint64_t step = LOAN_STEP_BYTES;
         step >= LEAST_STEP_BYTES && atomic_load(&memory->loan_bytes) < needed &&
         needed <= memory->sizes->most_loan_bytes;
         step /= 2) {
        raise_loan(memory, session, before + size_round_up(lacking, step));
        memory->needed_at = os_seconds();
    }
    if (atomic_load(&memory->loan_bytes) < needed && needed <= memory->sizes->least_loan_bytes) {
        raise_loan(memory, session, memory->sizes->least_loan_bytes);
    }
    return atomic_load(&memory->loan_bytes) >= needed;
}

/* What stays borrowed leaves room for a short request, which then starts without a ticket. */
static void repay_unneeded(RequestMemory *memory, snug_session *session) {
    const uint64_t needed = size_round_up(
        size_sub(request_memory_used(memory) + SHORT_REQUESTS_BYTES, memory->sizes->own_bytes),
        LOAN_STEP_BYTES);
    if (needed >= atomic_load(&memory->loan_bytes)) {
        memory->needed_at = os_seconds();
    } else if (os_seconds() - memory->needed_at >= SECONDS_BEFORE_REPAYING &&
               set_loan(memory, needed)) {
        os_trim_heap();
        (void)snug_session_borrow(session, needed, NULL);
    }
}

bool request_memory_settle(RequestMemory *memory, snug_session *session) {
    const LoanTicket ticket = atomic_load(&memory->issued);
    if (request_memory_is_settled(memory, ticket)) {
        repay_unneeded(memory, session);
        return false;
    }
    const uint64_t room = atomic_exchange(&memory->wanted_room, 0);
    if (!request_memory_borrow(memory, session, room)) {
        atomic_store(&memory->refused, ticket);
    }
    memory->needed_at = os_seconds();
    atomic_store(&memory->settled, ticket);
    return true;
}
