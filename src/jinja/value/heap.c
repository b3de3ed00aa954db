#include "jinja/value/heap.h"

#include <stdarg.h>
#include <stdio.h>

#define LEAST_GARBAGE_BYTES (128 * KIB)
#define BYTES_PER_STEP 32
#define STEPS_PER_CELL 4

static _Noreturn void jump_out(Renderer *renderer, snug_status status) {
    if (renderer->line > 0) {
        error_prefix(renderer->error, "line %u", renderer->line);
    }
    renderer->status = status;
    longjmp(renderer->failure, 1);
}

void render_fail(Renderer *renderer, const char *format, ...) {
    char message[800];
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    jump_out(renderer, FAIL(renderer->error, SNUG_BAD_USAGE, "%s", message));
}

void render_exceed(Renderer *renderer, const char *format, ...) {
    char limit[64];
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(limit, sizeof limit, format, arguments);
    va_end(arguments);
    renderer->hit_limit = true;
    render_fail(renderer, "the template passed its limit of %s", limit);
}

void render_spend(Renderer *renderer, uint64_t steps) {
    renderer->steps = size_add(renderer->steps, steps);
    if (renderer->steps > JINJA_MAX_STEPS) {
        render_exceed(renderer, "%d steps", JINJA_MAX_STEPS);
    }
}

void render_spend_bytes(Renderer *renderer, uint64_t bytes) {
    render_spend(renderer, 1 + bytes / BYTES_PER_STEP);
}

void render_enter(Renderer *renderer) {
    render_spend(renderer, 1);
    if (++renderer->depth > JINJA_MAX_DEPTH) {
        render_exceed(renderer, "%d levels of nesting", JINJA_MAX_DEPTH);
    }
}

void render_leave(Renderer *renderer) {
    renderer->depth--;
}

static void reach(Cell *found, Cell **to_scan) {
    if (found != NULL && !found->is_reached) {
        found->is_reached = true;
        found->next_to_scan = *to_scan;
        *to_scan = found;
    }
}

/* The collector's mark phase, with `renderer->pins` as roots. Returns the references followed. */
static uint64_t reach_all(const Renderer *renderer) {
    Cell *const *pins = renderer->pins.data;
    Cell *to_scan = NULL;
    uint64_t followed = heap_height(renderer);
    for (size_t i = 0; i < heap_height(renderer); i++) {
        reach(pins[i], &to_scan);
    }
    while (to_scan != NULL) {
        const Cell *scanned = to_scan;
        const Datum *items = scanned->contents.data;
        const size_t count = scanned->is_text ? 0 : scanned->contents.size / sizeof *items;
        to_scan = scanned->next_to_scan;
        reach(scanned->scope, &to_scan);
        for (size_t i = 0; i < count; i++) {
            reach(items[i].owner, &to_scan);
        }
        followed += count;
    }
    return followed;
}

static void sweep(Renderer *renderer) {
    for (Cell **link = &renderer->cells; *link != NULL;) {
        Cell *swept = *link;
        if (swept->is_reached) {
            swept->is_reached = false;
            link = &swept->older;
        } else {
            *link = swept->older;
            buffer_release(&swept->contents);
            buffer_release(&swept->marks);
            ledger_free(swept);
        }
    }
}

static void collect(Renderer *renderer) {
    const uint64_t followed = reach_all(renderer);
    sweep(renderer);
    const uint64_t used = atomic_load(&renderer->ledger->used);
    renderer->collect_at = used + size_max(used / 4, LEAST_GARBAGE_BYTES);
    render_spend(renderer, followed / 2);
}

static _Noreturn void fail_for_memory(Renderer *renderer) {
    renderer->hit_limit = true;
    jump_out(renderer, FAIL_MEMORY(renderer->ledger, "the template", renderer->error));
}

static void *extend_or_collect(Renderer *renderer, Buffer *array, size_t bytes) {
    void *added = buffer_extend(array, bytes);
    if (added == NULL) {
        collect(renderer);
        added = buffer_extend(array, bytes);
    }
    if (added == NULL) {
        fail_for_memory(renderer);
    }
    return added;
}

void *heap_extend(Renderer *renderer, Buffer *array, size_t bytes) {
    const bool grows = bytes > array->capacity - array->size;
    if (grows && size_add(atomic_load(&renderer->ledger->used), bytes) > renderer->collect_at) {
        collect(renderer);
    }
    return extend_or_collect(renderer, array, bytes);
}

/* Makes `cell` a GC root. A slot is always reserved in advance, so no collection can run first. */
static void pin(Renderer *renderer, Cell *cell) {
    if (renderer->pins.data == NULL && buffer_extend(&renderer->pins, 0) == NULL) {
        fail_for_memory(renderer);
    }
    (void)buffer_append(&renderer->pins, &cell, sizeof(Cell *));
    (void)extend_or_collect(renderer, &renderer->pins, sizeof(Cell *));
    renderer->pins.size -= sizeof(Cell *);
}

Cell *heap_new(Renderer *renderer) {
    render_spend(renderer, STEPS_PER_CELL);
    Cell *cell = NULL;
    if (atomic_load(&renderer->ledger->used) <= renderer->collect_at) {
        cell = ledger_alloc(renderer->ledger, sizeof *cell);
    }
    if (cell == NULL) {
        collect(renderer);
        cell = ledger_alloc(renderer->ledger, sizeof *cell);
    }
    if (cell == NULL) {
        fail_for_memory(renderer);
    }
    cell->contents.ledger = cell->marks.ledger = renderer->ledger;
    cell->older = renderer->cells;
    renderer->cells = cell;
    pin(renderer, cell);
    return cell;
}

Datum heap_pin(Renderer *renderer, Datum item) {
    if (item.owner != NULL) {
        pin(renderer, item.owner);
    }
    return item;
}

size_t heap_height(const Renderer *renderer) {
    return renderer->pins.size / sizeof(Cell *);
}

void heap_unpin(Renderer *renderer, size_t height) {
    renderer->pins.size = height * sizeof(Cell *);
}

void heap_release(Renderer *renderer) {
    sweep(renderer);
    buffer_release(&renderer->pins);
}
