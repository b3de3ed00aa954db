#include "hub/hub.h"

#include "base/json.h"
#include "base/size.h"
#include "hub/cache.h"
#include "hub/download.h"
#include "hub/environment.h"

#include <string.h>

/* ---- Models that Ollama has already downloaded. Its store is only read. ---- */

#define LAYER_TYPE "application/vnd.ollama.image."
#define DIGEST_START "sha256:"

/* Expands an Ollama name to host/user/model/tag. The result is empty for 3 or more slashes. */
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

/* Appends to the folder `path` the name of its entry `part`, ignoring case as Ollama does. The
 * folder's other entries are listed in `others`, unless that is NULL. */
static bool descend(Ledger *ledger, LongText *path, const char *part, LongText *others) {
    Buffer names = {.ledger = ledger};
    const char *match = NULL;
    const bool listed = names_in_folder(path->text, &names);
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

/* `name` is [[host/]user/]model[:tag]. If no store has it, the status is SNUG_OK,
 * `location->folder` is NULL, and the tags that the model does have are added to `other_tags`. */
static snug_status ollama_locate(Ledger *ledger, const char *name, Location *location,
                                 LongText *other_tags, snug_error *error) {
    const LongText manifest = manifest_name(name);
    const LongText user_store = hub_env_expand("~/.ollama/models", "");
    const char *const stores[] = {hub_env_get("OLLAMA_MODELS"),
                                  user_store.text[0] ? user_store.text : NULL,
                                  "/usr/share/ollama/.ollama/models", "/var/lib/ollama/models"};
    location->folder = NULL;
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

/* ---- Paths and hub names ---- */

static snug_status open_path(Ledger *ledger, const char *path, HubNeed need, Location *location,
                             snug_error *error) {
    HubCache cache;
    if (!hub_cache_recognise(&cache, ledger, path)) {
        return location_open(ledger, path, location, error);
    }
    if (!cache.commit[0]) {
        return FAIL(error, SNUG_BAD_USAGE,
                    "%s holds several revisions and none is main; name a folder under its "
                    "snapshots/",
                    path);
    }
    /* An incomplete snapshot is opened too, since the format readers explain best what it lacks. */
    Listing listing = listing_empty(ledger);
    (void)hub_cache_choose(&cache, "", need != HUB_NEED_TOKENIZER, false, &listing);
    const snug_status status = hub_cache_open(&cache, &listing, location, error);
    listing_release(&listing);
    return status;
}

/* "models/llama" and "out/model.gguf" are valid hub names, but more likely mistyped paths. */
static bool looks_like_path(const HubName *name) {
    if (name->has_host || name->tag[0]) {
        return false;
    }
    if (matches_any(name->repository, ends_caseless,
                    STRING_LIST(".gguf", ".safetensors", ".bin", ".pt", ".pth", ".json"))) {
        return true;
    }
    HubCache cache;
    return os_path_kind_of(name->owner) == OS_PATH_FOLDER &&
           (hub_cache_init(&cache, NULL, name, NULL) != SNUG_OK ||
            os_path_kind_of(cache.folder.text) == OS_PATH_ABSENT);
}

/* Fails if a folder in `path` is a dangling link, as to a disk that is not mounted. */
static snug_status check_links(const char *path, snug_error *error) {
    for (const char *slash = path; (slash = strchr(slash, '/')) != NULL; slash++) {
        const LongText step = text_format("%.*s", (int)(slash - path), path);
        if (os_path_kind_of(step.text) == OS_PATH_DANGLING_LINK) {
            return FAIL(
                error, SNUG_BAD_MODEL,
                "%s is a link to a folder that is missing; restore the folder, or mount its disk",
                step.text);
        }
    }
    return SNUG_OK;
}

static snug_status explain_absence(const char *text, bool is_hub_name, const char *ollama_tags,
                                   snug_error *error) {
    if (*ollama_tags) {
        return FAIL(error, SNUG_BAD_MODEL,
                    "%s: no such file or folder, and Ollama has that model only with the tags %s",
                    text, ollama_tags);
    }
    if (is_hub_name) {
        return FAIL(error, SNUG_BAD_MODEL,
                    "%s: no such file or folder; if it is a Hugging Face name, write hf.co/%s",
                    text, text);
    }
    const bool is_path = *text && strchr("/.~", *text);
    return FAIL(error, SNUG_BAD_MODEL, "%.600s: no such file or folder%s", text,
                is_path ? ""
                        : ", and no model in Ollama's store; a Hugging Face name looks like "
                          "owner/repository or owner/repository:Q4_K_M");
}

snug_status hub_locate(Ledger *ledger, const char *name, const HubRequest *request,
                       Location *location, snug_error *error) {
    const HubNeed need = request->need;
    /* In an unreadable working folder, even a relative name that is absent is OS_PATH_OTHER. */
    const OsPathKind kind = os_path_kind_of(name);
    if (kind != OS_PATH_ABSENT && (name[0] == '/' || os_path_kind_of(".") == OS_PATH_FOLDER)) {
        return open_path(ledger, name, need, location, error);
    }
    TRY(check_links(name, error));
    HubName parsed;
    const bool is_hub_name = hub_name_parse(name, &parsed);
    LongText ollama_tags = {""};
    if (!(need == HUB_NEED_LATEST && is_hub_name && parsed.has_host)) {
        TRY(ollama_locate(ledger, name, location, &ollama_tags, error));
        if (location->folder) {
            return SNUG_OK;
        }
    }
    if (!is_hub_name || looks_like_path(&parsed)) {
        return explain_absence(name, is_hub_name, ollama_tags.text, error);
    }
    const snug_status status = download_model(ledger, &parsed, request, location, error);
    if (status != SNUG_OK) {
        error_prefix(error, "%s", name);
    }
    return status;
}

void hub_suggest_repair(Ledger *ledger, const char *path, snug_error *error) {
    const LongText name = hub_cache_name_of(ledger, path);
    if (error && name.text[0]) {
        const bool plain = name.text[strspn(name.text, WORD_CHARACTERS "/:@")] == '\0';
        const char *quote = plain ? "" : "'";
        const bool is_damaged = error->is_damaged;
        error_set(error, error->status, "%s. `snug pull %s%s%s` repairs damaged files in the cache",
                  error->message, quote, name.text, quote);
        error->is_damaged = is_damaged;
    }
}
