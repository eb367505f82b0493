#include "core/dtype.h"
#include "tests/support/support.h"
#include "tests/support/tables.h"

static void reads_convert_any_range(void **state)
{
    (void)state;
    const size_t numel = 200000; /* More than one staging buffer. */
    cz_table *table = NULL;
    assert_ok(pattern_table(&table, &err));
    assert_ok(pattern_add(table, "w", CZ_BF16, (cz_shape){1, {numel}}, 7, &err));

    double *values = scratch_alloc(numel, sizeof *values);
    const cz_entry *entry = cz_table_find(table, "w", CZ_ROLE_WEIGHT);
    assert_ok(cz_table_read(table, entry, 3, numel - 5, CZ_FP64, values, &err));
    for (size_t i = 0; i < numel - 5; i++)
        assert_near(values[i], pattern_value(7, 3 + i, CZ_BF16), 0);
    assert_near(values[numel - 5], 0, 0);
    cz_table_close(table);
}

static void misuse_is_refused(void **state)
{
    (void)state;
    cz_table *table = NULL;
    float value;
    assert_ok(pattern_table(&table, &err));
    assert_ok(pattern_add(table, "w", CZ_FP32, (cz_shape){2, {2, 3}}, 0, &err));
    assert_fails(pattern_add(table, "w", CZ_FP32, (cz_shape){0}, 0, &err), CZ_ERR_FORMAT,
                 "two tensors named \"w\"");
    assert_fails(pattern_add(table, "big", CZ_FP32, (cz_shape){2, {CZ_GIB, CZ_GIB}}, 0, &err),
                 CZ_ERR_ARGUMENT, "2^48");

    cz_entry tie = CZ_ENTRY_INIT;
    tie.name = "tie";
    tie.tied_to = "w";
    assert_fails(cz_table_add(table, &tie, &err), CZ_ERR_ARGUMENT, "no earlier entry of its shape");

    const cz_entry *entry = cz_table_entry(table, 0);
    assert_null(cz_table_entry(table, 1));
    assert_null(cz_table_find(table, "w", CZ_ROLE_EXP_AVG));
    assert_fails(cz_table_read(table, entry, 6, 1, CZ_FP32, &value, &err), CZ_ERR_ARGUMENT,
                 "which has 6");
    assert_fails(cz_table_read(table, entry, 1, SIZE_MAX, CZ_FP32, &value, &err), CZ_ERR_ARGUMENT,
                 "which has 6");
    assert_fails(cz_table_read(table, entry, 0, 1, CZ_INT32, &value, &err), CZ_ERR_FORMAT,
                 "cannot be read as int32");
    assert_fails(cz_table_read(table, NULL, 0, 1, CZ_FP32, &value, &err), CZ_ERR_ARGUMENT,
                 "no such tensor");
    cz_table_close(table);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(reads_convert_any_range),
        cmocka_unit_test(misuse_is_refused),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
