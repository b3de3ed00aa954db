#include "server/dialects/parameters.h"

#include "base/utf8.h"

#include <ctype.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define MAX_STOPS 64
#define MAX_STOP_BYTES 1024
#define MAX_BIASES 1024
#define MAX_BIAS 100

static void *field_of(const Argument *arg) {
    return (char *)arg->request + arg->parameter->offset;
}

bool parameter_read_bool(const Argument *arg) {
    *(bool *)field_of(arg) = value_is_true(arg->value);
    return arg->value->kind == VALUE_BOOL || REJECT_ARGUMENT(arg, "%s", "true or false");
}

bool parameter_read_float(const Argument *arg) {
    double number;
    if (!value_as_real(arg->value, &number) ||
        !(number >= arg->parameter->low && number <= arg->parameter->high)) {
        return REJECT_ARGUMENT(arg, "a number from %g to %g", arg->parameter->low,
                               arg->parameter->high);
    }
    *(float *)field_of(arg) = (float)number;
    return true;
}

static bool read_integer(const Argument *arg, int64_t *number) {
    return (value_as_integer(arg->value, number) && (double)*number >= arg->parameter->low &&
            (double)*number <= arg->parameter->high) ||
           REJECT_ARGUMENT(arg, "an integer from %.0f to %.0f", arg->parameter->low,
                           arg->parameter->high);
}

bool parameter_read_int64(const Argument *arg) {
    return read_integer(arg, field_of(arg));
}

bool parameter_read_int32(const Argument *arg) {
    int64_t number = 0;
    const bool valid = read_integer(arg, &number);
    *(int32_t *)field_of(arg) = (int32_t)number;
    return valid;
}

bool parameter_read_seed(const Argument *arg) {
    int64_t seed;
    if (!value_as_integer(arg->value, &seed)) {
        return REJECT_ARGUMENT(arg, "%s", "a signed 64-bit integer");
    }
    arg->request->options.seed = (uint64_t)seed;
    arg->request->has_seed = seed != -1; /* llama.cpp's clients send -1 for a random seed */
    return true;
}

bool parameter_read_stops(const Argument *arg) {
    const Value *items = arg->value->kind == VALUE_ARRAY ? arg->value->items : arg->value;
    const size_t count = arg->value->kind == VALUE_ARRAY ? arg->value->count : 1;
    size_t bytes = count * sizeof(char *);
    for (size_t i = 0; i < count; i++) {
        const Value *stop = &items[i];
        if (count > MAX_STOPS || stop->kind != VALUE_STRING || stop->count > MAX_STOP_BYTES ||
            strlen(stop->string) != stop->count || !utf8_is_valid(value_text(stop))) {
            return REJECT_ARGUMENT(arg,
                                   "a string or up to %d of them, each text of at most %d bytes",
                                   MAX_STOPS, MAX_STOP_BYTES);
        }
        bytes += stop->count + 1;
    }
    const char **stops = request_alloc(arg->request->ledger, bytes, arg->rejection);
    if (stops == NULL) {
        return false;
    }
    snug_generate_options *options = &arg->request->options;
    options->stops = stops;
    char *text = (char *)(stops + count);
    for (size_t i = 0; i < count; i++) {
        if (items[i].count > 0) {
            stops[options->stop_count++] = memcpy(text, items[i].string, items[i].count);
            text += items[i].count + 1;
        }
    }
    return true;
}

static bool read_bias(const Value *member, uint32_t vocabulary, snug_logit_bias *bias) {
    char *end;
    const unsigned long long token = strtoull(member->key, &end, 10);
    double amount;
    if (!isdigit((unsigned char)member->key[0]) || *end != '\0' || token >= vocabulary ||
        !value_as_real(member, &amount) || !(amount >= -MAX_BIAS && amount <= MAX_BIAS)) {
        return false;
    }
    *bias = (snug_logit_bias){(int32_t)token, (float)amount};
    return true;
}

