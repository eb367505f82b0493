/* The memory through which a stage hands activations and their gradients to its neighbours. */
#ifndef CZ_ZERO_STEP_PIPELINE_H
#define CZ_ZERO_STEP_PIPELINE_H

#include <czero/pipeline.h>

#include "core/device/device.h"

typedef struct cz_handover {
    size_t nbytes; /* Of each buffer. */
    cz_buffer in;
    cz_buffer out;
    /* Beside a GPU: they travel through the host. */
    cz_buffer host_in;
    cz_buffer host_out;
} cz_handover;

cz_status cz_handover_open(cz_engine *engine, cz_error *err);
void cz_handover_close(cz_handover *handover); /* Accepts one that was never opened. */

#endif
