/* Checksums of tensors that do not depend on how they are sharded. */
#ifndef CZ_ZERO_STATE_CHECKSUM_H
#define CZ_ZERO_STATE_CHECKSUM_H

#include "zero/engine/engine.h"

/* This rank's part of the CRC-32 of a tensor's values, rounded to `dtype`. The exclusive or over
 * all ranks is the whole. With `aside`, for a frozen tensor, it may run beside the training. */
cz_status cz_checksum_shard(cz_engine *engine, size_t tensor, cz_dtype dtype, bool aside,
                            uint32_t *out, cz_error *err);

#endif
