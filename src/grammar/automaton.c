#include "grammar/automaton.h"

#include "base/size.h"
#include "grammar/regex.h"

#define MAX_STEPS 20000000
#define MAX_LENGTH_ENTRIES 65536
#define FIRST_SURROGATE 0xd800
#define AFTER_SURROGATES 0xe000

/* A state of the subset construction: the set of ops that the regex program may be at. */
typedef struct Subset {
    TableSpan members;
    uint32_t hash;
    bool accepts;
} Subset;

typedef struct DfaBuilder {
    Grammar *grammar;
    RegexProgram program;
    Buffer subsets, members;
    uint32_t *stamps, stamp; /* an op is in `reached` if its entry of `stamps` equals `stamp` */
    uint16_t *reached;
    uint32_t reached_count;
    uint64_t steps, step_limit;
    const char *reason;
} DfaBuilder;

static snug_status append(Buffer *array, const void *row, size_t bytes) {
    return buffer_append(array, row, bytes) ? SNUG_OK : SNUG_NO_FIT;
}

static const RegexOp *op_at(const DfaBuilder *dfa, uint32_t index) {
    return (const RegexOp *)dfa->program.ops.data + index;
}

static Subset *subset_at(const DfaBuilder *dfa, uint32_t index) {
    return (Subset *)dfa->subsets.data + index;
}

static uint32_t subset_count(const DfaBuilder *dfa) {
    return dfa->subsets.size / sizeof(Subset);
}

static uint16_t member_of(const DfaBuilder *dfa, TableSpan members, uint32_t index) {
    return ((const uint16_t *)dfa->members.data)[members.first + index];
}

static void reach(DfaBuilder *dfa, uint32_t op) {
    if (dfa->stamps[op] != dfa->stamp) {
        dfa->stamps[op] = dfa->stamp;
        dfa->reached[dfa->reached_count++] = op;
    }
}

static void follow_jumps(DfaBuilder *dfa, bool at_begin, bool at_end) {
    for (uint32_t i = 0; i < dfa->reached_count; i++) {
        const uint32_t index = dfa->reached[i];
        const RegexOp *op = op_at(dfa, index);
        if (op->code == REGEX_FORK || (op->code == REGEX_BEGIN && at_begin) ||
            (op->code == REGEX_END && at_end)) {
            reach(dfa, index + 1);
        }
        if (op->code == REGEX_FORK || op->code == REGEX_JUMP) {
            reach(dfa, index + op->jump);
        }
    }
    dfa->steps += dfa->reached_count;
}

/* Returns a bit for each condition (a pattern or a lookahead) that has an op in `dfa->reached`.
 * `*matched` gets the bits of those that have reached REGEX_MATCH. */
static uint32_t live_conditions(const DfaBuilder *dfa, uint32_t *matched) {
    uint32_t present = *matched = 0;
    for (uint32_t i = 0; i < dfa->reached_count; i++) {
        const RegexOp *op = op_at(dfa, dfa->reached[i]);
        present |= 1U << op->condition;
        *matched |= (uint32_t)(op->code == REGEX_MATCH) << op->condition;
    }
    return present;
}

