/* BERT's last component: it takes the longest token off a word's front until nothing is left. */
#ifndef CZ_TRAIN_TOKENIZER_WORDPIECE_H
#define CZ_TRAIN_TOKENIZER_WORDPIECE_H

#include "train/tokenizer/vocabulary.h"

typedef struct cz_wordpiece {
    const cz_vocabulary *vocabulary;
    int32_t unknown_id;
    size_t max_characters; /* A longer word is unknown. */
    char prefix[16];       /* Of the tokens that go on with a word. */
} cz_wordpiece;

/* Reads the "model" of a tokenizer.json, which may be NULL for the defaults. */
cz_status cz_wordpiece_read(cz_wordpiece *wordpiece, const cJSON *model, const char *unknown,
                            const cz_vocabulary *vocabulary, cz_error *err);

cz_status cz_wordpiece_encode(const cz_wordpiece *wordpiece, const char *word, size_t nbytes,
                              cz_token_list *tokens, cz_error *err);

#endif
