/* Packing: texts' tokens are concatenated, and cut into blocks for a language model. */
#ifndef CZ_TRAIN_DATA_PACKING_H
#define CZ_TRAIN_DATA_PACKING_H

#include "train/data/loader.h"

typedef struct cz_packer {
    cz_token_list before; /* The special tokens that the tokenizer puts around a text. */
    cz_token_list after;
    cz_token_list tokens; /* Not yet in a block. */
    cz_token_list block;
} cz_packer;

/* Opens the tokenizer too. Start the packer zeroed, and clear it also after a failure. */
cz_status cz_packer_open(cz_loader *l, cz_packer *packer, cz_error *err);
void cz_packer_clear(cz_packer *packer);

/* Appends tokens, and moves all whole blocks into the dataset, as far as it has room. Blocks of
 * masked-lm are wrapped in the special tokens. */
cz_status cz_packer_add(cz_loader *l, cz_packer *packer, const cz_token_list *tokens,
                        cz_error *err);

#endif
