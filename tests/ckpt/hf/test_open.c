#include <sys/resource.h>
#include <unistd.h>

#include "ckpt/hf/open.h"
#include "tests/support/support.h"
#include "tests/support/tables.h"

static void export_some(const char *path, size_t n_tensors, bool as_safetensors)
{
    cz_table *table = NULL;
    assert_ok(pattern_table(&table, &err));
    for (size_t i = 0; i < n_tensors; i++)
        assert_ok(
            pattern_add(table, scratch_format("t%zu", i), CZ_FP32, (cz_shape){1, {3}}, i, &err));
    cz_export_options options = CZ_EXPORT_OPTIONS_INIT;
    options.safe_serialization = as_safetensors;
    options.max_shard_nbytes = 12;
    options.no_sync = true;
    assert_ok(cz_table_export(table, path, &options, &err));
    cz_table_close(table);
}

static void assert_holds(const char *path, size_t n_tensors)
{
    cz_table *table = NULL;
    assert_ok(cz_table_open(path, &table, &err));
    assert_int_equal(cz_table_n_entries(table), n_tensors);
    for (size_t i = 0; i < n_tensors; i++)
        assert_near(read_weight(table, scratch_format("t%zu", i), NULL)[2],
                    pattern_value(i, 2, CZ_FP32), 0);
    cz_table_close(table);
}

static void a_file_goes_by_its_content(void **state)
{
    (void)state;
    const char *const endings[] = {"safetensors", "bin", "h5"};
    for (size_t i = 0; i < CZ_LENGTH(endings); i++) {
        const char *path = scratch_format("%s/w.%s", scratch_folder(), endings[i]);
        const char *misnamed = scratch_format("%s.%s", path, endings[(i + 1) % CZ_LENGTH(endings)]);
        export_some(path, 2, false);
        assert_int_equal(link(path, misnamed), 0);
        assert_holds(misnamed, 2);
    }
}

static void a_length_may_look_like_a_pickle(void **state)
{
    (void)state;
    const char *path = scratch_file("w", "");
    char *bytes = scratch_format("\x80\x02      %-640s", "{}");
    for (size_t i = 2; i < 8; i++)
        bytes[i] = '\0';
    write_file(path, bytes, 648);
    assert_holds(path, 0);
}

static void hundreds_of_shards_need_few_descriptors(void **state)
{
    (void)state;
    struct rlimit limit;
    assert_int_equal(getrlimit(RLIMIT_NOFILE, &limit), 0);
    assert_int_equal(setrlimit(RLIMIT_NOFILE, &(struct rlimit){64, limit.rlim_max}), 0);
    for (int as_safetensors = 0; as_safetensors < 2; as_safetensors++) {
        const char *dir = scratch_folder();
        export_some(dir, 200, as_safetensors);
        assert_holds(dir, 200);
    }
    assert_int_equal(setrlimit(RLIMIT_NOFILE, &limit), 0);
}

static void a_folder_prefers_safetensors(void **state)
{
    (void)state;
    const char *dir = scratch_folder();
    cz_table *table = NULL;
    assert_fails(cz_table_open(dir, &table, &err), CZ_ERR_NOT_FOUND, "model.safetensors", dir);
    const char *const names[] = {"adapter_model.bin", "pytorch_model.bin", "model.safetensors"};
    for (size_t i = 0; i < CZ_LENGTH(names); i++) {
        export_some(scratch_format("%s/%s", dir, names[i]), i + 1, false);
        assert_holds(dir, i + 1);
    }
}

static void assert_index_refused(const char *map, cz_status status, const char *text)
{
    const char *index = scratch_file("m.index.json", scratch_format("{\"weight_map\": %s}", map));
    char *dir = NULL;
    assert_ok(cz_parent_folder(index, &dir, &err));
    export_some(scratch_format("%s/a.bin", dir), 2, false);
    free(dir);
    cz_table *table = NULL;
    assert_fails(cz_table_open(index, &table, &err), status, index, text);
    assert_null(table);
}

static void an_index_must_agree_with_its_shards(void **state)
{
    (void)state;
    assert_index_refused("{\"t0\": \"a.bin\"}", CZ_ERR_FORMAT, "holds \"t1\"");
    assert_index_refused("{\"t0\": \"a.bin\", \"t1\": \"a.bin\", \"t2\": \"a.bin\"}", CZ_ERR_FORMAT,
                         "puts \"t2\" in a.bin");
    assert_index_refused("{\"t0\": \"b.bin\"}", CZ_ERR_NOT_FOUND, "b.bin");
    assert_index_refused("{\"t0\": \"../a.bin\"}", CZ_ERR_FORMAT, "beside the index");
    assert_index_refused("[\"a.bin\"]", CZ_ERR_FORMAT, "names no tensors");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_file_goes_by_its_content),
        cmocka_unit_test(a_length_may_look_like_a_pickle),
        cmocka_unit_test(hundreds_of_shards_need_few_descriptors),
        cmocka_unit_test(a_folder_prefers_safetensors),
        cmocka_unit_test(an_index_must_agree_with_its_shards),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
