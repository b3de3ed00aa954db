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
typedef struct composer {
    arena *memory;
    repair_set repairs;
    repair_set applicable; /* those that changed something, or would have */
    bool is_skeleton;
    uint32_t tag_count;
    bool out_of_memory;
} composer;

/* Ask only where the repair would change something. */
static inline bool compose_repairs(composer *work, repair which) {
    work->applicable |= REPAIR_BIT(which);
    return (work->repairs & REPAIR_BIT(which)) != 0;
}

#define COMPOSE_NONE ((jinja_input){.data.kind = VALUE_NULL})

jinja_input compose_value(uint8_t writer, const value *data);
jinja_input compose_text(uint8_t writer, text_view text);
/* Written by the template. */
jinja_input compose_word(const char *text);
jinja_input compose_flag(bool truth);
jinja_input compose_tag(composer *work);

jinja_input compose_container(composer *work, value_kind kind, size_t capacity);
/* Of two members with one key, a template sees the value of the later. */
void compose_add(jinja_input *container, const char *key, jinja_input item);
jinja_input compose_single(composer *work, const char *key, jinja_input item);

/* `text` may be none. A piece that is no string is written as JSON. Copies of a text must not both
 * be appended to. */
void compose_append(composer *work, jinja_input *text, jinja_input piece);
jinja_input compose_json(composer *work, jinja_input data);
/* Appends a text as another paragraph. Either may be none or empty. */
void compose_paragraph(composer *work, jinja_input *text, jinja_input more);
/* Appends a text whose pieces are all strings, as valid UTF-8. */
bool compose_flatten(const jinja_input *text, buffer *bytes);

#endif
