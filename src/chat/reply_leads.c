#include "chat/reply_leads.h"

#include <string.h>

typedef struct LeadStep {
    const ReplyRules *rules;
    const RouteLeads *now;
    RouteLeads next;
    uint8_t byte;
} LeadStep;

static const char *pattern_of(const LeadStep *step, uint8_t route) {
    return step->rules->style->routes[route].pattern;
}

static void add_lead(RouteLeads *leads, uint8_t route, size_t position) {
    if (leads->count < MAX_LEADS) {
        leads->items[leads->count].route = route;
        leads->items[leads->count++].position = position;
    }
}

void leads_add_route(RouteLeads *leads, uint8_t route, bool is_sure) {
    leads->sure |= (uint32_t)is_sure << route;
    add_lead(leads, route, 0);
}

static void keep(LeadStep *step, uint8_t route, size_t position) {
    const char *pattern = pattern_of(step, route);
    RouteLeads *next = &step->next;
    const bool is_sure = leads_are_sure(next, route);
    for (; pattern[position] != '\0' && strchr(")^!", pattern[position]) != NULL; position++) {
        next->has_tag |= pattern[position] == '^' && is_sure;
        next->is_committed |= pattern[position] == '!' && is_sure && next->place == PLACE_OPENING;
    }
    add_lead(next, route, position);
}

static void follow(LeadStep *step, uint8_t route, size_t position);

static void follow_name(LeadStep *step, uint8_t route, size_t position) {
    RouteLeads *next = &step->next;
    ToolName tool = step->now->tool;
    if (tool_name_push(&tool, step->rules, step->byte)) {
        next->tool = tool;
        keep(step, route, position);
    } else if (tool_name_is_whole(&tool, step->rules)) {
        const uint8_t before = next->count;
        follow(step, route, position + 1);
        next->is_committed |= next->count > before && next->has_tag;
    }
}

/* Keeps the leads that the byte leaves of one. */
static void follow(LeadStep *step, uint8_t route, size_t position) {
    const char *pattern = pattern_of(step, route);
    const uint8_t wanted = pattern[position], byte = step->byte;
    if (wanted == '(') {
        follow(step, route, position + 1);
        follow(step, route, strchr(pattern + position, ')') - pattern);
    } else if (wanted == ')' || (wanted == '~' && !is_blank(byte))) {
        follow(step, route, position + 1);
    } else if (wanted == '~') {
        if (step->now->blanks < MAX_FRAME_BLANKS) {
            keep(step, route, position);
        }
    } else if (wanted == '@') {
        follow_name(step, route, position);
    } else if (wanted == '#' ? is_alphanumeric(byte) : byte == wanted) {
        keep(step, route, position + 1);
    }
}

/* False once the leads that were reading a name have died, so that another may start one. */
static bool has_name(const LeadStep *step) {
    const RouteLeads *next = &step->next;
    bool found = next->tool.length > step->now->tool.length;
    for (uint8_t i = 0; i < next->count && !found; i++) {
        found =
            memchr(pattern_of(step, next->items[i].route), '@', next->items[i].position) != NULL;
    }
    return found;
}

RouteLeads leads_follow(const RouteLeads *leads, const ReplyRules *rules, uint8_t byte) {
    LeadStep step = {rules, leads, *leads, byte};
    step.next.count = 0;
    step.next.is_long = leads->last != '\0';
    step.next.last = byte;
    step.next.blanks = is_blank(byte) ? leads->blanks + 1 : 0;
    for (uint8_t i = 0; i < leads->count; i++) {
        follow(&step, leads->items[i].route, leads->items[i].position);
    }
    if (step.next.tool.length > 0 && !has_name(&step)) {
        step.next.tool = (ToolName){0};
    }
    return step.next;
}

int leads_arrival(const RouteLeads *leads, const ReplyStyle *style) {
    for (uint8_t i = 0; i < leads->count; i++) {
        if (style->routes[leads->items[i].route].pattern[leads->items[i].position] == '\0') {
            return leads->items[i].route;
        }
    }
    return -1;
}
