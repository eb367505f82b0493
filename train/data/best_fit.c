#include "train/data/best_fit.h"

#include <assert.h>
#include <stdbool.h>
#include <stdlib.h>

typedef struct placed_row {
    size_t index;
    size_t length;
    size_t block;
} placed_row;

typedef struct open_block {
    size_t room;
    size_t last_row; /* The place of its latest row in the order of fitting. */
} open_block;

static int longest_first(const void *left, const void *right)
{
    const placed_row *a = left;
    const placed_row *b = right;
    if (a->length != b->length)
        return a->length > b->length ? -1 : 1;
    return (a->index > b->index) - (a->index < b->index);
}

static int block_by_block(const void *left, const void *right)
{
    const placed_row *a = left;
    const placed_row *b = right;
    if (a->block != b->block)
        return a->block < b->block ? -1 : 1;
    return longest_first(left, right);
}

/* Of two with the same room, the one that has waited longer. */
static bool is_tighter(open_block a, open_block b)
{
    return a.room != b.room ? a.room < b.room : a.last_row < b.last_row;
}

/* Returns `n_blocks` if none has room. */
static size_t find_tightest(const open_block *blocks, size_t n_blocks, size_t length)
{
    size_t best = n_blocks;
    for (size_t i = 0; i < n_blocks; i++) {
        if (blocks[i].room >= length && (best == n_blocks || is_tighter(blocks[i], blocks[best])))
            best = i;
    }
    return best;
}

void cz_fit_rows(const size_t *lengths, size_t n_rows, size_t block_tokens, cz_fitting *out)
{
    assert(n_rows <= CZ_FITTED_ROWS);
    placed_row rows[CZ_FITTED_ROWS];
    open_block blocks[CZ_FITTED_ROWS];
    for (size_t i = 0; i < n_rows; i++)
        rows[i] = (placed_row){.index = i, .length = lengths[i]};
    qsort(rows, n_rows, sizeof *rows, longest_first);

    out->n_blocks = 0;
    for (size_t i = 0; i < n_rows; i++) {
        assert(rows[i].length <= block_tokens);
        const size_t block = find_tightest(blocks, out->n_blocks, rows[i].length);
        if (block == out->n_blocks)
            blocks[out->n_blocks++].room = block_tokens;
        blocks[block] = (open_block){blocks[block].room - rows[i].length, i};
        rows[i].block = block;
    }

    qsort(rows, n_rows, sizeof *rows, block_by_block);
    for (size_t i = 0; i < n_rows; i++) {
        out->rows[i] = rows[i].index;
        out->ends[rows[i].block] = i + 1;
    }
}
