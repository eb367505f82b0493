/* Filling an engine from a table: at its start (load.c), and later (reload.c). */
#ifndef CZ_ZERO_STATE_LOAD_H
#define CZ_ZERO_STATE_LOAD_H

#include "ckpt/ckpt.h"
#include "zero/engine/engine.h"

/* A new engine's start, or cz_load_options with its checkpoint's table. */
typedef struct cz_load_source {
    cz_table *table;
    const cz_ckpt *resumed;
    const bool *left_out; /* NULL, or by tensor: the checkpoint has only a checksum of it. */
    bool starts_engine;
    bool partial;
    bool reset_moments;
    bool keep_schedule;
    bool with_moments;
} cz_load_source;

/* Fails unless the table fits the model. It changes nothing. */
cz_status cz_check_load_source(const cz_engine *engine, const cz_load_source *from, cz_error *err);

/* Collective. Fills a new engine, whose memory is allocated, from the setup's table. */
cz_status cz_engine_fill(cz_engine *engine, const cz_engine_setup *setup, cz_error *err);

/* Collective. */
cz_status cz_load_from(cz_engine *engine, const cz_load_source *from, cz_error *err);

#endif
