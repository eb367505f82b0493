/* A file that is missing, damaged or from elsewhere is named, and no other. */
#include <stdio.h>
#include <string.h>

#include "core/dtype.h"
#include "core/text.h"
#include "tests/ckpt/formats/deepspeed/cases.h"
#include "tests/core/faulty_fs.h"

#define MODEL "mp_rank_00_model_states.pt"
#define RANK_MODEL(rank) "zero_pp_rank_" #rank "_mp_rank_00_model_states.pt"
#define OPTIMIZER(rank) "zero_pp_rank_" #rank "_mp_rank_00_optim_states.pt"
#define BF16_OPTIMIZER(rank) "bf16_" OPTIMIZER(rank)

static const char *const whole_cases[] = {"z0-bf16",         "z1-w1-fp32-gpt2-tags",
                                          "z2-w3-two-steps", "z2-w2-bf16-legacy-container",
                                          "z3-w3-two-steps", "z3-lora"};

static const char *in(const char *dir, const char *name)
{
    return scratch_format("%s/%s", dir, name);
}

/* Only the file that is blamed is given with its folder. */
static void assert_blames(const char *message, const char *dir, const char *name)
{
    assert_contains(message, in(dir, name));
}

/* A consolidation, a verification and a resume on two ranks must each fail over these files. */
static void assert_bad(const char *dir, const char *const *names, size_t count, const char *cause)
{
    cz_error failure = {0};
    assert_int_equal(consolidate(cz_system_fs(), dir, &failure), CZ_ERR_FORMAT);
    assert_blames(failure.message, dir, names[0]);
    assert_contains(failure.message, cause);

    cz_ckpt *ckpts[3] = {0};
    for (size_t i = 0; i < CZ_LENGTH(ckpts); i++) {
        if (cz_ckpt_open(dir, NULL, &ckpts[i], NULL) != CZ_OK)
            return;
    }
    cz_audit audit = {0};
    assert_ok(cz_table_verify(ckpts[2]->table, &audit, &err));
    assert_int_equal(audit.faults.count, count);
    for (size_t i = 0; i < count; i++)
        assert_blames(audit.faults.names[i], dir, names[i]);
    cz_names_clear(&audit.faults);
    assert_true(cz_table_precheck(ckpts[0]->table, 0, 2, NULL) != CZ_OK ||
                cz_table_precheck(ckpts[1]->table, 1, 2, NULL) != CZ_OK);
    for (size_t i = 0; i < CZ_LENGTH(ckpts); i++)
        cz_ckpt_close(ckpts[i]);
}

static void assert_one_bad(const char *dir, const char *name, const char *cause)
{
    assert_bad(dir, &name, 1, cause);
}

static void each_missing_or_cut_file_is_named(void **state)
{
    (void)state;
    for (size_t i = 0; i < CZ_LENGTH(whole_cases); i++) {
        const char *dir = copy_tag(case_tag(whole_cases[i], NULL), NULL);
        cz_names names = list_names(dir);
        for (size_t j = 0; j < names.count; j++) {
            const char *path = in(dir, names.names[j]);
            size_t nbytes = 0;
            const char *bytes = read_file(path, &nbytes);
            const size_t cuts[] = {0, nbytes / 2, nbytes - 1};
            for (size_t k = 0; k < CZ_LENGTH(cuts); k++) {
                write_file(path, bytes, cuts[k]);
                assert_one_bad(dir, names.names[j], "");
            }
            assert_int_equal(remove(path), 0);
            if (names.count > 1)
                assert_one_bad(dir, names.names[j], "is missing");
            write_file(path, bytes, nbytes);
        }
        cz_names_clear(&names);
    }
}

static void a_tag_without_its_optimizer_files_is_refused(void **state)
{
    (void)state;
    const char *dir = scratch_folder();
    copy_file(in(case_tag("z2-w3-two-steps", NULL), MODEL), in(dir, MODEL));
    assert_one_bad(dir, BF16_OPTIMIZER(0), "is missing");
    copy_file(in(case_tag("v0.4-z2", NULL), MODEL), in(dir, MODEL));
    assert_one_bad(dir, OPTIMIZER(0), "is missing");
}

