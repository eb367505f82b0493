/* Micro-batches through the model, for training and evaluation alike. */
#ifndef CZ_TRAIN_LOOP_MICROBATCHES_H
#define CZ_TRAIN_LOOP_MICROBATCHES_H

#include "train/run.h"

/* Rows to take through the model, in micro-batches that go to the data-parallel ranks in turn. */
typedef struct cz_rows_pass {
    const cz_dataset *data;
    cz_row_range rows;
    size_t batch_rows;
    cz_model_mode mode;
    double loss_factor;
    /* Optional: called after each forward of the model's head, with the rows in the run's batch. */
    cz_status (*note)(void *context, cz_slot *slot, cz_row_range rows, cz_error *err);
    void *context;
} cz_rows_pass;

/* Collective. A failure has stopped the engine. */
cz_status cz_run_pass(cz_run *run, const cz_rows_pass *pass, cz_error *err);

/* Waits for the passes since the last call, and adds this rank's loss to `*loss`. A
 * failure has stopped the engine. */
cz_status cz_run_add_loss(cz_run *run, double *loss, cz_error *err);

#endif
