/* snug serve */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#include "cli/cli.h"
#include "cli/terminal/figure.h"
#include "cli/terminal/interrupt.h"
#include "os/file.h"
#include "server/server.h"

enum { DEFAULT_SLOTS = 8, USEFUL_CONTEXT = 4096, MAX_NAME_BYTES = 256 };
/* For the event loop, and for files that are open only for a moment. */
enum { SPARE_DESCRIPTORS = 8 };

typedef struct Service {
    Cli *cli;
    ServerSetup setup;
    ServerOptions options; /* that the plan was made for */
    snug_error no_chat;
    bool lacks_descriptors;
    char name[MAX_NAME_BYTES + 1];
    char made_key[MADE_KEY_LENGTH + 1]; /* or empty */
} Service;

static snug_status plan_for(Cli *cli, const ServerOptions *wishes, snug_plan **plan) {
    snug_plan_options options = cli_plan_options(cli);
    options.sequences = wishes->slots;
    options.shared_cache = options.snapshots = true;
    options.cache_tokens = (uint32_t)cli->options.cache_tokens;
    options.host_bytes = server_sizes_for(wishes, 0).total_bytes;
    options.host_token_bytes =
        (uint32_t)(server_sizes_for(wishes, 1).total_bytes - options.host_bytes);
    return snug_plan_create(cli->model, &options, plan, &cli->error);
}

static uint32_t device_layers(const snug_plan *plan) {
    uint32_t layers = 0;
    for (uint32_t i = 0; snug_plan_device(plan, i); i++) {
        layers += snug_plan_device(plan, i)->layers;
    }
    return layers;
}

/* More slots and roomier limits may cost some context, but hardly any speed. */
static bool is_affordable(const snug_plan *larger, const snug_plan *smallest) {
    const snug_plan_info *plan = snug_plan_describe(larger), *least = snug_plan_describe(smallest);
    uint64_t streamed = least->streamed_bytes_per_token;
    uint64_t context = size_max(size_min(least->context, USEFUL_CONTEXT), least->context / 2);
    return plan->fits && plan->fits_this_machine == least->fits_this_machine &&
           plan->streamed_bytes_per_token <= streamed + streamed / 16 &&
           plan->context >= context - context / 8 &&
           device_layers(larger) >= device_layers(smallest);
}

/* Starts from the smallest server, whose refusal is the one to give, and takes the largest that
 * the budget affords: the limits give way first, and then the slots, unless -np set them. */
static snug_status choose_plan(Cli *cli, ServerOptions *chosen) {
    const CliOptions *flags = &cli->options;
    *chosen = (ServerOptions){.slots = flags->sequences ? (uint32_t)flags->sequences : 1,
                              .lean = true,
                              .queue = (int32_t)flags->queue,
                              .connections = (uint32_t)flags->connections,
                              .body_bytes = flags->body_bytes};
    TRY(plan_for(cli, chosen, &cli->plan));
    ServerOptions options = *chosen;
    options.lean = false;
    options.slots = flags->sequences ? chosen->slots : DEFAULT_SLOTS;
    while (snug_plan_describe(cli->plan)->fits &&
           (!options.lean || options.slots > chosen->slots)) {
        snug_plan *larger;
        TRY(plan_for(cli, &options, &larger));
        if (is_affordable(larger, cli->plan)) {
            snug_plan_free(cli->plan);
            cli->plan = larger;
            *chosen = options;
            break;
        }
        snug_plan_free(larger);
        options.slots /= options.lean ? 2 : 1;
        options.lean = true;
    }
    return SNUG_OK;
}

static snug_status prepare(Cli *cli, ModelUse use, Service *server) {
    /* Before the model, whose plan counts what the process holds when it is opened. */
    TRY(libmicrohttpd_load(&server->setup.http, &cli->error));
    TRY(cli_open_model(cli, use));
    size_t count;
    if (!snug_model_describe(cli->model)->tokenizer && use == USE_WEIGHTS) { /* it says why not */
        return snug_tokenize_within(cli->model, "", 0, 0, MIB, NULL, 0, &count, &cli->error);
    }
    snug_status status = cli_open_chat(cli);
    if (status != SNUG_OK && (status != SNUG_BAD_MODEL || cli->options.template_file)) {
        return status;
    }
    server->no_chat = cli->error;
    TRY(cli_open_draft_model(cli, use));
    return choose_plan(cli, &server->options);
}

