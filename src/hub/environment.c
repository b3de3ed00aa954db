#include "hub/environment.h"

#include "base/encoding.h"
#include "base/file.h"
#include "base/size.h"

#include <stdlib.h>
#include <string.h>

#define BLANKS " \t\r\n"
/* These limits and NAME_MAX_BYTES together keep every path and address inside a LongText. */
#define FOLDER_MAX_BYTES 2048
#define ENDPOINT_MAX_BYTES 512
#define DEFAULT_STALL_SECONDS 30
#define LONGEST_STALL_SECONDS 86400

const char *hub_env_get(const char *variable) {
    const char *text = getenv(variable);
    return text && *text ? text : NULL;
}

static const char *get_either(const char *variable, const char *older_name) {
    const char *text = hub_env_get(variable);
    return text ? text : hub_env_get(older_name);
}

static bool is_true(const char *text) {
    return matches_any(text, same_caseless, STRING_LIST("1", "on", "yes", "true"));
}

bool hub_env_offline(void) {
    return is_true(get_either("HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"));
}

LongText hub_env_expand(const char *path, const char *suffix) {
    char expanded[OS_PATH_BYTES];
    return os_path_expand_home(path, expanded) ? text_format("%s%s", expanded, suffix)
                                               : (LongText){""};
}

static LongText in_hub_home(const char *suffix) {
    const char *home = hub_env_get("HF_HOME"), *caches = hub_env_get("XDG_CACHE_HOME");
    return home ? hub_env_expand(home, suffix)
                : hub_env_expand(caches ? caches : "~/.cache",
                                 text_format("/huggingface%s", suffix).text);
}

snug_status hub_env_cache_folder(LongText *path, snug_error *error) {
    const char *configured = get_either("HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE");
    *path = configured ? hub_env_expand(configured, "") : in_hub_home("/hub");
    if (path->text[0] == '\0' || strlen(path->text) > FOLDER_MAX_BYTES) {
        return FAIL(error, SNUG_FAILED,
                    "there is no folder for downloads; set HF_HOME to a path of under %d bytes",
                    FOLDER_MAX_BYTES);
    }
    return SNUG_OK;
}

static LongText trim(const char *text, const char *unwanted) {
    text += strspn(text, unwanted);
    size_t length = strlen(text);
    while (length > 0 && strchr(unwanted, text[length - 1])) {
        length--;
    }
    return text_format("%.*s", (int)length, text);
}

snug_status hub_env_endpoint(LongText *endpoint, snug_error *error) {
    const char *configured = hub_env_get("HF_ENDPOINT");
    *endpoint = trim(configured ? configured : "https://huggingface.co", BLANKS "/");
    const char *text = endpoint->text;
    if (strlen(text) > ENDPOINT_MAX_BYTES ||
        !(starts_caseless(text, "https://") || starts_caseless(text, "http://"))) {
        return FAIL(error, SNUG_BAD_USAGE,
                    "HF_ENDPOINT must be an https:// or http:// address of at most %d bytes",
                    ENDPOINT_MAX_BYTES);
    }
    return SNUG_OK;
}

snug_status hub_env_read_word(Ledger *ledger, const char *path, LongText *word, snug_error *error) {
    *word = (LongText){""};
    if (os_path_kind_of(path) != OS_PATH_FILE) {
        return SNUG_OK;
    }
    File *file;
    TRY(file_open(ledger, path, &file, error));
    const snug_status status =
        file_read(file, 0, word->text, size_min(file->size, sizeof word->text - 1), error);
    file_close(file);
    const TextEncoding encoding = encoding_detect(text_of(word->text), false);
    *word = trim(word->text + (encoding.unit_bytes == 1 ? encoding.mark_bytes : 0), BLANKS);
    return status;
}

snug_status hub_env_token(Ledger *ledger, LongText *token, snug_error *error) {
    *token = (LongText){""};
    if (is_true(hub_env_get("HF_HUB_DISABLE_IMPLICIT_TOKEN"))) {
        return SNUG_OK;
    }
    const char *variable = get_either("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN");
    const char *configured = hub_env_get("HF_TOKEN_PATH");
    const LongText path = configured ? hub_env_expand(configured, "") : in_hub_home("/token");
    if (variable) {
        *token = trim(variable, BLANKS);
    } else {
        TRY(hub_env_read_word(ledger, path.text, token, error));
    }
    for (const char *at = token->text; *at; at++) {
        if ((unsigned char)*at <= ' ' || (unsigned char)*at > '~') {
            return FAIL(error, SNUG_BAD_USAGE,
                        "the token in %s holds a space or a character outside ASCII; copy it "
                        "again from https://huggingface.co/settings/tokens",
                        variable ? "HF_TOKEN" : path.text);
        }
    }
    return SNUG_OK;
}

long hub_env_stall_seconds(void) {
    const char *text = hub_env_get("HF_HUB_DOWNLOAD_TIMEOUT");
    const long seconds = text ? strtol(text, NULL, 10) : 0;
    return seconds > 0 ? (long)size_min((uint64_t)seconds, LONGEST_STALL_SECONDS)
                       : DEFAULT_STALL_SECONDS;
}
