/* The trainer's own part of a checkpoint: where in the data the run stands, and the like. */
#ifndef CZ_TRAIN_RESUME_TRAINER_STATE_H
#define CZ_TRAIN_RESUME_TRAINER_STATE_H

#include <czero/ckpt.h>

#include "core/text.h"

/* The best evaluation so far, which has a tag. */
typedef struct cz_best {
    uint64_t step; /* 0: there is none. */
    double epoch;
    double value;
    cz_label metric; /* "the lowest loss" */
    uint64_t data;   /* The fingerprint of the validation rows, or 0 if unknown. */
    bool is_highest; /* Greater is better. Known only of this process's own evaluations. */
} cz_best;

static inline bool cz_beats(const cz_best *own, const cz_best *other)
{
    return other->step == 0 ||
           (own->is_highest ? own->value > other->value : own->value < other->value);
}

/* Start it zeroed, and clear it also after a failure. */
typedef struct cz_trainer_state {
    size_t epoch;
    size_t n_rows_done;  /* Of this epoch. */
    uint64_t data_order; /* Changes with the training rows, and with their order. */
    /* See cz_resolved_args. The first two are 0 where a checkpoint does not say. */
    size_t nominal_rows;
    size_t nominal_epoch_steps;
    size_t n_nominal_steps;
    bool is_nominal;
    uint64_t base; /* A fingerprint of the model that the run began with, or 0 if unknown. */
    /* Of the steps since the last logged one. */
    double loss_sum;
    size_t n_losses;
    cz_best best;
    /* Empty, or the folder of the best tag, where that is another run's that this one continues. */
    cz_string best_dir;
    cz_dtype source_dtype;  /* Of the model from which the run started. */
    cz_string resumed_args; /* Empty, or see train/resume/resumed_args.h. */
    /* What cz_run_record_choices() gives now, and what it gave in the run that saved. */
    cz_string choices;
    struct cJSON *saved_choices;

    /* A checkpoint of DeepSpeed's knows nothing of the rows. The Trainer's folder at least has the
     * epochs done, and the rows that its ranks took at a time; otherwise those are 0. */
    bool is_foreign;
    bool has_foreign_best;
    double n_foreign_epochs;
    size_t foreign_batch_rows;
} cz_trainer_state;

void cz_trainer_state_clear(cz_trainer_state *state);

/* The caller frees `*out`. */
cz_status cz_trainer_state_to_json(const cz_trainer_state *state, char **out, cz_error *err);

/* In the Trainer's folder, its count of steps also replaces the checkpoint's. */
cz_status cz_trainer_state_from_ckpt(cz_ckpt *ckpt, cz_trainer_state *out, cz_error *err);

/* Puts a foreign position as far into data of `n_rows` as its run had come. */
void cz_trainer_state_settle(cz_trainer_state *state, uint64_t n_steps, size_t n_rows,
                             size_t step_rows);

#endif
