/* Writing checkpoints: their content, the tags of a run, and saves that are refused. */
#include <errno.h>
#include <hdf5.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "ckpt/ckpt.h"
#include "ckpt/formats/native/shard.h"
#include "core/json.h"
#include "core/lock.h"
#include "core/system.h"
#include "tests/support/ranks.h"
#include "tests/support/support.h"
#include "tests/support/tables.h"
#include "tests/zero/engine/fixture.h"

static cz_engine *engine_of(fixture f)
{
    cz_engine *engine = NULL;
    assert_ok(fixture_create(f, NULL, &engine, &err));
    return engine;
}

static uint64_t latest_step(const char *dir)
{
    cz_ckpt *ckpt = NULL;
    assert_ok(cz_ckpt_open(dir, NULL, &ckpt, &err));
    const float *embedding = read_weight(cz_ckpt_table(ckpt), "head", NULL);
    assert_near(embedding[95], pattern_value(0, 95, CZ_FP32), 0);
    read_weight(cz_ckpt_table(ckpt), "b.w", NULL);
    const uint64_t step = cz_ckpt_step(ckpt);
    cz_ckpt_close(ckpt);
    return step;
}

static void assert_member(const cJSON *object, const char *key, const char *expected)
{
    char *text = cJSON_PrintUnformatted(cz_json_get(object, key));
    assert_string_equal(text, expected);
    cJSON_free(text);
}

static void the_manifest_lists_what_trains_and_what_is_frozen(void **state)
{
    (void)state;
    const char *dir = scratch_format("%s/new/run", scratch_folder());
    cz_engine *engine = engine_of((fixture){0});
    assert_ok(fixture_step_and_save(engine, dir, 0, &err));
    cz_engine_destroy(engine);

    cJSON *manifest = NULL;
    assert_string_equal(read_file(scratch_format("%s/latest", dir), NULL), "global_step1");
    assert_ok(cz_json_load(cz_system_fs(), scratch_format("%s/global_step1/manifest.json", dir),
                           CZ_MIB, &manifest, &err));
    assert_member(manifest, "format_version", "1");
    assert_member(manifest, "param_shapes", "[{},{\"a.w\":[96],\"a.b\":[96],\"b.w\":[96]}]");
    assert_member(manifest, "frozen_param_shapes", "{\"embedding\":[96]}");
    assert_member(manifest, "ties", "{\"head\":\"embedding\"}");
    assert_member(manifest, "step_counts", "{\"a.w\":1,\"a.b\":1,\"b.w\":1}");
    cJSON_Delete(manifest);
}

static float *read_with_hdf5(const char *path, const char *name, size_t numel)
{
    float *values = scratch_alloc(numel, sizeof *values);
    const hid_t file = H5Fopen(path, H5F_ACC_RDONLY, H5P_DEFAULT);
    const hid_t dataset = H5Dopen2(file, name, H5P_DEFAULT);
    const hid_t space = H5Dget_space(dataset);
    assert_int_equal(H5Sget_simple_extent_npoints(space), numel);
    assert_true(H5Dread(dataset, H5T_NATIVE_FLOAT, H5S_ALL, H5S_ALL, H5P_DEFAULT, values) >= 0);
    H5Sclose(space);
    H5Dclose(dataset);
    H5Fclose(file);
    return values;
}

static cz_status fill_with_pattern(void *dtype, cz_role role, size_t begin, size_t numel, void *dst,
                                   cz_error *err)
{
    (void)err;
    const cz_dtype type = *(cz_dtype *)dtype;
    for (size_t i = 0; i < numel; i++)
        cz_convert(cz_element(dst, type, i), type, &(float){pattern_value(role, begin + i, type)},
                   CZ_FP32, 1);
    return CZ_OK;
}

static void the_hdf5_library_reads_shards_of_every_type(void **state)
{
    (void)state;
    const size_t numel = CZ_MIB / 2 + 32;
    for (cz_dtype dtype = CZ_FP32; dtype <= CZ_FP16; dtype++) {
        const char *path = scratch_format("%s/shard.h5", scratch_folder());
        cz_shard_layout layout = {.dtype = dtype, .numel = numel};
        layout.kind = dtype == CZ_FP32 ? CZ_SHARD_STATE : CZ_SHARD_FROZEN;
        assert_ok(cz_shard_write(cz_system_fs(), path, &(cz_shard_ids){1, 2, 3, 4},
                                 fill_with_pattern, &dtype, &layout, &(uint32_t){0}, &err));
        assert_near(read_with_hdf5(path, "ids", 4)[2], 3, 0);
        for (cz_role role = 0; role < cz_shard_n_datasets(&layout); role++) {
            const float *values =
                read_with_hdf5(path, cz_shard_dataset_name(layout.kind, role), numel);
            for (size_t i = 0; i < numel; i++)
                assert_near(values[i], pattern_value(role, i, dtype), 0);
        }
    }
}

