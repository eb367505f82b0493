#include <string.h>

#include "train/ops/cpu/entries.h"

#define TASK_ENTRIES ((size_t)256)
#define NO_TOKEN (-1)

typedef struct lookup {
    const cz_cpu *cpu;
    const cz_tokens *tokens;
    const cz_embedding_op *op;
} lookup;

/* The gradient of one table. The tokens that use an entry are chained, so that one task sums them,
 * in order, and rounds once. */
typedef struct table_sum {
    lookup lookup;
    const float *grad_out;
    cz_gradient gradient;
    size_t n_entries;
    cz_padding padding;
    int32_t *first_user; /* [n_entries] */
    int32_t *next_user;  /* [n_tokens] */
} table_sum;

cz_cpu_room cz_cpu_embedding_room(const cz_op_sizes *sizes)
{
    const size_t n_links = cz_max(sizes->vocab_size, sizes->n_positions) + sizes->n_tokens;
    return (cz_cpu_room){2 * sizes->width, n_links * sizeof(int32_t)};
}

static const void *entry_of(const lookup *task, const void *table, int32_t entry)
{
    return cz_element(table, task->cpu->weight_dtype, (size_t)entry * task->op->width);
}

static cz_status look_up(const void *job, size_t index, cz_cpu_thread *worker, cz_error *err)
{
    (void)worker, (void)err;
    const lookup *task = job;
    const cz_cpu *cpu = task->cpu;
    const cz_tokens *tokens = task->tokens;
    const cz_embedding_op *op = task->op;
    const cz_dtype dtype = cpu->weight_dtype;
    const cz_part part = cz_part_of(tokens->n_tokens, CZ_TASK_TOKENS, index);

    for (size_t t = part.begin; t < part.end; t++) {
        float *out = op->out + t * op->width;
        cpu->vector->load(out, entry_of(task, op->token_table, tokens->ids[t]), dtype, op->width);
        if (op->n_types > 0)
            cpu->vector->add(out, entry_of(task, op->type_table, tokens->types[t]), dtype,
                             op->width);
        if (op->n_positions > 0)
            cpu->vector->add(out, entry_of(task, op->position_table, tokens->positions[t]), dtype,
                             op->width);
        cz_cpu_drop(cpu, op->dropout, tokens->seeds[t], 0, out, 0, op->width);
    }
    return CZ_OK;
}

cz_status cz_cpu_embedding(void *context, const cz_tokens *tokens, const cz_embedding_op *op,
                           cz_error *err)
{
    const lookup job = {context, tokens, op};
    return cz_cpu_run(context, look_up, &job, cz_divide_up(tokens->n_tokens, CZ_TASK_TOKENS), err);
}

static cz_status sum_entries(const void *job, size_t index, cz_cpu_thread *worker, cz_error *err)
{
    (void)err;
    const table_sum *table = job;
    const cz_cpu *cpu = table->lookup.cpu;
    const uint64_t *seeds = table->lookup.tokens->seeds;
    const size_t width = table->lookup.op->width;
    const cz_part part = cz_part_of(table->n_entries, TASK_ENTRIES, index);
    float *sums = worker->scratch;
    float *terms = sums + width;

    for (size_t entry = part.begin; entry < part.end; entry++) {
        if (table->first_user[entry] == NO_TOKEN && table->gradient.add)
            continue;
        memset(sums, 0, width * sizeof *sums);
        for (int32_t t = table->first_user[entry]; t != NO_TOKEN; t = table->next_user[t]) {
            memcpy(terms, table->grad_out + (size_t)t * width, width * sizeof *terms);
            cz_cpu_drop(cpu, table->lookup.op->dropout, seeds[t], 0, terms, 0, width);
            cpu->vector->add(sums, terms, CZ_FP32, width);
        }
        cz_cpu_give_gradient(cpu, table->gradient, entry * width, sums, width);
    }
    return CZ_OK;
}

/* `entries` says which of the table's entries each token uses. */
static cz_status sum_table(cz_cpu *cpu, table_sum *table, const int32_t *entries, cz_error *err)
{
    if (!table->gradient.data || table->n_entries == 0)
        return CZ_OK;
    table->first_user = cpu->shared;
    table->next_user = table->first_user + table->n_entries;
    for (size_t entry = 0; entry < table->n_entries; entry++)
        table->first_user[entry] = NO_TOKEN;
    for (size_t t = table->lookup.tokens->n_tokens; t-- > 0;) {
        if (table->padding.exists && entries[t] == table->padding.index)
            continue;
        table->next_user[t] = table->first_user[entries[t]];
        table->first_user[entries[t]] = (int32_t)t;
    }
    return cz_cpu_run(cpu, sum_entries, table, cz_divide_up(table->n_entries, TASK_ENTRIES), err);
}

/* Types are too few to share out among threads, so a task is some columns of one. */
static cz_status sum_type(const void *job, size_t index, cz_cpu_thread *worker, cz_error *err)
{
    (void)worker, (void)err;
    const table_sum *table = job;
    const cz_cpu *cpu = table->lookup.cpu;
    const cz_tokens *tokens = table->lookup.tokens;
    const cz_embedding_op *op = table->lookup.op;
    const size_t type = index % op->n_types;
    const cz_part columns = cz_part_of(op->width, CZ_TASK_COLUMNS, index / op->n_types);
    const size_t n = columns.end - columns.begin;
    float sums[CZ_TASK_COLUMNS] = {0};
    float terms[CZ_TASK_COLUMNS];

    for (size_t t = 0; t < tokens->n_tokens; t++) {
        if ((size_t)tokens->types[t] != type)
            continue;
        memcpy(terms, table->grad_out + t * op->width + columns.begin, n * sizeof *terms);
        cz_cpu_drop(cpu, op->dropout, tokens->seeds[t], 0, terms, columns.begin, n);
        cpu->vector->add(sums, terms, CZ_FP32, n);
    }
    cz_cpu_give_gradient(cpu, table->gradient, type * op->width + columns.begin, sums, n);
    return CZ_OK;
}

cz_status cz_cpu_embedding_backward(void *context, const cz_tokens *tokens,
                                    const cz_embedding_op *op, const cz_embedding_grads *grads,
                                    cz_error *err)
{
    table_sum table = {.lookup = {context, tokens, op}, .grad_out = grads->out};
    table.gradient = grads->token_table;
    table.n_entries = op->vocab_size;
    table.padding = op->token_padding;
    CZ_TRY(sum_table(context, &table, tokens->ids, err));

    table.gradient = grads->position_table;
    table.n_entries = op->n_positions;
    table.padding = op->position_padding;
    CZ_TRY(sum_table(context, &table, tokens->positions, err));

    table.gradient = grads->type_table;
    if (!table.gradient.data)
        return CZ_OK;
    const size_t n_tasks = op->n_types * cz_divide_up(op->width, CZ_TASK_COLUMNS);
    return cz_cpu_run(context, sum_type, &table, n_tasks, err);
}
