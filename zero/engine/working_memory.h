/* The memory for the units in use: the buffers that the plan sizes, and the offload's staging. */
#ifndef CZ_ZERO_ENGINE_WORKING_MEMORY_H
#define CZ_ZERO_ENGINE_WORKING_MEMORY_H

#include <czero/engine.h>

/* Free it also after a failure. */
cz_status cz_working_memory_alloc(cz_engine *engine, cz_error *err);
void cz_working_memory_free(cz_engine *engine);

#endif
