/* Runs of zero_train on simulated GPUs, and what the simulator counts of them. */
#ifndef CZ_TESTS_E2E_SIMULATED_H
#define CZ_TESTS_E2E_SIMULATED_H

#include "tests/e2e/results.h"

#define RAGGED_ROWS REFERENCE_DIR "/gpt2-ragged/train.jsonl"

/* Two steps of two of those rows, on a GPU. */
command training(const char *out);

/* The path of a config with these keys in zero_optimization. */
const char *config_with(const char *zero_keys);

/* The path of eight rows of this length, less their number. */
const char *made_up_rows(size_t length, bool has_labels);

/* With an environment variable set. */
outcome run_with(const char *variable, const char *value, command c, int expected_status);

typedef struct usage {
    double planned_nbytes;
    double peak_nbytes;
    double n_allocations;
    double n_device_waits;
    double n_launches;
    double n_host_waits;
    double n_heuristics;
    double n_nccl_calls;
    const char *log;
} usage;

/* Of the first GPU, in a run that must succeed. */
usage measure(command c);

/* Two runs must have about the same losses and gradient norms. */
void assert_same_course(const char *dir, const char *other_dir);

#endif
