#include "hub/hub.h"

#include "base/affix.h"
#include "base/size.h"
#include "hub/download.h"
#include "hub/ollama.h"
#include "hub/remote.h"
#include "hub/settings.h"
#include "os/file.h"

#include <string.h>

static snug_status open_path(ledger *book, const char *path, hub_need need, location *found,
                             snug_error *error) {
    cache store;
    if (!cache_recognise(&store, book, path)) {
        return location_open(book, path, found, error);
    }
    if (!store.commit[0]) {
        return FAIL(error, SNUG_BAD_USAGE,
                    "%s holds several revisions and none is main; name a folder under its "
                    "snapshots/",
                    path);
    }
    /* The format readers say best what a folder lacks. */
    return cache_open(&store, "", need != HUB_NEED_TOKENIZER, false, found, NULL) == SNUG_OK
               ? SNUG_OK
               : location_open(book, cache_snapshot(&store).text, found, error);
}

static snug_status screen_weights(repository *source, const hub_request *request,
                                  snug_error *error) {
    if (!request->screen || download_missing_bytes(source, ROLE_WEIGHTS) == 0) {
        return SNUG_OK;
    }
    location remote;
    TRY(remote_open(source, false, &remote, error));
    const snug_status status = request->screen(request->user, &remote, error);
    /* Such a mirror can only send the whole model. */
    return http_ignores_ranges(source->client) ? SNUG_OK : status;
}

/* The branch moves last, so an interrupted update leaves the earlier
 * revision in use. Sets `*owned` to NULL if `found` takes the repository over. */
static snug_status fetch_listed(repository **owned, const hub_request *request, bool was_cached,
                                location *found, snug_error *error) {
    repository *source = *owned;
    listing *all = &source->all;
    const hub_need need = request->need;
    const bool whole = need == HUB_NEED_WEIGHTS || need == HUB_NEED_LATEST;
    TRY(listing_choose(all, source->name.tag, need != HUB_NEED_TOKENIZER, error));
    if (whole || !all->gguf) {
        cache_begin(&source->store, all);
    }
    TRY(download_survey(source, ROLE_SETTINGS, true, error));
    TRY(download_files(source, ROLE_SETTINGS, error));
    TRY(listing_choose_shards(all, cache_snapshot(&source->store).text, error));
    if (whole) {
        TRY(download_survey(source, ROLE_WEIGHTS, need == HUB_NEED_LATEST, error));
        TRY(screen_weights(source, request, error));
        TRY(download_files(source, ROLE_WEIGHTS, error));
    }
    if (whole || (!all->gguf && !was_cached)) {
        TRY(cache_move_ref(&source->store, source->name.revision, error));
    }
    if (whole || (need == HUB_NEED_TOKENIZER && !all->gguf)) {
        return cache_open_chosen(&source->store, all, found, error);
    }
    TRY(remote_open(source, true, found, error));
    *owned = NULL;
    return SNUG_OK;
}

static snug_status open_repository(repository **owned, const hub_request *request, location *found,
                                   snug_error *error) {
    repository *source = *owned;
    const hub_need need = request->need;
    const char *tag = source->name.tag;
    const bool needs_weights = need != HUB_NEED_TOKENIZER;
    cache_resolve(&source->store, source->name.revision);
    const cache earlier = source->store;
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
                : repository_list(source, error);
    if (status == SNUG_OK) {
        return fetch_listed(owned, request, earlier.commit[0] != '\0', found, error);
    }
    if ((offline || need != HUB_NEED_LATEST) &&
        cache_open(&earlier, tag, needs_weights, false, found, NULL) == SNUG_OK) {
        const snug_status checked = need == HUB_NEED_LATEST
                                        ? cache_verify(&earlier, tag, source->progress, error)
                                        : SNUG_OK;
        if (checked != SNUG_OK) {
            folder_close(found->home);
        }
        return checked;
    }
    if (!source->name.has_host && !earlier.commit[0]) {
        error_prefix(error, "no such file or folder, and as a Hugging Face name");
    }
    return status;
}

/* "models/llama" and "out/model.gguf" are valid names on the hub too, but hardly meant as such. */
static bool looks_like_path(const hub_name *name) {
    static const char *const endings[] = {".gguf", ".safetensors", ".bin", ".pt", ".pth", ".json"};
    if (name->has_host || name->tag[0]) {
        return false;
    }
    for (size_t i = 0; i < COUNT_OF(endings); i++) {
        if (ends_caseless(name->repository, endings[i])) {
            return true;
        }
    }
    cache store;
    return os_path_kind_of(name->owner) == OS_PATH_FOLDER &&
           (cache_init(&store, NULL, name, NULL) != SNUG_OK ||
            os_path_kind_of(store.folder.text) == OS_PATH_ABSENT);
}

/* A folder on the way may be a link into a disk that is not mounted. */
static snug_status check_links(const char *path, snug_error *error) {
    for (const char *slash = path; (slash = strchr(slash, '/')) != NULL; slash++) {
        const long_text step = text_format("%.*s", (int)(slash - path), path);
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

snug_status hub_locate(ledger *book, const char *name, const hub_request *request, location *found,
                       snug_error *error) {
    const hub_need need = request->need;
    /* In a working folder that we may not read, every relative name is of the other kind. */
    const os_path_kind kind = os_path_kind_of(name);
    if (kind != OS_PATH_ABSENT && (name[0] == '/' || os_path_kind_of(".") == OS_PATH_FOLDER)) {
        return open_path(book, name, need, found, error);
    }
    TRY(check_links(name, error));
    hub_name parsed;
    const bool is_hub_name = name_parse(name, &parsed);
    long_text ollama_tags = {""};
    if (!(need == HUB_NEED_LATEST && is_hub_name && parsed.has_host)) {
        TRY(ollama_locate(book, name, found, &ollama_tags, error));
        if (found->home) {
            return SNUG_OK;
        }
    }
    if (!is_hub_name || looks_like_path(&parsed)) {
        return explain_absence(name, is_hub_name, ollama_tags.text, error);
    }
    repository *source = NULL;
    snug_status status = repository_create(book, &parsed, request->progress, &source, error);
    if (status == SNUG_OK) {
        status = open_repository(&source, request, found, error);
    }
    repository_free(source);
    if (status != SNUG_OK) {
        error_prefix(error, "%s", name);
    }
    return status;
}

void hub_suggest_repair(ledger *book, const char *path, snug_error *error) {
    const long_text name = cache_name_of(book, path);
    if (error && name.text[0]) {
        const bool plain = name.text[strspn(name.text, WORD_CHARACTERS "/:@")] == '\0';
        const char *quote = plain ? "" : "'";
        error_set(error, error->status, "%s. `snug pull %s%s%s` repairs damaged files in the cache",
                  error->message, quote, name.text, quote);
    }
}
