#include "engine/model.h"

#include "base/size.h"
#include "base/sized_struct.h"
#include "engine/engine.h"
#include "engine/machine.h"
#include "hub/hub.h"
#include "os/pages.h"
#include "sampling/sampling_settings.h"

#include <math.h>
#include <stdio.h>

/* The least memory allowed for chat templates. An ordinary one fits, and plans count this much. */
#define LEAST_CHAT_BYTES (2 * MIB)
/* A download loads libcurl and its TLS library, which take about half of this. */
#define DOWNLOAD_BYTES (24 * MIB)
#define PLAN_BYTES_PER_ENTRY 32

static int format_path(const Location *where, char *path, size_t capacity) {
    return snprintf(path, capacity, "%s%s%s", where->folder->path,
                    where->file_name[0] != '\0' ? "/" : "", where->file_name);
}

snug_status model_open_checkpoint(Ledger *ledger, const Location *where, bool settings_only,
                                  Checkpoint **opened, snug_error *error) {
    char path[OS_PATH_BYTES];
    (void)format_path(where, path, sizeof path);
    const snug_status status = checkpoint_open(ledger, where, settings_only, opened, error);
    if (status == SNUG_BAD_MODEL) {
        hub_suggest_repair(ledger, path, error);
    }
    return status;
}

/* A model whose tokenizer is absent or unsupported still runs on token ids. */
static snug_status load_tokenizer(snug_model *model, snug_error *error) {
    const snug_status status =
        tokenizer_load(model->ledger, model->checkpoint, &model->tokenizer, &model->no_tokenizer);
    if (status == SNUG_OK && model->tokenizer == NULL) {
        error_set(&model->no_tokenizer, SNUG_BAD_MODEL,
                  "%s has no tokenizer. Add the model's tokenizer.json or tokenizer.model, or pass "
                  "ids with --tokens and --json",
                  model->checkpoint->path);
    } else if (status == SNUG_BAD_MODEL) {
        hub_suggest_repair(model->ledger, model->checkpoint->path, &model->no_tokenizer);
    } else if (status != SNUG_OK) {
        return FAIL(error, status, "%s", model->no_tokenizer.message);
    }
    return special_tokens_read(model->checkpoint, model->tokenizer, &model->special, error);
}

static uint64_t values_in(const Weight *weights, size_t count) {
    uint64_t values = 0;
    for (size_t i = 0; i < count; i++) {
        values += (uint64_t)weights[i].rows * weights[i].format.columns;
    }
    return values;
}

static void describe(snug_model *model) {
    static const char *const formats[] = {
        [FORMAT_GGUF] = "gguf", [FORMAT_SAFETENSORS] = "safetensors", [FORMAT_PYTORCH] = "pytorch"};
    const Checkpoint *checkpoint = model->checkpoint;
    snug_model_info *info = &model->info;
    *info = (snug_model_info){.path = checkpoint->path,
                              .format = formats[checkpoint->format],
                              .architecture = "",
                              .file_count = checkpoint->file_count,
                              .tensor_count = checkpoint->tensor_count,
                              .bos_token = model->special.bos,
                              .end_token_count = model->special.end_count,
                              .end_tokens = model->special.ends,
                              .has_predictors = checkpoint->has_predictors};
    for (uint32_t i = 0; i < checkpoint->file_count; i++) {
        info->file_bytes += checkpoint->files[i]->size;
    }
    if (model->tokenizer != NULL) {
        info->tokenizer = tokenizer_kind(model->tokenizer);
        info->vocabulary = tokenizer_size(model->tokenizer);
    }
    const Graph *graph = model->graph;
    if (graph == NULL) {
        info->architecture = model->lone_head != NULL ? model->lone_head : "";
        return;
    }
    info->architecture = graph->architecture;
    info->layers = graph->layers;
    info->width = graph->width;
    info->heads = graph->heads;
    info->kv_heads = graph->kv_heads;
    info->head_size = graph->head_size;
    info->vocabulary = graph->vocabulary;
    info->trained_context = graph->trained_context;
    info->parameters = values_in(graph->matrices, graph->matrix_count);
    for (uint32_t i = 0; i < graph->vector_count; i++) {
        const GraphVector *vector = &graph->vectors[i];
        info->parameters += vector->inverse_row_norms ? 0 : values_in(&vector->source, 1);
    }
    for (uint32_t i = 0; graph->neurons != NULL && i < graph->layers; i++) {
        info->parameters += values_in(graph->neurons[i].matrices, NEURON_MATRICES);
    }
    for (uint32_t i = 0; i < graph->expert_count; i++) {
        info->parameters += values_in(graph->experts[i].matrices, EXPERT_MATRICES);
    }
}

