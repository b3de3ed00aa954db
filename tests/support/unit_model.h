/* Writes a GGUF model without a tokenizer to a temporary file, and opens it. */
#ifndef SNUG_TESTS_SUPPORT_UNIT_MODEL_H
#define SNUG_TESTS_SUPPORT_UNIT_MODEL_H

#include "format/gguf/gguf.h"
#include "snug.h"
#include "unit.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define UNIT_HEAD_SIZE 32

/* A Llama, unless `experts` makes it a Qwen3-MoE or `predictor` a PowerInfer file. */
typedef struct UnitShape {
    uint32_t layers, width, ffn, vocabulary, context;
    uint32_t experts, predictor;
    bool is_hollow; /* the weights are a hole in the file, which is enough for planning */
} UnitShape;

typedef struct UnitWriter {
    FILE *out;
    const char *architecture;
    uint64_t tensors, keys, floats; /* written so far */
} UnitWriter;

static inline void unit_put(UnitWriter *writer, uint64_t value, size_t bytes) {
    for (size_t i = 0; i < bytes; i++) {
        (void)fputc((uint8_t)(value >> 8 * i), writer->out);
    }
}

static inline void unit_put_string(UnitWriter *writer, const char *prefix, const char *text) {
    unit_put(writer, strlen(prefix) + strlen(text), 8);
    (void)fprintf(writer->out, "%s%s", prefix, text);
}

static inline void unit_put_setting(UnitWriter *writer, const char *key, uint32_t type,
                                    uint32_t bits) {
    unit_put_string(writer, writer->architecture, key);
    unit_put(writer, type, 4);
    unit_put(writer, bits, 4);
    writer->keys++;
}

/* Lists an f32 tensor. Its dimensions come innermost first, and those that it lacks are 0. */
static inline void unit_put_tensor(UnitWriter *writer, const char *prefix, const char *name,
                                   uint64_t columns, uint64_t rows, uint64_t stack) {
    const uint64_t sizes[] = {columns, rows, stack};
    const uint32_t rank = 1 + (rows > 0) + (stack > 0);
    uint64_t floats = 1;
    unit_put_string(writer, prefix, name);
    unit_put(writer, rank, 4);
    for (uint32_t i = 0; i < rank; i++) {
        unit_put(writer, sizes[i], 8);
        floats *= sizes[i];
    }
    unit_put(writer, 0, 4);
    unit_put(writer, writer->floats * sizeof(float), 8);
    writer->floats += floats;
    writer->tensors++;
}

static inline void unit_put_settings(UnitWriter *writer, const UnitShape *shape) {
    const uint32_t epsilon_bits = 0x3727c5ac; /* 1e-5 as an f32 */
    unit_put_string(writer, "general.", "architecture");
    unit_put(writer, GGUF_STRING, 4);
    unit_put_string(writer, "", writer->architecture);
    writer->keys++;
    unit_put_setting(writer, ".block_count", GGUF_U32, shape->layers);
    unit_put_setting(writer, ".context_length", GGUF_U32, shape->context);
    unit_put_setting(writer, ".embedding_length", GGUF_U32, shape->width);
    unit_put_setting(writer, ".feed_forward_length", GGUF_U32, shape->ffn);
    unit_put_setting(writer, ".attention.head_count", GGUF_U32, shape->width / UNIT_HEAD_SIZE);
    unit_put_setting(writer, ".attention.head_count_kv", GGUF_U32, shape->width / UNIT_HEAD_SIZE);
    unit_put_setting(writer, ".attention.layer_norm_rms_epsilon", GGUF_F32, epsilon_bits);
    if (shape->experts > 0) {
        unit_put_setting(writer, ".expert_count", GGUF_U32, shape->experts);
        unit_put_setting(writer, ".expert_used_count", GGUF_U32, 2);
        unit_put_setting(writer, ".expert_feed_forward_length", GGUF_U32, shape->ffn);
    }
}

