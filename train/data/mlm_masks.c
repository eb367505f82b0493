#include "train/data/mlm_masks.h"

#include "core/memory.h"
#include "core/numbers.h"

cz_status cz_mlm_masks_init(cz_mlm_masks *masks, const cz_tokenizer *tokenizer,
                            const cz_dataset_options *options, cz_error *err)
{
    *masks = (cz_mlm_masks){
        .probability = options->mlm_probability,
        .mask_id = cz_tokenizer_mask_id(tokenizer),
        .n_ids = cz_min(cz_tokenizer_n_ids(tokenizer), options->vocab_size),
    };
    if (!(masks->probability > 0 && masks->probability <= 1))
        return cz_fail(err, CZ_ERR_CONFIG,
                       "--mlm_probability is %g; choose a share above 0 and up to 1, such as 0.15",
                       masks->probability);
    if (masks->mask_id == CZ_NO_TOKEN || (size_t)masks->mask_id >= masks->n_ids)
        return cz_fail(err, CZ_ERR_CONFIG,
                       "masked-lm needs a mask token within the model's vocabulary, and the "
                       "tokenizer has none; set mask_token in tokenizer_config.json, or give rows "
                       "of \"input_ids\" with \"labels\"");
    CZ_TRY(CZ_NEW(masks->is_special, masks->n_ids, err));
    for (size_t id = 0; id < masks->n_ids; id++)
        masks->is_special[id] = cz_tokenizer_is_special(tokenizer, (int32_t)id);
    const uint64_t key = cz_mix((uint64_t)(masks->probability * 0x1p63), (uint64_t)masks->mask_id);
    masks->fingerprint = cz_hash_bytes(key, masks->is_special, masks->n_ids);
    return CZ_OK;
}

bool cz_mlm_masks_apply(const cz_mlm_masks *masks, uint64_t seed, size_t position, int32_t *token)
{
    const uint64_t bits = cz_mix(seed, position);
    if (cz_unit_interval(bits) >= masks->probability)
        return false;
    if ((size_t)*token < masks->n_ids && masks->is_special[*token])
        return false;
    const uint64_t tenth = cz_mix(bits, 0) % 10;
    if (tenth < 8)
        *token = masks->mask_id;
    else if (tenth == 8)
        *token = (int32_t)(cz_mix(bits, 1) % masks->n_ids);
    return true;
}
