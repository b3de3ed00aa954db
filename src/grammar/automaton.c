#include "grammar/automaton.h"

#include "base/size.h"
#include "grammar/regex.h"

#include <string.h>

#define MAX_STEPS 20000000
#define MAX_LENGTH_ENTRIES 65536
#define FIRST_SURROGATE 0xd800
#define AFTER_SURROGATES 0xe000

/* A state is the set of ops that the program may be at. */
typedef struct Subset {
    TableSpan members;
    uint32_t hash;
    bool accepts;
} Subset;

typedef struct Construction {
    Grammar *grammar;
    RegexProgram program;
    Buffer subsets, members;
    uint32_t *marks, mark; /* ops with this mark are in `reached` */
    uint16_t *reached;
    uint32_t reached_count;
    uint64_t steps, step_limit;
    const char *reason;
} Construction;

static const RegexOp *op_at(const Construction *work, uint32_t index) {
    return (const RegexOp *)work->program.ops.data + index;
}

static Subset *subset_at(const Construction *work, uint32_t index) {
    return (Subset *)work->subsets.data + index;
}

static uint32_t subset_count(const Construction *work) {
    return work->subsets.size / sizeof(Subset);
}

static uint16_t member_of(const Construction *work, TableSpan members, uint32_t index) {
    return ((const uint16_t *)work->members.data)[members.first + index];
}

static void reach(Construction *work, uint32_t op) {
    if (work->marks[op] != work->mark) {
        work->marks[op] = work->mark;
        work->reached[work->reached_count++] = op;
    }
}

static void forget_reached(Construction *work) {
    work->mark++;
    work->reached_count = 0;
}

static void follow_jumps(Construction *work, bool at_begin, bool at_end) {
    for (uint32_t i = 0; i < work->reached_count; i++) {
        const uint32_t index = work->reached[i];
        const RegexOp *op = op_at(work, index);
        if (op->code == REGEX_FORK || (op->code == REGEX_BEGIN && at_begin) ||
            (op->code == REGEX_END && at_end)) {
            reach(work, index + 1);
        }
        if (op->code == REGEX_FORK || op->code == REGEX_JUMP) {
            reach(work, index + op->jump);
        }
    }
    work->steps += work->reached_count;
}

/* The conditions that have a reached op, and those that have matched. */
static uint32_t survey(const Construction *work, uint32_t *matched) {
    uint32_t present = *matched = 0;
    for (uint32_t i = 0; i < work->reached_count; i++) {
        const RegexOp *op = op_at(work, work->reached[i]);
        present |= 1U << op->condition;
        *matched |= (uint32_t)(op->code == REGEX_MATCH) << op->condition;
    }
    return present;
}

static bool is_reached_set(const Construction *work, TableSpan members) {
    for (uint32_t i = 0; i < members.count; i++) {
        if (work->marks[member_of(work, members, i)] != work->mark) {
            return false;
        }
    }
    return true;
}

/* The state of the reached ops. It is GRAMMAR_ENDLESS where a condition has failed for good. */
static snug_status find_state(Construction *work, uint32_t *state) {
    const uint32_t wanted = work->program.wanted, count = subset_count(work);
    uint32_t matched;
    *state = GRAMMAR_ENDLESS;
    follow_jumps(work, count == 0, false);
    if (((survey(work, &matched) & wanted) != wanted || (matched & ~wanted) != 0) && count > 0) {
        return SNUG_OK;
    }
    Subset made = {{work->members.size / sizeof(uint16_t), 0}, 0, false};
    for (uint32_t i = 0; i < work->reached_count; i++) {
        const uint16_t index = work->reached[i];
        const RegexOp *op = op_at(work, index);
        const bool waits = op->code <= REGEX_NOT_IN || op->code == REGEX_END;
        if (op->code == REGEX_MATCH || (waits && (matched >> op->condition & 1) == 0)) {
            if (!buffer_append(&work->members, &index, sizeof index)) {
                return SNUG_NO_FIT;
            }
            made.members.count++;
            made.hash += (index + 1U) * (index + 0x9e3779b9U);
        }
    }
    work->steps += count / 16;
    for (*state = count; (*state)-- > 0;) {
        const Subset *known = subset_at(work, *state);
        if (known->hash == made.hash && known->members.count == made.members.count &&
            is_reached_set(work, known->members)) {
            work->members.size = made.members.first * sizeof(uint16_t);
            return SNUG_OK;
        }
    }
    follow_jumps(work, false, true);
    (void)survey(work, &matched);
    made.accepts = matched == wanted;
    *state = count;
    return buffer_append(&work->subsets, &made, sizeof made) ? SNUG_OK : SNUG_NO_FIT;
}

