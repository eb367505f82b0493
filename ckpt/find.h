/* From the folder that a user names to the folder of one tag. */
#ifndef CZ_CKPT_FIND_H
#define CZ_CKPT_FIND_H

#include "core/folders.h"

#define CZ_TRAINER_PREFIX "checkpoint-"

/* `dir` is a tag's folder; or a run's, which stands for `tag`, or else for what `latest` names, or
 * else for czero's last commit there; or the Hugging Face Trainer's output folder, which stands for
 * its highest checkpoint-N. CZ_ERR_NOT_FOUND if there is no such checkpoint. The caller frees
 * `*out`. `err` must not be NULL. */
cz_status cz_find_tag(const cz_fs *fs, const char *dir, const char *tag, char **out, cz_error *err);

/* Adds the names that are valid as a `tag` of `dir` to an empty list, with numbers in their order.
 * Clear it also after a failure. */
cz_status cz_list_tags(const cz_fs *fs, const char *dir, cz_names *out, cz_error *err);

#endif
