#include "tokenizer/gguf/export.h"

#include <stdio.h>
#include <string.h>

#include "base/size.h"
#include "sampling/sampling_settings.h"
#include "tokenizer/chat_templates.h"
#include "tokenizer/gguf/metadata.h"
#include "tokenizer/internal.h"
#include "tokenizer/pipeline/pipeline.h"

/* One of the fixed ways of normalising and splitting text that standard GGUF keys can express. */
typedef struct GgufPipeline {
    const SplitPreset *preset; /* NULL for SentencePiece's pipeline */
    bool adds_space;
} GgufPipeline;

/* Pipelines are compared by the words they make of this sample. Different GGUF split patterns cut
 * it differently, and every normaliser but NFC changes it. It avoids non-ASCII bytes that GPT-2's
 * byte alphabet writes as digits, since GGUF's Falcon pre-tokenizer does not split at those. */
static const char sample[] =
    "Hello,  wOrld! I'm HE'S we'll don'T camelCaseWord x=y+1; a_b `c` $5 ^~| <d/>\n/e (f) [g]?! "
    "7 42 123 1234 1234567 a1b22 3.14 -x\n\n  \n\t\tcafé naïve Ünï ﬁ Иди किती "
    "x\xcc\x81y 是谁。、かなカナ 한국 ٣٤ ... “q” … \xf0\x9f\x98\x80!\r\n.\n  end  ";

static const AddedSet no_tokens;

static snug_status collect_word(void *words, TextView word, snug_error *error) {
    Buffer *list = words;
    return buffer_append(list, word.data, word.length) && buffer_append(list, "", 1)
               ? SNUG_OK
               : FAIL_MEMORY(list->ledger, "recognising the tokenizer", error);
}

static snug_status cut_sample(const Pipeline *pipeline, Buffer *words, snug_error *error) {
    Pipeline plain = *pipeline; /* a shallow copy, which must not be released */
    for (size_t i = 0; i < plain.count; i++) {
        plain.steps[i].tokens = &no_tokens;
    }
    Buffer no_ids = {.ledger = words->ledger};
    const PipelineOutput output = {.word = collect_word, .user = words, .ids = &no_ids};
    return pipeline_run(&plain, 0, plain.count, text_of(sample), &output, error);
}

static snug_status cuts_alike(GgufPipeline candidate, const Buffer *expected, bool *alike,
                              snug_error *error) {
    const PieceNormalizer identity = {.exempt = &no_tokens};
    const TextStep spaces = {.kind = STEP_SENTENCEPIECE,
                             .scheme = candidate.adds_space ? PREFIX_ALWAYS : PREFIX_NEVER,
                             .rules = &identity};
    Pipeline pipeline = {.arena.ledger = expected->ledger};
    Buffer words = {.ledger = expected->ledger};
    snug_status status = candidate.preset != NULL
                             ? split_preset_apply(candidate.preset, &pipeline, error)
                             : pipeline_add(&pipeline, spaces, error);
    if (status == SNUG_OK) {
        status = cut_sample(&pipeline, &words, error);
    }
    *alike = text_equals(buffer_text(&words), buffer_text(expected));
    buffer_release(&words);
    pipeline_release(&pipeline);
    return status;
}

/* Finds a pipeline that GGUF can express and that splits a fixed test text into `words`. */
static snug_status find_alike(const BpeModel *model, const Buffer *words, GgufPipeline *found,
                              snug_error *error) {
    bool alike = false, any = false;
    for (int adds_space = 0; adds_space <= 1 && model->byte_fallback && !any; adds_space++) {
        *found = (GgufPipeline){NULL, adds_space};
        TRY(cuts_alike(*found, words, &any, error));
    }
    for (const SplitPreset *preset = split_presets; preset->name != NULL; preset++) {
        const GgufPipeline candidate = {preset, false};
        TRY(cuts_alike(candidate, words, &alike, error));
        if (alike && (!any || preset->ignore_merges == model->ignore_merges)) {
            *found = candidate;
            any = true;
        }
    }
    return any ? SNUG_OK
               : FAIL(error, SNUG_BAD_MODEL,
                      "GGUF has no name for the way this tokenizer normalises and splits text; "
                      "run the folder as it is");
}

typedef struct Exporter {
    PairList list;
    const Checkpoint *checkpoint;
    const Tokenizer *tokenizer;
    uint32_t rows;
} Exporter;

