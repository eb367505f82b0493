#include "tests/zero/engine/fixture.h"

#include "ckpt/ckpt.h"
#include "tests/support/tables.h"
#include "zero/engine/create.h"

static const char *const names[FIXTURE_N_TENSORS] = {"embedding", "a.w", "a.b", "b.w"};
static const size_t units[FIXTURE_N_TENSORS] = {0, 1, 1, 2};

static cz_status declare(fixture f, cz_params *params, cz_table *weights, cz_error *err)
{
    for (size_t i = 0; i < 2; i++)
        CZ_TRY(cz_params_add_group(params, &(cz_group)CZ_GROUP_INIT, err));
    for (size_t i = 0; i < FIXTURE_N_TENSORS; i++) {
        cz_param param = CZ_PARAM_INIT;
        param.name = names[i];
        param.shape = (cz_shape){1, {f.numel ? f.numel : 96}};
        param.group = 1;
        param.unit = units[i];
        param.frozen = i == 0 || f.all_frozen;
        CZ_TRY(cz_params_add(params, &param, err));
        CZ_TRY(pattern_add(weights, names[i], CZ_FP32, param.shape, i, err));
    }
    return cz_params_tie(params, 0, "head", err);
}

cz_status fixture_create(fixture f, cz_comm *comm, cz_engine **out, cz_error *err)
{
    const char *usual = "{\"bf16\": {\"enabled\": true}, \"zero_optimization\": {\"stage\": 3}}";
    const cz_seams seams = {f.fs ? f.fs : cz_system_fs(), f.device ? f.device : cz_cpu_device(),
                            cz_disk_open};
    cz_engine_options options = CZ_ENGINE_OPTIONS_INIT;
    cz_config *config = NULL;
    cz_params *params = NULL;
    cz_table *weights = NULL;
    cz_status status;

    *out = NULL;
    status = cz_config_parse(f.config ? f.config : usual, &config, err);
    if (status == CZ_OK)
        status = cz_params_create(&params, err);
    if (status == CZ_OK)
        status = pattern_table(&weights, err);
    if (status == CZ_OK)
        status = declare(f, params, weights, err);
    if (status == CZ_OK && f.resume_dir)
        status = cz_ckpt_open_on(seams.fs, f.resume_dir, NULL, &options.resume, err);
    CZ_TRY_CLEANUP(comm ? cz_comm_agree(comm, status, err) : status);
    options.spill_dir = f.spill_dir;
    options.weights = f.resume_dir ? NULL : weights;
    options.config = config;
    options.params = params;
    options.comm = comm;
    options.max_retained_nbytes = f.max_retained_nbytes;
    status = cz_engine_create_on(&seams, &options, out, err);

cleanup:
    cz_ckpt_close(options.resume);
    cz_table_close(weights);
    cz_params_destroy(params);
    cz_config_destroy(config);
    return status;
}

static cz_status give_gradient(cz_engine *engine, size_t tensor, float value, cz_error *err)
{
    const cz_dtype dtype = engine->settings.weight_dtype;
    cz_gradient gradient;
    CZ_TRY(cz_engine_gradient(engine, tensor, &gradient, err));
    for (size_t i = 0; gradient.data && i < engine->params->tensors[tensor].numel; i++) {
        void *element = cz_element(gradient.data, dtype, i);
        if (gradient.add)
            cz_add(element, dtype, &value, CZ_FP32, 1);
        else
            cz_convert(element, dtype, &value, CZ_FP32, 1);
    }
    return CZ_OK;
}

cz_status fixture_pass(cz_engine *engine, float value, cz_error *err)
{
    for (size_t unit = 0; unit < FIXTURE_N_UNITS; unit++) {
        CZ_TRY(cz_engine_acquire(engine, unit, err));
        for (size_t i = 0; i < FIXTURE_N_TENSORS; i++) {
            if (units[i] == unit)
                CZ_TRY(give_gradient(engine, i, value, err));
        }
        CZ_TRY(cz_engine_release(engine, unit, err));
        CZ_TRY(cz_engine_reduce(engine, unit, err));
    }
    return CZ_OK;
}

cz_status fixture_step_and_save(cz_engine *engine, const char *dir, size_t keep, cz_error *err)
{
    cz_save_options options = CZ_SAVE_OPTIONS_INIT;
    options.dir = dir;
    options.keep = keep;
    CZ_TRY(fixture_pass(engine, 1, err));
    CZ_TRY(cz_engine_step(engine, NULL, err));
    return cz_engine_save(engine, &options, err);
}
