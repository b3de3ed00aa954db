/* Snug: run a language model inside the memory you have.
 *
 *   snug_model_open      reads a checkpoint's headers and tokenizer, and no weight
 *   snug_plan_create     decides where every byte goes, or says what would fit
 *   snug_session_create  carries out a plan
 *   snug_generate        continues a prompt; snug_job_start does so for several at once
 *   snug_turn_create     makes a prompt of a conversation, and takes the answer apart
 *   snug_engine_create   lets several models share one budget
 *
 * A call that can fail returns a status and fills `error`, which may be NULL. The library never
 * prints or exits. Start an option struct from its _INIT macro, or pass NULL for the defaults:
 * `struct_size` lets later releases add fields. Structs that the library returns by pointer grow
 * at their end. Free sessions before their plan, and plans before their model. One thread at a
 * time may use a session.
 */
#ifndef SNUG_H
#define SNUG_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#if defined(__GNUC__)
#define SNUG_API __attribute__((visibility("default")))
#else
#define SNUG_API
#endif

#define SNUG_VERSION "0.1.0"

/* The values are the exit statuses of the `snug` program. */
typedef enum snug_status {
    SNUG_OK = 0,
    SNUG_FAILED = 1,    /* disk, network or system failure, or cancelled */
    SNUG_BAD_USAGE = 2, /* an argument is wrong */
    SNUG_NO_FIT = 3,    /* the model exceeds the memory, or the prompt the context */
    SNUG_BAD_MODEL = 4  /* the checkpoint is damaged, incomplete or unsupported */
} snug_status;

typedef struct snug_error {
    snug_status status;
    char message[1019]; /* one line with the cause and the fix; no control characters */
    bool is_damaged;    /* this copy of a file is to blame, so downloading it again may help */
} snug_error;

typedef struct snug_engine snug_engine;
typedef struct snug_model snug_model;
typedef struct snug_plan snug_plan;
typedef struct snug_session snug_session;

/* Reports `done` of `total` units of a long step. Return false to cancel it. */
typedef struct snug_progress {
    bool (*report)(void *user, const char *step, uint64_t done, uint64_t total);
    void *user;
} snug_progress;

SNUG_API const char *snug_version(void);

/* Frees a buffer that a snug_ function handed over, before its model is closed. */
SNUG_API void snug_free(void *memory);

/* ---- Machine ---- */

typedef struct snug_machine {
    size_t struct_size;
    uint64_t total_bytes;     /* installed memory */
    uint64_t available_bytes; /* what this process can really have */
    uint64_t budget_bytes;    /* the default budget: available, less a margin */
    const char *bound_by;     /* the limit that set `available_bytes`, in words */
    uint32_t threads;         /* from the affinity mask and the CPU quota */
    const char *kernels;      /* the best instruction set that this CPU runs */
} snug_machine;
#define SNUG_MACHINE_INIT                                                                          \
    { .struct_size = sizeof(snug_machine) }

SNUG_API void snug_machine_read(snug_machine *machine);

/* ---- Devices: GPUs and NPUs, through the device module that `make ggml` builds ---- */

typedef struct snug_devices snug_devices;

typedef struct snug_device_info {
    const char *name; /* "CUDA0" */
    const char *description;
    const char *backend; /* "cuda", "vulkan", … */
    const char *kind;    /* "discrete"; or, in host memory, "shared" or "software" */
    uint64_t total_bytes, free_bytes;
    bool by_default; /* a plan that names no devices uses it */
} snug_device_info;

/* Asks the drivers, in other processes. Without the module, the list is empty. */
SNUG_API snug_status snug_devices_find(snug_devices **devices, snug_error *error);
SNUG_API void snug_devices_free(snug_devices *devices);
/* NULL past the last device. */
SNUG_API const snug_device_info *snug_devices_describe(const snug_devices *devices, uint32_t index);
/* Why devices may be missing from the list, or NULL. */
SNUG_API const char *snug_devices_note(const snug_devices *devices);
/* All that they answered, as JSON: the contents of a plan's `device_record`. */
SNUG_API const char *snug_devices_record(const snug_devices *devices);

/* ---- Engines: several models under one budget. To run one model you need none. ---- */

typedef struct snug_engine_options {
    size_t struct_size;
    uint64_t memory_bytes; /* ceiling on the process's peak resident memory; 0 is what there is */
    uint64_t host_bytes;   /* what the calling program will allocate of that from now on */
    uint32_t threads;      /* 0 is the usable cores */
} snug_engine_options;
#define SNUG_ENGINE_OPTIONS_INIT                                                                   \
    { .struct_size = sizeof(snug_engine_options) }

/* Models that are opened with this engine in their options share its budget and its threads. Each
 * is planned as if it ran alone. When one needs memory, idle sessions give up their weights and
 * then their cached prefixes, and get them back on their next use. No answer changes by that.
 *
 * One thread at a time may use an engine with its models, plans and sessions. Only the calls that
 * say so may come from other threads. */
SNUG_API snug_status snug_engine_create(const snug_engine_options *options, snug_engine **engine,
                                        snug_error *error);
/* Accepts NULL. Close the engine's models first. */
SNUG_API void snug_engine_free(snug_engine *engine);

