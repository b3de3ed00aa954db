#include "hub/ollama.h"

#include "base/affix.h"
#include "base/json.h"
#include "base/size.h"
#include "hub/settings.h"
#include "os/file.h"

#include <inttypes.h>
#include <string.h>
#include <strings.h>

#define LAYER_TYPE "application/vnd.ollama.image."
#define DIGEST_START "sha256:"

/* host/user/model/tag, as under manifests/; empty if `name` is no name of Ollama's. */
static long_text manifest_name(const char *name) {
    const char *colon = strrchr(name, ':');
    const bool tagged = colon && !strchr(colon, '/');
    const int length = tagged ? (int)(colon - name) : (int)strlen(name);
    static const char *const defaults[] = {"registry.ollama.ai/library/", "registry.ollama.ai/",
                                           ""};
    size_t slashes = 0;
    for (const char *at = name; *at; at++) {
        slashes += *at == '/';
    }
    if (slashes >= COUNT_OF(defaults)) {
        return (long_text){""};
    }
    return text_format("%s%.*s/%s", defaults[slashes], length, name, tagged ? colon + 1 : "latest");
}

/* Adds the entry `part` to `path`, in any letter case as Ollama does. `others` gets the rest. */
static bool descend(ledger *book, long_text *path, const char *part, long_text *others) {
    buffer names = {.book = book};
    const char *match = NULL;
    const bool listed = names_in_folder(path->text, &names, NULL) == SNUG_OK;
    for (const char *name = NULL; listed && (name = names_next(&names, name));) {
        if ((match ? strcmp(name, part) : strcasecmp(name, part)) == 0) {
            match = name;
        } else if (others) {
            text_list_add(others, name, strlen(name));
        }
    }
    if (match) {
        *path = text_format("%s/%s", path->text, match);
    }
    buffer_release(&names);
    return match != NULL;
}

static bool find_manifest(ledger *book, const char *store, long_text name, long_text *path,
                          long_text *other_tags) {
    *path = text_format("%s/manifests", store);
    for (char *rest = name.text; rest;) {
        const char *part = strsep(&rest, "/");
        if (!descend(book, path, part, rest ? NULL : other_tags)) {
            return false;
        }
    }
    return true;
}

static snug_status find_blob(const char *store, const value *manifest, long_text *blob,
                             snug_error *error) {
    const value *layers = value_get(manifest, "layers"), *model = NULL;
    for (uint32_t i = 0; layers && layers->kind == VALUE_ARRAY && i < layers->count; i++) {
        const value *type = value_get(&layers->items[i], "mediaType");
        if (value_is_string(type, LAYER_TYPE "adapter")) {
            return FAIL(error, SNUG_BAD_MODEL,
                        "it adds a LoRA adapter, which Snug does not apply; name its base model, "
                        "or one with the adapter merged in");
        }
        model = !model && value_is_string(type, LAYER_TYPE "model") ? &layers->items[i] : model;
    }
    const char *digest = value_as_string(value_get(model, "digest"));
    if (!digest || !starts_caseless(digest, DIGEST_START) ||
        !name_is_hex(digest + strlen(DIGEST_START), SHA256_DIGITS)) {
        return FAIL(error, SNUG_BAD_MODEL,
                    "it names no GGUF file; it is a cloud model, or `ollama pull` must mend it");
    }
    *blob = text_format("%s/blobs/sha256-%s", store, digest + strlen(DIGEST_START));
    if (os_path_kind_of(blob->text) == OS_PATH_ABSENT) {
        return FAIL(error, SNUG_BAD_MODEL, "its file %s is missing; run `ollama pull` again",
                    blob->text);
    }
    return SNUG_OK;
}

static snug_status open_manifest(ledger *book, const char *store, const char *path, location *found,
                                 snug_error *error) {
    file *source;
    TRY(file_open(book, path, &source, error));
    arena memory = {.book = book};
    const value *manifest;
    long_text blob;
    snug_status status = json_read(&memory, source, 0, source->size, NULL, &manifest, error);
    if (status == SNUG_OK) {
        status = find_blob(store, manifest, &blob, error);
    }
    arena_release(&memory);
    file_close(source);
    return status == SNUG_OK ? location_open(book, blob.text, found, error) : status;
}

snug_status ollama_locate(ledger *book, const char *name, location *found, long_text *other_tags,
                          snug_error *error) {
    const long_text wanted = manifest_name(name);
    const long_text own = settings_expand("~/.ollama/models", "");
    const char *const stores[] = {settings_get("OLLAMA_MODELS"), own.text[0] ? own.text : NULL,
                                  "/usr/share/ollama/.ollama/models", "/var/lib/ollama/models"};
    found->home = NULL;
    *other_tags = (long_text){""};
    for (size_t i = 0; name_is_safe(wanted.text) && i < COUNT_OF(stores); i++) {
        long_text path;
        if (stores[i] && find_manifest(book, stores[i], wanted, &path, other_tags)) {
            const snug_status status = open_manifest(book, stores[i], path.text, found, error);
            if (status != SNUG_OK) {
                error_prefix(error, "Ollama's model %s", name);
            }
            return status;
        }
    }
    return SNUG_OK;
}
