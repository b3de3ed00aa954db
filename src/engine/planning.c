#include "engine/planning.h"

#include "backend/device/facts.h"
#include "backend/device/link.h"
#include "backend/device/weights.h"
#include "engine/engine.h"
#include "engine/generation/job.h"
#include "engine/machine.h"
#include "os/limits.h"
#include "plan/host/footprint.h"
#include "plan/host/state.h"

#include <stdio.h>
#include <string.h>
#include <strings.h>

/* Related models pad the same vocabulary differently, by up to this many tokens. */
#define VOCABULARY_PADDING 512
/* The memory that a caller may hold for each token of the context without declaring it. */
#define CALLER_BYTES_PER_TOKEN 32
/* Merely asking a driver about its devices can take hundreds of MiB. */
#define LEAST_PROBING_BYTES (512 * MIB)

/* ---- Devices ---- */

static snug_status list_devices(snug_plan *plan, const snug_plan_options *options,
                                DeviceList *found, snug_error *error) {
    if (options->device_record != NULL) {
        return device_record_read(plan->model->ledger, options->device_record, found, error);
    }
    /* Devices are probed in child processes, whose memory counts against an engine's budget. */
    snug_engine *engine = plan->model->engine;
    const bool is_ample =
        size_min(plan->info.budget_bytes, plan->inputs.machine.budget_bytes) >= LEAST_PROBING_BYTES;
    const bool has_room =
        is_ample && (engine == NULL || engine_make_room(engine, LEAST_PROBING_BYTES / 2));
    if (device_options_ask(options)) {
        return link_is_possible()
                   ? devices_probe(options->devices != NULL, found, error)
                   : FAIL(error, SNUG_BAD_USAGE,
                          "a device was asked for, but there is no device module. " MODULE_ADVICE);
    }
    snug_error *note = &plan->device_note;
    if (!is_ample) {
        error_set(note, SNUG_OK, "with a budget under %s, devices are tried only if asked for",
                  size_format(LEAST_PROBING_BYTES).text);
    } else if (!has_room) {
        error_set(note, SNUG_OK,
                  "running jobs and open models leave the engine under %s, so devices are tried "
                  "only if asked for",
                  size_format(LEAST_PROBING_BYTES / 2).text);
    } else if (devices_probe(false, found, note) == SNUG_OK) {
        error_set(note, SNUG_OK, "%s", found->failures);
    }
    return SNUG_OK;
}

/* Whether the plan may go on without a GPU: for a PowerInfer model whose only device option is
 * --vram-budget, since PowerInfer's users pass that flag even on machines that have no GPU. */
static bool device_is_optional(const snug_plan *plan, const snug_plan_options *options) {
    snug_plan_options others = *options;
    others.device_budget_count = 0;
    return plan->model->checkpoint->has_predictors && options->device_budget_count > 0 &&
           !device_options_ask(&others);
}

static void note_no_accelerator(snug_plan *plan, const char *detail) {
    error_set(&plan->device_note, SNUG_OK,
              "no accelerator was found, so --vram-budget is unused and the CPU runs the model%s%s",
              detail[0] != '\0' ? ": " : "", detail);
}

/* Sets `plan->inputs.devices`, or leaves it NULL. Trouble with devices that the caller did not ask
 * for is no failure, and goes into the plan's `device_note`. */
static snug_status find_devices(snug_plan *plan, const snug_plan_options *options,
                                snug_error *error) {
    const bool has_record = options->device_record != NULL;
    const bool can_list = has_record || link_is_possible();
    plan->is_replayed = has_record || options->rank_count > 1;
    /* A described cluster's devices are known only from `options->device_record`. */
    if ((plan->is_replayed && !has_record) || device_options_forbid(options) ||
        (!can_list && !device_options_ask(options))) {
        return SNUG_OK;
    }
    if (!can_list && device_is_optional(plan, options)) {
        note_no_accelerator(plan, "there is no device module. " MODULE_ADVICE);
        return SNUG_OK;
    }
    Ledger *ledger = plan->model->ledger;
    DeviceList *found = ledger_alloc(ledger, sizeof *found);
    plan->inputs.devices = ledger_alloc(ledger, sizeof *plan->inputs.devices);
    snug_status status = found != NULL && plan->inputs.devices != NULL
                             ? list_devices(plan, options, found, error)
                             : FAIL_MEMORY(ledger, "the devices", error);
    if (status == SNUG_OK && device_is_optional(plan, options) && !device_list_offers_any(found)) {
        note_no_accelerator(plan, found->failures);
    } else if (status == SNUG_OK) {
        status = device_choose(found, options, plan->inputs.devices, error);
        plan->inputs.devices->symmetric = recode_is_symmetric(plan->model->checkpoint);
    }
    ledger_free(found);
    return status;
}