/* ---- Models ---- */

typedef struct snug_model_options {
    size_t struct_size;
    bool headers_only;     /* read a Hugging Face name by range requests; it cannot be run */
    bool tokenizer_only;   /* the checkpoint needs no weights, and only tokenizes */
    uint64_t memory_bytes; /* ceiling while opening; 0 is what the machine has */
    snug_progress progress;
    /* For a PowerInfer file. Without its predictors it runs as the exact ReLU model. With them, a
     * neuron whose score is below the threshold is skipped; NULL is the file's own. */
    bool no_predictors;
    const float *sparse_threshold;
    /* Shares this engine's budget instead of `memory_bytes`. The model's plans then take no
     * `memory_bytes`, `threads` or cluster. */
    snug_engine *engine;
    bool as_draft; /* it is for a plan's `draft_model`, so it may be an MTP head or an assistant */
} snug_model_options;
#define SNUG_MODEL_OPTIONS_INIT                                                                    \
    { .struct_size = sizeof(snug_model_options) }

typedef struct snug_model_info {
    const char *path;
    const char *format; /* "gguf", "safetensors" or "pytorch" */
    const char *architecture;
    const char *tokenizer; /* its kind, or NULL where the checkpoint has none that works */
    uint64_t parameters;
    uint64_t file_bytes;
    uint32_t file_count;
    uint32_t tensor_count;
    uint32_t layers, width, heads, kv_heads, head_size;
    uint32_t vocabulary;
    uint32_t trained_context;
    int32_t bos_token; /* -1 if there is none */
    uint32_t end_token_count;
    const int32_t *end_tokens;
    bool has_predictors; /* it is a PowerInfer file */
    const char *warning; /* always NULL: snug_session_create refuses weights that are damaged */
} snug_model_info;

typedef struct snug_tensor_info {
    size_t struct_size;
    const char *name;
    const char *type;
    uint32_t rank;
    uint64_t shape[8]; /* outermost first */
    uint64_t bytes;
} snug_tensor_info;
#define SNUG_TENSOR_INFO_INIT                                                                      \
    { .struct_size = sizeof(snug_tensor_info) }

/* `name` is a file, a folder, a Hugging Face name (org/repo, org/repo:Q4_K_M), which is downloaded
 * if need be, or a model in Ollama's store. */
SNUG_API snug_status snug_model_open(const char *name, const snug_model_options *options,
                                     snug_model **model, snug_error *error);
SNUG_API void snug_model_close(snug_model *model);
SNUG_API const snug_model_info *snug_model_describe(const snug_model *model);
/* Returns false past the last tensor. */
SNUG_API bool snug_model_tensor(const snug_model *model, uint32_t index, snug_tensor_info *tensor);

/* Downloads into the Hugging Face cache, and writes the file or folder to run into `path`. */
SNUG_API snug_status snug_pull(const char *name, const snug_progress *progress, char *path,
                               size_t path_capacity, snug_error *error);

/* ---- Converting ---- */

typedef struct snug_convert_options {
    size_t struct_size;
    const char *type;      /* F16, BF16, F32, Q8_0, Q4_0 or Q4_K_M; NULL is the closer 16-bit one */
    uint64_t memory_bytes; /* ceiling on the process's peak resident memory; 0 is what there is */
    uint32_t threads;      /* 0 is the usable cores */
    snug_progress progress;
} snug_convert_options;
#define SNUG_CONVERT_OPTIONS_INIT                                                                  \
    { .struct_size = sizeof(snug_convert_options) }

/* Its strings are static. */
typedef struct snug_conversion {
    size_t struct_size;
    const char *type;
    uint64_t file_bytes;
    uint32_t tensor_count;
    bool quantized_twice;         /* the source was quantised too, so the two losses add up */
    const char *model_caveat;     /* how llama.cpp will run the file differently, or NULL */
    const char *tokenizer_caveat; /* how llama.cpp will tokenize differently, or NULL */
} snug_conversion;
#define SNUG_CONVERSION_INIT                                                                       \
    { .struct_size = sizeof(snug_conversion) }

/* Writes the model `name`, as snug_model_open takes it, to the new GGUF file `output`. That appears
 * whole or not at all, and never in place of another file. `result` may be NULL. */
SNUG_API snug_status snug_convert(const char *name, const char *output,
                                  const snug_convert_options *options, snug_conversion *result,
                                  snug_error *error);

/* ---- Sparsifying ---- */

typedef struct snug_sparsify_options {
    size_t struct_size;
    const char *type;      /* F16 or Q4_0; NULL is the one closer to the model's own */
    uint64_t memory_bytes; /* ceiling on the process's peak resident memory; 0 is what there is */
    uint32_t threads;      /* 0 is the usable cores */
    uint32_t chunks;       /* the most that are used of the text, each of up to 512 tokens */
    uint32_t rank;         /* a multiple of 32; 0 gives predictors an eighth of the FFNs' size */
    uint32_t epochs;       /* of training, after the low-rank fit */
    float recall, perplexity_change; /* the least and the most that the threshold aims for */
    snug_progress progress;
} snug_sparsify_options;
#define SNUG_SPARSIFY_OPTIONS_INIT                                                                 \
    {                                                                                              \
        .struct_size = sizeof(snug_sparsify_options), .chunks = 128, .epochs = 2, .recall = 0.95f, \
        .perplexity_change = 0.02f                                                                 \
    }

