/* A group's values lie on a line, scale × code + offset. The search tries several roundings, fits a
 * line to each by weighted least squares and keeps the best, which is then stored as small
 * multiples of the block's scales. Four groups are searched at once, one in each lane of a vector.
 *
 * The tries, the weights and the order of every sum follow llama-quantize's method without an
 * importance matrix, so both store the same values. Any other search, even one with a smaller
 * error, moves a small model's perplexity by a percent either way. */
#include "quant/quantize_k.h"

#include <math.h>

#define LANES 4
#define MAX_GROUP 32
#define MAX_GROUPS 16
#define STRETCH_STEP 0.1F
/* Q6_K takes anything smaller for zero. */
#define NEGLIGIBLE 1e-15F

typedef float Floats __attribute__((vector_size(4 * LANES)));
typedef int32_t Masks __attribute__((vector_size(4 * LANES)));

/* What tells the types apart. Each try spreads a group over STRETCH_STEP more codes than the one
 * before: from `first_stretch` more than there are, or for Q6_K evenly about none. */
typedef struct KShape {
    size_t group;
    float lowest_code, highest_code;
    float first_stretch;
    int tries;
} KShape;

/* Four groups. */
typedef struct Bundle {
    Floats values[MAX_GROUP], weights[MAX_GROUP];
    Floats codes[MAX_GROUP]; /* of the latest rounding */
} Bundle;

typedef struct Line {
    Floats scale, offset;
} Line;

/* A block before its bits are packed. Codes count up from the lowest. */
typedef struct KBlock {
    uint16_t scale, min_scale;
    int8_t scales[MAX_GROUPS], mins[MAX_GROUPS];
    uint8_t codes[SUPER_BLOCK_VALUES];
} KBlock;

static inline Floats splat(float number) {
    return (Floats){number, number, number, number};
}

static inline Floats choose(Masks condition, Floats if_true, Floats if_false) {
    return (Floats)(((Masks)if_true & condition) | ((Masks)if_false & ~condition));
}

/* Both give `b` for a NaN. Written lane by lane, each becomes one instruction. */
static inline Floats lesser(Floats a, Floats b) {
    for (int i = 0; i < LANES; i++) {
        a[i] = a[i] < b[i] ? a[i] : b[i];
    }
    return a;
}

static inline Floats greater(Floats a, Floats b) {
    for (int i = 0; i < LANES; i++) {
        a[i] = a[i] > b[i] ? a[i] : b[i];
    }
    return a;
}

static inline Floats magnitudes(Floats numbers) {
    return greater(numbers, -numbers);
}

static inline Floats nearest_within(Floats numbers, float lowest, float highest) {
    const float units_in_last_place = 0x1.8p23F;
    return lesser(greater(numbers, splat(lowest)), splat(highest)) + units_in_last_place -
           units_in_last_place;
}

static inline Floats divide_or_zero(Floats dividend, Floats divisor) {
    return choose(divisor != 0, dividend / divisor, splat(0));
}

static void bundle_load(Bundle *groups, size_t group, const float *values) {
    for (size_t i = 0; i < group; i++) {
        const float *first = values + i;
        groups->values[i] = (Floats){first[0], first[group], first[2 * group], first[3 * group]};
    }
}

/* ---- Lines with an offset: Q4_K and Q5_K ---- */

/* Σw and Σwx, then Σwq, Σwq² and Σwqx over the codes q of one rounding. */
typedef struct Sums {
    Floats weights, values;
    Floats codes, squares, products;
} Sums;

/* Large values weigh more, since models suffer more from errors in them. */
static Sums weigh_values(Bundle *groups, size_t group) {
    Floats squares = {0};
    for (size_t i = 0; i < group; i++) {
        squares += groups->values[i] * groups->values[i];
    }
    Floats typical;
    for (int lane = 0; lane < LANES; lane++) {
        typical[lane] = sqrtf(squares[lane] / (float)group);
    }
    Sums total = {0};
    for (size_t i = 0; i < group; i++) {
        groups->weights[i] = typical + magnitudes(groups->values[i]);
        total.weights += groups->weights[i];
        total.values += groups->weights[i] * groups->values[i];
    }
    return total;
}

