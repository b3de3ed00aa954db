/* The stages are in llama.cpp's order: repeat penalty, top-k, top-p, min-p, then temperature. Each
 * filter drops the worst candidates, so a heap with the worst on top replaces a sort. */
#include "sampling/sampler.h"

#include "base/size.h"

#include <float.h>
#include <math.h>
#include <string.h>

/* The limit on biases and penalties: far above any real use, yet no sum of them overflows. */
#define MAX_ADJUSTMENT 1e6F

uint64_t sampler_scratch_bytes(uint32_t vocabulary) {
    return (uint64_t)vocabulary * sizeof(Candidate);
}

static snug_status check_fraction(const char *name, float setting, snug_error *error) {
    if (!(setting >= 0 && setting <= 1)) {
        return FAIL(error, SNUG_BAD_USAGE, "%s is %g; use a number from 0 to 1", name, setting);
    }
    return SNUG_OK;
}

static snug_status check_adjustments(const snug_generate_options *settings, uint32_t vocabulary,
                                     snug_error *error) {
    if (!(fabsf(settings->presence_penalty) <= MAX_ADJUSTMENT &&
          fabsf(settings->frequency_penalty) <= MAX_ADJUSTMENT)) {
        return FAIL(error, SNUG_BAD_USAGE,
                    "the presence and frequency penalties are %g and %g; use -2 to 2",
                    settings->presence_penalty, settings->frequency_penalty);
    }
    for (size_t i = 0; i < settings->bias_count; i++) {
        const snug_logit_bias item = settings->biases[i];
        if (item.token < 0 || (uint32_t)item.token >= vocabulary) {
            return FAIL(error, SNUG_BAD_USAGE,
                        "a logit bias names token %d, but the vocabulary runs from 0 to %u",
                        item.token, vocabulary - 1);
        }
        if (!(item.bias <= MAX_ADJUSTMENT)) {
            return FAIL(error, SNUG_BAD_USAGE, "the bias of token %d is %g; use -100 to 100",
                        item.token, item.bias);
        }
    }
    return SNUG_OK;
}

snug_status sampler_check(const snug_generate_options *settings, uint32_t vocabulary,
                          snug_error *error) {
    if (!isfinite(settings->temperature) || settings->temperature < 0) {
        return FAIL(error, SNUG_BAD_USAGE, "the temperature is %g; use 0 (greedy) or more",
                    settings->temperature);
    }
    if (settings->top_k < 0) {
        return FAIL(error, SNUG_BAD_USAGE, "top-k is %d; use 0 (off) or more", settings->top_k);
    }
    TRY(check_fraction("top-p", settings->top_p, error));
    TRY(check_fraction("min-p", settings->min_p, error));
    if (!isfinite(settings->repeat_penalty) || settings->repeat_penalty <= 0) {
        return FAIL(error, SNUG_BAD_USAGE, "the repeat penalty is %g; use more than 0 (1 is off)",
                    settings->repeat_penalty);
    }
    if (settings->repeat_window < -1) {
        return FAIL(error, SNUG_BAD_USAGE, "the repeat window is %d; use -1 (all) or more",
                    settings->repeat_window);
    }
    return check_adjustments(settings, vocabulary, error);
}

Sampler sampler_start(const snug_generate_options *settings, uint32_t vocabulary, void *scratch) {
    return (Sampler){*settings, vocabulary, scratch};
}

bool sampler_adjusts(const Sampler *sampler) {
    const snug_generate_options *settings = &sampler->settings;
    return settings->presence_penalty != 0 || settings->frequency_penalty != 0 ||
           settings->bias_count > 0;
}

