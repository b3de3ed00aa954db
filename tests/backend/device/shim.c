/* Preloaded into the device module, this stands between it and ggml. It turns ggml's CPU back end
 * into cards with limited memory, breaks them on demand, and logs what they are asked for.
 *
 *   SHIM_CARDS     the free bytes that each card claims, separated by commas
 *   SHIM_MODEL     the cards' description
 *   SHIM_CAPACITY  the bytes that the first card really has
 *   SHIM_POOL      the bytes that a card's driver takes for itself once it runs a model
 *   SHIM_HOST_POOL the same, of host memory
 *   SHIM_START     A,B: the host memory that the driver takes as it starts, and for each device
 *   SHIM_LACKS     the name of an op that the cards do not have
 *   SHIM_GREEDY    the name of an op that wants SHIM_ROOM bytes behind its result, and fills them
 *   SHIM_FAULT     see the calls of has_fault; some strike at the SHIM_AFTER'th computation
 *   SHIM_FOLDER    for the fault "old CANN", the folder in which the module looks for back ends
 *   SHIM_LOG       a file that gets a line for each allocation and each new graph */
#include <dlfcn.h>
#include <ggml-backend.h>
#include <limits.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#define EXPORTED __attribute__((visibility("default")))
#define REAL(name) ((__typeof__(&(name)))dlsym(RTLD_NEXT, #name))
#define MOST_CARDS 8
#define CHANNEL 3
#define COPY_ALIGNMENT 128
/* The module's test of its copies is a smaller graph than this. */
#define LEAST_MODEL_NODES 2

static char cards[MOST_CARDS]; /* their addresses are the cards' handles */
static ggml_backend_dev_t processor;
static size_t card; /* the one that was last spoken of */
static size_t held[MOST_CARDS];
static size_t computations;
static bool started, pool_taken;
static void *cpu_library;

static size_t setting(const char *name, size_t index) {
    const char *text = getenv(name);
    for (; text != NULL && index > 0; index--) {
        text = strchr(text, ',') != NULL ? strchr(text, ',') + 1 : NULL;
    }
    return text != NULL ? strtoull(text, NULL, 10) : 0;
}

static bool has_fault(const char *name) {
    const char *fault = getenv("SHIM_FAULT");
    return fault != NULL && strcmp(fault, name) == 0;
}

static void record(const char *what, size_t amount) {
    const char *path = getenv("SHIM_LOG");
    FILE *log = path != NULL ? fopen(path, "ae") : NULL;
    if (log != NULL) {
        (void)fprintf(log, "%s %zu %zu\n", what, card, amount);
        (void)fclose(log);
    }
}

static bool is_card(ggml_backend_dev_t device) {
    return (uintptr_t)device - (uintptr_t)cards < MOST_CARDS;
}

static ggml_backend_dev_t behind(ggml_backend_dev_t device) {
    card = is_card(device) ? (size_t)((char *)device - cards) : card;
    return is_card(device) ? processor : device;
}

static bool has_cards(ggml_backend_reg_t reg) {
    return setting("SHIM_CARDS", 0) > 0 && strcmp(ggml_backend_reg_name(reg), "CPU") == 0;
}

EXPORTED const char *ggml_commit(void) {
    return has_fault("version") ? "0ddba11" : REAL(ggml_commit)();
}

/* Tells the module that ggml lies in SHIM_FOLDER. The test puts this library there under the name
 * of CANN's, and it then hands out the CPU back end. */
EXPORTED int dladdr(const void *address, Dl_info *info) {
    static char path[PATH_MAX];
    const int found = REAL(dladdr)(address, info);
    const char *name = found ? strstr(info->dli_fname, "libggml-base") : NULL;
    if (has_fault("old CANN") && name != NULL) {
        (void)snprintf(path, sizeof path, "%.*slibggml-cpu.so", (int)(name - info->dli_fname),
                       info->dli_fname);
        cpu_library = dlopen(path, RTLD_NOW);
        if (cpu_library != NULL) {
            (void)snprintf(path, sizeof path, "%s/libggml-base.so", getenv("SHIM_FOLDER"));
            info->dli_fname = path;
        }
    }
    return found;
}

EXPORTED ggml_backend_reg_t ggml_backend_cann_reg(void);
ggml_backend_reg_t ggml_backend_cann_reg(void) {
    return ((ggml_backend_reg_t(*)(void))dlsym(cpu_library, "ggml_backend_cpu_reg"))();
}

EXPORTED void ggml_backend_tensor_set(struct ggml_tensor *tensor, const void *data, size_t offset,
                                      size_t size) {
    if (has_fault("old CANN") && ggml_is_quantized(tensor->type) && size < ggml_nbytes(tensor)) {
        GGML_ABORT("a piece was taken for the whole matrix");
    }
    REAL(ggml_backend_tensor_set)(tensor, data, offset, size);
}

/* This one acts in Snug itself. */
EXPORTED int kill(pid_t pid, int sig) {
    return has_fault("unkillable") ? 0 : REAL(kill)(pid, sig);
}

static void take_host_memory(size_t bytes) {
    (void)mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_POPULATE, -1,
               0);
}

