#include "ckpt/formats/native/reader.h"

#include <stdio.h>
#include <string.h>

#include "ckpt/formats/native/attachments.h"
#include "ckpt/formats/safetensors/safetensors.h"
#include "core/dtype.h"
#include "core/folders.h"
#include "core/memory.h"

/* The Python package lists a model's quantized weights in this attachment. */
#define QUANTIZED_NAME "quantized.json"

typedef struct reader {
    const cz_fs *fs;
    const char *dir;
    bool skips_moments;
    cz_manifest manifest;
    cz_table *table;   /* A parameter's key is its index in the manifest. */
    cz_table *buffers; /* A buffer's key is its index in here. */
    /* One open file of each kind, however many ranks there were. */
    cz_shard *shards[CZ_N_SHARD_KINDS];
    size_t shard_ranks[CZ_N_SHARD_KINDS];
} reader;

static cz_status select_shard(reader *r, cz_shard_kind kind, size_t rank, cz_error *err)
{
    if (r->shards[kind] && r->shard_ranks[kind] == rank)
        return CZ_OK;
    cz_shard_close(r->shards[kind]);
    r->shards[kind] = NULL;
    r->shard_ranks[kind] = rank;

    const cz_manifest *manifest = &r->manifest;
    const cz_shard_ids ids = {manifest->run.run_id, manifest->save_id, rank, manifest->n_ranks};
    char *path = NULL;
    CZ_TRY(cz_shard_path(r->dir, kind, rank, &path, err));
    const cz_status status = cz_shard_open(r->fs, path, cz_rank_layout(manifest, kind, rank), &ids,
                                           manifest->checksums[kind][rank], &r->shards[kind], err);
    free(path);
    return status;
}

static cz_status read_parameter(reader *r, const cz_entry *entry, size_t begin, size_t numel,
                                void *dst, cz_error *err)
{
    const cz_manifest_tensor *tensor = &r->manifest.tensors[entry->key];
    const cz_manifest_flat *flat = &r->manifest.flats[tensor->flat];
    const size_t first_rank = flat->pipeline_stage * cz_stage_n_ranks(&r->manifest);
    for (size_t done = 0, count = 0; done < numel; done += count) {
        const size_t position = tensor->offset + begin + done;
        const size_t in_shard = position % flat->shard_numel;
        count = cz_min(flat->shard_numel - in_shard, numel - done);
        CZ_TRY(select_shard(r, flat->kind, first_rank + position / flat->shard_numel, err));
        CZ_TRY(cz_shard_read(r->shards[flat->kind], entry->role, flat->shard_offset + in_shard,
                             count, cz_element(dst, entry->dtype, done), err));
    }
    return CZ_OK;
}

static cz_status read_entry(void *context, const cz_entry *entry, size_t begin, size_t numel,
                            void *dst, cz_error *err)
{
    reader *r = context;
    const cz_status status = entry->kind == CZ_KIND_BUFFER
                                 ? cz_table_read(r->buffers, cz_table_entry(r->buffers, entry->key),
                                                 begin, numel, entry->dtype, dst, err)
                                 : read_parameter(r, entry, begin, numel, dst, err);
    cz_error_prefix(status, err, "reading %s", entry->name);
    return status;
}

static cz_status walk_shard(const reader *r, cz_shard_kind kind, size_t rank, cz_role role,
                            const cz_visitor *visitor, cz_error *err)
{
    const cz_manifest *manifest = &r->manifest;
    const cz_shard_layout *layout = cz_rank_layout(manifest, kind, rank);
    const size_t shard = rank % cz_stage_n_ranks(manifest);
    if (layout->numel == 0 || role >= cz_shard_n_datasets(layout))
        return CZ_OK;
    for (size_t i = 0; i < manifest->n_tensors; i++) {
        const cz_manifest_tensor *tensor = &manifest->tensors[i];
        const cz_manifest_flat *flat = &manifest->flats[tensor->flat];
        if (flat->kind != kind || flat->pipeline_stage != rank / cz_stage_n_ranks(manifest))
            continue;
        const size_t begin = cz_max(tensor->offset, shard * flat->shard_numel);
        const size_t end = cz_min(tensor->offset + cz_shape_numel(&tensor->shape),
                                  (shard + 1) * flat->shard_numel);
        if (begin < end)
            CZ_TRY(visitor->visit(visitor->state, cz_table_find(r->table, tensor->name, role),
                                  begin - tensor->offset, end - begin, err));
    }
    return CZ_OK;
}

