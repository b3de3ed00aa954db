/* The parsed command line, as the commands read it. */
#ifndef SNUG_CLI_ARGS_OPTIONS_H
#define SNUG_CLI_ARGS_OPTIONS_H

#include "os/file.h"
#include "snug.h"

typedef struct Cli Cli;

/* Each command has a bit, and each flag has the set of commands that take it. */
enum {
    FOR_RUN = 1 << 0,
    FOR_PLAN = 1 << 1,
    FOR_INSPECT = 1 << 2,
    FOR_DEVICES = 1 << 3,
    FOR_TOKENIZE = 1 << 4,
    FOR_PERPLEXITY = 1 << 5,
    FOR_PULL = 1 << 6,
    FOR_BENCH = 1 << 7,
    FOR_CONVERT = 1 << 8,
    FOR_CHAT = 1 << 9,
    FOR_SERVE = 1 << 10,
    FOR_SPARSIFY = 1 << 11,
    FOR_ALL = 0xffff
};

enum { OPTIONS_MAX_STOPS = 64, OPTIONS_MAX_DEVICES = 32, OPTIONS_MAX_REPETITIONS = 1000 };

typedef struct CliCommand {
    const char *name;
    unsigned bit;
    snug_status (*execute)(Cli *cli, snug_error *error);
    const char *operands; /* as the usage line names them; empty if the command takes no model */
    const char *summary;
    const char *examples; /* shell commands, each ending in a newline */
} CliCommand;

typedef struct StopList {
    const char *items[OPTIONS_MAX_STOPS];
    size_t count;
} StopList;

typedef struct BudgetList {
    snug_device_budget items[OPTIONS_MAX_DEVICES];
    uint32_t count;
} BudgetList;

typedef struct SizeList {
    uint64_t items[OPTIONS_MAX_DEVICES];
    uint32_t count;
} SizeList;

typedef struct SplitList {
    float items[OPTIONS_MAX_DEVICES];
    uint32_t count;
} SplitList;

/* The values of the flags and operands. Strings point into argv. */
typedef struct CliOptions {
    const CliCommand *command; /* NULL for the program's own help and version */
    const char *model;
    const char *prompt, *prompt_file, *token_list;
    bool escape, no_bos, no_parse_special;

    uint64_t memory_bytes;
    int64_t threads;
    snug_plan_options plan; /* the flags that are parsed straight into the planner's options */
    uint32_t micro_batch;
    char spill[OS_PATH_BYTES], prompt_cache[OS_PATH_BYTES]; /* empty without the flag */

    const char *split_mode;
    BudgetList device_budgets;
    SplitList device_split;
    bool all_experts_on_host;
    SizeList rank_budgets;
    SplitList rank_split;
    uint32_t rank_timeout;
    bool rank_verify, no_rank_verify;
    int64_t device_layers; /* -1 lets the planner place the layers */

    float sparse_threshold; /* NaN selects the model file's own threshold */
    bool no_predictors;

    int64_t new_tokens, seed;
    int64_t top_k, repeat_window;                    /* INT64_MIN selects the model's default */
    float temperature, top_p, min_p, repeat_penalty; /* NaN selects the model's default */
    StopList stops;
    bool ignore_eos;
    int64_t draft_tokens;
    const char *draft_model;

    const char *template_file, *chat_request;
    const char *system_prompt, *system_file, *reasoning;
    bool single_turn;
    const char *planned_command;

    const char *host, *alias, *api_key, *api_key_file, *allowed_origins, *allowed_hosts;
    uint32_t port, cache_tokens, connections, timeout;
    int64_t queue; /* -1 lets the server choose the length of its queue */
    uint64_t body_bytes;
    bool no_api_key, log_requests;

    int64_t chunks;
    uint32_t bench_prompt, bench_decode, bench_depth, repetitions;

    const char *output_path, *output_type;
    snug_sparsify_options sparsify;

    const char *logits_path, *emit;
    bool tensors, record, json, help, version;
    bool default_restated; /* set by llama.cpp flags that ask for what Snug does anyway */
} CliOptions;

static inline bool options_have_prompt(const CliOptions *options) {
    return options->prompt || options->prompt_file || options->token_list;
}

/* The value of -t as the library takes it, where 0 means all usable cores. */
static inline uint32_t options_threads(const CliOptions *options) {
    return options->threads > 0 ? (uint32_t)options->threads : 0;
}

#endif
