/* The value of one key: reading it from JSON, and wording it for messages. */
#ifndef CZ_ZERO_CONFIG_VALUES_H
#define CZ_ZERO_CONFIG_VALUES_H

#include <cjson/cJSON.h>

#include "optim/schedule.h"
#include "zero/config/keys.h"

/* As JSON, with every byte escaped, the longest path still fits in a cz_phrase. */
#define CZ_MAX_CONFIG_PATH_NBYTES 1000

typedef enum cz_key_state {
    CZ_KEY_IS_ABSENT = 0,
    CZ_KEY_IS_AUTO,
    CZ_KEY_IS_SET,
} cz_key_state;

typedef struct cz_key_value {
    cz_key_state state;
    double number; /* Also a boolean, a choice's value, or the first of a pair or a list. */
    double second;
    cz_group_rates list; /* Empty unless rates differ by group. */
    char path[CZ_MAX_CONFIG_PATH_NBYTES + 1];
    size_t line;     /* Of the key in the file; 0 if it is not there. */
    char origin[64]; /* What filled it; empty if the file gave the value. */
} cz_key_value;

/* Reads the state and the numbers of a key that is not a block. A hint, and a feature that is off,
 * stay absent. The message names the key and the remedy, but not the place. */
cz_status cz_key_value_read(const cz_key *key, const cJSON *json, cz_key_value *out, cz_error *err);

bool cz_key_values_equal(const cz_key_value *a, const cz_key_value *b);

/* Whether `json` is true or false, 1 or 0, with or without quotes. */
bool cz_read_boolean(const cJSON *json, bool *out);

/* A part of a message, returned by value. Use its `.text` within the same expression. */
typedef struct cz_phrase {
    char text[2048];
} cz_phrase;

cz_phrase cz_json_excerpt(const cJSON *json);

/* A value that is set, as JSON. */
cz_phrase cz_key_value_text(const cz_key *key, const cz_key_value *value);

#endif
