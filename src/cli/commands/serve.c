/* snug serve: plans the largest server that the budget affords, loads the model and listens. */
#include "cli/commands/commands.h"
#include "cli/output/report.h"
#include "cli/terminal/notice.h"
#include "cli/terminal/terminal.h"
#include "os/interrupt.h"
#include "server/server.h"

#include <stdlib.h>
#include <string.h>
#include <time.h>

enum { DEFAULT_SLOTS = 8, USEFUL_CONTEXT = 4096, MAX_NAME_BYTES = 256 };
/* Descriptors that are kept free for the event loop, and for files that are open only briefly. */
enum { SPARE_DESCRIPTORS = 8 };

typedef struct Service {
    Cli *cli;
    Server server;
    ServedModel served;
    ServerOptions options; /* the options that `cli->plan` was made for */
    ErrorText no_chat;     /* why the model has no usable chat template */
    bool lacks_descriptors;
    char name[MAX_NAME_BYTES + 1];
    char generated_key[GENERATED_KEY_LENGTH + 1]; /* empty unless the server made an API key */
} Service;

static snug_status plan_for(Cli *cli, const ServerOptions *server_options, snug_plan **plan,
                            snug_error *error) {
    snug_plan_options options = setup_plan_options(cli);
    options.sequences = server_options->slots;
    options.shared_cache = options.snapshots = true;
    options.cache_tokens = cli->options.cache_tokens;
    const uint32_t longest =
        options.context != 0 ? options.context : snug_model_describe(cli->model)->trained_context;
    const ServerSizes sizes = server_sizes_for(server_options, longest);
    options.least_loan_bytes = sizes.least_loan_bytes;
    options.most_loan_bytes = sizes.most_loan_bytes;
    options.host_bytes = server_sizes_for(server_options, 0).fixed_bytes;
    options.host_token_bytes =
        (uint32_t)(server_sizes_for(server_options, 1).fixed_bytes - options.host_bytes);
    return snug_plan_create(cli->model, &options, plan, error);
}

static uint32_t device_layers(const snug_plan *plan) {
    uint32_t layers = 0;
    for (uint32_t i = 0; snug_plan_device(plan, i); i++) {
        layers += snug_plan_device(plan, i)->layers;
    }
    return layers;
}

/* Whether a plan with more slots fits, and is worth using. It must be almost as fast as the plan
 * with one. Where the KV cache cannot spill, it may have less context. */
static bool is_affordable(const snug_plan *larger, const snug_plan *smallest) {
    const snug_plan_info *plan = snug_plan_describe(larger),
                         *baseline = snug_plan_describe(smallest);
    const uint64_t streamed = baseline->streamed_bytes_per_token;
    const uint64_t context =
        size_max(size_min(baseline->context, USEFUL_CONTEXT), baseline->context / 2);
    return plan->fits && plan->fits_this_machine == baseline->fits_this_machine &&
           plan->streamed_bytes_per_token <= streamed + streamed / 8 &&
           plan->context >= context - context / 8 &&
           (plan->draft_bytes > 0 || baseline->draft_bytes == 0) &&
           device_layers(larger) >= device_layers(smallest);
}

/* Plans the fewest slots first, since their failure to fit is the one to report. Without -np, it
 * then takes the most slots that are affordable. */
static snug_status choose_plan(Cli *cli, ServerOptions *chosen, snug_error *error) {
    const CliOptions *flags = &cli->options;
    *chosen = (ServerOptions){.slots = flags->plan.sequences ? flags->plan.sequences : 1,
                              .queue = (int32_t)flags->queue,
                              .connections = flags->connections,
                              .body_bytes = flags->body_bytes};
    TRY(plan_for(cli, chosen, &cli->plan, error));
    if (!flags->plan.context && !snug_plan_describe(cli->plan)->spill_folder) {
        snug_plan_free(cli->plan);
        cli->plan = NULL;
        chosen->owns_context = true;
        TRY(plan_for(cli, chosen, &cli->plan, error));
    }
    ServerOptions options = *chosen;
    options.slots = flags->plan.sequences ? chosen->slots : DEFAULT_SLOTS;
    for (; snug_plan_describe(cli->plan)->fits && options.slots > chosen->slots;
         options.slots /= 2) {
        snug_plan *larger;
        TRY(plan_for(cli, &options, &larger, error));
        if (is_affordable(larger, cli->plan)) {
            snug_plan_free(cli->plan);
            cli->plan = larger;
            *chosen = options;
        } else {
            snug_plan_free(larger);
        }
    }
    return SNUG_OK;
}