static snug_status build_graph(snug_model *model, const snug_model_options *options,
                               snug_error *error) {
    const float *threshold = options->sparse_threshold;
    if (threshold != NULL && (!model->checkpoint->has_predictors || options->no_predictors)) {
        return FAIL(error, SNUG_BAD_USAGE, "--sparse-threshold needs predictors, but %s %s",
                    options->no_predictors ? "--no-predictors" : model->checkpoint->path,
                    options->no_predictors ? "turns them off. Drop one of the two"
                                           : "has none. Drop it, or add some with `snug sparsify`");
    }
    if (threshold != NULL && !isfinite(*threshold)) {
        return FAIL(error, SNUG_BAD_USAGE, "--sparse-threshold must be a finite number");
    }
    model->prediction = (PredictionChoice){options->no_predictors, threshold != NULL,
                                           threshold != NULL ? *threshold : 0};
    model->lone_head = options->as_draft ? model_lone_head(model->checkpoint) : NULL;
    if (model->lone_head != NULL) {
        return SNUG_OK;
    }
    TRY(model_describe(model->ledger, model->checkpoint, model->prediction, &model->graph, error));
    draft_head_find(model->ledger, model->checkpoint, model->graph, &model->head, &model->no_head);
    return model_rank_neurons(model->checkpoint, model->graph, &model->no_statistics, error);
}

/* Fails for a model that Snug could not run, and closes `checkpoint` in either case. */
static snug_status check_supported(Ledger *ledger, Checkpoint *checkpoint, snug_error *error) {
    Graph *graph = NULL;
    const snug_status status =
        model_lone_head(checkpoint) != NULL
            ? SNUG_OK
            : model_describe(ledger, checkpoint, (PredictionChoice){0}, &graph, error);
    graph_free(graph);
    checkpoint_close(checkpoint);
    os_trim_heap();
    return status;
}

/* Reads a remote model's headers, so that one that Snug cannot run is not downloaded. */
static snug_status check_before_download(void *ledger, const Location *remote, snug_error *error) {
    Checkpoint *checkpoint;
    TRY(checkpoint_open(ledger, remote, false, &checkpoint, error));
    return check_supported(ledger, checkpoint, error);
}

static snug_status locate(snug_model *model, const char *name, const snug_model_options *options,
                          Location *where, snug_error *error) {
    const HubNeed need = options->tokenizer_only ? HUB_NEED_TOKENIZER
                         : options->headers_only ? HUB_NEED_HEADERS
                                                 : HUB_NEED_WEIGHTS;
    const HubRequest request = {need, &model->progress, check_before_download, model->ledger};
    OsFileInfo facts;
    if (model->engine == NULL || os_path_describe(name, true, &facts) == 0) {
        return hub_locate(model->ledger, name, &request, where, error);
    }
    /* The libraries that a download loads stay in the process, so the engine pays for them. */
    if (!ledger_charge(model->ledger, DOWNLOAD_BYTES)) {
        return FAIL_MEMORY(model->ledger, "a download", error);
    }
    const uint64_t before = os_resident_bytes();
    const snug_status status = hub_locate(model->ledger, name, &request, where, error);
    os_trim_heap();
    ledger_refund(model->ledger, DOWNLOAD_BYTES);
    engine_charge_process(model->engine,
                          size_min(size_sub(os_resident_bytes(), before), DOWNLOAD_BYTES));
    return status;
}

static snug_status open_parts(snug_model *model, const char *name,
                              const snug_model_options *options, snug_error *error) {
    Location where;
    TRY(locate(model, name, options, &where, error));
    model->process_bytes = machine_process_bytes();
    TRY(model_open_checkpoint(model->ledger, &where, options->tokenizer_only, &model->checkpoint,
                              error));
    if (!options->tokenizer_only) {
        TRY(build_graph(model, options, error));
    }
    TRY(load_tokenizer(model, error));
    describe(model);
    os_trim_heap();
    model->opened_bytes = atomic_load(&model->ledger->used);
    if (model->engine != NULL) {
        model->chat_ledger = model->ledger;
        model->kept_bytes = model->opened_bytes + CALLER_BYTES + 2 * model_plan_bytes(model);
        return engine_extend_model_lease(model, model->kept_bytes)
                   ? SNUG_OK
                   : FAIL_MEMORY(model->lease.root, "the model's plans", error);
    }
    model->chat_ledger = &model->own_chat_ledger;
    ledger_init(model->chat_ledger,
                size_max(model->ledger->limit - model->opened_bytes, LEAST_CHAT_BYTES));
    return SNUG_OK;
}

