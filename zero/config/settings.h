/* A config, resolved for a number of ranks: only the offload ratio may be left "auto". */
#ifndef CZ_ZERO_CONFIG_SETTINGS_H
#define CZ_ZERO_CONFIG_SETTINGS_H

#include <czero/engine.h>
#include <limits.h>

#include "optim/loss_scale.h"
#include "optim/schedule.h"

typedef enum cz_offload_device {
    CZ_OFFLOAD_NONE = 0,
    CZ_OFFLOAD_CPU,
    CZ_OFFLOAD_NVME,
} cz_offload_device;

/* NOLINTNEXTLINE(clang-analyzer-optin.performance.Padding): a run has one, so it goes by topic. */
typedef struct cz_settings {
    int stage;
    bool gather_on_save; /* For a front end: stage 3 may export whole 16-bit weights. */
    /* stage3_max_live_parameters and stage3_max_reuse_distance, or SIZE_MAX where not given. */
    size_t max_live_numel;
    size_t max_reuse_numel;
    size_t max_retained_nbytes; /* cz_engine_options', not the config's. 0 until it is set. */

    cz_offload_device offload_optimizer; /* Only in stages 1 to 3. */
    cz_offload_device offload_param;     /* Only in stage 3. */
    char optimizer_nvme_path[PATH_MAX];
    char param_nvme_path[PATH_MAX];
    double offload_ratio;  /* The least share of the state that `offload_optimizer` takes. */
    bool has_auto_ratio;   /* Instead of that: the GPU keeps what fits in `max_gpu_nbytes`. */
    size_t max_gpu_nbytes; /* For the whole plan. It is not the config's, and 0 until it is set. */
    bool has_8bit_state;
    bool waits_for_update; /* A step never returns while offload's update is running. */

    size_t micro_batch_rows; /* 0 if the config gives no batch size: the engine needs none. */
    size_t accumulation_steps;
    bool drop_last; /* For whoever loads the rows. */

    cz_dtype weight_dtype;
    cz_dtype accumulation_dtype; /* The type of the accumulated gradient. */
    bool has_communication_dtype;
    cz_dtype communication_dtype; /* If the config names one: NCCL is to sum gradients in it. */

    double beta1;
    double beta2;
    double eps;
    double weight_decay;
    bool spare_biases; /* For whoever makes the groups: biases and norm weights do not decay. */
    bool bias_correction;
    bool l2_decay;
    double max_grad_norm; /* 0: no clipping. */
    bool skip_overflow;   /* Skip a step whose gradient is not finite. */
    bool allow_unused;    /* False: a trainable tensor that a step does not use is an error. */

    cz_schedule schedule;
    cz_loss_scale_rule loss_scale;
} cz_settings;

/* Hyperparameters of the update after `n_updates` applied ones, without the group's factors. */
cz_update_numbers cz_settings_hyperparams(const cz_settings *settings, size_t group,
                                          uint64_t n_updates);

cz_status cz_config_resolve(const cz_config *config, size_t n_ranks, cz_settings *out,
                            cz_error *err);

/* Fails if a list of rates does not have one for each group. */
cz_status cz_config_check_groups(const cz_config *config, size_t n_groups, cz_error *err);

/* Leaves in `*out`, to be freed by the caller, a config file that resolves to these settings. */
cz_status cz_settings_to_json(const cz_settings *settings, char **out, cz_error *err);

#endif
