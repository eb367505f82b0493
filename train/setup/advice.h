/* What to change in a run that does not fit. */
#ifndef CZ_TRAIN_SETUP_ADVICE_H
#define CZ_TRAIN_SETUP_ADVICE_H

#include "core/text.h"
#include "train/setup/footprint.h"

typedef struct cz_room {
    /* What is free for one rank. */
    size_t gpu_nbytes;
    size_t host_nbytes;
    size_t n_sharing; /* The ranks that each have so much of the same RAM. */
    bool lacks_ram;   /* The run as it is fits the GPU, so the advice gives figures of RAM. */
} cz_room;

/* Appends the fastest settings that fit with the run's kind of state. If those offload more, or if
 * there are none, it first names faster ones with 8-bit state. */
cz_status cz_advise(const cz_workload *workload, cz_room room, cz_string *advice, cz_error *err);

#endif
