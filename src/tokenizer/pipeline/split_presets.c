/* The pre-tokenizers that GGUF can name: llama.cpp's names, with tokenizer.json's patterns. */
#include "tokenizer/pipeline/pipeline.h"

#include <string.h>

#include "base/size.h"

#define CONTRACTION "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
#define LEAD "[^\\r\\n\\p{L}\\p{N}]?"
#define SYMBOLS " ?[^\\s\\p{L}\\p{N}]+"
#define SPACES "\\s*[\\r\\n]+|\\s+(?!\\S)|\\s+"
#define GPT4(digits) CONTRACTION "|" LEAD "\\p{L}+|" digits "|" SYMBOLS "[\\r\\n]*|" SPACES
#define UPPER "[\\p{Lu}\\p{Lt}\\p{Lm}\\p{Lo}\\p{M}]"
#define LOWER "[\\p{Ll}\\p{Lm}\\p{Lo}\\p{M}]"
#define CASED(suffix, digits)                                                                      \
    LEAD UPPER "*" LOWER "+" suffix "|" LEAD UPPER "+" LOWER "*" suffix "|" digits "|" SYMBOLS     \
               "[\\r\\n/]*|" SPACES
#define BLOOM " ?[^(\\s|.,!?\\u2026\\u3002\\uff0c\\u3001\\u0964\\u06d4\\u060c)]+"
#define DEEPSEEK_IDEOGRAPHS "[\\u0800-\\u9fa5\\uac00-\\ud7ff]+"
#define DEEPSEEK_LETTERS                                                                           \
    "\\s?[A-Za-z\\xb5\\xc0-\\xd6\\xd8-\\xf6\\xf8-\\u01ba\\u01bc-\\u01bf\\u01c4-\\u0293"            \
    "\\u0295-\\u02af\\u0370-\\u0373\\u0376\\u0377\\u037b-\\u037d\\u037f\\u0386\\u0388-\\u038a"     \
    "\\u038c\\u038e-\\u03a1\\u03a3-\\u03f5\\u03f7-\\u0481\\u048a-\\u052f\\u0531-\\u0556"           \
    "\\u10a0-\\u10c5\\u13a0-\\u13f5\\u13f8-\\u13fd\\u1c90-\\u1cba\\u1cbd-\\u1cbf\\u1d00-\\u1d2b"   \
    "\\u1d6b-\\u1d77\\u1d79-\\u1d9a\\u1e00-\\u1f15\\u1f18-\\u1f1d\\u1f20-\\u1f45\\u1f48-\\u1f4d"   \
    "\\u1f50-\\u1f57\\u1f59\\u1f5b\\u1f5d\\u1f5f-\\u1f7d\\u1f80-\\u1fb4\\u1fb6-\\u1fbc\\u1fbe"     \
    "\\u1fc2-\\u1fc4\\u1fc6-\\u1fcc\\u1fd0-\\u1fd3\\u1fd6-\\u1fdb\\u1fe0-\\u1fec\\u1ff2-\\u1ff4"   \
    "\\u1ff6-\\u1ffc\\u2102\\u2107\\u210a-\\u2113\\u2115\\u2119-\\u211d\\u2124\\u2126\\u2128"      \
    "\\u212a-\\u212d\\u212f-\\u2134\\u2139\\u213c-\\u213f\\u2145-\\u2149\\u214e\\u2183\\u2184"     \
    "\\u2c00-\\u2c7b\\u2c7e-\\u2ce4\\u2ceb-\\u2cee\\u2cf2\\u2cf3\\ua640-\\ua66d\\ua680-\\ua69b"    \
    "\\ua722-\\ua76f\\ua771-\\ua787\\ua78b-\\ua78e\\uab70-\\uabbf\\ufb00-\\ufb06\\ufb13-\\ufb17"   \
    "\\uff21-\\uff3a\\uff41-\\uff5a\\x{10400}-\\x{1044f}\\x{104b0}-\\x{104d3}"                     \
    "\\x{104d8}-\\x{104fb}\\x{10c80}-\\x{10cb2}\\x{10cc0}-\\x{10cf2}\\x{118a0}-\\x{118df}"         \
    "\\x{1e900}-\\x{1e943}]+"

