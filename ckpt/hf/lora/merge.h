/* Merging a LoRA adapter into its base, so that the result computes what the two did. */
#ifndef CZ_CKPT_HF_LORA_MERGE_H
#define CZ_CKPT_HF_LORA_MERGE_H

#include "ckpt/hf/lora/adapter.h"

/* The part of cz_assemble() for --merge_lora. It may take the adapter's table. `base_path` may be
 * NULL. */
cz_status cz_merge(const cz_ckpt *ckpt, cz_adapter *adapter, const char *base_path,
                   cz_assembly *out, cz_error *err);

#endif
