/* Filling an engine from a table: at its start (load.c), and later (reload.c). */
#ifndef CZ_ZERO_STATE_LOAD_H
#define CZ_ZERO_STATE_LOAD_H

#include "zero/engine/engine.h"

/* A new engine's start, or cz_load_options with its checkpoint's table. */
typedef struct cz_origin {
    cz_table *table;
    const cz_ckpt *resumed;
    const bool *left_out; /* NULL, or by tensor: the checkpoint has only a checksum of it. */
    bool partial;
    bool reset_moments;
    bool keep_schedule;
} cz_origin;

/* Fails unless the table fits the model. It changes nothing. */
cz_status cz_check_origin(const cz_engine *engine, const cz_origin *from, cz_error *err);

/* Collective. */
cz_status cz_load_from(cz_engine *engine, const cz_origin *from, cz_error *err);

#endif
