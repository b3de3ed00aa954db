/* Reads the input as the body of a request to the server, as far as its prompt and its grammar. */
#include "harness.h"

#include "base/json.h"
#include "server/dialects/request.h"

#include <string.h>

static void check_rejection(const rejection *why) {
    EXPECT(why->status >= 400 && why->status < 500);
    char text[8 * sizeof why->cause.message];
    window out = {.data = text, .capacity = sizeof text};
    rejection_write(why, &out);
    EXPECT(out.length <= sizeof text && is_valid_text(text, out.length));
    ledger book;
    ledger_init(&book, FUZZ_MEMORY_BYTES);
    arena memory = {.book = &book};
    const value *root;
    EXPECT(json_parse(&memory, "the answer", text, out.length, &root, NULL) == SNUG_OK);
    arena_release(&memory);
}

void fuzz_request(text_view input) {
    const model_with_chat *chosen = take_chat_model(&input);
    const served offer = {.model = chosen->model,
                          .chat = chosen->chat,
                          .name = "model",
                          .defaults = SNUG_GENERATE_OPTIONS_INIT,
                          .seeded = true,
                          .sizes = server_sizes_for(&(server_wishes){.slots = 1, .queue = -1},
                                                    snug_plan_describe(NULL)->context)};
    ledger book;
    ledger_init(&book, offer.sizes.requests_bytes);
    request asked = {.is_chat = memmem(input.data, input.length, "\"prompt\"", 8) == NULL,
                     .book = &book};
    rejection why = {0};
    if (request_read(&asked, &offer, input.data, input.length, &why)) {
        for (size_t i = 0; i < asked.prompt_tokens; i++) {
            EXPECT((uint32_t)asked.prompt[i] < snug_model_describe(offer.model)->vocabulary);
        }
    } else {
        check_rejection(&why);
    }
    request_release(&asked);
    EXPECT(book.used == 0);
}
