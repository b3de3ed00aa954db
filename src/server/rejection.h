/* Why a request gets no answer. Each dialect writes a rejection in its own shape. */
#ifndef SNUG_SERVER_REJECTION_H
#define SNUG_SERVER_REJECTION_H

#include "base/error.h"

/* Each row has a kind, its HTTP status and its documented code. */
#define REJECTION_KINDS(ROW)                                                                       \
    ROW(REJECTED_INVALID_JSON, 400, "invalid_json")                                                \
    ROW(REJECTED_INVALID_VALUE, 400, "invalid_value")                                              \
    ROW(REJECTED_INVALID_REQUEST, 400, "invalid_request")                                          \
    ROW(REJECTED_UNSUPPORTED_PARAMETER, 400, "unsupported_parameter")                              \
    ROW(REJECTED_UNSUPPORTED_VALUE, 400, "unsupported_value")                                      \
    ROW(REJECTED_CONTEXT_EXCEEDED, 400, "context_length_exceeded")                                 \
    ROW(REJECTED_NO_CHAT_TEMPLATE, 400, "no_chat_template")                                        \
    ROW(REJECTED_API_KEY, 401, "invalid_api_key")                                                  \
    ROW(REJECTED_HOST, 403, "host_not_allowed")                                                    \
    ROW(REJECTED_ORIGIN, 403, "origin_not_allowed")                                                \
    ROW(REJECTED_UNKNOWN_URL, 404, "unknown_url")                                                  \
    ROW(REJECTED_UNKNOWN_MODEL, 404, "model_not_found")                                            \
    ROW(REJECTED_METHOD, 405, "method_not_allowed")                                                \
    ROW(REJECTED_TOO_LARGE, 413, "request_too_large")                                              \
    ROW(REJECTED_MEDIA_TYPE, 415, "unsupported_media_type")                                        \
    ROW(REJECTED_BUSY, 429, "rate_limit_exceeded")                                                 \
    ROW(REJECTED_SERVER_ERROR, 500, "server_error")                                                \
    ROW(REJECTED_MODEL_UNAVAILABLE, 503, "model_unavailable")                                      \
    ROW(REJECTED_SHUTTING_DOWN, 503, "shutting_down")                                              \
    ROW(REJECTED_NO_MEMORY, 503, "insufficient_memory")                                            \
    ROW(REJECTED_DISK_FULL, 507, "insufficient_storage")

#define REJECTION_ENUMERATOR(kind, http_status, code) kind,
typedef enum RejectionKind { NOT_REJECTED, REJECTION_KINDS(REJECTION_ENUMERATOR) } RejectionKind;

typedef struct Rejection {
    RejectionKind kind;
    unsigned http_status;
    const char *code;
    char parameter[64]; /* the request parameter at fault, or empty */
    char message[sizeof(snug_error)];
    size_t prompt_tokens, context_tokens; /* set only for REJECTED_CONTEXT_EXCEEDED */
} Rejection;

/* Fills in a rejection. `parameter` may be NULL. */
void rejection_set(Rejection *rejection, RejectionKind kind, const char *parameter,
                   const char *format, ...) PRINTF_LIKE(4);
/* Calls rejection_set and yields false, for functions that return whether a request may go on. */
#define REJECT(...) (rejection_set(__VA_ARGS__), false)

/* Rejects a request because a resource that all requests share has run out. */
#define REJECT_BUSY(rejection, reason)                                                             \
    REJECT(rejection, REJECTED_BUSY, NULL, "the server is busy: %s. Try again shortly", reason)
/* Rejects a request that is being read, for want of memory that a loan may still bring. */
#define REJECT_NO_MEMORY(rejection)                                                                \
    REJECT(rejection, REJECTED_NO_MEMORY, NULL,                                                    \
           "the server has too little memory to read this request. Shorten it, or raise --mem")
void rejection_set_unavailable(Rejection *rejection);

/* Whether the fault is the server's or its machine's, so that its operator should hear of it. */
static inline bool rejection_is_logged(const Rejection *rejection) {
    return rejection->kind == REJECTED_SERVER_ERROR || rejection->kind == REJECTED_NO_MEMORY ||
           rejection->kind == REJECTED_DISK_FULL;
}

#endif
