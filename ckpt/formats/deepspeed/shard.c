#include "ckpt/formats/deepspeed/shard.h"

#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "core/dtype.h"
#include "core/memory.h"
#include "core/numbers.h"
#include "core/text.h"

/* The most pieces of a rank's masters that are compared with the model's weights. */
#define N_SAMPLES 16

typedef struct examination {
    cz_ds_shard *shard;
    const cz_ds_layout *layout;
    const cz_ds_shard *model;
    const cz_value *root;
    const cz_value *wrapper;
    cz_ds_slot *slots;
    size_t n_slots;

    size_t sampled_numel;
    size_t unlike_numel; /* The elements of the samples that differ. */
    const char *unlike_name;
} examination;

/* Keeps the first reason that is given. */
__attribute__((format(printf, 3, 4))) static cz_status set_misfit(cz_ds_shard *shard, cz_error *err,
                                                                  const char *format, ...)
{
    char reason[512];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(reason, sizeof reason, format, arguments);
    va_end(arguments);
    return shard->misfit ? CZ_OK : cz_format(&shard->misfit, err, "%s", reason);
}

/* torch.save() names the archive's folder after the file, which tells of a later renaming. */
static cz_status check_saved_name(const cz_ds_shard *shard, cz_error *err)
{
    const char *saved = cz_torch_archive_name(shard->file);
    cz_ds_name name;
    if (!cz_ds_parse_name(saved, "", &name) ||
        (name.kind == shard->kind && name.rank == shard->rank && name.mp_rank == 0))
        return CZ_OK;
    return cz_fail(err, CZ_ERR_FORMAT,
                   "%s is another file under a wrong name: it was saved as %s.pt" CZ_RESTORE_HINT,
                   shard->path, saved);
}

static void accept_stamp(const examination *e)
{
    if (e->layout->options.allow_mismatch)
        cz_ds_forget_weak(&e->shard->stamp);
    e->shard->has_stamp = true;
}

static cz_status examine_model(examination *e, cz_error *err)
{
    cz_ds_shard *shard = e->shard;
    const cz_ds_layout *layout = e->layout;
    if (cz_value_type_of(cz_value_get(e->root, "module")) != CZ_VALUE_DICT)
        return cz_fail(err, CZ_ERR_FORMAT, "%s holds no model's state" CZ_RESTORE_HINT,
                       shard->path);
    cz_ds_stamp_model(shard->file, &shard->stamp);
    accept_stamp(e);
    if (!cz_ds_stamps_agree(&shard->stamp, &e->model->stamp))
        return CZ_OK; /* The stamps tell more than the fragments could. */

    CZ_TRY(CZ_NEW(shard->fragments, layout->n_fragments, err));
    const cz_value *fragments = cz_value_get(e->root, "frozen_param_fragments");
    for (size_t i = 0, at = 0; i < layout->n_fragments; i++) {
        const cz_ds_tensor *tensor = &layout->tensors[layout->first_fragment + i];
        const size_t partition_numel = cz_divide_up(tensor->numel, layout->n_ranks);
        for (; at < cz_value_count(fragments); at++) {
            const char *name = cz_value_text(cz_value_key(fragments, at));
            if (name && strcmp(name, tensor->name) == 0)
                break;
        }
        cz_ds_flat *flat = &shard->fragments[i];
        if (!cz_ds_describe_flat(shard->file, cz_value_item(fragments, at), flat) ||
            flat->numel != partition_numel || flat->dtype != tensor->dtypes[CZ_ROLE_WEIGHT])
            return set_misfit(shard, err,
                              "its fragment of \"%s\" is not the %zu elements in %s that each of "
                              "%zu ranks has",
                              tensor->name, partition_numel,
                              cz_dtype_name(tensor->dtypes[CZ_ROLE_WEIGHT]), layout->n_ranks);
    }
    return CZ_OK;
}

