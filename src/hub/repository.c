#include "hub/repository.h"

#include "base/json.h"
#include "base/size.h"

#include <string.h>

#define LISTING_MAX_BYTES (12 * MIB)
#define FILE_MAX_BYTES (UINT64_C(1) << 50)
#define TOKEN_PAGE "https://huggingface.co/settings/tokens"

snug_status repository_create(Ledger *ledger, const HubName *name, const snug_progress *progress,
                              Repository **created, snug_error *error) {
    HubCache cache;
    TRY(hub_cache_init(&cache, ledger, name, error));
    *created = ledger_alloc(ledger, sizeof **created);
    if (!*created) {
        return FAIL_MEMORY(ledger, "a repository", error);
    }
    **created = (Repository){ledger, *name, cache, listing_empty(ledger), progress, NULL};
    return SNUG_OK;
}

void repository_free(Repository *repository) {
    if (repository) {
        http_close(repository->client);
        listing_release(&repository->listing);
        ledger_free(repository);
    }
}

/* `file_name` is NULL for the listing. The hub answers 401 for a repository that does not exist,
 * so as not to reveal private ones. */
static snug_status explain_refusal(const Repository *repository, const char *file_name,
                                   const HttpReply *reply, snug_error *error) {
    const HubName *name = &repository->name;
    const char *host = http_host(repository->client);
    static const char *const token_fixes[] = {
        [TOKEN_NONE] = "set HF_TOKEN to a token from " TOKEN_PAGE,
        [TOKEN_SENT] = "check that your token (HF_TOKEN) may read it",
        [TOKEN_REJECTED] = "replace your token (HF_TOKEN), which is wrong or has expired, with "
                           "one from " TOKEN_PAGE};
    const char *token_fix = token_fixes[http_token_use(repository->client)];
    if (strcmp(reply->error_code, "RevisionNotFound") == 0) {
        return FAIL(error, SNUG_BAD_MODEL,
                    "%s has no branch, tag or commit \"%s\" of it (HTTP %ld); check what follows @",
                    host, name->revision, reply->code);
    }
    if (file_name && reply->code == 404) {
        return FAIL(error, SNUG_BAD_MODEL, "%s lists this file but does not serve it (HTTP 404)",
                    host);
    }
    if (file_name || reply->code == 403 || strcmp(reply->error_code, "GatedRepo") == 0) {
        return FAIL(error, SNUG_FAILED,
                    "%s refuses access (HTTP %ld); if the model is gated, accept its terms at "
                    "https://huggingface.co/%s/%s and %s",
                    host, reply->code, name->owner, name->repository, token_fix);
    }
    return FAIL(error, SNUG_BAD_MODEL,
                "%s has no such repository (HTTP %ld); check the spelling, or if it is private, %s",
                host, reply->code, token_fix);
}

static snug_status send_request(Repository *repository, const char *file_name,
                                const HttpRequest *request, HttpReply *reply, snug_error *error) {
    snug_status status = http_send(repository->client, request, reply, error);
    if (status != SNUG_OK && (reply->code == 401 || reply->code == 403 || reply->code == 404)) {
        status = explain_refusal(repository, file_name, reply, error);
    }
    if (status != SNUG_OK && file_name) {
        error_prefix(error, "%s", file_name);
    }
    return status;
}

static snug_status append_body(void *user, uint64_t offset, const void *data, size_t bytes,
                               snug_error *error) {
    Buffer *body = user;
    body->size = offset;
    if (offset + bytes > LISTING_MAX_BYTES) {
        return FAIL(error, SNUG_FAILED, "the list of files is over %s long",
                    size_format(LISTING_MAX_BYTES).text);
    }
    return buffer_append(body, data, bytes) ? SNUG_OK
                                            : FAIL_MEMORY(body->ledger, "the list of files", error);
}

static snug_status read_listing(Repository *repository, const Buffer *body, Arena *arena,
                                snug_error *error) {
    const Value *root = NULL;
    if (body->size > 0 && json_parse(arena, "the list of files", body->data, body->size, &root,
                                     error) == SNUG_NO_FIT) {
        return SNUG_NO_FIT;
    }
    const char *commit = value_as_string(value_get(root, "sha"));
    const char *revision = repository->name.revision;
    const Value *files = value_get(root, "siblings");
    if (!commit || !text_is_hex(commit, COMMIT_DIGITS) || !files || files->kind != VALUE_ARRAY ||
        (text_is_hex(revision, COMMIT_DIGITS) && strcmp(revision, commit) != 0)) {
        return FAIL(error, SNUG_FAILED,
                    "%s did not answer with the revision's commit and files; check HF_ENDPOINT, "
                    "and whether this network wants you to sign in",
                    http_host(repository->client));
    }
    hub_cache_resolve(&repository->cache, commit);
    for (uint32_t i = 0; i < files->count; i++) {
        const char *name = value_as_string(value_get(&files->items[i], "rfilename"));
        TRY(listing_add(&repository->listing, name ? name : "", error));
    }
    return SNUG_OK;
}

snug_status repository_list(Repository *repository, snug_error *error) {
    TRY(http_open(repository->ledger, repository->progress, &repository->client, error));
    const HubName *name = &repository->name;
    const LongText path = text_format("/api/models/%s/%s/revision/%s", name->owner,
                                      name->repository, http_escape(name->revision, false).text);
    Buffer body = {.ledger = repository->ledger};
    Arena arena = {.ledger = repository->ledger};
    const HttpRequest request = {HTTP_GET, path.text, .write = append_body, .user = &body};
    HttpReply reply;
    snug_status status = send_request(repository, NULL, &request, &reply, error);
    if (status == SNUG_OK) {
        status = read_listing(repository, &body, &arena, error);
    }
    arena_release(&arena);
    buffer_release(&body);
    return status;
}

/* Files are requested by commit, so that a push in the middle of a download cannot mix two
 * revisions. */
static LongText file_path(const Repository *repository, const ListedFile *entry) {
    return text_format("/%s/%s/resolve/%s/%s", repository->name.owner, repository->name.repository,
                       repository->cache.commit, http_escape(entry->name, true).text);
}

snug_status repository_describe(Repository *repository, ListedFile *entry, snug_error *error) {
    const LongText path = file_path(repository, entry);
    HttpReply reply;
    TRY(send_request(repository, entry->name, &(HttpRequest){HTTP_HEAD, .path = path.text}, &reply,
                     error));
    if (reply.size > FILE_MAX_BYTES || !text_is_hash(reply.hash)) {
        return FAIL(error, SNUG_FAILED,
                    "%s gave no valid size and hash for %s, so a download could not be checked; "
                    "check HF_ENDPOINT and any proxy",
                    http_host(repository->client), entry->name);
    }
    entry->size = reply.size;
    memcpy(entry->hash, reply.hash, sizeof entry->hash);
    return SNUG_OK;
}

snug_status repository_read(Repository *repository, const ListedFile *entry, HttpRequest request,
                            snug_error *error) {
    const LongText path = file_path(repository, entry);
    request.path = path.text;
    request.file_bytes = entry->size;
    HttpReply reply;
    return request.offset < request.end
               ? send_request(repository, entry->name, &request, &reply, error)
               : SNUG_OK;
}
