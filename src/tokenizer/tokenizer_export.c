#include "tokenizer/tokenizer_export.h"

#include "base/size.h"
#include "tokenizer/chat_templates.h"
#include "tokenizer/end_tokens.h"
#include "tokenizer/split_recognition.h"
#include "sampling/suppressed_tokens.h"
#include "tokenizer/tokenizer_rules.h"

#include <stdio.h>
#include <string.h>

typedef struct exporter {
    pair_list list;
    const checkpoint *source;
    const tokenizer *vocabulary;
    uint32_t rows;
} exporter;

static void put_id(exporter *work, const char *key, int32_t id) {
    if (id >= 0 && (uint32_t)id < work->rows) {
        pair_list_put(&work->list, key, value_of_integer(id));
    }
}

/* llama.cpp wants a distinct spelling for every row, so gaps get a name. */
static void put_tokens(pair_list *list, const token_table *table, const token_keys *keys,
                       uint32_t first, uint32_t count) {
    value *tokens = pair_list_put_array(list, keys->tokens, count);
    value *types = pair_list_put_array(list, keys->types, count);
    for (uint32_t i = 0; !list->out_of_memory && i < count; i++) {
        const int32_t id = (int32_t)(first + i);
        if ((uint32_t)id < table->count && token_table_entry(table, id)->length > 0) {
            tokens[i] = pair_list_string(list, token_table_text(table, id));
            types[i] = value_of_integer(token_table_entry(table, id)->type);
        } else {
            char name[32];
            (void)snprintf(name, sizeof name, "[PAD%d]", id);
            tokens[i] = pair_list_string(list, text_of(name));
            types[i] = value_of_integer(TOKEN_UNUSED);
        }
    }
}

static void put_merges(pair_list *list, const token_table *table) {
    const uint32_t count = token_table_merge_count(table);
    value *merges = pair_list_put_array(list, GGML_KEY("merges"), count);
    for (uint32_t rank = 0; !list->out_of_memory && rank < count; rank++) {
        const token_merge merge = token_table_merge(table, rank);
        const text_view left = token_table_text(table, merge.left);
        const text_view right = token_table_text(table, merge.right);
        char line[2 * TOKEN_MAX_BYTES + 1];
        memcpy(line, left.data, left.length);
        line[left.length] = ' ';
        memcpy(line + left.length + 1, right.data, right.length);
        merges[rank] = pair_list_string(list, (text_view){line, left.length + 1 + right.length});
    }
}

/* From a list of merges, a token scores by the first merge that makes it. */
static void put_scores(pair_list *list, const token_table *table, const token_keys *keys,
                       uint32_t first, uint32_t count) {
    const uint32_t merge_count = token_table_merge_count(table);
    value *scores = pair_list_put_array(list, keys->scores, count);
    if (scores == NULL) {
        return;
    }
    for (uint32_t i = 0; i < count; i++) {
        const double score = token_table_score(table, (int32_t)(first + i)) - (double)merge_count;
        scores[i] = (value){.kind = VALUE_REAL, .real = score};
    }
    for (uint32_t rank = merge_count; rank-- > 0;) {
        const uint32_t id = (uint32_t)token_table_merge(table, rank).merged;
        if (id >= first && id - first < count) {
            scores[id - first].real = -(double)rank;
        }
    }
}

static void put_vocabulary(exporter *work, bool with_scores) {
    const bpe_model *model = &work->vocabulary->model;
    const uint32_t counts[TOKEN_LISTS] = {work->rows,
                                          (uint32_t)size_sub(model->table.count, work->rows)};
    for (uint32_t i = 0, first = 0; i < TOKEN_LISTS && counts[i] > 0; first += counts[i++]) {
        put_tokens(&work->list, &model->table, &token_lists[i], first, counts[i]);
        if (with_scores) {
            put_scores(&work->list, &model->table, &token_lists[i], first, counts[i]);
        }
    }
    if (!model->by_score) {
        put_merges(&work->list, &model->table);
    }
}

static void put_ends(exporter *work, const special_tokens *special) {
    for (size_t i = 0; i < COUNT_OF(end_token_keys) && i < special->end_count; i++) {
        put_id(work, end_token_keys[i], special->ends[i]);
    }
    value *all = special->end_count > COUNT_OF(end_token_keys)
                     ? pair_list_put_array(&work->list, END_TOKEN_LIST_KEY, special->end_count)
                     : NULL;
    for (uint32_t i = 0; all != NULL && i < special->end_count; i++) {
        all[i] = value_of_integer(special->ends[i]);
    }
}

