/* Rows that are already tokenized. */
#include <stdlib.h>
#include <string.h>

#include "core/numbers.h"
#include "train/data/row_reader.h"

#define IGNORED_LABEL (-100)

typedef struct tokenized_rows {
    cz_token_list tokens;
    cz_token_list labels;
    cz_token_list types;
    cz_token_list mask;
    cz_token_list lengths; /* Of the sequences that the row packs. */
    cz_token_list both;    /* The two texts of sentence-similarity. */
    size_t n_padding;      /* In this row. */
    size_t n_cut;
} tokenized_rows;

typedef struct number_column {
    const char *name;
    size_t limit;
    bool may_ignore; /* Whether -100 is allowed, which becomes CZ_NO_TARGET. */
    const char *remedy;
} number_column;

static cz_status read_list(const cJSON *list, number_column column, cz_token_list *out,
                           cz_error *err)
{
    if (!list || !cJSON_IsArray(list) || !list->child)
        return cz_fail(
            err, CZ_ERR_FORMAT,
            "\"%s\" is empty or no list; give a list of numbers such as [1, 2], or remove "
            "the row",
            column.name);
    for (const cJSON *item = list->child; item; item = item->next) {
        size_t number;
        int32_t id = CZ_NO_TARGET;
        if (cz_json_size(item, &number) && number < column.limit)
            id = (int32_t)number;
        else if (!cJSON_IsNumber(item))
            return cz_fail(err, CZ_ERR_FORMAT, "%s[%zu] is no number; give a flat list of numbers",
                           column.name, out->count);
        else if (!column.may_ignore || item->valuedouble != IGNORED_LABEL)
            return cz_fail(err, CZ_ERR_FORMAT,
                           "%s[%zu] is %s, not a whole number from 0 to %zu; %s", column.name,
                           out->count, cz_double_text(item->valuedouble).text, column.limit - 1,
                           column.remedy);
        CZ_TRY(cz_token_list_append(out, &id, 1, err));
    }
    return CZ_OK;
}

/* Leaves `out` empty if the row lacks the column. A table's cell spells its list as JSON does. */
static cz_status read_numbers(const cJSON *row, number_column column, cz_token_list *out,
                              cz_error *err)
{
    out->count = 0;
    const cJSON *value;
    CZ_TRY(cz_data_column(row, column.name, &value, err));
    const char *text = cJSON_GetStringValue(value);
    if (!value || cJSON_IsNull(value) || (text && *text == '\0'))
        return CZ_OK;
    if (!text)
        return read_list(value, column, out, err);
    cJSON *list = NULL;
    if (cz_json_parse(text, strlen(text), column.name, 1, &list, NULL) != CZ_OK)
        list = NULL;
    const cz_status status = read_list(list, column, out, err);
    cJSON_Delete(list);
    return status;
}

static cz_status read_parallel(const cJSON *row, number_column column, size_t n_tokens,
                               cz_token_list *out, cz_error *err)
{
    CZ_TRY(read_numbers(row, column, out, err));
    if (out->count > 0 && out->count != n_tokens)
        return cz_fail(err, CZ_ERR_FORMAT,
                       "\"%s\" has %zu numbers for %zu tokens; give one for each token",
                       column.name, out->count, n_tokens);
    return CZ_OK;
}

/* Narrows [*begin, *end) to the tokens that are not padding. */
static cz_status strip_padding(const cz_token_list *mask, size_t *begin, size_t *end, cz_error *err)
{
    while (*begin < *end && mask->ids[*begin] == 0)
        ++*begin;
    while (*begin < *end && mask->ids[*end - 1] == 0)
        --*end;
    bool is_one_run = *begin < *end;
    for (size_t i = *begin; i < *end; i++)
        is_one_run &= mask->ids[i] == 1;
    if (!is_one_run)
        return cz_fail(err, CZ_ERR_UNSUPPORTED,
                       "\"attention_mask\" hides all of the row or part of its middle; use 0 only "
                       "for padding at either end");
    return CZ_OK;
}

static const char *mask_name_for(const char *ids_name)
{
    const size_t length = strlen(ids_name);
    if (length <= strlen("input_ids"))
        return "attention_mask";
    return strchr("aA", ids_name[length - 1]) ? "attention_mask_a" : "attention_mask_b";
}

/* Reads a list of ids into `tokens`, and gives the part of it that is not padding. */
static cz_status read_ids(const cz_loader *l, tokenized_rows *t, const cJSON *row, const char *name,
                          size_t *begin, size_t *count, cz_error *err)
{
    const cz_dataset_options *options = l->options;
    const number_column ids = {name, options->vocab_size, false,
                               "tokenize the data with the model's own tokenizer"};
    const number_column mask = {mask_name_for(name), 2, false,
                                "use 1 for tokens and 0 for padding"};
    CZ_TRY(read_numbers(row, ids, &t->tokens, err));
    if (t->tokens.count == 0)
        return cz_fail(err, CZ_ERR_FORMAT,
                       "the row has no \"%s\"; give them in every row, or in none", name);
    CZ_TRY(read_parallel(row, mask, t->tokens.count, &t->mask, err));
    size_t end = t->tokens.count;
    *begin = 0;
    if (t->mask.count > 0)
        CZ_TRY(strip_padding(&t->mask, begin, &end, err));
    *count = end - *begin;
    t->n_padding += t->tokens.count - *count;
    return CZ_OK;
}

