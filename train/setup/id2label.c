#include "train/setup/id2label.h"

#include <stdio.h>
#include <string.h>

#include "ckpt/hf/model_config.h"
#include "core/json.h"
#include "core/memory.h"

#define MAX_ID_DIGITS 9

/* Leaves the members of id2label in `by_id`, which has room for as many. */
static bool sort_members(const cJSON *id2label, size_t count, const cJSON **by_id)
{
    for (const cJSON *member = id2label->child; member; member = member->next) {
        const size_t n_digits = strspn(member->string, "0123456789");
        if (n_digits == 0 || n_digits > MAX_ID_DIGITS || member->string[n_digits] != '\0')
            return false;
        const size_t id = strtoul(member->string, NULL, 10);
        if (id >= count || by_id[id] || !(cJSON_IsString(member) || cJSON_IsNumber(member)))
            return false;
        by_id[id] = member;
    }
    return true;
}

static cz_status add_members(const cJSON *id2label, const char *path, cz_names *out, cz_error *err)
{
    const size_t count = (size_t)cJSON_GetArraySize(id2label);
    const cJSON **by_id = NULL;
    cz_status status = CZ_OK;
    CZ_TRY(CZ_NEW(by_id, count, err));
    if (!cJSON_IsObject(id2label) || !sort_members(id2label, count, by_id))
        status = cz_fail(err, CZ_ERR_FORMAT,
                         "%s: id2label does not give one name to each number from 0 to %zu; make "
                         "it like {\"0\": \"no\", \"1\": \"yes\"}",
                         path, count - 1);
    for (size_t id = 0; id < count && status == CZ_OK; id++) {
        const char *name = cJSON_GetStringValue(by_id[id]);
        const cz_label number = cz_double_text(cJSON_GetNumberValue(by_id[id]));
        status = cz_names_add(out, name ? name : number.text, err);
    }
    free(by_id);
    return status;
}

cz_status cz_id2label_read(const char *config_path, size_t n_labels, cz_names *out, cz_error *err)
{
    cJSON *config = NULL;
    CZ_TRY(cz_json_load_masked(cz_system_fs(), config_path, CZ_MAX_CONFIG_NBYTES, &config, err));
    const cJSON *id2label = cz_json_get(config, "id2label");
    const bool has_names = id2label && id2label->child;
    cz_status status = has_names ? add_members(id2label, config_path, out, err) : CZ_OK;
    cJSON_Delete(config);
    for (size_t id = 0; !has_names && id < n_labels && status == CZ_OK; id++) {
        cz_label name;
        snprintf(name.text, sizeof name.text, "LABEL_%zu", id);
        status = cz_names_add(out, name.text, err);
    }
    return status;
}

cz_status cz_id2label_to_json(const cz_names *labels, cz_string *id2label, cz_string *label2id,
                              cz_error *err)
{
    for (size_t id = 0; id < labels->count; id++) {
        const char *joint = id == 0 ? "{" : ",";
        CZ_TRY(cz_string_format(id2label, err, "%s\n    \"%zu\": ", joint, id));
        CZ_TRY(cz_json_quote(id2label, labels->names[id], err));
        CZ_TRY(cz_string_format(label2id, err, "%s\n    ", joint));
        CZ_TRY(cz_json_quote(label2id, labels->names[id], err));
        CZ_TRY(cz_string_format(label2id, err, ": %zu", id));
    }
    CZ_TRY(cz_string_format(id2label, err, "\n  }"));
    return cz_string_format(label2id, err, "\n  }");
}
