/* Reads a pickle into values. Memory grows with what the result holds, not with the pickle. */
#ifndef CZ_CKPT_FORMATS_TORCH_PICKLE_H
#define CZ_CKPT_FORMATS_TORCH_PICKLE_H

#include "ckpt/formats/torch/classes.h"
#include "ckpt/formats/torch/records.h"

/* Reads the pickle at `*position` in a record, and moves the position past it. The values live in
 * the arena, which may hold some after a failure too. */
cz_status cz_pickle_read(cz_records *records, size_t record, size_t *position,
                         const cz_storage_finder *finder, cz_arena *arena, const cz_value **out,
                         cz_error *err);

#endif
