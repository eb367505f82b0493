/* A classifier's labels, as its config.json has them. */
#ifndef CZ_TRAIN_SETUP_ID2LABEL_H
#define CZ_TRAIN_SETUP_ID2LABEL_H

#include "core/folders.h"
#include "core/text.h"

/* Fills an empty list from id2label. A config without one has LABEL_0, LABEL_1 and so on, as in
 * transformers. Clear the list also after a failure. */
cz_status cz_id2label_read(const char *config_path, size_t n_labels, cz_names *out, cz_error *err);

/* Appends the values of id2label and label2id. */
cz_status cz_id2label_to_json(const cz_names *labels, cz_string *id2label, cz_string *label2id,
                              cz_error *err);

#endif
