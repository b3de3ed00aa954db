/* The command line, parsed. One table of commands and one of flags drive both parsing and help. */
#ifndef SNUG_CLI_ARGS_OPTIONS_H
#define SNUG_CLI_ARGS_OPTIONS_H

#include "snug.h"

typedef struct cli cli;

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

typedef struct cli_command {
    const char *name;
    unsigned bit;
    snug_status (*execute)(cli *);
    const char *operands;
    const char *summary;
    const char *examples; /* each line ends in a newline */
} cli_command;

typedef struct stop_list {
    const char *items[OPTIONS_MAX_STOPS];
    size_t count;
} stop_list;

typedef struct budget_list {
    snug_device_budget items[OPTIONS_MAX_DEVICES];
    uint32_t count;
} budget_list;

typedef struct size_list {
    uint64_t items[OPTIONS_MAX_DEVICES];
    uint32_t count;
} size_list;

typedef struct split_list {
    float items[OPTIONS_MAX_DEVICES];
    uint32_t count;
} split_list;

/* Strings point into argv. A count of zero leaves the choice to the planner. */
typedef struct cli_options {
    const cli_command *command; /* NULL for the program's own help and version */
    const char *model;
    const char *prompt, *prompt_file, *token_list;
    bool escape, no_bos, no_parse_special;

    uint64_t memory_bytes;
    int64_t context, batch, micro_batch, threads, sequences;
    const char *cache_type_k, *cache_type_v, *kernels;

    const char *devices, *split_mode, *device_record;
    budget_list device_budgets;
    split_list device_split;
    int64_t host_expert_layers;
    bool all_experts_on_host;
    size_list rank_budgets;
    split_list rank_split;
    int64_t rank_timeout;
    bool rank_verify, no_rank_verify;
    int64_t device_layers; /* -1 leaves them to the planner */

    float sparse_threshold; /* NaN leaves it to the file */
    bool no_predictors;

    int64_t new_tokens, seed;
    int64_t top_k, repeat_window;                    /* INT64_MIN leaves them to the model */
    float temperature, top_p, min_p, repeat_penalty; /* NaN does likewise */
    stop_list stops;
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
} cli_options;

typedef struct cli_flag cli_flag;

/* Stores `text` in `field`. Returns NULL, or what the flag takes instead, to follow "takes". */
typedef const char *flag_parser(const cli_flag *flag, const char *text, void *field);

struct cli_flag {
    const char *spellings; /* separated by spaces */
    const char *value;     /* its name in the help; NULL for a switch */
    unsigned commands;
    flag_parser *parse;
    size_t offset;
    const char *help; /* NULL hides the flag */
    double low, high; /* of a number */
};

/* Both tables end in a row of zeros. */
extern const cli_command cli_commands[];
extern const cli_flag cli_flags[];

flag_parser parse_switch, parse_text, parse_integer, parse_real, parse_size, parse_choice,
    parse_stop, parse_sizes, parse_budgets, parse_split, parse_layers;

cli_options options_defaults(void);
/* Sets `json` even when it fails, so that the failure can be reported in that form. */
snug_status options_parse(int argc, char **argv, cli_options *options, snug_error *error);

/* `command` is NULL for the list of commands. */
void help_print(const cli_command *command);

#endif
