#include <string.h>

#include "ckpt/formats/torch/table.h"
#include "core/dtype.h"
#include "tests/ckpt/formats/torch/build.h"
#include "tests/support/tables.h"

static void check_weight(cz_table *table, const char *name, cz_dtype dtype, const char *shape,
                         const char *elements)
{
    const cz_entry *entry = cz_table_find(table, name, CZ_ROLE_WEIGHT);
    size_t numel = 0;
    const float *actual = read_weight(table, name, &numel);
    const char *text = "";
    for (size_t i = 0; i < cz_min(numel, 6); i++)
        text = scratch_format("%s%s%g", text, i > 0 ? " " : "", actual[i]);
    assert_int_equal(entry->dtype, dtype);
    assert_string_equal(cz_shape_text(&entry->shape).text, shape);
    assert_string_equal(text, elements);
}

static void check_weights(cz_table *table)
{
    int64_t counts[3];
    assert_int_equal(cz_table_n_entries(table), 13);
    check_weight(table, "grid", CZ_FP32, "[4, 6]", "0 1 2 3 4 5");
    check_weight(table, "tied", CZ_FP32, "[4, 6]", "0 1 2 3 4 5");
    check_weight(table, "transposed", CZ_FP32, "[6, 4]", "0 6 12 18 1 7");
    check_weight(table, "sliced", CZ_FP32, "[2, 3]", "7 9 11 13 15 17");
    check_weight(table, "expanded", CZ_FP32, "[3, 2]", "6 7 6 7 6 7");
    check_weight(table, "scalar", CZ_FP32, "[]", "15");
    check_weight(table, "empty", CZ_FP32, "[0, 6]", "");
    check_weight(table, "half", CZ_FP16, "[5]", "0 1 2 3 4");
    check_weight(table, "brain", CZ_BF16, "[4]", "0 1 2 3");
    check_weight(table, "parameter", CZ_FP32, "[2]", "0 1");
    check_weight(table, "with_state", CZ_FP32, "[3]", "0 1 2");
    check_weight(table, "subclass", CZ_FP32, "[4]", "0 1 2 3");
    assert_ok(cz_table_read(table, cz_table_find(table, "counts", CZ_ROLE_WEIGHT), 0, 3, CZ_INT64,
                            counts, &err));
    assert_true(counts[0] == 0 && counts[1] == 1 && counts[2] == 2);
    for (size_t i = 0; i < cz_table_n_entries(table); i++) {
        const cz_entry *entry = cz_table_entry(table, i);
        assert_string_equal(entry->tied_to ? entry->tied_to : "",
                            strcmp(entry->name, "tied") == 0 ? "grid" : "");
    }
}

static void every_container_gives_the_same_table(void **state)
{
    (void)state;
    static const struct {
        const char *path;
        size_t n_unchecked;
    } files[] = {
        {FIXTURE("zip-weights.pt"), 0},          {FIXTURE("zip-weights-wrapped.pt"), 0},
        {FIXTURE("zip-weights-deflated.pt"), 0}, {FIXTURE("zip-weights-unchecked.pt"), 1},
        {FIXTURE("legacy-weights.pt"), 1},       {FIXTURE("legacy-weights-5.pt"), 1},
    };
    for (size_t i = 0; i < CZ_LENGTH(files); i++) {
        counting_fs counter;
        cz_table *table = NULL;
        cz_audit audit = {0};
        size_t nbytes = 0;
        counting_fs_init(&counter);
        assert_true(cz_torch_has_magic(read_file(files[i].path, &nbytes)));
        assert_ok(cz_torch_open_table(&counter.fs, files[i].path, &table, &err));
        cz_table_park(table);
        assert_int_equal(counter.n_open, 0);
        check_weights(table);
        assert_int_equal(counter.n_open, 1);
        assert_ok(cz_table_verify(table, &audit, &err));
        assert_true(audit.n_files == 1 && audit.nbytes == nbytes && audit.faults.count == 0);
        assert_int_equal(audit.n_unchecked, files[i].n_unchecked);
        cz_table_close(table);
    }
}

typedef struct visits {
    cz_table *table;
    const char *names;
} visits;

static cz_status read_first(void *state, const cz_entry *entry, size_t begin, size_t numel,
                            cz_error *err)
{
    visits *seen = state;
    uint64_t element = 0;
    assert_true(begin == 0 && numel == cz_shape_numel(&entry->shape));
    seen->names = scratch_format("%s%s ", seen->names, entry->name);
    return cz_table_read(seen->table, entry, 0, 1, entry->dtype, &element, err);
}

static void a_walk_follows_the_file(void **state)
{
    (void)state;
    visits seen = {.names = ""};
    assert_ok(cz_torch_open_table(cz_system_fs(), FIXTURE("zip-weights.pt"), &seen.table, &err));
    assert_ok(cz_table_walk(seen.table, CZ_ROLE_EXP_AVG, &(cz_visitor){read_first, &seen}, &err));
    assert_ok(cz_table_walk(seen.table, CZ_ROLE_WEIGHT, &(cz_visitor){read_first, &seen}, &err));
    assert_string_equal(seen.names + strlen("transposed grid "),
                        "expanded sliced scalar half brain counts parameter with_state subclass ");
    cz_table_close(seen.table);
}

