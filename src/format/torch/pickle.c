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
enum Opcode {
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
typedef struct Machine {
    Cursor *cursor;
    Arena *arena;
    bool (*is_known_global)(const char *name);
    Pickle *result;
    PickleValue *stack;
    uint32_t depth;
    uint32_t marks[MAX_MARKS], mark_count;
    Buffer memo; /* pickle_value */
} Machine;

bool pickle_is(const PickleValue *item, PickleKind kind, const char *text) {
    return item->kind == kind && item->count == strlen(text) && strcmp(item->text, text) == 0;
}

static void *require(Machine *machine, void *memory) {
    if (!memory && machine->cursor->status == SNUG_OK) {
        machine->cursor->status =
            FAIL_MEMORY(machine->arena->ledger, "a pickle", machine->cursor->error);
    }
    return memory;
}

static void *allocate(Machine *machine, uint64_t bytes) {
    return require(machine, arena_alloc(machine->arena, size_max(bytes, 1)));
}

static void reject(Machine *machine, const char *what) {
    cursor_reject(machine->cursor, "its pickle %s near byte %" PRIu64, what,
                  machine->cursor->position);
}

static void push(Machine *machine, PickleValue item) {
    if (machine->depth == MAX_STACK) {
        reject(machine, "overflows its stack");
    } else {
        machine->stack[machine->depth++] = item;
    }
}

/* Takes the top `count` items off the stack. They stay readable until the next push. */
static const PickleValue *pop(Machine *machine, uint32_t count) {
    static const PickleValue nothing[3];
    const uint32_t floor = machine->mark_count > 0 ? machine->marks[machine->mark_count - 1] : 0;
    if (machine->depth - floor < count) {
        reject(machine, "takes from an empty stack");
        return nothing;
    }
    machine->depth -= count;
    return machine->stack + machine->depth;
}

static PickleValue peek(Machine *machine) {
    const PickleValue top = *pop(machine, 1);
    push(machine, top);
    return top;
}

static void open_mark(Machine *machine) {
    if (machine->mark_count == MAX_MARKS) {
        reject(machine, "nests too deeply");
    } else {
        machine->marks[machine->mark_count++] = machine->depth;
    }
}

/* Returns the number of items above the mark. */
static uint32_t close_mark(Machine *machine) {
    if (machine->mark_count == 0) {
        reject(machine, "lacks a mark");
        return 0;
    }
    return machine->depth - machine->marks[--machine->mark_count];
}

static void push_integer(Machine *machine, int64_t integer) {
    push(machine, (PickleValue){.kind = PICKLE_INTEGER, .integer = integer});
}

static void push_text(Machine *machine, uint64_t length) {
    if (length > machine->cursor->limit - machine->cursor->position) {
        reject(machine, "is cut off inside a string");
        return;
    }
    char *text = allocate(machine, length + 1);
    if (text) {
        cursor_read(machine->cursor, text, length);
        push(machine, (PickleValue){.kind = PICKLE_TEXT, .count = (uint32_t)length, .text = text});
    }
}

static void push_signed(Machine *machine, uint64_t bytes) {
    if (bytes > sizeof(int64_t)) {
        push_text(machine, bytes);
        return;
    }
    const uint64_t sign = bytes > 0 ? UINT64_C(1) << (8 * bytes - 1) : 0;
    push_integer(machine, (int64_t)((cursor_integer(machine->cursor, bytes) ^ sign) - sign));
}

/* Replaces the top `count` items by one that holds them. */
static void gather(Machine *machine, PickleKind kind, uint32_t count) {
    const PickleValue *top = pop(machine, count);
    PickleValue *items = allocate(machine, count * sizeof *items);
    if (items) {
        memcpy(items, top, count * sizeof *items);
        push(machine, (PickleValue){.kind = kind, .count = count, .items = items});
    }
}

static void push_chain(Machine *machine, PickleKind kind) {
    PickleChain *chain = allocate(machine, sizeof *chain);
    if (chain) {
        push(machine, (PickleValue){.kind = kind, .chain = chain});
    }
}

static void extend_chain(Machine *machine, PickleChain *chain, PickleValue key, PickleValue item) {
    PickleLink *link = allocate(machine, sizeof *link);
    if (link) {
        *link = (PickleLink){.key = key, .value = item};
        *(chain->last ? &chain->last->next : &chain->first) = link;
        chain->last = link;
    }
}

/* Moves the top `count` items into the list or dict below them. */
static void add_items(Machine *machine, PickleKind kind, uint32_t count) {
    const PickleValue *items = pop(machine, count);
    const PickleValue container = peek(machine);
    const uint32_t step = kind == PICKLE_DICT ? 2 : 1;
    if (container.kind != kind || count % step != 0) {
        reject(machine, "adds items to something that takes none");
        return;
    }
    for (uint32_t i = 0; i < count; i += step) {
        extend_chain(machine, container.chain, step == 2 ? items[i] : (PickleValue){0},
                     items[i + step - 1]);
    }
}

static void memoize(Machine *machine, uint64_t index) {
    const size_t needed = (index + 1) * sizeof(PickleValue), held = machine->memo.size;
    if (index >= MAX_MEMO) {
        reject(machine, "remembers too many objects");
        return;
    }
    if (held == 0 || needed > held) {
        void *added = require(machine, buffer_extend(&machine->memo, needed - held));
        if (!added) {
            return;
        }
        memset(added, 0, needed - held);
    }
    ((PickleValue *)machine->memo.data)[index] = peek(machine);
}

static void recall(Machine *machine, uint64_t index) {
    if (index >= machine->memo.size / sizeof(PickleValue)) {
        reject(machine, "recalls an unknown object");
    } else {
        push(machine, ((const PickleValue *)machine->memo.data)[index]);
    }
}

static void push_global(Machine *machine, const char *module, const char *member) {
    Cursor *cursor = machine->cursor;
    char name[2 * MAX_GLOBAL_BYTES];
    snprintf(name, sizeof name, "%s.%s", module, member);
    if (cursor->status == SNUG_OK && strcmp(name, ORDERED_DICT) != 0 &&
        !machine->is_known_global(name)) {
        cursor->status =
            FAIL(cursor->error, SNUG_BAD_MODEL,
                 "%s refers to the Python global %s, which is not part of a plain state "
                 "dict; nothing was executed. Use a safetensors version or, if you "
                 "trust the file, save only its state_dict() again",
                 cursor->file->path, name);
    }
    const char *text = require(machine, arena_copy_text(machine->arena, name, strlen(name)));
    if (text) {
        push(machine,
             (PickleValue){.kind = PICKLE_GLOBAL, .count = (uint32_t)strlen(text), .text = text});
    }
}

static void read_line(Machine *machine, char line[MAX_GLOBAL_BYTES]) {
    for (size_t length = 0; length < MAX_GLOBAL_BYTES; length++) {
        line[length] = (char)cursor_integer(machine->cursor, 1);
        if (line[length] == '\n') {
            line[length] = '\0';
            return;
        }
    }
    line[0] = '\0';
    reject(machine, "names a global without end");
}

static void push_spelled_global(Machine *machine) {
    char module[MAX_GLOBAL_BYTES], member[MAX_GLOBAL_BYTES];
    read_line(machine, module);
    read_line(machine, member);
    push_global(machine, module, member);
}

static void push_stacked_global(Machine *machine) {
    const PickleValue *names = pop(machine, 2);
    if (names[0].kind != PICKLE_TEXT || names[1].kind != PICKLE_TEXT) {
        reject(machine, "names a global without text");
    } else {
        push_global(machine, names[0].text, names[1].text);
    }
}

static void describe_call(Machine *machine) {
    const PickleValue *call = pop(machine, 2);
    if (call[0].kind != PICKLE_GLOBAL || call[1].kind != PICKLE_TUPLE) {
        reject(machine, "calls something that is no global");
    } else if (pickle_is(call, PICKLE_GLOBAL, ORDERED_DICT) && call[1].count == 0) {
        push_chain(machine, PICKLE_DICT);
    } else {
        machine->depth += 2;
        gather(machine, PICKLE_CALL, 2);
    }
}

static void push_persistent(Machine *machine) {
    PickleValue id = *pop(machine, 1);
    if (id.kind != PICKLE_TUPLE) {
        reject(machine, "has a persistent id that is no tuple");
        return;
    }
    id.kind = PICKLE_PERSISTENT;
    extend_chain(machine, &machine->result->persistent_ids, (PickleValue){0}, id);
    push(machine, id);
}

/* The opcodes that push a new object. False for any other. */
static bool run_literal(Machine *machine, enum Opcode code) {
    Cursor *cursor = machine->cursor;
    switch (code) {
    case NONE:
        push(machine, (PickleValue){.kind = PICKLE_NONE});
        break;
    case NEWTRUE:
    case NEWFALSE:
        push_integer(machine, code == NEWTRUE);
        break;
    case BININT1:
    case BININT2:
        push_integer(machine, (int64_t)cursor_integer(cursor, code == BININT1 ? 1 : 2));
        break;
    case BININT:
    case LONG1:
        push_signed(machine, code == BININT ? 4 : cursor_integer(cursor, 1));
        break;
    case BINFLOAT:
        cursor_skip(cursor, 8);
        push(machine, (PickleValue){.kind = PICKLE_OTHER});
        break;
    case SHORT_BINUNICODE:
    case SHORT_BINSTRING:
    case SHORT_BINBYTES:
        push_text(machine, cursor_integer(cursor, 1));
        break;
    case BINUNICODE:
    case BINSTRING:
    case BINBYTES:
        push_text(machine, cursor_integer(cursor, 4));
        break;
    case EMPTY_LIST:
    case EMPTY_SET:
    case EMPTY_DICT:
        push_chain(machine, code == EMPTY_DICT ? PICKLE_DICT : PICKLE_LIST);
        break;
    case GLOBAL:
        push_spelled_global(machine);
        break;
    default:
        return false;
    }
    return true;
}

/* The opcodes that combine objects. False for any other. */
static bool run_combination(Machine *machine, enum Opcode code) {
    switch (code) {
    case EMPTY_TUPLE:
    case TUPLE:
        gather(machine, PICKLE_TUPLE, code == TUPLE ? close_mark(machine) : 0);
        break;
    case TUPLE1:
    case TUPLE2:
    case TUPLE3:
        gather(machine, PICKLE_TUPLE, code - TUPLE1 + 1);
        break;
    case APPEND:
    case APPENDS:
    case ADDITEMS:
        add_items(machine, PICKLE_LIST, code == APPEND ? 1 : close_mark(machine));
        break;
    case SETITEM:
    case SETITEMS:
        add_items(machine, PICKLE_DICT, code == SETITEM ? 2 : close_mark(machine));
        break;
    case STACK_GLOBAL:
        push_stacked_global(machine);
        break;
    case REDUCE:
    case NEWOBJ:
        describe_call(machine);
        break;
    case BUILD:
        /* A state dict's attributes say nothing of its weights; a tensor's could. */
        pop(machine, 1);
        if (peek(machine).kind != PICKLE_DICT) {
            reject(machine, "sets the state of something that is no dict");
        }
        break;
    case BINPERSID:
        push_persistent(machine);
        break;
    default:
        return false;
    }
    return true;
}

static void run_bookkeeping(Machine *machine, enum Opcode code) {
    Cursor *cursor = machine->cursor;
    switch (code) {
    case PROTO:
    case FRAME:
        cursor_skip(cursor, code == PROTO ? 1 : 8);
        break;
    case MARK:
        open_mark(machine);
        break;
    case BINPUT:
    case LONG_BINPUT:
        memoize(machine, cursor_integer(cursor, code == BINPUT ? 1 : 4));
        break;
    case MEMOIZE:
        memoize(machine, machine->memo.size / sizeof(PickleValue));
        break;
    case BINGET:
    case LONG_BINGET:
        recall(machine, cursor_integer(cursor, code == BINGET ? 1 : 4));
        break;
    case INST:
        push_spelled_global(machine); /* so that the refusal names it */
        reject(machine, "makes an instance of a class");
        break;
    default:
        cursor_reject(cursor, "its pickle has the unsupported opcode 0x%02x at byte %" PRIu64, code,
                      cursor->position - 1);
    }
}

snug_status pickle_read(Arena *arena, Cursor *cursor, bool (*is_known_global)(const char *name),
                        Pickle *found) {
    *found = (Pickle){0};
    Machine machine = {.cursor = cursor,
                       .arena = arena,
                       .is_known_global = is_known_global,
                       .result = found,
                       .memo = {.ledger = arena->ledger}};
    machine.stack =
        require(&machine, ledger_alloc(arena->ledger, MAX_STACK * sizeof *machine.stack));
    while (machine.stack && cursor->status == SNUG_OK) {
        const enum Opcode code = (enum Opcode)cursor_integer(cursor, 1);
        if (code == STOP) {
            found->root = *pop(&machine, 1);
            break;
        }
        if (!run_literal(&machine, code) && !run_combination(&machine, code)) {
            run_bookkeeping(&machine, code);
        }
    }
    buffer_release(&machine.memo);
    ledger_free(machine.stack);
    return cursor->status;
}
