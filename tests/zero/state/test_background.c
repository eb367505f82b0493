/* Saves in flight: what goes on meanwhile, and what they leave. A gate holds the writer back. */
#include <errno.h>
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <string.h>
#include <time.h>

#include "core/folders.h"
#include "core/lock.h"
#include "core/ram.h"
#include "core/system.h"
#include "tests/support/ranks.h"
#include "tests/support/support.h"
#include "tests/support/tables.h"
#include "tests/zero/engine/fixture.h"

#define PATIENCE_SECONDS 120
#define NUMEL 300001 /* More than a block of a file. */

/* One rank's files. */
typedef struct gate {
    cz_fs fs;
    pthread_t trainer;
    atomic_bool is_shut; /* While it is set, no shard file is created. */
    atomic_bool is_full;
    atomic_size_t n_slow_calls; /* The trainer's reads, writes and syncs, but the lock's line. */
    atomic_int lock_handle;
} gate;

static void note_call(gate *g)
{
    g->n_slow_calls += pthread_equal(g->trainer, pthread_self()) != 0;
}

static int gate_open(void *context, const char *path, cz_open_mode mode, int *handle)
{
    gate *g = context;
    const double deadline = cz_seconds() + PATIENCE_SECONDS;
    while (mode == CZ_OPEN_CREATE && cz_ends_with(path, ".h5") && g->is_shut) {
        if (cz_seconds() > deadline)
            return ETIMEDOUT;
        nanosleep(&(struct timespec){.tv_nsec = 200000}, NULL);
    }
    const int code = cz_system_fs()->open(NULL, path, mode, handle);
    if (code == 0 && cz_ends_with(path, CZ_LOCK_NAME))
        g->lock_handle = *handle;
    else if (code == 0 && *handle == g->lock_handle)
        g->lock_handle = -1;
    return code;
}

static int gate_read(void *context, int handle, size_t offset, void *dst, size_t nbytes,
                     size_t *moved)
{
    note_call(context);
    return cz_system_fs()->read(NULL, handle, offset, dst, nbytes, moved);
}

static int gate_write(void *context, int handle, size_t offset, const void *src, size_t nbytes,
                      size_t *moved)
{
    gate *g = context;
    if (handle != g->lock_handle)
        note_call(g);
    return g->is_full ? ENOSPC : cz_system_fs()->write(NULL, handle, offset, src, nbytes, moved);
}

static int gate_sync(void *context, int handle)
{
    note_call(context);
    return cz_system_fs()->sync(NULL, handle);
}

typedef struct rank {
    gate gate;
    cz_comm *comm;
    cz_engine *engine;
    const char *dir;
    cz_save_result result;
} rank;

typedef struct trial {
    cz_status (*play)(rank *r, cz_error *err);
    const char *config;
    const char *dir;
} trial;

static cz_status play_rank(cz_comm *comm, void *context, cz_error *err)
{
    const trial *t = context;
    rank r = {.comm = comm, .dir = t->dir, .result = CZ_SAVE_RESULT_INIT};
    r.gate.trainer = pthread_self();
    r.gate.lock_handle = -1;
    r.gate.fs = *cz_system_fs();
    r.gate.fs.context = &r.gate;
    r.gate.fs.open = gate_open;
    r.gate.fs.read = gate_read;
    r.gate.fs.write = gate_write;
    r.gate.fs.sync = gate_sync;
    const fixture f = {.config = t->config, .numel = NUMEL, .fs = &r.gate.fs};
    CZ_TRY(fixture_create(f, comm, &r.engine, err));
    const cz_status status = t->play(&r, err);
    r.gate.is_shut = false;
    cz_engine_destroy(r.engine);
    return status;
}

/* Returns the run's folder. */
static const char *play(cz_status (*body)(rank *, cz_error *), size_t n_ranks, const char *config)
{
    trial t = {body, config, scratch_folder()};
    assert_ok(run_ranks((test_ranks){n_ranks, 0}, play_rank, &t, &err));
    return t.dir;
}

static cz_status step(rank *r, cz_error *err)
{
    CZ_TRY(fixture_pass(r->engine, 1, err));
    return cz_engine_step(r->engine, NULL, err);
}

static cz_status save(rank *r, const char *tag, bool background, cz_error *err)
{
    cz_save_options options = CZ_SAVE_OPTIONS_INIT;
    options.dir = r->dir;
    options.tag = tag;
    options.background = background;
    return cz_engine_save(r->engine, &options, err);
}

static cz_status poll_save(rank *r, bool wait, cz_error *err)
{
    return cz_engine_poll_save(r->engine, wait, &r->result, err);
}

