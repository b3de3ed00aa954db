#include "format/torch/pickle.h"

#include <inttypes.h>
#include <stdio.h>

/* Python adds items in batches of a thousand, so real stacks are short. */
#define MAX_STACK 16384
#define MAX_MARKS 256
#define MAX_MEMO (1 << 20)
#define MAX_GLOBAL_BYTES 256
#define ORDERED_DICT "collections.OrderedDict"

/* The names are those of Python's pickletools. */
enum opcode {
    MARK = '(',
    EMPTY_TUPLE = ')',
    STOP = '.',
    BINBYTES = 'B',
    SHORT_BINBYTES = 'C',
    BINFLOAT = 'G',
    BININT = 'J',
    BININT1 = 'K',
    BININT2 = 'M',
    NONE = 'N',
    BINPERSID = 'Q',
    REDUCE = 'R',
    BINSTRING = 'T',
    SHORT_BINSTRING = 'U',
    BINUNICODE = 'X',
    EMPTY_LIST = ']',
    APPEND = 'a',
    BUILD = 'b',
    GLOBAL = 'c',
    APPENDS = 'e',
    BINGET = 'h',
    INST = 'i',
    LONG_BINGET = 'j',
    BINPUT = 'q',
    LONG_BINPUT = 'r',
    SETITEM = 's',
    TUPLE = 't',
    SETITEMS = 'u',
    EMPTY_DICT = '}',
    PROTO = 0x80,
    NEWOBJ = 0x81,
    TUPLE1 = 0x85,
    TUPLE2 = 0x86,
    TUPLE3 = 0x87,
    NEWTRUE = 0x88,
    NEWFALSE = 0x89,
    LONG1 = 0x8a,
    SHORT_BINUNICODE = 0x8c,
    EMPTY_SET = 0x8f,
    ADDITEMS = 0x90,
    STACK_GLOBAL = 0x93,
    MEMOIZE = 0x94,
    FRAME = 0x95
};

/* Failures stick in `input`. After one, every step is harmless and the loop ends. */
typedef struct machine {
    cursor *input;
    arena *memory;
    bool (*is_known_global)(const char *name);
    pickle *result;
    pickle_value *stack;
    uint32_t depth;
    uint32_t marks[MAX_MARKS], mark_count;
    buffer memo; /* pickle_value */
} machine;

bool pickle_is(const pickle_value *item, pickle_kind kind, const char *text) {
    return item->kind == kind && item->count == strlen(text) && strcmp(item->text, text) == 0;
}

static void *require(machine *state, void *memory) {
    if (!memory && state->input->status == SNUG_OK) {
        state->input->status = FAIL_MEMORY(state->memory->book, "a pickle", state->input->error);
    }
    return memory;
}

static void *allocate(machine *state, uint64_t bytes) {
    return require(state, arena_alloc(state->memory, size_max(bytes, 1)));
}

static void reject(machine *state, const char *what) {
    cursor_reject(state->input, "its pickle %s near byte %" PRIu64, what, state->input->position);
}

static void push(machine *state, pickle_value item) {
    if (state->depth == MAX_STACK) {
        reject(state, "overflows its stack");
    } else {
        state->stack[state->depth++] = item;
    }
}

/* Takes the top `count` items off the stack. They stay readable until the next push. */
static const pickle_value *pop(machine *state, uint32_t count) {
    static const pickle_value nothing[3];
    const uint32_t floor = state->mark_count > 0 ? state->marks[state->mark_count - 1] : 0;
    if (state->depth - floor < count) {
        reject(state, "takes from an empty stack");
        return nothing;
    }
    state->depth -= count;
    return state->stack + state->depth;
}

static pickle_value peek(machine *state) {
    const pickle_value top = *pop(state, 1);
    push(state, top);
    return top;
}

static void open_mark(machine *state) {
    if (state->mark_count == MAX_MARKS) {
        reject(state, "nests too deeply");
    } else {
        state->marks[state->mark_count++] = state->depth;
    }
}

/* Returns the number of items above the mark. */
static uint32_t close_mark(machine *state) {
    if (state->mark_count == 0) {
        reject(state, "lacks a mark");
        return 0;
    }
    return state->depth - state->marks[--state->mark_count];
}

static void push_integer(machine *state, int64_t integer) {
    push(state, (pickle_value){.kind = PICKLE_INTEGER, .integer = integer});
}

static void push_text(machine *state, uint64_t length) {
    if (length > state->input->limit - state->input->position) {
        reject(state, "is cut off inside a string");
        return;
    }
    char *text = allocate(state, length + 1);
    if (text) {
        cursor_read(state->input, text, length);
        push(state, (pickle_value){.kind = PICKLE_TEXT, .count = (uint32_t)length, .text = text});
    }
}

