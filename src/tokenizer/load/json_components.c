/* Reads the components of tokenizer.json around its model, and refuses those of unknown types. */
#include <string.h>

#include "base/size.h"
#include "tokenizer/load/loader.h"
#include "tokenizer/pipeline/split_presets.h"

typedef snug_status ComponentReader(Tokenizer *tokenizer, const Value *settings, snug_error *error);

typedef struct Component {
    const char *type;
    ComponentReader *read; /* NULL for a type that affects neither ids nor text */
} Component;

typedef struct ComponentFamily {
    const char *key;
    const char *list_key; /* the key under which a Sequence lists its components */
    const Component *members;
    size_t count;
} ComponentFamily;

static snug_status read_behavior(const Value *settings, TextStep *step, snug_error *error) {
    unsigned choice = SPLIT_ISOLATED;
    TRY(tokenizer_read_choice(settings, "behavior", split_behavior_names,
                              COUNT_OF(split_behavior_names), &choice, error));
    step->behavior = (SplitBehavior)choice;
    return SNUG_OK;
}

static snug_status add_with_pattern(Tokenizer *tokenizer, const Value *settings, TextStep step,
                                    snug_error *error) {
    const Value *source = value_get(settings, "pattern");
    if (value_get(source, "Regex") != NULL) {
        TRY(pattern_compile(tokenizer->ledger, value_text(value_get(source, "Regex")),
                            &step.pattern, error));
    } else {
        TRY(tokenizer_read_text(source, "String", &step.pattern.literal, error));
        if (step.pattern.literal.length == 0) {
            return FAIL(error, SNUG_BAD_MODEL, "its pattern is empty");
        }
    }
    return pipeline_add(&tokenizer->pipeline, step, error);
}

static snug_status read_normal_form(Tokenizer *tokenizer, const Value *settings,
                                    snug_error *error) {
    const char *type = value_text(value_get(settings, "type")).data;
    const unsigned form = (strchr(type, 'C') != NULL ? NORMAL_FORM_COMPOSED : 0) |
                          (strchr(type, 'K') != NULL ? NORMAL_FORM_COMPATIBLE : 0);
    return pipeline_add(&tokenizer->pipeline, (TextStep){.kind = STEP_NORMAL_FORM, .form = form},
                        error);
}

static snug_status read_lowercase(Tokenizer *tokenizer, const Value *settings, snug_error *error) {
    (void)settings;
    return pipeline_add(&tokenizer->pipeline, (TextStep){.kind = STEP_LOWERCASE}, error);
}

static snug_status read_prepend(Tokenizer *tokenizer, const Value *settings, snug_error *error) {
    TextStep step = {.kind = STEP_PREPEND, .scheme = PREFIX_ALWAYS};
    TRY(tokenizer_read_text(settings, "prepend", &step.text, error));
    return pipeline_add(&tokenizer->pipeline, step, error);
}

static snug_status read_replace(Tokenizer *tokenizer, const Value *settings, snug_error *error) {
    TextStep step = {.kind = STEP_REPLACE};
    TRY(tokenizer_read_text(settings, "content", &step.text, error));
    return add_with_pattern(tokenizer, settings, step, error);
}

static snug_status read_strip(Tokenizer *tokenizer, const Value *settings, snug_error *error) {
    const TextStep step = {.kind = STEP_STRIP,
                           .strip_left = value_flag(settings, "strip_left", true),
                           .strip_right = value_flag(settings, "strip_right", true)};
    return pipeline_add(&tokenizer->pipeline, step, error);
}

static snug_status read_byte_level(Tokenizer *tokenizer, const Value *settings, snug_error *error) {
    if (value_flag(settings, "add_prefix_space", true)) {
        TRY(pipeline_add_prefix(&tokenizer->pipeline, text_of(" "), PREFIX_ALWAYS, error));
    }
    if (value_flag(settings, "use_regex", true)) {
        TRY(pipeline_add_split(&tokenizer->pipeline, GPT2_PATTERN, error));
    }
    tokenizer->byte_level = true;
    return pipeline_add(&tokenizer->pipeline, (TextStep){.kind = STEP_BYTE_ALPHABET}, error);
}

static snug_status read_split(Tokenizer *tokenizer, const Value *settings, snug_error *error) {
    TextStep step = {.kind = STEP_SPLIT, .invert = value_flag(settings, "invert", false)};
    TRY(read_behavior(settings, &step, error));
    return add_with_pattern(tokenizer, settings, step, error);
}

static snug_status add_split_at(Tokenizer *tokenizer, bool (*is_member)(int32_t),
                                SplitBehavior behavior, snug_error *error) {
    const TextStep step = {
        .kind = STEP_SPLIT, .pattern.is_member = is_member, .behavior = behavior};
    return pipeline_add(&tokenizer->pipeline, step, error);
}

static snug_status read_digits(Tokenizer *tokenizer, const Value *settings, snug_error *error) {
    const bool individual = value_flag(settings, "individual_digits", false);
    return add_split_at(tokenizer, unicode_is_digit, individual ? SPLIT_ISOLATED : SPLIT_CONTIGUOUS,
                        error);
}

