#include "ckpt/formats/deepspeed/reader.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "ckpt/formats/deepspeed/groups.h"
#include "ckpt/formats/deepspeed/module.h"
#include "ckpt/formats/deepspeed/source.h"
#include "ckpt/formats/deepspeed/stage0.h"
#include "core/dtype.h"
#include "core/numbers.h"
#include "core/text.h"

/* The first file of each kind that can be read, from which the layout is made. */
typedef struct opening {
    cz_ckpt *ckpt;
    cz_ds_listing listing;
    cz_torch_file *files[CZ_DS_N_FILE_KINDS];
    size_t ranks[CZ_DS_N_FILE_KINDS];
    const cz_value *model;   /* The root. */
    const cz_value *wrapper; /* The state of ZeRO's optimizer, or NULL. */
} opening;

bool cz_deepspeed_is_tag(const cz_fs *fs, const char *dir)
{
    cz_names names = {0};
    bool found = false;
    cz_list_folder(fs, dir, &names, NULL);
    for (size_t i = 0; i < names.count; i++)
        found |= cz_ends_with(names.names[i], "model_states.pt") ||
                 cz_ends_with(names.names[i], "optim_states.pt");
    cz_names_clear(&names);
    return found;
}

static cz_status open_file(opening *o, cz_ds_file_kind kind, size_t rank, cz_error *err)
{
    const cz_ckpt *ckpt = o->ckpt;
    const bool is_model = kind == CZ_DS_MODEL_FILE;
    cz_torch_file *file = NULL;
    char *path = NULL;
    cz_status status;

    CZ_TRY(cz_ds_path(ckpt->dir, &o->listing, kind, rank, &path, err));
    if (!cz_is_file(ckpt->fs, path))
        CZ_TRY_CLEANUP(cz_fail(err, CZ_ERR_FORMAT, "%s is missing" CZ_RESTORE_HINT, path));
    CZ_TRY_CLEANUP(cz_torch_open(ckpt->fs, path, &file, err));
    if (!cz_ds_has_key(cz_torch_root(file), is_model ? "module" : "optimizer_state_dict"))
        CZ_TRY_CLEANUP(cz_fail(err, CZ_ERR_FORMAT, "%s holds no %s's state" CZ_RESTORE_HINT, path,
                               is_model ? "model" : "optimizer"));
    o->files[kind] = file;
    o->ranks[kind] = rank;
    file = NULL;

cleanup:
    cz_torch_close(file);
    free(path);
    return status;
}

/* If none can be read, it fails as for rank 0. */
static cz_status open_first(opening *o, cz_ds_file_kind kind, cz_error *err)
{
    const cz_status status = open_file(o, kind, 0, err);
    for (size_t rank = 1; !o->files[kind] && rank < o->listing.n_ranks[kind]; rank++)
        open_file(o, kind, rank, NULL);
    return o->files[kind] ? CZ_OK : status;
}

static size_t configured_stage(const cz_value *root)
{
    const cz_value *zero = CZ_DS_GET(root, "ds_config", "zero_optimization");
    return cz_ds_size_or(cz_value_get(zero, "stage"), cz_ds_size_or(zero, 0));
}

/* Whether the model file was written with optimizer files beside it. */
static bool expects_optimizer(const cz_value *model)
{
    if (cz_ds_has_key(model, "param_shapes"))
        return cz_value_count(cz_value_get(model, "param_shapes")) > 0;
    return configured_stage(model) > 0;
}

static cz_status open_model(opening *o, cz_error *err)
{
    cz_ds_listing *listing = &o->listing;
    if (listing->n_ranks[CZ_DS_MODEL_FILE] == 0 && listing->n_ranks[CZ_DS_OPTIMIZER_FILE] > 0) {
        /* The name of what is missing depends on the stage. */
        CZ_TRY(open_first(o, CZ_DS_OPTIMIZER_FILE, err));
        const cz_value *root = cz_torch_root(o->files[CZ_DS_OPTIMIZER_FILE]);
        listing->model_has_ranks = CZ_DS_GET(root, "optimizer_state_dict", "fp32_flat_groups");
    }
    CZ_TRY(open_first(o, CZ_DS_MODEL_FILE, err));
    o->model = cz_torch_root(o->files[CZ_DS_MODEL_FILE]);
    return CZ_OK;
}

static cz_status open_optimizer(opening *o, cz_error *err)
{
    cz_ds_listing *listing = &o->listing;
    if (listing->n_ranks[CZ_DS_OPTIMIZER_FILE] == 0) {
        if (!expects_optimizer(o->model))
            return CZ_OK;
        listing->is_bf16 = cz_ds_size_or(CZ_DS_GET(o->model, "ds_config", "bf16", "enabled"), 0);
    }
    CZ_TRY(open_first(o, CZ_DS_OPTIMIZER_FILE, err));
    o->wrapper =
        cz_value_get(cz_torch_root(o->files[CZ_DS_OPTIMIZER_FILE]), "optimizer_state_dict");
    return CZ_OK;
}

