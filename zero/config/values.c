#include "zero/config/values.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "core/encoding.h"
#include "core/json.h"

#define MAX_EXCERPT_NBYTES 60

static bool is_word(const cJSON *json, const char *word)
{
    if (!cJSON_IsString(json))
        return false;
    const char *text = json->valuestring + strspn(json->valuestring, " ");
    const size_t length = strlen(word);
    return strncasecmp(text, word, length) == 0 && !text[length + strspn(text + length, " ")];
}

/* A number, or a string that holds one. */
static bool read_number(const cJSON *json, double *out)
{
    cJSON *inner = cJSON_IsString(json) ? cJSON_ParseWithOpts(json->valuestring, NULL, true) : NULL;
    const cJSON *number = inner ? inner : json;
    const bool found = cJSON_IsNumber(number);
    if (found)
        *out = number->valuedouble + 0.0; /* The sum turns -0 into 0. */
    cJSON_Delete(inner);
    return found;
}

bool cz_read_boolean(const cJSON *json, bool *out)
{
    double number = -1;
    read_number(json, &number);
    *out = cJSON_IsTrue(json) || is_word(json, "true") || number == 1;
    return *out || cJSON_IsFalse(json) || is_word(json, "false") || number == 0;
}

static bool read_in_range(const cJSON *json, const cz_bounds *range, double *out)
{
    return read_number(json, out) && *out >= range->min && *out <= range->max &&
           (!range->whole || *out == floor(*out));
}

static bool is_pair(const cJSON *json)
{
    return cJSON_IsArray(json) && cJSON_GetArraySize(json) == 2;
}

static bool is_auto(const cJSON *json)
{
    if (is_pair(json))
        return is_word(json->child, "auto") && is_word(json->child->next, "auto");
    return is_word(json, "auto");
}

static cz_status expected(const cz_key *key, const cJSON *json, const char *what, cz_error *err)
{
    return cz_fail(err, CZ_ERR_CONFIG, "%s is %s; make it %s", key->path,
                   cz_json_excerpt(json).text, what);
}

static cz_status refuse(const cz_key *key, const cJSON *json, cz_error *err)
{
    return cz_fail(err, CZ_ERR_UNSUPPORTED, "%s is %s, which czero does not support; %s", key->path,
                   cz_json_excerpt(json).text, key->remedy);
}

static cz_status read_by_group(const cz_key *key, const cJSON *json, cz_key_value *out,
                               cz_error *err)
{
    const cJSON *first = cJSON_IsArray(json) && json->child ? json->child : json;
    if (!read_in_range(first, key->range, &out->number))
        return expected(key, json, key->range->text, err);
    cz_group_rates list = {0};
    bool differ = false;
    for (const cJSON *item = first == json ? NULL : first; item; item = item->next) {
        double number = 0;
        if (!read_in_range(item, key->range, &number))
            return expected(key, json, key->range->text, err);
        differ |= number != out->number;
        if (list.count < CZ_MAX_GROUP_RATES)
            list.values[list.count] = number;
        list.count++;
    }
    if (!differ)
        return CZ_OK;
    if (key->kind == CZ_RULE_SHARED)
        return expected(key, json, "one number for all groups", err);
    if (list.count > CZ_MAX_GROUP_RATES)
        return cz_fail(
            err, CZ_ERR_CONFIG,
            "%s has %zu rates, and the limit is %d; give one rate, and each group a rate_factor",
            key->path, list.count, CZ_MAX_GROUP_RATES);
    out->list = list;
    return CZ_OK;
}

static cz_status read_choice(const cz_key *key, const cJSON *json, double *out, cz_error *err)
{
    cz_phrase names = {"one of"};
    for (const cz_choice *choice = key->choices; choice->name; choice++) {
        if (is_word(json, choice->name)) {
            *out = choice->value;
            return CZ_OK;
        }
        const size_t length = strlen(names.text);
        const bool first = choice == key->choices;
        if (first || choice[-1].value != choice->value)
            snprintf(names.text + length, sizeof names.text - length, "%s \"%s\"", first ? "" : ",",
                     choice->name);
    }
    return key->remedy && cJSON_IsString(json) ? refuse(key, json, err)
                                               : expected(key, json, names.text, err);
}

static bool is_off(const cJSON *json)
{
    if (cJSON_IsObject(json) || cJSON_IsArray(json)) {
        const cJSON *enabled = cz_json_get(json, "enabled");
        return enabled ? is_off(enabled) : !json->child;
    }
    bool on = true;
    return cJSON_IsNull(json) || is_word(json, "none") || is_word(json, "auto") ||
           (cz_read_boolean(json, &on) && !on);
}

static bool has_control_character(const char *text)
{
    while (*text && (unsigned char)*text >= ' ')
        text++;
    return *text != '\0';
}

static cz_status read_path(const cz_key *key, const cJSON *json, cz_key_value *out, cz_error *err)
{
    const char *path = cJSON_GetStringValue(json);
    if (path ? !*path || is_word(json, "none") : is_off(json)) {
        out->state = CZ_KEY_IS_ABSENT;
        return CZ_OK;
    }
    const size_t nbytes = path ? strlen(path) : 0;
    bool is_text = false;
    if (path && !has_control_character(path))
        CZ_TRY(cz_check_text(path, nbytes, &is_text, err));
    if (!is_text)
        return expected(key, json, "a folder's path, in UTF-8 and with no control characters", err);
    if (nbytes > CZ_MAX_CONFIG_PATH_NBYTES)
        return cz_fail(err, CZ_ERR_CONFIG,
                       "%s has %zu bytes, and the limit is %d; use a symbolic link to the folder",
                       key->path, nbytes, CZ_MAX_CONFIG_PATH_NBYTES);
    memcpy(out->path, path, nbytes + 1);
    return CZ_OK;
}