/* Lowers `*end` to the first code after `code` for which the answer may differ. */
static bool reads(Construction *work, const RegexOp *op, uint32_t code, uint32_t *end) {
    bool inside = false;
    for (uint32_t i = 0; i < op->ranges.count; i++) {
        const CodeRange range = ((CodeRange *)work->program.ranges.data)[op->ranges.first + i];
        if (code <= range.high) {
            inside = inside || code >= range.low;
            *end = size_min(*end, code < range.low ? range.low : range.high + 1);
        }
    }
    work->steps += 1 + op->ranges.count;
    return inside == (op->code == REGEX_IN);
}

/* Returns the first code after `code` that may lead elsewhere. */
static uint32_t reach_by(Construction *work, TableSpan members, uint32_t code) {
    uint32_t end = code < FIRST_SURROGATE ? FIRST_SURROGATE : LAST_CODE_POINT + 1;
    forget_reached(work);
    for (uint32_t i = 0; i < members.count; i++) {
        const uint32_t index = member_of(work, members, i);
        const RegexOp *op = op_at(work, index);
        if (op->code == REGEX_MATCH) {
            reach(work, index);
        } else if (op->code != REGEX_END && reads(work, op, code, &end)) {
            reach(work, index + 1);
        }
    }
    return end;
}

static snug_status check_size(Construction *work) {
    if (work->steps > work->step_limit || subset_count(work) > AUTOMATON_MAX_STATES) {
        work->reason = "it is too intricate";
        return SNUG_BAD_USAGE;
    }
    return SNUG_OK;
}

static snug_status add_edges(Construction *work, uint32_t state) {
    Grammar *grammar = work->grammar;
    TableSpan edges = {GRAMMAR_ROWS(grammar, TABLE_EDGES, GrammarEdge), 0};
    for (uint32_t code = 0, end; code <= LAST_CODE_POINT;
         code = end == FIRST_SURROGATE ? AFTER_SURROGATES : end) {
        end = reach_by(work, subset_at(work, state)->members, code);
        GrammarEdge edge = {{code, end - 1}, 0};
        TRY(find_state(work, &edge.target));
        TRY(check_size(work));
        GrammarEdge *last = edges.count == 0 ? NULL
                                             : GRAMMAR_ROW(grammar, TABLE_EDGES, GrammarEdge,
                                                           edges.first + edges.count - 1);
        if (last != NULL && last->target == edge.target &&
            last->codes.high + 1 == (code == AFTER_SURROGATES ? FIRST_SURROGATE : code)) {
            last->codes.high = edge.codes.high;
        } else if (edge.target != GRAMMAR_ENDLESS) {
            if (!buffer_append(&grammar->tables[TABLE_EDGES], &edge, sizeof edge)) {
                return SNUG_NO_FIT;
            }
            edges.count++;
        }
    }
    return buffer_append(&grammar->tables[TABLE_STATES], &edges, sizeof edges) ? SNUG_OK
                                                                               : SNUG_NO_FIT;
}

static TableSpan edges_of(const Grammar *grammar, const GrammarShape *shape, uint32_t state) {
    return *GRAMMAR_ROW(grammar, TABLE_STATES, TableSpan, shape->text.states.first + state);
}

/* One more than the least of `lengths` among the states that follow. */
static uint32_t length_through_edges(Construction *work, const GrammarShape *shape, uint32_t state,
                                     const uint32_t *lengths) {
    const TableSpan edges = edges_of(work->grammar, shape, state);
    uint64_t least = GRAMMAR_ENDLESS;
    for (uint32_t i = edges.first; i < edges.first + edges.count; i++) {
        const uint32_t target = GRAMMAR_ROW(work->grammar, TABLE_EDGES, GrammarEdge, i)->target;
        least = size_min(least, (uint64_t)lengths[target] + 1);
    }
    work->steps += 1 + edges.count;
    return least;
}

