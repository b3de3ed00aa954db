/* From a model's name to a session: the steps that several commands take. */
#include <math.h>
#include <stdio.h>
#include <string.h>
#include <strings.h>
#include <time.h>
#include <unistd.h>

#include "cli/cli.h"
#include "cli/cluster.h"
#include "cli/prompt.h"
#include "cli/terminal/figure.h"

static snug_status open_model(Cli *cli, const char *name, ModelUse use, snug_model **model) {
    snug_model_options options = SNUG_MODEL_OPTIONS_INIT;
    options.headers_only = use == USE_HEADERS;
    options.tokenizer_only = use == USE_TOKENIZER;
    /* `plan` has to open the model to say how far short a tiny --mem falls. */
    options.memory_bytes = use == USE_WEIGHTS ? cli->options.memory_bytes : 0;
    options.progress = progress_hook(&cli->bar);
    if (model == &cli->model) {
        const float *threshold = &cli->options.sparse_threshold;
        options.sparse_threshold = isnan(*threshold) ? NULL : threshold;
        options.no_predictors = cli->options.no_predictors;
    }
    snug_status status = snug_model_open(name, &options, model, &cli->error);
    progress_clear(&cli->bar);
    if (status == SNUG_NO_FIT && options.memory_bytes != 0) {
        snug_error cause = cli->error;
        cli_set_error(&cli->error, status, "%s. 'snug plan' says what would work", cause.message);
    }
    return status;
}

snug_status cli_open_model(Cli *cli, ModelUse use) {
    return open_model(cli, cli->options.model, use, &cli->model);
}

snug_status cli_open_draft_model(Cli *cli, ModelUse use) {
    const char *name = cli->options.draft_model;
    return name ? open_model(cli, name, use, &cli->draft_model) : SNUG_OK;
}

snug_status cli_open_chat(Cli *cli) {
    snug_chat_options options = SNUG_CHAT_OPTIONS_INIT;
    options.template_file = cli->options.template_file;
    return snug_chat_open(cli->model, &options, &cli->chat, &cli->error);
}

/* 32 bits, which every reader of JSON keeps exact. */
static uint32_t random_seed(void) {
    uint32_t seed;
    return getentropy(&seed, sizeof seed) == 0 ? seed : (uint32_t)time(NULL) ^ (uint32_t)getpid();
}

static float real_or(float flag, float otherwise) {
    return isnan(flag) ? otherwise : flag;
}

static int32_t integer_or(int64_t flag, int32_t otherwise) {
    return flag == INT64_MIN ? otherwise : (int32_t)flag;
}

snug_generate_options cli_generate_options(const Cli *cli) {
    const CliOptions *flags = &cli->options;
    snug_generate_options options = SNUG_GENERATE_OPTIONS_INIT;
    snug_model_sampling(cli->model, &options);
    options.max_tokens = flags->new_tokens;
    options.temperature = real_or(flags->temperature, options.temperature);
    options.top_k = integer_or(flags->top_k, options.top_k);
    options.top_p = real_or(flags->top_p, options.top_p);
    options.min_p = real_or(flags->min_p, options.min_p);
    options.repeat_penalty = real_or(flags->repeat_penalty, options.repeat_penalty);
    options.repeat_window = integer_or(flags->repeat_window, options.repeat_window);
    options.seed = flags->seed >= 0 ? (uint64_t)flags->seed : random_seed();
    options.ignore_end_tokens = flags->ignore_eos;
    options.stops = flags->stops.items;
    options.stop_count = flags->stops.count;
    return options;
}

snug_plan_options cli_plan_options(const Cli *cli) {
    const CliOptions *flags = &cli->options;
    snug_plan_options options = SNUG_PLAN_OPTIONS_INIT;
    options.memory_bytes = flags->memory_bytes;
    options.context = (uint32_t)flags->context;
    options.batch = (uint32_t)flags->batch;
    options.threads = flags->threads > 0 ? (uint32_t)flags->threads : 0;
    options.sequences = (uint32_t)flags->sequences;
    options.cache_type_k = flags->cache_type_k;
    options.cache_type_v = flags->cache_type_v;
    options.kernels = flags->kernels;
    options.draft_tokens = (uint32_t)flags->draft_tokens;
    options.draft_model = cli->draft_model;
    bool cpu_only =
        flags->device_layers == 0 || (flags->devices && strcasecmp(flags->devices, "cpu") == 0);
    options.devices = cpu_only ? "none" : flags->devices;
    options.device_budgets = flags->device_budgets.items;
    options.device_budget_count = flags->device_budgets.count;
    options.device_split = flags->device_split.items;
    options.device_split_count = flags->device_split.count;
    options.device_layers = flags->device_layers > 0 ? (uint32_t)flags->device_layers : 0;
    options.host_expert_layers =
        flags->all_experts_on_host ? UINT32_MAX : (uint32_t)flags->host_expert_layers;
    options.single_device = flags->split_mode && strcasecmp(flags->split_mode, "none") == 0;
    options.device_record = flags->device_record;
    options.cluster = cli->cluster;
    options.rank_budgets = flags->rank_budgets.items;
    options.rank_count = flags->rank_budgets.count;
    options.rank_split = flags->rank_split.count > 0 ? flags->rank_split.items : NULL;
    options.rank_split_count = flags->rank_split.count;
    return options;
}

