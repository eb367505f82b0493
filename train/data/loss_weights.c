#include "train/data/loss_weights.h"

#include <strings.h>

#include "core/numbers.h"
#include "train/data/survey.h"

typedef struct loss_weight {
    const char *key; /* The last one that gave a weight, or NULL. */
    bool is_learnt;
} loss_weight;

static bool spells(const cJSON *value, const char *word)
{
    return cJSON_IsString(value) && strcasecmp(value->valuestring, word) == 0;
}

static bool read_weight(const cz_loader *l, const cJSON *value, double *weight)
{
    *weight = cJSON_IsTrue(value) || spells(value, "true");
    return *weight == 1 || cJSON_IsFalse(value) || spells(value, "false") ||
           cz_data_number(l->reader, value, weight);
}

/* `value` may be NULL. `learnt_at` is the value that means "learn it": 1, or 0 for a mask. */
static cz_status add_weight(const cz_loader *l, const cJSON *value, double learnt_at,
                            loss_weight *found, cz_error *err)
{
    if (cz_is_empty_value(value))
        return CZ_OK;
    double weight;
    if (!read_weight(l, value, &weight) || (weight != 0 && weight != 1))
        return cz_fail(err, CZ_ERR_UNSUPPORTED,
                       "\"%s\" is neither 0 nor 1, and a token is learnt in full or not at all; "
                       "give 0 or 1, or rename the key if it is not about the loss",
                       value->string);
    const bool is_learnt = weight == learnt_at;
    if (found->key && found->is_learnt != is_learnt)
        return cz_fail(err, CZ_ERR_FORMAT,
                       "\"%s\" and \"%s\" disagree on what is learnt; remove one", found->key,
                       value->string);
    *found = (loss_weight){value->string, is_learnt};
    return CZ_OK;
}

cz_status cz_read_row_weight(const cz_loader *l, const cJSON *row, bool *is_learnt, cz_error *err)
{
    static const char *const weights[] = {"weight", "loss_weight", "sample_weight", "kto_tag"};
    if (l->options->use == CZ_DATA_TO_PREDICT)
        return CZ_OK;
    loss_weight found = {.is_learnt = *is_learnt};
    const cJSON *value;
    for (size_t i = 0; i < CZ_LENGTH(weights); i++) {
        CZ_TRY(cz_data_column(row, weights[i], &value, err));
        if (value && !cz_columns_include(&l->columns, value->string))
            CZ_TRY(add_weight(l, value, 1, &found, err));
    }
    /* Rows that are held out for evaluation may well say that they are not for training. */
    CZ_TRY(cz_data_column(row, "train", &value, err));
    if (value && l->options->use == CZ_DATA_TO_TRAIN &&
        !cz_columns_include(&l->columns, value->string))
        CZ_TRY(add_weight(l, value, 1, &found, err));
    *is_learnt = found.is_learnt;
    return CZ_OK;
}

cz_status cz_read_turn_weight(const cz_loader *l, const cJSON *turn, bool *is_learnt, cz_error *err)
{
    static const char *const weights[] = {"weight",    "loss_weight", "loss_scale",
                                          "loss",      "train",       "training",
                                          "trainable", "loss_mask",   "step_loss_mask"};
    static const char *const masks[] = {"masked", "mask"};
    static const char *const spans[] = {"train_detail", "training_detail"};
    loss_weight found = {.is_learnt = *is_learnt};
    const cJSON *value;
    for (size_t i = 0; i < CZ_LENGTH(spans); i++) {
        CZ_TRY(cz_data_column(turn, spans[i], &value, err));
        if (!cz_is_empty_value(value))
            return cz_fail(err, CZ_ERR_UNSUPPORTED,
                           "\"%s\" marks parts of a turn; mark the whole turn with \"train\", or "
                           "give rows of \"input_ids\" and \"labels\"",
                           spans[i]);
    }
    for (size_t i = 0; i < CZ_LENGTH(weights); i++) {
        CZ_TRY(cz_data_column(turn, weights[i], &value, err));
        CZ_TRY(add_weight(l, value, 1, &found, err));
    }
    for (size_t i = 0; i < CZ_LENGTH(masks); i++) {
        CZ_TRY(cz_data_column(turn, masks[i], &value, err));
        CZ_TRY(add_weight(l, value, 0, &found, err));
    }
    *is_learnt = found.is_learnt;
    return CZ_OK;
}