static snug_status prepare(Cli *cli, Service *service, snug_error *error) {
    /* A plan counts the memory resident when the model opens, so libmicrohttpd loads first. */
    TRY(http_load_library(error));
    TRY(setup_open_model(cli, error));
    size_t count;
    if (!snug_model_describe(cli->model)->tokenizer && !cli_only_plans(cli)) {
        /* This call fails, with the reason why the model has no tokenizer. */
        return snug_tokenize_within(cli->model, "", 0, 0, MIB, NULL, 0, &count, error);
    }
    const snug_status status = setup_open_chat(cli, error);
    if (status != SNUG_OK && (status != SNUG_BAD_MODEL || cli->options.template_file)) {
        return status;
    }
    service->no_chat = error_for_user(error);
    *error = (snug_error){0}; /* a model without a template still serves completions */
    TRY(setup_open_draft_model(cli, error));
    return choose_plan(cli, &service->options, error);
}

static snug_status read_access(Cli *cli, AccessRules *rules, snug_error *error) {
    const CliOptions *flags = &cli->options;
    const char *variable = getenv("SNUG_API_KEY");
    rules->own_host = flags->host;
    rules->hosts = flags->allowed_hosts;
    rules->origins = flags->allowed_origins;
    if (flags->no_api_key && (flags->api_key || flags->api_key_file)) {
        return FAIL(error, SNUG_BAD_USAGE, "--no-api-key contradicts %s. Drop one of the two",
                    flags->api_key ? "--api-key" : "--api-key-file");
    }
    if (flags->api_key) {
        TRY(access_add_keys(rules, flags->api_key, "--api-key", error));
    }
    if (flags->api_key_file) {
        TRY(access_add_key_file(rules, flags->api_key_file, error));
    }
    if (variable && rules->key_count == 0 && !flags->no_api_key) {
        TRY(access_add_keys(rules, variable, "SNUG_API_KEY", error));
    }
    return access_check_lists(rules, error);
}

/* Chooses the model's name in the API. A path is cut to its last component, to hide the folders. */
static snug_status choose_name(Cli *cli, char name[MAX_NAME_BYTES + 1], snug_error *error) {
    const char *alias = cli->options.alias;
    if (alias && (!*alias || strlen(alias) > MAX_NAME_BYTES)) {
        return FAIL(error, SNUG_BAD_USAGE, "--alias takes a name of 1 to %d bytes", MAX_NAME_BYTES);
    }
    const char *source = alias ? alias : cli->options.model;
    const bool is_path = !alias && os_path_describe(source, true, &(OsFileInfo){0}) == 0;
    const TextView text = is_path ? setup_base_name(source) : text_of(source);
    snprintf(name, MAX_NAME_BYTES + 1, "%.*s", (int)text.length, text.data);
    return SNUG_OK;
}

static void announce(Cli *cli, const Service *service) {
    const ServerSizes *sizes = &service->server.sizes;
    const ServedModel *served = &service->served;
    const OsListener *listener = &service->server.http.listener;
    if (!served->chat) {
        cli_note(cli, "only /v1/completions will answer: %s", served->chat_error);
    }
    if (service->generated_key[0]) {
        cli_note(cli, "other machines can connect, so requests need a key. --api-key-file sets one "
                      "that lasts, and --no-api-key turns keys off");
        cli_note(cli, "API key: %s", service->generated_key);
    } else if (cli->options.no_api_key) {
        cli_note(cli, "keys are off: anyone who can reach this port can use the server");
    }
    cli_note(cli, "%u at once with up to %u tokens each, %u in the queue, bodies up to %s",
             sizes->slots, snug_plan_describe(served->plan)->context, sizes->queue,
             figure_bytes(sizes->body_bytes).text);
    const bool is_ipv6 = strchr(listener->address, ':') != NULL;
    cli_note(cli, "listening on http://%s%s%s:%u", is_ipv6 ? "[" : "", listener->address,
             is_ipv6 ? "]" : "", listener->port);
}