/* Row k gives, for each state, the length of its shortest ending of at least k characters. */
static snug_status add_lengths(Construction *work, GrammarShape *shape) {
    const uint32_t count = shape->text.states.count;
    const uint64_t entries = ((uint64_t)shape->min + 1) * count;
    if (entries > MAX_LENGTH_ENTRIES) {
        work->reason = "it is too intricate for so large a minLength";
        return SNUG_BAD_USAGE;
    }
    shape->text.lengths = GRAMMAR_ROWS(work->grammar, TABLE_LISTS, uint32_t);
    uint32_t *row = buffer_extend(&work->grammar->tables[TABLE_LISTS], entries * sizeof *row);
    if (row == NULL) {
        return SNUG_NO_FIT;
    }
    for (uint32_t state = 0; state < count; state++) {
        row[state] = subset_at(work, state)->accepts ? 0 : GRAMMAR_ENDLESS;
    }
    for (bool changed = true; changed;) {
        changed = false;
        for (uint32_t state = count; state-- > 0;) {
            const uint32_t length = length_through_edges(work, shape, state, row);
            changed = changed || length < row[state];
            row[state] = size_min(row[state], length);
        }
        TRY(check_size(work));
    }
    for (uint32_t k = 0; k < shape->min; k++, row += count) {
        for (uint32_t state = 0; state < count; state++) {
            row[count + state] = length_through_edges(work, shape, state, row);
        }
        TRY(check_size(work));
    }
    return SNUG_OK;
}

static uint8_t sorts_among(uint32_t low, uint32_t end) {
    uint8_t sorts = 0;
    for (uint32_t code = low; code < end && (sorts & plain_sort(LAST_CODE_POINT)) == 0; code++) {
        sorts |= plain_sort((int32_t)code);
    }
    return sorts;
}

/* For each state, the sorts of plain characters that all lead back to it. */
static snug_status add_loops(Construction *work, const GrammarShape *shape) {
    for (uint32_t state = 0; state < shape->text.states.count; state++) {
        const TableSpan edges = edges_of(work->grammar, shape, state);
        uint32_t sorts = EVERY_SORT, next = 0;
        for (uint32_t i = edges.first; i < edges.first + edges.count; i++) {
            const GrammarEdge *edge = GRAMMAR_ROW(work->grammar, TABLE_EDGES, GrammarEdge, i);
            if (edge->target == state) {
                sorts &= ~sorts_among(next, edge->codes.low);
                next = edge->codes.high + 1;
            }
        }
        sorts &= ~sorts_among(next, LAST_CODE_POINT + 1);
        if (!buffer_append(&work->grammar->tables[TABLE_LISTS], &sorts, sizeof sorts)) {
            return SNUG_NO_FIT;
        }
    }
    return SNUG_OK;
}

static snug_status construct(Construction *work, const TextView *patterns, size_t count,
                             GrammarShape *shape) {
    for (size_t i = 0; i < count; i++) {
        work->steps += patterns[i].length + work->program.ops.size;
        TRY(regex_add(&work->program, patterns[i], &work->reason));
    }
    const size_t ops = work->program.ops.size / sizeof(RegexOp);
    work->marks = ledger_alloc(work->subsets.ledger, ops * sizeof *work->marks);
    work->reached = ledger_alloc(work->subsets.ledger, ops * sizeof *work->reached);
    if (work->marks == NULL || work->reached == NULL) {
        return SNUG_NO_FIT;
    }
    forget_reached(work);
    for (uint32_t i = 0; i < work->program.condition_count; i++) {
        reach(work, work->program.entries[i]);
    }
    uint32_t state;
    TRY(find_state(work, &state));
    shape->text.states.first = GRAMMAR_ROWS(work->grammar, TABLE_STATES, TableSpan);
    for (; state < subset_count(work); state++) {
        TRY(add_edges(work, state));
    }
    shape->text.states.count = state;
    TRY(add_lengths(work, shape));
    return add_loops(work, shape);
}

snug_status automaton_build(Grammar *grammar, const TextView *patterns, size_t count,
                            GrammarShape *shape, uint64_t *steps_left, const char **reason) {
    const Buffer empty = {.ledger = grammar->tables[0].ledger};
    const Grammar before = *grammar;
    Construction work = {.grammar = grammar,
                         .program = {.ops = empty, .ranges = empty},
                         .subsets = empty,
                         .members = empty,
                         .step_limit = size_min(*steps_left, MAX_STEPS)};
    const snug_status status = construct(&work, patterns, count, shape);
    if (status != SNUG_OK) {
        shape->text = (TextAutomaton){0};
        grammar_truncate(grammar, &before);
    }
    *steps_left =
        size_sub(*steps_left, work.steps + work.program.ops.size + work.program.ranges.size * 64);
    *reason = work.reason;
    buffer_release(&work.program.ops);
    buffer_release(&work.program.ranges);
    buffer_release(&work.subsets);
    buffer_release(&work.members);
    ledger_free(work.marks);
    ledger_free(work.reached);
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
        return (FreeRun){shape->max - length, EVERY_SORT};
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
