#include "train/data/loader.h"

#include <math.h>
#include <string.h>

#include "core/numbers.h"
#include "train/data/preview.h"
#include "train/data/survey.h"

/* Scores that were computed in single precision may pass their limit by this much. */
#define SCORE_SLACK 1e-6

void cz_row_count_add(cz_row_count *count, size_t line, size_t n_tokens)
{
    if (count->n_rows++ == 0 || line < count->first_line)
        count->first_line = line;
    count->n_tokens += n_tokens;
}

bool cz_loader_skips(const cz_loader *l, cz_row_count *count, size_t line)
{
    if (l->options->use == CZ_DATA_TO_PREDICT)
        return false;
    cz_row_count_add(count, line, 0);
    return true;
}

size_t cz_loader_room(const cz_loader *l)
{
    const size_t max_rows = l->options->max_rows;
    return max_rows > 0 ? max_rows - cz_dataset_describe(l->dataset)->n_rows : SIZE_MAX;
}

cz_status cz_loader_need_tokenizer(cz_loader *l, cz_error *err)
{
    if (l->tokenizer)
        return CZ_OK;
    return l->options->get_tokenizer(l->options->context, &l->tokenizer, err);
}

cz_status cz_loader_check_ids(const cz_loader *l, const cz_token_list *tokens, cz_error *err)
{
    for (size_t i = 0; i < tokens->count; i++) {
        if ((size_t)tokens->ids[i] >= l->options->vocab_size)
            return cz_fail(err, CZ_ERR_CONFIG,
                           "the tokenizer gives the id %d, but the model's vocab_size is %zu; use "
                           "the model's own tokenizer",
                           tokens->ids[i], l->options->vocab_size);
    }
    return CZ_OK;
}

static cz_status read_score(const cz_loader *l, const cJSON *value, double *score, cz_error *err)
{
    const char *text = cJSON_GetStringValue(value);
    if (!value || cJSON_IsNull(value) || (text && cz_is_blank(text)))
        return CZ_OK;
    double number = cJSON_IsTrue(value);
    if (!cJSON_IsBool(value) && !cz_data_number(l->reader, value, &number))
        return cz_fail(err, CZ_ERR_FORMAT,
                       "the score in \"%s\" is %s; give a number, or name another column with "
                       "--label_column",
                       value->string, text ? cz_quoted(text).text : "no finite number");
    const double score_max = l->options->score_max > 0 ? l->options->score_max : 1;
    if (fabs(number / score_max) > 1 + SCORE_SLACK)
        return cz_fail(
            err, CZ_ERR_FORMAT,
            "the score %g is outside [-%g, %g]; pass the top of the scale as --score_max, "
            "such as 5 for scores from 0 to 5",
            number, score_max, score_max);
    *score = number / score_max;
    return CZ_OK;
}

cz_status cz_loader_read_answer(cz_loader *l, const cJSON *row, size_t line, double *answer,
                                cz_error *err)
{
    *answer = NAN;
    if (!l->columns.answer)
        return CZ_OK;
    const cJSON *value;
    CZ_TRY(cz_data_column(row, l->columns.answer, &value, err));
    if (cz_task_predicts_score(l->columns.task))
        return read_score(l, value, answer, err);
    return cz_labels_read(&l->labels, l->reader, value, line, answer, err);
}

bool cz_loader_skips_unanswered(cz_loader *l, double answer, size_t line)
{
    return l->columns.answer && isnan(answer) && cz_loader_skips(l, &l->unanswered, line);
}

/* Rows of ids need no tokenizer, so one that cannot be read only leaves them shown as ids. */
static cz_status show_first_row(cz_loader *l, const cz_example *example, cz_error *err)
{
    const cz_log *log = l->options->log;
    if (log && example->labels && cz_task_predicts_next_tokens(l->columns.task))
        (void)cz_loader_need_tokenizer(l, &(cz_error){0});
    return cz_log_first_row(log, l->path, l->tokenizer, l->columns.task, example, err);
}

cz_status cz_loader_add(cz_loader *l, const cz_example *example, cz_error *err)
{
    if (cz_task_predicts_masked_tokens(l->columns.task) && !example->labels) {
        const cz_status status = cz_loader_need_tokenizer(l, err);
        cz_error_prefix(status, err, "a row without \"labels\" needs the tokenizer's mask token");
        CZ_TRY(status);
        CZ_TRY(cz_dataset_use_masks(l->dataset, l->tokenizer, l->options, err));
    }
    if (cz_dataset_describe(l->dataset)->n_rows == 0)
        CZ_TRY(show_first_row(l, example, err));
    return cz_dataset_add_row(l->dataset, example, err);
}

cz_status cz_loader_add_labelled(cz_loader *l, const cz_token_list *tokens,
                                 const cz_token_list *labels, size_t line, cz_error *err)
{
    CZ_TRY(cz_loader_check_ids(l, tokens, err));
    const size_t n_tokens = cz_min(tokens->count, l->block_tokens);
    bool has_target = false;
    for (size_t i = 1; i < n_tokens; i++)
        has_target |= labels->ids[i] != CZ_NO_TARGET;
    if (!has_target && cz_loader_skips(l, &l->no_targets, line))
        return CZ_OK;
    if (n_tokens < tokens->count)
        cz_row_count_add(&l->cut, line, tokens->count - n_tokens);
    const cz_example example = {.tokens = tokens->ids, .n_tokens = n_tokens, .labels = labels->ids};
    return cz_loader_add(l, &example, err);
}

void cz_loader_show_progress(cz_loader *l, bool is_over)
{
    const double fraction = is_over ? 1 : cz_data_fraction_read(l->reader);
    const cz_fs *fs = cz_system_fs();
    cz_path_info file;
    if ((is_over ? !l->shows_progress : fraction >= 1) ||
        fs->stat(fs->context, cz_file_to_read(l->path, l->options), &file) != 0)
        return;
    l->shows_progress = true;
    const cz_progress progress = {
        .job = cz_base_name(l->path),
        .done = fraction * (double)file.nbytes,
        .total = (double)file.nbytes,
    };
    cz_log_progress(l->options->log, &progress);
}
