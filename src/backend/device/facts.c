#include "backend/device/facts.h"

#include "base/json.h"
#include "base/size.h"
#include "base/whole_file.h"

#include <inttypes.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdio.h>
#include <string.h>

const char *device_kind_name(uint32_t kind) {
    static const char *const names[DEVICE_KIND_COUNT] = {"discrete", "shared", "software"};
    return kind < DEVICE_KIND_COUNT ? names[kind] : NULL;
}

#define ABILITY_NAME(id, name) name,
const char *device_ability_name(uint32_t ability) {
    static const char *const names[] = {EACH_ABILITY(ABILITY_NAME)};
    return ability < ABILITY_COUNT ? names[ability] : NULL;
}

static uint32_t cache_type_index(WeightType type) {
    return type == device_cache_type(0) ? 0 : type == device_cache_type(1) ? 1 : 2;
}

bool device_has_flash(const DeviceFacts *device, WeightType keys, WeightType values,
                      const AttentionOp *attention) {
    const uint32_t head_size = attention->head_size;
    const uint32_t pair = cache_type_index(keys) * DEVICE_CACHE_TYPES + cache_type_index(values);
    /* CUDA claims to soft-cap attention for any head size, but has kernels only for 128 and 256. */
    const bool caps =
        bit_is_set(device->abilities, ABILITY_FLASH_CAP) && (head_size == 128 || head_size == 256);
    const bool grouped = attention->heads / attention->kv_heads % DEVICE_WIDE_HEAD_GROUP == 0 &&
                         attention->slopes == NULL;
    return (attention->cap == 0 || caps) && (head_size <= DEVICE_MAX_UNGROUPED_HEAD || grouped) &&
           (!attention->has_sinks || bit_is_set(device->abilities, ABILITY_FLASH_SINKS)) &&
           head_size % DEVICE_HEAD_STEP == 0 &&
           bit_is_set(device->flash_heads[pair], head_size / DEVICE_HEAD_STEP - 1);
}

uint64_t device_tensor_bytes(const DeviceFacts *device, WeightType type, uint64_t columns,
                             uint64_t rows) {
    const TypeTraits *traits = type_find(type);
    const uint64_t padding =
        traits->block_values > 1 ? size_round_up(columns, device->row_padding) - columns : 0;
    const uint64_t blocks =
        size_add(size_mul(columns / traits->block_values, rows), padding / traits->block_values);
    return size_round_up(size_mul(blocks, traits->block_bytes), device->alignment);
}

/* ---- The record: devices' facts as JSON ---- */

#define RECORD_VERSION 1
#define RECORD_MAX_BYTES MIB
#define MAX_BYTES (INT64_C(1) << 50)

typedef const char *BitNamer(uint32_t index);

static const char *type_name(uint32_t id) {
    const TypeTraits *traits = type_find(id);
    return traits != NULL ? traits->name : NULL;
}

#define FIELD(name) #name, offsetof(DeviceFacts, name)
#define TEXT_FIELD(name) FIELD(name), sizeof(((DeviceFacts *)0)->name)

static const struct {
    const char *key;
    size_t offset, capacity;
} texts[] = {
    {TEXT_FIELD(name)}, {TEXT_FIELD(description)}, {TEXT_FIELD(backend)}, {TEXT_FIELD(bus_id)}};

static const struct {
    const char *key;
    size_t offset;
    int64_t min, max;
} numbers[] = {
    {FIELD(total_bytes), 0, MAX_BYTES},    {FIELD(free_bytes), 0, MAX_BYTES},
    {FIELD(headroom_bytes), 0, MAX_BYTES}, {FIELD(driver_bytes), 0, MAX_BYTES},
    {FIELD(host_bytes), 0, MAX_BYTES},     {FIELD(alignment), 1, 1 << 20},
    {FIELD(row_padding), 1, 1 << 20},      {FIELD(max_tensor_bytes), 1, MAX_BYTES},
};

