/* Loading a data file from start to end, and reporting what was read. */
#include <strings.h>

#include "core/memory.h"
#include "core/numbers.h"
#include "train/data/loss_weights.h"
#include "train/data/prompts.h"
#include "train/data/row_reader.h"
#include "train/data/survey.h"
#include "train/data/text_cells.h"
#include "train/data/unused_columns.h"
#include "train/prepare/rows.h"

#define DEFAULT_BLOCK_TOKENS 1024
#define ROWS_BETWEEN_PROGRESS 256

static const cz_row_reader *const row_readers[] = {
    [CZ_ROWS_OF_TEXT] = &cz_text_rows,
    [CZ_ROWS_OF_MESSAGES] = &cz_chat_rows,
    [CZ_ROWS_OF_TOKENS] = &cz_tokenized_rows,
};

static cz_status name_line(const cz_loader *l, size_t line, cz_status status, cz_error *err)
{
    cz_error_prefix(status, err, "%s, line %zu", l->path, line);
    return status;
}

static cz_status name_file(const cz_loader *l, cz_status status, cz_error *err)
{
    cz_error_prefix(status, err, "%s", l->path);
    return status;
}

static cz_status no_rows(const cz_loader *l, cz_error *err)
{
    return cz_fail(err, CZ_ERR_FORMAT, "%s has no rows, or no text to speak of; add some", l->path);
}

/* If a flag names a column, the first line is taken to be the header. */
static cz_status check_header(const cz_loader *l, cz_error *err)
{
    const cz_dataset_options *options = l->options;
    const size_t line = cz_data_doubtful_header(l->reader);
    if (line == 0 || cz_inputs_are_named(options) || options->label_column)
        return CZ_OK;
    return cz_fail(err, CZ_ERR_FORMAT,
                   "%s, line %zu: this looks like a row and not like a header; start the file with "
                   "a header, such as `text,label`, or if it is one, name a column with "
                   "--text_columns",
                   l->path, line);
}

static cz_status choose_columns(cz_loader *l, size_t first_line, cz_error *err)
{
    cJSON *typical;
    CZ_TRY(check_header(l, err));
    cz_status status = cz_survey_rows(cz_file_to_read(l->path, l->options), &typical, err);
    if (status == CZ_OK && !typical)
        status = no_rows(l, err);
    if (status == CZ_OK) {
        status = cz_choose_columns(l->reader, typical, l->options, &l->columns, err);
        name_line(l, first_line, status, err);
    }
    cJSON_Delete(typical);
    return status;
}

static cz_status read_classes(cz_loader *l, cz_error *err)
{
    if (!l->options->converted_path)
        return CZ_OK;
    CZ_TRY(cz_prepared_classes(l->options->converted_path, &l->classes, err));
    if (!l->columns.answer || !cz_task_predicts_label(l->columns.task))
        return CZ_OK;
    return cz_labels_name_classes(&l->labels, cz_json_get(l->classes, l->columns.answer), err);
}

static cz_status read_if_learnt(cz_loader *l, const cz_row_reader *kind, void *state, cJSON *row,
                                size_t line, cz_error *err)
{
    bool is_learnt = true;
    CZ_TRY(cz_read_row_weight(l, row, &is_learnt, err));
    if (!is_learnt && cz_loader_skips(l, &l->zero_weight, line))
        return CZ_OK;
    CZ_TRY(cz_spell_text_cells(l, row, err));
    CZ_TRY(cz_check_unused_columns(l, row, err));
    return kind->read(l, state, row, line, err);
}

static cz_status take_row(cz_loader *l, const cz_row_reader *kind, void *state, cJSON *row,
                          size_t line, cz_error *err)
{
    CZ_TRY(name_line(l, line, read_if_learnt(l, kind, state, row, line, err), err));
    if (kind->flush)
        CZ_TRY(kind->flush(l, state, false, err));
    if (++l->n_file_rows % ROWS_BETWEEN_PROGRESS == 0)
        cz_loader_show_progress(l, false);
    return CZ_OK;
}

/* The caller deletes `*row`, also after a failure. */
static cz_status read_later_row(cz_loader *l, const cJSON *first, cJSON **row, size_t *line,
                                cz_error *err)
{
    CZ_TRY(cz_holdout_read_row(&l->side, l->reader, row, line, err));
    if (!*row)
        return CZ_OK;
    const cz_status status =
        cz_check_later_row(l->reader, first, &l->columns, *row, l->options, err);
    return name_line(l, *line, status, err);
}

