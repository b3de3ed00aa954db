#include "base/impostor.h"

#include "base/affix.h"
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

/* Every start above is ASCII, so UTF-16 needs only its zeros dropped. */
static void narrow(char *head, size_t length) {
    if (memcmp(head, "\xff\xfe", 2) != 0 && memcmp(head, "\xfe\xff", 2) != 0) {
        return;
    }
    char *out = head;
    for (size_t i = 2; i < length; i++) {
        if (head[i] != '\0') {
            *out++ = head[i];
        }
    }
    *out = '\0';
}

snug_status impostor_check(File *file, snug_error *error) {
    char head[HEAD_BYTES + 1] = {0};
    const size_t length = size_min(file->size, HEAD_BYTES);
    TRY(file_read(file, 0, head, length, error));
    narrow(head, length);
    const char *text = head + strspn(head, "\xef\xbb\xbf \t\r\n");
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