static snug_status load(Cli *cli, Service *service, snug_error *error) {
    TRY(prepare(cli, service, error));
    TRY(setup_start_session(cli, error));
    (void)snug_session_check(cli->session, NULL); /* the first check records the files' state */
    service->server.sizes = server_sizes_for(&service->options, cli_plan_info(cli)->context);
    service->served = (ServedModel){.model = cli->model,
                                    .plan = cli_plan(cli),
                                    .chat = cli->chat,
                                    .chat_error = service->no_chat.text,
                                    .name = service->name,
                                    .name_required = cli->options.alias != NULL,
                                    .defaults = setup_generate_options(cli),
                                    .seeded = cli->options.seed >= 0,
                                    .session = cli->session,
                                    .loaded_at = time(NULL)};
    return SNUG_OK;
}

static snug_status reopen(void *user, bool *may_recover, snug_error *error) {
    Service *service = user;
    Cli *cli = service->cli;
    const char *template = cli->options.template_file;
    if (template && os_path_kind_of(template) == OS_PATH_OTHER) {
        return FAIL(error, SNUG_FAILED,
                    "its files hold another model now, and the template's "
                    "pipe cannot be read twice. Start the server again");
    }
    ServerSizes *sizes = &service->server.sizes;
    cli->options.connections = sizes->connections;
    cli_unload(cli);
    const snug_status status = load(cli, service, error);
    if (status != SNUG_OK) {
        *may_recover = status == SNUG_BAD_MODEL && !cli->plan;
        return status;
    }
    if (service->lacks_descriptors) {
        server_sizes_limit_connections(sizes, sizes->connections);
    }
    cli_note(cli, "the model is loaded again");
    return SNUG_OK;
}

static snug_status fit_descriptors(Cli *cli, Service *service, snug_error *error) {
    ServerSizes *sizes = &service->server.sizes;
    const uint32_t available = os_descriptors_free(sizes->connections + SPARE_DESCRIPTORS);
    if (available <= SPARE_DESCRIPTORS) {
        return FAIL(error, SNUG_FAILED,
                    "too many files are open to take connections. Raise ulimit -n");
    }
    service->lacks_descriptors = available - SPARE_DESCRIPTORS < sizes->connections;
    if (service->lacks_descriptors) {
        server_sizes_limit_connections(sizes, available - SPARE_DESCRIPTORS);
        cli_note(cli, "ulimit -n leaves room for %u connections", sizes->connections);
    }
    return SNUG_OK;
}

static snug_status load_and_serve(Cli *cli, Service *service, snug_error *error) {
    HttpServer *http = &service->server.http;
    if (!http->listener.is_loopback && http->access.key_count == 0 && !cli->options.no_api_key) {
        TRY(access_generate_key(&http->access, service->generated_key, error));
    }
    TRY(load(cli, service, error));
    TRY(fit_descriptors(cli, service, error));
    announce(cli, service);
    const snug_status status = server_run(&service->server, error);
    os_interrupt_forget(); /* a signal is how a server is meant to end */
    TRY(status);
    if (cli->json) {
        plan_json_write_session(cli->json, cli->session);
    } else {
        cli_note(cli, "stopped; peak memory %s",
                 figure_bytes(snug_session_peak_bytes(cli->session)).text);
    }
    return SNUG_OK;
}

snug_status command_serve(Cli *cli, snug_error *error) {
    const CliOptions *flags = &cli->options;
    Service service = {.cli = cli};
    if (cli_only_plans(cli)) {
        return prepare(cli, &service, error);
    }
    service.server = (Server){.http.timeout_seconds = flags->timeout,
                              .http.log = {cli_say_notice, cli},
                              .registry = {&service.served},
                              .logs_requests = flags->log_requests,
                              .stop_requested = os_interrupt_signal,
                              .reopen = reopen,
                              .user = &service};
    os_descriptors_raise_limit();
    TRY(choose_name(cli, service.name, error));
    TRY(read_access(cli, &service.server.http.access, error));
    /* Listening comes first, so that a port in use is reported before minutes of loading. */
    const char *cause =
        os_listen(flags->host, (uint16_t)flags->port, &service.server.http.listener);
    if (cause) {
        return FAIL_VERBATIM(error, SNUG_FAILED,
                             "cannot listen on %s, port %u: %s. Choose another --host or --port",
                             flags->host, flags->port, cause);
    }
    const snug_status status = load_and_serve(cli, &service, error);
    os_socket_close(service.server.http.listener.socket);
    return status;
}
