/* zero_plan's figures for a command of zero_train, and that command run on threads. */
#ifndef CZ_TESTS_E2E_PLANNING_H
#define CZ_TESTS_E2E_PLANNING_H

#include <czero/comm.h>

#include "tests/e2e/results.h"

/* The path of a GPT-2's config, for rows of 8 tokens. */
const char *config_of(size_t n_blocks, size_t width, size_t vocab_size);

/* Trains that model on micro-batches of one full row. */
command on_full_rows(const char *config);

/* The caller deletes it. */
cJSON *plan_of(command c);
const cJSON *chosen_layout(const cJSON *plan);

/* Takes so many steps, without saving. Each rank then calls `note` on its own thread. */
void train_on_threads(command c, size_t n_ranks, size_t n_steps,
                      void (*note)(cz_comm *comm, void *context), void *context);

#endif
