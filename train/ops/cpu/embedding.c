#include <string.h>

#include "train/ops/cpu/entries.h"

#define ITEM_ENTRIES ((size_t)256)
#define NO_TOKEN (-1)

typedef struct lookup {
    const cz_cpu *cpu;
    const cz_tokens *tokens;
    const cz_embedding_op *op;
} lookup;

/* The gradient of one embedding. The tokens that use an entry are chained, so that one work item
 * sums them, in order, and rounds once. */
typedef struct embedding_sum {
    lookup lookup;
    const float *grad_out;
    cz_gradient gradient;
    size_t n_entries;
    cz_padding padding;
    float scale;
    int32_t *first_user; /* [n_entries] */
    int32_t *next_user;  /* [n_tokens] */
} embedding_sum;

cz_cpu_room cz_cpu_embedding_room(const cz_op_sizes *sizes)
{
    const size_t n_links = cz_max(sizes->vocab_size, sizes->n_positions) + sizes->n_tokens;
    return (cz_cpu_room){2 * sizes->width, n_links * sizeof(int32_t)};
}

static const void *entry_of(const lookup *l, const void *embedding, int32_t entry)
{
    return cz_element(embedding, l->cpu->weight_dtype, (size_t)entry * l->op->width);
}

static cz_status look_up(const void *job, size_t index, cz_cpu_thread *worker, cz_error *err)
{
    (void)worker, (void)err;
    const lookup *l = job;
    const cz_cpu *cpu = l->cpu;
    const cz_tokens *tokens = l->tokens;
    const cz_embedding_op *op = l->op;
    const cz_dtype dtype = cpu->weight_dtype;
    const cz_slice slice = cz_slice_of(tokens->n_tokens, CZ_ITEM_TOKENS, index);

    for (size_t t = slice.begin; t < slice.end; t++) {
        float *out = op->out + t * op->width;
        cpu->vector->load(out, entry_of(l, op->token_embeddings, tokens->ids[t]), dtype, op->width);
        cpu->vector->scale(out, op->token_scale, op->width);
        if (op->n_types > 0)
            cpu->vector->add(out, entry_of(l, op->type_embeddings, tokens->types[t]), dtype,
                             op->width);
        if (op->n_positions > 0)
            cpu->vector->add(out, entry_of(l, op->position_embeddings, tokens->positions[t]), dtype,
                             op->width);
        cz_cpu_drop(cpu, op->dropout, tokens->seeds[t], 0, out, 0, op->width);
    }
    return CZ_OK;
}

cz_status cz_cpu_embedding(void *context, const cz_tokens *tokens, const cz_embedding_op *op,
                           cz_error *err)
{
    const lookup job = {context, tokens, op};
    return cz_cpu_run(context, look_up, &job, cz_divide_up(tokens->n_tokens, CZ_ITEM_TOKENS), err);
}

static cz_status sum_entries(const void *job, size_t index, cz_cpu_thread *worker, cz_error *err)
{
    (void)err;
    const embedding_sum *embedding = job;
    const cz_cpu *cpu = embedding->lookup.cpu;
    const uint64_t *seeds = embedding->lookup.tokens->seeds;
    const size_t width = embedding->lookup.op->width;
    const cz_slice slice = cz_slice_of(embedding->n_entries, ITEM_ENTRIES, index);
    float *sums = worker->scratch;
    float *terms = sums + width;

    for (size_t entry = slice.begin; entry < slice.end; entry++) {
        if (embedding->first_user[entry] == NO_TOKEN && embedding->gradient.add)
            continue;
        memset(sums, 0, width * sizeof *sums);
        for (int32_t t = embedding->first_user[entry]; t != NO_TOKEN; t = embedding->next_user[t]) {
            memcpy(terms, embedding->grad_out + (size_t)t * width, width * sizeof *terms);
            cz_cpu_drop(cpu, embedding->lookup.op->dropout, seeds[t], 0, terms, 0, width);
            cpu->vector->add(sums, terms, CZ_FP32, width);
        }
        cpu->vector->scale(sums, embedding->scale, width);
        cz_cpu_give_gradient(cpu, embedding->gradient, entry * width, sums, width);
    }
    return CZ_OK;
}

/* `entries` says which of the embedding's entries each token uses. */
static cz_status sum_embedding(cz_cpu *cpu, embedding_sum *embedding, const int32_t *entries,
                               cz_error *err)
{
    if (!embedding->gradient.data || embedding->n_entries == 0)
        return CZ_OK;
    embedding->first_user = cpu->shared;
    embedding->next_user = embedding->first_user + embedding->n_entries;
    for (size_t entry = 0; entry < embedding->n_entries; entry++)
        embedding->first_user[entry] = NO_TOKEN;
    for (size_t t = embedding->lookup.tokens->n_tokens; t-- > 0;) {
        if (embedding->padding.exists && entries[t] == embedding->padding.index)
            continue;
        embedding->next_user[t] = embedding->first_user[entries[t]];
        embedding->first_user[entries[t]] = (int32_t)t;
    }
    return cz_cpu_run(cpu, sum_entries, embedding, cz_divide_up(embedding->n_entries, ITEM_ENTRIES),
                      err);
}

/* Types are too few to occupy all threads, so a work item is some columns of one type. */
static cz_status sum_type(const void *job, size_t index, cz_cpu_thread *worker, cz_error *err)
{
    (void)worker, (void)err;
    const embedding_sum *embedding = job;
    const cz_cpu *cpu = embedding->lookup.cpu;
    const cz_tokens *tokens = embedding->lookup.tokens;
    const cz_embedding_op *op = embedding->lookup.op;
    const size_t type = index % op->n_types;
    const cz_slice columns = cz_slice_of(op->width, CZ_ITEM_COLUMNS, index / op->n_types);
    const size_t n = columns.end - columns.begin;
    float sums[CZ_ITEM_COLUMNS] = {0};
    float terms[CZ_ITEM_COLUMNS];

    for (size_t t = 0; t < tokens->n_tokens; t++) {
        if ((size_t)tokens->types[t] != type)
            continue;
        memcpy(terms, embedding->grad_out + t * op->width + columns.begin, n * sizeof *terms);
        cz_cpu_drop(cpu, op->dropout, tokens->seeds[t], 0, terms, columns.begin, n);
        cpu->vector->add(sums, terms, CZ_FP32, n);
    }
    cz_cpu_give_gradient(cpu, embedding->gradient, type * op->width + columns.begin, sums, n);
    return CZ_OK;
}

cz_status cz_cpu_embedding_backward(void *context, const cz_tokens *tokens,
                                    const cz_embedding_op *op, const cz_embedding_grads *grads,
                                    cz_error *err)
{
    embedding_sum embedding = {.lookup = {context, tokens, op}, .grad_out = grads->out};
    embedding.gradient = grads->token_embeddings;
    embedding.n_entries = op->vocab_size;
    embedding.padding = op->token_padding;
    embedding.scale = op->token_scale;
    CZ_TRY(sum_embedding(context, &embedding, tokens->ids, err));

    embedding.gradient = grads->position_embeddings;
    embedding.n_entries = op->n_positions;
    embedding.padding = op->position_padding;
    embedding.scale = 1;
    CZ_TRY(sum_embedding(context, &embedding, tokens->positions, err));

    embedding.gradient = grads->type_embeddings;
    if (!embedding.gradient.data)
        return CZ_OK;
    const size_t n_items = op->n_types * cz_divide_up(op->width, CZ_ITEM_COLUMNS);
    return cz_cpu_run(context, sum_type, &embedding, n_items, err);
}
