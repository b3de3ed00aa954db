/* Follows the patterns of a style's routes through the bytes of an answer. */
#ifndef SNUG_CHAT_REPLY_LEADS_H
#define SNUG_CHAT_REPLY_LEADS_H

#include "chat/reply_rules.h"

#define MAX_LEADS MAX_ROUTES
#define MAX_FRAME_BLANKS 12 /* in a row, in a pattern or between two */

/* The routes that the latest bytes may be the start of. Start one zeroed, with its place. */
typedef struct RouteLeads {
    struct {
        uint8_t route, position;
    } items[MAX_LEADS];
    ToolName tool;
    uint32_t sure; /* a bit for each route that, at this place, cannot be meant as text */
    uint8_t count;
    uint8_t place;     /* where they began */
    uint8_t last;      /* their latest byte */
    uint8_t blanks;    /* in a row */
    bool is_long;      /* they have more than one byte */
    bool has_tag;      /* they are past the opening tag of a sure call */
    bool is_committed; /* they cannot be text any more */
} RouteLeads;

/* Before the first byte. */
void leads_add_route(RouteLeads *leads, uint8_t route, bool is_sure);
/* Those that the byte leaves. */
RouteLeads leads_follow(const RouteLeads *leads, const ReplyRules *rules, uint8_t byte);
/* The index of a route whose pattern is complete, or -1. */
int leads_arrival(const RouteLeads *leads, const ReplyStyle *style);

static inline bool leads_are_sure(const RouteLeads *leads, uint8_t route) {
    return leads->is_committed || (leads->sure >> route & 1) != 0;
}

#endif
