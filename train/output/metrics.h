/* What an evaluation reports. */
#ifndef CZ_TRAIN_OUTPUT_METRICS_H
#define CZ_TRAIN_OUTPUT_METRICS_H

#include "core/text.h"
#include "train/task.h"

typedef struct cz_metric {
    const char *name; /* Static: "loss", "f1". */
    double value;     /* NaN where it is not defined, as for a correlation with a constant. */
} cz_metric;

typedef struct cz_metrics {
    cz_metric items[CZ_MAX_METRICS]; /* The loss is first. */
    size_t count;
} cz_metrics;

/* What the model made of one example. All are doubles, so that ranks can sum their parts. */
typedef struct cz_outcome {
    double answer;     /* The label or score that the data gives, or NaN. */
    double prediction; /* The likeliest label, or the cosine. */
    double confidence; /* That label's probability. */
} cz_outcome;

/* A task's metrics, each NaN. */
cz_metrics cz_metrics_of_task(cz_train_task task);

/* The metric of that name, with or without "eval_" before it, or NULL. */
const cz_metric *cz_metrics_find(const cz_metrics *metrics, const char *name);

cz_outcome cz_classify(const float *logits, size_t n_labels, double answer);

/* From the mean loss, and unless the targets are tokens, the outcomes that have an answer. F1 is
 * the mean over the labels that occur as an answer or a prediction. */
cz_status cz_metrics_compute(cz_train_task task, double loss, const cz_outcome *outcomes,
                             size_t n_outcomes, size_t n_labels, cz_metrics *out, cz_error *err);

#endif
