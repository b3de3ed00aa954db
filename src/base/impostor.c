#include "base/impostor.h"

#include "base/affix.h"
#include "base/encoding.h"
#include "base/size.h"

#include <string.h>

#define HEAD_BYTES 256

static const struct {
    const char *start, *verdict; /* no verdict: the text is a server's own explanation */
} impostors[] = {
    {"version https://git-lfs", "is a Git LFS pointer; run `git lfs pull` in its repository, or "
                                "give the model's Hugging Face name"},
    {"/annex/objects/", "is a git-annex pointer; run `git annex get` in its repository"},
    {"../../blobs/", "is a link that was copied as text; copy the model again with `cp -rL`"},
    {"<!doctype html", IMPOSTOR_WEB_PAGE},
    {"<html", IMPOSTOR_WEB_PAGE},
    {"<head>", IMPOSTOR_WEB_PAGE},
    {"<?xml", NULL},
    {"{\"error\":", NULL},
    {"404: Not Found", NULL},
    {"Not Found", NULL},
    {"Entry not found", NULL},
    {"Repository not found", NULL},
    {"Access to model", NULL},
    {"Invalid username or password", NULL},
    {"Invalid credentials", NULL},
    {"Found. Redirecting", NULL},
    {"Temporary Redirect. Redirecting", NULL},
};

snug_status impostor_check(File *file, snug_error *error) {
    char head[HEAD_BYTES + 1] = {0};
    const size_t length = size_min(file->size, HEAD_BYTES);
    TRY(file_read(file, 0, head, length, error));
    const TextEncoding encoding = encoding_detect((TextView){head, length}, false);
    const char *text = head + encoding.mark_bytes;
    /* Without a byte order mark, zero bytes more likely belong to a binary header than to UTF-16.
     */
    char converted[2 * HEAD_BYTES] = {0};
    if (encoding.unit_bytes > 1 && encoding.mark_bytes > 0) {
        TRY(encoding_decode(encoding, (TextView){text, length - encoding.mark_bytes}, converted,
                            sizeof converted - 1, &(Decoded){0}, error));
        text = converted;
    }
    text += strspn(text, " \t\r\n");
    for (size_t i = 0; i < COUNT_OF(impostors); i++) {
        if (!starts_caseless(text, impostors[i].start)) {
            continue;
        }
        if (impostors[i].verdict != NULL) {
            return FAIL(error, SNUG_BAD_MODEL, "%s %s", file->path, impostors[i].verdict);
        }
        return FAIL(error, SNUG_BAD_MODEL,
                    "%s holds a web server's message (%.*s); check the address and download it "
                    "again, following redirects (curl -fL), logged in if the model is gated",
                    file->path, (int)strcspn(text, "\r\n"), text);
    }
    return SNUG_OK;
}
