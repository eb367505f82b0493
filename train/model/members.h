/* Reading the members of a model's config.json. An error names the key and its value. */
#ifndef CZ_TRAIN_MODEL_MEMBERS_H
#define CZ_TRAIN_MODEL_MEMBERS_H

#include "core/json.h"
#include "train/ops/ops.h"

/* As in Python, which wrote the file and will read it again, the last of a repeated key counts.
 * `root` is an object, or NULL. */
const cJSON *cz_member_find(const cJSON *root, const char *key);
const cJSON *cz_member_find_set(const cJSON *root, const char *key); /* Null counts as missing. */

bool cz_member_is(const cJSON *member, const char *text); /* Accepts NULL. */
bool cz_member_is_off(const cJSON *member); /* Null, false, or an empty object or list. */

/* Fails with `"key" is VALUE; remedy`. */
cz_status cz_member_refuse(const cJSON *member, cz_status status, const char *remedy,
                           cz_error *err);

/* The readers leave `*out` as it is if the member is missing. A size is at least 1. */
cz_status cz_member_size(const cJSON *member, size_t limit, size_t *out, cz_error *err);
cz_status cz_member_aliased_size(const cJSON *root, const char *key, const char *alias,
                                 size_t limit, size_t *out, cz_error *err);
cz_status cz_member_flag(const cJSON *member, bool *out, cz_error *err);
cz_status cz_member_fraction(const cJSON *member, double *out, cz_error *err); /* In [0, 1). */
cz_status cz_member_number(const cJSON *member, double lowest, double highest, double *out,
                           cz_error *err);
cz_status cz_member_activation(const cJSON *member, cz_activation *out, cz_error *err);

#endif
