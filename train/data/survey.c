#include "train/data/survey.h"

#include <string.h>
#include <strings.h>

#include "core/numbers.h"

typedef enum value_kind {
    VALUE_EMPTY,
    VALUE_NUMBER,
    VALUE_CONTENT,
} value_kind;

bool cz_is_blank(const char *text)
{
    return text[strspn(text, " \t\n\r\f\v")] == '\0';
}

bool cz_is_empty_value(const cJSON *value)
{
    if (!value || cJSON_IsNull(value))
        return true;
    if (cJSON_IsString(value))
        return cz_is_blank(value->valuestring);
    return (cJSON_IsArray(value) || cJSON_IsObject(value)) && !value->child;
}

bool cz_has_items(const cJSON *value)
{
    const char *spelt = cJSON_GetStringValue(value);
    if (spelt && (strcmp(spelt, "[]") == 0 || strcmp(spelt, "null") == 0))
        return false;
    return !cz_is_empty_value(value);
}

bool cz_holds_text(const cz_data_reader *reader, const cJSON *value)
{
    static const char *const missing[] = {"NA", "N/A", "#N/A", "NaN", "null", "None", "-", "?"};
    if (!cJSON_IsString(value) || cz_is_blank(value->valuestring))
        return false;
    for (size_t i = 0; i < CZ_LENGTH(missing); i++) {
        if (strcasecmp(value->valuestring, missing[i]) == 0)
            return false;
    }
    double number;
    return !cz_data_number(reader, value, &number);
}

static value_kind kind_of(const cz_data_reader *reader, const cJSON *value)
{
    if (cz_is_empty_value(value))
        return VALUE_EMPTY;
    return value->child || cz_holds_text(reader, value) ? VALUE_CONTENT : VALUE_NUMBER;
}

/* Moves the more informative values from `row` to `typical`. False once no row could improve it. */
static bool merge_row(const cz_data_reader *reader, cJSON *typical, cJSON *row)
{
    bool may_improve = false;
    cJSON *next = row->child; /* Rows mostly have their columns in one order. */
    for (cJSON *known = typical->child; known; known = known->next) {
        cJSON *value = next && strcmp(next->string, known->string) == 0
                           ? next
                           : cJSON_GetObjectItemCaseSensitive(row, known->string);
        next = value ? value->next : next;
        const value_kind so_far = kind_of(reader, known);
        may_improve |= so_far < VALUE_CONTENT;
        if (value && kind_of(reader, value) > so_far) {
            cJSON_ReplaceItemViaPointer(typical, known, cJSON_DetachItemViaPointer(row, value));
            known = value;
        }
    }
    return may_improve;
}

cz_status cz_survey_rows(const char *path, cJSON **out, cz_error *err)
{
    cz_data_reader *reader;
    size_t line;
    *out = NULL;
    CZ_TRY(cz_data_open(path, NULL, &reader, err));
    const cz_status status = cz_data_read_row(reader, out, &line, err);
    bool goes_on = status == CZ_OK && *out;
    for (size_t i = 1; goes_on && i < CZ_SURVEYED_ROWS; i++) {
        /* A bad row only ends the survey. The loader reports it, if it reads that far. */
        cJSON *row;
        goes_on = cz_data_read_row(reader, &row, &line, NULL) == CZ_OK && row &&
                  merge_row(reader, *out, row);
        cJSON_Delete(row);
    }
    cz_data_close(reader);
    return status;
}
