#include "tokenizer/split_recognition.h"

/* Every two presets cut this differently, and every normaliser but NFC changes it. It has none of
 * the bytes that the byte alphabet spells as digits, which GGUF's Falcon does not split at. */
static const char sample[] =
    "Hello,  wOrld! I'm HE'S we'll don'T camelCaseWord x=y+1; a_b `c` $5 ^~| <d/>\n/e (f) [g]?! "
    "7 42 123 1234 1234567 a1b22 3.14 -x\n\n  \n\t\tcafé naïve Ünï ﬁ Иди किती "
    "x\xcc\x81y 是谁。、かなカナ 한국 ٣٤ ... “q” … \xf0\x9f\x98\x80!\r\n.\n  end  ";

static snug_status collect_word(void *words, TextView word, snug_error *error) {
    Buffer *list = words;
    return buffer_append(list, word.data, word.length) && buffer_append(list, "", 1)
               ? SNUG_OK
               : FAIL_MEMORY(list->ledger, "recognising the tokenizer", error);
}

static snug_status cut_sample(const Pipeline *pipeline, Buffer *words, snug_error *error) {
    static const AddedSet no_tokens;
    Pipeline plain = *pipeline; /* a view, which is not released */
    for (size_t i = 0; i < plain.count; i++) {
        plain.steps[i].tokens = &no_tokens;
    }
    Buffer no_ids = {.ledger = words->ledger};
    const PipelineOutput output = {.word = collect_word, .user = words, .ids = &no_ids};
    return pipeline_run(&plain, 0, plain.count, text_of(sample), &output, error);
}

static snug_status cuts_alike(GgufPipeline candidate, const Buffer *expected, bool *alike,
                              snug_error *error) {
    static const AddedSet no_tokens;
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

static snug_status find_alike(const BpeModel *model, const Buffer *words, GgufPipeline *found,
                              snug_error *error) {
    bool alike = false, any = false;
    for (int adds_space = 0; adds_space <= 1 && model->byte_fallback && !any; adds_space++) {
        *found = (GgufPipeline){NULL, adds_space};
        TRY(cuts_alike(*found, words, &any, error));
    }
    for (size_t i = 0; split_preset_at(i) != NULL; i++) {
        const GgufPipeline candidate = {split_preset_at(i), false};
        TRY(cuts_alike(candidate, words, &alike, error));
        if (alike && (!any || candidate.preset->ignore_merges == model->ignore_merges)) {
            *found = candidate;
            any = true;
        }
    }
    return any ? SNUG_OK
               : FAIL(error, SNUG_BAD_MODEL,
                      "GGUF has no name for the way this tokenizer normalises and splits text; "
                      "run the folder as it is");
}

snug_status split_recognize(Ledger *ledger, const Tokenizer *tokenizer, GgufPipeline *found,
                            snug_error *error) {
    Buffer words = {.ledger = ledger};
    snug_status status = cut_sample(&tokenizer->pipeline, &words, error);
    if (status == SNUG_OK) {
        status = find_alike(&tokenizer->model, &words, found, error);
    }
    buffer_release(&words);
    return status;
}