static cz_status take_rows(cz_loader *l, const cz_row_reader *kind, void *state, cJSON *first,
                           size_t line, cz_error *err)
{
    if (kind->open)
        CZ_TRY(name_file(l, kind->open(l, state, err), err));
    /* The file's first row decides the columns, even where it is held out. */
    if (cz_holdout_takes_row(&l->side))
        CZ_TRY(take_row(l, kind, state, first, line, err));
    for (bool has_more = true; has_more && cz_loader_room(l) > 0;) {
        cJSON *row;
        cz_status status = read_later_row(l, first, &row, &line, err);
        has_more = row != NULL;
        if (status == CZ_OK && has_more)
            status = take_row(l, kind, state, row, line, err);
        cJSON_Delete(row);
        CZ_TRY(status);
    }
    return kind->flush ? kind->flush(l, state, true, err) : CZ_OK;
}

static bool insists_on_packing(const cz_loader *l, bool packing)
{
    const cz_dataset_options *options = l->options;
    return options->use == CZ_DATA_TO_TRAIN && options->packing_is_given &&
           options->packing == packing;
}

/* Rows of one text are joined and cut as they are read. An evaluation gains nothing from blocks:
 * its loss is the same without. */
static cz_status choose_packing(cz_loader *l, cz_error *err)
{
    if (!insists_on_packing(l, true))
        return CZ_OK;
    if (!cz_task_predicts_tokens(l->columns.task))
        return cz_fail(err, CZ_ERR_CONFIG,
                       "%s holds rows with a label or a score, which --packing cannot join; drop "
                       "the flag, and raise the batch size for as many tokens a step: no compute "
                       "goes to padding",
                       l->path);
    l->packs_whole_rows = l->columns.kind != CZ_ROWS_OF_TEXT || l->columns.inputs[1];
    return CZ_OK;
}

static cz_status read_rows(cz_loader *l, cz_error *err)
{
    cJSON *row = NULL;
    size_t line = 0;
    cz_status status;

    CZ_TRY(cz_data_read_row(l->reader, &row, &line, err));
    if (!row)
        return no_rows(l, err);
    CZ_TRY_CLEANUP(choose_columns(l, line, err));
    CZ_TRY_CLEANUP(read_classes(l, err));
    CZ_TRY_CLEANUP(choose_packing(l, err));
    cz_log_columns(&l->columns, row, l->path, l->options);
    CZ_TRY_CLEANUP(name_file(l, cz_choose_prompt_form(l, err), err));
    CZ_TRY_CLEANUP(name_file(l, cz_check_learnt_part(l, err), err));
    CZ_TRY_CLEANUP(cz_dataset_create(l->columns.task, l->options, &l->dataset, err));

    const cz_row_reader *kind = row_readers[l->columns.kind];
    void *state = cz_calloc(1, kind->state_nbytes, err);
    CZ_TRY_CLEANUP(state ? CZ_OK : CZ_ERR_MEMORY);
    status = take_rows(l, kind, state, row, line, err);
    kind->close(state);
    free(state);

cleanup:
    cJSON_Delete(row);
    return status;
}

static cz_status read_text(cz_loader *l, cz_error *err)
{
    if (insists_on_packing(l, false))
        return cz_fail(err, CZ_ERR_CONFIG,
                       "%s is plain text, which has no rows for --packing false to keep apart; "
                       "drop the flag, or give the rows as JSON Lines or CSV",
                       l->path);
    CZ_TRY(name_file(l, cz_choose_text_task(l->options, &l->columns, err), err));
    CZ_TRY(name_file(l, cz_check_learnt_part(l, err), err));
    cz_log_columns(&l->columns, NULL, l->path, l->options);
    CZ_TRY(cz_dataset_create(l->columns.task, l->options, &l->dataset, err));
    return cz_read_plain_text(l, err);
}

