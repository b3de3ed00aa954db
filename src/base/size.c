#include "base/size.h"

#include <stdio.h>

SizeText size_format(uint64_t bytes) {
    static const char *const units[] = {"KiB", "MiB", "GiB", "TiB", "PiB", "EiB"};
    SizeText out;
    if (bytes < KIB) {
        (void)snprintf(out.text, sizeof out.text, "%u bytes", (unsigned)bytes);
        return out;
    }
    double amount = (double)bytes / 1024;
    size_t unit = 0;
    for (; amount >= 1024 && unit + 1 < COUNT_OF(units); unit++) {
        amount /= 1024;
    }
    (void)snprintf(out.text, sizeof out.text, "%.*f %s", unit < 2 ? 1 : 2, amount, units[unit]);
    return out;
}
