#include "ckpt/export/export.h"

#include "ckpt/export/copy.h"
#include "ckpt/export/folder.h"
#include "core/dtype.h"
#include "core/memory.h"
#include "core/numbers.h"

typedef struct export_job {
    const char *path;
    cz_export_options options;
    cz_export_extras extras;
    bool is_folder;
    cz_out_plan plan;
    cz_draft draft;
    cz_out_folder folder;
    cz_export_report report;
} export_job;

/* NULL for a folder. */
static const cz_out_format *format_of_file(const char *path)
{
    static const struct {
        const char *ending;
        const cz_out_format *format;
    } formats[] = {
        {".safetensors", &cz_out_safetensors},
        {".bin", &cz_out_torch},
        {".pt", &cz_out_torch},
        {".pth", &cz_out_torch},
        {".h5", &cz_out_hdf5},
    };
    for (size_t i = 0; i < CZ_LENGTH(formats); i++) {
        if (cz_ends_with(path, formats[i].ending))
            return formats[i].format;
    }
    return NULL;
}

bool cz_export_is_file(const char *path)
{
    return format_of_file(path) != NULL;
}

/* What the output replaces does not count as free, since it stays until the end. */
static cz_status check_space(const export_job *j, const char *dir, cz_error *err)
{
    size_t nbytes = j->plan.data_nbytes + j->plan.header_nbytes;
    for (size_t i = 0; j->is_folder && i < j->extras.n_files; i++)
        nbytes += j->extras.files[i].nbytes;
    const size_t free_nbytes = j->draft.fs->free_nbytes(j->draft.fs->context, dir);
    if (nbytes <= free_nbytes)
        return CZ_OK;
    return cz_fail(err, CZ_ERR_IO,
                   "cannot write %s: it needs about %s (%s bytes), and its disk has %s (%s bytes) "
                   "free; free some space, or choose another disk",
                   j->path, cz_bytes_text((double)nbytes).text, cz_count_text(nbytes).text,
                   cz_bytes_text((double)free_nbytes).text, cz_count_text(free_nbytes).text);
}

static cz_status prepare_place(export_job *j, cz_error *err)
{
    char *parent = NULL;
    cz_status status;

    CZ_TRY(cz_parent_folder(j->path, &parent, err));
    CZ_TRY_CLEANUP(cz_draft_make_folders(&j->draft, parent, err));
    const bool goes_inside = j->is_folder && cz_is_folder(j->draft.fs, j->path);
    CZ_TRY_CLEANUP(check_space(j, goes_inside ? j->path : parent, err));
    if (j->is_folder)
        status = cz_out_folder_open(&j->folder, err);

cleanup:
    free(parent);
    return status;
}

static cz_status lay_out_file(export_job *j, size_t index, cz_error *err)
{
    cz_out_file *out = &j->plan.files[index];
    CZ_TRY(cz_export_check_stop(&j->extras, err));
    CZ_TRY(j->is_folder ? cz_out_folder_create(&j->folder, index, &out->file, err)
                        : cz_file_replace(j->draft.fs, j->path, &out->file, err));
    CZ_TRY(j->plan.format->lay_out(out, err));
    j->report.nbytes += cz_file_nbytes(out->file);
    return j->plan.n_files > 1 ? cz_file_park_draft(out->file, err) : CZ_OK;
}

static cz_status finish_file(export_job *j, cz_out_file *out, cz_error *err)
{
    if (j->plan.format->finish)
        CZ_TRY(j->plan.format->finish(out, err));
    CZ_TRY(cz_export_check_stop(&j->extras, err));
    return cz_file_commit(out->file, j->draft.syncs, err);
}

static cz_status report_overflows(export_job *j, cz_error *err)
{
    for (size_t i = 0; i < j->plan.n_tensors; i++) {
        const cz_out_tensor *tensor = &j->plan.tensors[i];
        if (!tensor->has_overflowed)
            continue;
        if (j->extras.refuses_overflow && tensor->entry->kind != CZ_KIND_BUFFER)
            return cz_fail(err, CZ_ERR_ARGUMENT,
                           "\"%s\" has values that are too large for %s; choose a wider dtype",
                           tensor->entry->name, cz_dtype_name(tensor->dtype));
        if (j->report.n_overflowed_tensors++ == 0)
            j->report.first_overflowed = tensor->entry->name;
    }
    return CZ_OK;
}

static cz_status run(export_job *j, cz_table *table, cz_error *err)
{
    const cz_out_format *format = format_of_file(j->path);
    j->is_folder = !format;
    if (j->is_folder)
        format = j->options.safe_serialization ? &cz_out_safetensors : &cz_out_torch;
    if (!j->is_folder || j->extras.is_adapter)
        j->options.max_shard_nbytes = 0;
    CZ_TRY(cz_out_plan_make(table, format, &j->options, &j->plan, err));
    CZ_TRY(prepare_place(j, err));

    for (size_t i = 0; i < j->plan.n_files; i++)
        CZ_TRY(lay_out_file(j, i, err));
    CZ_TRY(cz_export_copy(j->draft.fs, &j->plan, &j->extras, j->draft.syncs, &j->report.n_overflows,
                          err));
    CZ_TRY(report_overflows(j, err));
    for (size_t i = 0; i < j->plan.n_files; i++)
        CZ_TRY(finish_file(j, &j->plan.files[i], err));
    if (j->is_folder) {
        CZ_TRY(cz_export_check_stop(&j->extras, err));
        CZ_TRY(cz_out_folder_commit(&j->folder, err));
    }

    j->report.n_files = j->plan.n_files;
    j->report.n_set_aside = j->folder.n_set_aside;
    return CZ_OK;
}

cz_status cz_export(const cz_fs *fs, cz_table *table, const char *path,
                    const cz_export_options *options, const cz_export_extras *extras,
                    cz_export_report *report, cz_error *err)
{
    export_job j = {.path = path, .options = CZ_EXPORT_OPTIONS_INIT};
    CZ_TRY(cz_sized_read(&j.options, options, "cz_export_options", err));
    if (!j.options.keep_dtypes && !cz_dtype_is_float(j.options.dtype))
        return cz_fail(err, CZ_ERR_ARGUMENT, "cannot export weights as %s; choose a float type",
                       cz_dtype_name(j.options.dtype));
    if (!path || path[0] == '\0')
        return cz_fail(err, CZ_ERR_ARGUMENT,
                       "the output's path is empty; give one, such as model.safetensors");
    if (extras)
        j.extras = *extras;
    j.draft = (cz_draft){.fs = fs, .syncs = !j.options.no_sync};
    j.folder =
        (cz_out_folder){.path = path, .plan = &j.plan, .extras = &j.extras, .draft = &j.draft};

    cz_status status = run(&j, table, err);
    cz_out_plan_clear(&j.plan);
    cz_names_clear(&j.folder.names);
    status = cz_draft_end(&j.draft, status, err);
    if (report && status == CZ_OK)
        *report = j.report;
    return status;
}

cz_status cz_table_export(cz_table *table, const char *path, const cz_export_options *options,
                          cz_error *err)
{
    return cz_export(cz_system_fs(), table, path, options, NULL, NULL, err);
}
