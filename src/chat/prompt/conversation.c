#include "chat/prompt/conversation.h"

#include <string.h>

#include "chat/parser/syntax.h"

typedef struct Arrangement {
    Composer *composer;
    Arena *scratch;
    const ChatRequest *request;
    ChatMessage *first, **end;
    uint32_t next_index; /* index in the request of the message after the last one read */
} Arrangement;

static void insert(Arrangement *list, ChatMessage **link, ChatMessage message) {
    ChatMessage *node = arena_alloc(list->scratch, sizeof *node);
    list->composer->out_of_memory |= node == NULL;
    if (node != NULL) {
        *node = message;
        node->next = *link;
        *link = node;
        list->end = link == list->end ? &node->next : list->end;
    }
}

static bool has_calls(const ChatMessage *message) {
    return message->calls.data.count > 0;
}

/* gpt-oss's template refuses an answer that quotes a special token such as <|channel|>. So
 * REPAIR_HIDE_MARKERS splits each "<|" in an answer with a byte that is removed after rendering. */
static void append_text(Composer *composer, ChatMessage *message, JinjaInput *to, TextView text) {
    const bool is_trusted = message->role == ROLE_SYSTEM || message->role == ROLE_ASSISTANT;
    const uint8_t writer = is_trusted ? WRITER_TRUSTED : WRITER_FOREIGN;
    while (message->role == ROLE_ASSISTANT) {
        const char *marker = memmem(text.data, text.length, "<|", 2);
        if (marker == NULL || !compose_use_repair(composer, REPAIR_HIDE_MARKERS)) {
            break;
        }
        const size_t split = (size_t)(marker - text.data) + 1;
        compose_append(composer, to, compose_text(writer, text_slice(text, 0, split)));
        compose_append(composer, to, compose_text(WRITER_HIDDEN, TEXT_LITERAL("_")));
        text = text_slice(text, split, text.length);
    }
    compose_append(composer, to, compose_text(writer, text));
}

static void append_content(Composer *composer, ChatMessage *message, TextView text) {
    for (size_t i = 0; i < text.length && !message->has_text; i++) {
        message->has_text = !is_blank(text.data[i]);
    }
    append_text(composer, message, &message->content, text);
}

static void read_content(Composer *composer, ChatMessage *message) {
    const Value *content = value_get(message->source, "content");
    if (request_has_parts(message->source)) {
        message->keeps_parts = !composer->is_skeleton;
        message->content = compose_literal("");
        for (uint32_t i = 0; i < content->count; i++) {
            append_content(composer, message, value_text(request_part_text(&content->items[i])));
        }
    } else if (value_as_string(content) != NULL) {
        append_content(composer, message, value_text(content));
    } else if (content != NULL) {
        message->has_text = true;
        message->content = compose_foreign(content);
    }
}

/* Whether the prompt must contain the message's text. A template may drop the assistant's text,
 * since the model was trained that way. Mistral's templates show the system message only if a
 * user's message ends the conversation. */
static bool must_be_shown(const Arrangement *list, const ChatMessage *message, uint32_t index) {
    const ChatRequest *request = list->request;
    if (message->role == ROLE_SYSTEM && index == 0 && request->variant->moves_system) {
        const MessageRole last = request_role(request_last_message(request));
        return last == ROLE_USER || last == ROLE_SYSTEM;
    }
    return message->role != ROLE_ASSISTANT;
}

static JinjaInput skeleton_content(Arrangement *list, const ChatMessage *message, uint32_t index) {
    if (!must_be_shown(list, message, index)) {
        return compose_literal("Text");
    }
    Composer *composer = list->composer;
    const char *text = arena_format(composer->arena, SKELETON_TAG "%u#", composer->tag_count++);
    composer->out_of_memory |= text == NULL;
    const JinjaInput tag = compose_literal(text != NULL ? text : "");
    const ValueKind kind = message->content.data.kind;
    return kind == VALUE_STRING ? tag
                                : compose_single(composer, kind == VALUE_ARRAY ? NULL : "a", tag);
}

static ChatMessage read_message(Arrangement *list, uint32_t index) {
    Composer *composer = list->composer;
    const Value *source = &list->request->messages->items[index];
    const Value *reasoning = request_reasoning(source);
    ChatMessage message = {.source = source, .role = request_role(source)};
    read_content(composer, &message);
    if (composer->is_skeleton && message.has_text) {
        message.content = skeleton_content(list, &message, index);
    }
    if (reasoning != NULL) {
        append_text(composer, &message, &message.reasoning, value_text(reasoning));
    }
    if (composer->is_skeleton && message.reasoning.data.count > 0) {
        message.reasoning = compose_literal("Thought");
    }
    if (list->request->leaves_answer_open && source == request_last_message(list->request)) {
        compose_append(composer, &message.content,
                       compose_text(WRITER_TRUSTED, TEXT_LITERAL(OPEN_ANSWER_TAG)));
    }
    list->next_index = index + 1;
    return message;
}

