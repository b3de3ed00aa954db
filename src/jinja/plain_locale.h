/* Switches to the C locale, so that numbers and dates are read and written as in Python. */
#ifndef SNUG_JINJA_PLAIN_LOCALE_H
#define SNUG_JINJA_PLAIN_LOCALE_H

#include <locale.h>

/* Affects only this thread. Returns the locale to restore, or 0 if nothing changed. */
static inline locale_t plain_locale_enter(void) {
    const locale_t plain = newlocale(LC_ALL_MASK, "C", (locale_t)0);
    return plain != (locale_t)0 ? uselocale(plain) : plain;
}

static inline void plain_locale_leave(locale_t earlier) {
    if (earlier != (locale_t)0) {
        freelocale(uselocale(earlier));
    }
}

#endif
