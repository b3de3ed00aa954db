#include "chat/format.h"

#include <string.h>

#include "base/json.h"
#include "base/size.h"
#include "base/whole_file.h"
#include "chat/prompt/request.h"
#include "tokenizer/internal.h"

#define PROBE_BYTES MIB
#define SOUGHT "PROBE-4711"
#define OTHER "PROBE-4712"
#define SAYS(role, text) "{\"role\": \"" role "\", \"content\": \"" text "\"}"
#define CALLS(text)                                                                                \
    "{\"role\": \"assistant\", \"content\": \"" text                                               \
    "\", \"tool_calls\": [{\"id\": \"123456789\", "                                                \
    "\"type\": \"function\", \"function\": {\"name\": \"" OTHER "\", \"arguments\": {}}}]}, "      \
    "{\"role\": \"tool\", \"tool_call_id\": \"123456789\", \"name\": \"f\", \"content\": \"b\"}"
#define REQUEST(messages) "{\"messages\": [" messages "]}"
#define AFTER_QUESTION(messages) REQUEST(SAYS("user", "a") "," messages)

static const char with_string[] = REQUEST(SAYS("user", SOUGHT));
static const char with_parts[] =
    REQUEST("{\"role\": \"user\", \"content\": [{\"type\": \"text\", \"text\": \"" SOUGHT "\"}]}");
static const char with_system[] = REQUEST(SAYS("system", SOUGHT) "," SAYS("user", "a") "," SAYS(
    "assistant", OTHER) "," SAYS("user", "b"));
static const char with_text_and_call[] = AFTER_QUESTION(CALLS(SOUGHT));
static const char with_finished_turn[] =
    AFTER_QUESTION(CALLS(SOUGHT) "," SAYS("assistant", "c") "," SAYS("user", "d"));

typedef struct Prober {
    const snug_chat *chat;
    const ChatVariant *variant;
    RepairSet repairs;
    Ledger ledger;
    bool hit_limit; /* a test rendering hit a limit, so the remaining ones are skipped */
} Prober;

static const char *find(const JinjaOutput *output, const char *text) {
    return output->text.size > 0 ? memmem(output->text.data, output->text.size, text, strlen(text))
                                 : NULL;
}

/* Returns an empty output if the template fails. */
static JinjaOutput render_probe(Prober *prober, const char *json) {
    Arena arena = {.ledger = &prober->ledger};
    const Value *body;
    ChatRequest request;
    JinjaOutput output = {0};
    if (!prober->hit_limit &&
        json_parse(&arena, "a probe", json, strlen(json), &body, NULL) == SNUG_OK &&
        request_check(prober->chat, body, &request, NULL) == SNUG_OK) {
        request.variant = prober->variant;
        request.repairs = prober->repairs;
        (void)adapt_render_again(&request, &prober->ledger, &output);
        prober->hit_limit = output.hit_limit;
    }
    arena_release(&arena);
    return output;
}

/* A template that knows only strings prints a list of parts as Python would, and one that knows
 * only parts prints nothing of a string. */
static void probe_content(Prober *prober, ChatVariant *variant) {
    variant->takes_strings = variant->takes_parts = true;
    JinjaOutput of_string = render_probe(prober, with_string);
    JinjaOutput of_parts = render_probe(prober, with_parts);
    variant->takes_strings = find(&of_string, SOUGHT) != NULL;
    variant->takes_parts = find(&of_parts, SOUGHT) != NULL &&
                           (!variant->takes_strings ||
                            text_equals(buffer_text(&of_string.text), buffer_text(&of_parts.text)));
    jinja_output_release(&of_string);
    jinja_output_release(&of_parts);
}

/* Where `text` first occurs in the prompt of the request `json`, or -1 if it does not. */
static ptrdiff_t offset_in(Prober *prober, const char *json, const char *text) {
    JinjaOutput output = render_probe(prober, json);
    const char *found = find(&output, text);
    const ptrdiff_t offset = found != NULL ? found - (const char *)output.text.data : -1;
    jinja_output_release(&output);
    return offset;
}

