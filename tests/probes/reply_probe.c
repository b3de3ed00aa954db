/* Drives replies for pytest. It prints each token's bytes in hex, and then answers each line of
 * JSON with one.
 *
 *   reply_probe VOCABULARY
 *
 *   template, prompt, body   make the reply
 *   memory                   the limit of both its ledgers
 *   tokens                   are pushed, as long as the mask allows them or `unmasked` is set
 *   seed, steps, favourites  then it walks on at random, often by one of the favourite tokens
 *   lookahead                then it starts again, and at each token it checks the lookahead over
 * up to this many against the masks, and prints the forced guesses
 */
#include "base/json.h"
#include "chat/reply.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#define MOST_TOKENS 4096
#define MOST_GUESSES 64

typedef struct Session {
    Ledger ledger;
    Tokenizer *tokenizer;
    SpecialTokens special;
    uint32_t size;
    float *logits;
    int32_t *allowed;
    char *template_text;
    ReplyFormat *format;
    uint64_t random;
    double mask_seconds, slowest_mask;
    int32_t pushed[MOST_TOKENS + 1];
    uint32_t pushed_count;
} Session;

static snug_error error;

static void check(snug_status status) {
    if (status != SNUG_OK) {
        (void)fprintf(stderr, "%s\n", error.message);
        _Exit((int)status);
    }
}

static void print_hex(const char *bytes, size_t length) {
    putchar('"');
    for (size_t i = 0; i < length; i++) {
        printf("%02x", (uint8_t)bytes[i]);
    }
    putchar('"');
}

static int64_t integer_of(const Value *command, const char *key, int64_t if_absent) {
    (void)value_as_integer(value_get(command, key), &if_absent);
    return if_absent;
}

static uint32_t draw(Session *state, uint32_t bound) {
    state->random = state->random * UINT64_C(6364136223846793005) + UINT64_C(1442695040888963407);
    return (uint32_t)(state->random >> 33) % bound;
}

static double cpu_seconds(void) {
    return (double)clock() / CLOCKS_PER_SEC;
}

static void mask(Session *state, Reply *reply) {
    memset(state->logits, 0, state->size * sizeof(float));
    const double start = cpu_seconds();
    reply_mask(reply, state->logits, state->size);
    const double seconds = cpu_seconds() - start;
    state->mask_seconds += seconds;
    state->slowest_mask = fmax(state->slowest_mask, seconds);
}

/* -1 at a dead end. */
static int32_t choose(Session *state, const Value *favourites) {
    uint32_t count = 0;
    const bool is_picky = favourites != NULL && draw(state, 5) < 2;
    for (uint32_t i = 0; is_picky && i < favourites->count; i++) {
        state->allowed[count] = (int32_t)favourites->items[i].integer;
        count += state->logits[state->allowed[count]] == 0;
    }
    for (uint32_t token = count > 0 ? state->size : 0; token < state->size; token++) {
        state->allowed[count] = (int32_t)token;
        count += state->logits[token] == 0;
    }
    return count > 0 ? state->allowed[draw(state, count)] : -1;
}

static bool print_parts(ReplyParts parts) {
    printf("[");
    for (size_t i = 0; i < parts.count; i++) {
        printf("%s[%d,", i > 0 ? "," : "", (int)parts.items[i].kind);
        print_hex(parts.items[i].text, parts.items[i].text_length);
        printf("]");
    }
    printf("]");
    return parts.ended;
}

