/* Quantisers from f32 to the stored types that Snug can write. */
#include "quant/types.h"

#include "quant/blocks.h"

#include <math.h>

/* Returns the largest absolute value. It compares bit patterns, so a NaN counts as largest. */
static inline float largest_magnitude(const float *values, size_t count) {
    int32_t largest = 0;
    for (size_t i = 0; i < count; i++) {
        const int32_t magnitude = (int32_t)(float_to_bits(values[i]) & 0x7FFFFFFF);
        largest = magnitude > largest ? magnitude : largest;
    }
    return float_from_bits((uint32_t)largest);
}

/* Values of this magnitude or more round to infinity in f16. */
#define F16_LIMIT 65520.0F

/* Stores `scale` as f16 and sets `*inverse` to 1 / scale, or to 0 if that is not finite. Returns
 * false if the stored scale is not finite. */
static bool store_scale(float scale, uint8_t field[2], float *inverse) {
    store_f16(field, scale);
    *inverse = isfinite(1 / scale) ? 1 / scale : 0;
    return isfinite(load_f16(field));
}

static bool quantize_q8_0(const float *restrict values, void *restrict block) {
    block_q8_0 *out = block;
    float inverse;
    if (!store_scale(largest_magnitude(values, BLOCK_VALUES) / 127, out->scale, &inverse)) {
        return false;
    }
    for (size_t i = 0; i < BLOCK_VALUES; i++) {
        /* Adding the float just below a half rounds halves, and only them, away from zero. */
        const float scaled = values[i] * inverse;
        out->codes[i] = (int8_t)(int32_t)(scaled + copysignf(0x1.fffffep-2F, scaled));
    }
    return true;
}

/* Quantises a block with zero point `middle`. The first value of largest magnitude gets code 0. */
static bool quantize_symmetric(const float *restrict values, int32_t middle, uint8_t scale[2],
                               uint8_t *restrict codes, uint8_t *restrict nibbles) {
    const uint32_t largest = float_to_bits(largest_magnitude(values, BLOCK_VALUES));
    size_t extreme = 0;
    while ((float_to_bits(values[extreme]) & 0x7FFFFFFF) != largest) {
        extreme++;
    }
    float inverse;
    if (!store_scale(values[extreme] / (float)-middle, scale, &inverse)) {
        return false;
    }
    for (size_t i = 0; i < BLOCK_VALUES; i++) {
        const int32_t code = (int32_t)(values[i] * inverse + ((float)middle + 0.5F));
        codes[i] = (uint8_t)(code < 2 * middle ? code : 2 * middle - 1);
    }
    for (size_t i = 0; i < 16; i++) {
        nibbles[i] = (uint8_t)((codes[i] & 15) | codes[i + 16] << 4);
    }
    return true;
}

static bool quantize_q4_0(const float *values, void *block) {
    block_q4_0 *out = block;
    uint8_t codes[BLOCK_VALUES];
    return quantize_symmetric(values, 8, out->scale, codes, out->codes);
}

static bool quantize_q5_0(const float *values, void *block) {
    block_q5_0 *out = block;
    uint8_t codes[BLOCK_VALUES];
    if (!quantize_symmetric(values, 16, out->scale, codes, out->codes)) {
        return false;
    }
    uint32_t high = 0;
    for (size_t i = 0; i < BLOCK_VALUES; i++) {
        high |= (uint32_t)(codes[i] >> 4) << i;
    }
    store_u32(out->high, high);
    return true;
}

/* ---- K-quants ----
 *
 * A group's values are approximated by a line, scale × code + offset. The search tries several
 * roundings, fits a line to each by weighted least squares and keeps the best, which is stored as
 * small multiples of the block's scales. Four groups are searched at once, one in each SIMD lane.
 *
 * The tries, the weights and the order of every sum follow llama-quantize's method without an
 * importance matrix, so both store the same values. Any other search, even one with a smaller
 * error, moves a small model's perplexity by a percent either way. */

