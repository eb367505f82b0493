#include "ckpt/formats/native/belongings.h"

#include <fnmatch.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

static bool is_shard_name(const cz_manifest *manifest, cz_shard_kind kind, const char *name)
{
    const char *dash = strchr(name, '-');
    const unsigned long long rank = dash ? strtoull(dash + 1, NULL, 10) : 0;
    return rank < manifest->n_ranks && cz_rank_layout(manifest, kind, rank)->numel > 0 &&
           strcmp(cz_shard_name(kind, rank).text, name) == 0;
}

bool cz_manifest_owns(const cz_manifest *manifest, const char *name)
{
    for (size_t i = 0; i < manifest->n_files; i++) {
        if (strcmp(manifest->files[i].name, name) == 0)
            return true;
    }
    return strcmp(name, CZ_MANIFEST_NAME) == 0 || is_shard_name(manifest, CZ_SHARD_STATE, name) ||
           is_shard_name(manifest, CZ_SHARD_FROZEN, name);
}

static bool looks_like_shard(const char *name)
{
    return fnmatch("state-[0-9]*.h5", name, 0) == 0 || fnmatch("frozen-[0-9]*.h5", name, 0) == 0;
}

/* A folder that is about to be replaced. Start it zeroed, and clear it also after a failure. */
typedef struct contents {
    cz_names names;
    cz_manifest manifest;
    bool has_manifest; /* A sound one. */
    bool is_damaged;   /* It has shard files, but no sound manifest. */
} contents;

/* A link has no contents: it goes, and what it leads to stays whole. */
static cz_status read_contents(const cz_fs *fs, const char *path, contents *out, cz_error *err)
{
    struct stat info;
    bool exists = false;
    CZ_TRY(cz_path_exists(fs, path, &exists, err));
    if (!exists || (lstat(path, &info) == 0 && S_ISLNK(info.st_mode)))
        return CZ_OK;
    CZ_TRY(cz_list_folder(fs, path, &out->names, err));
    const cz_status status = cz_manifest_read(fs, path, &out->manifest, err);
    out->has_manifest = status == CZ_OK;
    for (size_t i = 0; i < out->names.count && !out->has_manifest; i++)
        out->is_damaged |= looks_like_shard(out->names.names[i]);
    return status == CZ_ERR_IO || status == CZ_ERR_MEMORY ? status : CZ_OK;
}

/* `is_taken`: the successor has that name too, which is all that tells a damaged tag's files. */
static bool is_users(const contents *old, const char *name, bool is_taken)
{
    if (strcmp(name, CZ_VACATED_NAME) == 0)
        return false;
    if (old->has_manifest)
        return !cz_manifest_owns(&old->manifest, name);
    return !old->is_damaged || !(is_taken || looks_like_shard(name));
}

static cz_status move_entry(const cz_fs *fs, const char *old, const char *successor,
                            const char *name, cz_error *err)
{
    char *from = NULL;
    char *to = NULL;
    cz_status status;

    CZ_TRY(cz_join(old, name, &from, err));
    CZ_TRY_CLEANUP(cz_join(successor, name, &to, err));
    CZ_TRY_CLEANUP(cz_rename(fs, from, to, err));
    status = cz_sync_folder(fs, successor, err);

cleanup:
    free(to);
    free(from);
    return status;
}

static cz_status hand_over(const cz_fs *fs, const char *old, const char *successor, bool moves,
                           cz_error *err)
{
    contents found = {0};
    cz_status status;

    CZ_TRY_CLEANUP(read_contents(fs, old, &found, err));
    for (size_t i = 0; i < found.names.count; i++) {
        const char *name = found.names.names[i];
        bool is_taken = false;
        if (!is_users(&found, name, false))
            continue;
        CZ_TRY_CLEANUP(cz_name_exists(fs, successor, name, &is_taken, err));
        if (is_taken && is_users(&found, name, true))
            CZ_TRY_CLEANUP(cz_fail(err, CZ_ERR_IO,
                                   "%s/%s is not a file of a czero checkpoint, so it is not "
                                   "replaced; move it away, or save to another folder",
                                   old, name));
        if (moves && !is_taken)
            CZ_TRY_CLEANUP(move_entry(fs, old, successor, name, err));
    }

cleanup:
    cz_manifest_clear(&found.manifest);
    cz_names_clear(&found.names);
    return status;
}

cz_status cz_belongings_check(const cz_fs *fs, const char *old, const char *successor,
                              cz_error *err)
{
    return hand_over(fs, old, successor, false, err);
}

cz_status cz_belongings_move(const cz_fs *fs, const char *old, const char *successor, cz_error *err)
{
    return hand_over(fs, old, successor, true, err);
}
