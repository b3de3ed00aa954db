#include "hub/hub.h"

#include "base/size.h"
#include "hub/download.h"
#include "hub/environment.h"
#include "hub/ollama.h"
#include "hub/remote.h"

#include <string.h>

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
    /* An incomplete snapshot is opened anyway, since the format readers explain best what it lacks.
     */
    return hub_cache_open(&cache, "", need != HUB_NEED_TOKENIZER, false, location, NULL) == SNUG_OK
               ? SNUG_OK
               : location_open(ledger, hub_cache_snapshot(&cache).text, location, error);
}

static snug_status check_headers(Repository *repository, const HubRequest *request,
                                 snug_error *error) {
    if (!request->screen || download_missing_bytes(repository, ROLE_WEIGHTS) == 0) {
        return SNUG_OK;
    }
    Location remote;
    TRY(remote_open(repository, false, &remote, error));
    const snug_status status = request->screen(request->user, &remote, error);
    /* A mirror that ignores ranges cannot send headers alone, so the model is downloaded unchecked.
     */
    return http_ignores_ranges(repository->client) ? SNUG_OK : status;
}

/* Downloads what the request needs. The branch's ref moves last, so an interrupted update leaves
 * the earlier revision in use. Sets `*owned` to NULL if `location` takes the repository over. */
static snug_status fetch_listed(Repository **owned, const HubRequest *request, bool was_cached,
                                Location *location, snug_error *error) {
    Repository *repository = *owned;
    Listing *listing = &repository->listing;
    const HubNeed need = request->need;
    const bool fetches_weights = need == HUB_NEED_WEIGHTS || need == HUB_NEED_LATEST;
    TRY(listing_choose(listing, repository->name.tag, need != HUB_NEED_TOKENIZER, error));
    if (fetches_weights || !listing->gguf) {
        hub_cache_begin(&repository->cache, listing);
    }
    TRY(download_survey(repository, ROLE_SETTINGS, true, error));
    TRY(download_files(repository, ROLE_SETTINGS, error));
    TRY(listing_choose_shards(listing, hub_cache_snapshot(&repository->cache).text, error));
    if (fetches_weights) {
        TRY(download_survey(repository, ROLE_WEIGHTS, need == HUB_NEED_LATEST, error));
        TRY(check_headers(repository, request, error));
        TRY(download_files(repository, ROLE_WEIGHTS, error));
    }
    if (fetches_weights || (!listing->gguf && !was_cached)) {
        TRY(hub_cache_move_ref(&repository->cache, repository->name.revision, error));
    }
    if (fetches_weights || (need == HUB_NEED_TOKENIZER && !listing->gguf)) {
        return hub_cache_open_chosen(&repository->cache, listing, location, error);
    }
    TRY(remote_open(repository, true, location, error));
    *owned = NULL;
    return SNUG_OK;
}

static snug_status open_repository(Repository **owned, const HubRequest *request,
                                   Location *location, snug_error *error) {
    Repository *repository = *owned;
    const HubNeed need = request->need;
    const char *tag = repository->name.tag;
    const bool needs_weights = need != HUB_NEED_TOKENIZER;
    hub_cache_resolve(&repository->cache, repository->name.revision);
    const HubCache earlier = repository->cache;
    if (need != HUB_NEED_LATEST &&
        hub_cache_open(&earlier, tag, needs_weights, true, location, NULL) == SNUG_OK) {
        return SNUG_OK;
    }
    const bool offline = hub_env_offline();
    const snug_status status =
        offline ? FAIL(error, SNUG_FAILED,
                       "HF_HUB_OFFLINE forbids a download, and %s does not hold the whole model; "
                       "unset it, or copy the cache from a machine that has run `snug pull`",
                       earlier.folder.text)
                : repository_list(repository, error);
    if (status == SNUG_OK) {
        return fetch_listed(owned, request, earlier.commit[0] != '\0', location, error);
    }
    if ((offline || need != HUB_NEED_LATEST) &&
        hub_cache_open(&earlier, tag, needs_weights, false, location, NULL) == SNUG_OK) {
        const snug_status checked =
            need == HUB_NEED_LATEST ? hub_cache_verify(&earlier, tag, repository->progress, error)
                                    : SNUG_OK;
        if (checked != SNUG_OK) {
            folder_close(location->folder);
        }
        return checked;
    }
    if (!repository->name.has_host && !earlier.commit[0]) {
        error_prefix(error, "no such file or folder, and as a Hugging Face name");
    }
    return status;
}

/* "models/llama" and "out/model.gguf" are valid names on the hub too, but more likely mistyped
 * paths. */
static bool looks_like_path(const HubName *name) {
    static const char *const endings[] = {".gguf", ".safetensors", ".bin", ".pt", ".pth", ".json"};
    if (name->has_host || name->tag[0]) {
        return false;
    }
    for (size_t i = 0; i < COUNT_OF(endings); i++) {
        if (ends_caseless(name->repository, endings[i])) {
            return true;
        }
    }
    HubCache cache;
    return os_path_kind_of(name->owner) == OS_PATH_FOLDER &&
           (hub_cache_init(&cache, NULL, name, NULL) != SNUG_OK ||
            os_path_kind_of(cache.folder.text) == OS_PATH_ABSENT);
}

/* A folder in the path may be a link into a disk that is not mounted. */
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
    /* In an unreadable working folder every relative name is OS_PATH_OTHER, which proves nothing.
     */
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
    Repository *repository = NULL;
    snug_status status = repository_create(ledger, &parsed, request->progress, &repository, error);
    if (status == SNUG_OK) {
        status = open_repository(&repository, request, location, error);
    }
    repository_free(repository);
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
