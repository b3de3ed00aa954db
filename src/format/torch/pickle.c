#include "format/torch/pickle.h"

#include <inttypes.h>
#include <stdio.h>

/* Python adds items in batches of a thousand, so real stacks are short. */
#define MAX_STACK 16384
#define MAX_MARKS 256
#define MAX_MEMO (1 << 20)
#define MAX_GLOBAL_BYTES 256
#define STOP_OPCODE '.'
#define ORDERED_DICT "collections.OrderedDict"

/* The pickle virtual machine. A failure sticks in the cursor, and later steps are harmless. */
typedef struct Unpickler {
    Cursor *cursor;
    Arena *arena;
    bool (*is_known_global)(const char *name);
    Pickle *result;
    PickleValue *stack;
    uint32_t depth;
    uint32_t marks[MAX_MARKS], mark_count;
    Buffer memo;      /* an array of PickleValue */
    uint64_t operand; /* the argument of the running opcode; see OperandSource */
} Unpickler;

bool pickle_is(const PickleValue *item, PickleKind kind, const char *text) {
    return item->kind == kind && item->count == strlen(text) && strcmp(item->text, text) == 0;
}

static void *check_allocation(Unpickler *vm, void *memory) {
    if (!memory && vm->cursor->status == SNUG_OK) {
        vm->cursor->status = FAIL_MEMORY(vm->arena->ledger, "a pickle", vm->cursor->error);
    }
    return memory;
}

static void *allocate(Unpickler *vm, uint64_t bytes) {
    return check_allocation(vm, arena_alloc(vm->arena, bytes));
}

static void reject(Unpickler *vm, const char *what) {
    cursor_reject(vm->cursor, "its pickle %s near byte %" PRIu64, what, vm->cursor->position);
}

static void push(Unpickler *vm, PickleValue item) {
    if (vm->depth == MAX_STACK) {
        reject(vm, "overflows its stack");
    } else {
        vm->stack[vm->depth++] = item;
    }
}

/* Takes the top `count` items off the stack. They stay readable until the next push. */
static const PickleValue *pop(Unpickler *vm, uint32_t count) {
    static const PickleValue nothing[3];
    const uint32_t floor = vm->mark_count > 0 ? vm->marks[vm->mark_count - 1] : 0;
    if (vm->depth - floor < count) {
        reject(vm, "takes from an empty stack");
        return nothing;
    }
    vm->depth -= count;
    return vm->stack + vm->depth;
}

static PickleValue peek(Unpickler *vm) {
    const PickleValue top = *pop(vm, 1);
    push(vm, top);
    return top;
}

static void open_mark(Unpickler *vm) {
    if (vm->mark_count == MAX_MARKS) {
        reject(vm, "nests too deeply");
    } else {
        vm->marks[vm->mark_count++] = vm->depth;
    }
}

/* Pops the latest MARK, and returns the number of items that were pushed after it. */
static uint32_t close_mark(Unpickler *vm) {
    if (vm->mark_count == 0) {
        reject(vm, "lacks a mark");
        return 0;
    }
    return vm->depth - vm->marks[--vm->mark_count];
}

/* ---- What the opcodes do ---- */

static void push_integer(Unpickler *vm) {
    push(vm, (PickleValue){.kind = PICKLE_INTEGER, .integer = (int64_t)vm->operand});
}

static void push_float(Unpickler *vm) {
    push(vm, (PickleValue){.kind = PICKLE_OTHER});
}

static void push_text(Unpickler *vm) {
    const uint64_t length = vm->operand;
    if (length > vm->cursor->limit - vm->cursor->position) {
        reject(vm, "is cut off inside a string");
        return;
    }
    char *text = allocate(vm, length + 1);
    if (text) {
        cursor_read(vm->cursor, text, length);
        push(vm, (PickleValue){.kind = PICKLE_TEXT, .count = (uint32_t)length, .text = text});
    }
}

