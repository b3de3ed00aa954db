#include "engine/speculation/estimates.h"

#include <math.h>

/* Variances of logarithms: of the level and of each slope at first, of their change in one pass,
 * and of one measurement. */
#define FIRST_LEVEL_VARIANCE 4.0
#define FIRST_SLOPE_VARIANCE 0.01
#define LEVEL_DRIFT 1e-3
#define SLOPE_DRIFT 2e-5
#define NOISE_VARIANCE 0.01
/* A pass that stalled says little about the next, so its error counts only up to this. */
#define MOST_ERROR 0.3
/* A slope that is too steep keeps its rows from being tried, so all fade back to the typical. */
#define SLOPE_RETENTION 0.998
#define IDLE_RETENTION 0.98F

/* A prior weighs as much as this many guesses, and a record remembers about that many. */
#define PRIOR_TRIES 8.0F
#define RECENT_TRIES 96.0F
#define LEAST_ODDS 0.002F
#define MOST_ODDS 0.995F

void cost_curve_start(CostCurve *curve) {
    *curve = (CostCurve){0};
    for (uint32_t i = 0; i < COST_TERMS; i++) {
        curve->covariance[i][i] = i == 0 ? FIRST_LEVEL_VARIANCE : FIRST_SLOPE_VARIANCE;
    }
}

/* Fills in how much each term counts for this many rows, and returns their weighted sum. */
static double weigh_terms(const CostCurve *curve, uint32_t rows, double weights[COST_TERMS]) {
    const double doublings = log2(rows);
    double sum = 0;
    for (uint32_t i = 0; i < COST_TERMS; i++) {
        weights[i] = fmin(fmax(doublings + 1 - i, 0), 1);
        sum += weights[i] * curve->terms[i];
    }
    return sum;
}

double cost_curve_seconds(const CostCurve *curve, uint32_t rows) {
    double weights[COST_TERMS];
    return pass_seconds(&curve->typical, rows) * exp(weigh_terms(curve, rows, weights));
}

void cost_curve_learn(CostCurve *curve, uint32_t rows, double seconds) {
    double weights[COST_TERMS], shared[COST_TERMS] = {0}, variance = NOISE_VARIANCE;
    double error = log(fmax(seconds, 1e-9) / pass_seconds(&curve->typical, rows)) -
                   weigh_terms(curve, rows, weights);
    /* A pass can be held up, but never be faster than it is. */
    error = curve->samples++ > 0 ? fmin(error, MOST_ERROR) : error;
    for (uint32_t i = 0; i < COST_TERMS; i++) {
        curve->covariance[i][i] += i == 0 ? LEVEL_DRIFT + (error < -MOST_ERROR)
                                   : curve->covariance[i][i] < FIRST_SLOPE_VARIANCE ? SLOPE_DRIFT
                                                                                    : 0;
        for (uint32_t j = 0; j < COST_TERMS; j++) {
            shared[i] += curve->covariance[i][j] * weights[j];
        }
        variance += shared[i] * weights[i];
    }
    for (uint32_t i = 0; i < COST_TERMS; i++) {
        curve->terms[i] += shared[i] / variance * error;
        curve->terms[i] *= i > 0 && weights[i] == 0 ? SLOPE_RETENTION : 1;
        for (uint32_t j = 0; j < COST_TERMS; j++) {
            curve->covariance[i][j] -= shared[i] * shared[j] / variance;
        }
    }
}

void cost_curve_fade(CostCurve *curve, const CostCurve *busy) {
    for (uint32_t i = 0; i < COST_TERMS; i++) {
        const double rest = i == 0 ? fmin(busy->terms[0], curve->terms[0]) : 0;
        curve->terms[i] = rest + (curve->terms[i] - rest) * IDLE_RETENTION;
    }
}

void record_fade(Record *record) {
    *record = (Record){record->tries * IDLE_RETENTION, record->surplus * IDLE_RETENTION};
}

float record_correct(const Record *record, float prior) {
    const float corrected = prior + record->surplus / (record->tries + PRIOR_TRIES);
    return fminf(fmaxf(corrected, LEAST_ODDS), MOST_ODDS);
}

void record_add(Record *record, float prior, bool is_hit) {
    const float kept = 1 - 1 / RECENT_TRIES;
    record->tries = record->tries * kept + 1;
    record->surplus = record->surplus * kept + (float)is_hit - prior;
}

Odds odds_of_text(const Record records[TEXT_CLASSES], GuessSource source, uint32_t match) {
    static const uint32_t longest[MATCH_CLASSES - 1] = {1, 2, 3, 5, 7, 11, 19, 31};
    static const float priors[2][MATCH_CLASSES] = {
        {0.15F, 0.33F, 0.5F, 0.62F, 0.74F, 0.82F, 0.9F, 0.94F, 0.97F},
        {0.3F, 0.55F, 0.7F, 0.8F, 0.87F, 0.92F, 0.95F, 0.97F, 0.98F}};
    uint32_t length = 0;
    while (length < MATCH_CLASSES - 1 && match > longest[length]) {
        length++;
    }
    const bool is_predicted = source == FROM_PREDICTION, is_forced = source == FROM_SCHEMA;
    const uint32_t group = is_forced ? TEXT_CLASSES - 1 : is_predicted * MATCH_CLASSES + length;
    const float prior = is_forced ? 0.9F : priors[is_predicted][length];
    return (Odds){prior, record_correct(&records[group], prior), (uint8_t)group};
}

Odds odds_of_model(const Record records[MODEL_CLASSES], float confidence, bool is_favourite,
                   float text_support) {
    static const float highest[CONFIDENCE_CLASSES - 1] = {0.02F, 0.06F, 0.15F, 0.3F,
                                                          0.5F,  0.7F,  0.85F, 0.95F};
    const float prior = 1 - (1 - confidence) * (1 - text_support);
    uint32_t group = 0;
    while (group < CONFIDENCE_CLASSES - 1 && prior > highest[group]) {
        group++;
    }
    group += CONFIDENCE_CLASSES * (is_favourite + 2 * (text_support > 0));
    return (Odds){prior, record_correct(&records[group], prior), (uint8_t)group};
}
