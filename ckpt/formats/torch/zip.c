/* The container since PyTorch 1.6: a zip with FOLDER/data.pkl, and FOLDER/data/KEY for each
 * storage. Sizes and checksums come from the directory at its end. */
#include <string.h>

#include "ckpt/formats/torch/containers.h"
#include "ckpt/formats/torch/limits.h"
#include "ckpt/formats/torch/pickle.h"
#include "core/folders.h"
#include "core/memory.h"
#include "core/name_map.h"

#define END_NBYTES 22
#define LOCATOR_NBYTES 20
#define END64_NBYTES 56
#define ENTRY_NBYTES 46
#define MAX_FIELD_NBYTES ((size_t)UINT16_MAX) /* Of a name, the extras or a comment. */
#define WINDOW_NBYTES (256 * CZ_KIB)          /* Holds any one entry. */
#define MAX_DIRECTORY_NBYTES (512 * CZ_MIB)
#define MAX_DEFLATE_RATIO 1032

enum {
    STORED = 0,
    DEFLATED = 8
};

typedef struct zip {
    cz_records *records;
    const char *path;
    size_t directory_begin;
    size_t directory_end;

    char *window;
    size_t window_begin;
    size_t window_end;

    cz_arena names;
    cz_name_map by_name;
    const char *pickle_name;
    cz_string wanted; /* The folder, then the rest of the name that was last looked up. */
    size_t folder_length;
} zip;

static cz_status bad_directory(const zip *z, cz_error *err)
{
    return cz_fail(err, CZ_ERR_FORMAT, "%s has a damaged zip directory" CZ_TORCH_DAMAGED, z->path);
}

/* Points at bytes of the file, which last until the next call. */
static cz_status view(zip *z, size_t offset, size_t nbytes, const char **out, cz_error *err)
{
    const size_t file_nbytes = cz_file_nbytes(z->records->file);
    if (offset > file_nbytes || nbytes > file_nbytes - offset)
        return bad_directory(z, err);
    if (offset < z->window_begin || offset + nbytes > z->window_end) {
        const size_t n_read = cz_min(WINDOW_NBYTES, file_nbytes - offset);
        CZ_TRY(cz_file_read(z->records->file, offset, z->window, n_read, err));
        z->window_begin = offset;
        z->window_end = offset + n_read;
    }
    *out = z->window + (offset - z->window_begin);
    return CZ_OK;
}

/* The end record is last, but for a comment. */
static cz_status find_end(zip *z, size_t *offset, cz_error *err)
{
    const size_t file_nbytes = cz_file_nbytes(z->records->file);
    const size_t nbytes = cz_min(file_nbytes, LOCATOR_NBYTES + END_NBYTES + MAX_FIELD_NBYTES);
    const char *tail = NULL;
    CZ_TRY(view(z, file_nbytes - nbytes, nbytes, &tail, err));
    for (size_t distance = END_NBYTES; distance <= nbytes; distance++) {
        const char *end = tail + nbytes - distance;
        if (memcmp(end, "PK\5\6", 4) == 0 &&
            END_NBYTES + cz_little_endian(end + 20, 2) <= distance) {
            *offset = file_nbytes - distance;
            return CZ_OK;
        }
    }
    return cz_fail(err, CZ_ERR_FORMAT,
                   "%s is cut short: its %zu bytes end without a zip directory" CZ_TORCH_DAMAGED,
                   z->path, file_nbytes);
}

static cz_status find_directory(zip *z, cz_error *err)
{
    size_t offset = 0;
    const char *bytes = NULL;
    CZ_TRY(find_end(z, &offset, err));
    CZ_TRY(view(z, offset, END_NBYTES, &bytes, err));
    size_t nbytes = cz_little_endian(bytes + 12, 4);
    z->directory_begin = cz_little_endian(bytes + 16, 4);

    if (offset >= LOCATOR_NBYTES)
        CZ_TRY(view(z, offset - LOCATOR_NBYTES, LOCATOR_NBYTES, &bytes, err));
    if (memcmp(bytes, "PK\6\7", 4) == 0) {
        CZ_TRY(view(z, cz_little_endian(bytes + 8, 8), END64_NBYTES, &bytes, err));
        if (memcmp(bytes, "PK\6\6", 4) != 0)
            return bad_directory(z, err);
        nbytes = cz_little_endian(bytes + 40, 8);
        z->directory_begin = cz_little_endian(bytes + 48, 8);
    }
    if (z->directory_begin > offset || nbytes > offset - z->directory_begin)
        return bad_directory(z, err);
    if (nbytes > MAX_DIRECTORY_NBYTES)
        return cz_fail(err, CZ_ERR_UNSUPPORTED,
                       "%s has a zip directory of more than the limit of %s; save it in shards",
                       z->path, cz_bytes_text(MAX_DIRECTORY_NBYTES).text);
    z->directory_end = z->directory_begin + nbytes;
    return CZ_OK;
}

