#include <string.h>

#include "tests/ckpt/formats/torch/build.h"

#define NUMEL ((size_t)300000)
#define N_STORAGES 3

static cz_torch_tensor vector(size_t storage, size_t offset, size_t numel)
{
    return (cz_torch_tensor){CZ_FP32, {1, {numel}}, storage, offset, {1}};
}

/* A list of tensors, whose elements count up from one to the next. */
static const char *write_counting(bool deflate)
{
    zip_entry entries[N_STORAGES];
    float *elements = scratch_alloc(N_STORAGES * NUMEL, sizeof *elements);
    cz_string pickle = {0};
    for (size_t i = 0; i < N_STORAGES * NUMEL; i++)
        elements[i] = (float)i;
    put(&pickle, "(");
    for (size_t i = 0; i < N_STORAGES; i++) {
        const cz_torch_tensor tensor = vector(i, 0, NUMEL);
        put_tensor(&pickle, &tensor, NUMEL);
        entries[i] = (zip_entry){scratch_format("data/%zu", i), elements + i * NUMEL,
                                 NUMEL * sizeof *elements, deflate};
    }
    put(&pickle, "l.");
    return write_zip(&pickle, entries, N_STORAGES);
}

static void read_counting(cz_torch_file *file, size_t index, size_t begin, size_t numel)
{
    const cz_torch_tensor tensor = tensor_at(file, index);
    float *elements = test_malloc(numel * sizeof *elements);
    assert_ok(cz_torch_read(file, &tensor, begin, numel, elements, &err));
    for (size_t i = 0; i < numel; i++) {
        if (elements[i] != (float)(index * NUMEL + begin + i))
            test_fail("element %zu of tensor %zu is %f", begin + i, index, elements[i]);
    }
    test_free(elements);
}

static void checking_storages_in_turn_reads_them_once(void **state)
{
    (void)state;
    for (int deflate = 0; deflate <= 1; deflate++) {
        const char *path = write_counting(deflate);
        size_t file_nbytes = 0;
        read_file(path, &file_nbytes);
        counting_fs counter;
        cz_torch_file *file = NULL;
        counting_fs_init(&counter);
        assert_ok(cz_torch_open(&counter.fs, path, &file, &err));
        counter.read_nbytes = 0;
        cz_torch_begin_checks(file);
        for (size_t begin = 0; begin < NUMEL; begin += NUMEL / 4) {
            for (size_t i = 0; i < N_STORAGES; i++)
                read_counting(file, i, begin + 3, NUMEL / 4 - 10);
        }
        assert_ok(cz_torch_finish_checks(file, &err));
        assert_in_range(counter.read_nbytes, file_nbytes - 2000, file_nbytes);
        cz_torch_close(file);
        assert_int_equal(counter.n_open, 0);
    }
}

static void reads_come_in_any_order_and_after_parking(void **state)
{
    (void)state;
    test_rng rng = {2, 0};
    for (int deflate = 0; deflate <= 1; deflate++) {
        cz_torch_file *file = open_file(write_counting(deflate));
        cz_torch_begin_checks(file);
        for (size_t i = 0; i < 60; i++) {
            const size_t begin = rng_below(&rng, NUMEL);
            read_counting(file, i % N_STORAGES, begin, 1 + rng_below(&rng, NUMEL - begin));
            if (i == 10)
                cz_torch_park(file);
        }
        assert_ok(cz_torch_finish_checks(file, &err));
        cz_torch_close(file);
    }
}

static void damage_shows_in_the_storages_that_are_read(void **state)
{
    (void)state;
    const char *path = write_counting(false);
    damage(path, (const float[]){NUMEL + 1000, NUMEL + 1001}, 2 * sizeof(float));
    cz_torch_file *file = open_file(path);
    cz_torch_begin_checks(file);
    read_counting(file, 0, 0, NUMEL);
    assert_ok(cz_torch_finish_checks(file, &err));

    for (size_t begin = 0; begin <= 2000; begin += 2000) { /* Before the damage, and after it. */
        cz_torch_begin_checks(file);
        read_counting(file, 1, begin, 10);
        assert_fails(cz_torch_finish_checks(file, &err), CZ_ERR_FORMAT, path, "checksum");
    }
    cz_audit audit = {0};
    assert_fails(cz_torch_verify(file, &audit, &err), CZ_ERR_FORMAT, path, "checksum");
    cz_torch_close(file);
}