static void verifying_goes_on_past_bad_files(void **state)
{
    (void)state;
    const char *dir = copy_tag(case_tag("z3-w3-two-steps", NULL), NULL);
    const char *names[] = {RANK_MODEL(0), OPTIMIZER(0), OPTIMIZER(2)};
    assert_int_equal(remove(in(dir, names[0])), 0);
    write_file(in(dir, names[1]), "PK\3\4 and no more", 16);
    assert_int_equal(remove(in(dir, names[2])), 0);
    cz_ckpt *ckpt = NULL;
    assert_ok(cz_ckpt_open(dir, NULL, &ckpt, &err));
    cz_ckpt_close(ckpt);
    assert_bad(dir, names, CZ_LENGTH(names), "3 files are bad");
}

/* Flips a bit of a tensor's first element, in a copy of the tag, which it returns. */
static const char *corrupt(const char *name, const char *file, const char *tensor, cz_role role)
{
    cz_ckpt *ckpt = open_case(name);
    const cz_entry *entry = cz_table_find(ckpt->table, tensor, role);
    double start[2];
    assert_ok(cz_table_read(ckpt->table, entry, 0, 2, entry->dtype, start, &err));
    const char *dir = copy_tag(ckpt->dir, NULL);
    size_t nbytes = 0;
    char *bytes = read_file(in(dir, file), &nbytes);
    const size_t width = cz_dtype_nbytes(entry->dtype);
    char *found = memmem(bytes, nbytes, start, 2 * width);
    if (!found)
        test_fail("%s is not in %s", tensor, file);
    found[width - 1] ^= 1;
    write_file(in(dir, file), bytes, nbytes);
    cz_ckpt_close(ckpt);
    return dir;
}

static void a_flipped_bit_is_told_as_damage(void **state)
{
    (void)state;
    static const char *const cases[][3] = {
        {"z0-bf16", MODEL, "emb.weight"},
        {"z0-fp16-fused", MODEL, "emb.weight"},
        {"z1-w2-bf16-frozen-embedding", MODEL, "_forward_module.emb.weight"},
        {"z2-w3-two-steps", BF16_OPTIMIZER(0), "emb.weight"},
        {"z2-w3-two-steps", BF16_OPTIMIZER(2), "head.bias"},
        {"z3-w3-two-steps", OPTIMIZER(0), "first.weight"},
        {"z3-w3-two-steps", RANK_MODEL(0), "second.weight"},
    };
    for (size_t i = 0; i < CZ_LENGTH(cases); i++)
        assert_one_bad(corrupt(cases[i][0], cases[i][1], cases[i][2], CZ_ROLE_WEIGHT), cases[i][1],
                       "checksum");
}

static void damaged_moments_stop_only_a_resume(void **state)
{
    (void)state;
    const char *dir = corrupt("z3-w3-two-steps", OPTIMIZER(0), "emb.weight", CZ_ROLE_EXP_AVG);
    assert_ok(consolidate(cz_system_fs(), dir, &err));
    cz_ckpt *ckpt = NULL;
    assert_ok(cz_ckpt_open(dir, NULL, &ckpt, &err));
    assert_fails(cz_table_precheck(ckpt->table, 0, 1, &err), CZ_ERR_FORMAT, OPTIMIZER(0));
    cz_ckpt_close(ckpt);
}

/* Puts each file of `other` in turn into a copy of `own`. */
static void mix_each(const char *own, const char *other, const char *as)
{
    cz_names names = list_names(own);
    for (size_t i = 0; i < names.count; i++) {
        const char *dir = copy_tag(own, as);
        copy_file(in(other, names.names[i]), in(dir, names.names[i]));
        assert_one_bad(dir, names.names[i], "from another run or step");
    }
    cz_names_clear(&names);
}

static void a_file_from_another_step_is_named(void **state)
{
    (void)state;
    const char *cases[] = {"z2-w3-two-steps", "z3-w3-two-steps", "z3-two-steps"};
    for (size_t i = 0; i < CZ_LENGTH(cases); i++) {
        const char *early = case_tag(cases[i], "global_step2");
        const char *late = case_tag(cases[i], "global_step3");
        mix_each(late, early, NULL);
        mix_each(early, late, NULL);
        mix_each(late, early, "best");
        mix_each(early, late, "best");
    }
    mix_each(case_tag("z1-w1-fp32-gpt2-tags", "global_step3"),
             case_tag("z1-w1-fp32-gpt2-tags", "global_step1"), NULL);
}

