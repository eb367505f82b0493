#include "zero/step/tied_grads.h"

#include "zero/engine/engine.h"
#include "zero/engine/shard_buffer.h"
#include "zero/offload/download.h"
#include "zero/plan/scratch.h"
#include "zero/step/negotiate.h"
#include "zero/step/pipeline.h"

/* Replaces `mine`, in device memory, with the sum. The scratch holds the total and the terms that
 * arrive. */
static cz_status sum_piece(cz_engine *engine, void *mine, cz_stage_set stages, size_t numel,
                           cz_error *err)
{
    const cz_optim_kernels *kernels = &engine->kernels;
    const cz_dtype dtype = engine->plan.accumulation_dtype;
    const size_t nbytes = numel * cz_dtype_nbytes(dtype);
    float *total = engine->memory.scratch.data;
    void *theirs = total + numel;
    for (cz_stage_set rest = stages; rest; rest &= rest - 1) {
        const size_t rank = cz_lowest_stage(rest) * engine->plan.n_ranks + engine->dp_rank;
        const cz_swap swap = {mine, nbytes, rank, theirs, nbytes, rank};
        if (rank != engine->rank)
            CZ_TRY(cz_swap_between_stages(engine, &swap, err));
        const void *terms = rank == engine->rank ? mine : theirs;
        CZ_TRY(kernels->accumulate(kernels->context, total, CZ_FP32, terms, dtype, numel,
                                   rest != stages, err));
    }
    return kernels->accumulate(kernels->context, mine, dtype, total, CZ_FP32, numel, false, err);
}

/* The same for gradients in RAM beside a GPU, which visit the end of the scratch. */
static cz_status sum_offloaded_piece(cz_engine *engine, void *mine, cz_stage_set stages,
                                     size_t numel, cz_error *err)
{
    const cz_device *device = engine->device;
    const size_t nbytes = numel * cz_dtype_nbytes(engine->plan.accumulation_dtype);
    void *copy = (char *)engine->memory.scratch.data + numel * sizeof(float) + nbytes;
    CZ_TRY(device->copy(device->context, copy, mine, nbytes, CZ_HOST_TO_DEVICE,
                        engine->streams.compute, err));
    CZ_TRY(sum_piece(engine, copy, stages, numel, err));
    return cz_copy_now(device, mine, copy, nbytes, CZ_DEVICE_TO_HOST, err);
}

cz_status cz_all_reduce_tied_grads(cz_engine *engine, cz_error *err)
{
    if (engine->dp_group == engine->comm)
        return CZ_OK;
    CZ_TRY(cz_barrier(engine, CZ_BARRIER_STEP));
    for (size_t i = 0; i < engine->plan.n_flats; i++) {
        if (!cz_is_flat_tied(engine, i) || !cz_is_flat_used(engine, i))
            continue;
        const cz_stage_set stages = cz_unit_stages(engine->params, i / CZ_FLATS_PER_UNIT);
        const cz_flat_state *flat = &engine->flats[i];
        const cz_range range = cz_updated_range(engine, i);
        cz_downloads_note_change(engine, i);
        if (engine->plan.shards_gradients && !flat->has_accumulated)
            CZ_TRY(cz_shard_buffer_zero(&flat->accumulated, range, err));
        const bool is_offloaded = engine->plan.flats[i].gradient_location == CZ_ON_HOST;
        const size_t piece_numel = cz_tied_piece_numel(&engine->plan, i);
        for (size_t begin = range.begin; begin < range.end; begin += piece_numel) {
            void *mine = cz_shard_buffer_at(&flat->accumulated, begin);
            const size_t numel = cz_min(piece_numel, range.end - begin);
            CZ_TRY(
                (is_offloaded ? sum_offloaded_piece : sum_piece)(engine, mine, stages, numel, err));
        }
    }
    /* That hands the scratch back. */
    return cz_follow(&engine->streams, engine->streams.comm, engine->streams.compute, err);
}
