#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "ckpt/formats/native/manifest.h"
#include "core/dtype.h"
#include "core/folders.h"
#include "core/json.h"

/* Text that is being appended to. The first failure sticks, and makes later calls do nothing. */
typedef struct writer {
    cz_string json;
    cz_status status;
    cz_error *err;
    bool first; /* No member has followed the last opening bracket. */
    int depth;
} writer;

#define PUT(w, ...)                                                                                \
    ((w)->status =                                                                                 \
         (w)->status == CZ_OK ? cz_string_format(&(w)->json, (w)->err, __VA_ARGS__) : (w)->status)

static void put_quoted(writer *w, const char *text)
{
    if (w->status == CZ_OK)
        w->status = cz_json_quote(&w->json, text, w->err);
}

/* Starts a line for a member, or with a NULL key, for an element of an array. */
static void put_key(writer *w, const char *key)
{
    PUT(w, "%s\n%*s", w->first ? "" : ",", 2 * w->depth, "");
    w->first = false;
    if (key) {
        put_quoted(w, key);
        PUT(w, ": ");
    }
}

static void open_member(writer *w, const char *key, char bracket)
{
    put_key(w, key);
    PUT(w, "%c", bracket);
    w->first = true;
    w->depth++;
}

static void close_member(writer *w, char bracket)
{
    w->depth--;
    if (!w->first)
        PUT(w, "\n%*s", 2 * w->depth, "");
    PUT(w, "%c", bracket);
    w->first = false;
}

static void put_count(writer *w, const char *key, uint64_t count)
{
    put_key(w, key);
    PUT(w, "%" PRIu64, count);
}

static void put_double(writer *w, const char *key, double value)
{
    put_key(w, key);
    PUT(w, "%s", cz_double_text(value).text);
}

static void put_text(writer *w, const char *key, const char *text)
{
    put_key(w, key);
    put_quoted(w, text);
}

/* Indents a value that is JSON already. */
static void put_json(writer *w, const char *key, const char *json)
{
    put_key(w, key);
    for (const char *line = json; *line;) {
        const size_t length = strcspn(line, "\n");
        PUT(w, "%.*s", (int)length, line);
        line += length + (line[length] != '\0');
        if (*line)
            PUT(w, "\n%*s", 2 * w->depth, "");
    }
}

/* As a string, since a JSON number keeps only 53 bits. */
static void put_id(writer *w, const char *key, uint64_t id)
{
    put_key(w, key);
    PUT(w, "\"%016" PRIx64 "\"", id);
}

static void put_progress(writer *w, const cz_manifest *manifest)
{
    put_count(w, "step", manifest->run.n_steps);
    put_count(w, "skipped_steps", manifest->run.n_skipped);
    put_count(w, "schedule_step", manifest->run.n_updates);
    open_member(w, "loss_scale", '{');
    put_double(w, "scale", manifest->run.loss_scale);
    put_count(w, "clean_steps", manifest->run.n_clean_steps);
    put_count(w, "hysteresis", manifest->run.hysteresis);
    close_member(w, '}');
}

static cz_shard_kind kind_of(const cz_manifest *manifest, const cz_manifest_tensor *tensor)
{
    return manifest->flats[tensor->flat].kind;
}

static void put_shapes(writer *w, const char *key, const cz_manifest *manifest, cz_shard_kind kind,
                       size_t group)
{
    open_member(w, key, '{');
    for (size_t i = 0; i < manifest->n_tensors; i++) {
        const cz_manifest_tensor *tensor = &manifest->tensors[i];
        if (kind_of(manifest, tensor) == kind && tensor->group == group) {
            put_key(w, tensor->name);
            PUT(w, "%s", cz_shape_text(&tensor->shape).text);
        }
    }
    close_member(w, '}');
}

static void put_tensors(writer *w, const cz_manifest *manifest)
{
    open_member(w, "groups", '[');
    for (size_t i = 0; i < manifest->n_groups; i++) {
        open_member(w, NULL, '{');
        put_double(w, "rate_factor", manifest->groups[i].rate_factor);
        put_double(w, "decay_factor", manifest->groups[i].decay_factor);
        close_member(w, '}');
    }
    close_member(w, ']');

    open_member(w, "param_shapes", '[');
    for (size_t group = 0; group < manifest->n_groups; group++)
        put_shapes(w, NULL, manifest, CZ_SHARD_STATE, group);
    close_member(w, ']');
    put_shapes(w, "frozen_param_shapes", manifest, CZ_SHARD_FROZEN, 0);

    open_member(w, "ties", '{');
    for (size_t i = 0; i < manifest->n_ties; i++)
        put_text(w, manifest->ties[i].name, manifest->tensors[manifest->ties[i].tensor].name);
    close_member(w, '}');

    open_member(w, "step_counts", '{');
    for (size_t i = 0; i < manifest->n_tensors; i++) {
        if (kind_of(manifest, &manifest->tensors[i]) == CZ_SHARD_STATE)
            put_count(w, manifest->tensors[i].name, manifest->tensors[i].n_updates);
    }
    close_member(w, '}');
}

