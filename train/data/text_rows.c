/* Rows with one text or two. They are held back until all threads have enough to tokenize. */
#include <string.h>

#include "core/memory.h"
#include "core/numbers.h"
#include "train/data/packing.h"
#include "train/data/prompts.h"
#include "train/data/row_reader.h"
#include "train/data/survey.h"

#define MAX_PENDING_ROWS 4096
#define MAX_PENDING_NBYTES (4 * CZ_MIB)

typedef struct pending_row {
    size_t line;
    double answer;
    size_t start; /* Its texts lie end to end. */
    size_t nbytes[2];
} pending_row;

typedef struct text_rows {
    size_t n_texts; /* Of a row. */
    pending_row rows[MAX_PENDING_ROWS];
    size_t n_rows;
    cz_string bytes;
    cz_string prompt;
    cz_text texts[2 * MAX_PENDING_ROWS];
    cz_token_list lists[2 * MAX_PENDING_ROWS];
    cz_packer packer;
    cz_wrapped wrapped;
    cz_token_list tokens;
    cz_token_list labels;
} text_rows;

static cz_status append_list(cz_token_list *to, const cz_token_list *from, cz_error *err)
{
    return cz_token_list_append(to, from->ids, from->count, err);
}

static bool ends_with(const cz_token_list *tokens, int32_t id)
{
    return tokens->count > 0 && tokens->ids[tokens->count - 1] == id;
}

static cz_status append_end(const cz_loader *l, cz_token_list *tokens, cz_error *err)
{
    const int32_t end_id = cz_tokenizer_end_id(l->tokenizer);
    if (end_id == CZ_NO_TOKEN)
        return cz_fail(err, CZ_ERR_CONFIG,
                       "a row of text needs an end token, and there is none; set eos_token in "
                       "tokenizer_config.json, or eos_token_id in the model's config.json");
    return cz_token_list_append(tokens, &end_id, 1, err);
}

/* Replaces `wrapped`, which is never left empty. Adds the tokens that were cut to `*n_cut`. */
static cz_status wrap(const cz_loader *l, text_rows *t, const cz_token_list *first,
                      const cz_token_list *second, size_t *n_cut, cz_error *err)
{
    cz_wrapped *wrapped = &t->wrapped;
    CZ_TRY(cz_tokenizer_wrap(l->tokenizer, first, second, l->block_tokens, wrapped, err));
    if (wrapped->was_cut)
        *n_cut += first->count + (second ? second->count : 0) +
                  cz_tokenizer_n_wrapping(l->tokenizer, second != NULL) - wrapped->tokens.count;
    if (wrapped->tokens.count == 0) {
        CZ_TRY(append_end(l, &wrapped->tokens, err));
        CZ_TRY(cz_token_list_append(&wrapped->types, &(int32_t){0}, 1, err));
    }
    return cz_loader_check_ids(l, &wrapped->tokens, err);
}

/* A row of each task */

static cz_status add_wrapped(cz_loader *l, text_rows *t, const pending_row *row,
                             const cz_token_list *lists, cz_error *err)
{
    size_t n_cut = 0;
    CZ_TRY(wrap(l, t, &lists[0], t->n_texts == 2 ? &lists[1] : NULL, &n_cut, err));
    if (n_cut > 0)
        cz_row_count_add(&l->cut, row->line, n_cut);
    const size_t n_types = l->options->n_types;
    const cz_example example = {
        .tokens = t->wrapped.tokens.ids,
        .n_tokens = t->wrapped.tokens.count,
        .types = n_types > 1 && t->n_texts == 2 ? t->wrapped.types.ids : NULL,
        .answer = row->answer,
    };
    for (size_t i = 0; example.types && i < example.n_tokens; i++) {
        if ((size_t)example.types[i] >= n_types)
            return cz_fail(
                err, CZ_ERR_CONFIG,
                "the tokenizer gives the token type %d, but the model's type_vocab_size is "
                "%zu; use the model's own tokenizer",
                example.types[i], n_types);
    }
    return cz_loader_add(l, &example, err);
}

static cz_status add_scored_pair(cz_loader *l, text_rows *t, const pending_row *row,
                                 const cz_token_list *lists, cz_error *err)
{
    cz_example example = {.answer = row->answer};
    size_t n_cut = 0;
    for (size_t i = 0; i < 2; i++) {
        example.n_first = t->tokens.count;
        CZ_TRY(wrap(l, t, &lists[i], NULL, &n_cut, err));
        CZ_TRY(append_list(&t->tokens, &t->wrapped.tokens, err));
    }
    if (n_cut > 0)
        cz_row_count_add(&l->cut, row->line, n_cut);
    example.tokens = t->tokens.ids;
    example.n_tokens = t->tokens.count;
    return cz_loader_add(l, &example, err);
}

