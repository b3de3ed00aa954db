#include "tools/convert/convert.h"

#include "base/pool.h"
#include "base/size.h"
#include "engine/model.h"
#include "engine/unfinished_download.h"
#include "hub/hub.h"
#include "os/limits.h"
#include "os/pages.h"

#include <string.h>

/* Pages of code and of the C library's heap that the work will touch. */
#define UNCOUNTED_BYTES (3 * MIB)
/* Beyond this, the disk sets the pace. */
#define MOST_DEFAULT_THREADS 64

/* Leaves the ledger what the rest of the process does not hold of the budget. */
static snug_status set_limit(Ledger *ledger, uint64_t budget, ConvertRequest *request,
                             snug_error *error) {
    request->overhead_bytes =
        os_resident_bytes() + UNCOUNTED_BYTES + (uint64_t)request->threads * POOL_STACK_BYTES;
    if (budget < request->overhead_bytes + MIB) {
        return FAIL(error, SNUG_NO_FIT,
                    "a budget of %s is too small to convert anything; --mem 128M suits most models",
                    size_format(budget).text);
    }
    ledger->limit = budget - request->overhead_bytes;
    return SNUG_OK;
}

typedef struct Opening {
    Ledger *ledger;
    uint64_t budget;
    ConvertRequest *request;
} Opening;

static snug_status open_within_budget(const Opening *job, const Location *where,
                                      Checkpoint **checkpoint, snug_error *error) {
    /* The network leaves its libraries resident. */
    const snug_status status = set_limit(job->ledger, job->budget, job->request, error);
    if (status != SNUG_OK) {
        folder_close(where->folder);
        return status;
    }
    return model_open_checkpoint(job->ledger, where, false, checkpoint, error);
}

static snug_status screen_headers(void *user, const Location *remote, snug_error *error) {
    const Opening *job = user;
    Checkpoint *checkpoint;
    TRY(open_within_budget(job, remote, &checkpoint, error));
    ModelExport *contents = NULL;
    const snug_status status = model_export_create(job->ledger, checkpoint, &contents, error);
    model_export_free(contents);
    checkpoint_close(checkpoint);
    os_trim_heap();
    return status;
}

static snug_status check_weights(Ledger *ledger, const Checkpoint *checkpoint, snug_error *error) {
    Graph *ops;
    TRY(model_describe(ledger, checkpoint, (PredictionChoice){0}, &ops, error));
    const snug_status status = unfinished_download_check(checkpoint, ops, error);
    graph_free(ops);
    return status;
}

static snug_status open_source(Ledger *ledger, const char *name, uint64_t budget,
                               ConvertRequest *request, Checkpoint **checkpoint,
                               snug_error *error) {
    Opening job = {ledger, budget, request};
    const HubRequest wanted = {HUB_NEED_WEIGHTS, &request->progress, screen_headers, &job};
    Location where;
    TRY(hub_locate(ledger, name, &wanted, &where, error));
    TRY(open_within_budget(&job, &where, checkpoint, error));
    return check_weights(ledger, *checkpoint, error);
}

snug_status snug_convert(const char *name, const char *output, const snug_convert_options *options,
                         snug_conversion *result, snug_error *error) {
    snug_convert_options chosen = SNUG_CONVERT_OPTIONS_INIT;
    if (options) {
        memcpy(&chosen, options, size_min(options->struct_size, sizeof chosen));
    }
    if (!name || !output || !output[0]) {
        return FAIL(error, SNUG_BAD_USAGE, "converting needs a model and the path of a new file");
    }
    ConvertRequest request = {.progress = chosen.progress};
    TRY(mix_find(chosen.type, &request.mix, error));
    request.threads =
        (uint32_t)(chosen.threads ? size_min(chosen.threads, POOL_MAX_THREADS)
                                  : size_min(os_usable_threads(""), MOST_DEFAULT_THREADS));
    const uint64_t budget = size_min(chosen.memory_bytes ? chosen.memory_bytes : SIZE_HUGE,
                                     os_read_memory_limits("").available_bytes);
    Ledger ledger;
    ledger_init(&ledger, 0);
    TRY(set_limit(&ledger, budget, &request, error));

    /* The output comes first, so that a taken name is refused before a download. */
    GgufWriter *writer;
    TRY(gguf_writer_open(&ledger, output, &writer, error));
    Checkpoint *checkpoint = NULL;
    snug_conversion made;
    snug_status status = open_source(&ledger, name, budget, &request, &checkpoint, error);
    if (status == SNUG_OK) {
        status = convert_checkpoint(&ledger, checkpoint, &request, writer, &made, error);
    }
    checkpoint_close(checkpoint);
    gguf_writer_close(writer);
    if (status == SNUG_OK && result) {
        made.struct_size = result->struct_size;
        memcpy(result, &made, size_min(result->struct_size, sizeof made));
    }
    return status;
}
