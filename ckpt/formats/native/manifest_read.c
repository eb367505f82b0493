#include <math.h>
#include <stdio.h>
#include <string.h>

#include "ckpt/formats/native/manifest.h"
#include "core/comm/comm.h"
#include "core/dtype.h"
#include "core/folders.h"
#include "core/json.h"
#include "core/memory.h"

#define MAX_MANIFEST_NBYTES (256 * CZ_MIB)

/* The readers below note the first field that is missing or wrong, and then give harmless values,
 * so that their callers need to check only once in a while. */
typedef struct reader {
    const char *path;
    const char *bad_field;
    cz_error *err;
} reader;

static bool require(reader *r, bool holds, const char *field)
{
    if (!holds && !r->bad_field)
        r->bad_field = field;
    return holds;
}

static cz_status verdict(const reader *r)
{
    if (!r->bad_field)
        return CZ_OK;
    return cz_fail(r->err, CZ_ERR_FORMAT, "%s: \"%s\" is missing or wrong" CZ_RESTORE_HINT, r->path,
                   r->bad_field);
}

static size_t as_count(reader *r, const cJSON *value, const char *field, size_t limit)
{
    size_t count = 0;
    return require(r, cz_json_size(value, &count) && count <= limit, field) ? count : 0;
}

static size_t get_count(reader *r, const cJSON *object, const char *key, size_t limit)
{
    return as_count(r, cz_json_get(object, key), key, limit);
}

static double get_double(reader *r, const cJSON *object, const char *key)
{
    const double value = cJSON_GetNumberValue(cz_json_get(object, key));
    return require(r, isfinite(value), key) ? value : 0;
}

static const char *get_text(reader *r, const cJSON *object, const char *key)
{
    const char *text = cJSON_GetStringValue(cz_json_get(object, key));
    require(r, text != NULL, key);
    return text ? text : "";
}

static uint64_t get_id(reader *r, const cJSON *object, const char *key)
{
    const char *text = get_text(r, object, key);
    require(r, strlen(text) == 16 && strspn(text, "0123456789abcdef") == 16, key);
    return strtoull(text, NULL, 16);
}

static cz_dtype get_dtype(reader *r, const cJSON *object, const char *key)
{
    cz_dtype dtype = CZ_FP32;
    const bool known = cz_dtype_from_name(get_text(r, object, key), &dtype);
    return require(r, known && dtype <= CZ_FP16, key) ? dtype : CZ_FP32;
}

/* The first member of an object or element of an array, by `type`; NULL if there is none. */
static const cJSON *first_of(reader *r, const cJSON *value, int type, const char *field)
{
    const bool fits = value && (value->type & 0xff) == type;
    require(r, fits, field);
    return fits ? value->child : NULL;
}

static const cJSON *get_first(reader *r, const cJSON *object, const char *key, int type)
{
    return first_of(r, cz_json_get(object, key), type, key);
}

static size_t count_from(const cJSON *item)
{
    size_t count = 0;
    for (; item; item = item->next)
        count++;
    return count;
}

static void read_progress(reader *r, cz_manifest *manifest)
{
    const cJSON *root = manifest->tree;
    manifest->run.run_id = get_id(r, root, "run_id");
    manifest->save_id = get_id(r, root, "save_id");
    manifest->tag = cz_json_get(root, "tag") ? get_text(r, root, "tag") : NULL;
    manifest->sequence = get_count(r, root, "sequence", SIZE_MAX);
    manifest->n_ranks = get_count(r, root, "ranks", CZ_MAX_RANKS);
    require(r, manifest->n_ranks > 0, "ranks");
    manifest->zero_stage = (int)get_count(r, root, "stage", 3);
    manifest->run.weight_dtype = get_dtype(r, root, "weight_dtype");
    manifest->run.n_steps = get_count(r, root, "step", SIZE_MAX);
    manifest->run.n_skipped = get_count(r, root, "skipped_steps", manifest->run.n_steps);
    manifest->run.n_updates = get_count(r, root, "schedule_step", SIZE_MAX);
    manifest->user_state = get_text(r, root, "user_state");

    const cJSON *loss_scale = cz_json_get(root, "loss_scale");
    manifest->run.loss_scale = get_double(r, loss_scale, "scale");
    require(r, manifest->run.loss_scale > 0, "scale");
    manifest->run.n_clean_steps = get_count(r, loss_scale, "clean_steps", SIZE_MAX);
    manifest->run.hysteresis = get_count(r, loss_scale, "hysteresis", SIZE_MAX);
}

