#include "tests/gpu/cuda_engine/rig.h"

#include "core/memory.h"
#include "tests/support/support.h"
#include "tests/support/tables.h"
#include "tests/zero/engine/lazy_disk.h"

#define NAP_NANOSECONDS 300000

size_t count_usable_gpus(void)
{
    cz_gpu *gpu = NULL;
    size_t count = 0;
    assert_ok(cz_gpu_open(NULL, CZ_ANY_GPU, &gpu, &err));
    assert_ok(gpu->module->count(&count, &err));
    count = gpu->module->connect ? count : 1;
    cz_gpu_close(gpu);
    return count;
}

cz_settings rig_settings(cz_offload_device optimizer, cz_offload_device param)
{
    return (cz_settings){
        .stage = 3,
        .offload_optimizer = optimizer,
        .offload_param = param,
        .offload_ratio = 1,
        .accumulation_steps = 1,
        .weight_dtype = CZ_BF16,
        .accumulation_dtype = CZ_BF16,
        .beta1 = 0.9,
        .beta2 = 0.999,
        .eps = 1e-8,
        .bias_correction = true,
        .max_grad_norm = 1,
        .allow_unused = true,
        .schedule = {.type = CZ_SCHEDULE_CONSTANT, .peak_rate = 0.05},
        .loss_scale = {.initial = 1},
    };
}

static cz_status declare(cz_params **params, cz_table **weights, cz_error *err)
{
    const cz_shape shape = {.n_dims = 1, .dims = {RIG_NUMEL}};
    CZ_TRY(cz_params_create(params, err));
    CZ_TRY(cz_params_add_group(*params, &(cz_group)CZ_GROUP_INIT, err));
    CZ_TRY(pattern_table(weights, err));
    for (size_t i = 0; i < RIG_N_TENSORS; i++) {
        const char name[] = {(char)('a' + i), '\0'};
        cz_param param = CZ_PARAM_INIT;
        param.name = name;
        param.shape = shape;
        param.unit = i / 2;
        param.frozen = i + 1 == RIG_N_TENSORS;
        CZ_TRY(cz_params_add(*params, &param, err));
        CZ_TRY(pattern_add(*weights, name, CZ_BF16, shape, i, err));
    }
    return CZ_OK;
}

cz_status rig_set_gradients(rig *r, uint64_t seed, size_t n_levels, cz_error *err)
{
    const cz_dtype dtype = r->engine->plan.weight_dtype;
    const size_t nbytes = r->gradients.nbytes;
    float *values = NULL;
    CZ_TRY(CZ_NEW(values, 2 * RIG_NUMEL, err));
    for (size_t i = 0; i < RIG_NUMEL; i++)
        values[i] = (float)(cz_mix(seed, i) % n_levels) / (float)(2 * (n_levels - 1)) - 0.25f;
    cz_convert(values + RIG_NUMEL, dtype, values, CZ_FP32, RIG_NUMEL);
    const cz_status status = cz_copy_now(r->gpu->device, r->gradients.data, values + RIG_NUMEL,
                                         nbytes, CZ_HOST_TO_DEVICE, err);
    free(values);
    return status;
}

cz_status rig_open(rig *r, cz_comm *comm, const cz_settings *settings, cz_error *err)
{
    cz_params *params = NULL;
    cz_table *weights = NULL;
    cz_status status;
    *r = (rig){0};
    CZ_TRY(cz_gpu_open(comm, CZ_ANY_GPU, &r->gpu, err));
    CZ_TRY(cz_buffer_alloc(r->gpu->device, RIG_NUMEL * cz_dtype_nbytes(settings->weight_dtype),
                           &r->gradients, err));
    CZ_TRY(cz_buffer_alloc(r->gpu->device, RIG_N_TENSORS * r->gradients.nbytes, &r->seen, err));
    CZ_TRY_CLEANUP(declare(&params, &weights, err));
    const cz_engine_setup setup = {
        .seams = {cz_system_fs(), cz_cpu_device(), lazy_disk_open},
        .gpu = r->gpu,
        .comm = comm,
        .settings = settings,
        .config_json = "{}",
        .params = params,
        .weights = weights,
        .max_gpu_nbytes = settings->max_gpu_nbytes,
    };
    CZ_TRY_CLEANUP(cz_engine_build(&setup, &r->engine, err));
    watch_offload(&r->watch, r->engine, NAP_NANOSECONDS);
    status = rig_set_gradients(r, 1, 5, err);

cleanup:
    cz_table_close(weights);
    cz_params_destroy(params);
    return status;
}

