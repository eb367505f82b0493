/* Times AdamW steps, bf16 gradients in and bf16 weights out, for adamw.py.
 *
 * Usage: bench_adamw NUMEL
 * It prints its kernel, its threads and the number of ways to move memory. Then it answers each
 * line of its input with the seconds that this took:
 *   fused       the fused pass
 *   clipped     the norm of the gradients, then the fused pass
 *   traffic N   the same memory traffic with no arithmetic, in way N, counted from 0 */
#include <math.h>
#include <stdio.h>
#include <string.h>

#include "core/device/device.h"
#include "core/dtype.h"
#include "core/half.h"
#include "core/memory.h"
#include "core/numbers.h"
#include "core/text.h"
#include "tools/bench/programs/traffic.h"

enum {
    GRAD,
    WEIGHT,
    MASTER,
    EXP_AVG,
    EXP_AVG_SQ,
    N_ARRAYS
};

typedef struct bench {
    cz_optim_kernels kernels;
    cz_buffer buffers[N_ARRAYS];
    cz_segment segment;
} bench;

static float random_float(uint64_t stream, size_t index)
{
    return (float)(cz_unit_interval(cz_mix(stream, index)) - 0.5);
}

static cz_status make_arrays(bench *b, size_t numel, cz_error *err)
{
    for (size_t i = 0; i < N_ARRAYS; i++) {
        const size_t nbytes = numel * cz_dtype_nbytes(i < MASTER ? CZ_BF16 : CZ_FP32);
        CZ_TRY(cz_buffer_alloc(cz_cpu_device(), nbytes, &b->buffers[i], err));
    }
    uint16_t *grad = b->buffers[GRAD].data;
    b->segment = (cz_segment){
        .numel = numel,
        .grad = grad,
        .master = b->buffers[MASTER].data,
        .exp_avg = b->buffers[EXP_AVG].data,
        .exp_avg_sq = b->buffers[EXP_AVG_SQ].data,
        .weight = b->buffers[WEIGHT].data,
        .learning_rate = 1e-4,
        .weight_decay = 0.01,
    };
#pragma omp parallel for
    for (size_t i = 0; i < numel; i++) {
        grad[i] = cz_float_to_bf16(random_float(GRAD, i));
        b->segment.master[i] = random_float(MASTER, i);
        b->segment.exp_avg[i] = b->segment.exp_avg_sq[i] = 0;
    }
    return CZ_OK;
}

static cz_status step(bench *b, bool clip, cz_error *err)
{
    const cz_optim_kernels *kernels = &b->kernels;
    double sum = 0;
    if (clip)
        CZ_TRY(kernels->sum_squares(kernels->context, CZ_BF16, &b->segment, 1, &sum, err));
    const cz_adamw adamw = {
        .grad_dtype = CZ_BF16,
        .weight_dtype = CZ_BF16,
        .grad_factor = 1 / fmax(1, sqrt(sum) + 1e-6),
        .beta1 = 0.9,
        .beta2 = 0.999,
        .eps = 1e-8,
        .bias_correction = true,
    };
    b->segment.step++;
    return kernels->adamw(kernels->context, &adamw, &b->segment, 1, err);
}

static cz_status run_request(bench *b, const char *request, cz_error *err)
{
    if (strcmp(request, "fused") == 0)
        return step(b, false, err);
    if (strcmp(request, "clipped") == 0)
        return step(b, true, err);
    if (!cz_starts_with(request, "traffic "))
        return cz_fail(err, CZ_ERR_ARGUMENT,
                       "unknown request \"%s\"; ask for fused, clipped or traffic N", request);
    move_memory(&b->segment, (unsigned)strtoul(strchr(request, ' '), NULL, 10));
    return CZ_OK;
}

static cz_status serve(bench *b, const char *numel_text, cz_error *err)
{
    char *end = NULL;
    const size_t numel = strtoull(numel_text, &end, 10);
    if (*end != '\0' || numel == 0 || numel > CZ_MAX_NUMEL || numel % TRAFFIC_LINE_NUMEL != 0)
        return cz_fail(err, CZ_ERR_ARGUMENT,
                       "the number of parameters is \"%s\"; give a multiple of %d, up to 2^48",
                       numel_text, TRAFFIC_LINE_NUMEL);
    cz_isa isa;
    CZ_TRY(cz_isa_select(&isa, err));
    b->kernels = cz_optim_cpu_kernels(isa);
    CZ_TRY(make_arrays(b, numel, err));

    setvbuf(stdout, NULL, _IOLBF, 0);
    printf("%s %zu %d\n", b->kernels.name, cz_thread_count(), TRAFFIC_ALL_OPTIONS + 1);
    for (char request[64]; fgets(request, sizeof request, stdin);) {
        request[strcspn(request, "\n")] = '\0';
        const double start = cz_seconds();
        CZ_TRY(run_request(b, request, err));
        printf("%.9f\n", cz_seconds() - start);
    }
    return CZ_OK;
}

int main(int argc, char **argv)
{
    bench b = {0};
    cz_error err;
    const cz_status status = serve(&b, argc == 2 ? argv[1] : "", &err);
    if (status != CZ_OK)
        fprintf(stderr, "bench_adamw: %s\n", err.message);
    for (size_t i = 0; i < N_ARRAYS; i++)
        cz_buffer_free(&b.buffers[i]);
    return status == CZ_OK ? EXIT_SUCCESS : EXIT_FAILURE;
}