/* Its strings are static. Shares and perplexities are those of the held-out text. */
typedef struct snug_sparsification {
    size_t struct_size;
    const char *type;
    const char *caveat;                 /* how PowerInfer itself will treat the file, or NULL */
    uint64_t file_bytes, minimum_bytes; /* the latter is the smallest budget that would do */
    bool wrote_statistics;              /* false if the folder had some already */
    uint32_t rank, fitted_tokens, held_out_tokens;
    float threshold;
    double sparsity, kept;        /* of all neurons: the silent ones, and the predicted ones */
    double recall, lowest_recall; /* of those that fire, the predicted; and in the worst layer */
    double predictor_share;       /* their weights, over the FFNs' */
    double perplexity, dense_perplexity, source_perplexity; /* the second keeps every neuron */
} snug_sparsification;
#define SNUG_SPARSIFICATION_INIT                                                                   \
    { .struct_size = sizeof(snug_sparsification) }

/* Fits predictors to a ReLU model on a text, and writes the new PowerInfer file `output`, with an
 * `activation` folder beside it. Each appears whole or not at all, and never in place of another. A
 * model that is not sparse enough is SNUG_BAD_MODEL. `result` may be NULL. */
SNUG_API snug_status snug_sparsify(const snug_model *model, const int32_t *tokens, size_t count,
                                   const char *output, const snug_sparsify_options *options,
                                   snug_sparsification *result, snug_error *error);

/* ---- Text ---- */

enum {
    SNUG_TOKENIZE_NO_BOS = 1,    /* leave out the tokens that the model puts around a text */
    SNUG_TOKENIZE_NO_SPECIAL = 2 /* spellings of special tokens stay text */
};

/* Free `*tokens` with snug_free. */
SNUG_API snug_status snug_tokenize(const snug_model *model, const char *text, size_t length,
                                   unsigned flags, int32_t **tokens, size_t *count,
                                   snug_error *error);
/* The same within `working_bytes`, which are the caller's to declare; past them it is SNUG_NO_FIT.
 * Writes the ids that fit, and counts all. Any thread may call it. */
SNUG_API snug_status snug_tokenize_within(const snug_model *model, const char *text, size_t length,
                                          unsigned flags, uint64_t working_bytes, int32_t *tokens,
                                          size_t capacity, size_t *count, snug_error *error);
/* `*text` is valid UTF-8 and ends in a NUL. Free it with snug_free. */
SNUG_API snug_status snug_detokenize(const snug_model *model, const int32_t *tokens, size_t count,
                                     char **text, size_t *length, snug_error *error);

/* ---- Chat ---- */

typedef struct snug_chat snug_chat; /* a model's chat format; threads may share it */
typedef struct snug_turn snug_turn; /* one request, and the state of its answer */

typedef struct snug_chat_options {
    size_t struct_size;
    const char *template_file; /* Jinja to use instead of the model's own */
} snug_chat_options;
#define SNUG_CHAT_OPTIONS_INIT                                                                     \
    { .struct_size = sizeof(snug_chat_options) }

/* Open it before planning, so that the plan counts it, and close it before its model. A model
 * without a template is SNUG_BAD_MODEL. */
SNUG_API snug_status snug_chat_open(const snug_model *model, const snug_chat_options *options,
                                    snug_chat **chat, snug_error *error);
SNUG_API void snug_chat_close(snug_chat *chat);

/* The caller declares the two ceilings in a plan's `host_bytes`. 0 leaves a ceiling unset. */
typedef struct snug_turn_options {
    size_t struct_size;
    uint64_t working_bytes; /* ceiling on all that snug_turn_create holds at once */
    uint64_t kept_bytes;    /* ceiling on what the turn holds afterwards */
    bool keep_text;
    bool prompt_only; /* the turn cannot generate, so nothing is refused for the answer's sake */
} snug_turn_options;
#define SNUG_TURN_OPTIONS_INIT                                                                     \
    { .struct_size = sizeof(snug_turn_options) }

typedef struct snug_turn_info {
    const int32_t *tokens; /* the prompt */
    size_t token_count;
    size_t stable_count; /* the next turn's prompt should start with this many of them */
    const char *text;    /* the prompt, with `keep_text`; else NULL */
    size_t text_length;
    uint64_t held_bytes; /* what the turn holds, which never grows */
} snug_turn_info;

/* `request` is the JSON of an OpenAI chat request. This reads `messages`, `tools`, `tool_choice`,
 * `parallel_tool_calls`, `response_format`, `reasoning_effort`, `chat_template_kwargs` and
 * `add_generation_prompt`. A wrong request is SNUG_BAD_USAGE, and one past a ceiling SNUG_NO_FIT.
 */
SNUG_API snug_status snug_turn_create(const snug_chat *chat, const char *request, size_t length,
                                      const snug_turn_options *options, snug_turn **turn,
                                      snug_error *error);

