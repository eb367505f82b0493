/* What the fuzz targets share. A target reports a finding by aborting. */
#ifndef CZ_TESTS_FUZZ_FUZZ_H
#define CZ_TESTS_FUZZ_FUZZ_H

#include "ckpt/formats/torch/value.h"
#include "ckpt/table/table.h"
#include "core/fs.h"

/* Each target defines it, and libFuzzer or replay.c calls it. It returns 0. */
int LLVMFuzzerTestOneInput(const uint8_t *data, size_t nbytes); /* NOLINT: libFuzzer's name. */

#define FUZZ_PATH "input"

typedef struct fuzz_input {
    const uint8_t *data;
    size_t nbytes;
    size_t n_open;
} fuzz_input;

/* A file system that can only be read, in which every path is a file that holds the input. */
cz_fs fuzz_fs(fuzz_input *input);

#define fuzz_require(condition) fuzz_require_at((condition), #condition, __FILE__, __LINE__)
void fuzz_require_at(bool holds, const char *condition, const char *file, int line);

/* Whether the status is CZ_OK. A failure must blame the file, and name it. */
bool fuzz_succeeded(cz_status status, const cz_error *err);

/* Calls `visit`, unless it is NULL, and every accessor on the values nearest to the root. */
void fuzz_values(const cz_value *root, void (*visit)(void *state, const cz_value *value),
                 void *state);

/* Walks, verifies and closes a table. */
void fuzz_table(cz_table *table, const fuzz_input *input);

/* Opens the input as a file of torch.save()'s and as a state dict, and reads the tensors. */
void fuzz_torch_file(fuzz_input *input);

#endif
