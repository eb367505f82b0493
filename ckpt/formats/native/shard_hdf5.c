#include "ckpt/formats/native/shard_hdf5.h"

#include "ckpt/formats/hdf5/file.h"

static bool add_datasets(hid_t file, void *state)
{
    cz_shard_layout *layout = state;
    const size_t n_datasets = cz_shard_n_datasets(layout);
    const cz_shape ids = {1, {sizeof(cz_shard_ids) / sizeof(uint64_t)}};
    const cz_shape crcs = {2, {n_datasets, cz_shard_n_blocks(layout)}};
    const cz_shape data = {1, {layout->numel}};
    const hid_t type = cz_hdf5_make_type(layout->dtype);

    bool ok = cz_hdf5_add_dataset(file, "ids", H5T_STD_U64LE, &ids, &layout->ids_offset) &&
              cz_hdf5_add_dataset(file, "crc32", H5T_STD_U32LE, &crcs, &layout->crcs_offset);
    for (cz_role role = 0; ok && role < n_datasets; role++)
        ok = cz_hdf5_add_dataset(file, cz_shard_dataset_name(layout->kind, role), type, &data,
                                 &layout->data_offsets[role]);
    H5Tclose(type);
    return ok;
}

cz_status cz_shard_write_structure(cz_file *file, cz_shard_layout *layout, cz_error *err)
{
    return cz_hdf5_create(file, &(cz_hdf5_job){.run = add_datasets, .state = layout}, err);
}
