#include "tools/zero_ckpt/salvage.h"

#include <stdlib.h>
#include <string.h>

#include "ckpt/find.h"
#include "ckpt/formats/detect.h"
#include "ckpt/formats/torch/file.h"
#include "ckpt/hf/open.h"
#include "core/text.h"

static cz_status check_shard(const char *path, cz_audit *audit, cz_error *err)
{
    cz_table *table = NULL;
    cz_status status = cz_weights_open_file(cz_system_fs(), path, &table, err);
    if (status == CZ_OK)
        status = cz_table_verify(table, audit, err);
    else
        audit->n_files++;
    cz_table_close(table);
    return status;
}

static cz_status check_if_states(const char *path, cz_audit *audit, cz_error *err)
{
    if (!cz_ends_with(path, "_states.pt"))
        return CZ_OK;
    cz_torch_file *file = NULL;
    audit->n_files++;
    CZ_TRY(cz_torch_open(cz_system_fs(), path, &file, err));
    const cz_status status = cz_torch_verify(file, audit, err);
    cz_torch_close(file);
    return status;
}

static cz_status check_tag(const char *dir, cz_audit *audit, cz_error *err)
{
    cz_names names = {0};
    cz_status status = cz_list_folder(cz_system_fs(), dir, &names, err);
    for (size_t i = 0; i < names.count && status == CZ_OK; i++) {
        char *path = NULL;
        status = cz_join(dir, names.names[i], &path, err);
        if (status == CZ_OK)
            status = cz_audit_note(audit, check_if_states(path, audit, err), err);
        free(path);
    }
    cz_names_clear(&names);
    return status;
}

static cz_status check_if_index(const char *path, cz_audit *audit, cz_error *err)
{
    cz_names shards = {0};
    cz_status status = cz_weights_shard_paths(cz_system_fs(), path, &shards, err);
    for (size_t i = 0; i < shards.count && status == CZ_OK; i++)
        status = cz_audit_note(audit, check_shard(shards.names[i], audit, err), err);
    cz_names_clear(&shards);
    return status;
}

static cz_status check_files(const char *path, const char *tag, cz_audit *audit, cz_error *err)
{
    const cz_fs *fs = cz_system_fs();
    const char *weights = cz_weights_in_folder(fs, path);
    char *inner = NULL;
    cz_status status = cz_find_tag(fs, path, tag, &inner, err);
    if (status == CZ_OK) {
        status = check_tag(inner, audit, err);
    } else if (status == CZ_ERR_NOT_FOUND && !tag) {
        if (weights)
            CZ_TRY(cz_join(path, weights, &inner, err));
        status = check_if_index(inner ? inner : path, audit, err);
    }
    free(inner);
    return status;
}

cz_status cz_salvage(const char *path, const char *tag, const char *cause, cz_audit *audit,
                     cz_error *err)
{
    CZ_TRY(check_files(path, tag, audit, err));
    for (size_t i = 0; i < audit->faults.count; i++) {
        if (strstr(cause, audit->faults.names[i]))
            return CZ_OK;
    }
    if (audit->faults.count == 0)
        return CZ_OK;
    audit->n_files++; /* The fault is in the index, or is a missing file. */
    return cz_names_add(&audit->faults, cause, err);
}
