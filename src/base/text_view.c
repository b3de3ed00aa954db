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