enum {
    SNUG_VALUE_NULL,
    SNUG_VALUE_BOOL,
    SNUG_VALUE_INTEGER,
    SNUG_VALUE_REAL,
    SNUG_VALUE_STRING,
    SNUG_VALUE_ARRAY,
    SNUG_VALUE_OBJECT
};

/* A node of a JSON document in the caller's memory. Nodes form arrays, so this struct is final. */
typedef struct snug_value {
    const char *key; /* the name of an object's member; otherwise NULL */
    uint32_t kind;   /* a SNUG_VALUE_ constant */
    uint32_t count;  /* bytes of a string, or items of an array or object */
    union {
        bool boolean;
        int64_t integer;
        double real;
        const char *string; /* `count` bytes and a NUL */
        const struct snug_value *items;
        const void *stored; /* reserved for the library */
    };
} snug_value;

/* snug_turn_create for a request that the caller has parsed or built, at most 64 levels deep. The
 * turn keeps no pointer into `request`, and `working_bytes` does not count the tree. */
SNUG_API snug_status snug_turn_create_from_value(const snug_chat *chat, const snug_value *request,
                                                 const snug_turn_options *options, snug_turn **turn,
                                                 snug_error *error);
SNUG_API void snug_turn_free(snug_turn *turn);
SNUG_API const snug_turn_info *snug_turn_describe(const snug_turn *turn);

typedef enum snug_part_kind {
    SNUG_PART_CONTENT,
    SNUG_PART_REASONING,
    SNUG_PART_CALL,     /* starts a tool call; the text is the function's whole name */
    SNUG_PART_ARGUMENTS /* a piece of the JSON object that the last call is given */
} snug_part_kind;

/* A piece of an answer, in whole UTF-8 characters. */
typedef struct snug_part {
    snug_part_kind kind;
    const char *text;
    size_t text_length;
} snug_part;

/* ---- Clusters: one model over the ranks of an MPI job, through the module that `make mpi` builds.
 * Rank 0 plans with `cluster` set and goes on as usual. The others call snug_cluster_follow. ----
 */

typedef struct snug_cluster snug_cluster;

typedef struct snug_cluster_options {
    size_t struct_size;
    uint64_t memory_bytes;     /* of this rank's plans; ranks on a host share what it has left */
    uint32_t patience_seconds; /* after which a silent rank counts as lost; 0 is 20 */
    /* Called on another thread when a rank is lost. It may call snug_cluster_leave. */
    void (*on_lost)(void *user, const char *message);
    void *user;
    bool compare_all_weights; /* on rank 0: for the first plan, ranks read their whole files */
} snug_cluster_options;
#define SNUG_CLUSTER_OPTIONS_INIT                                                                  \
    { .struct_size = sizeof(snug_cluster_options) }

typedef struct snug_cluster_info {
    uint32_t rank, rank_count;
    const char *host;
} snug_cluster_info;

/* Call it before opening a model. `*cluster` is NULL unless mpirun started several ranks; if it is
 * not, it must be left, also after a failure. */
SNUG_API snug_status snug_cluster_join(const snug_cluster_options *options, snug_cluster **cluster,
                                       snug_error *error);
/* Accepts NULL. After a loss, or a failure in a pass, it ends every rank's process, this one too.
 */
SNUG_API void snug_cluster_leave(snug_cluster *cluster, snug_status outcome);
SNUG_API const snug_cluster_info *snug_cluster_describe(const snug_cluster *cluster);

/* ---- Plans ---- */

/* With both fields 0, the device is left out of the plan. */
typedef struct snug_device_budget {
    uint64_t bytes;
    double share; /* of its total memory, from 0 to 1, where `bytes` is 0 */
} snug_device_budget;

/* Takes one line for a log, such as that a session gave memory back. It must not call the library.
 */
typedef struct snug_notices {
    void (*say)(void *user, const char *message);
    void *user;
} snug_notices;

