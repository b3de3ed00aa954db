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

static snug_status check_models(const snug_plan *planned, snug_error *error) {
    const snug_model *draft = planned->draft_model;
    if (planned->model->ops == NULL || (draft != NULL && draft->ops == NULL)) {
        return FAIL(error, SNUG_BAD_USAGE, "a model opened with tokenizer_only cannot be planned");
    }
    if (planned->draft_tokens > MAX_DRAFT_TOKENS) {
        return FAIL(error, SNUG_BAD_USAGE, "a draft of %u tokens is too long; the limit is %d",
                    planned->draft_tokens, MAX_DRAFT_TOKENS);
    }
    const uint32_t ours = planned->model->ops->vocabulary;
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
static bool budget_is_within_reach(const snug_plan *planned) {
    const uint64_t available = planned->machine.available_bytes;
    return planned->info.budget_bytes <= size_add(available, size_max(available / 32, 32 * MIB));
}

static snug_status choose(snug_plan *planned, snug_error *error) {
    plan_request *request = &planned->asked;
    ledger *book = planned->model->book;
    const uint64_t safe_bytes = planned->machine.budget_bytes;
    if (budget_is_within_reach(planned)) {
        request->machine_bytes = safe_bytes;
        request->machine_bound_by = planned->machine.bound_by;
    }
    TRY(plan_make_with_devices(book, request, planned->devices, &planned->chosen, error));
    if (planned->chosen->fits && planned->chosen->memory.peak_bytes > safe_bytes &&
        planned->chosen->minimum_bytes <= safe_bytes && budget_is_within_reach(planned)) {
        plan_free(planned->chosen);
        request->budget_bytes = safe_bytes;
        return plan_make_with_devices(book, request, planned->devices, &planned->chosen, error);
    }
    return SNUG_OK;
}

/* The planner has sized a shared cache for one context. Memory that is left over widens it. */
static snug_status widen_cache(snug_plan *planned, snug_error *error) {
    const plan *narrow = planned->chosen;
    plan_request request = planned->asked;
    if (request.shared_tokens != 1 || !narrow->fits) {
        return SNUG_OK;
    }
    request.context = narrow->context;
    request.batch = narrow->batch;
    request.budget_bytes = size_min(
        request.budget_bytes, size_max(planned->machine.budget_bytes, narrow->memory.peak_bytes));
    uint64_t tokens = size_min(narrow->context, AMPLE_SEQUENCE_TOKENS) * request.sequences;
    for (; tokens > narrow->context; tokens = tokens * 3 / 4) {
        request.shared_tokens = (uint32_t)tokens;
        plan *wide;
        TRY(plan_make_with_devices(planned->model->book, &request, planned->devices, &wide, error));
        if (wide->fits && wide->memory.use.weights == narrow->memory.use.weights &&
            wide->memory.use.stream_buffer >= narrow->memory.use.stream_buffer) {
            wide->minimum_bytes = narrow->minimum_bytes;
            wide->resident_bytes = narrow->resident_bytes;
            wide->largest_context = narrow->largest_context;
            wide->largest_resident_context = narrow->largest_resident_context;
            plan_free(planned->chosen);
            planned->chosen = wide;
            break;
        }
        plan_free(wide);
    }
    return SNUG_OK;
}

static void describe_neurons(snug_plan *planned) {
    const plan *chosen = planned->chosen;
    const graph *model = plan_whole_model(chosen);
    snug_plan_info *info = &planned->info;
    info->neuron_count = 0;
    for (const op *step = model->ops; step < model->ops + model->op_count; step++) {
        if (step->kind == OP_NEURONS) {
            info->neuron_count += neurons_count(&model->neurons[step->neurons.layer]);
        }
    }
    info->neurons_on_devices = info->neuron_count - chosen->neurons.count;
    info->neurons_in_memory = chosen->neurons.slot_count;
    info->neuron_bytes_per_token = chosen->neurons.bytes_per_token;
    const char *note = planned->model->no_statistics.message;
    info->neuron_note = note[0] != '\0' ? note : NULL;
}

static void describe(snug_plan *planned) {
    const plan *chosen = planned->chosen;
    snug_plan_info *info = &planned->info;
    info->fits = chosen->fits;
    info->fits_this_machine = !planned->replayed && budget_is_within_reach(planned) &&
                              chosen->memory.peak_bytes <= planned->machine.available_bytes;
    info->refusal = chosen->fits ? NULL : chosen->refusal;
    info->peak_bytes = chosen->memory.peak_bytes;
    info->minimum_bytes = chosen->minimum_bytes;
    info->resident_bytes = chosen->resident_bytes;
    info->weight_bytes = chosen->memory.use.weights;
    info->stream_buffer_bytes = chosen->memory.use.stream_buffer;
    info->cache_bytes = chosen->memory.use.cache;
    info->scratch_bytes = chosen->memory.use.scratch;
    info->overhead_bytes = chosen->memory.use.overhead;
    info->streamed_bytes_per_token = chosen->streamed_bytes_per_token;
    info->expert_count = chosen->experts.count;
    info->expert_slots = chosen->experts.slot_count;
    info->expert_bytes_per_token = chosen->experts.bytes_per_token;
    info->context = chosen->context;
    info->batch = chosen->batch;
    info->threads = chosen->request.threads;
    info->sequences = chosen->request.sequences;
    info->cache_tokens = (uint32_t)size_min(
        state_pool_pages(&chosen->request, chosen->context) * CACHE_PAGE_TOKENS, UINT32_MAX);
    info->largest_context = chosen->largest_context;
    info->largest_resident_context = chosen->largest_resident_context;
    info->kernels = cpu_kernels_name(chosen->request.kernels);
    describe_neurons(planned);
    plan_describe_devices(planned);
}

snug_status plan_settle(snug_plan *planned, snug_error *error) {
    TRY(choose(planned, error));
    TRY(widen_cache(planned, error));
    describe(planned);
    return SNUG_OK;
}

static void read_machine(snug_plan *planned, const snug_plan_options *options) {
    snug_machine *machine = &planned->machine;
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

static snug_status fill(snug_plan *planned, const snug_plan_options *options, snug_error *error) {
    planned->draft_model = options->draft_model;
    planned->draft_tokens = options->draft_tokens == 0 && options->draft_model != NULL
                                ? DEFAULT_DRAFT_TOKENS
                                : options->draft_tokens;
    planned->all_logits = options->all_logits;
    planned->snapshots = options->snapshots;
    planned->cluster = options->cluster;
    planned->ranks = options->cluster != NULL ? options->cluster->info.rank_count
                                              : (uint32_t)size_max(options->rank_count, 1);
    read_machine(planned, options);
    const uint64_t given =
        options->rank_count > 0 ? options->rank_budgets[0] : options->memory_bytes;
    const char *flag = options->rank_count > 0 ? "--ranks" : "--mem";
    planned->info = (snug_plan_info){.budget_bytes = given ? given : planned->machine.budget_bytes,
                                     .budget_bound_by = given ? flag : planned->machine.bound_by,
                                     .cache_type_k = options->cache_type_k,
                                     .cache_type_v = options->cache_type_v};
    TRY(check_models(planned, error));
    TRY(plan_request_make(planned, options, &planned->asked, error));
    if (options->rank_count > 1 && options->device_record == NULL) {
        planned->replayed = true;
        return SNUG_OK;
    }
    return plan_find_devices(planned, options, error);
}

snug_status plan_prepare(const snug_model *model, const snug_plan_options *options,
                         snug_plan **prepared, snug_error *error) {
    snug_plan *planned = *prepared = ledger_alloc(model->book, sizeof *planned);
    if (planned == NULL) {
        return FAIL_MEMORY(model->book, "the plan", error);
    }
    planned->model = model;
    const snug_status status = fill(planned, options, error);
    if (status != SNUG_OK) {
        snug_plan_free(planned);
        *prepared = NULL;
    }
    return status;
}

typedef struct file_bytes {
    uint64_t in_memory, on_disk;
} file_bytes;

static void count_files(const snug_model *model, file_bytes *sum) {
    for (uint32_t i = 0; model != NULL && i < model->source->file_count; i++) {
        const file *item = model->source->files[i];
        const uint64_t held = size_min(os_file_memory_bytes(item->descriptor), item->size);
        sum->in_memory += held;
        sum->on_disk += item->size - held;
    }
}

/* The machine counts a checkpoint on tmpfs as taken, and the plan counts what it maps of it again.
 * So the machine has that much more for a plan, but only if the plan does map it. */
static snug_status settle_alone(snug_plan *planned, bool budget_is_given, snug_error *error) {
    file_bytes files = {0};
    count_files(planned->model, &files);
    count_files(planned->draft_model, &files);
    if (files.in_memory == 0) {
        return plan_settle(planned, error);
    }
    const plan_request asked = planned->asked;
    for (uint64_t credit = files.in_memory, tries = 1;; tries++) {
        planned->machine = machine_read(credit);
        planned->asked = asked;
        if (!budget_is_given) {
            planned->info.budget_bytes = planned->asked.budget_bytes =
                planned->machine.budget_bytes;
            planned->info.budget_bound_by = planned->machine.bound_by;
        }
        TRY(plan_settle(planned, error));
        const uint64_t mapped = size_sub(planned->chosen->memory.mapped_bytes, files.on_disk);
        if (mapped >= credit) {
            return SNUG_OK;
        }
        credit = tries < TMPFS_TRIES ? mapped : 0;
        plan_free(planned->chosen);
        planned->chosen = NULL;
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

static snug_status fill_with_less(snug_plan *planned, const snug_plan *first, const shortage *lack,
                                  snug_error *error) {
    *planned = *first;
    planned->chosen = NULL;
    planned->borrows_ranks = true;
    planned->devices = ledger_alloc(first->model->book, sizeof *planned->devices);
    if (planned->devices == NULL) {
        return FAIL_MEMORY(first->model->book, "the plan", error);
    }
    *planned->devices = *first->devices;
    chosen_device *device = &planned->devices->devices[lack->device];
    device->facts.host_bytes += lack->extra_host_bytes;
    if (lack->budget_bytes < device->budget_bytes) {
        device->budget_bytes = lack->budget_bytes;
        device->bound_by = "a shortage at the first try";
    }
    error_set(&planned->device_note, SNUG_OK, "planned again with less, because %s",
              lack->cause.message);
    if (planned->ranks > 1) {
        /* The other ranks keep to the first plan. */
        planned->asked.context = first->chosen->context;
        planned->asked.batch = first->chosen->batch;
        planned->asked.shared_tokens =
            first->asked.shared_tokens != 0 ? first->info.cache_tokens : 0;
    }
    TRY(plan_settle(planned, error));
    if (planned->parts != NULL) {
        spread_describe(planned);
    }
    return SNUG_OK;
}

snug_status plan_with_less(const snug_plan *first, const shortage *lack, snug_plan **second,
                           snug_error *error) {
    *second = NULL;
    if (first->devices->layers != LAYERS_AUTOMATIC) {
        return SNUG_OK;
    }
    snug_plan *planned = ledger_alloc(first->model->book, sizeof *planned);
    if (planned == NULL) {
        return FAIL_MEMORY(first->model->book, "the plan", error);
    }
    const snug_status status = fill_with_less(planned, first, lack, error);
    if (status == SNUG_OK && planned->info.fits && planned->info.fits_this_machine) {
        *second = planned;
    } else {
        snug_plan_free(planned);
    }
    return status;
}

void snug_plan_free(snug_plan *planned) {
    if (planned != NULL) {
        ledger_free(planned->devices);
        plan_free(planned->chosen);
        if (!planned->borrows_ranks) {
            spread_free(planned->parts);
            arena_release(&planned->share_memory);
        }
        ledger_free(planned);
    }
}

const snug_plan_info *snug_plan_describe(const snug_plan *planned) {
    return &planned->info;
}

/* Plans again with what the machine has, to say what would work on it. */
static snug_status refuse_budget(const snug_plan *planned, snug_error *error) {
    const snug_machine *machine = &planned->machine;
    plan_request request = planned->asked;
    request.budget_bytes = request.machine_bytes = machine->budget_bytes;
    request.machine_bound_by = machine->bound_by;
    plan *here;
    TRY(plan_make_with_devices(planned->model->book, &request, planned->devices, &here, error));
    if (here->fits) {
        error_set(error, SNUG_NO_FIT, "This would work: --mem %" PRIu64 "M; or no --mem at all",
                  machine->budget_bytes / MIB);
    } else {
        error_set(error, SNUG_NO_FIT, "Without --mem, %s", here->refusal);
    }
    plan_free(here);
    return FAIL(
        error, SNUG_NO_FIT, "the budget is %s, but this process can have only %s, bound by %s. %s",
        size_format(planned->info.budget_bytes).text, size_format(machine->available_bytes).text,
        machine->bound_by, error != NULL ? error->message : "");
}

snug_status plan_check_runnable(const snug_plan *planned, snug_error *error) {
    if (!planned->info.fits) {
        return FAIL(error, SNUG_NO_FIT, "%s", planned->info.refusal);
    }
    if (planned->replayed) {
        return FAIL(error, SNUG_BAD_USAGE,
                    "a plan for a record of devices, or for a cluster that is only described, "
                    "cannot be run");
    }
    if (planned->info.rank_count > 0 && planned->parts->trouble.status != SNUG_OK) {
        return FAIL(error, SNUG_NO_FIT, "%s", planned->parts->trouble.message);
    }
    if (!planned->info.fits_this_machine) {
        return refuse_budget(planned, error);
    }
    if (!model_is_local(planned->model) ||
        (planned->draft_model != NULL && !model_is_local(planned->draft_model))) {
        return FAIL(error, SNUG_BAD_USAGE, "a model opened with headers_only cannot be run");
    }
    return SNUG_OK;
}
