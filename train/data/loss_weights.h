/* Loss weights: the keys by which a file leaves a row, or a turn of a chat, out of the loss. */
#ifndef CZ_TRAIN_DATA_LOSS_WEIGHTS_H
#define CZ_TRAIN_DATA_LOSS_WEIGHTS_H

#include "train/data/loader.h"

/* Both leave `*is_learnt` as it is where no key is given. They refuse a weight other than 0 and 1,
 * and keys that disagree. */
cz_status cz_read_row_weight(const cz_loader *l, const cJSON *row, bool *is_learnt, cz_error *err);
cz_status cz_read_turn_weight(const cz_loader *l, const cJSON *turn, bool *is_learnt,
                              cz_error *err);

#endif
