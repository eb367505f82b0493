/* A run's footprint in each stage and offload. */
#ifndef CZ_TOOLS_ZERO_PLAN_FORECAST_H
#define CZ_TOOLS_ZERO_PLAN_FORECAST_H

#include "train/setup/tuning.h"

#define CZ_MAX_FORECAST_LAYOUTS 15

typedef struct cz_forecast_layout {
    int stage;
    cz_offload_device offload_optimizer;
    cz_offload_device offload_param;
    bool has_8bit_state;
    bool has_auto_ratio;
    bool chosen;                                     /* By the config or the flags. */
    size_t n_merged;                                 /* cz_tuning's, but at least 1. */
    cz_footprint footprints[CZ_MAX_PIPELINE_STAGES]; /* By pipeline stage. */
} cz_forecast_layout;

typedef struct cz_forecast {
    cz_workload workload; /* As chosen. Its pointers are NULL. */
    cz_train_task task;
    size_t n_labels;
    size_t numel;
    cz_split split;
    cz_label stage_texts[CZ_MAX_PIPELINE_STAGES];
    bool changes_frozen_set;
    /* The first `n_plain` are each stage and offload, with the chosen kind of state, ratio and
     * offload device. The alternatives after them change those. */
    cz_forecast_layout layouts[CZ_MAX_FORECAST_LAYOUTS];
    size_t n_plain;
    size_t n_layouts;
} cz_forecast;

/* `options` must be settled. Of all the files that they name, it reads only configs. Unless
 * `gpu_nbytes` is 0, each layout is tuned as a run would be with so much free. */
cz_status cz_forecast_make(const cz_train_options *options, size_t n_ranks, size_t gpu_nbytes,
                           const cz_log *log, cz_forecast *out, cz_error *err);

#endif