/* Sets `*state` to the DFA state for `dfa->reached`, or GRAMMAR_ENDLESS if nothing can match. */
static snug_status find_state(DfaBuilder *dfa, uint32_t *state) {
    const uint32_t positive = dfa->program.positive, count = subset_count(dfa);
    uint32_t matched;
    *state = GRAMMAR_ENDLESS;
    follow_jumps(dfa, count == 0, false);
    if (((live_conditions(dfa, &matched) & positive) != positive || (matched & ~positive) != 0) &&
        count > 0) {
        return SNUG_OK;
    }
    Subset subset = {{dfa->members.size / sizeof(uint16_t), 0}, 0, false};
    for (uint32_t i = 0; i < dfa->reached_count; i++) {
        const uint16_t index = dfa->reached[i];
        const RegexOp *op = op_at(dfa, index);
        const bool waits = op->code <= REGEX_NOT_IN || op->code == REGEX_END;
        if (op->code == REGEX_MATCH || (waits && (matched >> op->condition & 1) == 0)) {
            TRY(append(&dfa->members, &index, sizeof index));
            subset.members.count++;
            subset.hash += (index + 1U) * (index + 0x9e3779b9U);
        }
    }
    dfa->steps += count / 16;
    for (*state = count; (*state)-- > 0;) {
        const Subset *known = subset_at(dfa, *state);
        bool is_same = known->hash == subset.hash && known->members.count == subset.members.count;
        for (uint32_t i = 0; is_same && i < subset.members.count; i++) {
            is_same = dfa->stamps[member_of(dfa, known->members, i)] == dfa->stamp;
        }
        if (is_same) {
            dfa->members.size = subset.members.first * sizeof(uint16_t);
            return SNUG_OK;
        }
    }
    follow_jumps(dfa, false, true);
    (void)live_conditions(dfa, &matched);
    subset.accepts = matched == positive;
    *state = count;
    return append(&dfa->subsets, &subset, sizeof subset);
}

/* Whether the op accepts `code`. Lowers `*end` to the next code point where that may change. */
static bool op_accepts(DfaBuilder *dfa, const RegexOp *op, uint32_t code, uint32_t *end) {
    bool inside = false;
    for (uint32_t i = 0; i < op->ranges.count; i++) {
        const CodeRange range = ((CodeRange *)dfa->program.ranges.data)[op->ranges.first + i];
        if (code <= range.high) {
            inside = inside || code >= range.low;
            *end = size_min(*end, code < range.low ? range.low : range.high + 1);
        }
    }
    dfa->steps += 1 + op->ranges.count;
    return inside == (op->code == REGEX_IN);
}

/* Reaches the ops that `code` leads to. Returns the next code point that may lead elsewhere. */
static uint32_t reach_by(DfaBuilder *dfa, TableSpan members, uint32_t code) {
    uint32_t end = code < FIRST_SURROGATE ? FIRST_SURROGATE : LAST_CODE_POINT + 1;
    dfa->stamp++; /* a new stamp empties the set of reached ops */
    dfa->reached_count = 0;
    for (uint32_t i = 0; i < members.count; i++) {
        const uint32_t index = member_of(dfa, members, i);
        const RegexOp *op = op_at(dfa, index);
        if (op->code == REGEX_MATCH) {
            reach(dfa, index);
        } else if (op->code != REGEX_END && op_accepts(dfa, op, code, &end)) {
            reach(dfa, index + 1);
        }
    }
    return end;
}

static snug_status check_size(DfaBuilder *dfa) {
    if (dfa->steps > dfa->step_limit || subset_count(dfa) > AUTOMATON_MAX_STATES) {
        dfa->reason = "it is too intricate";
        return SNUG_BAD_USAGE;
    }
    return SNUG_OK;
}

static snug_status add_edges(DfaBuilder *dfa, uint32_t state) {
    TableSpan edges = {GRAMMAR_ROWS(dfa->grammar, TABLE_EDGES, GrammarEdge), 0};
    GrammarEdge *last = NULL;
    for (uint32_t code = 0, end; code <= LAST_CODE_POINT;
         code = end == FIRST_SURROGATE ? AFTER_SURROGATES : end) {
        end = reach_by(dfa, subset_at(dfa, state)->members, code);
        GrammarEdge edge = {{code, end - 1}, 0};
        TRY(find_state(dfa, &edge.target));
        TRY(check_size(dfa));
        if (last != NULL && last->target == edge.target &&
            last->codes.high + 1 == (code == AFTER_SURROGATES ? FIRST_SURROGATE : code)) {
            last->codes.high = edge.codes.high;
        } else if (edge.target != GRAMMAR_ENDLESS) {
            TRY(append(&dfa->grammar->tables[TABLE_EDGES], &edge, sizeof edge));
            last = GRAMMAR_ROW(dfa->grammar, TABLE_EDGES, GrammarEdge, edges.first + edges.count++);
        }
    }
    return append(&dfa->grammar->tables[TABLE_STATES], &edges, sizeof edges);
}

