/* A small model on a real engine, whose gradients a test can read. */
#ifndef CZ_TESTS_TRAIN_MODEL_RIG_H
#define CZ_TESTS_TRAIN_MODEL_RIG_H

#include "tests/support/support.h"
#include "train/model/pass.h"

typedef struct rig {
    /* Set by rig_create(), and free to change until rig_start(). */
    cz_model_config config;
    cz_model_tensors tensors;
    cz_dtype weight_dtype;
    cz_dtype activation_dtype;
    int stage;
    cz_model model;
    /* Set by rig_start(). */
    cz_ops ops;
    cz_slot *slot;
    double **weights; /* As the model sees them. */
} rig;

/* Two blocks, with every dropout on. */
cz_model_config small_config(void);

/* The same for each family and each task that it can do, without LoRA and with it. */
#define N_VARIANTS 54
cz_model_config small_variant(size_t index);

rig *rig_create(cz_model_config config);
/* The weights, biases too, are random but always the same. The slot starts without room. */
void rig_start(rig *r);
void rig_destroy(rig *r);

size_t rig_numel(const rig *r, size_t tensor);

/* A micro-batch's forward, and in training its backward. */
cz_status rig_pass(rig *r, const cz_batch *batch, cz_model_mode mode, double loss_factor,
                   cz_error *err);

/* Ends the pass with a step that changes no weight. Gives each tensor's gradient, NULL if frozen.
 */
double **rig_gradients(rig *r);

/* Rows of random lengths. Where tokens have targets, the first does, and some others do not. */
cz_batch random_batch(const cz_model_config *config, uint64_t seed, size_t n_examples);

#endif
