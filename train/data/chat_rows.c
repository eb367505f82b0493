/* Rows that are conversations: one list of messages, a prompt's and its completion's, or two
 * strings that become two turns. Rows are held back until all threads have enough to tokenize. */
#include <string.h>

#include "ckpt/hf/names.h"
#include "core/memory.h"
#include "core/numbers.h"
#include "train/data/chat_requests.h"
#include "train/data/loss_weights.h"
#include "train/data/prompts.h"
#include "train/data/row_reader.h"
#include "train/data/survey.h"
#include "train/prepare/chats.h"

#define MAX_PENDING_ROWS 1024
#define MAX_PENDING_NBYTES (4 * CZ_MIB)

typedef struct pending_row {
    size_t line;
    size_t first_message;
    size_t n_messages;
    size_t n_completing; /* The last so many follow the prompt, if there is one. */
    cz_chat_extras extras;
} pending_row;

typedef struct chat_rows {
    cz_chat *chat; /* NULL if only transformers knows the template. */
    cz_prepared_chats *prepared;
    bool has_lost_reasoning;
    pending_row rows[MAX_PENDING_ROWS];
    size_t n_rows;
    cz_message *messages;
    size_t n_messages;
    size_t capacity;
    bool *is_learnt; /* For each message. */
    size_t learnt_capacity;
    cz_names strings; /* Those of the messages. */
    size_t nbytes;
    cz_string prompt;
    cz_conversation conversations[MAX_PENDING_ROWS];
    cz_token_list tokens[MAX_PENDING_ROWS];
    cz_token_list labels[MAX_PENDING_ROWS];
} chat_rows;

/* ShareGPT's files have other names for the same things. */
static cz_message read_message(const cJSON *item)
{
    const char *role = cJSON_GetStringValue(cz_json_get(item, "role"));
    const char *content = cJSON_GetStringValue(cz_json_get(item, "content"));
    if (role)
        return (cz_message){role, !content && cz_is_rich_message(item) ? "" : content};
    role = cJSON_GetStringValue(cz_json_get(item, "from"));
    if (role && strcmp(role, "human") == 0)
        role = "user";
    else if (role && strcmp(role, "gpt") == 0)
        role = "assistant";
    return (cz_message){role, cJSON_GetStringValue(cz_json_get(item, "value"))};
}

/* The role of a message that has null for its text, and no tool calls. NULL for any other. */
static const char *role_if_null(const cJSON *item)
{
    const char *key = cJSON_IsString(cz_json_get(item, "role")) ? "content" : "value";
    if (!cJSON_IsNull(cz_json_get(item, key)) || cz_is_rich_message(item))
        return NULL;
    return read_message(item).role;
}

/* Whether the row is skipped, as one that lacks its prompt or its completion is. */
static bool skips_null_turn(cz_loader *l, const cJSON *row, size_t line)
{
    for (size_t i = 0; i < 2 && l->columns.inputs[i]; i++) {
        const cJSON *list = cJSON_GetObjectItem(row, l->columns.inputs[i]);
        for (const cJSON *item = list ? list->child : NULL; item; item = item->next) {
            const char *role = role_if_null(item);
            if (role && strcmp(role, "system") != 0)
                return cz_loader_skips(
                    l, strcmp(role, "assistant") == 0 ? &l->no_targets : &l->blank, line);
        }
    }
    return false;
}

static cz_status keep_message(chat_rows *c, cz_message message, bool is_learnt, cz_error *err)
{
    CZ_TRY(CZ_RESERVE(c->messages, c->capacity, c->n_messages + 1, err));
    CZ_TRY(CZ_RESERVE(c->is_learnt, c->learnt_capacity, c->n_messages + 1, err));
    CZ_TRY(cz_names_add(&c->strings, message.role, err));
    CZ_TRY(cz_names_add(&c->strings, message.content, err));
    char **copies = &c->strings.names[c->strings.count - 2];
    c->is_learnt[c->n_messages] = is_learnt;
    c->messages[c->n_messages++] = (cz_message){copies[0], copies[1]};
    c->nbytes += sizeof message + strlen(message.role) + strlen(message.content);
    return CZ_OK;
}

