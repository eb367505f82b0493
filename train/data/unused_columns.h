/* Columns that were not chosen, yet look like part of what is to be learnt. */
#ifndef CZ_TRAIN_DATA_UNUSED_COLUMNS_H
#define CZ_TRAIN_DATA_UNUSED_COLUMNS_H

#include "train/data/loader.h"

/* Refuses a row that has one, and says how to settle it. Unread tools get a warning. */
cz_status cz_check_unused_columns(cz_loader *l, const cJSON *row, cz_error *err);

#endif
