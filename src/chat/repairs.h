/* The ways in which a conversation can be adapted to a template. */
#ifndef SNUG_CHAT_REPAIRS_H
#define SNUG_CHAT_REPAIRS_H

#include <stdint.h>

typedef enum Repair {
    /* Where either of two repairs would satisfy a template, it gets the earlier. */
    REPAIR_USUAL_ROLES,  /* system for developer, and tool for ipython */
    REPAIR_JOIN_SYSTEMS, /* those that open the conversation */
    REPAIR_EMPTY_TOOLS,  /* a list in place of none */
    REPAIR_TOOL_DESCRIPTIONS,
    REPAIR_TEXT_DEFAULTS, /* beside a choice of values */
    REPAIR_PLAIN_SCHEMAS, /* no lists of types, null members or boolean schemas */
    REPAIR_FULL_SCHEMAS,  /* with parameters, properties, required and items */
    REPAIR_PARAMETER_DESCRIPTIONS,
    REPAIR_PARAMETER_TYPES,
    REPAIR_ADDITIONAL_PROPERTIES,
    REPAIR_FULL_CALLS, /* with a type, a function and arguments */
    REPAIR_CALL_IDS,
    REPAIR_OBJECT_ARGUMENTS,
    REPAIR_RESULTS_AFTER_CALLS,
    REPAIR_RESULT_NAMES,
    REPAIR_TEXT_RESULTS,
    REPAIR_HIDE_MARKERS, /* that the assistant quotes */
    REPAIR_LATE_SYSTEM_AS_USER,
    REPAIR_JOIN_NEIGHBOURS,
    REPAIR_USER_FILLERS,
    REPAIR_ASSISTANT_FILLERS,
    REPAIR_SPACE_FOR_EMPTY,
    REPAIR_ONE_CALL,        /* in each message */
    REPAIR_PART_CONTENT,    /* from the calls beside it */
    REPAIR_ORPHANS_AS_USER, /* results that answer no call */
    REPAIR_SYSTEM_AS_USER,
    /* These make the styles in which calls are written, which exclude each other. */
    REPAIR_NULL_CONTENT,
    REPAIR_EMPTY_CONTENT,
    REPAIR_TEXT_ARGUMENTS,
    REPAIR_CALLS_AS_TEXT, /* and their results as the user's */
    REPAIR_COUNT
} Repair;

#define FIRST_STYLE_REPAIR REPAIR_NULL_CONTENT

typedef uint64_t RepairSet;
#define REPAIR_BIT(which) ((RepairSet)1 << (which))

#endif