/* Tensors and shards that straddle the blocks of the files. */
static cz_status save_large_tensors(cz_comm *comm, void *dir, cz_error *err)
{
    cz_engine *engine = NULL;
    cz_save_options options = CZ_SAVE_OPTIONS_INIT;
    options.dir = dir;
    CZ_TRY(fixture_create((fixture){.numel = 900001}, comm, &engine, err));
    const cz_status status = cz_engine_save(engine, &options, err);
    cz_engine_destroy(engine);
    return status;
}

static void tensors_larger_than_a_block_come_back(void **state)
{
    (void)state;
    static const char *const names[] = {"embedding", "a.w", "a.b", "b.w"};
    const char *dir = scratch_folder();
    cz_ckpt *ckpt = NULL;
    assert_ok(run_ranks((test_ranks){3, 0}, save_large_tensors, (void *)dir, &err));
    assert_ok(cz_ckpt_open(dir, NULL, &ckpt, &err));
    for (size_t t = 0; t < CZ_LENGTH(names); t++) {
        size_t numel = 0;
        const float *values = read_weight(cz_ckpt_table(ckpt), names[t], &numel);
        for (size_t i = 0; i < numel; i++)
            assert_near(values[i], pattern_value(t, i, CZ_FP32), 0);
    }
    cz_ckpt_close(ckpt);
}

static ino_t frozen_inode(const char *dir, size_t step)
{
    struct stat status;
    assert_int_equal(stat(scratch_format("%s/global_step%zu/frozen-00000.h5", dir, step), &status),
                     0);
    return status.st_ino;
}

static int refuse_link(void *context, const char *from, const char *to)
{
    (void)context, (void)from, (void)to;
    return EPERM;
}

static void frozen_files_are_linked_while_they_are_right(void **state)
{
    (void)state;
    const char *dir = scratch_folder();
    cz_fs fs = *cz_system_fs();
    cz_engine *engine = engine_of((fixture){.fs = &fs});
    assert_ok(fixture_step_and_save(engine, dir, 0, &err));
    assert_ok(fixture_step_and_save(engine, dir, 0, &err));
    assert_int_equal(frozen_inode(dir, 2), frozen_inode(dir, 1));

    size_t nbytes = 0;
    const char *path = scratch_format("%s/global_step2/frozen-00000.h5", dir);
    char *bytes = read_file(path, &nbytes);
    bytes[nbytes - 1] ^= 1;
    write_file(path, bytes, nbytes);
    assert_ok(fixture_step_and_save(engine, dir, 0, &err));
    assert_int_not_equal(frozen_inode(dir, 3), frozen_inode(dir, 2));

    fs.link = refuse_link;
    assert_ok(fixture_step_and_save(engine, dir, 0, &err));
    assert_int_equal(latest_step(dir), 4);
    fs.link = cz_system_fs()->link;

    /* A caller that writes to a frozen weight gets that value back, and the others exactly. */
    cz_ckpt *ckpt = NULL;
    assert_ok(cz_engine_acquire(engine, 0, &err));
    cz_convert((void *)cz_engine_weight(engine, 0), CZ_BF16, &(float){5}, CZ_FP32, 1);
    assert_ok(cz_engine_release(engine, 0, &err));
    assert_ok(fixture_step_and_save(engine, dir, 0, &err));
    assert_int_equal(latest_step(dir), 5);
    assert_ok(cz_ckpt_open(dir, NULL, &ckpt, &err));
    assert_near(read_weight(cz_ckpt_table(ckpt), "embedding", NULL)[0], 5, 0);
    cz_ckpt_close(ckpt);
    cz_engine_destroy(engine);
}

