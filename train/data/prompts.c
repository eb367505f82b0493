#include "train/data/prompts.h"

#include <stdlib.h>

#include "train/data/survey.h"
#include "train/tokenizer/chat.h"

static cz_status find_template(cz_loader *l, bool *has_one, cz_error *err)
{
    *has_one = l->options->chat_template != NULL;
    if (*has_one)
        return CZ_OK;
    cz_string jinja = {0};
    CZ_TRY(cz_loader_need_tokenizer(l, err));
    const cz_status status = cz_chat_find_template(cz_tokenizer_repo(l->tokenizer), &jinja, err);
    *has_one = jinja.data != NULL;
    free(jinja.data);
    return status;
}

cz_status cz_choose_prompt_form(cz_loader *l, cz_error *err)
{
    cz_columns *columns = &l->columns;
    const cz_wish wish = l->options->apply_chat_template;
    if (columns->prompts == CZ_NO_PROMPTS || wish == CZ_UNWANTED)
        return CZ_OK;
    bool has_template = false;
    CZ_TRY(find_template(l, &has_template, err));
    if (wish == CZ_WANTED || (has_template && columns->prompts == CZ_INSTRUCTIONS))
        columns->kind = CZ_ROWS_OF_MESSAGES;
    else if (has_template && l->options->use == CZ_DATA_TO_TRAIN)
        cz_log_message(l->options->log, CZ_LOG_INFO,
                       "%s: the prompts are taken as they are; --apply_chat_template would put "
                       "them through the chat template",
                       l->path);
    return CZ_OK;
}

cz_status cz_check_learnt_part(const cz_loader *l, cz_error *err)
{
    const cz_dataset_options *options = l->options;
    const cz_columns *columns = &l->columns;
    const bool is_causal = cz_task_predicts_next_tokens(columns->task);
    const bool is_chat = columns->kind == CZ_ROWS_OF_MESSAGES;
    if (options->use != CZ_DATA_TO_TRAIN || (is_causal && columns->kind == CZ_ROWS_OF_TOKENS))
        return CZ_OK;
    if (options->apply_chat_template == CZ_WANTED && !is_chat)
        return cz_fail(err, CZ_ERR_CONFIG,
                       "--apply_chat_template finds no prompt and completion here; name them with "
                       "--prompt_column and --completion_column, or drop the flag");
    if (options->assistant_only_loss == CZ_WANTED && !is_chat)
        return cz_fail(err, CZ_ERR_CONFIG,
                       "--assistant_only_loss needs chats; %s, or drop the flag",
                       columns->prompts == CZ_NO_PROMPTS
                           ? "give rows of \"messages\""
                           : "make them of these prompts with --apply_chat_template");
    const bool has_completions = is_causal && columns->inputs[1];
    const bool has_answers = is_chat && options->assistant_only_loss != CZ_UNWANTED;
    if (options->completion_only_loss == CZ_WANTED && !has_completions && !has_answers)
        return cz_fail(err, CZ_ERR_CONFIG,
                       "--completion_only_loss finds no prompt and completion here; name them with "
                       "--prompt_column and --completion_column, or drop the flag");
    return CZ_OK;
}

cz_status cz_read_prompt(const cz_loader *l, const cJSON *row, cz_string *prompt,
                         const char **completion, cz_error *err)
{
    const cz_columns *columns = &l->columns;
    const cJSON *found = NULL;
    const char *first;
    const char *context = "";
    CZ_TRY(cz_read_text_column(row, columns->inputs[0], &first, err));
    CZ_TRY(cz_read_text_column(row, columns->inputs[1], completion, err));
    if (columns->context)
        CZ_TRY(cz_data_column(row, columns->context, &found, err));
    if (!cz_is_empty_value(found))
        CZ_TRY(cz_read_text_column(row, columns->context, &context, err));
    prompt->length = 0;
    return cz_string_format(prompt, err, "%s%s%s", first, *first && *context ? CZ_PROMPT_BREAK : "",
                            context);
}

bool cz_skips_exchange(cz_loader *l, const char *prompt, const char *completion, size_t line)
{
    if (cz_is_blank(completion))
        return cz_loader_skips(l, &l->no_targets, line);
    return cz_is_blank(prompt) && cz_loader_skips(l, &l->blank, line);
}
