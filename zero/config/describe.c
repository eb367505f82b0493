/* Words a key's value and its source for a message. */
#include <stdio.h>

#include "zero/config/config.h"

cz_phrase cz_config_describe(const cz_config *config, cz_key_id id)
{
    const cz_key *key = cz_key_of(id);
    const cz_key_value *value = &config->values[id];
    cz_phrase phrase;
    if (*value->origin)
        snprintf(phrase.text, sizeof phrase.text, "%s is %.64s (from %s)", key->path,
                 cz_key_value_text(key, value).text, value->origin);
    else
        snprintf(phrase.text, sizeof phrase.text, "%s is %.64s (%.400s, line %zu)", key->path,
                 cz_key_value_text(key, value).text, config->name, value->line);
    return phrase;
}
