#include "hub/hub.h"

#include "base/affix.h"
#include "base/size.h"
#include "hub/download.h"
#include "hub/ollama.h"
#include "hub/remote.h"
#include "hub/settings.h"

#include <string.h>

static snug_status open_path(Ledger *ledger, const char *path, HubNeed need, Location *found,
                             snug_error *error) {
    HubCache cache;
    if (!cache_recognise(&cache, ledger, path)) {
        return location_open(ledger, path, found, error);
    }
    if (!cache.commit[0]) {
        return FAIL(error, SNUG_BAD_USAGE,
                    "%s holds several revisions and none is main; name a folder under its "
                    "snapshots/",
                    path);
    }
    /* The format readers say best what a folder lacks. */
    return cache_open(&cache, "", need != HUB_NEED_TOKENIZER, false, found, NULL) == SNUG_OK
               ? SNUG_OK
               : location_open(ledger, cache_snapshot(&cache).text, found, error);
}

static snug_status screen_weights(Repository *repository, const HubRequest *request,
                                  snug_error *error) {
    if (!request->screen || download_missing_bytes(repository, ROLE_WEIGHTS) == 0) {
        return SNUG_OK;
    }
    Location remote;
    TRY(remote_open(repository, false, &remote, error));
    const snug_status status = request->screen(request->user, &remote, error);
    /* Such a mirror can only send the whole model. */
    return http_ignores_ranges(repository->client) ? SNUG_OK : status;
}

/* The branch moves last, so an interrupted update leaves the earlier
 * revision in use. Sets `*owned` to NULL if `found` takes the repository over. */
static snug_status fetch_listed(Repository **owned, const HubRequest *request, bool was_cached,
                                Location *found, snug_error *error) {
    Repository *repository = *owned;
    Listing *listing = &repository->listing;
    const HubNeed need = request->need;
    const bool whole = need == HUB_NEED_WEIGHTS || need == HUB_NEED_LATEST;
    TRY(listing_choose(listing, repository->name.tag, need != HUB_NEED_TOKENIZER, error));
    if (whole || !listing->gguf) {
        cache_begin(&repository->cache, listing);
    }
    TRY(download_survey(repository, ROLE_SETTINGS, true, error));
    TRY(download_files(repository, ROLE_SETTINGS, error));
    TRY(listing_choose_shards(listing, cache_snapshot(&repository->cache).text, error));
    if (whole) {
        TRY(download_survey(repository, ROLE_WEIGHTS, need == HUB_NEED_LATEST, error));
        TRY(screen_weights(repository, request, error));
        TRY(download_files(repository, ROLE_WEIGHTS, error));
    }
    if (whole || (!listing->gguf && !was_cached)) {
        TRY(cache_move_ref(&repository->cache, repository->name.revision, error));
    }
    if (whole || (need == HUB_NEED_TOKENIZER && !listing->gguf)) {
        return cache_open_chosen(&repository->cache, listing, found, error);
    }
    TRY(remote_open(repository, true, found, error));
    *owned = NULL;
    return SNUG_OK;
}

static snug_status open_repository(Repository **owned, const HubRequest *request, Location *found,
                                   snug_error *error) {
    Repository *repository = *owned;
    const HubNeed need = request->need;
    const char *tag = repository->name.tag;
    const bool needs_weights = need != HUB_NEED_TOKENIZER;
    cache_resolve(&repository->cache, repository->name.revision);
    const HubCache earlier = repository->cache;
    if (need != HUB_NEED_LATEST &&
        cache_open(&earlier, tag, needs_weights, true, found, NULL) == SNUG_OK) {
        return SNUG_OK;
    }
    const bool offline = settings_offline();
    const snug_status status =
        offline ? FAIL(error, SNUG_FAILED,
                       "HF_HUB_OFFLINE forbids a download, and %s does not hold the whole model; "
                       "unset it, or copy the cache from a machine that has run `snug pull`",
                       earlier.folder.text)
                : repository_list(repository, error);
    if (status == SNUG_OK) {
        return fetch_listed(owned, request, earlier.commit[0] != '\0', found, error);
    }
    if ((offline || need != HUB_NEED_LATEST) &&
        cache_open(&earlier, tag, needs_weights, false, found, NULL) == SNUG_OK) {
        const snug_status checked = need == HUB_NEED_LATEST
                                        ? cache_verify(&earlier, tag, repository->progress, error)
                                        : SNUG_OK;
        if (checked != SNUG_OK) {
            folder_close(found->folder);
        }
        return checked;
    }
    if (!repository->name.has_host && !earlier.commit[0]) {
        error_prefix(error, "no such file or folder, and as a Hugging Face name");
    }
    return status;
}

/* "models/llama" and "out/model.gguf" are valid names on the hub too, but hardly meant as such. */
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
           (cache_init(&cache, NULL, name, NULL) != SNUG_OK ||
            os_path_kind_of(cache.folder.text) == OS_PATH_ABSENT);
}

/* A folder on the way may be a link into a disk that is not mounted. */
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

snug_status hub_locate(Ledger *ledger, const char *name, const HubRequest *request, Location *found,
                       snug_error *error) {
    const HubNeed need = request->need;
    /* In a working folder that we may not read, every relative name is of the other kind. */
    const OsPathKind kind = os_path_kind_of(name);
    if (kind != OS_PATH_ABSENT && (name[0] == '/' || os_path_kind_of(".") == OS_PATH_FOLDER)) {
        return open_path(ledger, name, need, found, error);
    }
    TRY(check_links(name, error));
    HubName parsed;
    const bool is_hub_name = name_parse(name, &parsed);
    LongText ollama_tags = {""};
    if (!(need == HUB_NEED_LATEST && is_hub_name && parsed.has_host)) {
        TRY(ollama_locate(ledger, name, found, &ollama_tags, error));
        if (found->folder) {
            return SNUG_OK;
        }
    }
    if (!is_hub_name || looks_like_path(&parsed)) {
        return explain_absence(name, is_hub_name, ollama_tags.text, error);
    }
    Repository *repository = NULL;
    snug_status status = repository_create(ledger, &parsed, request->progress, &repository, error);
    if (status == SNUG_OK) {
        status = open_repository(&repository, request, found, error);
    }
    repository_free(repository);
    if (status != SNUG_OK) {
        error_prefix(error, "%s", name);
    }
    return status;
}

void hub_suggest_repair(Ledger *ledger, const char *path, snug_error *error) {
    const LongText name = cache_name_of(ledger, path);
    if (error && name.text[0]) {
        const bool plain = name.text[strspn(name.text, WORD_CHARACTERS "/:@")] == '\0';
        const char *quote = plain ? "" : "'";
        error_set(error, error->status, "%s. `snug pull %s%s%s` repairs damaged files in the cache",
                  error->message, quote, name.text, quote);
    }
}
