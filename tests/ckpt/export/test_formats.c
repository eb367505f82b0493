#include <math.h>
#include <string.h>

#include "core/crc.h"
#include "core/dtype.h"
#include "core/files.h"
#include "tests/ckpt/export/samples.h"

static const char *const endings[] = {".safetensors", ".bin", ".h5"};

static const char *new_path(const char *ending)
{
    return scratch_format("%s/out%s", scratch_folder(), ending);
}

static const cz_export_options fast = {sizeof fast, .no_sync = true};

static void random_tables_come_back_from_every_format(void **state)
{
    (void)state;
    for (uint64_t seed = 0; seed < 40; seed++) {
        test_rng rng = {seed, 0};
        cz_export_options options = fast;
        options.dtype = (cz_dtype)rng_below(&rng, CZ_FP64 + 1);
        options.keep_dtypes = rng_chance(&rng, 0.3);
        options.skip_ties = rng_chance(&rng, 0.2);
        options.no_sync = seed > 1;
        options.max_shard_nbytes = 1; /* It is for folders only. */
        cz_table *table = seed < 6    ? random_table(seed, 20, CZ_MIB)
                          : seed < 10 ? random_table(seed, 2000, 100)
                                      : random_table(seed, seed - 9, 3000);
        for (size_t i = 0; i < CZ_LENGTH(endings); i++) {
            const char *path = new_path(endings[i]);
            cz_export_report report;
            cz_path_info info;
            assert_ok(cz_export(cz_system_fs(), table, path, &options, NULL, &report, &err));
            assert_exported(table, path, &options);
            assert_int_equal(cz_system_fs()->stat(NULL, path, &info), 0);
            assert_int_equal(report.nbytes, info.nbytes);
            assert_int_equal(report.n_files, 1);
        }
        cz_table_close(table);
    }
}

static void the_bytes_do_not_depend_on_the_walk_or_the_thread(void **state)
{
    (void)state;
    cz_table *table = random_table(1, 30, 200000);
    cz_fs serial = *cz_system_fs();
    serial.is_serial = true;
    for (size_t i = 0; i < CZ_LENGTH(endings); i++) {
        const char *first = new_path(endings[i]);
        const char *second = new_path(endings[i]);
        assert_ok(cz_table_export(table, first, &fast, &err));
        assert_ok(cz_export(&serial, table, second, &fast, NULL, NULL, &err));
        assert_string_equal(snapshot(first), snapshot(second));
    }
    cz_table_close(table);
}

static size_t field(const char *bytes, size_t offset, size_t nbytes)
{
    size_t value = 0;
    memcpy(&value, bytes + offset, nbytes);
    return value;
}

/* Goes by the local headers, which our reader does not trust. Returns the number of members. */
static size_t check_local_headers(const char *path)
{
    size_t n_members = 0;
    for (const char *start = read_file(path, NULL), *at = start; field(at, 0, 4) == 0x04034b50;) {
        const size_t nbytes = field(at, 22, 4);
        const char *data = at + 30 + field(at, 26, 2) + field(at, 28, 2);
        assert_int_equal((size_t)(data - start) % 64, 0);
        assert_int_equal(field(at, 14, 4), cz_crc32(0, data, nbytes));
        at = data + nbytes;
        n_members++;
    }
    return n_members;
}

static void a_zip_is_aligned_and_summed_also_past_65535_members(void **state)
{
    (void)state;
    const size_t n_tensors = 66000;
    cz_table *table = sample_table(1);
    for (size_t i = 0; i < n_tensors; i++)
        sample_add(table, scratch_format("w%zu", i), CZ_FP32, (cz_shape){1, {i % 7}}, NULL);
    const char *path = new_path(".pt");
    assert_ok(cz_table_export(table, path, &fast, &err));
    assert_int_equal(check_local_headers(path), n_tensors + 3);
    assert_exported(table, path, &fast);
    cz_table_close(table);
}

/* The tensor with key 0 is all zeros, and any other all sevens. */
static cz_status read_plain(void *context, const cz_entry *entry, size_t begin, size_t numel,
                            void *dst, cz_error *err)
{
    (void)context, (void)begin, (void)err;
    memset(dst, entry->key ? 7 : 0, numel);
    return CZ_OK;
}

/* With the next, it leaves holes in place of zeros, so that a huge file takes no room. */
static int write_sparsely(void *context, int handle, size_t offset, const void *src, size_t nbytes,
                          size_t *moved)
{
    const char *bytes = src;
    *moved = nbytes;
    if (bytes[0] == 0 && memcmp(bytes, bytes + 1, nbytes - 1) == 0)
        return 0;
    return cz_system_fs()->write(context, handle, offset, src, nbytes, moved);
}

static int reserve_nothing(void *context, int handle, size_t nbytes)
{
    (void)context, (void)handle, (void)nbytes;
    return 0;
}

static size_t unknown_space(void *context, const char *path)
{
    (void)context, (void)path;
    return SIZE_MAX;
}

