#include "server/intake.h"

#include "base/json.h"
#include "base/utf8.h"
#include "os/host.h"
#include "os/pages.h"

#include <string.h>
#include <time.h>

/* A first try covers a body of one-digit token ids, which needs the most for its length. */
#define FIRST_TRY_BYTES MIB
#define FIRST_TRY_BYTES_PER_BODY_BYTE 32
#define ROOM_GROWTH_FACTOR 4
/* Scratch leaves this fraction of a try's room to what the request keeps. */
#define KEPT_FRACTION 8
/* Few texts have as many bytes to a token. No more of a prediction is tokenized. */
#define PREDICTION_BYTES_PER_TOKEN 8

static bool parse_body(RequestParser *parser, TextView body) {
    snug_error error;
    const snug_status status =
        json_parse(parser->arena, "the body", body.data, body.length, &parser->body, &error);
    if (status == SNUG_NO_FIT) {
        return parser_check_status(parser, status, &error);
    }
    if (status != SNUG_OK) {
        return REJECT(parser->rejection, REJECTED_INVALID_JSON, NULL, "%s", error.message);
    }
    return parser->body->kind == VALUE_OBJECT ||
           REJECT(parser->rejection, REJECTED_INVALID_JSON, NULL, "the body must be a JSON object");
}

/* Returns the working memory that the parsed body leaves: at least 1, as 0 would mean no limit. */
static uint64_t working_bytes_left(const RequestParser *parser) {
    const Ledger *ledger = parser->arena->ledger;
    return size_max(ledger->limit - atomic_load(&ledger->used), 1);
}

static bool check_prompt_length(const Choice *choice, Rejection *rejection) {
    const char *name = choice->request->prompt_parameter;
    const uint32_t context = snug_plan_describe(choice->request->served->plan)->context;
    if (choice->prompt_tokens > context) {
        rejection_set(rejection, REJECTED_CONTEXT_EXCEEDED, name,
                      "the prompt has %zu tokens, but this model's maximum context length is %u "
                      "tokens. Shorten it, or start the server with a larger -c",
                      choice->prompt_tokens, context);
        rejection->prompt_tokens = choice->prompt_tokens;
        rejection->context_tokens = context;
        return false;
    }
    return choice->prompt_tokens > 0 ||
           REJECT(rejection, REJECTED_INVALID_VALUE, name, "the prompt has no tokens");
}

static int32_t *allocate_prompt(Choice *choice, Rejection *rejection) {
    if (check_prompt_length(choice, rejection)) {
        const size_t bytes = choice->prompt_tokens * sizeof *choice->prompt;
        choice->prompt = request_alloc(choice->request->ledger, bytes, rejection);
    }
    return (int32_t *)choice->prompt;
}

static bool copy_token_ids(Choice *choice, const Value *ids, Rejection *rejection) {
    const char *name = choice->request->prompt_parameter;
    const uint32_t vocabulary = snug_model_describe(choice->request->served->model)->vocabulary;
    choice->prompt_tokens = ids->count;
    int32_t *prompt = allocate_prompt(choice, rejection);
    for (uint32_t i = 0; prompt != NULL && i < ids->count; i++) {
        int64_t id;
        if (!value_as_integer(&ids->items[i], &id) || id < 0 || id >= vocabulary) {
            return REJECT(rejection, REJECTED_INVALID_VALUE, name,
                          "item %u of '%s' is not a token id from 0 to %u", i, name,
                          vocabulary - 1);
        }
        prompt[i] = (int32_t)id;
    }
    return prompt != NULL;
}

/* Counts the text's tokens, and keeps them as the prompt if they are no more than `capacity`. */
static bool tokenize_up_to(Choice *choice, TextView text, size_t capacity,
                           const RequestParser *parser) {
    int32_t *ids = ledger_alloc(parser->arena->ledger, capacity * sizeof *ids);
    snug_error error;
    const snug_status status =
        ids == NULL ? FAIL_MEMORY(parser->arena->ledger, "the prompt", &error)
                    : snug_tokenize_within(choice->request->served->model, text.data, text.length,
                                           0, working_bytes_left(parser), ids, capacity,
                                           &choice->prompt_tokens, &error);
    bool valid = parser_check_status(parser, status, &error) && ids != NULL &&
                 check_prompt_length(choice, parser->rejection);
    if (valid && choice->prompt_tokens <= capacity) {
        int32_t *prompt = allocate_prompt(choice, parser->rejection);
        valid = prompt != NULL && memcpy(prompt, ids, choice->prompt_tokens * sizeof *ids);
    }
    ledger_free(ids);
    return valid;
}

