/* How rows are stored, and how they become batches. */
#include "train/data/builder.h"

#include <assert.h>
#include <math.h>
#include <string.h>

#include "core/memory.h"
#include "core/numbers.h"
#include "train/data/best_fit.h"
#include "train/data/mlm_masks.h"
#include "train/data/shuffle.h"
#include "train/data/spill_buffer.h"

#define DEFAULT_HELD_NBYTES (32 * CZ_MIB)

/* The streams of random numbers that an epoch draws from its seed. */
#define ORDER_STREAM 0x6f72646572
#define ROW_STREAM 0x726f77
#define MASK_STREAM 0x6d61736b

typedef struct row {
    size_t start; /* Of its tokens, which its labels and then its types follow. */
    double answer;
    uint32_t n_tokens;
    uint32_t n_first;
    uint32_t n_targets; /* Not used where masks are drawn for each epoch. */
    uint16_t has_labels;
    uint16_t has_types;
} row;

struct cz_dataset {
    cz_dataset_info info;
    size_t id_nbytes;    /* 2 if the vocabulary allows it, or else 4. */
    cz_spill_buffer ids; /* Each plus 1, so that CZ_NO_TARGET is 0. */
    cz_spill_buffer rows;
    /* Empty unless it is packed: the rows' indices block by block, and where each block's end. */
    cz_spill_buffer members;
    cz_spill_buffer block_ends;
    cz_mlm_masks masks;
    bool has_fixed_masks;
    size_t *label_numbers;
};

static const row *get_row(const cz_dataset *dataset, size_t index)
{
    return (const row *)dataset->rows.bytes + index;
}

static uint64_t stream_of(cz_epoch epoch, uint64_t stream)
{
    return cz_mix(cz_mix(epoch.seed, stream), epoch.index);
}

static bool draws_masks(const cz_dataset *dataset, const row *r)
{
    return cz_task_predicts_masked_tokens(dataset->info.task) && !r->has_labels;
}

static uint64_t mask_seed(const cz_dataset *dataset, cz_epoch epoch, size_t index)
{
    return cz_mix(stream_of(dataset->has_fixed_masks ? (cz_epoch){0} : epoch, MASK_STREAM), index);
}

/* Building */

cz_status cz_dataset_create(cz_train_task task, const cz_dataset_options *options, cz_dataset **out,
                            cz_error *err)
{
    assert(options->vocab_size <= INT32_MAX);
    CZ_TRY(CZ_NEW(*out, 1, err));
    const cz_spill_buffer empty = {
        .dir = options->spill_dir,
        .max_held_nbytes = options->spill_nbytes > 0 ? options->spill_nbytes : DEFAULT_HELD_NBYTES,
    };
    **out = (cz_dataset){
        .info = {.task = task,
                 .has_answers = true,
                 .fingerprint = (uint64_t)task,
                 .stop_id = CZ_NO_TOKEN},
        .id_nbytes = cz_max(options->vocab_size, options->n_types) <= UINT16_MAX ? 2 : 4,
        .ids = empty,
        .rows = empty,
        .members = empty,
        .block_ends = empty,
        .has_fixed_masks = options->use != CZ_DATA_TO_TRAIN,
    };
    return CZ_OK;
}

void cz_dataset_free(cz_dataset *dataset)
{
    if (!dataset)
        return;
    free(dataset->label_numbers);
    free(dataset->masks.is_special);
    cz_spill_buffer_clear(&dataset->block_ends);
    cz_spill_buffer_clear(&dataset->members);
    cz_spill_buffer_clear(&dataset->rows);
    cz_spill_buffer_clear(&dataset->ids);
    cz_names_clear(&dataset->info.labels);
    free(dataset);
}

static void add_to_fingerprint(cz_dataset *dataset, uint64_t value)
{
    dataset->info.fingerprint = cz_mix(dataset->info.fingerprint, value);
}

cz_status cz_dataset_use_masks(cz_dataset *dataset, const cz_tokenizer *tokenizer,
                               const cz_dataset_options *options, cz_error *err)
{
    if (dataset->masks.is_special)
        return CZ_OK;
    CZ_TRY(cz_mlm_masks_init(&dataset->masks, tokenizer, options, err));
    add_to_fingerprint(dataset, dataset->masks.fingerprint);
    return CZ_OK;
}

