/* Every byte of a small checkpoint is changed in turn. CZ_TEST_SEEDS sets how many of the 255 other
 * values each takes. Those of `latest` take all. */
#include <stdio.h>
#include <string.h>

#include "core/files.h"
#include "core/folders.h"
#include "tests/durability/rig.h"

#define TAG_DIR RUN_DIR "/global_step2"

typedef struct counts {
    size_t n_bytes;
    size_t n_noticed;
    size_t n_harmless;
} counts;

static cz_status save_twice(cz_comm *comm, void *fs, cz_error *err)
{
    cz_engine *engine = NULL;
    cz_status status = rig_engine(fs, comm, false, &engine, err);
    for (size_t i = 0; i < 2 && status == CZ_OK; i++) {
        status = rig_step(engine, err);
        if (status == CZ_OK)
            status = rig_save(engine, &stories[0], false, err);
    }
    cz_engine_destroy(engine);
    return status;
}

/* A `latest` that comes to name another tag gives that tag's true step and values. */
static bool is_noticed(const cz_fs *fs, const char *path, size_t offset)
{
    uint64_t step = 0;
    cz_error err;
    const cz_status status = check_tag(fs, RUN_DIR, &step, &err);
    if (status == CZ_OK) {
        assert_int_equal(step, strcmp(read_latest(fs).text, "global_step1") == 0 ? 1 : 2);
        return false;
    }
    const bool names_tensor = !cz_ends_with(path, ".h5") || cz_starts_with(err.message, "reading ");
    if ((status != CZ_ERR_FORMAT && status != CZ_ERR_UNSUPPORTED) || !strstr(err.message, path) ||
        !names_tensor)
        test_fail("byte %zu of %s gave %d: %s", offset, path, status, err.message);
    return true;
}

/* The first change flips one bit. The others count on from there through all masks but 0. */
static void change_every_byte(const cz_fs *fs, const char *path, size_t n_values, counts *t)
{
    cz_string clean;
    int handle = -1;
    size_t moved = 0;
    const size_t n_noticed = t->n_noticed;
    assert_ok(cz_read_bytes(fs, path, CZ_MIB, &clean, &err));
    assert_int_equal(fs->open(fs->context, path, CZ_OPEN_WRITE, &handle), 0);
    for (size_t offset = 0; offset < clean.length; offset++) {
        for (size_t i = 0; i < n_values; i++) {
            const size_t mask = ((1U << offset % 8) - 1 + 127 * i) % 255 + 1;
            const char changed = (char)(clean.data[offset] ^ (char)mask);
            assert_int_equal(fs->write(fs->context, handle, offset, &changed, 1, &moved), 0);
            ++*(is_noticed(fs, path, offset) ? &t->n_noticed : &t->n_harmless);
        }
        assert_int_equal(fs->write(fs->context, handle, offset, clean.data + offset, 1, &moved), 0);
    }
    fs->close(fs->context, handle);
    free(clean.data);
    t->n_bytes += clean.length;

    /* Only a shard has bytes that czero never reads: HDF5's structure. */
    assert_true(t->n_noticed > n_noticed);
    if (!cz_ends_with(path, ".h5") && !cz_ends_with(path, "latest"))
        assert_int_equal(t->n_noticed - n_noticed, clean.length * n_values);
}

static void every_changed_byte_is_noticed_or_harmless(void **state)
{
    (void)state;
    const char *seeds = getenv("CZ_TEST_SEEDS");
    const size_t n_values = seeds ? cz_min(strtoul(seeds, NULL, 10), 255) : 1;
    disk_port port;
    cz_names names = {0};
    counts t = {0};
    disk_connect(&port, rig_disk());
    assert_ok(run_ranks((test_ranks){N_RANKS, 0}, save_twice, &port.fs, &err));
    assert_ok(cz_list_folder(&port.fs, TAG_DIR, &names, &err));
    assert_int_equal(names.count, 3 + 2 * N_RANKS);
    for (size_t i = 0; i < names.count; i++)
        change_every_byte(&port.fs, scratch_format(TAG_DIR "/%s", names.names[i]), n_values, &t);
    change_every_byte(&port.fs, RUN_DIR "/latest", 255, &t);
    printf("%zu bytes: %zu changes noticed, %zu harmless\n", t.n_bytes, t.n_noticed, t.n_harmless);
    assert_int_equal(disk_n_open(port.disk), 0);
    cz_names_clear(&names);
    disk_destroy(port.disk);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_changed_byte_is_noticed_or_harmless),
    };
    return cmocka_run_group_tests(tests, rig_set_up, NULL);
}
