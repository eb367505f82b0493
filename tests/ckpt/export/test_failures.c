#include <errno.h>
#include <string.h>

#include "tests/ckpt/export/samples.h"
#include "tests/core/faulty_fs.h"

static const cz_export_options fast = {sizeof fast, .no_sync = true};

static const char *lived_in_folder(void)
{
    static const char *const names[] = {
        "config.json", "model.safetensors", "out.bin", "out.h5", "pytorch_model.bin.index.json",
    };
    const char *folder = scratch_folder();
    for (size_t i = 0; i < CZ_LENGTH(names); i++)
        write_file(scratch_format("%s/%s", folder, names[i]), names[i], strlen(names[i]));
    return folder;
}

static int refuse_link(void *context, const char *from, const char *to)
{
    (void)context, (void)from, (void)to;
    return EPERM;
}

/* Only a failure after the commit, to sync a folder or to remove a draft, may leave the output. */
static void fail_each_call(cz_table *table, const char *name, const cz_export_options *options,
                           bool has_links)
{
    static const cz_attachment files[] = {{"config.json", "{}", 2}, {"in/side", "a", 1}};
    const cz_export_extras extras = {.files = files, .n_files = 2};
    const char *done = lived_in_folder();
    const char *before = snapshot(done);
    faulty_fs *clean = faulty_fs_create(0);
    assert_ok(cz_export(&clean->fs, table, scratch_format("%s/%s", done, name), options, &extras,
                        NULL, &err));
    const char *after = snapshot(done);

    for (size_t call = 1; call <= clean->n_calls; call++) {
        faulty_fs *faulty = faulty_fs_create(call);
        if (!has_links)
            faulty->fs.link = refuse_link;
        const char *folder = lived_in_folder();
        const char *path = scratch_format("%s/%s", folder, name);
        cz_error err = {0};
        const cz_status status = cz_export(&faulty->fs, table, path, options, &extras, NULL, &err);
        const char *now = snapshot(folder);
        assert_int_equal(faulty->n_open, 0);
        if (status != CZ_OK)
            assert_contains(err.message, "check the disk");
        if (strstr(err.message, "the output is whole"))
            assert_contains(now, after);
        else if (status == CZ_OK || (cz_export_is_file(name) && call + 3 > clean->n_calls))
            assert_string_equal(now, after);
        else
            assert_string_equal(now, before);
    }
}

static void whichever_call_fails_the_folder_is_as_before_or_done(void **state)
{
    (void)state;
    cz_table *table = sample_table(0); /* In order, so that each run makes the same calls. */
    for (size_t i = 0; i < 5; i++)
        sample_add(table, scratch_format("w%zu", i), CZ_FP32, (cz_shape){0}, NULL);
    sample_tie(table, "tie", "w0");
    const cz_export_options plain = CZ_EXPORT_OPTIONS_INIT;
    cz_export_options sharded = fast;
    sharded.max_shard_nbytes = 1;
    cz_export_options safe = plain;
    safe.safe_serialization = true;

    fail_each_call(table, "a/b/out.safetensors", &plain, true);
    fail_each_call(table, "out.bin", &plain, true);
    fail_each_call(table, "out.h5", &plain, true);
    fail_each_call(table, "a/model", &plain, true);
    fail_each_call(table, ".", &sharded, true);
    fail_each_call(table, ".", &safe, true);
    fail_each_call(table, ".", &safe, false);
    cz_table_close(table);
}

static cz_table *large_table(void)
{
    cz_table *table = sample_table(0);
    sample_add(table, "w", CZ_FP32, (cz_shape){1, {4 * CZ_MIB}}, NULL);
    return table;
}

static int write_until_full(void *limit, int handle, size_t offset, const void *src, size_t nbytes,
                            size_t *moved)
{
    if (offset + nbytes > *(const size_t *)limit)
        return ENOSPC;
    return cz_system_fs()->write(NULL, handle, offset, src, nbytes, moved);
}

static void a_failure_on_the_writing_thread_reaches_the_caller(void **state)
{
    (void)state;
    const char *folder = scratch_folder();
    const char *path = scratch_format("%s/out.safetensors", folder);
    cz_table *table = large_table();
    for (size_t limit = 16 * CZ_MIB; limit > 1000; limit /= 2) {
        cz_fs fs = *cz_system_fs();
        fs.context = &limit;
        fs.write = write_until_full;
        assert_fails(cz_export(&fs, table, path, &fast, NULL, NULL, &err), CZ_ERR_IO, path,
                     "free some space");
        assert_string_equal(list_folder(folder), "");
    }
    cz_table_close(table);
}

typedef struct bad_walk {
    cz_table *table;
    cz_status status;
} bad_walk;