/* Zero or NULL leaves a choice to the planner. */
typedef struct snug_plan_options {
    size_t struct_size;
    /* Ceiling on the process's peak resident memory. With 0 the plan takes what is available, and
     * its session may take more if the machine has more later. */
    uint64_t memory_bytes;
    uint64_t host_bytes; /* what the calling program itself holds of that */
    uint32_t context;    /* tokens a sequence */
    uint32_t batch;
    uint32_t threads;
    uint32_t sequences;     /* sequences held at once */
    uint32_t prompt_tokens; /* the planner never picks a context too short for this prompt */
    uint32_t new_tokens;    /* it makes room for this long an answer if it can */
    const char *cache_type_k, *cache_type_v; /* "f16", "q8_0" or "q4_0" */
    const char *kernels;                     /* such as "scalar", "avx2" or "neon" */
    bool all_logits;                         /* needed for scoring */
    /* Speculative decoding, which is on unless `drafter` is "none": each pass also checks up to
     * this many guessed tokens. On the CPU the output does not change. A `draft_model` stays
     * resident. */
    uint32_t draft_tokens;
    const snug_model *draft_model;

    const char *devices; /* "CUDA0,CUDA1", or "none"; by default, the real accelerators */
    const snug_device_budget *device_budgets; /* one for all, or one each; at most what is free */
    const float *device_split;                /* each device's proportion of the layers */
    uint32_t device_budget_count, device_split_count;
    /* The number of trailing layers that must be on devices. A number above the model's own also
     * places the output matrix. */
    uint32_t device_layers;
    bool single_device;
    const char *device_record; /* a file that stands in for the devices; the plan cannot be run */

    bool shared_cache;     /* the sequences draw on one pool of pages, as their jobs need them */
    uint32_t cache_tokens; /* the size of that pool, or of its part in memory if it spills */
    /* Each sequence can return to earlier places, though the model has a sliding window or a
     * recurrent state. This doubles the memory of the former, and triples that of the latter. */
    bool snapshots;
    uint32_t host_token_bytes;   /* what the calling program holds for each token of the context */
    uint32_t host_expert_layers; /* this many leading layers keep their experts off the devices */

    snug_cluster *cluster;
    const uint64_t *rank_budgets; /* describes a cluster instead; the plan cannot be run */
    const float *rank_split;      /* each rank's speed; by default, its threads */
    uint32_t rank_count, rank_split_count;

    /* The folder whose disk takes the KV cache that memory cannot hold, in files without a name;
     * or "none". By default it is the user's cache folder. */
    const char *spill;
    /* A folder that keeps evaluated prompts for later processes, and the most that it may hold (by
     * default 8 GiB). A `cache_scope` must then stand for the same user in each of them. */
    const char *prompt_cache;
    uint64_t prompt_cache_bytes;
    /* What snug_session_borrow must always be able to get, and the most that it will ask for. */
    uint64_t least_loan_bytes, most_loan_bytes;
    snug_notices notices;
    /* Where guesses come from: "none", "suffix" (earlier text alone), "copy" (the model at 4 bits),
     * "head" (the model's MTP head or assistant, which `draft_model` may also be) or "model". */
    const char *drafter;
    uint32_t
        least_draft_tokens; /* check this many guesses if there are any, whether or not it pays */
} snug_plan_options;
#define SNUG_PLAN_OPTIONS_INIT                                                                     \
    { .struct_size = sizeof(snug_plan_options) }

typedef struct snug_plan_info {
    bool fits;
    bool fits_this_machine; /* false where this machine cannot honour the budget now */
    const char *refusal;    /* unless it fits: the need, the budget and flags that work */
    const char *budget_bound_by;
    uint64_t budget_bytes;
    uint64_t peak_bytes;     /* the sum of the five parts below */
    uint64_t minimum_bytes;  /* the smallest budget that fits these options */
    uint64_t resident_bytes; /* the smallest that streams nothing for 1,024 tokens, or `context` */
    /* These are for an empty context. `cache_bytes` is what the KV cache can fill before weights
     * give way, and snug_plan_residency describes a fuller one. */
    uint64_t weight_bytes, stream_buffer_bytes, cache_bytes, scratch_bytes, overhead_bytes;
    uint64_t streamed_bytes_per_token;
    uint32_t context, batch, threads, sequences;
    uint32_t largest_context;          /* that fits the budget, streaming if need be; or 0 */
    uint32_t largest_resident_context; /* that fits with nothing streamed; or 0 */
    const char *cache_type_k, *cache_type_v;
    const char *kernels;
    uint32_t device_count;
    uint64_t device_host_bytes; /* of `overhead_bytes`: drivers, and devices in host memory */
    const char *device_note;    /* what stays on the CPU and why, or NULL */
    uint32_t cache_tokens;      /* that all sequences can hold together */
    /* Of all layers: how many experts there are, and how many are in memory at once. Where that is
     * fewer, `streamed_bytes_per_token` assumes even routing; a trained model usually reads less.
     */
    uint32_t expert_count, expert_slots;
    uint64_t expert_bytes_per_token; /* their part of `streamed_bytes_per_token` */
    /* 0 without a cluster. With one, streamed bytes are the sum over its ranks, the least budgets
     * are those of the neediest, and the other figures of memory are rank 0's. */
    uint32_t rank_count;
    /* A PowerInfer file's neurons, of all layers. Those in neither place are read when they are
     * predicted, and `neuron_bytes_per_token` is their part of `streamed_bytes_per_token`. */
    uint64_t neuron_count, neurons_on_devices, neurons_in_memory;
    uint64_t neuron_bytes_per_token;
    const char *neuron_note;  /* why they are placed without statistics, or NULL */
    const char *spill_folder; /* NULL if the KV cache stays in memory */
    const char *spill_note;   /* why it has to, though the options allow a disk; or NULL */
    uint64_t loan_bytes;      /* of `overhead_bytes`: for snug_session_borrow */
    const char *drafter;      /* as in snug_plan_options */
    const char *draft_note;   /* what would decode faster, or NULL */
    uint64_t draft_bytes;     /* of `weight_bytes`: the drafter's own */
    uint32_t draft_tokens;    /* the most guesses in a pass */
} snug_plan_info;

