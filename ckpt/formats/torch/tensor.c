#include "ckpt/formats/torch/tensor.h"

bool cz_torch_is_same(const cz_torch_tensor *a, const cz_torch_tensor *b)
{
    if (a->storage != b->storage || a->offset != b->offset || a->dtype != b->dtype ||
        !cz_shape_equal(&a->shape, &b->shape))
        return false;
    for (size_t i = 0; i < a->shape.n_dims; i++) {
        if (a->shape.dims[i] > 1 && a->strides[i] != b->strides[i])
            return false;
    }
    return true;
}