static void a_damaged_pickle_fails_its_checksum(void **state)
{
    (void)state;
    const char *path = write_counting(false);
    cz_torch_file *file = NULL;
    damage(path, "cpu", 3);
    assert_fails(cz_torch_open(cz_system_fs(), path, &file, &err), CZ_ERR_FORMAT, path, "checksum");
}

static void files_and_storages_may_pass_4_gib(void **state)
{
    (void)state;
    const size_t huge_numel = 5 * CZ_GIB / sizeof(float);
    const float after[] = {1, 2};
    const zip_entry entries[] = {{"data/0", NULL, 5 * CZ_GIB, false},
                                 {"data/1", after, sizeof after, false}};
    const cz_torch_tensor written[] = {vector(0, 0, huge_numel), vector(1, 0, 2)};
    cz_string pickle = {0};
    put_tensor(&pickle, &written[0], huge_numel);
    put_tensor(&pickle, &written[1], 2);
    put(&pickle, "\x86.");
    const char *path = write_zip(&pickle, entries, 2);

    cz_torch_file *file = open_file(path);
    const cz_torch_tensor tensors[] = {tensor_at(file, 0), tensor_at(file, 1)};
    float elements[2] = {7, 7};
    cz_torch_drop_values(file);
    assert_ok(cz_torch_read(file, &tensors[0], huge_numel - 2, 2, elements, &err));
    assert_true(elements[0] == 0 && elements[1] == 0);
    assert_ok(cz_torch_read(file, &tensors[1], 0, 2, elements, &err));
    assert_memory_equal(elements, after, sizeof after);
    assert_fails(cz_torch_read(file, &tensors[1], 1, 2, elements, &err), CZ_ERR_ARGUMENT, path);
    cz_torch_close(file);
}

static void a_tensor_must_lie_within_its_storage(void **state)
{
    (void)state;
    const cz_torch_tensor outside[] = {
        vector(0, 1, 4),
        {.shape = {1, {3}}, .strides = {2}},
        {.shape = {1, {5}}, .strides = {(size_t)1 << 62}},
        {.shape = {1, {2}}, .offset = 1, .strides = {SIZE_MAX}},
    };
    for (size_t i = 0; i < CZ_LENGTH(outside); i++) {
        cz_string pickle = {0};
        put_tensor(&pickle, &outside[i], 4);
        put(&pickle, ".");
        cz_torch_file *file =
            open_file(write_zip(&pickle, &(zip_entry){"data/0", NULL, 16, false}, 1));
        cz_torch_tensor tensor;
        assert_fails(cz_torch_describe(file, cz_torch_root(file), "w", &tensor, &err),
                     CZ_ERR_FORMAT, "\"w\"", "do not fit");
        cz_torch_close(file);
    }
}

static void other_kinds_of_tensor_are_refused_by_name(void **state)
{
    (void)state;
    static const char *const kinds[][2] = {
        {"meta", "a meta tensor"},          {"sparse", "a sparse tensor"},
        {"quantized", "a quantized"},       {"complex", "a complex tensor"},
        {"fp8", "torch.float8_e4m3fn"},     {"negated", "a negated or"},
        {"deep", "more than 8 dimensions"},
    };
    const char *paths[] = {FIXTURE("zip-refused.pt"), FIXTURE("legacy-refused.pt")};
    for (size_t i = 0; i < CZ_LENGTH(paths); i++) {
        cz_torch_file *file = open_file(paths[i]);
        const cz_value *root = cz_torch_root(file);
        cz_torch_tensor tensor;
        float plain[2];
        for (size_t k = 0; k < CZ_LENGTH(kinds); k++)
            assert_fails(
                cz_torch_describe(file, cz_value_get(root, kinds[k][0]), "w", &tensor, &err),
                CZ_ERR_UNSUPPORTED, paths[i], "\"w\"", kinds[k][1]);
        assert_fails(cz_torch_describe(file, root, "w", &tensor, &err), CZ_ERR_FORMAT,
                     "not a tensor");
        assert_ok(cz_torch_describe(file, cz_value_get(root, "plain"), "w", &tensor, &err));
        assert_ok(cz_torch_read(file, &tensor, 0, 2, plain, &err));
        assert_true(plain[0] == 0 && plain[1] == 1);
        cz_torch_close(file);
    }
}