static void push_signed(machine *state, uint64_t bytes) {
    if (bytes > sizeof(int64_t)) {
        push_text(state, bytes);
        return;
    }
    const uint64_t sign = bytes > 0 ? UINT64_C(1) << (8 * bytes - 1) : 0;
    push_integer(state, (int64_t)((cursor_integer(state->input, bytes) ^ sign) - sign));
}

/* Replaces the top `count` items by one that holds them. */
static void gather(machine *state, pickle_kind kind, uint32_t count) {
    const pickle_value *top = pop(state, count);
    pickle_value *items = allocate(state, count * sizeof *items);
    if (items) {
        memcpy(items, top, count * sizeof *items);
        push(state, (pickle_value){.kind = kind, .count = count, .items = items});
    }
}

static void push_chain(machine *state, pickle_kind kind) {
    pickle_chain *chain = allocate(state, sizeof *chain);
    if (chain) {
        push(state, (pickle_value){.kind = kind, .chain = chain});
    }
}

static void extend_chain(machine *state, pickle_chain *chain, pickle_value key, pickle_value item) {
    pickle_link *link = allocate(state, sizeof *link);
    if (link) {
        *link = (pickle_link){.key = key, .value = item};
        *(chain->last ? &chain->last->next : &chain->first) = link;
        chain->last = link;
    }
}

/* Moves the top `count` items into the list or dict below them. */
static void add_items(machine *state, pickle_kind kind, uint32_t count) {
    const pickle_value *items = pop(state, count);
    const pickle_value container = peek(state);
    const uint32_t step = kind == PICKLE_DICT ? 2 : 1;
    if (container.kind != kind || count % step != 0) {
        reject(state, "adds items to something that takes none");
        return;
    }
    for (uint32_t i = 0; i < count; i += step) {
        extend_chain(state, container.chain, step == 2 ? items[i] : (pickle_value){0},
                     items[i + step - 1]);
    }
}

static void memoize(machine *state, uint64_t index) {
    const size_t needed = (index + 1) * sizeof(pickle_value), held = state->memo.size;
    if (index >= MAX_MEMO) {
        reject(state, "remembers too many objects");
        return;
    }
    if (held == 0 || needed > held) {
        void *added = require(state, buffer_extend(&state->memo, needed - held));
        if (!added) {
            return;
        }
        memset(added, 0, needed - held);
    }
    ((pickle_value *)state->memo.data)[index] = peek(state);
}

static void recall(machine *state, uint64_t index) {
    if (index >= state->memo.size / sizeof(pickle_value)) {
        reject(state, "recalls an unknown object");
    } else {
        push(state, ((const pickle_value *)state->memo.data)[index]);
    }
}

static void push_global(machine *state, const char *module, const char *member) {
    cursor *input = state->input;
    char name[2 * MAX_GLOBAL_BYTES];
    snprintf(name, sizeof name, "%s.%s", module, member);
    if (input->status == SNUG_OK && strcmp(name, ORDERED_DICT) != 0 &&
        !state->is_known_global(name)) {
        input->status =
            FAIL(input->error, SNUG_BAD_MODEL,
                 "%s refers to the Python global %s, which is not part of a plain state "
                 "dict; nothing was executed. Use a safetensors version or, if you "
                 "trust the file, save only its state_dict() again",
                 input->source->path, name);
    }
    const char *text = require(state, arena_copy_text(state->memory, name, strlen(name)));
    if (text) {
        push(state,
             (pickle_value){.kind = PICKLE_GLOBAL, .count = (uint32_t)strlen(text), .text = text});
    }
}

static void read_line(machine *state, char line[MAX_GLOBAL_BYTES]) {
    for (size_t length = 0; length < MAX_GLOBAL_BYTES; length++) {
        line[length] = (char)cursor_integer(state->input, 1);
        if (line[length] == '\n') {
            line[length] = '\0';
            return;
        }
    }
    line[0] = '\0';
    reject(state, "names a global without end");
}

static void push_spelled_global(machine *state) {
    char module[MAX_GLOBAL_BYTES], member[MAX_GLOBAL_BYTES];
    read_line(state, module);
    read_line(state, member);
    push_global(state, module, member);
}

static void push_stacked_global(machine *state) {
    const pickle_value *names = pop(state, 2);
    if (names[0].kind != PICKLE_TEXT || names[1].kind != PICKLE_TEXT) {
        reject(state, "names a global without text");
    } else {
        push_global(state, names[0].text, names[1].text);
    }
}

static void describe_call(machine *state) {
    const pickle_value *call = pop(state, 2);
    if (call[0].kind != PICKLE_GLOBAL || call[1].kind != PICKLE_TUPLE) {
        reject(state, "calls something that is no global");
    } else if (pickle_is(call, PICKLE_GLOBAL, ORDERED_DICT) && call[1].count == 0) {
        push_chain(state, PICKLE_DICT);
    } else {
        state->depth += 2;
        gather(state, PICKLE_CALL, 2);
    }
}

