/* The rows of a token embedding, which a training may have resized. */
#ifndef CZ_CKPT_HF_BASE_VOCABULARY_H
#define CZ_CKPT_HF_BASE_VOCABULARY_H

#include "ckpt/hf/assemble.h"
#include "core/json.h"

/* Sets the assembly's `vocab_size` if the entry is an embedding with other rows than the base's. */
void cz_note_resizing(const cz_entry *in_base, const cz_entry *entry, cz_assembly *assembly);

/* Fails if the model that trained had another vocabulary than the base, and the assembly has an
 * embedding or a head of the base's size. `base_config` may be NULL. */
cz_status cz_check_vocabulary(const cz_ckpt *ckpt, const cJSON *base_config,
                              const cz_assembly *assembly, cz_error *err);

#endif