static bool is_on_nvme(const cz_value *model, const char *key)
{
    const char *device = cz_value_text(cz_value_get(cz_ds_zero_setting(model, key), "device"));
    return device && strcmp(device, "nvme") == 0;
}

static cz_status refuse_by_settings(const opening *o, cz_error *err)
{
    const cz_value *model = o->model;
    const cz_value *degrees = cz_value_get(model, "checkpoint_parallel_dimensions");
    const cz_value *autotp = CZ_DS_GET(model, "ds_config", "tensor_parallel", "autotp_size");
    const bool is_stage3 = o->listing.model_has_ranks;
    const bool has_fragments =
        is_stage3 && cz_value_count(cz_value_get(model, "frozen_param_fragments")) > 0;
    const struct {
        bool is_there;
        cz_ds_foreign layout;
        const char *sign;
    } signs[] = {
        {cz_value_get(model, "num_experts") && !cz_ds_has_key(model, "buffer_names"), CZ_DS_EXPERTS,
         "num_experts"},
        {cz_ds_size_or(cz_value_get(degrees, "pp_degree"), 1) > 1, CZ_DS_PIPELINE, "pp_degree"},
        {!cz_value_get(model, "module"), CZ_DS_PIPELINE, "its lack of a module"},
        {cz_ds_size_or(cz_value_get(degrees, "tp_degree"), 1) > 1, CZ_DS_TENSOR_PARALLEL,
         "tp_degree"},
        {cz_ds_size_or(autotp, 1) > 1, CZ_DS_TENSOR_PARALLEL, "autotp_size"},
        /* Sequence parallel runs count here too, and only the degrees tell them apart. */
        {!degrees && cz_ds_size_or(cz_value_get(model, "mp_world_size"), 1) > 1,
         CZ_DS_TENSOR_PARALLEL, "mp_world_size"},
        {is_stage3 && cz_ds_size_or(cz_ds_zero_setting(model, "mics_shard_size"), 0) > 0,
         CZ_DS_MICS, "mics_shard_size"},
        {is_stage3 && is_on_nvme(model, "offload_optimizer"), CZ_DS_NVME, "offload_optimizer"},
        {has_fragments && is_on_nvme(model, "offload_param"), CZ_DS_NVME, "offload_param"},
    };
    for (size_t i = 0; i < CZ_LENGTH(signs); i++) {
        if (signs[i].is_there)
            return cz_ds_refuse(o->ckpt->dir, signs[i].layout, signs[i].sign, err);
    }
    return CZ_OK;
}

/* Some releases save the integers of quantized weights, without their scales. */
static cz_status refuse_quantized(const opening *o, const cz_ds_layout *layout, cz_error *err)
{
    const char *key = "zero_quantized_nontrainable_weights";
    if (!cz_ds_size_or(cz_ds_zero_setting(o->model, key), 0))
        return CZ_OK;
    for (size_t i = 0; i < layout->n_fragments; i++) {
        if (!cz_dtype_is_float(layout->tensors[layout->first_fragment + i].dtypes[CZ_ROLE_WEIGHT]))
            return cz_ds_refuse(o->ckpt->dir, CZ_DS_QUANTIZED, key, err);
    }
    return CZ_OK;
}

/* The model file, the optimizer's file and the files' names each give a number of ranks, and any
 * one of the three may be wrong. */
static cz_status count_ranks(const opening *o, size_t *out, cz_error *err)
{
    const size_t *listed = o->listing.n_ranks;
    const size_t by_optimizer = cz_ds_partition_count(o->wrapper);
    const size_t by_names = cz_max(listed[CZ_DS_MODEL_FILE], listed[CZ_DS_OPTIMIZER_FILE]);
    const size_t by_model = cz_ds_size_or(cz_value_get(o->model, "dp_world_size"), 0);
    *out = by_optimizer == by_names || by_model == 0 ? cz_max(by_optimizer, by_names) : by_model;
    *out = cz_max(*out, o->ranks[CZ_DS_MODEL_FILE] + 1);
    if (*out > CZ_DS_MAX_RANKS)
        return cz_fail(err, CZ_ERR_UNSUPPORTED,
                       "%s tells of %zu ranks, and czero reads up to %zu" CZ_RESTORE_HINT,
                       o->ckpt->dir, *out, CZ_DS_MAX_RANKS);
    return CZ_OK;
}

