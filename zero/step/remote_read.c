#include "zero/step/remote_read.h"

#include "zero/engine/engine.h"
#include "zero/engine/master_io.h"
#include "zero/step/failure.h"

cz_status cz_serve_read(cz_engine *engine, const cz_request *request, size_t reader, void *dst,
                        cz_error *err)
{
    const size_t flat = request->index;
    const cz_dtype dtype = cz_exact_dtype(engine, engine->plan.flats[flat].frozen);
    const cz_range mine = cz_overlap(request->range, cz_owned_shard(engine, flat));
    cz_status status = CZ_OK;
    if (cz_range_numel(mine) > 0)
        status = cz_read_exact(engine, flat, request->role, mine, engine->master_io.chunks[0], err);
    CZ_TRY(cz_stop_together(engine, status));

    for (size_t owner = 0; owner < engine->plan.n_ranks; owner++) {
        const cz_range part = cz_overlap(request->range, cz_plan_shard(&engine->plan, flat, owner));
        if (cz_range_numel(part) == 0)
            continue;
        void *into = reader == engine->rank
                         ? cz_element(dst, dtype, part.begin - request->range.begin)
                         : NULL;
        CZ_TRY(cz_comm_move(engine->comm, engine->master_io.chunks[0],
                            cz_first_owner(&engine->plan, flat) + owner, into, reader,
                            cz_range_numel(part) * cz_dtype_nbytes(dtype), err));
    }
    return CZ_OK;
}
