#include "engine/draft_head.h"

#include "base/text_view.h"
#include "format/file_name.h"

#include <stdio.h>

/* The weight store reads from one checkpoint, so the head's files are numbered after the model's.
 */
static snug_status join(Ledger *ledger, const Checkpoint *model, const Checkpoint *source,
                        DraftHead *head, snug_error *error) {
    const uint32_t file_count = model->file_count + source->file_count;
    const uint32_t tensor_count = model->tensor_count + source->tensor_count;
    Checkpoint *joined = head->joined = ledger_alloc(
        ledger, 2 * sizeof *joined + tensor_count * sizeof(Tensor) + file_count * sizeof(File *));
    if (joined == NULL) {
        return FAIL_MEMORY(ledger, "the drafting head", error);
    }
    *joined = *model;
    joined->tensors = (Tensor *)(joined + 2);
    joined->tensor_count = tensor_count;
    joined->files = (File **)(joined->tensors + tensor_count);
    joined->file_count = file_count;
    for (uint32_t i = 0; i < file_count; i++) {
        joined->files[i] =
            i < model->file_count ? model->files[i] : source->files[i - model->file_count];
    }
    memcpy(joined->tensors, model->tensors, model->tensor_count * sizeof(Tensor));
    Checkpoint *part = head->part = joined + 1;
    *part = *source;
    part->tensors = joined->tensors + model->tensor_count;
    part->files = joined->files;
    part->file_count = file_count;
    for (uint32_t i = 0; i < source->tensor_count; i++) {
        part->tensors[i] = source->tensors[i];
        part->tensors[i].file += model->file_count;
    }
    return SNUG_OK;
}

snug_status draft_head_attach(Ledger *ledger, const Checkpoint *model, const Checkpoint *source,
                              DraftHead *head, snug_error *error) {
    *head = (DraftHead){.checkpoint = model, .path = source->path};
    if (source != model) {
        TRY(join(ledger, model, source, head, error));
        head->checkpoint = head->joined;
    }
    const snug_status status = model_describe_with_head(
        ledger, model, source != model ? head->part : model, &head->graph, error);
    if (status != SNUG_OK) {
        draft_head_release(head);
    }
    return status;
}

void draft_head_release(DraftHead *head) {
    graph_free(head->graph);
    ledger_free(head->joined);
    checkpoint_close(head->found);
    *head = (DraftHead){0};
}

/* ---- Heads beside the model ---- */

typedef struct HeadSearch {
    Ledger *ledger;
    const char *model_name; /* of its file; empty for a folder, which holds only one model */
    uint32_t rank;
    char path[OS_PATH_BYTES];
} HeadSearch;

/* Ranks the files in `root`/`inner`, and those in its folder MTP if `inner` is empty. */
static void search_folder(HeadSearch *search, const char *root, const char *inner) {
    char path[OS_PATH_BYTES];
    Folder *folder;
    if (snprintf(path, sizeof path, "%s/%s", root, inner) >= (int)sizeof path ||
        folder_open(search->ledger, path, &folder, NULL) != SNUG_OK) {
        return;
    }
    Buffer names = {.ledger = search->ledger};
    const bool is_listed = folder->list(folder, &names, NULL) == SNUG_OK;
    for (size_t at = 0; is_listed && at < names.size; at += strlen((char *)names.data + at) + 1) {
        const char *name = (char *)names.data + at;
        if (inner[0] == '\0' && same_caseless(name, "mtp")) {
            search_folder(search, root, name);
        }
        const uint32_t rank = file_name_rank_head(search->model_name, name, inner[0] != '\0');
        const bool fits =
            snprintf(path, sizeof path, "%s/%s", folder->path, name) < (int)sizeof path;
        /* A folder is listed in no order, so the name breaks a tie. */
        if (fits &&
            (rank > search->rank || (rank == search->rank && strcmp(path, search->path) < 0))) {
            search->rank = rank;
            memcpy(search->path, path, sizeof path);
        }
    }
    buffer_release(&names);
    folder_close(folder);
}

static bool find_beside(const Checkpoint *model, HeadSearch *search) {
    const char *folder = model->folder->path;
    const bool is_gguf = model->format == FORMAT_GGUF;
    search->model_name = is_gguf ? strrchr(model->files[0]->path, '/') + 1 : "";
    search_folder(search, folder, "");
    char other[OS_PATH_BYTES];
    /* The parts of a split model usually have a folder of their own. */
    if (search->rank == 0 && is_gguf && model->file_count > 1 &&
        snprintf(other, sizeof other, "%s/..", folder) < (int)sizeof other) {
        search_folder(search, other, "");
    }
    /* Gemma's assistant is a repository of its own, named after the model's. */
    return search->rank > 0 || (snprintf(search->path, sizeof search->path, "%s-assistant",
                                         folder) < (int)sizeof search->path &&
                                os_path_kind_of(search->path) == OS_PATH_FOLDER);
}

static snug_status attach_file(Ledger *ledger, const Checkpoint *model, const char *path,
                               DraftHead *head, snug_error *error) {
    Location where;
    Checkpoint *found;
    TRY(location_open(ledger, path, &where, error));
    TRY(checkpoint_open(ledger, &where, false, &found, error));
    const snug_status status = draft_head_attach(ledger, model, found, head, error);
    if (status != SNUG_OK) {
        checkpoint_close(found);
        return status;
    }
    head->found = found;
    return SNUG_OK;
}

void draft_head_find(Ledger *ledger, const Checkpoint *model, const Graph *graph, DraftHead *head,
                     snug_error *note) {
    HeadSearch search = {.ledger = ledger};
    snug_error cause;
    snug_status status = SNUG_OK;
    if (model_holds_head(graph, model)) {
        status = draft_head_attach(ledger, model, model, head, &cause);
    }
    if (head->graph == NULL && model_takes_head(graph) && file_is_local(model->files[0]) &&
        find_beside(model, &search)) {
        status = attach_file(ledger, model, search.path, head, &cause);
    }
    if (status != SNUG_OK) {
        error_set(note, SNUG_OK, "the model runs without its drafting head: %s", cause.message);
    }
}