static bool tokenize_text(Choice *choice, TextView text, const RequestParser *parser) {
    const char *name = choice->request->prompt_parameter;
    if (!utf8_is_valid(text)) {
        return REJECT(parser->rejection, REJECTED_INVALID_VALUE, name, "'%s' is not valid Unicode",
                      name);
    }
    choice->prompt_characters = utf8_count(text);
    /* A text seldom has more tokens than bytes, apart from those that the model puts around it. */
    const uint32_t context = snug_plan_describe(choice->request->served->plan)->context;
    return tokenize_up_to(choice, text, size_min(text.length + 16, context), parser) &&
           (choice->prompt != NULL || tokenize_up_to(choice, text, choice->prompt_tokens, parser));
}

/* Gives the request's options the prediction's tokens, up to a context of them. */
static bool tokenize_prediction(const RequestParser *parser) {
    Request *request = parser->request;
    const uint32_t context = snug_plan_describe(request->served->plan)->context;
    const TextView text = parser->prediction;
    if (text.length == 0) {
        return true;
    }
    /* A character that this cuts in two becomes U+FFFD, which is only a wrong guess. */
    const size_t length = size_min(text.length, (uint64_t)context * PREDICTION_BYTES_PER_TOKEN);
    const size_t capacity = size_min(length + 1, context);
    int32_t *ids = ledger_alloc(parser->arena->ledger, capacity * sizeof *ids);
    size_t count = 0;
    snug_error error;
    const snug_status status =
        ids == NULL
            ? FAIL_MEMORY(parser->arena->ledger, "the prediction", &error)
            : snug_tokenize_within(request->served->model, text.data, length,
                                   SNUG_TOKENIZE_NO_BOS | SNUG_TOKENIZE_NO_SPECIAL,
                                   working_bytes_left(parser), ids, capacity, &count, &error);
    count = size_min(count, capacity);
    int32_t *kept = parser_check_status(parser, status, &error) && ids != NULL
                        ? request_alloc(request->ledger, count * sizeof *ids, parser->rejection)
                        : NULL;
    if (kept != NULL) {
        request->options.prediction = memcpy(kept, ids, count * sizeof *ids);
        request->options.prediction_count = count;
    }
    ledger_free(ids);
    return kept != NULL;
}

/* Renders the prompt into a snug_turn, which also tracks the answer, so each choice needs one. */
static bool create_turn(Choice *choice, const RequestParser *parser, uint64_t max_bytes) {
    const ServedModel *served = choice->request->served;
    Rejection *rejection = parser->rejection;
    if (served->chat == NULL) {
        return REJECT(rejection, REJECTED_NO_CHAT_TEMPLATE, NULL, "%s", served->chat_error);
    }
    snug_turn_options options = SNUG_TURN_OPTIONS_INIT;
    options.working_bytes = working_bytes_left(parser);
    snug_error error;
    const snug_status status = snug_turn_create_from_value(served->chat, parser->conversation,
                                                           &options, &choice->options.turn, &error);
    if (!parser_check_status(parser, status, &error)) {
        return false;
    }
    const snug_turn_info *turn = snug_turn_describe(choice->options.turn);
    choice->prompt = turn->tokens;
    choice->prompt_tokens = turn->token_count;
    if (!check_prompt_length(choice, rejection)) {
        return false;
    }
    if (turn->held_bytes > max_bytes) {
        return REJECT(rejection, REJECTED_TOO_LARGE, NULL,
                      "the request's tools and schema take %s, and the limit is %s. Send fewer",
                      size_format(turn->held_bytes).text, size_format(max_bytes).text);
    }
    if (!ledger_charge(choice->request->ledger, turn->held_bytes)) {
        return REJECT_NO_MEMORY(rejection);
    }
    choice->turn_bytes = turn->held_bytes;
    return true;
}

static bool add_choice(const Intake *intake, const RequestParser *parser) {
    Request *request = parser->request;
    const uint32_t index = request->choice_count++,
                   per_prompt = (uint32_t)request->answers_per_prompt;
    Choice *choice = &request->choices[index];
    *choice = (Choice){.request = request, .options = request->options};
    snug_generate_options *options = &choice->options;
    options->seed += index % per_prompt;
    options->cache_scope = intake->cache_scope;
    options->no_prefix_cache = !request->cache_prompt;
    (void)os_random_name(choice->id, CHOICE_ID_LENGTH);
    if (!request->has_seed && os_random(&options->seed, sizeof options->seed) != 0) {
        return REJECT(parser->rejection, REJECTED_SERVER_ERROR, NULL,
                      "the system gave no random seed; send a 'seed'");
    }
    if (parser->conversation != NULL) {
        return create_turn(choice, parser, intake->sizes->request_bytes);
    }
    const Value *prompt = &parser->prompts[index / per_prompt];
    return prompt->kind == VALUE_STRING ? tokenize_text(choice, value_text(prompt), parser)
                                        : copy_token_ids(choice, prompt, parser->rejection);
}

