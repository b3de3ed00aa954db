/* GGUF's long metadata arrays, such as a vocabulary, which are read only on demand. */
#ifndef SNUG_FORMAT_GGUF_GGUF_H
#define SNUG_FORMAT_GGUF_GGUF_H

#include "base/ledger.h"
#include "base/value.h"

/* `item` lives only during the call. */
typedef snug_status GgufItemVisitor(void *user, uint32_t index, const Value *item,
                                    snug_error *error);

/* Visits each item of a VALUE_ARRAY or a VALUE_STORED_ARRAY. Any other kind is SNUG_BAD_MODEL. */
snug_status gguf_visit_array(Ledger *ledger, const Value *array, GgufItemVisitor *visit, void *user,
                             snug_error *error);

#endif
