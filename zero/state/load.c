#include "zero/state/load.h"

#include <stdio.h>
#include <stdlib.h>

#include "zero/engine/checks.h"
#include "zero/engine/engine.h"
#include "zero/engine/master_io.h"
#include "zero/engine/shard_buffer.h"
#include "zero/engine/streams.h"
#include "zero/state/loader.h"
#include "zero/step/all_gather.h"

/* The entry of a tensor under any of its names, or NULL. */
static const cz_entry *find_entry(const cz_table *table, const cz_tensor *tensor)
{
    for (size_t i = 0; i < tensor->names.count; i++) {
        const cz_entry *entry = cz_table_find(table, tensor->names.names[i], CZ_ROLE_WEIGHT);
        if (entry)
            return cz_table_untie(table, entry);
    }
    return NULL;
}

/* A tensor that was frozen at the save starts with no moments and no updates. */
static bool resumes_moments(const cz_load_source *from, const cz_tensor *tensor,
                            const cz_entry *weight)
{
    const bool may_have_trained =
        weight->kind == CZ_KIND_TRAINABLE || weight->kind == CZ_KIND_UNKNOWN;
    return from->resumed && !from->reset_moments && !tensor->frozen && may_have_trained;
}

/* How a source differs from the model. */
typedef struct differences {
    cz_listing lacking;
    cz_listing reshaped;
    cz_listing extra;
    const cz_entry *example; /* The first of `reshaped`, with the shape that the model has. */
    cz_shape example_shape;
} differences;

static void compare_tensor(const cz_load_source *from, const cz_tensor *tensor, bool may_lack,
                           differences *found)
{
    const cz_entry *entry = find_entry(from->table, tensor);
    if (!entry && !may_lack)
        cz_listing_add(&found->lacking, cz_tensor_name(tensor));
    if (!entry || cz_shape_equal(&entry->shape, &tensor->shape))
        return;
    if (found->reshaped.count == 0) {
        found->example = entry;
        found->example_shape = tensor->shape;
    }
    cz_listing_add(&found->reshaped, entry->name);
}

/* Resuming with fewer tensors would lose the others from every later checkpoint. */
static void list_extra(const cz_engine *engine, const cz_table *table, cz_listing *extra)
{
    for (size_t i = 0; i < cz_table_n_entries(table); i++) {
        const cz_entry *entry = cz_table_entry(table, i);
        const bool is_parameter = entry->kind == CZ_KIND_TRAINABLE || entry->kind == CZ_KIND_FROZEN;
        if (is_parameter && entry->role == CZ_ROLE_WEIGHT && !entry->tied_to &&
            !cz_name_map_get(&engine->params->by_name, entry->name, NULL))
            cz_listing_add(extra, entry->name);
    }
}

static cz_status word_differences(const differences *found, cz_string *text, cz_error *err)
{
    if (found->reshaped.count > 0)
        CZ_TRY(cz_string_format(text, err, "it has another shape in %s (%s, not %s); ",
                                cz_listing_text(&found->reshaped).text,
                                cz_shape_text(&found->example->shape).text,
                                cz_shape_text(&found->example_shape).text));
    if (found->lacking.count > 0)
        CZ_TRY(cz_string_format(text, err, "it lacks %s; ", cz_listing_text(&found->lacking).text));
    if (found->extra.count > 0)
        CZ_TRY(
            cz_string_format(text, err, "it also has %s; ", cz_listing_text(&found->extra).text));
    return CZ_OK;
}

static cz_status check_same_model(const cz_engine *engine, const cz_load_source *from,
                                  cz_error *err)
{
    differences found = {0};
    for (size_t i = 0; i < engine->params->n_tensors; i++)
        compare_tensor(from, &engine->params->tensors[i],
                       from->partial || (from->left_out && from->left_out[i]), &found);
    if (from->resumed && !from->partial)
        list_extra(engine, from->table, &found.extra);

    cz_string text = {0};
    cz_status status = word_differences(&found, &text, err);
    if (status == CZ_OK && text.length > 0)
        status = cz_fail(err, CZ_ERR_FORMAT, "%s is of another model: %s%s",
                         cz_table_name(from->table), text.data,
                         from->resumed ? "resume with the model that was saved"
                                       : "use this model's weights");
    free(text.data);
    return status;
}

static cz_status check_moments(const cz_table *table, const cz_entry *weight, cz_error *err)
{
    for (cz_role role = CZ_ROLE_EXP_AVG; role < CZ_N_ROLES; role++) {
        const cz_entry *moment = cz_table_find(table, weight->name, role);
        if (moment &&
            !(cz_dtype_is_float(moment->dtype) && cz_shape_equal(&moment->shape, &weight->shape)))
            return cz_fail(err, CZ_ERR_FORMAT,
                           "%s has a moment that does not fit \"%s\"; give floats of the shape %s",
                           cz_table_name(table), weight->name, cz_shape_text(&weight->shape).text);
    }
    return CZ_OK;
}

