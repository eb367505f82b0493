#include "core/quantities.h"

#include <inttypes.h>
#include <locale.h>
#include <stdio.h>
#include <stdlib.h>

#include "core/numbers.h"

cz_label cz_bytes_text(double nbytes)
{
    static const char *const units[] = {"B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"};
    size_t unit = 0;
    for (; nbytes >= 1024 && unit + 1 < CZ_LENGTH(units); unit++)
        nbytes /= 1024;
    cz_label label;
    snprintf(label.text, sizeof label.text, "%.*f %s", unit > 0, nbytes, units[unit]);
    return label;
}

cz_label cz_count_text(uint64_t count)
{
    char digits[24];
    const int n_digits = snprintf(digits, sizeof digits, "%" PRIu64, count);
    cz_label label = {""};
    size_t length = 0;
    for (int i = 0; i < n_digits; i++) {
        if (i > 0 && (n_digits - i) % 3 == 0)
            label.text[length++] = ',';
        label.text[length++] = digits[i];
    }
    return label;
}

cz_label cz_double_text(double value)
{
    const locale_t plain = newlocale(LC_ALL_MASK, "C", (locale_t)0);
    const locale_t previous = uselocale(plain);
    cz_label label;
    for (int precision = 15; precision <= 17; precision++) {
        snprintf(label.text, sizeof label.text, "%.*g", precision, value);
        if (strtod(label.text, NULL) == value)
            break;
    }
    uselocale(previous);
    if (plain)
        freelocale(plain);
    return label;
}
