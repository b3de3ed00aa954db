/* Loads tokenizer.json, or the older vocab.json with merges.txt. The vocabulary and the merges are
 * streamed into the table, and never held as a JSON tree. */
#include <string.h>

#include "base/json.h"
#include "base/size.h"
#include "base/whole_file.h"
#include "tokenizer/load/loader.h"
#include "tokenizer/pipeline/split_presets.h"

enum { KEEP, VISIT_TOKENS, VISIT_MERGES, SKIP };

typedef struct ModelReader {
    TokenTable *table;
    const Folder *folder;
    const char *name;

    bool merges_came_first; /* the merges precede the vocabulary, so they need a second pass */
    bool is_second_pass;
} ModelReader;

static int claim_model(void *user, const char *const *keys, size_t depth) {
    ModelReader *reader = user;
    if (depth != 2 || keys[0] == NULL || keys[1] == NULL || strcmp(keys[0], "model") != 0) {
        return KEEP;
    }
    if (strcmp(keys[1], "vocab") == 0) {
        return reader->is_second_pass ? SKIP : VISIT_TOKENS;
    }
    if (strcmp(keys[1], "merges") != 0) {
        return KEEP;
    }
    reader->merges_came_first |= reader->table->count == 0;
    return reader->table->count == 0 ? SKIP : VISIT_MERGES;
}

static int claim_root(void *user, const char *const *keys, size_t depth) {
    (void)user;
    (void)keys;
    return depth == 0 ? VISIT_TOKENS : KEEP;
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
    bool known;
    TRY(token_table_add_merge(table, left, right, &known, error));
    if (!known) {
        return FAIL(error, SNUG_BAD_MODEL,
                    "merge %u (\"%.*s\" + \"%.*s\") does not join two tokens into a third",
                    token_table_merge_count(table) + 1, (int)size_min(left.length, 80), left.data,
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
    /* A Unigram vocabulary, which has no keys, is skipped so that check_model can name it. */
    if (tag == SKIP || (tag == VISIT_TOKENS && child->key == NULL)) {
        return SNUG_OK;
    }
    const snug_status status = tag == VISIT_TOKENS
                                   ? add_token(reader->table, child, key_length, error)
                                   : add_listed_merge(reader, child, error);
    return tokenizer_name_file_in_error(reader->folder, reader->name, status, error);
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
    return tokenizer_read_components(tokenizer, root, error);
}

snug_status tokenizer_read_json(Tokenizer *tokenizer, TokenizerFiles *files, snug_error *error) {
    const char *name = "tokenizer.json";
    ModelReader reader = {.table = &tokenizer->model.table, .folder = files->folder, .name = name};
    const JsonVisitor visitor = {claim_model, visit_model, &reader};
    const Value *root = NULL;
    TRY(json_read_named(&files->arena, files->folder, name, &visitor, &root, error));
    if (root == NULL) {
        return SNUG_OK;
    }
    TRY(ensure_indexed(&reader, error));
    if (reader.merges_came_first) {
        const Value *again;
        reader.is_second_pass = true;
        TRY(json_read_named(&files->arena, files->folder, name, &visitor, &again, error));
    }
    return tokenizer_name_file_in_error(files->folder, name, read_settings(tokenizer, root, error),
                                        error);
}

static bool is_blank(char byte) {
    return byte == ' ' || byte == '\t' || byte == '\r';
}

static snug_status read_merge_lines(TokenTable *table, TextView text, snug_error *error) {
    for (size_t at = 0, end; at < text.length; at = end + 1) {
        const char *newline = memchr(text.data + at, '\n', text.length - at);
        end = newline != NULL ? (size_t)(newline - text.data) : text.length;
        TextView line = text_slice(text, at, end);
        /* Byte-level tokens have no literal white space, so any at the end is an editor's. */
        while (line.length > 0 && is_blank(line.data[line.length - 1])) {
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
    ModelReader reader = {.table = table, .folder = files->folder, .name = "vocab.json"};
    const JsonVisitor visitor = {claim_root, visit_model, &reader};
    const Value *root = NULL;
    TRY(json_read_named(&files->arena, files->folder, reader.name, &visitor, &root, error));
    if (root == NULL) {
        return SNUG_OK;
    }
    TRY(tokenizer_name_file_in_error(files->folder, "merges.txt",
                                     read_merges(tokenizer, files, error), error));
    TRY(tokenizer_name_file_in_error(files->folder, reader.name,
                                     add_steps_of_class(tokenizer, files, error), error));
    tokenizer->byte_level = true;
    tokenizer->bos = tokenizer->eos = token_table_find(table, text_of("<|endoftext|>"));
    if (tokenizer->eos >= 0) {
        token_table_entry(table, tokenizer->eos)->type = TOKEN_CONTROL;
        token_table_entry(table, tokenizer->eos)->match = MATCH_RAW;
    }
    return SNUG_OK;
}
