/* The second fit: gradient descent (Adam) on who really fired, from where the first left off. */
#ifndef SNUG_TOOLS_SPARSIFY_TRAINING_H
#define SNUG_TOOLS_SPARSIFY_TRAINING_H

#include "tools/sparsify/predictor.h"

uint64_t training_space(const DenseModel *model, const Corpus *corpus);
snug_status training_run(const Fitting *fitting, snug_error *error);

#endif
