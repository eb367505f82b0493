/* The picture of a run, from made-up logs. */
#include <math.h>
#include <stdio.h>
#include <string.h>

#include "tests/support/support.h"
#include "train/output/axis.h"
#include "train/output/picture.h"

static cz_history *history_of(const char *steps, const char *evaluations)
{
    cz_history *history = scratch_alloc(1, sizeof *history);
    assert_ok(cz_history_update(history, scratch_file("steps", steps),
                                scratch_file("evaluations", evaluations), &err));
    return history;
}

static const char *draw(const cz_history *history, const char *name)
{
    cz_string svg = {0};
    assert_ok(cz_picture_draw(history, &(cz_picture_caption){name, name, 4}, &svg, &err));
    const char *text = scratch_format("%s", svg.data);
    free(svg.data);
    assert_null(strstr(text, "nan"));
    assert_null(strstr(text, "inf"));
    return text;
}

static size_t count(const char *text, const char *part)
{
    size_t n = 0;
    for (; (text = strstr(text, part)); text++)
        n++;
    return n;
}

static void a_long_run_stays_small_and_keeps_its_spike(void **state)
{
    (void)state;
    enum {
        N_STEPS = 16384
    };
    cz_string log = {0};
    for (size_t step = 1; step <= N_STEPS; step++)
        assert_ok(cz_string_format(&log, &err,
                                   "{\"step\": %zu, \"loss\": %d, \"grad_norm\": 1, "
                                   "\"learning_rate\": 1e-5, \"tokens_per_second\": 9}\n",
                                   step, step == 100 ? 66 : 2));
    const cz_history *history = history_of(log.data, "");
    free(log.data);
    const cz_series *loss = &history->curves[CZ_SERIES_LOSS];
    assert_int_equal(loss->count * loss->points[0].n_lines, N_STEPS);
    assert_near(loss->points[1].step, (65 + 128) / 2.0, 1e-9);
    assert_near(loss->points[1].mean, 3, 1e-12);
    assert_near(loss->points[1].low, 2, 0);
    assert_near(loss->points[1].high, 66, 0);
    assert_true(strlen(draw(history, "model")) < 50 * CZ_KIB);
}

static void each_line_counts_once_when_it_is_whole(void **state)
{
    (void)state;
    const char *text = "{\"step\": 1, \"loss\": 5}\nnoise\n{\"step\": 2, \"loss\": 4}\n";
    const char *steps = scratch_file("steps", "");
    const char *evaluations = scratch_file("evaluations", "");
    cz_history *history = scratch_alloc(1, sizeof *history);
    for (size_t nbytes = 0; nbytes <= strlen(text); nbytes++) {
        write_file(steps, text, nbytes);
        assert_ok(cz_history_update(history, steps, evaluations, &err));
    }
    assert_int_equal(history->curves[CZ_SERIES_LOSS].count, 2);
    assert_near(history->curves[CZ_SERIES_LOSS].last, 4, 0);
}

static void what_is_not_finite_breaks_the_line_and_is_marked(void **state)
{
    (void)state;
#define REST "\"grad_norm\": 0, \"learning_rate\": 1e-320, \"tokens_per_second\": 1e99"
    const char *svg =
        draw(history_of("{\"step\": 1, \"loss\": 4, \"skipped_steps\": 0, " REST "}\n"
                        "{\"step\": 2, \"loss\": null, \"skipped_steps\": 1, " REST "}\n"
                        "{\"step\": 4, \"loss\": 2, \"skipped_steps\": 1, " REST "}\n",
                        "{\"step\": 4, \"eval_loss\": 1e999}\n"),
             "model");
    /* The plot spans 72 to 928 for steps 0 to 4, and 362 to 122 for losses of 2 to 4. */
    assert_contains(svg, "points=\"286.0,122.0 \"");
    assert_contains(svg, "points=\"928.0,362.0 \"");
    assert_int_equal(count(svg, "l6 6"), 2);
    assert_int_equal(count(svg, "v-9"), 1);
    assert_contains(svg, "M500.0 362v-9");
    assert_contains(svg, "evaluation not finite");
    assert_contains(draw(history_of("", ""), "model"), "</svg>");
}

static void names_stay_text(void **state)
{
    (void)state;
    const cz_history *history = history_of("", "");
    const char *svg = draw(history, "<b>&%s\033\xff\xef\xbf\xbf\xc3\xa9");
    assert_int_equal(count(svg, ">&#60;b&#62;&#38;%s&#65533;&#65533;&#65533;&#233;"), 2);
    const char *long_name = scratch_format("start/\xc3\xa9%063d", 7);
    assert_contains(draw(history, long_name), scratch_format(">&#8230;%063d<", 7));
}

static void an_axis_holds_its_values_under_distinct_labels(void **state)
{
    (void)state;
    test_rng rng = {1, 0};
    for (int i = 0; i < 2000; i++) {
        const double low = pow(10, rng_between(&rng, -30, 30));
        const double high = low * (1 + (i % 8 > 0) * pow(10, rng_between(&rng, -12, 12)));
        const cz_axis axis = cz_axis_of_values(low, high, 6);
        assert_in_range(axis.n_ticks, 2, 8);
        assert_near(cz_axis_position(&axis, low), 0.5, 0.5 + 1e-6);
        assert_near(cz_axis_position(&axis, high), 0.5, 0.5 + 1e-6);
        for (size_t tick = 1; tick < axis.n_ticks; tick++)
            assert_string_not_equal(cz_axis_number(cz_axis_tick(&axis, tick - 1), 4).text,
                                    cz_axis_number(cz_axis_tick(&axis, tick), 4).text);
    }
    assert_string_equal(cz_axis_number(2.5e-5, 4).text, "2.5e-5");
    assert_string_equal(cz_axis_number(12500, 4).text, "12.5k");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_long_run_stays_small_and_keeps_its_spike),
        cmocka_unit_test(each_line_counts_once_when_it_is_whole),
        cmocka_unit_test(what_is_not_finite_breaks_the_line_and_is_marked),
        cmocka_unit_test(names_stay_text),
        cmocka_unit_test(an_axis_holds_its_values_under_distinct_labels),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
