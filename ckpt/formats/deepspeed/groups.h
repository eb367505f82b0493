/* Lays out the tensors that ZeRO's optimizer holds. */
#ifndef CZ_CKPT_FORMATS_DEEPSPEED_GROUPS_H
#define CZ_CKPT_FORMATS_DEEPSPEED_GROUPS_H

#include "ckpt/formats/deepspeed/layout.h"

/* Adds the groups to an empty layout. It adds none if no file says which tensors they hold, as in
 * the first releases. `optimizer` is any of the optimizer's files, or NULL. */
cz_status cz_ds_add_groups(cz_ds_layout *layout, const cz_torch_file *model,
                           const cz_torch_file *optimizer, cz_error *err);

#endif
