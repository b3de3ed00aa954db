/* Builds a chat template's variables. Each string is marked with its writer (who it came from), so
 * that text from a user or a tool cannot be tokenized as a special token. */
#ifndef SNUG_CHAT_PROMPT_COMPOSE_H
#define SNUG_CHAT_PROMPT_COMPOSE_H

#include "base/arena.h"
#include "chat/prompt/request.h"
#include "jinja/jinja.h"
#include "tokenizer/marker_guard.h"

/* The writer of bytes that pass through the template and are then removed from its output. */
enum { WRITER_HIDDEN = WRITER_FOREIGN + 1 };

/* To find texts that a template drops, a "skeleton" of the conversation is rendered, in which each
 * text that must reach the prompt is replaced by this tag, a number and "#". */
#define SKELETON_TAG "@#"

/* The state of building a template's variables. Once `out_of_memory` is set, nothing is added. */
typedef struct Composer {
    Arena *arena;
    const ChatRequest *request;
    RepairSet repairs;
    RepairSet applicable; /* the repairs that changed something, or would have if enabled */
    bool is_skeleton;
    uint32_t tag_count;
    bool out_of_memory;
} Composer;

/* Returns whether `repair` (a change to the conversation, to suit a template) is enabled, and
 * records it as applicable. Call this only where the repair would change something. */
static inline bool compose_use_repair(Composer *composer, Repair repair) {
    composer->applicable |= REPAIR_BIT(repair);
    return (composer->repairs & REPAIR_BIT(repair)) != 0;
}

#define COMPOSE_NONE ((JinjaInput){.data.kind = VALUE_NULL})

/* A value from the request, whose strings cannot become special tokens. */
JinjaInput compose_foreign(const Value *data);
JinjaInput compose_text(uint8_t writer, TextView text);
/* A string that counts as written by the template. */
JinjaInput compose_literal(const char *text);
JinjaInput compose_flag(bool truth);

JinjaInput compose_container(Composer *composer, ValueKind kind, size_t capacity);
/* Adds an item, for which `container` must have room. Of two equal keys, the later one wins. */
void compose_add(JinjaInput *container, const char *key, JinjaInput item);
/* A container of one item: an object, or an array if `key` is NULL. */
JinjaInput compose_single(Composer *composer, const char *key, JinjaInput item);

/* Appends to `text`, which may be COMPOSE_NONE. An item that is not a string is written as JSON.
 * Copies of a text share storage, so append to only one of them. */
void compose_append(Composer *composer, JinjaInput *text, JinjaInput item);
JinjaInput compose_json(Composer *composer, JinjaInput data);
/* Appends `more` after a blank line. Either text may be COMPOSE_NONE or empty. */
void compose_paragraph(Composer *composer, JinjaInput *text, JinjaInput more);
/* Appends `text`, whose parts must all be strings, to `bytes` as valid UTF-8. */
bool compose_flatten(const JinjaInput *text, Buffer *bytes);

JinjaInput variables_compose(Composer *composer);

#endif
