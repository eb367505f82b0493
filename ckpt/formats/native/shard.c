#include "ckpt/formats/native/shard.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "ckpt/formats/native/shard_hdf5.h"
#include "core/memory.h"
#include "core/parallel.h"

#define NO_BLOCK SIZE_MAX
#define MIN_THREADED_BLOCKS 3

/* The block of a dataset that a read last took only a part of. */
typedef struct cached_block {
    char *bytes;
    size_t index;
} cached_block;

struct cz_shard {
    cz_file *file;
    cz_shard_layout layout;
    uint32_t *crcs; /* [n_datasets][n_blocks] */
    cached_block cache[CZ_N_ROLES];
};

const char *cz_shard_kind_name(cz_shard_kind kind)
{
    return kind == CZ_SHARD_STATE ? "state" : "frozen";
}

static size_t block_nbytes(const cz_shard_layout *layout, size_t block)
{
    return cz_min(CZ_SHARD_BLOCK_NBYTES,
                  cz_shard_dataset_nbytes(layout) - block * CZ_SHARD_BLOCK_NBYTES);
}

static size_t block_offset(const cz_shard_layout *layout, cz_role role, size_t block)
{
    return layout->data_offsets[role] + block * CZ_SHARD_BLOCK_NBYTES;
}

static size_t n_crcs(const cz_shard_layout *layout)
{
    return cz_shard_n_datasets(layout) * cz_shard_n_blocks(layout);
}

cz_label cz_shard_name(cz_shard_kind kind, size_t rank)
{
    cz_label name;
    snprintf(name.text, sizeof name.text, "%s-%05zu.h5", cz_shard_kind_name(kind), rank);
    return name;
}

cz_status cz_shard_path(const char *dir, cz_shard_kind kind, size_t rank, char **out, cz_error *err)
{
    return cz_format(out, err, "%s/%s", dir, cz_shard_name(kind, rank).text);
}

cz_status cz_shard_write(const cz_fs *fs, const char *path, const cz_shard_ids *ids,
                         cz_shard_fill *fill, void *context, cz_shard_layout *layout,
                         uint32_t *checksum, cz_error *err)
{
    const size_t width = cz_dtype_nbytes(layout->dtype);
    const size_t n_blocks = cz_shard_n_blocks(layout);
    const size_t crcs_nbytes = n_crcs(layout) * sizeof(uint32_t);
    uint32_t *crcs = NULL;
    char *bytes = NULL;
    cz_file *file = NULL;
    cz_status status;

    CZ_TRY(CZ_NEW(crcs, n_crcs(layout), err));
    CZ_TRY_CLEANUP(CZ_NEW(bytes, block_nbytes(layout, 0), err));
    CZ_TRY_CLEANUP(cz_file_create(fs, path, &file, err));
    CZ_TRY_CLEANUP(cz_shard_write_structure(file, layout, err));
    for (cz_role role = 0; role < cz_shard_n_datasets(layout); role++) {
        for (size_t block = 0; block < n_blocks; block++) {
            const size_t nbytes = block_nbytes(layout, block);
            const size_t begin = block * CZ_SHARD_BLOCK_NBYTES / width;
            CZ_TRY_CLEANUP(fill(context, role, begin, nbytes / width, bytes, err));
            crcs[role * n_blocks + block] = cz_crc32(0, bytes, nbytes);
            CZ_TRY_CLEANUP(
                cz_file_write(file, block_offset(layout, role, block), bytes, nbytes, err));
            /* Dirty pages must not pile up: the training thread's own syncs would wait for them. */
            cz_file_start_sync(file, block_offset(layout, role, block), nbytes);
        }
    }
    CZ_TRY_CLEANUP(cz_file_write(file, layout->ids_offset, ids, sizeof *ids, err));
    CZ_TRY_CLEANUP(cz_file_write(file, layout->crcs_offset, crcs, crcs_nbytes, err));
    *checksum = cz_crc32(0, crcs, crcs_nbytes);
    layout->file_nbytes = cz_file_nbytes(file);
    status = cz_file_commit(file, true, err);

cleanup:
    cz_file_close(file);
    free(bytes);
    free(crcs);
    return status;
}

static cz_status check_ids(cz_shard *shard, const cz_shard_ids *expected, cz_error *err)
{
    const char *path = cz_file_path(shard->file);
    cz_shard_ids ids;
    CZ_TRY(cz_file_read(shard->file, shard->layout.ids_offset, &ids, sizeof ids, err));
    if (ids.run_id != expected->run_id)
        return cz_fail(err, CZ_ERR_FORMAT, "%s is damaged or from another run" CZ_RESTORE_HINT,
                       path);
    if (ids.rank != expected->rank || ids.n_ranks != expected->n_ranks)
        return cz_fail(err, CZ_ERR_FORMAT,
                       "%s holds rank %" PRIu64 " of %" PRIu64 ", not %" PRIu64
                       " of %" PRIu64 CZ_RESTORE_HINT,
                       path, ids.rank, ids.n_ranks, expected->rank, expected->n_ranks);
    if (shard->layout.kind == CZ_SHARD_STATE && ids.save_id != expected->save_id)
        return cz_fail(err, CZ_ERR_FORMAT, "%s is from another step of this run" CZ_RESTORE_HINT,
                       path);
    return CZ_OK;
}