/* The tag "late" must hold the weights, moments and counts of the tag "direct". */
static void assert_same_tags(const char *dir)
{
    cz_ckpt *direct = NULL;
    cz_ckpt *late = NULL;
    assert_ok(cz_ckpt_open(dir, "direct", &direct, &err));
    assert_ok(cz_ckpt_open(dir, "late", &late, &err));
    assert_int_equal(cz_ckpt_step(late), cz_ckpt_step(direct));
    float *values = scratch_alloc(2 * NUMEL, sizeof *values);
    cz_table *expected = cz_ckpt_table(direct);
    for (size_t i = 0; i < cz_table_n_entries(expected); i++) {
        const cz_entry *entry = cz_table_entry(expected, i);
        const cz_entry *found = cz_table_find(cz_ckpt_table(late), entry->name, entry->role);
        assert_non_null(found);
        assert_int_equal(found->kind, entry->kind);
        assert_int_equal(found->n_updates, entry->n_updates);
        assert_ok(cz_table_read(expected, entry, 0, NUMEL, CZ_FP32, values, &err));
        assert_ok(
            cz_table_read(cz_ckpt_table(late), found, 0, NUMEL, CZ_FP32, values + NUMEL, &err));
        assert_memory_equal(values, values + NUMEL, NUMEL * sizeof *values);
    }
    cz_ckpt_close(late);
    cz_ckpt_close(direct);
}

/* Leaves "late" in flight, behind the shut gate. */
static cz_status save_both_ways(rank *r, cz_error *err)
{
    CZ_TRY(step(r, err));
    CZ_TRY(save(r, "direct", false, err));
    r->gate.is_shut = true;
    r->gate.n_slow_calls = 0;
    return save(r, "late", true, err);
}

static cz_status train_through_a_save(rank *r, cz_error *err)
{
    CZ_TRY(save_both_ways(r, err));
    CZ_TRY(step(r, err));
    CZ_TRY(poll_save(r, false, err));
    EXPECT(r->result.state == CZ_SAVE_IN_FLIGHT && r->result.in_background);
    r->gate.is_shut = false;

    /* Steps alone must bring the commit. */
    const double deadline = cz_seconds() + PATIENCE_SECONDS;
    for (double is_late = 0; r->engine->saving.in_flight && is_late == 0;) {
        CZ_TRY(cz_engine_step(r->engine, NULL, err));
        sched_yield();
        is_late = cz_seconds() > deadline;
        CZ_TRY(cz_comm_sum(r->comm, &is_late, 1, err));
    }
    CZ_TRY(poll_save(r, false, err));
    EXPECT(r->result.state == CZ_SAVE_COMMITTED && r->result.n_steps == 1);
    EXPECT(strcmp(r->result.tag, "late") == 0 && r->gate.n_slow_calls == 0);
    CZ_TRY(poll_save(r, false, err));
    EXPECT(r->result.state == CZ_SAVE_NONE);
    return CZ_OK;
}

static void a_tag_holds_its_own_step_and_training_waits_for_no_file(void **state)
{
    (void)state;
    assert_same_tags(play(train_through_a_save, 1, NULL));
    assert_same_tags(play(train_through_a_save, 3, NULL));
    assert_same_tags(play(train_through_a_save, 2, "{\"zero_optimization\": {\"stage\": 0}}"));
}

static cz_status freeze_during_a_save(rank *r, cz_error *err)
{
    static const cz_freeze_change changes[] = {{"embedding", false}, {"a.w", true}, {"b.w", true}};
    CZ_TRY(save_both_ways(r, err));
    r->gate.is_shut = false;
    CZ_TRY(cz_engine_freeze(r->engine, changes, CZ_LENGTH(changes), err));
    CZ_TRY(poll_save(r, false, err));
    EXPECT(r->result.state == CZ_SAVE_COMMITTED);
    EXPECT(r->engine->saving.snapshot.nbytes == r->engine->plan.snapshot_nbytes);
    return CZ_OK;
}

static cz_status load_during_a_save(rank *r, cz_error *err)
{
    cz_load_options options = CZ_LOAD_OPTIONS_INIT;
    options.partial = true;
    CZ_TRY(save_both_ways(r, err));
    CZ_TRY(pattern_table(&options.weights, err));
    CZ_TRY(pattern_add(options.weights, "embedding", CZ_FP32, (cz_shape){1, {NUMEL}}, 7, err));
    r->gate.is_shut = false;
    const cz_status status = cz_engine_load(r->engine, &options, err);
    cz_table_close(options.weights);
    return status;
}

static cz_status keep_a_weight_during_a_save(rank *r, cz_error *err)
{
    CZ_TRY(save_both_ways(r, err));
    CZ_TRY(cz_engine_acquire(r->engine, 0, err));
    memset((void *)cz_engine_weight(r->engine, 0), 0, NUMEL * sizeof(uint16_t));
    r->gate.is_shut = false;
    CZ_TRY(cz_engine_keep_weight(r->engine, 0, err));
    CZ_TRY(cz_engine_release(r->engine, 0, err));
    return poll_save(r, true, err);
}

static cz_status abort_during_a_save(rank *r, cz_error *err)
{
    CZ_TRY(save_both_ways(r, err));
    if (cz_comm_rank(r->comm) == 1)
        EXPECT(cz_engine_abort(r->engine, cz_fail(err, CZ_ERR_IO, "no data"), err) == CZ_ERR_IO);
    else
        EXPECT(poll_save(r, false, err) == CZ_ERR_IO && r->result.state == CZ_SAVE_IN_FLIGHT);
    r->gate.is_shut = false;
    return poll_save(r, true, err);
}