/* Stages 1 and 2 may leave out the padding at a group's end, or a part of it. */
static size_t least_numel(const cz_ds_layout *layout, const cz_ds_group *group, size_t rank)
{
    if (layout->cuts_tensors)
        return group->partition_numel;
    const size_t begin = cz_min(rank * group->partition_numel, group->numel);
    return cz_min(group->partition_numel, group->numel - begin);
}

static bool describe_partition(const examination *e, const cz_ds_group *group,
                               const cz_value *value, cz_ds_flat *out)
{
    return cz_ds_describe_flat(e->shard->file, value, out) && cz_dtype_is_float(out->dtype) &&
           out->numel >= least_numel(e->layout, group, e->shard->rank) &&
           out->numel <= group->partition_numel;
}

static cz_status read_moments(const examination *e, size_t index, cz_ds_partition *partition,
                              cz_error *err)
{
    if (e->n_slots != e->layout->n_groups)
        return CZ_OK;
    const cz_ds_slot *slot = &e->slots[index];
    uint64_t n_updates = 0;
    CZ_TRY(cz_ds_count_updates(e->shard->file, slot, &n_updates, err));
    if (slot->awaits_first_step)
        partition->moments = CZ_DS_ZERO_MOMENTS;
    if (n_updates == CZ_DS_UNKNOWN || !cz_ds_moment(slot, CZ_ROLE_EXP_AVG))
        return CZ_OK;
    for (cz_role role = CZ_ROLE_EXP_AVG; role < CZ_N_ROLES; role++) {
        if (!describe_partition(e, &e->layout->groups[index], cz_ds_moment(slot, role),
                                &partition->flats[role]))
            return CZ_OK;
    }
    partition->moments = CZ_DS_STORED_MOMENTS;
    partition->n_updates = n_updates;
    return CZ_OK;
}

static cz_status read_partitions(const examination *e, cz_error *err)
{
    cz_ds_shard *shard = e->shard;
    const cz_ds_layout *layout = e->layout;
    const cz_value *masters = cz_ds_masters(e->wrapper);
    const size_t n_ranks = cz_ds_partition_count(e->wrapper);
    if (n_ranks != 0 && n_ranks != layout->n_ranks)
        return set_misfit(shard, err, "the number of ranks is %zu against %zu", n_ranks,
                          layout->n_ranks);
    if (cz_value_count(masters) != layout->n_groups)
        return set_misfit(shard, err, "the optimizer has %zu groups, and the model %zu",
                          cz_value_count(masters), layout->n_groups);

    CZ_TRY(CZ_NEW(shard->partitions, layout->n_groups, err));
    uint64_t hash = 0;
    for (size_t i = 0; i < layout->n_groups; i++) {
        const cz_ds_group *group = &layout->groups[i];
        cz_ds_partition *partition = &shard->partitions[i];
        if (group->numel == 0) {
            partition->moments = CZ_DS_ZERO_MOMENTS;
            continue;
        }
        if (!describe_partition(e, group, cz_value_item(masters, i),
                                &partition->flats[CZ_ROLE_WEIGHT]))
            return set_misfit(shard, err,
                              "rank %zu's partition of group %zu has %zu elements, and the model's "
                              "shapes give it %zu",
                              shard->rank, i, partition->flats[CZ_ROLE_WEIGHT].numel,
                              least_numel(layout, group, shard->rank));
        CZ_TRY(read_moments(e, i, partition, err));
        hash = cz_mix(cz_mix(hash, partition->moments), partition->n_updates);
        for (cz_role role = 0; role < CZ_N_ROLES; role++)
            hash = cz_mix(hash, partition->flats[role].dtype);
    }
    shard->stamp.facts[CZ_DS_STATES] = hash;
    return CZ_OK;
}

