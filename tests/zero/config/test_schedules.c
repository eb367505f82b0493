/* Schedules from their configs to each update's numbers, against DeepSpeed and transformers. */
#include <math.h>
#include <string.h>

#include "core/json.h"
#include "tests/zero/config/resolving.h"

static void check_updates(const char *config, const cJSON *updates)
{
    const cz_settings settings = settings_of(config);
    uint64_t n_updates = 0;
    for (const cJSON *update = updates->child; update; update = update->next, n_updates++) {
        const cz_update_numbers first = cz_settings_hyperparams(&settings, 0, n_updates);
        const cz_update_numbers second = cz_settings_hyperparams(&settings, 1, n_updates);
        const double ours[] = {first.learning_rate, second.learning_rate, first.beta1, first.beta2};
        for (size_t i = 0; i < CZ_LENGTH(ours); i++) {
            const double theirs = cJSON_GetArrayItem(update, (int)i)->valuedouble;
            if (!(fabs(ours[i] - theirs) <= 1e-12 * theirs + 1e-15))
                test_fail("update %zu, number %zu: %.15g, not %.15g, with %s",
                          (size_t)n_updates + 1, i, ours[i], theirs, config);
        }
    }
}

static void schedules_and_their_resolved_configs_match_the_originals(void **state)
{
    (void)state;
    const char *line = read_file(TEST_SOURCE_DIR "/tests/zero/config/schedules/cases.jsonl", NULL);
    assert_true(*line);
    for (; *line; line = strchr(line, '\n') + 1) {
        cJSON *record = NULL;
        assert_ok(cz_json_parse(line, strcspn(line, "\n"), "cases.jsonl", 1, &record, &err));
        char *config = cJSON_PrintUnformatted(cz_json_get(record, "config"));
        check_updates(config, cz_json_get(record, "updates"));

        const cz_settings settings = settings_of(config);
        char *resolved = NULL;
        assert_ok(cz_settings_to_json(&settings, &resolved, &err));
        check_updates(resolved, cz_json_get(record, "updates"));
        free(resolved);
        cJSON_free(config);
        cJSON_Delete(record);
    }
}

static const char *config_of(const char *type, const char *params)
{
    return scratch_format("{scheduler: {type: %s, params: {%s}}}", type, params);
}

static void growing_momentum_stays_below_one(void **state)
{
    (void)state;
    const cz_settings settings = settings_of(config_of(
        "OneCycle", "cycle_min_lr: 0, cycle_max_lr: 1, decay_step_size: 1, decay_mom_rate: 1"));
    assert_near(cz_settings_hyperparams(&settings, 0, 5000).beta1, 0.999, 0);
}

static void a_schedule_that_cannot_run_says_why(void **state)
{
    (void)state;
    static const char *const cases[][3] = {
        {"OneCycle", "cycle_min_lr: 0", "needs scheduler.params.cycle_max_lr"},
        {"OneCycle", "cycle_first_step_size: 0", "from 1"},
        {"OneCycle", "cycle_min_mom: [0.8, 0.7]", "one number for all groups"},
        {"LRRangeTest", "warmup_num_steps: 5", "does not take it"},
        {"WarmupLR", "warmup_type: cosine", "\"log\" or \"linear\""},
        {"WarmupLR", "warmup_max_lr: [1, -1]", "from 0"},
        {"warmup_stable_decay", "warmup_type: log", "\"1-sqrt\""},
        {"warmup_stable_decay", "total_num_steps: 9", "needs scheduler.params.num_decay_steps"},
        {"cosine_with_min_lr", "total_num_steps: 9", "min_lr or min_lr_rate"},
        {"cosine_with_min_lr", "min_lr: 0, min_lr_rate: 0", "keep one"},
        {"cosine_with_min_lr", "total_num_steps: 9, min_lr: 1", "peak rate is only 0.001"},
        {"polynomial", "total_num_steps: 9, lr_end: 1e-3", "lr_end"},
    };
    for (size_t i = 0; i < CZ_LENGTH(cases); i++)
        assert_fails(check_text(config_of(cases[i][0], cases[i][1]), &err), CZ_ERR_CONFIG,
                     cases[i][2]);
}

static void a_list_needs_a_rate_for_each_group(void **state)
{
    (void)state;
    cz_config *config = NULL;
    assert_ok(cz_config_parse(config_of("WarmupLR", "warmup_max_lr: [1, 2]"), &config, &err));
    assert_ok(cz_config_check_groups(config, 2, &err));
    assert_fails(cz_config_check_groups(config, 3, &err), CZ_ERR_CONFIG, "is [1, 2]", "3 groups");
    assert_fails(cz_config_fill(config, "scheduler.params.warmup_max_lr", "[1, 3]", "a", &err),
                 CZ_ERR_CONFIG, "makes it [1, 3]");
    cz_config_destroy(config);

    const char *rates = "0";
    for (size_t i = 0; i < CZ_MAX_GROUP_RATES; i++)
        rates = scratch_format("%s, 1", rates);
    assert_fails(
        check_text(config_of("WarmupLR", scratch_format("warmup_max_lr: [%s]", rates)), &err),
        CZ_ERR_CONFIG, "65 rates");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(schedules_and_their_resolved_configs_match_the_originals),
        cmocka_unit_test(growing_momentum_stays_below_one),
        cmocka_unit_test(a_schedule_that_cannot_run_says_why),
        cmocka_unit_test(a_list_needs_a_rate_for_each_group),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
