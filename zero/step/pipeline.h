/* The memory through which a pipeline stage sends and receives activations and their gradients. */
#ifndef CZ_ZERO_STEP_PIPELINE_H
#define CZ_ZERO_STEP_PIPELINE_H

#include <czero/pipeline.h>

#include "core/device/device.h"

typedef struct cz_pipeline_buffers {
    size_t nbytes; /* Of each buffer. */
    cz_buffer in;
    cz_buffer out;
    /* Beside a GPU: they travel through the host. */
    cz_buffer host_in;
    cz_buffer host_out;
} cz_pipeline_buffers;

cz_status cz_pipeline_buffers_open(cz_engine *engine, cz_error *err);
void cz_pipeline_buffers_close(
    cz_pipeline_buffers *buffers); /* Accepts one that was never opened. */

#endif
