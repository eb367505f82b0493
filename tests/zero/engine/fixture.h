/* A small fixed model for tests of single behaviours. Its weights are pattern_value()s in fp32.
 *
 *     tensor  name       unit  group
 *     0       embedding  0     -      frozen, tied to "head"
 *     1, 2    a.w, a.b   1     1      (group 0 stays empty)
 *     3       b.w        2     1 */
#ifndef CZ_TESTS_ZERO_ENGINE_FIXTURE_H
#define CZ_TESTS_ZERO_ENGINE_FIXTURE_H

#include "zero/engine/engine.h"

#define FIXTURE_N_TENSORS 4
#define FIXTURE_N_UNITS 3

/* Zero gives bf16 in stage 3, 96 elements a tensor, and the system's seams. */
typedef struct fixture {
    const char *config;
    size_t numel;
    bool all_frozen;
    const char *resume_dir;
    const char *spill_dir;
    const cz_fs *fs;
    const cz_device *device;
    size_t max_retained_nbytes;
} fixture;

/* `comm` may be NULL. */
cz_status fixture_create(fixture f, cz_comm *comm, cz_engine **out, cz_error *err);

/* Visits every unit, and gives each element the gradient `value`. */
cz_status fixture_pass(cz_engine *engine, float value, cz_error *err);

/* A pass with gradients of 1, a step, and a save with this folder and limit. */
cz_status fixture_step_and_save(cz_engine *engine, const char *dir, size_t keep, cz_error *err);

#endif
