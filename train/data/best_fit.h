/* Fitting whole rows into blocks, by best fit decreasing. */
#ifndef CZ_TRAIN_DATA_BEST_FIT_H
#define CZ_TRAIN_DATA_BEST_FIT_H

#include <stddef.h>

/* So many rows are fitted at a time, as in TRL. Checkpoints record positions among the blocks, so
 * a change here, or in how ties are broken, would stop them from resuming. */
#define CZ_FITTED_ROWS 1000

typedef struct cz_fitting {
    size_t n_blocks;
    size_t rows[CZ_FITTED_ROWS]; /* The indices of the first block's rows, then the second's. */
    size_t ends[CZ_FITTED_ROWS]; /* Where each block's end among those. */
} cz_fitting;

/* No length may be above `block_tokens`. */
void cz_fit_rows(const size_t *lengths, size_t n_rows, size_t block_tokens, cz_fitting *out);

#endif
