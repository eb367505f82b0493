#include "train/data/chat_requests.h"

#include <stdlib.h>
#include <string.h>

#include "train/data/survey.h"
#include "train/prepare/python.h"

static bool has_calls(const cJSON *message)
{
    return cz_has_items(cz_json_get(message, "tool_calls"));
}

static bool has_old_call(const cJSON *message)
{
    return cz_has_items(cz_json_get(message, "function_call"));
}

bool cz_is_rich_message(const cJSON *message)
{
    return has_calls(message) || has_old_call(message) ||
           cJSON_IsArray(cz_json_get(message, "content"));
}

static cz_status fail_for_memory(cz_error *err)
{
    return cz_fail(err, CZ_ERR_MEMORY, "out of memory while writing JSON; free some memory");
}

/* As cz_request_add(), for a list. */
static cJSON *append(cJSON *list, cJSON *item)
{
    if (cJSON_AddItemToArray(list, item))
        return list;
    cJSON_Delete(item);
    cJSON_Delete(list);
    return NULL;
}

/* The row's own text, on one line, since cJSON would write a tool's argument of 2.0 as 2. */
static char *spell_row(const cz_loader *l, const cJSON *row)
{
    size_t nbytes;
    const char *text = cz_data_row_text(l->reader, &nbytes);
    char *copy = text ? strndup(text, nbytes) : cJSON_PrintUnformatted(row);
    for (char *at = copy; at && (at = strchr(at, '\n'));)
        *at = ' ';
    return copy;
}

static cz_status describe(const cz_loader *l, const cJSON *row, const cJSON *const *lists,
                          cz_chat_extras *out, cz_error *err)
{
    cJSON *columns = cJSON_CreateArray();
    for (size_t i = 0; i < 2 && lists[i]; i++)
        columns = append(columns, cJSON_CreateString(lists[i]->string));
    out->json = cz_request_add(cJSON_CreateObject(), "columns", columns);
    char *text = spell_row(l, row);
    out->nbytes = text ? strlen(text) : 0;
    out->json = cz_request_add(out->json, "row", cJSON_CreateRaw(text));
    free(text);
    return out->json ? CZ_OK : fail_for_memory(err);
}

cz_status cz_chat_extras_read(const cz_loader *l, const cJSON *row, cz_chat_extras *out,
                              cz_error *err)
{
    const cJSON *lists[2] = {0};
    bool has_other_keys = false;
    *out = (cz_chat_extras){0};
    if (cz_has_items(cJSON_GetObjectItem(row, "chat_template_kwargs")))
        out->need = "\"chat_template_kwargs\"";
    for (size_t i = 0; i < 2 && l->columns.inputs[i] && l->columns.prompts == CZ_NO_PROMPTS; i++) {
        CZ_TRY(cz_data_column(row, l->columns.inputs[i], &lists[i], err));
        for (const cJSON *item = lists[i] ? lists[i]->child : NULL; item; item = item->next) {
            if (has_old_call(item) && !has_calls(item))
                return cz_fail(err, CZ_ERR_UNSUPPORTED,
                               "a message has a \"function_call\", which chat templates leave out; "
                               "give it as \"tool_calls\": [{\"function\": ...}], and the row's "
                               "\"functions\" as \"tools\"");
            has_other_keys |= cJSON_GetArraySize(item) > 2;
            if (cz_is_rich_message(item))
                out->need = has_calls(item) ? "a tool call" : "content in parts";
        }
    }
    if (cz_has_items(cJSON_GetObjectItem(row, "tools")))
        out->need = "a chat with tools";
    if (!out->need && !has_other_keys)
        return CZ_OK;
    return describe(l, row, lists, out, err);
}

static cJSON *describe_turn(cz_message message, bool is_learnt)
{
    cJSON *turn = append(cJSON_CreateArray(), cJSON_CreateStringReference(message.role));
    turn = append(turn, cJSON_CreateStringReference(message.content));
    return append(turn, cJSON_CreateBool(is_learnt));
}

cJSON *cz_chat_request_add(cJSON *requests, const cz_conversation *chat,
                           const cz_chat_extras *extras)
{
    cJSON *turns = cJSON_CreateArray();
    for (size_t i = 0; i < chat->n_messages; i++)
        turns = append(turns, describe_turn(chat->messages[i], chat->is_learnt[i]));
    cJSON *request = extras->json ? cJSON_Duplicate(extras->json, true) : cJSON_CreateObject();
    request = cz_request_add(request, "turns", turns);
    if (chat->learns_whole_turns)
        request = cz_request_add(request, "whole_from",
                                 cJSON_CreateNumber((double)chat->n_prompt_messages));
    return append(requests, request);
}

cz_status cz_chat_requests_print(cJSON *requests, char **out, cz_error *err)
{
    *out = cJSON_PrintUnformatted(requests);
    cJSON_Delete(requests);
    return *out ? CZ_OK : fail_for_memory(err);
}
