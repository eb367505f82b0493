#include "train/data/columns.h"

#include <stdio.h>
#include <string.h>
#include <strings.h>

#include "core/memory.h"
#include "core/numbers.h"
#include "train/data/preview.h"
#include "train/data/survey.h"

/* A list's first name wins over the others. Two of the others together are ambiguous. */
static const char *const text_names[] = {"text", "content", "document", "body", "sentence", NULL};
static const char *const chat_names[] = {"messages", "conversations", "conversation", NULL};
static const char *const label_names[] = {"label", "labels", "target", "class", NULL};
static const char *const score_names[] = {"score", "similarity", "similarity_score",
                                          "relatedness_score", NULL};
/* A corpus may have these too, so they do not decide the task. The first is common there. */
static const char *const other_label_names[] = {"category", "gold_label", "sentiment", "intent",
                                                NULL};
static const char *const index_names[] = {"id", "idx", "index", "uid", "", "Unnamed: 0", NULL};

typedef const char *const name_pair[2];

static name_pair pair_names[] = {
    {"sentence1", "sentence2"}, {"premise", "hypothesis"},      {"question1", "question2"},
    {"text1", "text2"},         {"sentence_a", "sentence_b"},   {"text_a", "text_b"},
    {"text", "text_pair"},      {"question", "sentence"},       {"question", "passage"},
    {"question", "context"},    {"question", "answer"},         {"query", "passage"},
    {"query", "document"},      {"input_ids_a", "input_ids_b"}, {NULL, NULL},
};
static name_pair prompt_names[] = {{"prompt", "completion"}, {"prompt", "response"}, {NULL, NULL}};
static name_pair instruction_names[] = {
    {"instruction", "output"}, {"instruction", "response"}, /* Alpaca's and Dolly's. */
    {"question", "answer"},    {"question", "response"},    {NULL, NULL},
};
static const char *const context_names[] = {"input", "context", NULL};

typedef struct chooser {
    const cz_data_reader *reader;
    const cJSON *row;
    const cz_dataset_options *options;
    const cJSON *inputs[2];
    const char *context;
    const cJSON *answer;
    bool is_guessed;
    bool is_instruction;
} chooser;

static bool is_among(const char *name, const char *const *names)
{
    while (*names && strcasecmp(name, *names) != 0)
        names++;
    return *names != NULL;
}

static bool holds_tokens(const cJSON *column)
{
    static const char *const names[] = {"input_ids", "input_ids_a", "input_ids_b", NULL};
    return is_among(column->string, names);
}

/* Leaves `*out` as it is if it holds a column already. */
static cz_status find_usual(const chooser *c, const char *const *names, const char *flag,
                            const cJSON **out, cz_error *err)
{
    if (!*out)
        CZ_TRY(cz_data_column(c->row, names[0], out, err));
    if (*out)
        return CZ_OK;
    for (names++; *names; names++) {
        const cJSON *column;
        CZ_TRY(cz_data_column(c->row, *names, &column, err));
        if (column && *out)
            return cz_fail(
                err, CZ_ERR_CONFIG,
                "either of the columns \"%s\" and \"%s\" could be meant; name one with %s",
                (*out)->string, column->string, flag);
        if (column)
            *out = column;
    }
    return CZ_OK;
}

static cz_status find_pair(const chooser *c, name_pair *table, const cJSON *out[2], cz_error *err)
{
    for (name_pair *names = table; (*names)[0]; names++) {
        const cJSON *first;
        const cJSON *second;
        CZ_TRY(cz_data_column(c->row, (*names)[0], &first, err));
        CZ_TRY(cz_data_column(c->row, (*names)[1], &second, err));
        if (!first || !second || first == c->answer || second == c->answer)
            continue;
        if (out[0] && table == instruction_names)
            return cz_fail(err, CZ_ERR_CONFIG,
                           "the prompt and its answer could be in \"%s\" and \"%s\", or in \"%s\" "
                           "and \"%s\"; name them with --prompt_column and --completion_column",
                           out[0]->string, out[1]->string, first->string, second->string);
        if (out[0] && !holds_tokens(first))
            return cz_fail(err, CZ_ERR_CONFIG,
                           "the texts could be in \"%s\" and \"%s\", or in \"%s\" and \"%s\"; name "
                           "them with --text_columns %s,%s",
                           out[0]->string, out[1]->string, first->string, second->string,
                           out[0]->string, out[1]->string);
        out[0] = first;
        out[1] = second;
    }
    return CZ_OK;
}

