#include "engine/speculation/suffix.h"

#include "base/size.h"

#include <string.h>

/* One answer may take this much of the history. */
#define MOST_ANSWER_TOKENS (HISTORY_TOKENS / 4)
/* The start of a prediction counts as a match of this many tokens. */
#define START_MATCH 4

static uint32_t common_suffix(Tokens text, const int32_t *source, uint32_t end) {
    const uint64_t most = size_min(size_min(text.count, end), SUFFIX_MOST_MATCH);
    uint32_t length = 0;
    while (length < most && source[end - 1 - length] == text.ids[text.count - 1 - length]) {
        length++;
    }
    return length;
}

bool suffix_find(Tokens text, Tokens source, SuffixMatch *best) {
    const uint32_t before = best->length;
    /* A better match must also agree just before where the best one ends, which rules out most. */
    for (uint32_t end = (uint32_t)size_sub(source.count, 1);
         end > best->length && best->length < size_min(text.count, SUFFIX_MOST_MATCH); end--) {
        if (source.ids[end - 1 - best->length] != text.ids[text.count - 1 - best->length]) {
            continue;
        }
        const uint32_t length = common_suffix(text, source.ids, end);
        if (length > best->length) {
            *best = (SuffixMatch){length, {source.ids + end, source.count - end}};
        }
    }
    return best->length > before;
}

bool suffix_find_in_prediction(Tokens text, uint32_t answered, Tokens prediction,
                               SuffixMatch *best) {
    /* Where the prediction repeats itself, the place that the answer has reached is the likeliest.
     */
    if (answered < prediction.count &&
        common_suffix(text, prediction.ids, answered) == size_min(answered, SUFFIX_MOST_MATCH)) {
        *best = (SuffixMatch){(uint32_t)size_min(answered + START_MATCH, SUFFIX_MOST_MATCH),
                              {prediction.ids + answered, prediction.count - answered}};
        return true;
    }
    return suffix_find(text, prediction, best);
}

void history_add(AnswerHistory *history, uint64_t scope, Tokens text, uint32_t answered) {
    const uint32_t prompt = text.count - answered;
    const uint32_t first = (uint32_t)size_sub(prompt, SUFFIX_MOST_MATCH);
    const uint32_t count = (uint32_t)size_min(text.count - first, MOST_ANSWER_TOKENS);
    uint32_t dropped = 0, dropped_tokens = 0;
    while (history->answer_count - dropped == HISTORY_ANSWERS ||
           history->token_count - dropped_tokens + count > HISTORY_TOKENS) {
        dropped_tokens += history->answers[dropped++].count;
    }
    history->answer_count -= dropped;
    history->token_count -= dropped_tokens;
    memmove(history->answers, history->answers + dropped,
            history->answer_count * sizeof *history->answers);
    memmove(history->tokens, history->tokens + dropped_tokens,
            history->token_count * sizeof *history->tokens);
    memcpy(history->tokens + history->token_count, text.ids + first, count * sizeof *text.ids);
    history->token_count += count;
    history->answers[history->answer_count].scope = scope;
    history->answers[history->answer_count++].count = count;
}

bool history_find(const AnswerHistory *history, uint64_t scope, Tokens text, SuffixMatch *best) {
    bool found = false;
    const int32_t *start = history->tokens + history->token_count;
    for (uint32_t i = history->answer_count; i-- > 0;) {
        const uint32_t count = history->answers[i].count;
        start -= count;
        found |=
            history->answers[i].scope == scope && suffix_find(text, (Tokens){start, count}, best);
    }
    return found;
}
