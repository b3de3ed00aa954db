#include "tokenizer/split_recognition.h"

/* Every two presets cut this differently, and every normaliser but NFC changes it. It has none of
 * the bytes that the byte alphabet spells as digits, which GGUF's Falcon does not split at. */
static const char sample[] =
    "Hello,  wOrld! I'm HE'S we'll don'T camelCaseWord x=y+1; a_b `c` $5 ^~| <d/>\n/e (f) [g]?! "
    "7 42 123 1234 1234567 a1b22 3.14 -x\n\n  \n\t\tcafé naïve Ünï ﬁ Иди किती "
    "x\xcc\x81y 是谁。、かなカナ 한국 ٣٤ ... “q” … \xf0\x9f\x98\x80!\r\n.\n  end  ";

static snug_status collect_word(void *words, text_view word, snug_error *error) {
    buffer *list = words;
    return buffer_append(list, word.data, word.length) && buffer_append(list, "", 1)
               ? SNUG_OK
               : FAIL_MEMORY(list->book, "recognising the tokenizer", error);
}

static snug_status cut_sample(const pipeline *steps, buffer *words, snug_error *error) {
    static const added_set no_tokens;
    pipeline plain = *steps; /* a view, which is not released */
    for (size_t i = 0; i < plain.count; i++) {
        plain.steps[i].tokens = &no_tokens;
    }
    buffer no_ids = {.book = words->book};
    const pipeline_output output = {.word = collect_word, .user = words, .ids = &no_ids};
    return pipeline_run(&plain, 0, plain.count, text_of(sample), &output, error);
}

static snug_status cuts_alike(gguf_pipeline candidate, const buffer *expected, bool *alike,
                              snug_error *error) {
    static const added_set no_tokens;
    const piece_normalizer identity = {.exempt = &no_tokens};
    const text_step spaces = {.kind = STEP_SENTENCEPIECE,
                              .scheme = candidate.adds_space ? PREFIX_ALWAYS : PREFIX_NEVER,
                              .rules = &identity};
    pipeline steps = {.memory.book = expected->book};
    buffer words = {.book = expected->book};
    snug_status status = candidate.preset != NULL
                             ? split_preset_apply(candidate.preset, &steps, error)
                             : pipeline_add(&steps, spaces, error);
    if (status == SNUG_OK) {
        status = cut_sample(&steps, &words, error);
    }
    *alike = text_equals(buffer_text(&words), buffer_text(expected));
    buffer_release(&words);
    pipeline_release(&steps);
    return status;
}

static snug_status find_alike(const bpe_model *model, const buffer *words, gguf_pipeline *found,
                              snug_error *error) {
    bool alike = false, any = false;
    for (int adds_space = 0; adds_space <= 1 && model->byte_fallback && !any; adds_space++) {
        *found = (gguf_pipeline){NULL, adds_space};
        TRY(cuts_alike(*found, words, &any, error));
    }
    for (size_t i = 0; split_preset_at(i) != NULL; i++) {
        const gguf_pipeline candidate = {split_preset_at(i), false};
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

snug_status split_recognize(ledger *book, const tokenizer *vocabulary, gguf_pipeline *found,
                            snug_error *error) {
    buffer words = {.book = book};
    snug_status status = cut_sample(&vocabulary->steps, &words, error);
    if (status == SNUG_OK) {
        status = find_alike(&vocabulary->model, &words, found, error);
    }
    buffer_release(&words);
    return status;
}