typedef struct snug_rank_plan {
    const char *host; /* NULL in a cluster that is only described */
    const char *budget_bound_by, *kernels;
    bool fits;
    uint32_t first_layer, layers, device_layers, threads;
    uint64_t budget_bytes, peak_bytes, minimum_bytes, resident_bytes;
    uint64_t weight_bytes, cache_bytes, streamed_bytes_per_token;
} snug_rank_plan;

typedef struct snug_device_plan {
    const char *name, *description;
    const char *budget_bound_by;
    bool in_host_memory;
    bool has_output; /* the output matrix, which is not one of the `layers` */
    uint32_t layers, first_layer;
    uint64_t budget_bytes;
    uint64_t planned_bytes; /* the sum of the five parts below */
    uint64_t weight_bytes, cache_bytes, scratch_bytes, mask_bytes;
    uint64_t headroom_bytes;        /* left for the driver to allocate */
    uint64_t neurons, neuron_bytes; /* a PowerInfer file's hottest; part of `weight_bytes` */
} snug_device_plan;

/* A plan that does not fit is still made, with `fits` false: running it gives SNUG_NO_FIT. */
SNUG_API snug_status snug_plan_create(const snug_model *model, const snug_plan_options *options,
                                      snug_plan **plan, snug_error *error);
SNUG_API void snug_plan_free(snug_plan *plan);
SNUG_API const snug_plan_info *snug_plan_describe(const snug_plan *plan);
/* NULL past the last device. */
SNUG_API const snug_device_plan *snug_plan_device(const snug_plan *plan, uint32_t index);

/* Where the weights and the KV cache are while one sequence holds `tokens`. */
typedef struct snug_residency {
    size_t struct_size;
    uint32_t tokens;
    uint64_t weight_bytes, cache_bytes; /* in memory */
    uint64_t streamed_bytes_per_token;  /* weights that each token reads from the disk */
    uint64_t spilled_bytes;             /* KV cache that each token reads from the disk */
} snug_residency;
#define SNUG_RESIDENCY_INIT                                                                        \
    { .struct_size = sizeof(snug_residency) }

/* For a plan that fits, and at most its context. With a cluster, this describes rank 0. */
SNUG_API snug_status snug_plan_residency(const snug_plan *plan, uint32_t tokens,
                                         snug_residency *residency, snug_error *error);

/* NULL past the last rank. */
SNUG_API const snug_rank_plan *snug_plan_rank(const snug_plan *plan, uint32_t rank);

/* On ranks but 0: works for rank 0 until it leaves, and returns its outcome with an empty message.
 * Of `options`, only the budgets, threads, kernels and devices count. If the model did not open,
 * pass NULL with the cause in `error`, for rank 0 to report. */
SNUG_API snug_status snug_cluster_follow(snug_cluster *cluster, const snug_model *model,
                                         const snug_plan_options *options, snug_error *error);

enum { SNUG_SPEED_DEPTHS = 4 };

typedef struct snug_speed {
    size_t struct_size;
    double tokens_per_second;       /* decoding at the start of the context */
    double memory_bytes_per_second; /* weights through the kernels */
    double disk_bytes_per_second;   /* 0 if nothing is read, at the start or at any of `depths` */
    bool disk_assumed;              /* the files are not here, so a typical SSD stands in */
    double tokens_per_second_at[SNUG_SPEED_DEPTHS]; /* decoding at each of `depths` */
    uint32_t
        depths[SNUG_SPEED_DEPTHS]; /* in: tokens that the sequence holds, at most the context */
    /* The KV cache spills to another file system than the model's, and is taken to be read as fast.
     */
    bool spill_disk_assumed;
} snug_speed;
#define SNUG_SPEED_INIT                                                                            \
    { .struct_size = sizeof(snug_speed) }

/* Times this machine's kernels, and its disk if the plan streams, for about a tenth of a second.
 * Fails for a plan that uses a device or a cluster. */
SNUG_API snug_status snug_plan_estimate(const snug_plan *plan, snug_speed *speed,
                                        snug_error *error);

/* ---- Sessions ---- */

SNUG_API snug_status snug_session_create(const snug_plan *plan, const snug_progress *progress,
                                         snug_session **session, snug_error *error);
SNUG_API void snug_session_free(snug_session *session);
/* The plan being carried out. If a device turned out short of memory and its layers were not
 * forced, this is a second, smaller plan that the session owns; its context may be shorter. */
SNUG_API const snug_plan *snug_session_plan(const snug_session *session);

typedef enum snug_session_state {
    SNUG_SESSION_USABLE,
    SNUG_SESSION_FAILED,   /* a disk or a device failed. Reload */
    SNUG_SESSION_CHANGED,  /* a file was touched, or has other weights in the same layout. Reload */
    SNUG_SESSION_REPLACED, /* a file holds another model, or a part of one. Open the model again */
    SNUG_SESSION_WRITING   /* a file has changed, and a program still has it open to write. Wait */
} snug_session_state;

typedef struct snug_session_health {
    size_t struct_size;
    snug_session_state state;
    double quiet_seconds; /* since a check last saw a file change; infinite if none has */
    snug_error cause;     /* unless it is usable */
    /* A file that was deleted, moved or renamed over, or NULL. The session keeps what it has open.
     */
    const char *moved_path;
} snug_session_health;
#define SNUG_SESSION_HEALTH_INIT                                                                   \
    { .struct_size = sizeof(snug_session_health) }

