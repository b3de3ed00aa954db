/* Writes and reads the tokenizer.snug.* keys, a format given in docs/reference/tokenizers.md. */
#include "tokenizer/gguf/metadata.h"

#include <stdio.h>

#include "base/size.h"
#include "format/gguf/gguf.h"
#include "tokenizer/load/loader.h"

/* An added token is stored as id << MATCH_BITS | its MATCH_ flags. */
#define MATCH_BITS 8

/* A bool field that is stored in GGUF: its key, and its offset in Tokenizer or in TextStep. */
typedef struct StoredFlag {
    const char *name;
    size_t offset;
} StoredFlag;

static const StoredFlag options[] = {
    {OWN_KEY("by_score"), offsetof(Tokenizer, model.by_score)},
    {OWN_KEY("ignore_merges"), offsetof(Tokenizer, model.ignore_merges)},
    {OWN_KEY("byte_fallback"), offsetof(Tokenizer, model.byte_fallback)},
    {OWN_KEY("fuse_unknown"), offsetof(Tokenizer, model.fuse_unknown)},
    {OWN_KEY("byte_level"), offsetof(Tokenizer, byte_level)},
    {OWN_KEY("marks_spaces"), offsetof(Tokenizer, marks_spaces)},
    {OWN_KEY("drops_first_space"), offsetof(Tokenizer, drops_first_space)},
    {OWN_KEY("squeeze_spaces"), offsetof(Tokenizer, piece_rules.squeeze_spaces)},
};

static const StoredFlag step_flags[] = {
    {"unless_present", offsetof(TextStep, unless_present)},
    {"invert", offsetof(TextStep, invert)},
    {"strip_left", offsetof(TextStep, strip_left)},
    {"strip_right", offsetof(TextStep, strip_right)},
};

static const char *const kind_names[] = {
    [STEP_ADDED_TOKENS] = "added_tokens",
    [STEP_NORMAL_FORM] = "normal_form",
    [STEP_LOWERCASE] = "lowercase",
    [STEP_STRIP] = "strip",
    [STEP_PREPEND] = "prepend",
    [STEP_REPLACE] = "replace",
    [STEP_SENTENCEPIECE] = "sentencepiece",
    [STEP_BYTE_ALPHABET] = "byte_alphabet",
    [STEP_SPLIT] = "split",
    NULL,
};

/* The names of Unicode's normal forms, indexed by a combination of NORMAL_FORM_ flags. */
static const char *const form_names[] = {"NFD", "NFC", "NFKD", "NFKC", NULL};

static const char *const class_names[] = {"space", "word", "digit", "punctuation", NULL};
static bool (*const class_tests[])(int32_t code) = {unicode_is_space, unicode_is_word,
                                                    unicode_is_digit, unicode_is_punctuation};

typedef struct KeyText {
    char text[64];
} KeyText;

static KeyText step_key(size_t index, const char *field) {
    KeyText key;
    (void)snprintf(key.text, sizeof key.text, OWN_KEY("step.%zu.%s"), index, field);
    return key;
}

/* Writes a text field of pipeline step `index`, unless it is empty, which is the default. */
static void put_field(PairList *list, size_t index, const char *field, TextView text) {
    if (text.length > 0) {
        pair_list_put_text(list, step_key(index, field).text, text);
    }
}

static void put_choice(PairList *list, size_t index, const char *field, const char *const *names,
                       unsigned choice) {
    put_field(list, index, field, text_of(choice != 0 ? names[choice] : ""));
}

static void put_step(PairList *list, size_t index, const TextStep *step) {
    put_field(list, index, "kind", text_of(kind_names[step->kind]));
    put_choice(list, index, "form", form_names, step->form);
    put_choice(list, index, "scheme", prefix_scheme_names, step->scheme);
    put_choice(list, index, "behavior", split_behavior_names, step->behavior);
    put_field(list, index, "text", step->text);
    put_field(list, index, "literal", step->pattern.literal);
    if (step->pattern.regex != NULL) {
        pair_list_put_text(list, step_key(index, "regex").text, step->pattern.source);
    }
    for (size_t i = 0; i < COUNT_OF(class_tests); i++) {
        if (step->pattern.is_member == class_tests[i]) {
            put_field(list, index, "class", text_of(class_names[i]));
        }
    }
    for (size_t i = 0; i < COUNT_OF(step_flags); i++) {
        if (*(const bool *)((const char *)step + step_flags[i].offset)) {
            pair_list_put_flag(list, step_key(index, step_flags[i].name).text, true);
        }
    }
}

static void put_added_tokens(PairList *list, const TokenTable *table) {
    uint32_t count = 0;
    for (int32_t id = 0; (uint32_t)id < table->count; id++) {
        count += token_table_entry(table, id)->match != 0;
    }
    Value *items = count > 0 ? pair_list_put_array(list, OWN_KEY("added_tokens"), count) : NULL;
    for (int32_t id = 0; items != NULL && (uint32_t)id < table->count; id++) {
        const uint8_t match = token_table_entry(table, id)->match;
        if (match != 0) {
            *items++ = value_of_integer(id << MATCH_BITS | match);
        }
    }
}

