/* Where DeepSpeed's releases keep things in their pickles. */
#ifndef CZ_CKPT_FORMATS_DEEPSPEED_PICKLED_H
#define CZ_CKPT_FORMATS_DEEPSPEED_PICKLED_H

#include "ckpt/ckpt.h"
#include "ckpt/formats/torch/file.h"

#define CZ_DS_MAX_TENSORS ((size_t)1 << 22)

/* Follows keys: `CZ_DS_GET(root, "ds_config", "fp16", "enabled")`. NULL if one is not there. */
#define CZ_DS_GET(value, ...) cz_ds_get((value), (const char *[]){__VA_ARGS__, NULL})
const cz_value *cz_ds_get(const cz_value *value, const char *const *keys);

/* A size, also one inside an enum, or else `fallback`. */
size_t cz_ds_size_or(const cz_value *value, size_t fallback);
bool cz_ds_has_key(const cz_value *dict, const char *key);

/* A setting under "zero_optimization", from the root of any file. */
const cz_value *cz_ds_zero_setting(const cz_value *root, const char *key);

/* The functions below take the state of the wrapper around PyTorch's optimizer: an optimizer
 * file's "optimizer_state_dict", or in stage 0 the model file's "optimizer". */

/* The list of this rank's flat masters, one for each group. */
const cz_value *cz_ds_masters(const cz_value *wrapper);
/* The ranks that share the first group, or 0. */
size_t cz_ds_partition_count(const cz_value *wrapper);
/* The object that has "cur_scale" and the like. */
const cz_value *cz_ds_loss_scaler(const cz_value *wrapper);
void cz_ds_read_loss_scale(const cz_value *wrapper, cz_run_state *run);

/* What PyTorch's optimizer keeps for one of its parameters, which may be a whole flat group. */
typedef struct cz_ds_slot {
    const cz_value *state;
    const cz_value *group; /* Its learning rate and the like. */
    size_t group_index;
    const cz_value *outer_step; /* The count of updates, if the state does not have it. */
    bool awaits_first_step;     /* The optimizer is an Adam that has not made its moments yet. */
} cz_ds_slot;

/* Lists the slots in the order of the groups. The caller frees `*out`. */
cz_status cz_ds_list_slots(const cz_value *wrapper, cz_ds_slot **out, size_t *count, cz_error *err);

/* A moment, or NULL unless the slot has both of Adam's. */
const cz_value *cz_ds_moment(const cz_ds_slot *slot, cz_role role);

/* Gives CZ_DS_UNKNOWN if the optimizer does not count its updates. */
#define CZ_DS_UNKNOWN UINT64_MAX
cz_status cz_ds_count_updates(cz_torch_file *file, const cz_ds_slot *slot, uint64_t *out,
                              cz_error *err);

#endif
