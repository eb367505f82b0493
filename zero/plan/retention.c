#include "zero/plan/retention.h"

#include "core/dtype.h"

#define DEEPSPEED_DEFAULT_NUMEL ((size_t)1000000000) /* Of both keys. */
/* That of a GPU's allocations, so that cuBLAS sees a tensor aligned alike wherever it lies. */
#define ALIGNMENT_NBYTES 256

static size_t or_default(size_t numel)
{
    return numel == SIZE_MAX ? DEEPSPEED_DEFAULT_NUMEL : numel;
}

/* DeepSpeed keeps a parameter that is used again within the reuse distance. The way from a layer's
 * forward to its backward passes every later layer twice, so it holds half of that distance. */
size_t cz_configured_retained_nbytes(const cz_settings *settings, bool on_gpu)
{
    if (!on_gpu && settings->max_live_numel == SIZE_MAX)
        return 0;
    return cz_min(or_default(settings->max_live_numel), or_default(settings->max_reuse_numel) / 2) *
           cz_dtype_nbytes(settings->weight_dtype);
}

static void retain_if_it_fits(cz_plan *plan, size_t unit, size_t max_nbytes)
{
    const size_t nbytes = cz_round_up(cz_unit_nbytes(plan, unit), ALIGNMENT_NBYTES);
    if (!plan->flats[cz_flat_index(unit, false)].is_held || nbytes == 0 ||
        nbytes > max_nbytes - plan->retained_nbytes)
        return;
    plan->retained_offsets[unit] = plan->retained_nbytes;
    plan->retained_nbytes += nbytes;
}

/* Units with nothing to train come first, since they outlast a step. Then the last ones do: the
 * backward pass begins with them, when no computation hides their all-gather. */
void cz_choose_retained(cz_plan *plan, size_t max_nbytes)
{
    const size_t n_units = plan->n_flats / CZ_FLATS_PER_UNIT;
    for (int trains = 0; trains <= 1 && plan->shards_weights; trains++) {
        for (size_t unit = n_units; unit-- > 0;) {
            if (cz_unit_trains(plan, unit) == trains)
                retain_if_it_fits(plan, unit, max_nbytes);
        }
    }
}
