/* One save, which these files share:
 *
 *     save.c          the public calls, and the phases that the ranks go through together
 *     save_capture.c  copies all that the tag will say, except the tensors
 *     save_shards.c   every rank writes its files
 *     save_commit.c   rank 0 adds the manifest, commits and prunes
 *
 * The last two may run beside the training. They never use the communicator, and of the engine
 * they read only the snapshot and what lasts until a freeze or a load, which wait for them. */
#ifndef CZ_ZERO_STATE_SAVE_H
#define CZ_ZERO_STATE_SAVE_H

#include "ckpt/formats/native/manifest.h"
#include "core/lock.h"
#include "core/worker.h"
#include "zero/engine/engine.h"

typedef struct cz_saved_shards {
    cz_shard_layout layouts[CZ_N_SHARD_KINDS];
    uint32_t checksums[CZ_N_SHARD_KINDS];
} cz_saved_shards;

typedef struct cz_save {
    cz_engine *engine;
    bool in_background; /* From the snapshot, on the worker. */
    double start_seconds;
    double end_seconds;

    /* The caller's, but pointing at the copies below. Only rank 0 has attachments and buffers. */
    cz_save_options options;
    cz_names texts;
    cz_attachment *attachments;
    cz_manifest manifest;
    char *draft_dir;
    cz_lock lock; /* Rank 0's, on the folder, from before the draft until the conclusion. */

    cz_worker worker;
    atomic_bool is_cancelled;
    bool is_rank_0s; /* The draft is in rank 0's hands: no other rank may touch it any more. */

    /* The worker's, while it runs. */
    cz_status status;
    cz_error failure;
    cz_saved_shards mine;
    cz_saved_shards *shards; /* By rank. */
    /* By the manifest's `left_out`: this rank's part of the checksum, until `is_rank_0s`. */
    uint32_t *checksums;
    bool is_committed;
} cz_save;

/* save_capture.c. Destroy the save also after a failure. */
cz_status cz_save_capture(cz_save *save, const cz_save_options *given, cz_error *err);
void cz_save_destroy(cz_save *save); /* Accepts NULL. */

/* save_shards.c. Writes this rank's shards into the draft, durably, and fills `mine`. The frozen
 * ones are linked from the last tag instead, if that file is sound and holds the same values. */
cz_status cz_save_shards(cz_save *save, cz_error *err);

/* save_commit.c. Needs `shards`. If it fails with `is_committed` set, only
 * pruning failed. */
cz_status cz_save_commit(cz_save *save, cz_error *err);

#endif
