/* DeepSpeed gives a save no id. A file's stamp stands in: all that the files of one save share. */
#ifndef CZ_CKPT_FORMATS_DEEPSPEED_STAMP_H
#define CZ_CKPT_FORMATS_DEEPSPEED_STAMP_H

#include "ckpt/formats/deepspeed/pickled.h"

typedef enum cz_ds_fact {
    /* In model files. */
    CZ_DS_SHAPES,
    CZ_DS_WORLD_SIZE,
    CZ_DS_STEP,
    CZ_DS_SKIPPED,
    CZ_DS_SAMPLES,
    CZ_DS_FROZEN_SHAPES,
    /* In optimizer files. */
    CZ_DS_UPDATES,
    CZ_DS_SCALER,
    CZ_DS_RATES,
    CZ_DS_STATES, /* Left to whoever reads the groups. */
    /* In both. */
    CZ_DS_VERSION,
    CZ_DS_CONFIG,
    CZ_DS_N_FACTS,
} cz_ds_fact;

typedef struct cz_ds_stamp {
    uint64_t facts[CZ_DS_N_FACTS]; /* Each is a count, a hash or CZ_DS_UNKNOWN. */
    /* The updates that the run has applied, by this file. Model and optimizer files usually agree
     * on it, but not in a run that once resumed without its optimizer. */
    uint64_t n_applied;
} cz_ds_stamp;

void cz_ds_stamp_model(const cz_torch_file *file, cz_ds_stamp *out);
cz_status cz_ds_stamp_optimizer(cz_torch_file *file, const cz_ds_slot *slots, size_t n_slots,
                                cz_ds_stamp *out, cz_error *err);

/* Whether a program can make it differ within one save, as by a learning rate for each rank. */
bool cz_ds_is_weak(cz_ds_fact fact);
void cz_ds_forget_weak(cz_ds_stamp *stamp);

/* Whether they differ in no fact that both know. */
bool cz_ds_stamps_agree(const cz_ds_stamp *a, const cz_ds_stamp *b);

typedef struct cz_ds_reason {
    char text[192];
} cz_ds_reason;

/* "the step is 2 against 3", "the configs differ" */
cz_ds_reason cz_ds_contrast(cz_ds_fact fact, uint64_t own, uint64_t other);

#endif
