/* Opening weights in any form: one file, shards with an index, a model folder or a checkpoint. */
#ifndef CZ_CKPT_HF_OPEN_H
#define CZ_CKPT_HF_OPEN_H

#include "ckpt/hf/index.h"
#include "ckpt/table/table.h"
#include "core/fs.h"
#include "core/json.h"

/* The files that may stand for a model folder's weights, best first, and then NULL. */
const char *const *cz_weights_file_names(void);

/* The first of those names that the folder holds, or NULL. */
const char *cz_weights_in_folder(const cz_fs *fs, const char *dir);

/* Leaves in `*out` the file that a model's config names as its weights, or NULL if it names none.
 * As in transformers, no other file will do then. */
cz_status cz_weights_named_in(const cJSON *config, const char *config_path, const char **out,
                              cz_error *err);

/* Leaves the path of a model folder's weights in `*out`, to be freed by the caller, or NULL. */
cz_status cz_weights_find(const cz_fs *fs, const char *dir, char **out, cz_error *err);

/* cz_table_open() on any file system. A path that ends in ".index.json" is such an index. */
cz_status cz_weights_open(const cz_fs *fs, const char *path, cz_table **out, cz_error *err);

#endif
