/* Whether a base has the values of the frozen tensors that a run had. */
#ifndef CZ_CKPT_HF_BASE_CHECK_H
#define CZ_CKPT_HF_BASE_CHECK_H

#include "ckpt/ckpt.h"
#include "core/folders.h"

typedef struct cz_base_lookup {
    cz_table *base;
    /* Gives the base's entry for one of the checkpoint's names, or NULL. */
    const cz_entry *(*find)(const void *context, const char *name);
    const void *context;
} cz_base_lookup;

/* Compares every value that the checkpoint holds, and the checksums of those that it left out.
 * Fails, naming the tensors that differ, or only warns if the checkpoint has `allow_mismatch`. */
cz_status cz_check_base(const cz_ckpt *ckpt, const cz_base_lookup *lookup, cz_names *warnings,
                        cz_error *err);

#endif
