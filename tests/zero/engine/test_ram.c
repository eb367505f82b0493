/* The check of RAM, on machines whose /proc and cgroup files are made up. */
#include <czero/czero.h>
#include <limits.h>
#include <stdio.h>
#include <string.h>

#include "core/folders.h"
#include "tests/support/ranks.h"
#include "tests/support/support.h"
#include "tests/support/tables.h"
#include "zero/engine/ram_check.h"

#define V2_MOUNT "30 24 0:26 / /sys/fs/cgroup rw,nosuid shared:4 - cgroup2 cgroup2 rw\n"

static int open_under_root(void *root, const char *path, cz_open_mode mode, int *handle)
{
    char moved[PATH_MAX];
    snprintf(moved, sizeof moved, "%s%s", (const char *)root, path);
    return cz_system_fs()->open(NULL, moved, mode, handle);
}

static void put(const cz_fs *fs, const char *dir, const char *name, const char *text)
{
    const char *folder = scratch_format("%s%s", (const char *)fs->context, dir);
    assert_ok(cz_make_folders(cz_system_fs(), folder, &err));
    write_file(scratch_format("%s/%s", folder, name), text, strlen(text));
}

static const char *mib(size_t count)
{
    return scratch_format("%zu\n", count * CZ_MIB);
}

/* It has 1,000 MiB free, and plenty of swap. */
static cz_fs machine(const char *cgroup, const char *mounts)
{
    cz_fs fs = *cz_system_fs();
    fs.context = (void *)scratch_folder();
    fs.open = open_under_root;
    put(&fs, "/proc", "meminfo",
        "MemTotal: 4096000 kB\nMemFree: 1024 kB\nMemAvailable:   1024000 kB\nSwapFree: 99999999 "
        "kB\n");
    put(&fs, "/proc/self", "cgroup", cgroup);
    put(&fs, "/proc/self", "mountinfo", mounts);
    return fs;
}

static void assert_limits(const cz_fs *fs, size_t count, const size_t *free_mib)
{
    cz_ram ram;
    assert_ok(cz_ram_read(fs, &ram, &err));
    assert_int_equal(ram.n_limits, count);
    for (size_t i = 0; i < count; i++)
        assert_int_equal(ram.limits[i].free_nbytes, free_mib[i] * CZ_MIB);
}

static void every_level_of_version_2_counts_and_cache_is_free(void **state)
{
    (void)state;
    const cz_fs fs = machine("0::/job/step/task\n", "1 0 8:1 / / rw - ext4 /dev/sda rw\n" V2_MOUNT);
    put(&fs, "/sys/fs/cgroup/job/step/task", "memory.max", "max\n");
    put(&fs, "/sys/fs/cgroup/job/step", "memory.max", mib(800));
    put(&fs, "/sys/fs/cgroup/job/step", "memory.current", mib(900));
    put(&fs, "/sys/fs/cgroup/job", "memory.max", mib(500));
    put(&fs, "/sys/fs/cgroup/job", "memory.current", mib(450));
    put(&fs, "/sys/fs/cgroup/job", "memory.stat",
        scratch_format("file %sshmem %sinactive_file %sactive_file %s", mib(400), mib(100),
                       mib(200), mib(100)));
    assert_limits(&fs, 3, (size_t[]){1000, 0, 350});
}

static void a_container_of_version_1_sees_its_group_as_the_root(void **state)
{
    (void)state;
    const cz_fs fs =
        machine("5:cpu:/other\n4:blkio,memory:/docker/a b/inner\n0::/\n",
                "3 2 0:3 /docker/a\\040b /cpu ro - cgroup cgroup rw,cpu\n"
                "4 2 0:4 /docker/a /wrong ro - cgroup cgroup rw,blkio,memory\n"
                "5 2 0:4 /docker/a\\040b /my\\040ram ro - cgroup cgroup rw,blkio,memory\n");
    put(&fs, "/my ram/inner", "memory.limit_in_bytes", "9223372036854771712\n");
    put(&fs, "/my ram", "memory.limit_in_bytes", mib(600));
    put(&fs, "/my ram", "memory.usage_in_bytes", mib(300));
    put(&fs, "/my ram", "memory.stat",
        scratch_format("inactive_file %stotal_inactive_file %s", mib(1), mib(50)));
    assert_limits(&fs, 2, (size_t[]){1000, 350});
}

static void what_cannot_be_read_limits_nothing(void **state)
{
    (void)state;
    const cz_fs fs = machine("garbage\n0::/", "\n1 2\n - \n1 2 3 4 5 6 - cgroup\n" V2_MOUNT);
    put(&fs, "/proc", "meminfo", "MemAvailable: lots\n");
    assert_limits(&fs, 0, NULL);
    put(&fs, "/sys/fs/cgroup", "memory.max", mib(64));
    assert_limits(&fs, 1, (size_t[]){64});
}

