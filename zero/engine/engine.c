#include "zero/engine/engine.h"

#include <string.h>

#include "core/memory.h"
#include "optim/gpu.h"
#include "zero/engine/allocate.h"
#include "zero/engine/checks.h"
#include "zero/engine/master_io.h"
#include "zero/engine/ram_check.h"
#include "zero/engine/streams.h"
#include "zero/engine/warm_up.h"
#include "zero/engine/working_memory.h"
#include "zero/plan/retention.h"
#include "zero/state/load.h"
#include "zero/state/snapshot.h"
#include "zero/step/hyperparams.h"
#include "zero/step/negotiate.h"
#include "zero/step/overflow.h"
#include "zero/step/pipeline.h"
#include "zero/step/step.h"

static cz_status check_placements(const cz_params *params, size_t n_stages, cz_error *err)
{
    for (size_t unit = 0; unit < params->n_units && n_stages < CZ_MAX_PIPELINE_STAGES; unit++) {
        const cz_stage_set beyond = cz_unit_stages(params, unit) >> n_stages;
        if (beyond)
            return cz_fail(err, CZ_ERR_ARGUMENT,
                           "unit %zu is on pipeline stage %zu, but the ranks make %zu; give "
                           "cz_comm_set_stages() more",
                           unit, n_stages + cz_lowest_stage(beyond), n_stages);
    }
    return CZ_OK;
}

static cz_status make_plan(cz_engine *engine, cz_error *err)
{
    cz_plan_clear(&engine->plan);
    return cz_plan_make(engine->params, &engine->settings, cz_comm_stage(engine->comm),
                        cz_comm_n_ranks(engine->dp_group), engine->gpu != NULL, &engine->plan, err);
}

/* With an automatic ratio and no word on what the caller needs, the two share what is left once
 * everything is offloaded. */
static cz_status share_gpu(cz_engine *engine, cz_error *err)
{
    const size_t least_nbytes = engine->plan.gpu_nbytes;
    size_t free_nbytes = 0;
    CZ_TRY(engine->gpu->module->free_nbytes(engine->device, &free_nbytes, err));
    engine->settings.max_gpu_nbytes = (cz_max(free_nbytes, least_nbytes) + least_nbytes) / 2;
    engine->settings.max_gpu_nbytes -= engine->plan.retained_nbytes;
    return make_plan(engine, err);
}

/* Decides everything, and allocates only host memory for bookkeeping. */
static cz_status prepare(cz_engine *engine, const cz_engine_setup *setup, cz_error *err)
{
    const size_t n_ranks = cz_comm_n_ranks(engine->dp_group);
    CZ_TRY(check_placements(setup->params, cz_comm_n_pipeline_stages(engine->comm), err));
    if (engine->gpu && (engine->gpu->n_ranks != n_ranks ||
                        engine->gpu->n_stages != cz_comm_n_pipeline_stages(engine->comm)))
        return cz_fail(
            err, CZ_ERR_ARGUMENT,
            "the GPU was opened for other ranks; open it with the engine's communicator");
    engine->settings = *setup->settings;
    CZ_TRY(cz_format(&engine->config_json, err, "%s", setup->config_json));
    CZ_TRY(cz_params_copy(setup->params, &engine->params, err));
    const size_t n_tensors = engine->params->n_tensors;
    engine->evaluate_only = setup->evaluate_only;
    for (size_t i = 0; i < n_tensors; i++)
        engine->params->tensors[i].frozen |= engine->evaluate_only;
    engine->settings.max_gpu_nbytes = setup->max_gpu_nbytes;
    engine->settings.max_retained_nbytes =
        setup->max_retained_nbytes == CZ_AS_CONFIGURED
            ? cz_configured_retained_nbytes(&engine->settings, engine->gpu != NULL)
            : setup->max_retained_nbytes;
    CZ_TRY(make_plan(engine, err));
    if (engine->gpu && engine->settings.has_auto_ratio && setup->max_gpu_nbytes == 0)
        CZ_TRY(share_gpu(engine, err));
    engine->borrows_gradients = setup->lends_gradients && cz_engine_n_ranks(engine) == 1 &&
                                engine->plan.accumulates_in_place &&
                                !cz_plan_offloads(&engine->plan);

    if (n_tensors == 0 || (engine->plan.trainable_numel == 0 && !engine->evaluate_only))
        return cz_fail(err, CZ_ERR_CONFIG,
                       "nothing to train: all %zu parameters are frozen or empty; leave at least "
                       "one trainable",
                       n_tensors);
    CZ_TRY(CZ_NEW(engine->flats, engine->plan.n_flats, err));
    CZ_TRY(CZ_NEW(engine->tensors, n_tensors, err));
    CZ_TRY(CZ_NEW(engine->units, engine->params->n_units, err));
    CZ_TRY(cz_master_io_init(&engine->master_io, setup->spill_dir, err));
    CZ_TRY(cz_step_state_init(engine, err));
    CZ_TRY(cz_hyperparams_init(engine, err));
    CZ_TRY(cz_overflow_init(engine, err));
    CZ_TRY(cz_negotiation_init(engine, err));
    if (engine->dp_group != engine->comm)
        engine->pipeline.nbytes = cz_min(setup->handover_nbytes, SIZE_MAX / 8);
    engine->saving.run_id = cz_unique_id();
    return CZ_OK;
}

