#include "ckpt/formats/deepspeed/shards.h"

#include <string.h>

#include "ckpt/formats/deepspeed/blame.h"
#include "core/memory.h"
#include "core/text.h"

#define TAG_PREFIX "global_step"

cz_ds_shard *cz_ds_shard_at(const cz_ds_shards *shards, cz_ds_file_kind kind, size_t rank)
{
    return &shards->all[rank + (kind == CZ_DS_MODEL_FILE ? 0 : shards->n_files[CZ_DS_MODEL_FILE])];
}

static bool is_lead(const cz_ds_shards *shards, const cz_ds_shard *shard)
{
    return shard == shards->leads[shard->kind];
}

void cz_ds_release(cz_ds_shards *shards, cz_ds_shard *shard)
{
    if (!is_lead(shards, shard))
        cz_ds_unload(shard);
}

/* A bad file gets its fault, and is no failure. */
static cz_status load(cz_ds_shards *shards, cz_ds_shard *shard, cz_error *err)
{
    if (shard->fault || shard->file)
        return CZ_OK;
    cz_status status = cz_torch_open(shards->fs, shard->path, &shard->file, err);
    if (status == CZ_OK)
        status = cz_ds_examine(shard, shards->layout, shards->leads[CZ_DS_MODEL_FILE], err);
    if (status != CZ_OK)
        cz_ds_unload(shard);
    return cz_ds_note_fault(shard, status, err);
}

static cz_status check_sums(cz_ds_shards *shards, cz_ds_shard *shard, cz_audit *audit,
                            cz_error *err)
{
    CZ_TRY(load(shards, shard, err));
    if (shard->fault)
        return CZ_OK;
    return cz_ds_note_fault(shard, cz_torch_verify(shard->file, audit, err), err);
}

static bool is_at_odds(const cz_ds_shards *shards, const cz_ds_shard *shard)
{
    if (!shard->has_stamp || shard->fault)
        return false;
    bool agrees = !shard->misfit;
    for (cz_ds_file_kind kind = 0; kind < CZ_DS_N_FILE_KINDS; kind++)
        agrees &=
            !shards->leads[kind] || cz_ds_stamps_agree(&shard->stamp, &shards->leads[kind]->stamp);
    return !agrees;
}

static uint64_t step_of_tag(const char *dir)
{
    const char *name = cz_base_name(dir);
    if (!cz_starts_with(name, TAG_PREFIX))
        return CZ_DS_UNKNOWN;
    const char *digits = name + strlen(TAG_PREFIX);
    char *end = NULL;
    const uint64_t step = strtoull(digits, &end, 10);
    return end > digits && *end == '\0' ? step : CZ_DS_UNKNOWN;
}

/* A sample that differs may be damage, in either file, which is the better thing to be told. */
static cz_status rule_out_damage(cz_ds_shards *shards, cz_error *err)
{
    size_t i = 0;
    while (i < shards->count && (shards->all[i].fault || !shards->all[i].misfit))
        i++;
    if (i == shards->count)
        return CZ_OK;
    cz_ds_shard *shard = &shards->all[i];
    const bool was_loaded = shard->file != NULL;
    CZ_TRY(check_sums(shards, shard, &(cz_audit){0}, err));
    if (!was_loaded)
        cz_ds_release(shards, shard);
    if (shard->fault)
        return CZ_OK;
    return check_sums(shards, shards->leads[CZ_DS_MODEL_FILE], &(cz_audit){0}, err);
}

/* Two files disagree. Which is from another save shows only once all files are examined. */
static cz_status find_odd_ones(cz_ds_shards *shards, cz_error *err)
{
    if (shards->is_mixed)
        return CZ_OK;
    shards->is_mixed = true;
    for (size_t i = 0; i < shards->count; i++) {
        if (shards->all[i].has_stamp)
            continue;
        CZ_TRY(load(shards, &shards->all[i], err));
        cz_ds_release(shards, &shards->all[i]);
    }
    CZ_TRY(rule_out_damage(shards, err));
    const cz_ds_suspects suspects = {
        .shards = shards->all,
        .count = shards->n_files[CZ_DS_MODEL_FILE] + shards->n_files[CZ_DS_OPTIMIZER_FILE],
        .n_models = shards->n_files[CZ_DS_MODEL_FILE],
        .model = shards->leads[CZ_DS_MODEL_FILE],
        .tag_step = step_of_tag(shards->dir),
    };
    return cz_ds_blame(&suspects, err);
}

