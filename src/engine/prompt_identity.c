#include "engine/prompt_identity.h"

#include "format/fingerprint.h"
#include "kv/prompt_cache.h"

static void add_number(Hasher *hash, uint64_t number) {
    hash_add(hash, &number, sizeof number);
}

static snug_status add_model(Hasher *hash, const snug_model *model, snug_error *error) {
    Fingerprint fingerprint;
    fingerprint_add_files(hash, model->checkpoint);
    TRY(fingerprint_take(model->checkpoint, false, &fingerprint, error));
    hash_add(hash, &fingerprint, sizeof fingerprint);
    add_number(hash, 0); /* the number of adapters, each of which would add its files and scale */
    add_number(hash, prediction_choice_bits(model->prediction));
    return SNUG_OK;
}

/* The context and the batch matter only where they decide whether a sliding window is a ring. */
static void add_layout(Hasher *hash, const Plan *plan) {
    const Graph *graph = plan->request.graph;
    add_number(hash, CACHE_PAGE_TOKENS);
    for (const Op *op = graph->ops; op < graph->ops + graph->op_count; op++) {
        if (op_stores_state(op)) {
            const OpMemory sizes = state_of_op(op, plan->request.cache, plan->context, plan->batch);
            add_number(hash, state_kind(sizes));
            add_number(hash, state_part_bytes(sizes));
        }
    }
}

snug_status prompt_identity_take(const snug_model *model, const Checkpoint *files, const Plan *plan,
                                 HashDigest *identity, snug_error *error) {
    Hasher hash = hash_sha256();
    add_number(&hash, PROMPT_CACHE_VERSION);
    hash_add_text(&hash, SNUG_VERSION);
    TRY(add_model(&hash, model, error));
    hash_add_text(&hash, cpu_kernels_name(plan->request.kernels));
    hash_add(&hash, &plan->request.cache, sizeof plan->request.cache);
    add_layout(&hash, plan);
    /* An MTP head has a layer in each page. */
    if (plan->request.graph->state_count > model->graph->state_count) {
        fingerprint_add_files(&hash, files);
    }
    *identity = hash_finish(&hash);
    return SNUG_OK;
}