static snug_status read_punctuation(Tokenizer *tokenizer, const Value *settings,
                                    snug_error *error) {
    TextStep step;
    TRY(read_behavior(settings, &step, error));
    return add_split_at(tokenizer, unicode_is_punctuation, step.behavior, error);
}

static snug_status read_whitespace_split(Tokenizer *tokenizer, const Value *settings,
                                         snug_error *error) {
    (void)settings;
    return add_split_at(tokenizer, unicode_is_space, SPLIT_REMOVED, error);
}

static snug_status read_whitespace(Tokenizer *tokenizer, const Value *settings, snug_error *error) {
    TRY(read_whitespace_split(tokenizer, settings, error));
    return add_split_at(tokenizer, unicode_is_word, SPLIT_CONTIGUOUS, error);
}

static snug_status read_metaspace_scheme(const Value *settings, PrefixScheme *scheme,
                                         snug_error *error) {
    if (!value_is_string(value_get(settings, "replacement"), SPACE_MARK)) {
        return FAIL(error, SNUG_BAD_MODEL, "only the replacement " SPACE_MARK " is supported");
    }
    unsigned choice = PREFIX_ALWAYS;
    TRY(tokenizer_read_choice(settings, "prepend_scheme", prefix_scheme_names,
                              COUNT_OF(prefix_scheme_names), &choice, error));
    *scheme = value_flag(settings, "add_prefix_space", true) ? (PrefixScheme)choice : PREFIX_NEVER;
    return SNUG_OK;
}

static snug_status read_metaspace(Tokenizer *tokenizer, const Value *settings, snug_error *error) {
    const TextView mark = text_of(SPACE_MARK);
    const TextStep replace = {.kind = STEP_REPLACE, .pattern.literal = text_of(" "), .text = mark};
    const TextStep split = {
        .kind = STEP_SPLIT, .pattern.literal = mark, .behavior = SPLIT_MERGED_WITH_NEXT};
    PrefixScheme scheme;
    TRY(read_metaspace_scheme(settings, &scheme, error));
    TRY(pipeline_add(&tokenizer->pipeline, replace, error));
    TRY(pipeline_add_prefix(&tokenizer->pipeline, mark, scheme, error));
    tokenizer->marks_spaces = true;
    return value_flag(settings, "split", true) ? pipeline_add(&tokenizer->pipeline, split, error)
                                               : SNUG_OK;
}

static snug_status add_to_affix(Tokenizer *tokenizer, TokenAffix *affix, const Value *item,
                                snug_error *error) {
    int64_t id;
    if (!value_as_integer(item, &id) || id < 0 || id >= tokenizer->model.table.count) {
        return FAIL(error, SNUG_BAD_MODEL, "it adds a token that is not in the vocabulary");
    }
    if (affix->count == MAX_AFFIX_TOKENS) {
        return FAIL(error, SNUG_BAD_MODEL, "it adds more than %d tokens on one side",
                    MAX_AFFIX_TOKENS);
    }
    affix->ids[affix->count++] = (int32_t)id;
    return SNUG_OK;
}

static snug_status claim_affixes(Tokenizer *tokenizer, snug_error *error) {
    if (tokenizer->has_post_processor) {
        return FAIL(error, SNUG_BAD_MODEL, "only one post-processor may add tokens");
    }
    tokenizer->has_post_processor = true;
    return SNUG_OK;
}

static snug_status read_template(Tokenizer *tokenizer, const Value *settings, snug_error *error) {
    const Value *parts = value_get(settings, "single");
    unsigned texts = 0;
    TRY(claim_affixes(tokenizer, error));
    for (uint32_t i = 0; i < value_array_length(parts); i++) {
        if (value_get(&parts->items[i], "Sequence") != NULL) {
            texts++;
            continue;
        }
        const char *name =
            value_text(value_get(value_get(&parts->items[i], "SpecialToken"), "id")).data;
        const Value *ids = value_get(value_get(value_get(settings, "special_tokens"), name), "ids");
        if (value_array_length(ids) == 0) {
            return FAIL(error, SNUG_BAD_MODEL, "it gives no id for \"%.80s\"", name);
        }
        for (uint32_t j = 0; j < ids->count; j++) {
            TRY(add_to_affix(tokenizer, texts == 0 ? &tokenizer->before : &tokenizer->after,
                             &ids->items[j], error));
        }
    }
    return texts == 1 ? SNUG_OK : FAIL(error, SNUG_BAD_MODEL, "it must hold the text exactly once");
}

/* In RoBERTa's and BERT's post-processors, "cls" and "sep" are each a spelling and an id. */
static snug_status read_cls_and_sep(Tokenizer *tokenizer, const Value *settings,
                                    snug_error *error) {
    const Value *cls = value_get(settings, "cls"), *sep = value_get(settings, "sep");
    TRY(claim_affixes(tokenizer, error));
    TRY(add_to_affix(tokenizer, &tokenizer->before,
                     value_array_length(cls) == 2 ? &cls->items[1] : NULL, error));
    return add_to_affix(tokenizer, &tokenizer->after,
                        value_array_length(sep) == 2 ? &sep->items[1] : NULL, error);
}

