/* Every parameter of a request: honoured, harmless, or refused by name. */
#ifndef SNUG_SERVER_DIALECTS_PARAMETERS_H
#define SNUG_SERVER_DIALECTS_PARAMETERS_H

#include "base/value.h"
#include "server/dialects/request.h"

/* Reads all but the prompt and what a turn reads. The request borrows nothing from `body`. */
bool parameters_read(Request *request, const ServedModel *served, const Value *body,
                     Rejection *rejection);

#endif
