#include "ckpt/hf/lora/low_rank.h"

#include <string.h>

#include "core/dtype.h"
#include "core/memory.h"
#include "core/numbers.h"

#define BLOCK_NUMEL CZ_MAX_LORA_COLUMNS
#define FACTOR_NUMEL CZ_MIB

/* The sums of TILE_ROWS rows and PANEL columns stay in registers. */
#define TILE_ROWS 4
#define PANEL 16

#if defined(__x86_64__) && !defined(__SANITIZE_ADDRESS__)
#define FOR_EACH_ISA __attribute__((target_clones("avx512f", "avx2", "default")))
#else
#define FOR_EACH_ISA
#endif

/* Some of a factor's inputs or outputs, as [count / PANEL, rank, PANEL], padded with zeros. */
typedef struct slice {
    float *values;
    const cz_entry *factor;
    size_t expert;
    size_t first;
    size_t count;
} slice;

typedef struct merger {
    cz_table *weights;
    cz_table *factors;
    cz_table *table;
    /* Sorted by target. An entry's key is one more than the index of its first update, or 0. */
    cz_low_rank_update *updates;
    size_t n_updates;

    /* Whole rows of one target, with its updates summed. */
    float *block;
    size_t expert; /* The one that those rows belong to, or 0. */
    size_t block_key;
    size_t block_begin;
    size_t block_end;
    slice left;
    slice right;
    float *staging;
} merger;

/* The most of a factor's inputs or outputs that a slice holds. */
static size_t slice_limit(size_t rank)
{
    return FACTOR_NUMEL / rank / PANEL * PANEL;
}

static size_t n_matrices(const cz_low_rank_update *update)
{
    return cz_max(1, update->n_experts);
}

static size_t rank_of(const cz_low_rank_update *update)
{
    return update->a->shape.dims[0] / n_matrices(update);
}

/* Of b it reads the values of all experts, which lie among each other. */
static cz_status read_slice(merger *m, const cz_low_rank_update *update, const cz_entry *factor,
                            size_t first, size_t count, cz_error *err)
{
    const size_t all_ranks = update->a->shape.dims[0];
    if (factor == update->b)
        return cz_table_read(m->factors, factor, first * all_ranks, count * all_ranks, CZ_FP32,
                             m->staging, err);
    const size_t rank = rank_of(update);
    const size_t length = cz_shape_numel(&factor->shape) / all_ranks;
    const size_t begin = m->expert * rank * length + first;
    if (count == length)
        return cz_table_read(m->factors, factor, begin, count * rank, CZ_FP32, m->staging, err);
    for (size_t k = 0; k < rank; k++)
        CZ_TRY(cz_table_read(m->factors, factor, begin + k * length, count, CZ_FP32,
                             m->staging + k * count, err));
    return CZ_OK;
}

static cz_status load_slice(merger *m, const cz_low_rank_update *update, const cz_entry *factor,
                            size_t first, size_t count, slice *s, cz_error *err)
{
    if (s->factor == factor && s->expert == m->expert && s->first == first && s->count == count)
        return CZ_OK;
    CZ_TRY(read_slice(m, update, factor, first, count, err));
    const bool is_b = factor == update->b;
    const size_t rank = rank_of(update);
    const size_t item_stride = is_b ? update->a->shape.dims[0] : 1;
    const size_t rank_stride = is_b ? n_matrices(update) : count;
    const float *values = m->staging + (is_b ? m->expert : 0);
    float *packed = s->values;
    for (size_t panel = 0; panel < count; panel += PANEL) {
        for (size_t k = 0; k < rank; k++) {
            for (size_t i = panel; i < panel + PANEL; i++)
                *packed++ = i < count ? values[i * item_stride + k * rank_stride] : 0;
        }
    }
    *s = (slice){s->values, factor, m->expert, first, count};
    return CZ_OK;
}

/* Adds scale * left^T right to `out`, whose rows are `stride` apart. */
typedef struct matmul {
    const slice *left;
    const slice *right;
    size_t rank;
    float scale;
    float *out;
    size_t stride;
} matmul;

