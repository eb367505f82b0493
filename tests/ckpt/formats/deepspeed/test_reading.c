/* Checkpoints that DeepSpeed wrote give what its engine held. */
#include <string.h>

#include "core/dtype.h"
#include "core/text.h"
#include "tests/ckpt/formats/deepspeed/cases.h"
#include "tests/core/faulty_fs.h"

/* Whether a tensor never reached the files of a case. */
static bool is_excused(const char *name, const char *tensor)
{
    if (cz_ends_with(name, "-lora"))
        return !strstr(tensor, "lora_");
    if (strcmp(name, "z2-w2-bf16-exclude-frozen") == 0)
        return strcmp(tensor, "emb.weight") == 0;
    if (strcmp(name, "z3-w2-fp32-left-out-of-optimizer") == 0)
        return cz_starts_with(tensor, "blocks.1.");
    return strcmp(name, "z3-exclude-tied") == 0 &&
           (strcmp(tensor, "emb.weight") == 0 || strcmp(tensor, "head.weight") == 0);
}

/* The expected files hold integers as floats too. */
static float *as_floats(const void *values, cz_dtype dtype, size_t numel)
{
    float *floats = scratch_alloc(numel, sizeof *floats);
    if (cz_dtype_is_float(dtype))
        cz_convert(floats, CZ_FP32, values, dtype, numel);
    for (size_t i = 0; !cz_dtype_is_float(dtype) && i < numel; i++)
        floats[i] = dtype == CZ_INT64   ? (float)((const int64_t *)values)[i]
                    : dtype == CZ_INT32 ? (float)((const int32_t *)values)[i]
                    : dtype == CZ_INT16 ? (float)((const int16_t *)values)[i]
                    : dtype == CZ_INT8  ? (float)((const int8_t *)values)[i]
                                        : (float)((const uint8_t *)values)[i];
    return floats;
}

/* In pieces of random sizes, from the end. */
static void *read_at_random(cz_table *table, const cz_entry *entry, test_rng *rng)
{
    size_t end = cz_shape_numel(&entry->shape);
    void *values = scratch_alloc(end, cz_dtype_nbytes(entry->dtype));
    while (end > 0) {
        const size_t begin = rng_below(rng, end);
        assert_ok(cz_table_read(table, entry, begin, end - begin, entry->dtype,
                                cz_element(values, entry->dtype, begin), &err));
        end = begin;
    }
    return values;
}

static void compare_entry(cz_table *table, const cz_entry *entry, void *const *walked,
                          cz_table *expected, const cz_entry *wanted)
{
    const size_t numel = cz_shape_numel(&wanted->shape);
    if (!cz_shape_equal(&entry->shape, &wanted->shape))
        test_fail("%s: %s has another shape", cz_table_name(table), wanted->name);
    float *answer = scratch_alloc(numel, sizeof *answer);
    assert_ok(cz_table_read(expected, wanted, 0, numel, CZ_FP32, answer, &err));

    test_rng rng = {numel, 0};
    const void *ways[] = {walked[cz_table_index(table, cz_table_untie(table, entry))],
                          read_at_random(table, entry, &rng)};
    for (size_t i = 0; i < CZ_LENGTH(ways); i++) {
        if (memcmp(as_floats(ways[i], entry->dtype, numel), answer, numel * sizeof *answer) != 0)
            test_fail("%s: %s has other values", cz_table_name(table), wanted->name);
    }
}

static size_t count_role(const cz_table *table, cz_role role)
{
    size_t count = 0;
    for (size_t i = 0; i < cz_table_n_entries(table); i++)
        count += cz_table_entry(table, i)->role == role;
    return count;
}

static void compare_weights(cz_table *table, const char *name, const char *file)
{
    cz_table *expected = NULL;
    void **walked = NULL;
    size_t n_found = 0;
    assert_ok(cz_table_open(scratch_format(CASES_DIR "/%s/%s", name, file), &expected, &err));
    assert_ok(walk_role(table, CZ_ROLE_WEIGHT, &walked, &err));
    for (size_t i = 0; i < cz_table_n_entries(expected); i++) {
        const cz_entry *wanted = cz_table_entry(expected, i);
        const cz_entry *entry = cz_table_find(table, wanted->name, CZ_ROLE_WEIGHT);
        if (!entry && !is_excused(name, wanted->name))
            test_fail("%s lacks %s", name, wanted->name);
        if (entry)
            compare_entry(table, entry, walked, expected, wanted);
        n_found += entry != NULL;
    }
    assert_int_equal(n_found, count_role(table, CZ_ROLE_WEIGHT));
    cz_table_close(expected);
}

