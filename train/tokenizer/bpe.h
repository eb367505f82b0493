/* The last component: byte-pair encoding, which turns a word's bytes or characters into tokens. */
#ifndef CZ_TRAIN_TOKENIZER_BPE_H
#define CZ_TRAIN_TOKENIZER_BPE_H

#include "train/tokenizer/unicode.h"
#include "train/tokenizer/vocabulary.h"

typedef struct cz_bpe cz_bpe; /* Threads may share one, once it has its merges. */

typedef struct cz_bpe_options {
    bool is_byte_level;
    bool ignore_merges; /* A word that is in the vocabulary becomes that one token. */
    bool byte_fallback; /* A character that has no token becomes the tokens of its bytes, */
    /* or else this token, or else nothing. It is read only by cz_bpe_create(). */
    const char *unknown;
    bool fuse_unknown;
} cz_bpe_options;

/* The vocabulary must be complete, and outlive the model. */
cz_status cz_bpe_create(const cz_vocabulary *vocabulary, cz_bpe_options options, cz_bpe **out,
                        cz_error *err);
void cz_bpe_free(cz_bpe *bpe); /* Accepts NULL. */

/* Adds the rule that joins two tokens, with a lower priority than those before it. */
cz_status cz_bpe_add_merge(cz_bpe *bpe, const char *left, const char *right, cz_error *err);

/* One thread's memory, for one model. It starts as NULL. */
typedef struct cz_bpe_scratch cz_bpe_scratch;
void cz_bpe_scratch_free(cz_bpe_scratch *scratch); /* Accepts NULL. */

/* Appends the tokens of a word that is not empty, in O(n log n) time. */
cz_status cz_bpe_encode(const cz_bpe *bpe, cz_bpe_scratch **scratch, const char *word,
                        size_t nbytes, cz_token_list *tokens, cz_error *err);

/* Whether the two sides of a seam within a word give the tokens of the whole. */
bool cz_bpe_can_cut(const cz_bpe *bpe, cz_seam seam);

#endif
