/* A table with low-rank updates added to some of its weights, computed as they are read. */
#ifndef CZ_CKPT_HF_LORA_LOW_RANK_H
#define CZ_CKPT_HF_LORA_LOW_RANK_H

#include "ckpt/table/table.h"

/* The limits keep the working memory at 20 MiB. */
#define CZ_MAX_LORA_RANK ((size_t)1 << 16)
#define CZ_MAX_LORA_COLUMNS ((size_t)1 << 21)

/* target += scale * b a, or the transpose of that. */
typedef struct cz_low_rank_update {
    size_t target;     /* The index of a weight that is tied to no earlier one. */
    const cz_entry *a; /* [rank, inputs]. NULL for a bias: then target += scale * b. */
    const cz_entry *b; /* [outputs, rank] */
    /* If not 0, the target is a stack of so many matrices. Then a is [n_experts, rank, inputs] and
     * b [outputs, rank, n_experts], each with the rank and the experts in one dimension. */
    size_t n_experts;
    bool is_transposed;
    float scale;
    bool target_is_factors; /* The target's values too come from the table of the factors. */
} cz_low_rank_update;

/* The result has the entries of `weights`, and owns it also after a failure. It reads the factors
 * outside any walk, from a table that `weights` keeps open. */
cz_status cz_low_rank_open(cz_table *weights, cz_table *factors, const cz_low_rank_update *updates,
                           size_t n_updates, cz_table **out, cz_error *err);

#endif