static void give_to_user(ChatMessage *message) {
    message->was_system = message->role == ROLE_SYSTEM;
    message->role = ROLE_USER;
    message->source = NULL;
    message->keeps_parts = false;
}

static void add_result(Arrangement *list, uint32_t index) {
    Composer *composer = list->composer;
    ChatMessage result = read_message(list, index);
    result.answered = list->request->links[index].answered;
    if ((result.answered == NULL && compose_use_repair(composer, REPAIR_ORPHANS_AS_USER)) ||
        compose_use_repair(composer, REPAIR_CALLS_AS_TEXT)) {
        const Value *name = result.answered != NULL ? past_call_name(result.answered)
                                                    : value_get(result.source, "name");
        JinjaInput text = compose_literal("Result of ");
        compose_append(composer, &text,
                       name != NULL ? compose_foreign(name) : compose_literal("a tool"));
        compose_append(composer, &text, compose_literal(":\n"));
        compose_append(composer, &text, result.content);
        result = (ChatMessage){.role = ROLE_USER, .content = text, .has_text = true};
    } else if (result.content.data.kind != VALUE_STRING &&
               compose_use_repair(composer, REPAIR_TEXT_RESULTS)) {
        result.content = compose_json(composer, result.content);
    }
    insert(list, list->end, result);
}

/* Whether the call's results are added straight after it, instead of where the request has them. */
static bool results_follow_call(const Arrangement *list, const PastCall *call) {
    const RepairSet repairs = list->composer->repairs;
    const Value *message = &list->request->messages->items[call->message];
    return (repairs & REPAIR_BIT(REPAIR_RESULTS_AFTER_CALLS)) ||
           ((repairs & REPAIR_BIT(REPAIR_ONE_CALL)) && request_call_count(message) > 1);
}

static void add_with_calls(Arrangement *list, ChatMessage message, const PastCall *calls,
                           uint32_t count) {
    Composer *composer = list->composer;
    const CallLinks *links = list->request->links;
    const bool as_text = compose_use_repair(composer, REPAIR_CALLS_AS_TEXT);
    message.has_text |= as_text;
    message.calls = compose_container(composer, VALUE_ARRAY, count);
    for (uint32_t i = 0; i < count; i++) {
        if (as_text) {
            compose_paragraph(composer, &message.content, past_call_as_text(composer, &calls[i]));
        } else {
            compose_add(&message.calls, NULL, past_call_compose(composer, &calls[i]));
        }
    }
    insert(list, list->end, message);
    for (uint32_t i = 0; i < count; i++) {
        for (uint32_t at = calls[i].first_result; at != 0; at = links[at].next_result) {
            if (at != list->next_index) {
                composer->applicable |= REPAIR_BIT(REPAIR_RESULTS_AFTER_CALLS);
            }
            list->next_index = at + 1;
            if (results_follow_call(list, &calls[i])) {
                add_result(list, at);
            }
        }
    }
}

static void add_message(Arrangement *list, uint32_t index) {
    ChatMessage message = read_message(list, index);
    const uint32_t count = request_call_count(message.source);
    const uint32_t step =
        count > 1 && compose_use_repair(list->composer, REPAIR_ONE_CALL) ? 1 : count;
    if (count == 0) {
        insert(list, list->end, message);
    }
    for (uint32_t i = 0; i < count; i += step) {
        add_with_calls(list, message, &list->request->links[index].calls[i], step);
        message = (ChatMessage){.role = message.role};
    }
}

static void read_messages(Arrangement *list) {
    const Value *messages = list->request->messages;
    for (uint32_t i = 0; i < messages->count && !list->composer->out_of_memory; i++) {
        const PastCall *answered = list->request->links[i].answered;
        if (request_role(&messages->items[i]) != ROLE_TOOL) {
            add_message(list, i);
        } else if (answered == NULL || !results_follow_call(list, answered)) {
            add_result(list, i);
        }
    }
    if (list->request->is_continued) {
        ChatMessage more = {
            .role = ROLE_ASSISTANT, .content = compose_literal("More"), .has_text = true};
        insert(list, list->end, more);
        more.role = ROLE_USER;
        insert(list, list->end, more);
    }
}