/* Reads a signed integer of `vm->operand` bytes. One of more than 8 bytes is pushed as text. */
static void push_signed(Unpickler *vm) {
    if (vm->operand > sizeof(int64_t)) {
        push_text(vm);
        return;
    }
    const uint64_t sign = vm->operand > 0 ? UINT64_C(1) << (8 * vm->operand - 1) : 0;
    vm->operand = (cursor_integer(vm->cursor, vm->operand) ^ sign) - sign;
    push_integer(vm);
}

/* Replaces the top `count` items by one that holds them. */
static void gather(Unpickler *vm, PickleKind kind, uint32_t count) {
    const PickleValue *top = pop(vm, count);
    PickleValue *items = allocate(vm, count * sizeof *items);
    if (items) {
        memcpy(items, top, count * sizeof *items);
        push(vm, (PickleValue){.kind = kind, .count = count, .items = items});
    }
}

static void push_tuple(Unpickler *vm) {
    gather(vm, PICKLE_TUPLE, (uint32_t)vm->operand);
}

/* Pushes None, an empty list or an empty dict: `vm->operand` is the PickleKind. */
static void push_empty(Unpickler *vm) {
    PickleChain *chain = vm->operand != PICKLE_NONE ? allocate(vm, sizeof *chain) : NULL;
    push(vm, (PickleValue){.kind = chain ? (PickleKind)vm->operand : PICKLE_NONE, .chain = chain});
}

static void extend_chain(Unpickler *vm, PickleChain *chain, PickleValue key, PickleValue item) {
    PickleLink *link = allocate(vm, sizeof *link);
    if (link) {
        *link = (PickleLink){.key = key, .value = item};
        *(chain->last ? &chain->last->next : &chain->first) = link;
        chain->last = link;
        chain->count++;
    }
}

/* Moves the top `count` items into the list or dict below them. */
static void add_items(Unpickler *vm, PickleKind kind, uint32_t count) {
    const PickleValue *items = pop(vm, count);
    const PickleValue container = peek(vm);
    const uint32_t step = kind == PICKLE_DICT ? 2 : 1;
    if (container.kind != kind || count % step != 0) {
        reject(vm, "adds items to something that takes none");
        return;
    }
    for (uint32_t i = 0; i < count; i += step) {
        extend_chain(vm, container.chain, step == 2 ? items[i] : (PickleValue){0},
                     items[i + step - 1]);
    }
}

static void append_items(Unpickler *vm) {
    add_items(vm, PICKLE_LIST, (uint32_t)vm->operand);
}

static void set_items(Unpickler *vm) {
    add_items(vm, PICKLE_DICT, (uint32_t)vm->operand);
}

static void memoize(Unpickler *vm) {
    const uint64_t index = vm->operand;
    const size_t needed = (index + 1) * sizeof(PickleValue), held = vm->memo.size;
    if (index >= MAX_MEMO) {
        reject(vm, "remembers too many objects");
        return;
    }
    if (held == 0 || needed > held) {
        void *added = check_allocation(vm, buffer_extend(&vm->memo, needed - held));
        if (!added) {
            return;
        }
        memset(added, 0, needed - held);
    }
    ((PickleValue *)vm->memo.data)[index] = peek(vm);
}

static void push_memoized(Unpickler *vm) {
    if (vm->operand >= vm->memo.size / sizeof(PickleValue)) {
        reject(vm, "recalls an unknown object");
    } else {
        push(vm, ((const PickleValue *)vm->memo.data)[vm->operand]);
    }
}

static void push_global(Unpickler *vm, const char *module, const char *member) {
    Cursor *cursor = vm->cursor;
    char name[2 * MAX_GLOBAL_BYTES];
    snprintf(name, sizeof name, "%s.%s", module, member);
    if (cursor->status == SNUG_OK && strcmp(name, ORDERED_DICT) != 0 &&
        !vm->is_known_global(name)) {
        cursor->status =
            FAIL(cursor->error, SNUG_BAD_MODEL,
                 "%s refers to the Python global %s, which is not part of a plain state "
                 "dict; nothing was executed. Use a safetensors version or, if you "
                 "trust the file, save only its state_dict() again",
                 cursor->file->path, name);
    }
    const char *text = check_allocation(vm, arena_copy_text(vm->arena, name, strlen(name)));
    if (text) {
        push(vm,
             (PickleValue){.kind = PICKLE_GLOBAL, .count = (uint32_t)strlen(text), .text = text});
    }
}

