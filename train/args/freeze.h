/* Which tensors train when, by the patterns of --freeze, --train_only and the two ..._at flags. */
#ifndef CZ_TRAIN_ARGS_FREEZE_H
#define CZ_TRAIN_ARGS_FREEZE_H

#include "train/args/options.h"
#include "train/log.h"

typedef struct cz_freezable {
    const char *const *names; /* Its own name, and then any that it is tied to. */
    size_t n_names;
    bool is_locked; /* Always frozen, as the base is under LoRA. */
} cz_freezable;

/* A run's phases. A new one begins whenever the set of frozen tensors changes. */
typedef struct cz_freezing {
    size_t n_tensors;
    size_t n_phases;
    uint64_t *steps; /* A phase begins once this many steps are done; the first at 0. */
    bool *frozen;    /* [n_phases][n_tensors] */
} cz_freezing;

/* A pattern is a shell's (* ? [0-3]), except that * also matches dots. A name also matches without
 * what PEFT adds to it. A tied tensor matches by any of its names, with a warning if its own name
 * does not match.
 *
 * --train_only freezes all that it does not match, and --freeze wins over it. Likewise --freeze_at
 * wins over an --unfreeze_at of the same step.
 *
 * Fails with CZ_ERR_CONFIG if a pattern matches nothing, if a pattern that asks to train matches
 * only locked tensors, or if a phase has nothing to train. Clear `out` also after a failure. */
cz_status cz_freezing_make(const cz_train_options *options, const cz_freezable *tensors,
                           size_t n_tensors, const cz_log *log, cz_freezing *out, cz_error *err);
void cz_freezing_clear(cz_freezing *freezing);

/* The phase of the step that follows `n_steps` done ones. */
size_t cz_phase_after(const cz_freezing *freezing, uint64_t n_steps);

static inline const bool *cz_frozen_in(const cz_freezing *freezing, size_t phase)
{
    return freezing->frozen + phase * freezing->n_tensors;
}

#endif
