/* safetensors: a length, a JSON object with a member for each tensor, and the data. The JSON is
 * visited as it is parsed, so no header becomes a tree. */
#include "base/size.h"
#include "format/diagnosis.h"
#include "format/directory.h"
#include "format/parsing.h"

#include <inttypes.h>
#include <string.h>

/* The safetensors package refuses longer headers too. */
#define MAX_HEADER_BYTES 100000000

/* A header's "dtype" names one of these types, spelled as in TypeTraits.name. */
static const WeightType dtypes[] = {TYPE_BF16, TYPE_F16, TYPE_F32,     TYPE_F64,     TYPE_I8,
                                    TYPE_I16,  TYPE_I32, TYPE_I64,     TYPE_U8,      TYPE_U16,
                                    TYPE_U32,  TYPE_U64, TYPE_F8_E4M3, TYPE_F8_E5M2, TYPE_BOOL};

typedef struct HeaderReader {
    Directory *directory;
    const File *file;
    uint64_t data_start;
} HeaderReader;

static int claim_root(void *user, const char *const *keys, size_t depth) {
    (void)user;
    (void)keys;
    return depth == 0;
}

static bool read_sizes(const Value *array, uint32_t capacity, uint64_t *out, uint32_t *count) {
    if (!array || array->kind != VALUE_ARRAY || array->count > capacity) {
        return false;
    }
    for (*count = 0; *count < array->count; (*count)++) {
        const Value *item = &array->items[*count];
        if (item->kind != VALUE_INTEGER || item->integer < 0) {
            return false;
        }
        out[*count] = (uint64_t)item->integer;
    }
    return true;
}

static snug_status add_entry(void *user, int tag, const Value *member, size_t name_length,
                             snug_error *error) {
    (void)tag;
    const HeaderReader *reader = user;
    const char *name = member->key;
    if (!name || strcmp(name, "__metadata__") == 0) {
        return SNUG_OK;
    }
    Tensor tensor = {.name = name};
    uint64_t range[2];
    uint32_t ends;
    const char *dtype = value_as_string(value_get(member, "dtype"));
    if (!dtype ||
        !read_sizes(value_get(member, "shape"), TENSOR_MAX_RANK, tensor.shape, &tensor.rank) ||
        !read_sizes(value_get(member, "data_offsets"), 2, range, &ends) || ends != 2 ||
        range[0] > range[1]) {
        return FAIL_DAMAGED(reader->file, error,
                            "tensor %s needs a dtype, a shape of at most %d sizes and two "
                            "ascending data_offsets",
                            name, TENSOR_MAX_RANK);
    }
    size_t known = 0;
    while (known < COUNT_OF(dtypes) && strcmp(type_find(dtypes[known])->name, dtype) != 0) {
        known++;
    }
    if (known == COUNT_OF(dtypes)) {
        return FAIL(error, SNUG_BAD_MODEL,
                    "%s: tensor %s has type %s, which is not supported; use a BF16, GPTQ, AWQ or "
                    "GGUF version of the model",
                    reader->file->path, name, dtype);
    }
    tensor.type = dtypes[known];
    tensor.offset = reader->data_start + range[0];
    tensor_make_dense(&tensor);
    if (tensor.bytes != range[1] - range[0]) {
        return FAIL_DAMAGED(reader->file, error,
                            "tensor %s is %s of shape %s, which does not match its %" PRIu64
                            " bytes",
                            name, dtype, tensor_shape_format(&tensor).text, range[1] - range[0]);
    }
    return directory_add_tensor(reader->directory, &tensor, name_length, error);
}

snug_status safetensors_read(Directory *directory, File *file, snug_error *error) {
    uint64_t header_bytes;
    TRY(file_read(file, 0, &header_bytes, sizeof header_bytes, error));
    if (header_bytes > MAX_HEADER_BYTES) {
        return FAIL_DAMAGED(file, error, "its header claims %" PRIu64 " bytes, and the limit is %d",
                            header_bytes, MAX_HEADER_BYTES);
    }
    HeaderReader reader = {
        .directory = directory, .file = file, .data_start = sizeof header_bytes + header_bytes};
    if (reader.data_start > file->size) {
        return FAIL_CUT_OFF(file, "its header", reader.data_start, error);
    }
    const uint32_t first = directory->checkpoint->tensor_count;
    const JsonVisitor visitor = {.claim = claim_root, .visit = add_entry, .user = &reader};
    TRY(quota_visit_json(directory->ledger, file, sizeof header_bytes, header_bytes, &visitor,
                         error));
    return directory_check_ranges(directory, first, error);
}
