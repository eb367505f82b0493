/* Loading into an engine that has values already, of which a checkpoint may rely on some. */
#include "core/memory.h"
#include "zero/engine/checks.h"
#include "zero/engine/engine.h"
#include "zero/engine/streams.h"
#include "zero/state/checksum.h"
#include "zero/state/load.h"
#include "zero/state/saving.h"
#include "zero/step/end_pass.h"
#include "zero/step/failure.h"
#include "zero/step/negotiate.h"

/* The tensors that a checkpoint has left out. All three arrays go by tensor. */
typedef struct left_out {
    bool *flags;
    uint32_t *saved_checksums;
    uint32_t *checksums;
} left_out;

static cz_status find_left_out(cz_engine *engine, const cz_ckpt *ckpt, left_out *out, cz_error *err)
{
    const size_t n_tensors = engine->params->n_tensors;
    CZ_TRY(CZ_NEW(out->flags, n_tensors, err));
    CZ_TRY(CZ_NEW(out->saved_checksums, n_tensors, err));
    CZ_TRY(CZ_NEW(out->checksums, n_tensors, err));
    CZ_TRY(cz_streams_finish(&engine->streams, err));
    for (size_t i = 0; i < ckpt->missing.count; i++) {
        size_t tensor = 0;
        if (!cz_name_map_get(&engine->params->by_name, ckpt->missing.names[i], &tensor) ||
            out->flags[tensor])
            continue;
        out->flags[tensor] = true;
        out->saved_checksums[tensor] = ckpt->missing_checksums[i];
        CZ_TRY(cz_checksum_shard(engine, tensor, ckpt->run.weight_dtype, false,
                                 &out->checksums[tensor], err));
    }
    return CZ_OK;
}

/* Collective. */
static cz_status check_left_out(cz_engine *engine, const cz_ckpt *ckpt, const left_out *found,
                                cz_error *err)
{
    const cz_params *params = engine->params;
    CZ_TRY(cz_comm_xor(engine->comm, found->checksums, params->n_tensors * sizeof(uint32_t), err));
    cz_listing differing = {0};
    for (size_t i = 0; i < params->n_tensors; i++) {
        if (found->checksums[i] != found->saved_checksums[i])
            cz_listing_add(&differing, cz_tensor_name(&params->tensors[i]));
    }
    if (differing.count == 0)
        return CZ_OK;
    return cz_fail(err, CZ_ERR_FORMAT,
                   "%s was saved without its frozen weights, and this model has other values in "
                   "%s; resume with the model that was trained, in the same precision",
                   ckpt->dir, cz_listing_text(&differing).text);
}

static cz_status read_options(cz_engine *engine, const cz_load_options *options,
                              cz_load_source *out, left_out *found, cz_error *err)
{
    cz_load_options own = CZ_LOAD_OPTIONS_INIT;
    CZ_TRY(cz_sized_read(&own, options, "cz_load_options", err));
    if (!own.weights == !own.resume)
        return cz_fail(err, CZ_ERR_ARGUMENT, "set either weights or resume in cz_load_options");
    CZ_TRY(cz_check_between_steps(engine, "load", err));
    if (own.resume && own.resume->missing_checksums)
        CZ_TRY(find_left_out(engine, own.resume, found, err));
    *out = (cz_load_source){
        .table = own.resume ? own.resume->table : own.weights,
        .resumed = own.resume,
        .left_out = found->flags,
        .partial = own.partial,
        .reset_moments = own.reset_moments,
        .keep_schedule = own.keep_schedule,
        .with_moments = own.with_moments,
    };
    return cz_check_load_source(engine, out, err);
}

cz_status cz_engine_load(cz_engine *engine, const cz_load_options *options, cz_error *err)
{
    cz_error unwanted;
    err = err ? err : &unwanted;
    cz_load_source from = {0};
    left_out found = {0};
    cz_status status;

    CZ_TRY(cz_check_running(engine, err));
    CZ_TRY(cz_settle(engine, cz_end_pass(engine, CZ_BARRIER_LOAD), err));
    CZ_TRY(cz_advance_save(engine, true, err));
    CZ_TRY_CLEANUP(
        cz_comm_agree(engine->comm, read_options(engine, options, &from, &found, err), err));
    CZ_TRY_CLEANUP(cz_require_same(engine, found.flags != NULL, "checkpoints", err));
    if (found.flags && from.resumed)
        CZ_TRY_CLEANUP(check_left_out(engine, from.resumed, &found, err));
    status = cz_settle(engine, cz_load_from(engine, &from, &engine->failure.error), err);

cleanup:
    free(found.checksums);
    free(found.saved_checksums);
    free(found.flags);
    return status;
}