static void a_zip_passes_4_gib(void **state)
{
    (void)state;
    const cz_source source = {sizeof source, "plain", NULL, read_plain, NULL};
    const cz_entry huge = {sizeof huge, "huge", .dtype = CZ_UINT8, .shape = {1, {4 * CZ_GIB + 5}}};
    const cz_entry last = {sizeof last, "last", .dtype = CZ_UINT8, .shape = {1, {3}}, .key = 1};
    cz_table *table = NULL;
    assert_ok(cz_table_create(&source, &table, &err));
    assert_ok(cz_table_add(table, &huge, &err));
    assert_ok(cz_table_add(table, &last, &err));
    cz_fs fs = *cz_system_fs();
    fs.write = write_sparsely;
    fs.reserve = reserve_nothing;
    fs.free_nbytes = unknown_space;

    const char *path = new_path(".pth");
    assert_ok(cz_export(&fs, table, path, &fast, NULL, NULL, &err));
    cz_table *output = open_output(path);
    assert_true(cz_shape_equal(&cz_table_entry(output, 0)->shape, &huge.shape));
    assert_tensor_exported(table, cz_table_entry(table, 1), output, &fast);
    cz_table_close(output);
    cz_table_close(table);
}

static cz_export_report narrow(cz_table *table, cz_dtype dtype, const char *path)
{
    cz_export_options options = fast;
    options.dtype = dtype;
    cz_export_report report;
    assert_ok(cz_export(cz_system_fs(), table, path, &options, NULL, &report, &err));
    return report;
}

static void narrowing_rounds_to_even_and_counts_overflows(void **state)
{
    (void)state;
    const float edges[] = {2049, 2051, 65519.996F, INFINITY, -INFINITY, NAN};
    const float large[] = {65520, -1e9F, INFINITY, 3.4e38F};
    const double huge[] = {1e300, -INFINITY, 1};
    cz_table *table = sample_table(1);
    sample_add(table, "edges", CZ_FP32, (cz_shape){1, {6}}, edges);
    sample_add(table, "large", CZ_FP32, (cz_shape){1, {4}}, large);
    sample_tie(table, "again", "large");
    sample_add(table, "huge", CZ_FP64, (cz_shape){1, {3}}, huge);
    sample_add(table, "2^16", CZ_BF16, (cz_shape){0}, &(uint16_t){0x4780});

    const char *path = new_path(".safetensors");
    assert_int_equal(narrow(table, CZ_FP64, path).n_overflows, 0);
    assert_string_equal(narrow(table, CZ_FP32, path).first_overflowed, "huge");
    assert_int_equal(narrow(table, CZ_BF16, path).n_overflows, 2);
    const cz_export_report report = narrow(table, CZ_FP16, path);
    assert_int_equal(report.n_overflows, 5);
    assert_int_equal(report.n_overflowed_tensors, 3);
    assert_string_equal(report.first_overflowed, "large");

    float values[3];
    cz_table *output = open_output(path);
    assert_ok(cz_table_read(output, cz_table_find(output, "edges", CZ_ROLE_WEIGHT), 0, 3, CZ_FP32,
                            values, &err));
    assert_true(values[0] == 2048 && values[1] == 2052 && values[2] == 65504);
    cz_table_close(output);
    cz_table_close(table);
}

static void assert_name_refused(const char *first, const char *second, const char *ending,
                                cz_status status, const char *text)
{
    const char *folder = scratch_folder();
    cz_table *table = sample_table(0);
    sample_add(table, first, CZ_FP32, (cz_shape){0}, NULL);
    sample_add(table, second, CZ_FP32, (cz_shape){0}, NULL);
    assert_fails(cz_table_export(table, scratch_format("%s/out%s", folder, ending), &fast, &err),
                 status, text);
    assert_string_equal(list_folder(folder), "");
    cz_table_close(table);
}

static void names_that_a_format_cannot_hold_are_refused(void **state)
{
    (void)state;
    assert_name_refused("a", "b\xff", ".bin", CZ_ERR_FORMAT, "not UTF-8 after \"b\"");
    assert_name_refused("a", "__metadata__", ".safetensors", CZ_ERR_UNSUPPORTED, "__metadata__");
    static const char *const odd[] = {"", ".", "/b", "b/", "b//c", "b/./c"};
    for (size_t i = 0; i < CZ_LENGTH(odd); i++)
        assert_name_refused("a", odd[i], ".h5", CZ_ERR_UNSUPPORTED, "empty or a dot");
    assert_name_refused("a", "a/b", ".h5", CZ_ERR_UNSUPPORTED, "same name as a group");
    assert_name_refused("a/b", "a", ".h5", CZ_ERR_UNSUPPORTED, "same name as a group");
    assert_name_refused("a", scratch_format("%40000s", ""), ".h5", CZ_ERR_UNSUPPORTED, "too long");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(random_tables_come_back_from_every_format),
        cmocka_unit_test(the_bytes_do_not_depend_on_the_walk_or_the_thread),
        cmocka_unit_test(a_zip_is_aligned_and_summed_also_past_65535_members),
        cmocka_unit_test(a_zip_passes_4_gib),
        cmocka_unit_test(narrowing_rounds_to_even_and_counts_overflows),
        cmocka_unit_test(names_that_a_format_cannot_hold_are_refused),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