static cz_status walk(void *context, cz_role role, const cz_visitor *visitor, cz_error *err)
{
    const reader *r = context;
    if (role != CZ_ROLE_WEIGHT && r->skips_moments)
        return CZ_OK;
    for (cz_shard_kind kind = 0; kind < CZ_N_SHARD_KINDS; kind++) {
        for (size_t rank = 0; rank < r->manifest.n_ranks; rank++)
            CZ_TRY(walk_shard(r, kind, rank, role, visitor, err));
    }
    for (size_t i = 0; r->buffers && i < cz_table_n_entries(r->buffers); i++) {
        const cz_entry *entry = cz_table_find(r->table, cz_table_entry(r->buffers, i)->name, role);
        if (entry && cz_shape_numel(&entry->shape) > 0)
            CZ_TRY(visitor->visit(visitor->state, entry, 0, cz_shape_numel(&entry->shape), err));
    }
    return CZ_OK;
}

static cz_status verify_shard(reader *r, cz_shard_kind kind, size_t rank, cz_error *err)
{
    CZ_TRY(select_shard(r, kind, rank, err));
    return cz_shard_verify(r->shards[kind], err);
}

static cz_status verify(void *context, cz_audit *audit, cz_error *err)
{
    reader *r = context;
    const cz_manifest *manifest = &r->manifest;
    for (cz_shard_kind kind = 0; kind < CZ_N_SHARD_KINDS; kind++) {
        for (size_t rank = 0; rank < manifest->n_ranks; rank++) {
            const cz_shard_layout *layout = cz_rank_layout(manifest, kind, rank);
            if (layout->numel == 0 || !cz_audit_takes(audit))
                continue;
            audit->nbytes += layout->file_nbytes;
            CZ_TRY(cz_audit_note(audit, verify_shard(r, kind, rank, err), err));
        }
    }
    for (size_t i = 0; i < manifest->n_files; i++) {
        const cz_manifest_file *file = &manifest->files[i];
        if (!cz_audit_takes(audit))
            continue;
        audit->nbytes += file->nbytes;
        CZ_TRY(cz_audit_note(audit, cz_attachment_verify(r->fs, r->dir, file, err), err));
    }
    return CZ_OK;
}

static void park(void *context)
{
    reader *r = context;
    for (cz_shard_kind kind = 0; kind < CZ_N_SHARD_KINDS; kind++) {
        cz_shard_close(r->shards[kind]);
        r->shards[kind] = NULL;
    }
}

static void close_reader(void *context)
{
    reader *r = context;
    park(r);
    cz_table_close(r->buffers);
    cz_manifest_clear(&r->manifest);
    free(r);
}

/* Adds a tensor under `name`: its weight, and under its first name its moments too. */
static cz_status add_parameter(reader *r, size_t index, const char *name, cz_error *err)
{
    const cz_manifest_tensor *tensor = &r->manifest.tensors[index];
    const cz_manifest_flat *flat = &r->manifest.flats[tensor->flat];
    const cz_shard_kind kind = flat->kind;
    const cz_shard_layout *layout = cz_stage_layout(&r->manifest, kind, flat->pipeline_stage);
    cz_entry entry = CZ_ENTRY_INIT;
    entry.name = name;
    entry.kind = kind == CZ_SHARD_STATE ? CZ_KIND_TRAINABLE : CZ_KIND_FROZEN;
    entry.dtype = layout->dtype;
    entry.shape = tensor->shape;
    entry.tied_to = name == tensor->name ? NULL : tensor->name;
    entry.key = index;
    entry.origin = kind == CZ_SHARD_STATE ? "fp32 masters" : "frozen shards";
    entry.n_updates = tensor->n_updates;
    const size_t n_roles = entry.tied_to || r->skips_moments ? 1 : cz_shard_n_datasets(layout);
    for (entry.role = 0; entry.role < n_roles; entry.role++)
        CZ_TRY(cz_table_add(r->table, &entry, err));
    return CZ_OK;
}