/* What divides rows is the tokenizer's own last token, since BERT's has no end token. */
static cz_status pack_for_masking(cz_loader *l, text_rows *t, const cz_token_list *text,
                                  cz_error *err)
{
    const cz_token_list *after = &t->packer.after;
    CZ_TRY(append_list(&t->tokens, text, err));
    CZ_TRY(after->count > 0 ? append_list(&t->tokens, after, err) : append_end(l, &t->tokens, err));
    return cz_packer_add(l, &t->packer, &t->tokens, err);
}

static cz_status add_causal_text(cz_loader *l, text_rows *t, const cz_token_list *text, size_t line,
                                 cz_error *err)
{
    CZ_TRY(append_list(&t->tokens, &t->packer.before, err));
    CZ_TRY(append_list(&t->tokens, text, err));
    CZ_TRY(append_list(&t->tokens, &t->packer.after, err));
    if (!ends_with(&t->packer.after, cz_tokenizer_end_id(l->tokenizer)))
        CZ_TRY(append_end(l, &t->tokens, err));
    if (l->options->packing)
        return cz_packer_add(l, &t->packer, &t->tokens, err);

    CZ_TRY(cz_loader_check_ids(l, &t->tokens, err));
    const size_t n_tokens = cz_min(t->tokens.count, l->block_tokens);
    if (n_tokens < t->tokens.count)
        cz_row_count_add(&l->cut, line, t->tokens.count - n_tokens);
    return cz_loader_add(l, &(cz_example){.tokens = t->tokens.ids, .n_tokens = n_tokens}, err);
}

/* A token that spans the end of the prompt belongs to the completion. */
static cz_status add_completion(cz_loader *l, text_rows *t, const cz_token_list *prompt,
                                const cz_token_list *whole, size_t line, cz_error *err)
{
    size_t n_prompt = 0;
    while (n_prompt < cz_min(prompt->count, whole->count) &&
           prompt->ids[n_prompt] == whole->ids[n_prompt])
        n_prompt++;
    CZ_TRY(append_list(&t->tokens, &t->packer.before, err));
    CZ_TRY(append_list(&t->tokens, whole, err));
    if (n_prompt == whole->count || !ends_with(whole, cz_tokenizer_end_id(l->tokenizer)))
        CZ_TRY(append_end(l, &t->tokens, err));
    t->labels.count = 0;
    CZ_TRY(append_list(&t->labels, &t->tokens, err));
    const bool learns_prompt = l->options->completion_only_loss == CZ_UNWANTED;
    for (size_t i = 0; i < t->packer.before.count + n_prompt && !learns_prompt; i++)
        t->labels.ids[i] = CZ_NO_TARGET;
    cz_dataset_set_stop(l->dataset, t->tokens.ids[t->tokens.count - 1]);
    return cz_loader_add_labelled(l, &t->tokens, &t->labels, line, err);
}

static cz_status add_row(cz_loader *l, text_rows *t, size_t index, cz_error *err)
{
    const pending_row *row = &t->rows[index];
    const cz_token_list *lists = &t->lists[index * t->n_texts];
    const cz_train_task task = l->columns.task;
    t->tokens.count = 0;
    if (cz_task_predicts_next_tokens(task) && t->n_texts == 2)
        return add_completion(l, t, &lists[0], &lists[1], row->line, err);
    if (cz_task_predicts_next_tokens(task))
        return add_causal_text(l, t, lists, row->line, err);
    if (cz_task_predicts_masked_tokens(task) && l->options->packing)
        return pack_for_masking(l, t, lists, err);
    if (cz_task_predicts_score(task))
        return add_scored_pair(l, t, row, lists, err);
    return add_wrapped(l, t, row, lists, err);
}

/* Pending rows */

static void free_lists(text_rows *t)
{
    for (size_t i = 0; i < t->n_rows * t->n_texts; i++) {
        free(t->lists[i].ids);
        t->lists[i] = (cz_token_list){0};
    }
}

