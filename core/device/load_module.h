/* Loading the CUDA module, and telling a machine without a GPU from one that lacks software. */
#ifndef CZ_CORE_DEVICE_LOAD_MODULE_H
#define CZ_CORE_DEVICE_LOAD_MODULE_H

#include "core/device/module.h"

/* Also counts the GPUs. CZ_ERR_NOT_FOUND if there is none, and CZ_ERR_UNSUPPORTED if the driver has
 * one that czero cannot get at. The module is never unloaded, which CUDA does not allow for. */
cz_status cz_load_module(const cz_module **out, size_t *n_gpus, cz_error *err);

#endif
