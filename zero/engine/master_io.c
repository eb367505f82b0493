#include "zero/engine/master_io.h"

#include <string.h>

#include "core/memory.h"
#include "core/text.h"
#include "zero/engine/engine.h"
#include "zero/engine/shard_buffer.h"

#define BLOCK_NUMEL 1024

static const char *choose_spill_dir(const char *given)
{
    const char *dir = given ? given : getenv("TMPDIR");
    return dir && dir[0] ? dir : "/var/tmp";
}

cz_status cz_master_io_init(cz_master_io *io, const char *spill_dir, cz_error *err)
{
    CZ_TRY(cz_format(&io->spill_dir, err, "%s", choose_spill_dir(spill_dir)));
    for (size_t i = 0; i < CZ_LENGTH(io->chunks); i++)
        CZ_TRY(CZ_NEW(io->chunks[i], CZ_CHUNK_NUMEL, err));
    return CZ_NEW(io->scratch, 1, err);
}

void cz_master_io_clear(cz_master_io *io)
{
    cz_file_close(io->spill);
    free(io->spill_dir);
    free(io->scratch);
    for (size_t i = 0; i < CZ_LENGTH(io->chunks); i++)
        free(io->chunks[i]);
}

cz_dtype cz_exact_dtype(const cz_engine *engine, bool frozen)
{
    return frozen && !engine->master_io.spill ? engine->settings.weight_dtype : CZ_FP32;
}

/* Where the spill file keeps a position of this rank's shard of a frozen flat parameter. */
static size_t spill_offset(const cz_engine *engine, size_t flat, size_t position)
{
    const size_t in_shard = position - cz_engine_shard(engine, flat).begin;
    return (engine->plan.flats[flat].held_offset + in_shard) * sizeof(float);
}

/* Replaces each exact value that does not round to its live weight with that weight. */
static void overrule(void *exact, cz_dtype exact_dtype, const void *live, cz_dtype dtype,
                     size_t numel)
{
    const size_t width = cz_dtype_nbytes(dtype);
    float rounded[BLOCK_NUMEL];
    for (size_t begin = 0; begin < numel; begin += BLOCK_NUMEL) {
        const size_t count = cz_min(BLOCK_NUMEL, numel - begin);
        cz_convert(rounded, dtype, cz_element(exact, exact_dtype, begin), exact_dtype, count);
        if (memcmp(rounded, cz_element(live, dtype, begin), count * width) == 0)
            continue;
        for (size_t i = 0; i < count; i++) {
            const void *weight = cz_element(live, dtype, begin + i);
            if (memcmp(cz_element(rounded, dtype, i), weight, width) != 0)
                cz_convert(cz_element(exact, exact_dtype, begin + i), exact_dtype, weight, dtype,
                           1);
        }
    }
}

/* `live` holds the range's weights. */
static cz_status read_spilled(const cz_engine *engine, size_t flat, cz_range range,
                              const void *live, float *dst, cz_error *err)
{
    const size_t numel = cz_range_numel(range);
    CZ_TRY(cz_file_read(engine->master_io.spill, spill_offset(engine, flat, range.begin), dst,
                        numel * sizeof *dst, err));
    overrule(dst, CZ_FP32, live, engine->plan.weight_dtype, numel);
    return CZ_OK;
}

cz_status cz_read_exact(cz_engine *engine, size_t flat, cz_role role, cz_range range, void *dst,
                        cz_error *err)
{
    const cz_shard_buffer *buffer = &engine->flats[flat].weights;
    if (!engine->plan.flats[flat].frozen)
        return cz_state_read(&engine->flats[flat], role, range, dst, engine->master_io.scratch,
                             err);
    if (!engine->master_io.spill)
        return cz_shard_buffer_download(buffer, range, dst, err);
    CZ_TRY(cz_shard_buffer_download(buffer, range, engine->master_io.chunks[1], err));
    return read_spilled(engine, flat, range, engine->master_io.chunks[1], dst, err);
}

cz_status cz_read_frozen_aside(const cz_engine *engine, size_t flat, cz_range range, void *dst,
                               void *scratch, cz_error *err)
{
    const cz_shard_buffer *weights = &engine->flats[flat].weights;
    const cz_device *device = weights->buffer.device;
    const size_t numel = cz_range_numel(range);
    CZ_TRY(device->read_aside(device->context, engine->master_io.spill ? scratch : dst,
                              cz_shard_buffer_at(weights, range.begin),
                              numel * cz_dtype_nbytes(weights->dtype), engine->saving.stream, err));
    return engine->master_io.spill ? read_spilled(engine, flat, range, scratch, dst, err) : CZ_OK;
}