/* What the flags say of a turn. Its own weight overrules them. */
static bool learns_turn(const cz_loader *l, const char *role, bool is_prompt)
{
    if (is_prompt && l->options->completion_only_loss != CZ_UNWANTED)
        return false;
    return l->options->assistant_only_loss == CZ_UNWANTED || strcmp(role, "assistant") == 0;
}

/* No known template writes any. _chats.py warns for the others. */
static void report_reasoning(const cz_loader *l, chat_rows *c, const cJSON *item)
{
    static const char *const keys[] = {"reasoning_content", "reasoning", "thinking"};
    for (size_t i = 0; i < CZ_LENGTH(keys) && c->chat && !c->has_lost_reasoning; i++) {
        c->has_lost_reasoning = !cz_is_empty_value(cz_json_get(item, keys[i]));
        if (c->has_lost_reasoning)
            cz_log_message(l->options->log, CZ_LOG_WARNING,
                           "the chat template leaves out \"%s\", which the chats have", keys[i]);
    }
}

static cz_status append_messages(const cz_loader *l, chat_rows *c, const cJSON *row, size_t input,
                                 cz_error *err)
{
    const char *column = l->columns.inputs[input];
    const bool is_prompt = input == 0 && l->columns.inputs[1];
    const cJSON *list;
    CZ_TRY(cz_data_column(row, column, &list, err));
    if (!list || !(cJSON_IsArray(list) || cJSON_IsNull(list)))
        return cz_fail(err, CZ_ERR_FORMAT,
                       "the row has no list of messages under \"%s\"; give one in every row",
                       column);
    size_t index = 0;
    for (const cJSON *item = list->child; item; item = item->next, index++) {
        const char *null_role = role_if_null(item);
        if (null_role && strcmp(null_role, "system") == 0)
            continue;
        const cz_message message = read_message(item);
        if (!message.role || !message.content)
            return cz_fail(err, CZ_ERR_FORMAT,
                           "%s[%zu] is no message; give an object with the strings \"role\" and "
                           "\"content\"",
                           column, index);
        report_reasoning(l, c, item);
        bool is_learnt = learns_turn(l, message.role, is_prompt);
        const cz_status status = cz_read_turn_weight(l, item, &is_learnt, err);
        cz_error_prefix(status, err, "%s[%zu]", column, index);
        CZ_TRY(status);
        CZ_TRY(keep_message(c, message, is_learnt, err));
    }
    return CZ_OK;
}

/* Makes the column's text the first message of the row, whose messages start at `first`. */
static cz_status prepend_system(const cz_loader *l, chat_rows *c, const cJSON *row,
                                const char *column, size_t first, cz_error *err)
{
    const cJSON *value;
    CZ_TRY(cz_data_column(row, column, &value, err));
    if (cz_is_empty_value(value))
        return CZ_OK;
    if (!cJSON_IsString(value))
        return cz_fail(err, CZ_ERR_FORMAT, "\"%s\" is no string; give the system message's text",
                       column);
    if (strcmp(c->messages[first].role, "system") == 0) {
        if (strcmp(c->messages[first].content, value->valuestring) == 0)
            return CZ_OK;
        return cz_fail(err, CZ_ERR_FORMAT,
                       "\"%s\" differs from the row's other system message; remove one", column);
    }
    const size_t n_later = c->n_messages - first;
    CZ_TRY(keep_message(c, (cz_message){"system", value->valuestring}, false, err));
    const cz_message system = c->messages[first + n_later];
    memmove(&c->messages[first + 1], &c->messages[first], n_later * sizeof *c->messages);
    memmove(&c->is_learnt[first + 1], &c->is_learnt[first], n_later * sizeof *c->is_learnt);
    c->messages[first] = system;
    c->is_learnt[first] = learns_turn(l, "system", l->columns.inputs[1] != NULL);
    return CZ_OK;
}