static void run(Session *state, Reply *reply, const Value *command) {
    const Value *tokens = value_get(command, "tokens");
    const uint32_t given = tokens != NULL ? tokens->count : 0;
    const bool masks = !value_is_true(value_get(command, "unmasked"));
    const char *outcome = "length";
    state->random = integer_of(command, "seed", 0);
    state->mask_seconds = state->slowest_mask = 0;
    state->pushed_count = 0;
    printf("\"pushes\":[");
    for (int64_t i = 0; i < given + integer_of(command, "steps", 0); i++) {
        if (masks) {
            mask(state, reply);
        }
        const int32_t token = i < given ? (int32_t)tokens->items[i].integer
                                        : choose(state, value_get(command, "favourites"));
        if (token < 0 || (masks && state->logits[token] != 0)) {
            outcome = token < 0 ? "stuck" : "refused";
            break;
        }
        if (state->pushed_count < MOST_TOKENS) {
            state->pushed[state->pushed_count++] = token;
        }
        const bool ended = print_parts(reply_push(reply, token));
        printf(",");
        if (ended) {
            outcome = "ended";
            break;
        }
    }
    (void)print_parts(strcmp(outcome, "ended") != 0 ? reply_finish(reply) : (ReplyParts){0});
    printf("],\"outcome\":\"%s\",\"mask_seconds\":%f,\"slowest_mask\":%f", outcome,
           state->mask_seconds, state->slowest_mask);
}

static void require(bool holds, const char *otherwise) {
    check(holds ? SNUG_OK : FAIL(&error, SNUG_FAILED, "%s", otherwise));
}

/* What a reply says about the token after some guesses, or after really reading them. */
typedef struct Outlook {
    uint64_t mask_hash;
    uint32_t forced_count;
    int32_t forced[MOST_GUESSES];
} Outlook;

static Outlook look(Session *state, Reply *reply, const int32_t *path, uint32_t count) {
    Outlook outlook = {0};
    int32_t guesses[2 * MOST_GUESSES];
    memcpy(guesses, path, count * sizeof *path);
    outlook.forced_count = reply_guess_forced(reply, guesses, count, MOST_GUESSES);
    memcpy(outlook.forced, guesses + count, outlook.forced_count * sizeof *guesses);
    memset(state->logits, 0, state->size * sizeof(float));
    if (count > 0) {
        reply_mask_after(reply, path, count, state->logits, state->size);
    } else {
        reply_mask(reply, state->logits, state->size);
    }
    for (uint32_t token = 0; token < state->size; token++) {
        outlook.mask_hash = outlook.mask_hash * 1000003 + (state->logits[token] == 0);
    }
    for (uint32_t i = 0; i < 16; i++) {
        guesses[count] = i == 0 ? state->special.ends[0] : (int32_t)draw(state, state->size);
        require(reply_check_guesses(reply, guesses, count + 1) ==
                    count + (state->logits[guesses[count]] == 0),
                "the check of a guess disagrees with the mask");
    }
    return outlook;
}

static void run_lookahead(Session *state, Reply *reply, uint32_t most) {
    const uint32_t count = state->pushed_count;
    Outlook *real = calloc(count + 1, sizeof *real);
    reply_restart(reply);
    printf(",\"forced\":[");
    for (uint32_t at = 0; at < count; at++) {
        real[at] = look(state, reply, state->pushed, 0);
        printf("%s[", at > 0 ? "," : "");
        for (uint32_t i = 0; i < real[at].forced_count; i++) {
            printf("%s%d", i > 0 ? "," : "", real[at].forced[i]);
        }
        printf("]");
        (void)reply_push(reply, state->pushed[at]);
    }
    reply_restart(reply);
    printf("],\"forced_seconds\":[");
    for (uint32_t at = 0; at < count; at++) {
        int32_t guesses[MOST_GUESSES];
        const double start = cpu_seconds();
        (void)reply_guess_forced(reply, guesses, 0, MOST_GUESSES);
        printf("%s%f", at > 0 ? "," : "", cpu_seconds() - start);
        const uint32_t ahead = draw(state, (count - 1 - at < most ? count - 1 - at : most) + 1);
        const Outlook seen = look(state, reply, state->pushed + at, ahead);
        const Outlook *due = &real[at + ahead];
        require(seen.mask_hash == due->mask_hash && seen.forced_count == due->forced_count &&
                    memcmp(seen.forced, due->forced, sizeof seen.forced) == 0,
                "looking ahead over tokens differs from reading them");
        (void)reply_push(reply, state->pushed[at]);
    }
    printf("]");
    free(real);
}

