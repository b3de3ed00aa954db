/* Reads the input as the body of a request to the server, as far as its prompt and its grammar. */
#include "harness.h"

#include "base/json.h"
#include "server/dialects/request.h"

#include <string.h>

static void check_rejection(const Rejection *rejection) {
    EXPECT(rejection->status >= 400 && rejection->status < 500);
    char text[8 * sizeof rejection->cause.message];
    Window out = {.data = text, .capacity = sizeof text};
    rejection_write(rejection, &out);
    EXPECT(out.length <= sizeof text && is_valid_text(text, out.length));
    Ledger ledger;
    ledger_init(&ledger, FUZZ_MEMORY_BYTES);
    Arena arena = {.ledger = &ledger};
    const Value *root;
    EXPECT(json_parse(&arena, "the answer", text, out.length, &root, NULL) == SNUG_OK);
    arena_release(&arena);
}

void fuzz_request(TextView input) {
    const ModelWithChat *chosen = take_chat_model(&input);
    const ServedModel served = {.model = chosen->model,
                                .chat = chosen->chat,
                                .name = "model",
                                .defaults = SNUG_GENERATE_OPTIONS_INIT,
                                .seeded = true,
                                .sizes = server_sizes_for(&(ServerOptions){.slots = 1, .queue = -1},
                                                          snug_plan_describe(NULL)->context)};
    Ledger ledger;
    ledger_init(&ledger, served.sizes.requests_bytes);
    Request request = {.is_chat = memmem(input.data, input.length, "\"prompt\"", 8) == NULL,
                       .ledger = &ledger};
    Rejection rejection = {0};
    if (request_read(&request, &served, input.data, input.length, &rejection)) {
        for (size_t i = 0; i < request.prompt_tokens; i++) {
            EXPECT((uint32_t)request.prompt[i] < snug_model_describe(served.model)->vocabulary);
        }
    } else {
        check_rejection(&rejection);
    }
    request_release(&request);
    EXPECT(ledger.used == 0);
}
