/* What a pickle holds, as data. Nothing in it is ever run: a call of an unknown class is an object
 * that keeps its arguments and its state. Values may be shared, and may contain themselves.
 *
 * Every function accepts NULL and values of other types, and then gives NULL, 0 or false. */
#ifndef CZ_CKPT_FORMATS_TORCH_VALUE_H
#define CZ_CKPT_FORMATS_TORCH_VALUE_H

#include <czero/core.h>

typedef struct cz_value cz_value;

typedef enum cz_value_type {
    CZ_VALUE_NONE = 0, /* Python's None, or NULL. */
    CZ_VALUE_BOOL,
    CZ_VALUE_INT,
    CZ_VALUE_FLOAT,
    CZ_VALUE_TEXT,
    CZ_VALUE_LIST,   /* Also a tuple, a set and a torch.Size. */
    CZ_VALUE_DICT,   /* Also an OrderedDict, and any object that had items set. */
    CZ_VALUE_TENSOR, /* Also a Parameter or another subclass. See cz_torch_describe(). */
    CZ_VALUE_OBJECT, /* An instance, or a class or function itself, such as torch.float16. */
    CZ_VALUE_OTHER,  /* Bytes, or an integer of more than 64 bits. */
} cz_value_type;

cz_value_type cz_value_type_of(const cz_value *value);

/* An integer from 0 up, or a bool. */
bool cz_value_size(const cz_value *value, size_t *out);
/* A float, an integer or a bool. */
bool cz_value_number(const cz_value *value, double *out);
/* NULL also for a text that holds a NUL or is not UTF-8. */
const char *cz_value_text(const cz_value *value);
/* A list of sizes that makes a valid shape. */
bool cz_value_shape(const cz_value *value, cz_shape *out);

/* The items of a list or a dict, in their order. Each of these takes constant time. */
size_t cz_value_count(const cz_value *value);
const cz_value *cz_value_item(const cz_value *value, size_t index);
const cz_value *cz_value_key(const cz_value *dict, size_t index);

/* A dict's item or an object's attribute. It walks the keys: iterate over large dicts instead. */
const cz_value *cz_value_get(const cz_value *value, const char *key);

/* The list of the arguments that would make an object. */
const cz_value *cz_value_arguments(const cz_value *object);

#endif