/* ---- Building the planner's request ---- */

static snug_status check_options(const snug_model *model, const snug_plan_options *options,
                                 snug_error *error) {
    const snug_model *draft = options->draft_model != NULL ? options->draft_model : model;
    if (model->lone_head != NULL) {
        return model_refuse_lone_head(model->checkpoint, error);
    }
    const Graph *drafting = draft->lone_head != NULL ? model->graph : draft->graph;
    if (model->graph == NULL || drafting == NULL) {
        return FAIL(error, SNUG_BAD_USAGE, "a model opened with tokenizer_only cannot be planned");
    }
    const uint32_t ours = model->graph->vocabulary, theirs = drafting->vocabulary;
    if (size_max(ours, theirs) - size_min(ours, theirs) > VOCABULARY_PADDING) {
        return FAIL(error, SNUG_BAD_USAGE,
                    "the draft model has %u tokens and the model has %u. Use a draft model of the "
                    "same family",
                    theirs, ours);
    }
    if (draft->engine != model->engine) {
        return FAIL(error, SNUG_BAD_USAGE, "open a model and its draft model in the same engine");
    }
    if (model->engine != NULL && (options->memory_bytes != 0 || options->threads != 0 ||
                                  options->cluster != NULL || options->rank_count > 0)) {
        return FAIL(error, SNUG_BAD_USAGE,
                    "a model in an engine has that engine's budget and threads, and no cluster. "
                    "Leave those options out of its plan");
    }
    return SNUG_OK;
}

/* Finds a KV cache type by name, f16 for NULL, and points `*name` to its static spelling. */
static snug_status find_cache_type(const char **name, WeightType *type, snug_error *error) {
    static const struct {
        const char *name;
        WeightType type;
    } types[] = {{"f16", TYPE_F16}, {"q8_0", TYPE_Q8_0}, {"q4_0", TYPE_Q4_0}};
    for (size_t i = 0; i < COUNT_OF(types); i++) {
        if (*name == NULL || strcasecmp(*name, types[i].name) == 0) {
            *name = types[i].name;
            *type = types[i].type;
            return SNUG_OK;
        }
    }
    return FAIL(error, SNUG_BAD_USAGE, "there is no cache type '%s'. Use f16, q8_0 or q4_0", *name);
}

static snug_status refuse_kernels(const char *name, snug_error *error) {
    char choices[64] = "";
    for (uint32_t i = 0; cpu_kernels_at(i) != NULL; i++) {
        const size_t used = strlen(choices);
        snprintf(choices + used, sizeof choices - used, "%s%s", i > 0 ? ", " : "",
                 cpu_kernels_name(cpu_kernels_at(i)));
    }
    return FAIL(error, SNUG_BAD_USAGE, "this CPU has no kernels named '%s'. It runs these: %s",
                name, choices);
}

static snug_status request_kv_cache(snug_plan *plan, const snug_plan_options *options,
                                    snug_error *error) {
    PlanRequest *request = &plan->inputs.request;
    /* Recurrent models also snapshot the end of a system prompt. */
    request->snapshots = options->snapshots;
    if (state_is_recurrent(request->graph)) {
        request->snapshots += options->snapshots;
    }
    if (options->cache_tokens != 0 && options->cache_tokens < options->context) {
        return FAIL(error, SNUG_BAD_USAGE,
                    "a cache of %u tokens cannot hold a context of %u. Raise --cache-tokens, or "
                    "lower -c",
                    options->cache_tokens, options->context);
    }
    request->shared_tokens =
        options->cache_tokens != 0 ? options->cache_tokens : options->shared_cache;
    if (options->cache_tokens != 0 && options->context == 0) {
        request->context =
            (uint32_t)size_min(options->cache_tokens, request->graph->trained_context);
    }
    if (options->prompt_cache != NULL) {
        plan->prompt_cache = text_format("%s", options->prompt_cache);
        plan->prompt_cache_bytes = options->prompt_cache_bytes;
        if (plan->prompt_cache.text[0] == '\0') {
            return FAIL(error, SNUG_BAD_USAGE, "the name of the prompt cache's folder is %s",
                        options->prompt_cache[0] == '\0' ? "empty" : "too long");
        }
    }
    TRY(spill_folder_choose(options->spill, &plan->spill, error));
    request->spill_folder = plan->spill.folder.text[0] != '\0' ? plan->spill.folder.text : NULL;
    TRY(find_cache_type(&plan->info.cache_type_k, &request->cache.key, error));
    return find_cache_type(&plan->info.cache_type_v, &request->cache.value, error);
}

