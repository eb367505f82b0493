/* A model in shards, whose index says in its "weight_map" which file holds each tensor. */
#ifndef CZ_CKPT_HF_INDEX_H
#define CZ_CKPT_HF_INDEX_H

#include "ckpt/table/table.h"
#include "core/fs.h"

#define CZ_INDEX_SUFFIX ".index.json"

/* Opens all the shards as one table, which keeps one of them open at a time. They must hold just
 * what the index says. */
cz_status cz_index_open(const cz_fs *fs, const char *path, cz_table **out, cz_error *err);

#endif
