/* A group's values lie on a line, scale × code + offset. The search tries several roundings, fits a
 * line to each by weighted least squares and keeps the best. That line must then be stored as small
 * multiples of the block's scales, so the nearest few are tried too. Four groups are searched at
 * once, one in each lane of a vector. */
#include "quant/quantize_k.h"

#include <math.h>

#define LANES 4
#define MAX_BUNDLES 4
#define MAX_GROUP 32

typedef float floats __attribute__((vector_size(4 * LANES)));
typedef int32_t masks __attribute__((vector_size(4 * LANES)));

/* What tells the types apart. Without offsets, codes and multiples are signed. */
typedef struct k_shape {
    size_t group;
    float lowest_code, highest_code;
    float lowest_multiple, highest_multiple;
    bool has_offsets;
} k_shape;

/* Four groups. */
typedef struct bundle {
    floats values[MAX_GROUP], weights[MAX_GROUP];
    floats least, most;
    floats weight_sum, value_sum; /* Σw and Σwx */
} bundle;

typedef struct line {
    floats scale, offset;
} line;

/* Σwq, Σwq² and Σwqx over the codes q of one rounding. */
typedef struct code_sums {
    floats codes, squares, products;
} code_sums;

typedef struct candidate {
    line choice;
    floats error;
} candidate;

/* A block before its bits are packed. Codes count up from the lowest. */
typedef struct k_block {
    uint16_t scale, min_scale;
    int8_t scales[16], mins[16];
    uint8_t codes[SUPER_BLOCK_VALUES];
} k_block;

static inline floats splat(float number) {
    return (floats){number, number, number, number};
}

static inline floats choose(masks condition, floats if_true, floats if_false) {
    return (floats)(((masks)if_true & condition) | ((masks)if_false & ~condition));
}

/* Both give `b` for a NaN. Written lane by lane, each becomes one instruction. */
static inline floats lesser(floats a, floats b) {
    for (int i = 0; i < LANES; i++) {
        a[i] = a[i] < b[i] ? a[i] : b[i];
    }
    return a;
}

static inline floats greater(floats a, floats b) {
    for (int i = 0; i < LANES; i++) {
        a[i] = a[i] > b[i] ? a[i] : b[i];
    }
    return a;
}

static inline floats nearest_within(floats numbers, float lowest, float highest) {
    const float units_in_last_place = 0x1.8p23F;
    return lesser(greater(numbers, splat(lowest)), splat(highest)) + units_in_last_place -
           units_in_last_place;
}

static inline floats divide_or_zero(floats dividend, floats divisor) {
    return choose(divisor != 0, dividend / divisor, splat(0));
}

/* Large values weigh more, since models suffer more from errors in them. */
static void bundle_load(bundle *groups, const k_shape *shape, const float *values, float factor) {
    floats squares = {0};
    groups->least = groups->most = groups->weight_sum = groups->value_sum = splat(0);
    for (size_t i = 0; i < shape->group; i++) {
        const float *first = values + i;
        const floats value = (floats){first[0], first[shape->group], first[2 * shape->group],
                                      first[3 * shape->group]} *
                             factor;
        groups->values[i] = value;
        groups->least = lesser(value, groups->least);
        groups->most = greater(value, groups->most);
        squares += value * value;
    }
    floats typical;
    for (int lane = 0; lane < LANES; lane++) {
        typical[lane] = sqrtf(squares[lane] / (float)shape->group);
    }
    for (size_t i = 0; i < shape->group; i++) {
        groups->weights[i] = typical + greater(groups->values[i], -groups->values[i]);
        groups->weight_sum += groups->weights[i];
        groups->value_sum += groups->weights[i] * groups->values[i];
    }
}

static inline floats code_for(const k_shape *shape, floats value, floats offset, floats inverse) {
    return nearest_within((value - offset) * inverse, shape->lowest_code, shape->highest_code);
}

static code_sums round_to_line(const bundle *groups, const k_shape *shape, line target) {
    const floats inverse = divide_or_zero(splat(1), target.scale);
    code_sums sums = {0};
    for (size_t i = 0; i < shape->group; i++) {
        const floats code = code_for(shape, groups->values[i], target.offset, inverse);
        const floats weighted = groups->weights[i] * code;
        sums.codes += weighted;
        sums.squares += weighted * code;
        sums.products += weighted * groups->values[i];
    }
    return sums;
}

/* The weighted squared error, less Σwx², which is the same for every line. */
static floats line_error(const bundle *groups, code_sums sums, line fit) {
    return fit.scale * (fit.scale * sums.squares + 2 * (fit.offset * sums.codes - sums.products)) +
           fit.offset * (fit.offset * groups->weight_sum - 2 * groups->value_sum);
}

