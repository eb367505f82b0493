#include "train/output/axis.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define MIN_LOGARITHMIC_RATIO 100
/* An axis spans this share of its values at least, so that its labels differ in four digits. */
#define MIN_RELATIVE_SPAN 0.02
#define MIN_SPAN 1e-100

/* The least of 1, 2 and 5 times a power of 10 that is not below `value`. */
static double round_spacing(double value)
{
    const double power = pow(10, floor(log10(value)));
    const double digits = value / power;
    return power * (digits <= 1 ? 1 : digits <= 2 ? 2 : digits <= 5 ? 5 : 10);
}

cz_axis cz_axis_of_steps(size_t n_steps, size_t max_gaps)
{
    const double high = fmax((double)n_steps, 1);
    const double spacing = fmax(round_spacing(high / (double)max_gaps), 1);
    return (cz_axis){.high = high, .spacing = spacing, .n_ticks = (size_t)(high / spacing) + 1};
}

cz_axis cz_axis_of_values(double low, double high, size_t max_gaps)
{
    cz_axis axis = {.is_logarithmic = low > 0 && high >= MIN_LOGARITHMIC_RATIO * low};
    if (axis.is_logarithmic) {
        low = log10(low);
        high = log10(high);
    } else if (high - low < MIN_SPAN) {
        low = fmin(low, 0);
        high = high < MIN_SPAN ? 1 : high;
    }
    high = fmax(high, low + MIN_RELATIVE_SPAN * fabs(low));
    axis.spacing = fmax(round_spacing((high - low) / (double)max_gaps), axis.is_logarithmic);
    /* A value that lies on a tick, but for rounding, needs no further one. */
    const double first = floor(low / axis.spacing + 1e-9);
    const double last = ceil(high / axis.spacing - 1e-9);
    axis.low = first * axis.spacing;
    axis.high = last * axis.spacing;
    axis.n_ticks = (size_t)(last - first) + 1;
    return axis;
}

double cz_axis_position(const cz_axis *axis, double value)
{
    const double place = axis->is_logarithmic ? log10(value) : value;
    return (place - axis->low) / (axis->high - axis->low);
}

double cz_axis_tick(const cz_axis *axis, size_t index)
{
    const double place = (round(axis->low / axis->spacing) + (double)index) * axis->spacing;
    return axis->is_logarithmic ? pow(10, place) : place;
}

cz_label cz_axis_number(double value, int n_digits)
{
    const double size = fabs(value);
    cz_label label;
    if (size == 0 || (size >= 1e-3 && size < 1e9)) {
        const double unit = size >= 1e6 ? 1e6 : size >= 1e3 ? 1e3 : 1;
        const char *suffix = size >= 1e6 ? "M" : size >= 1e3 ? "k" : "";
        snprintf(label.text, sizeof label.text, "%.*g%s", n_digits, value / unit, suffix);
        return label;
    }
    snprintf(label.text, sizeof label.text, "%.*e", n_digits - 1, value);
    char *exponent = strchr(label.text, 'e');
    const long power = strtol(exponent + 1, NULL, 10);
    *exponent = '\0';
    snprintf(label.text, sizeof label.text, "%ge%ld", strtod(label.text, NULL), power);
    return label;
}
