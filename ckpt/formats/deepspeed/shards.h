/* All the files of a tag. They are loaded when needed, and none is read from before it is found to
 * be from the same save as the first of each kind. */
#ifndef CZ_CKPT_FORMATS_DEEPSPEED_SHARDS_H
#define CZ_CKPT_FORMATS_DEEPSPEED_SHARDS_H

#include "ckpt/formats/deepspeed/shard.h"

/* Set the first three fields, and zero the rest. */
typedef struct cz_ds_shards {
    const cz_fs *fs;
    const char *dir;
    const cz_ds_layout *layout;

    cz_ds_shard *all; /* The model files, the optimizer's, and then those that are left over. */
    size_t count;
    size_t n_files[CZ_DS_N_FILE_KINDS];
    /* The first good file of each kind, or NULL. These stay loaded. */
    cz_ds_shard *leads[CZ_DS_N_FILE_KINDS];
    cz_ds_shard *current; /* Besides the leads, only this one may hold a descriptor. */
    bool is_mixed;        /* They are not from one save, and the odd ones have their faults. */
} cz_ds_shards;

/* Takes over `model`, the file that the layout came from, also on failure. Fails if none of the
 * optimizer's files fits the model file. Any other bad file is an error only when it is read. */
cz_status cz_ds_shards_open(cz_ds_shards *shards, const cz_ds_listing *listing,
                            cz_torch_file *model, size_t model_rank, cz_error *err);
void cz_ds_shards_clear(cz_ds_shards *shards);

cz_ds_shard *cz_ds_shard_at(const cz_ds_shards *shards, cz_ds_file_kind kind, size_t rank);

/* Whether nothing is read from the file. Opening has then compared it with the others. */
bool cz_ds_is_only_compared(const cz_ds_shards *shards, const cz_ds_shard *shard);

/* Makes a shard ready to be read from. It stays loaded until it is released. */
cz_status cz_ds_select(cz_ds_shards *shards, cz_ds_shard *shard, cz_error *err);
void cz_ds_release(cz_ds_shards *shards, cz_ds_shard *shard);

/* Fails if any file is known to be bad, as a missing one is from the start. */
cz_status cz_ds_require_sound(const cz_ds_shards *shards, cz_error *err);

cz_status cz_ds_verify(cz_ds_shards *shards, cz_audit *audit, cz_error *err);
void cz_ds_park(cz_ds_shards *shards);

#endif