/* For a program that keeps a session for long: once a pass has failed, all later ones do. The first
 * call notes the files' layout, so make it right after snug_session_create. While the session is
 * usable, later ones cost a system call for each file. `health` may be NULL. */
SNUG_API snug_session_state snug_session_check(snug_session *session, snug_session_health *health);
/* Loads the weights and starts the devices again, under the same plan and with an empty cache. End
 * the jobs first, and let no other session of the model run meanwhile. After a failure, do not
 * step, score or time the session until a reload succeeds. A cluster cannot reload. */
SNUG_API snug_status snug_session_reload(snug_session *session, const snug_progress *progress,
                                         snug_error *error);

typedef struct snug_device_use {
    size_t struct_size;
    uint64_t allocated_bytes; /* its plan's, less the headroom */
    uint64_t graphs_built, graphs_run;
} snug_device_use;
#define SNUG_DEVICE_USE_INIT                                                                       \
    { .struct_size = sizeof(snug_device_use) }

/* Asks a device of the session's plan. Returns false past the last. */
SNUG_API bool snug_session_device(snug_session *session, uint32_t index, snug_device_use *use);
/* snug_peak_resident_bytes, plus the peak of the process that drives the session's devices. */
SNUG_API uint64_t snug_session_peak_bytes(snug_session *session);
/* The same of any rank, while no job runs; 0 if that is unknown. */
SNUG_API uint64_t snug_session_rank_peak_bytes(snug_session *session, uint32_t rank);

typedef struct snug_token {
    int32_t id;       /* -1 for a call that only releases text that was held back */
    const char *text; /* whole UTF-8 characters, maybe none; never part of a stop string */
    size_t text_length;
    const float *logits;    /* the raw logits behind `id`, `vocabulary` of them; NULL for id -1 */
    const snug_part *parts; /* with a turn: what this token adds to the answer */
    size_t part_count;
} snug_token;

typedef struct snug_logit_bias {
    int32_t token;
    float bias;
} snug_logit_bias;

typedef struct snug_generate_options {
    size_t struct_size;
    int64_t max_tokens; /* negative: until the text or the context ends */
    float temperature;  /* 0 is greedy */
    int32_t top_k;      /* 0 is off */
    float top_p, min_p;
    float repeat_penalty;
    int32_t repeat_window; /* recent tokens that the penalty sees; -1 is all */
    uint64_t seed;
    bool ignore_end_tokens; /* go on past end-of-text tokens */
    const char *const *stops;
    size_t stop_count;
    bool (*on_token)(void *user, const snug_token *token); /* return false to stop */
    void *user;
    snug_progress progress; /* of the prompt */

    /* Holds the answer to the turn's schema and tools, and splits it into parts. A token's `text`
     * is then the content alone, and so is what stop strings see. One generation at a time. */
    snug_turn *turn;
    float presence_penalty, frequency_penalty; /* OpenAI's, over the new tokens */
    const snug_logit_bias *biases;
    size_t bias_count;
    bool exact_reuse; /* has no effect: on the CPU, a cached prefix never changes a logit */
    /* Prefixes are reused only within one scope. Give each user their own: a hit in the cache tells
     * what an earlier prompt was. */
    uint64_t cache_scope;
    bool no_prefix_cache; /* reuse nothing, and leave nothing for later prompts */
    /* Tokens that the answer is expected to resemble, such as a file to edit. They are only
     * guesses.
     */
    const int32_t *prediction;
    size_t prediction_count;
} snug_generate_options;
#define SNUG_GENERATE_OPTIONS_INIT                                                                 \
    {                                                                                              \
        .struct_size = sizeof(snug_generate_options), .max_tokens = -1, .temperature = 0.8f,       \
        .top_k = 40, .top_p = 0.95f, .min_p = 0.05f, .repeat_penalty = 1.0f, .repeat_window = 64   \
    }

/* Overwrites the sampling settings that the checkpoint has values for, so call it before setting
 * your own. Returns the key of one whose value is out of range and was passed over, or NULL. */
SNUG_API const char *snug_model_sampling(const snug_model *model, snug_generate_options *options);

typedef enum snug_finish {
    SNUG_FINISH_END_TOKEN,
    SNUG_FINISH_STOP_STRING,
    SNUG_FINISH_MAX_TOKENS,
    SNUG_FINISH_CONTEXT_FULL,
    SNUG_FINISH_CANCELLED
} snug_finish;

typedef struct snug_result {
    size_t struct_size;
    snug_finish finish;
    uint32_t reused_tokens; /* of the prompt, found in the cache */
    uint32_t new_tokens;
    double prompt_seconds;
    double decode_seconds;    /* from the first new token to the last */
    uint64_t disk_read_bytes; /* weights streamed for this call */
    uint32_t drafted_tokens, accepted_tokens;
    bool spill_failed; /* it failed because the disk, usually a full one, failed its KV cache */
    /* The guesses that came from the options' `prediction`. */
    uint64_t accepted_prediction_tokens, rejected_prediction_tokens;
} snug_result;
#define SNUG_RESULT_INIT                                                                           \
    { .struct_size = sizeof(snug_result) }

