/* Times the CPU's matmuls, for limits.py and for tuning.
 *
 * Usage: bench_matmuls fp32|bf16
 * It prints its kernels. Then it answers each line "M N K SIDES" with the seconds of that product.
 * SIDES is two letters, for the left and the right: t if that one is stored transposed, else n. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "core/numbers.h"
#include "train/ops/cpu.h"
#include "train/ops/cpu/gemm.h"

#define MAX_NUMEL ((size_t)1 << 26) /* Of each matrix. */

enum {
    LEFT,
    RIGHT,
    RESULT,
    N_MATRICES
};

static cz_status make_matrix(cz_dtype dtype, cz_buffer *out, cz_error *err)
{
    CZ_TRY(cz_buffer_alloc(cz_cpu_device(), MAX_NUMEL * cz_dtype_nbytes(dtype), out, err));
#pragma omp parallel for
    for (size_t i = 0; i < MAX_NUMEL; i++) {
        const float value = (float)(cz_unit_interval(cz_mix(0, i)) - 0.5);
        cz_convert(cz_element(out->data, dtype, i), dtype, &value, CZ_FP32, 1);
    }
    return CZ_OK;
}

static cz_status multiply(const cz_ops *ops, const cz_buffer *matrices, char *request,
                          cz_error *err)
{
    const cz_dtype dtype = ops->weight_dtype;
    const size_t m = strtoul(request, &request, 10);
    const size_t n = strtoul(request, &request, 10);
    const size_t k = strtoul(request, &request, 10);
    const char *sides = request + strspn(request, " ");
    const size_t longest = cz_max(m, cz_max(n, k));
    if (strspn(sides, "nt") != 2 || longest > MAX_NUMEL || cz_min(m, cz_min(n, k)) == 0 ||
        cz_max(m * n, cz_max(m * k, k * n)) > MAX_NUMEL)
        return cz_fail(err, CZ_ERR_ARGUMENT, "give M N K SIDES, with up to 2^26 elements a matrix");
    const cz_operand a = {matrices[LEFT].data, dtype, sides[0] == 't' ? m : k, sides[0] == 't'};
    const cz_operand b = {matrices[RIGHT].data, dtype, sides[1] == 't' ? k : n, sides[1] == 't'};
    return cz_cpu_gemm_into(ops->context, &(cz_cpu_gemm_args){m, n, k, a, b}, matrices[RESULT].data,
                            dtype, n, false, err);
}

static cz_status serve(cz_dtype dtype, cz_ops *ops, cz_buffer *matrices, cz_error *err)
{
    CZ_TRY(cz_cpu_ops_create(dtype, ops, err));
    CZ_TRY(ops->reserve(ops->context, &(cz_op_sizes){0}, err));
    for (size_t i = 0; i < N_MATRICES; i++)
        CZ_TRY(make_matrix(dtype, &matrices[i], err));
    setvbuf(stdout, NULL, _IOLBF, 0);
    printf("%s\n", ops->name);
    for (char request[96]; fgets(request, sizeof request, stdin);) {
        const double start = cz_seconds();
        CZ_TRY(multiply(ops, matrices, request, err));
        printf("%.9f\n", cz_seconds() - start);
    }
    return CZ_OK;
}

int main(int argc, char **argv)
{
    cz_ops ops = {0};
    cz_buffer matrices[N_MATRICES] = {0};
    cz_error err;
    const bool is_bf16 = argc == 2 && strcmp(argv[1], "bf16") == 0;
    const cz_status status = serve(is_bf16 ? CZ_BF16 : CZ_FP32, &ops, matrices, &err);
    if (status != CZ_OK)
        fprintf(stderr, "bench_matmuls: %s\n", err.message);
    for (size_t i = 0; i < N_MATRICES; i++)
        cz_buffer_free(&matrices[i]);
    cz_ops_destroy(&ops);
    return status == CZ_OK ? EXIT_SUCCESS : EXIT_FAILURE;
}