bool cz_could_be_the_text(const cz_data_reader *reader, const cJSON *column)
{
    return !is_among(column->string, index_names) && cz_holds_text(reader, column);
}

/* Takes the columns that could hold text, if there are just `count`. */
static void find_remaining(chooser *c, size_t count)
{
    const cJSON *found[2] = {0};
    size_t n_found = 0;
    for (const cJSON *column = c->row->child; column; column = column->next) {
        const bool is_alone = column == c->row->child && !column->next;
        if (!cJSON_IsString(column) || column == c->answer)
            continue;
        if (!is_alone && !cz_could_be_the_text(c->reader, column))
            continue;
        if (n_found == count)
            return;
        found[n_found++] = column;
    }
    c->is_guessed = n_found == count;
    if (c->is_guessed)
        memcpy(c->inputs, found, sizeof found);
}

/* The columns that flags name */

static cz_status find_named(const chooser *c, const char *flag, const char *name, const cJSON **out,
                            cz_error *err)
{
    CZ_TRY(cz_data_column(c->row, name, out, err));
    if (!*out)
        return cz_fail(err, CZ_ERR_CONFIG,
                       "%s names \"%s\", but the row has %s; name one of its columns", flag, name,
                       cz_column_names(c->row).text);
    return CZ_OK;
}

/* `list` is one name, or two with a comma. */
static cz_status find_listed(const chooser *c, const char *flag, const char *list,
                             const cJSON *out[2], cz_error *err)
{
    const char *comma = strchr(list, ',');
    if (!comma || cz_json_get(c->row, list))
        return find_named(c, flag, list, &out[0], err);
    if (strchr(comma + 1, ','))
        return cz_fail(err, CZ_ERR_CONFIG, "%s is \"%s\"; name one column or two", flag, list);
    char *first;
    CZ_TRY(cz_format(&first, err, "%.*s", (int)(comma - list), list));
    const cz_status status = find_named(c, flag, first, &out[0], err);
    free(first);
    CZ_TRY(status);
    return find_named(c, flag, comma + 1 + strspn(comma + 1, " "), &out[1], err);
}

static cz_status find_named_inputs(chooser *c, cz_error *err)
{
    const char *one = c->options->text_column;
    const char *list = c->options->text_columns;
    if (one && list)
        return cz_fail(err, CZ_ERR_CONFIG,
                       "--dataset_text_field and --text_columns both name the text; drop one");
    if (!list)
        return one ? find_named(c, "--dataset_text_field", one, &c->inputs[0], err) : CZ_OK;
    return find_listed(c, "--text_columns", list, c->inputs, err);
}

/* The two flags settle the task as well. */
static cz_status find_named_prompt(chooser *c, cz_train_task *task, cz_error *err)
{
    const cz_dataset_options *options = c->options;
    if (!options->prompt_column || !options->completion_column)
        return cz_fail(err, CZ_ERR_CONFIG,
                       "--prompt_column and --completion_column go together; give both");
    if (c->inputs[0] || options->label_column)
        return cz_fail(err, CZ_ERR_CONFIG,
                       "--prompt_column and --completion_column name all that is read; drop the "
                       "other flags that name a column");
    if (*task == CZ_TASK_UNDECIDED)
        *task = cz_language_task(options->for_encoder);
    if (!cz_task_predicts_next_tokens(*task))
        return cz_fail(err, CZ_ERR_CONFIG,
                       "--prompt_column is for causal-lm, and the task is %s; name its texts with "
                       "--text_columns",
                       cz_task_names[*task]);

    const cJSON *parts[2] = {0};
    CZ_TRY(find_listed(c, "--prompt_column", options->prompt_column, parts, err));
    if (parts[1] && cJSON_IsArray(parts[0]))
        return cz_fail(err, CZ_ERR_CONFIG,
                       "\"%s\" is a list of messages, which no context can follow; name it alone "
                       "in --prompt_column",
                       parts[0]->string);
    c->inputs[0] = parts[0];
    c->context = parts[1] ? parts[1]->string : NULL;
    c->is_instruction = strcasecmp(parts[0]->string, "prompt") != 0;
    return find_named(c, "--completion_column", options->completion_column, &c->inputs[1], err);
}