static cz_status append_exchange(const cz_loader *l, chat_rows *c, const char *completion,
                                 cz_error *err)
{
    const cz_message question = {"user", c->prompt.data};
    CZ_TRY(keep_message(c, question, learns_turn(l, question.role, true), err));
    return keep_message(c, (cz_message){"assistant", completion}, true, err);
}

static cz_status read_row(cz_loader *l, void *state, const cJSON *row, size_t line, cz_error *err)
{
    static const char *const system_names[] = {"system", "system_prompt", "system_message"};
    chat_rows *c = state;
    const size_t first = c->n_messages;
    size_t n_completing = 1;
    if (l->columns.prompts != CZ_NO_PROMPTS) {
        const char *completion;
        CZ_TRY(cz_read_prompt(l, row, &c->prompt, &completion, err));
        if (cz_skips_exchange(l, c->prompt.data, completion, line))
            return CZ_OK;
        CZ_TRY(append_exchange(l, c, completion, err));
    } else {
        if (skips_null_turn(l, row, line))
            return CZ_OK;
        CZ_TRY(append_messages(l, c, row, 0, err));
        const size_t prompt_end = c->n_messages;
        if (l->columns.inputs[1])
            CZ_TRY(append_messages(l, c, row, 1, err));
        n_completing = c->n_messages - prompt_end;
    }
    for (size_t i = 0; i < CZ_LENGTH(system_names) && c->n_messages > first; i++) {
        if (!cz_columns_include(&l->columns, system_names[i]))
            CZ_TRY(prepend_system(l, c, row, system_names[i], first, err));
    }
    if (c->n_messages == first && cz_loader_skips(l, &l->no_targets, line))
        return CZ_OK;
    pending_row *pending = &c->rows[c->n_rows++];
    *pending = (pending_row){line, first, c->n_messages - first, n_completing, {0}};
    CZ_TRY(cz_chat_extras_read(l, row, &pending->extras, err));
    c->nbytes += pending->extras.nbytes;
    return CZ_OK;
}

/* `err` has the CZ_ERR_UNSUPPORTED of tokenizer/chat.h, which names what needs transformers. */
static cz_status open_prepared(const cz_loader *l, chat_rows *c, cz_error *err)
{
    const cz_name need = cz_name_of("%s", err ? err->message : "the chat");
    return cz_prepared_chats_open(cz_tokenizer_repo(l->tokenizer), l->options->chat_template,
                                  need.text, l->options->log, &c->prepared, err);
}

static cz_status encode_prepared(const cz_loader *l, chat_rows *c, size_t *failed, cz_error *err)
{
    cJSON *requests = cJSON_CreateArray();
    for (size_t r = 0; r < c->n_rows; r++)
        requests = cz_chat_request_add(requests, &c->conversations[r], &c->rows[r].extras);
    char *json;
    CZ_TRY(cz_chat_requests_print(requests, &json, err));
    cz_chat_batch batch = {json, c->n_rows, c->tokens, c->labels, CZ_NO_TOKEN, c->n_rows};
    const cz_status status = cz_prepared_chats_encode(c->prepared, &batch, err);
    free(json);
    *failed = batch.failed;
    if (batch.stop_id != CZ_NO_TOKEN && !c->chat)
        cz_dataset_set_stop(l->dataset, batch.stop_id);
    return status;
}

static cz_status encode_known(chat_rows *c, size_t *failed, cz_error *err)
{
    for (*failed = 0; *failed < c->n_rows; ++*failed) {
        if (c->rows[*failed].extras.need)
            return cz_fail(err, CZ_ERR_UNSUPPORTED, "%s", c->rows[*failed].extras.need);
    }
    return cz_chat_encode_each(c->chat, c->conversations, c->n_rows, c->tokens, c->labels, failed,
                               err);
}

