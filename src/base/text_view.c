#include "base/text_view.h"

TextView text_of(const char *string) {
    return (TextView){string, strlen(string)};
}

bool text_equals(TextView a, TextView b) {
    return a.length == b.length && text_starts_with(a, b);
}

bool text_starts_with(TextView text, TextView start) {
    return start.length == 0 ||
           (text.length >= start.length && memcmp(text.data, start.data, start.length) == 0);
}

bool matches_any(const char *text, bool (*test)(const char *, const char *),
                 const char *const *list) {
    while (*list != NULL && !test(text, *list)) {
        list++;
    }
    return *list != NULL;
}