static Sums round_from(Bundle *groups, const KShape *shape, Floats offset, Floats inverse,
                       Sums total) {
    for (size_t i = 0; i < shape->group; i++) {
        const Floats value = groups->values[i];
        const Floats code = nearest_within((value - offset) * inverse, 0, shape->highest_code);
        const Floats weighted = groups->weights[i] * code;
        groups->codes[i] = code;
        total.codes += weighted;
        total.squares += weighted * code;
        total.products += weighted * value;
    }
    return total;
}

static Floats line_error(const Bundle *groups, size_t group, Line fit) {
    Floats error = {0};
    for (size_t i = 0; i < group; i++) {
        const Floats miss = fit.scale * groups->codes[i] + fit.offset - groups->values[i];
        error += groups->weights[i] * (miss * miss);
    }
    return error;
}

/* Offsets cannot be positive, so where the best one is, the line goes through the origin. Codes
 * that are all the same fit no line, and give NaN, which is never the better. */
static Line fit_line(Sums of) {
    const Floats spread = of.weights * of.squares - of.codes * of.codes;
    const Floats divisor = choose(spread > 0, spread, splat(NAN));
    const Floats scale = (of.weights * of.products - of.values * of.codes) / divisor;
    const Floats offset = (of.squares * of.values - of.codes * of.products) / divisor;
    return (Line){choose(offset > 0, of.products / of.squares, scale),
                  choose(offset > 0, splat(0), offset)};
}

static Line search_line(Bundle *groups, const KShape *shape) {
    Floats least = splat(0), most = groups->values[0];
    for (size_t i = 0; i < shape->group; i++) {
        least = lesser(groups->values[i], least);
        most = greater(groups->values[i], most);
    }
    const Sums total = weigh_values(groups, shape->group);
    const Floats inverse = shape->highest_code / (most - least);
    Line best = {1 / inverse, least};
    round_from(groups, shape, least, inverse, total);
    Floats best_error = line_error(groups, shape->group, best);
    for (int i = 0; i < shape->tries; i++) {
        const float span = shape->first_stretch + STRETCH_STEP * (float)i + shape->highest_code;
        const Line fit =
            fit_line(round_from(groups, shape, best.offset, span / (most - best.offset), total));
        const Floats error = line_error(groups, shape->group, fit);
        const Masks better = (error < best_error) & (most != least);
        best =
            (Line){choose(better, fit.scale, best.scale), choose(better, fit.offset, best.offset)};
        best_error = choose(better, error, best_error);
    }
    return best;
}

/* ---- Lines through the origin: Q6_K ---- */

static Sums round_about_zero(const Bundle *groups, const KShape *shape, Floats inverse) {
    Sums total = {0};
    for (size_t i = 0; i < shape->group; i++) {
        const Floats value = groups->values[i], weight = value * value;
        const Floats code =
            nearest_within(value * inverse, shape->lowest_code, shape->highest_code);
        total.squares += weight * code * code;
        total.products += weight * value * code;
    }
    return total;
}

/* The extreme value goes to the lowest code, which has the most room. The best line is the one that
 * explains the most: (Σwqx)² / Σwq². */
static Floats search_scale(const Bundle *groups, const KShape *shape) {
    Floats extreme = splat(0);
    for (size_t i = 0; i < shape->group; i++) {
        const Floats value = groups->values[i];
        extreme = choose(magnitudes(value) > magnitudes(extreme), value, extreme);
    }
    const Sums plain = round_about_zero(groups, shape, shape->lowest_code / extreme);
    Floats best = divide_or_zero(plain.products, plain.squares);
    Floats explained = best * plain.products;
    for (int i = -shape->tries / 2; i <= shape->tries / 2; i++) {
        if (i == 0) {
            continue;
        }
        const float reach = shape->lowest_code - STRETCH_STEP * (float)i;
        const Sums of = round_about_zero(groups, shape, reach / extreme);
        const Masks better =
            (of.squares > 0) & (of.products * of.products > explained * of.squares);
        best = choose(better, of.products / of.squares, best);
        explained = choose(better, best * of.products, explained);
    }
    return choose(magnitudes(extreme) < NEGLIGIBLE, splat(0), best);
}

