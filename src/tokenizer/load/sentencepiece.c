/* Loads tokenizer.model, a protocol buffer with the fields of sentencepiece_model.proto. */
#include <string.h>

#include "base/size.h"
#include "base/whole_file.h"
#include "tokenizer/load/loader.h"

enum { WIRE_VARINT = 0, WIRE_64_BITS = 1, WIRE_BYTES = 2, WIRE_32_BITS = 5 };
enum { MODEL_PIECE = 1, MODEL_TRAINER = 2, MODEL_NORMALIZER = 3, MODEL_DENORMALIZER = 5 };
enum { PIECE_TEXT = 1, PIECE_SCORE = 2, PIECE_TYPE = 3 };
enum { TRAINER_ALGORITHM = 3, TRAINER_SPACE_AS_SUFFIX = 24, TRAINER_BOS = 46, TRAINER_EOS = 47 };
enum { RULES_MAP = 2, RULES_ADD_PREFIX = 3, RULES_SQUEEZE_SPACES = 4, RULES_MARK_SPACES = 5 };
enum { ALGORITHM_UNIGRAM = 1, ALGORITHM_BPE = 2 };

typedef struct Field {
    uint64_t number;
    uint64_t integer;
    TextView bytes; /* the payload of any field but a varint */
} Field;

/* The settings in tokenizer.model. Each array holds one message's fields, by field number. */
typedef struct ModelSettings {
    Field trainer[TRAINER_EOS + 1], rules[RULES_MARK_SPACES + 1], denormalizer[RULES_MAP + 1];
} ModelSettings;

static bool take_varint(TextView *message, uint64_t *integer) {
    *integer = 0;
    for (size_t at = 0; at < message->length && at < 10; at++) {
        *integer |= (uint64_t)(message->data[at] & 0x7f) << 7 * at;
        if ((message->data[at] & 0x80) == 0) {
            *message = text_slice(*message, at + 1, message->length);
            return true;
        }
    }
    return false;
}

static snug_status take_field(TextView *message, Field *next, snug_error *error) {
    uint64_t key, length = 0;
    next->integer = 0;
    bool valid = take_varint(message, &key);
    switch (key & 7) {
    case WIRE_VARINT:
        valid = valid && take_varint(message, &next->integer);
        break;
    case WIRE_BYTES:
        valid = valid && take_varint(message, &length);
        break;
    case WIRE_64_BITS:
        length = 8;
        break;
    case WIRE_32_BITS:
        length = 4;
        break;
    default:
        valid = false;
    }
    next->number = key >> 3;
    if (!valid || next->number == 0 || length > message->length) {
        return FAIL(error, SNUG_BAD_MODEL,
                    "it is cut off, damaged or no SentencePiece model (a tiktoken file needs the "
                    "model's tokenizer.json beside it)");
    }
    next->bytes = text_slice(*message, 0, length);
    *message = text_slice(*message, length, message->length);
    return SNUG_OK;
}

/* Stores each field at its number in `fields`, over the default or an earlier field. Fields that
 * are numbered `count` or higher are skipped. */
static snug_status read_fields(TextView message, Field *fields, size_t count, snug_error *error) {
    for (Field next; message.length > 0;) {
        TRY(take_field(&message, &next, error));
        if (next.number < count) {
            fields[next.number] = next;
        }
    }
    return SNUG_OK;
}

static snug_status read_piece(Tokenizer *tokenizer, TextView message, snug_error *error) {
    TokenTable *table = &tokenizer->model.table;
    const int32_t id = (int32_t)table->count;
    Field piece[] = {[PIECE_TYPE].integer = TOKEN_NORMAL};
    TRY(read_fields(message, piece, COUNT_OF(piece), error));
    const TextView text = piece[PIECE_TEXT].bytes;
    const uint64_t type = piece[PIECE_TYPE].integer;
    float score = 0;
    if (piece[PIECE_SCORE].bytes.length == sizeof score) {
        memcpy(&score, piece[PIECE_SCORE].bytes.data, sizeof score);
    }
    if (text.length == 0 || type < TOKEN_NORMAL || type > TOKEN_BYTE) {
        return FAIL(error, SNUG_BAD_MODEL, "piece %d is empty or of an unknown type", id);
    }
    TRY(token_table_set(table, id, text, (TokenType)type, error));
    TokenEntry *entry = token_table_entry(table, id);
    entry->match = token_is_special(entry)      ? MATCH_RAW
                   : type == TOKEN_USER_DEFINED ? MATCH_VERBATIM
                                                : 0;
    if (type == TOKEN_UNKNOWN) {
        tokenizer->model.unknown = id;
    }
    return token_table_add_score(table, score, error);
}