static bool check_queue_space(const Intake *intake, uint64_t choices, Rejection *rejection) {
    return intake->queued + choices <= intake->sizes->slots + intake->sizes->queue ||
           REJECT_BUSY(rejection, "its queue is full");
}

static bool add_choices(const Intake *intake, const RequestParser *parser) {
    Request *request = parser->request;
    Rejection *rejection = parser->rejection;
    const uint64_t count = (uint64_t)request->answers_per_prompt * parser->prompt_count;
    const uint32_t limit =
        (uint32_t)size_min(intake->sizes->slots + intake->sizes->queue, MAX_CHOICES);
    if (count > limit) {
        const char *name = request->answers_per_prompt > 1 ? request->answers_parameter
                                                           : request->prompt_parameter;
        return REJECT(rejection, REJECTED_INVALID_VALUE, name,
                      "'%s' makes %llu answers, and a request may have %u. Send several requests",
                      name, (unsigned long long)count, limit);
    }
    if (check_queue_space(intake, count, rejection)) {
        request->choices = request_alloc(request->ledger, count * sizeof(Choice), rejection);
    }
    bool valid = request->choices != NULL;
    while (valid && request->choice_count < count) {
        valid = add_choice(intake, parser);
        /* Returns this choice's freed scratch to the system, before the next takes its own. */
        os_trim_heap();
    }
    return valid;
}

/* Reads the body with `scratch_bytes`, which the caller has charged to the requests' memory. */
static Request *read_request(const Intake *intake, TextView body, uint64_t scratch_bytes,
                             Rejection *rejection) {
    Request *request = request_alloc(&intake->memory->ledger, sizeof *request, rejection);
    if (request == NULL) {
        return NULL;
    }
    *request = (Request){.answers_per_prompt = 1,
                         .top_logprobs = -1,
                         .cache_prompt = true,
                         .ledger = &intake->memory->ledger,
                         .created = time(NULL)};
    os_mutex_init(&request->logs_lock);
    Ledger working;
    ledger_init(&working, scratch_bytes);
    Arena arena = {.ledger = &working};
    RequestParser parser = {.registry = intake->registry,
                            .arena = &arena,
                            .has_most_scratch = scratch_bytes == intake->sizes->working_bytes,
                            .rejection = rejection,
                            .request = request,
                            .prompt_count = 1};
    if (!parse_body(&parser, body) || !intake->dialect->parse(&parser) ||
        !tokenize_prediction(&parser) || !add_choices(intake, &parser)) {
        request_free(request);
        request = NULL;
    }
    arena_release(&arena);
    os_trim_heap();
    return request;
}

static Request *try_to_read(const Intake *intake, TextView body, uint64_t room,
                            Rejection *rejection) {
    const uint64_t scratch = size_min(room - room / KEPT_FRACTION, intake->sizes->working_bytes);
    if (!ledger_charge(&intake->memory->ledger, scratch)) {
        (void)REJECT_NO_MEMORY(rejection);
        return NULL;
    }
    Request *request = read_request(intake, body, scratch, rejection);
    ledger_refund(&intake->memory->ledger, scratch);
    return request;
}

Request *intake_read(const Intake *intake, TextView body, IntakeProgress *progress,
                     Rejection *rejection) {
    if (!check_queue_space(intake, 1, rejection)) {
        return NULL;
    }
    const uint64_t most_scratch = intake->sizes->working_bytes;
    const uint64_t ample = most_scratch + most_scratch / (KEPT_FRACTION - 1) + 1;
    if (progress->room == 0) {
        progress->room =
            size_min(FIRST_TRY_BYTES + body.length * FIRST_TRY_BYTES_PER_BODY_BYTE, ample);
    }
    const bool was_refused = request_memory_was_refused(intake->memory, progress->ticket);
    for (;;) {
        const uint64_t room = size_min(request_memory_room(intake->memory), progress->room);
        if (room < progress->room && !was_refused) {
            progress->ticket = request_memory_ask(intake->memory, progress->room);
            return NULL;
        }
        Request *request = try_to_read(intake, body, room, rejection);
        if (rejection->kind != REJECTED_NO_MEMORY || room < progress->room) {
            return request;
        }
        *rejection = (Rejection){0};
        /* Past `ample`, the room that is lacking is for the prompts of many choices. */
        progress->room = room < ample ? size_min(room * ROOM_GROWTH_FACTOR, ample) : room * 2;
    }
}