static void put_left_out(writer *w, const cz_manifest *manifest)
{
    put_key(w, "froze_trained");
    PUT(w, "%s", manifest->run.froze_trained ? "true" : "false");
    open_member(w, "left_out", '{');
    for (size_t i = 0; i < manifest->n_left_out; i++) {
        const cz_manifest_left_out *tensor = &manifest->left_out[i];
        open_member(w, tensor->name, '{');
        put_text(w, "first_name", tensor->first_name);
        put_count(w, "checksum", tensor->checksum);
        close_member(w, '}');
    }
    close_member(w, '}');
}

static void put_flats(writer *w, const cz_manifest *manifest)
{
    const cz_manifest_tensor *tensor = manifest->tensors;
    const cz_manifest_tensor *end = tensor + manifest->n_tensors;
    open_member(w, "spans", '[');
    for (size_t i = 0; i < manifest->n_flats; i++) {
        const cz_manifest_flat *flat = &manifest->flats[i];
        open_member(w, NULL, '{');
        put_count(w, "unit", flat->unit);
        put_count(w, "pipeline_stage", flat->pipeline_stage);
        put_text(w, "shards", cz_shard_kind_name(flat->kind));
        put_count(w, "share_numel", flat->shard_numel);
        put_count(w, "share_offset", flat->shard_offset);
        open_member(w, "tensors", '{');
        for (; tensor < end && tensor->flat == i; tensor++)
            put_count(w, tensor->name, tensor->offset);
        close_member(w, '}');
        close_member(w, '}');
    }
    close_member(w, ']');
}

static void put_shards(writer *w, const cz_manifest *manifest, cz_shard_kind kind, size_t stage)
{
    const cz_shard_layout *layout = cz_stage_layout(manifest, kind, stage);
    const size_t n_ranks = cz_stage_n_ranks(manifest);
    open_member(w, cz_shard_kind_name(kind), '{');
    put_text(w, "dtype", cz_dtype_name(layout->dtype));
    put_count(w, "numel", layout->numel);
    if (layout->numel > 0) {
        put_count(w, "file_nbytes", layout->file_nbytes);
        open_member(w, "offsets", '{');
        put_count(w, "ids", layout->ids_offset);
        put_count(w, "crc32", layout->crcs_offset);
        for (cz_role role = 0; role < cz_shard_n_datasets(layout); role++)
            put_count(w, cz_shard_dataset_name(kind, role), layout->data_offsets[role]);
        close_member(w, '}');
        open_member(w, "checksums", '[');
        for (size_t rank = stage * n_ranks; rank < (stage + 1) * n_ranks; rank++)
            put_count(w, NULL, manifest->checksums[kind][rank]);
        close_member(w, ']');
    }
    close_member(w, '}');
}

static void put_files(writer *w, const cz_manifest *manifest)
{
    open_member(w, "shards", '[');
    for (size_t stage = 0; stage < manifest->n_stages; stage++) {
        open_member(w, NULL, '{');
        for (cz_shard_kind kind = 0; kind < CZ_N_SHARD_KINDS; kind++)
            put_shards(w, manifest, kind, stage);
        close_member(w, '}');
    }
    close_member(w, ']');

    open_member(w, "files", '{');
    for (size_t i = 0; i < manifest->n_files; i++) {
        open_member(w, manifest->files[i].name, '{');
        put_count(w, "nbytes", manifest->files[i].nbytes);
        put_count(w, "checksum", manifest->files[i].crc);
        close_member(w, '}');
    }
    close_member(w, '}');
}

cz_status cz_manifest_write(const cz_fs *fs, const char *dir, const cz_manifest *manifest,
                            cz_error *err)
{
    writer w = {.err = err, .first = true, .depth = 1};
    PUT(&w, "{");
    put_text(&w, "format", "czero");
    put_count(&w, "format_version", CZ_FORMAT_VERSION);
    put_id(&w, "run_id", manifest->run.run_id);
    put_id(&w, "save_id", manifest->save_id);
    if (manifest->tag)
        put_text(&w, "tag", manifest->tag);
    put_count(&w, "sequence", manifest->sequence);
    put_count(&w, "ranks", manifest->n_ranks);
    put_count(&w, "stage", (uint64_t)manifest->zero_stage);
    put_text(&w, "weight_dtype", cz_dtype_name(manifest->run.weight_dtype));
    put_progress(&w, manifest);
    put_tensors(&w, manifest);
    put_left_out(&w, manifest);
    put_flats(&w, manifest);
    put_files(&w, manifest);
    put_json(&w, "config", manifest->config);
    put_text(&w, "user_state", manifest->user_state);
    put_key(&w, NULL);
    PUT(&w, CZ_MANIFEST_TRAILER, cz_crc32(0, w.json.data, w.json.length));

    char *path = NULL;
    cz_status status = w.status;
    if (status == CZ_OK)
        status = cz_join(dir, CZ_MANIFEST_NAME, &path, err);
    if (status == CZ_OK)
        status = cz_write_bytes(fs, path, w.json.data, w.json.length, err);
    free(path);
    free(w.json.data);
    return status;
}
