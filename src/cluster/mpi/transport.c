#include "cluster/transport.h"

#include <mpi.h>
#include <string.h>

_Static_assert(sizeof(MPI_Request) <= sizeof(uint64_t), "a ticket holds a request");

static bool start(uint32_t *rank, uint32_t *count) {
    int threading = 0;
    int own = 0;
    int all = 0;
    const bool started = MPI_Init_thread(NULL, NULL, MPI_THREAD_SERIALIZED, &threading) == 0 &&
                         threading >= MPI_THREAD_SERIALIZED &&
                         MPI_Comm_set_errhandler(MPI_COMM_WORLD, MPI_ERRORS_RETURN) == 0 &&
                         MPI_Comm_rank(MPI_COMM_WORLD, &own) == 0 &&
                         MPI_Comm_size(MPI_COMM_WORLD, &all) == 0;
    *rank = (uint32_t)own;
    *count = (uint32_t)all;
    return started;
}

static void finish(void) {
    (void)MPI_Finalize();
}

static void abort_all(int status) {
    (void)MPI_Abort(MPI_COMM_WORLD, status);
}

/* NOLINTBEGIN(clang-analyzer-optin.mpi.MPI-Checker, bugprone-sizeof-expression): tickets carry
 * requests from call to call, and a request may be a pointer. */
static bool keep(Ticket *message, int code, MPI_Request request) {
    memcpy(&message->request, &request, sizeof request);
    message->open = code == MPI_SUCCESS && request != MPI_REQUEST_NULL;
    return code == MPI_SUCCESS;
}

static MPI_Request request_of(const Ticket *message) {
    MPI_Request request;
    memcpy(&request, &message->request, sizeof request);
    return request;
}

static bool send_message(Ticket *message, const void *data, uint32_t bytes, uint32_t rank,
                         int tag) {
    MPI_Request request = MPI_REQUEST_NULL;
    const int code =
        MPI_Isend(data, (int)bytes, MPI_BYTE, (int)rank, tag, MPI_COMM_WORLD, &request);
    return keep(message, code, request);
}

static bool receive_message(Ticket *message, void *data, uint32_t capacity, uint32_t rank,
                            int tag) {
    MPI_Request request = MPI_REQUEST_NULL;
    const int code =
        MPI_Irecv(data, (int)capacity, MPI_BYTE, (int)rank, tag, MPI_COMM_WORLD, &request);
    return keep(message, code, request);
}

static bool advance(Ticket *message) {
    MPI_Request request = request_of(message);
    int arrived;
    const int code = MPI_Test(&request, &arrived, MPI_STATUS_IGNORE);
    return keep(message, code, request);
}

static void drop(Ticket *message) {
    MPI_Request request = request_of(message);
    (void)MPI_Cancel(&request);
    (void)MPI_Request_free(&request);
    message->open = false;
}
/* NOLINTEND(clang-analyzer-optin.mpi.MPI-Checker, bugprone-sizeof-expression) */

__attribute__((visibility("default"))) extern const Transport TRANSPORT_SYMBOL;
const Transport TRANSPORT_SYMBOL = {start,           finish,  abort_all, send_message,
                                    receive_message, advance, drop};
