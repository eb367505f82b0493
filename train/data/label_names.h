/* Comparing the names of labels, and finding one among a model's. */
#ifndef CZ_TRAIN_DATA_LABEL_NAMES_H
#define CZ_TRAIN_DATA_LABEL_NAMES_H

#include "core/folders.h"
#include "core/name_map.h"

#define CZ_NO_LABEL SIZE_MAX

/* The name in NFC. The caller frees `*out`. Bytes that are not UTF-8 stay as they are. */
cz_status cz_label_compose(const char *name, size_t nbytes, char **out, cz_error *err);

/* The same, also without letter case, variant forms of letters, and invisible characters. */
cz_status cz_label_fold(const char *name, char **out, cz_error *err);

/* An index of a list of names. Start it zeroed. */
typedef struct cz_given_labels {
    size_t n_indexed;
    cz_names keys; /* Of both maps. */
    cz_name_map composed;
    cz_name_map folded; /* To CZ_NO_LABEL, where two names fold alike. */
    bool has_numbers;   /* Some name is a whole number. */
} cz_given_labels;

/* Gives the position of a name in NFC among `names`: of the same one, or else of the only one that
 * folds alike, or else CZ_NO_LABEL. `names` may be NULL, and is the same at each call. */
cz_status cz_given_labels_find(cz_given_labels *given, const cz_names *names, const char *name,
                               size_t *number, cz_error *err);
void cz_given_labels_clear(cz_given_labels *given);

#endif
