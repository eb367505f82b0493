/* An allocator that behaves as PyTorch's does: it reuses a block at once, and work on the compute
 * stream may touch a block just before it is taken and just after it is given. */
#ifndef CZ_TESTS_ZERO_ENGINE_LENDER_H
#define CZ_TESTS_ZERO_ENGINE_LENDER_H

#include <czero/engine.h>

#include "core/device/device.h"

#define MAX_LENT_BLOCKS 128

/* Start it zeroed but for the device. */
typedef struct lender {
    const cz_device *device;
    cz_buffer blocks[MAX_LENT_BLOCKS];
    size_t owners[MAX_LENT_BLOCKS]; /* One more than the unit that has the block, or 0. */
    size_t n_blocks;
    size_t n_out;
} lender;

cz_allocator lender_allocator(lender *l);

/* Frees the blocks, and passes `status` on, unless the engine has kept one. */
cz_status lender_close(lender *l, cz_status status, cz_error *err);

#endif
