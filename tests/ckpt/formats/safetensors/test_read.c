#include <errno.h>
#include <string.h>

#include "ckpt/export/export.h"
#include "ckpt/formats/safetensors/safetensors.h"
#include "ckpt/table/table.h"
#include "core/dtype.h"
#include "core/text.h"
#include "tests/support/support.h"
#include "tests/support/tables.h"

/* A file with this header, unpadded, and this data. */
static const char *file_of(const char *header, const void *data, size_t data_nbytes)
{
    const uint64_t length = strlen(header);
    char *bytes = scratch_alloc(8 + length + data_nbytes + 1, 1);
    memcpy(bytes, &length, 8);
    memcpy(bytes + 8, header, length + 1);
    memcpy(bytes + 8 + length, data, data_nbytes);
    const char *path = scratch_format("%s/model.safetensors", scratch_folder());
    write_file(path, bytes, 8 + length + data_nbytes);
    return path;
}

static const char mixed_header[] =
    "{\"b\":{\"dtype\":\"F16\",\"shape\":[2],\"data_offsets\":[1,5]},"
    "\"__metadata__\":{\"format\":\"pt\"},"
    "\"none\":{\"dtype\":\"F32\",\"shape\":[3,0],\"data_offsets\":[1,1]},"
    "\"flag\":{\"dtype\":\"BOOL\",\"shape\":[],\"data_offsets\":[0,1]}}";
static const char mixed_data[] = "\x01\x00\x3c\x00\xc0";

static void reads_a_file_in_any_order_and_alignment(void **state)
{
    (void)state;
    cz_table *table = NULL;
    size_t numel = 0;
    assert_ok(cz_table_open(file_of(mixed_header, mixed_data, 5), &table, &err));
    assert_int_equal(cz_table_n_entries(table), 3);
    const float *b = read_weight(table, "b", &numel);
    assert_true(numel == 2 && b[0] == 1 && b[1] == -2);
    read_weight(table, "none", &numel);
    assert_int_equal(numel, 0);
    cz_table_close(table);
}

static void writes_the_format_byte_for_byte(void **state)
{
    (void)state;
    static const char header[] =
        "{\"__metadata__\":{\"format\":\"pt\"},"
        "\"b\":{\"dtype\":\"F32\",\"shape\":[2],\"data_offsets\":[0,8]},"
        "\"none\":{\"dtype\":\"F32\",\"shape\":[3, 0],\"data_offsets\":[8,8]},"
        "\"flag\":{\"dtype\":\"BOOL\",\"shape\":[],\"data_offsets\":[8,9]}}";
    _Static_assert((sizeof header - 1) % 8 == 0, "the data is aligned");
    size_t expected_nbytes = 0;
    const char *expected =
        read_file(file_of(header, "\x00\x00\x80\x3f\x00\x00\x00\xc0\x01", 9), &expected_nbytes);

    cz_table *table = NULL;
    const char *path = scratch_format("%s/out.safetensors", scratch_folder());
    assert_ok(cz_table_open(file_of(mixed_header, mixed_data, 5), &table, &err));
    assert_ok(cz_table_export(table, path, &(cz_export_options)CZ_EXPORT_OPTIONS_INIT, &err));
    cz_table_close(table);
    size_t nbytes = 0;
    const char *actual = read_file(path, &nbytes);
    assert_int_equal(nbytes, expected_nbytes);
    assert_memory_equal(actual, expected, nbytes);
}

static cz_table *tied_pair(size_t numel)
{
    cz_table *table = NULL;
    assert_ok(pattern_table(&table, &err));
    assert_ok(pattern_add(table, "first", CZ_FP32, (cz_shape){1, {numel}}, 1, &err));
    cz_entry entry = *cz_table_entry(table, 0);
    entry.role = CZ_ROLE_EXP_AVG;
    assert_ok(cz_table_add(table, &entry, &err));
    entry.role = CZ_ROLE_WEIGHT;
    entry.name = "se\"cond\n";
    entry.tied_to = "first";
    assert_ok(cz_table_add(table, &entry, &err));
    return table;
}

