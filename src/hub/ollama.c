#include "hub/ollama.h"

#include "base/json.h"
#include "base/size.h"
#include "hub/environment.h"

#include <inttypes.h>
#include <string.h>

#define LAYER_TYPE "application/vnd.ollama.image."
#define DIGEST_START "sha256:"

/* Expands `name` to host/user/model/tag, its path under manifests/. Empty if it has too many parts.
 */
static LongText manifest_name(const char *name) {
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
        return (LongText){""};
    }
    return text_format("%s%.*s/%s", defaults[slashes], length, name, tagged ? colon + 1 : "latest");
}

/* Appends to `path` its entry named `part`, ignoring case as Ollama does. The folder's other
 * entries are listed in `others`, unless that is NULL. */
static bool descend(Ledger *ledger, LongText *path, const char *part, LongText *others) {
    Buffer names = {.ledger = ledger};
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

static bool find_manifest(Ledger *ledger, const char *store, LongText name, LongText *path,
                          LongText *other_tags) {
    *path = text_format("%s/manifests", store);
    for (char *rest = name.text; rest;) {
        const char *part = strsep(&rest, "/");
        if (!descend(ledger, path, part, rest ? NULL : other_tags)) {
            return false;
        }
    }
    return true;
}

static snug_status find_blob(const char *store, const Value *manifest, LongText *blob,
                             snug_error *error) {
    const Value *layers = value_get(manifest, "layers"), *model = NULL;
    for (uint32_t i = 0; i < value_array_length(layers); i++) {
        const Value *type = value_get(&layers->items[i], "mediaType");
        if (value_is_string(type, LAYER_TYPE "adapter")) {
            return FAIL(error, SNUG_BAD_MODEL,
                        "it adds a LoRA adapter, which Snug does not apply; name its base model, "
                        "or one with the adapter merged in");
        }
        model = !model && value_is_string(type, LAYER_TYPE "model") ? &layers->items[i] : model;
    }
    const char *digest = value_as_string(value_get(model, "digest"));
    if (!digest || !starts_caseless(digest, DIGEST_START) ||
        !text_is_hex(digest + strlen(DIGEST_START), SHA256_DIGITS)) {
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

static snug_status open_manifest(Ledger *ledger, const char *store, const char *path,
                                 Location *location, snug_error *error) {
    File *file;
    TRY(file_open(ledger, path, &file, error));
    Arena arena = {.ledger = ledger};
    const Value *manifest;
    LongText blob;
    snug_status status = json_read(&arena, file, 0, file->size, NULL, &manifest, error);
    if (status == SNUG_OK) {
        status = find_blob(store, manifest, &blob, error);
    }
    arena_release(&arena);
    file_close(file);
    return status == SNUG_OK ? location_open(ledger, blob.text, location, error) : status;
}

snug_status ollama_locate(Ledger *ledger, const char *name, Location *location,
                          LongText *other_tags, snug_error *error) {
    const LongText manifest = manifest_name(name);
    const LongText user_store = hub_env_expand("~/.ollama/models", "");
    const char *const stores[] = {hub_env_get("OLLAMA_MODELS"),
                                  user_store.text[0] ? user_store.text : NULL,
                                  "/usr/share/ollama/.ollama/models", "/var/lib/ollama/models"};
    location->folder = NULL;
    *other_tags = (LongText){""};
    for (size_t i = 0; hub_path_is_safe(manifest.text) && i < COUNT_OF(stores); i++) {
        LongText path;
        if (stores[i] && find_manifest(ledger, stores[i], manifest, &path, other_tags)) {
            const snug_status status = open_manifest(ledger, stores[i], path.text, location, error);
            if (status != SNUG_OK) {
                error_prefix(error, "Ollama's model %s", name);
            }
            return status;
        }
    }
    return SNUG_OK;
}
