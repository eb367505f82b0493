#include <stdlib.h>
#include <string.h>

#include "core/memory.h"
#include "zero/engine/engine.h"
#include "zero/engine/master_io.h"
#include "zero/state/checksum.h"
#include "zero/state/save.h"
#include "zero/state/snapshot.h"

/* Reads a rank's shards of one kind as the one dataset that they make, from start to end. */
typedef struct dataset_reader {
    cz_save *save;
    bool frozen;
    /* The engine's own scratch is the training thread's. */
    float *scratch;                  /* [CZ_CHUNK_NUMEL], for frozen weights. */
    cz_state_scratch *state_scratch; /* For a snapshot of 8-bit state. */
    size_t next; /* The first tensor, in the plan's order, that a later read can touch. */
} dataset_reader;

static cz_status read_chunk(const dataset_reader *reader, size_t flat, cz_role role, cz_range chunk,
                            void *dst, cz_error *err)
{
    cz_engine *engine = reader->save->engine;
    if (!reader->save->in_background)
        return cz_read_exact(engine, flat, role, chunk, dst, err);
    if (reader->frozen)
        return cz_read_frozen_aside(engine, flat, chunk, dst, reader->scratch, err);
    const cz_flat_state copy = cz_snapshot_of(engine, flat);
    return cz_state_read(&copy, role, chunk, dst, reader->state_scratch, err);
}

/* Copies the part of a tensor that falls in `wanted`, which counts from the dataset's start. */
static cz_status copy_piece(const dataset_reader *reader, const cz_place *place, cz_role role,
                            cz_range wanted, void *dst, bool *goes_on, cz_error *err)
{
    cz_engine *engine = reader->save->engine;
    const cz_flat_param *flat = &engine->plan.flats[place->flat];
    const cz_dtype dtype = cz_exact_dtype(engine, flat->frozen);
    const cz_range shard = cz_owned_shard(engine, place->flat);
    const cz_range piece = cz_overlap(place->range, shard);
    *goes_on = false;
    if (cz_range_numel(piece) == 0)
        return CZ_OK;

    const size_t first = flat->saved_offset + (piece.begin - shard.begin);
    const cz_range in_dataset = {first, first + cz_range_numel(piece)};
    const cz_range part = cz_overlap(in_dataset, wanted);
    for (size_t begin = part.begin; begin < part.end; begin += CZ_CHUNK_NUMEL) {
        const size_t position = piece.begin + (begin - first);
        const cz_range chunk = {position, position + cz_min(CZ_CHUNK_NUMEL, part.end - begin)};
        void *target = cz_element(dst, dtype, begin - wanted.begin);
        CZ_TRY(read_chunk(reader, place->flat, role, chunk, target, err));
    }
    *goes_on = in_dataset.end > wanted.end;
    return CZ_OK;
}

static cz_status read_dataset(void *context, cz_role role, size_t begin, size_t numel, void *dst,
                              cz_error *err)
{
    dataset_reader *reader = context;
    const cz_engine *engine = reader->save->engine;
    const cz_plan *plan = &engine->plan;
    if (atomic_load(&reader->save->is_cancelled))
        return cz_fail(err, CZ_ERR_IO, "the save was given up");
    memset(dst, 0, numel * cz_dtype_nbytes(cz_exact_dtype(engine, reader->frozen)));
    if (begin == 0)
        reader->next = 0;
    for (; reader->next < engine->params->n_tensors; reader->next++) {
        const cz_place *place = &plan->places[plan->order[reader->next]];
        bool goes_on = false;
        if (plan->flats[place->flat].frozen != reader->frozen)
            continue;
        CZ_TRY(
            copy_piece(reader, place, role, (cz_range){begin, begin + numel}, dst, &goes_on, err));
        if (goes_on)
            break;
    }
    return CZ_OK;
}

/* Whether a file verifies, and equals the frozen values of now. */
static bool holds_frozen_values(dataset_reader *reader, const char *path, const cz_shard_ids *ids,
                                const cz_shard_layout *layout, uint32_t checksum)
{
    const cz_fs *fs = reader->save->engine->fs;
    const size_t width = cz_dtype_nbytes(layout->dtype);
    float *now = NULL;
    cz_shard *shard = NULL;
    bool same = CZ_NEW(now, cz_min(CZ_CHUNK_NUMEL, layout->numel), NULL) == CZ_OK &&
                cz_shard_open(fs, path, layout, ids, checksum, &shard, NULL) == CZ_OK;
    for (size_t begin = 0; same && begin < layout->numel; begin += CZ_CHUNK_NUMEL) {
        const size_t numel = cz_min(CZ_CHUNK_NUMEL, layout->numel - begin);
        same = read_dataset(reader, CZ_ROLE_WEIGHT, begin, numel, now, NULL) == CZ_OK &&
               cz_shard_read(shard, CZ_ROLE_WEIGHT, begin, numel, reader->scratch, NULL) == CZ_OK &&
               memcmp(now, reader->scratch, numel * width) == 0;
    }
    cz_shard_close(shard);
    free(now);
    return same;
}

