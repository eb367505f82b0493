/* The metrics of an evaluation, against their definitions. */
#include <math.h>

#include "tests/support/support.h"
#include "train/output/metrics.h"

static cz_metrics metrics_of(cz_train_task task, const cz_outcome *outcomes, size_t count)
{
    cz_metrics metrics;
    assert_ok(cz_metrics_compute(task, 1, outcomes, count, 5, &metrics, &err));
    return metrics;
}

static double value_of(const cz_metrics *metrics, const char *name)
{
    const cz_metric *metric = cz_metrics_find(metrics, name);
    if (!metric)
        test_fail("there is no %s", name);
    return metric->value;
}

static void f1_is_the_mean_over_the_labels_that_occur(void **state)
{
    (void)state;
    const cz_outcome outcomes[] = {{0, 0, 1}, {0, 0, 1}, {0, 1, 1},  {1, 1, 1},
                                   {2, 3, 1}, {2, 0, 1}, {NAN, 4, 1}};
    const cz_metrics metrics = metrics_of(CZ_TASK_CLASSIFICATION, outcomes, CZ_LENGTH(outcomes));
    assert_near(value_of(&metrics, "eval_accuracy"), 3.0 / 6, 1e-15);
    assert_near(value_of(&metrics, "f1"), (2.0 / 3 + 2.0 / 3 + 0 + 0) / 4, 1e-15);
    assert_null(cz_metrics_find(&metrics, "pearson"));
}

static void the_likeliest_label_comes_with_its_probability(void **state)
{
    (void)state;
    const cz_outcome outcome = cz_classify((const float[]){1000, 1001, 1001, -1000}, 4, 3);
    assert_near(outcome.prediction, 1, 0);
    assert_near(outcome.confidence, 1 / (2 + exp(-1)), 1e-15);
}

static double plain_pearson(const cz_outcome *o, size_t count)
{
    double xy = 0;
    double xx = 0;
    double yy = 0;
    for (size_t i = 0; i < count; i++) {
        for (size_t j = 0; j < i; j++) {
            xy += (o[i].answer - o[j].answer) * (o[i].prediction - o[j].prediction);
            xx += pow(o[i].answer - o[j].answer, 2);
            yy += pow(o[i].prediction - o[j].prediction, 2);
        }
    }
    return xy / sqrt(xx * yy);
}

static double share_above(double value, double other)
{
    return value == other ? 0.5 : value > other;
}

static void correlations_equal_their_definitions_with_ties(void **state)
{
    (void)state;
    enum {
        COUNT = 40
    };
    for (uint64_t seed = 0; seed < 50; seed++) {
        test_rng rng = {seed, 0};
        cz_outcome outcomes[COUNT + 1] = {[COUNT] = {NAN, 7, 0}};
        cz_outcome ranks[COUNT] = {0};
        for (size_t i = 0; i < COUNT; i++) {
            const double answer = (double)rng_below(&rng, 6) / 5;
            outcomes[i] = (cz_outcome){answer, answer + (double)rng_below(&rng, 9) / 4, 0};
        }
        for (size_t i = 0; i < COUNT; i++) {
            for (size_t j = 0; j < COUNT; j++) {
                ranks[i].answer += share_above(outcomes[i].answer, outcomes[j].answer);
                ranks[i].prediction += share_above(outcomes[i].prediction, outcomes[j].prediction);
            }
        }
        const cz_metrics metrics = metrics_of(CZ_TASK_SIMILARITY, outcomes, COUNT + 1);
        assert_near(value_of(&metrics, "pearson"), plain_pearson(outcomes, COUNT), 1e-12);
        assert_near(value_of(&metrics, "spearman"), plain_pearson(ranks, COUNT), 1e-12);
    }
}

static void a_constant_or_a_nan_has_no_correlation(void **state)
{
    (void)state;
    const cz_outcome cases[][3] = {
        {{0.1, 1, 0}, {0.1, 2, 0}, {0.1, 4, 0}},
        {{0.1, 1, 0}, {0.2, NAN, 0}, {0.3, 4, 0}},
    };
    for (size_t i = 0; i < CZ_LENGTH(cases); i++) {
        const cz_metrics metrics = metrics_of(CZ_TASK_SIMILARITY, cases[i], 3);
        assert_true(isnan(value_of(&metrics, "pearson")) && isnan(value_of(&metrics, "spearman")));
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(f1_is_the_mean_over_the_labels_that_occur),
        cmocka_unit_test(the_likeliest_label_comes_with_its_probability),
        cmocka_unit_test(correlations_equal_their_definitions_with_ties),
        cmocka_unit_test(a_constant_or_a_nan_has_no_correlation),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
