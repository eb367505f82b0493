/* The component that rewrites text before it is split. */
#ifndef CZ_TRAIN_TOKENIZER_NORMALIZER_H
#define CZ_TRAIN_TOKENIZER_NORMALIZER_H

#include "core/json.h"
#include "train/tokenizer/text_view.h"
#include "train/tokenizer/unicode.h"

#define CZ_MAX_NORMALIZER_EDITS 16

typedef struct cz_normalizer_edit {
    enum cz_edit_kind {
        CZ_EDIT_FORM,
        CZ_EDIT_PREPEND,
        CZ_EDIT_REPLACE,
        CZ_EDIT_CLEAN,
        CZ_EDIT_SPACE_CHINESE,
        CZ_EDIT_STRIP_ACCENTS,
        CZ_EDIT_LOWERCASE,
    } kind;
    cz_normal_form form;
    char pattern[32];
    char content[32];
} cz_normalizer_edit;

/* Zeroed, it changes nothing. */
typedef struct cz_normalizer {
    cz_normalizer_edit edits[CZ_MAX_NORMALIZER_EDITS];
    size_t n_edits;
} cz_normalizer;

/* Adds the edits of a tokenizer.json's "normalizer". As in transformers, the options in `config`,
 * which is tokenizer_config.json, win over a BertNormalizer's own. Either may be NULL. */
cz_status cz_normalizer_read(cz_normalizer *normalizer, const cJSON *component, const cJSON *config,
                             cz_error *err);
cz_status cz_normalizer_add_bert(cz_normalizer *normalizer, const cJSON *component,
                                 const cJSON *config, cz_error *err);
cz_status cz_normalizer_add_form(cz_normalizer *normalizer, cz_normal_form form, cz_error *err);
cz_status cz_normalizer_lower_first(cz_normalizer *normalizer, cz_error *err);

bool cz_normalizer_adds_prefix(const cz_normalizer *normalizer);

/* Points `view` at the result, which may be empty, and may lie in one of the two buffers. */
cz_status cz_normalize(const cz_normalizer *normalizer, cz_string buffers[2], cz_text_view *view,
                       cz_error *err);

/* Finds whether the two sides of a seam can be normalized apart, and what the seam becomes. Only
 * a seam between a solid character and a space or punctuation is accepted, and it stays one. */
cz_status cz_normalize_seam(const cz_normalizer *normalizer, cz_string buffers[2], cz_seam *seam,
                            bool *holds, cz_error *err);

#endif