static void use_template(Session *state, const char *text) {
    if (state->format == NULL || strcmp(text, state->template_text) != 0) {
        free(state->template_text);
        state->template_text = strdup(text);
        reply_format_free(state->format);
        check(reply_format_create(&state->ledger, state->tokenizer, &state->special, text,
                                  &state->format, &error));
    }
}

static void run_command(Session *state, const Value *command) {
    const Value *prompt = value_get(command, "prompt");
    const ReplyRequest request = {value_get(command, "body"),
                                  value_as_string(prompt),
                                  prompt != NULL ? prompt->count : 0,
                                  {0}};
    use_template(state, value_as_string(value_get(command, "template")));
    Ledger kept, scratch;
    ledger_init(&kept, integer_of(command, "memory", -1));
    ledger_init(&scratch, kept.limit);
    Reply *reply;
    const double start = cpu_seconds();
    const snug_status status =
        reply_create(&kept, &scratch, state->format, &request, &reply, &error);
    printf("{\"status\":%d,\"kept\":%" PRIu64 ",\"scratch\":%" PRIu64 ",\"create_seconds\":%f,",
           (int)status, (uint64_t)kept.used, (uint64_t)scratch.peak, cpu_seconds() - start);
    const uint64_t allocations = kept.allocations;
    if (status == SNUG_OK) {
        run(state, reply, command);
        if (value_get(command, "lookahead") != NULL) {
            run_lookahead(state, reply, integer_of(command, "lookahead", 0));
        }
    } else {
        printf("\"error\":");
        print_hex(error.message, strlen(error.message));
    }
    reply_free(reply);
    puts("}");
    check(kept.used + scratch.used == 0 && kept.allocations == allocations
              ? SNUG_OK
              : FAIL(&error, SNUG_FAILED, "a reply leaked, or allocated after its creation"));
}

static void print_vocabulary(const Session *state) {
    char *text = malloc(detokenizer_max_bytes(state->tokenizer));
    printf("{\"end\":%d,\"tokens\":[", state->special.ends[0]);
    for (uint32_t token = 0; token < state->size; token++) {
        printf("%s", token > 0 ? "," : "");
        print_hex(text, tokenizer_spell(state->tokenizer, (int32_t)token, text));
    }
    puts("]}");
    free(text);
}

int main(int count, char **arguments) {
    if (count != 2) {
        return SNUG_BAD_USAGE;
    }
    Session state = {0};
    ledger_init(&state.ledger, UINT64_MAX);
    Location where;
    Checkpoint *checkpoint;
    check(location_open(&state.ledger, arguments[1], &where, &error));
    check(checkpoint_open(&state.ledger, &where, true, &checkpoint, &error));
    check(tokenizer_load(&state.ledger, checkpoint, &state.tokenizer, &error));
    check(special_tokens_read(checkpoint, state.tokenizer, &state.special, &error));
    state.size = tokenizer_size(state.tokenizer);
    state.logits = calloc(state.size, sizeof *state.logits);
    state.allowed = calloc(state.size + 1, sizeof *state.allowed);
    print_vocabulary(&state);
    char *line = NULL;
    size_t room = 0;
    for (ssize_t length; fflush(stdout) == 0 && (length = getline(&line, &room, stdin)) > 0;) {
        Arena arena = {.ledger = &state.ledger};
        const Value *command;
        check(json_parse(&arena, "the job", line, (size_t)length, &command, &error));
        run_command(&state, command);
        arena_release(&arena);
    }
    free(line);
    free(state.logits);
    free(state.allowed);
    free(state.template_text);
    reply_format_free(state.format);
    tokenizer_free(state.tokenizer);
    checkpoint_close(checkpoint);
    return state.ledger.used == 0 ? SNUG_OK : SNUG_FAILED;
}