static snug_status read_model(Tokenizer *tokenizer, TextView message, ModelSettings *model,
                              snug_error *error) {
    bool has_rules = false;
    for (Field next; message.length > 0;) {
        TRY(take_field(&message, &next, error));
        if (next.number == MODEL_PIECE) {
            TRY(read_piece(tokenizer, next.bytes, error));
        } else if (next.number == MODEL_TRAINER) {
            TRY(read_fields(next.bytes, model->trainer, COUNT_OF(model->trainer), error));
        } else if (next.number == MODEL_NORMALIZER) {
            has_rules = true;
            TRY(read_fields(next.bytes, model->rules, COUNT_OF(model->rules), error));
        } else if (next.number == MODEL_DENORMALIZER) {
            TRY(read_fields(next.bytes, model->denormalizer, COUNT_OF(model->denormalizer), error));
        }
    }
    /* The normaliser's rules come last in the file, so a truncated download lacks them. */
    if (!has_rules || tokenizer->model.unknown < 0) {
        return FAIL(error, SNUG_BAD_MODEL, "it is cut off or incomplete; download it again");
    }
    const uint64_t algorithm = model->trainer[TRAINER_ALGORITHM].integer;
    const char *unsupported =
        algorithm == ALGORITHM_UNIGRAM                    ? "the Unigram model"
        : algorithm != ALGORITHM_BPE                      ? "a word or character model"
        : model->trainer[TRAINER_SPACE_AS_SUFFIX].integer ? "treat_whitespace_as_suffix"
        : !model->rules[RULES_MARK_SPACES].integer        ? "escape_whitespaces=false"
        : model->denormalizer[RULES_MAP].bytes.length > 0 ? "a denormalizer"
                                                          : NULL;
    return unsupported == NULL ? SNUG_OK
                               : FAIL(error, SNUG_BAD_MODEL, "%s is not supported", unsupported);
}

/* Chooses where a space is prefixed: nowhere, at the text's start or, with "legacy", also after
 * each added token. "legacy" defaults to true, except for Llama's tokenizer classes. */
static PrefixScheme choose_scheme(const ModelSettings *model, const Value *config) {
    if (!model->rules[RULES_ADD_PREFIX].integer || !value_flag(config, "add_prefix_space", true)) {
        return PREFIX_NEVER;
    }
    const bool is_llama =
        text_starts_with(value_text(value_get(config, "tokenizer_class")), text_of("Llama"));
    return value_flag(config, "legacy", !is_llama) ? PREFIX_ALWAYS : PREFIX_FIRST;
}

static snug_status read_message(Tokenizer *tokenizer, TextView message, const Value *config,
                                snug_error *error) {
    ModelSettings model = {.trainer = {[TRAINER_ALGORITHM].integer = ALGORITHM_UNIGRAM,
                                       [TRAINER_BOS].bytes = text_of("<s>"),
                                       [TRAINER_EOS].bytes = text_of("</s>")},
                           .rules = {[RULES_ADD_PREFIX].integer = true,
                                     [RULES_SQUEEZE_SPACES].integer = true,
                                     [RULES_MARK_SPACES].integer = true}};
    TRY(read_model(tokenizer, message, &model, error));
    TRY(token_table_index(&tokenizer->model.table, error));
    tokenizer->bos = token_table_find(&tokenizer->model.table, model.trainer[TRAINER_BOS].bytes);
    tokenizer->eos = token_table_find(&tokenizer->model.table, model.trainer[TRAINER_EOS].bytes);
    tokenizer->piece_rules.squeeze_spaces = model.rules[RULES_SQUEEZE_SPACES].integer != 0;
    TextView map = model.rules[RULES_MAP].bytes;
    if (map.length > 0) {
        map.data = arena_copy_text(&tokenizer->pipeline.arena, map.data, map.length);
        if (map.data == NULL) {
            return FAIL_MEMORY(tokenizer->ledger, "the normalisation table", error);
        }
        TRY(piece_normalizer_set_map(&tokenizer->piece_rules, map, error));
    }
    return tokenizer_use_sentencepiece(tokenizer, choose_scheme(&model, config), error);
}

snug_status tokenizer_read_sentencepiece(Tokenizer *tokenizer, TokenizerFiles *files,
                                         snug_error *error) {
    const char *name = "tokenizer.model";
    Buffer message = {.ledger = tokenizer->ledger};
    snug_status status = whole_file_read_named(files->folder, name, false, &message, error);
    if (status == SNUG_OK && message.data != NULL) {
        status = read_message(tokenizer, buffer_text(&message), files->config, error);
        status = blame_file(files, name, status, error);
    }
    buffer_release(&message);
    return status;
}