static const struct {
    const char *key;
    size_t offset;
    BitNamer *name;
    bool optional; /* the JSON may lack the key */
} sets[] = {{FIELD(matrix_types), type_name, false},
            {FIELD(expert_types), type_name, true},
            {FIELD(cache_types), type_name, false},
            {FIELD(flash_copy_types), type_name, true},
            {FIELD(abilities), device_ability_name, false}};

/* The JSON key of each entry of DeviceFacts.flash_heads: the K cache's type, then the V's. */
static const char *const flash_keys[DEVICE_CACHE_TYPES * DEVICE_CACHE_TYPES] = {
    "F16 F16",   "F16 Q8_0", "F16 Q4_0",  "Q8_0 F16", "Q8_0 Q8_0",
    "Q8_0 Q4_0", "Q4_0 F16", "Q4_0 Q8_0", "Q4_0 Q4_0"};

typedef struct Writer {
    Buffer *text;
    bool failed;
} Writer;

static PRINTF_LIKE(2) void put(Writer *out, const char *format, ...) {
    char text[96];
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    out->failed |= !buffer_append(out->text, text, strlen(text));
}

/* Writes the set bits as an array of their names or, if `name` is NULL, of their head sizes. */
static void put_set(Writer *out, const char *key, uint64_t bits, BitNamer *name) {
    put(out, "\"%s\": [", key);
    for (; bits != 0; bits &= bits - 1) {
        const uint32_t bit = (uint32_t)__builtin_ctzll(bits);
        const char *comma = bits >> bit > 1 ? ", " : "";
        if (name != NULL) {
            put(out, "\"%s\"%s", name(bit), comma);
        } else {
            put(out, "%u%s", (bit + 1) * DEVICE_HEAD_STEP, comma);
        }
    }
    put(out, "]");
}

static void put_device(Writer *out, const DeviceFacts *device) {
    const char *fields = (const char *)device;
    for (size_t i = 0; i < COUNT_OF(texts); i++) {
        put(out, "    \"%s\": \"", texts[i].key);
        for (const char *at = fields + texts[i].offset; *at != '\0'; at++) {
            put(out, "%c", *at < ' ' || *at > '~' || *at == '"' || *at == '\\' ? '?' : *at);
        }
        put(out, "\",\n");
    }
    put(out, "    \"kind\": \"%s\",\n", device_kind_name(device->kind));
    for (size_t i = 0; i < COUNT_OF(numbers); i++) {
        put(out, "    \"%s\": %" PRIu64 ",\n", numbers[i].key,
            *(const uint64_t *)(fields + numbers[i].offset));
    }
    for (size_t i = 0; i < COUNT_OF(sets); i++) {
        put(out, "    ");
        put_set(out, sets[i].key, *(const uint64_t *)(fields + sets[i].offset), sets[i].name);
        put(out, ",\n");
    }
    put(out, "    \"flash_heads\": {");
    for (size_t pair = 0; pair < COUNT_OF(flash_keys); pair++) {
        put(out, "%s\n      ", pair > 0 ? "," : "");
        put_set(out, flash_keys[pair], device->flash_heads[pair], NULL);
    }
    put(out, "}");
}

bool device_record_write(const DeviceList *devices, Buffer *text) {
    Writer out = {.text = text};
    put(&out, "{\"version\": %d, \"devices\": [", RECORD_VERSION);
    for (uint32_t i = 0; i < devices->count; i++) {
        put(&out, "%s\n  {\n", i > 0 ? "," : "");
        put_device(&out, &devices->items[i]);
        put(&out, "\n  }");
    }
    put(&out, "\n]}\n");
    return !out.failed && buffer_append(text, "", 1);
}

static snug_status refuse_field(const char *key, snug_error *error) {
    return FAIL(error, SNUG_BAD_USAGE, "\"%s\" is missing or wrong", key);
}

static bool is_array(const Value *item) {
    return item != NULL && item->kind == VALUE_ARRAY;
}

/* Returns the index of a name, or 64 for one that this release does not know and so ignores. */
static uint32_t find_bit(BitNamer *name, const Value *item) {
    uint32_t bit = 0;
    while (bit < 64 && (name(bit) == NULL || !value_is_string(item, name(bit)))) {
        bit++;
    }
    return bit;
}