static cz_status read_layout(reader *r, cz_manifest *manifest, const cJSON *json,
                             cz_shard_kind kind, size_t stage)
{
    cz_shard_layout *layout = cz_stage_layout(manifest, kind, stage);
    layout->kind = kind;
    layout->dtype = get_dtype(r, json, "dtype");
    layout->numel = get_count(r, json, "numel", CZ_MAX_NUMEL);
    if (layout->numel == 0)
        return verdict(r);

    layout->file_nbytes = get_count(r, json, "file_nbytes", SIZE_MAX);
    require(r, layout->numel * cz_dtype_nbytes(layout->dtype) <= layout->file_nbytes, "numel");
    const cJSON *offsets = cz_json_get(json, "offsets");
    layout->lacks_moments = !cz_json_get(offsets, "exp_avg") && kind == CZ_SHARD_STATE;
    layout->ids_offset = get_count(r, offsets, "ids", layout->file_nbytes);
    layout->crcs_offset = get_count(r, offsets, "crc32", layout->file_nbytes);
    for (cz_role role = 0; role < cz_shard_n_datasets(layout); role++)
        layout->data_offsets[role] =
            get_count(r, offsets, cz_shard_dataset_name(kind, role), layout->file_nbytes);

    const cJSON *item = get_first(r, json, "checksums", cJSON_Array);
    require(r, count_from(item) == cz_stage_n_ranks(manifest), "checksums");
    CZ_TRY(verdict(r));
    for (size_t rank = stage * cz_stage_n_ranks(manifest); item; item = item->next)
        manifest->checksums[kind][rank++] = (uint32_t)as_count(r, item, "checksums", UINT32_MAX);
    return verdict(r);
}

static cz_status read_shards(reader *r, cz_manifest *manifest)
{
    const cJSON *json = get_first(r, manifest->tree, "shards", cJSON_Array);
    const size_t count = count_from(json);
    if (!require(r, count > 0 && count <= CZ_MAX_PIPELINE_STAGES && manifest->n_ranks % count == 0,
                 "shards"))
        return verdict(r);
    manifest->n_stages = count;
    CZ_TRY(CZ_NEW(manifest->layouts, count * CZ_N_SHARD_KINDS, r->err));
    for (cz_shard_kind kind = 0; kind < CZ_N_SHARD_KINDS; kind++)
        CZ_TRY(CZ_NEW(manifest->checksums[kind], manifest->n_ranks, r->err));
    for (size_t stage = 0; json; json = json->next, stage++) {
        for (cz_shard_kind kind = 0; kind < CZ_N_SHARD_KINDS; kind++)
            CZ_TRY(
                read_layout(r, manifest, cz_json_get(json, cz_shard_kind_name(kind)), kind, stage));
    }
    return CZ_OK;
}

static cz_manifest_flat read_flat(reader *r, const cz_manifest *manifest, const cJSON *json)
{
    const char *shards = get_text(r, json, "shards");
    cz_manifest_flat flat = {.kind = CZ_SHARD_STATE};
    if (strcmp(shards, cz_shard_kind_name(CZ_SHARD_FROZEN)) == 0)
        flat.kind = CZ_SHARD_FROZEN;
    require(r, strcmp(shards, cz_shard_kind_name(flat.kind)) == 0, "shards");

    flat.pipeline_stage = get_count(r, json, "pipeline_stage", manifest->n_stages - 1);
    const size_t numel = cz_stage_layout(manifest, flat.kind, flat.pipeline_stage)->numel;
    flat.unit = get_count(r, json, "unit", SIZE_MAX);
    flat.shard_offset = get_count(r, json, "share_offset", numel);
    flat.shard_numel = get_count(r, json, "share_numel", numel - flat.shard_offset);
    require(r, flat.shard_numel <= SIZE_MAX / manifest->n_ranks, "share_numel");
    return flat;
}

