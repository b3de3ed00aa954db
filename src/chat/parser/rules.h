/* What a request allows in its reply: text, calls of certain tools, or JSON under a schema. */
#ifndef SNUG_CHAT_PARSER_RULES_H
#define SNUG_CHAT_PARSER_RULES_H

#include "chat/parser/syntax.h"
#include "chat/reply.h"
#include "grammar/match.h"

#define MAX_TOOLS 1024
#define MAX_TOOL_NAME_BYTES 128

typedef struct ReplyRules {
    const ReplySyntax *syntax;
    MatchSpace space;  /* the compiled schemas; `space.slots` is left to each parser */
    TableSpan tools;   /* the tools' names, as GrammarWords whose `value` is the schema's node */
    uint32_t document; /* the grammar node of the response_format, or GRAMMAR_NEVER */
    bool allows_text, allows_calls, allows_several_calls;
    bool is_constrained; /* there are tools or a document, so tokens must be masked */
} ReplyRules;

/* Reads the rules from `request`. Release `rules->space.grammar` afterwards, even on failure. */
snug_status reply_rules_read(Ledger *kept, Ledger *scratch, const ReplySyntax *syntax,
                             const ReplyRequest *request, ReplyRules *rules, snug_error *error);

/* The part of a tool's name that has been read. Start one zeroed. */
typedef struct ToolName {
    TableSpan fitting; /* the tools whose names start with those bytes */
    uint8_t length;
} ToolName;

/* Returns false, with `name` unchanged, if no tool's name continues with `byte`. */
bool tool_name_push(ToolName *name, const ReplyRules *rules, uint8_t byte);
bool tool_name_is_whole(const ToolName *name, const ReplyRules *rules);

#endif