static cz_status make_layout(const opening *o, cz_ds_layout *layout, cz_error *err)
{
    cz_torch_file *model = o->files[CZ_DS_MODEL_FILE];
    layout->cuts_tensors = o->listing.model_has_ranks;
    layout->options = o->ckpt->options;
    CZ_TRY(count_ranks(o, &layout->n_ranks, err));
    cz_status status = cz_ds_add_groups(layout, model, o->files[CZ_DS_OPTIMIZER_FILE], err);
    if (status == CZ_OK)
        status = cz_ds_add_module(layout, model, err);
    if (status != CZ_OK && !cz_starts_with(err->message, cz_torch_path(model)))
        cz_error_prefix(status, err, "in %s", cz_torch_path(model));
    CZ_TRY(status);
    CZ_TRY(refuse_quantized(o, layout, err));

    if (layout->n_groups > 0 || layout->cuts_tensors)
        return CZ_OK;
    if (o->wrapper && cz_ds_has_key(o->model, "param_shapes"))
        return cz_fail(err, CZ_ERR_FORMAT,
                       "%s is from another run than %s: it was saved without ZeRO" CZ_RESTORE_HINT,
                       cz_torch_path(model),
                       cz_base_name(cz_torch_path(o->files[CZ_DS_OPTIMIZER_FILE])));
    return cz_ds_match_optimizer(layout, model, err);
}

static void describe_run(const opening *o, const cz_ds_layout *layout)
{
    cz_ckpt *ckpt = o->ckpt;
    const cz_value *model = o->model;
    size_t stage = configured_stage(model);
    if (stage == 0)
        stage = cz_ds_size_or(cz_value_get(o->wrapper, "zero_stage"), 0);
    ckpt->stage = layout->cuts_tensors ? 3 : (int)cz_min(stage, 2);
    ckpt->n_ranks = layout->n_ranks;

    cz_run_state *run = &ckpt->run;
    run->n_steps = cz_ds_size_or(cz_value_get(model, "global_steps"), 0);
    run->n_skipped = cz_min(cz_ds_size_or(cz_value_get(model, "skipped_steps"), 0), run->n_steps);
    run->n_updates = run->n_steps - run->n_skipped;
    run->weight_dtype = layout->weight_dtype;
    cz_ds_read_loss_scale(o->wrapper ? o->wrapper : cz_value_get(model, "optimizer"), run);

    const char *version = cz_value_text(cz_value_get(model, "ds_version"));
    const size_t length = version ? strspn(version, "0123456789.") : 0;
    snprintf(ckpt->writer, sizeof ckpt->writer, "DeepSpeed%s%.*s", length > 0 ? " " : "",
             (int)cz_min(length, 32), version ? version : "");

    /* From stage 2 on, this is a dict unless frozen parameters were left out. */
    const char *key = "frozen_param_shapes";
    if (ckpt->stage >= 2 && cz_ds_has_key(model, key) &&
        cz_value_type_of(cz_value_get(model, key)) == CZ_VALUE_NONE)
        ckpt->doubt = "it was saved with exclude_frozen_parameters, which leaves out frozen "
                      "tensors and their names";
    ckpt->names_all = ckpt->stage >= 2 && !ckpt->doubt;
}

static void describe_groups(cz_ds_layout *layout, const cz_ds_shard *lead)
{
    for (size_t i = 0; i < layout->n_groups; i++) {
        const cz_ds_partition *partition = &lead->partitions[i];
        for (size_t j = layout->groups[i].first; j < layout->groups[i].end; j++) {
            cz_ds_tensor *tensor = &layout->tensors[j];
            for (cz_role role = 0; role < CZ_N_ROLES; role++)
                tensor->dtypes[role] = partition->flats[role].dtype;
            tensor->origin = cz_ds_master_origin(tensor->dtypes[CZ_ROLE_WEIGHT]);
            tensor->moments = partition->moments;
            tensor->n_updates = partition->n_updates;
        }
    }
}

static cz_status read_tag(opening *o, cz_error *err)
{
    cz_ckpt *ckpt = o->ckpt;
    cz_ds_source *source = NULL;
    CZ_TRY(cz_ds_list(ckpt->fs, ckpt->dir, &o->listing, err));
    CZ_TRY(open_model(o, err));
    CZ_TRY(refuse_by_settings(o, err));
    CZ_TRY(open_optimizer(o, err));
    if (cz_value_get(o->wrapper, "ds_zero_partition_groups"))
        return cz_ds_refuse(ckpt->dir, CZ_DS_EXPERTS, "ds_zero_partition_groups", err);

    CZ_TRY(cz_ds_source_create(ckpt, &source, err));
    CZ_TRY(make_layout(o, &source->layout, err));
    describe_run(o, &source->layout);

    cz_torch_file *model = o->files[CZ_DS_MODEL_FILE];
    cz_torch_close(o->files[CZ_DS_OPTIMIZER_FILE]);
    memset(o->files, 0, sizeof o->files);
    CZ_TRY(cz_ds_shards_open(&source->shards, &o->listing, model, o->ranks[CZ_DS_MODEL_FILE], err));
    describe_groups(&source->layout, source->shards.leads[CZ_DS_OPTIMIZER_FILE]);
    return cz_ds_fill_table(&source->layout, ckpt, err);
}

cz_status cz_deepspeed_read(cz_ckpt *ckpt, cz_error *err)
{
    opening o = {.ckpt = ckpt};
    const cz_status status = read_tag(&o, err);
    for (cz_ds_file_kind kind = 0; kind < CZ_DS_N_FILE_KINDS; kind++)
        cz_torch_close(o.files[kind]);
    return status;
}
