/* Compiles schemas and tools into a reply, and feeds it tokens: random ones that its mask allows,
 * or those of a text. */
#include "harness.h"

#include "base/json.h"
#include "chat/format.h"
#include "engine/model.h"

#include <stdlib.h>
#include <string.h>

#define WORKING_BYTES (8 * MIB)
#define WALK_STEPS 24

typedef struct Exchange {
    const ModelWithChat *speaker;
    Ledger ledger;
    Arena arena;
    Reply *reply;
    Buffer content;
    Buffer arguments; /* of the last call */
    bool has_call;
} Exchange;

static bool start_reply(Exchange *at, const Value *body, TextView prompt) {
    snug_error error;
    const ReplyRequest request = {
        .body = body, .prompt = prompt.data, .prompt_length = prompt.length};
    return succeeded(reply_create(&at->ledger, &at->ledger, at->speaker->chat->variants->replies,
                                  &request, &at->reply, &error),
                     ALLOW(SNUG_BAD_USAGE) | ALLOW(SNUG_NO_FIT), &error);
}

static const Value *parse(Exchange *at, TextView text) {
    const Value *root;
    return json_parse(&at->arena, "input", text.data, text.length, &root, NULL) == SNUG_OK ? root
                                                                                           : NULL;
}

static void end_call(Exchange *at) {
    const TextView json = buffer_text(&at->arguments);
    EXPECT(!at->has_call ||
           (json.length >= 2 && json.data[0] == '{' && json.data[json.length - 1] == '}'));
    at->arguments.size = 0;
}

/* Returns whether the answer has ended. */
static bool take_parts(Exchange *at, ReplyParts parts) {
    for (size_t i = 0; i < parts.count; i++) {
        const snug_part *part = &parts.items[i];
        EXPECT(is_valid_text(part->text, part->text_length));
        if (part->kind == SNUG_PART_CONTENT) {
            (void)buffer_append(&at->content, part->text, part->text_length);
        } else if (part->kind == SNUG_PART_CALL) {
            end_call(at);
            at->has_call = true;
        } else if (part->kind == SNUG_PART_ARGUMENTS) {
            EXPECT(at->has_call);
            (void)buffer_append(&at->arguments, part->text, part->text_length);
        }
    }
    return parts.ended;
}

/* A mask must always leave a token. `preferred` is taken if it does, unless that is -1. */
static int32_t choose_token(Exchange *at, int32_t preferred, uint64_t *random) {
    if (preferred >= 0 && !reply_is_constrained(at->reply)) {
        return preferred;
    }
    const uint32_t size = tokenizer_size(at->speaker->model->tokenizer);
    float *logits = calloc(size, sizeof *logits);
    int32_t forced[16];
    const uint32_t forced_count = reply_guess_forced(at->reply, forced, 0, COUNT_OF(forced));
    reply_mask(at->reply, logits, size);
    EXPECT(forced_count == 0 || (uint32_t)forced[0] >= size || logits[forced[0]] == 0);
    uint32_t token = preferred >= 0 ? (uint32_t)preferred : draw(random, size), tried = 0;
    for (; tried < size && logits[token] != 0; tried++) {
        token = (token + 1) % size;
    }
    free(logits);
    EXPECT(tried < size);
    return (int32_t)token;
}

static void open_exchange(Exchange *at, TextView *input) {
    *at = (Exchange){.speaker = take_chat_model(input)};
    ledger_init(&at->ledger, WORKING_BYTES);
    at->arena.ledger = at->content.ledger = at->arguments.ledger = &at->ledger;
}

static void close_exchange(Exchange *at) {
    reply_free(at->reply);
    buffer_release(&at->content);
    buffer_release(&at->arguments);
    arena_release(&at->arena);
    EXPECT(at->ledger.used == 0);
}

static void walk(Exchange *at, uint64_t random) {
    bool ended = false;
    for (int step = 0; step < WALK_STEPS && !ended; step++) {
        ended = take_parts(at, reply_push(at->reply, choose_token(at, -1, &random)));
    }
    EXPECT(!ended || parse(at, (TextView){at->content.data, at->content.size}) != NULL);
}

static Value object_of(const char *key, const Value *members, uint32_t count) {
    return (Value){.key = key, .kind = VALUE_OBJECT, .count = count, .items = members};
}

/* The input is a schema for response_format. */
void fuzz_schema(TextView input) {
    Exchange at;
    open_exchange(&at, &(TextView){"", 0});
    const Value *given = parse(&at, input);
    if (given != NULL) {
        Value schema = *given;
        schema.key = "schema";
        const Value format[] = {
            {.key = "type", .kind = VALUE_STRING, .count = 11, .string = "json_schema"},
            object_of("json_schema", &schema, 1)};
        const Value member = object_of("response_format", format, 2);
        const Value body = object_of(NULL, &member, 1);
        if (start_reply(&at, &body, TEXT_LITERAL(""))) {
            walk(&at, input.length);
        }
    }
    close_exchange(&at);
}

static void recite(Exchange *at, TextView text) {
    const snug_model *model = at->speaker->model;
    int32_t tokens[256];
    size_t count;
    EXPECT(snug_tokenize_within(model, text.data, text.length, 0, FUZZ_MEMORY_BYTES, tokens,
                                COUNT_OF(tokens), &count, NULL) == SNUG_OK);
    bool ended = false;
    for (size_t i = 0; i < size_min(count, COUNT_OF(tokens)) && !ended; i++) {
        ended = take_parts(at, reply_push(at->reply, choose_token(at, tokens[i], &(uint64_t){0})));
    }
    if (ended) {
        end_call(at);
    } else {
        (void)take_parts(at, reply_finish(at->reply));
    }
}

/* The input is a request, a prompt and the model's answer, with NULs between them. */
void fuzz_reply(TextView input) {
    Exchange at;
    open_exchange(&at, &input);
    const Value *body = parse(&at, cut_at(&input, TEXT_LITERAL("\0")));
    if (body != NULL && body->kind == VALUE_OBJECT &&
        start_reply(&at, body, cut_at(&input, TEXT_LITERAL("\0")))) {
        recite(&at, input);
    }
    close_exchange(&at);
}
