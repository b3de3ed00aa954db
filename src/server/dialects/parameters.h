/* Reads a body's parameters from tables. A dialect lists the parameters that it knows, and each is
 * honoured, ignored or rejected by name. */
#ifndef SNUG_SERVER_DIALECTS_PARAMETERS_H
#define SNUG_SERVER_DIALECTS_PARAMETERS_H

#include "server/dialects/dialect.h"

typedef struct Parameter Parameter;

/* The value that a body gives one parameter. */
typedef struct Argument {
    Request *request;
    Rejection *rejection;
    const Parameter *parameter;
    const Value *value;
} Argument;

/* Stores an argument in its request, or returns false with a rejection. */
typedef bool ParameterReader(const Argument *arg);

/* A row of a table. Rows are read in order, so of two spellings of a setting the later row wins. A
 * table ends in a row of zeros. */
struct Parameter {
    const char *name;
    ParameterReader *read; /* NULL for a parameter that is ignored or read elsewhere */
    size_t offset;         /* the offset of the Request field that receives the value */
    double low, high;      /* the range of a number, inclusive */
    const char *only;      /* for parameter_require_default: the one accepted value, as JSON */
    const char *advice;    /* for parameter_require_default: what to do instead */
};

#define PARAMETER_FIELD(name, reader, field, low, high)                                            \
    { name, reader, offsetof(Request, field), low, high, NULL, NULL }
#define ONLY_DEFAULT(name, json, advice)                                                           \
    { name, parameter_require_default, 0, 0, 0, json, advice }
/* Rejects a value and yields false. `format` completes the sentence "'name' must be". */
#define REJECT_ARGUMENT(arg, format, ...)                                                          \
    REJECT((arg)->rejection, REJECTED_INVALID_VALUE, (arg)->parameter->name,                       \
           "'%s' must be " format, (arg)->parameter->name, __VA_ARGS__)

/* These readers store a bool, a float, an int32_t and an int64_t at the Parameter's `offset`. */
ParameterReader parameter_read_bool, parameter_read_float, parameter_read_int32,
    parameter_read_int64;
/* These readers fill in the request's options: a seed, a stop string or an array of them, and an
 * object from token ids to biases. */
ParameterReader parameter_read_seed, parameter_read_stops, parameter_read_logit_bias;
/* Accepts a setting that Snug lacks, but only with the value that switches it off. */
ParameterReader parameter_require_default;

/* Fills in the request with the defaults of the model that the body's "model" names, and then with
 * the body's parameters. A parameter that is in none of `tables`, a list that ends in NULL, is
 * rejected. `max_tokens` applies if neither the model's defaults nor the body has a limit. */
bool parameters_parse(RequestParser *parser, const Parameter *const *tables, int64_t max_tokens);

#endif
