/* GPUs that are missing, full or failing, as only the simulator can provide them. */
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include "optim/gpu.h"
#include "tests/gpu/cuda/fixture.h"
#include "tests/support/ranks.h"

#define NUMEL ((size_t)100000)
#define N_COPIES 100 /* The simulator lets only some copies of pageable memory block. */

static int reset_knobs(void **state)
{
    static const char *const knobs[] = {
        "CUDA_VISIBLE_DEVICES",  "CZ_SIM_CAPABILITY", "CZ_SIM_FAIL",
        "CZ_SIM_FAIL_NCCL",      "CZ_SIM_GPUS",       "CZ_SIM_MEMORY",
        "CZ_SIM_REFUSE_PINNING", "NCCL_HOSTID",       "CZ_SIM_HOST_REGISTER",
    };
    (void)state;
    for (size_t i = 0; i < CZ_LENGTH(knobs); i++)
        unsetenv(knobs[i]);
    return setenv("CZ_CUDA_MODULE", SIMULATOR, 1);
}

static cz_status open_and_close(cz_comm *comm, void *context, cz_error *err)
{
    (void)context;
    cz_gpu *gpu = NULL;
    const cz_status status = cz_gpu_open(comm, CZ_ANY_GPU, &gpu, err);
    EXPECT((status == CZ_OK) == (gpu != NULL));
    cz_gpu_close(gpu);
    return status;
}

static void test_no_module(void **state)
{
    (void)state;
    const char *paths[] = {scratch_format("%s/absent.so", scratch_folder()),
                           scratch_file("text.so", "not a library"), "libm.so.6"};
    for (size_t i = 0; i < CZ_LENGTH(paths); i++) {
        setenv("CZ_CUDA_MODULE", paths[i], 1);
        assert_fails(open_and_close(NULL, NULL, &err), CZ_ERR_CONFIG, paths[i], "CZ_CUDA_MODULE");
    }
}

static void test_no_gpu(void **state)
{
    (void)state;
    setenv("CZ_SIM_GPUS", "0", 1);
    assert_fails(open_and_close(NULL, NULL, &err), CZ_ERR_NOT_FOUND, "no GPU", "nvidia-smi");
    setenv("CUDA_VISIBLE_DEVICES", "9", 1);
    assert_fails(open_and_close(NULL, NULL, &err), CZ_ERR_NOT_FOUND, "CUDA_VISIBLE_DEVICES=\"9\"");
}

static void test_too_few_gpus(void **state)
{
    (void)state;
    setenv("CZ_SIM_GPUS", "2", 1);
    assert_fails(run_ranks((test_ranks){.count = 3}, open_and_close, NULL, &err), CZ_ERR_CONFIG,
                 "ranks 0 and 2 would share one GPU");
}

/* Ranks whose NCCL_HOSTID differ must be processes: tests/e2e/test_reference.c has those. */
static void test_ranks_with_one_nccl_hostid_are_on_one_host(void **state)
{
    (void)state;
    setenv("NCCL_HOSTID", "north", 1);
    setenv("CZ_SIM_GPUS", "2", 1);
    assert_ok(run_ranks((test_ranks){.count = 2}, open_and_close, NULL, &err));
    assert_fails(run_ranks((test_ranks){.count = 3}, open_and_close, NULL, &err), CZ_ERR_CONFIG,
                 "ranks 0 and 2 would share one GPU");
}

static void test_an_old_gpu(void **state)
{
    (void)state;
    setenv("CZ_SIM_CAPABILITY", "70", 1);
    assert_fails(open_and_close(NULL, NULL, &err), CZ_ERR_NOT_FOUND, "7.0", "Turing");
    setenv("CZ_SIM_CAPABILITY", "75", 1);
    assert_ok(open_and_close(NULL, NULL, &err));
}

