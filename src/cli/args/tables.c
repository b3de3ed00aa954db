/* The tables of the program's commands and flags, and the flags' default values. */
#include "cli/args/args.h"
#include "cli/commands/commands.h"
#include "server/sizing.h"

#include <math.h>

const CliCommand cli_commands[] = {
    {"run", FOR_RUN, command_run, "MODEL", "Continue a prompt",
     "snug run openai-community/gpt2 -p \"Once upon a time\" -n 64\n"
     "snug run model.gguf --mem 2G --temp 0 < prompt.txt\n"},
    {"chat", FOR_CHAT, command_chat, "MODEL", "Talk to a model in the terminal",
     "snug chat HuggingFaceTB/SmolLM2-135M-Instruct\n"
     "snug chat model.gguf --mem 4G -sys \"Answer in French.\"\n"},
    {"serve", FOR_SERVE, command_serve, "MODEL", "Offer an OpenAI-compatible API and a web page",
     "snug serve HuggingFaceTB/SmolLM2-135M-Instruct\n"
     "snug serve model.gguf --mem 4G --host 0.0.0.0 --api-key-file keys.txt\n"},
    {"plan", FOR_PLAN, command_plan, "MODEL", "Show where every byte would go, without loading",
     "snug plan model.gguf\n"
     "snug plan model.gguf --for serve -np 4\n"
     "snug plan org/repo:Q4_K_M --mem 64G\n"},
    {"inspect", FOR_INSPECT, command_inspect, "MODEL", "Describe a checkpoint",
     "snug inspect model.gguf --tensors\n"},
    {"devices", FOR_DEVICES, command_devices, "", "Describe this machine's memory and devices",
     "snug devices --json\n"
     "snug devices --record > server.json\n"},
    {"tokenize", FOR_TOKENIZE, command_tokenize, "MODEL", "Turn text into token ids, or back",
     "snug tokenize model.gguf -p \"Hello world\"\n"
     "snug tokenize model.gguf --chat request.json --json\n"
     "snug tokenize model.gguf --tokens 15496,995\n"},
    {"perplexity", FOR_PERPLEXITY, command_perplexity, "MODEL",
     "Measure quality on a text, as llama-perplexity does",
     "snug perplexity model.gguf -f wiki.test.raw --chunks 20\n"},
    {"bench", FOR_BENCH, command_bench, "MODEL", "Measure speed, as llama-bench does",
     "snug bench model.gguf\n"
     "snug bench model.gguf -p 0 -n 32 -d 4096\n"},
    {"pull", FOR_PULL, command_pull, "MODEL", "Download a model from Hugging Face",
     "snug pull HuggingFaceTB/SmolLM2-135M-Instruct\n"},
    {"convert", FOR_CONVERT, command_convert, "MODEL OUTPUT", "Write a checkpoint as a GGUF file",
     "snug convert org/repo model.gguf --type Q4_K_M\n"
     "snug convert llama-30b-4bit.pt -o llama-30b.gguf --type Q8_0 --mem 512M\n"},
    {"sparsify", FOR_SPARSIFY, command_sparsify, "MODEL [OUTPUT]",
     "Fit neuron predictors to a ReLU model, and write a PowerInfer file",
     "snug sparsify facebook/opt-1.3b -f notes.txt\n"
     "snug sparsify relu-llama/ -f notes.txt -o new.powerinfer.gguf --type Q4_0 --mem 2G\n"},
    {0},
};

/* Sets of commands that take the same flags. `snug plan` takes all flags of run, chat and serve. */
enum {
    GENERATING = FOR_RUN | FOR_PLAN,
    PROMPTED = GENERATING | FOR_TOKENIZE | FOR_PERPLEXITY | FOR_SPARSIFY,
    SERVING = FOR_SERVE | FOR_PLAN,
    CHATTING = FOR_CHAT | FOR_PLAN,
    SAMPLED = GENERATING | FOR_CHAT | FOR_SERVE,
    DRAFTING = SAMPLED | FOR_BENCH,
    PLANNED = SAMPLED | FOR_PERPLEXITY | FOR_BENCH,
    MAX_TOKENS = INT32_MAX
};

