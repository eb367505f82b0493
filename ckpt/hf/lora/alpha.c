#include "ckpt/hf/lora/alpha.h"

#include <ctype.h>
#include <math.h>
#include <regex.h>
#include <stdlib.h>
#include <string.h>

#include "ckpt/hf/names.h"
#include "core/numbers.h"

#define PEFT_DEFAULT 8 /* Of both r and lora_alpha. */
#define MAX_ALPHA 1e30

static bool is_alpha(const cJSON *value)
{
    return value && cJSON_IsNumber(value) && fabs(value->valuedouble) <= MAX_ALPHA;
}

/* Appends Python's expression in POSIX's words. Not `*valid` if it uses what they do not share. */
static cz_status translate(const char *key, cz_string *out, bool *valid, cz_error *err)
{
    bool in_set = false;
    *valid = strlen(key) <= CZ_MAX_NAME_LENGTH && !strchr(key, '{') && !strstr(key, "(?") &&
             !strstr(key, "+?") && !strstr(key, "++");
    for (const char *c = key; *c && *valid; c++) {
        if (*c != '\\') {
            in_set = *c == '[' || (in_set && *c != ']');
            CZ_TRY(cz_string_append(out, c, 1, err));
            continue;
        }
        c++;
        const char *set = *c == 'd' ? "0-9" : *c == 'w' ? "A-Za-z0-9_" : NULL;
        if (set)
            CZ_TRY(cz_string_format(out, err, in_set ? "%s" : "[%s]", set));
        else if (*c == '.' || (!in_set && ispunct((unsigned char)*c) && !strchr("^]", *c)))
            CZ_TRY(cz_string_format(out, err, in_set ? "%c" : "[%c]", *c));
        else
            *valid = false;
        if (!*c)
            break;
    }
    return CZ_OK;
}

/* Gives the item's alpha to the modules that match its key and have none yet. */
static cz_status apply_pattern(const cz_adapter *adapter, const cJSON *item,
                               cz_lora_module *modules, size_t n_modules, cz_error *err)
{
    cz_string text = {0};
    bool valid = false;
    regex_t pattern;
    cz_status status;

    CZ_TRY_CLEANUP(cz_string_format(&text, err, "^(.*[.])?("));
    CZ_TRY_CLEANUP(translate(item->string, &text, &valid, err));
    CZ_TRY_CLEANUP(cz_string_format(&text, err, ")$"));
    if (!valid || !is_alpha(item) || regcomp(&pattern, text.data, REG_EXTENDED | REG_NOSUB) != 0)
        CZ_TRY_CLEANUP(cz_fail(err, CZ_ERR_UNSUPPORTED,
                               "%s: czero cannot follow \"%s\" in alpha_pattern; give it a number, "
                               "and use no more than . * + ? | ^ $ () [] \\d and \\w in the key",
                               adapter->config_path, item->string));
    for (size_t i = 0; i < n_modules; i++) {
        if (isnan(modules[i].scale) && regexec(&pattern, modules[i].name, 0, NULL, 0) == 0)
            modules[i].scale = item->valuedouble;
    }
    regfree(&pattern);

cleanup:
    free(text.data);
    return status;
}

static size_t rank_of(const cz_lora_module *module)
{
    return module->a->shape.dims[0] / cz_max(1, module->n_experts);
}

/* A rank that the config does not explain shows that it is another adapter's. */
static cz_status check_rank(const cz_adapter *adapter, const cz_lora_module *module, cz_error *err)
{
    const size_t rank = rank_of(module);
    const cJSON *pattern = cz_json_get(adapter->config, "rank_pattern");
    size_t declared = PEFT_DEFAULT;
    cz_json_size(cz_json_get(adapter->config, "r"), &declared);
    for (const cJSON *item = pattern ? pattern->child : NULL; item && declared != rank;
         item = item->next)
        cz_json_size(item, &declared);
    if (declared == rank)
        return CZ_OK;
    return cz_fail(
        err, CZ_ERR_FORMAT,
        "\"%s\" has rank %zu, which is in neither r nor rank_pattern of %s; use the file "
        "that was saved with this checkpoint",
        module->a->name, rank, adapter->config_path);
}

cz_status cz_lora_set_scales(const cz_adapter *adapter, cz_lora_module *modules, size_t n_modules,
                             cz_error *err)
{
    const cJSON *alpha = cz_json_get(adapter->config, "lora_alpha");
    const cJSON *pattern = cz_json_get(adapter->config, "alpha_pattern");
    if ((alpha && !is_alpha(alpha)) || (pattern && pattern->child && !cJSON_IsObject(pattern)))
        return cz_fail(err, CZ_ERR_FORMAT,
                       "%s: lora_alpha must be a number, and alpha_pattern an object; use the file "
                       "that PEFT saved",
                       adapter->config_path);
    for (size_t i = 0; i < n_modules; i++)
        modules[i].scale = NAN;
    for (const cJSON *item = pattern ? pattern->child : NULL; item; item = item->next)
        CZ_TRY(apply_pattern(adapter, item, modules, n_modules, err));

    const bool is_stabilized = cJSON_IsTrue(cz_json_get(adapter->config, "use_rslora"));
    for (cz_lora_module *module = modules; module < modules + n_modules; module++) {
        CZ_TRY(check_rank(adapter, module, err));
        const double rank = (double)rank_of(module);
        if (isnan(module->scale))
            module->scale = alpha ? alpha->valuedouble : PEFT_DEFAULT;
        module->scale /= is_stabilized ? sqrt(rank) : rank;
    }
    return CZ_OK;
}