#define LANES 4
#define MAX_GROUP 32
#define MAX_GROUPS 16
#define STRETCH_STEP 0.1F
/* In Q6_K, a group whose values are all smaller in magnitude than this gets a scale of 0. */
#define NEGLIGIBLE 1e-15F

typedef float Floats __attribute__((vector_size(4 * LANES)));
typedef int32_t Masks __attribute__((vector_size(4 * LANES)));

/* A type's search parameters. The first try maps a group's range onto `highest_code` +
 * `first_stretch` codes, and each later try onto STRETCH_STEP more. Q6_K stretches both ways. */
typedef struct KSearch {
    size_t group;
    float lowest_code, highest_code;
    float first_stretch;
    int tries;
} KSearch;

/* A batch holds four groups of values, one in each lane. */
typedef struct GroupBatch {
    Floats values[MAX_GROUP], weights[MAX_GROUP];
    Floats codes[MAX_GROUP]; /* set by round_from */
} GroupBatch;

typedef struct Line {
    Floats scale, offset;
} Line;

/* A K-quant block before its bits are packed. Each code is stored less KSearch.lowest_code. */
typedef struct KBlock {
    uint16_t scale, min_scale;
    int8_t scales[MAX_GROUPS], mins[MAX_GROUPS];
    uint8_t codes[SUPER_BLOCK_VALUES];
} KBlock;

static inline Floats splat(float number) {
    return (Floats){number, number, number, number};
}

static inline Floats floats_select(Masks condition, Floats if_true, Floats if_false) {
    return (Floats)(((Masks)if_true & condition) | ((Masks)if_false & ~condition));
}

/* floats_min and floats_max return `b` for a NaN. Each loop compiles to one instruction. */
static inline Floats floats_min(Floats a, Floats b) {
    for (int i = 0; i < LANES; i++) {
        a[i] = a[i] < b[i] ? a[i] : b[i];
    }
    return a;
}

static inline Floats floats_max(Floats a, Floats b) {
    for (int i = 0; i < LANES; i++) {
        a[i] = a[i] > b[i] ? a[i] : b[i];
    }
    return a;
}

static inline Floats floats_abs(Floats numbers) {
    return floats_max(numbers, -numbers);
}

static inline Floats round_clamped(Floats numbers, float lowest, float highest) {
    const float units_in_last_place = 0x1.8p23F;
    return floats_min(floats_max(numbers, splat(lowest)), splat(highest)) + units_in_last_place -
           units_in_last_place;
}

static inline Floats divide_or_zero(Floats dividend, Floats divisor) {
    return floats_select(divisor != 0, dividend / divisor, splat(0));
}

static void batch_load(GroupBatch *groups, size_t group, const float *values) {
    for (size_t i = 0; i < group; i++) {
        const float *first = values + i;
        groups->values[i] = (Floats){first[0], first[group], first[2 * group], first[3 * group]};
    }
}

/* ---- Lines with an offset: Q4_K and Q5_K ---- */

/* The sums Σw, Σwx, Σwq, Σwq² and Σwqx, over values x, their weights w and their codes q. */
typedef struct Sums {
    Floats weights, values;
    Floats codes, squares, products;
} Sums;

/* Large values weigh more, since models suffer more from errors in them. */
static Sums weigh_values(GroupBatch *groups, size_t group) {
    Floats squares = {0};
    for (size_t i = 0; i < group; i++) {
        squares += groups->values[i] * groups->values[i];
    }
    Floats rms;
    for (int lane = 0; lane < LANES; lane++) {
        rms[lane] = sqrtf(squares[lane] / (float)group);
    }
    Sums total = {0};
    for (size_t i = 0; i < group; i++) {
        groups->weights[i] = rms + floats_abs(groups->values[i]);
        total.weights += groups->weights[i];
        total.values += groups->weights[i] * groups->values[i];
    }
    return total;
}

static Sums round_from(GroupBatch *groups, const KSearch *search, Floats offset, Floats inverse,
                       Sums total) {
    for (size_t i = 0; i < search->group; i++) {
        const Floats value = groups->values[i];
        const Floats code = round_clamped((value - offset) * inverse, 0, search->highest_code);
        const Floats weighted = groups->weights[i] * code;
        groups->codes[i] = code;
        total.codes += weighted;
        total.squares += weighted * code;
        total.products += weighted * value;
    }
    return total;
}