static void put_id(Exporter *exporter, const char *key, int32_t id) {
    if (id >= 0 && (uint32_t)id < exporter->rows) {
        pair_list_put(&exporter->list, key, value_of_integer(id));
    }
}

/* llama.cpp needs a distinct spelling for every token id, so unused ids are named [PAD<id>]. */
static void put_tokens(PairList *list, const TokenTable *table, const TokenKeys *keys,
                       uint32_t first, uint32_t count) {
    Value *tokens = pair_list_put_array(list, keys->tokens, count);
    Value *types = pair_list_put_array(list, keys->types, count);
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

static void put_merges(PairList *list, const TokenTable *table) {
    const uint32_t count = token_table_merge_count(table);
    Value *merges = pair_list_put_array(list, GGML_KEY("merges"), count);
    for (uint32_t rank = 0; !list->out_of_memory && rank < count; rank++) {
        const TokenMerge merge = token_table_merge(table, rank);
        const TextView left = token_table_text(table, merge.left);
        const TextView right = token_table_text(table, merge.right);
        char line[2 * TOKEN_MAX_BYTES + 1];
        memcpy(line, left.data, left.length);
        line[left.length] = ' ';
        memcpy(line + left.length + 1, right.data, right.length);
        merges[rank] = pair_list_string(list, (TextView){line, left.length + 1 + right.length});
    }
}

/* If the tokenizer has merges, a token's score is minus the rank of its earliest merge. */
static void put_scores(PairList *list, const TokenTable *table, const TokenKeys *keys,
                       uint32_t first, uint32_t count) {
    const uint32_t merge_count = token_table_merge_count(table);
    Value *scores = pair_list_put_array(list, keys->scores, count);
    if (scores == NULL) {
        return;
    }
    for (uint32_t i = 0; i < count; i++) {
        const double score = token_table_score(table, (int32_t)(first + i)) - (double)merge_count;
        scores[i] = (Value){.kind = VALUE_REAL, .real = score};
    }
    for (uint32_t rank = merge_count; rank-- > 0;) {
        const uint32_t id = (uint32_t)token_table_merge(table, rank).merged;
        if (id >= first && id - first < count) {
            scores[id - first].real = -(double)rank;
        }
    }
}

static void put_vocabulary(Exporter *exporter, bool with_scores) {
    const BpeModel *model = &exporter->tokenizer->model;
    const uint32_t counts[TOKEN_LISTS] = {exporter->rows,
                                          (uint32_t)size_sub(model->table.count, exporter->rows)};
    for (uint32_t i = 0, first = 0; i < TOKEN_LISTS && counts[i] > 0; first += counts[i++]) {
        put_tokens(&exporter->list, &model->table, &token_lists[i], first, counts[i]);
        if (with_scores) {
            put_scores(&exporter->list, &model->table, &token_lists[i], first, counts[i]);
        }
    }
    if (!model->by_score) {
        put_merges(&exporter->list, &model->table);
    }
}

static void put_ends(Exporter *exporter, const SpecialTokens *special) {
    for (size_t i = 0; i < COUNT_OF(end_token_keys) && i < special->end_count; i++) {
        put_id(exporter, end_token_keys[i], special->ends[i]);
    }
    Value *all = special->end_count > COUNT_OF(end_token_keys)
                     ? pair_list_put_array(&exporter->list, END_TOKEN_LIST_KEY, special->end_count)
                     : NULL;
    for (uint32_t i = 0; all != NULL && i < special->end_count; i++) {
        all[i] = value_of_integer(special->ends[i]);
    }
}

static snug_status put_special_ids(Exporter *exporter, const SpecialTokens *special,
                                   snug_error *error) {
    const Tokenizer *tokenizer = exporter->tokenizer;
    const TokenAffix *before = &tokenizer->before, *after = &tokenizer->after;
    const int32_t bos = before->count > 0 ? before->ids[0] : special->bos;
    if (before->count > 1 || after->count > 1 ||
        (after->count == 1 && (special->end_count == 0 || after->ids[0] != special->ends[0]))) {
        return FAIL(error, SNUG_BAD_MODEL,
                    "GGUF can put only BOS before a text and EOS after it, and this tokenizer "
                    "adds other tokens; run the folder as it is");
    }
    put_id(exporter, GGML_KEY("bos_token_id"), bos);
    /* Keep the tokenizer's own BOS for the chat template: Qwen has one only in config.json. */
    if (bos != tokenizer->bos) {
        pair_list_put(&exporter->list, OWN_KEY("bos_token_id"),
                      value_of_integer((uint32_t)tokenizer->bos));
    }
    put_id(exporter, GGML_KEY("unknown_token_id"), tokenizer->model.unknown);
    put_id(exporter, GGML_KEY("padding_token_id"), tokenizer->padding);
    pair_list_put_flag(&exporter->list, GGML_KEY("add_bos_token"), before->count > 0);
    pair_list_put_flag(&exporter->list, GGML_KEY("add_eos_token"), after->count > 0);
    return SNUG_OK;
}

static void put_suppressed(Exporter *exporter, const Value *list) {
    uint32_t count = 0;
    for (uint32_t i = 0; list != NULL && i < list->count; i++) {
        count += suppressed_token_id(&list->items[i], exporter->rows) >= 0;
    }
    Value *ids =
        count > 0 ? pair_list_put_array(&exporter->list, SUPPRESSED_TOKENS_KEY, count) : NULL;
    for (uint32_t i = 0; ids != NULL && i < list->count; i++) {
        const int32_t id = suppressed_token_id(&list->items[i], exporter->rows);
        if (id >= 0) {
            *ids++ = value_of_integer(id);
        }
    }
}

static const char *find_caveat(const Tokenizer *tokenizer, GgufPipeline named) {
    unsigned matching = 0;
    for (int32_t id = 0; (uint32_t)id < tokenizer->model.table.count; id++) {
        matching |= token_table_entry(&tokenizer->model.table, id)->match;
    }
    bool spaces_differ = named.adds_space && (matching & (MATCH_NORMALIZED | MATCH_VERBATIM));
    bool composes = false;
    for (size_t i = 0; i < tokenizer->pipeline.count; i++) {
        const TextStep *step = &tokenizer->pipeline.steps[i];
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

static snug_status put_tokenizer(Exporter *exporter, const SpecialTokens *special,
                                 const char **caveat, snug_error *error) {
    PairList *list = &exporter->list;
    GgufPipeline named = {0};
    Buffer words = {.ledger = list->arena->ledger};
    snug_status status = cut_sample(&exporter->tokenizer->pipeline, &words, error);
    if (status == SNUG_OK) {
        status = find_alike(&exporter->tokenizer->model, &words, &named, error);
    }
    buffer_release(&words);
    TRY(status);
    const char *model = named.preset != NULL ? "gpt2" : "llama";
    const char *pre = named.preset != NULL ? named.preset->name : "default";
    pair_list_put_text(list, GGML_KEY("model"), text_of(model));
    pair_list_put_text(list, GGML_KEY("pre"), text_of(pre));
    put_vocabulary(exporter, named.preset == NULL);
    pair_list_put_flag(list, GGML_KEY("add_space_prefix"), named.adds_space);
    TRY(put_special_ids(exporter, special, error));
    TRY(tokenizer_rules_put(list, exporter->tokenizer, model, pre, error));
    *caveat = find_caveat(exporter->tokenizer, named);
    return chat_templates_put(list, exporter->checkpoint, error);
}

snug_status tokenizer_export(Arena *arena, const Checkpoint *checkpoint, const Tokenizer *tokenizer,
                             uint32_t rows, const Value **metadata, const char **caveat,
                             snug_error *error) {
    SpecialTokens special;
    TRY(special_tokens_read(checkpoint, tokenizer, &special, error));
    Exporter exporter = {{arena, {.ledger = arena->ledger}, false}, checkpoint, tokenizer, rows};
    snug_status status = SNUG_OK;
    if (tokenizer != NULL) {
        status = put_tokenizer(&exporter, &special, caveat, error);
    } else {
        pair_list_put_text(&exporter.list, GGML_KEY("model"), text_of("none"));
        put_id(&exporter, GGML_KEY("bos_token_id"), special.bos);
        *caveat = "the checkpoint has no tokenizer, so the file takes only token ids";
    }
    put_ends(&exporter, &special);
    put_suppressed(&exporter, suppressed_tokens_find(checkpoint));
    *metadata = pair_list_finish(&exporter.list);
    TRY(status);
    return *metadata != NULL ? SNUG_OK
                             : FAIL_MEMORY(arena->ledger, "the tokenizer's GGUF form", error);
}
