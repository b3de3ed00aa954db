#include "hub/name.h"

#include "base/file.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#define LIST_MAX_BYTES 640

bool text_is_hex(const char *text, size_t digits) {
    return strspn(text, "0123456789abcdef") == digits && text[digits] == '\0';
}

bool text_is_hash(const char *text) {
    return text_is_hex(text, SHA1_DIGITS) || text_is_hex(text, SHA256_DIGITS);
}

bool hub_path_is_safe(const char *path) {
    for (const char *at = path; *at; at++) {
        if ((unsigned char)*at < ' ' || *at == '\x7f' || *at == '\\') {
            return false;
        }
    }
    for (const char *part = path;; part++) {
        const size_t length = strcspn(part, "/");
        if (strspn(part, ".") == length) {
            return false;
        }
        part += length;
        if (*part == '\0') {
            return part - path <= NAME_MAX_BYTES;
        }
    }
}

static bool skip_prefix(const char **cursor, const char *start) {
    const bool found = starts_caseless(*cursor, start);
    *cursor += found ? strlen(start) : 0;
    return found;
}

static bool skip_host(const char **cursor) {
    if (skip_prefix(cursor, "hf://")) {
        return true;
    }
    const char *rest = *cursor;
    (void)(skip_prefix(&rest, "https://") || skip_prefix(&rest, "http://"));
    (void)skip_prefix(&rest, "www.");
    if (!skip_prefix(&rest, "huggingface.co/") && !skip_prefix(&rest, "hf.co/")) {
        return false;
    }
    *cursor = rest;
    return true;
}

/* Copies text up to a character in `stops`. False if it is too long or fails hub_path_is_safe. */
static bool take_name(const char **cursor, const char *stops, char *out, size_t capacity) {
    const size_t length = strcspn(*cursor, stops);
    if (length >= capacity) {
        return false;
    }
    memcpy(out, *cursor, length);
    out[length] = '\0';
    *cursor += length;
    return hub_path_is_safe(out);
}

/* Whether `word` may name an owner or a repository. "--" would make two names share a folder of the
 * cache. */
static bool is_hub_word(const char *word) {
    return word[strspn(word, WORD_CHARACTERS)] == '\0' && !strchr(".-", word[0]) &&
           !strstr(word, "--") && !strstr(word, "..");
}

/* Parses the end of a hub URL: "tree", "blob" or "resolve", then /REVISION[/FILE]; or nothing. */
static bool parse_page(const char *rest, HubName *name) {
    if (skip_prefix(&rest, "tree/") || skip_prefix(&rest, "blob/") ||
        skip_prefix(&rest, "resolve/")) {
        if (!take_name(&rest, "/?#", name->revision, sizeof name->revision) ||
            (skip_prefix(&rest, "/") && *rest &&
             !take_name(&rest, "?#", name->tag, sizeof name->tag))) {
            return false;
        }
        if (ends_caseless(name->tag, ".safetensors") || ends_caseless(name->tag, ".json")) {
            name->tag[0] = '\0';
        }
    }
    return *rest == '\0' || *rest == '?' || *rest == '#';
}

bool hub_name_parse(const char *text, HubName *name) {
    *name = (HubName){.revision = "main"};
    name->has_host = skip_host(&text);
    if (!take_name(&text, "/", name->owner, sizeof name->owner) || !skip_prefix(&text, "/") ||
        !take_name(&text, "/:@?", name->repository, sizeof name->repository) ||
        !is_hub_word(name->owner) || !is_hub_word(name->repository)) {
        return false;
    }
    if (name->has_host && (skip_prefix(&text, "/") || *text == '?')) {
        return parse_page(text, name);
    }
    bool valid = true;
    while (valid && *text) {
        valid = skip_prefix(&text, ":")
                    ? take_name(&text, "@", name->tag, sizeof name->tag)
                    : skip_prefix(&text, "@") &&
                          take_name(&text, ":", name->revision, sizeof name->revision);
    }
    /* In Ollama's names, ":latest" means no particular tag. */
    if (strcasecmp(name->tag, "latest") == 0) {
        name->tag[0] = '\0';
    }
    return valid;
}

bool names_in_folder(const char *path, Buffer *names) {
    Folder *folder;
    const bool listed = folder_open(names->ledger, path, &folder, NULL) == SNUG_OK &&
                        folder->list(folder, names, NULL) == SNUG_OK;
    folder_close(folder);
    return listed;
}

const char *names_next(const Buffer *names, const char *name) {
    const char *first = names->data;
    const size_t offset = name ? (size_t)(name - first) + strlen(name) + 1 : 0;
    return offset < names->size ? first + offset : NULL;
}

LongText text_format(const char *format, ...) {
    LongText out;
    va_list arguments;
    va_start(arguments, format);
    const int length = vsnprintf(out.text, sizeof out.text, format, arguments);
    va_end(arguments);
    if (length < 0 || length >= (int)sizeof out.text) {
        out.text[0] = '\0';
    }
    return out;
}

void text_list_add(LongText *list, const char *item, size_t length) {
    const size_t used = strlen(list->text);
    if (!ends_caseless(list->text, "...")) {
        const bool fits = used + length <= LIST_MAX_BYTES;
        (void)snprintf(list->text + used, sizeof list->text - used, "%s%.*s", used ? ", " : "",
                       fits ? (int)length : 3, fits ? item : "...");
    }
}