static TableSpan edges_of(const Grammar *grammar, const GrammarShape *shape, uint32_t state) {
    return *GRAMMAR_ROW(grammar, TABLE_STATES, TableSpan, shape->text.states.first + state);
}

static uint32_t length_through_edges(DfaBuilder *dfa, const GrammarShape *shape, uint32_t state,
                                     const uint32_t *lengths) {
    const TableSpan edges = edges_of(dfa->grammar, shape, state);
    uint64_t shortest = GRAMMAR_ENDLESS;
    for (uint32_t i = edges.first; i < edges.first + edges.count; i++) {
        const uint32_t target = GRAMMAR_ROW(dfa->grammar, TABLE_EDGES, GrammarEdge, i)->target;
        shortest = size_min(shortest, (uint64_t)lengths[target] + 1);
    }
    dfa->steps += 1 + edges.count;
    return shortest;
}

/* Adds a table whose row k has, for each state, the fewest characters (at least k) to a match. */
static snug_status add_lengths(DfaBuilder *dfa, GrammarShape *shape) {
    const uint32_t count = shape->text.states.count;
    const uint64_t entries = ((uint64_t)shape->min + 1) * count;
    if (entries > MAX_LENGTH_ENTRIES) {
        dfa->reason = "it is too intricate for so large a minLength";
        return SNUG_BAD_USAGE;
    }
    shape->text.lengths = GRAMMAR_ROWS(dfa->grammar, TABLE_LISTS, uint32_t);
    uint32_t *row = buffer_extend(&dfa->grammar->tables[TABLE_LISTS], entries * sizeof *row);
    if (row == NULL) {
        return SNUG_NO_FIT;
    }
    for (uint32_t state = 0; state < count; state++) {
        row[state] = subset_at(dfa, state)->accepts ? 0 : GRAMMAR_ENDLESS;
    }
    for (bool changed = true; changed;) {
        changed = false;
        for (uint32_t state = count; state-- > 0;) {
            const uint32_t length = length_through_edges(dfa, shape, state, row);
            changed = changed || length < row[state];
            row[state] = size_min(row[state], length);
        }
        TRY(check_size(dfa));
    }
    for (uint32_t k = 0; k < shape->min; k++, row += count) {
        for (uint32_t state = 0; state < count; state++) {
            row[count + state] = length_through_edges(dfa, shape, state, row);
        }
        TRY(check_size(dfa));
    }
    return SNUG_OK;
}

static uint8_t classes_among(uint32_t low, uint32_t end) {
    uint8_t classes = 0;
    for (uint32_t code = low; code < end && (classes & plain_class(LAST_CODE_POINT)) == 0; code++) {
        classes |= plain_class((int32_t)code);
    }
    return classes;
}

/* Adds, for each state, the plain_class bits whose characters all lead back to that state. */
static snug_status add_loops(DfaBuilder *dfa, const GrammarShape *shape) {
    for (uint32_t state = 0; state < shape->text.states.count; state++) {
        const TableSpan edges = edges_of(dfa->grammar, shape, state);
        uint32_t classes = ALL_CLASSES, next = 0;
        for (uint32_t i = edges.first; i < edges.first + edges.count; i++) {
            const GrammarEdge *edge = GRAMMAR_ROW(dfa->grammar, TABLE_EDGES, GrammarEdge, i);
            if (edge->target == state) {
                classes &= ~classes_among(next, edge->codes.low);
                next = edge->codes.high + 1;
            }
        }
        classes &= ~classes_among(next, LAST_CODE_POINT + 1);
        TRY(append(&dfa->grammar->tables[TABLE_LISTS], &classes, sizeof classes));
    }
    return SNUG_OK;
}

