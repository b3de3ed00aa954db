/* Drives a session's jobs by lines on standard input, and answers each with a line of JSON.
 *
 * Usage: jobs MODEL DEVICES CONTEXT SEQUENCES CACHE_TOKENS DRAFT_TOKENS CACHE_TYPE DRAFTER [SPILL]
 *   start NAME SCOPE MAX_TOKENS TEMPERATURE TOKEN...    step    end NAME */
#include "snug.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { NAMES = 64, MOST_TOKENS = 4096, SHOWN_LOGITS = 16 };

typedef struct Record {
    snug_job *job;
    uint32_t vocabulary, count;
    int32_t tokens[MOST_TOKENS];
    uint64_t digest; /* FNV-1a, of all logits */
    float first_logits[SHOWN_LOGITS];
} Record;

static bool take(void *user, const snug_token *token) {
    Record *notes = user;
    if (token->id < 0) {
        return true;
    }
    if (notes->count == 0) {
        memcpy(notes->first_logits, token->logits, sizeof notes->first_logits);
    }
    notes->tokens[notes->count++] = token->id;
    const uint8_t *bytes = (const uint8_t *)token->logits;
    for (size_t i = 0; i < notes->vocabulary * sizeof(float); i++) {
        notes->digest = (notes->digest ^ bytes[i]) * UINT64_C(0x100000001b3);
    }
    return true;
}

static void start(snug_session *session, Record *notes, char *line) {
    snug_generate_options options = SNUG_GENERATE_OPTIONS_INIT;
    options.cache_scope = strtoul(line, &line, 10);
    options.max_tokens = strtol(line, &line, 10);
    options.temperature = strtof(line, &line);
    options.ignore_end_tokens = true;
    options.on_token = take;
    options.user = notes;
    int32_t prompt[MOST_TOKENS];
    size_t count = 0;
    while (*line == ' ' && count < MOST_TOKENS) {
        prompt[count++] = (int32_t)strtol(line, &line, 10);
    }
    notes->count = 0;
    notes->digest = 0;
    const snug_status status = snug_job_start(session, prompt, count, &options, &notes->job, NULL);
    printf("{\"status\": %d, \"admitted\": %d}\n", status, notes->job != NULL);
}

static void step(snug_session *session, const Record *all) {
    const bool worked = snug_session_step(session);
    snug_session_use use = SNUG_SESSION_USE_INIT;
    snug_session_read_use(session, &use);
    printf("{\"worked\": %d, \"reserved\": %u, \"cached\": %u, ", worked, use.reserved_tokens,
           use.cached_tokens);
    printf("\"in_memory\": %" PRIu64 ", \"room\": %" PRIu64 ", \"read_back\": %" PRIu64
           ", \"jobs\": [",
           use.cache_bytes, snug_plan_describe(snug_session_plan(session))->cache_bytes,
           use.spill_read_bytes);
    const char *separator = "";
    for (int i = 0; i < NAMES; i++) {
        if (all[i].job != NULL) {
            printf("%s[%d, %u, %d]", separator, i, all[i].count, snug_job_done(all[i].job));
            separator = ", ";
        }
    }
    printf("]}\n");
}

static void end(Record *notes) {
    snug_result result = SNUG_RESULT_INIT;
    const snug_status status = snug_job_end(notes->job, &result, NULL);
    notes->job = NULL;
    printf("{\"status\": %d, \"finish\": %d, \"reused\": %u, \"accepted\": %u, \"drafted\": %u, "
           "\"digest\": %" PRIu64 ", \"tokens\": [",
           status, result.finish, result.reused_tokens, result.accepted_tokens,
           result.drafted_tokens, notes->digest);
    for (uint32_t i = 0; i < notes->count; i++) {
        printf("%s%d", i > 0 ? ", " : "", notes->tokens[i]);
    }
    printf("], \"logits\": [");
    for (int i = 0; i < SHOWN_LOGITS; i++) {
        printf("%s%.9g", i > 0 ? ", " : "", notes->first_logits[i]);
    }
    printf("]}\n");
}

static void obey(snug_session *session, uint32_t vocabulary) {
    static Record all[NAMES];
    static char line[8 * MOST_TOKENS];
    while (fgets(line, sizeof line, stdin) != NULL) {
        char *rest = line + strcspn(line, " ");
        Record *notes = &all[strtoul(rest, &rest, 10) % NAMES];
        notes->vocabulary = vocabulary;
        if (strncmp(line, "start", strlen("start")) == 0) {
            start(session, notes, rest);
        } else if (strncmp(line, "end", strlen("end")) == 0) {
            end(notes);
        } else {
            step(session, all);
        }
        (void)fflush(stdout);
    }
}

int main(int argc, char **argv) {
    if (argc != 9 && argc != 10) {
        return SNUG_BAD_USAGE;
    }
    snug_plan_options options = SNUG_PLAN_OPTIONS_INIT;
    options.devices = argv[2];
    options.context = (uint32_t)strtoul(argv[3], NULL, 10);
    options.sequences = (uint32_t)strtoul(argv[4], NULL, 10);
    options.cache_tokens = (uint32_t)strtoul(argv[5], NULL, 10);
    options.draft_tokens = (uint32_t)strtoul(argv[6], NULL, 10);
    options.cache_type_k = options.cache_type_v = argv[7];
    options.drafter = argv[8];
    /* A drafter that is named always drafts, whatever it gains on a tiny model. */
    options.least_draft_tokens = strcmp(argv[8], "auto") != 0 ? options.draft_tokens : 0;
    options.spill = argv[9];
    options.batch = 32;
    options.threads = 1;
    options.snapshots = true;
    snug_model *model = NULL;
    snug_plan *plan = NULL;
    snug_session *session = NULL;
    snug_error error = {0};
    if (snug_model_open(argv[1], NULL, &model, &error) == SNUG_OK &&
        snug_plan_create(model, &options, &plan, &error) == SNUG_OK &&
        snug_session_create(plan, NULL, &session, &error) == SNUG_OK) {
        obey(session, snug_model_describe(model)->vocabulary);
    } else {
        (void)fprintf(stderr, "%s\n", error.message);
    }
    snug_session_free(session);
    snug_plan_free(plan);
    snug_model_close(model);
    return (int)error.status;
}
