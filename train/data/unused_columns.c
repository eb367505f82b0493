#include "train/data/unused_columns.h"

#include <string.h>

#include "train/data/preview.h"
#include "train/data/survey.h"

static const char *const answer_names[] = {
    "answer",      "answers", "answer_text", "response",     "responses", "completion",
    "completions", "output",  "outputs",     "reply",        "solution",  "summary",
    "highlights",  "chosen",  "target_text", "ground_truth", NULL,
};
static const char *const prompt_names[] = {"prompt",  "question", "instruction", "input",
                                           "context", "history",  NULL};
static const char *const choice_names[] = {"choices", "options", "passage", NULL};
static const char *const system_names[] = {"system", "system_prompt", "system_message", NULL};
static const char *const foreign_token_names[] = {"cu_seqlens", "cu_seq_lens", "seq_lens",
                                                  "shift_labels", NULL};
static const char *const token_mask_names[] = {"completion_mask",
                                               "assistant_masks",
                                               "assistant_mask",
                                               "loss_mask",
                                               "loss_weights",
                                               "weights",
                                               NULL};

/* Whether only punctuation and a special token, such as "</s>", follow the part. A short answer
 * may well occur earlier by chance, or among the choices. */
static bool ends_in(const char *text, const char *part)
{
    for (const char *found = text; (found = strstr(found, part)); found++) {
        const char *rest = found + strlen(part);
        rest += strspn(rest, " \t\r\n.\"'");
        if (!*rest || strchr("<[#", *rest))
            return true;
    }
    return false;
}

/* Datasets often keep the parts beside the text that was made of them. */
static bool is_within_inputs(const cz_loader *l, const cJSON *row, const cJSON *value,
                             bool is_answer)
{
    for (size_t i = 0; i < 2 && l->columns.inputs[i] && cJSON_IsString(value); i++) {
        const char *text = cJSON_GetStringValue(cJSON_GetObjectItem(row, l->columns.inputs[i]));
        if (text && (is_answer ? ends_in(text, value->valuestring)
                               : strstr(text, value->valuestring) != NULL))
            return true;
    }
    return false;
}

/* The first column with one of the names whose value would be lost, or NULL. */
static const char *find_lost(const cz_loader *l, const cJSON *row, const char *const *names)
{
    const bool is_answer = names == answer_names;
    for (; *names; names++) {
        const cJSON *value = cJSON_GetObjectItem(row, *names);
        if (!cz_is_empty_value(value) && !cz_columns_include(&l->columns, value->string) &&
            !is_within_inputs(l, row, value, is_answer))
            return value->string;
    }
    return NULL;
}

/* The text columns were guessed, as the only ones with text. That must hold for every row. */
static cz_status check_guess(const cz_loader *l, const cJSON *row, cz_error *err)
{
    for (const cJSON *column = row->child; column; column = column->next) {
        if (!cz_columns_include(&l->columns, column->string) &&
            cz_could_be_the_text(l->reader, column))
            return cz_fail(err, CZ_ERR_CONFIG,
                           "%s holds text, as %s does; name what is to be read with --text_columns",
                           cz_quoted(column->string).text, cz_quoted(l->columns.inputs[0]).text);
    }
    return CZ_OK;
}

static cz_status check_text(const cz_loader *l, const cJSON *row, cz_error *err)
{
    const cz_columns *columns = &l->columns;
    const bool is_named = cz_inputs_are_named(l->options);
    const char *lost = columns->kind == CZ_ROWS_OF_TEXT ? find_lost(l, row, system_names) : NULL;
    if (lost && (columns->inputs[1] || !is_named))
        return cz_fail(
            err, CZ_ERR_FORMAT,
            "\"%s\" has a place only in a conversation; %sgive the rows as \"messages\", "
            "or join it to %s, or remove it",
            lost, columns->prompts != CZ_NO_PROMPTS ? "add --apply_chat_template, or " : "",
            cz_quoted(columns->inputs[0]).text);
    if (is_named)
        return CZ_OK;
    lost = columns->inputs[1] ? NULL : find_lost(l, row, answer_names);
    if (lost && cz_task_predicts_next_tokens(columns->task))
        return cz_fail(err, CZ_ERR_CONFIG,
                       "\"%s\" would not be learnt; name a prompt and its completion with "
                       "--text_columns %s,%s, or the text alone with --dataset_text_field",
                       lost, columns->inputs[0], lost);
    lost = lost ? lost : find_lost(l, row, prompt_names);
    if (!lost && columns->prompts == CZ_INSTRUCTIONS)
        lost = find_lost(l, row, choice_names);
    if (lost && columns->prompts != CZ_NO_PROMPTS)
        return cz_fail(err, CZ_ERR_CONFIG,
                       "\"%s\" would be left out; name what is to be read, such as with "
                       "--prompt_column %s,%s --completion_column %s",
                       lost, columns->inputs[0], lost, columns->inputs[1]);
    if (lost)
        return cz_fail(err, CZ_ERR_CONFIG,
                       "\"%s\" would be left out; join it to %s, or name what is to be read with "
                       "--text_columns",
                       lost, cz_quoted(columns->inputs[0]).text);
    return CZ_OK;
}

