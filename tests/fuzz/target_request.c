/* Reads the input as the body of a request to the server, as far as its prompts and grammars. */
#include "harness.h"

#include "base/json.h"
#include "server/assets.h"
#include "server/dialects/openai.h"
#include "server/intake.h"

#include <string.h>

/* The fuzzer is linked without the web page, whose size the server's limits include. */
const size_t server_assets_bytes = 0;

/* There is no session either, so every loan within the server's own limit is granted. */
snug_status snug_session_borrow(snug_session *session, uint64_t bytes, snug_error *error) {
    (void)session, (void)bytes, (void)error;
    return SNUG_OK;
}

static void check_rejection(const Dialect *dialect, const Rejection *rejection) {
    EXPECT(rejection->http_status >= 400 && rejection->http_status < 500);
    char text[8 * sizeof rejection->message];
    Window window = {.data = text, .capacity = sizeof text};
    JsonWriter out = window_writer(&window);
    dialect->write_error(&out, rejection);
    EXPECT(window.length <= sizeof text && is_valid_text(text, window.length));
    Ledger ledger;
    ledger_init(&ledger, FUZZ_MEMORY_BYTES);
    Arena arena = {.ledger = &ledger};
    const Value *root;
    EXPECT(json_parse(&arena, "the answer", text, window.length, &root, NULL) == SNUG_OK);
    arena_release(&arena);
}

void fuzz_request(TextView input) {
    const ModelWithChat *loaded = take_chat_model(&input);
    const ServedModel served = {.model = loaded->model,
                                .chat = loaded->chat,
                                .name = "model",
                                .defaults = SNUG_GENERATE_OPTIONS_INIT,
                                .seeded = true};
    /* Three places allow several choices, but too few to make one input slow. */
    const ServerSizes sizes = server_sizes_for(&(ServerOptions){.slots = 1, .queue = 2},
                                               snug_plan_describe(NULL)->context);
    RequestMemory memory;
    request_memory_init(&memory, &sizes);
    request_memory_attach(&memory, NULL);
    const bool has_prompt = memmem(input.data, input.length, "\"prompt\"", 8) != NULL;
    const Intake intake = {.dialect = has_prompt ? &openai_completions : &openai_chat,
                           .registry = &(ModelRegistry){&served},
                           .sizes = &sizes,
                           .memory = &memory};
    Rejection rejection = {0};
    IntakeProgress progress = {0};
    Request *request;
    while ((request = intake_read(&intake, input, &progress, &rejection)) == NULL &&
           rejection.kind == NOT_REJECTED) {
        EXPECT(request_memory_settle(&memory, NULL));
    }
    if (request == NULL) {
        check_rejection(intake.dialect, &rejection);
    } else {
        EACH_CHOICE(request, choice) {
            for (size_t i = 0; i < choice->prompt_tokens; i++) {
                EXPECT((uint32_t)choice->prompt[i] < snug_model_describe(served.model)->vocabulary);
            }
        }
        request_free(request);
    }
    EXPECT(request_memory_used(&memory) == 0);
}
