#include "train/model/activations.h"

#include <assert.h>
#include <inttypes.h>
#include <math.h>

#include "core/memory.h"
#include "core/numbers.h"
#include "core/text.h"

/* Token indices then fit 32 bits, and no size in bytes overflows. */
#define MAX_BATCH_TOKENS ((size_t)1 << 24)

/* What the device gets with a batch, end to end in one piece of memory. */
typedef struct batch_arrays {
    uint64_t *seeds;
    uint64_t *row_seeds; /* Those of the rows' first tokens. */
    double *answers;
    double *loss; /* Like the cosines, this is for the device to fill. */
    int32_t *ids;
    int32_t *positions;
    int32_t *types;
    int32_t *predictors;
    int32_t *targets;
    int32_t *row_starts;
    float *cosines;
    float *frequencies;
} batch_arrays;

static size_t arrays_nbytes(const cz_model_config *config, size_t n_rows, size_t n_tokens)
{
    return (n_tokens + n_rows) * sizeof(uint64_t) + (n_rows + 1) * sizeof(double) +
           (5 * n_tokens + n_rows + 1) * sizeof(int32_t) +
           (n_rows + CZ_MAX_ROTARIES * config->head_width) * sizeof(float);
}

/* Packing may divide the tokens into any number of rows, which must find room too. */
static size_t arrays_room_nbytes(const cz_model_config *config, size_t n_rows, size_t n_tokens)
{
    const size_t max_rows = cz_task_predicts_tokens(config->task) ? n_tokens : n_rows;
    return arrays_nbytes(config, max_rows, n_tokens);
}

static batch_arrays arrays_at(void *memory, const cz_batch *batch)
{
    batch_arrays arrays = {.seeds = memory};
    arrays.row_seeds = arrays.seeds + batch->n_tokens;
    arrays.answers = (void *)(arrays.row_seeds + batch->n_rows);
    arrays.loss = arrays.answers + batch->n_rows;
    arrays.ids = (void *)(arrays.loss + 1);
    arrays.positions = arrays.ids + batch->n_tokens;
    arrays.types = arrays.positions + batch->n_tokens;
    arrays.predictors = arrays.types + batch->n_tokens;
    arrays.targets = arrays.predictors + batch->n_tokens;
    arrays.row_starts = arrays.targets + batch->n_tokens;
    arrays.cosines = (void *)(arrays.row_starts + batch->n_rows + 1);
    arrays.frequencies = arrays.cosines + batch->n_rows;
    return arrays;
}

static size_t widest_adapted_input(const cz_model *model)
{
    size_t widest = 0;
    for (size_t unit = 0; unit <= cz_head_unit(model->config); unit++) {
        const cz_unit_graph *graph = &model->tensors->graphs[unit];
        for (size_t i = 0; i < graph->n_nodes; i++) {
            if (graph->nodes[i].low != CZ_GRAPH_NONE)
                widest = cz_max(widest, graph->values[graph->nodes[i].in].width);
        }
    }
    return widest;
}

static cz_op_sizes op_sizes(const cz_model *model, cz_model_mode mode, size_t n_tokens,
                            size_t row_length)
{
    const cz_model_config *config = model->config;
    const cz_graph_node *last = cz_last_node(&model->tensors->graphs[cz_head_unit(config)]);
    const bool is_rotary = config->rotaries[0].n_pairs > 0;
    const bool predicts = model->n_later_units == 0 && last->kind == CZ_NODE_LM_HEAD;
    return (cz_op_sizes){
        .n_tokens = n_tokens,
        .row_length = row_length,
        .width = config->width,
        .n_heads = config->n_heads,
        .n_kv_heads = config->n_kv_heads,
        .head_width = config->head_width,
        .vocab_size = cz_model_holds(model, cz_head_unit(config) + 1) ? config->vocab_size : 1,
        .n_positions = is_rotary ? 0 : config->first_position + config->n_positions,
        .adapter_rank = config->lora.rank,
        .adapter_in_width = widest_adapted_input(model),
        .n_targets = predicts ? n_tokens : 0,
        .max_chunk = model->max_head_chunk,
        .rounds_head = mode == CZ_MODEL_TRAIN && model->ops->weight_dtype != CZ_FP32 &&
                       cz_trains(model, last, CZ_PARAM_ROLE_WEIGHT),
    };
}

