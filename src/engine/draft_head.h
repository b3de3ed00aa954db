/* A model's drafting head: found in its checkpoint or beside it, or named by the caller. */
#ifndef SNUG_ENGINE_DRAFT_HEAD_H
#define SNUG_ENGINE_DRAFT_HEAD_H

#include "model/model.h"

typedef struct DraftHead {
    Graph *graph; /* the model's and the head's ops together; NULL if there is no head */
    const Checkpoint *checkpoint; /* has all files that the graph reads */
    const char *path;             /* of the head */
    /* For a head in files of its own: `joined` has the model's files and tensors and then the
     * head's, and `part` is its second half. Neither owns a file, and only `part` can be searched.
     */
    Checkpoint *joined, *part;
    Checkpoint *found; /* the head's checkpoint, if draft_head_find opened it */
} DraftHead;

/* Joins `model` with the head in `source`, which may be the same checkpoint. Borrows both. */
snug_status draft_head_attach(Ledger *ledger, const Checkpoint *model, const Checkpoint *source,
                              DraftHead *head, snug_error *error);
/* Looks for the head that ships with a model. If there is one that cannot be used, `note` says why.
 */
void draft_head_find(Ledger *ledger, const Checkpoint *model, const Graph *graph, DraftHead *head,
                     snug_error *note);
/* Accepts a head that is all zeros. */
void draft_head_release(DraftHead *head);

#endif