uint64_t planning_resize_bytes(const snug_model *model) {
    /* This covers the current plan, its replacement, and the planner's own tables. */
    return 4 * model_plan_bytes(model) + 64 * KIB;
}

/* Sets the request's `held_bytes` to all memory that the process holds outside the runtimes. */
static void request_held_bytes(snug_plan *plan) {
    PlanRequest *request = &plan->inputs.request;
    snug_engine *engine = plan->model->engine;
    uint64_t held = plan->host_bytes;
    if (engine != NULL) {
        /* The threads' stacks are subtracted, because the planner adds them itself. */
        held = size_add(held, engine_fixed_bytes(engine) - footprint_stack_bytes(request->threads));
    } else {
        request->earlier_peak = held = size_add(held, plan->model->process_bytes);
        held = size_add(held, CALLER_BYTES);
        for (const snug_plan *each = plan; each != NULL; each = each->cotenant) {
            const snug_model *model = each->model;
            held = size_add(held, model->opened_bytes + atomic_load(&model->chat_ledger->used) +
                                      model_plan_bytes(model));
            held += each != plan ? model->graph->matrix_count * sizeof(Weight) : 0;
            request->earlier_peak =
                size_add(request->earlier_peak, atomic_load(&model->ledger->peak) +
                                                    atomic_load(&model->chat_ledger->peak));
        }
    }
    request->held_bytes = size_add(held, job_buffers_bytes(plan->model, request) +
                                             planning_resize_bytes(plan->model));
}

/* A draft model's matrices are held at 8 bits, which costs it almost no hits. */
static const Graph *narrow_graph(Arena *arena, const Graph *graph) {
    Graph *narrow = arena_alloc(arena, sizeof *narrow);
    Weight *matrices = arena_alloc(arena, graph->matrix_count * sizeof *matrices);
    if (narrow == NULL || matrices == NULL) {
        return NULL;
    }
    *narrow = *graph;
    narrow->matrices = memcpy(matrices, graph->matrices, graph->matrix_count * sizeof *matrices);
    for (const Op *op = graph->ops; op < graph->ops + graph->op_count; op++) {
        if (op_matrix(op) != NO_ID) {
            weight_narrow(&matrices[op_matrix(op)]);
        }
    }
    return narrow;
}

static snug_status add_cotenant(snug_plan *plan, const snug_model *model, snug_error *error) {
    Ledger *ledger = plan->model->ledger;
    plan->cotenant = ledger_alloc(ledger, sizeof *plan);
    if (plan->cotenant == NULL) {
        return FAIL_MEMORY(ledger, "the plan", error);
    }
    plan->cotenant->model = model;
    plan->cotenant->share_arena.ledger = ledger;
    const Graph *graph = narrow_graph(&plan->cotenant->share_arena, model->graph);
    if (graph == NULL) {
        return FAIL_MEMORY(ledger, "the plan", error);
    }
    plan->cotenant->inputs.request = (PlanRequest){.graph = graph,
                                                   .sequences = 1,
                                                   .output_rows = 1,
                                                   .snapshots = state_is_recurrent(model->graph)};
    plan->inputs.request.cotenant = &plan->cotenant->inputs.request;
    return SNUG_OK;
}

