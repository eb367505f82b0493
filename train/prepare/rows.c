#include "train/prepare/rows.h"

#include <stdlib.h>

#include "core/folders.h"
#include "train/prepare/python.h"

/* Ends the request with its job and the cache, and has it done. */
static cz_status run(cz_string *request, const char *job, const char *source, const char *need,
                     const cz_log *log, char **out, cz_error *err)
{
    cz_python *python = NULL;
    char *cache = NULL;
    cz_python_answer answer = {0};
    cz_status status;

    CZ_TRY_CLEANUP(cz_python_start(need, log, &python, err));
    CZ_TRY_CLEANUP(cz_prepared_folder("rows", &cache, err));
    CZ_TRY_CLEANUP(cz_request_add(request, "cache", cache, err));
    CZ_TRY_CLEANUP(cz_string_format(request, err, "\"job\": \"%s\"}", job));
    CZ_TRY_CLEANUP(cz_python_ask(python, request, source, &answer, err));
    cz_log_message(log, CZ_LOG_INFO, "%s: its rows are kept, one a line, in %s", source,
                   answer.result);

cleanup:
    *out = answer.result;
    cz_error_prefix(status, err, "%s", source);
    free(cache);
    cz_python_stop(python);
    return status;
}

static cz_status describe_file(const char *path, cz_string *request, cz_error *err)
{
    CZ_TRY(cz_string_format(request, err, "{"));
    return cz_request_add(request, "file", path, err);
}

cz_status cz_prepare_file(const char *path, const cz_log *log, char **out, cz_error *err)
{
    cz_string request = {0};
    cz_status status = describe_file(path, &request, err);
    if (status == CZ_OK)
        status = run(&request, "convert", path, "reading Parquet or Arrow", log, out, err);
    free(request.data);
    return status;
}

static cz_status describe_split(const cz_hub_split *split, cz_string *request, cz_error *err)
{
    CZ_TRY(cz_string_format(request, err, "{\"split\": {"));
    CZ_TRY(cz_request_add(request, "name", split->name, err));
    CZ_TRY(cz_request_add(request, "config", split->config, err));
    CZ_TRY(cz_request_add(request, "revision", split->revision, err));
    CZ_TRY(cz_request_add(request, "flag", split->flag, err));
    CZ_TRY(cz_string_format(request, err, "\"choices\": ["));
    for (size_t i = 0; i < 2 && split->choices[i]; i++) {
        CZ_TRY(cz_string_format(request, err, "%s", i > 0 ? ", " : ""));
        CZ_TRY(cz_json_quote(request, split->choices[i], err));
    }
    return cz_string_format(request, err, "]}, \"follows\": %s, ",
                            split->follows ? "true" : "false");
}

cz_status cz_prepare_split(const cz_hub_split *split, const cz_log *log, char **out, cz_error *err)
{
    cz_string request = {0};
    cz_status status = describe_split(split, &request, err);
    if (status == CZ_OK)
        status = run(&request, "fetch", split->name, "--dataset_name", log, out, err);
    free(request.data);
    return status;
}
