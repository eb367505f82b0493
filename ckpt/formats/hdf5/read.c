#include "ckpt/formats/hdf5/read.h"

#include <stdio.h>
#include <string.h>

#include "ckpt/formats/hdf5/file.h"
#include "core/dtype.h"
#include "core/folders.h"
#include "core/memory.h"
#include "core/name_map.h"

#define N_DTYPES (CZ_BOOL + 1)

/* The state of a pass over the file's links. */
typedef struct scan {
    cz_file *file;
    cz_table *table;
    hid_t types[N_DTYPES];
    cz_names places;      /* The offsets of the datasets, as text. */
    cz_name_map by_place; /* To the index of the first entry there. */
    cz_status status;
    cz_error err;
} scan;

static cz_status refuse(scan *s, const char *name, const char *reason)
{
    return cz_fail(&s->err, CZ_ERR_UNSUPPORTED,
                   "%s: \"%.200s\" %s; write the file again with plain datasets, as zero_to_fp32 "
                   "does",
                   cz_file_path(s->file), name, reason);
}

static cz_status damaged(scan *s, const char *name)
{
    return cz_fail(&s->err, CZ_ERR_FORMAT, "%s is damaged at \"%.200s\"; copy or write it again",
                   cz_file_path(s->file), name);
}

static bool is_contiguous(hid_t dataset)
{
    const hid_t creation = H5Dget_create_plist(dataset);
    const bool is =
        H5Pget_layout(creation) == H5D_CONTIGUOUS && H5Pget_external_count(creation) == 0;
    H5Pclose(creation);
    return is;
}

static bool find_dtype(const scan *s, hid_t dataset, cz_dtype *out)
{
    const hid_t type = H5Dget_type(dataset);
    size_t i = 0;
    while (i < N_DTYPES && H5Tequal(type, s->types[i]) <= 0)
        i++;
    H5Tclose(type);
    *out = (cz_dtype)i;
    return i < N_DTYPES;
}

static bool find_shape(hid_t dataset, cz_shape *out)
{
    hsize_t dims[H5S_MAX_RANK];
    const hid_t space = H5Dget_space(dataset);
    const bool is_null = H5Sget_simple_extent_type(space) == H5S_NULL;
    const int n_dims = H5Sget_simple_extent_dims(space, dims, NULL);
    H5Sclose(space);
    if (is_null || n_dims < 0 || n_dims > CZ_MAX_DIMS)
        return false;
    out->n_dims = (size_t)n_dims;
    for (size_t i = 0; i < out->n_dims; i++)
        out->dims[i] = dims[i];
    return cz_shape_is_valid(out);
}

/* Ties the entry to an earlier one whose data starts at the same offset, or else notes its own. */
static cz_status find_tie(scan *s, cz_entry *entry)
{
    char place[24];
    size_t index = 0;
    snprintf(place, sizeof place, "%zx", entry->key);
    if (!cz_name_map_get(&s->by_place, place, &index)) {
        CZ_TRY(cz_names_add(&s->places, place, &s->err));
        return cz_name_map_put(&s->by_place, s->places.names[s->places.count - 1],
                               cz_table_n_entries(s->table), &s->err);
    }
    const cz_entry *first = cz_table_entry(s->table, index);
    if (first->dtype != entry->dtype || !cz_shape_equal(&first->shape, &entry->shape))
        return damaged(s, entry->name);
    entry->tied_to = first->name;
    return CZ_OK;
}

