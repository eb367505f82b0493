/* The power fails before each call of a save, and after the last. CZ_TEST_SEEDS sets how many
 * random outcomes each such moment gets. Without it, only one restart a story loses power again. */
#include <stdio.h>
#include <string.h>

#include "core/memory.h"
#include "tests/durability/rig.h"

#define MAX_SEEN 256
#define SAMPLED_RESTART 6

typedef struct crash {
    disk *disk;
    size_t call;
    uint64_t min_step; /* That a resume must find. */
} crash;

/* One save, and all that a power loss during it could leave. */
typedef struct recording {
    const story *story;
    bool background;
    bool resumes; /* From what an earlier crash left, which the save then sweeps. */
    size_t n_seeds;
    disk *disk;
    bool is_quiet; /* Only the end of the save is tried. */
    bool is_on;
    uint64_t old_step;
    size_t n_calls;
    crash *crashes;
    size_t n_crashes;
    size_t capacity;
} recording;

/* The first two outcomes keep everything and nothing. */
static int note_crashes(void *context, disk_call call)
{
    (void)call;
    recording *r = context;
    for (size_t i = 0; r->is_on && i < 2 + r->n_seeds; i++) {
        test_rng rng = {cz_mix(r->n_calls, i), 0};
        const double probability = i < 2 ? (double)(1 - i) : rng_between(&rng, 0.3, 0.9);
        if (CZ_RESERVE(r->crashes, r->capacity, r->n_crashes + 1, NULL) != CZ_OK)
            abort();
        r->crashes[r->n_crashes++] =
            (crash){disk_after_power_loss(r->disk, probability, &rng), r->n_calls, r->old_step};
    }
    r->n_calls += r->is_on;
    return 0;
}

static cz_status play(recording *r, cz_engine *engine, cz_error *err)
{
    for (size_t i = 0; !r->resumes && i < r->story->n_earlier; i++) {
        CZ_TRY(rig_step(engine, err));
        CZ_TRY(rig_save(engine, r->story, r->background, err));
    }
    CZ_TRY(rig_step(engine, err));
    if (engine->rank == 0) {
        r->old_step = engine->step.n_steps - 1;
        r->is_on = !r->is_quiet;
    }
    CZ_TRY(cz_comm_agree(engine->comm, CZ_OK, err));
    return rig_save(engine, r->story, r->background, err);
}

static cz_status record_rank(cz_comm *comm, void *context, cz_error *err)
{
    recording *r = context;
    disk_port port;
    cz_engine *engine = NULL;
    disk_connect(&port, r->disk);
    port.before = note_crashes;
    port.context = r;
    CZ_TRY(rig_engine(&port.fs, comm, r->resumes, &engine, err));
    const cz_status status = play(r, engine, err);
    cz_engine_destroy(engine);
    return status;
}

/* The top of the folder is all that the next save goes by, so each one is continued once. */
typedef struct search {
    uint64_t seen[MAX_SEEN];
    size_t n_seen;
    size_t n_crashes;
} search;

static bool is_new(search *s, const cz_fs *fs, uint64_t step)
{
    const listing names = list_run(fs);
    const uint64_t key = cz_hash_bytes(step, names.text, strlen(names.text));
    for (size_t i = 0; i < s->n_seen; i++) {
        if (s->seen[i] == key)
            return false;
    }
    assert_true(s->n_seen < MAX_SEEN);
    s->seen[s->n_seen++] = key;
    return true;
}

static void explore(search *s, recording r, bool goes_on);

/* A restarted run saves again, and the power fails at each call of that save too. */
static void restart(search *s, const recording *before, disk *d, uint64_t step)
{
    const story next = {before->story->name, 0, before->story->tag, before->story->keep};
    const recording r = {.story = &next,
                         .background = before->background,
                         .resumes = step > 0,
                         .is_quiet = !getenv("CZ_TEST_SEEDS") && s->n_seen != SAMPLED_RESTART,
                         .n_seeds = before->n_seeds / 8,
                         .disk = d};
    explore(s, r, false);
}

static void explore(search *s, recording r, bool goes_on)
{
    disk_port port;
    assert_ok(run_ranks((test_ranks){N_RANKS, 0}, record_rank, &r, &err));
    const uint64_t new_step = ++r.old_step;
    r.is_on = true;
    note_crashes(&r, DISK_NEEDS_NO_ROOM);
    disk_connect(&port, r.disk);
    assert_null(strstr(list_run(&port.fs).text, " ."));

    for (size_t i = 0; i < r.n_crashes; i++) {
        const crash *c = &r.crashes[i];
        uint64_t step = 0;
        cz_error err = {.message = "it resumes from the wrong step"};
        disk_connect(&port, c->disk);
        if (check_run(&port.fs, &step, &err) != CZ_OK || step < c->min_step || step > new_step)
            test_fail("%s%s, with a power loss before call %zu: %s\nIt left:%s", r.story->name,
                      goes_on ? "" : " after a crash", c->call + 1, err.message,
                      list_run(&port.fs).text);
        if (goes_on && is_new(s, &port.fs, step))
            restart(s, &r, c->disk, step);
        disk_destroy(c->disk);
    }
    s->n_crashes += r.n_crashes;
    free(r.crashes);
}

static void explore_stories(bool background)
{
    const char *seeds = getenv("CZ_TEST_SEEDS");
    for (size_t i = 0; i < N_STORIES; i++) {
        search s = {0};
        const recording r = {.story = &stories[i],
                             .background = background,
                             .n_seeds = seeds ? strtoul(seeds, NULL, 10) : 2,
                             .disk = rig_disk()};
        explore(&s, r, true);
        disk_destroy(r.disk);
        printf("%s: %zu power losses, %zu restarts\n", r.story->name, s.n_crashes, s.n_seen);
    }
}

static void a_direct_save_leaves_the_old_tag_or_the_new(void **state)
{
    (void)state;
    explore_stories(false);
}

static void a_background_save_does_too(void **state)
{
    (void)state;
    explore_stories(true);
    assert_true(n_background_saves > 0);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_direct_save_leaves_the_old_tag_or_the_new),
        cmocka_unit_test(a_background_save_does_too),
    };
    return cmocka_run_group_tests(tests, rig_set_up, NULL);
}