static void test_the_kernels_take_exactly_their_scratch(void **state)
{
    setenv("CZ_SIM_MEMORY", scratch_format("%zu", CZ_GPU_KERNELS_NBYTES), 1);
    open_gpu(state);
    const cz_gpu *gpu = *state;
    const cz_gpu_optim *optim = gpu->module->optim;
    cz_optim_kernels first, second;
    assert_ok(optim->create(gpu->device, &first, &err));
    assert_fails(optim->create(gpu->device, &second, &err), CZ_ERR_MEMORY, "1.0 MiB are needed",
                 "0 B are free");
    optim->destroy(&second);
    optim->destroy(&first);
    assert_ok(optim->create(gpu->device, &second, &err));
    optim->destroy(&second);
    close_gpu(state);
}

static void test_refused_pinning_harms_nothing(void **state)
{
    setenv("CZ_SIM_REFUSE_PINNING", "1", 1);
    open_gpu(state);
    const cz_device *device = ((const cz_gpu *)*state)->device;
    cz_buffer buffer;
    assert_fails(cz_buffer_alloc(device->pinned, CZ_MIB, &buffer, &err), CZ_ERR_MEMORY,
                 "cannot pin 1.0 MiB");
    assert_fails(cz_buffer_alloc(device->pinned, 5 * CZ_MIB, &buffer, &err), CZ_ERR_MEMORY,
                 "cannot pin 5.0 MiB");
    assert_null(buffer.data);
    assert_ok(device->finish_stream(device->context, device->stream, &err));
    close_gpu(state);
}

static bool child_inherits(void *pages)
{
    const pid_t child = fork();
    if (child == 0)
        _exit(msync(pages, 1, MS_ASYNC) == 0);
    int wait_status = -1;
    assert_int_equal(waitpid(child, &wait_status, 0), child);
    return wait_status != 0;
}

/* The simulator's cudaHostAlloc() gives memory that a child does inherit. */
static void test_large_blocks_are_registered_where_the_gpu_can(void **state)
{
    for (int can_register = 0; can_register <= 1; can_register++) {
        setenv("CZ_SIM_HOST_REGISTER", can_register ? "1" : "0", 1);
        open_gpu(state);
        const cz_device *device = ((const cz_gpu *)*state)->device;
        cz_buffer buffer;
        assert_ok(cz_buffer_alloc(device->pinned, 5 * CZ_MIB, &buffer, &err));
        assert_int_equal(child_inherits(buffer.data), !can_register);
        cz_buffer_free(&buffer);
        close_gpu(state);
    }
}

static void test_a_failed_kernel_loses_the_device(void **state)
{
    setenv("CZ_SIM_FAIL", "0:1", 1);
    open_gpu(state);
    const cz_gpu *gpu = *state;
    const cz_device *device = gpu->device;
    cz_optim_kernels kernels;
    cz_buffer grad, other;
    assert_ok(gpu->module->optim->create(device, &kernels, &err));
    assert_ok(cz_buffer_alloc(device, NUMEL * sizeof(float), &grad, &err));
    double sum = 0;
    const cz_segment segment = {.numel = NUMEL, .grad = grad.data};
    assert_fails(kernels.sum_squares(kernels.context, CZ_FP32, &segment, 1, &sum, &err),
                 CZ_ERR_DEVICE, "GPU 0 failed", "illegal memory access");
    assert_fails(device->finish_stream(device->context, device->stream, &err), CZ_ERR_DEVICE,
                 "illegal memory access");
    assert_fails(cz_buffer_alloc(device, 1, &other, &err), CZ_ERR_DEVICE, "illegal memory access");
    cz_buffer_free(&grad);
    gpu->module->optim->destroy(&kernels);
    close_gpu(state);
}

/* The host's ways to wait for a collective. */
typedef enum waiting {
    FOR_STREAM,
    IN_DOWNLOAD,
    IN_UPLOAD,
    IN_FREE,
    N_WAITINGS
} waiting;

typedef struct doomed_run {
    waiting how;
    float *host[2];
    cz_error errors[2];
} doomed_run;

