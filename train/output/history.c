#include "train/output/history.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "core/files.h"
#include "core/json.h"
#include "core/memory.h"
#include "core/numbers.h"

#define PIECE_NBYTES (64 * CZ_KIB)
/* More counts as not finite, so that no sum or difference overflows. */
#define MAX_MAGNITUDE 1e100

static double weighted_mean(double a, size_t n_a, double b, size_t n_b)
{
    return n_b == 0 ? a : a + (b - a) * ((double)n_b / (double)(n_a + n_b));
}

static cz_series_point merge(cz_series_point a, cz_series_point b)
{
    return (cz_series_point){
        .n_lines = a.n_lines + b.n_lines,
        .step = weighted_mean(a.step, a.n_lines, b.step, b.n_lines),
        .n_finite = a.n_finite + b.n_finite,
        .mean = weighted_mean(a.mean, a.n_finite, b.mean, b.n_finite),
        .low = fmin(a.low, b.low),
        .high = fmax(a.high, b.high),
    };
}

static void add_value(cz_series *curve, size_t step, double value)
{
    const bool is_finite = fabs(value) <= MAX_MAGNITUDE;
    const double kept = curve->last = is_finite ? value : NAN;
    const cz_series_point point = {1, (double)step, is_finite, is_finite ? value : 0, kept, kept};
    cz_series_point *points = curve->points;
    if (curve->count > 0 && points[curve->count - 1].n_lines < (size_t)1 << curve->n_merges) {
        points[curve->count - 1] = merge(points[curve->count - 1], point);
        return;
    }
    if (curve->count == CZ_MAX_SERIES_POINTS) {
        curve->count /= 2;
        curve->n_merges++;
        for (size_t i = 0; i < curve->count; i++)
            points[i] = merge(points[2 * i], points[2 * i + 1]);
    }
    points[curve->count++] = point;
}

/* NaN for what is not a number. */
static double number_in(const cJSON *line, const char *key)
{
    return cJSON_GetNumberValue(cz_json_get(line, key));
}

typedef void line_taker(cz_history *history, size_t step, const cJSON *line);

static void take_step(cz_history *history, size_t step, const cJSON *line)
{
    cz_series *curves = history->curves;
    size_t n_skipped = history->n_skipped;
    cz_json_size(cz_json_get(line, "skipped_steps"), &n_skipped);
    add_value(&curves[CZ_SERIES_LOSS], step, number_in(line, "loss"));
    add_value(&curves[CZ_SERIES_NORM], step, number_in(line, "grad_norm"));
    add_value(&curves[CZ_SERIES_RATE], step, number_in(line, "learning_rate"));
    add_value(&curves[CZ_SERIES_SPEED], step, number_in(line, "tokens_per_second"));
    add_value(&curves[CZ_SERIES_SKIPS], step, (double)n_skipped - (double)history->n_skipped);
    history->n_skipped = n_skipped;
}

/* An evaluation whose rows predict nothing has no loss. */
static void take_evaluation(cz_history *history, size_t step, const cJSON *line)
{
    if (cz_json_get(line, "eval_loss"))
        add_value(&history->curves[CZ_SERIES_EVAL_LOSS], step, number_in(line, "eval_loss"));
}

/* Returns the length of the whole lines at the start of `text`. */
static size_t take_lines(cz_history *history, line_taker *take, const char *text, size_t nbytes)
{
    size_t done = 0;
    for (const char *end; (end = memchr(text + done, '\n', nbytes - done));) {
        const size_t length = (size_t)(end - text) + 1 - done;
        cJSON *line = NULL;
        size_t step = 0;
        cz_json_parse(text + done, length, "", 1, &line, NULL);
        if (cz_json_size(cz_json_get(line, "step"), &step)) {
            take(history, step, line);
            history->n_steps = cz_max(history->n_steps, step);
            history->epoch = fmax(history->epoch, number_in(line, "epoch"));
        }
        cJSON_Delete(line);
        done += length;
    }
    return done;
}

static cz_status read_log(cz_history *history, const char *path, line_taker *take, size_t *offset,
                          cz_error *err)
{
    cz_file *file = NULL;
    char *piece = NULL;
    cz_status status;

    CZ_TRY(cz_file_open(cz_system_fs(), path, &file, err));
    CZ_TRY_CLEANUP(CZ_NEW(piece, PIECE_NBYTES, err));
    while (*offset < cz_file_nbytes(file)) {
        const size_t nbytes = cz_min(PIECE_NBYTES, cz_file_nbytes(file) - *offset);
        CZ_TRY_CLEANUP(cz_file_read(file, *offset, piece, nbytes, err));
        const size_t taken = take_lines(history, take, piece, nbytes);
        if (taken == 0 && nbytes < PIECE_NBYTES)
            break;
        /* No run writes a line that is longer than a piece. */
        *offset += taken > 0 ? taken : nbytes;
    }

cleanup:
    free(piece);
    cz_file_close(file);
    return status;
}

cz_status cz_history_update(cz_history *history, const char *steps_path,
                            const char *evaluations_path, cz_error *err)
{
    CZ_TRY(read_log(history, steps_path, take_step, &history->steps_nbytes, err));
    return read_log(history, evaluations_path, take_evaluation, &history->evaluations_nbytes, err);
}
