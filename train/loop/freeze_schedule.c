#include "train/loop/freeze_schedule.h"

#include <inttypes.h>

#include "core/memory.h"
#include "train/loop/progress.h"
#include "train/resume/saving.h"
#include "train/setup/device.h"

/* Leaves the tensors that differ between the present phase and another in a new array. */
static cz_status list_changes(const cz_inputs *inputs, size_t phase, cz_freeze_change **changes,
                              size_t *count, cz_error *err)
{
    const bool *frozen = cz_frozen_in(&inputs->freezing, phase);
    CZ_TRY(CZ_NEW(*changes, inputs->tensors.count, err));
    for (size_t i = 0; i < inputs->tensors.count; i++) {
        if (frozen[i] != inputs->tensors.items[i].frozen)
            (*changes)[(*count)++] = (cz_freeze_change){inputs->tensors.items[i].name, frozen[i]};
    }
    return CZ_OK;
}

static void report(const cz_run *run, const cz_freeze_change *changes, size_t count)
{
    const cz_engine_info info = cz_run_engine_info(run);
    size_t n_frozen = 0;
    for (size_t i = 0; i < count; i++)
        n_frozen += changes[i].frozen;
    cz_log_message(
        run->log, CZ_LOG_INFO,
        "after step %" PRIu64 ": froze %zu and unfroze %zu tensors; %s parameters train, "
        "with %s of optimizer state a rank",
        info.n_steps, n_frozen, count - n_frozen, cz_count_text(info.trainable_numel).text,
        cz_bytes_text((double)info.state_nbytes).text);
}

cz_status cz_run_follow_freezing(cz_run *run, cz_error *err)
{
    cz_inputs *inputs = &run->inputs;
    const size_t phase = cz_phase_after(&inputs->freezing, cz_run_counted_steps(run));
    if (phase == inputs->phase)
        return CZ_OK;

    CZ_TRY(cz_run_poll_save(run, true, err));
    cz_freeze_change *changes = NULL;
    size_t count = 0;
    cz_status status;
    CZ_TRY_CLEANUP(
        cz_comm_agree(run->comm, list_changes(inputs, phase, &changes, &count, err), err));
    CZ_TRY_CLEANUP(cz_engine_freeze(run->model.engine, changes, count, err));
    cz_inputs_enter_phase(inputs, phase);
    CZ_TRY_CLEANUP(cz_comm_agree(run->comm, cz_run_reserve_slots(run, err), err));
    report(run, changes, count);

cleanup:
    free(changes);
    return status;
}

void cz_run_check_phases(const cz_run *run)
{
    const cz_freezing *freezing = &run->inputs.freezing;
    const size_t total_steps = run->resolved.length;
    for (size_t phase = 1; phase < freezing->n_phases && run->options->do_train; phase++) {
        if (freezing->steps[phase] >= total_steps)
            cz_log_message(run->log, CZ_LOG_WARNING,
                           "the run ends after %zu steps, so --freeze_at or --unfreeze_at of step "
                           "%" PRIu64 " has no effect",
                           total_steps, freezing->steps[phase]);
    }
}