static cz_status append_ids(cz_dataset *dataset, const int32_t *ids, size_t count, cz_error *err)
{
    if (!ids)
        return CZ_OK;
    void *room;
    CZ_TRY(cz_spill_buffer_extend(&dataset->ids, count * dataset->id_nbytes, &room, err));
    for (size_t i = 0; i < count; i++) {
        if (dataset->id_nbytes == sizeof(uint16_t))
            ((uint16_t *)room)[i] = (uint16_t)(ids[i] + 1);
        else
            ((int32_t *)room)[i] = ids[i] + 1;
    }
    return CZ_OK;
}

/* Adds the tokens and their targets, under the masks of epoch 0, to the fingerprint. Returns the
 * number of targets. */
static size_t hash_tokens(cz_dataset *dataset, const row *r, const cz_example *example)
{
    const int32_t *labels = example->labels ? example->labels : example->tokens;
    const size_t shift = cz_task_predicts_next_tokens(dataset->info.task);
    const uint64_t seed = mask_seed(dataset, (cz_epoch){0}, dataset->info.n_rows);
    size_t n_targets = 0;
    add_to_fingerprint(dataset, r->n_tokens);
    for (size_t i = 0; i < r->n_tokens; i++) {
        int32_t token = example->tokens[i];
        int32_t target = i + shift < r->n_tokens ? labels[i + shift] : CZ_NO_TARGET;
        if (draws_masks(dataset, r) && !cz_mlm_masks_apply(&dataset->masks, seed, i, &token))
            target = CZ_NO_TARGET;
        n_targets += target != CZ_NO_TARGET;
        add_to_fingerprint(dataset, (uint64_t)example->tokens[i] << 32 | (uint32_t)target);
        if (example->types && example->types[i] != 0)
            add_to_fingerprint(dataset, (uint64_t)example->types[i]);
    }
    return n_targets;
}

cz_status cz_dataset_add_row(cz_dataset *dataset, const cz_example *example, cz_error *err)
{
    cz_dataset_info *info = &dataset->info;
    const size_t n_tokens = example->n_tokens;
    assert(n_tokens > 0 && n_tokens <= UINT32_MAX);
    row r = {
        .start = dataset->ids.nbytes / dataset->id_nbytes,
        .answer = example->answer,
        .n_tokens = (uint32_t)n_tokens,
        .n_first =
            (uint32_t)(cz_task_rows_an_example(info->task) == 2 ? example->n_first : n_tokens),
        .has_labels = example->labels != NULL,
        .has_types = example->types != NULL,
    };
    CZ_TRY(append_ids(dataset, example->tokens, n_tokens, err));
    CZ_TRY(append_ids(dataset, example->labels, n_tokens, err));
    CZ_TRY(append_ids(dataset, example->types, n_tokens, err));
    r.n_targets = (uint32_t)hash_tokens(dataset, &r, example);
    if (!cz_task_predicts_tokens(info->task)) {
        uint64_t answer_bits;
        memcpy(&answer_bits, &r.answer, sizeof answer_bits);
        add_to_fingerprint(dataset, r.n_first);
        add_to_fingerprint(dataset, answer_bits);
        r.n_targets = 1;
        info->has_answers &= !isnan(r.answer);
    }

    void *room;
    CZ_TRY(cz_spill_buffer_extend(&dataset->rows, sizeof r, &room, err));
    memcpy(room, &r, sizeof r);
    info->n_rows++;
    info->n_tokens += n_tokens;
    info->n_targets += r.n_targets;
    info->max_row_tokens = cz_max(info->max_row_tokens, cz_max(r.n_first, n_tokens - r.n_first));
    return CZ_OK;
}

void cz_dataset_set_stop(cz_dataset *dataset, int32_t id)
{
    dataset->info.stop_id = id;
}

void cz_dataset_set_labels(cz_dataset *dataset, cz_names names, size_t *numbers, size_t n_indices)
{
    dataset->info.labels = names;
    dataset->label_numbers = numbers;
    add_to_fingerprint(dataset, names.count);
    for (size_t i = 0; i < n_indices; i++)
        add_to_fingerprint(dataset, numbers[i]);
}

