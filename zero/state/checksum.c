#include "zero/state/checksum.h"

#include "core/crc.h"
#include "core/memory.h"
#include "zero/engine/engine.h"
#include "zero/engine/master_io.h"

cz_status cz_checksum_shard(cz_engine *engine, size_t tensor, cz_dtype dtype, bool aside,
                            uint32_t *out, cz_error *err)
{
    const cz_place *place = &engine->plan.places[tensor];
    const cz_dtype exact_dtype = cz_exact_dtype(engine, engine->plan.flats[place->flat].frozen);
    const cz_range mine = cz_overlap(place->range, cz_owned_shard(engine, place->flat));
    const size_t chunk_numel = cz_min(CZ_CHUNK_NUMEL, cz_range_numel(mine));
    const size_t width = cz_dtype_nbytes(dtype);
    float *exact = NULL;
    uint32_t crc = 0;
    cz_status status = CZ_OK;

    *out = 0;
    if (chunk_numel == 0)
        return CZ_OK;
    CZ_TRY(CZ_NEW(exact, 2 * chunk_numel, err));
    float *rounded = exact + chunk_numel;
    for (size_t begin = mine.begin; begin < mine.end; begin += chunk_numel) {
        const cz_range chunk = {begin, cz_min(begin + chunk_numel, mine.end)};
        if (aside)
            CZ_TRY_CLEANUP(cz_read_frozen_aside(engine, place->flat, chunk, exact, rounded, err));
        else
            CZ_TRY_CLEANUP(cz_read_exact(engine, place->flat, CZ_ROLE_WEIGHT, chunk, exact, err));
        cz_convert(rounded, dtype, exact, exact_dtype, cz_range_numel(chunk));
        crc = cz_crc32(crc, rounded, cz_range_numel(chunk) * width);
    }
    *out = cz_crc32_part(crc, (place->range.end - mine.end) * width);

cleanup:
    free(exact);
    return status;
}