static void choose_budget(snug_plan *plan, const snug_plan_options *options,
                          const RankSetting *rank) {
    const snug_engine *engine = plan->model->engine;
    snug_machine *machine = &plan->inputs.machine;
    *machine = engine != NULL ? engine->machine : rank != NULL ? rank->machine : machine_read(0);
    snug_plan_info *info = &plan->info;
    info->budget_bytes = options->rank_count > 0 ? options->rank_budgets[0] : options->memory_bytes;
    info->budget_bound_by = options->rank_count > 0 ? "--ranks" : "--mem";
    plan->follows_machine = info->budget_bytes == 0;
    if (plan->follows_machine) {
        info->budget_bytes = engine != NULL ? engine->budget_bytes : machine->budget_bytes;
        info->budget_bound_by = engine != NULL ? engine->budget_bound_by : machine->bound_by;
    }
}

static snug_status fill_inputs(snug_plan *plan, const snug_plan_options *options,
                               const RankSetting *rank, snug_error *error) {
    choose_budget(plan, options, rank);
    const uint32_t sequences = (uint32_t)size_max(options->sequences, 1);
    PlanRequest *request = &plan->inputs.request;
    *request = (PlanRequest){
        .graph = plan->model->graph,
        .kernels = cpu_kernels_find(options->kernels),
        .budget_bytes = size_min(plan->info.budget_bytes, SIZE_HUGE - 1),
        .token_bytes = (uint64_t)CALLER_BYTES_PER_TOKEN + options->host_token_bytes,
        .context = options->context,
        .batch = options->batch,
        .threads = options->threads != 0 ? options->threads : plan->inputs.machine.threads,
        .sequences = sequences,
        .output_rows = options->all_logits ? PLAN_MAX_BATCH : sequences,
        .prompt_tokens = options->prompt_tokens,
        .new_tokens = options->new_tokens,
        .least_loan_bytes = options->least_loan_bytes,
        .most_loan_bytes = options->most_loan_bytes,
        .shares_engine = plan->model->engine != NULL};
    if (request->kernels == NULL) {
        return refuse_kernels(options->kernels, error);
    }
    TRY(request_kv_cache(plan, options, error));
    if (options->draft_model != NULL && options->draft_model->lone_head == NULL) {
        TRY(add_cotenant(plan, options->draft_model, error));
    }
    request_held_bytes(plan);
    request->held_bytes = size_add(request->held_bytes, rank != NULL ? rank->held_bytes : 0);
    TRY(speculation_prepare(plan, options, error));
    return find_devices(plan, options, error);
}

snug_status planning_prepare(const snug_model *model, const snug_plan_options *options,
                             const RankSetting *rank, snug_plan **prepared, snug_error *error) {
    *prepared = NULL;
    TRY(check_options(model, options, error));
    snug_plan *plan = ledger_alloc(model->ledger, sizeof *plan);
    if (plan == NULL) {
        return FAIL_MEMORY(model->ledger, "the plan", error);
    }
    *plan = (snug_plan){
        .model = model,
        .all_logits = options->all_logits,
        .snapshots = options->snapshots,
        .host_bytes = options->host_bytes,
        .notices = options->notices,
        .info = {.cache_type_k = options->cache_type_k, .cache_type_v = options->cache_type_v},
        .ranks = rank != NULL ? rank->ranks : 1};
    const snug_status status = fill_inputs(plan, options, rank, error);
    if (status != SNUG_OK) {
        planning_free(plan);
        return status;
    }
    *prepared = plan;
    return SNUG_OK;
}

void planning_free(snug_plan *plan) {
    if (plan != NULL) {
        planning_free(plan->cotenant);
        ledger_free(plan->inputs.devices);
        plan_free(plan->plan);
        draft_head_release(&plan->speculation.named_head);
        arena_release(&plan->share_arena);
        ledger_free(plan);
    }
}

/* ---- Running the planner and describing its result ---- */

static snug_device_plan describe_device(const DevicePlacement *stages, uint32_t index) {
    const ChosenDevice *device = &stages->choice->devices[index];
    const uint8_t *first = memchr(stages->layer_devices, (int)index, stages->workload.view->layers);
    DeviceUse use;
    placement_use(stages, index, &use);
    return (snug_device_plan){.name = device->facts.name,
                              .description = device->facts.description,
                              .budget_bound_by = device->bound_by,
                              .in_host_memory = device->facts.kind != DEVICE_DISCRETE,
                              .has_output = stages->loads[index].has_output,
                              .layers = stages->loads[index].layers,
                              .first_layer =
                                  first != NULL ? (uint32_t)(first - stages->layer_devices) : 0,
                              .budget_bytes = device->budget_bytes,
                              .planned_bytes = use.total,
                              .weight_bytes = use.weights,
                              .cache_bytes = use.cache,
                              .scratch_bytes = use.scratch,
                              .mask_bytes = use.masks,
                              .headroom_bytes = use.headroom,
                              .neurons = stages->loads[index].neurons,
                              .neuron_bytes = stages->loads[index].neuron_bytes};
}