/* Offsets cannot be positive, so where the best one is, the line goes through the origin. */
static line fit_line(const bundle *groups, const k_shape *shape, code_sums sums) {
    const line through_origin = {divide_or_zero(sums.products, sums.squares), splat(0)};
    if (!shape->has_offsets) {
        return through_origin;
    }
    const floats whole = groups->weight_sum * sums.squares;
    const floats spread = whole - sums.codes * sums.codes;
    const floats slope =
        (groups->weight_sum * sums.products - sums.codes * groups->value_sum) / spread;
    const floats scale = choose(spread > whole * 1e-4F, greater(slope, splat(0)), splat(0));
    const floats offset =
        divide_or_zero(groups->value_sum - scale * sums.codes, groups->weight_sum);
    return (line){choose(offset < 0, scale, greater(through_origin.scale, splat(0))),
                  lesser(offset, splat(0))};
}

static void keep_better(candidate *best, line choice, floats error) {
    const masks better = error < best->error;
    best->choice.scale = choose(better, choice.scale, best->choice.scale);
    best->choice.offset = choose(better, choice.offset, best->choice.offset);
    best->error = lesser(error, best->error);
}

static void try_rounding(const bundle *groups, const k_shape *shape, line target, candidate *best) {
    const code_sums sums = round_to_line(groups, shape, target);
    const line fit = fit_line(groups, shape, sums);
    keep_better(best, fit, line_error(groups, sums, fit));
}

/* Each try stretches the group's range over a little more or less than all the codes. */
static line search_line(const bundle *groups, const k_shape *shape) {
    candidate best = {.error = splat(INFINITY)};
    const floats extreme = choose(groups->most > -groups->least, groups->most, groups->least);
    for (int step = -5; step <= 5; step++) {
        if (shape->has_offsets) {
            const floats scale =
                (groups->most - groups->least) / (shape->highest_code + 0.2F * (float)step);
            const floats centred = (groups->most + groups->least - scale * shape->highest_code) / 2;
            try_rounding(groups, shape, (line){scale, centred}, &best);
            if (step % 2 != 0) {
                try_rounding(groups, shape, (line){scale, groups->least}, &best);
            }
        } else {
            const floats scale = extreme / (shape->lowest_code + 0.5F + 0.25F * (float)step);
            try_rounding(groups, shape, (line){scale, splat(0)}, &best);
        }
    }
    try_rounding(groups, shape, best.choice, &best);
    return best.choice;
}

/* The multiples of `unit` that do best, among those next to the ideal line's. */
static line search_multiples(const bundle *groups, const k_shape *shape, line ideal, line unit) {
    candidate best = {.error = splat(INFINITY)};
    const floats scale = divide_or_zero(ideal.scale, unit.scale);
    const floats offset = divide_or_zero(ideal.offset, unit.offset);
    const int offset_reach = shape->has_offsets ? 1 : 0;
    for (int scale_step = -1; scale_step <= 1; scale_step++) {
        for (int offset_step = -offset_reach; offset_step <= offset_reach; offset_step++) {
            const line multiples = {
                nearest_within(scale + (float)scale_step, shape->lowest_multiple,
                               shape->highest_multiple),
                nearest_within(offset + (float)offset_step, 0, shape->highest_multiple)};
            const line stored = {multiples.scale * unit.scale, multiples.offset * unit.offset};
            keep_better(&best, multiples,
                        line_error(groups, round_to_line(groups, shape, stored), stored));
        }
    }
    return best.choice;
}

/* Rounds away from zero: scales are often subnormal as f16, and one that is a percent too small
 * would put the largest multiple out of reach. */
static uint16_t f16_covering(float number) {
    const uint16_t half = f16_from_float(number);
    return (uint16_t)(half + (fabsf(f16_to_float(half)) < fabsf(number)));
}

static void choose_block_scales(const k_shape *shape, const line *lines, size_t bundles,
                                float magnitude, k_block *out) {
    float scale = 0;
    float offset = 0;
    for (size_t i = 0; i < bundles * LANES; i++) {
        const float own = lines[i / LANES].scale[i % LANES];
        scale = fabsf(own) > fabsf(scale) ? own : scale;
        offset = fmaxf(offset, -lines[i / LANES].offset[i % LANES]);
    }
    const float farthest = shape->has_offsets ? shape->highest_multiple : shape->lowest_multiple;
    out->scale = f16_covering(scale * magnitude / farthest);
    out->min_scale = f16_covering(offset * magnitude / shape->highest_multiple);
}