bool parameter_read_logit_bias(const Argument *arg) {
    Request *request = arg->request;
    const uint32_t vocabulary = snug_model_describe(request->served->model)->vocabulary;
    const uint32_t count = arg->value->count;
    bool valid = arg->value->kind == VALUE_OBJECT && count <= MAX_BIASES;
    snug_logit_bias *biases =
        valid ? request_alloc(request->ledger, count * sizeof *biases, arg->rejection) : NULL;
    if (valid && biases == NULL) {
        return false;
    }
    request->options.biases = biases;
    request->options.bias_count = count;
    for (uint32_t i = 0; valid && i < count; i++) {
        valid = read_bias(&arg->value->items[i], vocabulary, &biases[i]);
    }
    return valid || REJECT_ARGUMENT(
                        arg, "an object from up to %d token ids below %u to numbers from -%d to %d",
                        MAX_BIASES, vocabulary, MAX_BIAS, MAX_BIAS);
}

/* Compares a value with compact JSON that is a scalar or an array of at most one string. */
static bool equals_json(const Value *value, const char *json) {
    char text[32] = "";
    double number;
    if (value->kind == VALUE_BOOL) {
        (void)snprintf(text, sizeof text, "%s", value->boolean ? "true" : "false");
    } else if (value_as_real(value, &number)) {
        (void)snprintf(text, sizeof text, "%.17g", number);
    } else if (value->kind == VALUE_STRING) {
        (void)snprintf(text, sizeof text, "\"%.20s\"", value->string);
    } else if (value_array_length(value) == 1 && value->items->kind == VALUE_STRING) {
        (void)snprintf(text, sizeof text, "[\"%.20s\"]", value->items->string);
    }
    return strcmp(value->kind == VALUE_ARRAY && value->count == 0 ? "[]" : text, json) == 0;
}

bool parameter_require_default(const Argument *arg) {
    return equals_json(arg->value, arg->parameter->only) ||
           REJECT(arg->rejection, REJECTED_UNSUPPORTED_VALUE, arg->parameter->name,
                  "'%s' can only be %s here: %s", arg->parameter->name, arg->parameter->only,
                  arg->parameter->advice);
}

static bool is_known(const Parameter *const *tables, const char *name) {
    for (; *tables != NULL; tables++) {
        for (const Parameter *parameter = *tables; parameter->name != NULL; parameter++) {
            if (strcmp(parameter->name, name) == 0) {
                return true;
            }
        }
    }
    return false;
}

static bool check_names(RequestParser *parser, const Parameter *const *tables) {
    for (uint32_t i = 0; i < parser->body->count; i++) {
        const Value *member = &parser->body->items[i];
        if (member->kind != VALUE_NULL && !is_known(tables, member->key)) {
            return REJECT(parser->rejection, REJECTED_UNSUPPORTED_PARAMETER, member->key,
                          "the parameter '%.200s' is not supported on this route. Leave it out",
                          member->key);
        }
    }
    return true;
}

static bool select_model(RequestParser *parser) {
    const Value *name = value_get(parser->body, "model");
    if (name != NULL && name->kind != VALUE_STRING) {
        return REJECT(parser->rejection, REJECTED_INVALID_VALUE, "model",
                      "'model' must be a string");
    }
    Request *request = parser->request;
    const TextView text = name != NULL ? value_text(name) : (TextView){0};
    request->served = registry_resolve(parser->registry, text, parser->rejection);
    if (request->served == NULL) {
        return false;
    }
    request->has_seed = request->served->seeded;
    request->options = request->served->defaults;
    request->options.stops = NULL; /* a request frees its stops, so it cannot use the defaults' */
    request->options.stop_count = 0;
    return true;
}

bool parameters_parse(RequestParser *parser, const Parameter *const *tables, int64_t max_tokens) {
    if (!check_names(parser, tables) || !select_model(parser)) {
        return false;
    }
    snug_generate_options *options = &parser->request->options;
    options->max_tokens =
        options->max_tokens < 0 && max_tokens >= 0 ? max_tokens : options->max_tokens;
    for (; *tables != NULL; tables++) {
        for (const Parameter *parameter = *tables; parameter->name != NULL; parameter++) {
            const Value *value = parameter->read ? value_get(parser->body, parameter->name) : NULL;
            if (value != NULL && !parameter->read(&(Argument){parser->request, parser->rejection,
                                                              parameter, value})) {
                return false;
            }
        }
    }
    return true;
}
