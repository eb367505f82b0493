/* The place of a tensor in a file that torch.save() wrote. */
#ifndef CZ_CKPT_FORMATS_TORCH_TENSOR_H
#define CZ_CKPT_FORMATS_TORCH_TENSOR_H

#include "core/dtype.h"

/* Where a tensor's elements are. It is plain data, and holds for any opening of the same file. */
typedef struct cz_torch_tensor {
    cz_dtype dtype;
    cz_shape shape;
    size_t storage; /* Numbered within the file. */
    size_t offset;  /* These two count elements. */
    size_t strides[CZ_MAX_DIMS];
} cz_torch_tensor;

/* Whether both are the same elements of one storage, as the names of a tied weight are. */
bool cz_torch_is_same(const cz_torch_tensor *a, const cz_torch_tensor *b);

#endif