static void read_flash(const Value *pairs, DeviceFacts *device) {
    for (size_t pair = 0; pair < COUNT_OF(flash_keys); pair++) {
        const Value *sizes = value_get(pairs, flash_keys[pair]);
        for (uint32_t i = 0; i < value_array_length(sizes); i++) {
            int64_t size;
            if (value_as_integer(&sizes->items[i], &size) && size > 0 &&
                size <= 64 * DEVICE_HEAD_STEP && size % DEVICE_HEAD_STEP == 0) {
                device->flash_heads[pair] |= UINT64_C(1) << (size / DEVICE_HEAD_STEP - 1);
            }
        }
    }
}

static snug_status read_device(const Value *entry, DeviceFacts *device, snug_error *error) {
    *device = (DeviceFacts){.kind = find_bit(device_kind_name, value_get(entry, "kind"))};
    char *fields = (char *)device;
    for (size_t i = 0; i < COUNT_OF(texts); i++) {
        const char *text = value_as_string(value_get(entry, texts[i].key));
        if (text == NULL || strlen(text) >= texts[i].capacity) {
            return refuse_field(texts[i].key, error);
        }
        for (char *to = fields + texts[i].offset; *text != '\0'; text++) {
            *to++ = (char)(*text < ' ' || *text > '~' ? '?' : *text);
        }
    }
    for (size_t i = 0; i < COUNT_OF(numbers); i++) {
        int64_t number;
        if (!value_as_integer(value_get(entry, numbers[i].key), &number) ||
            number < numbers[i].min || number > numbers[i].max) {
            return refuse_field(numbers[i].key, error);
        }
        *(uint64_t *)(fields + numbers[i].offset) = (uint64_t)number;
    }
    for (size_t i = 0; i < COUNT_OF(sets); i++) {
        const Value *names = value_get(entry, sets[i].key);
        if (!is_array(names) && !(names == NULL && sets[i].optional)) {
            return refuse_field(sets[i].key, error);
        }
        for (uint32_t k = 0; k < value_array_length(names); k++) {
            const uint32_t bit = find_bit(sets[i].name, &names->items[k]);
            *(uint64_t *)(fields + sets[i].offset) |= bit < 64 ? UINT64_C(1) << bit : 0;
        }
    }
    read_flash(value_get(entry, "flash_heads"), device);
    return device->kind < DEVICE_KIND_COUNT ? SNUG_OK : refuse_field("kind", error);
}

static snug_status read_list(Arena *arena, File *file, DeviceList *devices, snug_error *error) {
    const Value *root;
    TRY(json_read(arena, file, 0, file->size, NULL, &root, error));
    int64_t version;
    if (value_as_integer(value_get(root, "version"), &version) && version > RECORD_VERSION) {
        return FAIL(error, SNUG_BAD_USAGE, "a later release wrote it, in version %" PRId64,
                    version);
    }
    const Value *entries = value_get(root, "devices");
    if (!is_array(entries)) {
        return refuse_field("devices", error);
    }
    if (entries->count > DEVICE_MAX_COUNT) {
        return FAIL(error, SNUG_BAD_USAGE, "it has %u devices, and the limit is %d", entries->count,
                    DEVICE_MAX_COUNT);
    }
    for (; devices->count < entries->count; devices->count++) {
        TRY(read_device(&entries->items[devices->count], &devices->items[devices->count], error));
    }
    return SNUG_OK;
}

snug_status device_record_read(Ledger *ledger, const char *path, DeviceList *devices,
                               snug_error *error) {
    devices->count = 0;
    devices->failures[0] = '\0';
    Arena arena = {.ledger = ledger};
    File *file = NULL;
    snug_error cause;
    const bool read = whole_file_open(ledger, path, RECORD_MAX_BYTES, &file, &cause) == SNUG_OK &&
                      read_list(&arena, file, devices, &cause) == SNUG_OK;
    file_close(file);
    arena_release(&arena);
    return read ? SNUG_OK
                : FAIL(error, SNUG_BAD_USAGE,
                       "%.200s is no record of devices: %.600s. 'snug devices --record' writes one",
                       path, cause.message);
}
