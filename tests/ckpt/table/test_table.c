#include <omp.h>
#include <stdatomic.h>

#include "ckpt/table/table.h"
#include "ckpt/table/view.h"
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

#define LARGE_NUMEL ((size_t)1200000)

typedef struct watched_source {
    bool allows_threads;
    size_t first_bad; /* Every read that reaches this element fails. */
    atomic_bool was_shared;
} watched_source;

static cz_status read_watched(void *context, const cz_entry *entry, size_t begin, size_t numel,
                              void *dst, cz_error *err)
{
    watched_source *source = context;
    if (omp_in_parallel())
        source->was_shared = true;
    if (begin + numel > source->first_bad)
        return cz_fail(err, CZ_ERR_IO, "bad at %zu", cz_max(begin, source->first_bad));
    for (size_t i = 0; i < numel; i++) {
        const float value = pattern_value(7, begin + i, entry->dtype);
        cz_convert(cz_element(dst, entry->dtype, i), entry->dtype, &value, CZ_FP32, 1);
    }
    return CZ_OK;
}

static bool is_allowed(void *context, const cz_entry *entry)
{
    (void)entry;
    return ((const watched_source *)context)->allows_threads;
}

/* A view of one large entry of the source. */
static cz_table *watch(watched_source *watched, cz_dtype dtype)
{
    const cz_source source = {sizeof source, "watched", watched, read_watched, NULL};
    cz_table *table = NULL;
    cz_table *shown = NULL;
    cz_view *view = NULL;
    assert_ok(cz_table_create(&source, &table, &err));
    cz_table_set_hooks(table, &(cz_table_hooks){.allows_threads = is_allowed});
    assert_ok(pattern_add(table, "w", dtype, (cz_shape){1, {LARGE_NUMEL}}, 7, &err));
    assert_ok(cz_view_create("view", &view, &shown, &err));
    assert_ok(cz_view_attach(view, table, true, &err));
    assert_ok(cz_view_show(view, cz_table_entry(table, 0), "w", NULL, &err));
    return shown;
}

static void threads_read_only_a_source_that_allows_them(void **state)
{
    (void)state;
    omp_set_num_threads(3);
    for (size_t variant = 0; variant < 4; variant++) {
        watched_source source = {.allows_threads = variant % 2, .first_bad = SIZE_MAX};
        const cz_dtype dtype = variant < 2 ? CZ_BF16 : CZ_FP32;
        cz_table *table = watch(&source, dtype);
        const cz_entry *entry = cz_table_entry(table, 0);
        const size_t numel = LARGE_NUMEL - 5;
        float *values = scratch_alloc(LARGE_NUMEL, sizeof *values);
        assert_ok(cz_table_read_threaded(table, entry, 3, numel, CZ_FP32, values, &err));
        for (size_t i = 0; i <= numel; i++)
            assert_true(values[i] == (i < numel ? pattern_value(7, 3 + i, dtype) : 0));
        assert_int_equal(source.was_shared, source.allows_threads);

        source.first_bad = 70001;
        assert_fails(cz_table_read_threaded(table, entry, 3, numel, CZ_FP32, values, &err),
                     CZ_ERR_IO, "bad at 70001");
        assert_fails(cz_table_read_threaded(table, entry, 6, numel, CZ_FP32, values, &err),
                     CZ_ERR_ARGUMENT, "which has 1200000");
        assert_fails(cz_table_read_threaded(table, entry, 0, numel, CZ_INT32, values, &err),
                     CZ_ERR_FORMAT, "cannot be read as int32");
        cz_table_close(table);
    }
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
        cmocka_unit_test(threads_read_only_a_source_that_allows_them),
        cmocka_unit_test(misuse_is_refused),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
