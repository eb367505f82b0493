/* transformers renames, fuses and splits some tensors as it loads them. If an output has both the
 * trained tensor and the base's under its old name, the base's may be the one that loads. */
#ifndef CZ_CKPT_HF_BASE_RIVALS_H
#define CZ_CKPT_HF_BASE_RIVALS_H

#include "ckpt/ckpt.h"

/* Whether the base's entry may be the untrained copy, or a part of it, of a tensor of the
 * checkpoint that the base has no name for. A layer that a training adds has no rival. */
bool cz_is_rival(const cz_entry *in_base, const cz_entry *trained);

/* Fails if it may, unless the checkpoint has `allow_mismatch`. */
cz_status cz_refuse_rival(const cz_ckpt *ckpt, const cz_table *base, const cz_entry *in_base,
                          const cz_entry *trained, cz_error *err);

#endif