void rig_close(rig *r)
{
    cz_engine_destroy(r->engine);
    cz_buffer_free(&r->seen);
    cz_buffer_free(&r->gradients);
    cz_gpu_close(r->gpu);
}

static char *seen_at(const rig *r, size_t tensor)
{
    return (char *)r->seen.data + tensor * r->gradients.nbytes;
}

cz_status rig_forward(rig *r, size_t unit, cz_error *err)
{
    const cz_device *device = r->gpu->device;
    CZ_TRY(cz_engine_acquire(r->engine, unit, err));
    CZ_TRY(cz_engine_prefetch(r->engine, (unit + 1) % RIG_N_UNITS, err));
    for (size_t i = 2 * unit; i < 2 * unit + 2; i++)
        CZ_TRY(device->copy(device->context, seen_at(r, i), cz_engine_weight(r->engine, i),
                            r->gradients.nbytes, CZ_DEVICE_TO_DEVICE, device->stream, err));
    return cz_engine_release(r->engine, unit, err);
}

cz_status rig_backward(rig *r, size_t unit, cz_error *err)
{
    const cz_optim_kernels *kernels = &r->engine->kernels;
    const cz_dtype dtype = r->engine->plan.weight_dtype;
    for (size_t i = 2 * unit; i < 2 * unit + 2; i++) {
        cz_gradient gradient;
        CZ_TRY(cz_engine_gradient(r->engine, i, &gradient, err));
        /* Each tensor gets another multiple, so that a mix-up shows. */
        for (size_t n = 0; gradient.data && n <= i % 3; n++)
            CZ_TRY(kernels->accumulate(kernels->context, gradient.data, dtype, r->gradients.data,
                                       dtype, RIG_NUMEL, gradient.add || n > 0, err));
    }
    return cz_engine_reduce(r->engine, unit, err);
}

cz_status rig_pass(rig *r, cz_error *err)
{
    for (size_t unit = 0; unit < RIG_N_UNITS; unit++)
        CZ_TRY(rig_forward(r, unit, err));
    for (size_t unit = RIG_N_UNITS; unit-- > 0;)
        CZ_TRY(rig_backward(r, unit, err));
    return CZ_OK;
}

cz_status rig_hash_seen(rig *r, size_t unit, uint64_t *out, cz_error *err)
{
    const size_t nbytes = 2 * r->gradients.nbytes;
    char *bytes = NULL;
    CZ_TRY(CZ_NEW(bytes, nbytes, err));
    const cz_status status =
        cz_copy_now(r->gpu->device, bytes, seen_at(r, 2 * unit), nbytes, CZ_DEVICE_TO_HOST, err);
    *out = cz_hash_bytes(0, bytes, nbytes);
    free(bytes);
    return status;
}

/* It reads the last tensors first, since those are updated last. */
cz_status rig_hash_state(rig *r, uint64_t *out, cz_error *err)
{
    cz_table *table = NULL;
    float *values = NULL;
    cz_status status;
    *out = 0;
    CZ_TRY(CZ_NEW(values, RIG_NUMEL, err));
    CZ_TRY_CLEANUP(cz_engine_open_table(r->engine, &table, err));
    for (size_t i = cz_table_n_entries(table); i-- > 0;) {
        CZ_TRY_CLEANUP(
            cz_table_read(table, cz_table_entry(table, i), 0, RIG_NUMEL, CZ_FP32, values, err));
        *out = cz_hash_bytes(*out, values, RIG_NUMEL * sizeof *values);
    }

cleanup:
    cz_table_close(table);
    free(values);
    return status;
}