static void the_variable_replaces_all_limits(void **state)
{
    (void)state;
    const cz_fs fs = machine("", "");
    cz_ram ram;
    setenv(CZ_FREE_RAM_VARIABLE, "5000", 1);
    assert_limits(&fs, 1, (size_t[]){5000});
    setenv(CZ_FREE_RAM_VARIABLE, "unlimited", 1);
    assert_limits(&fs, 0, NULL);
    setenv(CZ_FREE_RAM_VARIABLE, "5GB", 1);
    assert_fails(cz_ram_read(&fs, &ram, &err), CZ_ERR_CONFIG, "\"5GB\"", "number of MiB");
    unsetenv(CZ_FREE_RAM_VARIABLE);
}

typedef struct cluster {
    cz_fs fs[3];
    uint64_t hosts[3];
    size_t mib_a_rank;
} cluster;

static cz_status ask(cz_comm *comm, void *context, cz_error *err)
{
    const cluster *c = context;
    const size_t rank = cz_comm_rank(comm);
    cz_ram_demand demand;
    CZ_TRY(cz_weigh_ram(&c->fs[rank], c->hosts[rank], comm, c->mib_a_rank * CZ_MIB, &demand, err));
    return cz_comm_agree(comm, cz_judge_ram(&demand, "do less", err), err);
}

static void ranks_add_up_under_the_limits_that_they_share(void **state)
{
    (void)state;
    const test_ranks three = {.count = 3};
    cluster c = {.mib_a_rank = 400};
    for (size_t rank = 0; rank < 3; rank++) {
        c.fs[rank] = machine(rank == 0 ? "0::/a\n" : "0::/b\n", V2_MOUNT);
        put(&c.fs[rank], "/sys/fs/cgroup/a", "memory.max", mib(900));
        put(&c.fs[rank], "/sys/fs/cgroup/b", "memory.max", mib(900));
    }
    assert_fails(run_ranks(three, ask, &c, &err), CZ_ERR_MEMORY, "1.2 GiB more of RAM for 3 ranks",
                 "1000.0 MiB are free on the machine; do less", "=unlimited");
    c.hosts[0] = 1;
    assert_ok(run_ranks(three, ask, &c, &err));
    c.mib_a_rank = 460;
    assert_fails(run_ranks(three, ask, &c, &err), CZ_ERR_MEMORY, "rank 1: ", "for 2 ranks",
                 "/sys/fs/cgroup/b/memory.max");
}

typedef struct appetite {
    size_t numel;
    size_t last_caller_nbytes; /* The last rank's. */
} appetite;

static cz_status create_engine(cz_comm *comm, void *context, cz_error *err)
{
    const appetite *wanted = context;
    cz_engine_options options = CZ_ENGINE_OPTIONS_INIT;
    cz_param param = CZ_PARAM_INIT;
    cz_config *config = NULL;
    cz_params *params = NULL;
    cz_engine *engine = NULL;
    cz_status status;

    param.name = "w";
    param.shape = (cz_shape){1, {wanted->numel}};
    CZ_TRY_CLEANUP(cz_config_parse("{}", &config, err));
    CZ_TRY_CLEANUP(cz_params_create(&params, err));
    CZ_TRY_CLEANUP(cz_params_add_group(params, &(cz_group)CZ_GROUP_INIT, err));
    CZ_TRY_CLEANUP(cz_params_add(params, &param, err));
    CZ_TRY_CLEANUP(pattern_table(&options.weights, err));
    CZ_TRY_CLEANUP(pattern_add(options.weights, "w", CZ_FP32, param.shape, 0, err));
    options.config = config;
    options.params = params;
    options.comm = comm;
    options.caller_nbytes = cz_comm_rank(comm) == 2 ? wanted->last_caller_nbytes : 0;
    status = cz_engine_create(&options, &engine, err);

cleanup:
    cz_engine_destroy(engine);
    cz_table_close(options.weights);
    cz_params_destroy(params);
    cz_config_destroy(config);
    return status;
}

static void the_engine_refuses_more_than_this_machine_has(void **state)
{
    (void)state;
    const test_ranks three = {.count = 3};
    assert_ok(run_ranks(three, create_engine, &(appetite){8, 0}, &err));
    assert_fails(run_ranks(three, create_engine, &(appetite){(size_t)1 << 42, 0}, &err),
                 CZ_ERR_MEMORY, "192.0 TiB more of RAM for 3 ranks", "a higher ZeRO stage");
    assert_fails(run_ranks(three, create_engine, &(appetite){8, SIZE_MAX}, &err), CZ_ERR_MEMORY,
                 "more of RAM for 3 ranks");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_level_of_version_2_counts_and_cache_is_free),
        cmocka_unit_test(a_container_of_version_1_sees_its_group_as_the_root),
        cmocka_unit_test(what_cannot_be_read_limits_nothing),
        cmocka_unit_test(the_variable_replaces_all_limits),
        cmocka_unit_test(ranks_add_up_under_the_limits_that_they_share),
        cmocka_unit_test(the_engine_refuses_more_than_this_machine_has),
    };
    unsetenv(CZ_FREE_RAM_VARIABLE);
    return cmocka_run_group_tests(tests, NULL, NULL);
}
