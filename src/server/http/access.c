#include "server/http/access.h"

#include "base/size.h"
#include "base/whole_file.h"
#include "os/socket.h"

#include <nettle/memops.h>
#include <string.h>
#include <strings.h>

#define MAX_KEY_FILE_BYTES (64 * KIB)

typedef struct Span {
    const char *text;
    size_t length;
} Span;

static Span trimmed(const char *text, size_t length) {
    while (length > 0 && strchr(" \t\r", text[length - 1]) != NULL) {
        length--;
    }
    const size_t blanks = size_min(strspn(text, " \t\r"), length);
    return (Span){text + blanks, length - blanks};
}

/* Takes the next item that is not blank off a list. */
static bool next_item(const char **list, const char *separators, Span *item) {
    while (*list != NULL && **list != '\0') {
        const size_t length = strcspn(*list, separators);
        *item = trimmed(*list, length);
        *list += length + ((*list)[length] != '\0');
        if (item->length > 0) {
            return true;
        }
    }
    return false;
}

static bool equals(Span a, const char *text, size_t length) {
    return a.length == length && strncasecmp(a.text, text, length) == 0;
}

/* Leaves out a port. */
static Span host_name(Span host) {
    size_t length = host.length;
    while (length > 0 && host.text[length - 1] >= '0' && host.text[length - 1] <= '9') {
        length--;
    }
    return (Span){host.text, length > 0 && host.text[length - 1] == ':' ? length - 1 : host.length};
}

static Span without_last_slash(Span origin) {
    return (Span){origin.text, origin.length - (origin.text[origin.length - 1] == '/')};
}

static bool is_listed(const char *list, Span (*tidy)(Span), Span wanted) {
    for (Span item; next_item(&list, ",", &item);) {
        if (equals(item, "*", 1) || equals(tidy(item), wanted.text, wanted.length)) {
            return true;
        }
    }
    return false;
}

static HashDigest digest(Span key) {
    Hasher hash = hash_sha256();
    hash_add(&hash, key.text, key.length);
    return hash_finish(&hash);
}

/* As in a shell, a # inside a word starts no comment, so a key may have one. */
static Span without_comment(Span line) {
    for (size_t i = 0; i < line.length; i++) {
        if (line.text[i] == '#' &&
            (i == 0 || line.text[i - 1] == ' ' || line.text[i - 1] == '\t')) {
            return trimmed(line.text, i);
        }
    }
    return line;
}

static snug_status add_keys(AccessRules *rules, const char *list, bool is_file, const char *source,
                            snug_error *error) {
    const uint32_t before = rules->key_count;
    for (Span key; next_item(&list, is_file ? "\r\n" : ",\n", &key);) {
        key = is_file ? without_comment(key) : key;
        if (key.length == 0) {
            continue;
        }
        if (rules->key_count == MAX_KEYS) {
            return FAIL(error, SNUG_BAD_USAGE, "%s has too many keys; the limit is %d", source,
                        MAX_KEYS);
        }
        rules->key_digests[rules->key_count++] = digest(key);
    }
    return rules->key_count > before
               ? SNUG_OK
               : FAIL(error, SNUG_BAD_USAGE, "%s has no key. Give one, or leave it out", source);
}

snug_status access_add_keys(AccessRules *rules, const char *list, const char *source,
                            snug_error *error) {
    return add_keys(rules, list, false, source, error);
}

static snug_status read_key_file(File *file, Buffer *text, snug_error *error) {
    TRY(whole_file_read(file, true, text, error));
    if (!buffer_append(text, "", 1)) {
        return FAIL_MEMORY(text->ledger, file->path, error);
    }
    return strlen(text->data) + 1 == text->size
               ? SNUG_OK
               : FAIL(error, SNUG_BAD_USAGE, "%s is not text. Save it as UTF-8", file->path);
}

snug_status access_add_key_file(AccessRules *rules, const char *path, snug_error *error) {
    Ledger ledger;
    ledger_init(&ledger, MIB);
    Buffer text = {.ledger = &ledger};
    File *file = NULL;
    const bool read = whole_file_open(&ledger, path, MAX_KEY_FILE_BYTES, &file, error) == SNUG_OK &&
                      read_key_file(file, &text, error) == SNUG_OK &&
                      add_keys(rules, text.data, true, path, error) == SNUG_OK;
    buffer_release(&text);
    file_close(file);
    if (!read) {
        error_prefix(error, "--api-key-file");
        error->status = SNUG_BAD_USAGE;
    }
    return read ? SNUG_OK : SNUG_BAD_USAGE;
}