static cz_status add_buffers(reader *r, const cz_manifest_file *file, cz_error *err)
{
    char *path = NULL;
    CZ_TRY(cz_attachment_verify(r->fs, r->dir, file, err));
    CZ_TRY(cz_join(r->dir, file->name, &path, err));
    const cz_status status = cz_safetensors_open(r->fs, path, &r->buffers, err);
    free(path);
    CZ_TRY(status);
    for (size_t i = 0; i < cz_table_n_entries(r->buffers); i++) {
        cz_entry entry = *cz_table_entry(r->buffers, i);
        entry.kind = CZ_KIND_BUFFER;
        entry.key = i;
        entry.origin = "buffers";
        CZ_TRY(cz_table_add(r->table, &entry, err));
    }
    return CZ_OK;
}

static cz_status add_entries(reader *r, cz_error *err)
{
    const cz_manifest *manifest = &r->manifest;
    for (size_t i = 0; i < manifest->n_tensors; i++)
        CZ_TRY(add_parameter(r, i, manifest->tensors[i].name, err));
    for (size_t i = 0; i < manifest->n_ties; i++)
        CZ_TRY(add_parameter(r, manifest->ties[i].tensor, manifest->ties[i].name, err));
    for (size_t i = 0; i < manifest->n_files; i++) {
        if (strcmp(manifest->files[i].name, CZ_BUFFERS_NAME) == 0)
            return add_buffers(r, &manifest->files[i], err);
    }
    return CZ_OK;
}

static cz_status list_left_out(const cz_manifest *manifest, cz_ckpt *ckpt, cz_error *err)
{
    if (manifest->n_left_out > 0)
        CZ_TRY(CZ_NEW(ckpt->missing_checksums, manifest->n_left_out, err));
    for (size_t i = 0; i < manifest->n_left_out; i++) {
        const cz_manifest_left_out *tensor = &manifest->left_out[i];
        CZ_TRY(cz_names_add(&ckpt->missing, tensor->name, err));
        CZ_TRY(cz_names_add(&ckpt->missing_firsts, tensor->first_name, err));
        ckpt->missing_checksums[i] = tensor->checksum;
    }
    return CZ_OK;
}

static const char *find_doubt(const cz_manifest *manifest)
{
    for (size_t i = 0; i < manifest->n_files; i++) {
        if (strcmp(manifest->files[i].name, QUANTIZED_NAME) == 0)
            return "the model had quantized layers, whose weights no checkpoint holds";
    }
    return NULL;
}

bool cz_native_is_tag(const cz_fs *fs, const char *dir)
{
    return cz_holds_file(fs, dir, CZ_MANIFEST_NAME);
}

cz_status cz_native_read(cz_ckpt *ckpt, cz_error *err)
{
    reader *r = NULL;
    CZ_TRY(CZ_NEW(r, 1, err));
    *r = (reader){.fs = ckpt->fs, .dir = ckpt->dir, .skips_moments = ckpt->options.skip_moments};
    const cz_source source = {sizeof source, ckpt->dir, r, read_entry, close_reader};
    CZ_TRY(cz_table_create(&source, &ckpt->table, err));
    r->table = ckpt->table;
    cz_table_set_hooks(
        r->table,
        &(cz_table_hooks){.walk = walk, .verify = verify, .park = park, .checks_reads = true});

    const cz_manifest *manifest = &r->manifest;
    CZ_TRY(cz_manifest_read(r->fs, r->dir, &r->manifest, err));
    ckpt->doubt = find_doubt(manifest);
    ckpt->names_all = !ckpt->doubt;
    ckpt->stage = manifest->zero_stage;
    ckpt->n_pipeline_stages = manifest->n_stages;
    ckpt->n_ranks = manifest->n_ranks;
    ckpt->run = manifest->run;
    ckpt->files = manifest->files;
    ckpt->n_files = manifest->n_files;
    ckpt->save_id = manifest->save_id;
    ckpt->config = manifest->read_config;
    ckpt->user_state = manifest->user_state;
    snprintf(ckpt->writer, sizeof ckpt->writer, "czero");
    CZ_TRY(list_left_out(manifest, ckpt, err));
    return add_entries(r, err);
}
