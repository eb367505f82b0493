#include "ckpt/hf/base/rivals.h"

#include <string.h>

#include "ckpt/hf/names.h"
#include "core/dtype.h"

/* As a gate with its up projection, or the queries with the keys and the values. */
static bool is_joined(const cz_shape *whole, const cz_shape *part)
{
    return whole->n_dims == 2 && part->n_dims == 2 && whole->dims[1] == part->dims[1] &&
           (whole->dims[0] == 2 * part->dims[0] || whole->dims[0] == 3 * part->dims[0]);
}

bool cz_is_rival(const cz_entry *in_base, const cz_entry *trained)
{
    const cz_shape *shape = &trained->shape;
    if (shape->n_dims < 2 || in_base->shape.n_dims < 2 || strstr(trained->name, ".lora_"))
        return false;
    const size_t depth = cz_name_depth(trained->name);
    if (depth != cz_name_depth(in_base->name))
        return false;
    /* A new head has no more outputs than inputs. */
    if (depth == 0)
        return cz_shape_equal(shape, &in_base->shape) &&
               (shape->n_dims > 2 || shape->dims[0] > shape->dims[1]);
    if (strstr(trained->name, "experts."))
        return strstr(in_base->name, "experts.") != NULL;
    return cz_shape_numel(shape) == cz_shape_numel(&in_base->shape) ||
           is_joined(shape, &in_base->shape) || is_joined(&in_base->shape, shape);
}

cz_status cz_refuse_rival(const cz_ckpt *ckpt, const cz_table *base, const cz_entry *in_base,
                          const cz_entry *trained, cz_error *err)
{
    if (ckpt->options.allow_mismatch || !cz_is_rival(in_base, trained))
        return CZ_OK;
    return cz_fail(err, CZ_ERR_FORMAT,
                   "\"%s\" of %s may be the untrained copy of \"%s\", and load in its place; give "
                   "a base with the checkpoint's names, as save_pretrained(save_original_format="
                   "False) writes, or add --allow_mismatch if they are different tensors",
                   in_base->name, cz_table_name(base), trained->name);
}