static Floats line_error(const GroupBatch *groups, size_t group, Line fit) {
    Floats error = {0};
    for (size_t i = 0; i < group; i++) {
        const Floats residual = fit.scale * groups->codes[i] + fit.offset - groups->values[i];
        error += groups->weights[i] * (residual * residual);
    }
    return error;
}

/* Solves the least-squares fit. The format has no positive offsets, so such a line is refitted
 * through the origin. If all codes are equal the result is NaN, which loses every comparison. */
static Line fit_line(Sums sums) {
    const Floats spread = sums.weights * sums.squares - sums.codes * sums.codes;
    const Floats divisor = floats_select(spread > 0, spread, splat(NAN));
    const Floats scale = (sums.weights * sums.products - sums.values * sums.codes) / divisor;
    const Floats offset = (sums.squares * sums.values - sums.codes * sums.products) / divisor;
    return (Line){floats_select(offset > 0, sums.products / sums.squares, scale),
                  floats_select(offset > 0, splat(0), offset)};
}

static Line search_line(GroupBatch *groups, const KSearch *search) {
    Floats minimum = splat(0), maximum = groups->values[0];
    for (size_t i = 0; i < search->group; i++) {
        minimum = floats_min(groups->values[i], minimum);
        maximum = floats_max(groups->values[i], maximum);
    }
    const Sums total = weigh_values(groups, search->group);
    const Floats inverse = search->highest_code / (maximum - minimum);
    Line best = {1 / inverse, minimum};
    round_from(groups, search, minimum, inverse, total);
    Floats best_error = line_error(groups, search->group, best);
    for (int i = 0; i < search->tries; i++) {
        const float span = search->first_stretch + STRETCH_STEP * (float)i + search->highest_code;
        const Line fit = fit_line(
            round_from(groups, search, best.offset, span / (maximum - best.offset), total));
        const Floats error = line_error(groups, search->group, fit);
        const Masks better = (error < best_error) & (maximum != minimum);
        best = (Line){floats_select(better, fit.scale, best.scale),
                      floats_select(better, fit.offset, best.offset)};
        best_error = floats_select(better, error, best_error);
    }
    return best;
}

/* ---- Lines through the origin: Q6_K ---- */

static Sums round_about_zero(const GroupBatch *groups, const KSearch *search, Floats inverse) {
    Sums total = {0};
    for (size_t i = 0; i < search->group; i++) {
        const Floats value = groups->values[i], weight = value * value;
        const Floats code =
            round_clamped(value * inverse, search->lowest_code, search->highest_code);
        total.squares += weight * code * code;
        total.products += weight * value * code;
    }
    return total;
}

/* Maps the value of largest magnitude near the lowest code, since the negative range is the longer.
 * The best scale maximises (Σwqx)² / Σwq², which minimises the weighted squared error. */
static Floats search_scale(const GroupBatch *groups, const KSearch *search) {
    Floats extreme = splat(0);
    for (size_t i = 0; i < search->group; i++) {
        const Floats value = groups->values[i];
        extreme = floats_select(floats_abs(value) > floats_abs(extreme), value, extreme);
    }
    const Sums plain = round_about_zero(groups, search, search->lowest_code / extreme);
    Floats best = divide_or_zero(plain.products, plain.squares);
    Floats explained = best * plain.products;
    for (int i = -search->tries / 2; i <= search->tries / 2; i++) {
        if (i == 0) {
            continue;
        }
        const float reach = search->lowest_code - STRETCH_STEP * (float)i;
        const Sums sums = round_about_zero(groups, search, reach / extreme);
        const Masks better =
            (sums.squares > 0) & (sums.products * sums.products > explained * sums.squares);
        best = floats_select(better, sums.products / sums.squares, best);
        explained = floats_select(better, best * sums.products, explained);
    }
    return floats_select(floats_abs(extreme) < NEGLIGIBLE, splat(0), best);
}

