/* How a stored predictor scores neurons, kept so that any threshold can be judged afterwards. */
#ifndef SNUG_TOOLS_SPARSIFY_CENSUS_H
#define SNUG_TOOLS_SPARSIFY_CENSUS_H

#include "tools/sparsify/predictor.h"

#define CENSUS_BINS 1024

typedef struct Census {
    uint64_t fired[CENSUS_BINS], all[CENSUS_BINS]; /* by rising score */
} Census;

uint64_t census_space(const DenseModel *model);
/* Scores a part of the text with `work->stored`, as a run would. */
snug_status census_take(const Fitting *fitting, CorpusPart part, Census *counted,
                        snug_error *error);
void census_add(Census *total, const Census *part);

double census_sparsity(const Census *counted);

/* A cut keeps the neurons in its bin and above, so cut 0 keeps all. */
float census_threshold(uint32_t cut);
/* The share that it keeps of the neurons that fired, and of all. */
double census_recall(const Census *counted, uint32_t cut);
double census_kept(const Census *counted, uint32_t cut);
/* The highest cut with at least this recall. */
uint32_t census_cut(const Census *counted, double recall);

#endif
