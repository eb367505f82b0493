#include "train/output/metrics_log.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "core/folders.h"
#include "core/json.h"
#include "core/numbers.h"

#define MAX_JOURNAL_NBYTES (4 * CZ_GIB)

/* The length of the whole lines at the start of `text` whose steps are below `first_step`. */
static size_t earlier_nbytes(const cz_string *text, uint64_t first_step, uint64_t *last_step)
{
    if (first_step == CZ_JOURNAL_KEEP_ALL)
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

cz_status cz_journal_open(cz_journal *journal, const char *dir, const char *name,
                          uint64_t first_step, cz_error *err)
{
    const cz_fs *fs = cz_system_fs();
    cz_string old = {0};
    cz_status status;

    CZ_TRY(cz_join(dir, name, &journal->path, err));
    CZ_TRY(cz_format(&journal->previous_path, err, "%s" CZ_JOURNAL_PREVIOUS, journal->path));
    /* The run that set this aside committed nothing, so its own lines belong to no checkpoint. */
    if (cz_is_file(fs, journal->previous_path))
        CZ_TRY(cz_rename(fs, journal->previous_path, journal->path, err));
    if (cz_is_file(fs, journal->path)) {
        CZ_TRY(cz_read_bytes(fs, journal->path, MAX_JOURNAL_NBYTES, &old, err));
        CZ_TRY_CLEANUP(cz_rename(fs, journal->path, journal->previous_path, err));
    }
    CZ_TRY_CLEANUP(cz_file_create(fs, journal->path, &journal->file, err));
    const size_t kept_nbytes = old.data ? earlier_nbytes(&old, first_step, &journal->kept_step) : 0;
    CZ_TRY_CLEANUP(cz_file_write(journal->file, 0, old.data, kept_nbytes, err));
    CZ_TRY_CLEANUP(cz_journal_sync(journal, err));
    CZ_TRY_CLEANUP(cz_sync_folder(fs, dir, err));
    if (old.data && kept_nbytes == old.length)
        status = cz_remove_tree(fs, journal->previous_path, err);

cleanup:
    free(old.data);
    return status;
}

cz_status cz_journal_append(cz_journal *journal, const char *line, cz_error *err)
{
    return cz_file_write(journal->file, cz_file_nbytes(journal->file), line, strlen(line), err);
}

cz_status cz_journal_sync(const cz_journal *journal, cz_error *err)
{
    const bool has_lines = journal->file && cz_file_nbytes(journal->file) > 0;
    return has_lines ? cz_file_sync(journal->file, err) : CZ_OK;
}

cz_status cz_journal_close(cz_journal *journal, cz_error *err)
{
    const bool has_lines = journal->file && cz_file_nbytes(journal->file) > 0;
    const cz_status status = has_lines ? cz_file_commit(journal->file, false, err) : CZ_OK;
    cz_file_close(journal->file);
    free(journal->previous_path);
    free(journal->path);
    *journal = (cz_journal){0};
    return status;
}

cz_label cz_journal_number(double value)
{
    return isfinite(value) ? cz_double_text(value) : (cz_label){"null"};
}