/* Each sum runs over the rank in order, so the bits do not depend on tiles, threads or the CPU. */
FOR_EACH_ISA static void add_rows(const matmul *p, size_t row)
{
    const size_t n_rows = cz_min(TILE_ROWS, p->left->count - row);
    const float *left = p->left->values + row / PANEL * PANEL * p->rank + row % PANEL;
    for (size_t column = 0; column < p->right->count; column += PANEL) {
        const float *right = p->right->values + column * p->rank;
        float sums[TILE_ROWS][PANEL] = {{0}};
        for (size_t k = 0; k < p->rank; k++) {
#pragma GCC unroll 8
            for (size_t i = 0; i < TILE_ROWS; i++) {
#pragma omp simd
                for (size_t j = 0; j < PANEL; j++)
                    sums[i][j] += left[k * PANEL + i] * right[k * PANEL + j];
            }
        }
        const size_t n_columns = cz_min(PANEL, p->right->count - column);
        for (size_t i = 0; i < n_rows; i++) {
            float *out = p->out + (row + i) * p->stride + column;
#pragma omp simd
            for (size_t j = 0; j < n_columns; j++)
                out[j] += sums[i][j] * p->scale;
        }
    }
}

static void add_matmul(const matmul *p)
{
    const bool is_large = p->left->count * p->right->count >= 64 * CZ_KIB;
#pragma omp parallel for schedule(dynamic, 4) if (is_large)
    for (size_t row = 0; row < p->left->count; row += TILE_ROWS)
        add_rows(p, row);
}

static cz_status add_bias(merger *m, const cz_low_rank_update *update, size_t first, size_t count,
                          cz_error *err)
{
    CZ_TRY(cz_table_read(m->factors, update->b, first, count, CZ_FP32, m->staging, err));
    for (size_t i = 0; i < count; i++)
        m->block[i] += m->staging[i] * update->scale;
    return CZ_OK;
}

static cz_status add_update(merger *m, const cz_low_rank_update *update, size_t row, size_t n_rows,
                            size_t n_columns, cz_error *err)
{
    if (!update->a)
        return add_bias(m, update, row, n_rows, err);
    const size_t rank = rank_of(update);
    const size_t limit = slice_limit(update->a->shape.dims[0]);
    const cz_entry *left = update->is_transposed ? update->a : update->b;
    const cz_entry *right = update->is_transposed ? update->b : update->a;
    CZ_TRY(load_slice(m, update, left, row, n_rows, &m->left, err));
    for (size_t column = 0; column < n_columns; column += limit) {
        const size_t count = cz_min(limit, n_columns - column);
        CZ_TRY(load_slice(m, update, right, column, count, &m->right, err));
        add_matmul(
            &(matmul){&m->left, &m->right, rank, update->scale, m->block + column, n_columns});
    }
    return CZ_OK;
}

/* Fills the block from the row that holds element `begin`. */
static cz_status fill_block(merger *m, const cz_entry *entry, size_t begin, cz_error *err)
{
    const cz_low_rank_update *first = &m->updates[entry->key - 1];
    const cz_low_rank_update *end = first;
    const size_t height = entry->shape.dims[first->n_experts > 0 ? 1 : 0];
    const size_t n_columns = cz_shape_numel(&entry->shape) / n_matrices(first) / height;
    const size_t row = begin / n_columns;
    size_t n_rows = cz_min(height - row % height, BLOCK_NUMEL / n_columns);
    for (; end < m->updates + m->n_updates && end->target == first->target; end++)
        n_rows = cz_min(n_rows, slice_limit(end->a ? end->a->shape.dims[0] : 1));

    m->block_key = 0;
    m->expert = row / height;
    memset(m->block, 0, n_rows * n_columns * sizeof *m->block);
    for (const cz_low_rank_update *update = first; update < end; update++)
        CZ_TRY(add_update(m, update, row % height, n_rows, n_columns, err));
    m->block_key = entry->key;
    m->block_begin = row * n_columns;
    m->block_end = (row + n_rows) * n_columns;
    return CZ_OK;
}

static cz_status read_merged(void *context, const cz_entry *entry, size_t begin, size_t numel,
                             void *dst, cz_error *err)
{
    merger *m = context;
    const cz_entry *weight = cz_table_find(m->weights, entry->name, entry->role);
    CZ_TRY(cz_table_read(m->weights, weight, begin, numel, entry->dtype, dst, err));
    for (size_t at = begin; entry->key && at < begin + numel; at = m->block_end) {
        if (m->block_key != entry->key || at < m->block_begin || at >= m->block_end)
            CZ_TRY(fill_block(m, entry, at, err));
        cz_add((float *)dst + (at - begin), CZ_FP32, m->block + (at - m->block_begin), CZ_FP32,
               cz_min(m->block_end, begin + numel) - at);
    }
    return CZ_OK;
}

/* Reading the factors in the midst of a walk of their own table would upset that walk. */
static bool is_put_off(const merger *m, const cz_entry *entry)
{
    return entry->key && m->updates[entry->key - 1].target_is_factors;
}

