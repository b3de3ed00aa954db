/* Drives a tokenizer for pytest. Input is records: a 32-bit length, then that many bytes.
 *
 *   tokenizer_probe PATH encode FLAGS   texts to lines of ids, then a line with the scratch peak
 *   tokenizer_probe PATH decode SHOW    int32 ids to lines of hex
 *   tokenizer_probe PATH describe 0     its special ids and its memory, as JSON
 *   tokenizer_probe PATH export ROWS    its GGUF metadata as JSON, with strings in hex
 *   tokenizer_probe PATH starve STEP    loads and encodes under every limit up to one that fits
 */
#include "tokenizer/gguf/export.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static snug_error error;

static void check(snug_status status) {
    if (status != SNUG_OK) {
        (void)fprintf(stderr, "%s\n", error.message);
        (void)fflush(stdout);
        _Exit((int)status);
    }
}

/* Allocated to its exact size, so that a sanitizer sees a read past the end. */
static void *read_record(uint32_t *length) {
    void *record = NULL;
    if (fread(length, sizeof *length, 1, stdin) == 1) {
        record = malloc(*length);
        check(fread(record, 1, *length, stdin) == *length ? SNUG_OK : SNUG_BAD_USAGE);
    }
    return record;
}

static void print_hex(const char *bytes, size_t length) {
    for (size_t i = 0; i < length; i++) {
        printf("%02x", (uint8_t)bytes[i]);
    }
}

static void print_ids(const int32_t *ids, size_t count) {
    printf("[");
    for (size_t i = 0; i < count; i++) {
        printf(i > 0 ? ",%d" : "%d", ids[i]);
    }
    printf("]");
}

static void encode(const Tokenizer *tokenizer, unsigned flags) {
    Ledger scratch;
    ledger_init(&scratch, UINT64_MAX);
    uint32_t length;
    for (char *text; (text = read_record(&length)) != NULL; free(text)) {
        Buffer ids = {.ledger = &scratch};
        check(tokenizer_encode(tokenizer, text, length, flags, &ids, &error));
        print_ids(ids.data, ids.size / sizeof(int32_t));
        puts("");
        buffer_release(&ids);
    }
    printf("%" PRIu64 "\n", (uint64_t)scratch.peak);
    check(scratch.used == 0 ? SNUG_OK : SNUG_FAILED);
}

static void decode(const Tokenizer *tokenizer, bool show_special) {
    char *out = malloc(detokenizer_max_bytes(tokenizer));
    uint32_t length;
    for (int32_t *ids; (ids = read_record(&length)) != NULL; free(ids)) {
        Detokenizer stream = {tokenizer, show_special, .at_start = true};
        for (size_t i = 0; i < length / sizeof *ids; i++) {
            print_hex(out, detokenizer_push(&stream, ids[i], out));
            printf(" ");
        }
        print_hex(out, detokenizer_finish(&stream, out));
        puts("");
    }
    free(out);
}

static void describe(const Ledger *ledger, const Checkpoint *checkpoint,
                     const Tokenizer *tokenizer) {
    SpecialTokens special;
    check(special_tokens_read(checkpoint, tokenizer, &special, &error));
    printf("{\"size\":%u,\"bytes\":%" PRIu64 ",\"peak\":%" PRIu64 ",\"bos\":%d,\"ends\":",
           tokenizer != NULL ? tokenizer_size(tokenizer) : 0, (uint64_t)ledger->used,
           (uint64_t)ledger->peak, special.bos);
    print_ids(special.ends, special.end_count);
    puts("}");
}

static void print_value(const Value *item) {
    if (item->kind == VALUE_STRING) {
        printf("\"");
        print_hex(item->string, item->count);
        printf("\"");
    } else if (item->kind == VALUE_ARRAY) {
        printf("[");
        for (uint32_t i = 0; i < item->count; i++) {
            printf("%s", i > 0 ? "," : "");
            print_value(&item->items[i]);
        }
        printf("]");
    } else if (item->kind == VALUE_BOOL) {
        printf("%s", item->boolean ? "true" : "false");
    } else if (item->kind == VALUE_REAL) {
        printf("%.9e", item->real);
    } else {
        printf("%" PRId64, item->integer);
    }
}

static void export(Ledger *ledger, const Checkpoint *checkpoint, const Tokenizer *tokenizer,
                   uint32_t rows) {
    Arena arena = {.ledger = ledger};
    const Value *metadata;
    const char *caveat;
    check(tokenizer_export(&arena, checkpoint, tokenizer, rows, &metadata, &caveat, &error));
    printf("{\"caveat\":%s", caveat != NULL ? "true" : "false");
    for (uint32_t i = 0; i < metadata->count; i++) {
        printf(",\"%s\":", metadata->items[i].key);
        print_value(&metadata->items[i]);
    }
    puts("}");
    arena_release(&arena);
}

/* Prints how many limits were refused. Any other failure, and any leak, ends the program. */
static void starve(const Checkpoint *checkpoint, unsigned step) {
    static const char text[] = "Hello <s> w\xc3\xb6rld\xff 12345 e\xcc\x81\xcc\xa3 \xe1\xa0\x8e";
    unsigned refusals = 0;
    for (snug_status status = SNUG_NO_FIT; status == SNUG_NO_FIT; refusals++) {
        Ledger ledger;
        ledger_init(&ledger, (uint64_t)refusals * step);
        Tokenizer *tokenizer;
        Buffer ids = {.ledger = &ledger};
        status = tokenizer_load(&ledger, checkpoint, &tokenizer, &error);
        if (status == SNUG_OK) {
            ledger.limit = ledger.used;
            do {
                ledger.limit += 16;
                status = tokenizer_encode(tokenizer, text, sizeof text, 0, &ids, &error);
            } while (status == SNUG_NO_FIT);
        }
        buffer_release(&ids);
        tokenizer_free(tokenizer);
        check(ledger.used != 0 ? SNUG_FAILED : status == SNUG_NO_FIT ? SNUG_OK : status);
    }
    printf("%u\n", refusals - 1);
}

int main(int count, char **arguments) {
    if (count != 4) {
        return SNUG_BAD_USAGE;
    }
    const char *action = arguments[2];
    const unsigned number = (unsigned)strtoul(arguments[3], NULL, 10);
    Ledger files, ledger;
    ledger_init(&files, UINT64_MAX);
    ledger_init(&ledger, UINT64_MAX);
    Location where;
    Checkpoint *checkpoint;
    Tokenizer *tokenizer;
    check(location_open(&files, arguments[1], &where, &error));
    check(checkpoint_open(&files, &where, true, &checkpoint, &error));
    check(tokenizer_load(&ledger, checkpoint, &tokenizer, &error));
    if (strcmp(action, "describe") == 0) {
        describe(&ledger, checkpoint, tokenizer);
    } else if (strcmp(action, "encode") == 0) {
        encode(tokenizer, number);
    } else if (strcmp(action, "decode") == 0) {
        decode(tokenizer, number != 0);
    } else if (strcmp(action, "export") == 0) {
        export(&ledger, checkpoint, tokenizer, number);
    } else {
        starve(checkpoint, number);
    }
    tokenizer_free(tokenizer);
    checkpoint_close(checkpoint);
    return ledger.used == 0 ? SNUG_OK : SNUG_FAILED;
}
