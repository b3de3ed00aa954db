#include "cli/setup/setup.h"

#include "cli/output/report.h"
#include "cli/terminal/notice.h"
#include "os/host.h"

#include <math.h>
#include <string.h>
#include <time.h>

static snug_status open_model(Cli *cli, const char *name, snug_model **model, snug_error *error) {
    snug_model_options options = SNUG_MODEL_OPTIONS_INIT;
    const unsigned command = cli->options.command->bit;
    options.headers_only = command == FOR_PLAN || command == FOR_INSPECT;
    options.tokenizer_only = command == FOR_TOKENIZE;
    /* `snug plan` opens the model with no memory limit, so it can say how far --mem falls short. */
    options.memory_bytes = cli_only_plans(cli) ? 0 : cli->options.memory_bytes;
    options.progress = cli->progress;
    options.as_draft = model != &cli->model;
    if (model == &cli->model) {
        const float *threshold = &cli->options.sparse_threshold;
        options.sparse_threshold = isnan(*threshold) ? NULL : threshold;
        options.no_predictors = cli->options.no_predictors;
    }
    const snug_status status = snug_model_open(name, &options, model, error);
    progress_clear(&cli->bar);
    if (status == SNUG_NO_FIT && options.memory_bytes != 0) {
        return FAIL(error, status, "%s. 'snug plan' says what would work", error->message);
    }
    return status;
}

snug_status setup_open_model(Cli *cli, snug_error *error) {
    return open_model(cli, cli->options.model, &cli->model, error);
}

snug_status setup_open_draft_model(Cli *cli, snug_error *error) {
    const char *name = cli->options.draft_model;
    return name ? open_model(cli, name, &cli->draft_model, error) : SNUG_OK;
}

snug_status setup_open_chat(Cli *cli, snug_error *error) {
    snug_chat_options options = SNUG_CHAT_OPTIONS_INIT;
    options.template_file = cli->options.template_file;
    return snug_chat_open(cli->model, &options, &cli->chat, error);
}

TextView setup_base_name(const char *path) {
    size_t end = strlen(path);
    while (end > 1 && path[end - 1] == '/') {
        end--;
    }
    const char *slash = end > 0 ? memrchr(path, '/', end - 1) : NULL;
    return text_slice(text_of(path), slash ? (size_t)(slash - path) + 1 : 0, end);
}

/* The seed has only 32 bits, so that every reader of JSON keeps it exact. */
static uint32_t random_seed(void) {
    uint32_t seed;
    return os_random(&seed, sizeof seed) == 0 ? seed : (uint32_t)time(NULL);
}

static float real_or(float flag, float otherwise) {
    return isnan(flag) ? otherwise : flag;
}

static int32_t integer_or(int64_t flag, int32_t otherwise) {
    return flag == INT64_MIN ? otherwise : (int32_t)flag;
}

snug_generate_options setup_generate_options(const Cli *cli) {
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

snug_plan_options setup_plan_options(Cli *cli) {
    const CliOptions *flags = &cli->options;
    snug_plan_options options = flags->plan;
    options.memory_bytes = flags->memory_bytes;
    options.threads = options_threads(flags);
    options.draft_tokens = flags->draft_tokens > 0 ? (uint32_t)flags->draft_tokens : 0;
    options.draft_model = cli->draft_model;
    const bool names_cpu = same_caseless(options.devices, "cpu");
    options.devices = names_cpu || flags->device_layers == 0 ? "none" : options.devices;
    options.device_budgets = flags->device_budgets.items;
    options.device_budget_count = flags->device_budgets.count;
    options.device_split = flags->device_split.items;
    options.device_split_count = flags->device_split.count;
    options.device_layers = flags->device_layers > 0 ? (uint32_t)flags->device_layers : 0;
    options.host_expert_layers =
        flags->all_experts_on_host ? UINT32_MAX : options.host_expert_layers;
    options.single_device = same_caseless(flags->split_mode, "none");
    options.spill = same_caseless(flags->spill, "none") ? "none"
                    : *flags->spill                     ? flags->spill
                                                        : NULL;
    options.prompt_cache = *flags->prompt_cache ? flags->prompt_cache : NULL;
    options.notices = (snug_notices){cli_say_notice, cli};
    options.cluster = cli->cluster;
    options.rank_budgets = flags->rank_budgets.items;
    options.rank_count = flags->rank_budgets.count;
    options.rank_split = flags->rank_split.count > 0 ? flags->rank_split.items : NULL;
    options.rank_split_count = flags->rank_split.count;
    return options;
}

snug_status setup_require_fit(const Cli *cli, snug_error *error) {
    const snug_plan_info *plan = snug_plan_describe(cli->plan);
    return plan->fits ? SNUG_OK : FAIL(error, SNUG_NO_FIT, "%s", plan->refusal);
}

snug_status setup_start_session(Cli *cli, snug_error *error) {
    const snug_plan_info *plan = snug_plan_describe(cli->plan);
    if (cli->json && !plan->fits) {
        plan_json_write(cli->json, cli->plan, PLAN_JSON_FULL);
    }
    TRY(setup_require_fit(cli, error));
    if (plan->fits_this_machine) {
        plan_announce(cli);
    }
    const uint32_t trained = snug_model_describe(cli->model)->trained_context;
    if (plan->context > trained) {
        cli_note(cli,
                 "warning: the model was trained on %u tokens, and may write nonsense beyond them",
                 trained);
    }
    const char *invalid_setting =
        snug_model_sampling(cli->model, &(snug_generate_options)SNUG_GENERATE_OPTIONS_INIT);
    if (invalid_setting) {
        cli_note(cli, "the checkpoint's %s is out of range, and counts as absent", invalid_setting);
    }
    TRY(snug_session_create(cli->plan, &cli->progress, &cli->session, error));
    if (cli_plan(cli) != cli->plan) {
        plan_announce(cli);
    }
    return SNUG_OK;
}