static void a_file_from_another_run_is_named(void **state)
{
    (void)state;
    mix_each(case_tag("z2-w3-two-steps", NULL), case_tag("z2-w3-other-seed", NULL), NULL);
    mix_each(case_tag("z2-w3-two-steps", NULL), case_tag("z2-w3-bf16-gpt2-groups", NULL), NULL);
    mix_each(case_tag("z2-elastic", NULL), case_tag("z2-w3-two-steps", NULL), NULL);
    mix_each(case_tag("z3-lora", NULL), case_tag("z3-w3-bf16-llama-subgroups", NULL), NULL);
    mix_each(case_tag("z3-two-steps", NULL), case_tag("z3-w3-two-steps", NULL), NULL);
    mix_each(case_tag("z3-two-steps", NULL), case_tag("z3-exclude-tied", NULL), NULL);
    mix_each(case_tag("z3-w3-two-steps", NULL), case_tag("z3-w4-fp32-gpt2-tied-frozen", NULL),
             NULL);
}

static void the_odd_files_may_be_the_most(void **state)
{
    (void)state;
    const char *dir = copy_tag(case_tag("z3-w3-two-steps", NULL), "best");
    const char *names[] = {OPTIMIZER(0), OPTIMIZER(1)};
    for (size_t i = 0; i < CZ_LENGTH(names); i++)
        copy_file(in(case_tag("z3-w3-two-steps", "global_step2"), names[i]), in(dir, names[i]));
    assert_bad(dir, names, CZ_LENGTH(names), "the optimizer's step is 2 against 3");
}

static void another_step_is_no_mismatch_to_allow(void **state)
{
    (void)state;
    const char *dir = copy_tag(case_tag("z3-w3-two-steps", NULL), NULL);
    copy_file(in(case_tag("z3-w3-two-steps", "global_step2"), OPTIMIZER(1)), in(dir, OPTIMIZER(1)));
    const cz_ckpt_options options = {.allow_mismatch = true};
    cz_ckpt *ckpt = NULL;
    assert_ok(cz_ckpt_open_with(cz_system_fs(), dir, NULL, &options, &ckpt, &err));
    cz_error failure = {0};
    assert_int_equal(walk_role(ckpt->table, CZ_ROLE_WEIGHT, NULL, &failure), CZ_ERR_FORMAT);
    assert_blames(failure.message, dir, OPTIMIZER(1));
    assert_null(strstr(failure.message, "--allow_mismatch"));
    cz_ckpt_close(ckpt);
}

static void files_that_changed_places_are_named(void **state)
{
    (void)state;
    static const char *const cases[][3] = {
        {"z2-w3-two-steps", BF16_OPTIMIZER(0), BF16_OPTIMIZER(1)},
        {"z2-w2-bf16-legacy-container", BF16_OPTIMIZER(0), BF16_OPTIMIZER(1)},
        {"z3-w3-two-steps", OPTIMIZER(1), OPTIMIZER(2)},
        {"z3-w3-two-steps", RANK_MODEL(0), RANK_MODEL(2)},
    };
    for (size_t i = 0; i < CZ_LENGTH(cases); i++) {
        const char *own = case_tag(cases[i][0], NULL);
        const char *dir = copy_tag(own, NULL);
        copy_file(in(own, cases[i][2]), in(dir, cases[i][1]));
        assert_one_bad(dir, cases[i][1], "under a wrong name");
        copy_file(in(own, cases[i][1]), in(dir, cases[i][2]));
        assert_bad(dir, &cases[i][1], 2, "under a wrong name");
    }
}

static void files_left_from_an_earlier_save_are_named(void **state)
{
    (void)state;
    const char *dir = copy_tag(case_tag("z2-elastic", NULL), NULL);
    copy_file(in(case_tag("z2-w3-two-steps", NULL), BF16_OPTIMIZER(2)), in(dir, BF16_OPTIMIZER(2)));
    assert_one_bad(dir, BF16_OPTIMIZER(2), "this one had 2 ranks");
    write_file(in(dir, OPTIMIZER(0)), "", 0);
    assert_fails(consolidate(cz_system_fs(), dir, &err), CZ_ERR_FORMAT, " " OPTIMIZER(0),
                 "different runs");
}

