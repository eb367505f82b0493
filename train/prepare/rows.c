#include "train/prepare/rows.h"

#include <stdlib.h>

#include "core/folders.h"
#include "core/numbers.h"
#include "train/prepare/python.h"

#define NOTES_NAME "notes.json" /* _rows.py writes it beside the rows. */
#define MAX_NOTES_NBYTES (64 * CZ_MIB)

/* Adds the cache to the request, which it deletes, and has it done. */
static cz_status run(cJSON *request, const char *source, const char *need, const cz_log *log,
                     char **out, cz_error *err)
{
    cz_python *python = NULL;
    char *cache = NULL;
    cz_python_answer answer = {0};

    cz_status status = cz_python_start(need, log, &python, err);
    if (status == CZ_OK)
        status = cz_prepared_folder("rows", &cache, err);
    if (status == CZ_OK)
        status = cz_python_ask(python, cz_request_add_text(request, "cache", cache), source,
                               &answer, err);
    else
        cJSON_Delete(request);
    if (status == CZ_OK)
        cz_log_message(log, CZ_LOG_INFO, "%s: its rows are kept, one a line, in %s", source,
                       answer.result);
    *out = answer.result;
    cz_error_prefix(status, err, "%s", source);
    free(cache);
    cz_python_stop(python);
    return status;
}

cz_status cz_prepare_file(const char *path, const cz_log *log, char **out, cz_error *err)
{
    cJSON *request = cz_request_add_text(cJSON_CreateObject(), "job", "convert");
    request = cz_request_add_text(request, "file", path);
    return run(request, path, "reading Parquet or Arrow", log, out, err);
}

static cJSON *describe_split(const cz_hub_split *split)
{
    cJSON *json = cz_request_add_text(cJSON_CreateObject(), "name", split->name);
    json = cz_request_add_text(json, "config", split->config);
    json = cz_request_add_text(json, "revision", split->revision);
    json = cz_request_add_text(json, "flag", split->flag);
    const int n_choices = split->choices[1] ? 2 : 1;
    return cz_request_add(json, "choices", cJSON_CreateStringArray(split->choices, n_choices));
}

cz_status cz_prepare_split(const cz_hub_split *split, const cz_log *log, char **out, cz_error *err)
{
    cJSON *request = cz_request_add_text(cJSON_CreateObject(), "job", "fetch");
    request = cz_request_add(request, "split", describe_split(split));
    request = cz_request_add(request, "follows", cJSON_CreateBool(split->follows));
    return run(request, split->name, "--dataset_name", log, out, err);
}

cz_status cz_prepared_classes(const char *rows_path, cJSON **out, cz_error *err)
{
    char *folder = NULL;
    cJSON *notes = NULL;
    *out = NULL;
    CZ_TRY(cz_parent_folder(rows_path, &folder, err));
    const cz_path path = cz_path_in(folder, NOTES_NAME);
    free(folder);
    CZ_TRY(cz_json_load(cz_system_fs(), path.text, MAX_NOTES_NBYTES, &notes, err));
    *out = cJSON_DetachItemFromObjectCaseSensitive(notes, "classes");
    cJSON_Delete(notes);
    return CZ_OK;
}