static void write_bundle(const bundle *groups, const k_shape *shape, line multiples, line unit,
                         size_t first_group, k_block *out) {
    const floats inverse = divide_or_zero(splat(1), multiples.scale * unit.scale);
    const floats offset = multiples.offset * unit.offset;
    for (size_t lane = 0; lane < LANES; lane++) {
        out->scales[first_group + lane] = (int8_t)multiples.scale[lane];
        out->mins[first_group + lane] = (int8_t)multiples.offset[lane];
    }
    for (size_t i = 0; i < shape->group; i++) {
        const floats code =
            code_for(shape, groups->values[i], offset, inverse) - shape->lowest_code;
        const masks whole = __builtin_convertvector(code, masks);
        for (size_t lane = 0; lane < LANES; lane++) {
            out->codes[(first_group + lane) * shape->group + i] = (uint8_t)whole[lane];
        }
    }
}

static bool search_block(const float *values, const k_shape *shape, k_block *out) {
    const float largest = largest_magnitude(values, SUPER_BLOCK_VALUES);
    if (!isfinite(largest)) {
        return false;
    }
    /* The search sees values of about 1, so that its sums neither overflow nor vanish. */
    const float magnitude = fmaxf(largest, 0x1p-40F);
    const size_t bundles = SUPER_BLOCK_VALUES / (LANES * shape->group);
    bundle groups[MAX_BUNDLES];
    line lines[MAX_BUNDLES];
    for (size_t i = 0; i < bundles; i++) {
        bundle_load(&groups[i], shape, values + i * LANES * shape->group, 1 / magnitude);
        lines[i] = search_line(&groups[i], shape);
    }
    choose_block_scales(shape, lines, bundles, magnitude, out);
    const line unit = {splat(f16_to_float(out->scale) / magnitude),
                       splat(-f16_to_float(out->min_scale) / magnitude)};
    if (!isfinite(unit.scale[0]) || !isfinite(unit.offset[0])) {
        return false;
    }
    for (size_t i = 0; i < bundles; i++) {
        const line multiples = search_multiples(&groups[i], shape, lines[i], unit);
        write_bundle(&groups[i], shape, multiples, unit, i * LANES, out);
    }
    return true;
}

/* Puts bits [position, position + width) of a run of 32 codes into a field of 32 bytes. */
static inline void put_field(const uint8_t *restrict codes, unsigned position, unsigned width,
                             size_t shift, uint8_t *restrict bytes) {
    for (size_t i = 0; i < 32; i++) {
        bytes[i] |= (uint8_t)((codes[i] >> position & ((1U << width) - 1)) << shift);
    }
}

/* Q4_K, or with `high` Q5_K, whose first three fields are the same. The block starts zeroed. */
static bool quantize_nibble_runs(const float *values, block_q4_k *head, uint8_t *nibbles,
                                 uint8_t *high) {
    const k_shape shape = {32, 0, high ? 31 : 15, 0, 63, true};
    k_block found;
    if (!search_block(values, &shape, &found)) {
        return false;
    }
    store_u16(head->scale, found.scale);
    store_u16(head->min_scale, found.min_scale);
    for (size_t i = 0; i < 4; i++) {
        head->groups[i] = (uint8_t)(found.scales[i] | found.scales[i + 4] >> 4 << 6);
        head->groups[i + 4] = (uint8_t)(found.mins[i] | found.mins[i + 4] >> 4 << 6);
        head->groups[i + 8] = (uint8_t)((found.scales[i + 4] & 15) | found.mins[i + 4] << 4);
    }
    for (size_t run = 0; run < 8; run++) {
        put_field(found.codes + 32 * run, 0, 4, run % 2 * 4, nibbles + run / 2 * 32);
        if (high) {
            put_field(found.codes + 32 * run, 4, 1, run, high);
        }
    }
    return true;
}

bool quantize_q4_k(const float *values, void *block) {
    block_q4_k *out = memset(block, 0, sizeof *out);
    return quantize_nibble_runs(values, out, out->codes, NULL);
}

bool quantize_q5_k(const float *values, void *block) {
    block_q5_k *out = memset(block, 0, sizeof *out);
    return quantize_nibble_runs(values, block, out->codes, out->high);
}

bool quantize_q6_k(const float *values, void *block) {
    static const k_shape shape = {16, -32, 31, -128, 127, false};
    block_q6_k *out = memset(block, 0, sizeof *out);
    k_block found;
    if (!search_block(values, &shape, &found)) {
        return false;
    }
    store_u16(out->scale, found.scale);
    memcpy(out->groups, found.scales, sizeof out->groups);
    for (size_t run = 0; run < 8; run++) {
        const uint8_t *codes = found.codes + 32 * run;
        put_field(codes, 0, 4, run % 4 / 2 * 4, out->codes + run / 4 * 64 + run % 2 * 32);
        put_field(codes, 4, 2, run % 4 * 2, out->high + run / 4 * 32);
    }
    return true;
}