static void join_next(Composer *composer, ChatMessage *message) {
    const ChatMessage *next = message->next;
    compose_paragraph(composer, &message->content, next->content);
    compose_paragraph(composer, &message->reasoning, next->reasoning);
    message->has_text |= next->has_text;
    message->keeps_parts = false;
    message->was_system = next->was_system;
    message->next = next->next;
}

/* A system message in mid-conversation becomes a user's message in the same position. Moving it to
 * the front would change its meaning and invalidate the cached prefix. */
static void arrange_system(Arrangement *list) {
    Composer *composer = list->composer;
    ChatMessage *first = list->first;
    bool is_late = false;
    for (ChatMessage *message = first; message != NULL; message = message->next) {
        is_late |= message->role != ROLE_SYSTEM;
        if (is_late && message->role == ROLE_SYSTEM &&
            (compose_use_repair(composer, REPAIR_LATE_SYSTEM_AS_USER) ||
             compose_use_repair(composer, REPAIR_SYSTEM_AS_USER))) {
            give_to_user(message);
        }
    }
    if (first == NULL || first->role != ROLE_SYSTEM) {
        return;
    }
    const bool as_user = compose_use_repair(composer, REPAIR_SYSTEM_AS_USER);
    while (first->next != NULL && first->next->role == ROLE_SYSTEM &&
           (as_user || compose_use_repair(composer, REPAIR_JOIN_SYSTEMS))) {
        join_next(composer, first);
    }
    if (as_user) {
        give_to_user(first);
    }
}

/* An answer is not joined to a message with tool calls: many templates drop text beside calls. */
static bool joins_next(Composer *composer, const ChatMessage *message) {
    const ChatMessage *next = message->next;
    return next != NULL && next->role == message->role && !has_calls(message) && !has_calls(next) &&
           (next->role == ROLE_USER || next->role == ROLE_ASSISTANT) &&
           (message->was_system || next->was_system ||
            compose_use_repair(composer, REPAIR_JOIN_NEIGHBOURS));
}

static void split_content_from_calls(Arrangement *list, ChatMessage *message) {
    Composer *composer = list->composer;
    if (!has_calls(message) || message->content.data.count == 0 ||
        !compose_use_repair(composer, REPAIR_SPLIT_CONTENT)) {
        return;
    }
    if (message->has_text && !list->request->variant->reasons_beside_calls) {
        insert(list, &message->next, (ChatMessage){.role = message->role, .calls = message->calls});
        message->calls = COMPOSE_NONE;
        return;
    }
    if (message->has_text) {
        compose_paragraph(composer, &message->reasoning, message->content);
    }
    message->content = COMPOSE_NONE;
    message->has_text = false;
}

/* Inserts empty messages for templates that require roles to alternate. Those templates count only
 * users' messages and answers without tool calls. */
static void add_fillers(Arrangement *list) {
    const ChatMessage *before = NULL;
    for (ChatMessage **link = &list->first; *link != NULL; link = &(*link)->next) {
        const ChatMessage *message = *link;
        const bool follows_answer =
            before != NULL && before->role == ROLE_ASSISTANT && !has_calls(before);
        const bool follows_call =
            before != NULL && (before->role == ROLE_TOOL || has_calls(before));
        const bool needs_user = message->role == ROLE_ASSISTANT &&
                                (before == NULL || (follows_answer && has_calls(message)));
        if (needs_user ? compose_use_repair(list->composer, REPAIR_USER_FILLERS)
                       : message->role == ROLE_USER && follows_call &&
                             compose_use_repair(list->composer, REPAIR_ASSISTANT_FILLERS)) {
            const MessageRole role = needs_user ? ROLE_USER : ROLE_ASSISTANT;
            insert(list, link, (ChatMessage){.role = role, .is_filler = true});
        }
        before = (*link)->role != ROLE_SYSTEM ? *link : before;
    }
}

const ChatMessage *conversation_arrange(Composer *composer, Arena *scratch) {
    Arrangement list = {.composer = composer, .scratch = scratch, .request = composer->request};
    list.end = &list.first;
    read_messages(&list);
    arrange_system(&list);
    for (ChatMessage *message = list.first; message != NULL; message = message->next) {
        split_content_from_calls(&list, message);
    }
    for (ChatMessage *message = list.first; message != NULL; message = message->next) {
        while (joins_next(composer, message)) {
            join_next(composer, message);
        }
    }
    add_fillers(&list);
    return list.first;
}