static cz_status compare_piece(examination *e, const cz_ds_tensor *tensor, cz_error *err)
{
    const cz_ds_piece piece = cz_ds_piece_of(e->layout, tensor, e->shard->rank);
    if (piece.numel == 0 || tensor->rounded.numel == 0)
        return CZ_OK;
    const cz_ds_flat *flat = &e->shard->partitions[tensor->part].flats[CZ_ROLE_WEIGHT];
    const cz_torch_tensor master = cz_ds_slice(flat, piece.offset, piece.numel);
    const cz_torch_tensor weight = cz_ds_slice(&tensor->rounded, piece.begin, piece.numel);
    uint64_t master_hash = 0;
    uint64_t weight_hash = 0;
    CZ_TRY(cz_ds_hash_sample(e->shard->file, &master, weight.dtype, &master_hash, err));
    CZ_TRY(cz_ds_hash_sample(e->model->file, &weight, weight.dtype, &weight_hash, err));
    const size_t numel = cz_min(piece.numel, CZ_DS_SAMPLE_NUMEL);
    e->sampled_numel += numel;
    if (master_hash != weight_hash) {
        e->unlike_numel += numel;
        e->unlike_name = tensor->name;
    }
    return CZ_OK;
}

/* Compares the starts of some of the rank's pieces with the weights that they were rounded to. */
static cz_status compare_samples(examination *e, cz_error *err)
{
    const cz_ds_layout *layout = e->layout;
    const size_t n_each = cz_divide_up(N_SAMPLES, layout->n_groups);
    for (size_t i = 0; i < layout->n_groups; i++) {
        size_t first = 0;
        size_t end = 0;
        cz_ds_tensors_of(layout, &layout->groups[i], e->shard->rank, &first, &end);
        const size_t count = cz_min(n_each, end - first);
        for (size_t j = 0; j < count; j++)
            CZ_TRY(compare_piece(e, &layout->tensors[first + j * (end - first) / count], err));
    }
    return CZ_OK;
}

static uint64_t hash_slice(const char *name, size_t offset, size_t numel)
{
    return name && numel > 0 ? cz_hash_bytes(cz_mix(offset, numel), name, strlen(name)) : 0;
}

static uint64_t hash_mappings(const cz_value *mappings)
{
    uint64_t hash = 0;
    for (size_t i = 0; i < cz_value_count(mappings); i++) {
        const cz_value *slices = cz_value_item(mappings, i);
        for (size_t j = 0; j < cz_value_count(slices); j++) {
            const cz_value *slice = cz_value_item(slices, j);
            hash += hash_slice(cz_value_text(cz_value_key(slices, j)),
                               cz_ds_size_or(cz_value_get(slice, "start"), 0),
                               cz_ds_size_or(cz_value_get(slice, "numel"), 0));
        }
    }
    return hash;
}

static uint64_t hash_pieces(const cz_ds_layout *layout, size_t rank)
{
    uint64_t hash = 0;
    for (size_t i = 0; i < layout->n_groups; i++) {
        size_t first = 0;
        size_t end = 0;
        cz_ds_tensors_of(layout, &layout->groups[i], rank, &first, &end);
        for (size_t j = first; j < end; j++) {
            const cz_ds_piece piece = cz_ds_piece_of(layout, &layout->tensors[j], rank);
            hash += hash_slice(layout->tensors[j].name, piece.offset, piece.numel);
        }
    }
    return hash;
}

/* Stages 1 and 2 list the pieces that a file holds, but some releases list the wrong ones when the
 * tensors are dealt round robin. */
static cz_status check_mappings(const examination *e, cz_error *err)
{
    const cz_value *mappings = cz_value_get(e->wrapper, "param_slice_mappings");
    if (e->layout->cuts_tensors || cz_value_count(mappings) != e->layout->n_groups ||
        cz_ds_size_or(cz_ds_zero_setting(e->root, "round_robin_gradients"), 0))
        return CZ_OK;
    const uint64_t hash = hash_mappings(mappings);
    if (hash == hash_pieces(e->layout, e->shard->rank))
        return CZ_OK;
    for (size_t rank = 0; hash != 0 && rank < e->layout->n_ranks; rank++) {
        if (hash == hash_pieces(e->layout, rank))
            return cz_fail(err, CZ_ERR_FORMAT,
                           "%s is another file under a wrong name: it holds the partition of rank "
                           "%zu" CZ_RESTORE_HINT,
                           e->shard->path, rank);
    }
    return set_misfit(e->shard, err, "they name other tensors for rank %zu", e->shard->rank);
}

