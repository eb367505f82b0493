#include <string.h>

#include "ckpt/formats/native/attachments.h"
#include "ckpt/formats/native/prune.h"
#include "core/memory.h"
#include "zero/engine/engine.h"
#include "zero/state/save.h"

static bool is_same_layout(const cz_shard_layout *a, const cz_shard_layout *b)
{
    return a->file_nbytes == b->file_nbytes && a->ids_offset == b->ids_offset &&
           a->crcs_offset == b->crcs_offset &&
           memcmp(a->data_offsets, b->data_offsets, sizeof a->data_offsets) == 0;
}

static cz_status describe_shards(cz_save *s, cz_shard_kind kind, cz_error *err)
{
    cz_manifest *manifest = &s->manifest;
    CZ_TRY(CZ_NEW(manifest->checksums[kind], manifest->n_ranks, err));
    for (size_t rank = 0; rank < manifest->n_ranks; rank++) {
        const size_t first = rank - rank % cz_stage_n_ranks(manifest);
        *cz_rank_layout(manifest, kind, rank) = s->shards[first].layouts[kind];
        if (!is_same_layout(&s->shards[rank].layouts[kind], &s->shards[first].layouts[kind]))
            return cz_fail(err, CZ_ERR_UNSUPPORTED,
                           "rank %zu lays its shard out unlike rank %zu; install the same version "
                           "of HDF5 on all machines",
                           rank, first);
        manifest->checksums[kind][rank] = s->shards[rank].checksums[kind];
    }
    return CZ_OK;
}

/* A resumed run numbers its commits after all that its folder holds, even from a later step. */
static cz_status advance_sequence(cz_engine *engine, const char *dir, cz_error *err)
{
    uint64_t *sequence = &engine->saving.sequence;
    cz_tags tags = {0};
    const cz_status status = *sequence == 0 ? cz_tags_list(engine->fs, dir, &tags, err) : CZ_OK;
    if (status == CZ_OK)
        *sequence = (tags.count > 0 ? tags.tags[0].sequence : *sequence) + 1;
    cz_tags_clear(&tags);
    return status;
}

cz_status cz_save_commit(cz_save *save, cz_error *err)
{
    cz_engine *engine = save->engine;
    const cz_fs *fs = engine->fs;
    const cz_save_options *options = &save->options;
    cz_manifest *manifest = &save->manifest;
    CZ_TRY(advance_sequence(engine, options->dir, err));
    manifest->sequence = engine->saving.sequence;
    for (cz_shard_kind kind = 0; kind < CZ_N_SHARD_KINDS; kind++)
        CZ_TRY(describe_shards(save, kind, err));
    for (size_t i = 0; i < manifest->n_left_out; i++)
        manifest->left_out[i].checksum = save->checksums[i];
    CZ_TRY(cz_attachments_write(fs, save->draft_dir, options->attachments, options->n_attachments,
                                options->buffers, manifest, err));
    CZ_TRY(cz_manifest_write(fs, save->draft_dir, manifest, err));
    CZ_TRY(cz_tag_commit(fs, options->dir, options->tag, err));
    save->is_committed = true;
    if (options->keep == 0)
        return CZ_OK;

    const cz_pruning pruning = {manifest->run.run_id, options->tag, options->keep,
                                engine->saving.pinned_id, options->spared_tag};
    const cz_status status = cz_tags_prune(fs, options->dir, &pruning, err);
    cz_error_prefix(status, err, "%s was saved, but an older tag stays", options->tag);
    return status;
}
