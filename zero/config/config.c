#include "zero/config/config.h"

#include <stdio.h>
#include <string.h>

#include "core/encoding.h"
#include "core/files.h"
#include "core/memory.h"
#include "core/numbers.h"
#include "zero/config/reader.h"
#include "zero/config/rules.h"
#include "zero/config/syntax.h"

#define MAX_CONFIG_NBYTES CZ_MIB

static cz_status read_text(cz_config *config, const char *text, cz_error *err)
{
    cJSON *root = NULL;
    CZ_TRY(cz_relaxed_json_parse(text, config->name, &root, err));
    cz_notes faults = {0};
    if (cJSON_IsObject(root))
        cz_config_read(config, root, &faults);
    else
        cz_notes_add(&faults, CZ_ERR_FORMAT,
                     "%s does not hold a JSON object, { ... }; check that it is a DeepSpeed config",
                     config->name);
    cJSON_Delete(root);
    cz_config_check(config, &faults);
    /* A config that gets as far as its ranks hears of this there, with their number. */
    if (faults.n_notes > 0)
        cz_config_check_batch(config, &faults);
    cz_config_review(config);
    return cz_notes_raise(&faults, err);
}

static cz_status create(const char *name, const char *text, cz_config **out, cz_error *err)
{
    cz_config *config = NULL;
    CZ_TRY(CZ_NEW(config, 1, err));
    cz_status status = cz_format(&config->name, err, "%s", name);
    if (status == CZ_OK)
        status = read_text(config, text, err);
    if (status == CZ_OK)
        *out = config;
    else
        cz_config_destroy(config);
    return status;
}

cz_status cz_config_load(const char *path, cz_config **out, cz_error *err)
{
    *out = NULL;
    cz_string text = {0};
    CZ_TRY(cz_read_text(cz_system_fs(), path, MAX_CONFIG_NBYTES, &text, err));
    const cz_status status = create(path, text.data, out, err);
    free(text.data);
    return status;
}

cz_status cz_config_parse(const char *json, cz_config **out, cz_error *err)
{
    static const char name[] = "the config";
    *out = NULL;
    const size_t nbytes = strlen(json);
    if (nbytes > MAX_CONFIG_NBYTES)
        return cz_fail(err, CZ_ERR_FORMAT,
                       "%s has %s, and the limit is %s; check that it is a DeepSpeed config", name,
                       cz_bytes_text((double)nbytes).text, cz_bytes_text(MAX_CONFIG_NBYTES).text);
    cz_string text = {0};
    cz_status status;
    CZ_TRY_CLEANUP(cz_string_append(&text, json, nbytes, err));
    CZ_TRY_CLEANUP(cz_decode_text(&text, name, err));
    status = create(name, text.data, out, err);

cleanup:
    free(text.data);
    return status;
}

void cz_config_destroy(cz_config *config)
{
    if (!config)
        return;
    free(config->name);
    free(config);
}

const char *cz_config_warnings(const cz_config *config)
{
    return config->warnings.text;
}

cz_status cz_config_find_key(const char *path, const cz_key **out, cz_error *err)
{
    const char *dot = strrchr(path, '.');
    const char *name = dot ? dot + 1 : path;
    cz_phrase block;
    snprintf(block.text, sizeof block.text, "%.*s", dot ? (int)(dot - path) : 0, path);
    *out = cz_key_find(block.text, name);
    if (*out && (*out)->kind != CZ_RULE_BLOCK && (*out)->kind != CZ_RULE_OPEN_BLOCK)
        return CZ_OK;
    if (*out)
        return cz_fail(err, CZ_ERR_ARGUMENT, "%s is a block; fill its keys one by one", path);
    const cz_key *meant = cz_key_nearest(block.text, name);
    if (meant)
        return cz_fail(err, CZ_ERR_ARGUMENT, "a config has no key \"%s\"; did you mean %s?", path,
                       meant->path);
    return cz_fail(err, CZ_ERR_ARGUMENT,
                   "a config has no key \"%s\"; give a whole path, such as optimizer.params.lr",
                   path);
}

const char *cz_config_get(cz_config *config, const char *key)
{
    const cz_key *found = NULL;
    if (strcmp(key, cz_key_of(CZ_KEY_OPTIMIZER)->path) == 0)
        return cz_config_is_set(config, CZ_KEY_OPTIMIZER) ? "true" : NULL;
    if (cz_config_find_key(key, &found, NULL) != CZ_OK || found->id == CZ_KEY_NONE)
        return NULL;
    if (!cz_config_is_set(config, found->id))
        return cz_config_is_auto(config, found->id) ? "\"auto\"" : NULL;
    config->answer = cz_key_value_text(cz_key_of(found->id), &config->values[found->id]);
    return config->answer.text;
}

static cz_status parse_value(const cz_key *key, const char *text, const char *origin,
                             cz_key_value *out, cz_error *err)
{
    cJSON *json = NULL;
    CZ_TRY(cz_relaxed_json_parse(text, origin, &json, err));
    const cz_status status = cz_key_value_read(key, json, out, err);
    cJSON_Delete(json);
    cz_error_prefix(status, err, "%s", origin);
    return status;
}

cz_status cz_config_fill(cz_config *config, const char *key, const char *json_value,
                         const char *origin, cz_error *err)
{
    const char *source = origin && *origin ? origin : "cz_config_fill()";
    const cz_key *found = NULL;
    cz_key_value value;
    CZ_TRY(cz_config_find_key(key, &found, err));
    CZ_TRY(parse_value(found, json_value, source, &value, err));
    if (value.state != CZ_KEY_IS_SET)
        return CZ_OK;

    cz_key_value *held = &config->values[found->id];
    if (held->state == CZ_KEY_IS_SET) {
        if (cz_key_values_equal(held, &value))
            return CZ_OK;
        return cz_fail(err, CZ_ERR_CONFIG,
                       "%s, but %s makes it %s; drop one of them, or make the key \"auto\"",
                       cz_config_describe(config, found->id).text, source,
                       cz_key_value_text(found, &value).text);
    }
    value.line = held->line;
    snprintf(value.origin, sizeof value.origin, "%s", source);
    *held = value;
    cz_config_review(config);
    return CZ_OK;
}