static inline void unit_put_layer(UnitWriter *writer, const UnitShape *shape, uint32_t layer) {
    const uint32_t width = shape->width, ffn = shape->ffn;
    char block[32];
    (void)snprintf(block, sizeof block, "blk.%u.", layer);
    unit_put_tensor(writer, block, "attn_norm.weight", width, 0, 0);
    unit_put_tensor(writer, block, "attn_q.weight", width, width, 0);
    unit_put_tensor(writer, block, "attn_k.weight", width, width, 0);
    unit_put_tensor(writer, block, "attn_v.weight", width, width, 0);
    unit_put_tensor(writer, block, "attn_output.weight", width, width, 0);
    unit_put_tensor(writer, block, "ffn_norm.weight", width, 0, 0);
    if (shape->experts > 0) {
        unit_put_tensor(writer, block, "attn_q_norm.weight", UNIT_HEAD_SIZE, 0, 0);
        unit_put_tensor(writer, block, "attn_k_norm.weight", UNIT_HEAD_SIZE, 0, 0);
        unit_put_tensor(writer, block, "ffn_gate_inp.weight", width, shape->experts, 0);
        unit_put_tensor(writer, block, "ffn_gate_exps.weight", width, ffn, shape->experts);
        unit_put_tensor(writer, block, "ffn_up_exps.weight", width, ffn, shape->experts);
        unit_put_tensor(writer, block, "ffn_down_exps.weight", ffn, width, shape->experts);
        return;
    }
    unit_put_tensor(writer, block, "ffn_gate.weight", width, ffn, 0);
    unit_put_tensor(writer, block, "ffn_up.weight", width, ffn, 0);
    if (shape->predictor > 0) {
        unit_put_tensor(writer, block, "ffn_down_t.weight", width, ffn, 0);
        unit_put_tensor(writer, block, "fc1.weight", width, shape->predictor, 0);
        unit_put_tensor(writer, block, "fc2.weight", shape->predictor, ffn, 0);
    } else {
        unit_put_tensor(writer, block, "ffn_down.weight", ffn, width, 0);
    }
}

static inline void unit_put_weights(UnitWriter *writer, bool is_hollow) {
    const uint64_t skipped = is_hollow ? writer->floats - 1 : 0;
    const long padding = -ftell(writer->out) & (GGUF_DEFAULT_ALIGNMENT - 1);
    assert_int_equal(fseek(writer->out, padding + (long)(skipped * sizeof(float)), SEEK_CUR), 0);
    uint64_t random = 0;
    for (uint64_t i = skipped; i < writer->floats; i++) {
        const float value = ((float)unit_random(&random, 0, 1000) - 500.5F) / 1000;
        (void)fwrite(&value, sizeof value, 1, writer->out);
    }
}

/* The file is deleted at once, and lives for as long as the model has it open. */
static inline snug_model *unit_model_open(const UnitShape *shape) {
    char path[] = "/tmp/snug-unit-XXXXXX";
    UnitWriter writer = {.out = fdopen(mkstemp(path), "wb"),
                         .architecture = shape->experts > 0 ? "qwen3moe" : "llama"};
    assert_non_null(writer.out);
    (void)fputs(shape->predictor > 0 ? "PWRI" : "GGUF", writer.out);
    unit_put(&writer, 3, 4);
    const long counts_at = ftell(writer.out);
    assert_int_equal(fseek(writer.out, 2 * sizeof(uint64_t), SEEK_CUR), 0);
    unit_put_settings(&writer, shape);
    unit_put_tensor(&writer, "", "token_embd.weight", shape->width, shape->vocabulary, 0);
    for (uint32_t layer = 0; layer < shape->layers; layer++) {
        unit_put_layer(&writer, shape, layer);
    }
    unit_put_tensor(&writer, "", "output_norm.weight", shape->width, 0, 0);
    unit_put_tensor(&writer, "", "output.weight", shape->width, shape->vocabulary, 0);
    unit_put_weights(&writer, shape->is_hollow);
    assert_int_equal(fseek(writer.out, counts_at, SEEK_SET), 0);
    unit_put(&writer, writer.tensors, 8);
    unit_put(&writer, writer.keys, 8);
    assert_int_equal(fclose(writer.out), 0);

    snug_model *model;
    snug_error error;
    const snug_status status = snug_model_open(path, NULL, &model, &error);
    (void)unlink(path);
    if (status != SNUG_OK) {
        fail_msg("%s", error.message);
    }
    return model;
}

#endif