static void push_persistent(machine *state) {
    pickle_value id = *pop(state, 1);
    if (id.kind != PICKLE_TUPLE) {
        reject(state, "has a persistent id that is no tuple");
        return;
    }
    id.kind = PICKLE_PERSISTENT;
    extend_chain(state, &state->result->persistent_ids, (pickle_value){0}, id);
    push(state, id);
}

/* The opcodes that push a new object. False for any other. */
static bool run_literal(machine *state, enum opcode code) {
    cursor *input = state->input;
    switch (code) {
    case NONE:
        push(state, (pickle_value){.kind = PICKLE_NONE});
        break;
    case NEWTRUE:
    case NEWFALSE:
        push_integer(state, code == NEWTRUE);
        break;
    case BININT1:
    case BININT2:
        push_integer(state, (int64_t)cursor_integer(input, code == BININT1 ? 1 : 2));
        break;
    case BININT:
    case LONG1:
        push_signed(state, code == BININT ? 4 : cursor_integer(input, 1));
        break;
    case BINFLOAT:
        cursor_skip(input, 8);
        push(state, (pickle_value){.kind = PICKLE_OTHER});
        break;
    case SHORT_BINUNICODE:
    case SHORT_BINSTRING:
    case SHORT_BINBYTES:
        push_text(state, cursor_integer(input, 1));
        break;
    case BINUNICODE:
    case BINSTRING:
    case BINBYTES:
        push_text(state, cursor_integer(input, 4));
        break;
    case EMPTY_LIST:
    case EMPTY_SET:
    case EMPTY_DICT:
        push_chain(state, code == EMPTY_DICT ? PICKLE_DICT : PICKLE_LIST);
        break;
    case GLOBAL:
        push_spelled_global(state);
        break;
    default:
        return false;
    }
    return true;
}

/* The opcodes that combine objects. False for any other. */
static bool run_combination(machine *state, enum opcode code) {
    switch (code) {
    case EMPTY_TUPLE:
    case TUPLE:
        gather(state, PICKLE_TUPLE, code == TUPLE ? close_mark(state) : 0);
        break;
    case TUPLE1:
    case TUPLE2:
    case TUPLE3:
        gather(state, PICKLE_TUPLE, code - TUPLE1 + 1);
        break;
    case APPEND:
    case APPENDS:
    case ADDITEMS:
        add_items(state, PICKLE_LIST, code == APPEND ? 1 : close_mark(state));
        break;
    case SETITEM:
    case SETITEMS:
        add_items(state, PICKLE_DICT, code == SETITEM ? 2 : close_mark(state));
        break;
    case STACK_GLOBAL:
        push_stacked_global(state);
        break;
    case REDUCE:
    case NEWOBJ:
        describe_call(state);
        break;
    case BUILD:
        /* A state dict's attributes say nothing of its weights; a tensor's could. */
        pop(state, 1);
        if (peek(state).kind != PICKLE_DICT) {
            reject(state, "sets the state of something that is no dict");
        }
        break;
    case BINPERSID:
        push_persistent(state);
        break;
    default:
        return false;
    }
    return true;
}

static void run_bookkeeping(machine *state, enum opcode code) {
    cursor *input = state->input;
    switch (code) {
    case PROTO:
    case FRAME:
        cursor_skip(input, code == PROTO ? 1 : 8);
        break;
    case MARK:
        open_mark(state);
        break;
    case BINPUT:
    case LONG_BINPUT:
        memoize(state, cursor_integer(input, code == BINPUT ? 1 : 4));
        break;
    case MEMOIZE:
        memoize(state, state->memo.size / sizeof(pickle_value));
        break;
    case BINGET:
    case LONG_BINGET:
        recall(state, cursor_integer(input, code == BINGET ? 1 : 4));
        break;
    case INST:
        push_spelled_global(state); /* so that the refusal names it */
        reject(state, "makes an instance of a class");
        break;
    default:
        cursor_reject(input, "its pickle has the unsupported opcode 0x%02x at byte %" PRIu64, code,
                      input->position - 1);
    }
}

snug_status pickle_read(arena *memory, cursor *input, bool (*is_known_global)(const char *name),
                        pickle *found) {
    *found = (pickle){0};
    machine state = {.input = input,
                     .memory = memory,
                     .is_known_global = is_known_global,
                     .result = found,
                     .memo = {.book = memory->book}};
    state.stack = require(&state, ledger_alloc(memory->book, MAX_STACK * sizeof *state.stack));
    while (state.stack && input->status == SNUG_OK) {
        const enum opcode code = (enum opcode)cursor_integer(input, 1);
        if (code == STOP) {
            found->root = *pop(&state, 1);
            break;
        }
        if (!run_literal(&state, code) && !run_combination(&state, code)) {
            run_bookkeeping(&state, code);
        }
    }
    buffer_release(&state.memo);
    ledger_free(state.stack);
    return input->status;
}