static cz_status find_named_answer(chooser *c, cz_error *err)
{
    const char *name = c->options->label_column;
    if (!name)
        return CZ_OK;
    if (cz_task_predicts_tokens(c->options->task))
        return cz_fail(
            err, CZ_ERR_CONFIG,
            "--label_column names \"%s\", and %s learns no label; drop the flag, choose "
            "another --task, or name a prompt and its completion with --text_columns A,B",
            name, cz_task_names[c->options->task]);
    if (c->options->use == CZ_DATA_TO_PREDICT)
        return cz_data_column(c->row, name, &c->answer, err);
    return find_named(c, "--label_column", name, &c->answer, err);
}

/* The task */

/* Beside "input_ids", "labels" are those of the tokens, unless they are one number or word. */
static bool labels_tokens(const cJSON *label, const cJSON *ids)
{
    const char *text = cJSON_GetStringValue(label);
    return ids && strcasecmp(label->string, "labels") == 0 &&
           (cJSON_IsArray(label) || cJSON_IsNull(label) || (text && (*text == '[' || !*text)));
}

static cz_status refuse_likely_label(const chooser *c, cz_error *err)
{
    for (const cJSON *column = c->row->child; column; column = column->next) {
        if (is_among(column->string, other_label_names + 1) && !cz_is_empty_value(column))
            return cz_fail(err, CZ_ERR_CONFIG,
                           "\"%s\" could be a label; learn it with --label_column %s, or the text "
                           "alone with --task %s",
                           column->string, column->string,
                           cz_task_names[cz_language_task(c->options->for_encoder)]);
    }
    return CZ_OK;
}

static cz_status decide_task(const chooser *c, cz_train_task *task, cz_error *err)
{
    const cJSON *ids;
    const cJSON *label = c->answer;
    const cJSON *score = NULL;
    CZ_TRY(cz_data_column(c->row, "input_ids", &ids, err));
    CZ_TRY(find_usual(c, label_names, "--label_column", &label, err));
    if (label && labels_tokens(label, ids))
        label = NULL;
    if (!c->answer) {
        CZ_TRY(find_usual(c, score_names, "--label_column", &score, err));
    } else if (is_among(c->answer->string, score_names)) {
        score = c->answer;
    }

    chooser pair = *c;
    pair.answer = score ? score : label;
    if (!pair.inputs[0] && pair.answer && !ids)
        CZ_TRY(find_pair(&pair, pair_names, pair.inputs, err));
    const bool is_scaled = c->options->score_max > 0;
    if (pair.inputs[1] && score && label && label != score && !is_scaled)
        return cz_fail(err, CZ_ERR_CONFIG,
                       "the rows have both \"%s\" and \"%s\"; choose with --task "
                       "sequence-classification or --task sentence-similarity",
                       label->string, score->string);
    if (is_scaled || (pair.inputs[1] && score))
        *task = CZ_TASK_SIMILARITY;
    else
        *task = label ? CZ_TASK_CLASSIFICATION : cz_language_task(c->options->for_encoder);
    return cz_task_predicts_tokens(*task) ? refuse_likely_label(c, err) : CZ_OK;
}

/* The columns of each task */

static cz_status find_instructions(chooser *c, cz_error *err)
{
    CZ_TRY(find_pair(c, instruction_names, c->inputs, err));
    c->is_instruction = c->inputs[0] != NULL;
    if (!c->is_instruction || cJSON_IsArray(c->inputs[0]))
        return CZ_OK;
    const cJSON *context = NULL;
    CZ_TRY(find_usual(c, context_names, "--prompt_column", &context, err));
    /* Some files leave the key out where it would be empty. */
    c->context = context ? context->string : context_names[0];
    return CZ_OK;
}