static cz_status check_enough(const cz_loader *l, cz_error *err)
{
    const cz_dataset_info *info = cz_dataset_describe(l->dataset);
    if (info->n_rows == 0 && l->n_tail_tokens > 1)
        return cz_fail(err, CZ_ERR_FORMAT,
                       "%s has only %zu tokens, less than one block of %zu; add text, or pass "
                       "--max_seq_length %zu or less",
                       l->path, l->n_tail_tokens, l->block_tokens, l->n_tail_tokens);
    if (info->n_rows == 0 && l->zero_weight.n_rows > 0 && l->zero_weight.n_rows == l->n_file_rows)
        return cz_fail(err, CZ_ERR_FORMAT,
                       "%s marks every row as not to be learnt; give some a weight of 1", l->path);
    if (info->n_rows == 0 && l->unanswered.n_rows > 0)
        return cz_fail(err, CZ_ERR_FORMAT,
                       "%s has no row with both text and \"%s\"; fill that column, or name another "
                       "with --label_column",
                       l->path, l->columns.answer);
    if (info->n_rows == 0 && l->no_targets.n_rows > 0)
        return cz_fail(
            err, CZ_ERR_FORMAT,
            "%s has no completion or assistant's turn to learn within the first %zu tokens of "
            "any row; add some, or raise --max_seq_length",
            l->path, l->block_tokens);
    if (info->n_rows == 0 && l->blank.n_rows > 0)
        return cz_fail(err, CZ_ERR_FORMAT,
                       "%s has no rows with text in \"%s\"%s; fill it in, or name the text with "
                       "--text_columns",
                       l->path, l->columns.inputs[0],
                       l->columns.inputs[1] ? " and its second column" : "");
    if (info->n_rows == 0)
        return no_rows(l, err);
    if (info->n_targets > 0)
        return CZ_OK;
    return cz_fail(
        err, CZ_ERR_FORMAT, "%s has no token to predict; %s", l->path,
        cz_task_predicts_masked_tokens(info->task)
            ? "add text, raise --mlm_probability, or give labels other than -100"
            : "some row needs a second token, with a label other than -100 and no mask of 0");
}

static void report_count(const cz_loader *l, const cz_row_count *t, cz_log_level level,
                         const char *what)
{
    if (t->n_rows > 0)
        cz_log_message(l->options->log, level, "%s: %s of %s rows %s, first on line %zu", l->path,
                       cz_count_text(t->n_rows).text, cz_count_text(l->n_file_rows).text, what,
                       t->first_line);
}

static void report(const cz_loader *l)
{
    const cz_log *log = l->options->log;
    const cz_dataset_info *info = cz_dataset_describe(l->dataset);
    const size_t n_texts = info->n_rows * cz_task_rows_an_example(info->task);
    cz_log_message(log, CZ_LOG_INFO, "%s: %s %s%s of %s%s tokens, %s in all%s", l->path,
                   cz_count_text(info->n_rows).text, n_texts > info->n_rows ? "pair" : "row",
                   info->n_rows == 1 ? "" : "s",
                   info->n_tokens < n_texts * info->max_row_tokens ? "up to " : "",
                   cz_count_text(info->max_row_tokens).text, cz_count_text(info->n_tokens).text,
                   cz_loader_room(l) == 0 ? "; no more samples were asked for" : "");
    if (l->n_tail_tokens > 0)
        cz_log_message(log, CZ_LOG_INFO, "%s: dropped a tail of %s token%s, too short for a block",
                       l->path, cz_count_text(l->n_tail_tokens).text,
                       l->n_tail_tokens == 1 ? "" : "s");
    report_count(l, &l->blank, l->columns.answer ? CZ_LOG_WARNING : CZ_LOG_INFO,
                 "had no text and were skipped");
    report_count(l, &l->unanswered, CZ_LOG_WARNING,
                 cz_task_predicts_score(info->task) ? "had no score and were skipped"
                                                    : "had no label and were skipped");
    report_count(l, &l->no_targets, CZ_LOG_WARNING,
                 "had no completion or assistant's turn to learn within --max_seq_length and were "
                 "skipped");
    report_count(l, &l->zero_weight, CZ_LOG_INFO,
                 "were marked as not to be learnt and were skipped");
    report_count(l, &l->padded, CZ_LOG_INFO, "had their padding removed");
    if (l->cut.n_rows > 0)
        cz_log_message(
            log, CZ_LOG_WARNING,
            "%s: %s of %s rows were truncated to %zu tokens (--max_seq_length), first on "
            "line %zu; that leaves out %s",
            l->path, cz_count_text(l->cut.n_rows).text, cz_count_text(l->n_file_rows).text,
            l->block_tokens, l->cut.first_line, cz_count_text(l->cut.n_tokens).text);
}

static cz_status pack(const cz_loader *l, cz_error *err)
{
    const cz_dataset_info *info = cz_dataset_describe(l->dataset);
    CZ_TRY(cz_dataset_pack(l->dataset, l->block_tokens, err));
    const double fill = (double)info->n_tokens / (double)info->n_rows / (double)l->block_tokens;
    cz_log_message(l->options->log, CZ_LOG_INFO,
                   "%s: packed into %s block%s of %s tokens, %.0f%% full; batch sizes count blocks",
                   l->path, cz_count_text(info->n_rows).text, info->n_rows == 1 ? "" : "s",
                   cz_count_text(l->block_tokens).text, 100 * fill);
    return CZ_OK;
}

