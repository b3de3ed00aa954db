/* What a request lets its answer be. */
#ifndef SNUG_CHAT_REPLY_RULES_H
#define SNUG_CHAT_REPLY_RULES_H

#include "chat/reply.h"
#include "chat/reply_style.h"
#include "grammar/match.h"

#define MAX_TOOLS 1024
#define MAX_TOOL_NAME_BYTES 128

typedef struct ReplyRules {
    const ReplyStyle *style;
    MatchSpace space;  /* without slots, which each reading brings */
    TableSpan tools;   /* their names, as words that mean the nodes of their arguments */
    uint32_t document; /* the node of the response_format, or GRAMMAR_NEVER */
    bool allows_text, allows_calls, allows_several_calls;
} ReplyRules;

/* Release `rules` after a failure too. */
snug_status reply_rules_read(Ledger *kept, Ledger *scratch, const ReplyStyle *style,
                             const ReplyRequest *request, ReplyRules *rules, snug_error *error);
void reply_rules_release(ReplyRules *rules);

/* The start of a tool's name. Start one zeroed. */
typedef struct ToolName {
    TableSpan fitting; /* the tools that start so */
    uint8_t length;
} ToolName;

/* False, with `name` unchanged, if no tool's name goes on so. */
bool tool_name_push(ToolName *name, const ReplyRules *rules, uint8_t byte);
bool tool_name_is_whole(const ToolName *name, const ReplyRules *rules);

static inline bool reply_rules_constrain(const ReplyRules *rules) {
    return rules->tools.count > 0 || rules->document != GRAMMAR_NEVER;
}

#endif