snug_status access_make_key(AccessRules *rules, char key[MADE_KEY_LENGTH + 1], snug_error *error) {
    const int code = os_random_name(key, MADE_KEY_LENGTH);
    return code == 0
               ? access_add_keys(rules, key, "the system", error)
               : FAIL(error, SNUG_FAILED,
                      "cannot make an API key: %s. Give one with --api-key-file", strerror(code));
}

snug_status access_check_lists(const AccessRules *rules, snug_error *error) {
    const char *list = rules->origins;
    for (Span item; next_item(&list, ",", &item);) {
        const Span origin = without_last_slash(item);
        const char *slash = memrchr(origin.text, '/', origin.length);
        const bool is_origin = slash != NULL && slash - origin.text > 2 &&
                               strncmp(slash - 2, "://", 3) == 0 &&
                               memchr(origin.text, '*', origin.length) == NULL;
        if (!is_origin && !equals(item, "*", 1) && !equals(item, "null", 4)) {
            return FAIL(error, SNUG_BAD_USAGE,
                        "--cors-origins takes origins such as https://app.example:3000, not '%.*s'",
                        (int)item.length, item.text);
        }
    }
    if (rules->hosts != NULL && strchr(rules->hosts, '/') != NULL) {
        return FAIL(error, SNUG_BAD_USAGE, "--allowed-hosts takes names such as llm.example");
    }
    return SNUG_OK;
}

/* No DNS server can point an address elsewhere. */
static bool is_address(Span name) {
    if (name.length > 2 && name.text[0] == '[' && name.text[name.length - 1] == ']') {
        return strspn(name.text + 1, "0123456789abcdefABCDEF:.") == name.length - 2;
    }
    return name.length > 0 && strspn(name.text, "0123456789.") >= name.length;
}

bool access_check_host(const AccessRules *rules, const Credentials *credentials,
                       Rejection *rejection) {
    if (credentials->host == NULL) {
        return true; /* every browser sends one */
    }
    const Span name = host_name(trimmed(credentials->host, strlen(credentials->host)));
    return is_address(name) || is_listed("localhost", host_name, name) ||
           equals(name, rules->own_host, strlen(rules->own_host)) ||
           is_listed(rules->hosts, host_name, name) ||
           REJECT(rejection, 403, "host_not_allowed", NULL,
                  "this server does not answer to the name '%.*s'. Use its address, or start it "
                  "with --allowed-hosts",
                  (int)size_min(name.length, 200), name.text);
}

bool access_shares_with(const AccessRules *rules, const char *origin) {
    return origin != NULL &&
           is_listed(rules->origins, without_last_slash, (Span){origin, strlen(origin)});
}

static bool is_same_origin(const Credentials *credentials) {
    if (credentials->fetch_site != NULL) {
        /* The browser's own word, which also holds behind a proxy that changes the Host. */
        return strcmp(credentials->fetch_site, "same-origin") == 0;
    }
    if (credentials->origin == NULL) {
        return true;
    }
    const char *authority = strstr(credentials->origin, "://");
    return authority != NULL && credentials->host != NULL &&
           strcasecmp(authority + 3, credentials->host) == 0;
}

bool access_check_origin(const AccessRules *rules, const Credentials *credentials, bool works,
                         Rejection *rejection) {
    const bool is_link = credentials->origin == NULL && !works;
    return is_link || is_same_origin(credentials) ||
           access_shares_with(rules, credentials->origin) ||
           REJECT(rejection, 403, "origin_not_allowed", NULL,
                  "pages from '%.200s' may not use this server. Start it with --cors-origins",
                  credentials->origin != NULL ? credentials->origin : "other sites");
}

bool access_check_key(const AccessRules *rules, const Credentials *credentials, uint32_t *key,
                      Rejection *rejection) {
    static const char scheme[] = "Bearer ";
    const char *header = credentials->authorization;
    if (rules->key_count == 0) {
        return true;
    }
    if (header == NULL || strncasecmp(header, scheme, sizeof scheme - 1) != 0) {
        return REJECT(rejection, 401, "invalid_api_key", NULL,
                      "this server needs an API key. Send the header 'Authorization: Bearer KEY'");
    }
    /* Digests have one length, so the time tells nothing of a key or of its length. */
    header += sizeof scheme - 1;
    const HashDigest offered = digest(trimmed(header, strlen(header)));
    *key = 0;
    for (uint32_t i = 0; i < rules->key_count; i++) {
        const int matches = memeql_sec(&offered, &rules->key_digests[i], sizeof offered);
        *key = matches ? i + 1 : *key;
    }
    return *key != 0 || REJECT(rejection, 401, "invalid_api_key", NULL, "the API key is wrong");
}