EXPORTED size_t ggml_backend_reg_dev_count(ggml_backend_reg_t reg) {
    if (!started) {
        take_host_memory(setting("SHIM_START", 0));
    }
    started = true;
    size_t count = REAL(ggml_backend_reg_dev_count)(reg);
    if (has_fault("probe") && strcmp(ggml_backend_reg_name(reg), "CPU") == 0) {
        GGML_ABORT("the driver does not match the kernel");
    }
    while (has_cards(reg) && count < MOST_CARDS && setting("SHIM_CARDS", count) > 0) {
        count++;
    }
    return count;
}

EXPORTED ggml_backend_dev_t ggml_backend_reg_dev_get(ggml_backend_reg_t reg, size_t index) {
    Dl_info caller;
    (void)dladdr(__builtin_return_address(0), &caller);
    if (!has_cards(reg) || strstr(caller.dli_fname, "libggml") != NULL) {
        return REAL(ggml_backend_reg_dev_get)(reg, index);
    }
    processor = REAL(ggml_backend_reg_dev_get)(reg, 0);
    return (ggml_backend_dev_t)&cards[index];
}

EXPORTED ggml_backend_t ggml_backend_dev_init(ggml_backend_dev_t device, const char *params) {
    return REAL(ggml_backend_dev_init)(behind(device), params);
}

EXPORTED ggml_backend_buffer_type_t ggml_backend_dev_buffer_type(ggml_backend_dev_t device) {
    return REAL(ggml_backend_dev_buffer_type)(behind(device));
}

EXPORTED const char *ggml_backend_dev_name(ggml_backend_dev_t device) {
    static char name[32];
    const char *real = REAL(ggml_backend_dev_name)(behind(device));
    (void)snprintf(name, sizeof name, "Card%zu", card);
    return is_card(device) ? name : real;
}

EXPORTED void ggml_backend_dev_memory(ggml_backend_dev_t device, size_t *free, size_t *total) {
    REAL(ggml_backend_dev_memory)(behind(device), free, total);
    if (is_card(device)) {
        *total = setting("SHIM_CARDS", card);
        *free = *total - held[card] - (pool_taken ? setting("SHIM_POOL", 0) : 0);
    }
}

EXPORTED void ggml_backend_dev_get_props(ggml_backend_dev_t device,
                                         struct ggml_backend_dev_props *props) {
    take_host_memory(setting("SHIM_START", 1));
    REAL(ggml_backend_dev_get_props)(behind(device), props);
    ggml_backend_dev_memory(device, &props->memory_free, &props->memory_total);
    if (is_card(device) || has_fault("disguise")) {
        props->type = GGML_BACKEND_DEVICE_TYPE_GPU;
        props->description = getenv("SHIM_MODEL") != NULL ? getenv("SHIM_MODEL") : "A card";
    }
}

/* The query heads for each KV head, in flash attention over heads that are wider than 256. CUDA
 * refuses one, and accepts two but has no kernel for them. Returns 0 for any other node. */
static int64_t wide_head_group(const struct ggml_tensor *node) {
    const bool wide = node->op == GGML_OP_FLASH_ATTN_EXT && node->src[0]->ne[0] > 256;
    return wide && has_fault("CUDA's wide heads") ? node->src[0]->ne[2] / node->src[1]->ne[2] : 0;
}

EXPORTED bool ggml_backend_dev_supports_op(ggml_backend_dev_t device,
                                           const struct ggml_tensor *op) {
    const char *lacking = getenv("SHIM_LACKS");
    const bool refused =
        (lacking != NULL && strcmp(lacking, ggml_op_name(op->op)) == 0) ||
        (has_fault("no flash") && op->op == GGML_OP_FLASH_ATTN_EXT) || wide_head_group(op) == 1 ||
        (has_fault("no Q6_K") && op->op == GGML_OP_MUL_MAT && op->src[0]->type == GGML_TYPE_Q6_K) ||
        (has_fault("no Q5_0") && op->op == GGML_OP_MUL_MAT && op->src[0]->type == GGML_TYPE_Q5_0);
    return !refused && REAL(ggml_backend_dev_supports_op)(behind(device), op);
}

static bool is_over_capacity(size_t more) {
    return card == 0 && getenv("SHIM_CAPACITY") != NULL &&
           held[0] + more > setting("SHIM_CAPACITY", 0);
}

EXPORTED ggml_backend_buffer_t ggml_backend_buft_alloc_buffer(ggml_backend_buffer_type_t buft,
                                                              size_t size) {
    if (is_over_capacity(size)) {
        return NULL;
    }
    held[card] += size;
    record("allocation", size);
    return REAL(ggml_backend_buft_alloc_buffer)(buft, size);
}

EXPORTED size_t ggml_backend_buft_get_max_size(ggml_backend_buffer_type_t buft) {
    return has_fault("small buffers") ? 300000 : REAL(ggml_backend_buft_get_max_size)(buft);
}

EXPORTED struct ggml_cgraph *ggml_new_graph_custom(struct ggml_context *ctx, size_t size,
                                                   bool grads) {
    record("graph", size);
    return REAL(ggml_new_graph_custom)(ctx, size, grads);
}

