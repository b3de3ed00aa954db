#include "engine/planning.h"

#include "base/size.h"
#include "base/sized_struct.h"
#include "engine/cluster.h"
#include "engine/devices.h"
#include "engine/machine.h"
#include "engine/plan_request.h"
#include "engine/spread.h"
#include "os/limits.h"
#include "plan/device/ladder.h"

#include <inttypes.h>

/* A shared cache grows unasked to this much for each sequence. */
#define AMPLE_SEQUENCE_TOKENS 8192
#define DEFAULT_DRAFT_TOKENS 8
/* Related models pad the same vocabulary differently. */
#define VOCABULARY_PADDING 512
/* Plans that count on files on tmpfs, before one is made that does not. */
#define TMPFS_TRIES 3

static snug_status check_models(const snug_plan *plan, snug_error *error) {
    const snug_model *draft = plan->draft_model;
    if (plan->model->ops == NULL || (draft != NULL && draft->ops == NULL)) {
        return FAIL(error, SNUG_BAD_USAGE, "a model opened with tokenizer_only cannot be planned");
    }
    if (plan->draft_tokens > MAX_DRAFT_TOKENS) {
        return FAIL(error, SNUG_BAD_USAGE, "a draft of %u tokens is too long; the limit is %d",
                    plan->draft_tokens, MAX_DRAFT_TOKENS);
    }
    const uint32_t ours = plan->model->ops->vocabulary;
    const uint32_t theirs = draft != NULL ? draft->ops->vocabulary : ours;
    if (size_max(ours, theirs) - size_min(ours, theirs) > VOCABULARY_PADDING) {
        return FAIL(error, SNUG_BAD_USAGE,
                    "the draft model has %u tokens and the model has %u. Use a draft model of the "
                    "same family",
                    theirs, ours);
    }
    return SNUG_OK;
}

/* A budget equal to a container's limit is a little more than is available in it. That is taken as
 * "all of it", not refused. */
static bool budget_is_within_reach(const snug_plan *plan) {
    const uint64_t available = plan->machine.available_bytes;
    return plan->info.budget_bytes <= size_add(available, size_max(available / 32, 32 * MIB));
}

static snug_status choose(snug_plan *plan, snug_error *error) {
    PlanRequest *request = &plan->asked;
    Ledger *ledger = plan->model->ledger;
    const uint64_t safe_bytes = plan->machine.budget_bytes;
    if (budget_is_within_reach(plan)) {
        request->machine_bytes = safe_bytes;
        request->machine_bound_by = plan->machine.bound_by;
    }
    TRY(plan_make_with_devices(ledger, request, plan->devices, &plan->plan, error));
    if (plan->plan->fits && plan->plan->memory.peak_bytes > safe_bytes &&
        plan->plan->minimum_bytes <= safe_bytes && budget_is_within_reach(plan)) {
        plan_free(plan->plan);
        request->budget_bytes = safe_bytes;
        return plan_make_with_devices(ledger, request, plan->devices, &plan->plan, error);
    }
    return SNUG_OK;
}

/* The planner has sized a shared cache for one context. Memory that is left over widens it. */
static snug_status widen_cache(snug_plan *plan, snug_error *error) {
    const Plan *narrow = plan->plan;
    PlanRequest request = plan->asked;
    if (request.shared_tokens != 1 || !narrow->fits) {
        return SNUG_OK;
    }
    request.context = narrow->context;
    request.batch = narrow->batch;
    request.budget_bytes = size_min(
        request.budget_bytes, size_max(plan->machine.budget_bytes, narrow->memory.peak_bytes));
    uint64_t tokens = size_min(narrow->context, AMPLE_SEQUENCE_TOKENS) * request.sequences;
    for (; tokens > narrow->context; tokens = tokens * 3 / 4) {
        request.shared_tokens = (uint32_t)tokens;
        Plan *wide;
        TRY(plan_make_with_devices(plan->model->ledger, &request, plan->devices, &wide, error));
        if (wide->fits && wide->memory.use.weights == narrow->memory.use.weights &&
            wide->memory.use.stream_buffer >= narrow->memory.use.stream_buffer) {
            wide->minimum_bytes = narrow->minimum_bytes;
            wide->resident_bytes = narrow->resident_bytes;
            wide->largest_context = narrow->largest_context;
            wide->largest_resident_context = narrow->largest_resident_context;
            plan_free(plan->plan);
            plan->plan = wide;
            break;
        }
        plan_free(wide);
    }
    return SNUG_OK;
}

