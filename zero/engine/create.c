/* From the public options, with their config and checkpoint, to an engine's setup. */
#include "zero/engine/create.h"

#include <stdlib.h>

#include "ckpt/ckpt.h"
#include "zero/engine/engine.h"

static cz_status resolve(const cz_engine_options *options, cz_settings *settings, char **json,
                         cz_error *err)
{
    if (!options->config || !options->params || !options->weights == !options->resume)
        return cz_fail(err, CZ_ERR_ARGUMENT,
                       "an engine needs a config, params, and either weights or resume; set them "
                       "in its cz_engine_options");
    const size_t n_ranks =
        options->comm ? cz_comm_n_ranks(cz_comm_data_parallel(options->comm)) : 1;
    CZ_TRY(cz_config_resolve(options->config, n_ranks, settings, err));
    if (!options->evaluate_only)
        CZ_TRY(cz_config_check_groups(options->config, options->params->n_groups, err));
    return cz_settings_to_json(settings, json, err);
}

static cz_status read_allocator(const cz_allocator *given, cz_allocator *out, cz_error *err)
{
    *out = (cz_allocator)CZ_ALLOCATOR_INIT;
    if (!given)
        return CZ_OK;
    CZ_TRY(cz_sized_read(out, given, "cz_allocator", err));
    if (!out->take || !out->give)
        return cz_fail(err, CZ_ERR_ARGUMENT, "a cz_allocator needs both of its functions");
    return CZ_OK;
}

cz_status cz_engine_create_on(const cz_seams *seams, const cz_engine_options *options,
                              cz_engine **out, cz_error *err)
{
    *out = NULL;
    cz_error unwanted;
    err = err ? err : &unwanted;
    cz_engine_options own = CZ_ENGINE_OPTIONS_INIT;
    CZ_TRY(cz_sized_read(&own, options, "cz_engine_options", err));

    cz_settings settings;
    char *json = NULL;
    cz_allocator allocator;
    cz_status status = read_allocator(own.allocator, &allocator, err);
    if (status == CZ_OK)
        status = resolve(&own, &settings, &json, err);
    if (own.comm)
        status = cz_comm_agree(own.comm, status, err);
    const cz_engine_setup setup = {
        .seams = *seams,
        .gpu = own.gpu,
        .comm = own.comm,
        .settings = &settings,
        .config_json = json,
        .params = own.params,
        .weights = own.resume ? cz_ckpt_table(own.resume) : own.weights,
        .resumed = own.resume,
        .allocator = allocator,
        .spill_dir = own.spill_dir,
        .caller_nbytes = own.caller_nbytes,
        .evaluate_only = own.evaluate_only,
        .reserve_snapshot = own.reserve_snapshot,
        .handover_nbytes = own.handover_nbytes,
        .max_gpu_nbytes = own.max_gpu_nbytes,
        .lends_gradients = own.lends_gradients,
        .max_retained_nbytes = own.max_retained_nbytes,
    };
    if (status == CZ_OK)
        status = cz_engine_build(&setup, out, err);
    free(json);
    return status;
}

cz_status cz_engine_create(const cz_engine_options *options, cz_engine **out, cz_error *err)
{
    const cz_seams seams = {cz_system_fs(), cz_cpu_device(), cz_disk_open};
    return cz_engine_create_on(&seams, options, out, err);
}
