/* What speculation learns as it runs: how long passes take, and how often guesses are right. */
#ifndef SNUG_ENGINE_SPECULATION_ESTIMATES_H
#define SNUG_ENGINE_SPECULATION_ESTIMATES_H

#include "engine/speculation/tree.h"
#include "plan/speed.h"

#define COST_TERMS 9

/* The time of a pass by its rows. A Kalman filter tracks the logarithm of measured over typical
 * time, as a level plus a slope for each doubling of the rows. The level follows a busy machine
 * within a few passes, and the slopes change slowly. */
typedef struct CostCurve {
    PassCost typical;
    double terms[COST_TERMS];
    double covariance[COST_TERMS][COST_TERMS];
    uint32_t samples;
} CostCurve;

void cost_curve_start(CostCurve *curve);
double cost_curve_seconds(const CostCurve *curve, uint32_t rows);
void cost_curve_learn(CostCurve *curve, uint32_t rows, double seconds);
/* Moves a curve a little towards its typical costs, at the level that `busy` has measured. */
void cost_curve_fade(CostCurve *curve, const CostCurve *busy);

/* How the recent guesses of one class did. All zeros is a class without any. */
typedef struct Record {
    float tries;
    float surplus; /* hits, less the sum of the priors */
} Record;

/* Corrects a prior by the record of its class. */
float record_correct(const Record *record, float prior);
void record_add(Record *record, float prior, bool is_hit);
/* Forgets a little. */
void record_fade(Record *record);

/* Guesses from a text are classed by their source and the length of their match. */
#define MATCH_CLASSES 9
#define TEXT_CLASSES (2 * MATCH_CLASSES + 1)
Odds odds_of_text(const Record records[TEXT_CLASSES], GuessSource source, uint32_t match);

/* A drafter's are classed by its confidence, by being its favourite, and by a text that agrees. */
#define CONFIDENCE_CLASSES 9
#define MODEL_CLASSES (4 * CONFIDENCE_CLASSES)
Odds odds_of_model(const Record records[MODEL_CLASSES], float confidence, bool is_favourite,
                   float text_support);

#endif
