#include "ckpt/formats/torch/value.h"

#include <string.h>

#include "ckpt/formats/torch/node.h"
#include "core/dtype.h"

static bool is(const cz_value *value, int type)
{
    return value && value->type == type;
}

static const cz_instance *instance_of(const cz_value *value)
{
    return cz_node_is_container(value) ? value->instance : NULL;
}

cz_value_type cz_value_type_of(const cz_value *value)
{
    if (is(value, CZ_NODE_CLASS))
        return CZ_VALUE_OBJECT;
    if (is(value, CZ_NODE_STORAGE))
        return CZ_VALUE_OTHER;
    return value ? (cz_value_type)value->type : CZ_VALUE_NONE;
}

bool cz_value_size(const cz_value *value, size_t *out)
{
    if (!(is(value, CZ_VALUE_INT) || is(value, CZ_VALUE_BOOL)) || value->integer < 0)
        return false;
    *out = (size_t)value->integer;
    return true;
}

bool cz_value_number(const cz_value *value, double *out)
{
    if (is(value, CZ_VALUE_FLOAT))
        *out = value->number;
    else if (is(value, CZ_VALUE_INT) || is(value, CZ_VALUE_BOOL))
        *out = (double)value->integer;
    else
        return false;
    return true;
}

const char *cz_value_text(const cz_value *value)
{
    return is(value, CZ_VALUE_TEXT) ? value->text : NULL;
}

bool cz_value_shape(const cz_value *value, cz_shape *out)
{
    *out = (cz_shape){0};
    if (!is(value, CZ_VALUE_LIST) || value->count > CZ_MAX_DIMS)
        return false;
    for (; out->n_dims < value->count; out->n_dims++) {
        if (!cz_value_size(value->items[out->n_dims], &out->dims[out->n_dims]))
            return false;
    }
    return cz_shape_is_valid(out);
}

size_t cz_value_count(const cz_value *value)
{
    if (is(value, CZ_VALUE_DICT))
        return value->count / 2;
    return is(value, CZ_VALUE_LIST) ? value->count : 0;
}

const cz_value *cz_value_item(const cz_value *value, size_t index)
{
    if (index >= cz_value_count(value))
        return NULL;
    return value->items[is(value, CZ_VALUE_DICT) ? 2 * index + 1 : index];
}

const cz_value *cz_value_key(const cz_value *dict, size_t index)
{
    return is(dict, CZ_VALUE_DICT) && index < cz_value_count(dict) ? dict->items[2 * index] : NULL;
}

/* From the end, since a key that is set twice keeps its last item. */
static const cz_value *find_item(const cz_value *dict, const char *key)
{
    for (size_t i = is(dict, CZ_VALUE_DICT) ? cz_value_count(dict) : 0; i-- > 0;) {
        const char *text = cz_value_text(cz_value_key(dict, i));
        if (text && strcmp(text, key) == 0)
            return cz_value_item(dict, i);
    }
    return NULL;
}

const cz_value *cz_value_get(const cz_value *value, const char *key)
{
    const cz_value *found = find_item(value, key);
    const cz_instance *instance = instance_of(value);
    if (found || !instance)
        return found;
    if (!is(instance->state, CZ_VALUE_LIST))
        return find_item(instance->state, key);
    /* The state of a class with slots is a pair: its __dict__, then the slots. */
    found = find_item(cz_value_item(instance->state, 1), key);
    return found ? found : find_item(cz_value_item(instance->state, 0), key);
}

const cz_value *cz_value_arguments(const cz_value *object)
{
    const cz_instance *instance = instance_of(object);
    return instance ? instance->arguments : NULL;
}
