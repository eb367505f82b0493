/* The reader, on files that the HDF5 library writes by itself. */
#include <string.h>

#include "ckpt/export/export.h"
#include "ckpt/formats/hdf5/file.h"
#include "ckpt/formats/hdf5/read.h"
#include "tests/support/support.h"
#include "tests/support/tables.h"

static const float values[] = {1, -2, 0.5F};

static hid_t new_file(const char **path)
{
    *path = scratch_format("%s/weights.h5", scratch_folder());
    return H5Fcreate(*path, H5F_ACC_EXCL, H5P_DEFAULT, H5P_DEFAULT);
}

static void add(hid_t file, const char *name, hid_t type, hid_t creation, bool writes)
{
    const hid_t space = H5Screate_simple(1, &(hsize_t){3}, NULL);
    const hid_t dataset = H5Dcreate2(file, name, type, space, H5P_DEFAULT, creation, H5P_DEFAULT);
    assert_true(dataset >= 0);
    if (writes)
        assert_true(H5Dwrite(dataset, H5T_NATIVE_FLOAT, space, space, H5P_DEFAULT, values) >= 0);
    H5Dclose(dataset);
    H5Sclose(space);
}

static void add_group(hid_t file, const char *name)
{
    assert_true(H5Gclose(H5Gcreate2(file, name, H5P_DEFAULT, H5P_DEFAULT, H5P_DEFAULT)) >= 0);
}

static void plain_datasets_are_read_through_groups_and_cycles(void **state)
{
    (void)state;
    const char *path = NULL;
    const hid_t file = new_file(&path);
    add_group(file, "g");
    add(file, "g/w", H5T_IEEE_F64LE, H5P_DEFAULT, true);
    H5Lcreate_hard(file, "g/w", file, "tie", H5P_DEFAULT, H5P_DEFAULT);
    H5Lcreate_hard(file, "/", file, "g/up", H5P_DEFAULT, H5P_DEFAULT);
    H5Fclose(file);

    cz_table *table = NULL;
    assert_ok(cz_hdf5_open_table(cz_system_fs(), path, &table, &err));
    assert_int_equal(cz_table_n_entries(table), 2);
    assert_string_equal(cz_table_entry(table, 1)->tied_to, "g/w");
    cz_table_park(table);
    assert_memory_equal(read_weight(table, "tie", NULL), values, sizeof values);
    cz_table_close(table);
}

static void assert_refused(hid_t file, const char *path, const char *text)
{
    H5Fclose(file);
    cz_table *table = NULL;
    assert_fails(cz_hdf5_open_table(cz_system_fs(), path, &table, &err), CZ_ERR_UNSUPPORTED, path,
                 "\"w", text);
    assert_null(table);
}

static void all_else_is_refused_by_name(void **state)
{
    (void)state;
    const char *path = NULL;
    const hid_t creations[] = {H5Pcreate(H5P_DATASET_CREATE), H5Pcreate(H5P_DATASET_CREATE)};
    H5Pset_chunk(creations[0], 1, &(hsize_t){2});
    H5Pset_external(creations[1], scratch_file("other", "twelve bytes"), 0, sizeof values);
    for (size_t i = 0; i < CZ_LENGTH(creations); i++) {
        const hid_t file = new_file(&path);
        add(file, "w", H5T_IEEE_F32LE, creations[i], true);
        H5Pclose(creations[i]);
        assert_refused(file, path, "chunked, compressed, compact or kept in another file");
    }
    hid_t file = new_file(&path);
    add(file, "w", H5T_IEEE_F32BE, H5P_DEFAULT, true);
    assert_refused(file, path, "little-endian");
    file = new_file(&path);
    add(file, "w", H5T_IEEE_F32LE, H5P_DEFAULT, false);
    assert_refused(file, path, "never written");
    file = new_file(&path);
    H5Lcreate_external("other.h5", "w", file, "w", H5P_DEFAULT, H5P_DEFAULT);
    assert_refused(file, path, "not followed");
    file = new_file(&path);
    for (const char *name = "w"; strlen(name) < 100; name = scratch_format("%s/w", name))
        add_group(file, name);
    assert_refused(file, path, "too many nested groups");
}

static void a_file_that_is_cut_short_is_refused(void **state)
{
    (void)state;
    const char *path = scratch_format("%s/weights.h5", scratch_folder());
    cz_table *table = NULL;
    assert_ok(pattern_table(&table, &err));
    assert_ok(pattern_add(table, "w", CZ_FP32, (cz_shape){1, {100}}, 0, &err));
    assert_ok(cz_table_export(table, path, &(cz_export_options)CZ_EXPORT_OPTIONS_INIT, &err));
    cz_table_close(table);
    size_t nbytes = 0;
    const char *bytes = read_file(path, &nbytes);
    for (size_t missing = 1; missing <= nbytes; missing += 37) {
        write_file(path, bytes, nbytes - missing);
        assert_fails(cz_hdf5_open_table(cz_system_fs(), path, &table, &err), CZ_ERR_FORMAT, path,
                     "cut short");
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(plain_datasets_are_read_through_groups_and_cycles),
        cmocka_unit_test(all_else_is_refused_by_name),
        cmocka_unit_test(a_file_that_is_cut_short_is_refused),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
