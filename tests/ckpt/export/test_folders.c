#include <string.h>
#include <sys/resource.h>

#include "core/dtype.h"
#include "core/folders.h"
#include "core/json.h"
#include "tests/ckpt/export/samples.h"

static const cz_attachment files[] = {{"config.json", "{}", 2}, {"templates/a.jinja", "a", 1}};

/* Three tensors of 40 bytes, and a tie to the first. */
static cz_table *small_model(void)
{
    cz_table *table = sample_table(1);
    sample_add(table, "a", CZ_FP32, (cz_shape){1, {10}}, NULL);
    sample_add(table, "b", CZ_FP32, (cz_shape){1, {10}}, NULL);
    sample_add(table, "c", CZ_FP32, (cz_shape){1, {10}}, NULL);
    sample_tie(table, "head", "a");
    return table;
}

static cz_status export_small(const char *path, bool is_safe, size_t max_shard_nbytes,
                              const cz_export_extras *extras, cz_export_report *report,
                              cz_error *err)
{
    const cz_export_options options = {sizeof options, .safe_serialization = is_safe,
                                       .max_shard_nbytes = max_shard_nbytes};
    cz_table *table = small_model();
    const cz_status status = cz_export(cz_system_fs(), table, path, &options, extras, report, err);
    cz_table_close(table);
    return status;
}

static void put(const char *folder, const char *name)
{
    write_file(scratch_format("%s/%s", folder, name), name, strlen(name));
}

static const char *text_of(const char *folder, const char *name)
{
    return read_file(scratch_format("%s/%s", folder, name), NULL);
}

static void a_new_folder_has_the_names_that_loaders_look_for(void **state)
{
    (void)state;
    const char *root = scratch_folder();
    const char *path = scratch_format("%s/new/er/model/", root);
    const cz_export_extras extras = {.files = files, .n_files = 2};
    assert_ok(export_small(path, false, 120, &extras, NULL, &err));
    assert_string_equal(list_folder(path), "config.json pytorch_model.bin templates");
    assert_string_equal(text_of(path, "templates/a.jinja"), "a");
    assert_string_equal(list_folder(scratch_format("%s/new/er", root)), "model");

    path = scratch_format("%s/shards", root);
    assert_ok(export_small(path, false, 119, NULL, NULL, &err));
    assert_string_equal(text_of(path, "pytorch_model.bin.index.json"),
                        "{\n  \"metadata\": {\n    \"total_size\": 120\n  },\n"
                        "  \"weight_map\": {\n"
                        "    \"a\": \"pytorch_model-00001-of-00002.bin\",\n"
                        "    \"b\": \"pytorch_model-00001-of-00002.bin\",\n"
                        "    \"head\": \"pytorch_model-00001-of-00002.bin\",\n"
                        "    \"c\": \"pytorch_model-00002-of-00002.bin\"\n  }\n}\n");

    path = scratch_format("%s/adapter", root);
    assert_ok(export_small(path, true, 1, &(cz_export_extras){.is_adapter = true}, NULL, &err));
    assert_string_equal(list_folder(path), "adapter_model.safetensors");
}

static void check_shards(cz_table *table, const char *path, const cz_export_options *options)
{
    const char *whole = options->safe_serialization ? "model.safetensors" : "pytorch_model.bin";
    cJSON *index = NULL;
    assert_ok(cz_json_load(cz_system_fs(), scratch_format("%s/%s.index.json", path, whole), CZ_MIB,
                           &index, &err));
    for (size_t i = 0; i < cz_table_n_entries(table); i++) {
        const cz_entry *entry = cz_table_entry(table, i);
        if (entry->role != CZ_ROLE_WEIGHT)
            continue;
        const char *name =
            cJSON_GetStringValue(cz_json_get(cz_json_get(index, "weight_map"), entry->name));
        assert_non_null(name);
        cz_table *shard = open_output(scratch_format("%s/%s", path, name));
        assert_tensor_exported(table, entry, shard, options);
        assert_ok(cz_table_precheck(shard, 0, 1, &err));
        size_t nbytes = 0;
        size_t n_stored = 0;
        for (size_t k = 0; k < cz_table_n_entries(shard); k++) {
            const cz_entry *stored = cz_table_entry(shard, k);
            const size_t numel = stored->tied_to ? 0 : cz_shape_numel(&stored->shape);
            nbytes += numel * cz_dtype_nbytes(stored->dtype);
            n_stored += numel > 0;
        }
        assert_true(n_stored == 1 || (n_stored > 1 && nbytes <= options->max_shard_nbytes));
        cz_table_close(shard);
    }
    cJSON_Delete(index);
}

