#include "server/http/access.h"

#include "base/size.h"
#include "base/whole_file.h"
#include "os/host.h"

#include <nettle/memops.h>
#include <string.h>
#include <strings.h>

#define MAX_KEY_FILE_BYTES (64 * KIB)

static TextView trimmed(const char *text, size_t length) {
    while (length > 0 && strchr(" \t\r", text[length - 1]) != NULL) {
        length--;
    }
    const size_t blanks = size_min(strspn(text, " \t\r"), length);
    return (TextView){text + blanks, length - blanks};
}

/* Advances `*list` past its next item that is not blank. Returns false at the end of the list. */
static bool next_item(const char **list, const char *separators, TextView *item) {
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

static bool equals_caseless(TextView a, TextView b) {
    return a.length == b.length && strncasecmp(a.data, b.data, a.length) == 0;
}

static TextView without_port(TextView host) {
    size_t length = host.length;
    while (length > 0 && host.data[length - 1] >= '0' && host.data[length - 1] <= '9') {
        length--;
    }
    return (TextView){host.data,
                      length > 0 && host.data[length - 1] == ':' ? length - 1 : host.length};
}

static TextView without_last_slash(TextView origin) {
    return (TextView){origin.data, origin.length - (origin.data[origin.length - 1] == '/')};
}

static bool is_listed(const char *list, TextView (*normalize)(TextView), TextView name) {
    for (TextView item; next_item(&list, ",", &item);) {
        if (equals_caseless(item, TEXT_LITERAL("*")) || equals_caseless(normalize(item), name)) {
            return true;
        }
    }
    return false;
}

static HashDigest digest(TextView key) {
    Hasher hash = hash_sha256();
    hash_add(&hash, key.data, key.length);
    return hash_finish(&hash);
}

/* Cuts a comment off a line of a key file. As in a shell, a # inside a word starts no comment. */
static TextView without_comment(TextView line) {
    for (size_t i = 0; i < line.length; i++) {
        if (line.data[i] == '#' &&
            (i == 0 || line.data[i - 1] == ' ' || line.data[i - 1] == '\t')) {
            return trimmed(line.data, i);
        }
    }
    return line;
}

static snug_status add_keys(AccessRules *rules, const char *list, bool is_file, const char *source,
                            snug_error *error) {
    const uint32_t before = rules->key_count;
    for (TextView key; next_item(&list, is_file ? "\r\n" : ",\n", &key);) {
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

static snug_status read_key_file(AccessRules *rules, File *file, Buffer *text, snug_error *error) {
    TRY(whole_file_read(file, true, text, error));
    if (!buffer_append(text, "", 1)) {
        return FAIL_MEMORY(text->ledger, file->path, error);
    }
    return strlen(text->data) + 1 == text->size
               ? add_keys(rules, text->data, true, file->path, error)
               : FAIL(error, SNUG_BAD_USAGE, "%s is not text. Save it as UTF-8", file->path);
}

snug_status access_add_key_file(AccessRules *rules, const char *path, snug_error *error) {
    Ledger ledger;
    ledger_init(&ledger, MIB);
    Buffer text = {.ledger = &ledger};
    File *file = NULL;
    const bool read = whole_file_open(&ledger, path, MAX_KEY_FILE_BYTES, &file, error) == SNUG_OK &&
                      read_key_file(rules, file, &text, error) == SNUG_OK;
    buffer_release(&text);
    file_close(file);
    return read ? SNUG_OK : FAIL(error, SNUG_BAD_USAGE, "--api-key-file: %s", error->message);
}

snug_status access_generate_key(AccessRules *rules, char key[GENERATED_KEY_LENGTH + 1],
                                snug_error *error) {
    const int code = os_random_name(key, GENERATED_KEY_LENGTH);
    return code == 0
               ? access_add_keys(rules, key, "the system", error)
               : FAIL(error, SNUG_FAILED,
                      "cannot make an API key: %s. Give one with --api-key-file", strerror(code));
}

snug_status access_check_lists(const AccessRules *rules, snug_error *error) {
    const char *list = rules->origins;
    for (TextView item; next_item(&list, ",", &item);) {
        const TextView origin = without_last_slash(item);
        const char *slash = memrchr(origin.data, '/', origin.length);
        const bool is_origin = slash != NULL && slash - origin.data > 2 &&
                               strncmp(slash - 2, "://", 3) == 0 &&
                               memchr(origin.data, '*', origin.length) == NULL;
        if (!is_origin && !equals_caseless(item, TEXT_LITERAL("*")) &&
            !equals_caseless(item, TEXT_LITERAL("null"))) {
            return FAIL(error, SNUG_BAD_USAGE,
                        "--cors-origins takes origins such as https://app.example:3000, not '%.*s'",
                        (int)item.length, item.data);
        }
    }
    if (rules->hosts != NULL && strchr(rules->hosts, '/') != NULL) {
        return FAIL(error, SNUG_BAD_USAGE, "--allowed-hosts takes names such as llm.example");
    }
    return SNUG_OK;
}

/* A numeric address is always an acceptable host, because DNS rebinding cannot redirect it. */
static bool is_address(TextView name) {
    if (name.length > 2 && name.data[0] == '[' && name.data[name.length - 1] == ']') {
        return strspn(name.data + 1, "0123456789abcdefABCDEF:.") == name.length - 2;
    }
    return name.length > 0 && strspn(name.data, "0123456789.") >= name.length;
}

static bool check_host(const AccessRules *rules, const char *host, Rejection *rejection) {
    if (host == NULL) {
        return true; /* the client is no browser, since every browser sends a Host header */
    }
    const TextView name = without_port(trimmed(host, strlen(host)));
    return is_address(name) || is_listed("localhost", without_port, name) ||
           equals_caseless(name, text_of(rules->own_host)) ||
           is_listed(rules->hosts, without_port, name) ||
           REJECT(rejection, REJECTED_HOST, NULL,
                  "this server does not answer to the name '%.*s'. Use its address, or start it "
                  "with --allowed-hosts",
                  (int)size_min(name.length, 200), name.data);
}

bool access_allows_origin(const AccessRules *rules, const char *origin) {
    return origin != NULL && is_listed(rules->origins, without_last_slash, text_of(origin));
}

static bool is_same_origin(const AccessHeaders *headers) {
    if (headers->fetch_site != NULL) {
        /* The browser sets Sec-Fetch-Site, which stays right when a proxy rewrites Host. */
        return strcmp(headers->fetch_site, "same-origin") == 0;
    }
    if (headers->origin == NULL) {
        return true;
    }
    const char *authority = strstr(headers->origin, "://");
    return authority != NULL && headers->host != NULL &&
           strcasecmp(authority + 3, headers->host) == 0;
}

bool access_check_site(const AccessRules *rules, const AccessHeaders *headers, bool starts_work,
                       Rejection *rejection) {
    const bool is_link = headers->origin == NULL && !starts_work;
    return check_host(rules, headers->host, rejection) &&
           (is_link || is_same_origin(headers) || access_allows_origin(rules, headers->origin) ||
            REJECT(rejection, REJECTED_ORIGIN, NULL,
                   "pages from '%.200s' may not use this server. Start it with --cors-origins",
                   headers->origin != NULL ? headers->origin : "other sites"));
}

bool access_check_key(const AccessRules *rules, const AccessHeaders *headers, uint64_t *scope,
                      Rejection *rejection) {
    static const char scheme[] = "Bearer ";
    const char *header = headers->authorization;
    if (rules->key_count == 0) {
        return true;
    }
    if (header == NULL || strncasecmp(header, scheme, sizeof scheme - 1) != 0) {
        return REJECT(rejection, REJECTED_API_KEY, NULL,
                      "this server needs an API key. Send the header 'Authorization: Bearer KEY'");
    }
    /* Digests all have one length, so the comparison's time reveals nothing about any key. */
    header += sizeof scheme - 1;
    const HashDigest offered = digest(trimmed(header, strlen(header)));
    int matches = 0;
    for (uint32_t i = 0; i < rules->key_count; i++) {
        matches |= memeql_sec(&offered, &rules->key_digests[i], sizeof offered);
    }
    memcpy(scope, offered.bytes, sizeof *scope);
    return matches != 0 || REJECT(rejection, REJECTED_API_KEY, NULL, "the API key is wrong");
}
