/* Writes a plan as JSON, for the server's /plan and for the program's --json. Both functions add
 * members to an object that the caller has opened. */
#ifndef SNUG_SERVER_PLAN_JSON_H
#define SNUG_SERVER_PLAN_JSON_H

#include "base/json_writer.h"

typedef enum PlanDetail {
    /* The summary is for the server's clients. It stays short with 64 ranks, and leaves out the
     * planner's notes, which may name this machine's files. */
    PLAN_JSON_SUMMARY,
    PLAN_JSON_FULL
} PlanDetail;

void plan_json_write(JsonWriter *out, const snug_plan *plan, PlanDetail detail);
/* Writes the main figures of the plan that a session carries out, and what the session measured. */
void plan_json_write_session(JsonWriter *out, snug_session *session);

#endif
