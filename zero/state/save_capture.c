#include <string.h>
#include <unistd.h>

#include "ckpt/formats/native/tags.h"
#include "core/memory.h"
#include "zero/engine/engine.h"
#include "zero/state/save.h"

/* Points `*text` at a copy that lasts as long as the save. */
static cz_status own_text(cz_save *s, const char **text, cz_error *err)
{
    CZ_TRY(cz_names_add(&s->texts, *text, err));
    *text = s->texts.names[s->texts.count - 1];
    return CZ_OK;
}

/* The caller may change its working folder while the save is in flight. */
static cz_status own_dir(cz_save *s, cz_error *err)
{
    const char *dir = s->options.dir;
    char here[PATH_MAX];
    if (!s->in_background || dir[0] == '/' || dir[0] == '\0' || !getcwd(here, sizeof here))
        return own_text(s, &s->options.dir, err);
    char *absolute = NULL;
    CZ_TRY(cz_join(here, dir, &absolute, err));
    s->options.dir = absolute;
    const cz_status status = own_text(s, &s->options.dir, err);
    free(absolute);
    return status;
}

static cz_status own_attachments(cz_save *s, const cz_attachment *given, size_t count,
                                 cz_error *err)
{
    CZ_TRY(CZ_NEW(s->attachments, count, err));
    s->options.attachments = s->attachments;
    for (size_t i = 0; i < count; i++) {
        cz_attachment *copy = &s->attachments[i];
        char *data = NULL;
        CZ_TRY(CZ_NEW(data, given[i].nbytes, err));
        if (given[i].nbytes > 0)
            memcpy(data, given[i].data, given[i].nbytes);
        *copy = (cz_attachment){given[i].name, data, given[i].nbytes};
        s->options.n_attachments++;
        CZ_TRY(own_text(s, &copy->name, err));
    }
    return CZ_OK;
}

/* A copied table's context is its values, and an entry's key is the offset of its own. */
static cz_status read_copy(void *values, const cz_entry *entry, size_t begin, size_t numel,
                           void *dst, cz_error *err)
{
    (void)err;
    memcpy(dst, cz_element((char *)values + entry->key, entry->dtype, begin),
           numel * cz_dtype_nbytes(entry->dtype));
    return CZ_OK;
}

static size_t room_for(const cz_entry *entry)
{
    const size_t nbytes = cz_shape_numel(&entry->shape) * cz_dtype_nbytes(entry->dtype);
    return cz_round_up(nbytes, sizeof(max_align_t));
}

static cz_status copy_table(cz_table *table, cz_table **out, cz_error *err)
{
    size_t nbytes = 0;
    for (size_t i = 0; i < cz_table_n_entries(table); i++)
        nbytes += cz_min(room_for(cz_table_entry(table, i)), SIZE_MAX - nbytes);
    char *values = NULL;
    CZ_TRY(CZ_NEW(values, nbytes, err));
    const cz_source source = {sizeof source, cz_table_name(table), values, read_copy, free};
    CZ_TRY(cz_table_create(&source, out, err));

    for (size_t i = 0, offset = 0; i < cz_table_n_entries(table); i++) {
        const cz_entry *entry = cz_table_entry(table, i);
        cz_entry copy = *entry;
        copy.key = offset;
        offset += room_for(entry);
        CZ_TRY(cz_table_read(table, entry, 0, cz_shape_numel(&entry->shape), entry->dtype,
                             values + copy.key, err));
        CZ_TRY(cz_table_add(*out, &copy, err));
    }
    return CZ_OK;
}

static cz_status describe_left_out(cz_save *s, cz_error *err)
{
    const cz_params *params = s->engine->params;
    cz_manifest *manifest = &s->manifest;
    CZ_TRY(CZ_NEW(manifest->left_out, params->by_name.n_names, err));
    for (size_t i = 0; i < params->n_tensors; i++) {
        const cz_tensor *tensor = &params->tensors[i];
        for (size_t j = 0; tensor->frozen && j < tensor->names.count; j++)
            manifest->left_out[manifest->n_left_out++] = (cz_manifest_left_out){
                .name = tensor->names.names[j], .first_name = cz_tensor_name(tensor)};
    }
    return CZ_NEW(s->checksums, manifest->n_left_out, err);
}

