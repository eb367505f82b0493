/* Finding NVIDIA's libraries at run time. What is loaded stays so, and each case is a process. */
#include <dlfcn.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include "core/comm/nccl/api.h"
#include "core/device/gpu.h"
#include "tests/support/support.h"
#include "train/ops/cuda/linear/cublas_table.h"

#define FAKE_NCCL FAKES "/libnccl.so.2"

static cz_status in_child(cz_status (*load)(cz_error *), cz_error *err)
{
    cz_error *shared =
        mmap(NULL, sizeof *shared, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    assert_true(shared != MAP_FAILED);
    const pid_t child = fork();
    if (child == 0)
        _exit((int)load(shared));
    int status = 0;
    assert_int_equal(waitpid(child, &status, 0), child);
    assert_true(WIFEXITED(status));
    *err = *shared;
    munmap(shared, sizeof *shared);
    return (cz_status)WEXITSTATUS(status);
}

/* Makes an empty file the first library of that name. */
static void offer_broken(const char *name)
{
    const char *folder = scratch_folder();
    write_file(scratch_format("%s/%s", folder, name), "", 0);
    setenv("CZ_CUDA_LIBRARY_PATH", folder, 1);
}

static void test_an_old_nccl_is_refused_by_name(void **state)
{
    (void)state;
    setenv("CZ_CUDA_LIBRARY_PATH", scratch_format(":%s:" FAKES, scratch_folder()), 1);
    setenv("FAKE_NCCL_VERSION", "21701", 1);
    assert_fails(in_child(cz_nccl_load, &err), CZ_ERR_UNSUPPORTED, FAKE_NCCL " is NCCL 2.17.1",
                 "needs 2.18 or newer", "pip install -U nvidia-nccl-cu1");
    setenv("FAKE_NCCL_VERSION", "2708", 1);
    assert_fails(in_child(cz_nccl_load, &err), CZ_ERR_UNSUPPORTED, "is NCCL 2.7.8");
    setenv("FAKE_NCCL_VERSION", "21800", 1);
    assert_ok(in_child(cz_nccl_load, &err));
}

static cz_status load_nccl_after_pytorch(cz_error *err)
{
    dlopen(FAKE_NCCL, RTLD_NOW | RTLD_LOCAL);
    return cz_nccl_load(err);
}

static void test_the_nccl_that_is_loaded_comes_first(void **state)
{
    (void)state;
    offer_broken("libnccl.so.2");
    setenv("FAKE_NCCL_VERSION", "21701", 1);
    assert_fails(in_child(load_nccl_after_pytorch, &err), CZ_ERR_UNSUPPORTED, FAKE_NCCL " is");
}

static void test_what_does_not_load_is_named_with_its_package(void **state)
{
    (void)state;
    offer_broken("libnccl.so.2");
    assert_fails(in_child(cz_nccl_load, &err), CZ_ERR_UNSUPPORTED, "libnccl.so.2", "pip install",
                 "apt install libnccl2");
    const char *cublas = scratch_format("libcublas.so.%d", CUBLAS_VER_MAJOR);
    offer_broken(cublas);
    assert_fails(in_child(cz_cublas_load, &err), CZ_ERR_UNSUPPORTED, cublas,
                 "pip install -U 'nvidia-cublas", "apt install libcublas-1");
}

static void test_the_real_libraries_have_every_function(void **state)
{
    (void)state;
    setenv("CZ_CUDA_LIBRARY_PATH", TOOLKIT, 1);
    assert_ok(in_child(cz_cublas_load, &err));
    assert_ok(in_child(cz_nccl_load, &err));
}

static cz_status open_gpu_with_old_driver(cz_error *err)
{
    cz_gpu *gpu = NULL;
    dlopen(FAKES "/libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
    return cz_gpu_open(NULL, CZ_ANY_GPU, &gpu, err);
}

/* Only CZ_ERR_NOT_FOUND lets the trainer take the CPU. */
static void test_a_gpu_out_of_reach_is_not_taken_for_none(void **state)
{
    (void)state;
    unsetenv("CZ_CUDA_MODULE");
    setenv("FAKE_GPUS", "1", 1);
    assert_fails(in_child(open_gpu_with_old_driver, &err), CZ_ERR_UNSUPPORTED,
                 "there is a GPU, but", "--device cpu");
    setenv("FAKE_GPUS", "0", 1);
    assert_fails(in_child(open_gpu_with_old_driver, &err), CZ_ERR_NOT_FOUND, "");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_an_old_nccl_is_refused_by_name),
        cmocka_unit_test(test_the_nccl_that_is_loaded_comes_first),
        cmocka_unit_test(test_what_does_not_load_is_named_with_its_package),
        cmocka_unit_test(test_the_real_libraries_have_every_function),
        cmocka_unit_test(test_a_gpu_out_of_reach_is_not_taken_for_none),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
