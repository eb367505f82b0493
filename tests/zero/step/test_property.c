/* Random runs on 1 to 7 ranks against one plain process. CZ_TEST_SEEDS sets how many. */
#include <string.h>

#include "ckpt/table/table.h"
#include "core/dtype.h"
#include "tests/support/ranks.h"
#include "tests/support/support.h"
#include "tests/zero/engine/whole_run.h"

static size_t n_seeds(void)
{
    const char *count = getenv("CZ_TEST_SEEDS");
    return count ? strtoull(count, NULL, 10) : 100;
}

/* Plays up to `last_step`, and returns the checkpoint of that moment, which it has checked. */
static cz_ckpt *play_until(play *p, size_t last_step)
{
    const layout *l = &p->layout;
    cz_error err;
    cz_ckpt *ckpt = NULL;
    p->last_step = last_step;
    p->save_dir = scratch_folder();
    if (run_ranks((test_ranks){l->n_ranks, l->max_nbytes}, play_scenario, p, &err) != CZ_OK ||
        cz_ckpt_open(p->save_dir, NULL, &ckpt, &err) != CZ_OK ||
        check_table(p, last_step, cz_ckpt_table(ckpt), &err) != CZ_OK)
        test_fail("seed %llu, stage %d on %zu ranks in %zu stages: %s",
                  (unsigned long long)p->scenario->seed, l->stage, l->n_ranks,
                  n_pipeline_stages(*l), err.message);
    assert_int_equal(cz_ckpt_step(ckpt), last_step);
    return ckpt;
}

static void assert_same_bits(uint64_t seed, cz_table *a, cz_table *b)
{
    assert_int_equal(cz_table_n_entries(a), cz_table_n_entries(b));
    for (size_t i = 0; i < cz_table_n_entries(a); i++) {
        const cz_entry *entry = cz_table_entry(a, i);
        const cz_entry *other = cz_table_find(b, entry->name, entry->role);
        const size_t numel = cz_shape_numel(&entry->shape);
        float *values = scratch_alloc(2 * numel, sizeof *values);
        assert_ok(cz_table_read(a, entry, 0, numel, CZ_FP32, values, &err));
        assert_ok(cz_table_read(b, other, 0, numel, CZ_FP32, values + numel, &err));
        if (memcmp((char *)values, (char *)(values + numel), numel * sizeof *values) != 0)
            test_fail("seed %llu: role %d of %s differs", (unsigned long long)seed, entry->role,
                      entry->name);
    }
}

static void any_layout_matches_one_process_and_resumes(void **state)
{
    (void)state;
    for (uint64_t seed = 0; seed < n_seeds(); seed++) {
        const scenario s = draw_scenario(seed);
        const reference r = run_reference(&s);
        play p = {.scenario = &s, .reference = &r, .layout = draw_layout(cz_mix(seed, 1))};
        cz_ckpt *unbroken = play_until(&p, N_STEPS);

        cz_ckpt_close(play_until(&p, seed % N_STEPS));
        p.resume_dir = p.save_dir;
        cz_ckpt *resumed = play_until(&p, N_STEPS);
        assert_same_bits(seed, cz_ckpt_table(unbroken), cz_ckpt_table(resumed));

        p.layout = draw_layout(cz_mix(seed, 2));
        cz_ckpt *moved = play_until(&p, N_STEPS);
        assert_same_bits(seed, cz_ckpt_table(unbroken), cz_ckpt_table(moved));
        cz_ckpt_close(moved);
        cz_ckpt_close(resumed);
        cz_ckpt_close(unbroken);
    }
}

static void ranks_that_stray_from_a_replay_match_one_process(void **state)
{
    (void)state;
    for (uint64_t seed = 0; seed < n_seeds(); seed++) {
        scenario s = draw_scenario(seed);
        layout l = draw_layout(cz_mix(seed, 4));
        l.n_ranks = 2 + l.n_ranks % 3;
        make_repetitive(&s, &l);
        const reference r = run_reference(&s);
        cz_ckpt_close(play_until(&(play){.scenario = &s, .reference = &r, .layout = l}, N_STEPS));
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(any_layout_matches_one_process_and_resumes),
        cmocka_unit_test(ranks_that_stray_from_a_replay_match_one_process),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
