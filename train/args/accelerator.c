#include "train/args/accelerator.h"

#include <stdlib.h>
#include <string.h>

#include "core/encoding.h"
#include "core/files.h"
#include "core/numbers.h"
#include "zero/config/syntax.h"
#include "zero/config/values.h"

#define FLAG "--accelerator_config"

static bool is_called(const cJSON *member, const char *name)
{
    return strcmp(member->string, name) == 0;
}

/* Whether the key only says how rows and gradients travel between accelerate's processes. */
static bool changes_no_result(const cJSON *member)
{
    static const char *const keys[] = {
        "dispatch_batches", "even_batches",         "use_seedable_sampler",
        "non_blocking",     "use_configured_state", "sync_each_batch",
    };
    for (size_t i = 0; i < CZ_LENGTH(keys); i++) {
        if (is_called(member, keys[i]))
            return true;
    }
    return cJSON_IsNull(member);
}

static void refuse(const cJSON *member, const char *remedy, cz_notes *faults)
{
    cz_notes_add(faults, CZ_ERR_ARGUMENT,
                 FLAG " has \"%.100s\": %.100s, which is not supported; %s", member->string,
                 cz_json_excerpt(member).text, remedy);
}

static void check_accumulation(const cz_train_options *options, const cJSON *block,
                               cz_notes *faults)
{
    for (const cJSON *member = block->child; member; member = member->next) {
        bool on = false;
        if (changes_no_result(member))
            continue;
        if (is_called(member, "num_steps")) {
            if (cJSON_GetNumberValue(member) != (double)options->gradient_accumulation_steps)
                refuse(member, "give that number as --gradient_accumulation_steps", faults);
        } else if (is_called(member, "sync_with_dataloader")) {
            if (!cz_read_boolean(member, &on) || !on)
                refuse(member, "an epoch always ends with a step, so remove it", faults);
        } else if (!is_called(member, "adjust_scheduler")) {
            refuse(member, "remove it", faults);
        }
    }
}

static void read_member(cz_train_options *options, const cJSON *member, cz_notes *faults)
{
    bool on = false;
    if (is_called(member, "split_batches") && cz_read_boolean(member, &on))
        options->split_batches = options->split_batches || on;
    else if (is_called(member, "gradient_accumulation_kwargs") && cJSON_IsObject(member))
        check_accumulation(options, member, faults);
    else if (!changes_no_result(member))
        refuse(member, "correct or remove it", faults);
}

static cz_status parse(const char *value, cJSON **out, cz_error *err)
{
    if (value[strspn(value, " \t\r\n")] == '{')
        return cz_relaxed_json_parse(value, FLAG, out, err);
    cz_string text = {0};
    CZ_TRY(cz_read_text(cz_system_fs(), value, CZ_MIB, &text, err));
    const cz_status status = cz_relaxed_json_parse(text.data, value, out, err);
    free(text.data);
    return status;
}

void cz_accelerator_settle(cz_train_options *options, cz_notes *faults)
{
    if (!options->accelerator_config || strcmp(options->accelerator_config, "None") == 0)
        return;
    cJSON *root = NULL;
    cz_error fault;
    if (parse(options->accelerator_config, &root, &fault) != CZ_OK)
        cz_notes_add(faults, CZ_ERR_ARGUMENT, FLAG " takes a JSON object or file: %s",
                     fault.message);
    else if (!cJSON_IsObject(root))
        cz_notes_add(faults, CZ_ERR_ARGUMENT, FLAG " holds no JSON object; make it one, { ... }");
    else
        for (const cJSON *member = root->child; member; member = member->next)
            read_member(options, member, faults);
    cJSON_Delete(root);
}
