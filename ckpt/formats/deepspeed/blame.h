/* Decides which files are the odd ones out, when those of a tag are not from one save. */
#ifndef CZ_CKPT_FORMATS_DEEPSPEED_BLAME_H
#define CZ_CKPT_FORMATS_DEEPSPEED_BLAME_H

#include "ckpt/formats/deepspeed/shard.h"

typedef struct cz_ds_suspects {
    cz_ds_shard *shards; /* Each is examined or has a fault. The model files come first, by rank. */
    size_t count;
    size_t n_models;
    cz_ds_shard *model; /* The file that the layout came from. */
    uint64_t tag_step;  /* From a name such as global_step500, or CZ_DS_UNKNOWN. */
} cz_ds_suspects;

/* Gives a fault to each odd file, and to both sides where the evidence is even. */
cz_status cz_ds_blame(const cz_ds_suspects *suspects, cz_error *err);

#endif
