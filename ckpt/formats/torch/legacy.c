/* The container before PyTorch 1.6, which has no checksums: five pickles, then each storage as its
 * count of elements in 8 bytes and its data. */
#include <string.h>

#include "ckpt/formats/torch/containers.h"
#include "ckpt/formats/torch/pickle.h"
#include "core/memory.h"
#include "core/name_map.h"

#define VERSION 1001
#define WHOLE_FILE 0 /* The record from which the pickles are read. */

typedef struct legacy {
    cz_records *records;
    const char *path;
    size_t position;
    cz_arena scratch; /* The keys, and the values of all the pickles but the main one. */
    cz_name_map by_key;
    size_t *numels; /* By record. */
    size_t numels_capacity;
} legacy;

/* A storage's place is not known yet when the pickle names it. */
static cz_status note_storage(void *state, const char *key, size_t width, size_t numel,
                              size_t *record, cz_error *err)
{
    legacy *file = state;
    const size_t nbytes = numel * width;
    if (cz_name_map_get(&file->by_key, key, record)) {
        if (file->records->items[*record].nbytes < nbytes)
            return cz_fail(err, CZ_ERR_FORMAT, "the storage \"%s\" has two sizes", key);
        return CZ_OK;
    }
    *record = file->records->count;
    const char *kept_key = cz_arena_text(&file->scratch, key, strlen(key), err);
    if (!kept_key)
        return CZ_ERR_MEMORY;
    CZ_TRY(cz_name_map_put(&file->by_key, kept_key, *record, err));
    CZ_TRY(CZ_RESERVE(file->numels, file->numels_capacity, *record + 1, err));
    file->numels[*record] = numel;
    return cz_records_add(file->records,
                          &(cz_storage_record){.nbytes = nbytes, .packed_nbytes = nbytes}, err);
}

static cz_status read_small_pickle(legacy *file, const cz_value **out, cz_error *err)
{
    return cz_pickle_read(file->records, WHOLE_FILE, &file->position, NULL, &file->scratch, out,
                          err);
}

/* The third pickle tells the writer's byte order, but the data is little-endian regardless. */
static cz_status read_preamble(legacy *file, cz_error *err)
{
    const cz_value *value = NULL;
    size_t version = 0;
    CZ_TRY(read_small_pickle(file, &value, err));
    CZ_TRY(read_small_pickle(file, &value, err));
    if (!cz_value_size(value, &version) || version != VERSION)
        return cz_fail(err, CZ_ERR_FORMAT,
                       "%s is damaged: it lacks torch.save()'s version" CZ_TORCH_DAMAGED,
                       file->path);
    return read_small_pickle(file, &value, err);
}

static cz_status mismatched(const legacy *file, cz_error *err)
{
    return cz_fail(
        err, CZ_ERR_FORMAT,
        "%s is damaged: its storages are not those that its pickle names" CZ_TORCH_DAMAGED,
        file->path);
}

static cz_status place_storage(legacy *file, const char *key, cz_error *err)
{
    size_t index = 0;
    if (!key || !cz_name_map_get(&file->by_key, key, &index) ||
        file->records->items[index].offset != 0)
        return mismatched(file, err);
    cz_storage_record *record = &file->records->items[index];
    const size_t file_nbytes = cz_file_nbytes(file->records->file);
    char count[8];
    record->offset = file->position + sizeof count;
    if (record->offset + record->nbytes > file_nbytes)
        return cz_fail(err, CZ_ERR_FORMAT,
                       "%s is cut short: it has %zu bytes, and needs at least %zu" CZ_TORCH_DAMAGED,
                       file->path, file_nbytes, record->offset + record->nbytes);
    CZ_TRY(cz_file_read(file->records->file, file->position, count, sizeof count, err));
    if (cz_little_endian(count, sizeof count) != file->numels[index])
        return mismatched(file, err);
    file->position = record->offset + record->nbytes;
    return CZ_OK;
}

static cz_status place_storages(legacy *file, cz_error *err)
{
    const cz_value *keys = NULL;
    CZ_TRY(read_small_pickle(file, &keys, err));
    if (cz_value_count(keys) != file->by_key.n_names)
        return mismatched(file, err);
    for (size_t i = 0; i < cz_value_count(keys); i++)
        CZ_TRY(place_storage(file, cz_value_text(cz_value_item(keys, i)), err));
    return CZ_OK;
}

cz_status cz_torch_read_legacy(cz_records *records, cz_arena *arena, const cz_value **root,
                               cz_error *err)
{
    legacy file = {.records = records, .path = cz_file_path(records->file)};
    const cz_storage_finder finder = {note_storage, &file};
    const size_t nbytes = cz_file_nbytes(records->file);
    cz_status status;

    CZ_TRY(cz_records_add(records, &(cz_storage_record){.nbytes = nbytes, .packed_nbytes = nbytes},
                          err));
    CZ_TRY_CLEANUP(read_preamble(&file, err));
    CZ_TRY_CLEANUP(cz_pickle_read(records, WHOLE_FILE, &file.position, &finder, arena, root, err));
    status = place_storages(&file, err);

cleanup:
    free(file.numels);
    cz_name_map_clear(&file.by_key);
    cz_arena_clear(&file.scratch);
    return status;
}
