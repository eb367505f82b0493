/* The resolved arguments of a run: the options and the config file, merged into a filled config
 * and the step counts that the training loop goes by. They are resolved in two calls, so that most
 * mistakes show before a model is downloaded. */
#ifndef CZ_TRAIN_ARGS_RESOLVED_ARGS_H
#define CZ_TRAIN_ARGS_RESOLVED_ARGS_H

#include "train/args/options.h"
#include "train/log.h"
#include "zero/config/settings.h"

typedef struct cz_resolved_args {
    /* From cz_resolve_args(). */
    const cz_train_options *options;
    size_t n_ranks;
    cz_config *config;    /* For the engine, after cz_resolve_length(). */
    cz_settings settings; /* cz_resolve_length() changes only the schedule's step counts. */
    size_t step_rows;     /* Micro-batch rows x accumulation x ranks. */
    /* The step_rows that the run began with. A resumed run sets it before cz_resolve_length(). A
     * step of so many rows is a *nominal* one. */
    size_t nominal_rows;
    bool decay_all; /* False: biases and norm weights are exempt from weight decay. */

    /* From cz_resolve_length(). */
    size_t epoch_rows;      /* All, unless --dataloader_drop_last leaves some out. */
    size_t steps_per_epoch; /* The last of them takes the rows that are left. */
    size_t nominal_epoch_steps;
    /* Unless --max_steps counts the steps themselves, the length and the schedule are in nominal
     * steps. So a row is learnt as often, and at the same rate, whatever batch a resume has. */
    bool is_nominal;
    size_t length;       /* Of the run, in nominal steps if `is_nominal`. */
    size_t total_steps;  /* The number of the last step. */
    size_t epoch_phase;  /* An epoch ends with the steps that leave this remainder. */
    size_t log_interval; /* These three are in steps. 0: never on the way. */
    size_t save_interval;
    size_t eval_interval;
} cz_resolved_args;

/* Reads the config, fills all that does not depend on the data, and logs the warnings. `options`
 * must be settled, and outlive `*out`. After a failure `*out` holds nothing. */
cz_status cz_resolve_args(const cz_train_options *options, size_t n_ranks, const cz_log *log,
                          cz_resolved_args *out, cz_error *err);

/* Call it once. A run that does not train has no steps, whatever `n_train_rows` is. */
cz_status cz_resolve_length(cz_resolved_args *resolved, size_t n_train_rows, const cz_log *log,
                            cz_error *err);

/* The nominal steps from the start of the first epoch to a place in the data. */
size_t cz_nominal_step(const cz_resolved_args *resolved, size_t epoch, size_t n_rows_done);

typedef struct cz_resume_point {
    size_t n_steps;
    size_t n_nominal_steps;
    size_t n_rows_done; /* In the present epoch, and fewer than epoch_rows. */
} cz_resume_point;

/* After cz_resolve_length(): counts a resumed run's remaining steps, at the present batch size. */
void cz_resolve_resume(cz_resolved_args *resolved, cz_resume_point from);

void cz_resolved_args_clear(cz_resolved_args *resolved); /* Accepts a zeroed one. */

/* What is due once `step` steps are done. The last step is always logged; it is saved unless
 * save_strategy is "no", and evaluated with do_eval. */
bool cz_logs_at(const cz_resolved_args *resolved, size_t step);
bool cz_saves_at(const cz_resolved_args *resolved, size_t step);
bool cz_evaluates_at(const cz_resolved_args *resolved, size_t step);

#endif