static snug_status construct(DfaBuilder *dfa, const TextView *patterns, size_t count,
                             GrammarShape *shape) {
    for (size_t i = 0; i < count; i++) {
        dfa->steps += patterns[i].length + dfa->program.ops.size;
        TRY(regex_add(&dfa->program, patterns[i], &dfa->reason));
    }
    const size_t ops = dfa->program.ops.size / sizeof(RegexOp);
    dfa->stamps = ledger_alloc(dfa->subsets.ledger, ops * sizeof *dfa->stamps);
    dfa->reached = ledger_alloc(dfa->subsets.ledger, ops * sizeof *dfa->reached);
    if (dfa->stamps == NULL || dfa->reached == NULL) {
        return SNUG_NO_FIT;
    }
    for (uint32_t i = 0; i < dfa->program.condition_count; i++) {
        reach(dfa, dfa->program.entries[i]);
    }
    uint32_t state;
    TRY(find_state(dfa, &state));
    shape->text.states.first = GRAMMAR_ROWS(dfa->grammar, TABLE_STATES, TableSpan);
    for (; state < subset_count(dfa); state++) {
        TRY(add_edges(dfa, state));
    }
    shape->text.states.count = state;
    TRY(add_lengths(dfa, shape));
    return add_loops(dfa, shape);
}

snug_status automaton_build(Grammar *grammar, const TextView *patterns, size_t count,
                            GrammarShape *shape, uint64_t *steps_left, const char **reason) {
    const Buffer empty = {.ledger = grammar->tables[0].ledger};
    const Grammar before = *grammar;
    DfaBuilder dfa = {.grammar = grammar,
                      .program = {.ops = empty, .ranges = empty},
                      .subsets = empty,
                      .members = empty,
                      .stamp = 1,
                      .step_limit = size_min(*steps_left, MAX_STEPS)};
    const snug_status status = construct(&dfa, patterns, count, shape);
    if (status != SNUG_OK) {
        shape->text = (TextAutomaton){0};
        grammar_truncate(grammar, &before);
    }
    *steps_left =
        size_sub(*steps_left, dfa.steps + dfa.program.ops.size + dfa.program.ranges.size * 64);
    *reason = dfa.reason;
    buffer_release(&dfa.program.ops);
    buffer_release(&dfa.program.ranges);
    buffer_release(&dfa.subsets);
    buffer_release(&dfa.members);
    ledger_free(dfa.stamps);
    ledger_free(dfa.reached);
    return status;
}

static uint32_t shortest_ending(const Grammar *grammar, const GrammarShape *shape, uint32_t state,
                                uint32_t length) {
    const uint32_t missing = size_sub(shape->min, length), count = shape->text.states.count;
    return count == 0 ? missing
                      : grammar_listed(grammar, shape->text.lengths + missing * count + state);
}

bool automaton_may_finish(const Grammar *grammar, const GrammarShape *shape, uint32_t state,
                          uint32_t length) {
    const uint64_t ending = shortest_ending(grammar, shape, state, length);
    return ending != GRAMMAR_ENDLESS && length + ending <= shape->max;
}

bool automaton_accepts(const Grammar *grammar, const GrammarShape *shape, uint32_t state,
                       uint32_t length) {
    return shortest_ending(grammar, shape, state, length) == 0;
}

FreeRun automaton_free_run(const Grammar *grammar, const GrammarShape *shape, uint32_t state,
                           uint32_t length) {
    const uint32_t count = shape->text.states.count;
    if (count == 0) {
        return (FreeRun){shape->max - length, ALL_CLASSES};
    }
    return (FreeRun){
        shape->max - length - shortest_ending(grammar, shape, state, length),
        grammar_listed(grammar, shape->text.lengths + (shape->min + 1) * count + state)};
}

bool automaton_step(const Grammar *grammar, const GrammarShape *shape, uint32_t *state,
                    uint32_t length, CodeRange codes) {
    if (shape->text.states.count == 0) {
        return length < shape->max;
    }
    const TableSpan edges = edges_of(grammar, shape, *state);
    for (uint32_t i = edges.first; i < edges.first + edges.count; i++) {
        const GrammarEdge *edge = GRAMMAR_ROW(grammar, TABLE_EDGES, GrammarEdge, i);
        if (edge->codes.low > codes.high) {
            break;
        }
        if (edge->codes.high >= codes.low &&
            automaton_may_finish(grammar, shape, edge->target, length + 1)) {
            *state = edge->target;
            return true;
        }
    }
    return false;
}
