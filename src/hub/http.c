#include "hub/http.h"

#include "base/size.h"
#include "hub/environment.h"
#include "os/library.h"
#include "os/thread.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define MAX_REDIRECTS 10
#define MAX_ATTEMPTS 5 /* give up after this many requests in a row bring no new byte */
#define FIRST_PAUSE_MS 250
/* The longest wait that a server may ask for. The hub's rate limit resets every five minutes. */
#define LONGEST_WAIT_SECONDS 900
#define PAUSE_STEP_MS 50
#define CONNECT_SECONDS 20L
#define RECEIVE_BUFFER_BYTES 131072L
/* The hub's storage server answers 400 to a request for some tens of GB. Ranges grow with what has
 * arrived, since each costs a redirect and counts towards the rate limit. */
#define FIRST_RANGE_BYTES (32 * MIB)
#define LARGEST_RANGE_BYTES (512 * MIB)

/* The headers of one response, and how far its body has come. An absent size is SIZE_HUGE. */
typedef struct Response {
    uint64_t length, range_total;
    uint64_t reset_seconds; /* until an exhausted rate limit resets; 0 if none is exhausted */
    uint64_t position;      /* the file offset of the body's next byte */
    uint64_t ignored_bytes; /* the length so far of the body of an error or a redirect */
    char etag[sizeof((HttpReply){0}.hash)];
} Response;

typedef struct Transfer {
    Http *client;
    const HttpRequest *request;
    HttpReply *reply;
    Response last;
    bool sent_token;    /* whether the last request carried the token */
    uint64_t next;      /* the offset of the first byte that has not arrived */
    snug_status status; /* a failure that no retry would mend */
    snug_error *error;
} Transfer;

static const char *header_value(const char *line, const char *name) {
    return starts_caseless(line, name) ? line + strlen(name) + strspn(line + strlen(name), " \t")
                                       : NULL;
}

static uint64_t parse_count(const char *text) {
    return text && *text >= '0' && *text <= '9' ? strtoull(text, NULL, 10) : SIZE_HUGE;
}

/* Copies a header's value without its quotes, and without the W/ of a weak ETag. */
static void copy_unquoted(char *out, size_t capacity, const char *text) {
    text += starts_caseless(text, "W/") ? 2 : 0;
    text += *text == '"';
    (void)snprintf(out, capacity, "%.*s", (int)strcspn(text, "\" \r\n"), text);
}

/* Returns the number after `name`, such as 55 for "t=" in "api;r=0;t=55", or else SIZE_HUGE. */
static uint64_t parameter(const char *item, const char *name) {
    for (const char *at = item; (at = strchr(at, ';')) != NULL;) {
        at += 1 + strspn(at + 1, " \t");
        if (starts_caseless(at, name)) {
            return parse_count(header_value(at, name));
        }
    }
    return SIZE_HUGE;
}

/* The item "api";r=0;t=55 means that no request is allowed for 55 seconds. The hub rounds that
 * time, so a second is added. */
static void read_rate_limits(Response *last, char *list) {
    for (const char *item; (item = strsep(&list, ",")) != NULL;) {
        if (parameter(item, "r=") == 0 && parameter(item, "t=") != SIZE_HUGE) {
            last->reset_seconds = size_max(last->reset_seconds, parameter(item, "t=") + 1);
        }
    }
}

static size_t on_header(char *data, size_t item_size, size_t bytes, void *user) {
    (void)item_size;
    Transfer *transfer = user;
    Response *last = &transfer->last;
    const Http *client = transfer->client;
    char line[256];
    (void)snprintf(line, sizeof line, "%.*s", (int)size_min(bytes, sizeof line - 1), data);
    const char *text;
    if (starts_caseless(line, "HTTP/")) {
        *last = (Response){.length = SIZE_HUGE, .range_total = SIZE_HUGE};
        client->curl.easy_getinfo(client->handle, CURLINFO_RESPONSE_CODE, &transfer->reply->code);
    } else if ((text = header_value(line, "content-length:"))) {
        last->length = parse_count(text);
    } else if ((text = header_value(line, "content-range:"))) {
        const char *slash = strchr(text, '/');
        last->position = parse_count(header_value(text, "bytes"));
        last->range_total = parse_count(slash ? slash + 1 : NULL);
    } else if (starts_caseless(line, "ratelimit:")) {
        read_rate_limits(last, line);
    } else if ((text = header_value(line, "etag:"))) {
        copy_unquoted(last->etag, sizeof last->etag, text);
    } else if ((text = header_value(line, "x-linked-etag:"))) {
        copy_unquoted(transfer->reply->hash, sizeof transfer->reply->hash, text);
    } else if ((text = header_value(line, "x-linked-size:"))) {
        transfer->reply->size = parse_count(text);
    } else if ((text = header_value(line, "x-error-code:"))) {
        copy_unquoted(transfer->reply->error_code, sizeof transfer->reply->error_code, text);
    }
    return bytes;
}

