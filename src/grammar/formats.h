/* Patterns for the values of a schema's "format". Each takes the usual spellings, not all. */
#ifndef SNUG_GRAMMAR_FORMATS_H
#define SNUG_GRAMMAR_FORMATS_H

#include "base/value.h"

/* NULL for a name that the standard does not define, which is only a note to the reader, and
 * empty for one that no pattern describes. */
const char *format_pattern(const Value *name);

#endif