cz_status cz_dataset_seal(cz_dataset *dataset, const cz_log *log, const char *path, cz_error *err)
{
    CZ_TRY(cz_spill_buffer_seal(&dataset->ids, err));
    CZ_TRY(cz_spill_buffer_seal(&dataset->rows, err));
    const size_t spilled_nbytes = (dataset->ids.file ? dataset->ids.nbytes : 0) +
                                  (dataset->rows.file ? dataset->rows.nbytes : 0);
    if (spilled_nbytes > 0)
        cz_log_message(log, CZ_LOG_INFO, "%s: its rows take %s of disk in %s until the run ends",
                       path, cz_bytes_text((double)spilled_nbytes).text,
                       cz_spill_buffer_folder(&dataset->ids));
    return CZ_OK;
}

/* Packing */

static cz_status append_index(cz_spill_buffer *buffer, size_t index, cz_error *err)
{
    void *room;
    CZ_TRY(cz_spill_buffer_extend(buffer, sizeof index, &room, err));
    memcpy(room, &index, sizeof index);
    return CZ_OK;
}

static cz_status pack_rows(cz_dataset *dataset, size_t first, size_t count, size_t block_tokens,
                           cz_error *err)
{
    size_t lengths[CZ_FITTED_ROWS];
    cz_fitting fitting;
    for (size_t i = 0; i < count; i++)
        lengths[i] = get_row(dataset, first + i)->n_tokens;
    cz_fit_rows(lengths, count, block_tokens, &fitting);
    for (size_t block = 0, i = 0; block < fitting.n_blocks; block++) {
        size_t n_tokens = 0;
        for (; i < fitting.ends[block]; i++) {
            CZ_TRY(append_index(&dataset->members, first + fitting.rows[i], err));
            add_to_fingerprint(dataset, fitting.rows[i]);
            n_tokens += lengths[fitting.rows[i]];
        }
        CZ_TRY(append_index(&dataset->block_ends, first + i, err));
        add_to_fingerprint(dataset, first + i);
        dataset->info.max_row_tokens = cz_max(dataset->info.max_row_tokens, n_tokens);
    }
    return CZ_OK;
}

cz_status cz_dataset_pack(cz_dataset *dataset, size_t block_tokens, cz_error *err)
{
    assert(cz_task_predicts_tokens(dataset->info.task));
    const size_t n_rows = dataset->info.n_rows;
    for (size_t first = 0; first < n_rows; first += CZ_FITTED_ROWS)
        CZ_TRY(
            pack_rows(dataset, first, cz_min(CZ_FITTED_ROWS, n_rows - first), block_tokens, err));
    dataset->info.has_blocks = true;
    dataset->info.n_rows = dataset->block_ends.nbytes / sizeof(size_t);
    CZ_TRY(cz_spill_buffer_seal(&dataset->members, err));
    return cz_spill_buffer_seal(&dataset->block_ends, err);
}

/* Reading */

const cz_dataset_info *cz_dataset_describe(const cz_dataset *dataset)
{
    return &dataset->info;
}

static int32_t get_id(const cz_dataset *dataset, size_t index)
{
    if (dataset->id_nbytes == sizeof(uint16_t))
        return ((const uint16_t *)dataset->ids.bytes)[index] - 1;
    return ((const int32_t *)dataset->ids.bytes)[index] - 1;
}

typedef struct member_range {
    size_t begin;
    size_t end;
} member_range;

/* What is at a position of the epoch's order: one row, or a block's. */
static member_range members_at(const cz_dataset *dataset, cz_epoch epoch, size_t position)
{
    const size_t *ends = dataset->block_ends.bytes;
    if (epoch.shuffle)
        position = cz_permute(stream_of(epoch, ORDER_STREAM), dataset->info.n_rows, position);
    if (!ends)
        return (member_range){position, position + 1};
    return (member_range){position > 0 ? ends[position - 1] : 0, ends[position]};
}

static size_t index_of_member(const cz_dataset *dataset, size_t member)
{
    const size_t *indices = dataset->members.bytes;
    return indices ? indices[member] : member;
}

/* Gives the token at a position of the row, masked if need be, and returns its target. */
static int32_t read_token(const cz_dataset *dataset, const row *r, uint64_t seed, size_t position,
                          int32_t *token)
{
    const int32_t stored = get_id(dataset, r->start + position);
    *token = stored;
    if (draws_masks(dataset, r))
        return cz_mlm_masks_apply(&dataset->masks, seed, position, token) ? stored : CZ_NO_TARGET;
    position += cz_task_predicts_next_tokens(dataset->info.task);
    if (position == r->n_tokens || !cz_task_predicts_tokens(dataset->info.task))
        return CZ_NO_TARGET;
    return get_id(dataset, r->start + (r->has_labels ? r->n_tokens : 0) + position);
}