static void describe_neurons(snug_plan *plan) {
    const Plan *chosen = plan->plan;
    const Graph *graph = plan_whole_model(chosen);
    snug_plan_info *info = &plan->info;
    info->neuron_count = 0;
    for (const Op *op = graph->ops; op < graph->ops + graph->op_count; op++) {
        if (op->kind == OP_NEURONS) {
            info->neuron_count += neurons_count(&graph->neurons[op->neurons.layer]);
        }
    }
    info->neurons_on_devices = info->neuron_count - chosen->neurons.count;
    info->neurons_in_memory = chosen->neurons.slot_count;
    info->neuron_bytes_per_token = chosen->neurons.bytes_per_token;
    const char *note = plan->model->no_statistics.message;
    info->neuron_note = note[0] != '\0' ? note : NULL;
}

static void describe(snug_plan *planned) {
    const Plan *plan = planned->plan;
    snug_plan_info *info = &planned->info;
    info->fits = plan->fits;
    info->fits_this_machine = !planned->replayed && budget_is_within_reach(planned) &&
                              plan->memory.peak_bytes <= planned->machine.available_bytes;
    info->refusal = plan->fits ? NULL : plan->refusal;
    info->peak_bytes = plan->memory.peak_bytes;
    info->minimum_bytes = plan->minimum_bytes;
    info->resident_bytes = plan->resident_bytes;
    info->weight_bytes = plan->memory.use.weights;
    info->stream_buffer_bytes = plan->memory.use.stream_buffer;
    info->cache_bytes = plan->memory.use.cache;
    info->scratch_bytes = plan->memory.use.scratch;
    info->overhead_bytes = plan->memory.use.overhead;
    info->streamed_bytes_per_token = plan->streamed_bytes_per_token;
    info->expert_count = plan->experts.count;
    info->expert_slots = plan->experts.slot_count;
    info->expert_bytes_per_token = plan->experts.bytes_per_token;
    info->context = plan->context;
    info->batch = plan->batch;
    info->threads = plan->request.threads;
    info->sequences = plan->request.sequences;
    info->cache_tokens = (uint32_t)size_min(
        state_pool_pages(&plan->request, plan->context) * CACHE_PAGE_TOKENS, UINT32_MAX);
    info->largest_context = plan->largest_context;
    info->largest_resident_context = plan->largest_resident_context;
    info->kernels = cpu_kernels_name(plan->request.kernels);
    describe_neurons(planned);
    plan_describe_devices(planned);
}

snug_status plan_settle(snug_plan *plan, snug_error *error) {
    TRY(choose(plan, error));
    TRY(widen_cache(plan, error));
    describe(plan);
    if (plan->draft_model == NULL) {
        return SNUG_OK;
    }
    const PlanRequest draft =
        plan_cotenant_request(&plan->asked, plan->plan->context, plan->plan->batch);
    plan_free(plan->draft_plan);
    return plan_make(plan->model->ledger, &draft, &plan->draft_plan, error);
}

static void read_machine(snug_plan *plan, const snug_plan_options *options) {
    snug_machine *machine = &plan->machine;
    if (options->cluster != NULL) {
        *machine = options->cluster->machine;
        return;
    }
    *machine = machine_read(0);
    if (options->rank_count > 1) {
        /* Nothing is known of the hosts but their budgets. */
        machine->available_bytes = machine->budget_bytes = SIZE_HUGE / 2;
    }
}

