/* Drives several models through snug.h by lines on standard input, and answers each with a line of
 * JSON. A line is a command, a slot and settings, such as "plan 1 context=256 draft=2". A slot has
 * one model, plan, session and job. Models are opened in the engine, once there is one. */
#include "snug.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { SLOTS = 8, MOST_TOKENS = 1024, LINE_BYTES = 4096 };

typedef struct Slot {
    snug_model *model;
    snug_plan *plan;
    snug_session *session;
    snug_job *job;
    uint64_t digest;      /* of the logits of the last job */
    struct Slot *nested;  /* generates inside each of this slot's token callbacks, or NULL */
    uint32_t reports;     /* of progress, during the present command */
    bool cancels_reports; /* during the present command */
} Slot;

static Slot slots[SLOTS];
static snug_engine *engine;
static char line[LINE_BYTES];
static snug_error error;

/* Returns the rest of the line after " key=", or NULL. */
static const char *setting(const char *key) {
    char pattern[32];
    (void)snprintf(pattern, sizeof pattern, " %s=", key);
    const char *found = strstr(line, pattern);
    return found != NULL ? found + strlen(pattern) : NULL;
}

static uint64_t number(const char *key) {
    return setting(key) != NULL ? strtoull(setting(key), NULL, 10) : 0;
}

static Slot *named_slot(const char *key) {
    return setting(key) != NULL ? &slots[number(key) % SLOTS] : NULL;
}

static void answer(const char *key, uint64_t value) {
    printf("\"%s\": %" PRIu64 ", ", key, value);
}

/* FNV-1a. */
static uint64_t fold(uint64_t digest, const void *data, size_t size) {
    for (const uint8_t *byte = data; size-- > 0; byte++) {
        digest = (digest ^ *byte) * UINT64_C(0x100000001b3);
    }
    return digest;
}

/* Prompts with the same seed start alike. */
static size_t make_prompt(int32_t *tokens) {
    const size_t count = number("tokens") % MOST_TOKENS;
    uint64_t state = number("seed");
    for (size_t i = 0; i < count; i++) {
        state = state * 6364136223846793005U + 1442695040888963407U;
        tokens[i] = (int32_t)(3 + (state >> 33) % 250);
    }
    return count;
}

static bool count_report(void *user, const char *step, uint64_t done, uint64_t total) {
    (void)step, (void)done, (void)total;
    Slot *slot = user;
    slot->reports++;
    return !slot->cancels_reports;
}

static snug_generate_options job_options(Slot *slot);

static bool take_token(void *user, const snug_token *token) {
    Slot *slot = user;
    if (token->id < 0) {
        return true;
    }
    /* The other model runs first, so that the digest shows whether the logits survived that. */
    if (slot->nested != NULL) {
        snug_generate_options options = job_options(slot->nested);
        options.max_tokens = 1;
        if (snug_generate(slot->nested->session, &token->id, 1, &options, NULL, NULL) != SNUG_OK) {
            return false;
        }
    }
    const size_t vocabulary = snug_model_describe(slot->model)->vocabulary;
    slot->digest = fold(slot->digest, token->logits, vocabulary * sizeof(float));
    return true;
}

static snug_generate_options job_options(Slot *slot) {
    snug_generate_options options = SNUG_GENERATE_OPTIONS_INIT;
    options.temperature = 0;
    options.ignore_end_tokens = true;
    options.on_token = take_token;
    options.user = slot;
    options.progress = (snug_progress){count_report, slot};
    return options;
}

static snug_status create_engine(Slot *slot) {
    (void)slot;
    snug_engine_options options = SNUG_ENGINE_OPTIONS_INIT;
    options.memory_bytes = number("memory");
    options.host_bytes = number("host");
    options.threads = (uint32_t)number("threads");
    return snug_engine_create(&options, &engine, &error);
}

/* The path is the line's last setting. */
static snug_status open_model(Slot *slot) {
    snug_model_options options = SNUG_MODEL_OPTIONS_INIT;
    options.engine = number("alone") != 0 ? NULL : engine;
    return snug_model_open(setting("path"), &options, &slot->model, &error);
}

static snug_status create_plan(Slot *slot) {
    const uint64_t rank_budgets[] = {UINT64_C(1) << 30, UINT64_C(1) << 30};
    snug_plan_options options = SNUG_PLAN_OPTIONS_INIT;
    options.context = (uint32_t)number("context");
    options.batch = (uint32_t)number("batch");
    options.spill = number("no_spill") != 0 ? "none" : NULL;
    options.all_logits = number("all_logits") != 0;
    options.draft_model = named_slot("draft") != NULL ? named_slot("draft")->model : NULL;
    options.device_layers = (uint32_t)number("device_layers");
    options.devices = options.device_layers > 0 ? "ggml-cpu" : number("probe") ? NULL : "none";
    options.memory_bytes = number("memory");
    options.threads = (uint32_t)number("threads");
    options.rank_count = number("ranks") != 0 ? 2 : 0;
    options.rank_budgets = rank_budgets;
    snug_plan_free(slot->plan);
    const snug_status status = snug_plan_create(slot->model, &options, &slot->plan, &error);
    if (status == SNUG_OK) {
        const snug_plan_info *info = snug_plan_describe(slot->plan);
        answer("fits", info->fits);
        answer("budget", info->budget_bytes);
        answer("minimum", info->minimum_bytes);
        answer("resident", info->resident_bytes);
        answer("weights", info->weight_bytes);
        answer("context", info->context);
        answer("threads", info->threads);
        printf("\"note\": \"%s\", ", info->device_note != NULL ? info->device_note : "");
    }
    return status;
}