static cz_status add_dataset(scan *s, hid_t dataset, const char *name)
{
    cz_entry entry = CZ_ENTRY_INIT;
    entry.name = name;
    /* This comes first: asking for a virtual dataset's shape opens other files. */
    if (!is_contiguous(dataset))
        return refuse(s, name, "is chunked, compressed, compact or kept in another file");
    if (!find_dtype(s, dataset, &entry.dtype))
        return refuse(s, name, "is not of a little-endian type that weights have");
    if (!find_shape(dataset, &entry.shape))
        return refuse(s, name, "has no shape, or too large a one");

    const size_t nbytes = cz_shape_numel(&entry.shape) * cz_dtype_nbytes(entry.dtype);
    if (nbytes > 0) {
        const haddr_t offset = H5Dget_offset(dataset);
        const size_t file_nbytes = cz_file_nbytes(s->file);
        if (offset == HADDR_UNDEF || H5Dget_storage_size(dataset) == 0)
            return refuse(s, name, "was never written");
        if (H5Dget_storage_size(dataset) != nbytes || offset > file_nbytes ||
            nbytes > file_nbytes - offset)
            return damaged(s, name);
        entry.key = offset;
        CZ_TRY(find_tie(s, &entry));
    }
    return cz_table_add(s->table, &entry, &s->err);
}

static cz_status add_link(scan *s, hid_t root, const char *name, H5L_type_t type)
{
    size_t depth = 0;
    for (const char *slash = strchr(name, '/'); slash; slash = strchr(slash + 1, '/'))
        depth++;
    if (depth > CZ_HDF5_MAX_DEPTH)
        return refuse(s, name, "lies in too many nested groups");
    if (type != H5L_TYPE_HARD)
        return refuse(s, name, "is a soft or external link, which is not followed");

    const hid_t object = H5Oopen(root, name, H5P_DEFAULT);
    if (object < 0)
        return damaged(s, name);
    const bool is_dataset = H5Iget_type(object) == H5I_DATASET;
    const cz_status status = is_dataset ? add_dataset(s, object, name) : CZ_OK;
    H5Oclose(object);
    return status;
}

static herr_t visit_link(hid_t root, const char *name, const H5L_info_t *link, void *state)
{
    scan *s = state;
    s->status = add_link(s, root, name, link->type);
    return s->status != CZ_OK;
}

static bool scan_file(hid_t file, void *state)
{
    scan *s = state;
    bool ok = true;
    for (size_t i = 0; i < N_DTYPES; i++) {
        s->types[i] = cz_hdf5_make_type((cz_dtype)i);
        ok = ok && s->types[i] >= 0;
    }
    /* Where a group does not keep the order of creation, this goes by name. */
    ok = ok && H5Lvisit(file, H5_INDEX_CRT_ORDER, H5_ITER_INC, visit_link, s) >= 0;
    for (size_t i = 0; i < N_DTYPES; i++)
        H5Tclose(s->types[i]);
    return ok;
}

static cz_status read_elements(void *file, const cz_entry *entry, size_t begin, size_t numel,
                               void *dst, cz_error *err)
{
    const size_t width = cz_dtype_nbytes(entry->dtype);
    return cz_file_read(file, entry->key + begin * width, dst, numel * width, err);
}

static void close_file(void *file)
{
    cz_file_close(file);
}

static void park_file(void *file)
{
    cz_file_park(file);
}

cz_status cz_hdf5_open_table(const cz_fs *fs, const char *path, cz_table **out, cz_error *err)
{
    *out = NULL;
    scan s = {0};
    CZ_TRY(cz_file_open(fs, path, &s.file, err));
    const cz_source source = {sizeof source, path, s.file, read_elements, close_file};
    CZ_TRY(cz_table_create(&source, &s.table, err));
    cz_table_set_hooks(s.table, &(cz_table_hooks){.park = park_file});

    cz_status status = cz_hdf5_read(s.file, &(cz_hdf5_job){.run = scan_file, .state = &s}, err);
    if (status == CZ_OK && s.status != CZ_OK)
        status = cz_fail(err, s.status, "%s", s.err.message);
    cz_name_map_clear(&s.by_place);
    cz_names_clear(&s.places);
    if (status == CZ_OK)
        *out = s.table;
    else
        cz_table_close(s.table);
    return status;
}
