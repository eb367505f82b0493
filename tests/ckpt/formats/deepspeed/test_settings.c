/* What a model file's settings and types rule out, in files that are made by hand. */
#include "tests/ckpt/formats/deepspeed/cases.h"
#include "tests/ckpt/formats/torch/build.h"

#define ZERO(items) "Vzero_optimization\n(Vstage\nK\3" items "d"
#define NVME "(Vdevice\nVnvme\nd"

/* A stage 3 tag of one rank, whose only tensor is frozen. `config` is a pickled key and item. */
static const char *write_tag(const char *config, cz_dtype dtype)
{
    cz_string pickle = {0};
    put(&pickle, "(Vmodule\n}Vparam_shapes\n]Vfrozen_param_shapes\n(Vw\nK\1\x85"
                 "dVfrozen_param_fragments\n(Vw\n");
    put_tensor(&pickle, &(cz_torch_tensor){.dtype = dtype, .shape = {1, {1}}, .strides = {1}}, 1);
    assert_ok(cz_string_format(&pickle, &err, "dVds_config\n(%sdd.", config));
    const zip_entry storage = {"data/0", "\0\0\0", dtype == CZ_FP32 ? 4 : 1, false};
    const char *dir = scratch_folder();
    copy_file(write_zip(&pickle, &storage, 1),
              scratch_format("%s/zero_pp_rank_0_mp_rank_00_model_states.pt", dir));
    return dir;
}

static void other_layouts_are_refused_by_name(void **state)
{
    (void)state;
    static const char *const cases[][3] = {
        {ZERO("Vmics_shard_size\nK\2"), "MiCS", "mics_shard_size"},
        {"Vtensor_parallel\n(Vautotp_size\nK\2d", "tensor parallel", "autotp_size"},
        {ZERO("Voffload_optimizer\n" NVME), "NVMe", "offload_optimizer"},
        {ZERO("Voffload_param\n" NVME), "NVMe", "offload_param"},
        {ZERO("Vzero_quantized_nontrainable_weights\n\x88"), "quantized", "nontrainable"},
    };
    for (size_t i = 0; i < CZ_LENGTH(cases); i++)
        assert_fails(consolidate(cz_system_fs(), write_tag(cases[i][0], CZ_UINT8), &err),
                     CZ_ERR_UNSUPPORTED, cases[i][1], cases[i][2]);
}

static void settings_that_change_nothing_are_read(void **state)
{
    (void)state;
    static const char *const configs[] = {
        ZERO("Vmics_shard_size\nI-1\n"),
        "Vtensor_parallel\n(Vautotp_size\nK\1d",
        ZERO("Voffload_optimizer\n(Vdevice\nVcpu\nVnvme_path\nVnvme\nd"),
        ZERO("Vzero_quantized_nontrainable_weights\n\x88"),
    };
    for (size_t i = 0; i < CZ_LENGTH(configs); i++)
        assert_ok(consolidate(cz_system_fs(), write_tag(configs[i], CZ_FP32), &err));
}

static void a_tensor_of_another_type_can_be_left_out(void **state)
{
    (void)state;
    cz_string pickle = {0};
    put(&pickle, "(Vmodule\n(Vw\n");
    put_tensor(&pickle, &(cz_torch_tensor){0}, 1);
    put(&pickle, "Vmask\nctorch._utils\n_rebuild_sparse_tensor\n)Rdd.");
    const char *dir = scratch_folder();
    copy_file(write_zip(&pickle, &(zip_entry){"data/0", "\0\0\0", 4, false}, 1),
              scratch_format("%s/mp_rank_00_model_states.pt", dir));
    assert_fails(consolidate(cz_system_fs(), dir, &err), CZ_ERR_UNSUPPORTED, "\"mask\" is a sparse",
                 "--allow_missing");

    const cz_ckpt_options options = {.allow_unreadable = true};
    cz_ckpt *ckpt = NULL;
    assert_ok(cz_ckpt_open_with(cz_system_fs(), dir, NULL, &options, &ckpt, &err));
    assert_int_equal(cz_table_n_entries(ckpt->table), 1);
    assert_int_equal(ckpt->missing.count, 1);
    assert_string_equal(ckpt->missing.names[0], "mask");
    cz_ckpt_close(ckpt);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(other_layouts_are_refused_by_name),
        cmocka_unit_test(a_tensor_of_another_type_can_be_left_out),
        cmocka_unit_test(settings_that_change_nothing_are_read),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