static void describe_devices(snug_plan *plan) {
    const DevicePlan *device_plan = plan->plan->device_plan;
    snug_error *note = &plan->device_note;
    if (device_plan != NULL && device_plan->note[0] != '\0') {
        const snug_error earlier = *note;
        error_set(note, SNUG_OK, "%s%s%s", earlier.message, earlier.message[0] != '\0' ? "; " : "",
                  device_plan->note);
    }
    plan->info.device_note = note->message[0] != '\0' ? note->message : NULL;
    plan->info.device_count = device_plan != NULL ? device_plan->choice.count : 0;
    plan->info.device_host_bytes =
        plan_uses_devices(plan->plan)
            ? size_min(device_plan_host_bytes(device_plan), plan->plan->memory.use.overhead)
            : 0;
    for (uint32_t i = 0; i < plan->info.device_count; i++) {
        plan->device_plans[i] = describe_device(&device_plan->placement, i);
    }
}

static void describe_neurons(snug_plan *described) {
    const Plan *plan = described->plan;
    const Graph *graph = plan_whole_model(plan);
    snug_plan_info *info = &described->info;
    info->neuron_count = 0;
    for (const Op *op = graph->ops; op < graph->ops + graph->op_count; op++) {
        if (op_neurons(graph, op) != NULL) {
            info->neuron_count += neurons_count(op_neurons(graph, op));
        }
    }
    info->neurons_on_devices = info->neuron_count - plan->neurons.count;
    info->neurons_in_memory = plan->neurons.slot_count;
    info->neuron_bytes_per_token = plan->neurons.bytes_per_token;
    const char *note = described->model->no_statistics.message;
    info->neuron_note = note[0] != '\0' ? note : NULL;
}

static void describe(snug_plan *described) {
    const Plan *plan = described->plan;
    const snug_machine *machine = &described->inputs.machine;
    snug_plan_info *info = &described->info;
    info->fits = plan->fits;
    info->fits_this_machine = !described->is_replayed &&
                              budget_is_within_reach(info->budget_bytes, machine) &&
                              plan->memory.peak_bytes <= machine->available_bytes;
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
    info->cache_tokens = state_pool_tokens(&plan->request, plan->context);
    info->largest_context = plan->largest_context;
    info->largest_resident_context = plan->largest_resident_context;
    info->kernels = cpu_kernels_name(plan->request.kernels);
    info->spill_folder = plan->request.spill_folder;
    info->spill_note =
        described->spill.note.message[0] != '\0' ? described->spill.note.message : NULL;
    info->loan_bytes = plan->memory.loan_bytes;
    describe_neurons(described);
    describe_devices(described);
}

/* Fills in `plan->info`, and plans any draft model for the same context and batch. */
static snug_status complete(snug_plan *plan, snug_error *error) {
    describe(plan);
    snug_plan *cotenant = plan->cotenant;
    if (cotenant != NULL) {
        const PlanRequest request =
            plan_cotenant_request(&plan->plan->request, plan->plan->context, plan->plan->batch);
        plan_free(cotenant->plan);
        TRY(plan_make(plan->model->ledger, &request, &cotenant->plan, error));
    }
    speculation_describe(plan);
    return SNUG_OK;
}

snug_status planning_decide(snug_plan *plan, snug_error *error) {
    plan_free(plan->plan);
    plan->plan = NULL;
    TRY(planning_make(plan, &plan->inputs, &plan->plan, error));
    TRY(speculation_choose(plan, error));
    const uint64_t in_memory = planning_tmpfs_files(plan).bytes_in_memory;
    plan->tmpfs_bytes = size_min(in_memory, plan->plan->memory.mapped_bytes);
    if (in_memory > 0 && plan->follows_machine) {
        plan->info.budget_bytes = plan->inputs.machine.budget_bytes;
        plan->info.budget_bound_by = plan->inputs.machine.bound_by;
    }
    return complete(plan, error);
}