cz_status cz_ds_require_sound(const cz_ds_shards *shards, cz_error *err)
{
    const cz_ds_shard *first = NULL;
    const cz_ds_shard *second = NULL;
    size_t n_bad = 0;
    for (size_t i = shards->count; i-- > 0;) {
        if (shards->all[i].fault) {
            second = first;
            first = &shards->all[i];
            n_bad++;
        }
    }
    if (!first && shards->is_mixed)
        return cz_fail(err, CZ_ERR_FORMAT, "the files in %s are not from one save" CZ_RESTORE_HINT,
                       shards->dir);
    if (!first)
        return CZ_OK;
    if (!second)
        return cz_fail(err, first->fault_status, "%s", first->fault);
    return cz_fail(err, first->fault_status, "%s (%zu files are bad, and the next is %s)",
                   first->fault, n_bad, cz_base_name(second->path));
}

cz_status cz_ds_select(cz_ds_shards *shards, cz_ds_shard *shard, cz_error *err)
{
    if (shard != shards->current && !is_lead(shards, shard)) {
        if (shards->current && shards->current->file)
            cz_torch_park(shards->current->file);
        shards->current = shard;
    }
    if (!shard->file) {
        CZ_TRY(load(shards, shard, err));
        if (is_at_odds(shards, shard))
            CZ_TRY(find_odd_ones(shards, err));
    }
    if (shards->is_mixed)
        return cz_ds_require_sound(shards, err);
    return shard->fault ? cz_fail(err, shard->fault_status, "%s", shard->fault) : CZ_OK;
}

cz_status cz_ds_verify(cz_ds_shards *shards, cz_audit *audit, cz_error *err)
{
    for (size_t i = 0; i < shards->count; i++) {
        cz_ds_shard *shard = &shards->all[i];
        if (!cz_audit_takes(audit))
            continue;
        CZ_TRY(check_sums(shards, shard, audit, err));
        cz_ds_release(shards, shard);
        if (is_at_odds(shards, shard))
            CZ_TRY(find_odd_ones(shards, err));
    }
    /* Report the faults of files that another rank checks too: that rank might not see that they
     * are from another save. */
    for (size_t i = 0; i < shards->count; i++) {
        if (shards->all[i].fault)
            CZ_TRY(cz_names_add(&audit->faults, shards->all[i].fault, err));
    }
    return CZ_OK;
}

void cz_ds_park(cz_ds_shards *shards)
{
    for (cz_ds_file_kind kind = 0; kind < CZ_DS_N_FILE_KINDS; kind++) {
        if (shards->leads[kind])
            cz_torch_park(shards->leads[kind]->file);
    }
    if (shards->current && shards->current->file)
        cz_torch_park(shards->current->file);
}

static cz_status add_shard(cz_ds_shards *shards, const cz_ds_listing *listing, cz_ds_file_kind kind,
                           size_t rank, cz_error *err)
{
    char *path = NULL;
    CZ_TRY(cz_ds_path(shards->dir, listing, kind, rank, &path, err));
    const bool belongs = rank < shards->n_files[kind];
    const bool exists = cz_is_file(shards->fs, path);
    if (!belongs && !exists) {
        free(path);
        return CZ_OK;
    }
    cz_ds_shard *shard = &shards->all[shards->count++];
    *shard = (cz_ds_shard){.kind = kind, .rank = rank, .path = path};
    if (belongs && exists)
        return CZ_OK;
    if (belongs)
        cz_error_set(err, CZ_ERR_FORMAT, "%s is missing" CZ_RESTORE_HINT, path);
    else
        cz_error_set(err, CZ_ERR_FORMAT,
                     "%s is left from another run, since this one had %zu ranks; move it away",
                     path, shards->layout->n_ranks);
    return cz_ds_note_fault(shard, CZ_ERR_FORMAT, err);
}