static snug_status fill(snug_plan *plan, const snug_plan_options *options, snug_error *error) {
    plan->draft_model = options->draft_model;
    plan->draft_tokens = options->draft_tokens == 0 && options->draft_model != NULL
                             ? DEFAULT_DRAFT_TOKENS
                             : options->draft_tokens;
    plan->all_logits = options->all_logits;
    plan->snapshots = options->snapshots;
    plan->cluster = options->cluster;
    plan->ranks = options->cluster != NULL ? options->cluster->info.rank_count
                                           : (uint32_t)size_max(options->rank_count, 1);
    read_machine(plan, options);
    const uint64_t given =
        options->rank_count > 0 ? options->rank_budgets[0] : options->memory_bytes;
    const char *flag = options->rank_count > 0 ? "--ranks" : "--mem";
    plan->info = (snug_plan_info){.budget_bytes = given ? given : plan->machine.budget_bytes,
                                  .budget_bound_by = given ? flag : plan->machine.bound_by,
                                  .cache_type_k = options->cache_type_k,
                                  .cache_type_v = options->cache_type_v};
    TRY(check_models(plan, error));
    TRY(plan_request_make(plan, options, &plan->asked, error));
    if (options->rank_count > 1 && options->device_record == NULL) {
        plan->replayed = true;
        return SNUG_OK;
    }
    return plan_find_devices(plan, options, error);
}

snug_status plan_prepare(const snug_model *model, const snug_plan_options *options,
                         snug_plan **prepared, snug_error *error) {
    snug_plan *plan = *prepared = ledger_alloc(model->ledger, sizeof *plan);
    if (plan == NULL) {
        return FAIL_MEMORY(model->ledger, "the plan", error);
    }
    plan->model = model;
    const snug_status status = fill(plan, options, error);
    if (status != SNUG_OK) {
        snug_plan_free(plan);
        *prepared = NULL;
    }
    return status;
}

typedef struct FileBytes {
    uint64_t in_memory, on_disk;
} FileBytes;

static void count_files(const snug_model *model, FileBytes *sum) {
    for (uint32_t i = 0; model != NULL && i < model->checkpoint->file_count; i++) {
        const File *item = model->checkpoint->files[i];
        const uint64_t held = size_min(os_file_memory_bytes(item->descriptor), item->size);
        sum->in_memory += held;
        sum->on_disk += item->size - held;
    }
}

/* The machine counts a checkpoint on tmpfs as taken, and the plan counts what it maps of it again.
 * So the machine has that much more for a plan, but only if the plan does map it. */
static snug_status settle_alone(snug_plan *plan, bool budget_is_given, snug_error *error) {
    FileBytes files = {0};
    count_files(plan->model, &files);
    count_files(plan->draft_model, &files);
    if (files.in_memory == 0) {
        return plan_settle(plan, error);
    }
    const PlanRequest asked = plan->asked;
    for (uint64_t credit = files.in_memory, tries = 1;; tries++) {
        plan->machine = machine_read(credit);
        plan->asked = asked;
        if (!budget_is_given) {
            plan->info.budget_bytes = plan->asked.budget_bytes = plan->machine.budget_bytes;
            plan->info.budget_bound_by = plan->machine.bound_by;
        }
        TRY(plan_settle(plan, error));
        const uint64_t mapped = size_sub(plan->plan->memory.mapped_bytes, files.on_disk);
        if (mapped >= credit) {
            return SNUG_OK;
        }
        credit = tries < TMPFS_TRIES ? mapped : 0;
        plan_free(plan->plan);
        plan->plan = NULL;
    }
}

snug_status snug_plan_create(const snug_model *model, const snug_plan_options *options,
                             snug_plan **created, snug_error *error) {
    snug_plan_options chosen = SNUG_PLAN_OPTIONS_INIT;
    copy_shared_fields(&chosen, options);
    TRY(plan_prepare(model, &chosen, created, error));
    const snug_status status =
        (*created)->ranks > 1
            ? spread_settle(*created, &chosen, error)
            : settle_alone(*created, chosen.memory_bytes != 0 || chosen.rank_count > 0, error);
    if (status != SNUG_OK) {
        snug_plan_free(*created);
        *created = NULL;
    }
    return status;
}