static bool is_too_large(size_t n_rows, size_t row_length)
{
    return row_length > 0 && n_rows > MAX_BATCH_TOKENS / row_length;
}

cz_model_memory cz_model_memory_for(const cz_model *model, cz_model_mode mode, size_t n_rows,
                                    size_t row_length)
{
    if (is_too_large(n_rows, row_length))
        return (cz_model_memory){SIZE_MAX / 4, SIZE_MAX / 4, 0};
    const cz_op_sizes sizes = op_sizes(model, mode, n_rows * row_length, row_length);
    cz_activation_layout layout = {0};
    const size_t staged_nbytes = arrays_room_nbytes(model->config, n_rows, sizes.n_tokens);
    cz_lay_out(model, mode, n_rows, sizes.n_tokens, staged_nbytes, &layout);
    return (cz_model_memory){layout.nbytes,
                             model->ops->workspace_nbytes(model->ops->context, &sizes),
                             cz_staging_nbytes(staged_nbytes, model->n_queued_batches)};
}

static cz_status refuse_batch(size_t n_rows, size_t row_length, cz_error *err)
{
    return cz_fail(err, CZ_ERR_CONFIG,
                   "a batch of %zu rows of up to %zu tokens is past the limit of %s tokens; "
                   "use a smaller batch and accumulate gradients",
                   n_rows, row_length, cz_count_text(MAX_BATCH_TOKENS).text);
}

cz_status cz_model_check_batch_size(size_t n_rows, size_t row_length, cz_error *err)
{
    return is_too_large(n_rows, row_length) ? refuse_batch(n_rows, row_length, err) : CZ_OK;
}

static size_t count_outputs(const cz_model_config *config, size_t n_rows)
{
    if (cz_task_predicts_label(config->task))
        return n_rows * config->n_labels;
    return cz_task_predicts_score(config->task) ? n_rows / 2 : 0;
}

/* Lays the slot out for a batch, and grows its memory and the ops' where they are too small. */
static cz_status make_room(const cz_model *model, cz_slot *slot, size_t n_rows, size_t n_tokens,
                           size_t row_length, cz_error *err)
{
    const cz_ops *ops = model->ops;
    const cz_op_sizes sizes = op_sizes(model, slot->mode, n_tokens, row_length);
    const size_t staged_nbytes = arrays_room_nbytes(model->config, n_rows, n_tokens);
    cz_status status = CZ_OK;
    cz_lay_out(model, slot->mode, n_rows, n_tokens, staged_nbytes, &slot->layout);
    if (slot->layout.nbytes > slot->memory.nbytes) {
        cz_buffer_free(&slot->memory);
        status = cz_buffer_alloc(ops->device, slot->layout.nbytes, &slot->memory, err);
    }
    if (status == CZ_OK)
        status = ops->reserve(ops->context, &sizes, err);
    if (status == CZ_OK)
        status = cz_staging_reserve(&slot->staging, staged_nbytes, model->n_queued_batches, err);
    if (status == CZ_OK && slot->mode == CZ_MODEL_EVALUATE)
        status = CZ_RESERVE(slot->outputs, slot->outputs_capacity,
                            count_outputs(model->config, n_rows), err);
    cz_error_prefix(status, err, "the activations of a batch of %s tokens",
                    cz_count_text(n_tokens).text);
    return status;
}

cz_status cz_slot_reserve(const cz_model *model, cz_slot *slot, cz_model_mode mode, size_t n_rows,
                          size_t row_length, cz_error *err)
{
    CZ_TRY(cz_model_check_batch_size(n_rows, row_length, err));
    slot->mode = mode;
    return make_room(model, slot, n_rows, n_rows * row_length, row_length, err);
}

