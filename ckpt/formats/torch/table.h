/* A state dict that torch.save() wrote, such as pytorch_model.bin, as a table. */
#ifndef CZ_CKPT_FORMATS_TORCH_TABLE_H
#define CZ_CKPT_FORMATS_TORCH_TABLE_H

#include "ckpt/table/table.h"
#include "core/fs.h"

/* The dict may be wrapped, under "state_dict", "model_state_dict", "model" or "module". Items that
 * are no tensors are skipped, and names for the same elements become ties. */
cz_status cz_torch_open_table(const cz_fs *fs, const char *path, cz_table **out, cz_error *err);

#endif