static void probe_template(const snug_chat *chat, ChatVariant *variant) {
    Prober prober = {.chat = chat, .variant = variant};
    ledger_init(&prober.ledger, PROBE_BYTES);
    probe_content(&prober, variant);
    /* Some templates fail without a list of tools. */
    prober.repairs = REPAIR_BIT(REPAIR_EMPTY_TOOLS);
    const ptrdiff_t answer = offset_in(&prober, with_system, OTHER);
    variant->moves_system = answer >= 0 && offset_in(&prober, with_system, SOUGHT) > answer;
    variant->reasons_beside_calls = offset_in(&prober, with_text_and_call, SOUGHT) >= 0 &&
                                    offset_in(&prober, with_finished_turn, OTHER) >= 0 &&
                                    offset_in(&prober, with_finished_turn, SOUGHT) < 0;
}

#define BAICHUAN_USER_ID 195
#define BAICHUAN_ASSISTANT_ID 196

static snug_status add_token_variable(snug_chat *chat, const char *name, TextView spelling,
                                      snug_error *error) {
    if (spelling.length == 0 || chat->token_variable_count == MAX_TOKEN_VARIABLES) {
        return SNUG_OK;
    }
    Value *variable = &chat->token_variables[chat->token_variable_count++];
    *variable = (Value){.kind = VALUE_STRING, .count = (uint32_t)spelling.length};
    variable->key = arena_copy_text(&chat->arena, name, strlen(name));
    variable->string = arena_copy_text(&chat->arena, spelling.data, spelling.length);
    return variable->key != NULL && variable->string != NULL
               ? SNUG_OK
               : FAIL_MEMORY(chat->arena.ledger, "the chat format", error);
}

static snug_status add_named_tokens(snug_chat *chat, const Value *names, snug_error *error) {
    for (uint32_t i = 0; names != NULL && names->kind == VALUE_OBJECT && i < names->count; i++) {
        const Value *item = &names->items[i], *content = value_get(item, "content");
        const char *ending = strrchr(item->key, '_');
        if (ending != NULL && ending > item->key && strcmp(ending, "_token") == 0) {
            const TextView spelling = value_text(content != NULL ? content : item);
            TRY(add_token_variable(chat, item->key, spelling, error));
        }
    }
    return SNUG_OK;
}

/* Defines bos_token and the like. The configuration's names come last, and so take priority. */
static snug_status add_token_variables(snug_chat *chat, const ChatModel *model, const Value *config,
                                       snug_error *error) {
    const Tokenizer *tokenizer = model->tokenizer;
    const bool is_configured = value_get(config, "eos_token") != NULL;
    const struct {
        const char *name;
        int32_t id;
    } roles[] = {
        {"bos_token", is_configured ? tokenizer->bos : model->special->bos},
        {"eos_token", model->special->end_count > 0 ? model->special->ends[0] : -1},
        {"pad_token", tokenizer->padding},
        {"unk_token", tokenizer->model.unknown},
    };
    for (size_t i = 0; i < COUNT_OF(roles); i++) {
        if (roles[i].id >= 0 && (uint32_t)roles[i].id < tokenizer_size(tokenizer)) {
            TRY(add_token_variable(chat, roles[i].name,
                                   token_table_text(&tokenizer->model.table, roles[i].id), error));
        }
    }
    TRY(add_named_tokens(chat, config, error));
    return add_named_tokens(chat, value_get(config, "extra_special_tokens"), error);
}

static snug_status open_variant(snug_chat *chat, const ChatModel *model, TextView text,
                                ChatVariant *variant, snug_error *error) {
    Ledger *ledger = chat->arena.ledger;
    if (text.length > 0) {
        TRY(jinja_compile(ledger, text, &variant->compiled, error));
        variant->text = arena_copy_text(&chat->arena, text.data, text.length);
        if (variant->text == NULL) {
            return FAIL_MEMORY(ledger, "the chat format", error);
        }
        probe_template(chat, variant);
    }
    TRY(marker_guard_init(&variant->guard, ledger, model->tokenizer, text, error));
    return reply_format_create(ledger, model->tokenizer, model->special, variant->text,
                               &variant->replies, error);
}

static snug_status open_template_file(snug_chat *chat, const ChatModel *model, const char *path,
                                      snug_error *error) {
    Buffer text = {.ledger = chat->arena.ledger};
    File *file;
    const uint64_t max_bytes = 2 * JINJA_MAX_SOURCE_BYTES; /* the file may be UTF-16 */
    snug_status status = whole_file_open(text.ledger, path, max_bytes, &file, error);
    if (status == SNUG_OK) {
        status = whole_file_read(file, true, &text, error);
    }
    file_close(file);
    if (status == SNUG_OK && text.size == 0) {
        status = FAIL(error, SNUG_BAD_USAGE, "the chat template %s is empty", path);
    } else if (status == SNUG_OK) {
        status = open_variant(chat, model, buffer_text(&text), chat->variants, error);
        if (status != SNUG_OK) {
            error_prefix(error, "the chat template %s", path);
        }
    }
    buffer_release(&text);
    if (status == SNUG_BAD_MODEL) {
        /* The user chose this file, so the checkpoint is not at fault. */
        status = SNUG_BAD_USAGE;
        if (error != NULL) {
            error->status = status;
        }
    }
    return status;
}