/* Cuts the length of one sequence to what the model is to see. */
static cz_status fit_length(const cz_loader *l, tokenized_rows *t, size_t *count, cz_error *err)
{
    const cz_dataset_options *options = l->options;
    if ((options->max_seq_length > 0 || l->packs_whole_rows) && *count > l->block_tokens) {
        t->n_cut += *count - l->block_tokens;
        *count = l->block_tokens;
    }
    if (*count > options->max_positions)
        return cz_fail(err, CZ_ERR_FORMAT,
                       "the row has %zu tokens, and the model takes at most %zu; split it, or have "
                       "long rows cut with --max_seq_length %zu",
                       *count, options->max_positions, options->max_positions);
    return CZ_OK;
}

/* A token is learnt only where every mask has a 1. */
static cz_status apply_loss_masks(const cz_loader *l, tokenized_rows *t, const cJSON *row,
                                  cz_error *err)
{
    static const char *const names[] = {"completion_mask", "assistant_masks", "assistant_mask",
                                        "loss_mask", "loss_weights"};
    const bool learns_prompts = l->options->completion_only_loss == CZ_UNWANTED;
    for (size_t i = learns_prompts ? 1 : 0; i < CZ_LENGTH(names); i++) {
        const number_column mask = {names[i], 2, false,
                                    "use 1 for tokens to learn and 0 for others"};
        CZ_TRY(read_parallel(row, mask, t->tokens.count, &t->mask, err));
        if (t->mask.count > 0 && t->labels.count == 0) {
            if (cz_task_predicts_masked_tokens(l->columns.task))
                return cz_fail(err, CZ_ERR_UNSUPPORTED,
                               "masked-lm draws its own targets, and cannot follow \"%s\"; give "
                               "masked ids with their \"labels\", or remove the column",
                               names[i]);
            CZ_TRY(cz_token_list_append(&t->labels, t->tokens.ids, t->tokens.count, err));
        }
        for (size_t k = 0; k < t->mask.count; k++) {
            if (t->mask.ids[k] == 0)
                t->labels.ids[k] = CZ_NO_TARGET;
        }
    }
    return CZ_OK;
}

static cz_status check_marked(const cz_loader *l, const tokenized_rows *t, cz_error *err)
{
    const bool wants_turns = l->options->assistant_only_loss == CZ_WANTED;
    if (t->labels.count > 0 || !(wants_turns || l->options->completion_only_loss == CZ_WANTED))
        return CZ_OK;
    return cz_fail(err, CZ_ERR_CONFIG,
                   "the row does not mark what --%s_only_loss is to learn; give it \"labels\" or "
                   "\"%s\", or drop the flag",
                   wants_turns ? "assistant" : "completion",
                   wants_turns ? "assistant_masks" : "completion_mask");
}

/* Each position of 0 starts a sequence. Without positions, the row is one. */
static cz_status divide_by_positions(tokenized_rows *t, const cJSON *row, size_t begin,
                                     size_t count, cz_error *err)
{
    const number_column positions = {"position_ids", INT32_MAX, false,
                                     "count each sequence from 0"};
    CZ_TRY(read_parallel(row, positions, t->tokens.count, &t->mask, err));
    int32_t length = t->mask.count > 0 ? 0 : (int32_t)count;
    for (size_t i = begin; t->mask.count > 0 && i < begin + count; i++, length++) {
        if (t->mask.ids[i] == length)
            continue;
        if (t->mask.ids[i] != 0)
            return cz_fail(err, CZ_ERR_UNSUPPORTED,
                           "position_ids[%zu] is %d, and positions can only count up from 0; "
                           "renumber them, or remove the column",
                           i, t->mask.ids[i]);
        CZ_TRY(cz_token_list_append(&t->lengths, &length, 1, err));
        length = 0;
    }
    return cz_token_list_append(&t->lengths, &length, 1, err);
}

