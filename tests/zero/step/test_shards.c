/* A rank that resumes reads about its own shard, whatever the layout that saved. */
#include "tests/support/ranks.h"
#include "tests/support/support.h"
#include "tests/zero/engine/fixture.h"

#define NUMEL ((size_t)3 << 20)
#define N_READERS 3

static _Thread_local size_t read_nbytes;

static int count_read(void *context, int handle, size_t offset, void *dst, size_t nbytes,
                      size_t *moved)
{
    read_nbytes += nbytes;
    return cz_system_fs()->read(context, handle, offset, dst, nbytes, moved);
}

static cz_status save(cz_comm *comm, void *dir, cz_error *err)
{
    cz_engine *engine = NULL;
    CZ_TRY(fixture_create((fixture){.numel = NUMEL}, comm, &engine, err));
    const cz_status status = fixture_step_and_save(engine, dir, 0, err);
    cz_engine_destroy(engine);
    return status;
}

typedef struct resuming {
    const char *dir;
    size_t read_nbytes[N_READERS];
} resuming;

static cz_status resume(cz_comm *comm, void *context, cz_error *err)
{
    resuming *r = context;
    cz_fs fs = *cz_system_fs();
    fs.read = count_read;
    cz_engine *engine = NULL;
    const fixture f = {.numel = NUMEL, .resume_dir = r->dir, .fs = &fs};
    const cz_status status = fixture_create(f, comm, &engine, err);
    r->read_nbytes[cz_comm_rank(comm)] = read_nbytes;
    cz_engine_destroy(engine);
    return status;
}

static void each_rank_reads_about_its_shard(void **state)
{
    (void)state;
    /* Three tensors with two moments each and a frozen one, of which a shard starts or ends within
     * a MiB that is read whole for its checksum. */
    const size_t shard_nbytes = (3 * 3 + 1) * NUMEL * sizeof(float) / N_READERS;
    for (size_t n_writers = 1; n_writers <= 5; n_writers += 4) {
        resuming r = {.dir = scratch_folder()};
        assert_ok(run_ranks((test_ranks){n_writers, 0}, save, (void *)r.dir, &err));
        assert_ok(run_ranks((test_ranks){N_READERS, 0}, resume, &r, &err));
        for (size_t rank = 0; rank < N_READERS; rank++)
            assert_in_range(r.read_nbytes[rank], shard_nbytes, shard_nbytes * 3 / 2);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {cmocka_unit_test(each_rank_reads_about_its_shard)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