static cz_status add_shards(cz_ds_shards *shards, const cz_ds_listing *listing, cz_error *err)
{
    const cz_ds_layout *layout = shards->layout;
    size_t *n_files = shards->n_files;
    n_files[CZ_DS_MODEL_FILE] = listing->model_has_ranks ? layout->n_ranks : 1;
    n_files[CZ_DS_OPTIMIZER_FILE] = layout->n_groups > 0 ? layout->n_ranks : 0;
    CZ_TRY(
        CZ_NEW(shards->all, 2 * layout->n_ranks + listing->n_ranks[0] + listing->n_ranks[1], err));
    for (cz_ds_file_kind kind = 0; kind < CZ_DS_N_FILE_KINDS; kind++) {
        for (size_t rank = 0; rank < n_files[kind]; rank++)
            CZ_TRY(add_shard(shards, listing, kind, rank, err));
    }
    for (cz_ds_file_kind kind = 0; kind < CZ_DS_N_FILE_KINDS; kind++) {
        for (size_t rank = n_files[kind]; rank > 0 && rank < listing->n_ranks[kind]; rank++)
            CZ_TRY(add_shard(shards, listing, kind, rank, err));
    }
    return CZ_OK;
}

static cz_status find_lead_optimizer(cz_ds_shards *shards, cz_error *err)
{
    cz_ds_shard **lead = &shards->leads[CZ_DS_OPTIMIZER_FILE];
    bool is_mixed = is_at_odds(shards, shards->leads[CZ_DS_MODEL_FILE]);
    for (size_t rank = 0; !*lead && rank < shards->n_files[CZ_DS_OPTIMIZER_FILE]; rank++) {
        cz_ds_shard *shard = cz_ds_shard_at(shards, CZ_DS_OPTIMIZER_FILE, rank);
        CZ_TRY(load(shards, shard, err));
        is_mixed |= is_at_odds(shards, shard);
        if (!shard->fault && !shard->misfit)
            *lead = shard;
        cz_ds_release(shards, shard);
    }
    if (is_mixed)
        CZ_TRY(find_odd_ones(shards, err));
    const bool lacks_lead = !*lead && shards->n_files[CZ_DS_OPTIMIZER_FILE] > 0;
    return lacks_lead ? cz_ds_require_sound(shards, err) : CZ_OK;
}

bool cz_ds_is_only_compared(const cz_ds_shards *shards, const cz_ds_shard *shard)
{
    return shard->kind == CZ_DS_MODEL_FILE && !is_lead(shards, shard) &&
           shards->layout->n_fragments == 0;
}

/* Compares the files from which nothing is read with the others. Their pickles are large, so this
 * happens before the table takes its memory. */
static cz_status compare_unread_files(cz_ds_shards *shards, cz_error *err)
{
    for (size_t i = 0; i < shards->count; i++) {
        cz_ds_shard *shard = &shards->all[i];
        if (shard->has_stamp || !cz_ds_is_only_compared(shards, shard))
            continue;
        CZ_TRY(load(shards, shard, err));
        cz_ds_release(shards, shard);
        if (is_at_odds(shards, shard))
            CZ_TRY(find_odd_ones(shards, err));
    }
    return CZ_OK;
}

cz_status cz_ds_shards_open(cz_ds_shards *shards, const cz_ds_listing *listing,
                            cz_torch_file *model, size_t model_rank, cz_error *err)
{
    const cz_status status = add_shards(shards, listing, err);
    if (status != CZ_OK) {
        cz_torch_close(model);
        return status;
    }
    cz_ds_shard *lead = cz_ds_shard_at(shards, CZ_DS_MODEL_FILE, model_rank);
    shards->leads[CZ_DS_MODEL_FILE] = lead;
    lead->file = model;
    CZ_TRY(cz_ds_note_fault(lead, cz_ds_examine(lead, shards->layout, lead, err), err));
    CZ_TRY(find_lead_optimizer(shards, err));
    return compare_unread_files(shards, err);
}

void cz_ds_shards_clear(cz_ds_shards *shards)
{
    for (size_t i = 0; i < shards->count; i++) {
        cz_ds_shard *shard = &shards->all[i];
        cz_ds_unload(shard);
        free(shard->fault);
        free(shard->misfit);
        free(shard->path);
    }
    free(shards->all);
    *shards = (cz_ds_shards){0};
}