EXPORTED void ggml_backend_tensor_get(const struct ggml_tensor *tensor, void *data, size_t offset,
                                      size_t size) {
    REAL(ggml_backend_tensor_get)(tensor, data, offset, size);
    if (has_fault("zeroing copy") && card == 1) {
        memset(data, 0, size);
    }
}

/* The versions of ggml declare it differently. */
EXPORTED void copy_tensor(struct ggml_tensor *from,
                          struct ggml_tensor *to) __asm__("ggml_backend_tensor_copy");
void copy_tensor(struct ggml_tensor *from, struct ggml_tensor *to) {
    if (has_fault("abort in a copy")) {
        GGML_ABORT("the device was lost");
    }
    REAL(ggml_backend_tensor_copy)(from, to);
}

/* What a back end wants behind a result. CUDA puts 16-bit copies of a quantised cache there, and
 * SYCL those of any cache, of the queries and of the result. */
static size_t room_behind(const struct ggml_tensor *node) {
    const char *greedy = getenv("SHIM_GREEDY");
    if (greedy != NULL && strcmp(greedy, ggml_op_name(node->op)) == 0) {
        return setting("SHIM_ROOM", 0);
    }
    const bool all = has_fault("SYCL's copies");
    if (node->op != GGML_OP_FLASH_ATTN_EXT || !(all || has_fault("CUDA's copies"))) {
        return 0;
    }
    size_t bytes = all ? ggml_nbytes(node) + COPY_ALIGNMENT : 0;
    for (int i = 1; i <= 2; i++) {
        if (all || node->src[i]->type != GGML_TYPE_F16) {
            bytes += COPY_ALIGNMENT + (size_t)ggml_nelements(node->src[i]) * sizeof(ggml_fp16_t);
        }
    }
    return bytes;
}

/* ggml_backend_buffer_get_alloc_size calls this too. */
EXPORTED size_t ggml_backend_buft_get_alloc_size(ggml_backend_buffer_type_t buft,
                                                 const struct ggml_tensor *tensor) {
    return REAL(ggml_backend_buft_get_alloc_size)(buft, tensor) + room_behind(tensor);
}

/* Node by node, each after filling the room behind its result with NaN. */
static enum ggml_status compute_with_copies(ggml_backend_t backend, struct ggml_cgraph *whole) {
    const size_t bytes = ggml_graph_overhead_custom(1, false);
    struct ggml_context *context = ggml_init((struct ggml_init_params){.mem_size = bytes});
    struct ggml_cgraph *one = REAL(ggml_new_graph_custom)(context, 1, false);
    enum ggml_status status = GGML_STATUS_SUCCESS;
    for (int i = 0; i < ggml_graph_n_nodes(whole) && status == GGML_STATUS_SUCCESS; i++) {
        struct ggml_tensor *node = ggml_graph_node(whole, i);
        memset((char *)node->data + ggml_nbytes(node), 0xff, room_behind(node));
        ggml_graph_clear(one);
        ggml_graph_add_node(one, node);
        status = REAL(ggml_backend_graph_compute)(backend, one);
    }
    ggml_free(context);
    return status;
}

static void take_pools(void) {
    if (is_over_capacity(setting("SHIM_POOL", 0))) {
        GGML_ABORT("CUDA error: out of memory");
    }
    if (!pool_taken) {
        take_host_memory(setting("SHIM_HOST_POOL", 0));
    }
    pool_taken = true;
}

EXPORTED enum ggml_status ggml_backend_graph_compute(ggml_backend_t backend,
                                                     struct ggml_cgraph *cgraph) {
    if (ggml_graph_n_nodes(cgraph) >= LEAST_MODEL_NODES) {
        take_pools();
    }
    for (int i = 0; i < ggml_graph_n_nodes(cgraph); i++) {
        if (wide_head_group(ggml_graph_node(cgraph, i)) == 2) {
            GGML_ABORT("fatal error");
        }
    }
    if (has_fault("chatter")) {
        (void)printf("%100000s\n", "a driver's remark");
        (void)fflush(stdout);
    }
    if (++computations == setting("SHIM_AFTER", 0)) {
        if (has_fault("abort beside a fork") && fork() == 0) {
            /* It outlives the module, until Snug hangs up. */
            _Exit((int)read(CHANNEL, &(char){0}, 1));
        }
        if (has_fault("abort") || has_fault("abort beside a fork")) {
            GGML_ABORT("the device was lost");
        }
        if (has_fault("segfault") || has_fault("kill")) {
            const int number = has_fault("kill") ? SIGKILL : SIGSEGV;
            (void)signal(SIGSEGV, SIG_DFL);
            (void)raise(number);
        }
        if (has_fault("exit")) {
            _Exit(7);
        }
        return GGML_STATUS_FAILED;
    }
    if (has_fault("CUDA's copies") || has_fault("SYCL's copies") || getenv("SHIM_GREEDY")) {
        return compute_with_copies(backend, cgraph);
    }
    return REAL(ggml_backend_graph_compute)(backend, cgraph);
}