cz_status cz_dataset_block_tokens(const cz_dataset_options *options, size_t *out, cz_error *err)
{
    *out = options->max_seq_length > 0 ? options->max_seq_length
                                       : cz_min(DEFAULT_BLOCK_TOKENS, options->max_positions);
    if (*out < 2 || *out > options->max_positions)
        return cz_fail(err, CZ_ERR_CONFIG,
                       "--max_seq_length is %zu; choose a length from 2 to the model's limit, %zu",
                       *out, options->max_positions);
    return CZ_OK;
}

/* Once the task is fixed, a label that only the first row lacks would go unnoticed. */
static cz_status confirm_task(cz_loader *l, const cJSON *first, cz_error *err)
{
    const size_t max_rows = l->options->max_rows > 0 ? l->options->max_rows : SIZE_MAX;
    bool has_more = true;
    for (size_t i = 1; has_more && i < cz_min(max_rows, CZ_SURVEYED_ROWS); i++) {
        cJSON *row;
        size_t line;
        const cz_status status = read_later_row(l, first, &row, &line, err);
        has_more = row != NULL;
        cJSON_Delete(row);
        CZ_TRY(status);
    }
    return CZ_OK;
}

static cz_status choose_by_first_rows(cz_loader *l, cz_error *err)
{
    cJSON *row = NULL;
    size_t line = 0;
    if (!cz_data_has_rows(l->reader))
        return name_file(l, cz_choose_text_task(l->options, &l->columns, err), err);
    CZ_TRY(cz_data_read_row(l->reader, &row, &line, err));
    if (!row)
        return no_rows(l, err);
    cz_status status = choose_columns(l, line, err);
    if (status == CZ_OK)
        status = confirm_task(l, row, err);
    cJSON_Delete(row);
    return status;
}

/* "target" names a label as often as it does the text to be learnt. */
static cz_status finish_labels(cz_loader *l, cz_error *err)
{
    const cz_dataset_options *options = l->options;
    if (!options->label_column && !options->labels_are_fixed && l->columns.answer &&
        strcasecmp(l->columns.answer, "target") == 0 &&
        cz_labels_are_sparse(&l->labels, l->n_file_rows))
        return cz_fail(err, CZ_ERR_CONFIG,
                       "%s: most rows have a \"%s\" of their own; to learn it as text, give --task "
                       "causal-lm and --text_columns, or if it is a label, --label_column",
                       l->path, l->columns.answer);
    return cz_labels_finish(&l->labels, l->dataset, err);
}

cz_status cz_dataset_find_task(const char *path, const cz_dataset_options *options,
                               cz_train_task *out, cz_error *err)
{
    cz_loader l = {.path = path, .options = options, .side.n_to_take = SIZE_MAX};
    CZ_TRY(cz_data_open(cz_file_to_read(path, options), NULL, &l.reader, err));
    const cz_status status = choose_by_first_rows(&l, err);
    if (status == CZ_OK) {
        *out = l.columns.task;
        cz_log_columns(&l.columns, NULL, path, options);
    }
    cz_columns_clear(&l.columns);
    cz_data_close(l.reader);
    return status;
}

cz_status cz_dataset_load(const char *path, const cz_dataset_options *options, cz_dataset **out,
                          cz_error *err)
{
    *out = NULL;
    cz_loader l = {.path = path, .options = options, .labels = {.path = path, .options = options}};
    cz_status status;

    CZ_TRY(cz_dataset_block_tokens(options, &l.block_tokens, err));
    CZ_TRY(cz_holdout_find(path, options, &l.side, err));
    CZ_TRY(cz_data_open(cz_file_to_read(path, options), options->log, &l.reader, err));
    CZ_TRY_CLEANUP(cz_data_has_rows(l.reader) ? read_rows(&l, err) : read_text(&l, err));
    cz_loader_show_progress(&l, true);
    CZ_TRY_CLEANUP(check_enough(&l, err));
    if (cz_task_predicts_label(l.columns.task))
        CZ_TRY_CLEANUP(finish_labels(&l, err));
    CZ_TRY_CLEANUP(name_file(&l, cz_dataset_seal(l.dataset, options->log, path, err), err));
    report(&l);
    if (l.packs_whole_rows)
        CZ_TRY_CLEANUP(name_file(&l, pack(&l, err), err));
    *out = l.dataset;
    l.dataset = NULL;

cleanup:
    cz_dataset_free(l.dataset);
    cz_labels_clear(&l.labels);
    cJSON_Delete(l.classes);
    cz_columns_clear(&l.columns);
    cz_data_close(l.reader);
    return status;
}