snug_status snug_model_open(const char *name, const snug_model_options *given, snug_model **model,
                            snug_error *error) {
    *model = NULL;
    if (name == NULL || name[0] == '\0') {
        return FAIL(error, SNUG_BAD_USAGE, "no model was named. Give a file, a folder or org/repo");
    }
    snug_model_options options = SNUG_MODEL_OPTIONS_INIT;
    sized_struct_copy(&options, given);
    /* The model contains its ledger, so the model itself cannot be allocated on one. */
    snug_model *opened = os_pages_alloc(sizeof *opened);
    if (opened == NULL) {
        return FAIL(error, SNUG_NO_FIT, "there is no memory left to open a model. Free some");
    }
    opened->ledger = &opened->lease.ledger;
    if (options.engine != NULL) {
        engine_add_model(options.engine, opened);
    } else {
        ledger_init(opened->ledger, machine_opening_bytes(options.memory_bytes));
    }
    opened->progress = options.progress;
    const snug_status status = open_parts(opened, name, &options, error);
    opened->progress = (snug_progress){0};
    if (status != SNUG_OK) {
        snug_model_close(opened);
        return status;
    }
    *model = opened;
    return SNUG_OK;
}

void snug_model_close(snug_model *model) {
    if (model != NULL) {
        tokenizer_free(model->tokenizer);
        draft_head_release(&model->head);
        graph_free(model->graph);
        checkpoint_close(model->checkpoint);
        if (model->engine != NULL) {
            engine_remove_model(model->engine, model);
        }
        os_pages_free(model, sizeof *model);
    }
}

const snug_model_info *snug_model_describe(const snug_model *model) {
    return &model->info;
}

bool snug_model_tensor(const snug_model *model, uint32_t index, snug_tensor_info *info) {
    if (index >= model->checkpoint->tensor_count) {
        return false;
    }
    const Tensor *tensor = &model->checkpoint->tensors[index];
    const TypeTraits *type = type_find(tensor->type);
    snug_tensor_info found = {.struct_size = sizeof found,
                              .name = tensor->name,
                              .type = type != NULL ? type->name : "unknown",
                              .rank = tensor->rank,
                              .bytes = tensor->bytes};
    memcpy(found.shape, tensor->shape, sizeof tensor->shape);
    sized_struct_copy(info, &found);
    return true;
}

const char *snug_model_sampling(const snug_model *model, snug_generate_options *options) {
    const SamplingSettings settings = sampling_settings_read(model->checkpoint);
    snug_generate_options whole = SNUG_GENERATE_OPTIONS_INIT;
    sized_struct_copy(&whole, options);
    sampling_settings_apply(&settings, &whole);
    sized_struct_copy(options, &whole);
    return settings.unusable;
}

uint64_t model_plan_bytes(const snug_model *model) {
    const Graph *graph = model->head.graph != NULL ? model->head.graph : model->graph;
    return graph != NULL
               ? ((uint64_t)graph->value_count + graph->matrix_count) * PLAN_BYTES_PER_ENTRY
               : 0;
}

/* Like check_before_download, but headers that look damaged do not stop a pull. Range requests
 * cannot be checked against a hash, so only the whole download can show damage. */
static snug_status check_before_pull(void *ledger, const Location *remote, snug_error *error) {
    Checkpoint *checkpoint;
    snug_error cause;
    const snug_status status = checkpoint_open(ledger, remote, false, &checkpoint, &cause);
    if (status == SNUG_OK) {
        return check_supported(ledger, checkpoint, error);
    }
    return cause.is_damaged ? SNUG_OK : FAIL(error, status, "%s", cause.message);
}

snug_status snug_pull(const char *name, const snug_progress *progress, char *path,
                      size_t path_capacity, snug_error *error) {
    Ledger ledger;
    ledger_init(&ledger, machine_opening_bytes(0));
    Location where;
    const HubRequest request = {HUB_NEED_LATEST, progress, check_before_pull, &ledger};
    TRY(hub_locate(&ledger, name, &request, &where, error));
    const int length = format_path(&where, path, path_capacity);
    folder_close(where.folder);
    if (length < 0 || (size_t)length >= path_capacity) {
        return FAIL(error, SNUG_BAD_USAGE, "the path needs a buffer of %d bytes", length + 1);
    }
    return SNUG_OK;
}