static snug_status check_extent(const Transfer *transfer, size_t bytes) {
    const HttpRequest *request = transfer->request;
    const Response *last = &transfer->last;
    const bool partial = transfer->reply->code == 206;
    if (!partial && request->method == HTTP_RANGE &&
        (request->offset > 0 || request->end < request->file_bytes)) {
        transfer->client->ignores_ranges = true;
        return FAIL(transfer->error, SNUG_FAILED,
                    "%s ignores range requests, so headers cannot be read alone; download the "
                    "model with `snug pull` first",
                    transfer->client->host.text);
    }
    const uint64_t total = partial ? last->range_total : last->length;
    if (last->position > transfer->next || (total != SIZE_HUGE && total != request->file_bytes) ||
        size_add(last->position, bytes) > request->file_bytes) {
        return FAIL(transfer->error, SNUG_FAILED,
                    "the server's reply does not match the size of %" PRIu64
                    " bytes that it announced, or the range that was asked for; try again later",
                    request->file_bytes);
    }
    return SNUG_OK;
}

snug_status download_report(const snug_progress *progress, const char *step, uint64_t done,
                            uint64_t total, snug_error *error) {
    return progress_report(progress, step, done, total, NULL) == SNUG_OK
               ? SNUG_OK
               : FAIL(error, SNUG_FAILED, "the download was cancelled");
}

static bool should_continue(Transfer *transfer) {
    const HttpRequest *request = transfer->request;
    const snug_progress *progress = transfer->client->progress;
    if (transfer->status == SNUG_OK) {
        transfer->status = request->step
                               ? download_report(progress, request->step, transfer->next,
                                                 request->file_bytes, transfer->error)
                               : progress_report(progress, "Asking the hub", 0, 0, transfer->error);
    }
    return transfer->status == SNUG_OK;
}

/* libcurl's callback for a response's body. Returning less than `bytes` ends the transfer. */
static size_t on_body(char *data, size_t item_size, size_t bytes, void *user) {
    (void)item_size;
    Transfer *transfer = user;
    const HttpRequest *request = transfer->request;
    if (transfer->reply->code != 200 && transfer->reply->code != 206) {
        transfer->last.ignored_bytes += bytes;
        return transfer->last.ignored_bytes <= MIB ? bytes : 0;
    }
    const uint64_t start = transfer->last.position;
    uint64_t end = size_add(start, bytes);
    if (request->method != HTTP_GET) {
        transfer->status = check_extent(transfer, bytes);
        end = size_min(end, request->end);
    } else if (start > transfer->next) {
        return 0;
    }
    if (transfer->status == SNUG_OK && end > transfer->next) {
        transfer->status =
            request->write(request->user, transfer->next, data + (transfer->next - start),
                           end - transfer->next, transfer->error);
        transfer->next = end;
    }
    transfer->last.position = end;
    return should_continue(transfer) ? end - start : 0;
}

static int on_progress(void *user, curl_off_t to_get, curl_off_t got, curl_off_t to_send,
                       curl_off_t sent) {
    (void)to_get, (void)got, (void)to_send, (void)sent;
    return !should_continue(user);
}