#define FIELD(name) offsetof(CliOptions, name)
#define SWITCH(spellings, commands, field, help)                                                   \
    { spellings, NULL, commands, flag_parse_switch, FIELD(field), help, 0, 0 }
#define VALUE(spellings, value, commands, kind, field, help)                                       \
    { spellings, value, commands, flag_parse_##kind, FIELD(field), help, 0, 0 }
#define INTEGER(spellings, commands, field, low, high, help)                                       \
    { spellings, "N", commands, flag_parse_integer, FIELD(field), help, low, high }
#define COUNT(spellings, commands, field, low, high, help)                                         \
    { spellings, "N", commands, flag_parse_count, FIELD(field), help, low, high }
#define REAL(spellings, commands, field, low, high, help)                                          \
    { spellings, "X", commands, flag_parse_real, FIELD(field), help, low, high }

const CliFlag cli_flags[] = {
    VALUE("-m -hf --model --hf-repo", "MODEL", FOR_ALL & ~FOR_DEVICES, text, model,
          "A file, a checkpoint folder, org/repo or org/repo:Q4_K_M"),

    VALUE("-p --prompt", "TEXT", PROMPTED, text, prompt, "The text"),
    VALUE("-f --file", "FILE", PROMPTED, text, prompt_file,
          "Read the text from a file; - is standard input"),
    VALUE("--tokens", "1,2,3", PROMPTED, text, token_list,
          "Token ids instead of text; - reads them from standard input"),
    SWITCH("-e --escape", PROMPTED, escape, "Read \\n, \\r, \\t and \\\\ in -p and --stop"),
    SWITCH("--no-bos", PROMPTED, no_bos, "Add no token around the text"),
    SWITCH("--no-parse-special", PROMPTED & ~(FOR_PERPLEXITY | FOR_SPARSIFY), no_parse_special,
           "Treat spellings of special tokens as plain text"),

    INTEGER("-n --predict --n-predict", SAMPLED, new_tokens, -2, MAX_TOKENS,
            "New tokens (default -1: until the text or the context ends)"),
    REAL("--temp --temperature", SAMPLED, temperature, 0, 1e6,
         "0 is greedy (default: the model's, or 0.8)"),
    INTEGER("--top-k", SAMPLED, top_k, 0, MAX_TOKENS,
            "Keep the N likeliest tokens; 0 is off (default: the model's, or 40)"),
    REAL("--top-p", SAMPLED, top_p, 0, 1,
         "Keep this much of the probability (default: the model's, or 0.95)"),
    REAL("--min-p", SAMPLED, min_p, 0, 1,
         "Drop tokens below X times the best (default: the model's, or 0.05)"),
    REAL("--repeat-penalty", SAMPLED, repeat_penalty, 1e-3, 1e6,
         "Penalise recent tokens; 1 is off (default: the model's, or 1)"),
    INTEGER("--repeat-last-n", SAMPLED, repeat_window, -1, MAX_TOKENS,
            "Tokens that count as recent; -1 is all (default: the model's, or 64)"),
    INTEGER("-s --seed", SAMPLED, seed, -1, (double)INT64_MAX, "Seed (default -1: random)"),
    VALUE("-r --stop --reverse-prompt", "TEXT", GENERATING | CHATTING, stop, stops,
          "Stop before this text; may be repeated"),
    SWITCH("--ignore-eos", GENERATING | SERVING, ignore_eos, "Go on past end-of-text tokens"),
    INTEGER("--draft --draft-max", DRAFTING, draft_tokens, 0, 127,
            "Check up to N guessed tokens a pass; 0 is off (default: what pays)"),
    COUNT("--draft-min", DRAFTING, plan.least_draft_tokens, 0, 127,
          "Check at least N guesses, even where that is slower"),
    VALUE("--drafter", "auto|none|suffix|copy|head|model", DRAFTING, choice, plan.drafter,
          "Where guesses come from (default auto)"),
    VALUE("-md --model-draft", "MODEL", DRAFTING, text, draft_model,
          "Guess with this small model of the same family, or this drafting head"),
    VALUE("--logits", "FILE", GENERATING, text, logits_path,
          "Write each new token's raw logits as little-endian f32"),
    SWITCH("-no-cnv --no-conversation --no-display-prompt --no-warmup", GENERATING,
           default_restated, NULL),

    VALUE("--for", "run|chat|serve", FOR_PLAN, choice, planned_command,
          "The command whose plan to show (default run)"),

    VALUE("-p --prompt", "TEXT", FOR_CHAT, text, prompt, "The first message"),
    VALUE("-f --file", "FILE", FOR_CHAT, text, prompt_file,
          "Read the first message from a file; - is standard input"),
    SWITCH("-st --single-turn", CHATTING, single_turn, "End after one answer"),
    VALUE("-sys --system-prompt", "TEXT", CHATTING, text, system_prompt, "The system prompt"),
    VALUE("-sysf --system-prompt-file", "FILE", CHATTING, text, system_file,
          "Read the system prompt from a file"),
    VALUE("-rea --reasoning", "on|off|auto", CHATTING, text, reasoning,
          "Whether the model thinks first (default auto: as its template has it)"),
    SWITCH("--jinja -cnv --conversation", CHATTING, default_restated, NULL),

    VALUE("--chat", "FILE", FOR_TOKENIZE, text, chat_request,
          "Render the OpenAI chat request in this file; - is standard input"),
    VALUE("--chat-template-file", "FILE", CHATTING | SERVING | FOR_TOKENIZE, text, template_file,
          "A Jinja chat template to use instead of the model's"),

    VALUE("--host", "ADDRESS", SERVING, text, host, "Listen here (default 127.0.0.1)"),
    COUNT("--port", SERVING, port, 0, 65535, "Port; 0 takes a free one (default 8080)"),
    VALUE("-a --alias", "NAME", SERVING, text, alias,
          "The model's name; requests for any other are refused"),
    VALUE("--api-key", "KEY[,KEY]", SERVING, text, api_key,
          "Accepted keys (default: $SNUG_API_KEY, or beyond loopback a new one)"),
    VALUE("--api-key-file", "FILE", SERVING, text, api_key_file,
          "Require one of the keys in a file, one a line"),
    SWITCH("--no-api-key", SERVING, no_api_key, "Serve anyone who can reach --host, with no key"),
    VALUE("--cors-origins", "A,B", SERVING, text, allowed_origins,
          "Web origins that may call the API, or * (default: none)"),
    VALUE("--allowed-hosts", "A,B", SERVING, text, allowed_hosts,
          "Names besides localhost that the server answers to, or *"),
    SWITCH("--log-requests", SERVING, log_requests, "Print a line for each answer and each error"),
    COUNT("--cache-tokens", SERVING, cache_tokens, 0, MAX_TOKENS,
          "The most tokens of KV cache in memory (default 0: what fits)"),
    INTEGER("--queue", SERVING, queue, 0, 512,
            "Requests that may wait (default 64, or 32 if memory is short)"),
    COUNT("--max-connections", SERVING, connections, 1, MAX_CONNECTIONS,
          "Open connections (default: enough for the queue)"),
    VALUE("--max-body", "SIZE", SERVING, size, body_bytes,
          "Largest request (default: grows with the context)"),
    COUNT("-to --timeout", SERVING, timeout, 1, 86400,
          "Seconds that a client may idle or stall (default 60)"),
    SWITCH("--jinja -cb --cont-batching --metrics", SERVING, default_restated, NULL),

    COUNT("-c --ctx-size", FOR_PERPLEXITY, plan.context, 4, MAX_TOKENS,
          "Tokens in a chunk (default 512)"),
    INTEGER("--chunks", FOR_PERPLEXITY, chunks, -1, MAX_TOKENS,
            "Score at most N chunks (default -1: all)"),

    COUNT("-p --n-prompt", FOR_BENCH, bench_prompt, 0, 1 << 24,
          "Prompt tokens to time; 0 skips the test (default 512)"),
    COUNT("-n --n-gen", FOR_BENCH, bench_decode, 0, 1 << 24,
          "New tokens to time; 0 skips the test (default 128)"),
    COUNT("-d --n-depth", FOR_BENCH, bench_depth, 0, 1 << 24,
          "Tokens already in the context (default 0)"),
    COUNT("-r --repetitions", FOR_BENCH, repetitions, 1, OPTIONS_MAX_REPETITIONS,
          "Runs of each test (default 3)"),

    VALUE("-o --outfile", "FILE", FOR_CONVERT, text, output_path,
          "OUTPUT, which must not exist yet"),
    VALUE("--type --outtype", "TYPE", FOR_CONVERT, text, output_type,
          "F16, BF16, F32, Q8_0, Q4_0 or Q4_K_M (default: F16 or BF16)"),

    VALUE("-o --outfile", "FILE", FOR_SPARSIFY, text, output_path,
          "OUTPUT, which must not exist yet (default: NAME.powerinfer.gguf)"),
    VALUE("--type --outtype", "TYPE", FOR_SPARSIFY, text, output_type,
          "F16 or Q4_0 (default: the closer to the model's own)"),
    REAL("--recall", FOR_SPARSIFY, sparsify.recall, 0.5, 1,
         "Predict this share of the neurons that fire (default 0.95)"),
    REAL("--max-perplexity-change", FOR_SPARSIFY, sparsify.perplexity_change, 1e-4, 1000,
         "Predict more if perplexity rises by this share (default 0.02)"),
    INTEGER("--chunks", FOR_SPARSIFY, chunks, 8, 1 << 20,
            "Use at most N chunks of 512 tokens (default 128)"),
    COUNT("--predictor-rank", FOR_SPARSIFY, sparsify.rank, 0, 1 << 20,
          "A multiple of 32 (default 0: an eighth of the FFN's weights)"),
    COUNT("--epochs", FOR_SPARSIFY, sparsify.epochs, 0, 1000,
          "Rounds of training after the low-rank fit (default 2)"),

    VALUE("--mem", "SIZE", PLANNED | FOR_CONVERT | FOR_SPARSIFY, size, memory_bytes,
          "Ceiling on peak memory: 8G, 512M, 75% (default: what is free)"),
    COUNT("-c --ctx-size", SAMPLED | FOR_BENCH, plan.context, 0, MAX_TOKENS,
          "Context in tokens (default 0: all that the model was trained on)"),
    COUNT("-b --batch-size", PLANNED, plan.batch, 1, MAX_TOKENS, "Prompt tokens evaluated at once"),
    COUNT("-ub --ubatch-size", PLANNED, micro_batch, 1, MAX_TOKENS, NULL),
    INTEGER("-t --threads", PLANNED | FOR_CONVERT | FOR_SPARSIFY, threads, -1, 1024,
            "Threads (default -1: the usable cores)"),
    COUNT("-np --parallel", SERVING | FOR_BENCH, plan.sequences, 1, 1024,
          "Sequences at once (default 1; to serve, 8 if memory allows)"),
    VALUE("-ctk --cache-type-k", "f16|q8_0|q4_0", PLANNED, choice, plan.cache_type_k,
          "Type of the key cache (default f16)"),
    VALUE("-ctv --cache-type-v", "f16|q8_0|q4_0", PLANNED, choice, plan.cache_type_v,
          "Type of the value cache (default f16)"),
    VALUE("--spill", "DIR|none", PLANNED, folder, spill,
          "Disk for KV cache that memory cannot hold (default ~/.cache/snug)"),
    VALUE("--prompt-cache", "DIR", SAMPLED, folder, prompt_cache,
          "Keep evaluated prompts here for later runs (default: off)"),
    VALUE("--prompt-cache-size", "SIZE", SAMPLED, disk_size, plan.prompt_cache_bytes,
          "The most that --prompt-cache may hold (default 8G)"),
    VALUE("--kernels", "NAME", PLANNED, text, plan.kernels,
          "A set such as scalar, avx2, avx512 or neon (default: the best here)"),
    REAL("--sparse-threshold", PLANNED, sparse_threshold, -1e30, 1e30,
         "Skip neurons that a PowerInfer file scores below X (default: its own)"),
    SWITCH("--no-predictors", PLANNED, no_predictors,
           "Run a PowerInfer file as the exact ReLU model"),
    VALUE("-dev --device", "A,B", PLANNED, text, plan.devices,
          "Names from 'snug devices', or none (default: the real accelerators)"),
    VALUE("--vram-budget", "SIZE[,SIZE]", PLANNED, budgets, device_budgets,
          "Ceiling on each device: 12, 7500M, 80% (default: what is free)"),
    VALUE("-ngl --gpu-layers --n-gpu-layers", "N|all|auto", PLANNED, layers, device_layers,
          "Layers that must be on devices (default auto: as many as fit)"),
    SWITCH("-cmoe --cpu-moe", PLANNED, all_experts_on_host, "Keep all experts off the devices"),
    COUNT("-ncmoe --n-cpu-moe", PLANNED, plan.host_expert_layers, 0, MAX_TOKENS,
          "Keep the experts of the first N layers off the devices"),
    VALUE("-sm --split-mode", "none|layer", PLANNED, choice, split_mode,
          "Use one device, or share the layers out (default layer)"),
    VALUE("-ts --tensor-split", "3,1", PLANNED, split, device_split,
          "Each device's proportion of the layers (default: by budget)"),
    VALUE("--ranks", "SIZE,SIZE", FOR_PLAN, sizes, rank_budgets,
          "Plan for a cluster whose ranks have these budgets"),
    VALUE("--rank-split", "3,1", PLANNED, split, rank_split,
          "Under mpirun: each rank's speed (default: its threads)"),
    COUNT("--rank-timeout", PLANNED, rank_timeout, 1, 86400,
          "Under mpirun: seconds until a silent rank is lost (default 20)"),
    SWITCH("--rank-verify", PLANNED, rank_verify,
           "Under mpirun: compare every weight of the ranks' files, for plan too"),
    SWITCH("--no-rank-verify", PLANNED, no_rank_verify,
           "Under mpirun: compare only samples, which starts sooner"),
    VALUE("--device-record", "FILE", FOR_PLAN, text, plan.device_record,
          "Plan for the devices in this output of 'snug devices --record'"),

    SWITCH("--record", FOR_DEVICES, record, "Print the devices' answers, for plan --device-record"),
    SWITCH("--tensors", FOR_INSPECT, tensors, "List every tensor"),
    SWITCH("--json", FOR_ALL, json, "Print one JSON object and nothing else"),
    SWITCH("-h --help", FOR_ALL, help, "Show this help"),
    VALUE("--emit", "man|bash|zsh|fish", FOR_ALL, choice, emit, NULL),
    SWITCH("--version", FOR_ALL, version, NULL),
    {0},
};

CliOptions options_defaults(void) {
    const snug_generate_options sampling = SNUG_GENERATE_OPTIONS_INIT;
    return (CliOptions){
        .new_tokens = sampling.max_tokens,
        .temperature = NAN,
        .top_k = INT64_MIN,
        .top_p = NAN,
        .min_p = NAN,
        .repeat_penalty = NAN,
        .repeat_window = INT64_MIN,
        .seed = -1,
        .draft_tokens = -1,
        .device_layers = -1,
        .sparse_threshold = NAN,
        .host = "127.0.0.1",
        .port = 8080,
        .queue = -1,
        .timeout = 60,
        .chunks = -1,
        .bench_prompt = 512,
        .bench_decode = 128,
        .repetitions = 3,
        .plan = SNUG_PLAN_OPTIONS_INIT,
        .sparsify = SNUG_SPARSIFY_OPTIONS_INIT,
    };
}
