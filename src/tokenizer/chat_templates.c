#include "tokenizer/chat_templates.h"

#include "base/affix.h"
#include "base/json.h"
#include "base/whole_file.h"
#include "tokenizer/tokenizer_parts.h"

/* Names such as bos_token, each followed by its spelling. */
#define NAMED_TOKENS_KEY OWN_KEY("named_tokens")
#define MOST_NAMED_TOKENS 256

static const struct {
    const char *name, *file_name, *gguf_key;
} variants[TEMPLATE_VARIANTS] = {
    {"default", "chat_template.jinja", "tokenizer.chat_template"},
    {"tool_use", "additional_chat_templates/tool_use.jinja", "tokenizer.chat_template.tool_use"},
};

static snug_status read_own_file(arena *memory, folder *home, const char *name, text_view *text,
                                 snug_error *error) {
    buffer contents = {.book = memory->book};
    snug_status status = whole_file_read_named(home, name, true, &contents, error);
    if (status == SNUG_OK && contents.size > 0) {
        *text = (text_view){arena_copy_text(memory, contents.data, contents.size), contents.size};
        status = text->data != NULL ? SNUG_OK : FAIL_MEMORY(memory->book, name, error);
    }
    buffer_release(&contents);
    return status;
}

static bool has_any(const chat_templates *found) {
    return found->texts[TEMPLATE_DEFAULT].length + found->texts[TEMPLATE_TOOL_USE].length > 0;
}

/* The setting is a string, a list of names and templates, or an object of them. */
static void read_setting(const value *config, chat_templates *found) {
    const value *setting = value_get(config, "chat_template");
    for (int variant = 0; variant < TEMPLATE_VARIANTS; variant++) {
        const value *text = variant == TEMPLATE_DEFAULT && value_as_string(setting) != NULL
                                ? setting
                                : value_get(setting, variants[variant].name);
        for (uint32_t i = 0; i < value_array_length(setting); i++) {
            if (value_is_string(value_get(&setting->items[i], "name"), variants[variant].name)) {
                text = value_get(&setting->items[i], "template");
            }
        }
        found->texts[variant] = value_text(text);
    }
}

static snug_status read_folder(arena *memory, folder *home, chat_templates *found,
                               snug_error *error) {
    TRY(json_read_named(memory, home, "tokenizer_config.json", NULL, &found->config, error));
    for (int variant = 0; variant < TEMPLATE_VARIANTS; variant++) {
        TRY(read_own_file(memory, home, variants[variant].file_name, &found->texts[variant],
                          error));
    }
    if (!has_any(found)) {
        read_setting(found->config, found);
    }
    if (!has_any(found)) {
        const value *processor_config;
        TRY(json_read_named(memory, home, "chat_template.json", NULL, &processor_config, error));
        read_setting(processor_config, found);
    }
    return SNUG_OK;
}

static snug_status read_named_tokens(arena *memory, const value *list, chat_templates *found,
                                     snug_error *error) {
    const size_t count = value_array_length(list) / 2;
    if (count == 0) {
        return SNUG_OK;
    }
    value *config = arena_alloc(memory, (count + 1) * sizeof *config);
    if (config == NULL) {
        return FAIL_MEMORY(memory->book, "the chat template's tokens", error);
    }
    *config = (value){.kind = VALUE_OBJECT, .count = (uint32_t)count, .items = config + 1};
    for (size_t i = 0; i < count; i++) {
        config[1 + i] = list->items[2 * i + 1];
        config[1 + i].key = value_text(&list->items[2 * i]).data;
    }
    found->config = config;
    return SNUG_OK;
}

snug_status chat_templates_find(arena *memory, const checkpoint *source, chat_templates *found,
                                snug_error *error) {
    *found = (chat_templates){0};
    if (source->format != FORMAT_GGUF) {
        return read_folder(memory, source->home, found, error);
    }
    for (int variant = 0; variant < TEMPLATE_VARIANTS; variant++) {
        found->texts[variant] = value_text(value_get(source->settings, variants[variant].gguf_key));
    }
    return read_named_tokens(memory, value_get(source->settings, NAMED_TOKENS_KEY), found, error);
}

bool chat_role_ids_find(const checkpoint *source, int64_t *user, int64_t *assistant) {
    const bool gguf = source->format == FORMAT_GGUF;
    const value *ids = gguf ? source->settings : source->generation;
    const char *user_key = gguf ? OWN_KEY("user_token_id") : "user_token_id";
    const char *assistant_key = gguf ? OWN_KEY("assistant_token_id") : "assistant_token_id";
    return value_as_integer(value_get(ids, user_key), user) &&
           value_as_integer(value_get(ids, assistant_key), assistant);
}

/* Returns the new number of items. */
static uint32_t list_named_tokens(pair_list *list, const value *names, value *items,
                                  uint32_t count) {
    for (uint32_t i = 0; names != NULL && names->kind == VALUE_OBJECT && i < names->count; i++) {
        const value *item = &names->items[i], *content = value_get(item, "content");
        const value *spelling = content != NULL ? content : item;
        if (ends_caseless(item->key, "_token") && spelling->kind == VALUE_STRING &&
            count < 2 * MOST_NAMED_TOKENS) {
            items[count++] = pair_list_string(list, text_of(item->key));
            items[count++] = pair_list_string(list, value_text(spelling));
        }
    }
    return count;
}

static void put_named_tokens(pair_list *list, const value *config) {
    value items[2 * MOST_NAMED_TOKENS];
    uint32_t count = list_named_tokens(list, config, items, 0);
    count = list_named_tokens(list, value_get(config, "extra_special_tokens"), items, count);
    value *kept = count > 0 ? pair_list_put_array(list, NAMED_TOKENS_KEY, count) : NULL;
    if (kept != NULL) {
        memcpy(kept, items, count * sizeof *items);
    }
}

snug_status chat_templates_put(pair_list *list, const checkpoint *source, snug_error *error) {
    chat_templates found;
    TRY(chat_templates_find(list->memory, source, &found, error));
    for (int variant = 0; variant < TEMPLATE_VARIANTS; variant++) {
        if (found.texts[variant].length > 0) {
            pair_list_put_text(list, variants[variant].gguf_key, found.texts[variant]);
        }
    }
    value *names = found.texts[TEMPLATE_TOOL_USE].length > 0
                       ? pair_list_put_array(list, "tokenizer.chat_templates", 1)
                       : NULL;
    if (names != NULL) {
        names[0] = pair_list_string(list, text_of(variants[TEMPLATE_TOOL_USE].name));
    }
    put_named_tokens(list, found.config);
    int64_t user, assistant;
    if (chat_role_ids_find(source, &user, &assistant)) {
        pair_list_put(list, OWN_KEY("user_token_id"), value_of_integer(user));
        pair_list_put(list, OWN_KEY("assistant_token_id"), value_of_integer(assistant));
    }
    return SNUG_OK;
}
