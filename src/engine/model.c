#include "engine/model.h"

#include "base/size.h"
#include "base/sized_struct.h"
#include "format/diagnosis.h"
#include "hub/hub.h"
#include "os/pages.h"

#include <limits.h>
#include <math.h>
#include <stdio.h>

/* A program starts at under half of this, and touches the rest of its code and stack as it runs. */
#ifdef __SANITIZE_ADDRESS__
#define LEAST_PROCESS_BYTES (20 * MIB)
#else
#define LEAST_PROCESS_BYTES (8 * MIB)
#endif
#define PROCESS_GROWTH_BYTES (4 * MIB)
/* For headers and a plan, in a budget that the program alone would nearly fill: the refusal can
 * then say what a small model needs. */
#define LEAST_OPENING_BYTES (4 * MIB)
#define TINY_BUDGET_BYTES (2 * LEAST_PROCESS_BYTES)
/* An ordinary template fits in this, which the process's growth allows for. */
#define LEAST_CHAT_BYTES (2 * MIB)

/* Rounded, so that the same command gives the same plan. No step lies near what the program
 * usually starts at: 3 MiB, or 12 MiB with MPI. */
static uint64_t measure_process(void) {
    const uint64_t resident = os_resident_bytes();
    const uint64_t rounded = size_round_up(resident, resident <= 4 * MIB ? 4 * MIB : 8 * MIB);
    return size_max(rounded + PROCESS_GROWTH_BYTES, LEAST_PROCESS_BYTES);
}

static uint64_t opening_limit(uint64_t memory_bytes) {
    snug_machine machine = SNUG_MACHINE_INIT;
    snug_machine_read(&machine);
    const uint64_t held = size_max(os_resident_bytes() + PROCESS_GROWTH_BYTES, LEAST_PROCESS_BYTES);
    const uint64_t least = memory_bytes < TINY_BUDGET_BYTES ? LEAST_OPENING_BYTES : 0;
    const uint64_t asked =
        memory_bytes != 0 ? size_max(size_sub(memory_bytes, held), least) : SIZE_HUGE;
    return size_min(asked, size_sub(machine.available_bytes, LEAST_PROCESS_BYTES));
}

static int format_path(const Location *where, char *path, size_t capacity) {
    return snprintf(path, capacity, "%s%s%s", where->folder->path,
                    where->file_name[0] != '\0' ? "/" : "", where->file_name);
}