snug_status planning_retry(const snug_plan *first, const Shortage *shortage, snug_plan **second,
                           snug_error *error) {
    *second = NULL;
    if (first->inputs.devices->layers != LAYERS_AUTOMATIC) {
        return SNUG_OK;
    }
    snug_plan *plan = ledger_alloc(first->model->ledger, sizeof *plan);
    if (plan == NULL) {
        return FAIL_MEMORY(first->model->ledger, "the plan", error);
    }
    *plan = *first;
    plan->plan = NULL;
    plan->cotenant = NULL;
    plan->inputs.devices = NULL;
    plan->share_arena = (Arena){0};
    plan->speculation.named_head = (DraftHead){0};
    error_set(&plan->device_note, SNUG_OK, "planned again with less, because %s",
              shortage->cause.message);
    snug_status status =
        plan_after_shortage(plan->model->ledger, &first->inputs, first->plan, shortage->device,
                            shortage->budget_bytes, shortage->extra_host_bytes, &plan->plan, error);
    if (status == SNUG_OK && first->cotenant != NULL) {
        status = add_cotenant(plan, first->cotenant->model, error);
    }
    if (first->cotenant != NULL && plan->cotenant != NULL) {
        plan->cotenant->inputs.request = first->cotenant->inputs.request;
    }
    status = status == SNUG_OK ? complete(plan, error) : status;
    if (status == SNUG_OK && plan->info.fits && plan->info.fits_this_machine) {
        *second = plan;
    } else {
        planning_free(plan);
    }
    return status;
}

snug_status planning_residency(const snug_plan *plan, snug_residency *residency, Plan **later,
                               snug_error *error) {
    *later = NULL;
    const Plan *first = plan->plan;
    const Footprint *memory = &first->memory;
    const StateLayout layout = state_layout(&first->request, first->context, first->batch);
    const uint64_t wanted = state_sequence_cache_bytes(&layout, residency->tokens);
    residency->weight_bytes = memory->use.weights;
    residency->streamed_bytes_per_token = first->streamed_bytes_per_token;
    residency->cache_bytes = wanted;
    if (plan_uses_devices(first) || wanted <= memory->regions[REGION_CACHE]) {
        return SNUG_OK;
    }
    LeaseRange range;
    TRY(plan_lease_range(plan->model->ledger, first, &range, error));
    const uint64_t bytes = memory->runtime_bytes + memory->spare_cache_bytes + memory->loan_bytes;
    const uint64_t weights_first = memory->runtime_bytes - memory->regions[REGION_CACHE];
    const uint64_t fixed = memory->peak_bytes - bytes + range.least_weights;
    const uint64_t limit = plan->info.fits_this_machine
                               ? lease_cache_limit(plan->inputs.machine.available_bytes, fixed)
                               : SIZE_HUGE;
    const LeaseSplit split =
        lease_divide(&range, bytes, limit, (CacheDemand){0, wanted, wanted}, weights_first);
    if (split.cache < wanted) {
        residency->cache_bytes = split.cache;
        residency->spilled_bytes =
            wanted - (split.cache - state_stream_bytes(&layout, split.cache));
    }
    if (split.weights < weights_first) {
        TRY(plan_for_lease(plan->model->ledger, first, split.weights, first->request.machine_bytes,
                           later, error));
        residency->weight_bytes =
            (*later)->memory.use.weights +
            (plan->cotenant != NULL ? plan->cotenant->plan->memory.use.weights : 0);
        residency->streamed_bytes_per_token = (*later)->streamed_bytes_per_token;
    }
    return SNUG_OK;
}

snug_status planning_check_runnable(const snug_plan *plan, snug_error *error) {
    if (!plan->info.fits) {
        return FAIL(error, SNUG_NO_FIT, "%s", plan->info.refusal);
    }
    if (plan->is_replayed) {
        return FAIL(error, SNUG_BAD_USAGE,
                    "a plan for a record of devices, or for a cluster that is only described, "
                    "cannot be run");
    }
    if (!plan->info.fits_this_machine) {
        return plan_refuse_budget(plan->model->ledger, &plan->inputs, error);
    }
    for (const snug_plan *each = plan; each != NULL; each = each->cotenant) {
        if (!checkpoint_is_local(planning_checkpoint(each))) {
            return FAIL(error, SNUG_BAD_USAGE, "a model opened with headers_only cannot be run");
        }
    }
    return SNUG_OK;
}
