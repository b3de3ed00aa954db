#include "format/torch/pickle.h"

#include <inttypes.h>
#include <stdio.h>

/* Python adds items in batches of a thousand, so real stacks are short. */
#define MAX_STACK 16384
#define MAX_MARKS 256
#define MAX_MEMO (1 << 20)
#define MAX_GLOBAL_BYTES 256
#define ORDERED_DICT "collections.OrderedDict"

/* The opcodes have the names that Python's pickletools gives them. */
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

/* The pickle virtual machine. A failure sticks in the cursor, and later steps are harmless. */
typedef struct Unpickler {
    Cursor *cursor;
    Arena *arena;
    bool (*is_known_global)(const char *name);
    Pickle *result;
    PickleValue *stack;
    uint32_t depth;
    uint32_t marks[MAX_MARKS], mark_count;
    Buffer memo; /* an array of PickleValue */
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
    return check_allocation(vm, arena_alloc(vm->arena, size_max(bytes, 1)));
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

static void push_integer(Unpickler *vm, int64_t integer) {
    push(vm, (PickleValue){.kind = PICKLE_INTEGER, .integer = integer});
}

static void push_text(Unpickler *vm, uint64_t length) {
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

static void push_signed(Unpickler *vm, uint64_t bytes) {
    if (bytes > sizeof(int64_t)) {
        push_text(vm, bytes);
        return;
    }
    const uint64_t sign = bytes > 0 ? UINT64_C(1) << (8 * bytes - 1) : 0;
    push_integer(vm, (int64_t)((cursor_integer(vm->cursor, bytes) ^ sign) - sign));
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

static void push_container(Unpickler *vm, PickleKind kind) {
    PickleChain *chain = allocate(vm, sizeof *chain);
    if (chain) {
        push(vm, (PickleValue){.kind = kind, .chain = chain});
    }
}

static void extend_chain(Unpickler *vm, PickleChain *chain, PickleValue key, PickleValue item) {
    PickleLink *link = allocate(vm, sizeof *link);
    if (link) {
        *link = (PickleLink){.key = key, .value = item};
        *(chain->last ? &chain->last->next : &chain->first) = link;
        chain->last = link;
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

static void memoize(Unpickler *vm, uint64_t index) {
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

static void push_memoized(Unpickler *vm, uint64_t index) {
    if (index >= vm->memo.size / sizeof(PickleValue)) {
        reject(vm, "recalls an unknown object");
    } else {
        push(vm, ((const PickleValue *)vm->memo.data)[index]);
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
        push_container(vm, PICKLE_DICT);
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

/* Runs an opcode that pushes a new object. Returns false for any other opcode. */
static bool run_literal(Unpickler *vm, enum Opcode code) {
    Cursor *cursor = vm->cursor;
    switch (code) {
    case NONE:
        push(vm, (PickleValue){.kind = PICKLE_NONE});
        break;
    case NEWTRUE:
    case NEWFALSE:
        push_integer(vm, code == NEWTRUE);
        break;
    case BININT1:
    case BININT2:
        push_integer(vm, (int64_t)cursor_integer(cursor, code == BININT1 ? 1 : 2));
        break;
    case BININT:
    case LONG1:
        push_signed(vm, code == BININT ? 4 : cursor_integer(cursor, 1));
        break;
    case BINFLOAT:
        cursor_skip(cursor, 8);
        push(vm, (PickleValue){.kind = PICKLE_OTHER});
        break;
    case SHORT_BINUNICODE:
    case SHORT_BINSTRING:
    case SHORT_BINBYTES:
        push_text(vm, cursor_integer(cursor, 1));
        break;
    case BINUNICODE:
    case BINSTRING:
    case BINBYTES:
        push_text(vm, cursor_integer(cursor, 4));
        break;
    case EMPTY_LIST:
    case EMPTY_SET:
    case EMPTY_DICT:
        push_container(vm, code == EMPTY_DICT ? PICKLE_DICT : PICKLE_LIST);
        break;
    case GLOBAL:
        push_inline_global(vm);
        break;
    default:
        return false;
    }
    return true;
}

/* Runs an opcode that combines objects. Returns false for any other opcode. */
static bool run_combination(Unpickler *vm, enum Opcode code) {
    switch (code) {
    case EMPTY_TUPLE:
    case TUPLE:
        gather(vm, PICKLE_TUPLE, code == TUPLE ? close_mark(vm) : 0);
        break;
    case TUPLE1:
    case TUPLE2:
    case TUPLE3:
        gather(vm, PICKLE_TUPLE, code - TUPLE1 + 1);
        break;
    case APPEND:
    case APPENDS:
    case ADDITEMS:
        add_items(vm, PICKLE_LIST, code == APPEND ? 1 : close_mark(vm));
        break;
    case SETITEM:
    case SETITEMS:
        add_items(vm, PICKLE_DICT, code == SETITEM ? 2 : close_mark(vm));
        break;
    case STACK_GLOBAL:
        push_global_from_stack(vm);
        break;
    case REDUCE:
    case NEWOBJ:
        push_call(vm);
        break;
    case BUILD:
        /* A dict's attributes never affect weights. A tensor's could, so those are refused. */
        pop(vm, 1);
        if (peek(vm).kind != PICKLE_DICT) {
            reject(vm, "sets the state of something that is no dict");
        }
        break;
    case BINPERSID:
        push_persistent(vm);
        break;
    default:
        return false;
    }
    return true;
}

static void run_bookkeeping(Unpickler *vm, enum Opcode code) {
    Cursor *cursor = vm->cursor;
    switch (code) {
    case PROTO:
    case FRAME:
        cursor_skip(cursor, code == PROTO ? 1 : 8);
        break;
    case MARK:
        open_mark(vm);
        break;
    case BINPUT:
    case LONG_BINPUT:
        memoize(vm, cursor_integer(cursor, code == BINPUT ? 1 : 4));
        break;
    case MEMOIZE:
        memoize(vm, vm->memo.size / sizeof(PickleValue));
        break;
    case BINGET:
    case LONG_BINGET:
        push_memoized(vm, cursor_integer(cursor, code == BINGET ? 1 : 4));
        break;
    case INST:
        push_inline_global(vm); /* lets the refusal name the class */
        reject(vm, "makes an instance of a class");
        break;
    default:
        cursor_reject(cursor, "its pickle has the unsupported opcode 0x%02x at byte %" PRIu64, code,
                      cursor->position - 1);
    }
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
        const enum Opcode code = (enum Opcode)cursor_integer(cursor, 1);
        if (code == STOP) {
            pickle->root = *pop(&vm, 1);
            break;
        }
        if (!run_literal(&vm, code) && !run_combination(&vm, code)) {
            run_bookkeeping(&vm, code);
        }
    }
    buffer_release(&vm.memo);
    ledger_free(vm.stack);
    return cursor->status;
}
