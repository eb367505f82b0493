/* A pass over the validation or the test data, and what it leaves in the output folder. */
#ifndef CZ_TRAIN_LOOP_EVALUATION_H
#define CZ_TRAIN_LOOP_EVALUATION_H

#include "train/run.h"

/* Collective, and called now and then between passes. If it stops the run, the evaluation ends
 * without a result. */
typedef struct cz_eval_callback {
    cz_status (*call)(void *context, cz_error *err);
    void *context;
} cz_eval_callback;

/* Collective. Leaves the metrics in the run's result, in the evaluations' log, and as the last. */
cz_status cz_run_evaluate(cz_run *run, cz_eval_callback callback, cz_error *err);

/* Collective. The same for the weights of an earlier step, which the log has already. */
cz_status cz_run_evaluate_again(cz_run *run, cz_error *err);

/* Collective. Writes a prediction for each test row, and the metrics if rows have answers. */
cz_status cz_run_predict(cz_run *run, cz_error *err);

#endif