static CURLcode perform(Transfer *transfer, const char *address) {
    Http *client = transfer->client;
    CURL *handle = client->handle;
    const Libcurl *curl = &client->curl;
    const uint64_t max_bytes =
        size_min(size_max(transfer->next, FIRST_RANGE_BYTES), LARGEST_RANGE_BYTES);
    char range[48];
    (void)snprintf(range, sizeof range, "%" PRIu64 "-%" PRIu64, transfer->next,
                   size_min(transfer->request->end, transfer->next + max_bytes) - 1);
    transfer->sent_token =
        client->token == TOKEN_SENT && starts_caseless(address, client->origin.text);
    curl->easy_setopt(handle, CURLOPT_HTTPHEADER,
                      transfer->sent_token ? &client->token_header : NULL);
    curl->easy_setopt(handle, CURLOPT_RANGE, transfer->request->method >= HTTP_REST ? range : NULL);
    curl->easy_setopt(
        handle, transfer->request->method == HTTP_HEAD ? CURLOPT_NOBODY : CURLOPT_HTTPGET, 1L);
    curl->easy_setopt(handle, CURLOPT_HEADERDATA, transfer);
    curl->easy_setopt(handle, CURLOPT_WRITEDATA, transfer);
    curl->easy_setopt(handle, CURLOPT_XFERINFODATA, transfer);
    client->detail[0] = '\0';
    transfer->reply->code = 0;
    const CURLcode code = curl->easy_setopt(handle, CURLOPT_URL, address);
    return code != CURLE_OK ? code : curl->easy_perform(handle);
}

/* The hub gives a large file's size and hash in the redirect to its storage server. That redirect
 * is not followed, because the storage server's own ETag is not the file's hash. */
static bool is_described(const Transfer *transfer) {
    return transfer->request->method == HTTP_HEAD && transfer->reply->code < 400 &&
           transfer->reply->hash[0] && transfer->reply->size != SIZE_HUGE;
}

/* Redirects are followed here, not by libcurl, so that one rule decides who gets the token. */
static CURLcode follow_redirects(Transfer *transfer) {
    Http *client = transfer->client;
    const LongText first = text_format("%s%s", client->endpoint.text, transfer->request->path);
    const char *address = first.text;
    *transfer->reply = (HttpReply){.size = SIZE_HUGE};
    for (int hop = 0; hop <= MAX_REDIRECTS; hop++) {
        const bool secure = starts_caseless(address, "https://");
        const CURLcode code = perform(transfer, address);
        client->has_connected |= transfer->reply->code != 0;
        client->curl.easy_getinfo(client->handle, CURLINFO_REDIRECT_URL, &address);
        if (code != CURLE_OK || !address || transfer->reply->code / 100 != 3 ||
            is_described(transfer)) {
            return code;
        }
        if (!starts_caseless(address, "https://") &&
            (secure || !starts_caseless(address, "http://"))) {
            transfer->status =
                FAIL(transfer->error, SNUG_FAILED,
                     "%s redirects to an address that is not https; check HF_ENDPOINT",
                     client->host.text);
            return code;
        }
    }
    return CURLE_TOO_MANY_REDIRECTS;
}

static bool is_done(Transfer *transfer, CURLcode code) {
    HttpReply *reply = transfer->reply;
    if (transfer->request->method >= HTTP_REST) {
        return transfer->next == transfer->request->end;
    }
    if (code == CURLE_OK && reply->code == 200 && !is_described(transfer)) {
        reply->size = reply->size != SIZE_HUGE ? reply->size : transfer->last.length;
        if (!reply->hash[0]) {
            memcpy(reply->hash, transfer->last.etag, sizeof reply->hash);
        }
    }
    return code == CURLE_OK && (reply->code == 200 || is_described(transfer));
}

static bool is_worth_retrying(const Transfer *transfer, CURLcode code) {
    const long http_status = transfer->reply->code;
    if (http_status >= 300) {
        return http_status == 408 || http_status == 429 || http_status >= 500;
    }
    /* Until a connection has worked, only one that broke midway is retried. */
    return transfer->client->has_connected || code == CURLE_GOT_NOTHING ||
           code == CURLE_RECV_ERROR || code == CURLE_SEND_ERROR;
}

/* Returns the wait that the server asks for. Every reply of the hub states a rate limit, so that
 * limit counts only with status 429. */
