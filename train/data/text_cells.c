#include "train/data/text_cells.h"

#include <limits.h>
#include <stdlib.h>

static const char *class_name(const cz_loader *l, const cJSON *value)
{
    const cJSON *names = cz_json_get(l->classes, value->string);
    size_t number;
    if (!cz_json_size(value, &number) || number > INT_MAX)
        return NULL;
    return cJSON_GetStringValue(cJSON_GetArrayItem(names, (int)number));
}

static cz_status replace(cJSON *row, const cJSON *value, const char *text, cz_error *err)
{
    cJSON *string = cJSON_CreateString(text);
    if (cJSON_ReplaceItemInObjectCaseSensitive(row, value->string, string))
        return CZ_OK;
    cJSON_Delete(string);
    return cz_fail(err, CZ_ERR_MEMORY, "out of memory while reading a row; free some memory");
}

static cz_status spell_cell(const cz_loader *l, cJSON *row, const char *column, cz_error *err)
{
    const cJSON *value = NULL;
    if (column)
        CZ_TRY(cz_data_column(row, column, &value, err));
    if (!value || !(cJSON_IsNumber(value) || cJSON_IsBool(value)))
        return CZ_OK;
    const char *name = class_name(l, value);
    if (name)
        return replace(row, value, name, err);
    cz_string text = {0};
    cz_status status = cz_data_spell(l->reader, row, value, &text, err);
    if (status == CZ_OK)
        status = replace(row, value, text.data, err);
    free(text.data);
    return status;
}

cz_status cz_spell_text_cells(const cz_loader *l, cJSON *row, cz_error *err)
{
    const cz_columns *columns = &l->columns;
    if (columns->kind != CZ_ROWS_OF_TEXT && columns->prompts == CZ_NO_PROMPTS)
        return CZ_OK;
    CZ_TRY(spell_cell(l, row, columns->inputs[0], err));
    CZ_TRY(spell_cell(l, row, columns->inputs[1], err));
    return spell_cell(l, row, columns->context, err);
}
