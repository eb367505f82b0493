/* Writes pickles and zips, for the cases that PyTorch would not write or that are too large to
 * keep. */
#ifndef CZ_TESTS_CKPT_FORMATS_TORCH_BUILD_H
#define CZ_TESTS_CKPT_FORMATS_TORCH_BUILD_H

#include "ckpt/formats/torch/file.h"
#include "core/text.h"
#include "tests/support/support.h"

#define FIXTURE(name) TEST_SOURCE_DIR "/tests/ckpt/formats/torch/files/" name

/* Appends a string literal, which may hold NULs. */
#define put(string, literal) put_bytes((string), (literal), sizeof(literal) - 1)
void put_bytes(cz_string *string, const void *bytes, size_t nbytes);
void put_number(cz_string *string, uint64_t value, size_t nbytes);

/* Pickles a tensor of the storage whose key is its `storage`. It must be fp32, fp16 or uint8. */
void put_tensor(cz_string *pickle, const cz_torch_tensor *tensor, size_t storage_numel);

typedef struct zip_entry {
    const char *name;
    const void *data; /* NULL: a hole, without a checksum. */
    size_t nbytes;
    bool deflate;
} zip_entry;

/* A zip64 file in a scratch folder, with the pickle, which this frees, and then the entries. */
const char *write_zip(cz_string *pickle, const zip_entry *entries, size_t n_entries);

/* Inverts a bit in a file, in the first place that holds these bytes. */
void damage(const char *path, const void *bytes, size_t nbytes);

/* Counts what passes through the system's files. */
typedef struct counting_fs {
    cz_fs fs;
    size_t n_open;
    size_t n_reads;
    size_t read_nbytes;
} counting_fs;

void counting_fs_init(counting_fs *counter);

cz_torch_file *open_file(const char *path);
/* An item of the list that the file holds. */
cz_torch_tensor tensor_at(const cz_torch_file *file, size_t index);

#endif
