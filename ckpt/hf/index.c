#include "ckpt/hf/index.h"

#include <string.h>

#include "ckpt/formats/detect.h"
#include "ckpt/table/view.h"
#include "core/json.h"
#include "core/memory.h"
#include "core/name_map.h"
#include "core/numbers.h"

/* Room for about 600,000 tensors. */
#define MAX_INDEX_NBYTES (64 * CZ_MIB)

#define MIXED "; the files are not of one model: download or export it again"

typedef struct model_index {
    const char *path;
    cJSON *root;
    const cJSON *weight_map;
    cz_names shards;      /* In the order of their first mention. */
    cz_name_map shard_of; /* By tensor. */
} model_index;

static void clear_index(model_index *index)
{
    cz_name_map_clear(&index->shard_of);
    cz_names_clear(&index->shards);
    cJSON_Delete(index->root);
}

static cz_status add_tensor(model_index *index, cz_name_map *numbers, const cJSON *item,
                            cz_error *err)
{
    const char *file = cJSON_GetStringValue(item);
    if (!file || !cz_is_plain_name(file))
        return cz_fail(err, CZ_ERR_FORMAT,
                       "%s: the place of \"%s\" is not the name of a file beside the index; "
                       "download or export the model again",
                       index->path, item->string);
    size_t shard = index->shards.count;
    if (!cz_name_map_get(numbers, file, &shard)) {
        CZ_TRY(cz_name_map_put(numbers, file, shard, err));
        CZ_TRY(cz_names_add(&index->shards, file, err));
    }
    return cz_name_map_put(&index->shard_of, item->string, shard, err);
}

/* Clear the index also after a failure. */
static cz_status read_index(const cz_fs *fs, model_index *index, cz_error *err)
{
    CZ_TRY(cz_json_load(fs, index->path, MAX_INDEX_NBYTES, &index->root, err));
    index->weight_map = cz_json_get(index->root, "weight_map");
    if (!index->weight_map || !cJSON_IsObject(index->weight_map) || !index->weight_map->child)
        return cz_fail(
            err, CZ_ERR_FORMAT,
            "%s names no tensors in a \"weight_map\"; download or export the model again",
            index->path);
    cz_name_map numbers = {0};
    cz_status status = CZ_OK;
    for (const cJSON *item = index->weight_map->child; item && status == CZ_OK; item = item->next)
        status = add_tensor(index, &numbers, item, err);
    cz_name_map_clear(&numbers);
    return status;
}

cz_status cz_weights_list_shards(const cz_fs *fs, const char *index_path, cz_names *out,
                                 cz_error *err)
{
    model_index index = {.path = index_path};
    const cz_status status = read_index(fs, &index, err);
    *out = index.shards;
    index.shards = (cz_names){0};
    clear_index(&index);
    return status;
}

static cz_status show_shard(const cz_fs *fs, const model_index *index, const char *dir,
                            size_t number, cz_view *view, cz_error *err)
{
    char *path = NULL;
    cz_table *shard = NULL;
    CZ_TRY(cz_join(dir, index->shards.names[number], &path, err));
    const cz_status status = cz_weights_open_file(fs, path, &shard, err);
    free(path);
    cz_error_prefix(status, err, "a shard of %s", index->path);
    CZ_TRY(status);
    CZ_TRY(cz_view_attach(view, shard, true, err));
    for (size_t i = 0; i < cz_table_n_entries(shard); i++) {
        const cz_entry *entry = cz_table_entry(shard, i);
        size_t listed_in = 0;
        if (!cz_name_map_get(&index->shard_of, entry->name, &listed_in) || listed_in != number)
            return cz_fail(err, CZ_ERR_FORMAT, "%s holds \"%s\", which %s does not put there" MIXED,
                           cz_table_name(shard), entry->name, index->path);
        CZ_TRY(cz_view_show(view, entry, entry->name, NULL, err));
    }
    return CZ_OK;
}

static cz_status check_all_found(const model_index *index, const cz_table *table, cz_error *err)
{
    for (const cJSON *item = index->weight_map->child; item; item = item->next) {
        if (!cz_table_find(table, item->string, CZ_ROLE_WEIGHT))
            return cz_fail(err, CZ_ERR_FORMAT, "%s puts \"%s\" in %s, which does not hold it" MIXED,
                           index->path, item->string, item->valuestring);
    }
    return CZ_OK;
}

cz_status cz_index_open(const cz_fs *fs, const char *path, cz_table **out, cz_error *err)
{
    model_index index = {.path = path};
    char *dir = NULL;
    cz_view *view = NULL;
    cz_table *table = NULL;
    cz_status status;

    CZ_TRY_CLEANUP(read_index(fs, &index, err));
    CZ_TRY_CLEANUP(cz_parent_folder(path, &dir, err));
    CZ_TRY_CLEANUP(cz_view_create(path, &view, &table, err));
    for (size_t i = 0; i < index.shards.count; i++)
        CZ_TRY_CLEANUP(show_shard(fs, &index, dir, i, view, err));
    CZ_TRY_CLEANUP(check_all_found(&index, table, err));
    *out = table;
    table = NULL;

cleanup:
    cz_table_close(table);
    free(dir);
    clear_index(&index);
    return status;
}

cz_status cz_weights_shard_paths(const cz_fs *fs, const char *path, cz_names *out, cz_error *err)
{
    if (!cz_ends_with(path, CZ_INDEX_SUFFIX))
        return CZ_OK;
    char *dir = NULL;
    CZ_TRY(cz_parent_folder(path, &dir, err));
    cz_status status = cz_weights_list_shards(fs, path, out, err);
    for (size_t i = 0; i < out->count && status == CZ_OK; i++) {
        char *name = out->names[i];
        status = cz_join(dir, name, &out->names[i], err);
        free(name);
    }
    free(dir);
    return status;
}
