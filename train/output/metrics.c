#include "train/output/metrics.h"

#include <math.h>
#include <string.h>

#include "core/memory.h"

cz_metrics cz_metrics_of_task(cz_train_task task)
{
    const char *const *names = cz_tasks[task].metrics;
    cz_metrics metrics = {0};
    for (; metrics.count < CZ_MAX_METRICS && names[metrics.count]; metrics.count++)
        metrics.items[metrics.count] = (cz_metric){names[metrics.count], NAN};
    return metrics;
}

const cz_metric *cz_metrics_find(const cz_metrics *metrics, const char *name)
{
    static const char prefix[] = "eval_";
    if (cz_starts_with(name, prefix))
        name += strlen(prefix);
    for (size_t i = 0; i < metrics->count; i++) {
        if (strcmp(metrics->items[i].name, name) == 0)
            return &metrics->items[i];
    }
    return NULL;
}

cz_outcome cz_classify(const float *logits, size_t n_labels, double answer)
{
    size_t best = 0;
    for (size_t i = 1; i < n_labels; i++)
        best = logits[i] > logits[best] ? i : best;
    double sum = 0;
    for (size_t i = 0; i < n_labels; i++)
        sum += exp((double)logits[i] - logits[best]);
    return (cz_outcome){answer, (double)best, 1 / sum};
}

typedef struct label_counts {
    size_t n_answers;
    size_t n_predictions;
    size_t n_hits;
} label_counts;

static cz_status score_labels(const cz_outcome *outcomes, size_t n_outcomes, size_t n_labels,
                              double *accuracy, double *f1, cz_error *err)
{
    label_counts *counts = NULL;
    CZ_TRY(CZ_NEW(counts, n_labels, err));
    for (const cz_outcome *o = outcomes; o < outcomes + n_outcomes; o++) {
        if (isnan(o->answer))
            continue;
        counts[(size_t)o->answer].n_answers++;
        counts[(size_t)o->prediction].n_predictions++;
        counts[(size_t)o->answer].n_hits += o->answer == o->prediction;
    }

    label_counts all = {0};
    double f1_sum = 0;
    size_t n_occurring = 0;
    for (const label_counts *c = counts; c < counts + n_labels; c++) {
        if (c->n_answers + c->n_predictions == 0)
            continue;
        f1_sum += 2 * (double)c->n_hits / (double)(c->n_answers + c->n_predictions);
        n_occurring++;
        all.n_hits += c->n_hits;
        all.n_answers += c->n_answers;
    }
    if (n_occurring > 0) {
        *accuracy = (double)all.n_hits / (double)all.n_answers;
        *f1 = f1_sum / (double)n_occurring;
    }
    free(counts);
    return CZ_OK;
}

typedef struct point {
    double x;
    double y;
} point;

/* Values count from the first point's, so that a constant has no spread from rounding. */
static double correlate(const point *points, size_t count)
{
    point mean = {0};
    for (const point *p = points; p < points + count; p++) {
        mean.x += (p->x - points->x) / (double)count;
        mean.y += (p->y - points->y) / (double)count;
    }
    double xx = 0;
    double yy = 0;
    double xy = 0;
    for (const point *p = points; p < points + count; p++) {
        const point centred = {p->x - points->x - mean.x, p->y - points->y - mean.y};
        xx += centred.x * centred.x;
        yy += centred.y * centred.y;
        xy += centred.x * centred.y;
    }
    return xx > 0 && yy > 0 ? xy / sqrt(xx * yy) : NAN;
}

static int compare_x(const void *a, const void *b)
{
    const double left = ((const point *)a)->x;
    const double right = ((const point *)b)->x;
    return (left > right) - (left < right);
}

/* Replaces each x with its rank, where equal ones share their mean, and swaps it with y. */
static void rank_and_swap(point *points, size_t count)
{
    qsort(points, count, sizeof *points, compare_x);
    for (size_t begin = 0, end = 0; begin < count; begin = end) {
        while (end < count && points[end].x == points[begin].x)
            end++;
        for (size_t i = begin; i < end; i++)
            points[i] = (point){points[i].y, (double)(begin + end) / 2};
    }
}

static cz_status score_cosines(const cz_outcome *outcomes, size_t n_outcomes, double *pearson,
                               double *spearman, cz_error *err)
{
    point *points = NULL;
    size_t count = 0;
    CZ_TRY(CZ_NEW(points, n_outcomes, err));
    for (const cz_outcome *o = outcomes; o < outcomes + n_outcomes; o++) {
        if (!isnan(o->answer))
            points[count++] = (point){o->answer, o->prediction};
    }
    *pearson = correlate(points, count);
    /* A NaN has no rank. */
    if (!isnan(*pearson)) {
        rank_and_swap(points, count);
        rank_and_swap(points, count);
        *spearman = correlate(points, count);
    }
    free(points);
    return CZ_OK;
}

cz_status cz_metrics_compute(cz_train_task task, double loss, const cz_outcome *outcomes,
                             size_t n_outcomes, size_t n_labels, cz_metrics *out, cz_error *err)
{
    *out = cz_metrics_of_task(task);
    cz_metric *items = out->items;
    items[0].value = loss;
    if (cz_task_predicts_label(task))
        return score_labels(outcomes, n_outcomes, n_labels, &items[1].value, &items[2].value, err);
    if (cz_task_predicts_score(task))
        return score_cosines(outcomes, n_outcomes, &items[1].value, &items[2].value, err);
    items[1].value = exp(loss);
    return CZ_OK;
}