snug_status cli_plan_generation(Cli *cli, ModelUse use) {
    if (use == USE_WEIGHTS || prompt_is_given(&cli->options)) {
        TRY(prompt_load(cli, use, 0));
        if (cli->token_count == 0) {
            return CLI_FAIL(&cli->error, SNUG_BAD_USAGE,
                            "the prompt is empty; give one with -p TEXT, with -f FILE or on "
                            "standard input");
        }
    } else {
        TRY(cli_open_model(cli, use));
    }
    TRY(cli_open_draft_model(cli, use));
    /* No host_bytes: what is left of the prompt, and the new ids, are 8 bytes a context token,
     * which every plan allows its caller. */
    snug_plan_options options = cli_plan_options(cli);
    options.prompt_tokens = (uint32_t)cli->token_count;
    options.new_tokens = cli->options.new_tokens > 0 ? (uint32_t)cli->options.new_tokens : 0;
    return snug_plan_create(cli->model, &options, &cli->plan, &cli->error);
}

snug_status cli_require_fit(Cli *cli) {
    const snug_plan_info *plan = snug_plan_describe(cli->plan);
    return plan->fits ? SNUG_OK : CLI_FAIL(&cli->error, SNUG_NO_FIT, "%s", plan->refusal);
}

const snug_plan *cli_plan(const Cli *cli) {
    return cli->session ? snug_session_plan(cli->session) : cli->plan;
}

static void list_devices(const snug_plan *plan, char *text, size_t capacity) {
    const snug_device_plan *device;
    for (uint32_t i = 0; (device = snug_plan_device(plan, i)); i++) {
        size_t used = strlen(text);
        if (device->planned_bytes > 0) {
            snprintf(text + used, capacity - used, "; %s: %u layer%s%s in %s of %s", device->name,
                     device->layers, device->layers == 1 ? "" : "s",
                     device->has_output ? " and the output" : "",
                     figure_bytes(device->planned_bytes).text,
                     figure_bytes(device->budget_bytes).text);
        }
        used = strlen(text);
        if (device->neurons > 0) {
            snprintf(text + used, capacity - used, ", with %llu hot neurons",
                     (unsigned long long)device->neurons);
        }
    }
}

static void announce(Cli *cli) {
    const snug_plan_info *plan = snug_plan_describe(cli_plan(cli));
    char devices[1600] = "";
    list_devices(cli_plan(cli), devices, sizeof devices);
    if (plan->device_note) {
        cli_note(cli, "%s", plan->device_note);
    }
    if (plan->neuron_note) {
        cli_note(cli, "%s", plan->neuron_note);
    }
    char streaming[128] = "";
    if (plan->streamed_bytes_per_token > 0) {
        snug_speed speed = SNUG_SPEED_INIT;
        bool timed = snug_plan_estimate(cli_plan(cli), &speed, NULL) == SNUG_OK;
        snprintf(streaming, sizeof streaming, "; reads %s a token from disk%s%s",
                 figure_bytes(plan->streamed_bytes_per_token).text, timed ? ", expect " : "",
                 timed ? figure_speed(speed.tokens_per_second).text : "");
    }
    cli_note(cli, "plan: %s of %s (%s), context %u, batch %u, %u thread%s, %s%s%s",
             figure_bytes(plan->peak_bytes).text, figure_bytes(plan->budget_bytes).text,
             plan->budget_bound_by, plan->context, plan->batch, plan->threads,
             plan->threads == 1 ? "" : "s", plan->kernels, streaming, devices);
    cluster_announce(cli);
}

snug_status cli_start_session(Cli *cli) {
    const snug_plan_info *plan = snug_plan_describe(cli->plan);
    if (cli->report && !plan->fits) {
        cli_report_plan(cli);
    }
    TRY(cli_require_fit(cli));
    if (plan->fits_this_machine) {
        announce(cli);
    }
    uint32_t trained = snug_model_describe(cli->model)->trained_context;
    if (plan->context > trained) {
        cli_note(cli,
                 "warning: the model was trained on %u tokens, and may write nonsense beyond them",
                 trained);
    }
    const char *unusable =
        snug_model_sampling(cli->model, &(snug_generate_options)SNUG_GENERATE_OPTIONS_INIT);
    if (unusable) {
        cli_note(cli, "the checkpoint's %s is out of range, and counts as absent", unusable);
    }
    snug_progress progress = progress_hook(&cli->bar);
    TRY(snug_session_create(cli->plan, &progress, &cli->session, &cli->error));
    if (cli_plan(cli) != cli->plan) {
        announce(cli);
    }
    return SNUG_OK;
}