static cz_status open_kernels(cz_engine *engine, cz_error *err)
{
    cz_isa isa;
    CZ_TRY(cz_isa_select(&isa, err));
    engine->host_kernels = cz_optim_cpu_kernels(isa);
    if (engine->gpu)
        return engine->gpu->module->optim->create(engine->device, &engine->kernels, err);
    engine->kernels = engine->host_kernels;
    return CZ_OK;
}

static cz_status open_disks(cz_engine *engine, const cz_seams *seams, cz_error *err)
{
    const cz_disk **disks = engine->memory.disks;
    if (engine->plan.state_location == CZ_ON_DISK)
        CZ_TRY(seams->open_disk(engine->settings.optimizer_nvme_path, &disks[CZ_STATE_DISK], err));
    if (engine->plan.weight_location == CZ_ON_DISK)
        CZ_TRY(seams->open_disk(engine->settings.param_nvme_path, &disks[CZ_WEIGHT_DISK], err));
    return CZ_OK;
}

static cz_status allocate(cz_engine *engine, const cz_seams *seams, cz_error *err)
{
    const cz_device *device = engine->device;
    const cz_plan *plan = &engine->plan;
    CZ_TRY(cz_streams_open(&engine->streams, device, err));
    CZ_TRY(open_kernels(engine, err));
    CZ_TRY(open_disks(engine, seams, err));
    for (size_t unit = 0; unit < engine->params->n_units; unit++)
        CZ_TRY(device->create_event(device->context, &engine->units[unit].arrived, err));
    CZ_TRY(cz_overflow_flags_alloc(engine, err));
    CZ_TRY(cz_working_memory_alloc(engine, err));
    CZ_TRY(cz_pipeline_buffers_open(engine, err));
    for (size_t i = 0; i < plan->n_flats; i++)
        CZ_TRY(cz_flat_alloc(engine, i, err));
    return CZ_OK;
}

/* Collective. */
static cz_status start(cz_engine *engine, const cz_engine_setup *setup, cz_error *err)
{
    cz_comm *comm = engine->comm;
    const char *json = engine->config_json;
    CZ_TRY(cz_require_same(engine, cz_hash_bytes(0, json, strlen(json)), "configs", err));
    CZ_TRY(cz_require_same(engine, cz_params_hash(engine->params), "declared parameters", err));
    CZ_TRY(cz_require_same(engine, engine->gpu != NULL, "kinds of device", err));
    CZ_TRY(cz_require_same(engine, cz_mix(cz_comm_n_pipeline_stages(comm), engine->pipeline.nbytes),
                           "pipeline stages or handover_nbytes", err));
    const size_t caller_nbytes = cz_min(setup->caller_nbytes, SIZE_MAX / 2);
    const size_t handover_nbytes = engine->gpu ? 0 : 2 * engine->pipeline.nbytes;
    const size_t nbytes = engine->plan.host_nbytes + handover_nbytes + caller_nbytes;
    CZ_TRY(cz_check_ram(engine, nbytes, err));

    bool has_snapshot = false;
    engine->saving.wants_snapshot = setup->reserve_snapshot && !engine->evaluate_only;
    CZ_TRY(cz_require_same(engine, engine->saving.wants_snapshot, "reserve_snapshot", err));
    if (engine->saving.wants_snapshot)
        CZ_TRY(cz_ram_holds(comm, nbytes + engine->plan.snapshot_nbytes, &has_snapshot, err));
    CZ_TRY(cz_warm_up_collectives(engine->gpu, comm, &engine->plan, err));
    CZ_TRY(cz_comm_agree(comm, allocate(engine, &setup->seams, err), err));
    if (has_snapshot)
        CZ_TRY(cz_snapshot_alloc(engine, err));
    return cz_engine_fill(engine, setup, err);
}

static cz_status create_locally(const cz_engine_setup *setup, cz_engine **out, cz_error *err)
{
    CZ_TRY(CZ_NEW(*out, 1, err));
    cz_engine *engine = *out;
    if (!setup->comm)
        CZ_TRY(cz_comm_create(&(cz_transport)CZ_TRANSPORT_INIT, &engine->own_comm, err));
    engine->comm = setup->comm ? setup->comm : engine->own_comm;
    engine->rank = cz_comm_rank(engine->comm);
    engine->dp_group = cz_comm_data_parallel(engine->comm);
    engine->dp_rank = cz_comm_rank(engine->dp_group);
    engine->fs = setup->seams.fs;
    engine->host = setup->seams.host;
    engine->gpu = setup->gpu;
    engine->memory.allocator = setup->allocator;
    engine->device = setup->gpu ? setup->gpu->device : engine->host;
    engine->collectives = setup->gpu ? setup->gpu->collectives : cz_host_collectives(engine->comm);
    return prepare(engine, setup, err);
}