static cz_status find_language_columns(chooser *c, cz_train_task task, cz_error *err)
{
    if (c->inputs[1] && cz_task_predicts_masked_tokens(task))
        return cz_fail(err, CZ_ERR_CONFIG,
                       "--text_columns names two columns, and masked-lm takes one text; name one, "
                       "or choose another --task");
    if (!c->inputs[0])
        CZ_TRY(cz_data_column(c->row, "input_ids", &c->inputs[0], err));
    if (cz_task_predicts_next_tokens(task))
        CZ_TRY(find_usual(c, chat_names, "--dataset_text_field", &c->inputs[0], err));
    if (cz_task_predicts_next_tokens(task) && !c->inputs[0])
        CZ_TRY(find_pair(c, prompt_names, c->inputs, err));
    CZ_TRY(find_usual(c, text_names, "--dataset_text_field", &c->inputs[0], err));
    if (cz_task_predicts_next_tokens(task) && !c->inputs[0])
        CZ_TRY(find_instructions(c, err));
    if (!c->inputs[0])
        find_remaining(c, 1);
    if (c->inputs[0])
        return CZ_OK;
    return cz_fail(err, CZ_ERR_FORMAT,
                   "found no text for %s: the row has %s; name its column with "
                   "--dataset_text_field%s, or a label or score with --label_column and --task",
                   cz_task_names[task], cz_column_names(c->row).text,
                   cz_task_predicts_next_tokens(task)
                       ? ", a prompt and its answer with --prompt_column and --completion_column"
                       : "");
}

static cz_status find_answer(chooser *c, cz_train_task task, cz_error *err)
{
    if (c->options->label_column)
        return CZ_OK;
    if (cz_task_predicts_score(task))
        CZ_TRY(find_usual(c, score_names, "--label_column", &c->answer, err));
    CZ_TRY(find_usual(c, label_names, "--label_column", &c->answer, err));
    if (cz_task_predicts_label(task))
        CZ_TRY(find_usual(c, other_label_names, "--label_column", &c->answer, err));
    if (c->answer || c->options->use == CZ_DATA_TO_PREDICT)
        return CZ_OK;
    return cz_fail(err, CZ_ERR_FORMAT,
                   "found no %s for %s: the row has %s; name its column with --label_column",
                   cz_tasks[task].answer, cz_task_names[task], cz_column_names(c->row).text);
}

static cz_status find_example_columns(chooser *c, cz_train_task task, cz_error *err)
{
    const bool needs_two = cz_task_rows_an_example(task) == 2;
    CZ_TRY(find_answer(c, task, err));
    if (!c->inputs[0] && !needs_two)
        CZ_TRY(cz_data_column(c->row, "input_ids", &c->inputs[0], err));
    if (!c->inputs[0])
        CZ_TRY(find_pair(c, pair_names, c->inputs, err));
    if (!needs_two)
        CZ_TRY(find_usual(c, text_names, "--text_columns", &c->inputs[0], err));
    if (!c->inputs[0])
        find_remaining(c, needs_two ? 2 : 1);

    if (!c->inputs[needs_two])
        return cz_fail(
            err, CZ_ERR_FORMAT,
            "cannot tell the %s for %s: the row has %s; name %s, or choose another --task",
            needs_two ? "two texts" : "text", cz_task_names[task], cz_column_names(c->row).text,
            needs_two ? "them with --text_columns A,B" : "one column or two with --text_columns");
    if (c->answer && (c->answer == c->inputs[0] || c->answer == c->inputs[1]))
        return cz_fail(err, CZ_ERR_CONFIG,
                       "\"%s\" would be both the text and the answer; name another column with "
                       "--label_column or --text_columns, or choose another --task",
                       c->answer->string);
    return CZ_OK;
}