/* ---- Blocks ---- */

/* Rounds the values to the lines that the block can store. False if its scales overflowed. */
static bool choose_codes(const float *values, const KShape *shape, KBlock *block) {
    const float unit = f16_to_float(block->scale), min_unit = f16_to_float(block->min_scale);
    for (size_t first = 0; first < SUPER_BLOCK_VALUES; first += LANES) {
        const size_t group = first / shape->group;
        Floats run;
        memcpy(&run, values + first, sizeof run);
        const Floats steps = divide_or_zero(run + min_unit * (float)block->mins[group],
                                            splat(unit * (float)block->scales[group]));
        const Floats codes = nearest_within(steps, shape->lowest_code, shape->highest_code);
        for (size_t lane = 0; lane < LANES; lane++) {
            block->codes[first + lane] = (uint8_t)(codes[lane] - shape->lowest_code);
        }
    }
    return isfinite(unit) && isfinite(min_unit);
}

static void choose_multiples(const float *wanted, size_t count, float inverse, float lowest,
                             float highest, int8_t *multiples) {
    for (size_t i = 0; i < count; i++) {
        multiples[i] = (int8_t)nearest_within(splat(inverse * wanted[i]), lowest, highest)[0];
    }
}

/* Returns the unit, as f16, of which each of eight amounts is a multiple from 0 to 63. */
static uint16_t share_unit(const float *amounts, int8_t *multiples) {
    float most = 0;
    for (size_t i = 0; i < 8; i++) {
        most = fmaxf(most, amounts[i]);
    }
    choose_multiples(amounts, 8, most > 0 ? 63 / most : 0, 0, 63, multiples);
    return f16_from_float(most / 63);
}

/* No f16 scale reaches this far, and below it the search's sums cannot overflow. */
static bool is_searchable(const float *values) {
    return largest_magnitude(values, SUPER_BLOCK_VALUES) < 0x1p29F;
}

static bool search_with_offsets(const float *values, const KShape *shape, KBlock *out) {
    float scales[8], mins[8];
    for (size_t first = 0; first < 8; first += LANES) {
        Bundle groups;
        bundle_load(&groups, shape->group, values + first * shape->group);
        const Line found = search_line(&groups, shape);
        for (size_t lane = 0; lane < LANES; lane++) {
            scales[first + lane] = found.scale[lane];
            mins[first + lane] = -found.offset[lane];
        }
    }
    out->scale = share_unit(scales, out->scales);
    out->min_scale = share_unit(mins, out->mins);
    return is_searchable(values) && choose_codes(values, shape, out);
}

static bool search_without_offsets(const float *values, const KShape *shape, KBlock *out) {
    float scales[MAX_GROUPS], extreme = 0;
    for (size_t first = 0; first < MAX_GROUPS; first += LANES) {
        Bundle groups;
        bundle_load(&groups, shape->group, values + first * shape->group);
        const Floats found = search_scale(&groups, shape);
        for (size_t lane = 0; lane < LANES; lane++) {
            scales[first + lane] = found[lane];
            extreme = fabsf(found[lane]) > fabsf(extreme) ? found[lane] : extreme;
        }
    }
    *out = (KBlock){0};
    if (fabsf(extreme) >= NEGLIGIBLE) {
        const float inverse = INT8_MIN / extreme;
        out->scale = f16_from_float(1 / inverse);
        choose_multiples(scales, MAX_GROUPS, inverse, INT8_MIN, INT8_MAX, out->scales);
    }
    return is_searchable(values) && choose_codes(values, shape, out);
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
    static const KShape four_bits = {32, 0, 15, -1, 21}, five_bits = {32, 0, 31, -0.5F, 16};
    KBlock found;
    if (!search_with_offsets(values, high ? &five_bits : &four_bits, &found)) {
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
    static const KShape shape = {.group = 16, .lowest_code = -32, .highest_code = 31, .tries = 19};
    block_q6_k *out = memset(block, 0, sizeof *out);
    KBlock found;
    if (!search_without_offsets(values, &shape, &found)) {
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