cz_status cz_engine_build(const cz_engine_setup *setup, cz_engine **out, cz_error *err)
{
    *out = NULL;
    cz_engine *engine = NULL;
    const cz_status local_status = create_locally(setup, &engine, err);
    cz_status status = setup->comm ? cz_comm_agree(setup->comm, local_status, err) : local_status;
    if (local_status == CZ_OK && status == CZ_OK)
        status = start(engine, setup, err);
    if (status == CZ_OK)
        *out = engine;
    else
        cz_engine_destroy(engine);
    return status;
}

static void free_device_side(cz_engine *engine)
{
    const cz_allocator *allocator = &engine->memory.allocator;
    const cz_device *device = engine->device;
    /* Offload's thread may wait for a collective, whose failure only this thread would see. */
    cz_streams_close(&engine->streams);
    cz_working_memory_free(engine);
    cz_snapshot_free(engine);
    for (size_t unit = 0; allocator->take && unit < engine->params->n_units; unit++) {
        if (engine->units[unit].gathered)
            allocator->give(allocator->context, unit, engine->units[unit].gathered);
    }
    for (size_t i = 0; i < engine->plan.n_flats; i++)
        cz_flat_free(engine, i, &engine->flats[i]);
    for (size_t i = 0; i < CZ_N_DISKS; i++) {
        if (engine->memory.disks[i])
            engine->memory.disks[i]->close(engine->memory.disks[i]->device.context);
    }
    cz_pipeline_buffers_close(&engine->pipeline);
    cz_buffer_free(&engine->overflow.flags);
    for (size_t unit = 0; unit < engine->params->n_units; unit++)
        device->destroy_event(device->context, engine->units[unit].arrived);
    if (engine->gpu)
        engine->gpu->module->optim->destroy(&engine->kernels);
}

void cz_engine_destroy(cz_engine *engine)
{
    if (!engine || cz_offload_is_foreign(&engine->offload))
        return;
    if (engine->saving.in_flight)
        engine->saving.in_flight->abandon(engine);
    if (engine->streams.device)
        free_device_side(engine);
    cz_negotiation_clear(&engine->negotiation);
    cz_overflow_clear(&engine->overflow);
    cz_hyperparams_clear(&engine->hyperparams);
    cz_step_state_clear(&engine->step);
    cz_master_io_clear(&engine->master_io);
    free(engine->units);
    free(engine->tensors);
    free(engine->flats);
    cz_plan_clear(&engine->plan);
    cz_params_destroy(engine->params);
    free(engine->config_json);
    cz_comm_destroy(engine->own_comm);
    free(engine);
}

const cz_params *cz_engine_params(const cz_engine *engine)
{
    return engine->params;
}

static const char *find_warning(const cz_engine *engine)
{
    if (engine->memory.pinning_refused)
        return "the system refused to pin host memory, so offload's copies overlap nothing; raise "
               "the limit on locked memory (ulimit -l)";
    for (size_t i = 0; i < CZ_N_DISKS; i++) {
        if (engine->memory.disks[i] && engine->memory.disks[i]->warning)
            return engine->memory.disks[i]->warning;
    }
    if (engine->gpu && engine->settings.offload_param && !engine->settings.offload_optimizer &&
        !engine->evaluate_only)
        return "offload_param takes the optimizer to the CPU too, since weights are updated where "
               "they are kept; set offload_optimizer as well, or neither";
    if (engine->gpu && engine->gpu->spans_machines && !engine->plan.route.sums_in_transit &&
        !engine->evaluate_only)
        return "to be summed in fp32, gradients go straight from each GPU to every other, which "
               "loads the network between machines several times as much as NCCL's own sum; if "
               "that slows the step, set communication_data_type to \"fp32\", or to the weights' "
               "type for half the bytes";
    return NULL;
}

void cz_engine_get_info(const cz_engine *engine, cz_engine_info *info)
{
    const cz_engine_info own = {
        .size = sizeof own,
        .dtype = engine->settings.weight_dtype,
        .loss_scale = engine->step.loss_scale.scale,
        .n_steps = engine->step.n_steps,
        .n_skipped = engine->step.n_skipped,
        .numel = engine->params->numel,
        .trainable_numel = engine->plan.trainable_numel,
        .weight_nbytes = engine->plan.weight_nbytes,
        .gradient_nbytes = engine->plan.gradient_nbytes,
        .state_nbytes = engine->plan.state_nbytes,
        .working_nbytes = engine->plan.working_nbytes,
        .gpu_nbytes = engine->plan.gpu_nbytes,
        .snapshot_nbytes = engine->saving.snapshot.data ? engine->plan.snapshot_nbytes : 0,
        .warning = find_warning(engine),
        .kernel =
            engine->plan.offloaded_numel > 0 ? engine->host_kernels.name : engine->kernels.name,
        .config = engine->config_json,
        .shards_weights = engine->plan.shards_weights,
        .overlaps_update = cz_overlaps_update(engine),
        .disk_nbytes = engine->plan.disk_nbytes,
        .borrows_gradients = engine->borrows_gradients,
        .accumulates_in_place = engine->plan.accumulates_in_place,
    };
    cz_sized_write(info, &own);
}
