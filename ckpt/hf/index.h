/* A model in shards, whose index says in its "weight_map" which file holds each tensor. */
#ifndef CZ_CKPT_HF_INDEX_H
#define CZ_CKPT_HF_INDEX_H

#include "ckpt/table/table.h"
#include "core/fs.h"

#define CZ_INDEX_SUFFIX ".index.json"

/* Opens all the shards as one table, which keeps one of them open at a time. They must hold just
 * what the index says. */
cz_status cz_index_open(const cz_fs *fs, const char *path, cz_table **out, cz_error *err);

/* Adds the distinct files that an index, such as model.safetensors.index.json, names to an empty
 * list. Each is a plain name. Clear the list also after a failure. */
cz_status cz_weights_list_shards(const cz_fs *fs, const char *index_path, cz_names *out,
                                 cz_error *err);
/* The same, as paths. A file that is no index has no shards. */
cz_status cz_weights_shard_paths(const cz_fs *fs, const char *path, cz_names *out, cz_error *err);

#endif
