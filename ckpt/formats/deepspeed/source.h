/* The table's side of a DeepSpeed checkpoint: reading and walking its tensors. */
#ifndef CZ_CKPT_FORMATS_DEEPSPEED_SOURCE_H
#define CZ_CKPT_FORMATS_DEEPSPEED_SOURCE_H

#include "ckpt/formats/deepspeed/shards.h"

typedef struct cz_ds_source {
    cz_table *table;
    cz_ds_layout layout;
    cz_ds_shards shards;
} cz_ds_source;

/* Makes the checkpoint's table, empty, and the source that it owns. */
cz_status cz_ds_source_create(cz_ckpt *ckpt, cz_ds_source **out, cz_error *err);

#endif