static void other_layouts_are_refused_by_name(void **state)
{
    (void)state;
    static const char *const cases[][2] = {
        {"mp_rank_01_model_states.pt", "tensor parallel"},
        {"bf16_zero_pp_rank_0_mp_rank_01_optim_states.pt", "tensor parallel"},
        {"layer_01-model_states.pt", "pipeline parallel"},
        {"layer_0_expert_1_mp_rank_00_model_states.pt", "experts"},
        {"expp_rank_0_mp_rank_00_optim_states.pt", "experts"},
        {"offloaded_tensors", "NVMe"},
    };
    for (size_t i = 0; i < CZ_LENGTH(cases); i++) {
        const char *dir = copy_tag(case_tag("z2-elastic", NULL), NULL);
        write_file(in(dir, cases[i][0]), "", 0);
        assert_fails(consolidate(cz_system_fs(), dir, &err), CZ_ERR_UNSUPPORTED, cases[i][0],
                     cases[i][1]);
    }

    const char *dir = scratch_folder();
    copy_file(in(case_tag("z2-elastic", NULL), MODEL), in(dir, MODEL));
    assert_ok(cz_make_folders(cz_system_fs(), in(dir, "zero"), &err));
    write_file(in(dir, "zero/optimizer_state.pt"), "", 0);
    assert_fails(consolidate(cz_system_fs(), dir, &err), CZ_ERR_UNSUPPORTED, "universal");
}

/* The older container has no checksums, so its pickle can be edited in place. */
static void a_lone_tensor_parallel_rank_is_refused(void **state)
{
    (void)state;
    const char *dir = copy_tag(case_tag("z2-w2-bf16-legacy-container", NULL), NULL);
    size_t nbytes = 0;
    char *bytes = read_file(in(dir, MODEL), &nbytes);
    char *key = memmem(bytes, nbytes, "tp_degree", 9);
    char *one = key ? memmem(key, 24, "K\1", 2) : NULL;
    if (!one)
        test_fail("there is no tp_degree of 1");
    one[1] = 2;
    write_file(in(dir, MODEL), bytes, nbytes);
    assert_fails(consolidate(cz_system_fs(), dir, &err), CZ_ERR_UNSUPPORTED, "tensor parallel");
}

static void an_edited_pickle_never_crashes(void **state)
{
    (void)state;
    const char *dir = copy_tag(case_tag("z2-w2-bf16-legacy-container", NULL), NULL);
    cz_names names = list_names(dir);
    test_rng rng = {4, 0};
    size_t n_refused = 0;
    for (size_t i = 0; i < names.count; i++) {
        const char *path = in(dir, names.names[i]);
        size_t nbytes = 0;
        char *bytes = read_file(path, &nbytes);
        for (size_t j = 0; j < 400; j++) {
            char *byte = &bytes[rng_below(&rng, nbytes)];
            const char before = *byte;
            *byte = (char)(before ^ (1 << rng_below(&rng, 4)));
            write_file(path, bytes, nbytes);
            n_refused += consolidate(cz_system_fs(), dir, NULL) != CZ_OK;
            *byte = before;
        }
        write_file(path, bytes, nbytes);
    }
    assert_true(n_refused > 0);
    cz_names_clear(&names);
}

static void a_failing_disk_leaves_no_file_open(void **state)
{
    (void)state;
    const char *dir = case_tag("z2-elastic", NULL);
    faulty_fs *sound = faulty_fs_create(0);
    assert_ok(consolidate(&sound->fs, dir, &err));
    for (size_t call = 1; call <= sound->n_calls; call++) {
        faulty_fs *files = faulty_fs_create(call);
        cz_error failure = {0};
        const cz_status status = consolidate(&files->fs, dir, &failure);
        if (status != CZ_OK && status != CZ_ERR_IO)
            test_fail("call %zu: %s", call, failure.message);
        assert_int_equal(files->n_open, 0);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(each_missing_or_cut_file_is_named),
        cmocka_unit_test(a_tag_without_its_optimizer_files_is_refused),
        cmocka_unit_test(verifying_goes_on_past_bad_files),
        cmocka_unit_test(a_flipped_bit_is_told_as_damage),
        cmocka_unit_test(damaged_moments_stop_only_a_resume),
        cmocka_unit_test(a_file_from_another_step_is_named),
        cmocka_unit_test(a_file_from_another_run_is_named),
        cmocka_unit_test(the_odd_files_may_be_the_most),
        cmocka_unit_test(another_step_is_no_mismatch_to_allow),
        cmocka_unit_test(files_that_changed_places_are_named),
        cmocka_unit_test(files_left_from_an_earlier_save_are_named),
        cmocka_unit_test(other_layouts_are_refused_by_name),
        cmocka_unit_test(a_lone_tensor_parallel_rank_is_refused),
        cmocka_unit_test(an_edited_pickle_never_crashes),
        cmocka_unit_test(a_failing_disk_leaves_no_file_open),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