static void what_changes_the_engine_does_not_reach_the_tag(void **state)
{
    (void)state;
    assert_same_tags(play(freeze_during_a_save, 2, NULL));
    assert_same_tags(play(load_during_a_save, 2, NULL));
    assert_same_tags(play(keep_a_weight_during_a_save, 2, NULL));
    assert_same_tags(play(abort_during_a_save, 2, NULL));
}

static void destroying_commits_for_one_rank_and_leaves_nothing_of_several(void **state)
{
    (void)state;
    assert_same_tags(play(save_both_ways, 1, NULL));
    const char *dir = play(save_both_ways, 3, NULL);
    assert_string_equal(list_folder(dir), "direct latest");
    assert_string_equal(read_file(scratch_format("%s/latest", dir), NULL), "direct");
}

static cz_status fail_and_go_on(rank *r, cz_error *err)
{
    r->gate.is_full = cz_comm_rank(r->comm) == 1;
    CZ_TRY(save(r, "lost", true, err));
    CZ_TRY(step(r, err));
    EXPECT(poll_save(r, true, err) == CZ_ERR_IO && strstr(err->message, "rank 1: cannot write"));
    EXPECT(r->result.state == CZ_SAVE_FAILED);

    CZ_TRY(save(r, "unheard", true, err));
    EXPECT(save(r, "refused", true, err) == CZ_ERR_IO && strstr(err->message, "of unheard"));
    r->gate.is_full = false;
    CZ_TRY(save(r, "first", true, err));
    CZ_TRY(save(r, "second", true, err));
    return poll_save(r, true, err);
}

static void a_failure_reaches_all_ranks_once_and_leaves_no_file(void **state)
{
    (void)state;
    assert_string_equal(list_folder(play(fail_and_go_on, 2, NULL)), "first latest second");
}

static cz_status save_what_is_gone_at_once(rank *r, cz_error *err)
{
    char text[] = "early";
    cz_save_options options = CZ_SAVE_OPTIONS_INIT;
    options.dir = r->dir;
    options.tag = options.user_state = text;
    options.attachments = &(cz_attachment){text, text, sizeof text};
    options.n_attachments = 1;
    options.background = true;
    CZ_TRY(pattern_table(&options.buffers, err));
    CZ_TRY(pattern_add(options.buffers, "mean", CZ_FP16, (cz_shape){1, {3}}, 9, err));
    CZ_TRY(pattern_add(options.buffers, "spread", CZ_FP32, (cz_shape){1, {2}}, 8, err));
    r->gate.is_shut = true;
    const cz_status status = cz_engine_save(r->engine, &options, err);
    cz_table_close(options.buffers);
    text[0] = 'X';
    r->gate.is_shut = false;
    return status == CZ_OK ? poll_save(r, true, err) : status;
}

static void the_options_are_copied(void **state)
{
    (void)state;
    cz_ckpt *ckpt = NULL;
    cz_attachment file;
    assert_ok(cz_ckpt_open(play(save_what_is_gone_at_once, 2, NULL), "early", &ckpt, &err));
    assert_string_equal(cz_ckpt_user_state(ckpt), "early");
    assert_ok(cz_ckpt_attachment(ckpt, "early", &file, &err));
    assert_string_equal(file.data, "early");
    assert_near(read_weight(cz_ckpt_table(ckpt), "spread", NULL)[1], pattern_value(8, 1, CZ_FP32),
                0);
    cz_ckpt_close(ckpt);
}

static cz_status save_without_room(rank *r, cz_error *err)
{
    setenv(CZ_FREE_RAM_VARIABLE, "1", true);
    const cz_status status = save(r, NULL, true, err);
    setenv(CZ_FREE_RAM_VARIABLE, "unlimited", true);
    CZ_TRY(status);
    CZ_TRY(poll_save(r, false, err));
    EXPECT(r->result.state == CZ_SAVE_COMMITTED && !r->result.in_background);

    r->gate.fs.is_serial = true;
    CZ_TRY(save(r, NULL, true, err));
    CZ_TRY(poll_save(r, false, err));
    EXPECT(r->result.state == CZ_SAVE_COMMITTED && !r->result.in_background);
    return CZ_OK;
}

static void without_room_or_threads_the_save_is_direct(void **state)
{
    (void)state;
    play(save_without_room, 1, NULL);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_tag_holds_its_own_step_and_training_waits_for_no_file),
        cmocka_unit_test(what_changes_the_engine_does_not_reach_the_tag),
        cmocka_unit_test(destroying_commits_for_one_rank_and_leaves_nothing_of_several),
        cmocka_unit_test(a_failure_reaches_all_ranks_once_and_leaves_no_file),
        cmocka_unit_test(the_options_are_copied),
        cmocka_unit_test(without_room_or_threads_the_save_is_direct),
    };
    setenv(CZ_FREE_RAM_VARIABLE, "unlimited", true);
    return cmocka_run_group_tests(tests, NULL, NULL);
}