static cz_row_kind kind_of(const chooser *c, cz_train_task task)
{
    const cJSON *first = c->inputs[0];
    if (holds_tokens(first))
        return CZ_ROWS_OF_TOKENS;
    const bool is_chat = cJSON_IsArray(first) || is_among(first->string, chat_names);
    return cz_task_predicts_next_tokens(task) && is_chat && !cJSON_IsString(first)
               ? CZ_ROWS_OF_MESSAGES
               : CZ_ROWS_OF_TEXT;
}

static cz_status check_kind(const chooser *c, const cz_columns *columns, cz_error *err)
{
    const cJSON *first = c->inputs[0];
    if (columns->kind == CZ_ROWS_OF_TOKENS && c->inputs[1] &&
        cz_task_rows_an_example(columns->task) != 2)
        return cz_fail(
            err, CZ_ERR_CONFIG,
            "two lists of ids are for --task sentence-similarity; for %s, join them into "
            "\"input_ids\"",
            cz_task_names[columns->task]);
    if (is_among(first->string, chat_names) && cJSON_IsString(first) && *first->valuestring == '[')
        return cz_fail(err, CZ_ERR_FORMAT,
                       "\"%s\" is a string that spells a list; save conversations as JSON Lines, "
                       "where each is a list of objects",
                       first->string);
    return CZ_OK;
}

static cz_status copy_name(const cJSON *column, char **out, cz_error *err)
{
    return column ? cz_format(out, err, "%s", column->string) : CZ_OK;
}

cz_status cz_choose_columns(const cz_data_reader *reader, const cJSON *row,
                            const cz_dataset_options *options, cz_columns *out, cz_error *err)
{
    *out = (cz_columns){.task = options->task};
    chooser c = {.reader = reader, .row = row, .options = options};
    CZ_TRY(find_named_inputs(&c, err));
    CZ_TRY(find_named_answer(&c, err));
    if (options->prompt_column || options->completion_column)
        CZ_TRY(find_named_prompt(&c, &out->task, err));
    if (out->task == CZ_TASK_UNDECIDED)
        CZ_TRY(decide_task(&c, &out->task, err));
    if (cz_task_predicts_tokens(out->task)) {
        CZ_TRY(find_language_columns(&c, out->task, err));
    } else {
        CZ_TRY(find_example_columns(&c, out->task, err));
    }
    out->kind = kind_of(&c, out->task);
    if (out->kind == CZ_ROWS_OF_TEXT && c.inputs[1] && cz_task_predicts_next_tokens(out->task))
        out->prompts = c.is_instruction ? CZ_INSTRUCTIONS : CZ_BEGINNINGS;
    out->is_guessed = c.is_guessed;
    CZ_TRY(check_kind(&c, out, err));
    CZ_TRY(copy_name(c.inputs[0], &out->inputs[0], err));
    CZ_TRY(copy_name(c.inputs[1], &out->inputs[1], err));
    if (c.context)
        CZ_TRY(cz_format(&out->context, err, "%s", c.context));
    return copy_name(c.answer, &out->answer, err);
}

static bool starts_alike(const cJSON *first, const cJSON *row)
{
    const cJSON *known = first->child;
    for (const cJSON *column = row->child; column; column = column->next, known = known->next) {
        if (!known || strcmp(column->string, known->string) != 0)
            return false;
    }
    return true;
}

cz_status cz_check_later_row(const cz_data_reader *reader, const cJSON *first,
                             const cz_columns *chosen, const cJSON *row,
                             const cz_dataset_options *options, cz_error *err)
{
    /* A row without the chosen text gets a plainer error when it is read. */
    if (starts_alike(first, row) || !cJSON_GetObjectItem(row, chosen->inputs[0]))
        return CZ_OK;
    cz_columns columns;
    cz_status status = CZ_OK;
    if (cz_choose_columns(reader, row, options, &columns, NULL) == CZ_OK) {
        const char *names[] = {columns.inputs[0], columns.inputs[1],
                               options->use == CZ_DATA_TO_PREDICT ? NULL : columns.answer};
        for (size_t i = 0; i < CZ_LENGTH(names) && status == CZ_OK; i++) {
            if (names[i] && !cJSON_GetObjectItem(first, names[i]))
                status =
                    cz_fail(err, CZ_ERR_FORMAT,
                            "the row has %s, but the first row, which decides the task and the "
                            "columns, does not; add it there, if only as null, or choose with "
                            "--task and --text_columns",
                            cz_quoted(names[i]).text);
        }
    }
    cz_columns_clear(&columns);
    return status;
}