/* The zip64 extra holds, in a fixed order, just those numbers that did not fit in 32 bits. */
static void widen(cz_storage_record *record, const char *extras, size_t nbytes)
{
    size_t *const numbers[] = {&record->nbytes, &record->packed_nbytes, &record->offset};
    for (size_t at = 0; at + 4 <= nbytes;) {
        const bool is_zip64 = cz_little_endian(extras + at, 2) == 1;
        const size_t end = cz_min(at + 4 + cz_little_endian(extras + at + 2, 2), nbytes);
        at += 4;
        for (size_t i = 0; is_zip64 && i < CZ_LENGTH(numbers) && at + 8 <= end; i++) {
            if (*numbers[i] == UINT32_MAX) {
                *numbers[i] = cz_little_endian(extras + at, 8);
                at += 8;
            }
        }
        at = end;
    }
}

static cz_status add_record(zip *z, const char *entry, const char *name, cz_error *err)
{
    const uint64_t method = cz_little_endian(entry + 10, 2);
    const bool is_encrypted = entry[8] & 1;
    if (is_encrypted || (method != STORED && method != DEFLATED))
        return cz_fail(err, CZ_ERR_UNSUPPORTED,
                       "%s is encrypted, or compressed with something other than deflate; zip it "
                       "again with `zip -0`, or use the file as PyTorch wrote it",
                       z->path);
    cz_storage_record record = {.offset = cz_little_endian(entry + 42, 4),
                                .nbytes = cz_little_endian(entry + 24, 4),
                                .packed_nbytes = cz_little_endian(entry + 20, 4),
                                .crc = (uint32_t)cz_little_endian(entry + 16, 4),
                                .has_header = true,
                                .is_deflated = method == DEFLATED};
    widen(&record, entry + ENTRY_NBYTES + cz_little_endian(entry + 28, 2),
          cz_little_endian(entry + 30, 2));
    const bool sizes_agree = record.is_deflated
                                 ? record.nbytes / MAX_DEFLATE_RATIO <= record.packed_nbytes
                                 : record.nbytes == record.packed_nbytes;
    if (!sizes_agree || record.offset > z->directory_begin ||
        record.packed_nbytes > z->directory_begin - record.offset ||
        cz_name_map_get(&z->by_name, name, NULL))
        return bad_directory(z, err);

    if (strcmp(cz_base_name(name), "data.pkl") == 0 &&
        (!z->pickle_name || strlen(name) < strlen(z->pickle_name)))
        z->pickle_name = name;
    CZ_TRY(cz_name_map_put(&z->by_name, name, z->records->count, err));
    return cz_records_add(z->records, &record, err);
}

static cz_status read_directory(zip *z, cz_error *err)
{
    size_t packed_nbytes = 0;
    for (size_t offset = z->directory_begin; offset < z->directory_end;) {
        const char *entry = NULL;
        CZ_TRY(view(z, offset, ENTRY_NBYTES, &entry, err));
        const size_t name_length = cz_little_endian(entry + 28, 2);
        const size_t nbytes = ENTRY_NBYTES + name_length + cz_little_endian(entry + 30, 2) +
                              cz_little_endian(entry + 32, 2);
        if (memcmp(entry, "PK\1\2", 4) != 0 || nbytes > z->directory_end - offset)
            return bad_directory(z, err);
        CZ_TRY(view(z, offset, nbytes, &entry, err));
        const char *name = cz_arena_text(&z->names, entry + ENTRY_NBYTES, name_length, err);
        if (!name)
            return CZ_ERR_MEMORY;
        CZ_TRY(add_record(z, entry, name, err));
        /* Records that overlap could make a small file take any time to check. */
        packed_nbytes += z->records->items[z->records->count - 1].packed_nbytes;
        if (packed_nbytes > z->directory_begin)
            return bad_directory(z, err);
        offset += nbytes;
    }
    return CZ_OK;
}

