/* The two containers of torch.save(). Each reader lists the file's records and reads its pickle. */
#ifndef CZ_CKPT_FORMATS_TORCH_CONTAINERS_H
#define CZ_CKPT_FORMATS_TORCH_CONTAINERS_H

#include "ckpt/formats/torch/arena.h"
#include "ckpt/formats/torch/records.h"
#include "ckpt/formats/torch/value.h"

cz_status cz_torch_read_zip(cz_records *records, cz_arena *arena, const cz_value **root,
                            cz_error *err);
cz_status cz_torch_read_legacy(cz_records *records, cz_arena *arena, const cz_value **root,
                               cz_error *err);

#endif