snug_status serve_plan(Cli *cli, ModelUse use) {
    Service server = {0};
    return prepare(cli, use, &server);
}

static snug_status read_access(Cli *cli, AccessRules *rules) {
    const CliOptions *flags = &cli->options;
    const char *variable = getenv("SNUG_API_KEY");
    rules->own_host = flags->host;
    rules->hosts = flags->allowed_hosts;
    rules->origins = flags->allowed_origins;
    if (flags->no_api_key && (flags->api_key || flags->api_key_file)) {
        return CLI_FAIL(&cli->error, SNUG_BAD_USAGE,
                        "--no-api-key contradicts %s. Drop one of the two",
                        flags->api_key ? "--api-key" : "--api-key-file");
    }
    if (flags->api_key) {
        TRY(access_add_keys(rules, flags->api_key, "--api-key", &cli->error));
    }
    if (flags->api_key_file) {
        TRY(access_add_key_file(rules, flags->api_key_file, &cli->error));
    }
    if (variable && rules->key_count == 0 && !flags->no_api_key) {
        TRY(access_add_keys(rules, variable, "SNUG_API_KEY", &cli->error));
    }
    return access_check_lists(rules, &cli->error);
}

/* A path gives only its last part, so that clients learn nothing of this machine's folders. */
static snug_status choose_name(Cli *cli, char name[MAX_NAME_BYTES + 1]) {
    const char *alias = cli->options.alias;
    if (alias && (!*alias || strlen(alias) > MAX_NAME_BYTES)) {
        return CLI_FAIL(&cli->error, SNUG_BAD_USAGE, "--alias takes a name of 1 to %d bytes",
                        MAX_NAME_BYTES);
    }
    const char *start = alias ? alias : cli->options.model;
    size_t length = strlen(start);
    if (!alias && access(start, F_OK) == 0) {
        while (length > 1 && start[length - 1] == '/') {
            length--;
        }
        const char *slash = memrchr(start, '/', length - 1);
        length -= slash ? (size_t)(slash + 1 - start) : 0;
        start = slash ? slash + 1 : start;
    }
    snprintf(name, MAX_NAME_BYTES + 1, "%.*s", (int)length, start);
    return SNUG_OK;
}

static void note(void *user, const char *line) {
    const Service *server = user;
    flockfile(stderr);
    cli_note(server->cli, "%s", line);
    funlockfile(stderr);
}

static void announce(Cli *cli, const Service *server) {
    const ServerSetup *setup = &server->setup;
    const ServedModel *served = &setup->served;
    const OsListener *listener = &setup->listener;
    if (!served->chat) {
        cli_note(cli, "only /v1/completions will answer: %s", served->no_chat);
    }
    if (server->made_key[0]) {
        cli_note(cli, "other machines can connect, so requests need a key. --api-key-file sets one "
                      "that lasts, and --no-api-key turns keys off");
        cli_note(cli, "API key: %s", server->made_key);
    } else if (cli->options.no_api_key) {
        cli_note(cli, "keys are off: anyone who can reach this port can use the server");
    }
    cli_note(cli, "%u at once over %u tokens of cache, %u in the queue, bodies up to %s",
             served->sizes.slots, snug_plan_describe(served->plan)->cache_tokens,
             served->sizes.queue, figure_bytes(served->sizes.body_bytes).text);
    bool is_ipv6 = strchr(listener->address, ':') != NULL;
    cli_note(cli, "listening on http://%s%s%s:%u", is_ipv6 ? "[" : "", listener->address,
             is_ipv6 ? "]" : "", listener->port);
}

static snug_status load(Cli *cli, Service *server) {
    TRY(prepare(cli, USE_WEIGHTS, server));
    TRY(cli_start_session(cli));
    (void)snug_session_check(cli->session, NULL); /* it notes the files as they are now */
    ServerSetup *setup = &server->setup;
    setup->session = cli->session;
    setup->served = (ServedModel){
        .model = cli->model,
        .plan = cli_plan(cli),
        .chat = cli->chat,
        .no_chat = server->no_chat.message,
        .name = server->name,
        .name_required = cli->options.alias != NULL,
        .defaults = cli_generate_options(cli),
        .seeded = cli->options.seed >= 0,
        .sizes = server_sizes_for(&server->options, snug_plan_describe(cli_plan(cli))->context),
        .started = time(NULL)};
    return SNUG_OK;
}

