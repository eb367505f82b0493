#include <string.h>

#include "core/dtype.h"
#include "tests/ckpt/formats/torch/build.h"

#define STORAGE_NBYTES (2 * CZ_MIB)
#define N_TENSORS 300

static char *random_bytes(size_t nbytes)
{
    uint64_t *words = scratch_alloc(cz_divide_up(nbytes, 8), 8);
    for (size_t i = 0; i < cz_divide_up(nbytes, 8); i++)
        words[i] = cz_mix(1, i);
    return (char *)words;
}

static size_t offset_of(const cz_torch_tensor *tensor, size_t index)
{
    size_t offset = tensor->offset;
    for (size_t d = tensor->shape.n_dims; d-- > 0; index /= tensor->shape.dims[d])
        offset += index % tensor->shape.dims[d] * tensor->strides[d];
    return offset;
}

static void check_read(cz_torch_file *file, const cz_torch_tensor *tensor, const char *storage,
                       size_t begin, size_t numel)
{
    const size_t width = cz_dtype_nbytes(tensor->dtype);
    char *actual = test_malloc(numel * width);
    assert_ok(cz_torch_read(file, tensor, begin, numel, actual, &err));
    for (size_t i = 0; i < numel; i++) {
        if (memcmp(actual + i * width, storage + offset_of(tensor, begin + i) * width, width) != 0)
            test_fail("element %zu of %s differs", begin + i, cz_shape_text(&tensor->shape).text);
    }
    test_free(actual);
}

/* Strides are zero, small, large, or those of a dense tensor. */
static cz_torch_tensor random_tensor(test_rng *rng)
{
    static const cz_dtype dtypes[] = {CZ_FP32, CZ_FP16, CZ_UINT8};
    for (;;) {
        cz_torch_tensor tensor = {.dtype = dtypes[rng_below(rng, 3)],
                                  .shape.n_dims = rng_below(rng, 5),
                                  .offset = rng_below(rng, 100)};
        size_t numel = 1;
        for (size_t d = tensor.shape.n_dims; d-- > 0; numel *= tensor.shape.dims[d]) {
            const size_t strides[] = {
                0, 1, numel, numel, rng_below(rng, 50), rng_below(rng, 40000)};
            tensor.shape.dims[d] = 1 + rng_below(rng, rng_chance(rng, 0.3) ? 200 : 6);
            tensor.strides[d] = strides[rng_below(rng, CZ_LENGTH(strides))];
        }
        if (numel < 20000 &&
            offset_of(&tensor, numel - 1) < STORAGE_NBYTES / cz_dtype_nbytes(tensor.dtype))
            return tensor;
    }
}

static void any_view_reads_row_by_row(void **state)
{
    (void)state;
    test_rng rng = {4, 0};
    const char *storage = random_bytes(STORAGE_NBYTES);
    cz_torch_tensor *written = scratch_alloc(N_TENSORS, sizeof *written);
    cz_string pickle = {0};
    put(&pickle, "(");
    for (size_t i = 0; i < N_TENSORS; i++) {
        written[i] = random_tensor(&rng);
        put_tensor(&pickle, &written[i], STORAGE_NBYTES / cz_dtype_nbytes(written[i].dtype));
    }
    put(&pickle, "l.");
    cz_torch_file *file =
        open_file(write_zip(&pickle, &(zip_entry){"data/0", storage, STORAGE_NBYTES, false}, 1));

    cz_torch_begin_checks(file);
    for (size_t i = 0; i < N_TENSORS; i++) {
        const cz_torch_tensor tensor = tensor_at(file, i);
        written[i].storage = tensor.storage;
        assert_true(cz_torch_is_same(&tensor, &written[i]));
        const size_t numel = cz_shape_numel(&tensor.shape);
        const size_t first = rng_below(&rng, numel);
        check_read(file, &tensor, storage, first, 1 + rng_below(&rng, numel - first));
        for (size_t begin = 0, count = 0; begin < numel; begin += count) {
            count = 1 + rng_below(&rng, numel - begin);
            check_read(file, &tensor, storage, begin, count);
        }
    }
    assert_ok(cz_torch_finish_checks(file, &err));
    cz_torch_close(file);
}

static void a_large_transposed_matrix_takes_few_reads(void **state)
{
    (void)state;
    const size_t n_rows = 3000;
    const size_t n_columns = 1000;
    const size_t numel = n_rows * n_columns;
    const char *storage = random_bytes(numel * sizeof(float));
    cz_string pickle = {0};
    put_tensor(&pickle,
               &(cz_torch_tensor){.shape = {2, {n_rows, n_columns}}, .strides = {1, n_rows}},
               numel);
    put(&pickle, "\x85.");
    const char *path =
        write_zip(&pickle, &(zip_entry){"data/0", storage, numel * sizeof(float), false}, 1);

    counting_fs counter;
    cz_torch_file *file = NULL;
    counting_fs_init(&counter);
    assert_ok(cz_torch_open(&counter.fs, path, &file, &err));
    const cz_torch_tensor tensor = tensor_at(file, 0);
    for (size_t begin = 0; begin < numel; begin += 65536)
        check_read(file, &tensor, storage, begin, cz_min(65536, numel - begin));
    assert_in_range(counter.n_reads, 1, 3 * n_columns);
    assert_in_range(counter.read_nbytes, 1, 2 * numel * sizeof(float));
    cz_torch_close(file);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(any_view_reads_row_by_row),
        cmocka_unit_test(a_large_transposed_matrix_takes_few_reads),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