/* A known template leaves only those batches to transformers that it cannot render. */
static cz_status encode(const cz_loader *l, chat_rows *c, size_t *failed, cz_error *err)
{
    *failed = c->n_rows;
    const cz_status status = c->chat ? encode_known(c, failed, err) : CZ_ERR_UNSUPPORTED;
    if (status != CZ_ERR_UNSUPPORTED)
        return status;
    if (!c->prepared)
        CZ_TRY(open_prepared(l, c, err));
    return encode_prepared(l, c, failed, err);
}

static cz_status tokenize(const cz_loader *l, chat_rows *c, cz_error *err)
{
    const bool learns_prompts =
        !l->columns.inputs[1] || l->options->completion_only_loss == CZ_UNWANTED;
    for (size_t r = 0; r < c->n_rows; r++) {
        const pending_row *row = &c->rows[r];
        c->conversations[r] = (cz_conversation){
            .n_messages = row->n_messages,
            .learns_whole_turns = l->options->assistant_only_loss == CZ_UNWANTED,
            .n_prompt_messages = learns_prompts ? 0 : row->n_messages - row->n_completing,
        };
        if (row->n_messages > 0) {
            c->conversations[r].messages = &c->messages[row->first_message];
            c->conversations[r].is_learnt = &c->is_learnt[row->first_message];
        }
    }
    size_t failed;
    const cz_status status = encode(l, c, &failed, err);
    if (failed < c->n_rows)
        cz_error_prefix(status, err, "%s, line %zu", l->path, c->rows[failed].line);
    else
        cz_error_prefix(status, err, "%s, lines %zu to %zu", l->path, c->rows[0].line,
                        c->rows[c->n_rows - 1].line);
    return status;
}

static void forget_rows(chat_rows *c)
{
    for (size_t i = 0; i < c->n_rows; i++) {
        cJSON_Delete(c->rows[i].extras.json);
        free(c->labels[i].ids);
        free(c->tokens[i].ids);
        c->labels[i] = c->tokens[i] = (cz_token_list){0};
    }
    cz_names_clear(&c->strings);
    c->n_rows = c->n_messages = c->nbytes = 0;
}

static cz_status flush(cz_loader *l, void *state, bool is_last, cz_error *err)
{
    chat_rows *c = state;
    const bool is_full =
        c->n_rows >= cz_min(MAX_PENDING_ROWS, cz_loader_room(l)) || c->nbytes >= MAX_PENDING_NBYTES;
    if (c->n_rows == 0 || !(is_full || is_last))
        return CZ_OK;
    CZ_TRY(tokenize(l, c, err));
    for (size_t r = 0; r < c->n_rows; r++) {
        const size_t line = c->rows[r].line;
        const cz_status status = cz_loader_add_labelled(l, &c->tokens[r], &c->labels[r], line, err);
        cz_error_prefix(status, err, "%s, line %zu", l->path, line);
        CZ_TRY(status);
    }
    forget_rows(c);
    return CZ_OK;
}

static cz_status open_rows(cz_loader *l, void *state, cz_error *err)
{
    chat_rows *c = state;
    CZ_TRY(cz_loader_need_tokenizer(l, err));
    const cz_status status = cz_chat_open(l->tokenizer, l->options->chat_template, &c->chat, err);
    if (status == CZ_ERR_UNSUPPORTED)
        return open_prepared(l, c, err);
    CZ_TRY(status);
    cz_dataset_set_stop(l->dataset, cz_chat_end_id(c->chat));
    return CZ_OK;
}

static void close_rows(void *state)
{
    chat_rows *c = state;
    forget_rows(c);
    free(c->prompt.data);
    free(c->is_learnt);
    free(c->messages);
    cz_prepared_chats_close(c->prepared);
    cz_chat_close(c->chat);
}

const cz_row_reader cz_chat_rows = {sizeof(chat_rows), open_rows, read_row, flush, close_rows};