/* Flat parameters name the tensors. Their shapes are invalid until read_shapes() finds them. */
static cz_status read_flats(reader *r, cz_manifest *manifest)
{
    const cJSON *json = get_first(r, manifest->tree, "spans", cJSON_Array);
    size_t capacity = 0;
    CZ_TRY(CZ_NEW(manifest->flats, count_from(json), r->err));
    for (; json; json = json->next, manifest->n_flats++) {
        manifest->flats[manifest->n_flats] = read_flat(r, manifest, json);
        for (const cJSON *item = get_first(r, json, "tensors", cJSON_Object); item;
             item = item->next) {
            const size_t index = manifest->n_tensors;
            require(r, !cz_name_map_get(&manifest->by_name, item->string, NULL), item->string);
            CZ_TRY(CZ_RESERVE(manifest->tensors, capacity, index + 1, r->err));
            CZ_TRY(cz_name_map_put(&manifest->by_name, item->string, index, r->err));
            manifest->tensors[manifest->n_tensors++] = (cz_manifest_tensor){
                .name = item->string,
                .shape = {.n_dims = SIZE_MAX},
                .flat = manifest->n_flats,
                .offset = as_count(r, item, item->string, CZ_MAX_NUMEL),
            };
        }
    }
    return verdict(r);
}

/* The tensor of that name, which must be in shard files of that kind, or else NULL. */
static cz_manifest_tensor *find_tensor(reader *r, cz_manifest *manifest, const char *name,
                                       cz_shard_kind kind)
{
    size_t index = 0;
    const bool found = cz_name_map_get(&manifest->by_name, name, &index) &&
                       manifest->flats[manifest->tensors[index].flat].kind == kind;
    return require(r, found, name) ? &manifest->tensors[index] : NULL;
}

static void read_shapes(reader *r, cz_manifest *manifest, const cJSON *item, cz_shard_kind kind,
                        size_t group)
{
    for (; item; item = item->next) {
        cz_manifest_tensor *tensor = find_tensor(r, manifest, item->string, kind);
        if (tensor && require(r, cz_json_shape(item, &tensor->shape), item->string))
            tensor->group = group;
    }
}

static cz_status read_groups(reader *r, cz_manifest *manifest)
{
    const cJSON *json = get_first(r, manifest->tree, "groups", cJSON_Array);
    const cJSON *shapes = get_first(r, manifest->tree, "param_shapes", cJSON_Array);
    require(r, count_from(shapes) == count_from(json), "param_shapes");
    CZ_TRY(CZ_NEW(manifest->groups, count_from(json), r->err));
    for (; json && shapes; json = json->next, shapes = shapes->next, manifest->n_groups++) {
        cz_manifest_group *group = &manifest->groups[manifest->n_groups];
        group->rate_factor = get_double(r, json, "rate_factor");
        group->decay_factor = get_double(r, json, "decay_factor");
        read_shapes(r, manifest, first_of(r, shapes, cJSON_Object, "param_shapes"), CZ_SHARD_STATE,
                    manifest->n_groups);
    }
    return verdict(r);
}

