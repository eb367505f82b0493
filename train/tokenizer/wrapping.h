/* The post-processor: the special tokens around one text or a pair, and the cut to a length. */
#ifndef CZ_TRAIN_TOKENIZER_WRAPPING_H
#define CZ_TRAIN_TOKENIZER_WRAPPING_H

#include "core/json.h"
#include "train/tokenizer/tokens.h"

#define CZ_MAX_TEMPLATE_PARTS 32

enum {
    CZ_FIRST_TEXT = -2,
    CZ_SECOND_TEXT = -3
};

typedef struct cz_template {
    struct cz_template_part {
        int32_t id; /* A token's, or CZ_FIRST_TEXT or CZ_SECOND_TEXT. Each text is there once. */
        int32_t type;
    } parts[CZ_MAX_TEMPLATE_PARTS];
    size_t n_parts;
} cz_template;

typedef struct cz_wrapping {
    cz_template single;
    cz_template pair;
    bool cuts_left;
} cz_wrapping;

/* Puts each text between two tokens, of which either may be CZ_NO_TOKEN. */
void cz_wrapping_plain(cz_wrapping *wrapping, int32_t begin_id, int32_t end_id);
void cz_wrapping_bert(cz_wrapping *wrapping, int32_t cls_id, int32_t sep_id);
void cz_wrapping_roberta(cz_wrapping *wrapping, int32_t cls_id, int32_t sep_id);

/* Reads the "post_processor" of a tokenizer.json, whose ids must be below `n_ids`. */
cz_status cz_wrapping_read(cz_wrapping *wrapping, const cJSON *component, size_t n_ids,
                           cz_error *err);

#endif
