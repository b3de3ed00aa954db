#include "engine/speculation/round.h"

#include "chat/reply.h"

#include <math.h>

#define MOST_CHILDREN 5
/* No pass is so cheap that a guess with a lower chance would be worth its row. */
#define LEAST_CHANCE 0.01F
/* Even a drafter that is sure of itself is taken to miss this share of its blur. */
#define BLIND_SHARE 0.1F

/* Writes the path to a node after its job's text, and returns both together. */
static Tokens text_at(const Round *round, uint16_t node) {
    const snug_job *job = round->jobs[round->tree.nodes[node].job].job;
    int32_t *tokens = job->sequence->tokens;
    return (Tokens){tokens, job->length + tree_path(&round->tree, node, tokens + job->length)};
}

static Reply *constrained_reply(const snug_job *job) {
    Reply *reply = job->output.reply;
    return reply != NULL && reply_is_constrained(reply) ? reply : NULL;
}

static bool is_worth_adding(const Round *round, const Guess *parent, float odds) {
    return parent->depth < round->least_guesses || parent->chance * odds >= LEAST_CHANCE;
}

static GuessSource find_match(const Speculator *speculator, const snug_job *job, Tokens text,
                              SuffixMatch *match) {
    const Tokens prediction = {job->options.prediction, (uint32_t)job->options.prediction_count};
    *match = (SuffixMatch){0};
    const bool is_predicted =
        suffix_find_in_prediction(text, text.count - job->prompt_length, prediction, match);
    bool is_repeated = suffix_find(text, text, match);
    if (job->sequence->owner.private_job == 0) {
        is_repeated |= history_find(&speculator->history, job->sequence->owner.scope, text, match);
    }
    return is_predicted && !is_repeated ? FROM_PREDICTION : FROM_TEXT;
}

/* Appends up to `most` tokens to `text`, whose memory has room for them, and returns their number.
 */
static uint32_t continue_text(const Speculator *speculator, const snug_job *job, Tokens text,
                              uint32_t most, GuessSource *source, uint32_t *matched) {
    int32_t *path = job->sequence->tokens + job->length;
    const uint32_t depth = text.count - job->length;
    Reply *reply = constrained_reply(job);
    const uint32_t forced = reply != NULL ? reply_guess_forced(reply, path, depth, most) : 0;
    SuffixMatch match;
    *source = find_match(speculator, job, text, &match);
    *matched = match.length;
    if (forced > 0 && (match.length < SUFFIX_MOST_MATCH || *match.following.ids != path[depth])) {
        *source = FROM_SCHEMA;
        return forced;
    }
    /* A match that runs into the end of the text goes on with its own guesses, as a loop does. */
    const bool loops = match.following.ids + match.following.count == text.ids + text.count;
    const uint32_t count = loops ? most : (uint32_t)size_min(most, match.following.count);
    for (uint32_t i = 0; i < count; i++) {
        path[depth + i] = match.following.ids[i];
    }
    return reply != NULL && count > 0
               ? (uint32_t)size_sub(reply_check_guesses(reply, path, depth + count), depth)
               : count;
}

void propose_from_text(Speculator *speculator, uint16_t node) {
    Round *round = &speculator->round;
    const RoundJob *own = &round->jobs[round->tree.nodes[node].job];
    const snug_job *job = own->job;
    for (GuessSource source = FROM_SCHEMA; source == FROM_SCHEMA;) {
        const Tokens text = text_at(round, node);
        const uint32_t most = own->most_depth - round->tree.nodes[node].depth;
        uint32_t matched;
        const uint32_t count =
            most > 0 ? continue_text(speculator, job, text, most, &source, &matched) : 0;
        for (uint32_t i = 0; i < count; i++) {
            const Odds odds = odds_of_text(job->draft.records, source, matched + i);
            const Guess *parent = &round->tree.nodes[node];
            /* An unlikely first guess is added too, to learn at no cost whether it was right. */
            if ((parent->depth > 0 && !is_worth_adding(round, parent, odds.value)) ||
                (node = tree_add(&round->tree, node, text.ids[text.count + i], source, odds)) ==
                    NO_NODE) {
                return;
            }
        }
        if (count == 0) {
            return;
        }
    }
}

/* Ranks the tokens after a node as the job's sampler would, were these the target's logits. */
static uint32_t rank_tokens(const Round *round, uint16_t node, const float *logits,
                            Candidate ranked[MOST_CHILDREN]) {
    const snug_job *job = round->jobs[round->tree.nodes[node].job].job;
    const Tokens text = text_at(round, node);
    logits = job_adjust_logits(job, logits, round->limits.vocabulary, text.count);
    return sampler_rank(&job->sampler, logits, text.ids, text.count, ranked, MOST_CHILDREN);
}

/* Siblings exclude each other, so their odds may not add up to more than 1. */
static void limit_siblings(GuessTree *tree, uint16_t parent) {
    Guess *nodes = tree->nodes;
    float sum = 0;
    for (uint16_t at = nodes[parent].first_child; at != NO_NODE; at = nodes[at].next_sibling) {
        sum += nodes[at].odds.value;
    }
    for (uint16_t at = nodes[parent].first_child; at != NO_NODE; at = nodes[at].next_sibling) {
        nodes[at].odds.value /= fmaxf(sum, 1);
    }
}

/* The target's noisy logits are the drafter's, off by about its blur. So a softmax at that
 * temperature tells how likely each token is to come first there. */
void propose_from_logits(Speculator *speculator, uint16_t node, const float *logits) {
    Round *round = &speculator->round;
    GuessTree *tree = &round->tree;
    Guess *parent = &tree->nodes[node];
    const float blur = speculator->drafter.ops->blur;
    Candidate ranked[MOST_CHILDREN];
    const uint32_t count = rank_tokens(round, node, logits, ranked);
    float weights[MOST_CHILDREN], total = 0;
    for (uint32_t i = 0; i < count; i++) {
        total += weights[i] = expf((ranked[i].logit - ranked[0].logit) / blur);
    }
    parent->is_expanded = true;
    const uint16_t from_text = parent->first_child;
    const float support =
        from_text != NO_NODE ? tree->nodes[from_text].text_odds.value * fminf(blur, 1) : 0;
    if (from_text != NO_NODE) {
        tree->nodes[from_text].odds = odds_of_model(speculator->records, 0, false, support * blur);
    }
    for (uint32_t i = 0; i < count; i++) {
        const float confidence = weights[i] / total * (1 - BLIND_SHARE * blur);
        uint16_t child = tree_find(tree, node, ranked[i].id);
        const Odds odds =
            odds_of_model(speculator->records, confidence, i == 0, child != NO_NODE ? support : 0);
        if (child != NO_NODE) {
            tree->nodes[child].odds = odds;
        } else if (i == 0 || is_worth_adding(round, parent, odds.value)) {
            child = tree_add(tree, node, ranked[i].id, FROM_MODEL, odds);
        }
        parent->favourite = i == 0 ? child : parent->favourite;
    }
    limit_siblings(tree, node);
}
