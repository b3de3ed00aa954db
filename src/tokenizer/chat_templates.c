#include "tokenizer/chat_templates.h"

#include "base/json.h"
#include "base/size.h"
#include "base/text_view.h"
#include "base/whole_file.h"

/* This GGUF key's array alternates names, such as bos_token, with those tokens' spellings. */
#define NAMED_TOKENS_KEY OWN_KEY("named_tokens")
#define MAX_NAMED_TOKENS 256

static const struct {
    const char *name, *file_name, *gguf_key;
} variants[TEMPLATE_VARIANTS] = {
    {"default", "chat_template.jinja", "tokenizer.chat_template"},
    {"tool_use", "additional_chat_templates/tool_use.jinja", "tokenizer.chat_template.tool_use"},
};

static snug_status read_own_file(Arena *arena, Folder *folder, const char *name, TextView *text,
                                 snug_error *error) {
    Buffer contents = {.ledger = arena->ledger};
    snug_status status = whole_file_read_named(folder, name, true, &contents, error);
    if (status == SNUG_OK && contents.size > 0) {
        *text = (TextView){arena_copy_text(arena, contents.data, contents.size), contents.size};
        status = text->data != NULL ? SNUG_OK : FAIL_MEMORY(arena->ledger, name, error);
    }
    buffer_release(&contents);
    return status;
}

static bool has_any(const ChatTemplates *templates) {
    return templates->texts[TEMPLATE_DEFAULT].length + templates->texts[TEMPLATE_TOOL_USE].length >
           0;
}

/* "chat_template" may be a string, a list of names and templates, or an object of templates. */
static void read_setting(const Value *config, ChatTemplates *templates) {
    const Value *setting = value_get(config, "chat_template");
    for (int variant = 0; variant < TEMPLATE_VARIANTS; variant++) {
        const Value *text = variant == TEMPLATE_DEFAULT && value_as_string(setting) != NULL
                                ? setting
                                : value_get(setting, variants[variant].name);
        for (uint32_t i = 0; i < value_array_length(setting); i++) {
            if (value_is_string(value_get(&setting->items[i], "name"), variants[variant].name)) {
                text = value_get(&setting->items[i], "template");
            }
        }
        templates->texts[variant] = value_text(text);
    }
}

static snug_status read_folder(Arena *arena, Folder *folder, ChatTemplates *templates,
                               snug_error *error) {
    TRY(json_read_named(arena, folder, "tokenizer_config.json", NULL, &templates->config, error));
    for (int variant = 0; variant < TEMPLATE_VARIANTS; variant++) {
        TRY(read_own_file(arena, folder, variants[variant].file_name, &templates->texts[variant],
                          error));
    }
    if (!has_any(templates)) {
        read_setting(templates->config, templates);
    }
    if (!has_any(templates)) {
        const Value *processor_config;
        TRY(json_read_named(arena, folder, "chat_template.json", NULL, &processor_config, error));
        read_setting(processor_config, templates);
    }
    return SNUG_OK;
}

static snug_status read_named_tokens(Arena *arena, const Value *list, ChatTemplates *templates,
                                     snug_error *error) {
    const size_t count = value_array_length(list) / 2;
    if (count == 0) {
        return SNUG_OK;
    }
    Value *config = arena_alloc(arena, (count + 1) * sizeof *config);
    if (config == NULL) {
        return FAIL_MEMORY(arena->ledger, "the chat template's tokens", error);
    }
    *config = (Value){.kind = VALUE_OBJECT, .count = (uint32_t)count, .items = config + 1};
    for (size_t i = 0; i < count; i++) {
        config[1 + i] = list->items[2 * i + 1];
        config[1 + i].key = value_text(&list->items[2 * i]).data;
    }
    templates->config = config;
    return SNUG_OK;
}

snug_status chat_templates_find(Arena *arena, const Checkpoint *checkpoint,
                                ChatTemplates *templates, snug_error *error) {
    *templates = (ChatTemplates){0};
    if (checkpoint->format != FORMAT_GGUF) {
        return read_folder(arena, checkpoint->folder, templates, error);
    }
    for (int variant = 0; variant < TEMPLATE_VARIANTS; variant++) {
        templates->texts[variant] =
            value_text(value_get(checkpoint->settings, variants[variant].gguf_key));
    }
    return read_named_tokens(arena, value_get(checkpoint->settings, NAMED_TOKENS_KEY), templates,
                             error);
}

bool chat_role_ids_find(const Checkpoint *checkpoint, int64_t *user, int64_t *assistant) {
    const bool gguf = checkpoint->format == FORMAT_GGUF;
    const Value *ids = gguf ? checkpoint->settings : checkpoint->generation;
    const char *user_key = gguf ? OWN_KEY("user_token_id") : "user_token_id";
    const char *assistant_key = gguf ? OWN_KEY("assistant_token_id") : "assistant_token_id";
    return value_as_integer(value_get(ids, user_key), user) &&
           value_as_integer(value_get(ids, assistant_key), assistant);
}

static void put_named_tokens(PairList *list, const Value *config) {
    const Value *const objects[] = {config, value_get(config, "extra_special_tokens")};
    Value items[2 * MAX_NAMED_TOKENS];
    uint32_t count = 0;
    for (size_t object = 0; object < COUNT_OF(objects); object++) {
        const Value *names = objects[object];
        for (uint32_t i = 0; names != NULL && names->kind == VALUE_OBJECT && i < names->count;
             i++) {
            const Value *item = &names->items[i], *content = value_get(item, "content");
            const Value *spelling = content != NULL ? content : item;
            if (ends_caseless(item->key, "_token") && spelling->kind == VALUE_STRING &&
                count < COUNT_OF(items)) {
                items[count++] = pair_list_string(list, text_of(item->key));
                items[count++] = pair_list_string(list, value_text(spelling));
            }
        }
    }
    Value *kept = count > 0 ? pair_list_put_array(list, NAMED_TOKENS_KEY, count) : NULL;
    if (kept != NULL) {
        memcpy(kept, items, count * sizeof *items);
    }
}

snug_status chat_templates_put(PairList *list, const Checkpoint *checkpoint, snug_error *error) {
    ChatTemplates templates;
    TRY(chat_templates_find(list->arena, checkpoint, &templates, error));
    for (int variant = 0; variant < TEMPLATE_VARIANTS; variant++) {
        if (templates.texts[variant].length > 0) {
            pair_list_put_text(list, variants[variant].gguf_key, templates.texts[variant]);
        }
    }
    Value *names = templates.texts[TEMPLATE_TOOL_USE].length > 0
                       ? pair_list_put_array(list, "tokenizer.chat_templates", 1)
                       : NULL;
    if (names != NULL) {
        names[0] = pair_list_string(list, text_of(variants[TEMPLATE_TOOL_USE].name));
    }
    put_named_tokens(list, templates.config);
    int64_t user, assistant;
    if (chat_role_ids_find(checkpoint, &user, &assistant)) {
        pair_list_put(list, OWN_KEY("user_token_id"), value_of_integer(user));
        pair_list_put(list, OWN_KEY("assistant_token_id"), value_of_integer(assistant));
    }
    return SNUG_OK;
}