/* Only a template writes them. The prompt may already tell of them, so this is no error. */
static void report_tools(cz_loader *l, const cJSON *row)
{
    const cJSON *tools = cJSON_GetObjectItem(row, "tools");
    if (l->has_lost_tools || !cz_has_items(tools) ||
        cz_columns_include(&l->columns, tools->string) || is_within_inputs(l, row, tools, false))
        return;
    l->has_lost_tools = true;
    cz_log_message(l->options->log, CZ_LOG_WARNING,
                   "%s: the model never sees \"%s\", since the prompts go through no chat "
                   "template; add --apply_chat_template, or write the tools into the prompts",
                   l->path, tools->string);
}

static bool ends_in_answer(const cJSON *messages)
{
    const cJSON *last = cJSON_GetArrayItem(messages, cJSON_GetArraySize(messages) - 1);
    const char *role = cJSON_GetStringValue(cz_json_get(last, "role"));
    role = role ? role : cJSON_GetStringValue(cz_json_get(last, "from"));
    return role && (strcmp(role, "assistant") == 0 || strcmp(role, "gpt") == 0);
}

static cz_status check_chat(const cz_loader *l, const cJSON *row, cz_error *err)
{
    const char *name = l->columns.inputs[l->columns.inputs[1] != NULL];
    const char *lost = find_lost(l, row, answer_names);
    if (lost && !ends_in_answer(cJSON_GetObjectItem(row, name)))
        return cz_fail(err, CZ_ERR_FORMAT,
                       "%s ends without an answer, and \"%s\" would not be learnt; add it there as "
                       "the assistant's turn, or remove it",
                       cz_quoted(name).text, lost);
    return CZ_OK;
}

static cz_status check_tokens(const cz_loader *l, const cJSON *row, cz_error *err)
{
    const char *lost = find_lost(l, row, foreign_token_names);
    if (lost)
        return cz_fail(err, CZ_ERR_UNSUPPORTED,
                       "\"%s\" is not supported; in its place, give the lengths of packed rows as "
                       "\"seq_lengths\", and targets that are not shifted as \"labels\"",
                       lost);
    return CZ_OK;
}

cz_status cz_check_unused_columns(cz_loader *l, const cJSON *row, cz_error *err)
{
    if (l->columns.is_guessed)
        CZ_TRY(check_guess(l, row, err));
    if (!cz_task_predicts_tokens(l->columns.task))
        return CZ_OK;
    const bool has_text =
        l->columns.kind == CZ_ROWS_OF_TEXT || l->columns.kind == CZ_ROWS_OF_MESSAGES;
    const char *mask = has_text ? find_lost(l, row, token_mask_names) : NULL;
    if (mask)
        return cz_fail(err, CZ_ERR_UNSUPPORTED,
                       "\"%s\" marks tokens, but the row has none yet; give it with \"input_ids\", "
                       "mark whole turns with \"train\", or remove it",
                       mask);
    if (l->columns.kind == CZ_ROWS_OF_TEXT && l->columns.prompts != CZ_NO_PROMPTS)
        report_tools(l, row);
    if (l->columns.kind == CZ_ROWS_OF_TEXT || l->columns.prompts != CZ_NO_PROMPTS)
        return check_text(l, row, err);
    return l->columns.kind == CZ_ROWS_OF_MESSAGES ? check_chat(l, row, err)
                                                  : check_tokens(l, row, err);
}
