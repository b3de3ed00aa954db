/* The command line, parsed. One table of commands and one of flags drive both parsing and help. */
#ifndef SNUG_CLI_ARGS_OPTIONS_H
#define SNUG_CLI_ARGS_OPTIONS_H

#include "snug.h"

typedef struct Cli Cli;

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
    snug_status (*execute)(Cli *);
    const char *operands;
    const char *summary;
    const char *examples; /* each line ends in a newline */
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

/* Strings point into argv. A count of zero leaves the choice to the planner. */
typedef struct CliOptions {
    const CliCommand *command; /* NULL for the program's own help and version */
    const char *model;
    const char *prompt, *prompt_file, *token_list;
    bool escape, no_bos, no_parse_special;

    uint64_t memory_bytes;
    int64_t context, batch, micro_batch, threads, sequences;
    const char *cache_type_k, *cache_type_v, *kernels;

    const char *devices, *split_mode, *device_record;
    BudgetList device_budgets;
    SplitList device_split;
    int64_t host_expert_layers;
    bool all_experts_on_host;
    SizeList rank_budgets;
    SplitList rank_split;
    int64_t rank_timeout;
    bool rank_verify, no_rank_verify;
    int64_t device_layers; /* -1 leaves them to the planner */

    float sparse_threshold; /* NaN leaves it to the file */
    bool no_predictors;

    int64_t new_tokens, seed;
    int64_t top_k, repeat_window;                    /* INT64_MIN leaves them to the model */
    float temperature, top_p, min_p, repeat_penalty; /* NaN does likewise */
    StopList stops;
    bool ignore_eos;
    int64_t draft_tokens;
    const char *draft_model;

    const char *template_file, *chat_request;
    const char *system_prompt, *system_file, *reasoning;
    bool single_turn;
    const char *planned_command;

    const char *host, *alias, *api_key, *api_key_file, *allowed_origins, *allowed_hosts;
    int64_t port, cache_tokens, connections, timeout;
    int64_t queue; /* -1 leaves it to the server */
    uint64_t body_bytes;
    bool no_api_key, log_requests;

    int64_t chunks;
    int64_t bench_prompt, bench_decode, bench_depth, repetitions;

    const char *output_path, *output_type;
    int64_t predictor_rank, epochs;
    float recall, perplexity_change;

    const char *logits_path, *emitted;
    bool tensors, record, json, help, version;
    bool default_restated; /* by a flag of llama.cpp that asks for what Snug does anyway */
} CliOptions;

typedef struct CliFlag CliFlag;

/* Stores `text` in `field`. Returns NULL, or what the flag takes instead, to follow "takes". */
typedef const char *FlagParser(const CliFlag *flag, const char *text, void *field);

struct CliFlag {
    const char *spellings; /* separated by spaces */
    const char *value;     /* its name in the help; NULL for a switch */
    unsigned commands;
    FlagParser *parse;
    size_t offset;
    const char *help; /* NULL hides the flag */
    double low, high; /* of a number */
};

/* Both tables end in a row of zeros. */
extern const CliCommand cli_commands[];
extern const CliFlag cli_flags[];

FlagParser parse_switch, parse_text, parse_integer, parse_real, parse_size, parse_choice,
    parse_stop, parse_sizes, parse_budgets, parse_split, parse_layers;

CliOptions options_defaults(void);
/* Sets `json` even when it fails, so that the failure can be reported in that form. */
snug_status options_parse(int argc, char **argv, CliOptions *options, snug_error *error);

/* `command` is NULL for the list of commands. */
void help_print(const CliCommand *command);

#endif