snug_status tokenizer_rules_put(PairList *list, const Tokenizer *tokenizer, const char *model,
                                const char *pre, snug_error *error) {
    if (tokenizer->piece_rules.trie.length > 0) {
        return FAIL(error, SNUG_BAD_MODEL,
                    "GGUF cannot hold the normalisation table of this tokenizer.model, so the "
                    "file would tokenize differently; run the folder as it is");
    }
    pair_list_put_text(list, OWN_KEY("for_model"), text_of(model));
    pair_list_put_text(list, OWN_KEY("for_pre"), text_of(pre));
    for (size_t i = 0; i < COUNT_OF(options); i++) {
        if (*(const bool *)((const char *)tokenizer + options[i].offset)) {
            pair_list_put_flag(list, options[i].name, true);
        }
    }
    /* Step 0 is the same in every tokenizer (it matches added tokens), so it is not stored. */
    for (size_t i = 1; i < tokenizer->pipeline.count; i++) {
        put_step(list, i, &tokenizer->pipeline.steps[i]);
    }
    put_added_tokens(list, &tokenizer->model.table);
    return SNUG_OK;
}

static bool says_the_same(const Value *metadata, const char *own_key, const char *key) {
    const char *expected = value_as_string(value_get(metadata, own_key));
    return expected != NULL && value_is_string(value_get(metadata, key), expected);
}

bool tokenizer_rules_apply_to(const Value *metadata) {
    return says_the_same(metadata, OWN_KEY("for_model"), GGML_KEY("model")) &&
           says_the_same(metadata, OWN_KEY("for_pre"), GGML_KEY("pre"));
}

static snug_status read_field(const Value *metadata, size_t index, const char *field,
                              TextView *text, snug_error *error) {
    const KeyText key = step_key(index, field);
    return value_get(metadata, key.text) != NULL
               ? tokenizer_read_text(metadata, key.text, text, error)
               : SNUG_OK;
}

static snug_status read_choice(const Value *metadata, size_t index, const char *field,
                               const char *const *names, unsigned *choice, snug_error *error) {
    return tokenizer_read_choice(metadata, step_key(index, field).text, names, choice, error);
}

static snug_status read_pattern(Ledger *ledger, const Value *metadata, size_t index,
                                Pattern *pattern, snug_error *error) {
    const Value *regex = value_get(metadata, step_key(index, "regex").text);
    if (regex != NULL) {
        return pattern_compile(ledger, value_text(regex), pattern, error);
    }
    unsigned class = COUNT_OF(class_tests);
    TRY(read_choice(metadata, index, "class", class_names, &class, error));
    if (class < COUNT_OF(class_tests)) {
        pattern->is_member = class_tests[class];
        return SNUG_OK;
    }
    TRY(read_field(metadata, index, "literal", &pattern->literal, error));
    return pattern->literal.length > 0
               ? SNUG_OK
               : FAIL(error, SNUG_BAD_MODEL, "step %zu has no pattern", index);
}

static snug_status read_step(Tokenizer *tokenizer, const Value *metadata, size_t index,
                             snug_error *error) {
    TextStep step = {.rules = &tokenizer->piece_rules};
    TRY(read_choice(metadata, index, "kind", kind_names, &step.kind, error));
    TRY(read_choice(metadata, index, "form", form_names, &step.form, error));
    TRY(read_choice(metadata, index, "scheme", prefix_scheme_names, &step.scheme, error));
    TRY(read_choice(metadata, index, "behavior", split_behavior_names, &step.behavior, error));
    if (step.kind == STEP_ADDED_TOKENS) {
        return tokenizer->normalizers_end == 0
                   ? tokenizer_end_normalizers(tokenizer, error)
                   : FAIL(error, SNUG_BAD_MODEL, "step %zu finds the added tokens again", index);
    }
    for (size_t i = 0; i < COUNT_OF(step_flags); i++) {
        *(bool *)((char *)&step + step_flags[i].offset) =
            value_flag(metadata, step_key(index, step_flags[i].name).text, false);
    }
    TRY(read_field(metadata, index, "text", &step.text, error));
    if (step.kind == STEP_SPLIT || step.kind == STEP_REPLACE) {
        TRY(read_pattern(tokenizer->ledger, metadata, index, &step.pattern, error));
    }
    return pipeline_add(&tokenizer->pipeline, step, error);
}

static snug_status visit_added(void *user, uint32_t index, const Value *item, snug_error *error) {
    TokenTable *table = user;
    int64_t packed;
    if (!value_as_integer(item, &packed) || packed < 0 || packed >> MATCH_BITS >= table->count) {
        return FAIL(error, SNUG_BAD_MODEL, "item %u of %s names no token", index,
                    OWN_KEY("added_tokens"));
    }
    token_table_entry(table, (int32_t)(packed >> MATCH_BITS))->match = (uint8_t)packed;
    return SNUG_OK;
}

snug_status tokenizer_rules_read(Tokenizer *tokenizer, const Value *metadata, snug_error *error) {
    for (size_t i = 0; i < COUNT_OF(options); i++) {
        *(bool *)((char *)tokenizer + options[i].offset) =
            value_flag(metadata, options[i].name, false);
    }
    for (size_t i = 1; value_get(metadata, step_key(i, "kind").text) != NULL; i++) {
        TRY(read_step(tokenizer, metadata, i, error));
    }
    if (tokenizer->normalizers_end == 0) {
        return FAIL(error, SNUG_BAD_MODEL, "some of the keys %s are missing; convert it again",
                    OWN_KEY("step.*"));
    }
    const Value *added = value_get(metadata, OWN_KEY("added_tokens"));
    return added != NULL ? gguf_visit_array(tokenizer->ledger, added, visit_added,
                                            &tokenizer->model.table, error)
                         : SNUG_OK;
}