static void a_walk_and_an_audit_find_damage(void **state)
{
    (void)state;
    size_t nbytes = 0;
    const char *bytes = read_file(FIXTURE("zip-weights.pt"), &nbytes);
    const char *path = scratch_format("%s/pytorch_model.bin", scratch_folder());
    write_file(path, bytes, nbytes);
    damage(path, (const float[]){22, 23}, 2 * sizeof(float));

    visits seen = {.names = ""};
    cz_audit audit = {0};
    assert_ok(cz_torch_open_table(cz_system_fs(), path, &seen.table, &err));
    assert_fails(cz_table_walk(seen.table, CZ_ROLE_WEIGHT, &(cz_visitor){read_first, &seen}, &err),
                 CZ_ERR_FORMAT, path, "checksum");
    assert_ok(cz_table_verify(seen.table, &audit, &err));
    assert_int_equal(audit.faults.count, 1);
    assert_contains(audit.faults.names[0], path);
    cz_names_clear(&audit.faults);
    cz_table_close(seen.table);
}

#define SIDE ((size_t)900)

/* A file whose "w" is a square of more than 3 MB, with storage element i equal to i. */
static const char *write_square(bool transposes, bool deflates)
{
    float *elements = scratch_alloc(SIDE * SIDE, sizeof *elements);
    for (size_t i = 0; i < SIDE * SIDE; i++)
        elements[i] = (float)i;
    const cz_torch_tensor tensor = {.shape = {2, {SIDE, SIDE}},
                                    .strides = {transposes ? 1 : SIDE, transposes ? SIDE : 1}};
    cz_string pickle = {0};
    put(&pickle, "}X\x01\0\0\0w");
    put_tensor(&pickle, &tensor, SIDE * SIDE);
    put(&pickle, "s.");
    const zip_entry entry = {"data/0", elements, SIDE * SIDE * sizeof *elements, deflates};
    return write_zip(&pickle, &entry, 1);
}

static void threads_read_and_check_a_large_tensor(void **state)
{
    (void)state;
    double *values = scratch_alloc(SIDE * SIDE, sizeof *values);
    for (size_t variant = 0; variant < 3; variant++) {
        const bool transposes = variant == 1;
        const char *path = write_square(transposes, variant == 2);
        cz_table *table = NULL;
        assert_ok(cz_torch_open_table(cz_system_fs(), path, &table, &err));
        const cz_entry *entry = cz_table_entry(table, 0);
        assert_ok(cz_table_precheck(table, 0, 1, &err));
        cz_table_park(table);
        assert_ok(cz_table_read_threaded(table, entry, 0, SIDE * SIDE, CZ_FP64, values, &err));
        assert_int_equal(cz_table_allows_threads(table, entry), variant == 0);
        for (size_t i = 0; i < SIDE * SIDE; i++)
            assert_true(values[i] == (double)(transposes ? i % SIDE * SIDE + i / SIDE : i));
        if (variant == 0) {
            damage(path, (const float[]){400000, 400001}, 2 * sizeof(float));
            assert_fails(cz_table_precheck(table, 0, 1, &err), CZ_ERR_FORMAT, path, "checksum");
        }
        cz_table_close(table);
    }
}

static void an_empty_state_dict_is_read(void **state)
{
    (void)state;
    cz_string pickle = {0};
    cz_table *table = NULL;
    put(&pickle, "}.");
    assert_ok(cz_torch_open_table(cz_system_fs(), write_zip(&pickle, NULL, 0), &table, &err));
    assert_int_equal(cz_table_n_entries(table), 0);
    cz_table_close(table);
}

static void no_tensor_is_dropped_in_silence(void **state)
{
    (void)state;
    const cz_fs *fs = cz_system_fs();
    cz_table *table = NULL;
    assert_fails(cz_torch_open_table(fs, FIXTURE("legacy-state-2.pt"), &table, &err), CZ_ERR_FORMAT,
                 "no dict of tensors");
    assert_fails(cz_torch_open_table(fs, FIXTURE("zip-refused.pt"), &table, &err),
                 CZ_ERR_UNSUPPORTED, "\"meta\"");

    cz_string pickle = {0};
    put(&pickle, "}K\1");
    put_tensor(&pickle, &(cz_torch_tensor){0}, 1);
    put(&pickle, "s.");
    const char *path = write_zip(&pickle, &(zip_entry){"data/0", NULL, 4, false}, 1);
    assert_fails(cz_torch_open_table(fs, path, &table, &err), CZ_ERR_FORMAT, "not a name");
    assert_null(table);

    put(&pickle, "(Vloss\n");
    put_tensor(&pickle, &(cz_torch_tensor){0}, 1);
    put(&pickle, "q\1Vnet\n(Vw\nh\1Vb\nh\1dd.");
    path = write_zip(&pickle, &(zip_entry){"data/0", NULL, 4, false}, 1);
    assert_fails(cz_torch_open_table(fs, path, &table, &err), CZ_ERR_FORMAT, "under \"net\"");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_container_gives_the_same_table),
        cmocka_unit_test(a_walk_follows_the_file),
        cmocka_unit_test(a_walk_and_an_audit_find_damage),
        cmocka_unit_test(threads_read_and_check_a_large_tensor),
        cmocka_unit_test(an_empty_state_dict_is_read),
        cmocka_unit_test(no_tensor_is_dropped_in_silence),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
