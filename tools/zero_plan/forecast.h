/* A run's footprint in each stage and offload. */
#ifndef CZ_TOOLS_ZERO_PLAN_FORECAST_H
#define CZ_TOOLS_ZERO_PLAN_FORECAST_H

#include "train/setup/fit.h"

#define CZ_MAX_FORECAST_LAYOUTS 9

typedef struct cz_forecast_layout {
    int stage;
    bool offload_optimizer;
    bool offload_param;
    bool chosen;                                     /* By the config or the flags. */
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
    cz_forecast_layout layouts[CZ_MAX_FORECAST_LAYOUTS];
    size_t n_layouts;
} cz_forecast;

/* `options` must be settled. Of all the files that they name, it reads only configs. Unless
 * `gpu_nbytes` is 0, the head takes the chunks that a run would with so much free. */
cz_status cz_forecast_make(const cz_train_options *options, size_t n_ranks, size_t gpu_nbytes,
                           const cz_log *log, cz_forecast *out, cz_error *err);

#endif