static void compare_moments(cz_table *table, const char *path, cz_role role, const char *suffix)
{
    cz_table *expected = NULL;
    void **walked = NULL;
    size_t n_found = 0;
    assert_ok(cz_table_open(path, &expected, &err));
    assert_ok(walk_role(table, role, &walked, &err));
    for (size_t i = 0; i < cz_table_n_entries(expected); i++) {
        const cz_entry *wanted = cz_table_entry(expected, i);
        if (!cz_ends_with(wanted->name, suffix))
            continue;
        const int length = (int)(strlen(wanted->name) - strlen(suffix));
        const cz_entry *entry =
            cz_table_find(table, scratch_format("%.*s", length, wanted->name), role);
        if (!entry)
            test_fail("%s lacks %s", cz_table_name(table), wanted->name);
        compare_entry(table, entry, walked, expected, wanted);
        n_found++;
    }
    assert_int_equal(n_found, count_role(table, role));
    cz_table_close(expected);
}

/* Sound saves that cannot be told from mixed files. */
static bool looks_mixed(const char *name)
{
    return strcmp(name, "z2-averaged") == 0 || strcmp(name, "z3-own-rates") == 0;
}

static void the_masters_of_a_mismatch_are_given_on_request(void **state)
{
    (void)state;
    const char *names[] = {"z2-averaged", "z3-own-rates"};
    for (size_t i = 0; i < CZ_LENGTH(names); i++) {
        const char *dir = case_tag(names[i], NULL);
        assert_fails(consolidate(cz_system_fs(), dir, &err), CZ_ERR_FORMAT, "--allow_mismatch");
        const cz_ckpt_options options = {.skip_moments = true, .allow_mismatch = true};
        cz_ckpt *ckpt = NULL;
        assert_ok(cz_ckpt_open_with(cz_system_fs(), dir, NULL, &options, &ckpt, &err));
        compare_weights(ckpt->table, names[i], "expected.safetensors");
        assert_int_equal(count_role(ckpt->table, CZ_ROLE_EXP_AVG), 0);
        cz_ckpt_close(ckpt);
    }
}

static void every_case_equals_the_live_engine(void **state)
{
    (void)state;
    cz_names cases = list_names(CASES_DIR);
    assert_true(cases.count > 40);
    for (size_t i = 0; i < cases.count; i++) {
        const char *name = cases.names[i];
        if (looks_mixed(name))
            continue;
        cz_ckpt *ckpt = open_case(name);
        compare_weights(ckpt->table, name, "expected.safetensors");
        const char *path = scratch_format(CASES_DIR "/%s/expected_optimizer.safetensors", name);
        if (cz_is_file(cz_system_fs(), path)) {
            compare_moments(ckpt->table, path, CZ_ROLE_EXP_AVG, ".exp_avg");
            compare_moments(ckpt->table, path, CZ_ROLE_EXP_AVG_SQ, ".exp_avg_sq");
        }
        assert_ok(cz_table_precheck(ckpt->table, 0, 1, &err));
        cz_ckpt_close(ckpt);
    }
    cz_names_clear(&cases);
}

/* The expected files cannot show this: as a float, the buffer's value is rounded to 2^24. */
static void integer_buffers_keep_every_bit(void **state)
{
    (void)state;
    const char *const names[] = {"v0.8-z2-w2-fp16-frozen-tied", "z2-w2-bf16-legacy-container",
                                 "z2-w4-fp32-odd-tensors", "z3-w1-fp32-buffers"};
    for (size_t i = 0; i < CZ_LENGTH(names); i++) {
        cz_ckpt *ckpt = open_case(names[i]);
        const cz_entry *entry = cz_table_find(ckpt->table, "seen", CZ_ROLE_WEIGHT);
        int64_t value = 0;
        assert_ok(cz_table_read(ckpt->table, entry, 0, 1, CZ_INT64, &value, &err));
        assert_int_equal(value, (1 << 24) + 1);
        cz_ckpt_close(ckpt);
    }
}

static void a_tag_is_chosen_by_name(void **state)
{
    (void)state;
    cz_ckpt *ckpt = NULL;
    assert_ok(
        cz_ckpt_open(CASES_DIR "/z1-w1-fp32-gpt2-tags/checkpoint", "global_step1", &ckpt, &err));
    compare_weights(ckpt->table, "z1-w1-fp32-gpt2-tags", "expected.global_step1.safetensors");
    cz_ckpt_close(ckpt);
}

