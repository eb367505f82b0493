#include "train/output/metrics_log.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "core/folders.h"
#include "core/json.h"
#include "core/numbers.h"

#define MAX_LOG_NBYTES (4 * CZ_GIB)

/* The length of the whole lines at the start of `text` whose steps are below `first_step`. */
static size_t earlier_nbytes(const cz_string *text, uint64_t first_step, uint64_t *last_step)
{
    if (first_step == CZ_METRICS_LOG_KEEP_ALL)
        return text->length;
    size_t kept = 0;
    for (const char *end; (end = memchr(text->data + kept, '\n', text->length - kept));) {
        const size_t nbytes = (size_t)(end - text->data) + 1 - kept;
        cJSON *line = NULL;
        size_t step = 0;
        const bool is_earlier =
            cz_json_parse(text->data + kept, nbytes, "", 1, &line, NULL) == CZ_OK &&
            cz_json_size(cz_json_get(line, "step"), &step) && step < first_step;
        cJSON_Delete(line);
        if (!is_earlier)
            break;
        kept += nbytes;
        *last_step = step;
    }
    return kept;
}

cz_status cz_metrics_log_open(cz_metrics_log *log, const char *dir, const char *name,
                              uint64_t first_step, cz_error *err)
{
    const cz_fs *fs = cz_system_fs();
    cz_string old = {0};
    cz_status status;

    CZ_TRY(cz_join(dir, name, &log->path, err));
    CZ_TRY(cz_format(&log->previous_path, err, "%s" CZ_METRICS_LOG_PREVIOUS, log->path));
    /* The run that set this aside committed nothing, so its own lines belong to no checkpoint. */
    if (cz_is_file(fs, log->previous_path))
        CZ_TRY(cz_rename(fs, log->previous_path, log->path, err));
    if (cz_is_file(fs, log->path)) {
        CZ_TRY(cz_read_bytes(fs, log->path, MAX_LOG_NBYTES, &old, err));
        CZ_TRY_CLEANUP(cz_rename(fs, log->path, log->previous_path, err));
    }
    CZ_TRY_CLEANUP(cz_file_create(fs, log->path, &log->file, err));
    const size_t kept_nbytes = old.data ? earlier_nbytes(&old, first_step, &log->kept_step) : 0;
    CZ_TRY_CLEANUP(cz_file_write(log->file, 0, old.data, kept_nbytes, err));
    CZ_TRY_CLEANUP(cz_metrics_log_sync(log, err));
    CZ_TRY_CLEANUP(cz_sync_folder(fs, dir, err));
    if (old.data && kept_nbytes == old.length)
        status = cz_remove_tree(fs, log->previous_path, err);

cleanup:
    free(old.data);
    return status;
}

cz_status cz_metrics_log_append(cz_metrics_log *log, const char *line, cz_error *err)
{
    return cz_file_write(log->file, cz_file_nbytes(log->file), line, strlen(line), err);
}

cz_status cz_metrics_log_sync(const cz_metrics_log *log, cz_error *err)
{
    const bool has_lines = log->file && cz_file_nbytes(log->file) > 0;
    return has_lines ? cz_file_sync(log->file, err) : CZ_OK;
}

cz_status cz_metrics_log_close(cz_metrics_log *log, cz_error *err)
{
    const bool has_lines = log->file && cz_file_nbytes(log->file) > 0;
    const cz_status status = has_lines ? cz_file_commit(log->file, false, err) : CZ_OK;
    cz_file_close(log->file);
    free(log->previous_path);
    free(log->path);
    *log = (cz_metrics_log){0};
    return status;
}

cz_label cz_metrics_log_number(double value)
{
    return isfinite(value) ? cz_double_text(value) : (cz_label){"null"};
}