snug_status model_open_checkpoint(Ledger *ledger, const Location *where, bool settings_only,
                                  Checkpoint **opened, snug_error *error) {
    char path[PATH_MAX];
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

static uint64_t values_in(const Weight *weight) {
    return (uint64_t)weight->rows * weight->format.columns;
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
    const Graph *ops = model->ops;
    if (ops == NULL) {
        return;
    }
    info->architecture = ops->architecture;
    info->layers = ops->layers;
    info->width = ops->width;
    info->heads = ops->heads;
    info->kv_heads = ops->kv_heads;
    info->head_size = ops->head_size;
    info->vocabulary = ops->vocabulary;
    info->trained_context = ops->trained_context;
    for (uint32_t i = 0; i < ops->matrix_count; i++) {
        info->parameters += values_in(&ops->matrices[i]);
    }
    for (uint32_t i = 0; i < ops->vector_count; i++) {
        const GraphVector *vector = &ops->vectors[i];
        info->parameters += vector->inverse_row_norms ? 0 : values_in(&vector->source);
    }
    for (uint32_t i = 0; ops->neurons != NULL && i < ops->layers; i++) {
        for (size_t k = 0; k < NEURON_MATRICES; k++) {
            info->parameters += values_in(&ops->neurons[i].matrices[k]);
        }
    }
    for (uint32_t i = 0; i < ops->expert_count; i++) {
        for (size_t k = 0; k < EXPERT_MATRICES; k++) {
            info->parameters += values_in(&ops->experts[i].matrices[k]);
        }
    }
}

static snug_status describe_ops(snug_model *model, const snug_model_options *options,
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
    TRY(model_describe(model->ledger, model->checkpoint, model->prediction, &model->ops, error));
    return model_rank_neurons(model->checkpoint, model->ops, &model->no_statistics, error);
}

/* Closes `checkpoint`. */
static snug_status check_supported(Ledger *ledger, Checkpoint *checkpoint, snug_error *error) {
    Graph *ops = NULL;
    const snug_status status =
        model_describe(ledger, checkpoint, (PredictionChoice){0}, &ops, error);
    graph_free(ops);
    checkpoint_close(checkpoint);
    os_trim_heap();
    return status;
}

static snug_status screen_headers(void *ledger, const Location *remote, snug_error *error) {
    Checkpoint *checkpoint;
    TRY(checkpoint_open(ledger, remote, false, &checkpoint, error));
    return check_supported(ledger, checkpoint, error);
}

static snug_status open_parts(snug_model *model, const char *name,
                              const snug_model_options *options, snug_error *error) {
    const HubNeed need = options->tokenizer_only ? HUB_NEED_TOKENIZER
                         : options->headers_only ? HUB_NEED_HEADERS
                                                 : HUB_NEED_WEIGHTS;
    Location where;
    const HubRequest request = {need, &model->progress, screen_headers, model->ledger};
    TRY(hub_locate(model->ledger, name, &request, &where, error));
    model->process_bytes = measure_process();
    TRY(model_open_checkpoint(model->ledger, &where, options->tokenizer_only, &model->checkpoint,
                              error));
    if (!options->tokenizer_only) {
        TRY(describe_ops(model, options, error));
    }
    TRY(load_tokenizer(model, error));
    describe(model);
    os_trim_heap();
    model->opened_bytes = atomic_load(&model->ledger->used);
    return SNUG_OK;
}

snug_status snug_model_open(const char *name, const snug_model_options *options, snug_model **model,
                            snug_error *error) {
    *model = NULL;
    if (name == NULL || name[0] == '\0') {
        return FAIL(error, SNUG_BAD_USAGE, "no model was named. Give a file, a folder or org/repo");
    }
    snug_model_options chosen = SNUG_MODEL_OPTIONS_INIT;
    copy_shared_fields(&chosen, options);
    /* The model holds its own ledger, so it takes whole pages that no ledger has to track. */
    snug_model *opened = os_pages_alloc(sizeof *opened);
    if (opened == NULL) {
        return FAIL(error, SNUG_NO_FIT, "there is no memory left to open a model. Free some");
    }
    opened->ledger = &opened->own_book;
    ledger_init(opened->ledger, opening_limit(chosen.memory_bytes));
    opened->progress = chosen.progress;
    const snug_status status = open_parts(opened, name, &chosen, error);
    opened->progress = (snug_progress){0};
    if (status != SNUG_OK) {
        snug_model_close(opened);
        return status;
    }
    opened->chat_book = &opened->own_chat_book;
    ledger_init(opened->chat_book,
                size_max(opened->ledger->limit - opened->opened_bytes, LEAST_CHAT_BYTES));
    *model = opened;
    return SNUG_OK;
}

void snug_model_close(snug_model *model) {
    if (model != NULL) {
        tokenizer_free(model->tokenizer);
        graph_free(model->ops);
        checkpoint_close(model->checkpoint);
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
    copy_shared_fields(info, &found);
    return true;
}

bool model_is_local(const snug_model *model) {
    for (uint32_t i = 0; i < model->checkpoint->file_count; i++) {
        if (model->checkpoint->files[i]->descriptor < 0) {
            return false;
        }
    }
    return true;
}

/* A range has no hash, so only the whole download can tell whether a file is damaged. */
static snug_status screen_for_pull(void *ledger, const Location *remote, snug_error *error) {
    Checkpoint *checkpoint;
    snug_error cause;
    const snug_status status = checkpoint_open(ledger, remote, false, &checkpoint, &cause);
    if (status == SNUG_OK) {
        return check_supported(ledger, checkpoint, error);
    }
    return diagnose_blames_download(&cause) ? SNUG_OK : FAIL(error, status, "%s", cause.message);
}

snug_status snug_pull(const char *name, const snug_progress *progress, char *path,
                      size_t path_capacity, snug_error *error) {
    Ledger ledger;
    ledger_init(&ledger, opening_limit(0));
    Location where;
    const HubRequest request = {HUB_NEED_LATEST, progress, screen_for_pull, &ledger};
    TRY(hub_locate(&ledger, name, &request, &where, error));
    const int length = format_path(&where, path, path_capacity);
    folder_close(where.folder);
    if (length < 0 || (size_t)length >= path_capacity) {
        return FAIL(error, SNUG_BAD_USAGE, "the path needs a buffer of %d bytes", length + 1);
    }
    return SNUG_OK;
}