/* Visits half of the first tensor, and then ends. */
static cz_status walk_half(void *context, cz_role role, const cz_visitor *visitor, cz_error *err)
{
    (void)role;
    const bad_walk *walk = context;
    const cz_entry *entry = cz_table_entry(walk->table, 0);
    CZ_TRY(visitor->visit(visitor->state, entry, 0, entry->shape.dims[0] / 2, err));
    return walk->status == CZ_OK ? CZ_OK : cz_fail(err, walk->status, "a bad checksum");
}

static cz_status read_zeros(void *context, const cz_entry *entry, size_t begin, size_t numel,
                            void *dst, cz_error *err)
{
    (void)context, (void)entry, (void)begin, (void)err;
    memset(dst, 0, numel * sizeof(float));
    return CZ_OK;
}

static void a_source_that_fails_or_leaves_a_gap_gives_no_output(void **state)
{
    (void)state;
    bad_walk walk = {0};
    const cz_source source = {sizeof source, "the source", &walk, read_zeros, NULL};
    const cz_entry entry = {sizeof entry, "w", .shape = {1, {4 * CZ_MIB}}};
    assert_ok(cz_table_create(&source, &walk.table, &err));
    assert_ok(cz_table_add(walk.table, &entry, &err));
    cz_table_set_hooks(walk.table, &(cz_table_hooks){.walk = walk_half});
    const char *folder = scratch_folder();
    assert_fails(cz_table_export(walk.table, folder, &fast, &err), CZ_ERR_FORMAT,
                 "the source gave 8388608 bytes", "16777216");
    walk.status = CZ_ERR_IO;
    assert_fails(cz_table_export(walk.table, folder, &fast, &err), CZ_ERR_IO, "a bad checksum");
    assert_string_equal(list_folder(folder), "");
    cz_table_close(walk.table);
}

static size_t little_space(void *context, const char *path)
{
    (void)context, (void)path;
    return 16 * CZ_MIB;
}

static void the_size_is_checked_against_the_free_space(void **state)
{
    (void)state;
    const char *folder = scratch_folder();
    const char *path = scratch_format("%s/a/out.bin", folder);
    cz_table *table = large_table();
    cz_fs fs = *cz_system_fs();
    fs.free_nbytes = little_space;
    assert_fails(cz_export(&fs, table, path, &fast, NULL, NULL, &err), CZ_ERR_IO, path,
                 "needs about 16.0 MiB (16,777,473 bytes)", "(16,777,216 bytes) free");
    assert_string_equal(list_folder(folder), "");
    cz_export_options half = fast;
    half.dtype = CZ_BF16;
    assert_ok(cz_export(&fs, table, path, &half, NULL, NULL, &err));
    cz_table_close(table);
}

typedef struct watcher {
    size_t n_calls;
    size_t done_nbytes;
    size_t stop_nbytes;
    volatile sig_atomic_t stop;
} watcher;

static void watch(void *context, size_t done_nbytes, size_t total_nbytes)
{
    watcher *w = context;
    assert_int_equal(total_nbytes, 16 * CZ_MIB);
    assert_true(w->n_calls++ == 0 ? done_nbytes == 0 : done_nbytes > w->done_nbytes);
    w->done_nbytes = done_nbytes;
    w->stop = done_nbytes >= w->stop_nbytes;
}

static void progress_is_told_and_a_stop_leaves_nothing(void **state)
{
    (void)state;
    const char *folder = scratch_folder();
    const char *path = scratch_format("%s/a/model", folder);
    cz_table *table = large_table();
    watcher w = {.stop_nbytes = 5 * CZ_MIB};
    const cz_export_extras extras = {.progress = watch, .context = &w, .stop = &w.stop};
    assert_fails(cz_export(cz_system_fs(), table, path, &fast, &extras, NULL, &err), CZ_ERR_IO,
                 "interrupted");
    assert_true(w.done_nbytes < 6 * CZ_MIB);
    assert_string_equal(list_folder(folder), "");

    w = (watcher){.stop_nbytes = SIZE_MAX};
    assert_ok(cz_export(cz_system_fs(), table, path, &fast, &extras, NULL, &err));
    assert_int_equal(w.done_nbytes, 16 * CZ_MIB);
    cz_table_close(table);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(whichever_call_fails_the_folder_is_as_before_or_done),
        cmocka_unit_test(a_failure_on_the_writing_thread_reaches_the_caller),
        cmocka_unit_test(a_source_that_fails_or_leaves_a_gap_gives_no_output),
        cmocka_unit_test(the_size_is_checked_against_the_free_space),
        cmocka_unit_test(progress_is_told_and_a_stop_leaves_nothing),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