const SplitPreset split_presets[] = {
    {"gpt-2", "phi-2 mpt olmo jais trillion granite-docling exaone4 gigachat a.x-4.0 mellum",
     .patterns = {GPT2_PATTERN}},
    {"llama-bpe", "llama3 llama-v3 falcon3 falcon-h1 midm-2.0 lfm2",
     .patterns = {GPT4("\\p{N}{1,3}")}, .ignore_merges = true, .adds_bos = true},
    {"dbrx", "smaug-bpe glm4 chatglm-bpe", .patterns = {GPT4("\\p{N}{1,3}")}},
    {"qwen2",
     "deepseek-r1-qwen stablelm2 megrez hunyuan kormo solar-open grok-2 bailingmoe "
     "bailingmoe2 llada-moe",
     .patterns = {GPT4("\\p{N}")}},
    {"qwen35", "",
     .patterns = {CONTRACTION "|" LEAD "[\\p{L}\\p{M}]+|\\p{N}| ?[^\\s\\p{L}\\p{M}\\p{N}]+"
                              "[\\r\\n]*|" SPACES}},
    {"smollm", "starcoder refact command-r codeshell exaone minerva-7b",
     .patterns = {"\\p{N}", GPT2_PATTERN}},
    {"falcon", "", .patterns = {"[\\p{P}$+<=>^~|`]+", GPT2_PATTERN, "[0-9]+", "[0-9]{3}"}},
    {"tekken", "pixtral", .patterns = {CASED("", "\\p{N}")}, .ignore_merges = true,
     .adds_bos = true},
    {"gpt-4o", "llama4 minimax-m2 kanana2", .patterns = {CASED(CONTRACTION "?", "\\p{N}{1,3}")}},
    {"bloom", "poro-chat gpt3-finnish", .patterns = {BLOOM}},
    {"viking", "", .patterns = {BLOOM, "\\p{N}"}},
    {"deepseek-llm", "",
     .patterns = {"[\\r\\n]", DEEPSEEK_LETTERS,
                  "\\s?[!-/:-~\\uff01-\\uff0f\\uff1a-\\uff5e\\u2018-\\u201f\\u3000-\\u3002]+",
                  "\\s+$", DEEPSEEK_IDEOGRAPHS, "\\p{N}+"}},
    {"deepseek-coder", "",
     .patterns = {"[\\r\\n]", "\\s?\\p{L}+", "\\s?\\p{P}+", DEEPSEEK_IDEOGRAPHS, "\\p{N}"}},
    {"deepseek-v3", "hunyuan-dense joyai-llm",
     .patterns = {"\\p{N}{1,3}", "[\\u4e00-\\u9fa5\\u3040-\\u30ff]+",
                  "[!-/:-@\\[-`{-~][A-Za-z]+|[^\\r\\n\\p{L}\\p{P}\\p{S}]?[\\p{L}\\p{M}]+|"
                  " ?[\\p{P}\\p{S}]+[\\r\\n]*|" SPACES}},
    {"seed-coder", "", .patterns = {CONTRACTION "|" LEAD "\\p{L}+|\\p{N}|" SYMBOLS "|" SPACES}},
    /* llama.cpp's fallback, for files that predate tokenizer.ggml.pre. */
    {"default", "", .patterns = {"[\\p{P}$+<=>^~|]+", GPT2_PATTERN, "\\p{N}+", "[0-9]{3}"}},
    {0},
};

bool names_include(const char *names, TextView name) {
    while (*names != '\0') {
        const size_t length = strcspn(names, " ");
        if (text_equals((TextView){names, length}, name)) {
            return true;
        }
        names += length + (names[length] == ' ');
    }
    return false;
}

const SplitPreset *split_preset_find(const char *name) {
    for (const SplitPreset *preset = split_presets; preset->name != NULL; preset++) {
        if (strcmp(preset->name, name) == 0 || names_include(preset->aliases, text_of(name))) {
            return preset;
        }
    }
    return NULL;
}

snug_status split_preset_apply(const SplitPreset *preset, Pipeline *pipeline, snug_error *error) {
    for (size_t i = 0; i < COUNT_OF(preset->patterns) && preset->patterns[i] != NULL; i++) {
        TRY(pipeline_add_split(pipeline, preset->patterns[i], error));
    }
    return pipeline_add(pipeline, (TextStep){.kind = STEP_BYTE_ALPHABET}, error);
}
