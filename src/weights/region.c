#include "weights/region.h"

#include "plan/sizes.h"

snug_status region_alloc(Ledger *ledger, const Plan *plan, Region which, uint8_t **memory,
                         snug_error *error) {
    static const char *const names[REGION_COUNT] = {
        [REGION_OWNED] = "the weights",         [REGION_VECTORS] = "the norms and biases",
        [REGION_STAGING] = "reading rows",      [REGION_CACHE] = "the cache",
        [REGION_ACTIVATIONS] = "activations",   [REGION_SHARED_SCRATCH] = "the kernels",
        [REGION_EXPERTS] = "the experts",       [REGION_TRANSIT] = "reading experts",
        [REGION_NEURONS] = "the neurons",       [REGION_NEURON_READS] = "reading neurons",
        [REGION_THREAD_SCRATCH] = "the threads"};
    const uint64_t bytes = plan->memory.regions[which];
    *memory = NULL;
    if (bytes == 0) {
        return SNUG_OK;
    }
    *memory = ledger_alloc(ledger, region_allocation_bytes(bytes));
    if (*memory == NULL) {
        return FAIL(error, SNUG_NO_FIT,
                    "the system refused %s for %s. Free some memory, or lower --mem",
                    size_format(bytes).text, names[which]);
    }
    /* The cache has small pages, so that it becomes resident only as the context grows. */
    if (which != REGION_CACHE) {
        os_pages_prefer_huge(*memory, bytes);
    }
    return SNUG_OK;
}
