/* Which step of a run had the best evaluation, as zero_train or the Trainer recorded it. */
#ifndef CZ_CKPT_BEST_H
#define CZ_CKPT_BEST_H

#include "core/fs.h"
#include "core/text.h"

typedef struct cz_best_tag {
    uint64_t step; /* 0 if the run chose none, or its record cannot be read. */
    cz_label name; /* For --tag, in the run's folder. */
} cz_best_tag;

/* The best up to the newest checkpoint in `dir`, which is a run's folder or a tag's. */
cz_best_tag cz_find_best_tag(const cz_fs *fs, const char *dir);

#endif
