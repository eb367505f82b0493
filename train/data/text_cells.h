/* Numbers and booleans in a column of text, which a table has as strings anyway. */
#ifndef CZ_TRAIN_DATA_TEXT_CELLS_H
#define CZ_TRAIN_DATA_TEXT_CELLS_H

#include "train/data/loader.h"

/* Replaces each in the row that was just read by its class's name, or else by its spelling. */
cz_status cz_spell_text_cells(const cz_loader *l, cJSON *row, cz_error *err);

#endif
