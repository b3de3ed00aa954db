#include "model/names.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#define GGUF_NAME(id, gguf_name) gguf_name,
const TensorNames gguf_names = {.prefix = "", .layer = "blk", .modules = {EACH_ROLE(GGUF_NAME)}};

uint32_t names_spellings(const TensorNames *names, WeightRole role) {
    uint32_t count = 0;
    for (const char *rest = names->modules[role]; rest; rest = strchr(rest + 1, ' ')) {
        count++;
    }
    return count;
}

TensorName names_spell(const TensorNames *names, NameChoice choice, const char *suffix) {
    const char *module = names->modules[choice.role];
    for (uint32_t i = 0; i < choice.spelling; i++) {
        module += strcspn(module, " ") + 1;
    }
    if (*module == '=') {
        module++;
        suffix = strcmp(suffix, ".weight") == 0 ? ""
                 : strcmp(suffix, ".bias") == 0 ? "_bias"
                                                : suffix;
    }
    char layer[48] = "", expert[12] = "";
    if (*module == '/') {
        module++;
    } else if (choice.role >= ROLE_FIRST_IN_LAYER) {
        snprintf(layer, sizeof layer, "%s.%" PRIu32 ".", names->layer, choice.layer);
    }
    const int before = (int)strcspn(module, "* ");
    TensorName name = {.numbered = module[before] == '*'};
    if (name.numbered) {
        snprintf(expert, sizeof expert, "%" PRIu32, choice.expert);
    }
    const char *after = module + before + name.numbered;
    snprintf(name.text, sizeof name.text, "%s%s%.*s%s%.*s%s",
             choice.role == ROLE_HEAD ? "" : names->prefix, layer, before, module, expert,
             (int)strcspn(after, " "), after, suffix);
    return name;
}

TensorNames names_resolve(const TensorNames *names) {
    TensorNames all = names->base ? names_resolve(names->base) : *names;
    all.prefix = names->prefix ? names->prefix : all.prefix;
    all.layer = names->layer ? names->layer : all.layer;
    for (WeightRole role = 0; role < ROLE_COUNT; role++) {
        all.modules[role] = names->modules[role] ? names->modules[role] : all.modules[role];
    }
    return all;
}
