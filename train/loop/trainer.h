/* A whole run of zero_train: from the options to the trained model in the output folder. */
#ifndef CZ_TRAIN_LOOP_TRAINER_H
#define CZ_TRAIN_LOOP_TRAINER_H

#include <czero/comm.h>

#include "train/args/options.h"
#include "train/log.h"
#include "train/output/metrics.h"
#include "train/signals.h"

typedef struct cz_train_result {
    uint64_t n_steps;  /* Those before a resume included. */
    double first_loss; /* Of the first and last steps that this run took, or NaN. */
    double last_loss;
    uint64_t model_step; /* Whose weights the model has: the last, or the best. */
    cz_metrics eval;     /* Of that model. Either may be empty. */
    cz_metrics test;
    bool has_predictions;
    size_t peak_nbytes;   /* Resident, in the rank that needed most. */
    cz_signal stopped_by; /* Unless CZ_SIGNAL_NONE, step `n_steps` is saved, but no model. */
} cz_train_result;

/* Collective. `options` must be settled. Only rank 0 writes to its log. `signals` may be NULL. A
 * run that is refused leaves the output folder as it was. If a failure breaks `comm`, nothing is
 * released. */
cz_status cz_train(const cz_train_options *options, cz_comm *comm, const cz_log *log,
                   cz_signals *signals, cz_train_result *result, cz_error *err);

#endif
