/* A tiny run of zero_train, and reading what a run leaves in its output folder. */
#ifndef CZ_TESTS_E2E_RESULTS_H
#define CZ_TESTS_E2E_RESULTS_H

#include "core/json.h"
#include "tests/support/programs.h"
#include "tests/tools/fixtures.h"

#define REFERENCE_DIR TEST_SOURCE_DIR "/tests/e2e/reference"

/* Text that makes 21 rows of 16 bytes. */
const char *text_file(void);

/* Eight steps of four of those rows, from random weights, with dropout and shuffling. */
command from_scratch(const char *out);

/* The lines of a JSON Lines file in a run's folder, as an array that the caller deletes. */
cJSON *read_lines(const char *dir, const char *name);

/* A member that must be a number. */
double number_in(const cJSON *object, const char *key);

/* Runs zero_to_fp32 on a checkpoint, and returns the path of its output. */
const char *consolidate(const char *dir);

/* Two runs must have logged the same steps, with losses this close. */
void assert_same_losses(const char *dir, const char *other_dir, double relative);

void assert_same_file(const char *path, const char *other_path);

#endif