static void tensors_without_values_are_named_or_doubted(void **state)
{
    (void)state;
    static const struct {
        const char *name;
        const char *missing;
        bool is_doubted;
    } cases[] = {
        {"z3-w2-fp32-left-out-of-optimizer", " blocks.1.weight blocks.1.bias", false},
        {"z2-w2-bf16-exclude-frozen", "", true},
        {"z3-exclude-tied", " head.weight emb.weight", true},
        {"z1-exclude-tied", "", false},
        {"z3-w4-bf16-odd-tensors", "", false},
        {"v0.8-z2-w2-fp16-frozen-tied", "", false},
        {"v0.4-z3", "", false},
    };
    for (size_t i = 0; i < CZ_LENGTH(cases); i++) {
        cz_ckpt *ckpt = open_case(cases[i].name);
        const char *missing = "";
        for (size_t j = 0; j < ckpt->missing.count; j++)
            missing = scratch_format("%s %s", missing, ckpt->missing.names[j]);
        assert_string_equal(missing, cases[i].missing);
        assert_int_equal(ckpt->doubt != NULL, cases[i].is_doubted);
        cz_ckpt_close(ckpt);
    }
}

static void entries_tell_their_source(void **state)
{
    (void)state;
    static const struct {
        const char *name;
        const char *tensor;
        const char *origin;
        cz_kind kind;
        const char *tied_to;
    } cases[] = {
        {"z0-bf16", "first.weight", "fp32 masters", CZ_KIND_TRAINABLE, ""},
        {"z0-bf16", "second.weight", "module", CZ_KIND_FROZEN, ""},
        {"z0-fp16-fused", "head.weight", "fp32 masters", CZ_KIND_TRAINABLE, "emb.weight"},
        {"z0-fp32", "first.bias", "module", CZ_KIND_TRAINABLE, ""},
        {"z0-fp32", "second.weight", "module", CZ_KIND_FROZEN, ""},
        {"z1-w2-bf16-frozen-embedding", "_forward_module.emb.weight", "module", CZ_KIND_FROZEN, ""},
        {"z2-elastic", "positions", "buffers", CZ_KIND_BUFFER, ""},
        {"z2-w2-fp32-left-out-of-optimizer", "blocks.1.bias", "fp32 masters", CZ_KIND_TRAINABLE,
         ""},
        {"z2-w4-fp32-odd-tensors", "no_rows", "fp32 masters", CZ_KIND_TRAINABLE, ""},
        {"z3-two-steps", "second.bias", "frozen fragments", CZ_KIND_FROZEN, ""},
        {"z3-two-steps", "again.bias", "fp32 masters", CZ_KIND_TRAINABLE, "first.bias"},
        {"v0.4-z3", "head.weight", "fp32 masters", CZ_KIND_TRAINABLE, "emb.weight"},
    };
    for (size_t i = 0; i < CZ_LENGTH(cases); i++) {
        cz_ckpt *ckpt = open_case(cases[i].name);
        const cz_entry *entry = cz_table_find(ckpt->table, cases[i].tensor, CZ_ROLE_WEIGHT);
        assert_non_null(entry);
        assert_string_equal(entry->origin, cases[i].origin);
        assert_int_equal(entry->kind, cases[i].kind);
        assert_string_equal(entry->tied_to ? entry->tied_to : "", cases[i].tied_to);
        cz_ckpt_close(ckpt);
    }
}

static void weights_are_in_the_order_of_the_state_dict(void **state)
{
    (void)state;
    cz_ckpt *ckpt = open_case("z2-elastic");
    const char *names = "";
    for (size_t i = 0; i < cz_table_n_entries(ckpt->table); i++) {
        const cz_entry *entry = cz_table_entry(ckpt->table, i);
        if (entry->role == CZ_ROLE_WEIGHT)
            names = scratch_format("%s %s", names, entry->name);
    }
    assert_string_equal(names, " positions emb.weight first.weight first.bias second.weight "
                               "second.bias again.weight again.bias head.weight head.bias");
    cz_ckpt_close(ckpt);
}

static uint64_t first_n_updates(const cz_table *table)
{
    for (size_t i = 0; i < cz_table_n_entries(table); i++) {
        if (cz_table_entry(table, i)->role == CZ_ROLE_EXP_AVG)
            return cz_table_entry(table, i)->n_updates;
    }
    return UINT64_MAX;
}

