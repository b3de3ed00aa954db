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

typedef struct service {
    cli *app;
    server_setup setup;
    server_wishes wishes; /* that the plan was made for */
    snug_error no_chat;
    bool lacks_descriptors;
    char name[MAX_NAME_BYTES + 1];
    char made_key[MADE_KEY_LENGTH + 1]; /* or empty */
} service;

static snug_status plan_for(cli *app, const server_wishes *wishes, snug_plan **plan) {
    snug_plan_options options = cli_plan_options(app);
    options.sequences = wishes->slots;
    options.shared_cache = options.snapshots = true;
    options.cache_tokens = (uint32_t)app->options.cache_tokens;
    options.host_bytes = server_sizes_for(wishes, 0).total_bytes;
    options.host_token_bytes =
        (uint32_t)(server_sizes_for(wishes, 1).total_bytes - options.host_bytes);
    return snug_plan_create(app->model, &options, plan, &app->error);
}

static uint32_t device_layers(const snug_plan *plan) {
    uint32_t layers = 0;
    for (uint32_t i = 0; snug_plan_device(plan, i); i++)
        layers += snug_plan_device(plan, i)->layers;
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
static snug_status choose_plan(cli *app, server_wishes *chosen) {
    const cli_options *flags = &app->options;
    *chosen = (server_wishes){.slots = flags->sequences ? (uint32_t)flags->sequences : 1,
                              .lean = true,
                              .queue = (int32_t)flags->queue,
                              .connections = (uint32_t)flags->connections,
                              .body_bytes = flags->body_bytes};
    TRY(plan_for(app, chosen, &app->plan));
    server_wishes wishes = *chosen;
    wishes.lean = false;
    wishes.slots = flags->sequences ? chosen->slots : DEFAULT_SLOTS;
    while (snug_plan_describe(app->plan)->fits && (!wishes.lean || wishes.slots > chosen->slots)) {
        snug_plan *larger;
        TRY(plan_for(app, &wishes, &larger));
        if (is_affordable(larger, app->plan)) {
            snug_plan_free(app->plan);
            app->plan = larger;
            *chosen = wishes;
            break;
        }
        snug_plan_free(larger);
        wishes.slots /= wishes.lean ? 2 : 1;
        wishes.lean = true;
    }
    return SNUG_OK;
}

static snug_status prepare(cli *app, model_use use, service *server) {
    /* Before the model, whose plan counts what the process holds when it is opened. */
    TRY(libmicrohttpd_load(&server->setup.http, &app->error));
    TRY(cli_open_model(app, use));
    size_t count;
    if (!snug_model_describe(app->model)->tokenizer && use == USE_WEIGHTS) /* it says why not */
        return snug_tokenize_within(app->model, "", 0, 0, MIB, NULL, 0, &count, &app->error);
    snug_status status = cli_open_chat(app);
    if (status != SNUG_OK && (status != SNUG_BAD_MODEL || app->options.template_file))
        return status;
    server->no_chat = app->error;
    TRY(cli_open_draft_model(app, use));
    return choose_plan(app, &server->wishes);
}

snug_status serve_plan(cli *app, model_use use) {
    service server = {0};
    return prepare(app, use, &server);
}

static snug_status read_access(cli *app, access_rules *rules) {
    const cli_options *flags = &app->options;
    const char *variable = getenv("SNUG_API_KEY");
    rules->own_host = flags->host;
    rules->hosts = flags->allowed_hosts;
    rules->origins = flags->allowed_origins;
    if (flags->no_api_key && (flags->api_key || flags->api_key_file))
        return CLI_FAIL(&app->error, SNUG_BAD_USAGE,
                        "--no-api-key contradicts %s. Drop one of the two",
                        flags->api_key ? "--api-key" : "--api-key-file");
    if (flags->api_key)
        TRY(access_add_keys(rules, flags->api_key, "--api-key", &app->error));
    if (flags->api_key_file)
        TRY(access_add_key_file(rules, flags->api_key_file, &app->error));
    if (variable && rules->key_count == 0 && !flags->no_api_key)
        TRY(access_add_keys(rules, variable, "SNUG_API_KEY", &app->error));
    return access_check_lists(rules, &app->error);
}

/* A path gives only its last part, so that clients learn nothing of this machine's folders. */
static snug_status choose_name(cli *app, char name[MAX_NAME_BYTES + 1]) {
    const char *alias = app->options.alias;
    if (alias && (!*alias || strlen(alias) > MAX_NAME_BYTES))
        return CLI_FAIL(&app->error, SNUG_BAD_USAGE, "--alias takes a name of 1 to %d bytes",
                        MAX_NAME_BYTES);
    const char *start = alias ? alias : app->options.model;
    size_t length = strlen(start);
    if (!alias && access(start, F_OK) == 0) {
        while (length > 1 && start[length - 1] == '/')
            length--;
        const char *slash = memrchr(start, '/', length - 1);
        length -= slash ? (size_t)(slash + 1 - start) : 0;
        start = slash ? slash + 1 : start;
    }
    snprintf(name, MAX_NAME_BYTES + 1, "%.*s", (int)length, start);
    return SNUG_OK;
}

static void note(void *user, const char *line) {
    const service *server = user;
    flockfile(stderr);
    cli_note(server->app, "%s", line);
    funlockfile(stderr);
}

static void announce(cli *app, const service *server) {
    const server_setup *setup = &server->setup;
    const served *offer = &setup->offer;
    const os_listener *listener = &setup->listener;
    if (!offer->chat)
        cli_note(app, "only /v1/completions will answer: %s", offer->no_chat);
    if (server->made_key[0]) {
        cli_note(app, "other machines can connect, so requests need a key. --api-key-file sets one "
                      "that lasts, and --no-api-key turns keys off");
        cli_note(app, "API key: %s", server->made_key);
    } else if (app->options.no_api_key) {
        cli_note(app, "keys are off: anyone who can reach this port can use the server");
    }
    cli_note(app, "%u at once over %u tokens of cache, %u in the queue, bodies up to %s",
             offer->sizes.slots, snug_plan_describe(offer->plan)->cache_tokens, offer->sizes.queue,
             figure_bytes(offer->sizes.body_bytes).text);
    bool is_ipv6 = strchr(listener->address, ':') != NULL;
    cli_note(app, "listening on http://%s%s%s:%u", is_ipv6 ? "[" : "", listener->address,
             is_ipv6 ? "]" : "", listener->port);
}

static snug_status load(cli *app, service *server) {
    TRY(prepare(app, USE_WEIGHTS, server));
    TRY(cli_start_session(app));
    (void)snug_session_check(app->session, NULL); /* it notes the files as they are now */
    server_setup *setup = &server->setup;
    setup->session = app->session;
    setup->offer = (served){
        .model = app->model,
        .plan = cli_plan(app),
        .chat = app->chat,
        .no_chat = server->no_chat.message,
        .name = server->name,
        .name_required = app->options.alias != NULL,
        .defaults = cli_generate_options(app),
        .seeded = app->options.seed >= 0,
        .sizes = server_sizes_for(&server->wishes, snug_plan_describe(cli_plan(app))->context),
        .started = time(NULL)};
    return SNUG_OK;
}

static snug_status reopen(void *user, bool *may_mend, snug_error *error) {
    service *server = user;
    cli *app = server->app;
    const char *template = app->options.template_file;
    if (template && os_path_kind_of(template) == OS_PATH_OTHER)
        return CLI_FAIL(error, SNUG_FAILED,
                        "its files hold another model now, and the template's "
                        "pipe cannot be read twice. Start the server again");
    server_sizes *sizes = &server->setup.offer.sizes;
    app->options.connections = sizes->connections;
    snug_session_free(app->session);
    snug_plan_free(app->plan);
    snug_chat_close(app->chat);
    snug_model_close(app->draft_model);
    snug_model_close(app->model);
    app->session = NULL;
    app->plan = NULL;
    app->chat = NULL;
    app->model = app->draft_model = NULL;
    if (load(app, server) != SNUG_OK) {
        *error = app->error;
        *may_mend = error->status == SNUG_BAD_MODEL && !app->plan;
        return error->status;
    }
    if (server->lacks_descriptors)
        server_sizes_limit_connections(sizes, sizes->connections);
    cli_note(app, "the model is loaded again");
    return SNUG_OK;
}

static snug_status fit_descriptors(cli *app, service *server) {
    server_sizes *sizes = &server->setup.offer.sizes;
    uint32_t available = os_descriptors_free(sizes->connections + SPARE_DESCRIPTORS);
    if (available <= SPARE_DESCRIPTORS)
        return CLI_FAIL(&app->error, SNUG_FAILED,
                        "too many files are open to take connections. Raise ulimit -n");
    server->lacks_descriptors = available - SPARE_DESCRIPTORS < sizes->connections;
    if (server->lacks_descriptors) {
        server_sizes_limit_connections(sizes, available - SPARE_DESCRIPTORS);
        cli_note(app, "ulimit -n leaves room for %u connections", sizes->connections);
    }
    return SNUG_OK;
}

static snug_status load_and_serve(cli *app, service *server) {
    server_setup *setup = &server->setup;
    if (!setup->listener.is_loopback && setup->access.key_count == 0 && !app->options.no_api_key)
        TRY(access_make_key(&setup->access, server->made_key, &app->error));
    TRY(load(app, server));
    TRY(fit_descriptors(app, server));
    announce(app, server);
    snug_status status = server_run(setup, &app->error);
    interrupt_forget(); /* a signal is how a server is meant to end */
    TRY(status);
    if (app->json)
        cli_report_session(app);
    else
        cli_note(app, "stopped; peak memory %s",
                 figure_bytes(snug_session_peak_bytes(app->session)).text);
    return SNUG_OK;
}

snug_status command_serve(cli *app) {
    const cli_options *flags = &app->options;
    service server = {.app = app,
                      .setup = {.timeout_seconds = (uint32_t)flags->timeout,
                                .logs_requests = flags->log_requests,
                                .stop_asked = interrupt_signal,
                                .note = note,
                                .reopen = reopen,
                                .user = &server}};
    os_descriptors_raise_limit();
    TRY(choose_name(app, server.name));
    TRY(read_access(app, &server.setup.access));
    /* First, so that a port in use is not found out after minutes of loading. */
    const char *cause = os_listen(flags->host, (uint16_t)flags->port, &server.setup.listener);
    if (cause)
        return CLI_FAIL(&app->error, SNUG_FAILED,
                        "cannot listen on %s, port %u: %s. Choose another --host or --port",
                        flags->host, (unsigned)flags->port, cause);
    snug_status status = load_and_serve(app, &server);
    os_socket_close(server.setup.listener.descriptor);
    return status;
}
