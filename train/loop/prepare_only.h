/* `czero prepare`: a run that reads its data, and ends before it would load the weights. */
#ifndef CZ_TRAIN_LOOP_PREPARE_ONLY_H
#define CZ_TRAIN_LOOP_PREPARE_ONLY_H

#include <czero/comm.h>

#include "train/args/options.h"
#include "train/log.h"

/* Collective. `options` are settled. */
cz_status cz_prepare_only(const cz_train_options *options, cz_comm *comm, const cz_log *log,
                          cz_error *err);

#endif
