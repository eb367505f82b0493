/* Prints the bandwidth of the optimizer's kernels on a GPU, beside that of a copy within it.
 *
 * Usage: bench_gpu_kernels NUMEL
 * It needs 20 bytes of the GPU's memory for each element. The exit status is 2 without a GPU. */
#include <math.h>
#include <stdio.h>

#include "core/device/gpu.h"
#include "core/dtype.h"
#include "core/memory.h"
#include "core/text.h"
#include "optim/gpu.h"

#define N_ROUNDS 5
#define N_CALLS 4 /* In a round, which hides the host's wait at its end. */
#define EXIT_NO_GPU 2
#define STATE_8BIT_NBYTES ((double)sizeof(cz_state_block) / CZ_BLOCK_NUMEL) /* An element's. */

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
    const cz_device *device;
    cz_optim_kernels kernels;
    cz_buffer buffers[N_ARRAYS];
    cz_segment segment;
} bench;

typedef struct measure {
    const char *name;
    double traffic_nbytes; /* Read and written, for each element. */
    cz_status (*run)(const bench *b, cz_error *err);
} measure;

static cz_status run_copy(const bench *b, cz_error *err)
{
    const cz_segment *s = &b->segment;
    return b->device->copy(b->device->context, s->exp_avg, s->master, s->numel * sizeof(float),
                           CZ_DEVICE_TO_DEVICE, b->device->stream, err);
}

static cz_status update(const bench *b, const cz_segment *segment, cz_error *err)
{
    const cz_adamw adamw = {CZ_FP16,      CZ_FP16,        .grad_factor = 1,
                            .beta1 = 0.9, .beta2 = 0.999, .eps = 1e-8};
    return b->kernels.adamw(b->kernels.context, &adamw, segment, 1, err);
}

static cz_status run_adamw(const bench *b, cz_error *err)
{
    return update(b, &b->segment, err);
}

static cz_status run_adamw_8bit(const bench *b, cz_error *err)
{
    cz_segment segment = b->segment;
    segment.master = segment.exp_avg = segment.exp_avg_sq = NULL;
    segment.blocks = b->buffers[BLOCKS].data;
    return update(b, &segment, err);
}

static cz_status run_norm(const bench *b, cz_error *err)
{
    double sum = 0;
    return b->kernels.sum_squares(b->kernels.context, CZ_FP16, &b->segment, 1, &sum, err);
}

static cz_status run_accumulate(const bench *b, cz_error *err)
{
    const cz_segment *s = &b->segment;
    return b->kernels.accumulate(b->kernels.context, s->exp_avg, CZ_FP32, s->grad, CZ_FP16,
                                 s->numel, true, err);
}

static cz_status make_blocks(bench *b, const float *moments, size_t numel, cz_error *err)
{
    const size_t n_blocks = cz_divide_up(numel, CZ_BLOCK_NUMEL);
    cz_buffer *buffer = &b->buffers[BLOCKS];
    cz_packed_state state = {.weight_dtype = CZ_FP16, .numel = numel};
    CZ_TRY(cz_buffer_alloc(b->device, n_blocks * sizeof *state.blocks, buffer, err));
    CZ_TRY(CZ_NEW(state.blocks, n_blocks, err));
    cz_pack_state(&state, CZ_ROLE_EXP_AVG, moments);
    cz_pack_state(&state, CZ_ROLE_EXP_AVG_SQ, moments);
    const cz_status status =
        cz_copy_now(b->device, buffer->data, state.blocks, buffer->nbytes, CZ_HOST_TO_DEVICE, err);
    free(state.blocks);
    return status;
}