static void pruning_goes_by_commit_order_within_the_run(void **state)
{
    (void)state;
    const char *dir = scratch_folder();
    cz_save_options other = CZ_SAVE_OPTIONS_INIT;
    other.dir = dir;
    other.tag = "other_run";
    cz_engine *engine = engine_of((fixture){0});
    assert_ok(cz_engine_save(engine, &other, &err));
    cz_engine_destroy(engine);
    write_file(scratch_format("%s/notes.txt", dir), "", 0);

    engine = engine_of((fixture){0});
    for (size_t step = 1; step <= 5; step++)
        assert_ok(fixture_step_and_save(engine, dir, 4, &err));
    cz_engine_destroy(engine);
    assert_string_equal(list_folder(dir), "global_step2 global_step3 global_step4 global_step5 "
                                          "latest notes.txt other_run");

    /* A tag that is resumed by its name stays. */
    engine = engine_of((fixture){.resume_dir = scratch_format("%s/global_step2", dir)});
    assert_ok(fixture_step_and_save(engine, dir, 3, &err));
    assert_ok(fixture_step_and_save(engine, dir, 2, &err));
    cz_engine_destroy(engine);
    assert_string_equal(list_folder(dir),
                        "global_step2 global_step3 global_step4 latest notes.txt other_run");
    assert_int_equal(latest_step(dir), 4);
}

static void the_tag_that_latest_named_is_linked_and_then_pruned(void **state)
{
    (void)state;
    const char *dir = scratch_folder();
    cz_engine *engine = engine_of((fixture){0});
    assert_ok(fixture_step_and_save(engine, dir, 0, &err));
    cz_engine_destroy(engine);
    const ino_t first = frozen_inode(dir, 1);

    engine = engine_of((fixture){.resume_dir = dir});
    assert_ok(fixture_step_and_save(engine, dir, 1, &err));
    cz_engine_destroy(engine);
    assert_string_equal(list_folder(dir), "global_step2 latest");
    assert_int_equal(frozen_inode(dir, 2), first);
    assert_int_equal(latest_step(dir), 2);
}

static void pruning_leaves_what_the_user_has_made(void **state)
{
    (void)state;
    const char *dir = scratch_folder();
    const char *moved = scratch_format("%s/global_step4", scratch_folder());
    cz_engine *engine = engine_of((fixture){0});
    for (size_t step = 1; step <= 5; step++)
        assert_ok(fixture_step_and_save(engine, dir, 0, &err));
    assert_int_equal(rename(scratch_format("%s/global_step1", dir), scratch_format("%s/best", dir)),
                     0);
    assert_int_equal(symlink("global_step2", scratch_format("%s/good", dir)), 0);
    write_file(scratch_format("%s/global_step3/state-00001.h5", dir), "", 0);
    assert_int_equal(rename(scratch_format("%s/global_step4", dir), moved), 0);
    assert_int_equal(symlink(moved, scratch_format("%s/global_step4", dir)), 0);

    assert_ok(fixture_step_and_save(engine, dir, 1, &err));
    cz_engine_destroy(engine);
    assert_string_equal(list_folder(dir),
                        "best global_step2 global_step3 global_step4 global_step6 good latest");
    assert_string_equal(list_folder(scratch_format("%s/global_step3", dir)), "state-00001.h5");
    assert_int_equal(latest_step(scratch_format("%s/best", dir)), 1);
    assert_int_equal(latest_step(scratch_format("%s/good", dir)), 2);
    assert_int_equal(latest_step(moved), 4);
}

static void attachments_buffers_and_state_travel_with_a_tag(void **state)
{
    (void)state;
    const char *text = "a \"quoted\"\nline";
    cz_engine *engine = engine_of((fixture){0});
    cz_save_options options = CZ_SAVE_OPTIONS_INIT;
    options.dir = scratch_folder();
    options.tag = "best so far";
    options.user_state = text;
    options.attachments = &(cz_attachment){"config.json", "{}", 2};
    options.n_attachments = 1;
    assert_ok(pattern_table(&options.buffers, &err));
    assert_ok(pattern_add(options.buffers, "mean", CZ_FP16, (cz_shape){1, {3}}, 9, &err));
    assert_ok(cz_engine_save(engine, &options, &err));
    cz_table_close(options.buffers);
    cz_engine_destroy(engine);

    cz_ckpt *ckpt = NULL;
    const char *moved = scratch_format("%s/elsewhere", scratch_folder());
    assert_int_equal(rename(scratch_format("%s/best so far", options.dir), moved), 0);
    assert_ok(cz_ckpt_open(moved, NULL, &ckpt, &err));
    assert_string_equal(cz_ckpt_user_state(ckpt), text);
    cz_attachment file;
    assert_ok(cz_ckpt_attachment(ckpt, "config.json", &file, &err));
    assert_string_equal(file.data, "{}");
    assert_fails(cz_ckpt_attachment(ckpt, "other", &file, &err), CZ_ERR_NOT_FOUND, "other");
    write_file(scratch_format("%s/config.json", cz_ckpt_dir(ckpt)), "[]", 2);
    assert_fails(cz_ckpt_attachment(ckpt, "config.json", &file, &err), CZ_ERR_FORMAT, "damaged");
    assert_int_equal(cz_table_find(cz_ckpt_table(ckpt), "mean", CZ_ROLE_WEIGHT)->kind,
                     CZ_KIND_BUFFER);
    assert_near(read_weight(cz_ckpt_table(ckpt), "mean", NULL)[2], pattern_value(9, 2, CZ_FP16), 0);
    cz_ckpt_close(ckpt);
}