/* As Python 2 wrote it: a view of elements 1 to 3, and a tensor at offset 1 of that. */
static void an_old_file_may_hold_views_of_storages(void **state)
{
    (void)state;
    const float elements[] = {10, 11, 12, 13};
    cz_string bytes = {0};
    put(&bytes, "L119547037146038801333356L\n.I1001\n.}.ccollections\nOrderedDict\n((U\1w"
                "ctorch._utils\n_rebuild_tensor\n((U\7storagectorch.cuda\nFloatStorage\n"
                "U\1kU\3cpuK\4U\1vK\1K\3\x87tQK\1K\2\x85K\1\x85tRll\x85R.(U\1kl.");
    put_number(&bytes, 4, 8);
    put_bytes(&bytes, elements, sizeof elements);
    const char *path = scratch_format("%s/old.pt", scratch_folder());
    write_file(path, bytes.data, bytes.length);
    free(bytes.data);

    cz_torch_file *file = open_file(path);
    const cz_torch_tensor tensor = tensor_at(file, 0);
    float actual[2];
    assert_ok(cz_torch_read(file, &tensor, 0, 2, actual, &err));
    assert_memory_equal(actual, elements + 2, sizeof actual);
    cz_torch_close(file);
}

static void refuse(const char *path, cz_status status, const char *cause)
{
    cz_torch_file *file = NULL;
    assert_fails(cz_torch_open(cz_system_fs(), path, &file, &err), status, path, cause);
}

static const char *zip_with(const char *name, const char *text)
{
    cz_string pickle = {0};
    put(&pickle, "N.");
    return write_zip(&pickle, &(zip_entry){name, text, strlen(text), false}, 1);
}

static void other_files_are_explained(void **state)
{
    (void)state;
    refuse(scratch_file("a.pt", "version https://git-lfs"), CZ_ERR_FORMAT, "git lfs pull");
    refuse(scratch_file("a.pt", "<!DOCTYPE html>"), CZ_ERR_FORMAT, "not a file that torch.save()");
    refuse(zip_with("constants.pkl", ")."), CZ_ERR_UNSUPPORTED, "TorchScript");
    refuse(zip_with("byteorder", "big"), CZ_ERR_UNSUPPORTED, "big-endian");
    refuse(zip_with("data.pkl", "N."), CZ_ERR_FORMAT, "damaged zip directory");
    const char *path = zip_with("version", "3");
    damage(path, "data.pkl", 8);
    refuse(path, CZ_ERR_FORMAT, "without a data.pkl");
}

static void a_file_cut_anywhere_is_cut_short(void **state)
{
    (void)state;
    const char *whole[] = {FIXTURE("zip-weights.pt"), FIXTURE("legacy-weights.pt")};
    const char *path = scratch_format("%s/cut.pt", scratch_folder());
    for (size_t i = 0; i < CZ_LENGTH(whole); i++) {
        size_t nbytes = 0;
        const char *bytes = read_file(whole[i], &nbytes);
        for (size_t n_lost = 1; n_lost <= nbytes; n_lost += 7) {
            write_file(path, bytes, nbytes - n_lost);
            refuse(path, CZ_ERR_FORMAT, "cut short");
        }
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(checking_storages_in_turn_reads_them_once),
        cmocka_unit_test(reads_come_in_any_order_and_after_parking),
        cmocka_unit_test(damage_shows_in_the_storages_that_are_read),
        cmocka_unit_test(a_damaged_pickle_fails_its_checksum),
        cmocka_unit_test(files_and_storages_may_pass_4_gib),
        cmocka_unit_test(a_tensor_must_lie_within_its_storage),
        cmocka_unit_test(other_kinds_of_tensor_are_refused_by_name),
        cmocka_unit_test(an_old_file_may_hold_views_of_storages),
        cmocka_unit_test(other_files_are_explained),
        cmocka_unit_test(a_file_cut_anywhere_is_cut_short),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
