/* What the readers of the parts of a tokenizer.json share. */
#ifndef CZ_TRAIN_TOKENIZER_DEFINITION_H
#define CZ_TRAIN_TOKENIZER_DEFINITION_H

#include <string.h>

#include "core/json.h"

#define cz_refuse_in_tokenizer(what, name, err)                                                    \
    cz_fail((err), CZ_ERR_UNSUPPORTED,                                                             \
            "%s \"%s\" is not supported; name another tokenizer with --tokenizer_name, or "        \
            "tokenize the data beforehand, as rows of input_ids",                                  \
            (what), (name))

static inline const char *cz_string_at(const cJSON *object, const char *key, const char *otherwise)
{
    const char *text = cJSON_GetStringValue(cz_json_get(object, key));
    return text ? text : otherwise;
}

static inline bool cz_flag_at(const cJSON *object, const char *key, bool otherwise)
{
    const cJSON *value = cz_json_get(object, key);
    return cJSON_IsBool(value) ? cJSON_IsTrue(value) : otherwise;
}

/* Whether a value is anything but absent, null, false, 0 or "". */
static inline bool cz_is_set(const cJSON *value)
{
    if (!value)
        return false;
    if (cJSON_IsString(value))
        return value->valuestring[0] != '\0';
    if (cJSON_IsNumber(value))
        return value->valuedouble != 0;
    return !cJSON_IsNull(value) && !cJSON_IsFalse(value);
}

static inline const char *cz_type_of(const cJSON *component)
{
    return cz_string_at(component, "type", "none");
}

static inline bool cz_has_type(const cJSON *component, const char *type)
{
    return strcmp(cz_type_of(component), type) == 0;
}

/* The first item of the list at `key`, or NULL. */
static inline const cJSON *cz_first_member(const cJSON *component, const char *key)
{
    return cJSON_GetArrayItem(cz_json_get(component, key), 0);
}

#endif