static cz_status reduce_and_wait(const cz_gpu *gpu, cz_buffer *flat, waiting how, float *host,
                                 cz_error *err)
{
    const cz_device *device = gpu->device;
    const cz_collectives *collectives = &gpu->collectives;
    const cz_reduction reduction = {
        .shard = flat->data, .shard_numel = NUMEL, .scratch = (float *)flat->data + NUMEL};
    CZ_TRY(collectives->reduce_scatter(collectives->context, &reduction, device->stream, err));
    for (size_t i = 0; i < N_COPIES && how == IN_DOWNLOAD; i++)
        CZ_TRY(device->copy(device->context, host, flat->data, flat->nbytes, CZ_DEVICE_TO_HOST,
                            device->stream, err));
    for (size_t i = 0; i < N_COPIES && how == IN_UPLOAD; i++)
        CZ_TRY(device->copy(device->context, flat->data, host, flat->nbytes, CZ_HOST_TO_DEVICE,
                            device->stream, err));
    if (how == IN_FREE)
        cz_buffer_free(flat);
    return device->finish_stream(device->context, device->stream, err);
}

/* No rank closes before all have failed, so it is the abort that releases the healthy one. */
static cz_status run_doomed(cz_comm *comm, void *context, cz_error *err)
{
    doomed_run *run = context;
    const size_t rank = cz_comm_rank(comm);
    cz_gpu *gpu = NULL;
    cz_buffer flat = {0};
    CZ_TRY(cz_gpu_open(comm, CZ_ANY_GPU, &gpu, err));
    cz_status status = cz_buffer_alloc(gpu->device, 3 * NUMEL * sizeof(float), &flat, err);
    const cz_device *aside = NULL;
    if (status == CZ_OK)
        status = gpu->device->open_aside(gpu->device->context, &aside, err);
    if (status == CZ_OK) {
        reduce_and_wait(gpu, &flat, run->how, run->host[rank], &run->errors[rank]);
        if (aside->finish_stream(aside->context, aside->stream, NULL) != CZ_ERR_DEVICE)
            status = cz_fail(err, CZ_ERR_NUMERIC, "a table that was opened aside is not lost too");
        gpu->device->close_aside(aside);
    }
    status = cz_comm_agree(comm, status, err);
    cz_buffer_free(&flat);
    cz_gpu_close(gpu);
    return status;
}

static void test_a_network_error_ends_every_wait(void **state)
{
    (void)state;
    setenv("CZ_SIM_FAIL_NCCL", "1:1", 1);
    for (waiting how = 0; how < N_WAITINGS; how++) {
        doomed_run run = {.how = how};
        for (size_t rank = 0; rank < 2; rank++)
            run.host[rank] = scratch_alloc(3 * NUMEL, sizeof(float));
        assert_ok(run_ranks((test_ranks){.count = 2}, run_doomed, &run, &err));
        assert_int_equal(run.errors[0].status, CZ_ERR_DEVICE);
        assert_int_equal(run.errors[1].status, CZ_ERR_DEVICE);
        assert_contains(run.errors[0].message, "GPU 0 failed in a collective: NCCL: remote");
        assert_contains(run.errors[1].message, "GPU 1 failed in a collective: NCCL: unhandled");
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_setup(test_no_module, reset_knobs),
        cmocka_unit_test_setup(test_no_gpu, reset_knobs),
        cmocka_unit_test_setup(test_too_few_gpus, reset_knobs),
        cmocka_unit_test_setup(test_ranks_with_one_nccl_hostid_are_on_one_host, reset_knobs),
        cmocka_unit_test_setup(test_an_old_gpu, reset_knobs),
        cmocka_unit_test_setup(test_the_kernels_take_exactly_their_scratch, reset_knobs),
        cmocka_unit_test_setup(test_refused_pinning_harms_nothing, reset_knobs),
        cmocka_unit_test_setup(test_large_blocks_are_registered_where_the_gpu_can, reset_knobs),
        cmocka_unit_test_setup(test_a_failed_kernel_loses_the_device, reset_knobs),
        cmocka_unit_test_setup(test_a_network_error_ends_every_wait, reset_knobs),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