static void read_line(Unpickler *vm, char line[MAX_GLOBAL_BYTES]) {
    for (size_t length = 0; length < MAX_GLOBAL_BYTES; length++) {
        line[length] = (char)cursor_integer(vm->cursor, 1);
        if (line[length] == '\n') {
            line[length] = '\0';
            return;
        }
    }
    line[0] = '\0';
    reject(vm, "names a global without end");
}

static void push_inline_global(Unpickler *vm) {
    char module[MAX_GLOBAL_BYTES], member[MAX_GLOBAL_BYTES];
    read_line(vm, module);
    read_line(vm, member);
    push_global(vm, module, member);
}

static void push_global_from_stack(Unpickler *vm) {
    const PickleValue *names = pop(vm, 2);
    if (names[0].kind != PICKLE_TEXT || names[1].kind != PICKLE_TEXT) {
        reject(vm, "names a global without text");
    } else {
        push_global(vm, names[0].text, names[1].text);
    }
}

static void push_call(Unpickler *vm) {
    const PickleValue *call = pop(vm, 2);
    if (call[0].kind != PICKLE_GLOBAL || call[1].kind != PICKLE_TUPLE) {
        reject(vm, "calls something that is no global");
    } else if (pickle_is(call, PICKLE_GLOBAL, ORDERED_DICT) && call[1].count == 0) {
        vm->operand = PICKLE_DICT;
        push_empty(vm);
    } else {
        vm->depth += 2;
        gather(vm, PICKLE_CALL, 2);
    }
}

static void push_persistent(Unpickler *vm) {
    PickleValue id = *pop(vm, 1);
    if (id.kind != PICKLE_TUPLE) {
        reject(vm, "has a persistent id that is no tuple");
        return;
    }
    id.kind = PICKLE_PERSISTENT;
    extend_chain(vm, &vm->result->persistent_ids, (PickleValue){0}, id);
    push(vm, id);
}

/* BUILD sets an object's attributes. It is ignored for a dict, and refused for anything else. */
static void set_state(Unpickler *vm) {
    pop(vm, 1);
    if (peek(vm).kind != PICKLE_DICT) {
        reject(vm, "sets the state of something that is no dict");
    }
}

static void refuse_instance(Unpickler *vm) {
    push_inline_global(vm); /* lets the refusal name the class */
    reject(vm, "makes an instance of a class");
}

static void skip_bytes(Unpickler *vm) {
    cursor_skip(vm->cursor, vm->operand);
}

typedef enum OperandSource {
    FIXED,   /* the operand is the `number` in the opcode's table entry */
    INLINE,  /* it is an unsigned integer of `number` bytes, which follows the opcode */
    MARKED,  /* it is the number of items that were pushed after the latest MARK */
    MEMO_END /* it is the first unused index of the memo */
} OperandSource;

