/* Opening weights in any form: one file, shards with an index, a model folder or a checkpoint. */
#ifndef CZ_CKPT_HF_OPEN_H
#define CZ_CKPT_HF_OPEN_H

#include "ckpt/table/table.h"
#include "core/fs.h"
#include "core/json.h"

/* The files that may stand for a model folder's weights, best first, and then NULL. */
const char *const *cz_weights_file_names(void);

/* The first of those that the folder holds, or NULL. */
const char *cz_weights_in_folder(const cz_fs *fs, const char *dir);

/* Leaves in `*out` the file that a model's config names as its weights, or NULL if it names none.
 * As in transformers, no other file will do then. */
cz_status cz_weights_named_in(const cJSON *config, const char *config_path, const char **out,
                              cz_error *err);

/* Leaves the path of a model folder's weights in `*out`, to be freed by the caller, or NULL. */
cz_status cz_weights_find(const cz_fs *fs, const char *dir, char **out, cz_error *err);

/* Adds the distinct files that an index, such as model.safetensors.index.json, names to an empty
 * list. Each is a plain name. Clear the list also after a failure. */
cz_status cz_weights_list_shards(const cz_fs *fs, const char *index_path, cz_names *out,
                                 cz_error *err);
/* The same, as paths. A file that is no index has no shards. */
cz_status cz_weights_shard_paths(const cz_fs *fs, const char *path, cz_names *out, cz_error *err);

/* Opens one file of tensors, in the format that its first bytes show. */
cz_status cz_weights_open_file(const cz_fs *fs, const char *path, cz_table **out, cz_error *err);

/* cz_table_open() on any file system. A path that ends in ".index.json" is such an index. */
cz_status cz_weights_open(const cz_fs *fs, const char *path, cz_table **out, cz_error *err);

#endif