static snug_status reopen(void *user, bool *may_mend, snug_error *error) {
    Service *server = user;
    Cli *cli = server->cli;
    const char *template = cli->options.template_file;
    if (template && os_path_kind_of(template) == OS_PATH_OTHER) {
        return CLI_FAIL(error, SNUG_FAILED,
                        "its files hold another model now, and the template's "
                        "pipe cannot be read twice. Start the server again");
    }
    ServerSizes *sizes = &server->setup.served.sizes;
    cli->options.connections = sizes->connections;
    snug_session_free(cli->session);
    snug_plan_free(cli->plan);
    snug_chat_close(cli->chat);
    snug_model_close(cli->draft_model);
    snug_model_close(cli->model);
    cli->session = NULL;
    cli->plan = NULL;
    cli->chat = NULL;
    cli->model = cli->draft_model = NULL;
    if (load(cli, server) != SNUG_OK) {
        *error = cli->error;
        *may_mend = error->status == SNUG_BAD_MODEL && !cli->plan;
        return error->status;
    }
    if (server->lacks_descriptors) {
        server_sizes_limit_connections(sizes, sizes->connections);
    }
    cli_note(cli, "the model is loaded again");
    return SNUG_OK;
}

static snug_status fit_descriptors(Cli *cli, Service *server) {
    ServerSizes *sizes = &server->setup.served.sizes;
    uint32_t available = os_descriptors_free(sizes->connections + SPARE_DESCRIPTORS);
    if (available <= SPARE_DESCRIPTORS) {
        return CLI_FAIL(&cli->error, SNUG_FAILED,
                        "too many files are open to take connections. Raise ulimit -n");
    }
    server->lacks_descriptors = available - SPARE_DESCRIPTORS < sizes->connections;
    if (server->lacks_descriptors) {
        server_sizes_limit_connections(sizes, available - SPARE_DESCRIPTORS);
        cli_note(cli, "ulimit -n leaves room for %u connections", sizes->connections);
    }
    return SNUG_OK;
}

static snug_status load_and_serve(Cli *cli, Service *server) {
    ServerSetup *setup = &server->setup;
    if (!setup->listener.is_loopback && setup->access.key_count == 0 && !cli->options.no_api_key) {
        TRY(access_make_key(&setup->access, server->made_key, &cli->error));
    }
    TRY(load(cli, server));
    TRY(fit_descriptors(cli, server));
    announce(cli, server);
    snug_status status = server_run(setup, &cli->error);
    interrupt_forget(); /* a signal is how a server is meant to end */
    TRY(status);
    if (cli->report) {
        cli_report_session(cli);
    } else {
        cli_note(cli, "stopped; peak memory %s",
                 figure_bytes(snug_session_peak_bytes(cli->session)).text);
    }
    return SNUG_OK;
}

snug_status command_serve(Cli *cli) {
    const CliOptions *flags = &cli->options;
    Service server = {.cli = cli,
                      .setup = {.timeout_seconds = (uint32_t)flags->timeout,
                                .logs_requests = flags->log_requests,
                                .stop_asked = interrupt_signal,
                                .note = note,
                                .reopen = reopen,
                                .user = &server}};
    os_descriptors_raise_limit();
    TRY(choose_name(cli, server.name));
    TRY(read_access(cli, &server.setup.access));
    /* First, so that a port in use is not found out after minutes of loading. */
    const char *cause = os_listen(flags->host, (uint16_t)flags->port, &server.setup.listener);
    if (cause) {
        return CLI_FAIL(&cli->error, SNUG_FAILED,
                        "cannot listen on %s, port %u: %s. Choose another --host or --port",
                        flags->host, (unsigned)flags->port, cause);
    }
    snug_status status = load_and_serve(cli, &server);
    os_socket_close(server.setup.listener.descriptor);
    return status;
}