/* Zeros would send divisions and roots down their slow paths. */
static cz_status make_arrays(bench *b, size_t numel, cz_error *err)
{
    float *values = NULL;
    cz_status status = CZ_OK;
    CZ_TRY(CZ_NEW(values, numel, err));
    for (size_t i = 0; i < numel; i++)
        values[i] = (float)(0.5 + cz_unit_interval(cz_mix(0, i)));
    for (size_t i = BLOCKS; i-- > 0;) {
        const cz_dtype dtype = i < MASTER ? CZ_FP16 : CZ_FP32;
        cz_buffer *buffer = &b->buffers[i];
        CZ_TRY_CLEANUP(cz_buffer_alloc(b->device, numel * cz_dtype_nbytes(dtype), buffer, err));
        CZ_TRY_CLEANUP(dtype == CZ_FP32 ? cz_copy_now(b->device, buffer->data, values,
                                                      buffer->nbytes, CZ_HOST_TO_DEVICE, err)
                                        : b->kernels.accumulate(b->kernels.context, buffer->data,
                                                                dtype, b->buffers[MASTER].data,
                                                                CZ_FP32, numel, false, err));
    }
    CZ_TRY_CLEANUP(make_blocks(b, values, numel, err));
    b->segment = (cz_segment){
        .numel = numel,
        .grad = b->buffers[GRAD].data,
        .master = b->buffers[MASTER].data,
        .exp_avg = b->buffers[EXP_AVG].data,
        .exp_avg_sq = b->buffers[EXP_AVG_SQ].data,
        .weight = b->buffers[WEIGHT].data,
        .learning_rate = 1e-4,
        .weight_decay = 0.01,
        .step = 1,
    };

cleanup:
    free(values);
    return status;
}

/* The best round's bytes a second. */
static cz_status find_bandwidth(const bench *b, const measure *m, double *out, cz_error *err)
{
    const double nbytes = N_CALLS * m->traffic_nbytes * (double)b->segment.numel;
    *out = 0;
    for (size_t round = 0; round < N_ROUNDS; round++) {
        const double start = cz_seconds();
        for (size_t call = 0; call < N_CALLS; call++)
            CZ_TRY(m->run(b, err));
        CZ_TRY(b->device->finish_stream(b->device->context, b->device->stream, err));
        *out = fmax(*out, nbytes / (cz_seconds() - start));
    }
    return CZ_OK;
}

static cz_status report(const cz_gpu *gpu, bench *b, size_t numel, cz_error *err)
{
    static const measure measures[] = {
        {"copy", 8, run_copy},
        {"AdamW, fp16 in and out", 28, run_adamw},
        {"the same, with 8-bit state", 6 + 2 * STATE_8BIT_NBYTES, run_adamw_8bit},
        {"norm of fp16, with its wait", 2, run_norm},
        {"fp32 += fp16", 10, run_accumulate},
    };
    CZ_TRY(gpu->module->optim->create(b->device, &b->kernels, err));
    CZ_TRY(make_arrays(b, numel, err));
    printf("%s, %s elements\n", cz_gpu_name(gpu), cz_count_text(numel).text);
    double bandwidths[CZ_LENGTH(measures)];
    for (size_t i = 0; i < CZ_LENGTH(measures); i++) {
        CZ_TRY(find_bandwidth(b, &measures[i], &bandwidths[i], err));
        printf("%-28s %8.1f GB/s %5.0f%% of the copy's %7.1f G elements/s\n", measures[i].name,
               bandwidths[i] / 1e9, 100 * bandwidths[i] / bandwidths[0],
               bandwidths[i] / measures[i].traffic_nbytes / 1e9);
    }
    return CZ_OK;
}

int main(int argc, char **argv)
{
    char *end = NULL;
    const size_t numel = strtoull(argc == 2 ? argv[1] : "", &end, 10);
    if (*end != '\0' || numel == 0 || numel > CZ_MAX_NUMEL) {
        fprintf(stderr, "usage: bench_gpu_kernels NUMEL, with NUMEL from 1 to 2^48\n");
        return EXIT_FAILURE;
    }
    cz_gpu *gpu = NULL;
    cz_error err;
    if (cz_gpu_open(NULL, CZ_ANY_GPU, &gpu, &err) != CZ_OK) {
        fprintf(stderr, "bench_gpu_kernels: %s\n", err.message);
        return EXIT_NO_GPU;
    }
    bench b = {.device = gpu->device};
    const cz_status status = report(gpu, &b, numel, &err);
    if (status != CZ_OK)
        fprintf(stderr, "bench_gpu_kernels: %s\n", err.message);
    for (size_t i = 0; i < N_ARRAYS; i++)
        cz_buffer_free(&b.buffers[i]);
    gpu->module->optim->destroy(&b.kernels);
    cz_gpu_close(gpu);
    return status == CZ_OK ? EXIT_SUCCESS : EXIT_FAILURE;
}
