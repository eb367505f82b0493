/* A dataset for each name, so that h5py finds it as file[name]. Slashes therefore make groups. */
#include <string.h>

#include "ckpt/export/plan.h"
#include "ckpt/formats/hdf5/file.h"

#define MAX_NAME_NBYTES 32768 /* A link must fit in a header message, which ends at 64 KiB. */

typedef struct layout {
    cz_out_file *out;
    const char *refused;
    const char *reason;
} layout;

/* Why the name would not come back as it is, or NULL. */
static const char *flaw_of(const char *name)
{
    if (strlen(name) > MAX_NAME_NBYTES)
        return "it is too long";
    for (size_t depth = 0; depth <= CZ_HDF5_MAX_DEPTH; depth++) {
        const size_t length = strcspn(name, "/");
        if (length == 0 || (length == 1 && name[0] == '.'))
            return "slashes make groups, and a part of it is empty or a dot";
        if (name[length] == '\0')
            return NULL;
        name += length + 1;
    }
    return "slashes make groups, and it has too many";
}

static hid_t add_group(hid_t file, const char *name)
{
    const hid_t creation = H5Pcreate(H5P_GROUP_CREATE);
    hid_t group = H5I_INVALID_HID;
    if (H5Pset_obj_track_times(creation, false) >= 0 &&
        H5Pset_link_creation_order(creation, H5P_CRT_ORDER_TRACKED) >= 0)
        group = H5Gcreate2(file, name, H5P_DEFAULT, creation, H5P_DEFAULT);
    H5Pclose(creation);
    return group;
}

/* Makes the groups around a name. False if a dataset has the name of one. */
static bool make_groups(hid_t file, const char *name)
{
    char prefix[MAX_NAME_NBYTES];
    for (const char *slash = strchr(name, '/'); slash; slash = strchr(slash + 1, '/')) {
        memcpy(prefix, name, (size_t)(slash - name));
        prefix[slash - name] = '\0';
        const hid_t group = H5Lexists(file, prefix, H5P_DEFAULT) > 0
                                ? H5Gopen2(file, prefix, H5P_DEFAULT)
                                : add_group(file, prefix);
        if (H5Gclose(group) < 0)
            return false;
    }
    return true;
}

static bool add_tensor(hid_t file, cz_out_tensor *tensor, layout *l)
{
    const char *name = tensor->entry->name;
    l->refused = name;
    l->reason = flaw_of(name);
    if (l->reason)
        return false;
    if (!make_groups(file, name) || H5Lexists(file, name, H5P_DEFAULT) > 0) {
        l->reason = "slashes make groups, and a tensor has the same name as a group";
        return false;
    }
    if (tensor->same_as)
        return H5Lcreate_hard(file, tensor->same_as->entry->name, file, name, H5P_DEFAULT,
                              H5P_DEFAULT) >= 0;
    const hid_t type = cz_hdf5_make_type(tensor->dtype);
    const bool ok = cz_hdf5_add_dataset(file, name, type, &tensor->entry->shape, &tensor->offset);
    H5Tclose(type);
    return ok;
}

static bool add_tensors(hid_t file, void *state)
{
    layout *l = state;
    bool ok = true;
    for (size_t i = 0; ok && i < l->out->n_tensors; i++)
        ok = add_tensor(file, &l->out->tensors[i], l);
    return ok || l->reason;
}

static cz_status lay_out(cz_out_file *out, cz_error *err)
{
    layout l = {.out = out};
    cz_hdf5_job job = {.run = add_tensors, .state = &l, .keeps_order = true};
    CZ_TRY(cz_hdf5_create(out->file, &job, err));
    if (l.reason)
        return cz_fail(err, CZ_ERR_UNSUPPORTED,
                       "cannot write %s: HDF5 cannot hold the name \"%.200s\", since %s; choose "
                       "another format",
                       cz_file_path(out->file), l.refused, l.reason);
    return cz_file_reserve(out->file, job.file_nbytes, err);
}

const cz_out_format cz_out_hdf5 = {
    .shares_ties = true,
    .tensor_overhead_nbytes = 512,
    .lay_out = lay_out,
};