void sampler_adjust(const Sampler *sampler, const float *logits, const int32_t *new_tokens,
                    size_t count, float *out) {
    const snug_generate_options *settings = &sampler->settings;
    memcpy(out, logits, sampler->vocabulary * sizeof *out);
    for (size_t i = 0; i < count; i++) {
        out[new_tokens[i]] = logits[new_tokens[i]] - settings->presence_penalty;
    }
    for (size_t i = 0; i < count; i++) {
        out[new_tokens[i]] -= settings->frequency_penalty;
    }
    for (size_t i = 0; i < settings->bias_count; i++) {
        out[settings->biases[i].token] += settings->biases[i].bias;
    }
}

static bool is_worse(Candidate a, Candidate b) {
    return a.logit < b.logit || (a.logit == b.logit && a.id > b.id);
}

static void sift_down(Candidate *heap, size_t count, size_t at) {
    const Candidate moving = heap[at];
    for (size_t child = 2 * at + 1; child < count; at = child, child = 2 * at + 1) {
        child += child + 1 < count && is_worse(heap[child + 1], heap[child]);
        if (!is_worse(heap[child], moving)) {
            break;
        }
        heap[at] = heap[child];
    }
    heap[at] = moving;
}

static void make_heap(Candidate *heap, size_t count) {
    for (size_t at = count / 2; at-- > 0;) {
        sift_down(heap, count, at);
    }
}

/* Returns the logits with the repeat penalty applied once to each distinct recent token. A
 * penalised copy lies in the upper half of `sampler->scratch`. The candidates that later fill the
 * scratch from its start overwrite only logits that have already been read. */
static const float *penalise(const Sampler *sampler, const float *logits, const int32_t *history,
                             size_t count) {
    const float penalty = sampler->settings.repeat_penalty;
    const int32_t window = sampler->settings.repeat_window;
    if (penalty == 1) {
        return logits;
    }
    float *penalised = (float *)sampler->scratch + sampler->vocabulary;
    memcpy(penalised, logits, sampler->vocabulary * sizeof *logits);
    for (size_t i = window >= 0 ? size_sub(count, window) : 0; i < count; i++) {
        const uint32_t id = (uint32_t)history[i];
        if (id < sampler->vocabulary && isfinite(logits[id])) {
            penalised[id] = logits[id] > 0 ? fminf(logits[id] / penalty, FLT_MAX)
                                           : fmaxf(logits[id] * penalty, -FLT_MAX);
        }
    }
    return penalised;
}

/* Puts the best `k` logits in `all`, and returns `k`, or 0 if a logit is NaN or +infinity. */
static size_t keep_top_k(Candidate *all, size_t k, const float *logits, size_t count) {
    for (size_t i = 0; i < k; i++) {
        if (!(logits[i] < INFINITY)) {
            return 0;
        }
        all[i] = (Candidate){logits[i], (int32_t)i};
    }
    make_heap(all, k < count ? k : 0); /* no heap is needed if every logit is kept */
    float worst = all[0].logit;
    for (size_t i = k; i < count; i++) {
        if (logits[i] <= worst) {
            continue;
        }
        if (!(logits[i] < INFINITY)) {
            return 0;
        }
        all[0] = (Candidate){logits[i], (int32_t)i};
        sift_down(all, k, 0);
        worst = all[0].logit;
    }
    return k;
}

static size_t keep_from(Candidate *all, size_t count, double lowest_logit) {
    size_t kept = 0;
    for (size_t i = 0; i < count; i++) {
        if (all[i].logit >= lowest_logit) {
            all[kept++] = all[i];
        }
    }
    return kept;
}

static double weight_of(Candidate item, double best) {
    return expf((float)fmax(item.logit - best, -FLT_MAX));
}

static double total_weight(const Candidate *all, size_t count, double best) {
    double total = 0;
    for (size_t i = 0; i < count; i++) {
        total += weight_of(all[i], best);
    }
    return total;
}

/* Top-p: keeps the fewest top candidates whose weights, exp(logit - best), reach `needed`. */
static size_t keep_weight(Candidate *all, size_t count, double best, double needed) {
    double left = total_weight(all, count, best);
    make_heap(all, count);
    while (count > 1) {
        left -= weight_of(all[0], best);
        if (left < needed) {
            break;
        }
        all[0] = all[--count];
        sift_down(all, count, 0);
    }
    return count;
}