static cz_status read_tensors(reader *r, cz_manifest *manifest)
{
    const cJSON *root = manifest->tree;
    CZ_TRY(read_flats(r, manifest));
    CZ_TRY(read_groups(r, manifest));
    read_shapes(r, manifest, get_first(r, root, "frozen_param_shapes", cJSON_Object),
                CZ_SHARD_FROZEN, 0);
    for (const cJSON *item = get_first(r, root, "step_counts", cJSON_Object); item;
         item = item->next) {
        cz_manifest_tensor *tensor = find_tensor(r, manifest, item->string, CZ_SHARD_STATE);
        if (tensor)
            tensor->n_updates = as_count(r, item, item->string, SIZE_MAX);
    }
    for (size_t i = 0; i < manifest->n_tensors; i++) {
        const cz_manifest_tensor *tensor = &manifest->tensors[i];
        const size_t flat_numel =
            manifest->flats[tensor->flat].shard_numel * cz_stage_n_ranks(manifest);
        const bool fits = cz_shape_is_valid(&tensor->shape) &&
                          tensor->offset + cz_shape_numel(&tensor->shape) <= flat_numel;
        require(r, fits, tensor->name);
    }
    return verdict(r);
}

static cz_status read_ties(reader *r, cz_manifest *manifest)
{
    const cJSON *item = get_first(r, manifest->tree, "ties", cJSON_Object);
    CZ_TRY(CZ_NEW(manifest->ties, count_from(item), r->err));
    for (; item; item = item->next) {
        cz_manifest_tie *tie = &manifest->ties[manifest->n_ties++];
        const char *first_name = cJSON_GetStringValue(item);
        tie->name = item->string;
        require(r, first_name && cz_name_map_get(&manifest->by_name, first_name, &tie->tensor),
                item->string);
    }
    return verdict(r);
}

static cz_status read_left_out(reader *r, cz_manifest *manifest)
{
    const cJSON *froze_trained = cz_json_get(manifest->tree, "froze_trained");
    require(r, cJSON_IsBool(froze_trained), "froze_trained");
    manifest->run.froze_trained = cJSON_IsTrue(froze_trained);

    const cJSON *item = get_first(r, manifest->tree, "left_out", cJSON_Object);
    CZ_TRY(CZ_NEW(manifest->left_out, count_from(item), r->err));
    for (; item; item = item->next) {
        require(r, !cz_name_map_get(&manifest->by_name, item->string, NULL), item->string);
        manifest->left_out[manifest->n_left_out++] = (cz_manifest_left_out){
            .name = item->string,
            .first_name = get_text(r, item, "first_name"),
            .checksum = (uint32_t)get_count(r, item, "checksum", UINT32_MAX),
        };
    }
    return verdict(r);
}

static cz_status read_files(reader *r, cz_manifest *manifest)
{
    const cJSON *item = get_first(r, manifest->tree, "files", cJSON_Object);
    CZ_TRY(CZ_NEW(manifest->files, count_from(item), r->err));
    for (; item; item = item->next) {
        require(r, cz_is_plain_name(item->string), "files");
        manifest->files[manifest->n_files++] = (cz_manifest_file){
            .name = item->string,
            .nbytes = get_count(r, item, "nbytes", SIZE_MAX),
            .crc = (uint32_t)get_count(r, item, "checksum", UINT32_MAX),
        };
    }
    return verdict(r);
}

static bool has_true_trailer(const cz_string *text)
{
    char trailer[32];
    const size_t nbytes = (size_t)snprintf(trailer, sizeof trailer, CZ_MANIFEST_TRAILER, 0U);
    if (text->length < nbytes)
        return false;
    const size_t body_nbytes = text->length - nbytes;
    snprintf(trailer, sizeof trailer, CZ_MANIFEST_TRAILER, cz_crc32(0, text->data, body_nbytes));
    return memcmp(text->data + body_nbytes, trailer, nbytes) == 0;
}