static snug_status decode_byte_level(Tokenizer *tokenizer, const Value *settings,
                                     snug_error *error) {
    (void)settings;
    (void)error;
    tokenizer->byte_level = true;
    return SNUG_OK;
}

static snug_status decode_metaspace(Tokenizer *tokenizer, const Value *settings,
                                    snug_error *error) {
    PrefixScheme scheme;
    TRY(read_metaspace_scheme(settings, &scheme, error));
    tokenizer->marks_spaces = true;
    tokenizer->drops_first_space = scheme != PREFIX_NEVER;
    return SNUG_OK;
}

static snug_status decode_replace(Tokenizer *tokenizer, const Value *settings, snug_error *error) {
    if (!value_is_string(value_get(value_get(settings, "pattern"), "String"), SPACE_MARK) ||
        !value_is_string(value_get(settings, "content"), " ")) {
        return FAIL(error, SNUG_BAD_MODEL, "only replacing " SPACE_MARK " by a space is supported");
    }
    tokenizer->marks_spaces = true;
    return SNUG_OK;
}

static snug_status decode_strip(Tokenizer *tokenizer, const Value *settings, snug_error *error) {
    int64_t start, stop;
    if (!value_is_string(value_get(settings, "content"), " ") ||
        !value_as_integer(value_get(settings, "start"), &start) || start < 0 || start > 1 ||
        !value_as_integer(value_get(settings, "stop"), &stop) || stop != 0) {
        return FAIL(error, SNUG_BAD_MODEL, "only stripping one leading space is supported");
    }
    tokenizer->drops_first_space = start == 1;
    return SNUG_OK;
}

static const Component normalizers[] = {
    {"NFC", read_normal_form},  {"NFD", read_normal_form},     {"NFKC", read_normal_form},
    {"NFKD", read_normal_form}, {"Lowercase", read_lowercase}, {"Prepend", read_prepend},
    {"Replace", read_replace},  {"Strip", read_strip},
};
static const Component pre_tokenizers[] = {
    {"ByteLevel", read_byte_level},
    {"Split", read_split},
    {"Digits", read_digits},
    {"Punctuation", read_punctuation},
    {"Metaspace", read_metaspace},
    {"Whitespace", read_whitespace},
    {"WhitespaceSplit", read_whitespace_split},
};
static const Component post_processors[] = {
    {"ByteLevel", NULL},
    {"TemplateProcessing", read_template},
    {"RobertaProcessing", read_cls_and_sep},
    {"BertProcessing", read_cls_and_sep},
};
static const Component decoders[] = {
    {"ByteLevel", decode_byte_level}, {"Metaspace", decode_metaspace}, {"Replace", decode_replace},
    {"Strip", decode_strip},          {"ByteFallback", NULL},          {"Fuse", NULL},
};

static snug_status read_component(Tokenizer *tokenizer, const ComponentFamily *family,
                                  const Value *settings, snug_error *error) {
    const char *type = value_text(value_get(settings, "type")).data;
    const Value *list = value_get(settings, family->list_key);
    if (strcmp(type, "Sequence") == 0 && list != NULL && list->kind == VALUE_ARRAY) {
        for (uint32_t i = 0; i < list->count; i++) {
            TRY(read_component(tokenizer, family, &list->items[i], error));
        }
        return SNUG_OK;
    }
    for (const Component *known = family->members; known < family->members + family->count;
         known++) {
        if (strcmp(type, known->type) == 0) {
            const snug_status status =
                known->read != NULL ? known->read(tokenizer, settings, error) : SNUG_OK;
            if (status != SNUG_OK) {
                error_prefix(error, "the %s %s", family->key, type);
            }
            return status;
        }
    }
    return FAIL(error, SNUG_BAD_MODEL, "the %s \"%.80s\" is not supported", family->key, type);
}

snug_status tokenizer_read_components(Tokenizer *tokenizer, const Value *root, snug_error *error) {
    static const ComponentFamily families[] = {
        {"normalizer", "normalizers", normalizers, COUNT_OF(normalizers)},
        {"pre_tokenizer", "pretokenizers", pre_tokenizers, COUNT_OF(pre_tokenizers)},
        {"post_processor", "processors", post_processors, COUNT_OF(post_processors)},
        {"decoder", "decoders", decoders, COUNT_OF(decoders)},
    };
    for (size_t i = 0; i < COUNT_OF(families); i++) {
        const Value *settings = value_get(root, families[i].key);
        if (settings != NULL) {
            TRY(read_component(tokenizer, &families[i], settings, error));
        }
        if (families[i].members == normalizers) {
            TRY(tokenizer_end_normalizers(tokenizer, error));
        }
    }
    return SNUG_OK;
}
