#include "tests/ckpt/formats/torch/build.h"

#include <string.h>
#include <zlib.h>

#include "core/crc.h"
#include "core/files.h"

void put_bytes(cz_string *string, const void *bytes, size_t nbytes)
{
    assert_ok(cz_string_append(string, bytes, nbytes, &err));
}

void put_number(cz_string *string, uint64_t value, size_t nbytes)
{
    put_bytes(string, &value, nbytes);
}

static void put_sizes(cz_string *pickle, const size_t *sizes, size_t count)
{
    for (size_t i = 0; i < count; i++) {
        put(pickle, "\x8a\x08");
        put_number(pickle, sizes[i], 8);
    }
}

void put_tensor(cz_string *pickle, const cz_torch_tensor *tensor, size_t storage_numel)
{
    static const char *const types[] = {
        [CZ_FP32] = "Float", [CZ_FP16] = "Half", [CZ_UINT8] = "Byte"};
    assert_ok(cz_string_format(pickle, &err,
                               "ctorch._utils\n_rebuild_tensor_v2\n"
                               "((Vstorage\nctorch\n%sStorage\nV%zu\nVcpu\n",
                               types[tensor->dtype], tensor->storage));
    put_sizes(pickle, &storage_numel, 1);
    put(pickle, "tQ");
    put_sizes(pickle, &tensor->offset, 1);
    put(pickle, "(");
    put_sizes(pickle, tensor->shape.dims, tensor->shape.n_dims);
    put(pickle, "t(");
    put_sizes(pickle, tensor->strides, tensor->shape.n_dims);
    put(pickle, "t\x89}tR");
}

/* Raw deflate is zlib's format without its first 2 and last 4 bytes. */
static const void *pack(const zip_entry *entry, size_t *nbytes)
{
    *nbytes = entry->nbytes;
    if (!entry->deflate)
        return entry->data;
    uLongf length = compressBound(entry->nbytes);
    Bytef *packed = scratch_alloc(length, 1);
    assert_int_equal(compress2(packed, &length, entry->data, entry->nbytes, 1), Z_OK);
    *nbytes = length - 6;
    return packed + 2;
}

static void add_entry(cz_file *file, size_t *offset, const zip_entry *entry, cz_string *directory)
{
    static const char header[30] = "PK\3\4";
    const char *name = scratch_format("top/%s", entry->name);
    size_t packed_nbytes = 0;
    const void *packed = pack(entry, &packed_nbytes);
    assert_ok(cz_file_write(file, *offset, header, sizeof header, &err));
    if (packed)
        assert_ok(cz_file_write(file, *offset + sizeof header, packed, packed_nbytes, &err));

    put(directory, "PK\1\2\0\0\0\0\0\0");
    put_number(directory, entry->deflate ? 8 : 0, 6);
    put_number(directory, entry->data ? cz_crc32(0, entry->data, entry->nbytes) : 0, 4);
    put_number(directory, UINT64_MAX, 8);
    put_number(directory, strlen(name), 2);
    put(directory, "\x22\0\0\0\0\0\0\0\0\0\0\0\xff\xff\xff\xff");
    put_bytes(directory, name, strlen(name));
    put(directory, "FB\2\0ZZ\1\0\x18\0"); /* Another extra comes before zip64's. */
    put_number(directory, entry->nbytes, 8);
    put_number(directory, packed_nbytes, 8);
    put_number(directory, *offset, 8);
    *offset += sizeof header + packed_nbytes;
}

static void put_end(cz_string *directory, size_t offset)
{
    static const char end64[40] = "PK\6\6";
    const size_t nbytes = directory->length;
    put_bytes(directory, end64, sizeof end64);
    put_number(directory, nbytes, 8);
    put_number(directory, offset, 8);
    put(directory, "PK\6\7\0\0\0\0");
    put_number(directory, offset + nbytes, 8);
    put(directory, "\1\0\0\0PK\5\6\0\0\0\0\xff\xff\xff\xff");
    put_number(directory, UINT64_MAX, 8);
    put_number(directory, 0, 2);
}

const char *write_zip(cz_string *pickle, const zip_entry *entries, size_t n_entries)
{
    const char *path = scratch_format("%s/made.pt", scratch_folder());
    cz_file *file = NULL;
    cz_string directory = {0};
    size_t offset = 0;
    assert_ok(cz_file_create(cz_system_fs(), path, &file, &err));
    add_entry(file, &offset, &(zip_entry){"data.pkl", pickle->data, pickle->length, false},
              &directory);
    for (size_t i = 0; i < n_entries; i++)
        add_entry(file, &offset, &entries[i], &directory);
    put_end(&directory, offset);
    assert_ok(cz_file_write(file, offset, directory.data, directory.length, &err));
    assert_ok(cz_file_commit(file, false, &err));
    cz_file_close(file);
    free(directory.data);
    free(pickle->data);
    *pickle = (cz_string){0};
    return path;
}

void damage(const char *path, const void *bytes, size_t nbytes)
{
    size_t file_nbytes = 0;
    char *data = read_file(path, &file_nbytes);
    char *found = memmem(data, file_nbytes, bytes, nbytes);
    if (!found)
        test_fail("%s lacks the bytes to damage", path);
    found[nbytes - 1] ^= 1;
    write_file(path, data, file_nbytes);
}

static int count_open(void *context, const char *path, cz_open_mode mode, int *handle)
{
    const int code = cz_system_fs()->open(cz_system_fs()->context, path, mode, handle);
    ((counting_fs *)context)->n_open += code == 0;
    return code;
}

static int count_close(void *context, int handle)
{
    ((counting_fs *)context)->n_open--;
    return cz_system_fs()->close(cz_system_fs()->context, handle);
}

static int count_read(void *context, int handle, size_t offset, void *dst, size_t nbytes,
                      size_t *moved)
{
    ((counting_fs *)context)->n_reads++;
    ((counting_fs *)context)->read_nbytes += nbytes;
    return cz_system_fs()->read(cz_system_fs()->context, handle, offset, dst, nbytes, moved);
}

void counting_fs_init(counting_fs *counter)
{
    *counter = (counting_fs){.fs = *cz_system_fs()};
    counter->fs.context = counter;
    counter->fs.is_serial = true;
    counter->fs.open = count_open;
    counter->fs.close = count_close;
    counter->fs.read = count_read;
}

cz_torch_file *open_file(const char *path)
{
    cz_torch_file *file = NULL;
    assert_ok(cz_torch_open(cz_system_fs(), path, &file, &err));
    return file;
}

cz_torch_tensor tensor_at(const cz_torch_file *file, size_t index)
{
    cz_torch_tensor tensor;
    assert_ok(
        cz_torch_describe(file, cz_value_item(cz_torch_root(file), index), "t", &tensor, &err));
    return tensor;
}