cz_status cz_store_values(cz_engine *engine, size_t index, cz_role role, cz_range range,
                          const void *exact, const cz_state_staging *staging, cz_error *err)
{
    const cz_flat_state *flat = &engine->flats[index];
    if (!engine->plan.flats[index].frozen)
        return cz_state_write(engine, flat, role, range, exact, staging, err);
    if (engine->master_io.spill)
        CZ_TRY(cz_file_write(engine->master_io.spill, spill_offset(engine, index, range.begin),
                             exact, cz_range_numel(range) * sizeof(float), err));
    return cz_array_write(engine, &flat->weights, range, exact, cz_exact_dtype(engine, true),
                          staging->weights, err);
}

cz_status cz_store_exact(cz_engine *engine, size_t index, cz_role role, cz_range range,
                         cz_error *err)
{
    const cz_state_staging staging = cz_staging_in(engine->master_io.scratch);
    return cz_store_values(engine, index, role, range, engine->master_io.chunks[0], &staging, err);
}

cz_range cz_stored_range(const cz_engine *engine, size_t tensor)
{
    const cz_place *place = &engine->plan.places[tensor];
    if (!engine->plan.flats[place->flat].frozen)
        return cz_overlap(place->range, cz_updated_range(engine, place->flat));
    return cz_overlap(place->range, cz_engine_shard(engine, place->flat));
}

/* 16-bit weights are a part of 8-bit masters. On the device the caller has written over that part,
 * and nothing tells which elements changed. So wherever the state lies, all keep their 8 further
 * bits, without which a weight that is clamped after each step would stop learning. Only a zero is
 * taken exactly. The weights are in `chunks[1]`, and the masters go to `chunks[0]`. */
static cz_status add_residuals(cz_engine *engine, size_t flat, cz_range range, cz_error *err)
{
    const uint16_t *bits = (const void *)engine->master_io.chunks[1];
    float *masters = engine->master_io.chunks[0];
    CZ_TRY(cz_shard_buffer_upload(cz_masters_of(&engine->flats[flat]), range, bits, err));
    CZ_TRY(cz_state_read(&engine->flats[flat], CZ_ROLE_WEIGHT, range, masters,
                         engine->master_io.scratch, err));
    for (size_t i = 0; i < cz_range_numel(range); i++) {
        if ((bits[i] & INT16_MAX) == 0)
            masters[i] = bits[i] ? -0.0f : 0.0f;
    }
    return CZ_OK;
}

cz_status cz_take_over_weights(cz_engine *engine, size_t tensor, const void *weights, cz_error *err)
{
    const cz_place *place = &engine->plan.places[tensor];
    const cz_dtype dtype = engine->plan.weight_dtype;
    const cz_dtype exact_dtype = cz_exact_dtype(engine, engine->plan.flats[place->flat].frozen);
    const bool has_residuals = cz_has_blocks(&engine->flats[place->flat]) && dtype != CZ_FP32;
    const cz_range mine = cz_stored_range(engine, tensor);
    for (size_t begin = mine.begin; begin < mine.end; begin += CZ_CHUNK_NUMEL) {
        const cz_range chunk = {begin, cz_min(begin + CZ_CHUNK_NUMEL, mine.end)};
        const size_t numel = cz_range_numel(chunk);
        if (!has_residuals)
            CZ_TRY(cz_read_exact(engine, place->flat, CZ_ROLE_WEIGHT, chunk,
                                 engine->master_io.chunks[0], err));
        CZ_TRY(cz_copy_now(engine->device, engine->master_io.chunks[1],
                           cz_element(weights, dtype, begin - place->range.begin),
                           numel * cz_dtype_nbytes(dtype), CZ_DEVICE_TO_HOST, err));
        if (has_residuals)
            CZ_TRY(add_residuals(engine, place->flat, chunk, err));
        overrule(engine->master_io.chunks[0], exact_dtype, engine->master_io.chunks[1], dtype,
                 numel);
        CZ_TRY(cz_store_exact(engine, place->flat, CZ_ROLE_WEIGHT, chunk, err));
    }
    return CZ_OK;
}
