#include "optim/schedule.h"

#include <math.h>

#include "tests/support/support.h"

/* The rates of the first updates must be those listed. */
#define assert_rates(schedule, ...)                                                                \
    check_rates(&(schedule), (const double[]){__VA_ARGS__},                                        \
                CZ_LENGTH(((const double[]){__VA_ARGS__})), __LINE__)

static void check_rates(const cz_schedule *schedule, const double *rates, size_t n_rates, int line)
{
    for (size_t i = 0; i < n_rates; i++)
        check_near(cz_schedule_rate(schedule, 0, i), rates[i], 1e-15 * schedule->peak_rate,
                   scratch_format("the rate of update %zu", i + 1), __FILE__, line);
}

static cz_schedule make(cz_schedule_type type, double peak_rate, uint64_t warmup, uint64_t total)
{
    return (cz_schedule){
        .type = type,
        .peak_rate = peak_rate,
        .warmup_steps = warmup,
        .total_steps = total,
        .n_cycles = 0.5,
        .high = {.values = {peak_rate}},
    };
}

static void trainer_schedules(void **state)
{
    (void)state;
    cz_schedule schedule = make(CZ_SCHEDULE_CONSTANT, 8, 2, 6);
    assert_rates(schedule, 8, 8, 8, 8, 8, 8, 8, 8);
    schedule.type = CZ_SCHEDULE_CONSTANT_WITH_WARMUP;
    assert_rates(schedule, 0, 4, 8, 8, 8, 8, 8, 8);
    schedule.type = CZ_SCHEDULE_LINEAR;
    assert_rates(schedule, 0, 4, 8, 6, 4, 2, 0, 0);
    schedule.type = CZ_SCHEDULE_COSINE;
    assert_rates(schedule, 0, 4, 8, 4 + sqrt(8), 4, 4 - sqrt(8), 0);
}

static void trainer_schedules_without_warmup_or_decay(void **state)
{
    (void)state;
    cz_schedule schedule = make(CZ_SCHEDULE_LINEAR, 8, 0, 4);
    assert_rates(schedule, 8, 6, 4, 2, 0);
    schedule.warmup_steps = 4;
    assert_rates(schedule, 0, 2, 4, 6, 0);
    schedule.warmup_steps = 8;
    assert_rates(schedule, 0, 1, 2, 3, 4, 5, 6, 7, 0);
}

static void warmup_lr_spends_two_updates_at_its_minimum(void **state)
{
    (void)state;
    cz_schedule schedule = make(CZ_SCHEDULE_WARMUP_LR, 5, 4, 0);
    schedule.low.values[0] = 1;
    assert_rates(schedule, 1, 1, 3, 1 + 2 * log2(3), 5, 5, 5);
    schedule.warmup_curve = CZ_CURVE_LINEAR;
    assert_rates(schedule, 1, 1, 2, 3, 4, 5, 5);
    schedule.warmup_steps = 0;
    assert_rates(schedule, 1, 1, 3, 5, 5);
}

static void warmup_decay_lr_ends_at_its_minimum(void **state)
{
    (void)state;
    cz_schedule schedule = make(CZ_SCHEDULE_WARMUP_DECAY_LR, 5, 2, 6);
    schedule.low.values[0] = 1;
    schedule.warmup_curve = CZ_CURVE_LINEAR;
    assert_rates(schedule, 1, 1, 3, 5, 4, 3, 2, 1, 1);
    schedule.total_steps = 1;
    assert_rates(schedule, 1, 1, 3, 1, 1);
}

static void warmup_cosine_lr_starts_at_zero_and_stays_at_its_floor(void **state)
{
    (void)state;
    cz_schedule schedule = make(CZ_SCHEDULE_WARMUP_COSINE_LR, 10, 2, 5);
    schedule.start_ratio = 0.1;
    schedule.end_ratio = 0.2;
    schedule.warmup_curve = CZ_CURVE_LINEAR;
    assert_rates(schedule, 0, 1, 5.5, 8, 4, 2, 2, 2);
    assert_near(cz_schedule_rate(&schedule, 0, UINT64_MAX), 2, 1e-15);
}

static void rates_that_the_python_schedulers_gave(void **state)
{
    (void)state;
    cz_schedule schedule = make(CZ_SCHEDULE_WARMUP_COSINE_LR, 5e-3, 2, 8);
    schedule.start_ratio = 0.1;
    schedule.end_ratio = 1e-4;
    assert_rates(schedule, 0, 0.0005, 0.005, 0.004665097003110151, 0.003750125, 0.00250025,
                 0.0012503750000000006, 0.00033540299688984937);
    schedule = make(CZ_SCHEDULE_WARMUP_LR, 5e-3, 3, 8);
    assert_rates(schedule, 0, 0, 0.0031546487678572868, 0.005, 0.005);
    schedule = make(CZ_SCHEDULE_WARMUP_DECAY_LR, 5e-3, 2, 9);
    schedule.warmup_curve = CZ_CURVE_LINEAR;
    assert_rates(schedule, 0, 0, 0.0025, 0.005, 0.004285714285714286, 0.0035714285714285718);
    schedule = make(CZ_SCHEDULE_COSINE, 5e-3, 2, 8);
    assert_rates(schedule, 0, 0.0025, 0.005, 0.004665063509461097, 0.00375, 0.0025,
                 0.0012500000000000007, 0.00033493649053890326);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(trainer_schedules),
        cmocka_unit_test(trainer_schedules_without_warmup_or_decay),
        cmocka_unit_test(warmup_lr_spends_two_updates_at_its_minimum),
        cmocka_unit_test(warmup_decay_lr_ends_at_its_minimum),
        cmocka_unit_test(warmup_cosine_lr_starts_at_zero_and_stays_at_its_floor),
        cmocka_unit_test(rates_that_the_python_schedulers_gave),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