cz_status cz_choose_text_task(const cz_dataset_options *options, cz_columns *out, cz_error *err)
{
    const bool is_open = options->task == CZ_TASK_UNDECIDED;
    *out = (cz_columns){.task = is_open ? cz_language_task(options->for_encoder) : options->task};
    const char *flag = options->prompt_column             ? "--prompt_column"
                       : options->completion_column       ? "--completion_column"
                       : is_open && options->label_column ? "--label_column"
                                                          : NULL;
    if (!cz_task_predicts_tokens(out->task) || flag)
        return cz_fail(
            err, CZ_ERR_CONFIG,
            "it is read as plain text, and %s needs rows with columns; give a file whose "
            "name ends in .csv, .tsv or .jsonl",
            flag ? flag : cz_task_names[out->task]);
    return CZ_OK;
}

void cz_columns_clear(cz_columns *columns)
{
    free(columns->answer);
    free(columns->context);
    free(columns->inputs[1]);
    free(columns->inputs[0]);
    *columns = (cz_columns){0};
}

bool cz_columns_include(const cz_columns *columns, const char *name)
{
    const char *const names[] = {columns->inputs[0], columns->inputs[1], columns->context,
                                 columns->answer};
    for (size_t i = 0; i < CZ_LENGTH(names); i++) {
        if (names[i] && strcasecmp(names[i], name) == 0)
            return true;
    }
    return false;
}

bool cz_inputs_are_named(const cz_dataset_options *options)
{
    return options->text_column || options->text_columns || options->prompt_column;
}

cz_status cz_read_text_column(const cJSON *row, const char *column, const char **out, cz_error *err)
{
    const cJSON *value;
    CZ_TRY(cz_data_column(row, column, &value, err));
    if (!value || !(cJSON_IsString(value) || cJSON_IsNull(value)))
        return cz_fail(err, CZ_ERR_FORMAT,
                       "the row has no text under \"%s\"; give every row a string there", column);
    *out = cJSON_IsString(value) ? value->valuestring : "";
    return CZ_OK;
}

static const char *what_inputs_are(const cz_columns *columns)
{
    if (columns->kind == CZ_ROWS_OF_TOKENS)
        return "the tokens are";
    if (columns->inputs[1] && cz_task_predicts_next_tokens(columns->task))
        return "the prompt and its completion are";
    if (columns->kind == CZ_ROWS_OF_MESSAGES)
        return "the messages are";
    return columns->inputs[1] ? "the texts are" : "the text is";
}

void cz_log_columns(const cz_columns *columns, const cJSON *row, const char *path,
                    const cz_dataset_options *options)
{
    if (options->task == CZ_TASK_UNDECIDED)
        cz_log_message(options->log, CZ_LOG_INFO, "%s: the task is %s; --task chooses another",
                       path, cz_task_names[columns->task]);
    if (!row)
        return;
    const char *second = columns->inputs[1];
    char answer[32] = "";
    const char *third = columns->answer;
    if (third) {
        snprintf(answer, sizeof answer, ", the %s in ", cz_tasks[columns->task].answer);
    } else if (columns->context && cJSON_GetObjectItem(row, columns->context)) {
        snprintf(answer, sizeof answer, ", the prompt's context in ");
        third = columns->context;
    }
    cz_log_message(options->log, CZ_LOG_INFO, "%s: rows with %s; %s in %s%s%s%s%s", path,
                   cz_column_names(row).text, what_inputs_are(columns),
                   cz_quoted(columns->inputs[0]).text, second ? " and " : "",
                   second ? cz_quoted(second).text : "", answer,
                   third ? cz_quoted(third).text : "");
}