static size_t keep_likely(const snug_generate_options *settings, Candidate *all, size_t count,
                          double best) {
    if (settings->top_p >= 1) {
        return keep_from(all, count, best + log((double)settings->min_p));
    }
    const double total = total_weight(all, count, best);
    /* Candidates with less weight than this are outside the top p even when added together. */
    const double negligible = fmin(1, (1 - settings->top_p) * total / (double)count);
    count = keep_from(all, count, best + log(fmax(settings->min_p, negligible)));
    return keep_weight(all, count, best, settings->top_p * total);
}

/* Output number `index` of SplitMix64. */
static uint64_t random_bits(uint64_t seed, uint64_t index) {
    uint64_t bits = seed + (index + 1) * UINT64_C(0x9e3779b97f4a7c15);
    bits = (bits ^ bits >> 30) * UINT64_C(0xbf58476d1ce4e5b9);
    bits = (bits ^ bits >> 27) * UINT64_C(0x94d049bb133111eb);
    return bits ^ bits >> 31;
}

/* Gumbel noise from the uniform number 1 − bits / 2^64. */
static double gumbel_noise(uint64_t bits) {
    return -log(-log1p(-((double)(bits >> 12) + 0.5) * 0x1p-52));
}

/* An upper bound on gumbel_noise, which spares most tokens its two logarithms. */
static double most_noise(uint64_t bits) {
    return (__builtin_clzll(bits | 1) + 1) * 0.7;
}

/* Keeps `ranked`, which has `count` of at most `most` items, in order. Returns the new count. */
static uint32_t rank_insert(Candidate *ranked, uint32_t count, uint32_t most, Candidate item) {
    uint32_t at = count;
    for (; at > 0 && is_worse(ranked[at - 1], item); at--) {
        if (at < most) {
            ranked[at] = ranked[at - 1];
        }
    }
    if (at < most) {
        ranked[at] = item;
    }
    return count + (count < most);
}

uint32_t sampler_rank(const Sampler *sampler, const float *logits, const int32_t *history,
                      size_t history_count, Candidate *ranked, uint32_t most) {
    const snug_generate_options *settings = &sampler->settings;
    const double temperature = settings->temperature;
    Candidate *all = sampler->scratch;
    const size_t k = temperature == 0 ? most : (size_t)settings->top_k;
    size_t count = k > 0 ? size_min(k, sampler->vocabulary) : sampler->vocabulary;
    logits = penalise(sampler, logits, history, history_count);
    count = keep_top_k(all, count, logits, sampler->vocabulary);
    float best = -INFINITY;
    for (size_t i = 0; i < count; i++) {
        best = all[i].logit > best ? all[i].logit : best;
    }
    if (best == -INFINITY) {
        return 0;
    }
    count = temperature > 0 ? keep_likely(settings, all, count, best) : count;
    /* Scores are relative to the best logit and in units of the temperature, so that no extreme of
     * either rounds the noise away. */
    const double unit = temperature > 0 ? temperature : 1;
    const uint64_t seed = random_bits(random_bits(settings->seed, 0), history_count);
    uint32_t found = 0;
    for (size_t i = 0; i < count; i++) {
        const double score = ((double)all[i].logit - best) / unit;
        const uint64_t bits = random_bits(seed, (uint64_t)all[i].id);
        if (score > -FLT_MAX &&
            (found < most || score + most_noise(bits) >= ranked[most - 1].logit)) {
            const double noisy = temperature > 0 ? score + gumbel_noise(bits) : score;
            found = rank_insert(ranked, found, most, (Candidate){(float)noisy, all[i].id});
        }
    }
    for (uint32_t i = 0; i < found; i++) {
        ranked[i].logit = (float)fmax(fmin(ranked[i].logit * unit, FLT_MAX), -FLT_MAX);
    }
    return found;
}
