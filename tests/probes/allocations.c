/* allocations MODEL BUDGET CACHE_TYPE: generates and scores, and prints how often the heap was used
 * while loading and afterwards. Asking the kernel for memory afterwards ends it with a failure, but
 * for mapping the KV cache's pages on their first use. */
#include "call_filter.h"
#include "snug.h"

#include <errno.h>
#include <malloc.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>

enum { PROMPT_TOKENS = 100, NEW_TOKENS = 20 };

static atomic_ulong heap_calls;
static volatile sig_atomic_t finished;

/* These take the place of the C library's for the whole process. Sanitizers bring their own. */
#if !defined(__SANITIZE_ADDRESS__) && !defined(__SANITIZE_THREAD__)
void *libc_malloc(size_t bytes) __asm__("__libc_malloc");
void *libc_calloc(size_t count, size_t bytes) __asm__("__libc_calloc");
void *libc_realloc(void *memory, size_t bytes) __asm__("__libc_realloc");
void *libc_memalign(size_t alignment, size_t bytes) __asm__("__libc_memalign");

/* NOLINTBEGIN(readability-inconsistent-declaration-parameter-name): libc's names are reserved. */
SNUG_API void *malloc(size_t bytes) {
    heap_calls++;
    return libc_malloc(bytes);
}

SNUG_API void *calloc(size_t count, size_t bytes) {
    heap_calls++;
    return libc_calloc(count, bytes);
}

SNUG_API void *realloc(void *memory, size_t bytes) {
    heap_calls++;
    return libc_realloc(memory, bytes);
}

SNUG_API void *aligned_alloc(size_t alignment, size_t bytes) {
    heap_calls++;
    return libc_memalign(alignment, bytes);
}

SNUG_API int posix_memalign(void **memory, size_t alignment, size_t bytes) {
    *memory = aligned_alloc(alignment, bytes);
    return *memory != NULL ? 0 : ENOMEM;
}
/* NOLINTEND(readability-inconsistent-declaration-parameter-name) */
#endif

static void on_trap(int number) {
    (void)number;
    _exit(finished ? EXIT_SUCCESS : EXIT_FAILURE);
}

static bool trap(uint32_t call) {
    return signal(SIGSYS, on_trap) != SIG_ERR &&
           call_filter_add(call, 0, BPF_JGE, 0, SECCOMP_RET_TRAP);
}

static bool use(snug_session *session, snug_error *error) {
    int32_t prompt[PROMPT_TOKENS];
    for (int i = 0; i < PROMPT_TOKENS; i++) {
        prompt[i] = 3 + i % 7;
    }
    snug_generate_options options = SNUG_GENERATE_OPTIONS_INIT;
    options.max_tokens = NEW_TOKENS;
    options.ignore_end_tokens = true;
    options.top_k = 0;
    options.repeat_penalty = 1.1f;
    double scores[PROMPT_TOKENS];
    return snug_generate(session, prompt, PROMPT_TOKENS, &options, NULL, error) == SNUG_OK &&
           snug_score_with_progress(session, prompt, PROMPT_TOKENS, 1, NULL, scores, error) ==
               SNUG_OK;
}

int main(int count, char **arguments) {
    if (count != 4) {
        return 126;
    }
    snug_plan_options options = SNUG_PLAN_OPTIONS_INIT;
    options.memory_bytes = strtoull(arguments[2], NULL, 10);
    options.cache_type_k = options.cache_type_v = arguments[3];
    options.context = 128;
    options.spill = "none"; /* a page that goes to the disk gives its memory back */
    options.batch = 32;
    options.threads = 3;
    options.draft_tokens = 4;
    options.all_logits = true;
    options.drafter = "suffix";
    snug_model *model;
    snug_plan *plan;
    snug_session *session;
    snug_error error;
    if (snug_model_open(arguments[1], NULL, &model, &error) != SNUG_OK ||
        snug_plan_create(model, &options, &plan, &error) != SNUG_OK ||
        snug_session_create(plan, NULL, &session, &error) != SNUG_OK) {
        (void)fprintf(stderr, "%s\n", error.message);
        return error.status;
    }
    printf("{\"streamed\": %d, \"loading\": %lu, ",
           snug_plan_describe(plan)->streamed_bytes_per_token > 0, atomic_load(&heap_calls));
    if (!trap(SYS_mremap) || !trap(SYS_brk) || !trap(SYS_clone)) {
        return FILTERS_UNAVAILABLE;
    }
    heap_calls = 0;
    if (!use(session, &error) || !trap(SYS_mmap) || !use(session, &error)) {
        (void)fprintf(stderr, "%s\n", error.message);
        return error.status;
    }
    printf("\"running\": %lu}\n", atomic_load(&heap_calls));
    (void)fflush(stdout);
    /* Success comes only from the trap, which shows that it was set. */
    finished = true;
    (void)mmap(NULL, 1, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    return EXIT_FAILURE;
}
