/* Builds a template's variables, with each string marked by who wrote it. */
#ifndef SNUG_CHAT_COMPOSE_H
#define SNUG_CHAT_COMPOSE_H

#include "base/arena.h"
#include "chat/repairs.h"
#include "jinja/jinja.h"
#include "tokenizer/marker_guard.h"

/* Marks bytes that pass through the template and are then taken out of its output. */
enum { WRITER_HIDDEN = WRITER_FOREIGN + 1 };

/* In a skeleton, each text that the prompt must show is replaced by this and a number. */
#define SKELETON_TAG "@#"

/* After a failure, what is added goes nowhere. */
typedef struct Composer {
    Arena *arena;
    RepairSet repairs;
    RepairSet applicable; /* those that changed something, or would have */
    bool is_skeleton;
    uint32_t tag_count;
    bool out_of_memory;
} Composer;

/* Ask only where the repair would change something. */
static inline bool compose_repairs(Composer *composer, Repair which) {
    composer->applicable |= REPAIR_BIT(which);
    return (composer->repairs & REPAIR_BIT(which)) != 0;
}

#define COMPOSE_NONE ((JinjaInput){.data.kind = VALUE_NULL})

JinjaInput compose_value(uint8_t writer, const Value *data);
JinjaInput compose_text(uint8_t writer, TextView text);
/* Written by the template. */
JinjaInput compose_word(const char *text);
JinjaInput compose_flag(bool truth);
JinjaInput compose_tag(Composer *composer);

JinjaInput compose_container(Composer *composer, ValueKind kind, size_t capacity);
/* Of two members with one key, a template sees the value of the later. */
void compose_add(JinjaInput *container, const char *key, JinjaInput item);
JinjaInput compose_single(Composer *composer, const char *key, JinjaInput item);

/* `text` may be none. A piece that is no string is written as JSON. Copies of a text must not both
 * be appended to. */
void compose_append(Composer *composer, JinjaInput *text, JinjaInput piece);
JinjaInput compose_json(Composer *composer, JinjaInput data);
/* Appends a text as another paragraph. Either may be none or empty. */
void compose_paragraph(Composer *composer, JinjaInput *text, JinjaInput more);
/* Appends a text whose pieces are all strings, as valid UTF-8. */
bool compose_flatten(const JinjaInput *text, Buffer *bytes);

#endif
