/* Finds and loads ggml's back ends. */
#include "backend/device/ggml/module.h"

#include "base/size.h"
#include "base/text_view.h"
#include "os/file.h"
#include "os/library.h"

#include <stdio.h>
#include <string.h>

#define PATH_BYTES 4096

/* The vendors' back ends come before Vulkan, so a card that both see is used through its vendor's.
 * All but Metal need more headroom than Vulkan, for a context and a maths library on each
 * device. */
static const BackendTraits known_backends[] = {
    {"cuda", "ggml_backend_cuda_reg", 640 * MIB, 768 * MIB, 128 * MIB},
    {"hip", "ggml_backend_cuda_reg", 640 * MIB, 768 * MIB, 128 * MIB},
    {"musa", "ggml_backend_cuda_reg", 640 * MIB, 768 * MIB, 128 * MIB},
    {"cann", "ggml_backend_cann_reg", GIB, 768 * MIB, 128 * MIB},
    {"sycl", "ggml_backend_sycl_reg", 512 * MIB, 768 * MIB, 128 * MIB},
    {"metal", "ggml_backend_metal_reg", 128 * MIB, 256 * MIB, 128 * MIB},
    {"vulkan", "ggml_backend_vk_reg", 128 * MIB, 256 * MIB, 128 * MIB},
    {"cpu", "ggml_backend_cpu_reg", 0, 8 * MIB, 16 * MIB},
};
_Static_assert(COUNT_OF(known_backends) <= WIRE_MAX_BACKENDS, "a greeting lists them all");

/* Builds and distributions put back ends in these folders, relative to that of libggml-base. */
static const char *const folders[] = {".", "ggml", "ggml/backends0", "../bin"};

/* A search for a back end's best library file. There may be one for each instruction set. */
typedef struct FileSearch {
    const char *backend;
    snug_error *error; /* if NULL, the search only checks that a file exists, and loads none */
    char folder[PATH_BYTES];
    bool found;
    OsLibrary *best;
    int best_score;
    char best_name[256];
} FileSearch;

/* Returns a library's score: 0 if this machine cannot run it, and higher for a faster one. */
static int score_of(OsLibrary *library) {
    int (*score)(void);
    void *symbol = os_library_find(library, "ggml_backend_score");
    memcpy(&score, &symbol, sizeof symbol);
    return score != NULL ? score() : 1;
}

static bool visit_file(void *user, const char *name) {
    FileSearch *search = user;
    char path[2 * PATH_BYTES];
    (void)snprintf(path, sizeof path, "libggml-%s", search->backend);
    if (!starts_with(name, path) || !ends_caseless(name, ".so")) {
        return true;
    }
    search->found = true;
    if (search->error == NULL) {
        return false;
    }
    (void)snprintf(path, sizeof path, "%s/%s", search->folder, name);
    const char *cause;
    OsLibrary *library = os_library_open(path, &cause);
    if (library == NULL) {
        error_set(search->error, SNUG_FAILED, "%s", cause);
        return true;
    }
    /* A folder is listed in no fixed order, so the names break ties. */
    const int score = score_of(library);
    if (score > search->best_score ||
        (score == search->best_score && strcmp(name, search->best_name) < 0)) {
        search->best = library;
        search->best_score = score;
        (void)snprintf(search->best_name, sizeof search->best_name, "%s", name);
    }
    return true;
}

/* Visits the files of the first folder that has any. Returns whether there is such a folder. */
static bool find_files(FileSearch *search) {
    const char *base = os_library_path_of(ggml_version());
    const char *slash = base != NULL ? strrchr(base, '/') : NULL;
    for (size_t i = 0; slash != NULL && !search->found && i < COUNT_OF(folders); i++) {
        (void)snprintf(search->folder, sizeof search->folder, "%.*s/%s", (int)(slash - base), base,
                       folders[i]);
        (void)os_folder_list(search->folder, visit_file, search);
    }
    return search->found;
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
    for (size_t i = 0; i < COUNT_OF(known_backends); i++) {
        if (find_files(&(FileSearch){.backend = known_backends[i].name})) {
            (void)snprintf(greeting->backends[greeting->backend_count++],
                           sizeof *greeting->backends, "%s", known_backends[i].name);
        }
    }
    return SNUG_OK;
}

const char *backend_device_name(ggml_backend_dev_t device) {
    const char *name = ggml_backend_dev_name(device);
    return strcmp(name, "CPU") == 0 ? "ggml-cpu" : name;
}

snug_status backend_load(const char *name, LoadedBackend *loaded, snug_error *error) {
    const BackendTraits *traits = known_backends;
    while (traits < known_backends + COUNT_OF(known_backends) - 1 &&
           strcmp(traits->name, name) != 0) {
        traits++;
    }
    error_set(error, SNUG_FAILED, "this ggml has no %s back end that runs on this machine", name);
    FileSearch search = {.backend = name, .error = error};
    if (!find_files(&search) || search.best == NULL) {
        return SNUG_FAILED;
    }
    void *symbol = os_library_find(search.best, "ggml_backend_init");
    symbol = symbol != NULL ? symbol : os_library_find(search.best, traits->entry);
    if (symbol == NULL) {
        return FAIL(error, SNUG_FAILED, "libggml-%s has no function %s", name, traits->entry);
    }
    ggml_backend_reg_t (*start)(void);
    memcpy(&start, &symbol, sizeof symbol);
    /* Vulkan returns no registry if it has no driver. That means no devices, not an error. */
    ggml_backend_reg_t registry = start();
    *loaded =
        (LoadedBackend){traits, registry, registry ? ggml_backend_reg_dev_count(registry) : 0};
    return SNUG_OK;
}