static cz_status check_entry(const cz_load_source *from, const cz_tensor *tensor, cz_error *err)
{
    const cz_table *table = from->table;
    const cz_entry *entry = find_entry(table, tensor);
    if (!entry)
        return CZ_OK;
    if (!cz_dtype_is_float(entry->dtype))
        return cz_fail(
            err, CZ_ERR_FORMAT,
            "%s holds \"%s\" as %s, but the model needs floats; use this model's weights",
            cz_table_name(table), entry->name, cz_dtype_name(entry->dtype));
    const bool has_moments = cz_table_find(table, entry->name, CZ_ROLE_EXP_AVG) &&
                             cz_table_find(table, entry->name, CZ_ROLE_EXP_AVG_SQ);
    if (resumes_moments(from, tensor, entry) && !has_moments)
        return cz_fail(err, CZ_ERR_UNSUPPORTED,
                       "%s holds no Adam moments for \"%s\"; export its weights with zero_to_fp32, "
                       "and start a new run from those",
                       cz_table_name(table), entry->name);
    return from->with_moments ? check_moments(table, entry, err) : CZ_OK;
}

cz_status cz_check_load_source(const cz_engine *engine, const cz_load_source *from, cz_error *err)
{
    CZ_TRY(check_same_model(engine, from, err));
    for (size_t i = 0; i < engine->params->n_tensors; i++)
        CZ_TRY(check_entry(from, &engine->params->tensors[i], err));
    return cz_table_precheck(from->table, engine->rank, cz_engine_n_ranks(engine), err);
}

/* Opens the spill file if the weights' type cannot hold some frozen tensor of the table. */
static cz_status prepare_spill(cz_engine *engine, const cz_table *table, cz_error *err)
{
    const cz_dtype dtype = engine->settings.weight_dtype;
    bool rounds = false;
    for (size_t i = 0; i < engine->params->n_tensors; i++) {
        const cz_tensor *tensor = &engine->params->tensors[i];
        const cz_entry *entry = find_entry(table, tensor);
        rounds |= tensor->frozen && tensor->numel > 0 && entry && entry->dtype != dtype;
    }
    if (!rounds || dtype == CZ_FP32 || engine->evaluate_only || engine->master_io.spill)
        return CZ_OK;
    CZ_TRY(cz_file_create_unnamed(engine->fs, engine->master_io.spill_dir, &engine->master_io.spill,
                                  err));
    /* Tensors that the table lacks read as zeros there, which their weights overrule. */
    return cz_file_write(engine->master_io.spill, engine->plan.frozen_shard_numel * sizeof(float),
                         "", 1, err);
}

static cz_status resume_tensor(const cz_loader *loader, size_t tensor, const cz_load_source *from,
                               const cz_entry *weight, cz_error *err)
{
    cz_engine *engine = loader->engine;
    const cz_flat_state *flat = &engine->flats[engine->plan.places[tensor].flat];
    const bool resumes = resumes_moments(from, &engine->params->tensors[tensor], weight);
    engine->tensors[tensor].n_updates = 0;
    engine->saving.froze_trained |=
        engine->params->tensors[tensor].frozen && weight->kind == CZ_KIND_TRAINABLE;
    for (cz_role role = CZ_ROLE_EXP_AVG; role < CZ_N_ROLES; role++) {
        if (resumes) {
            const cz_entry *moment = cz_table_find(from->table, weight->name, role);
            CZ_TRY(cz_load_entry(loader, tensor, from->table, moment, err));
            engine->tensors[tensor].n_updates = moment->n_updates;
        } else if (!engine->params->tensors[tensor].frozen && !loader->is_new) {
            CZ_TRY(cz_state_zero_moment(engine, flat, role, cz_stored_range(engine, tensor),
                                        engine->master_io.scratch, err));
        }
    }
    return CZ_OK;
}

/* The tensor's count of updates stays, and so does a moment that the table lacks. */
static cz_status replace_moments(const cz_loader *loader, size_t tensor, cz_table *table,
                                 const cz_entry *weight, cz_error *err)
{
    if (loader->engine->params->tensors[tensor].frozen)
        return CZ_OK;
    for (cz_role role = CZ_ROLE_EXP_AVG; role < CZ_N_ROLES; role++) {
        const cz_entry *moment = cz_table_find(table, weight->name, role);
        if (moment)
            CZ_TRY(cz_load_entry(loader, tensor, table, moment, err));
    }
    return CZ_OK;
}