/* Fills `lengths`, which add up to the `count` tokens that are not padding. */
static cz_status read_lengths(const cz_loader *l, tokenized_rows *t, const cJSON *row, size_t begin,
                              size_t count, cz_error *err)
{
    const number_column lengths = {"seq_lengths", count + 1, false,
                                   "give the length of each sequence in the row"};
    CZ_TRY(read_numbers(row, lengths, &t->lengths, err));
    if (t->lengths.count == 0)
        CZ_TRY(divide_by_positions(t, row, begin, count, err));
    size_t sum = 0;
    for (size_t i = 0; i < t->lengths.count; i++)
        sum += (size_t)t->lengths.ids[i];
    if (sum != count)
        return cz_fail(err, CZ_ERR_FORMAT,
                       "\"seq_lengths\" add up to %zu, and the row has %zu tokens without its "
                       "padding; make them agree",
                       sum, count);
    if (t->lengths.count > 1 && !cz_task_predicts_tokens(l->columns.task))
        return cz_fail(err, CZ_ERR_UNSUPPORTED,
                       "the row packs %zu sequences under one label; give each a row of its own",
                       t->lengths.count);
    return CZ_OK;
}

static cz_status read_one(const cz_loader *l, tokenized_rows *t, const cJSON *row,
                          cz_example *example, cz_error *err)
{
    const number_column labels = {
        "labels", l->options->vocab_size, true,
        "use the model's token ids, and -100 where nothing is to be learnt"};
    const number_column types = {"token_type_ids", cz_max(l->options->n_types, 1), false,
                                 "the model has no more types, so remove the column"};
    size_t begin;
    CZ_TRY(read_ids(l, t, row, l->columns.inputs[0], &begin, &example->n_tokens, err));
    CZ_TRY(read_lengths(l, t, row, begin, example->n_tokens, err));
    if (cz_task_predicts_tokens(l->columns.task)) {
        CZ_TRY(read_parallel(row, labels, t->tokens.count, &t->labels, err));
        CZ_TRY(apply_loss_masks(l, t, row, err));
        CZ_TRY(check_marked(l, t, err));
    }
    CZ_TRY(read_parallel(row, types, t->tokens.count, &t->types, err));
    example->tokens = t->tokens.ids + begin;
    example->labels = t->labels.count > 0 ? t->labels.ids + begin : NULL;
    example->types = t->types.count > 0 && types.limit > 1 ? t->types.ids + begin : NULL;
    return CZ_OK;
}

static cz_status read_two(const cz_loader *l, tokenized_rows *t, const cJSON *row,
                          cz_example *example, cz_error *err)
{
    t->both.count = 0;
    for (size_t i = 0; i < 2; i++) {
        size_t begin;
        size_t count;
        example->n_first = t->both.count;
        CZ_TRY(read_ids(l, t, row, l->columns.inputs[i], &begin, &count, err));
        CZ_TRY(fit_length(l, t, &count, err));
        CZ_TRY(cz_token_list_append(&t->both, t->tokens.ids + begin, count, err));
    }
    example->tokens = t->both.ids;
    example->n_tokens = t->both.count;
    return CZ_OK;
}

/* Each sequence becomes a row of its own, so that none attends to another. */
static cz_status add_sequences(cz_loader *l, tokenized_rows *t, const cz_example *pack,
                               cz_error *err)
{
    size_t start = 0;
    for (size_t i = 0; i < t->lengths.count && cz_loader_room(l) > 0; i++) {
        cz_example example = {
            .tokens = pack->tokens + start,
            .n_tokens = (size_t)t->lengths.ids[i],
            .labels = pack->labels ? pack->labels + start : NULL,
            .types = pack->types ? pack->types + start : NULL,
            .answer = pack->answer,
        };
        start += example.n_tokens;
        CZ_TRY(fit_length(l, t, &example.n_tokens, err));
        if (example.n_tokens > 0)
            CZ_TRY(cz_loader_add(l, &example, err));
    }
    return CZ_OK;
}

static cz_status read_row(cz_loader *l, void *state, const cJSON *row, size_t line, cz_error *err)
{
    tokenized_rows *t = state;
    cz_example example = {0};
    t->n_padding = t->n_cut = 0;
    CZ_TRY(l->columns.inputs[1] ? read_two(l, t, row, &example, err)
                                : read_one(l, t, row, &example, err));
    CZ_TRY(cz_loader_read_answer(l, row, line, &example.answer, err));
    if (cz_loader_skips_unanswered(l, example.answer, line))
        return CZ_OK;
    CZ_TRY(l->columns.inputs[1] ? cz_loader_add(l, &example, err)
                                : add_sequences(l, t, &example, err));
    if (t->n_padding > 0)
        cz_row_count_add(&l->padded, line, t->n_padding);
    if (t->n_cut > 0)
        cz_row_count_add(&l->cut, line, t->n_cut);
    return CZ_OK;
}

static void close_rows(void *state)
{
    tokenized_rows *t = state;
    free(t->both.ids);
    free(t->lengths.ids);
    free(t->mask.ids);
    free(t->types.ids);
    free(t->labels.ids);
    free(t->tokens.ids);
}

const cz_row_reader cz_tokenized_rows = {sizeof(tokenized_rows), NULL, read_row, NULL, close_rows};
