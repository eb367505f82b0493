/* What the logs in an output folder say of the whole run, in a fixed amount of memory. */
#ifndef CZ_TRAIN_OUTPUT_HISTORY_H
#define CZ_TRAIN_OUTPUT_HISTORY_H

#include "core/error.h"

#define CZ_MAX_SERIES_POINTS 256

/* Consecutive lines of a log. */
typedef struct cz_series_point {
    size_t n_lines;
    double step; /* Their mean. */
    size_t n_finite;
    double mean; /* These three are of the finite values, if there are any. */
    double low;
    double high;
} cz_series_point;

/* When it is full, each two points become one. */
typedef struct cz_series {
    cz_series_point points[CZ_MAX_SERIES_POINTS];
    size_t count;
    unsigned n_merges;
    double last; /* The last line's value, or NaN. */
} cz_series;

typedef enum cz_series_kind {
    CZ_SERIES_LOSS,
    CZ_SERIES_NORM,
    CZ_SERIES_RATE,
    CZ_SERIES_SPEED,
    CZ_SERIES_SKIPS, /* The steps skipped since the line before. */
    CZ_SERIES_EVAL_LOSS,
    CZ_N_SERIES,
} cz_series_kind;

/* Start it zeroed. */
typedef struct cz_history {
    cz_series curves[CZ_N_SERIES];
    size_t n_steps; /* The highest that a line has. */
    double epoch;
    size_t n_skipped;
    size_t steps_nbytes; /* How much of each log has been read. */
    size_t evaluations_nbytes;
} cz_history;

/* Takes in the whole lines that the logs at these paths have gained since the last call. Lines that
 * have no step are passed over. */
cz_status cz_history_update(cz_history *history, const char *steps_path,
                            const char *evaluations_path, cz_error *err);

#endif