static snug_status put_special_ids(exporter *work, const special_tokens *special,
                                   snug_error *error) {
    const tokenizer *vocabulary = work->vocabulary;
    const token_frame *before = &vocabulary->before, *after = &vocabulary->after;
    const int32_t bos = before->count > 0 ? before->ids[0] : special->bos;
    if (before->count > 1 || after->count > 1 ||
        (after->count == 1 && (special->end_count == 0 || after->ids[0] != special->ends[0]))) {
        return FAIL(error, SNUG_BAD_MODEL,
                    "GGUF can put only BOS before a text and EOS after it, and this tokenizer "
                    "adds other tokens; run the folder as it is");
    }
    put_id(work, GGML_KEY("bos_token_id"), bos);
    /* Qwen's config.json has a BOS that its tokenizer, and so its template, does not. */
    if (bos != vocabulary->bos) {
        pair_list_put(&work->list, OWN_KEY("bos_token_id"),
                      value_of_integer((uint32_t)vocabulary->bos));
    }
    put_id(work, GGML_KEY("unknown_token_id"), vocabulary->model.unknown);
    put_id(work, GGML_KEY("padding_token_id"), vocabulary->padding);
    pair_list_put_flag(&work->list, GGML_KEY("add_bos_token"), before->count > 0);
    pair_list_put_flag(&work->list, GGML_KEY("add_eos_token"), after->count > 0);
    return SNUG_OK;
}

static void put_suppressed(exporter *work, const value *list) {
    uint32_t count = 0;
    for (uint32_t i = 0; list != NULL && i < list->count; i++) {
        count += suppressed_token_id(&list->items[i], work->rows) >= 0;
    }
    value *ids = count > 0 ? pair_list_put_array(&work->list, SUPPRESSED_TOKENS_KEY, count) : NULL;
    for (uint32_t i = 0; ids != NULL && i < list->count; i++) {
        const int32_t id = suppressed_token_id(&list->items[i], work->rows);
        if (id >= 0) {
            *ids++ = value_of_integer(id);
        }
    }
}

static const char *find_caveat(const tokenizer *vocabulary, gguf_pipeline named) {
    unsigned matching = 0;
    for (int32_t id = 0; (uint32_t)id < vocabulary->model.table.count; id++) {
        matching |= token_table_entry(&vocabulary->model.table, id)->match;
    }
    bool spaces_differ = named.adds_space && (matching & (MATCH_NORMALIZED | MATCH_VERBATIM));
    bool composes = false;
    for (size_t i = 0; i < vocabulary->steps.count; i++) {
        const text_step *step = &vocabulary->steps.steps[i];
        spaces_differ |=
            step->scheme == PREFIX_FIRST || (step->scheme == PREFIX_ALWAYS && step->unless_present);
        composes |= step->kind == STEP_NORMAL_FORM;
    }
    if (spaces_differ || (matching & (MATCH_STRIP_LEFT | MATCH_STRIP_RIGHT | MATCH_SINGLE_WORD))) {
        return "llama.cpp, unlike Snug, ignores this tokenizer's rules for spaces at the start of "
               "a text and next to added tokens";
    }
    return composes ? "llama.cpp, unlike Snug, ignores this tokenizer's Unicode normalisation"
                    : NULL;
}

static snug_status put_tokenizer(exporter *work, const special_tokens *special, const char **caveat,
                                 snug_error *error) {
    pair_list *list = &work->list;
    gguf_pipeline named;
    TRY(split_recognize(list->memory->book, work->vocabulary, &named, error));
    const char *model = named.preset != NULL ? "gpt2" : "llama";
    const char *pre = named.preset != NULL ? named.preset->name : "default";
    pair_list_put_text(list, GGML_KEY("model"), text_of(model));
    pair_list_put_text(list, GGML_KEY("pre"), text_of(pre));
    put_vocabulary(work, named.preset == NULL);
    pair_list_put_flag(list, GGML_KEY("add_space_prefix"), named.adds_space);
    TRY(put_special_ids(work, special, error));
    TRY(tokenizer_rules_put(list, work->vocabulary, model, pre, error));
    *caveat = find_caveat(work->vocabulary, named);
    return chat_templates_put(list, work->source, error);
}

snug_status tokenizer_export(arena *memory, const checkpoint *source, const tokenizer *vocabulary,
                             uint32_t rows, const value **metadata, const char **caveat,
                             snug_error *error) {
    special_tokens special;
    TRY(special_tokens_read(source, vocabulary, &special, error));
    exporter work = {{memory, {.book = memory->book}, false}, source, vocabulary, rows};
    snug_status status = SNUG_OK;
    if (vocabulary != NULL) {
        status = put_tokenizer(&work, &special, caveat, error);
    } else {
        pair_list_put_text(&work.list, GGML_KEY("model"), text_of("none"));
        put_id(&work, GGML_KEY("bos_token_id"), special.bos);
        *caveat = "the checkpoint has no tokenizer, so the file takes only token ids";
    }
    put_ends(&work, &special);
    put_suppressed(&work, suppressed_tokens_find(source));
    *metadata = pair_list_finish(&work.list);
    TRY(status);
    return *metadata != NULL ? SNUG_OK
                             : FAIL_MEMORY(memory->book, "the tokenizer's GGUF form", error);
}
