#include "backend/device/ggml/backends.h"

#include "base/size.h"

#include <dlfcn.h>
#include <glob.h>
#include <limits.h>
#include <stdio.h>
#include <string.h>

/* The native back ends come first, so that a card which two of them see is used through one of
 * those. They keep a context and their maths library's kernels on each device. */
static const BackendTraits known[] = {
    {"cuda", "ggml_backend_cuda_reg", 640 * MIB, 768 * MIB, 128 * MIB},
    {"hip", "ggml_backend_cuda_reg", 640 * MIB, 768 * MIB, 128 * MIB},
    {"musa", "ggml_backend_cuda_reg", 640 * MIB, 768 * MIB, 128 * MIB},
    {"cann", "ggml_backend_cann_reg", GIB, 768 * MIB, 128 * MIB},
    {"sycl", "ggml_backend_sycl_reg", 512 * MIB, 768 * MIB, 128 * MIB},
    {"metal", "ggml_backend_metal_reg", 128 * MIB, 256 * MIB, 128 * MIB},
    {"vulkan", "ggml_backend_vk_reg", 128 * MIB, 256 * MIB, 128 * MIB},
    {"cpu", "ggml_backend_cpu_reg", 0, 8 * MIB, 16 * MIB},
};
_Static_assert(COUNT_OF(known) <= WIRE_MAX_BACKENDS, "a greeting lists them all");

/* Where builds and distributions put back ends, from the folder of libggml-base. */
static const char *const places[] = {".", "ggml", "ggml/backends0", "../bin"};

/* A back end may come in several files, one for each instruction set. Free `files` if found. */
static bool find_files(const char *name, glob_t *files) {
    Dl_info base;
    if (dladdr(ggml_version(), &base) == 0 || strrchr(base.dli_fname, '/') == NULL) {
        return false;
    }
    char escaped[2 * PATH_MAX];
    size_t length = 0;
    for (const char *at = base.dli_fname; at < strrchr(base.dli_fname, '/'); at++) {
        if (strchr("*?[\\", *at) != NULL) {
            escaped[length++] = '\\';
        }
        escaped[length++] = *at;
    }
    for (size_t i = 0; i < COUNT_OF(places); i++) {
        char pattern[sizeof escaped + 64];
        (void)snprintf(pattern, sizeof pattern, "%.*s/%s/libggml-%s*.so", (int)length, escaped,
                       places[i], name);
        if (glob(pattern, 0, NULL, files) == 0) {
            return true;
        }
        globfree(files);
    }
    return false;
}

snug_status backends_greet(WireGreeting *greeting, snug_error *error) {
    /* ggml changes its structs and enums without changing its soname. */
    char loaded[128];
    (void)snprintf(loaded, sizeof loaded, "%s (%s)", ggml_version(), ggml_commit());
    if (strcmp(loaded, BUILT_FOR_GGML) != 0) {
        return FAIL(error, SNUG_FAILED, "it was built for ggml %s, but finds ggml %s",
                    BUILT_FOR_GGML, loaded);
    }
    *greeting = (WireGreeting){0};
    for (size_t i = 0; i < COUNT_OF(known); i++) {
        glob_t files;
        if (find_files(known[i].name, &files)) {
            globfree(&files);
            (void)snprintf(greeting->backends[greeting->backend_count++],
                           sizeof *greeting->backends, "%s", known[i].name);
        }
    }
    return SNUG_OK;
}

const char *backend_device_name(ggml_backend_dev_t device) {
    const char *name = ggml_backend_dev_name(device);
    return strcmp(name, "CPU") == 0 ? "ggml-cpu" : name;
}

/* 0 for a file that this machine cannot run; more for a better one. */
static int score_of(void *library) {
    int (*score)(void);
    void *symbol = dlsym(library, "ggml_backend_score");
    memcpy(&score, &symbol, sizeof symbol);
    return score != NULL ? score() : 1;
}

static void *open_best(const char *name, snug_error *error) {
    error_set(error, SNUG_FAILED, "this ggml has no %s back end that runs on this machine", name);
    glob_t files;
    if (!find_files(name, &files)) {
        return NULL;
    }
    void *best = NULL;
    int best_score = 0;
    for (size_t i = 0; i < files.gl_pathc; i++) {
        void *library = dlopen(files.gl_pathv[i], RTLD_NOW | RTLD_LOCAL);
        if (library == NULL) {
            error_set(error, SNUG_FAILED, "%s", dlerror());
        } else if (score_of(library) > best_score) {
            best = library;
            best_score = score_of(library);
        }
    }
    globfree(&files);
    return best;
}

snug_status backend_load(const char *name, const BackendTraits **traits,
                         ggml_backend_reg_t *registry, snug_error *error) {
    *traits = known;
    while (*traits < known + COUNT_OF(known) - 1 && strcmp((*traits)->name, name) != 0) {
        ++*traits;
    }
    void *library = open_best(name, error);
    if (library == NULL) {
        return SNUG_FAILED;
    }
    void *symbol = dlsym(library, "ggml_backend_init");
    symbol = symbol != NULL ? symbol : dlsym(library, (*traits)->entry);
    if (symbol == NULL) {
        return FAIL(error, SNUG_FAILED, "libggml-%s has no function %s", name, (*traits)->entry);
    }
    ggml_backend_reg_t (*start)(void);
    memcpy(&start, &symbol, sizeof symbol);
    /* Vulkan gives no registry on a machine without a driver, which only means no devices. */
    *registry = start();
    return SNUG_OK;
}
