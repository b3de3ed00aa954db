/* What a request lets its answer be. */
#ifndef SNUG_CHAT_REPLY_RULES_H
#define SNUG_CHAT_REPLY_RULES_H

#include "chat/reply.h"
#include "chat/reply_style.h"
#include "grammar/match.h"

#define MAX_TOOLS 1024
#define MAX_TOOL_NAME_BYTES 128

typedef struct reply_rules {
    const reply_style *style;
    match_space space; /* without slots, which each reading brings */
    table_span tools;  /* their names, as words that mean the nodes of their arguments */
    uint32_t document; /* the node of the response_format, or GRAMMAR_NEVER */
    bool allows_text, allows_calls, allows_several_calls;
} reply_rules;

/* Release `rules` after a failure too. */
snug_status reply_rules_read(ledger *kept, ledger *scratch, const reply_style *style,
                             const reply_request *request, reply_rules *rules, snug_error *error);
void reply_rules_release(reply_rules *rules);

/* The start of a tool's name. Start one zeroed. */
typedef struct tool_name {
    table_span fitting; /* the tools that start so */
    uint8_t length;
} tool_name;

/* False, with `name` unchanged, if no tool's name goes on so. */
bool tool_name_push(tool_name *name, const reply_rules *rules, uint8_t byte);
bool tool_name_is_whole(const tool_name *name, const reply_rules *rules);

static inline bool reply_rules_constrain(const reply_rules *rules) {
    return rules->tools.count > 0 || rules->document != GRAMMAR_NEVER;
}

#endif
