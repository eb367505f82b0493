/* The engine tests' fixture on a simulated disk, and the checks of what it leaves there. */
#ifndef CZ_TESTS_DURABILITY_RIG_H
#define CZ_TESTS_DURABILITY_RIG_H

#include <stdatomic.h>

#include "tests/durability/disk.h"
#include "tests/support/ranks.h"
#include "tests/zero/engine/fixture.h"

#define RUN_DIR "/runs/one"
#define N_RANKS 2

/* A run that saves after each step. The save under test is the one after `n_earlier` others. */
typedef struct story {
    const char *name;
    size_t n_earlier;
    const char *tag; /* NULL: one for each step. */
    size_t keep;
} story;

#define N_STORIES 4
extern const story stories[N_STORIES];

/* Collective. With `resumes`, it goes on from RUN_DIR. The disk must be from rig_disk(). */
cz_status rig_engine(const cz_fs *fs, cz_comm *comm, bool resumes, cz_engine **out, cz_error *err);
disk *rig_disk(void);

/* Collective. A save has an attachment and buffers, and has ended when this returns. */
cz_status rig_step(cz_engine *engine, cz_error *err);
cz_status rig_save(cz_engine *engine, const story *s, bool background, cz_error *err);
extern atomic_size_t n_background_saves; /* That a thread really wrote, over all ranks. */

/* Notes what a checkpoint of each step holds. Call it first, as cmocka's group set-up. */
int rig_set_up(void **state);

/* Fails unless the checkpoint verifies, and holds all that an undisturbed run saved at its step. */
cz_status check_tag(const cz_fs *fs, const char *dir, uint64_t *step, cz_error *err);

/* Checks every tag in RUN_DIR. `step` gets the one that a resume would take, or 0 if none. */
cz_status check_run(const cz_fs *fs, uint64_t *step, cz_error *err);

typedef struct listing {
    char text[256];
} listing;

/* The names in RUN_DIR, each after a space. */
listing list_run(const cz_fs *fs);
/* What RUN_DIR/latest holds, or "" without it. */
listing read_latest(const cz_fs *fs);

#endif
