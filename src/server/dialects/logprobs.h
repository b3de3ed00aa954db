/* A piece's scores, in the two shapes that OpenAI has for them. */
#ifndef SNUG_SERVER_DIALECTS_LOGPROBS_H
#define SNUG_SERVER_DIALECTS_LOGPROBS_H

#include "server/answer.h"
#include "server/http/window.h"

/* Chat's: an object for each token. */
void logprobs_put(Window *out, const snug_model *model, const Piece *scored);

/* Completions': four arrays, with an item in each for each token. */
typedef enum LogprobsColumn {
    COLUMN_TOKENS,
    COLUMN_SCORES,
    COLUMN_ALTERNATIVES,
    COLUMN_OFFSETS,
    COLUMN_COUNT
} LogprobsColumn;

/* Also closes the column before, or opens the object. */
void logprobs_open_column(Window *out, LogprobsColumn column);
void logprobs_put_legacy(Window *out, const snug_model *model, LogprobsColumn column,
                         const Piece *scored, size_t text_offset);
/* How far the piece's token moves the text offset. */
size_t logprobs_characters(const snug_model *model, const Piece *scored);

#endif
