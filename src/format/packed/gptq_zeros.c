#include "format/packed/gptq_zeros.h"

#include "base/affix.h"
#include "base/size.h"
#include "format/layout.h"
#include "format/packed/packed.h"
#include "format/packed/packed_settings.h"
#include "quant/grouped.h"

#include <stdio.h>
#include <string.h>

#define SAMPLE_BYTES 16384
/* A layer's modules and more, since `dynamic` can make some of them asymmetric. */
#define MOST_SAMPLED_TENSORS 12

/* The outputs of the module that `zeros` belongs to, or 0 if its scales do not say. */
static uint64_t count_outputs(const Checkpoint *checkpoint, const Tensor *zeros) {
    char module[1024];
    (void)snprintf(module, sizeof module, "%.*s", (int)(strlen(zeros->name) - strlen(".qzeros")),
                   zeros->name);
    const Tensor *scales = checkpoint_find_part(checkpoint, module, ".scales");
    return scales && scales->rank == 2 && scales->shape[1] <= UINT32_MAX ? scales->shape[1] : 0;
}

/* Sets `*decided` if the start of the tensor holds only a symmetric grid's zero, in either form. */
static snug_status sample_zeros(const Checkpoint *checkpoint, const Tensor *zeros, bool *decided,
                                bool *gptq_v2, snug_error *error) {
    const uint64_t outputs = count_outputs(checkpoint, zeros);
    const uint32_t bits = packed_bits(outputs, zeros->shape[1]);
    if (outputs == 0 || bits == 0) {
        return SNUG_OK; /* binding will say what is wrong */
    }
    uint8_t sample[SAMPLE_BYTES];
    const uint64_t bytes = size_min(zeros->bytes, sizeof sample);
    TRY(file_read(checkpoint->files[zeros->file], zeros->offset, sample, bytes, error));
    const uint32_t first = bit_field_at(sample, 0, bits), middle = 1U << (bits - 1);
    for (uint64_t line = 0; line < bytes; line += zeros->shape[1] * sizeof(int32_t)) {
        const uint64_t fields = size_min(outputs, (bytes - line) * 8 / bits);
        for (uint64_t i = 0; i < fields; i++) {
            if (bit_field_at(sample + line, i, bits) != first) {
                return SNUG_OK;
            }
        }
    }
    *decided = first == middle || first == middle - 1;
    *gptq_v2 = *decided ? first == middle : *gptq_v2;
    return SNUG_OK;
}

snug_status gptq_zeros_detect(const Checkpoint *checkpoint, bool *gptq_v2, snug_error *error) {
    bool decided =
        packing_is_awq(checkpoint->packing) || !value_flag(checkpoint->packing, "sym", true);
    uint32_t sampled = 0;
    for (uint32_t i = 0; i < checkpoint->tensor_count && !decided; i++) {
        const Tensor *tensor = &checkpoint->tensors[i];
        if (ends_caseless(tensor->name, ".qzeros") && tensor->type == TYPE_I32 &&
            tensor->rank == 2 && tensor->bytes > 0 && tensor_is_dense(tensor) &&
            sampled++ < MOST_SAMPLED_TENSORS) {
            TRY(sample_zeros(checkpoint, tensor, &decided, gptq_v2, error));
        }
    }
    return SNUG_OK;
}
