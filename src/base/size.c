#include "base/size.h"

#include <stdio.h>

SizeText size_format(uint64_t bytes) {
    static const char *const units[] = {"bytes", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"};
    SizeText out;
    double amount = (double)bytes;
    size_t unit = 0;
    for (; amount >= 1024 && unit + 1 < COUNT_OF(units); unit++) {
        amount /= 1024;
    }
    const int decimals = unit == 0 ? 0 : unit <= 2 ? 1 : 2;
    (void)snprintf(out.text, sizeof out.text, "%.*f %s", decimals, amount, units[unit]);
    return out;
}
