#include "ckpt/formats/deepspeed/stamp.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "core/numbers.h"

/* Values may contain themselves, so a hash stops at this depth, and after so many of them. */
#define MAX_DEPTH 4
#define MAX_HASHED (16 * CZ_DS_MAX_TENSORS)

static uint64_t hash_within(const cz_value *value, int depth, size_t *n_left)
{
    double number = 0;
    const char *text = cz_value_text(value);
    if (text)
        return cz_hash_bytes(1, text, strlen(text));
    if (cz_value_number(value, &number))
        return cz_hash_bytes(2, &number, sizeof number);
    uint64_t hash = 0;
    for (size_t i = 0; depth < MAX_DEPTH && i < cz_value_count(value) && *n_left > 0; i++) {
        --*n_left;
        const cz_value *key = cz_value_key(value, i);
        /* A sum, since the order of a dict's keys may differ between ranks. */
        const uint64_t place = key ? hash_within(key, MAX_DEPTH, n_left) : i;
        hash += cz_mix(place, hash_within(cz_value_item(value, i), depth + 1, n_left));
    }
    return hash;
}

static uint64_t hash_keys(const cz_value *value, const char *const *keys, size_t n_keys)
{
    size_t n_left = MAX_HASHED;
    uint64_t hash = 0;
    for (size_t i = 0; i < n_keys; i++)
        hash = cz_mix(hash, hash_within(cz_value_get(value, keys[i]), 0, &n_left));
    return hash;
}

/* Only what decides the numbers: paths and the names of logs may differ between ranks. */
static uint64_t hash_config(const cz_value *root)
{
    static const char *const keys[] = {"train_batch_size",
                                       "train_micro_batch_size_per_gpu",
                                       "gradient_accumulation_steps",
                                       "gradient_clipping",
                                       "optimizer",
                                       "scheduler",
                                       "fp16",
                                       "bf16"};
    static const char *const zero_keys[] = {"stage", "sub_group_size", "round_robin_gradients"};
    const cz_value *config = cz_value_get(root, "ds_config");
    if (cz_value_type_of(config) != CZ_VALUE_DICT)
        return CZ_DS_UNKNOWN;
    const cz_value *zero = cz_value_get(config, "zero_optimization");
    return cz_mix(hash_keys(config, keys, CZ_LENGTH(keys)),
                  hash_keys(zero, zero_keys, CZ_LENGTH(zero_keys)));
}

static void stamp_common(const cz_value *root, cz_ds_stamp *out)
{
    for (cz_ds_fact fact = 0; fact < CZ_DS_N_FACTS; fact++)
        out->facts[fact] = CZ_DS_UNKNOWN;
    out->n_applied = CZ_DS_UNKNOWN;
    const char *version = cz_value_text(cz_value_get(root, "ds_version"));
    if (version)
        out->facts[CZ_DS_VERSION] = cz_hash_bytes(0, version, strlen(version));
    out->facts[CZ_DS_CONFIG] = hash_config(root);
}

static uint64_t count_at(const cz_value *root, const char *key)
{
    size_t count = 0;
    return cz_value_size(cz_value_get(root, key), &count) ? count : CZ_DS_UNKNOWN;
}

void cz_ds_stamp_model(const cz_torch_file *file, cz_ds_stamp *out)
{
    const cz_value *root = cz_torch_root(file);
    stamp_common(root, out);
    uint64_t *facts = out->facts;
    facts[CZ_DS_STEP] = count_at(root, "global_steps");
    facts[CZ_DS_SKIPPED] = count_at(root, "skipped_steps");
    facts[CZ_DS_SAMPLES] = count_at(root, "global_samples");
    facts[CZ_DS_WORLD_SIZE] = count_at(root, "dp_world_size");
    facts[CZ_DS_SHAPES] = hash_keys(root, (const char *[]){"param_shapes"}, 1);
    facts[CZ_DS_FROZEN_SHAPES] = hash_keys(root, (const char *[]){"frozen_param_shapes"}, 1);
    if (facts[CZ_DS_STEP] != CZ_DS_UNKNOWN && facts[CZ_DS_SKIPPED] <= facts[CZ_DS_STEP])
        out->n_applied = facts[CZ_DS_STEP] - facts[CZ_DS_SKIPPED];
}

