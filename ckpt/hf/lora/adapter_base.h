/* The model under a LoRA adapter: the one that the checkpoint holds, or --base. */
#ifndef CZ_CKPT_HF_LORA_ADAPTER_BASE_H
#define CZ_CKPT_HF_LORA_ADAPTER_BASE_H

#include "ckpt/hf/base/base.h"
#include "ckpt/hf/lora/adapter.h"

/* Opens --base, matches its names with the adapter's, and checks it against the checkpoint. `base`
 * is zeroed. Close it also after a failure. */
cz_status cz_adapter_open_given_base(const cz_ckpt *ckpt, const cz_adapter *adapter,
                                     const char *path, cz_base *base, cz_assembly *notes,
                                     cz_error *err);

/* The same for the base that the checkpoint holds, under the names that it has without PEFT. */
cz_status cz_adapter_open_own_base(const cz_ckpt *ckpt, const cz_adapter *adapter, cz_base *base,
                                   cz_error *err);

#endif
