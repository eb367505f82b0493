/* The one definition of dropout's masks, for every device. An element's fate is a function of its
 * token's seed, the site and its index, so a backward computes the mask again. */
#ifndef CZ_TRAIN_OPS_DROPOUT_H
#define CZ_TRAIN_OPS_DROPOUT_H

#include "core/numbers.h"
#include "train/ops/ops.h"

/* The mask of one token's features, or of one query's attention to the keys of its row. */
typedef struct cz_mask {
    uint64_t key;
    uint32_t threshold;
    float factor; /* For the elements that stay. */
} cz_mask;

/* What the masks of one site share. A threshold of 0 keeps every element as it is. */
typedef struct cz_dropout_rule {
    uint64_t site;
    uint32_t threshold;
    float factor;
} cz_dropout_rule;

static inline cz_dropout_rule cz_dropout_masks(cz_dropout dropout)
{
    const cz_dropout_rule masks = {dropout.site, (uint32_t)(dropout.rate * 0x1p32),
                                   (float)(1 / (1 - dropout.rate))};
    return masks;
}

/* `head` is 0 outside attention. */
CZ_HOST_DEVICE static inline cz_mask cz_mask_of(cz_dropout_rule masks, uint64_t token_seed,
                                                size_t head)
{
    const cz_mask mask = {cz_mix(cz_mix(token_seed, masks.site), head), masks.threshold,
                          masks.factor};
    return mask;
}

static inline cz_mask cz_dropout_mask(cz_dropout dropout, uint64_t token_seed, size_t head)
{
    return cz_mask_of(cz_dropout_masks(dropout), token_seed, head);
}

/* The hash is 32 bits wide, since vector units multiply nothing wider at full speed. */
CZ_HOST_DEVICE static inline bool cz_mask_keeps(cz_mask mask, uint32_t index)
{
    uint32_t bits = (uint32_t)mask.key + index * 0x9e3779b9U;
    bits = (bits ^ (bits >> 16)) * 0x85ebca6bU + (uint32_t)(mask.key >> 32);
    bits = (bits ^ (bits >> 13)) * 0xc2b2ae35U;
    return (bits ^ (bits >> 16)) >= mask.threshold;
}

#endif
