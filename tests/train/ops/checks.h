/* Each checks an op against its twin, and its backward against the twin's finite differences, with
 * random options. */
#ifndef CZ_TESTS_TRAIN_OPS_CHECKS_H
#define CZ_TESTS_TRAIN_OPS_CHECKS_H

#include "tests/train/ops/trial.h"

typedef void op_check(trial *test);

void try_embedding(trial *test);
void try_norm(trial *test);
/* Seeds take each activation in turn, and in every second round do so with a residual. Every third
 * seed has no adapter. */
void try_linear(trial *test);
/* A layer that writes beside others, through `out_stride`. */
void try_strided_linear(trial *test);
/* A backward through the activation of the layer below. Seeds take each activation in turn. */
void try_activated_input(trial *test);
/* Layers in one call, whose tensors lie end to end. */
void try_siblings(trial *test);
/* Seeds take each activation in turn. */
void try_gate(trial *test);
void try_head_norm(trial *test);
/* Even seeds have long rows. */
void try_rotary(trial *test);
/* Seeds 0 to 2 are causal, 3 to 5 are not, and 6 to 8 have a window, and so on. */
void try_attention(trial *test);
/* Seeds take each pooling in turn. */
void try_pool(trial *test);
void try_head(trial *test);
/* Its gradients must be the exact ones, rounded once. The vocabulary's size is a power of two. */
void try_head_rounding(trial *test);
/* Odd seeds compare pairs, and even ones classify. */
void try_example_loss(trial *test);

/* Returns the loss. */
double run_head(trial *test, cz_head_op op);

#endif