static cz_status check_identity(cz_shard *shard, const cz_shard_ids *ids, uint32_t checksum,
                                cz_error *err)
{
    const cz_shard_layout *layout = &shard->layout;
    const char *path = cz_file_path(shard->file);
    if (cz_file_nbytes(shard->file) != layout->file_nbytes)
        return cz_fail(err, CZ_ERR_FORMAT,
                       "%s has %zu bytes, but was saved with %zu" CZ_RESTORE_HINT, path,
                       cz_file_nbytes(shard->file), layout->file_nbytes);
    CZ_TRY(check_ids(shard, ids, err));

    const size_t crcs_nbytes = n_crcs(layout) * sizeof *shard->crcs;
    CZ_TRY(CZ_NEW(shard->crcs, n_crcs(layout), err));
    CZ_TRY(cz_file_read(shard->file, layout->crcs_offset, shard->crcs, crcs_nbytes, err));
    if (cz_crc32(0, shard->crcs, crcs_nbytes) != checksum)
        return cz_fail(err, CZ_ERR_FORMAT, "%s is damaged or from another save" CZ_RESTORE_HINT,
                       path);
    return CZ_OK;
}

cz_status cz_shard_open(const cz_fs *fs, const char *path, const cz_shard_layout *layout,
                        const cz_shard_ids *ids, uint32_t checksum, cz_shard **out, cz_error *err)
{
    *out = NULL;
    cz_shard *shard = NULL;
    CZ_TRY(CZ_NEW(shard, 1, err));
    shard->layout = *layout;
    for (size_t role = 0; role < CZ_N_ROLES; role++)
        shard->cache[role].index = NO_BLOCK;

    cz_status status = cz_file_open(fs, path, &shard->file, err);
    if (status == CZ_ERR_NOT_FOUND)
        status = cz_fail(err, CZ_ERR_FORMAT, "%s is missing" CZ_RESTORE_HINT, path);
    if (status == CZ_OK)
        status = check_identity(shard, ids, checksum, err);
    if (status != CZ_OK)
        cz_shard_close(shard);
    else
        *out = shard;
    return status;
}

void cz_shard_close(cz_shard *shard)
{
    if (!shard)
        return;
    for (size_t role = 0; role < CZ_N_ROLES; role++)
        free(shard->cache[role].bytes);
    free(shard->crcs);
    cz_file_close(shard->file);
    free(shard);
}

static cz_status read_block(cz_shard *shard, cz_role role, size_t block, void *dst, cz_error *err)
{
    const cz_shard_layout *layout = &shard->layout;
    const size_t nbytes = block_nbytes(layout, block);
    CZ_TRY(cz_file_read(shard->file, block_offset(layout, role, block), dst, nbytes, err));
    if (cz_crc32(0, dst, nbytes) != shard->crcs[role * cz_shard_n_blocks(layout) + block])
        return cz_fail(err, CZ_ERR_FORMAT,
                       "%s is damaged: MiB %zu of \"%s\" fails its checksum" CZ_RESTORE_HINT,
                       cz_file_path(shard->file), block, cz_shard_dataset_name(layout->kind, role));
    return CZ_OK;
}

static cz_status read_from_block(cz_shard *shard, cz_role role, size_t block, size_t offset,
                                 size_t nbytes, void *dst, cz_error *err)
{
    if (nbytes == block_nbytes(&shard->layout, block))
        return read_block(shard, role, block, dst, err);

    cached_block *cache = &shard->cache[role];
    if (!cache->bytes)
        CZ_TRY(CZ_NEW(cache->bytes, block_nbytes(&shard->layout, 0), err));
    if (cache->index != block) {
        cache->index = NO_BLOCK;
        CZ_TRY(read_block(shard, role, block, cache->bytes, err));
        cache->index = block;
    }
    memcpy(dst, cache->bytes + offset, nbytes);
    return CZ_OK;
}

typedef struct block_run {
    cz_shard *shard;
    cz_role role;
    size_t first;
    char *dst;
} block_run;

static cz_status read_block_of_run(void *state, size_t index, cz_error *err)
{
    const block_run *run = state;
    return read_block(run->shard, run->role, run->first + index,
                      run->dst + index * CZ_SHARD_BLOCK_NBYTES, err);
}

cz_status cz_shard_read(cz_shard *shard, cz_role role, size_t begin, size_t numel, void *dst,
                        cz_error *err)
{
    const size_t width = cz_dtype_nbytes(shard->layout.dtype);
    for (size_t done = 0, count = 0; done < numel * width; done += count) {
        const size_t position = begin * width + done;
        const size_t offset = position % CZ_SHARD_BLOCK_NBYTES;
        const size_t n_blocks = (numel * width - done) / CZ_SHARD_BLOCK_NBYTES;
        block_run run = {shard, role, position / CZ_SHARD_BLOCK_NBYTES, (char *)dst + done};
        if (offset == 0 && n_blocks >= MIN_THREADED_BLOCKS && cz_file_allows_threads(shard->file)) {
            count = n_blocks * CZ_SHARD_BLOCK_NBYTES;
            CZ_TRY(cz_parallel_for(n_blocks, read_block_of_run, &run, err));
        } else {
            count = cz_min(CZ_SHARD_BLOCK_NBYTES - offset, numel * width - done);
            CZ_TRY(read_from_block(shard, role, run.first, offset, count, run.dst, err));
        }
    }
    return CZ_OK;
}

cz_status cz_shard_verify(cz_shard *shard, cz_error *err)
{
    const cz_shard_layout *layout = &shard->layout;
    char *bytes = NULL;
    cz_status status = CZ_NEW(bytes, block_nbytes(layout, 0), err);
    for (cz_role role = 0; role < cz_shard_n_datasets(layout); role++) {
        for (size_t block = 0; status == CZ_OK && block < cz_shard_n_blocks(layout); block++)
            status = read_block(shard, role, block, bytes, err);
    }
    free(bytes);
    return status;
}
