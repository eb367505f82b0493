/* What a sentence-transformers model adds to its transformer: a pooling, a length and a case. */
#ifndef CZ_TRAIN_OUTPUT_SENTENCE_H
#define CZ_TRAIN_OUTPUT_SENTENCE_H

#include "ckpt/hf/folder/model_files.h"
#include "ckpt/hf/folder/sentence_files.h"
#include "train/hub/repo.h"
#include "train/model/config.h"

typedef struct cz_sentence_model {
    const char *paths[CZ_N_SENTENCE_ROLES]; /* The repo's. All are NULL for a plain model. */
    cz_pooling pooling;
    size_t max_tokens; /* 0 if it sets none. */
    bool lowers_case;
    bool has_prompts; /* Which apply only where they are asked for. */
    /* Unless CZ_OK, why it cannot train as a sentence encoder. The other tasks do not mind. */
    cz_error refusal;
} cz_sentence_model;

static inline bool cz_is_sentence_model(const cz_sentence_model *model)
{
    return model->paths[CZ_SENTENCE_MODULES] != NULL;
}

/* It fails only if a file cannot be fetched. A plain model gets mean pooling. */
cz_status cz_sentence_model_read(cz_repo *repo, cz_sentence_model *out, cz_error *err);

/* Adds its files under their names in a tag, or for a plain model new ones. */
cz_status cz_sentence_model_attach(const cz_sentence_model *model, size_t width, size_t max_tokens,
                                   cz_model_files *files, cz_error *err);

#endif