static bool enables_anything(const cJSON *block)
{
    const cJSON *enabled = cz_json_get(block, "enabled");
    if (enabled)
        return !is_off(enabled);
    for (const cJSON *child = block->child; child; child = child->next) {
        if (enables_anything(child))
            return true;
    }
    return false;
}

static bool is_usual(const cJSON *json, const char *usual)
{
    return is_word(json, usual) || strcmp(cz_json_excerpt(json).text, usual) == 0;
}

static bool asks_for_feature(const cz_key *key, const cJSON *json)
{
    double size = 0;
    if (key->kind == CZ_RULE_FIXED)
        return !is_usual(json, key->usual);
    if (key->kind == CZ_RULE_SIZE && read_number(json, &size))
        return size > 1;
    if (key->kind == CZ_RULE_SWITCHED && cJSON_IsObject(json))
        return enables_anything(json);
    return !is_off(json);
}

cz_status cz_key_value_read(const cz_key *key, const cJSON *json, cz_key_value *out, cz_error *err)
{
    *out = (cz_key_value){0};
    if (key->kind == CZ_RULE_HINT || cJSON_IsNull(json))
        return CZ_OK;
    if (key->id == CZ_KEY_NONE)
        return !is_auto(json) && asks_for_feature(key, json) ? refuse(key, json, err) : CZ_OK;
    out->state = is_auto(json) ? CZ_KEY_IS_AUTO : CZ_KEY_IS_SET;
    if (out->state == CZ_KEY_IS_AUTO)
        return CZ_OK;

    bool valid = false;
    switch (key->kind) {
    case CZ_RULE_CHOICE:
        return read_choice(key, json, &out->number, err);
    case CZ_RULE_PATH:
        return read_path(key, json, out, err);
    case CZ_RULE_RATE:
    case CZ_RULE_SHARED:
        return read_by_group(key, json, out, err);
    case CZ_RULE_BOOLEAN: {
        bool on = false;
        valid = cz_read_boolean(json, &on);
        out->number = on;
        break;
    }
    case CZ_RULE_PAIR:
        valid = is_pair(json) && read_in_range(json->child, key->range, &out->number) &&
                read_in_range(json->child->next, key->range, &out->second);
        break;
    default:
        valid = read_in_range(json, key->range, &out->number);
    }
    return valid ? CZ_OK
                 : expected(key, json, key->range ? key->range->text : "true or false", err);
}

bool cz_key_values_equal(const cz_key_value *a, const cz_key_value *b)
{
    bool equal = a->number == b->number && a->second == b->second && a->list.count == b->list.count;
    for (size_t i = 0; equal && i < a->list.count; i++)
        equal = a->list.values[i] == b->list.values[i];
    return equal && strcmp(a->path, b->path) == 0;
}

cz_phrase cz_json_excerpt(const cJSON *json)
{
    cz_phrase phrase = {"..."};
    if (cJSON_IsNumber(json)) {
        snprintf(phrase.text, sizeof phrase.text, "%s", cz_double_text(json->valuedouble).text);
        return phrase;
    }
    char *text = cJSON_PrintUnformatted(json);
    if (!text)
        return phrase;
    size_t length = strnlen(text, MAX_EXCERPT_NBYTES);
    while (length > 0 && (text[length] & 0xc0) == 0x80)
        length--;
    snprintf(phrase.text, sizeof phrase.text, "%.*s%s", (int)length, text,
             text[length] ? "..." : "");
    cJSON_free(text);
    return phrase;
}

static cz_phrase list_text(const cz_group_rates *list)
{
    cz_phrase phrase = {"["};
    for (size_t i = 0; i < list->count; i++) {
        const size_t length = strlen(phrase.text);
        snprintf(phrase.text + length, sizeof phrase.text - length, "%s%s",
                 cz_double_text(list->values[i]).text, i + 1 < list->count ? ", " : "]");
    }
    return phrase;
}

static cz_phrase path_text(const char *path)
{
    cz_phrase phrase = {"null"};
    cz_string quoted = {0};
    if (cz_json_quote(&quoted, path, NULL) == CZ_OK)
        snprintf(phrase.text, sizeof phrase.text, "%s", quoted.data);
    free(quoted.data);
    return phrase;
}

cz_phrase cz_key_value_text(const cz_key *key, const cz_key_value *value)
{
    if (value->list.count > 0)
        return list_text(&value->list);
    if (key->kind == CZ_RULE_PATH)
        return path_text(value->path);
    cz_phrase phrase;
    const size_t nbytes = sizeof phrase.text;
    if (key->kind == CZ_RULE_BOOLEAN)
        snprintf(phrase.text, nbytes, "%s", value->number != 0 ? "true" : "false");
    else if (key->kind == CZ_RULE_CHOICE)
        snprintf(phrase.text, nbytes, "\"%s\"", cz_choice_name(key->id, (int)value->number));
    else if (key->kind == CZ_RULE_PAIR)
        snprintf(phrase.text, nbytes, "[%s, %s]", cz_double_text(value->number).text,
                 cz_double_text(value->second).text);
    else if (key->range->whole && value->number == floor(value->number))
        snprintf(phrase.text, nbytes, "%.0f", value->number);
    else
        snprintf(phrase.text, nbytes, "%s", cz_double_text(value->number).text);
    return phrase;
}
