/* Tensors whose elements lie side by side, described in a few words. */
#ifndef CZ_CKPT_FORMATS_DEEPSPEED_FLAT_H
#define CZ_CKPT_FORMATS_DEEPSPEED_FLAT_H

#include "ckpt/formats/torch/file.h"

/* The elements that are compared to tell whether a master belongs to a weight. */
#define CZ_DS_SAMPLE_NUMEL 256

typedef struct cz_ds_flat {
    cz_dtype dtype;
    size_t storage;
    size_t offset;
    size_t numel;
} cz_ds_flat;

/* False, leaving `out` as it is, if the tensor has gaps or is in another order. */
bool cz_ds_flatten(const cz_torch_tensor *tensor, cz_ds_flat *out);
/* The same from a value, which need not be a tensor. */
bool cz_ds_describe_flat(const cz_torch_file *file, const cz_value *value, cz_ds_flat *out);

/* Elements [begin, begin + numel) as a tensor. */
cz_torch_tensor cz_ds_slice(const cz_ds_flat *flat, size_t begin, size_t numel);

/* Hashes the start of a floating-point tensor, rounded to `dtype`. */
cz_status cz_ds_hash_sample(cz_torch_file *file, const cz_torch_tensor *tensor, cz_dtype dtype,
                            uint64_t *out, cz_error *err);

#endif