static void exports_ties_in_chunks_and_rounds(void **state)
{
    (void)state;
    const size_t numel = CZ_MIB + 3;
    const char *path = scratch_format("%s/out.safetensors", scratch_folder());
    cz_table *source = tied_pair(numel);
    cz_table *table = NULL;
    cz_fs fs = *cz_system_fs();
    fs.max_io_nbytes = 100001;
    cz_export_options options = CZ_EXPORT_OPTIONS_INIT;
    options.dtype = CZ_BF16;

    assert_ok(cz_export(&fs, source, path, &options, NULL, NULL, &err));
    assert_ok(cz_safetensors_open(&fs, path, &table, &err));
    assert_int_equal(cz_table_n_entries(table), 2);
    const float *values = read_weight(table, "se\"cond\n", NULL);
    for (size_t i = 0; i < numel; i++)
        assert_near(values[i], pattern_value(1, i, CZ_BF16), 0);
    cz_table_close(table);

    options.skip_ties = true;
    assert_ok(cz_table_export(source, path, &options, &err));
    assert_ok(cz_table_open(path, &table, &err));
    assert_int_equal(cz_table_n_entries(table), 1);
    cz_table_close(table);
    cz_table_close(source);
}

static int write_until_full(void *context, int handle, size_t offset, const void *src,
                            size_t nbytes, size_t *moved)
{
    return offset > 1000 ? ENOSPC
                         : cz_system_fs()->write(context, handle, offset, src, nbytes, moved);
}

static void a_failed_export_leaves_the_old_file(void **state)
{
    (void)state;
    const char *folder = scratch_folder();
    const char *path = scratch_format("%s/out.safetensors", folder);
    write_file(path, "old", 3);
    cz_table *source = tied_pair(1000);
    cz_fs fs = *cz_system_fs();
    fs.write = write_until_full;
    assert_fails(
        cz_export(&fs, source, path, &(cz_export_options)CZ_EXPORT_OPTIONS_INIT, NULL, NULL, &err),
        CZ_ERR_IO, path, "free some space");
    cz_table_close(source);

    assert_string_equal(list_folder(folder), "out.safetensors");
    assert_string_equal(read_file(path, NULL), "old");
}

static void assert_refused(const char *path, cz_status status, const char *text)
{
    cz_table *table = NULL;
    assert_fails(cz_safetensors_open(cz_system_fs(), path, &table, &err), status, path, text);
    assert_null(table);
}

static const char *one_tensor(const char *dtype, const char *shape, const char *offsets)
{
    return file_of(scratch_format("{\"w\":{\"dtype\":\"%s\",\"shape\":%s,\"data_offsets\":%s}}",
                                  dtype, shape, offsets),
                   "12345678", 8);
}

static void bad_files_are_explained(void **state)
{
    (void)state;
    assert_refused(scratch_file("m", ""), CZ_ERR_FORMAT, "cut short");
    assert_refused(scratch_file("m", "version https://git-lfs"), CZ_ERR_FORMAT, "git lfs pull");
    assert_refused(scratch_file("m", "PK\x03\x04 and so on"), CZ_ERR_FORMAT, "not a safetensors");
    assert_refused(scratch_file("m", "<!DOCTYPE html>"), CZ_ERR_FORMAT, "not a safetensors file");
    assert_refused(scratch_folder(), CZ_ERR_IO, "a folder");
    assert_refused(file_of("[]", "", 0), CZ_ERR_FORMAT, "not a JSON object");
    assert_refused(file_of(mixed_header, mixed_data, 4), CZ_ERR_FORMAT, "its header describes");
    assert_refused(file_of(mixed_header, mixed_data, 6), CZ_ERR_FORMAT, "its header describes");
    assert_refused(one_tensor("F8_E4M3", "[8]", "[0,8]"), CZ_ERR_UNSUPPORTED, "F8_E4M3");
    assert_refused(one_tensor("F32", "[3]", "[0,8]"), CZ_ERR_FORMAT, "do not fit");
    assert_refused(one_tensor("F32", "[-2]", "[0,8]"), CZ_ERR_FORMAT, "do not fit");
    assert_refused(one_tensor("F32", "[4294967296,4294967296]", "[0,0]"), CZ_ERR_FORMAT, "not fit");
    assert_refused(one_tensor("F32", "[1]", "[4,8]"), CZ_ERR_FORMAT, "does not follow");
}