/* Tries the last tag's frozen file. It is checked under its new name, which no one can take away.
 * Whatever goes wrong here only means that the file is written anew. */
static bool link_frozen(dataset_reader *reader, const char *path, const cz_shard_ids *ids,
                        cz_shard_layout *layout, uint32_t *checksum)
{
    const cz_fs *fs = reader->save->engine->fs;
    const char *last_dir = reader->save->engine->saving.last_dir;
    cz_manifest last = {0};
    const bool is_alike = last_dir[0] && cz_manifest_read(fs, last_dir, &last, NULL) == CZ_OK &&
                          last.n_ranks == ids->n_ranks;
    const cz_shard_layout *found =
        is_alike ? cz_rank_layout(&last, CZ_SHARD_FROZEN, ids->rank) : NULL;
    char *source = NULL;
    const bool is_linked =
        found && found->numel == layout->numel && found->dtype == layout->dtype &&
        cz_shard_path(last_dir, CZ_SHARD_FROZEN, ids->rank, &source, NULL) == CZ_OK &&
        fs->link(fs->context, source, path) == 0;
    if (is_linked)
        *checksum = last.checksums[CZ_SHARD_FROZEN][ids->rank];
    const bool is_right = is_linked && holds_frozen_values(reader, path, ids, found, *checksum);
    if (is_right)
        *layout = *found;
    else if (is_linked)
        fs->remove(fs->context, path);
    free(source);
    cz_manifest_clear(&last);
    return is_right;
}

static cz_status save_shard(cz_save *save, cz_shard_kind kind, cz_error *err)
{
    const cz_engine *engine = save->engine;
    const cz_shard_ids ids = {save->manifest.run.run_id, save->manifest.save_id, engine->rank,
                              save->manifest.n_ranks};
    dataset_reader reader = {.save = save, .frozen = kind == CZ_SHARD_FROZEN};
    uint32_t *checksum = &save->mine.checksums[kind];
    cz_shard_layout *layout = &save->mine.layouts[kind];
    layout->kind = kind;
    layout->lacks_moments = !reader.frozen && save->options.exclude_moments;
    layout->dtype = cz_exact_dtype(engine, reader.frozen);
    layout->numel = engine->plan.saved_numel[reader.frozen];
    if (reader.frozen && save->options.exclude_frozen)
        layout->numel = 0;
    if (layout->numel == 0)
        return CZ_OK;

    char *path = NULL;
    cz_status status;
    CZ_TRY(cz_shard_path(save->draft_dir, kind, engine->rank, &path, err));
    if (reader.frozen)
        CZ_TRY_CLEANUP(CZ_NEW(reader.scratch, cz_min(CZ_CHUNK_NUMEL, layout->numel), err));
    else if (save->in_background && engine->plan.has_8bit_state)
        CZ_TRY_CLEANUP(CZ_NEW(reader.state_scratch, 1, err));
    if (reader.frozen && link_frozen(&reader, path, &ids, layout, checksum))
        status = CZ_OK;
    else
        status =
            cz_shard_write(engine->fs, path, &ids, read_dataset, &reader, layout, checksum, err);

cleanup:
    free(reader.state_scratch);
    free(reader.scratch);
    free(path);
    return status;
}

static cz_status sum_left_out(cz_save *save, cz_error *err)
{
    cz_engine *engine = save->engine;
    for (size_t i = 0; i < save->manifest.n_left_out; i++) {
        const cz_manifest_left_out *named = &save->manifest.left_out[i];
        size_t tensor = 0;
        cz_name_map_get(&engine->params->by_name, named->name, &tensor);
        if (named->name != named->first_name)
            save->checksums[i] = save->checksums[i - 1];
        else
            CZ_TRY(cz_checksum_shard(engine, tensor, engine->settings.weight_dtype,
                                     save->in_background, &save->checksums[i], err));
    }
    return CZ_OK;
}

cz_status cz_save_shards(cz_save *save, cz_error *err)
{
    const cz_fs *fs = save->engine->fs;
    bool exists = false;
    CZ_TRY(cz_path_exists(fs, save->draft_dir, &exists, err));
    if (!exists)
        return cz_fail(err, CZ_ERR_IO,
                       "%s, which rank 0 has just made, is not there; give all ranks the same tag, "
                       "and a folder that all machines share",
                       save->draft_dir);
    for (cz_shard_kind kind = 0; kind < CZ_N_SHARD_KINDS; kind++)
        CZ_TRY(save_shard(save, kind, err));
    CZ_TRY(sum_left_out(save, err));
    return cz_sync_folder(fs, save->draft_dir, err);
}