static uint64_t wait_seconds(const Transfer *transfer) {
    curl_off_t retry_after = 0;
    transfer->client->curl.easy_getinfo(transfer->client->handle, CURLINFO_RETRY_AFTER,
                                        &retry_after);
    return size_max(retry_after > 0 ? (uint64_t)retry_after : 0,
                    transfer->reply->code == 429 ? transfer->last.reset_seconds : 0);
}

static snug_status explain_failure(const Transfer *transfer, CURLcode code) {
    const Http *client = transfer->client;
    if (transfer->reply->code == 429) {
        return FAIL(transfer->error, SNUG_FAILED,
                    "%s has had too many requests (HTTP 429); try again in %" PRIu64 " minutes%s",
                    client->host.text, size_max(size_div_up(wait_seconds(transfer), 60), 5),
                    client->token == TOKEN_SENT ? "" : ", or set HF_TOKEN for a higher limit");
    }
    if (transfer->reply->code >= 400) {
        return FAIL(transfer->error, SNUG_FAILED,
                    "%s answered with HTTP status %ld; try again later", client->host.text,
                    transfer->reply->code);
    }
    const char *cause = client->detail[0]  ? client->detail
                        : code != CURLE_OK ? client->curl.easy_strerror(code)
                                           : "the reply was incomplete";
    const bool untrusted =
        code == CURLE_PEER_FAILED_VERIFICATION || code == CURLE_SSL_CACERT_BADFILE;
    return FAIL(transfer->error, SNUG_FAILED, "the connection to %s failed (%s); %s",
                client->host.text, cause,
                untrusted               ? "point CURL_CA_BUNDLE at your network's certificates"
                : client->has_connected ? "run the command again to resume"
                                        : "check the network, HTTPS_PROXY and HF_ENDPOINT");
}

static void pause_after(Transfer *transfer, int failures) {
    const uint64_t requested_ms = wait_seconds(transfer) * 1000;
    const uint64_t pause_ms = size_max((uint64_t)FIRST_PAUSE_MS << failures >> 1, requested_ms);
    const LongText step = text_format("Waiting %" PRIu64 " s, as %s asks", requested_ms / 1000,
                                      transfer->client->host.text);
    for (uint64_t waited = 0; waited < pause_ms && transfer->status == SNUG_OK;
         waited += PAUSE_STEP_MS) {
        os_sleep(PAUSE_STEP_MS / 1e3);
        if (requested_ms > 0) {
            transfer->status = progress_report(transfer->client->progress, step.text, waited,
                                               pause_ms, transfer->error);
        } else {
            (void)should_continue(transfer);
        }
    }
}

snug_status http_send(Http *client, const HttpRequest *request, HttpReply *reply,
                      snug_error *error) {
    Transfer transfer = {client, request, reply, .next = request->offset, .error = error};
    for (int failures = 0; transfer.status == SNUG_OK;) {
        const uint64_t start = transfer.next;
        const CURLcode code = follow_redirects(&transfer);
        if (transfer.status != SNUG_OK || is_done(&transfer, code)) {
            break;
        }
        if (reply->code == 401 && transfer.sent_token) {
            client->token = TOKEN_REJECTED;
            continue;
        }
        transfer.next = request->method == HTTP_GET ? 0 : transfer.next;
        failures = transfer.next > start ? 0 : failures + 1;
        if (failures == 0 && code == CURLE_OK) {
            continue; /* the range arrived, so the next one needs no pause */
        }
        if (failures == MAX_ATTEMPTS || !is_worth_retrying(&transfer, code) ||
            wait_seconds(&transfer) > LONGEST_WAIT_SECONDS) {
            return explain_failure(&transfer, code);
        }
        pause_after(&transfer, failures);
    }
    return transfer.status;
}