static cz_status tokenize(const cz_loader *l, text_rows *t, cz_error *err)
{
    for (size_t i = 0; i < t->n_rows; i++) {
        const pending_row *row = &t->rows[i];
        const char *start = t->bytes.data + row->start;
        cz_text *texts = &t->texts[i * t->n_texts];
        texts[0] = (cz_text){start, row->nbytes[0]};
        /* A completion is tokenized with its prompt, as the model will read them. */
        if (t->n_texts == 2 && cz_task_predicts_next_tokens(l->columns.task))
            texts[1] = (cz_text){start, row->nbytes[0] + row->nbytes[1]};
        else if (t->n_texts == 2)
            texts[1] = (cz_text){start + row->nbytes[0], row->nbytes[1]};
    }
    const cz_status status =
        cz_tokenizer_encode_each(l->tokenizer, t->texts, t->n_rows * t->n_texts, t->lists, err);
    cz_error_prefix(status, err, "%s, lines %zu to %zu", l->path, t->rows[0].line,
                    t->rows[t->n_rows - 1].line);
    return status;
}

static cz_status flush(cz_loader *l, void *state, bool is_last, cz_error *err)
{
    text_rows *t = state;
    const bool is_full = t->n_rows >= cz_min(MAX_PENDING_ROWS, cz_loader_room(l)) ||
                         t->bytes.length >= MAX_PENDING_NBYTES;
    if (t->n_rows == 0 || !(is_full || is_last))
        return CZ_OK;
    CZ_TRY(tokenize(l, t, err));
    for (size_t i = 0; i < t->n_rows && cz_loader_room(l) > 0; i++) {
        const cz_status status = add_row(l, t, i, err);
        cz_error_prefix(status, err, "%s, line %zu", l->path, t->rows[i].line);
        CZ_TRY(status);
    }
    free_lists(t);
    t->n_rows = 0;
    t->bytes.length = 0;
    return CZ_OK;
}

/* An instruction is set off from its answer, unless it is missing. */
static cz_status read_texts(const cz_loader *l, text_rows *t, const cJSON *row,
                            const char *texts[2], cz_error *err)
{
    if (l->columns.prompts == CZ_NO_PROMPTS) {
        for (size_t i = 0; i < 2 && l->columns.inputs[i]; i++)
            CZ_TRY(cz_read_text_column(row, l->columns.inputs[i], &texts[i], err));
        return CZ_OK;
    }
    CZ_TRY(cz_read_prompt(l, row, &t->prompt, &texts[1], err));
    if (l->columns.prompts == CZ_INSTRUCTIONS && t->prompt.length > 0)
        CZ_TRY(cz_string_format(&t->prompt, err, CZ_PROMPT_BREAK));
    texts[0] = t->prompt.data;
    return CZ_OK;
}

static cz_status read_row(cz_loader *l, void *state, const cJSON *row, size_t line, cz_error *err)
{
    text_rows *t = state;
    const char *texts[2] = {"", ""};
    CZ_TRY(read_texts(l, t, row, texts, err));
    if (l->columns.prompts == CZ_INSTRUCTIONS && cz_skips_exchange(l, texts[0], texts[1], line))
        return CZ_OK;
    const bool is_blank = cz_task_rows_an_example(l->columns.task) == 2
                              ? cz_is_blank(texts[0]) || cz_is_blank(texts[1])
                              : cz_is_blank(texts[0]) && cz_is_blank(texts[1]);
    if (is_blank && cz_loader_skips(l, &l->blank, line))
        return CZ_OK;

    pending_row *pending = &t->rows[t->n_rows];
    *pending = (pending_row){.line = line, .start = t->bytes.length};
    CZ_TRY(cz_loader_read_answer(l, row, line, &pending->answer, err));
    if (cz_loader_skips_unanswered(l, pending->answer, line))
        return CZ_OK;
    for (size_t i = 0; i < 2; i++) {
        pending->nbytes[i] = strlen(texts[i]);
        CZ_TRY(cz_string_append(&t->bytes, texts[i], pending->nbytes[i], err));
    }
    t->n_rows++;
    return CZ_OK;
}

static cz_status open_rows(cz_loader *l, void *state, cz_error *err)
{
    text_rows *t = state;
    t->n_texts = l->columns.inputs[1] ? 2 : 1;
    return cz_packer_open(l, &t->packer, err);
}

static void close_rows(void *state)
{
    text_rows *t = state;
    free(t->labels.ids);
    free(t->tokens.ids);
    free(t->wrapped.types.ids);
    free(t->wrapped.tokens.ids);
    cz_packer_clear(&t->packer);
    free_lists(t);
    free(t->prompt.data);
    free(t->bytes.data);
}

const cz_row_reader cz_text_rows = {sizeof(text_rows), open_rows, read_row, flush, close_rows};
