/* Times AdamW steps, 16-bit gradients in and 16-bit weights out, for adamw.py.
 *
 * Usage: bench_adamw NUMEL [bf16 | fp16]
 * It prints its kernel, its threads and the number of ways to move memory. Then it answers each
 * line of its input with the seconds that this took:
 *   fused       the fused pass on fp32 state
 *   8-bit       the fused pass on 8-bit state
 *   clipped     the norm of the gradients, then the fused pass
 *   traffic N   the memory traffic of "fused" with no arithmetic, in way N, counted from 0 */
#include <math.h>
#include <stdio.h>
#include <string.h>

#include "core/device/device.h"
#include "core/dtype.h"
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
    BLOCKS,
    N_ARRAYS
};

typedef struct bench {
    cz_optim_kernels kernels;
    cz_dtype dtype;
    cz_buffer buffers[N_ARRAYS];
    cz_segment segment;
    cz_segment segment_8bit; /* With the same gradients and weights. */
} bench;

static float random_float(uint64_t stream, size_t index)
{
    return (float)(cz_unit_interval(cz_mix(stream, index)) - 0.5);
}

static cz_status make_arrays(bench *b, size_t numel, cz_error *err)
{
    for (size_t i = 0; i < BLOCKS; i++) {
        const size_t nbytes = numel * cz_dtype_nbytes(i < MASTER ? b->dtype : CZ_FP32);
        CZ_TRY(cz_buffer_alloc(cz_cpu_device(), nbytes, &b->buffers[i], err));
    }
    const size_t blocks_nbytes = cz_divide_up(numel, CZ_BLOCK_NUMEL) * sizeof(cz_state_block);
    CZ_TRY(cz_buffer_alloc(cz_cpu_device(), blocks_nbytes, &b->buffers[BLOCKS], err));
    memset(b->buffers[BLOCKS].data, 0, blocks_nbytes);
    b->segment = (cz_segment){
        .numel = numel,
        .grad = b->buffers[GRAD].data,
        .master = b->buffers[MASTER].data,
        .exp_avg = b->buffers[EXP_AVG].data,
        .exp_avg_sq = b->buffers[EXP_AVG_SQ].data,
        .weight = b->buffers[WEIGHT].data,
        .learning_rate = 1e-4,
        .weight_decay = 0.01,
    };
#pragma omp parallel for
    for (size_t i = 0; i < numel; i++) {
        b->segment.exp_avg[i] = random_float(GRAD, i); /* The gradient starts out equal to it. */
        b->segment.master[i] = random_float(MASTER, i);
        b->segment.exp_avg_sq[i] = 0;
    }
    cz_convert(b->buffers[GRAD].data, b->dtype, b->segment.exp_avg, CZ_FP32, numel);
    cz_convert(b->segment.weight, b->dtype, b->segment.master, CZ_FP32, numel);
    b->segment_8bit = b->segment;
    b->segment_8bit.master = b->segment_8bit.exp_avg = b->segment_8bit.exp_avg_sq = NULL;
    b->segment_8bit.blocks = b->buffers[BLOCKS].data;
    return CZ_OK;
}

static cz_status step(const bench *b, cz_segment *segment, bool clip, cz_error *err)
{
    const cz_optim_kernels *kernels = &b->kernels;
    double sum = 0;
    if (clip)
        CZ_TRY(kernels->sum_squares(kernels->context, b->dtype, segment, 1, &sum, err));
    const cz_adamw adamw = {
        .grad_dtype = b->dtype,
        .weight_dtype = b->dtype,
        .grad_factor = 1 / fmax(1, sqrt(sum) + 1e-6),
        .beta1 = 0.9,
        .beta2 = 0.999,
        .eps = 1e-8,
        .bias_correction = true,
    };
    segment->step++;
    return kernels->adamw(kernels->context, &adamw, segment, 1, err);
}

static cz_status run_request(bench *b, const char *request, cz_error *err)
{
    if (strcmp(request, "fused") == 0)
        return step(b, &b->segment, false, err);
    if (strcmp(request, "8-bit") == 0)
        return step(b, &b->segment_8bit, false, err);
    if (strcmp(request, "clipped") == 0)
        return step(b, &b->segment, true, err);
    if (!cz_starts_with(request, "traffic "))
        return cz_fail(err, CZ_ERR_ARGUMENT,
                       "unknown request \"%s\"; ask for fused, 8-bit, clipped or traffic N",
                       request);
    move_memory(&b->segment, (unsigned)strtoul(strchr(request, ' '), NULL, 10));
    return CZ_OK;
}

static cz_status serve(bench *b, const char *numel_text, const char *type, cz_error *err)
{
    char *end = NULL;
    const size_t numel = strtoull(numel_text, &end, 10);
    if (*end != '\0' || numel == 0 || numel > CZ_MAX_NUMEL || numel % TRAFFIC_LINE_NUMEL != 0)
        return cz_fail(err, CZ_ERR_ARGUMENT,
                       "the number of parameters is \"%s\"; give a multiple of %d, up to 2^48",
                       numel_text, TRAFFIC_LINE_NUMEL);
    if (strcmp(type, "bf16") != 0 && strcmp(type, "fp16") != 0)
        return cz_fail(err, CZ_ERR_ARGUMENT, "the type is \"%s\"; give bf16 or fp16", type);
    b->dtype = strcmp(type, "bf16") == 0 ? CZ_BF16 : CZ_FP16;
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
    const char *type = argc == 3 ? argv[2] : "bf16";
    const cz_status status = serve(&b, argc == 2 || argc == 3 ? argv[1] : "", type, &err);
    if (status != CZ_OK)
        fprintf(stderr, "bench_adamw: %s\n", err.message);
    for (size_t i = 0; i < N_ARRAYS; i++)
        cz_buffer_free(&b.buffers[i]);
    return status == CZ_OK ? EXIT_SUCCESS : EXIT_FAILURE;
}