/* ---- Blocks ---- */

/* Rounds the values to codes under the block's stored scales. Returns false if those overflowed. */
static bool choose_codes(const float *values, const KSearch *search, KBlock *block) {
    const float unit = f16_to_float(block->scale), min_unit = f16_to_float(block->min_scale);
    for (size_t first = 0; first < SUPER_BLOCK_VALUES; first += LANES) {
        const size_t group = first / search->group;
        Floats run;
        memcpy(&run, values + first, sizeof run);
        const Floats steps = divide_or_zero(run + min_unit * (float)block->mins[group],
                                            splat(unit * (float)block->scales[group]));
        const Floats codes = round_clamped(steps, search->lowest_code, search->highest_code);
        for (size_t lane = 0; lane < LANES; lane++) {
            block->codes[first + lane] = (uint8_t)(codes[lane] - search->lowest_code);
        }
    }
    return isfinite(unit) && isfinite(min_unit);
}

static void choose_multiples(const float *targets, size_t count, float inverse, float lowest,
                             float highest, int8_t *multiples) {
    for (size_t i = 0; i < count; i++) {
        multiples[i] = (int8_t)round_clamped(splat(inverse * targets[i]), lowest, highest)[0];
    }
}

/* Quantises eight group scales or minimums to 6 bits, and returns their common unit as f16. */
static uint16_t quantize_scales(const float *amounts, int8_t *multiples) {
    float maximum = 0;
    for (size_t i = 0; i < 8; i++) {
        maximum = fmaxf(maximum, amounts[i]);
    }
    choose_multiples(amounts, 8, maximum > 0 ? 63 / maximum : 0, 0, 63, multiples);
    return f16_from_float(maximum / 63);
}

/* Refuses magnitudes from 2^29 on: no f16 scale fits them, and the search's sums could overflow. */
static bool is_searchable(const float *values) {
    return largest_magnitude(values, SUPER_BLOCK_VALUES) < 0x1p29F;
}

static bool search_with_offsets(const float *values, const KSearch *search, KBlock *out) {
    float scales[8], mins[8];
    for (size_t first = 0; first < 8; first += LANES) {
        GroupBatch groups;
        batch_load(&groups, search->group, values + first * search->group);
        const Line result = search_line(&groups, search);
        for (size_t lane = 0; lane < LANES; lane++) {
            scales[first + lane] = result.scale[lane];
            mins[first + lane] = -result.offset[lane];
        }
    }
    out->scale = quantize_scales(scales, out->scales);
    out->min_scale = quantize_scales(mins, out->mins);
    return is_searchable(values) && choose_codes(values, search, out);
}

static bool search_without_offsets(const float *values, const KSearch *search, KBlock *out) {
    float scales[MAX_GROUPS], extreme = 0;
    for (size_t first = 0; first < MAX_GROUPS; first += LANES) {
        GroupBatch groups;
        batch_load(&groups, search->group, values + first * search->group);
        const Floats result = search_scale(&groups, search);
        for (size_t lane = 0; lane < LANES; lane++) {
            scales[first + lane] = result[lane];
            extreme = fabsf(result[lane]) > fabsf(extreme) ? result[lane] : extreme;
        }
    }
    *out = (KBlock){0};
    if (fabsf(extreme) >= NEGLIGIBLE) {
        const float inverse = INT8_MIN / extreme;
        out->scale = f16_from_float(1 / inverse);
        choose_multiples(scales, MAX_GROUPS, inverse, INT8_MIN, INT8_MAX, out->scales);
    }
    return is_searchable(values) && choose_codes(values, search, out);
}

/* ORs bits [position, position + width) of each of 32 codes into its byte, at bit `shift`. */
static inline void put_field(const uint8_t *restrict codes, unsigned position, unsigned width,
                             size_t shift, uint8_t *restrict bytes) {
    for (size_t i = 0; i < 32; i++) {
        bytes[i] |= (uint8_t)((codes[i] >> position & ((1U << width) - 1)) << shift);
    }
}

