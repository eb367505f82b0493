/* transformers renames, fuses and splits some tensors as it loads a model, and undoes that as it
 * saves one. The Python package asks it how, and keeps the answer in the tag's conversions.json:
 *
 *     {"prefix": "model.", "groups": [{"model": {NAME: SHAPE, ...}, "stored": {...}}, ...]}
 *
 * The two sides of a group have the same elements, end to end. A model with a head has `prefix`
 * before the names of its bare model. */
#ifndef CZ_CKPT_HF_CONVERSIONS_H
#define CZ_CKPT_HF_CONVERSIONS_H

#include "ckpt/ckpt.h"

typedef enum cz_naming {
    CZ_NAMING_MODEL,  /* As from_pretrained() makes the tensors. */
    CZ_NAMING_STORED, /* As save_pretrained() writes them. */
} cz_naming;

/* Converts each group that the table has whole in the other naming. The rest stays as it is, which
 * from_pretrained() also loads. If anything changes, `*table` becomes a view that keeps the old one
 * open, and `*is_borrowed` false. The caller is to close it as before, also after a failure. */
cz_status cz_convert_names(const cz_ckpt *ckpt, cz_naming naming, cz_table **table,
                           bool *is_borrowed, cz_error *err);

#endif
