#include "chat/conversation.h"

#include "chat/reply_style.h"

#include <string.h>

typedef struct arrangement {
    composer *work;
    arena *scratch;
    const chat_request *request;
    const call_links *links;
    chat_message *first, **end;
    uint32_t next_index; /* of the message that follows the last one read, in the request */
} arrangement;

static void insert(arrangement *list, chat_message **place, chat_message message) {
    chat_message *made = arena_alloc(list->scratch, sizeof *made);
    list->work->out_of_memory |= made == NULL;
    if (made != NULL) {
        *made = message;
        made->next = *place;
        *place = made;
        list->end = place == list->end ? &made->next : list->end;
    }
}

static bool has_calls(const chat_message *message) {
    return message->calls.data.count > 0;
}

static uint32_t call_count(const arrangement *list, uint32_t index) {
    return value_array_length(value_get(&list->request->messages->items[index], "tool_calls"));
}

/* ---- Reading ---- */

/* gpt-oss's template refuses an answer that quotes a marker. It cannot find one that a hidden byte
 * splits. */
static void append_text(composer *work, chat_message *message, jinja_input *to, text_view text) {
    const bool is_trusted = message->role == ROLE_SYSTEM || message->role == ROLE_ASSISTANT;
    const uint8_t writer = is_trusted ? WRITER_TRUSTED : WRITER_FOREIGN;
    while (message->role == ROLE_ASSISTANT) {
        const char *marker = memmem(text.data, text.length, "<|", 2);
        if (marker == NULL || !compose_repairs(work, REPAIR_HIDE_MARKERS)) {
            break;
        }
        const size_t split = (size_t)(marker - text.data) + 1;
        compose_append(work, to, compose_text(writer, text_slice(text, 0, split)));
        compose_append(work, to, compose_text(WRITER_HIDDEN, TEXT_LITERAL("_")));
        text = text_slice(text, split, text.length);
    }
    compose_append(work, to, compose_text(writer, text));
}

static void append_content(composer *work, chat_message *message, text_view text) {
    for (size_t i = 0; i < text.length && !message->has_text; i++) {
        message->has_text = !is_blank(text.data[i]);
    }
    append_text(work, message, &message->content, text);
}

static void read_content(composer *work, chat_message *message) {
    const value *content = value_get(message->source, "content");
    if (request_has_parts(message->source)) {
        message->keeps_parts = !work->is_skeleton;
        message->content = compose_word("");
        for (uint32_t i = 0; i < content->count; i++) {
            append_content(work, message, value_text(request_part_text(&content->items[i])));
        }
    } else if (value_as_string(content) != NULL) {
        append_content(work, message, value_text(content));
    } else if (content != NULL) {
        message->has_text = true;
        message->content = compose_value(WRITER_FOREIGN, content);
    }
}

/* What a template drops of the assistant's messages, the model was trained without. Mistral's shows
 * the system message only in a question that ends the conversation. */
static bool must_be_shown(const arrangement *list, const chat_message *message, uint32_t index) {
    const chat_request *request = list->request;
    if (message->role == ROLE_SYSTEM && index == 0 && request->variant->moves_system) {
        const message_role last = request_role(request_last_message(request));
        return last == ROLE_USER || last == ROLE_SYSTEM;
    }
    return message->role != ROLE_ASSISTANT;
}

static jinja_input skeleton_content(arrangement *list, const chat_message *message,
                                    uint32_t index) {
    if (!must_be_shown(list, message, index)) {
        return compose_word("Text");
    }
    const jinja_input tag = compose_tag(list->work);
    const value_kind kind = message->content.data.kind;
    return kind == VALUE_STRING ? tag
                                : compose_single(list->work, kind == VALUE_ARRAY ? NULL : "a", tag);
}

static chat_message read_message(arrangement *list, uint32_t index) {
    composer *work = list->work;
    const value *source = &list->request->messages->items[index];
    const value *reasoning = request_reasoning(source);
    chat_message message = {.source = source, .role = request_role(source)};
    read_content(work, &message);
    if (work->is_skeleton && message.has_text) {
        message.content = skeleton_content(list, &message, index);
    }
    if (reasoning != NULL) {
        append_text(work, &message, &message.reasoning, value_text(reasoning));
    }
    if (work->is_skeleton && message.reasoning.data.count > 0) {
        message.reasoning = compose_word("Thought");
    }
    if (list->request->leaves_answer_open && source == request_last_message(list->request)) {
        compose_append(work, &message.content,
                       compose_text(WRITER_TRUSTED, TEXT_LITERAL(OPEN_ANSWER_TAG)));
    }
    list->next_index = index + 1;
    return message;
}