/* Fills a zeroed Q4_K block, or a Q5_K one if `high` is set. Both start with the same fields. */
static bool quantize_nibble_runs(const float *values, block_q4_k *head, uint8_t *nibbles,
                                 uint8_t *high) {
    static const KSearch four_bits = {32, 0, 15, -1, 21}, five_bits = {32, 0, 31, -0.5F, 16};
    KBlock result;
    if (!search_with_offsets(values, high ? &five_bits : &four_bits, &result)) {
        return false;
    }
    store_u16(head->scale, result.scale);
    store_u16(head->min_scale, result.min_scale);
    q4_k_pack_groups(result.scales, result.mins, head->groups);
    for (size_t run = 0; run < 8; run++) {
        put_field(result.codes + 32 * run, 0, 4, run % 2 * 4, nibbles + run / 2 * 32);
        if (high) {
            put_field(result.codes + 32 * run, 4, 1, run, high);
        }
    }
    return true;
}

static bool quantize_q4_k(const float *values, void *block) {
    block_q4_k *out = memset(block, 0, sizeof *out);
    return quantize_nibble_runs(values, out, out->codes, NULL);
}

static bool quantize_q5_k(const float *values, void *block) {
    block_q5_k *out = memset(block, 0, sizeof *out);
    return quantize_nibble_runs(values, block, out->codes, out->high);
}

static bool quantize_q6_k(const float *values, void *block) {
    static const KSearch search = {
        .group = 16, .lowest_code = -32, .highest_code = 31, .tries = 19};
    block_q6_k *out = memset(block, 0, sizeof *out);
    KBlock result;
    if (!search_without_offsets(values, &search, &result)) {
        return false;
    }
    store_u16(out->scale, result.scale);
    memcpy(out->groups, result.scales, sizeof out->groups);
    for (size_t run = 0; run < 8; run++) {
        const uint8_t *codes = result.codes + 32 * run;
        put_field(codes, 0, 4, run % 4 / 2 * 4, out->codes + run / 4 * 64 + run % 2 * 32);
        put_field(codes, 4, 2, run % 4 * 2, out->high + run / 4 * 32);
    }
    return true;
}

/* ---- Rows ---- */

static inline void narrow_row(uint16_t (*narrow)(float), const float *restrict values, size_t count,
                              uint8_t *restrict out) {
    size_t done = 0;
    for (; done + 16 <= count; done += 16) {
        for (size_t i = 0; i < 16; i++) {
            store_u16(out + 2 * (done + i), narrow(values[done + i]));
        }
    }
    for (; done < count; done++) {
        store_u16(out + 2 * done, narrow(values[done]));
    }
}

static bool quantize_blocks(const RowFormat *format, const float *values, uint8_t *out) {
    static bool (*const quantizers[TYPE_COUNT])(const float *values, void *block) = {
        [TYPE_Q8_0] = quantize_q8_0, [TYPE_Q4_0] = quantize_q4_0, [TYPE_Q5_0] = quantize_q5_0,
        [TYPE_Q4_K] = quantize_q4_k, [TYPE_Q5_K] = quantize_q5_k, [TYPE_Q6_K] = quantize_q6_k};
    const TypeTraits *traits = type_find(format->type);
    for (size_t at = 0; at < format->columns; at += traits->block_values) {
        if (!quantizers[format->type](values + at, out)) {
            return false;
        }
        out += traits->block_bytes;
    }
    return true;
}

bool row_quantize(const RowFormat *format, const float *values, void *row) {
    switch (format->type) {
    case TYPE_F32:
        memcpy(row, values, format->bytes);
        return true;
    case TYPE_F16:
        narrow_row(f16_from_float, values, format->columns, row);
        return true;
    case TYPE_BF16:
        narrow_row(bf16_from_float, values, format->columns, row);
        return true;
    default:
        return quantize_blocks(format, values, row);
    }
}

bool fits_f16(const float *values, uint32_t count) {
    return largest_magnitude(values, count) < F16_LIMIT;
}
