/* Opens bundles through the public API. These stand in for the hub, the machine and the planner,
 * which parse nothing here and would need the kernels. */
#include "harness.h"

#include "engine/engine.h"
#include "engine/machine.h"
#include "hub/hub.h"

#include <sanitizer/lsan_interface.h>
#include <stdio.h>
#include <stdlib.h>

#define MAX_CHAT_MODELS 64

static TextView bundle_at_hand;

snug_status hub_locate(Ledger *ledger, const char *name, const HubRequest *request, Location *found,
                       snug_error *error) {
    (void)name, (void)request, (void)error;
    *found = (Location){.folder = bundle_open(ledger, bundle_at_hand)};
    return SNUG_OK;
}

void hub_suggest_repair(Ledger *ledger, const char *path, snug_error *error) {
    (void)ledger, (void)path, (void)error;
}

uint64_t machine_opening_bytes(uint64_t budget_bytes) {
    (void)budget_bytes;
    return FUZZ_MEMORY_BYTES;
}

uint64_t machine_process_bytes(void) {
    return 0;
}

/* No target opens a model in an engine. These keep the runtime and the kernels out of the link. */
void engine_add_model(snug_engine *engine, snug_model *model) {
    (void)engine, (void)model;
    abort();
}

void engine_remove_model(snug_engine *engine, snug_model *model) {
    (void)engine, (void)model;
    abort();
}

bool engine_extend_model_lease(snug_model *model, uint64_t bytes) {
    (void)model, (void)bytes;
    abort();
}

void engine_charge_process(snug_engine *engine, uint64_t bytes) {
    (void)engine, (void)bytes;
    abort();
}

const snug_plan_info *snug_plan_describe(const snug_plan *plan) {
    static const snug_plan_info info = {.context = 4096};
    (void)plan;
    return &info;
}

snug_status open_bundled_model(TextView input, snug_model **model, snug_error *error) {
    snug_model_options options = SNUG_MODEL_OPTIONS_INIT;
    options.tokenizer_only = true;
    bundle_at_hand = input;
    return snug_model_open("bundle", &options, model, error);
}

static size_t open_chat_models(ModelWithChat *models) {
    size_t count = 0;
    for (; count < MAX_CHAT_MODELS; count++) {
        char name[32];
        (void)snprintf(name, sizeof name, "models/%zu", count);
        const TextView input = read_fixture(name);
        if (input.data == NULL) {
            break;
        }
        snug_error error;
        ModelWithChat *next = &models[count];
        EXPECT(succeeded(open_bundled_model(input, &next->model, &error), 0, &error));
        EXPECT(succeeded(snug_chat_open(next->model, NULL, &next->chat, &error), 0, &error));
    }
    return count;
}

const ModelWithChat *take_chat_model(TextView *input) {
    static ModelWithChat models[MAX_CHAT_MODELS];
    static size_t count;
    if (count == 0) {
        __lsan_disable(); /* they stay, and hang from pages that the leak checker cannot see */
        count = open_chat_models(models);
        __lsan_enable();
        EXPECT(count > 0);
    }
    const uint8_t choice = input->length > 0 ? (uint8_t)input->data[0] : 0;
    *input = text_slice(*input, input->length > 0, input->length);
    return &models[choice % count];
}