static void the_run_goes_on_from_its_counts(void **state)
{
    (void)state;
    static const struct {
        const char *name;
        int stage;
        cz_dtype dtype;
        size_t n_ranks;
        uint64_t n_steps, n_updates, n_in_moments;
        double loss_scale;
        uint64_t n_clean_steps;
    } cases[] = {
        {"z1-w3-bf16-bf16optimizer", 1, CZ_BF16, 3, 3, 3, 3, 1, 0},
        {"z2-w3-bf16-gpt2-groups", 2, CZ_BF16, 3, 3, 3, 3, 1, 0},
        {"z2-fp16-skipped", 2, CZ_FP16, 2, 5, 4, 4, 8, 3},
        {"z2-unstepped", 2, CZ_FP32, 2, 0, 0, 0, 1, 0},
        {"z3-w11-fp32-many-ranks", 3, CZ_FP32, 11, 2, 2, 2, 1, 0},
        /* These make their moments by a step that the schedule does not count. */
        {"z0-fp16-fused", 0, CZ_FP16, 2, 3, 3, 4, 16, 3},
        {"v0.10-z3-w3-fp16-frozen", 3, CZ_FP16, 3, 3, 3, 4, 16, 3},
    };
    for (size_t i = 0; i < CZ_LENGTH(cases); i++) {
        cz_ckpt *ckpt = open_case(cases[i].name);
        assert_int_equal(ckpt->stage, cases[i].stage);
        assert_int_equal(ckpt->n_ranks, cases[i].n_ranks);
        assert_int_equal(ckpt->run.weight_dtype, cases[i].dtype);
        assert_int_equal(ckpt->run.n_steps, cases[i].n_steps);
        assert_int_equal(ckpt->run.n_updates, cases[i].n_updates);
        assert_int_equal(ckpt->run.n_skipped, cases[i].n_steps - cases[i].n_updates);
        assert_int_equal(first_n_updates(ckpt->table), cases[i].n_in_moments);
        assert_near(ckpt->run.loss_scale, cases[i].loss_scale, 0);
        assert_int_equal(ckpt->run.n_clean_steps, cases[i].n_clean_steps);
        assert_true(cz_starts_with(ckpt->writer, "DeepSpeed 0."));
        cz_ckpt_close(ckpt);
    }
}

static void few_files_are_open_however_many_ranks(void **state)
{
    (void)state;
    faulty_fs *files = faulty_fs_create(0);
    cz_ckpt *ckpt = NULL;
    assert_ok(
        cz_ckpt_open_on(&files->fs, case_tag("z3-w11-fp32-many-ranks", NULL), NULL, &ckpt, &err));
    test_rng rng = {1, 0};
    for (size_t i = 0; i < cz_table_n_entries(ckpt->table); i++) {
        read_at_random(ckpt->table, cz_table_entry(ckpt->table, i), &rng);
        assert_in_range(files->n_open, 0, 3);
    }
    assert_ok(walk_role(ckpt->table, CZ_ROLE_WEIGHT, NULL, &err));
    assert_in_range(files->n_open, 0, 3);
    cz_table_park(ckpt->table);
    assert_int_equal(files->n_open, 0);
    cz_ckpt_close(ckpt);
}

static void whole_reads_equal_single_ones(void **state)
{
    (void)state;
    cz_ckpt *ckpt = open_case("z3-w4-fp32-gpt2-tied-frozen");
    cz_table *table = ckpt->table;
    cz_destination *to = scratch_alloc(cz_table_n_entries(table), sizeof *to);
    size_t count = 0;
    for (size_t i = 0; i < cz_table_n_entries(table); i++) {
        const cz_entry *entry = cz_table_entry(table, i);
        double *values = i % 5 ? scratch_alloc(cz_shape_numel(&entry->shape), 8) : NULL;
        if (!entry->tied_to)
            to[count++] = (cz_destination){entry, CZ_FP64, values};
    }
    assert_ok(cz_table_read_whole(table, to, count, &err));
    for (size_t i = 0; i < count; i++) {
        const size_t numel = cz_shape_numel(&to[i].entry->shape);
        double *expected = scratch_alloc(numel, sizeof *expected);
        assert_ok(cz_table_read(table, to[i].entry, 0, numel, CZ_FP64, expected, &err));
        if (to[i].data)
            assert_memory_equal(to[i].data, expected, numel * sizeof *expected);
    }

    const cz_entry *tied = cz_table_find(table, "lm_head.weight", CZ_ROLE_WEIGHT);
    const cz_entry foreign = *tied;
    to[count] = (cz_destination){.entry = tied};
    assert_fails(cz_table_read_whole(table, to, count + 1, &err), CZ_ERR_ARGUMENT, "one tensor");
    to[0].entry = &foreign;
    assert_fails(cz_table_read_whole(table, to, 1, &err), CZ_ERR_ARGUMENT, "this table's");
    cz_ckpt_close(ckpt);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_masters_of_a_mismatch_are_given_on_request),
        cmocka_unit_test(every_case_equals_the_live_engine),
        cmocka_unit_test(integer_buffers_keep_every_bit),
        cmocka_unit_test(a_tag_is_chosen_by_name),
        cmocka_unit_test(tensors_without_values_are_named_or_doubted),
        cmocka_unit_test(entries_tell_their_source),
        cmocka_unit_test(weights_are_in_the_order_of_the_state_dict),
        cmocka_unit_test(the_run_goes_on_from_its_counts),
        cmocka_unit_test(few_files_are_open_however_many_ranks),
        cmocka_unit_test(whole_reads_equal_single_ones),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