static void hundreds_of_shards_need_few_descriptors(void **state)
{
    (void)state;
    struct rlimit usual;
    assert_int_equal(getrlimit(RLIMIT_NOFILE, &usual), 0);
    assert_int_equal(setrlimit(RLIMIT_NOFILE, &(struct rlimit){24, usual.rlim_max}), 0);
    for (uint64_t seed = 0; seed < 4; seed++) {
        const cz_export_options options = {sizeof options, .no_sync = true,
                                           .safe_serialization = seed < 2,
                                           .max_shard_nbytes = 2000};
        const char *path = scratch_folder();
        cz_table *table = random_table(seed, 600, 5000);
        cz_export_report report;
        assert_ok(cz_export(cz_system_fs(), table, path, &options, NULL, &report, &err));
        assert_true(report.n_files > 100);
        check_shards(table, path, &options);
        cz_table_close(table);
    }
    assert_int_equal(setrlimit(RLIMIT_NOFILE, &usual), 0);
}

static void old_weights_of_the_format_go_and_other_files_stay(void **state)
{
    (void)state;
    const char *path = scratch_folder();
    put(path, "model-1-of-2.safetensors");
    put(path, "model.safetensors.txt");
    put(path, "pytorch_model.bin");
    put(path, "model.safetensors");
    assert_ok(export_small(path, true, 1, NULL, NULL, &err));
    assert_ok(export_small(path, true, 80, NULL, NULL, &err));
    assert_string_equal(list_folder(path),
                        "model-00001-of-00002.safetensors model-00002-of-00002.safetensors "
                        "model-1-of-2.safetensors model.safetensors.index.json "
                        "model.safetensors.txt pytorch_model.bin");
    assert_ok(export_small(scratch_format("%s/.", path), true, 0, NULL, NULL, &err));
    assert_string_equal(
        list_folder(path),
        "model-1-of-2.safetensors model.safetensors model.safetensors.txt pytorch_model.bin");
}

static void safetensors_that_would_shadow_a_bin_are_set_aside(void **state)
{
    (void)state;
    const char *path = scratch_folder();
    put(path, "model.safetensors");
    put(path, "model.safetensors.old");
    put(path, "model.safetensors.index.json");
    cz_export_report report;
    assert_ok(export_small(path, false, 0, NULL, &report, &err));
    assert_int_equal(report.n_set_aside, 2);
    assert_string_equal(list_folder(path),
                        "model.safetensors.2.old model.safetensors.index.json.old "
                        "model.safetensors.old pytorch_model.bin");
    assert_string_equal(text_of(path, "model.safetensors.2.old"), "model.safetensors");
    assert_string_equal(text_of(path, "model.safetensors.old"), "model.safetensors.old");
}

static void what_is_in_the_way_is_refused_and_left(void **state)
{
    (void)state;
    const char *path = scratch_folder();
    put(path, "adapter_config.json");
    assert_ok(cz_make_folders(cz_system_fs(), scratch_format("%s/model.safetensors", path), &err));
    const char *before = snapshot(path);
    assert_fails(export_small(path, false, 0, NULL, NULL, &err), CZ_ERR_IO, "load that adapter");
    assert_fails(export_small(path, true, 0, NULL, NULL, &err), CZ_ERR_IO, "not a regular file");
    const char *file = scratch_format("%s/adapter_config.json", path);
    assert_fails(export_small(file, true, 0, NULL, NULL, &err), CZ_ERR_IO, "a file has that name");
    assert_fails(export_small(scratch_format("%s/a/b.h5", file), true, 0, NULL, NULL, &err),
                 CZ_ERR_IO, "create the folder", file);
    assert_fails(export_small("", true, 0, NULL, NULL, &err), CZ_ERR_ARGUMENT, "empty");

    static const char *const bad_names[] = {"../x", "/x", "a/b/c", "a/..", ""};
    for (size_t i = 0; i < CZ_LENGTH(bad_names); i++) {
        const cz_export_extras extras = {.files = &(cz_attachment){bad_names[i], "", 0},
                                         .n_files = 1};
        assert_fails(export_small(scratch_format("%s/a/b", path), true, 0, &extras, NULL, &err),
                     CZ_ERR_ARGUMENT, "plain name");
    }
    assert_string_equal(snapshot(path), before);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_new_folder_has_the_names_that_loaders_look_for),
        cmocka_unit_test(hundreds_of_shards_need_few_descriptors),
        cmocka_unit_test(old_weights_of_the_format_go_and_other_files_stay),
        cmocka_unit_test(safetensors_that_would_shadow_a_bin_are_set_aside),
        cmocka_unit_test(what_is_in_the_way_is_refused_and_left),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