static size_t count_targets(const cz_dataset *dataset, cz_epoch epoch, size_t index)
{
    const row *r = get_row(dataset, index);
    if (!draws_masks(dataset, r))
        return r->n_targets;
    const uint64_t seed = mask_seed(dataset, epoch, index);
    size_t n_targets = 0;
    for (size_t i = 0; i < r->n_tokens; i++) {
        int32_t token;
        n_targets += read_token(dataset, r, seed, i, &token) != CZ_NO_TARGET;
    }
    return n_targets;
}

cz_row_totals cz_dataset_count(const cz_dataset *dataset, cz_row_range range)
{
    cz_row_totals totals = {0};
    const size_t end = cz_min(range.end, dataset->info.n_rows);
    for (size_t position = range.begin; position < end; position++) {
        const member_range members = members_at(dataset, range.epoch, position);
        totals.n_rows++;
        for (size_t i = members.begin; i < members.end; i++) {
            const size_t index = index_of_member(dataset, i);
            totals.n_tokens += get_row(dataset, index)->n_tokens;
            totals.n_targets += count_targets(dataset, range.epoch, index);
        }
    }
    return totals;
}

cz_status cz_batch_init(cz_batch *batch, size_t max_rows, size_t max_row_tokens, cz_error *err)
{
    *batch = (cz_batch){0};
    size_t max_tokens;
    if (__builtin_mul_overflow(max_rows, max_row_tokens, &max_tokens))
        max_tokens = SIZE_MAX;
    CZ_TRY(CZ_NEW(batch->tokens, max_tokens, err));
    CZ_TRY(CZ_NEW(batch->targets, max_tokens, err));
    CZ_TRY(CZ_NEW(batch->types, max_tokens, err));
    CZ_TRY(CZ_NEW(batch->answers, max_rows, err));
    /* A block may hold as many rows as tokens. */
    CZ_TRY(CZ_NEW(batch->row_seeds, max_tokens, err));
    return CZ_NEW(batch->row_starts, max_tokens + 1, err);
}

void cz_batch_clear(cz_batch *batch)
{
    free(batch->row_starts);
    free(batch->row_seeds);
    free(batch->answers);
    free(batch->types);
    free(batch->targets);
    free(batch->tokens);
    *batch = (cz_batch){0};
}

static void end_batch_row(cz_batch *batch, size_t n_tokens, uint64_t seed)
{
    batch->n_tokens += n_tokens;
    batch->row_seeds[batch->n_rows++] = seed;
    batch->row_starts[batch->n_rows] = batch->n_tokens;
}

static void append_row(const cz_dataset *dataset, cz_epoch epoch, size_t index, cz_batch *batch)
{
    const row *r = get_row(dataset, index);
    const uint64_t masks = mask_seed(dataset, epoch, index);
    const size_t types_start = r->start + (size_t)r->n_tokens * (r->has_labels ? 2 : 1);
    for (size_t i = 0, at = batch->n_tokens; i < r->n_tokens; i++, at++) {
        batch->targets[at] = read_token(dataset, r, masks, i, &batch->tokens[at]);
        batch->types[at] = r->has_types ? get_id(dataset, types_start + i) : 0;
        batch->n_targets += batch->targets[at] != CZ_NO_TARGET;
    }
    if (dataset->label_numbers && !isnan(r->answer))
        batch->answers[batch->n_targets++] = (double)dataset->label_numbers[(size_t)r->answer];
    else if (!cz_task_predicts_tokens(dataset->info.task))
        batch->answers[batch->n_targets++] = r->answer;

    const uint64_t seed = cz_mix(stream_of(epoch, ROW_STREAM), index);
    end_batch_row(batch, r->n_first, seed);
    if (r->n_first < r->n_tokens)
        end_batch_row(batch, r->n_tokens - r->n_first, cz_mix(seed, ROW_STREAM));
}

void cz_dataset_fill(const cz_dataset *dataset, cz_row_range range, cz_batch *batch)
{
    batch->n_rows = batch->n_tokens = batch->n_targets = 0;
    batch->row_starts[0] = 0;
    const size_t end = cz_min(range.end, dataset->info.n_rows);
    for (size_t position = range.begin; position < end; position++) {
        const member_range members = members_at(dataset, range.epoch, position);
        for (size_t i = members.begin; i < members.end; i++)
            append_row(dataset, range.epoch, index_of_member(dataset, i), batch);
    }
}