/* Opens the format of a model that has no template, but starts each role with one token. GGUF files
 * from other converters lack Baichuan's role ids, but all Baichuans use the same ids. */
static snug_status open_role_ids(snug_chat *chat, const ChatModel *model, snug_error *error) {
    const Checkpoint *checkpoint = model->checkpoint;
    int64_t user = BAICHUAN_USER_ID, assistant = BAICHUAN_ASSISTANT_ID;
    const bool has_ids =
        chat_role_ids_find(checkpoint, &user, &assistant) ||
        value_is_string(value_get(checkpoint->settings, "general.architecture"), "baichuan");
    if (!has_ids || size_max(user, assistant) >= tokenizer_size(chat->tokenizer)) {
        return FAIL(error, SNUG_BAD_MODEL,
                    "%s has no chat template, so it may be a base model that only continues text. "
                    "Use its instruct version, or give a template with --chat-template-file FILE",
                    checkpoint->path);
    }
    chat->user_id = (int32_t)user;
    chat->assistant_id = (int32_t)assistant;
    TRY(open_variant(chat, model, TEXT_LITERAL(""), chat->variants, error));
    uint8_t *barred_writers = chat->variants->guard.barred_writers;
    barred_writers[user] = barred_writers[assistant] = WRITER_TRUSTED;
    return SNUG_OK;
}

static snug_status open_own_template(snug_chat *chat, const ChatModel *model, TextView text,
                                     ChatVariant *variant, snug_error *error) {
    snug_error cause;
    /* Some converters store only the name of a format. */
    const snug_status status = memchr(text.data, '{', text.length) != NULL
                                   ? open_variant(chat, model, text, variant, &cause)
                                   : FAIL(&cause, SNUG_BAD_MODEL, "it is not Jinja");
    if (status == SNUG_OK) {
        return SNUG_OK;
    }
    return FAIL(error, status, "the chat template of %s: %s%s", model->checkpoint->path,
                cause.message,
                status == SNUG_BAD_MODEL ? ". Give another with --chat-template-file FILE" : "");
}

static snug_status open_format(snug_chat *chat, const ChatModel *model, const char *template_file,
                               Arena *scratch, snug_error *error) {
    ChatTemplates templates;
    TRY(chat_templates_find(scratch, model->checkpoint, &templates, error));
    TRY(add_token_variables(chat, model, templates.config, error));
    if (template_file != NULL) {
        return open_template_file(chat, model, template_file, error);
    }
    if (templates.texts[TEMPLATE_DEFAULT].length == 0) {
        return open_role_ids(chat, model, error);
    }
    for (int i = 0; i < TEMPLATE_VARIANTS; i++) {
        if (templates.texts[i].length > 0) {
            TRY(open_own_template(chat, model, templates.texts[i], &chat->variants[i], error));
        }
    }
    return SNUG_OK;
}

snug_status chat_format_open(Ledger *ledger, const ChatModel *model, const char *template_file,
                             snug_chat **chat, snug_error *error) {
    snug_chat *opened = ledger_alloc(ledger, sizeof *opened);
    if (opened == NULL) {
        return FAIL_MEMORY(ledger, "the chat format", error);
    }
    opened->arena.ledger = ledger;
    opened->tokenizer = model->tokenizer;
    Arena scratch = {.ledger = ledger};
    const snug_status status = open_format(opened, model, template_file, &scratch, error);
    arena_release(&scratch);
    if (status == SNUG_OK) {
        *chat = opened;
    } else {
        snug_chat_close(opened);
    }
    return status;
}

void snug_chat_close(snug_chat *chat) {
    if (chat == NULL) {
        return;
    }
    for (int variant = 0; variant < TEMPLATE_VARIANTS; variant++) {
        reply_format_free(chat->variants[variant].replies);
        marker_guard_release(&chat->variants[variant].guard);
        jinja_free(chat->variants[variant].compiled);
    }
    arena_release(&chat->arena);
    ledger_free(chat);
}
