/* The engine's streams. On the CPU all are NULL, and ordering them does nothing. */
#ifndef CZ_ZERO_ENGINE_STREAMS_H
#define CZ_ZERO_ENGINE_STREAMS_H

#include "core/device/device.h"

/* Start it zeroed, and clear it also after a failure. */
typedef struct cz_streams {
    const cz_device *device;
    cz_stream *compute; /* The caller's: the model, the norm and the update. */
    cz_stream *comm;    /* All-gathers and reduce-scatters. */
    cz_stream *copy;    /* Gradients, on their way to the host. */
    cz_event *ordering;
} cz_streams;

cz_status cz_streams_open(cz_streams *streams, const cz_device *device, cz_error *err);
void cz_streams_close(cz_streams *streams); /* Waits for their work. */

/* The host waits for all of them. */
cz_status cz_streams_finish(const cz_streams *streams, cz_error *err);

/* What is queued on `later` from now on waits for all that is queued on `earlier` now. */
cz_status cz_follow(const cz_streams *streams, cz_stream *later, cz_stream *earlier, cz_error *err);

#endif