static cz_status describe_layout(cz_save *s, cz_error *err)
{
    const cz_engine *engine = s->engine;
    cz_manifest *manifest = &s->manifest;
    const cz_params *params = engine->params;
    const cz_plan *plan = &engine->plan;
    CZ_TRY(CZ_NEW(manifest->flats, plan->n_flats, err));
    CZ_TRY(CZ_NEW(manifest->tensors, params->n_tensors, err));
    CZ_TRY(CZ_NEW(manifest->ties, params->by_name.n_names - params->n_tensors, err));
    for (size_t i = 0; i < plan->n_flats; i++) {
        const cz_flat_param *flat = &plan->flats[i];
        if (flat->n_tensors == 0 || (flat->frozen && s->options.exclude_frozen))
            continue;
        for (size_t j = 0; j < flat->n_tensors; j++) {
            const size_t index = flat->tensors[j];
            const cz_tensor *tensor = &params->tensors[index];
            for (size_t tie = 1; tie < tensor->names.count; tie++)
                manifest->ties[manifest->n_ties++] =
                    (cz_manifest_tie){tensor->names.names[tie], manifest->n_tensors};
            manifest->tensors[manifest->n_tensors++] = (cz_manifest_tensor){
                .name = cz_tensor_name(tensor),
                .shape = tensor->shape,
                .flat = manifest->n_flats,
                .offset = plan->places[index].range.begin,
                .group = flat->frozen ? 0 : tensor->group,
                .n_updates = engine->tensors[index].n_updates,
            };
        }
        manifest->flats[manifest->n_flats++] = (cz_manifest_flat){
            .kind = flat->frozen ? CZ_SHARD_FROZEN : CZ_SHARD_STATE,
            .unit = i / CZ_FLATS_PER_UNIT,
            .pipeline_stage = flat->home,
            .shard_numel = flat->shard_numel,
            .shard_offset = flat->saved_offset,
        };
    }
    return CZ_OK;
}

/* The names and the config are borrowed: they last as long as the engine. */
static cz_status describe(cz_save *s, cz_error *err)
{
    const cz_engine *engine = s->engine;
    const cz_params *params = engine->params;
    cz_manifest *manifest = &s->manifest;
    const cz_run_state run = {
        .run_id = engine->saving.run_id,
        .n_steps = engine->step.n_steps,
        .n_skipped = engine->step.n_skipped,
        .n_updates = engine->step.n_updates,
        .weight_dtype = engine->settings.weight_dtype,
        .loss_scale = engine->step.loss_scale.scale,
        .n_clean_steps = engine->step.loss_scale.n_clean_steps,
        .hysteresis = engine->step.loss_scale.hysteresis,
        .froze_trained = engine->saving.froze_trained,
    };
    *manifest = (cz_manifest){
        .run = run,
        .save_id = cz_unique_id(),
        .tag = s->options.tag,
        .n_ranks = cz_engine_n_ranks(engine),
        .n_stages = cz_comm_n_pipeline_stages(engine->comm),
        .zero_stage = engine->settings.stage,
        .n_groups = params->n_groups,
        .config = engine->config_json,
        .user_state = s->options.user_state,
    };
    CZ_TRY(CZ_NEW(manifest->layouts, manifest->n_stages * CZ_N_SHARD_KINDS, err));
    CZ_TRY(CZ_NEW(manifest->groups, params->n_groups, err));
    for (size_t i = 0; i < params->n_groups; i++)
        manifest->groups[i] =
            (cz_manifest_group){params->groups[i].rate_factor, params->groups[i].decay_factor};
    CZ_TRY(describe_layout(s, err));
    return s->options.exclude_frozen ? describe_left_out(s, err) : CZ_OK;
}

cz_status cz_save_capture(cz_save *save, const cz_save_options *given, cz_error *err)
{
    const cz_engine *engine = save->engine;
    cz_save_options *options = &save->options;
    const cz_label default_tag = cz_step_tag(engine->step.n_steps);
    *options = *given;
    options->tag = given->tag ? given->tag : default_tag.text;
    options->user_state = given->user_state ? given->user_state : "";
    options->n_attachments = 0;
    options->buffers = NULL;
    options->exclude_frozen &= !engine->saving.froze_trained;

    CZ_TRY(own_text(save, &options->tag, err));
    CZ_TRY(own_text(save, &options->user_state, err));
    if (options->spared_tag)
        CZ_TRY(own_text(save, &options->spared_tag, err));
    CZ_TRY(own_dir(save, err));
    CZ_TRY(cz_tag_draft_path(options->dir, options->tag, &save->draft_dir, err));
    CZ_TRY(CZ_NEW(save->shards, cz_engine_n_ranks(engine), err));
    CZ_TRY(describe(save, err));
    if (engine->rank != 0)
        return CZ_OK;
    CZ_TRY(own_attachments(save, given->attachments, given->n_attachments, err));
    return given->buffers ? copy_table(given->buffers, &options->buffers, err) : CZ_OK;
}

void cz_save_destroy(cz_save *save)
{
    if (!save)
        return;
    cz_lock_release(&save->lock);
    cz_table_close(save->options.buffers);
    for (size_t i = 0; i < save->options.n_attachments; i++)
        free((void *)save->attachments[i].data);
    free(save->attachments);
    cz_manifest_clear(&save->manifest);
    cz_names_clear(&save->texts);
    free(save->checksums);
    free(save->shards);
    free(save->draft_dir);
    free(save);
}