/* Finds the record FOLDER/`prefix``name`, or gives SIZE_MAX. */
static cz_status look_up(zip *z, const char *prefix, const char *name, size_t *record,
                         cz_error *err)
{
    z->wanted.length = z->folder_length;
    CZ_TRY(cz_string_append(&z->wanted, prefix, strlen(prefix), err));
    CZ_TRY(cz_string_append(&z->wanted, name, strlen(name), err));
    if (!cz_name_map_get(&z->by_name, z->wanted.data, record))
        *record = SIZE_MAX;
    return CZ_OK;
}

static cz_status find_storage(void *state, const char *key, size_t width, size_t numel,
                              size_t *record, cz_error *err)
{
    zip *z = state;
    CZ_TRY(look_up(z, "data/", key, record, err));
    if (*record == SIZE_MAX || z->records->items[*record].nbytes < numel * width)
        return cz_fail(err, CZ_ERR_FORMAT, "it needs %zu bytes in the record %s, which is %s",
                       numel * width, z->wanted.data, *record == SIZE_MAX ? "missing" : "shorter");
    return CZ_OK;
}

static cz_status check_kind(zip *z, cz_error *err)
{
    size_t record = 0;
    CZ_TRY(look_up(z, "", "constants.pkl", &record, err));
    if (record != SIZE_MAX)
        return cz_fail(err, CZ_ERR_UNSUPPORTED,
                       "%s is a TorchScript archive; load it with torch.jit.load(), and save its "
                       "state_dict() with torch.save()",
                       z->path);

    CZ_TRY(look_up(z, "", "byteorder", &record, err));
    if (record == SIZE_MAX)
        return CZ_OK;
    char order[sizeof "little"] = "";
    const size_t nbytes = cz_min(z->records->items[record].nbytes, sizeof order - 1);
    CZ_TRY(cz_records_verify(z->records, record, err));
    CZ_TRY(cz_records_read(z->records, record, 0, order, nbytes, err));
    if (strcmp(order, "little") != 0)
        return cz_fail(err, CZ_ERR_UNSUPPORTED,
                       "%s holds big-endian numbers; load and save it with PyTorch on a "
                       "little-endian machine",
                       z->path);
    return CZ_OK;
}

static cz_status read_pickle(zip *z, cz_arena *arena, const cz_value **root, cz_error *err)
{
    size_t record = 0;
    if (!z->pickle_name || !cz_name_map_get(&z->by_name, z->pickle_name, &record))
        return cz_fail(err, CZ_ERR_FORMAT,
                       "%s is a zip without a data.pkl, so torch.save() did not write it; if it "
                       "holds the weights, unzip it",
                       z->path);
    z->folder_length = (size_t)(cz_base_name(z->pickle_name) - z->pickle_name);
    CZ_TRY(cz_string_append(&z->wanted, z->pickle_name, z->folder_length, err));
    if (z->folder_length > 0)
        CZ_TRY(
            cz_format(&z->records->folder, err, "%.*s", (int)z->folder_length - 1, z->pickle_name));
    CZ_TRY(check_kind(z, err));
    if (z->records->items[record].nbytes > CZ_PICKLE_MAX_NBYTES)
        return cz_fail(err, CZ_ERR_UNSUPPORTED,
                       "the pickle in %s is larger than the limit of %s; save the tensors alone",
                       z->path, cz_bytes_text(CZ_PICKLE_MAX_NBYTES).text);
    CZ_TRY(cz_records_verify(z->records, record, err));
    size_t position = 0;
    const cz_storage_finder finder = {find_storage, z};
    return cz_pickle_read(z->records, record, &position, &finder, arena, root, err);
}

cz_status cz_torch_read_zip(cz_records *records, cz_arena *arena, const cz_value **root,
                            cz_error *err)
{
    zip z = {.records = records, .path = cz_file_path(records->file)};
    cz_status status;

    CZ_TRY(CZ_NEW(z.window, cz_min(WINDOW_NBYTES, cz_file_nbytes(records->file)), err));
    CZ_TRY_CLEANUP(find_directory(&z, err));
    CZ_TRY_CLEANUP(read_directory(&z, err));
    status = read_pickle(&z, arena, root, err);

cleanup:
    free(z.wanted.data);
    cz_name_map_clear(&z.by_name);
    cz_arena_clear(&z.names);
    free(z.window);
    return status;
}
