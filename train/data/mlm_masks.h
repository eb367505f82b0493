/* The masks of a masked language model. Each is a function of a seed and a position. */
#ifndef CZ_TRAIN_DATA_MLM_MASKS_H
#define CZ_TRAIN_DATA_MLM_MASKS_H

#include "train/data/dataset.h"

/* What masking needs of a tokenizer, which it outlives. */
typedef struct cz_mlm_masks {
    double probability;
    int32_t mask_id;
    size_t n_ids;     /* Random tokens are below it. */
    bool *is_special; /* [n_ids]; the owner frees it. */
    uint64_t fingerprint;
} cz_mlm_masks;

cz_status cz_mlm_masks_init(cz_mlm_masks *masks, const cz_tokenizer *tokenizer,
                            const cz_dataset_options *options, cz_error *err);

/* Whether `*token` is to be predicted. If so, it becomes the mask token 8 times in 10, and a random
 * token once in 10. */
bool cz_mlm_masks_apply(const cz_mlm_masks *masks, uint64_t seed, size_t position, int32_t *token);

#endif