static void configure(Http *client) {
    CURL *handle = client->handle;
    const Libcurl *curl = &client->curl;
    curl->easy_setopt(handle, CURLOPT_USERAGENT, "snug/" SNUG_VERSION);
    curl->easy_setopt(handle, CURLOPT_ERRORBUFFER, client->detail);
    curl->easy_setopt(handle, CURLOPT_NOSIGNAL, 1L);
    curl->easy_setopt(handle, CURLOPT_SUPPRESS_CONNECT_HEADERS, 1L);
    /* With HTTP/2, libcurl may buffer a whole flow-control window of 32 MiB. */
    curl->easy_setopt(handle, CURLOPT_HTTP_VERSION, (long)CURL_HTTP_VERSION_1_1);
    curl->easy_setopt(handle, CURLOPT_BUFFERSIZE, RECEIVE_BUFFER_BYTES);
    curl->easy_setopt(handle, CURLOPT_CONNECTTIMEOUT, CONNECT_SECONDS);
    curl->easy_setopt(handle, CURLOPT_LOW_SPEED_LIMIT, 1L);
    curl->easy_setopt(handle, CURLOPT_LOW_SPEED_TIME, hub_env_stall_seconds());
    curl->easy_setopt(handle, CURLOPT_HEADERFUNCTION, on_header);
    curl->easy_setopt(handle, CURLOPT_WRITEFUNCTION, on_body);
    curl->easy_setopt(handle, CURLOPT_XFERINFOFUNCTION, on_progress);
    curl->easy_setopt(handle, CURLOPT_NOPROGRESS, 0L);
    static const char *const bundles[] = {"REQUESTS_CA_BUNDLE", "SSL_CERT_FILE", "CURL_CA_BUNDLE"};
    for (size_t i = 0; i < COUNT_OF(bundles); i++) {
        if (hub_env_get(bundles[i])) {
            curl->easy_setopt(handle, CURLOPT_CAINFO, hub_env_get(bundles[i]));
        }
    }
    if (hub_env_get("SSL_CERT_DIR")) {
        curl->easy_setopt(handle, CURLOPT_CAPATH, hub_env_get("SSL_CERT_DIR"));
    }
}

#define FUNCTION(name)                                                                             \
    { "curl_" #name, offsetof(Libcurl, name) }
static const OsSymbol curl_functions[] = {FUNCTION(global_init),  FUNCTION(global_cleanup),
                                          FUNCTION(easy_init),    FUNCTION(easy_setopt),
                                          FUNCTION(easy_perform), FUNCTION(easy_getinfo),
                                          FUNCTION(easy_cleanup), FUNCTION(easy_strerror)};

snug_status http_open(Http *client, Ledger *ledger, const snug_progress *progress,
                      snug_error *error) {
    client->progress = progress;
    LongText token;
    TRY(hub_env_token(ledger, &token, error));
    if (token.text[0]) {
        client->authorization = text_format("Authorization: Bearer %s", token.text);
        client->token_header.data = client->authorization.text;
        client->token = TOKEN_SENT;
    }
    TRY(hub_env_endpoint(&client->endpoint, error));
    const char *endpoint = client->endpoint.text, *host = strchr(endpoint, '/') + 2;
    const char *end = host + strcspn(host, "/"), *login = memrchr(host, '@', (size_t)(end - host));
    host = login ? login + 1 : host;
    client->origin = text_format("%.*s/", (int)(end - endpoint), endpoint);
    client->host = text_format("%.*s", (int)(end - host), host);

    const char *cause = os_library_load(STRING_LIST("libcurl.so.4", "libcurl-gnutls.so.4"),
                                        curl_functions, COUNT_OF(curl_functions), &client->curl);
    if (cause) {
        return FAIL(error, SNUG_FAILED,
                    "downloading needs libcurl, which did not load (%s); install libcurl4, or "
                    "raise ulimit -v if one is set",
                    cause);
    }
    if (client->curl.global_init(CURL_GLOBAL_DEFAULT) == CURLE_OK) {
        client->handle = client->curl.easy_init();
    }
    if (!client->handle) {
        return FAIL(error, SNUG_FAILED, "libcurl did not start; raise ulimit -v if one is set");
    }
    configure(client);
    return SNUG_OK;
}

void http_close(Http *client) {
    if (client->handle) {
        client->curl.easy_cleanup(client->handle);
        client->curl.global_cleanup();
    }
}

LongText http_escape(const char *name, bool keep_slashes) {
    LongText out = {""};
    size_t length = 0;
    for (const char *at = name; *at && length + 4 <= sizeof out.text; at++) {
        const bool plain = strchr(WORD_CHARACTERS, *at) || (*at == '/' && keep_slashes);
        length += (size_t)snprintf(out.text + length, 4, plain ? "%c" : "%%%02X", (uint8_t)*at);
    }
    return out;
}