/* The comments give the names that the opcodes have in Python's pickletools. */
static const struct Opcode {
    void (*run)(Unpickler *vm);
    OperandSource source;
    uint8_t number;
} opcodes[256] = {
    ['a'] = {append_items, FIXED, 1},            /* APPEND */
    ['e'] = {append_items, MARKED, 0},           /* APPENDS */
    [0x90] = {append_items, MARKED, 0},          /* ADDITEMS */
    ['q'] = {memoize, INLINE, 1},                /* BINPUT */
    ['r'] = {memoize, INLINE, 4},                /* LONG_BINPUT */
    [0x94] = {memoize, MEMO_END, 0},             /* MEMOIZE */
    ['('] = {open_mark, FIXED, 0},               /* MARK */
    ['R'] = {push_call, FIXED, 0},               /* REDUCE */
    [0x81] = {push_call, FIXED, 0},              /* NEWOBJ */
    ['N'] = {push_empty, FIXED, PICKLE_NONE},    /* NONE */
    [']'] = {push_empty, FIXED, PICKLE_LIST},    /* EMPTY_LIST */
    ['}'] = {push_empty, FIXED, PICKLE_DICT},    /* EMPTY_DICT */
    [0x8f] = {push_empty, FIXED, PICKLE_LIST},   /* EMPTY_SET */
    ['G'] = {push_float, INLINE, 8},             /* BINFLOAT */
    [0x93] = {push_global_from_stack, FIXED, 0}, /* STACK_GLOBAL */
    ['c'] = {push_inline_global, FIXED, 0},      /* GLOBAL */
    ['K'] = {push_integer, INLINE, 1},           /* BININT1 */
    ['M'] = {push_integer, INLINE, 2},           /* BININT2 */
    [0x88] = {push_integer, FIXED, 1},           /* NEWTRUE */
    [0x89] = {push_integer, FIXED, 0},           /* NEWFALSE */
    ['h'] = {push_memoized, INLINE, 1},          /* BINGET */
    ['j'] = {push_memoized, INLINE, 4},          /* LONG_BINGET */
    ['Q'] = {push_persistent, FIXED, 0},         /* BINPERSID */
    ['J'] = {push_signed, FIXED, 4},             /* BININT */
    [0x8a] = {push_signed, INLINE, 1},           /* LONG1 */
    ['B'] = {push_text, INLINE, 4},              /* BINBYTES */
    ['C'] = {push_text, INLINE, 1},              /* SHORT_BINBYTES */
    ['T'] = {push_text, INLINE, 4},              /* BINSTRING */
    ['U'] = {push_text, INLINE, 1},              /* SHORT_BINSTRING */
    ['X'] = {push_text, INLINE, 4},              /* BINUNICODE */
    [0x8c] = {push_text, INLINE, 1},             /* SHORT_BINUNICODE */
    [')'] = {push_tuple, FIXED, 0},              /* EMPTY_TUPLE */
    ['t'] = {push_tuple, MARKED, 0},             /* TUPLE */
    [0x85] = {push_tuple, FIXED, 1},             /* TUPLE1 */
    [0x86] = {push_tuple, FIXED, 2},             /* TUPLE2 */
    [0x87] = {push_tuple, FIXED, 3},             /* TUPLE3 */
    ['i'] = {refuse_instance, FIXED, 0},         /* INST */
    ['s'] = {set_items, FIXED, 2},               /* SETITEM */
    ['u'] = {set_items, MARKED, 0},              /* SETITEMS */
    ['b'] = {set_state, FIXED, 0},               /* BUILD */
    [0x80] = {skip_bytes, FIXED, 1},             /* PROTO */
    [0x95] = {skip_bytes, FIXED, 8},             /* FRAME */
};

static void run_opcode(Unpickler *vm, const struct Opcode *opcode) {
    vm->operand = opcode->source == INLINE     ? cursor_integer(vm->cursor, opcode->number)
                  : opcode->source == MARKED   ? close_mark(vm)
                  : opcode->source == MEMO_END ? vm->memo.size / sizeof(PickleValue)
                                               : opcode->number;
    opcode->run(vm);
}

snug_status pickle_read(Arena *arena, Cursor *cursor, bool (*is_known_global)(const char *name),
                        Pickle *pickle) {
    *pickle = (Pickle){0};
    Unpickler vm = {.cursor = cursor,
                    .arena = arena,
                    .is_known_global = is_known_global,
                    .result = pickle,
                    .memo = {.ledger = arena->ledger}};
    vm.stack = check_allocation(&vm, ledger_alloc(arena->ledger, MAX_STACK * sizeof *vm.stack));
    while (vm.stack && cursor->status == SNUG_OK) {
        const uint8_t code = (uint8_t)cursor_integer(cursor, 1);
        if (code == STOP_OPCODE) {
            pickle->root = *pop(&vm, 1);
            break;
        }
        if (opcodes[code].run) {
            run_opcode(&vm, &opcodes[code]);
        } else {
            cursor_reject(cursor, "its pickle has the unsupported opcode 0x%02x at byte %" PRIu64,
                          code, cursor->position - 1);
        }
    }
    buffer_release(&vm.memo);
    ledger_free(vm.stack);
    return cursor->status;
}
