/* The memory through which a pipeline stage sends and receives activations and their gradients. */
#ifndef CZ_ZERO_STEP_PIPELINE_H
#define CZ_ZERO_STEP_PIPELINE_H

#include <czero/pipeline.h>

#include "core/device/device.h"

typedef struct cz_pipeline_buffers {
    size_t nbytes; /* Of each buffer. */
    cz_buffer in;
    cz_buffer out;
} cz_pipeline_buffers;

cz_status cz_pipeline_buffers_open(cz_engine *engine, cz_error *err);
void cz_pipeline_buffers_close(
    cz_pipeline_buffers *buffers); /* Accepts one that was never opened. */

/* Sends and receives device memory, in the order of the compute stream. */
cz_status cz_swap_between_stages(cz_engine *engine, const cz_swap *swap, cz_error *err);

#endif
