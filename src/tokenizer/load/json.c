/* Loads tokenizer.json, or the older vocab.json with merges.txt. The vocabulary and the merges are
 * streamed into the table, and never held as a JSON tree. */
#include <string.h>

#include "base/json.h"
#include "base/size.h"
#include "base/whole_file.h"
#include "tokenizer/load/loader.h"
#include "tokenizer/pipeline/pipeline.h"

/* ---- The components of tokenizer.json around its model ---- */

static bool is(const char *type, const char *name) {
    return strcmp(type, name) == 0;
}

static snug_status read_pattern(Ledger *ledger, const Value *settings, Pattern *pattern,
                                snug_error *error) {
    const Value *source = value_get(settings, "pattern");
    if (value_get(source, "Regex") != NULL) {
        return pattern_compile(ledger, value_text(value_get(source, "Regex")), pattern, error);
    }
    TRY(tokenizer_read_text(source, "String", &pattern->literal, error));
    return pattern->literal.length > 0 ? SNUG_OK
                                       : FAIL(error, SNUG_BAD_MODEL, "its pattern is empty");
}

static snug_status read_normalizer(Tokenizer *tokenizer, const char *type, const Value *settings,
                                   snug_error *error) {
    TextStep step = {.kind = STEP_LOWERCASE};
    if (starts_with(type, "NF")) {
        step.kind = STEP_NORMAL_FORM;
        step.form = (strchr(type, 'C') != NULL ? NORMAL_FORM_COMPOSED : 0) |
                    (strchr(type, 'K') != NULL ? NORMAL_FORM_COMPATIBLE : 0);
    } else if (is(type, "Prepend")) {
        step = (TextStep){.kind = STEP_PREPEND, .scheme = PREFIX_ALWAYS};
        TRY(tokenizer_read_text(settings, "prepend", &step.text, error));
    } else if (is(type, "Replace")) {
        step.kind = STEP_REPLACE;
        TRY(tokenizer_read_text(settings, "content", &step.text, error));
        TRY(read_pattern(tokenizer->ledger, settings, &step.pattern, error));
    } else if (is(type, "Strip")) {
        step.kind = STEP_STRIP;
        step.strip_left = value_flag(settings, "strip_left", true);
        step.strip_right = value_flag(settings, "strip_right", true);
    }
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

static snug_status read_metaspace_scheme(const Value *settings, PrefixScheme *scheme,
                                         snug_error *error) {
    if (!value_is_string(value_get(settings, "replacement"), SPACE_MARK)) {
        return FAIL(error, SNUG_BAD_MODEL, "only the replacement " SPACE_MARK " is supported");
    }
    *scheme = PREFIX_ALWAYS;
    TRY(tokenizer_read_choice(settings, "prepend_scheme", prefix_scheme_names, scheme, error));
    *scheme = value_flag(settings, "add_prefix_space", true) ? *scheme : PREFIX_NEVER;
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

static snug_status read_pre_tokenizer(Tokenizer *tokenizer, const char *type, const Value *settings,
                                      snug_error *error) {
    if (is(type, "ByteLevel")) {
        return read_byte_level(tokenizer, settings, error);
    }
    if (is(type, "Metaspace")) {
        return read_metaspace(tokenizer, settings, error);
    }
    TextStep step = {.kind = STEP_SPLIT};
    if (is(type, "Split")) {
        step.invert = value_flag(settings, "invert", false);
        TRY(tokenizer_read_choice(settings, "behavior", split_behavior_names, &step.behavior,
                                  error));
        TRY(read_pattern(tokenizer->ledger, settings, &step.pattern, error));
    } else if (is(type, "Punctuation")) {
        step.pattern.is_member = unicode_is_punctuation;
        TRY(tokenizer_read_choice(settings, "behavior", split_behavior_names, &step.behavior,
                                  error));
    } else if (is(type, "Digits")) {
        step.pattern.is_member = unicode_is_digit;
        step.behavior =
            value_flag(settings, "individual_digits", false) ? SPLIT_ISOLATED : SPLIT_CONTIGUOUS;
    } else {
        step.pattern.is_member = unicode_is_space;
        step.behavior = SPLIT_REMOVED;
    }
    TRY(pipeline_add(&tokenizer->pipeline, step, error));
    /* Unlike WhitespaceSplit, Whitespace also separates words from symbols. */
    const TextStep words = {
        .kind = STEP_SPLIT, .pattern.is_member = unicode_is_word, .behavior = SPLIT_CONTIGUOUS};
    return is(type, "Whitespace") ? pipeline_add(&tokenizer->pipeline, words, error) : SNUG_OK;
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

static snug_status read_template(Tokenizer *tokenizer, const Value *settings, snug_error *error) {
    const Value *parts = value_get(settings, "single");
    unsigned texts = 0;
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

static snug_status read_post_processor(Tokenizer *tokenizer, const char *type,
                                       const Value *settings, snug_error *error) {
    if (is(type, "ByteLevel")) {
        return SNUG_OK; /* this post-processor only adjusts offsets, which Snug does not report */
    }
    if (tokenizer->has_post_processor) {
        return FAIL(error, SNUG_BAD_MODEL, "only one post-processor may add tokens");
    }
    tokenizer->has_post_processor = true;
    if (is(type, "TemplateProcessing")) {
        return read_template(tokenizer, settings, error);
    }
    /* In RoBERTa's and BERT's post-processors, "cls" and "sep" are each a spelling and an id. */
    const Value *cls = value_get(settings, "cls"), *sep = value_get(settings, "sep");
    TRY(add_to_affix(tokenizer, &tokenizer->before,
                     value_array_length(cls) == 2 ? &cls->items[1] : NULL, error));
    return add_to_affix(tokenizer, &tokenizer->after,
                        value_array_length(sep) == 2 ? &sep->items[1] : NULL, error);
}

/* Reads one decoder. ByteFallback and Fuse are ignored, since Snug's decoding always does both. */
static snug_status read_decoder(Tokenizer *tokenizer, const char *type, const Value *settings,
                                snug_error *error) {
    const bool has_space = value_is_string(value_get(settings, "content"), " ");
    if (is(type, "ByteLevel")) {
        tokenizer->byte_level = true;
    } else if (is(type, "Metaspace")) {
        PrefixScheme scheme;
        TRY(read_metaspace_scheme(settings, &scheme, error));
        tokenizer->marks_spaces = true;
        tokenizer->drops_first_space = scheme != PREFIX_NEVER;
    } else if (is(type, "Replace")) {
        if (!has_space ||
            !value_is_string(value_get(value_get(settings, "pattern"), "String"), SPACE_MARK)) {
            return FAIL(error, SNUG_BAD_MODEL,
                        "only replacing " SPACE_MARK " by a space is supported");
        }
        tokenizer->marks_spaces = true;
    } else if (is(type, "Strip")) {
        int64_t start, stop;
        if (!has_space || !value_as_integer(value_get(settings, "start"), &start) || start < 0 ||
            start > 1 || !value_as_integer(value_get(settings, "stop"), &stop) || stop != 0) {
            return FAIL(error, SNUG_BAD_MODEL, "only stripping one leading space is supported");
        }
        tokenizer->drops_first_space = start == 1;
    }
    return SNUG_OK;
}

typedef struct ComponentFamily {
    const char *key;
    const char *list_key; /* the key under which a Sequence lists its components */
    snug_status (*read)(Tokenizer *tokenizer, const char *type, const Value *settings,
                        snug_error *error);
    const char *types; /* the types that `read` takes, separated by spaces */
} ComponentFamily;

static const ComponentFamily families[] = {
    {"normalizer", "normalizers", read_normalizer,
     "NFC NFD NFKC NFKD Lowercase Prepend Replace Strip"},
    {"pre_tokenizer", "pretokenizers", read_pre_tokenizer,
     "ByteLevel Metaspace Split Punctuation Digits Whitespace WhitespaceSplit"},
    {"post_processor", "processors", read_post_processor,
     "ByteLevel TemplateProcessing RobertaProcessing BertProcessing"},
    {"decoder", "decoders", read_decoder, "ByteLevel Metaspace Replace Strip ByteFallback Fuse"},
};

static snug_status read_component(Tokenizer *tokenizer, const ComponentFamily *family,
                                  const Value *settings, snug_error *error) {
    const char *type = value_text(value_get(settings, "type")).data;
    const Value *list = value_get(settings, family->list_key);
    if (is(type, "Sequence") && list != NULL && list->kind == VALUE_ARRAY) {
        for (uint32_t i = 0; i < list->count; i++) {
            TRY(read_component(tokenizer, family, &list->items[i], error));
        }
        return SNUG_OK;
    }
    if (!names_include(family->types, text_of(type))) {
        return FAIL(error, SNUG_BAD_MODEL, "the %s \"%.80s\" is not supported", family->key, type);
    }
    const snug_status status = family->read(tokenizer, type, settings, error);
    if (status != SNUG_OK) {
        error_prefix(error, "the %s %s", family->key, type);
    }
    return status;
}

/* ---- The vocabulary and the merges ---- */

enum { KEEP, VISIT_TOKENS, VISIT_MERGES, SKIP };

typedef struct ModelReader {
    TokenTable *table;
    TokenizerFiles *files;
    const char *name;
    bool merges_came_first; /* the merges precede the vocabulary, so they need a second pass */
    bool is_second_pass;
} ModelReader;

static int claim_model(void *user, const char *const *keys, size_t depth) {
    ModelReader *reader = user;
    if (is(reader->name, "vocab.json")) {
        return depth == 0 ? VISIT_TOKENS : KEEP;
    }
    if (depth != 2 || keys[0] == NULL || keys[1] == NULL || !is(keys[0], "model")) {
        return KEEP;
    }
    if (is(keys[1], "vocab")) {
        return reader->is_second_pass ? SKIP : VISIT_TOKENS;
    }
    if (!is(keys[1], "merges")) {
        return KEEP;
    }
    reader->merges_came_first |= reader->table->count == 0;
    return reader->table->count == 0 ? SKIP : VISIT_MERGES;
}

static snug_status add_token(TokenTable *table, const Value *member, size_t key_length,
                             snug_error *error) {
    int64_t id;
    if (!value_as_integer(member, &id)) {
        return FAIL(error, SNUG_BAD_MODEL, "the id of the token \"%.80s\" is not an integer",
                    member->key);
    }
    if (id >= 0 && id < table->count && token_table_entry(table, (int32_t)id)->length > 0) {
        return FAIL(error, SNUG_BAD_MODEL, "the token \"%.80s\" has id %lld, like another one",
                    member->key, (long long)id);
    }
    return token_table_set(table, id, (TextView){member->key, key_length}, TOKEN_NORMAL, error);
}

static snug_status ensure_indexed(ModelReader *reader, snug_error *error) {
    return reader->table->by_text.slots != NULL ? SNUG_OK : token_table_index(reader->table, error);
}

static snug_status add_merge(TokenTable *table, TextView left, TextView right, snug_error *error) {
    const uint32_t rank = token_table_merge_count(table);
    TRY(token_table_add_merge(table, left, right, error));
    if (token_table_merge_count(table) == rank) {
        return FAIL(error, SNUG_BAD_MODEL,
                    "merge %u (\"%.*s\" + \"%.*s\") does not join two tokens into a third",
                    rank + 1, (int)size_min(left.length, 80), left.data,
                    (int)size_min(right.length, 80), right.data);
    }
    return SNUG_OK;
}

static snug_status add_merge_line(TokenTable *table, TextView line, snug_error *error) {
    if (text_starts_with(line, text_of("#version"))) {
        return SNUG_OK;
    }
    TextView left, right;
    token_merge_parse(line, &left, &right);
    return add_merge(table, left, right, error);
}

static snug_status add_listed_merge(ModelReader *reader, const Value *merge, snug_error *error) {
    TRY(ensure_indexed(reader, error));
    if (value_array_length(merge) == 2) {
        return add_merge(reader->table, value_text(&merge->items[0]), value_text(&merge->items[1]),
                         error);
    }
    return add_merge_line(reader->table, value_text(merge), error);
}

static snug_status visit_model(void *user, int tag, const Value *child, size_t key_length,
                               snug_error *error) {
    ModelReader *reader = user;
    /* Skip a Unigram vocabulary (an array), so a later error can name the unsupported model. */
    if (tag == SKIP || (tag == VISIT_TOKENS && child->key == NULL)) {
        return SNUG_OK;
    }
    const snug_status status = tag == VISIT_TOKENS
                                   ? add_token(reader->table, child, key_length, error)
                                   : add_listed_merge(reader, child, error);
    return blame_file(reader->files, reader->name, status, error);
}

static snug_status stream_file(ModelReader *reader, const Value **root, snug_error *error) {
    const JsonVisitor visitor = {claim_model, visit_model, reader};
    return json_read_named(&reader->files->arena, reader->files->folder, reader->name, &visitor,
                           root, error);
}

static snug_status check_model(const Value *model, const TokenTable *table, snug_error *error) {
    const Value *type = value_get(model, "type");
    if (type != NULL && !value_is_string(type, "BPE")) {
        return FAIL(error, SNUG_BAD_MODEL, "the model \"%.80s\" is not supported; only BPE is",
                    value_text(type).data);
    }
    const Value *merges = value_get(model, "merges");
    if (table->count == 0 || merges == NULL || merges->kind != VALUE_ARRAY) {
        return FAIL(error, SNUG_BAD_MODEL, "it has no BPE model with a vocab and merges");
    }
    static const char *const affixes[] = {"continuing_subword_prefix", "end_of_word_suffix"};
    for (size_t i = 0; i < COUNT_OF(affixes); i++) {
        if (value_text(value_get(model, affixes[i])).length > 0) {
            return FAIL(error, SNUG_BAD_MODEL, "%s is not supported", affixes[i]);
        }
    }
    double dropout;
    if (value_as_real(value_get(model, "dropout"), &dropout) && dropout != 0) {
        return FAIL(error, SNUG_BAD_MODEL, "BPE dropout is for training; set it to null");
    }
    return SNUG_OK;
}

static snug_status read_settings(Tokenizer *tokenizer, const Value *root, snug_error *error) {
    BpeModel *bpe = &tokenizer->model;
    const Value *model = value_get(root, "model");
    TRY(check_model(model, &bpe->table, error));
    bpe->ignore_merges = value_flag(model, "ignore_merges", false);
    bpe->byte_fallback = value_flag(model, "byte_fallback", false);
    bpe->fuse_unknown = value_flag(model, "fuse_unk", false);
    bpe->unknown = token_table_find(&bpe->table, value_text(value_get(model, "unk_token")));
    const Value *added = value_get(root, "added_tokens");
    for (uint32_t i = 0; i < value_array_length(added); i++) {
        int64_t id = -1;
        (void)value_as_integer(value_get(&added->items[i], "id"), &id);
        TRY(tokenizer_add_described(tokenizer, id, &added->items[i], error));
    }
    for (size_t i = 0; i < COUNT_OF(families); i++) {
        const Value *settings = value_get(root, families[i].key);
        if (settings != NULL) {
            TRY(read_component(tokenizer, &families[i], settings, error));
        }
        if (families[i].read == read_normalizer) {
            TRY(tokenizer_end_normalizers(tokenizer, error));
        }
    }
    return SNUG_OK;
}

snug_status tokenizer_read_json(Tokenizer *tokenizer, TokenizerFiles *files, snug_error *error) {
    ModelReader reader = {&tokenizer->model.table, files, .name = "tokenizer.json"};
    const Value *root = NULL;
    TRY(stream_file(&reader, &root, error));
    if (root == NULL) {
        return SNUG_OK;
    }
    TRY(ensure_indexed(&reader, error));
    if (reader.merges_came_first) {
        const Value *again;
        reader.is_second_pass = true;
        TRY(stream_file(&reader, &again, error));
    }
    return blame_file(files, reader.name, read_settings(tokenizer, root, error), error);
}

static snug_status read_merge_lines(TokenTable *table, TextView text, snug_error *error) {
    for (size_t at = 0, end; at < text.length; at = end + 1) {
        const char *newline = memchr(text.data + at, '\n', text.length - at);
        end = newline != NULL ? (size_t)(newline - text.data) : text.length;
        TextView line = text_slice(text, at, end);
        /* Byte-level tokens contain no white space, so any that ends a line can be dropped. */
        static const char blanks[] = {' ', '\t', '\r'};
        while (line.length > 0 && memchr(blanks, line.data[line.length - 1], sizeof blanks)) {
            line.length--;
        }
        if (line.length > 0) {
            TRY(add_merge_line(table, line, error));
        }
    }
    return SNUG_OK;
}

/* vocab.json and merges.txt do not say how text is split, so the tokenizer's class decides. */
static snug_status add_steps_of_class(Tokenizer *tokenizer, const TokenizerFiles *files,
                                      snug_error *error) {
    const TextView name = value_text(value_get(files->config, "tokenizer_class"));
    const TextView model_type = value_text(value_get(files->model_config, "model_type"));
    const bool is_qwen = name.length > 0 ? text_starts_with(name, text_of("Qwen2Tokenizer"))
                                         : text_starts_with(model_type, text_of("qwen"));
    if (name.length > 0 && !is_qwen && !text_starts_with(name, text_of("GPT2Tokenizer")) &&
        !text_starts_with(name, text_of("CodeGenTokenizer"))) {
        return FAIL(error, SNUG_BAD_MODEL, "the class \"%.80s\" needs a tokenizer.json", name.data);
    }
    Pipeline *pipeline = &tokenizer->pipeline;
    if (is_qwen) {
        const TextStep compose = {.kind = STEP_NORMAL_FORM, .form = NORMAL_FORM_COMPOSED};
        TRY(pipeline_add(pipeline, compose, error));
    }
    TRY(tokenizer_end_normalizers(tokenizer, error));
    if (value_flag(files->config, "add_prefix_space", false)) {
        TRY(pipeline_add_prefix(pipeline, text_of(" "), PREFIX_ALWAYS, error));
    }
    return split_preset_apply(split_preset_find(is_qwen ? "qwen2" : "gpt-2"), pipeline, error);
}

static snug_status read_merges(Tokenizer *tokenizer, TokenizerFiles *files, snug_error *error) {
    Buffer merges = {.ledger = tokenizer->ledger};
    TRY(token_table_index(&tokenizer->model.table, error));
    snug_status status = whole_file_read_named(files->folder, "merges.txt", true, &merges, error);
    if (status == SNUG_OK) {
        status = read_merge_lines(&tokenizer->model.table, buffer_text(&merges), error);
    }
    buffer_release(&merges);
    TRY(status);
    if (token_table_merge_count(&tokenizer->model.table) == 0) {
        return FAIL(error, SNUG_BAD_MODEL, "it is missing or empty; download it again");
    }
    return SNUG_OK;
}

snug_status tokenizer_read_vocab_and_merges(Tokenizer *tokenizer, TokenizerFiles *files,
                                            snug_error *error) {
    TokenTable *table = &tokenizer->model.table;
    ModelReader reader = {table, files, .name = "vocab.json"};
    const Value *root = NULL;
    TRY(stream_file(&reader, &root, error));
    if (root == NULL) {
        return SNUG_OK;
    }
    TRY(blame_file(files, "merges.txt", read_merges(tokenizer, files, error), error));
    TRY(blame_file(files, reader.name, add_steps_of_class(tokenizer, files, error), error));
    tokenizer->byte_level = true;
    tokenizer->bos = tokenizer->eos = token_table_find(table, text_of("<|endoftext|>"));
    if (tokenizer->eos >= 0) {
        token_table_entry(table, tokenizer->eos)->type = TOKEN_CONTROL;
        token_table_entry(table, tokenizer->eos)->match = MATCH_RAW;
    }
    return SNUG_OK;
}