static void give_to_user(chat_message *message) {
    message->was_system = message->role == ROLE_SYSTEM;
    message->role = ROLE_USER;
    message->source = NULL;
    message->keeps_parts = false;
}

static void add_result(arrangement *list, uint32_t index) {
    composer *work = list->work;
    chat_message result = read_message(list, index);
    result.answered = list->links[index].answered;
    if ((result.answered == NULL && compose_repairs(work, REPAIR_ORPHANS_AS_USER)) ||
        compose_repairs(work, REPAIR_CALLS_AS_TEXT)) {
        const value *name = result.answered != NULL ? past_call_name(result.answered)
                                                    : value_get(result.source, "name");
        jinja_input text = compose_word("Result of ");
        compose_append(work, &text,
                       name != NULL ? compose_value(WRITER_FOREIGN, name) : compose_word("a tool"));
        compose_append(work, &text, compose_word(":\n"));
        compose_append(work, &text, result.content);
        result = (chat_message){.role = ROLE_USER, .content = text, .has_text = true};
    } else if (result.content.data.kind != VALUE_STRING &&
               compose_repairs(work, REPAIR_TEXT_RESULTS)) {
        result.content = compose_json(work, result.content);
    }
    insert(list, list->end, result);
}

/* Whether its results are added with it, and not where the request has them. */
static bool brings_results(const arrangement *list, const past_call *call) {
    const repair_set repairs = list->work->repairs;
    return (repairs & REPAIR_BIT(REPAIR_RESULTS_AFTER_CALLS)) ||
           ((repairs & REPAIR_BIT(REPAIR_ONE_CALL)) && call_count(list, call->message) > 1);
}

static void add_results_of(arrangement *list, const past_call *call) {
    for (uint32_t at = call->first_result; at != 0; at = list->links[at].next_result) {
        if (at != list->next_index) {
            list->work->applicable |= REPAIR_BIT(REPAIR_RESULTS_AFTER_CALLS);
        }
        list->next_index = at + 1;
        if (brings_results(list, call)) {
            add_result(list, at);
        }
    }
}

static void add_with_calls(arrangement *list, chat_message message, const past_call *calls,
                           uint32_t count) {
    composer *work = list->work;
    const bool as_text = compose_repairs(work, REPAIR_CALLS_AS_TEXT);
    message.has_text |= as_text;
    message.calls = compose_container(work, VALUE_ARRAY, count);
    for (uint32_t i = 0; i < count; i++) {
        if (as_text) {
            compose_paragraph(work, &message.content, past_call_as_text(work, &calls[i]));
        } else {
            compose_add(&message.calls, NULL, past_call_compose(work, &calls[i]));
        }
    }
    insert(list, list->end, message);
    for (uint32_t i = 0; i < count; i++) {
        add_results_of(list, &calls[i]);
    }
}

static void add_message(arrangement *list, uint32_t index) {
    chat_message message = read_message(list, index);
    const uint32_t count = call_count(list, index);
    const uint32_t step = count > 1 && compose_repairs(list->work, REPAIR_ONE_CALL) ? 1 : count;
    if (count == 0) {
        insert(list, list->end, message);
    }
    for (uint32_t i = 0; i < count; i += step) {
        add_with_calls(list, message, &list->links[index].calls[i], step);
        message = (chat_message){.role = message.role};
    }
}

static void read_messages(arrangement *list) {
    static const message_role continuation[] = {ROLE_ASSISTANT, ROLE_USER};
    const value *messages = list->request->messages;
    for (uint32_t i = 0; i < messages->count && !list->work->out_of_memory; i++) {
        const past_call *answered = list->links[i].answered;
        if (request_role(&messages->items[i]) != ROLE_TOOL) {
            add_message(list, i);
        } else if (answered == NULL || !brings_results(list, answered)) {
            add_result(list, i);
        }
    }
    for (size_t i = 0; list->request->is_continued && i < COUNT_OF(continuation); i++) {
        insert(list, list->end,
               (chat_message){
                   .role = continuation[i], .content = compose_word("More"), .has_text = true});
    }
}