typedef struct merger_relay {
    const merger *m;
    const cz_visitor *visitor;
} merger_relay;

static cz_status relay_piece(void *state, const cz_entry *weight, size_t begin, size_t numel,
                             cz_error *err)
{
    const merger_relay *r = state;
    const cz_entry *entry = cz_table_entry(r->m->table, cz_table_index(r->m->weights, weight));
    return is_put_off(r->m, entry) ? CZ_OK
                                   : r->visitor->visit(r->visitor->state, entry, begin, numel, err);
}

static cz_status walk_merged(void *context, cz_role role, const cz_visitor *visitor, cz_error *err)
{
    const merger *m = context;
    merger_relay r = {m, visitor};
    CZ_TRY(cz_table_walk(m->weights, role, &(cz_visitor){relay_piece, &r}, err));
    for (size_t i = 0; i < cz_table_n_entries(m->table); i++) {
        const cz_entry *entry = cz_table_entry(m->table, i);
        if (entry->role == role && !entry->tied_to && is_put_off(m, entry))
            CZ_TRY(visitor->visit(visitor->state, entry, 0, cz_shape_numel(&entry->shape), err));
    }
    return CZ_OK;
}

static cz_status verify_merged(void *context, cz_audit *audit, cz_error *err)
{
    const merger *m = context;
    return cz_table_verify(m->weights, audit, err);
}

static void park_merged(void *context)
{
    const merger *m = context;
    cz_table_park(m->weights);
    cz_table_park(m->factors);
}

static void close_merger(void *context)
{
    merger *m = context;
    cz_table_close(m->weights);
    free(m->staging);
    free(m->right.values);
    free(m->left.values);
    free(m->block);
    free(m->updates);
    free(m);
}

static int compare_updates(const void *a, const void *b)
{
    const cz_low_rank_update *left = a;
    const cz_low_rank_update *right = b;
    if (left->target != right->target)
        return left->target < right->target ? -1 : 1;
    return strcmp(left->b->name, right->b->name);
}

static cz_status add_entries(merger *m, cz_error *err)
{
    size_t next = 0;
    for (size_t i = 0; i < cz_table_n_entries(m->weights); i++) {
        cz_entry entry = *cz_table_entry(m->weights, i);
        entry.key = entry.tied_to ? cz_table_find(m->table, entry.tied_to, entry.role)->key : 0;
        if (next < m->n_updates && m->updates[next].target == i)
            entry.key = next + 1;
        while (next < m->n_updates && m->updates[next].target == i)
            next++;
        if (entry.key) {
            entry.dtype = CZ_FP32;
            entry.origin = "merging";
        }
        CZ_TRY(cz_table_add(m->table, &entry, err));
    }
    return CZ_OK;
}

static cz_status set_up(merger *m, const cz_low_rank_update *updates, cz_error *err)
{
    CZ_TRY(CZ_NEW(m->updates, m->n_updates, err));
    for (size_t i = 0; i < m->n_updates; i++)
        m->updates[i] = updates[i];
    qsort(m->updates, m->n_updates, sizeof *m->updates, compare_updates);
    CZ_TRY(CZ_NEW(m->block, BLOCK_NUMEL, err));
    CZ_TRY(CZ_NEW(m->left.values, FACTOR_NUMEL, err));
    CZ_TRY(CZ_NEW(m->right.values, FACTOR_NUMEL, err));
    CZ_TRY(CZ_NEW(m->staging, FACTOR_NUMEL, err));
    cz_table_set_hooks(
        m->table,
        &(cz_table_hooks){.walk = walk_merged, .verify = verify_merged, .park = park_merged});
    return add_entries(m, err);
}

cz_status cz_low_rank_open(cz_table *weights, cz_table *factors, const cz_low_rank_update *updates,
                           size_t n_updates, cz_table **out, cz_error *err)
{
    *out = NULL;
    merger *m = NULL;
    if (CZ_NEW(m, 1, err) != CZ_OK) {
        cz_table_close(weights);
        return CZ_ERR_MEMORY;
    }
    *m = (merger){.weights = weights, .factors = factors, .n_updates = n_updates};
    const cz_source source = {sizeof source, cz_table_name(weights), m, read_merged, close_merger};
    cz_table *table = NULL;
    CZ_TRY(cz_table_create(&source, &table, err));
    m->table = table;
    const cz_status status = set_up(m, updates, err);
    if (status == CZ_OK)
        *out = table;
    else
        cz_table_close(table);
    return status;
}