cz_status cz_slot_create(const cz_model *model, size_t n_rows, size_t row_length, cz_slot **out,
                         cz_error *err)
{
    cz_slot *slot = NULL;
    *out = NULL;
    CZ_TRY(CZ_NEW(slot, 1, err));
    slot->staging.device = model->ops->device;
    cz_status status = CZ_NEW(slot->layout.units, cz_head_unit(model->config) + 1, err);
    if (status == CZ_OK)
        status = cz_slot_reserve(model, slot, CZ_MODEL_TRAIN, n_rows, row_length, err);
    if (status == CZ_OK)
        *out = slot;
    else
        cz_slot_destroy(slot);
    return status;
}

void cz_slot_destroy(cz_slot *slot)
{
    if (!slot)
        return;
    cz_buffer_free(&slot->memory);
    cz_staging_clear(&slot->staging);
    free(slot->outputs);
    free(slot->layout.units);
    free(slot);
}

static cz_status check_id(const cz_model_config *config, int32_t id, cz_error *err)
{
    if (id >= 0 && (size_t)id < config->vocab_size)
        return CZ_OK;
    return cz_fail(err, CZ_ERR_ARGUMENT,
                   "the token id %" PRId32 " is outside the model's vocabulary of %zu; "
                   "use the tokenizer that belongs to the model",
                   id, config->vocab_size);
}

static bool has_target(const cz_model_config *config, const cz_batch *batch, size_t token)
{
    return cz_task_predicts_tokens(config->task) && batch->targets[token] != CZ_NO_TARGET;
}

static int32_t type_of(const cz_model_config *config, const cz_batch *batch, size_t token)
{
    return batch->types && config->n_types > 0 ? batch->types[token] : 0;
}

static cz_status check_labels(const cz_model_config *config, const cz_batch *batch, cz_error *err)
{
    for (size_t i = 0; i < batch->n_targets && cz_task_predicts_label(config->task); i++) {
        const double label = batch->answers[i];
        const bool exists = label >= 0 && label < (double)config->n_labels && label == floor(label);
        if (!exists && !isnan(label))
            return cz_fail(err, CZ_ERR_ARGUMENT,
                           "the label %g is not one of the model's %zu; number the labels from 0",
                           label, config->n_labels);
    }
    return CZ_OK;
}

/* The ops index embeddings with a batch's numbers, unchecked. */
static cz_status check_batch(const cz_model_config *config, const cz_batch *batch,
                             size_t row_length, cz_error *err)
{
    if (batch->n_tokens > MAX_BATCH_TOKENS)
        return refuse_batch(batch->n_rows, row_length, err);
    if (row_length > config->n_positions)
        return cz_fail(err, CZ_ERR_ARGUMENT,
                       "a row has %zu tokens, but the model has %zu positions; shorten the rows",
                       row_length, config->n_positions);
    for (size_t t = 0; t < batch->n_tokens; t++) {
        CZ_TRY(check_id(config, batch->tokens[t], err));
        if (has_target(config, batch, t))
            CZ_TRY(check_id(config, batch->targets[t], err));
        const int32_t type = type_of(config, batch, t);
        if (type != 0 && (size_t)type >= config->n_types)
            return cz_fail(err, CZ_ERR_ARGUMENT,
                           "a token has the type %" PRId32 ", but the model has %zu types; "
                           "use the tokenizer that belongs to the model",
                           type, config->n_types);
    }
    return check_labels(config, batch, err);
}

static size_t longest_row(const cz_batch *batch)
{
    size_t longest = 0;
    for (size_t row = 0; row < batch->n_rows; row++) {
        assert(batch->row_starts[row] < batch->row_starts[row + 1]);
        longest = cz_max(longest, batch->row_starts[row + 1] - batch->row_starts[row]);
    }
    return longest;
}