/* Older DeepSpeed releases make their moments by a step with zero gradients, which the optimizer
 * counts. */
static bool may_count_a_blank_step(const cz_value *root)
{
    const char *version = cz_value_text(cz_value_get(root, "ds_version"));
    return !version || strverscmp(version, "0.14.3") < 0;
}

cz_status cz_ds_stamp_optimizer(cz_torch_file *file, const cz_ds_slot *slots, size_t n_slots,
                                cz_ds_stamp *out, cz_error *err)
{
    static const char *const scaler_keys[] = {"cur_scale", "cur_iter", "last_overflow_iter"};
    static const char *const rate_keys[] = {"lr", "betas", "eps", "weight_decay"};
    const cz_value *root = cz_torch_root(file);
    const cz_value *scaler = cz_ds_loss_scaler(cz_value_get(root, "optimizer_state_dict"));
    stamp_common(root, out);
    uint64_t *facts = out->facts;
    facts[CZ_DS_SCALER] = hash_keys(scaler, scaler_keys, CZ_LENGTH(scaler_keys));
    if (n_slots == 0)
        return CZ_OK;
    facts[CZ_DS_RATES] = hash_keys(slots[0].group, rate_keys, CZ_LENGTH(rate_keys));
    CZ_TRY(cz_ds_count_updates(file, &slots[0], &facts[CZ_DS_UPDATES], err));
    out->n_applied = facts[CZ_DS_UPDATES];
    if (out->n_applied != CZ_DS_UNKNOWN && out->n_applied > 0 && may_count_a_blank_step(root))
        out->n_applied--;
    return CZ_OK;
}

bool cz_ds_is_weak(cz_ds_fact fact)
{
    return fact == CZ_DS_SAMPLES || fact == CZ_DS_SCALER || fact == CZ_DS_RATES ||
           fact == CZ_DS_VERSION || fact == CZ_DS_CONFIG;
}

void cz_ds_forget_weak(cz_ds_stamp *stamp)
{
    for (cz_ds_fact fact = 0; fact < CZ_DS_N_FACTS; fact++) {
        if (cz_ds_is_weak(fact))
            stamp->facts[fact] = CZ_DS_UNKNOWN;
    }
}

bool cz_ds_stamps_agree(const cz_ds_stamp *a, const cz_ds_stamp *b)
{
    for (cz_ds_fact fact = 0; fact < CZ_DS_N_FACTS; fact++) {
        const uint64_t left = a->facts[fact];
        const uint64_t right = b->facts[fact];
        if (left != right && left != CZ_DS_UNKNOWN && right != CZ_DS_UNKNOWN)
            return false;
    }
    return true;
}

cz_ds_reason cz_ds_contrast(cz_ds_fact fact, uint64_t own, uint64_t other)
{
    static const struct {
        const char *name;
        bool is_count;
    } facts[CZ_DS_N_FACTS] = {
        [CZ_DS_STEP] = {"step", true},
        [CZ_DS_SKIPPED] = {"number of skipped steps", true},
        [CZ_DS_SAMPLES] = {"number of samples", true},
        [CZ_DS_WORLD_SIZE] = {"number of ranks", true},
        [CZ_DS_SHAPES] = {"names or shapes of the parameters", false},
        [CZ_DS_FROZEN_SHAPES] = {"names or shapes of the frozen parameters", false},
        [CZ_DS_UPDATES] = {"optimizer's step", true},
        [CZ_DS_SCALER] = {"states of the loss scale", false},
        [CZ_DS_RATES] = {"learning rates or other settings of the optimizer", false},
        [CZ_DS_STATES] = {"kinds of state that the optimizer keeps", false},
        [CZ_DS_VERSION] = {"releases of DeepSpeed", false},
        [CZ_DS_CONFIG] = {"configs", false},
    };
    cz_ds_reason reason;
    if (facts[fact].is_count)
        snprintf(reason.text, sizeof reason.text, "the %s is %" PRIu64 " against %" PRIu64,
                 facts[fact].name, own, other);
    else
        snprintf(reason.text, sizeof reason.text, "the %s differ", facts[fact].name);
    return reason;
}