static cz_status load_tensor(const cz_loader *loader, size_t tensor, const cz_load_source *from,
                             cz_error *err)
{
    const cz_entry *weight = find_entry(from->table, &loader->engine->params->tensors[tensor]);
    if (!weight)
        return CZ_OK;
    CZ_TRY(cz_load_entry(loader, tensor, from->table, weight, err));
    if (from->resumed)
        return resume_tensor(loader, tensor, from, weight, err);
    return from->with_moments ? replace_moments(loader, tensor, from->table, weight, err) : CZ_OK;
}

static void resume_progress(cz_engine *engine, const cz_load_source *from)
{
    const cz_run_state *run = &from->resumed->run;
    if (run->run_id != 0)
        engine->saving.run_id = run->run_id;
    snprintf(engine->saving.last_dir, sizeof engine->saving.last_dir, "%s", from->resumed->dir);
    engine->saving.pinned_id = from->resumed->is_named ? from->resumed->save_id : 0;
    engine->step.n_steps = run->n_steps;
    engine->step.n_skipped = run->n_skipped;
    engine->overflow.n_hopeless_steps = 0;
    engine->saving.froze_trained = run->froze_trained;
    if (!from->keep_schedule)
        engine->step.n_updates = run->n_updates;
    if (engine->settings.loss_scale.dynamic && run->weight_dtype == CZ_FP16)
        engine->step.loss_scale =
            (cz_loss_scale){run->loss_scale, run->n_clean_steps, run->hysteresis};
}

/* Fills this rank's shard of the weights, and its state. */
static cz_status read_shard(cz_engine *engine, const cz_load_source *from, cz_error *err)
{
    CZ_TRY(cz_streams_finish(&engine->streams, err));
    CZ_TRY(prepare_spill(engine, from->table, err));
    if (from->resumed)
        resume_progress(engine, from);

    cz_loader loader;
    cz_status status = cz_loader_open(engine, from->starts_engine, &loader, err);
    /* In the order of the flat parameters, which is that of a checkpoint's files. */
    for (size_t i = 0; i < engine->params->n_tensors && status == CZ_OK; i++)
        status = load_tensor(&loader, engine->plan.order[i], from, err);
    cz_loader_close(&loader);
    return status;
}

static cz_status all_gather_weights(cz_engine *engine, cz_error *err)
{
    CZ_TRY(cz_follow(&engine->streams, engine->streams.comm, engine->streams.compute, err));
    for (size_t i = 0; i < engine->plan.n_flats && !engine->plan.shards_weights; i++)
        CZ_TRY(cz_all_gather_weights(engine, i, err));
    return CZ_OK;
}

/* Collective, once the ranks have agreed on `status`. */
static cz_status name_last_good(cz_engine *engine, const cz_load_source *from, cz_status status,
                                cz_error *err)
{
    if (!from->resumed || (status != CZ_ERR_FORMAT && status != CZ_ERR_IO))
        return status;
    if (engine->rank == 0)
        from->resumed->name_last_good(from->resumed, status, err);
    return cz_comm_agree(engine->comm, status, err);
}

cz_status cz_load_from(cz_engine *engine, const cz_load_source *from, cz_error *err)
{
    cz_comm *comm = engine->comm;
    const cz_status status = cz_comm_agree(comm, read_shard(engine, from, err), err);
    CZ_TRY(name_last_good(engine, from, status, err));
    const uint64_t origin =
        cz_mix(cz_mix(engine->step.n_steps, engine->master_io.spill != NULL), !from->resumed);
    CZ_TRY(cz_require_same(engine, origin, "starting weights or checkpoints", err));
    CZ_TRY(cz_comm_broadcast(comm, &engine->saving.run_id, sizeof engine->saving.run_id, 0, err));
    return cz_comm_agree(comm, all_gather_weights(engine, err), err);
}

cz_status cz_engine_fill(cz_engine *engine, const cz_engine_setup *setup, cz_error *err)
{
    const cz_load_source from = {
        .table = setup->weights, .resumed = setup->resumed, .starts_engine = true};
    if (from.resumed && from.resumed->missing_checksums)
        return cz_fail(err, CZ_ERR_ARGUMENT,
                       "%s was saved without its frozen weights; start the engine from the model "
                       "that was trained, and resume with cz_engine_load()",
                       from.resumed->dir);
    CZ_TRY(cz_comm_agree(engine->comm, cz_check_load_source(engine, &from, err), err));
    return cz_load_from(engine, &from, err);
}
