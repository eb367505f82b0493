#include "train/data/chat_requests.h"

#include <string.h>

#include "train/data/survey.h"

/* A column of strings spells an empty list, or null. */
static bool has_items(const cJSON *value)
{
    const char *spelt = cJSON_GetStringValue(value);
    if (spelt && (strcmp(spelt, "[]") == 0 || strcmp(spelt, "null") == 0))
        return false;
    return !cz_is_empty_value(value);
}

static bool has_calls(const cJSON *message)
{
    return has_items(cz_json_get(message, "tool_calls"));
}

bool cz_is_rich_message(const cJSON *message)
{
    return has_calls(message) || cJSON_IsArray(cz_json_get(message, "content"));
}

/* The row's own text, since cJSON would write a tool's argument of 2.0 as 2. */
static cz_status append_row(const cz_loader *l, const cJSON *row, cz_string *json, cz_error *err)
{
    size_t nbytes;
    const char *text = cz_data_row_text(l->reader, &nbytes);
    if (text) {
        CZ_TRY(cz_string_append(json, text, nbytes, err));
        for (char *at = json->data; (at = strchr(at, '\n'));)
            *at = ' ';
        return CZ_OK;
    }
    char *printed = cJSON_PrintUnformatted(row);
    const cz_status status =
        printed ? cz_string_append(json, printed, strlen(printed), err)
                : cz_fail(err, CZ_ERR_MEMORY, "out of memory while writing JSON; free some memory");
    cJSON_free(printed);
    return status;
}

static cz_status describe(const cz_loader *l, const cJSON *row, const cJSON *const *lists,
                          cz_string *json, cz_error *err)
{
    CZ_TRY(cz_string_format(json, err, ", \"row\": "));
    CZ_TRY(append_row(l, row, json, err));
    CZ_TRY(cz_string_format(json, err, ", \"columns\": ["));
    for (size_t i = 0; i < 2 && lists[i]; i++) {
        CZ_TRY(cz_string_format(json, err, "%s", i > 0 ? ", " : ""));
        CZ_TRY(cz_json_quote(json, lists[i]->string, err));
    }
    return cz_string_format(json, err, "]");
}

cz_status cz_chat_extras_read(const cz_loader *l, const cJSON *row, cz_chat_extras *out,
                              cz_error *err)
{
    const cJSON *lists[2] = {0};
    bool has_other_keys = false;
    *out = (cz_chat_extras){0};
    if (has_items(cJSON_GetObjectItem(row, "chat_template_kwargs")))
        out->need = "\"chat_template_kwargs\"";
    for (size_t i = 0; i < 2 && l->columns.inputs[i] && l->columns.prompts == CZ_NO_PROMPTS; i++) {
        CZ_TRY(cz_data_column(row, l->columns.inputs[i], &lists[i], err));
        for (const cJSON *item = lists[i] ? lists[i]->child : NULL; item; item = item->next) {
            if (has_items(cz_json_get(item, "function_call")) && !has_calls(item))
                return cz_fail(err, CZ_ERR_UNSUPPORTED,
                               "a message has a \"function_call\", which chat templates leave out; "
                               "give it as \"tool_calls\": [{\"function\": ...}], and the row's "
                               "\"functions\" as \"tools\"");
            has_other_keys |= cJSON_GetArraySize(item) > 2;
            if (cz_is_rich_message(item))
                out->need = has_calls(item) ? "a tool call" : "content in parts";
        }
    }
    if (has_items(cJSON_GetObjectItem(row, "tools")))
        out->need = "a chat with tools";
    if (!out->need && !has_other_keys)
        return CZ_OK;
    cz_string json = {0};
    const cz_status status = describe(l, row, lists, &json, err);
    out->json = json.data;
    return status;
}

cz_status cz_chat_request_append(cz_string *json, const cz_conversation *conversation,
                                 const cz_chat_extras *extras, cz_error *err)
{
    CZ_TRY(cz_string_format(json, err, "{\"turns\": ["));
    for (size_t i = 0; i < conversation->n_messages; i++) {
        CZ_TRY(cz_string_format(json, err, "%s[", i > 0 ? ", " : ""));
        CZ_TRY(cz_json_quote(json, conversation->messages[i].role, err));
        CZ_TRY(cz_string_format(json, err, ", "));
        CZ_TRY(cz_json_quote(json, conversation->messages[i].content, err));
        CZ_TRY(cz_string_format(json, err, ", %s]", conversation->is_learnt[i] ? "true" : "false"));
    }
    CZ_TRY(cz_string_format(json, err, "]"));
    if (conversation->learns_whole_turns)
        CZ_TRY(
            cz_string_format(json, err, ", \"whole_from\": %zu", conversation->n_prompt_messages));
    return cz_string_format(json, err, "%s}", extras->json ? extras->json : "");
}
