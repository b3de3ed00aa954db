/* The first fit: the best low-rank copy of the matrix that decides who fires, where "best" is
 * measured on the text's own inputs. It needs few tokens, since it knows the weights. */
#ifndef SNUG_TOOLS_SPARSIFY_LOW_RANK_H
#define SNUG_TOOLS_SPARSIFY_LOW_RANK_H

#include "tools/sparsify/predictor.h"

/* How much of a layer's progress this step stands for. */
#define LOW_RANK_SHARE 0.2

uint64_t low_rank_space(const DenseModel *model);
/* Sets all of `work->fit`. */
snug_status low_rank_fit(Fitting *fitting, snug_error *error);

#endif
