/* Tables in memory to export, and checks of what was written. */
#ifndef CZ_TESTS_CKPT_EXPORT_SAMPLES_H
#define CZ_TESTS_CKPT_EXPORT_SAMPLES_H

#include "ckpt/export/export.h"
#include "tests/support/support.h"

/* An empty table whose walk cuts its tensors at random, and visits the pieces in shuffled order.
 * A read on another thread than its maker's fails. */
cz_table *sample_table(uint64_t seed);

/* Adds a weight with a copy of `data`, or else with random bits. */
void sample_add(cz_table *table, const char *name, cz_dtype dtype, cz_shape shape,
                const void *data);
void sample_tie(cz_table *table, const char *name, const char *first);

/* Has every type, scalars, empty tensors, ties, moments and odd names. */
cz_table *random_table(uint64_t seed, size_t n_tensors, size_t max_numel);

/* Opens one file by its ending. */
cz_table *open_output(const char *path);

/* The output's tensor must be the source's, with the type and the bits that the options ask for. */
void assert_tensor_exported(cz_table *source, const cz_entry *entry, cz_table *output,
                            const cz_export_options *options);
/* The same for all of them, and the file must hold no others. */
void assert_exported(cz_table *source, const char *path, const cz_export_options *options);

/* Every name under a folder, with a hash of each file, in scratch memory. */
const char *snapshot(const char *path);

#endif
