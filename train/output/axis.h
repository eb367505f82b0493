/* An axis of a chart: its range, its round ticks and their labels. */
#ifndef CZ_TRAIN_OUTPUT_AXIS_H
#define CZ_TRAIN_OUTPUT_AXIS_H

#include <stdbool.h>
#include <stddef.h>

#include "core/quantities.h"

/* Tick i is at `low + i * spacing`. A logarithmic axis holds exponents of 10 throughout. */
typedef struct cz_axis {
    bool is_logarithmic;
    double low;
    double high;
    double spacing;
    size_t n_ticks;
} cz_axis;

/* From 0 to `n_steps`, in at most `max_gaps` gaps between ticks. */
cz_axis cz_axis_of_steps(size_t n_steps, size_t max_gaps);
/* Round ends that enclose the two. It is logarithmic if they are positive and far apart. */
cz_axis cz_axis_of_values(double low, double high, size_t max_gaps);

/* 0 at the low end, and 1 at the high one. */
double cz_axis_position(const cz_axis *axis, double value);
double cz_axis_tick(const cz_axis *axis, size_t index);

/* With so many significant digits at most: "0.25", "2.5e-5", "12.5k". */
cz_label cz_axis_number(double value, int n_digits);

#endif
