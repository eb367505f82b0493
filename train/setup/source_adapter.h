/* A LoRA adapter of PEFT's or czero's that is given as the model, and goes on training. */
#ifndef CZ_TRAIN_SETUP_SOURCE_ADAPTER_H
#define CZ_TRAIN_SETUP_SOURCE_ADAPTER_H

#include "core/folders.h"
#include "core/json.h"
#include "train/hub/repo.h"
#include "train/model/config.h"

/* Start it zeroed, and clear it also after a failure. */
typedef struct cz_source_adapter {
    cz_repo *repo; /* NULL if the model is no adapter, and then all else is empty. */
    const char *weights_path;
    cJSON *config;
    const char *base;
    const char *base_revision; /* Or NULL. */
    cz_lora lora;              /* Without its lists of modules. */
    cz_train_task task;        /* CZ_TASK_UNDECIDED if it names none that czero has. */
} cz_source_adapter;

/* If `*repo` holds an adapter and no whole model, takes it over and leaves NULL in its place.
 * Refuses what is not plain LoRA. */
cz_status cz_source_adapter_take(cz_repo **repo, cz_source_adapter *out, cz_error *err);
void cz_source_adapter_clear(cz_source_adapter *adapter);

/* Adds the whole name of each layer that has factors, and the modules_to_save that have tensors,
 * other than a classifier's head. */
cz_status cz_source_adapter_list(const cz_source_adapter *adapter, cz_names *targets,
                                 cz_names *copies, cz_error *err);

#endif
