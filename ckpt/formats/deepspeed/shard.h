/* One file of a tag, and its checks: alone, and against the layout. */
#ifndef CZ_CKPT_FORMATS_DEEPSPEED_SHARD_H
#define CZ_CKPT_FORMATS_DEEPSPEED_SHARD_H

#include "ckpt/formats/deepspeed/layout.h"
#include "ckpt/formats/deepspeed/listing.h"
#include "ckpt/formats/deepspeed/stamp.h"

/* A rank's part of a group. It is a partition, as in DeepSpeed, since a shard is a file here. */
typedef struct cz_ds_partition {
    cz_ds_flat flats[CZ_N_ROLES];
    cz_ds_moments moments;
    uint64_t n_updates;
} cz_ds_partition;

typedef struct cz_ds_shard {
    cz_ds_file_kind kind;
    size_t rank;
    char *path;

    /* While it is loaded. */
    cz_torch_file *file;
    cz_ds_partition *partitions; /* An optimizer file's, for each group. */
    cz_ds_flat *fragments;       /* A model file's. */

    /* Once it has been examined. */
    bool has_stamp;
    cz_ds_stamp stamp;
    /* NULL, or how this file disagrees with the first model file. Either may be the wrong one. */
    char *misfit;
    /* Files of one save can disagree in this way too, as after the weights were averaged. */
    bool is_misfit_weak;

    /* NULL, or a message that names it as bad. */
    char *fault;
    cz_status fault_status;
} cz_ds_shard;

/* Takes the stamp and the partitions from a file that was just opened, and drops its values. It
 * fails for a fault of the file's own. `model` is the shard that the layout came from, examined
 * first. */
cz_status cz_ds_examine(cz_ds_shard *shard, const cz_ds_layout *layout, const cz_ds_shard *model,
                        cz_error *err);

void cz_ds_unload(cz_ds_shard *shard);

/* Keeps a failure as the shard's fault, unless it has one. Only a lack of memory is passed on. */
cz_status cz_ds_note_fault(cz_ds_shard *shard, cz_status status, cz_error *err);

#endif