/* Continues `prompt`, evaluating only what follows the prefix that the session has already seen.
 * `result` may be NULL. */
SNUG_API snug_status snug_generate(snug_session *session, const int32_t *prompt, size_t count,
                                   const snug_generate_options *options, snug_result *result,
                                   snug_error *error);

/* The bytes of one token, a special one's too. Returns how many it has, and writes what fits. */
SNUG_API size_t snug_token_spelling(const snug_model *model, int32_t id, char *bytes,
                                    size_t capacity);

/* ---- Jobs: generations that share a session's passes. These calls allocate only KV cache pages
 * and weights, within the plan. On the CPU, a job's logits depend on its own tokens alone. ---- */

typedef struct snug_job snug_job;

/* Takes a sequence. Whatever `max_tokens` is, a job gets pages as it goes and may wait for them, so
 * end done jobs before the next step. Without room now, this succeeds and `*job` is NULL. What
 * `options` points to must outlive the job. */
SNUG_API snug_status snug_job_start(snug_session *session, const int32_t *prompt, size_t count,
                                    const snug_generate_options *options, snug_job **job,
                                    snug_error *error);
/* One step of continuous batching: decodes a token for each job, or prefills a chunk of its prompt,
 * and calls its callbacks. Returns false if no job had anything to do. */
SNUG_API bool snug_session_step(snug_session *session);
SNUG_API bool snug_job_done(const snug_job *job);
/* Frees a job, cancelling it unless it is done, and returns how it went. Its tokens stay cached
 * for later prompts that start with them. `result` may be NULL. */
SNUG_API snug_status snug_job_end(snug_job *job, snug_result *result, snug_error *error);

typedef struct snug_session_use {
    size_t struct_size;
    uint32_t jobs;
    uint32_t reserved_tokens; /* the part of the plan's `cache_tokens` that jobs hold */
    uint32_t cached_tokens;   /* the part that the prefix cache keeps until a job needs it */
    uint64_t resident_bytes;  /* of the process, now */
    uint64_t disk_read_bytes;
    uint64_t expert_hits, expert_misses; /* of the expert cache, if there is one */
    uint64_t leased_bytes; /* the part of the budget that holds the weights, KV cache and scratch */

    /* The plan's parts as they are now. Scratch and overhead do not change, but for the loan. */
    uint64_t weight_bytes, stream_buffer_bytes, cache_bytes, loan_bytes;
    uint64_t streamed_bytes_per_token;
    uint64_t spilled_bytes; /* KV cache that is on the disk alone */
    uint64_t spill_written_bytes, spill_read_bytes;
    /* The plan's budget, which rises if none was given and the machine has more than at the start;
     * and what the machine leaves of it now. */
    uint64_t budget_bytes, allowed_bytes;
    uint32_t shrinks, regrowths; /* how often the session has followed the machine */
    uint32_t paused_jobs;        /* of `jobs`, those that wait for memory */
    uint64_t peak_bytes; /* the plan's, or more once the session has grown beyond its plan */
} snug_session_use;
#define SNUG_SESSION_USE_INIT                                                                      \
    { .struct_size = sizeof(snug_session_use) }

SNUG_API void snug_session_read_use(const snug_session *session, snug_session_use *use);

/* Sets how much of the budget the calling program holds beside its plan's `host_bytes`. Weights and
 * the KV cache give way, and return when the loan shrinks. SNUG_NO_FIT means that they cannot now,
 * and leaves the loan as it was. Do not call it from a job's callback. */
SNUG_API snug_status snug_session_borrow(snug_session *session, uint64_t bytes, snug_error *error);
/* A session follows the machine's free memory as it runs. While it has nothing to run, call this
 * about twice a second, so that it gives memory back and loads weights again meanwhile. */
SNUG_API void snug_session_tend(snug_session *session);

/* From an empty context, writes ln P(tokens[i] | tokens[0..i)) to log_probabilities[i - first] for
 * each i from `first`, which is at least 1. Needs a plan with `all_logits`. `progress` may be NULL.
 */
SNUG_API snug_status snug_score_with_progress(snug_session *session, const int32_t *tokens,
                                              size_t count, size_t first,
                                              const snug_progress *progress,
                                              double *log_probabilities, snug_error *error);

typedef struct snug_bench {
    size_t struct_size;
    uint32_t depth;         /* in: random tokens to evaluate first, untimed */
    uint32_t prompt_tokens; /* in: tokens to prefill after those */
    uint32_t new_tokens;    /* in: tokens to decode then, in all the plan's sequences at once */
    snug_progress progress; /* in */
    double prompt_seconds, decode_seconds; /* out */
} snug_bench;
#define SNUG_BENCH_INIT                                                                            \
    { .struct_size = sizeof(snug_bench) }

/* Times one run. The counts are for each sequence; a depth that is already cached is reused. */
SNUG_API snug_status snug_bench_run(snug_session *session, snug_bench *bench, snug_error *error);

/* The highest resident memory of this process so far. */
SNUG_API uint64_t snug_peak_resident_bytes(void);

#ifdef __cplusplus
}
#endif

#endif