static void a_save_that_would_lose_something_is_refused(void **state)
{
    (void)state;
    static const char *const bad_tags[] = {"", "../up", ".hidden", "latest", "two\nlines"};
    cz_engine *engine = engine_of((fixture){0});
    cz_save_options options = CZ_SAVE_OPTIONS_INIT;
    options.dir = scratch_folder();
    for (size_t i = 0; i < CZ_LENGTH(bad_tags); i++) {
        options.tag = bad_tags[i];
        assert_fails(cz_engine_save(engine, &options, &err), CZ_ERR_ARGUMENT, "cannot be a tag");
    }
    options.tag = "mine";
    assert_ok(cz_make_folders(cz_system_fs(), scratch_format("%s/mine/data", options.dir), &err));
    assert_fails(cz_engine_save(engine, &options, &err), CZ_ERR_IO, "is not a czero checkpoint");

    assert_string_equal(list_folder(options.dir), "mine");
    assert_ok(fixture_step_and_save(engine, options.dir, 0, &err));
    cz_engine_destroy(engine);
}

static void a_folder_that_was_made_for_the_tag_receives_it(void **state)
{
    (void)state;
    cz_engine *engine = engine_of((fixture){0});
    cz_save_options options = CZ_SAVE_OPTIONS_INIT;
    options.dir = scratch_folder();
    options.tag = "mine";
    const char *folder = scratch_format("%s/mine", options.dir);
    assert_ok(cz_make_folders(cz_system_fs(), folder, &err));
    assert_ok(cz_engine_save(engine, &options, &err));
    assert_true(cz_holds_file(cz_system_fs(), folder, "manifest.json"));
    cz_engine_destroy(engine);
}

static void a_folder_that_another_run_holds_is_left_alone(void **state)
{
    (void)state;
    const cz_fs *fs = cz_system_fs();
    const char *holder = scratch_format("2 %d %s\n", getpid(), cz_this_host().text);
    const char *dir = scratch_folder();
    const char *path = scratch_format("%s/" CZ_LOCK_NAME, dir);
    int handle = -1;
    write_file(path, holder, strlen(holder));
    assert_int_equal(fs->open(NULL, path, CZ_OPEN_WRITE, &handle), 0);
    assert_int_equal(fs->lock(NULL, handle, path), 0);
    assert_ok(cz_make_folders(fs, scratch_format("%s/.global_step1.saving", dir), &err));

    cz_engine *engine = engine_of((fixture){0});
    assert_fails(fixture_step_and_save(engine, dir, 0, &err), CZ_ERR_IO, "another run, process");
    assert_string_equal(list_folder(dir), CZ_LOCK_NAME " .global_step1.saving");
    fs->close(NULL, handle);
    assert_ok(fixture_step_and_save(engine, dir, 0, &err));
    assert_string_equal(list_folder(dir), "global_step2 latest");
    cz_engine_destroy(engine);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_manifest_lists_what_trains_and_what_is_frozen),
        cmocka_unit_test(the_hdf5_library_reads_shards_of_every_type),
        cmocka_unit_test(tensors_larger_than_a_block_come_back),
        cmocka_unit_test(frozen_files_are_linked_while_they_are_right),
        cmocka_unit_test(pruning_goes_by_commit_order_within_the_run),
        cmocka_unit_test(the_tag_that_latest_named_is_linked_and_then_pruned),
        cmocka_unit_test(pruning_leaves_what_the_user_has_made),
        cmocka_unit_test(attachments_buffers_and_state_travel_with_a_tag),
        cmocka_unit_test(a_save_that_would_lose_something_is_refused),
        cmocka_unit_test(a_folder_that_was_made_for_the_tag_receives_it),
        cmocka_unit_test(a_folder_that_another_run_holds_is_left_alone),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
