/* The int8 panel's product on AMX, which kernels/gemm_int8.h includes. A packed slice already has
 * the layout of AMX's second operand. The tiles only compute the parts' integer dot products, and
 * those are scaled as on every other path, so the bits are the same. */
#ifndef SNUG_BACKEND_CPU_X86_TILES_H
#define SNUG_BACKEND_CPU_X86_TILES_H

#define TILE_TOKENS 16

typedef struct TileConfig {
    uint8_t palette, first_row, reserved[14];
    uint16_t row_bytes[16];
    uint8_t rows[16];
} TileConfig;

/* Tiles 0 to 3 are dot products, tile 4 holds activations, and tiles 5 and 6 hold weights. */
INLINE void tiles_configure(uint32_t columns) {
    _Alignas(CACHE_LINE) TileConfig config = {.palette = 1};
    for (uint32_t tile = 0; tile < 7; tile++) {
        config.row_bytes[tile] = (uint16_t)(tile == 4 ? columns : sizeof(vi));
        config.rows[tile] = (uint8_t)(tile <= 4 ? TILE_TOKENS : columns / 4);
    }
    /* GCC's intrinsics do not tell the compiler which memory they read. */
    __asm__ volatile("" : : "r"(&config) : "memory");
    _tile_loadconfig(&config);
}

typedef vi PartDots[PANEL_VECTORS][TILE_TOKENS];

#define TILE_STEP(v, weights)                                                                      \
    _tile_loadd(weights, panel + (uint64_t)(v)*PACKED_VECTORS(form) + column / 4, sizeof(vf));     \
    _tile_dpbsud(v, 4, weights)

INLINE void tiles_part(InputForm form, const vf *panel, const uint8_t *input, uint64_t part,
                       uint32_t step, PartDots dots) {
    _tile_zero(0);
    _tile_zero(1);
    _tile_zero(2);
    _tile_zero(3);
    for (uint64_t column = part * form.part; column < (part + 1) * form.part; column += step) {
        _tile_loadd(4, input + column, input_bytes(form));
        TILE_STEP(0, 5);
        TILE_STEP(1, 6);
        TILE_STEP(2, 5);
        TILE_STEP(3, 6);
    }
    _tile_stored(0, dots[0], sizeof(vi));
    _tile_stored(1, dots[1], sizeof(vi));
    _tile_stored(2, dots[2], sizeof(vi));
    _tile_stored(3, dots[3], sizeof(vi));
}

/* Scales one part of the 16 tokens, and adds it to `running`, which is laid out as the sums are. */
INLINE void tiles_add_part(InputForm form, const vf *panel, const uint8_t *input, uint64_t part,
                           PartDots dots, vf *running) {
    PartFactors factors[PANEL_VECTORS];
    UNROLLED for (uint64_t v = 0; v < PANEL_VECTORS; v++) {
        factors[v] = packed_factors(form, panel + v * PACKED_VECTORS(form), part);
    }
    for (uint64_t t = 0; t < TILE_TOKENS; t++, input += input_bytes(form)) {
        UNROLLED for (uint64_t v = 0; v < PANEL_VECTORS; v++, running++) {
            const vi dot = dots[v][t] + dot_begin(form, input, part);
            *running = add_part(form, *running, dot, factors[v], input, part);
        }
    }
}

/* Computes as many whole tiles of 16 tokens as fit, and returns the number of tokens done. The tile
 * unit works one part ahead of the vector units. */
INLINE uint64_t tiles_multiply(InputForm form, const vf *panel, uint32_t columns,
                               const uint8_t *input, uint32_t tokens, float *out) {
    const uint32_t step = (uint32_t)size_min(form.part, 64);
    const uint64_t parts = columns / form.part;
    if (tokens < TILE_TOKENS) {
        return 0;
    }
    tiles_configure(step);
    for (uint64_t token = 0; tokens - token >= TILE_TOKENS; token += TILE_TOKENS) {
        vf *sums = (vf *)(out + token * PANEL_ROWS);
        vf partials[TILE_TOKENS * PANEL_VECTORS] = {0};
        PartDots dots[2];
        for (uint64_t part = 0; part <= parts; part++) {
            if (part < parts) {
                tiles_part(form, panel, input, part, step, dots[part % 2]);
            }
            if (part > 0) {
                tiles_add_part(form, panel, input, part - 1, dots[(part - 1) % 2],
                               has_partial_sums(form) ? partials : sums);
            }
        }
        for (uint64_t i = 0; has_partial_sums(form) && i < COUNT_OF(partials); i++) {
            const vf *packed = panel + i % PANEL_VECTORS * PACKED_VECTORS(form);
            const uint8_t *own = input + i / PANEL_VECTORS * input_bytes(form);
            sums[i] = add_partial_sum(form, sums[i], partials[i],
                                      dot_mins(form, (const vu *)packed + PACKED_MINS(form), own),
                                      packed_min_scale(form, packed), own);
        }
        input += TILE_TOKENS * input_bytes(form);
    }
    _tile_release();
    return size_round_down(tokens, TILE_TOKENS);
}

/* Defines a form's product in tiles, which leaves the last few tokens to its usual one. */
#define TILES_FORM(name)                                                                           \
    static void name##_multiply_tiles(const void *panel, uint32_t columns, const void *slices,     \
                                      uint32_t tokens, float *sums) {                              \
        const uint64_t done = tiles_multiply(name, panel, columns, slices, tokens, sums);          \
        name##_multiply(panel, columns, (const uint8_t *)slices + done * name##_BYTES,             \
                        tokens - (uint32_t)done, sums + done * PANEL_ROWS);                        \
    }
#define TILES_PRODUCT(form) form##_multiply_tiles

#endif
