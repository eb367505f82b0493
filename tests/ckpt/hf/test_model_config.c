#include "ckpt/hf/model_config.h"
#include "tests/support/support.h"

static const char *copy_of(const char *text, cz_dtype dtype)
{
    const char *to = scratch_format("%s/config.json", scratch_folder());
    assert_ok(cz_model_config_write(cz_system_fs(), text, to, dtype, &err));
    return read_file(to, NULL);
}

static void only_the_types_change(void **state)
{
    (void)state;
    assert_string_equal(
        copy_of(" {\"torch_dtype\":\"float16\",\r\n\"p\" : 1.0, \"a,\\\"\": "
                "{\"dtype\": [1e-05, \"}\"]},\"dtype\":null,\"n\":9007199254740993}",
                CZ_BF16),
        "{\n"
        "  \"p\" : 1.0,\n"
        "  \"a,\\\"\": {\"dtype\": [1e-05, \"}\"]},\n"
        "  \"n\":9007199254740993,\n"
        "  \"dtype\": \"bfloat16\",\n"
        "  \"torch_dtype\": \"bfloat16\"\n"
        "}\n");
    assert_string_equal(copy_of("{}", CZ_FP32),
                        "{\n  \"dtype\": \"float32\",\n  \"torch_dtype\": \"float32\"\n}\n");
}

int main(void)
{
    const struct CMUnitTest tests[] = {cmocka_unit_test(only_the_types_change)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