static snug_status fill_with_less(snug_plan *plan, const snug_plan *first, const Shortage *shortage,
                                  snug_error *error) {
    *plan = *first;
    plan->plan = plan->draft_plan = NULL;
    plan->borrows_ranks = true;
    plan->devices = ledger_alloc(first->model->ledger, sizeof *plan->devices);
    if (plan->devices == NULL) {
        return FAIL_MEMORY(first->model->ledger, "the plan", error);
    }
    *plan->devices = *first->devices;
    ChosenDevice *device = &plan->devices->devices[shortage->device];
    device->facts.host_bytes += shortage->extra_host_bytes;
    if (shortage->budget_bytes < device->budget_bytes) {
        device->budget_bytes = shortage->budget_bytes;
        device->bound_by = "a shortage at the first try";
    }
    error_set(&plan->device_note, SNUG_OK, "planned again with less, because %s",
              shortage->cause.message);
    if (plan->ranks > 1) {
        /* The other ranks keep to the first plan. */
        plan->asked.context = first->plan->context;
        plan->asked.batch = first->plan->batch;
        plan->asked.shared_tokens = first->asked.shared_tokens != 0 ? first->info.cache_tokens : 0;
    }
    TRY(plan_settle(plan, error));
    if (plan->cluster_plan != NULL) {
        spread_describe(plan);
    }
    return SNUG_OK;
}

snug_status plan_with_less(const snug_plan *first, const Shortage *shortage, snug_plan **second,
                           snug_error *error) {
    *second = NULL;
    if (first->devices->layers != LAYERS_AUTOMATIC) {
        return SNUG_OK;
    }
    snug_plan *plan = ledger_alloc(first->model->ledger, sizeof *plan);
    if (plan == NULL) {
        return FAIL_MEMORY(first->model->ledger, "the plan", error);
    }
    const snug_status status = fill_with_less(plan, first, shortage, error);
    if (status == SNUG_OK && plan->info.fits && plan->info.fits_this_machine) {
        *second = plan;
    } else {
        snug_plan_free(plan);
    }
    return status;
}

void snug_plan_free(snug_plan *plan) {
    if (plan != NULL) {
        ledger_free(plan->devices);
        plan_free(plan->plan);
        plan_free(plan->draft_plan);
        if (!plan->borrows_ranks) {
            spread_free(plan->cluster_plan);
            arena_release(&plan->share_memory);
        }
        ledger_free(plan);
    }
}

const snug_plan_info *snug_plan_describe(const snug_plan *plan) {
    return &plan->info;
}

/* Plans again with what the machine has, to say what would work on it. */
static snug_status refuse_budget(const snug_plan *plan, snug_error *error) {
    const snug_machine *machine = &plan->machine;
    PlanRequest request = plan->asked;
    request.budget_bytes = request.machine_bytes = machine->budget_bytes;
    request.machine_bound_by = machine->bound_by;
    Plan *here;
    TRY(plan_make_with_devices(plan->model->ledger, &request, plan->devices, &here, error));
    if (here->fits) {
        error_set(error, SNUG_NO_FIT, "This would work: --mem %" PRIu64 "M; or no --mem at all",
                  machine->budget_bytes / MIB);
    } else {
        error_set(error, SNUG_NO_FIT, "Without --mem, %s", here->refusal);
    }
    plan_free(here);
    return FAIL(
        error, SNUG_NO_FIT, "the budget is %s, but this process can have only %s, bound by %s. %s",
        size_format(plan->info.budget_bytes).text, size_format(machine->available_bytes).text,
        machine->bound_by, error != NULL ? error->message : "");
}

snug_status plan_check_runnable(const snug_plan *plan, snug_error *error) {
    if (!plan->info.fits) {
        return FAIL(error, SNUG_NO_FIT, "%s", plan->info.refusal);
    }
    if (plan->replayed) {
        return FAIL(error, SNUG_BAD_USAGE,
                    "a plan for a record of devices, or for a cluster that is only described, "
                    "cannot be run");
    }
    if (plan->info.rank_count > 0 && plan->cluster_plan->trouble.status != SNUG_OK) {
        return FAIL(error, SNUG_NO_FIT, "%s", plan->cluster_plan->trouble.message);
    }
    if (!plan->info.fits_this_machine) {
        return refuse_budget(plan, error);
    }
    if (!model_is_local(plan->model) ||
        (plan->draft_model != NULL && !model_is_local(plan->draft_model))) {
        return FAIL(error, SNUG_BAD_USAGE, "a model opened with headers_only cannot be run");
    }
    return SNUG_OK;
}