static void whatever_opens_after_damage_can_be_read(void **state)
{
    (void)state;
    const char *path = file_of(mixed_header, mixed_data, 5);
    size_t nbytes = 0;
    const char *clean = read_file(path, &nbytes);
    char *damaged = scratch_alloc(nbytes, 1);
    test_rng rng = {1, 0};
    size_t n_opened = 0;
    for (size_t trial = 0; trial < 3000; trial++) {
        memcpy(damaged, clean, nbytes);
        damaged[rng_below(&rng, nbytes)] = "0129[]{},\":-e\xff"[rng_below(&rng, 15)];
        write_file(path, damaged, nbytes);
        cz_table *table = NULL;
        if (cz_table_open(path, &table, NULL) != CZ_OK)
            continue;
        n_opened++;
        for (size_t i = 0; i < cz_table_n_entries(table); i++) {
            const cz_entry *entry = cz_table_entry(table, i);
            uint64_t values[1];
            assert_ok(cz_table_read(table, entry, 0, cz_shape_numel(&entry->shape), entry->dtype,
                                    values, &err));
        }
        cz_table_close(table);
    }
    assert_in_range(n_opened, 1, 1500);
}

static cz_status note_name(void *names, const cz_entry *entry, size_t begin, size_t numel,
                           cz_error *err)
{
    (void)err;
    *(const char **)names =
        scratch_format("%s%s:%zu+%zu ", *(const char **)names, entry->name, begin, numel);
    return CZ_OK;
}

static void a_walk_follows_the_file(void **state)
{
    (void)state;
    cz_table *table = NULL;
    const char *names = "";
    assert_ok(cz_table_open(file_of(mixed_header, mixed_data, 5), &table, &err));
    assert_ok(cz_table_walk(table, CZ_ROLE_WEIGHT, &(cz_visitor){note_name, &names}, &err));
    assert_string_equal(names, "flag:0+1 b:0+2 ");
    cz_table_close(table);
}

static void a_header_is_split_only_between_its_entries(void **state)
{
    (void)state;
    enum {
        N_ENTRIES = 3000
    };
    cz_string header = {0};
    cz_table *table = NULL;
    for (size_t i = 0; i < N_ENTRIES; i++)
        assert_ok(cz_string_format(&header, &err,
                                   " %c\"%zu\\\",}]\\\\\": {\"dtype\":\"U8\",\"shape\":[1],"
                                   "\"data_offsets\":[%zu,%zu]}",
                                   i == 0 ? '{' : ',', i, i, i + 1));
    const char *path = file_of(scratch_format("%s}  ", header.data), header.data, N_ENTRIES);
    free(header.data);
    assert_ok(cz_table_open(path, &table, &err));
    assert_int_equal(cz_table_n_entries(table), N_ENTRIES);
    assert_string_equal(cz_table_entry(table, N_ENTRIES - 1)->name, "2999\",}]\\");
    cz_table_close(table);

    assert_ok(cz_table_open(file_of("{ }", "", 0), &table, &err));
    cz_table_close(table);
    const char *bad[] = {"", "{", "{]", "{,}", "{}{}", "{} x", "{\"__metadata__\":{},}"};
    for (size_t i = 0; i < CZ_LENGTH(bad); i++)
        assert_fails(cz_safetensors_open(cz_system_fs(), file_of(bad[i], "", 0), &table, &err),
                     CZ_ERR_FORMAT, "not a JSON object");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(reads_a_file_in_any_order_and_alignment),
        cmocka_unit_test(writes_the_format_byte_for_byte),
        cmocka_unit_test(exports_ties_in_chunks_and_rounds),
        cmocka_unit_test(a_failed_export_leaves_the_old_file),
        cmocka_unit_test(a_walk_follows_the_file),
        cmocka_unit_test(a_header_is_split_only_between_its_entries),
        cmocka_unit_test(bad_files_are_explained),
        cmocka_unit_test(whatever_opens_after_damage_can_be_read),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