/* Returns the number of tokens that have a target. */
static size_t fill_arrays(const cz_model_config *config, const cz_batch *batch, batch_arrays host)
{
    size_t n_targets = 0;
    host.row_starts[0] = 0;
    for (size_t row = 0; row < batch->n_rows; row++) {
        const size_t start = batch->row_starts[row];
        int32_t position = (int32_t)config->first_position;
        host.row_starts[row + 1] = (int32_t)batch->row_starts[row + 1];
        host.row_seeds[row] = cz_mix(batch->row_seeds[row], 0);
        for (size_t t = start; t < batch->row_starts[row + 1]; t++) {
            /* RoBERTa does not count a padding token, even within a text. */
            const bool is_counted =
                config->first_position == 0 || batch->tokens[t] != config->padding.index;
            host.seeds[t] = cz_mix(batch->row_seeds[row], t - start);
            host.ids[t] = batch->tokens[t];
            host.positions[t] = is_counted ? position++ : config->padding.index;
            host.types[t] = type_of(config, batch, t);
            if (has_target(config, batch, t)) {
                host.predictors[n_targets] = (int32_t)t;
                host.targets[n_targets++] = batch->targets[t];
            }
        }
    }
    for (size_t i = 0; i < CZ_MAX_ROTARIES; i++)
        memcpy(host.frequencies + i * config->head_width, config->rotaries[i].frequencies,
               2 * config->rotaries[i].n_pairs * sizeof *host.frequencies);
    if (cz_task_predicts_tokens(config->task)) {
        assert(n_targets == batch->n_targets);
    } else {
        assert(batch->n_rows == batch->n_targets * cz_task_rows_an_example(config->task));
        memcpy(host.answers, batch->answers, batch->n_targets * sizeof *host.answers);
    }
    return n_targets;
}

cz_status cz_slot_load(const cz_model *model, cz_slot *slot, const cz_batch *batch,
                       cz_model_mode mode, double loss_factor, cz_error *err)
{
    assert(batch->n_targets > 0);
    const cz_model_config *config = model->config;
    const size_t row_length = longest_row(batch);
    CZ_TRY(check_batch(config, batch, row_length, err));
    slot->mode = mode;
    slot->loss_factor = loss_factor;
    CZ_TRY(make_room(model, slot, batch->n_rows, batch->n_tokens, row_length, err));
    void *staged = NULL;
    CZ_TRY(cz_staging_begin(&slot->staging, &staged, err));

    const batch_arrays host = arrays_at(staged, batch);
    const batch_arrays arrays = arrays_at(slot->memory.data, batch);
    slot->tokens = (cz_tokens){
        .n_rows = batch->n_rows,
        .n_tokens = batch->n_tokens,
        .n_targets = fill_arrays(config, batch, host),
        .row_starts = arrays.row_starts,
        .ids = arrays.ids,
        .positions = arrays.positions,
        .types = arrays.types,
        .seeds = arrays.seeds,
        .predictors = arrays.predictors,
        .targets = arrays.targets,
        .host_row_starts = host.row_starts,
    };
    slot->pooled =
        (cz_tokens){.n_rows = batch->n_rows, .n_tokens = batch->n_rows, .seeds = arrays.row_seeds};
    slot->frequencies = arrays.frequencies;
    slot->answers = arrays.answers;
    slot->cosines = arrays.cosines;
    slot->loss = arrays.loss;
    return cz_staging_upload(&slot->staging, slot->memory.data,
                             arrays_nbytes(config, batch->n_rows, batch->n_tokens), err);
}

cz_status cz_slot_take_loss(cz_slot *slot, double *out, cz_error *err)
{
    return cz_staging_take_loss(&slot->staging, out, err);
}

cz_status cz_slot_read_outputs(const cz_model *model, cz_slot *slot, const float **out,
                               cz_error *err)
{
    const cz_model_config *config = model->config;
    const size_t head = cz_head_unit(config);
    const void *logits = cz_slot_value(slot, head, cz_last_node(&model->tensors->graphs[head])->in);
    const void *outputs = cz_task_predicts_score(config->task) ? slot->cosines : logits;
    const size_t nbytes = count_outputs(config, slot->tokens.n_rows) * sizeof(float);
    *out = slot->outputs;
    return cz_copy_now(model->ops->device, slot->outputs, outputs, nbytes, CZ_DEVICE_TO_HOST, err);
}