/* The version comes first, since a later format may check itself in another way. */
static cz_status parse(reader *r, const cz_string *text, cz_manifest *manifest)
{
    const cz_status status =
        cz_json_parse(text->data, text->length, r->path, 1, &manifest->tree, r->err);
    if (status == CZ_ERR_FORMAT)
        return cz_fail(r->err, CZ_ERR_FORMAT, "%s is damaged: it is not JSON" CZ_RESTORE_HINT,
                       r->path);
    CZ_TRY(status);
    if (strcmp(get_text(r, manifest->tree, "format"), "czero") != 0)
        return cz_fail(r->err, CZ_ERR_FORMAT,
                       "%s is not the manifest of a czero checkpoint; check the path", r->path);
    const size_t version = get_count(r, manifest->tree, "format_version", SIZE_MAX);
    if (version > CZ_FORMAT_VERSION)
        return cz_fail(r->err, CZ_ERR_UNSUPPORTED,
                       "%s has format version %zu, and czero %s reads up to %d; upgrade czero",
                       r->path, version, cz_version(), CZ_FORMAT_VERSION);
    require(r, version > 0, "format_version");
    if (!has_true_trailer(text))
        return cz_fail(r->err, CZ_ERR_FORMAT,
                       "%s fails its checksum: it is damaged or was edited" CZ_RESTORE_HINT,
                       r->path);
    return verdict(r);
}

static cz_status keep_text(cz_manifest *manifest, const char **text, cz_error *err)
{
    CZ_TRY(cz_names_add(&manifest->texts, *text, err));
    *text = manifest->texts.names[manifest->texts.count - 1];
    return CZ_OK;
}

/* The tree takes several times the memory of all that was read from it. */
static cz_status drop_tree(cz_manifest *manifest, cz_error *err)
{
    cz_name_map_clear(&manifest->by_name);
    for (size_t i = 0; i < manifest->n_tensors; i++)
        CZ_TRY(keep_text(manifest, &manifest->tensors[i].name, err));
    for (size_t i = 0; i < manifest->n_ties; i++)
        CZ_TRY(keep_text(manifest, &manifest->ties[i].name, err));
    for (size_t i = 0; i < manifest->n_left_out; i++) {
        CZ_TRY(keep_text(manifest, &manifest->left_out[i].name, err));
        CZ_TRY(keep_text(manifest, &manifest->left_out[i].first_name, err));
    }
    for (size_t i = 0; i < manifest->n_files; i++)
        CZ_TRY(keep_text(manifest, &manifest->files[i].name, err));
    CZ_TRY(keep_text(manifest, &manifest->user_state, err));
    if (manifest->tag)
        CZ_TRY(keep_text(manifest, &manifest->tag, err));
    manifest->read_config = cJSON_DetachItemFromObjectCaseSensitive(manifest->tree, "config");
    cJSON_Delete(manifest->tree);
    manifest->tree = NULL;
    return CZ_OK;
}

cz_status cz_manifest_read(const cz_fs *fs, const char *dir, cz_manifest *out, cz_error *err)
{
    char *path = NULL;
    cz_string text = {0};
    cz_status status;

    CZ_TRY(cz_join(dir, CZ_MANIFEST_NAME, &path, err));
    reader r = {.path = path, .err = err};
    CZ_TRY_CLEANUP(cz_read_bytes(fs, path, MAX_MANIFEST_NBYTES, &text, err));
    CZ_TRY_CLEANUP(parse(&r, &text, out));
    free(text.data);
    text.data = NULL;
    read_progress(&r, out);
    CZ_TRY_CLEANUP(verdict(&r));
    CZ_TRY_CLEANUP(read_shards(&r, out));
    CZ_TRY_CLEANUP(read_tensors(&r, out));
    CZ_TRY_CLEANUP(read_ties(&r, out));
    CZ_TRY_CLEANUP(read_left_out(&r, out));
    CZ_TRY_CLEANUP(read_files(&r, out));
    status = drop_tree(out, err);

cleanup:
    free(text.data);
    free(path);
    return status;
}

void cz_manifest_clear(cz_manifest *manifest)
{
    cz_name_map_clear(&manifest->by_name);
    cJSON_Delete(manifest->tree);
    cJSON_Delete(manifest->read_config);
    cz_names_clear(&manifest->texts);
    for (cz_shard_kind kind = 0; kind < CZ_N_SHARD_KINDS; kind++)
        free(manifest->checksums[kind]);
    free(manifest->layouts);
    free(manifest->files);
    free(manifest->left_out);
    free(manifest->ties);
    free(manifest->tensors);
    free(manifest->flats);
    free(manifest->groups);
    *manifest = (cz_manifest){0};
}