/* A count that a whole group shares, as in Apex, grows with each of stage 3's sub-groups. */
static bool counts_steps(const examination *e)
{
    return e->shard->stamp.n_applied != CZ_DS_UNKNOWN &&
           (!e->layout->cuts_tensors || cz_value_get(e->slots[0].state, "step"));
}

static cz_status check_against_model(examination *e, cz_error *err)
{
    cz_ds_shard *shard = e->shard;
    /* ZenFlow updates some weights ahead of their masters. */
    if (!shard->misfit && !e->layout->cuts_tensors && !cz_ds_zero_setting(e->root, "zenflow"))
        CZ_TRY(compare_samples(e, err));
    if (e->sampled_numel > 0 && e->unlike_numel == 0)
        return CZ_OK;
    CZ_TRY(check_mappings(e, err));
    if (shard->misfit || e->layout->options.allow_mismatch)
        return CZ_OK;

    shard->is_misfit_weak = true;
    /* A few may differ, since programs clamp a weight or two after the step. */
    if (e->unlike_numel > 0 && 2 * e->unlike_numel >= e->sampled_numel)
        return set_misfit(shard, err, "the masters do not round to the weights, as in \"%s\"",
                          e->unlike_name);
    /* Fewer updates than steps are no fault: a run may have resumed without its optimizer. */
    const uint64_t n_steps = e->model->stamp.facts[CZ_DS_STEP];
    const uint64_t n_applied = shard->stamp.n_applied;
    if (e->sampled_numel == 0 && n_steps > 0 && counts_steps(e) && n_applied > n_steps)
        return set_misfit(shard, err,
                          "the optimizer is at step %" PRIu64 " and the model at step %" PRIu64,
                          n_applied, n_steps);
    return CZ_OK;
}

static cz_status examine_optimizer(examination *e, cz_error *err)
{
    cz_ds_shard *shard = e->shard;
    e->wrapper = cz_value_get(e->root, "optimizer_state_dict");
    if (cz_value_type_of(cz_ds_masters(e->wrapper)) != CZ_VALUE_LIST)
        return cz_fail(err, CZ_ERR_FORMAT, "%s holds no master weights" CZ_RESTORE_HINT,
                       shard->path);
    CZ_TRY(cz_ds_list_slots(e->wrapper, &e->slots, &e->n_slots, err));
    CZ_TRY(cz_ds_stamp_optimizer(shard->file, e->slots, e->n_slots, &shard->stamp, err));
    accept_stamp(e);
    CZ_TRY(read_partitions(e, err));
    return check_against_model(e, err);
}

cz_status cz_ds_examine(cz_ds_shard *shard, const cz_ds_layout *layout, const cz_ds_shard *model,
                        cz_error *err)
{
    examination e = {
        .shard = shard, .layout = layout, .model = model, .root = cz_torch_root(shard->file)};
    cz_status status =
        shard->kind == CZ_DS_MODEL_FILE ? examine_model(&e, err) : examine_optimizer(&e, err);
    if (status != CZ_ERR_MEMORY && check_saved_name(shard, err) != CZ_OK)
        status = CZ_ERR_FORMAT;
    free(e.slots);
    cz_torch_drop_values(shard->file);
    return status;
}

void cz_ds_unload(cz_ds_shard *shard)
{
    free(shard->fragments);
    free(shard->partitions);
    cz_torch_close(shard->file);
    shard->fragments = NULL;
    shard->partitions = NULL;
    shard->file = NULL;
}

cz_status cz_ds_note_fault(cz_ds_shard *shard, cz_status status, cz_error *err)
{
    if (status == CZ_OK || status == CZ_ERR_MEMORY)
        return status;
    if (shard->fault)
        return CZ_OK;
    shard->fault_status = status == CZ_ERR_NOT_FOUND ? CZ_ERR_FORMAT : status;
    return cz_format(&shard->fault, err, "%s", err->message);
}