/* ---- Rearranging ---- */

static void join_next(composer *work, chat_message *message) {
    const chat_message *next = message->next;
    compose_paragraph(work, &message->content, next->content);
    compose_paragraph(work, &message->reasoning, next->reasoning);
    message->has_text |= next->has_text;
    message->keeps_parts = false;
    message->was_system = next->was_system;
    message->next = next->next;
}

/* A late one stays in its place, which keeps its meaning and the cached prefix. */
static void arrange_system(arrangement *list) {
    composer *work = list->work;
    chat_message *first = list->first;
    bool is_late = false;
    for (chat_message *message = first; message != NULL; message = message->next) {
        is_late |= message->role != ROLE_SYSTEM;
        if (is_late && message->role == ROLE_SYSTEM &&
            (compose_repairs(work, REPAIR_LATE_SYSTEM_AS_USER) ||
             compose_repairs(work, REPAIR_SYSTEM_AS_USER))) {
            give_to_user(message);
        }
    }
    if (first == NULL || first->role != ROLE_SYSTEM) {
        return;
    }
    const bool as_user = compose_repairs(work, REPAIR_SYSTEM_AS_USER);
    while (first->next != NULL && first->next->role == ROLE_SYSTEM &&
           (as_user || compose_repairs(work, REPAIR_JOIN_SYSTEMS))) {
        join_next(work, first);
    }
    if (as_user) {
        give_to_user(first);
    }
}

/* An answer is not joined with calls, beside which many templates drop it. */
static bool joins_next(composer *work, const chat_message *message) {
    const chat_message *next = message->next;
    return next != NULL && next->role == message->role && !has_calls(message) && !has_calls(next) &&
           (next->role == ROLE_USER || next->role == ROLE_ASSISTANT) &&
           (message->was_system || next->was_system ||
            compose_repairs(work, REPAIR_JOIN_NEIGHBOURS));
}

static void part_content_from_calls(arrangement *list, chat_message *message) {
    composer *work = list->work;
    if (!has_calls(message) || message->content.data.count == 0 ||
        !compose_repairs(work, REPAIR_PART_CONTENT)) {
        return;
    }
    if (message->has_text && !list->request->variant->reasons_beside_calls) {
        insert(list, &message->next,
               (chat_message){.role = message->role, .calls = message->calls});
        message->calls = COMPOSE_NONE;
        return;
    }
    if (message->has_text) {
        compose_paragraph(work, &message->reasoning, message->content);
    }
    message->content = COMPOSE_NONE;
    message->has_text = false;
}

/* Templates that check for alternation count only users and answers without calls. */
static void add_fillers(arrangement *list) {
    const chat_message *before = NULL;
    for (chat_message **place = &list->first; *place != NULL; place = &(*place)->next) {
        const chat_message *message = *place;
        const bool follows_answer =
            before != NULL && before->role == ROLE_ASSISTANT && !has_calls(before);
        const bool follows_call =
            before != NULL && (before->role == ROLE_TOOL || has_calls(before));
        const bool needs_user = message->role == ROLE_ASSISTANT &&
                                (before == NULL || (follows_answer && has_calls(message)));
        if (needs_user ? compose_repairs(list->work, REPAIR_USER_FILLERS)
                       : message->role == ROLE_USER && follows_call &&
                             compose_repairs(list->work, REPAIR_ASSISTANT_FILLERS)) {
            insert(
                list, place,
                (chat_message){.role = needs_user ? ROLE_USER : ROLE_ASSISTANT, .is_filler = true});
        }
        before = (*place)->role != ROLE_SYSTEM ? *place : before;
    }
}

const chat_message *conversation_arrange(composer *work, arena *scratch,
                                         const chat_request *request, const call_links *links) {
    arrangement list = {.work = work, .scratch = scratch, .request = request, .links = links};
    list.end = &list.first;
    read_messages(&list);
    arrange_system(&list);
    for (chat_message *message = list.first; message != NULL; message = message->next) {
        part_content_from_calls(&list, message);
    }
    for (chat_message *message = list.first; message != NULL; message = message->next) {
        while (joins_next(work, message)) {
            join_next(work, message);
        }
    }
    add_fillers(&list);
    return list.first;
}
