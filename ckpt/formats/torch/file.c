#include "ckpt/formats/torch/file.h"

#include <string.h>

#include "ckpt/formats/torch/containers.h"
#include "ckpt/formats/torch/node.h"
#include "ckpt/formats/torch/strided.h"
#include "core/dtype.h"
#include "core/memory.h"
#include "core/numbers.h"

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "files hold little-endian elements");

struct cz_torch_file {
    cz_records records;
    cz_arena values;
    const cz_value *root;
    cz_tile *tile;
};

static bool is_zip(const char start[8])
{
    return memcmp(start, "PK\3\4", 4) == 0;
}

/* The older container starts with a pickle of one large number: spelt out in protocols 0 and 1,
 * as bytes in 2 and 3, and within a frame from 4 on. */
static bool is_legacy(const char start[8])
{
    if (memcmp(start, "L1195470", 8) == 0)
        return true;
    return start[0] == '\x80' && (memcmp(start + 2, "\x8a\x0a\x6c\xfc\x9c\x46", 6) == 0 ||
                                  memcmp(start + 2, "\x95\x0d\0\0\0\0", 6) == 0);
}

bool cz_torch_has_magic(const char start[8])
{
    return is_zip(start) || is_legacy(start);
}

static cz_status read_container(cz_torch_file *file, cz_error *err)
{
    const char *path = cz_torch_path(file);
    const size_t nbytes = cz_file_nbytes(file->records.file);
    char start[8];
    if (nbytes < sizeof start)
        return cz_fail(err, CZ_ERR_FORMAT, "%s is cut short: it has %zu bytes" CZ_TORCH_DAMAGED,
                       path, nbytes);
    CZ_TRY(cz_file_read(file->records.file, 0, start, sizeof start, err));
    if (is_zip(start))
        return cz_torch_read_zip(&file->records, &file->values, &file->root, err);
    if (is_legacy(start))
        return cz_torch_read_legacy(&file->records, &file->values, &file->root, err);
    if (memcmp(start, "version ", sizeof start) == 0)
        return cz_fail(err, CZ_ERR_FORMAT,
                       "%s is a Git LFS pointer, not the data; run `git lfs pull`", path);
    return cz_fail(
        err, CZ_ERR_FORMAT,
        "%s is not a file that torch.save() wrote, or its start is damaged" CZ_TORCH_DAMAGED, path);
}

cz_status cz_torch_open(const cz_fs *fs, const char *path, cz_torch_file **out, cz_error *err)
{
    *out = NULL;
    cz_torch_file *file = NULL;
    cz_status status;

    CZ_TRY(CZ_NEW(file, 1, err));
    CZ_TRY_CLEANUP(cz_file_open(fs, path, &file->records.file, err));
    CZ_TRY_CLEANUP(read_container(file, err));
    *out = file;
    return CZ_OK;

cleanup:
    cz_torch_close(file);
    return status;
}

void cz_torch_close(cz_torch_file *file)
{
    if (!file)
        return;
    cz_tile_free(file->tile);
    cz_arena_clear(&file->values);
    cz_records_clear(&file->records);
    free(file);
}

const char *cz_torch_path(const cz_torch_file *file)
{
    return cz_file_path(file->records.file);
}

const char *cz_torch_archive_name(const cz_torch_file *file)
{
    return file->records.folder ? file->records.folder : "";
}

const cz_value *cz_torch_root(const cz_torch_file *file)
{
    return file->root;
}

void cz_torch_drop_values(cz_torch_file *file)
{
    cz_arena_clear(&file->values);
    file->root = NULL;
}

cz_status cz_torch_describe(const cz_torch_file *file, const cz_value *value, const char *name,
                            cz_torch_tensor *out, cz_error *err)
{
    const char *path = cz_torch_path(file);
    if (cz_value_type_of(value) != CZ_VALUE_TENSOR)
        return cz_fail(err, CZ_ERR_FORMAT, "%s: \"%s\" is %s; check that it is the right file",
                       path, name, value ? "not a tensor" : "missing");
    const cz_tensor_layout *layout = value->layout;
    if (!layout && value->unsupported)
        return cz_fail(err, CZ_ERR_UNSUPPORTED,
                       "%s: \"%s\" is %s, which czero does not read; save it as a plain dense "
                       "tensor, in a type such as fp32, bf16 or fp16",
                       path, name, value->unsupported);
    if (!layout)
        return cz_fail(err, CZ_ERR_FORMAT,
                       "%s is damaged: the shape and strides of \"%s\" do not fit its "
                       "storage" CZ_TORCH_DAMAGED,
                       path, name);

    *out = (cz_torch_tensor){.dtype = layout->dtype,
                             .shape.n_dims = value->count,
                             .storage = layout->record,
                             .offset = layout->offset};
    memcpy(out->shape.dims, layout->sizes, value->count * sizeof(size_t));
    memcpy(out->strides, layout->sizes + value->count, value->count * sizeof(size_t));
    return CZ_OK;
}

cz_status cz_torch_read(cz_torch_file *file, const cz_torch_tensor *tensor, size_t begin,
                        size_t numel, void *dst, cz_error *err)
{
    const size_t tensor_numel = cz_shape_numel(&tensor->shape);
    if (begin > tensor_numel || numel > tensor_numel - begin)
        return cz_fail(err, CZ_ERR_ARGUMENT,
                       "%s: cannot read %zu elements from element %zu of a tensor that has %zu",
                       cz_torch_path(file), numel, begin, tensor_numel);
    /* The tensor may have been described by an earlier opening. */
    const cz_records *records = &file->records;
    if (tensor->storage >= records->count ||
        !cz_tensor_layout_fits(&tensor->shape, tensor->strides, tensor->offset,
                               records->items[tensor->storage].nbytes /
                                   cz_dtype_nbytes(tensor->dtype)))
        return cz_fail(err, CZ_ERR_IO, "%s changed while it was read; wait until it is written",
                       cz_torch_path(file));
    return cz_strided_read(&file->tile, &file->records, tensor, begin, numel, dst, err);
}

bool cz_torch_allows_threads(const cz_torch_file *file, const cz_torch_tensor *tensor)
{
    return cz_is_contiguous(tensor) && cz_records_allow_threads(&file->records, tensor->storage);
}

static void drop_tile(cz_torch_file *file)
{
    cz_tile_free(file->tile);
    file->tile = NULL;
}

void cz_torch_begin_checks(cz_torch_file *file)
{
    drop_tile(file); /* It was read unchecked. */
    cz_records_begin_checks(&file->records);
}

cz_status cz_torch_finish_checks(cz_torch_file *file, cz_error *err)
{
    return cz_records_finish_checks(&file->records, err);
}

cz_status cz_torch_verify(cz_torch_file *file, cz_audit *audit, cz_error *err)
{
    bool is_unchecked = false;
    for (size_t i = 0; i < file->records.count; i++) {
        CZ_TRY(cz_records_verify(&file->records, i, err));
        is_unchecked |= file->records.items[i].crc == 0 && file->records.items[i].nbytes > 0;
    }
    audit->nbytes += cz_file_nbytes(file->records.file);
    audit->n_unchecked += is_unchecked;
    return CZ_OK;
}

void cz_torch_park(cz_torch_file *file)
{
    drop_tile(file);
    cz_records_park(&file->records);
}