static snug_status estimate(Slot *slot) {
    snug_speed speed = SNUG_SPEED_INIT;
    const snug_status status = snug_plan_estimate(slot->plan, &speed, &error);
    answer("has_speed", speed.tokens_per_second > 0);
    return status;
}

static snug_status create_session(Slot *slot) {
    return snug_session_create(slot->plan, &(snug_progress){count_report, slot}, &slot->session,
                               &error);
}

static snug_status start_job(Slot *slot) {
    int32_t prompt[MOST_TOKENS];
    const size_t count = make_prompt(prompt);
    snug_generate_options options = job_options(slot);
    options.max_tokens = (int64_t)number("new");
    slot->digest = 0;
    slot->nested = named_slot("nested");
    const snug_status status =
        snug_job_start(slot->session, prompt, count, &options, &slot->job, &error);
    answer("admitted", slot->job != NULL);
    return status;
}

static snug_status step(Slot *slot) {
    answer("worked", snug_session_step(slot->session));
    return SNUG_OK;
}

static snug_status end_job(Slot *slot) {
    snug_result result = SNUG_RESULT_INIT;
    const snug_status status = snug_job_end(slot->job, &result, &error);
    slot->job = NULL;
    slot->nested = NULL;
    answer("digest", slot->digest);
    answer("reused", result.reused_tokens);
    answer("accepted", result.accepted_tokens);
    answer("read", result.disk_read_bytes);
    return status;
}

static snug_status score(Slot *slot) {
    int32_t text[MOST_TOKENS];
    double scores[MOST_TOKENS] = {0};
    const size_t count = make_prompt(text);
    const snug_status status =
        snug_score_with_progress(slot->session, text, count, 1, NULL, scores, &error);
    answer("digest", fold(0, scores, sizeof scores));
    return status;
}

static snug_status bench(Slot *slot) {
    snug_bench run = SNUG_BENCH_INIT;
    run.depth = (uint32_t)number("depth");
    run.new_tokens = 1;
    run.progress = (snug_progress){count_report, slot};
    return snug_bench_run(slot->session, &run, &error);
}

static snug_status tokenize(Slot *slot) {
    static const char words[] = "w1 and w22, ";
    const size_t length = number("bytes");
    char *text = malloc(length + 1);
    if (text == NULL) {
        abort();
    }
    for (size_t i = 0; i < length; i++) {
        text[i] = words[i % (sizeof words - 1)];
    }
    int32_t *tokens;
    size_t count;
    const snug_status status = snug_tokenize(slot->model, text, length, 0, &tokens, &count, &error);
    answer("digest", fold(0, tokens, count * sizeof *tokens));
    snug_free(tokens);
    free(text);
    return status;
}

static snug_status inspect(Slot *slot) {
    snug_session_use use = SNUG_SESSION_USE_INIT;
    snug_session_read_use(slot->session, &use);
    answer("leased", use.leased_bytes);
    answer("cached", use.cached_tokens);
    answer("read", use.disk_read_bytes);
    answer("weights", use.weight_bytes);
    answer("spilled", use.spilled_bytes);
    answer("read_back", use.spill_read_bytes);
    answer("state", snug_session_check(slot->session, NULL));
    answer("peak", snug_session_peak_bytes(slot->session));
    return SNUG_OK;
}

static snug_status reload(Slot *slot) {
    return snug_session_reload(slot->session, &(snug_progress){count_report, slot}, &error);
}

static snug_status free_session(Slot *slot) {
    snug_session_free(slot->session);
    slot->session = NULL;
    slot->job = NULL;
    return SNUG_OK;
}

static snug_status close_model(Slot *slot) {
    (void)free_session(slot);
    snug_plan_free(slot->plan);
    snug_model_close(slot->model);
    *slot = (Slot){0};
    return SNUG_OK;
}

static snug_status obey(Slot *slot) {
    static const struct {
        const char *name;
        snug_status (*run)(Slot *slot);
    } commands[] = {{"engine ", create_engine},
                    {"open ", open_model},
                    {"plan ", create_plan},
                    {"estimate ", estimate},
                    {"session ", create_session},
                    {"start ", start_job},
                    {"step ", step},
                    {"end ", end_job},
                    {"score ", score},
                    {"bench ", bench},
                    {"tokenize ", tokenize},
                    {"inspect ", inspect},
                    {"reload ", reload},
                    {"free ", free_session},
                    {"close ", close_model}};
    for (size_t i = 0; i < sizeof commands / sizeof *commands; i++) {
        if (strncmp(line, commands[i].name, strlen(commands[i].name)) == 0) {
            return commands[i].run(slot);
        }
    }
    abort();
}

int main(void) {
    while (fgets(line, sizeof line, stdin) != NULL) {
        line[strcspn(line, "\n")] = '\0';
        Slot *slot = &slots[strtoul(line + strcspn(line, " "), NULL, 10) % SLOTS];
        slot->reports = 0;
        slot->cancels_reports = number("cancel") != 0;
        printf("{");
        const snug_status status = obey(slot);
        answer("reports", slot->reports);
        printf("\"status\": %d, \"message\": \"%s\"}\n", status,
               status != SNUG_OK ? error.message : "");
        (void)fflush(stdout);
    }
    /* A session may use another slot's model as its draft, so all sessions go first. */
    for (Slot *slot = slots; slot < slots + SLOTS; slot++) {
        (void)free_session(slot);
    }
    for (Slot *slot = slots; slot < slots + SLOTS; slot++) {
        (void)close_model(slot);
    }
    snug_engine_free(engine);
    return 0;
}
