/* OpenAI's API: chat completions, legacy completions and the list of models. */
#ifndef SNUG_SERVER_DIALECTS_OPENAI_H
#define SNUG_SERVER_DIALECTS_OPENAI_H

#include "server/dialects/dialect.h"

extern const Dialect openai_chat, openai_completions;

/* These are the two dialects' `parse` functions, in openai_request.c. */
bool openai_parse_chat(RequestParser *parser);
bool openai_parse_completion(RequestParser *parser);

void openai_write_model(JsonWriter *out, const ServedModel *served);
void openai_write_models(JsonWriter *out, const ModelRegistry *registry);

#endif
